"""Batches whose sequences come from several datasets.

Each sequence is assigned a member, which plans it just as it would in a batch of its own with the
same seed and index. So a member is asked only for the sequences that are used.
"""

from __future__ import annotations

import abc
import dataclasses
from typing import Any

import numpy as np

from replaysvc_client._read.fetch import Fetcher, Wait
from replaysvc_core.arrays import Array, Columns
from replaysvc_core.assemble import Assembler, Gather, Recipe
from replaysvc_core.checks import brief
from replaysvc_core.errors import InvalidInput, SchemaError, TooLarge
from replaysvc_core.fields import describe
from replaysvc_core.kernel.layouts import ZEROS, BlockTable, BlockTables
from replaysvc_core.requests import DrawBatches
from replaysvc_core.threads import in_parallel


@dataclasses.dataclass
class Round:
    """Sequences that are being fetched. Those that have come are kept while others are awaited."""

    index: int
    count: int
    # The sequences' numbers through the batches, and each one's member.
    numbers: Array
    members: Array
    parts: dict[int, Recipe] = dataclasses.field(default_factory=dict)


class Combiner(Fetcher):
    """A fetcher that makes each batch from the sequences of several other fetchers.

    A subclass says which member each sequence has.
    """

    def __init__(self, members: list[tuple[str, Fetcher]]) -> None:
        """Each member comes with what error messages call it."""
        super().__init__()
        self._names = [name for name, _ in members]
        self._members = [member for _, member in members]
        self._round: Round | None = None

    @property
    def cursor(self) -> list[Any] | None:
        cursors = [member.cursor for member in self._members]
        return cursors if any(cursors) else None

    @cursor.setter
    def cursor(self, cursors: list[Any] | None) -> None:
        for member, cursor in zip(self._members, cursors or (), strict=False):
            member.cursor = cursor

    def _count_for(self, request: DrawBatches) -> int:
        if self._round and self._round.index == request.index:
            return self._round.count
        # A member cannot give part of a request, as a limiter would need it to.
        return 1 if self.limited else super()._count_for(request)

    def _fetch_batches(self, request: DrawBatches, wait: Wait) -> Recipe | None:
        count, size = request.count, request.options.batch_size
        try:
            whole = self.request(dataclasses.replace(request, only=list(range(count * size))), wait)
        except TooLarge:
            self._round = None
            raise
        return whole and dataclasses.replace(whole, count=count)

    def request(self, request: DrawBatches, wait: Wait) -> Recipe | None:
        """One batch of the sequences in `only`; None if the call should be made again."""
        index, count = request.index, request.count
        if not (self._round and (self._round.index, self._round.count) == (index, count)):
            members = self._assign(request, wait)
            if members is None:
                return None
            numbers = np.array(request.only)
            self._round = Round(index, count, numbers, members[numbers])
        current = self._round

        def ask(member: int) -> None:
            only = current.numbers[current.members == member].tolist()
            if recipe := self._ask(member, dataclasses.replace(request, only=only), wait):
                current.parts[member] = recipe

        wanted = np.unique(current.members).tolist()
        in_parallel(ask, [member for member in wanted if member not in current.parts])
        if len(current.parts) < len(wanted):
            return None
        self._round, fetchers = None, [self._members[member] for member in wanted]
        self.received = sum(fetcher.received for fetcher in fetchers)
        self.limited |= any(fetcher.limited for fetcher in fetchers)
        return merge_recipes(self._alike(current.parts, wait), current.members, self._names)

    @abc.abstractmethod
    def _assign(self, request: DrawBatches, wait: Wait) -> Array | None:
        """The member of each sequence of the request's batches; None to be called again."""

    def _ask(self, member: int, request: DrawBatches, wait: Wait) -> Recipe | None:
        return self._members[member].request(request, wait)

    def _alike(self, parts: dict[int, Recipe], wait: Wait) -> dict[int, Recipe]:
        """The members' sequences in the types that the batch is to have."""
        return parts


def merge_recipes(by_member: dict[int, Recipe], members: Array, names: list[str]) -> Recipe:
    """One batch, in which sequence i is the next of member `members[i]`. Errors use `names`."""
    parts = sorted(by_member.items())
    _check_alike(parts, names)
    places = {member: np.flatnonzero(members == member) for member, _ in parts}
    arrays: Columns = {}
    ready = {name for _, part in parts for name in part.arrays}
    for member, part in parts:
        # One member may keep in chunks what another sends as rows.
        for name in ready & part.gathers.keys():
            part.arrays |= Assembler().assemble(Recipe({}, {name: part.gathers.pop(name)}))
        for name, array in part.arrays.items():
            if name not in arrays:
                arrays[name] = np.empty((len(members), *array.shape[1:]), array.dtype)
            arrays[name][places[member]] = array
    gathers = {
        name: _merge_gathers([(places[member], part.gathers[name]) for member, part in parts])
        for name in parts[0][1].gathers
    }
    return Recipe(arrays, gathers)


def _check_alike(parts: list[tuple[int, Recipe]], names: list[str]) -> None:
    def types(part: Recipe) -> dict[str, tuple[Any, ...]]:
        arrays: dict[str, Array | Gather] = {**part.arrays, **part.gathers}
        return {name: (array.dtype, array.shape[2:]) for name, array in arrays.items()}

    (first, expected), *others = ((member, types(part)) for member, part in parts)
    for member, found in others:
        for name in expected | found:
            if expected.get(name) != found.get(name):
                a, b = (describe(*t[name]) if name in t else "missing" for t in (expected, found))
                raise SchemaError(
                    f"field {brief(name)} is {a} in {names[first]} but {b} in "
                    f"{names[member]}: give them one type, or leave it out with fields="
                )


def member_cursors(cursor: Any, members: int) -> list[Any]:
    if cursor and not (isinstance(cursor, list) and len(cursor) == members):
        raise InvalidInput(f"this state is not that of an online stream over {members} sources")
    return cursor or [None] * members


def _merge_gathers(parts: list[tuple[Array, Gather]]) -> Gather:
    """Each part comes with the places of its sequences. Keys are changed, to keep them apart."""
    copies, sequences, chunks, tables = [], [], {}, list[BlockTable]()
    for number, (places, gather) in enumerate(parts):
        shifted = gather.copies.copy()
        keys = shifted[:, 0]
        keys[:] = np.where(
            keys > ZEROS, keys * len(parts) + number, keys - len(tables) * (keys < ZEROS)
        )
        tables += gather.tables.tables
        copies.append(shifted)
        sequences.append(places[_sequence_of_copies(gather)])
        chunks.update({key * len(parts) + number: chunk for key, chunk in gather.chunks.items()})
    order = np.concatenate(sequences).argsort(kind="stable")
    shape = (sum(len(places) for places, _ in parts), *gather.shape[1:])
    return Gather(gather.dtype, shape, np.concatenate(copies)[order], chunks, BlockTables(tables))


def _sequence_of_copies(gather: Gather) -> Array:
    return np.asarray((gather.copies[:, 2].cumsum() - 1) // gather.shape[1])
