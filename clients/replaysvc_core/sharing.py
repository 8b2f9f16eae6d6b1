"""A dataset on several shards: each shard's place, and what all of them must have alike.

Servers do not talk to each other. Whoever writes carries each change to all of them.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np

from replaysvc_core.arrays import Array
from replaysvc_core.checks import brief
from replaysvc_core.errors import InvalidInput, ReplayError, SchemaError, ShardsChanged
from replaysvc_core.fields import describe
from replaysvc_core.info import StoredSettings
from replaysvc_core.messages import Json, Message
from replaysvc_core.schema import Schema
from replaysvc_core.update import MAX_SERIALS, NO_STEP, ROW_BITS, ROW_MASK
from replaysvc_core.wire import Count, from_message, to_message

MAX_SHARDS = 4096
Shards = Annotated[int, msgspec.Meta(ge=1, le=MAX_SHARDS)]


class Era(NamedTuple):
    """From this serial on, a shard's episodes take turns with those of so many shards."""

    first: Annotated[int, msgspec.Meta(ge=0, lt=MAX_SERIALS)]
    shards: Shards


@dataclasses.dataclass(frozen=True)
class Sharing:
    """What a shard knows of a dataset's shards. Of format version 2, that is only their `count`."""

    count: Shards
    number: Count = 0
    # Rises with each change to what the shards share.
    version: Count = 0
    # The shards below this number have all had the dataset, so one that lacks it has lost it.
    whole: Count = 0
    # The same on all shards of the dataset; and the same for all datasets of these servers.
    family: str = ""
    group: str = ""
    # For each shard: where a client has reached it, and the URL that it announced then.
    addresses: tuple[tuple[str, str], ...] = ()
    # Adding shards begins an era, so the ids of earlier episodes stay.
    eras: tuple[Era, ...] = ()

    def seat(self, number: int) -> str:
        """By which a request says which shard it is meant for."""
        return f"{self.family}/{number}/{self.count}"

    def fits(self, seat: str) -> bool:
        """Whether a request's sender knows this shard's place, and of all the others."""
        if not self.version:
            return bool(seat)
        place, _, count = seat.rpartition("/")
        is_enough = count.isdecimal() and len(count) < 9 and int(count) >= self.count
        return is_enough and place == f"{self.family}/{self.number}"

    def serials(self, own: Array, number: int) -> Array:
        """The dataset's serials for those that one shard has counted for itself."""
        firsts, shards, bases = self._eras
        era = firsts[1:].searchsorted(own, "right")
        serials: Array = bases[era] + (own - firsts[era]) * shards[era] + number
        if serials.max(initial=0) >= MAX_SERIALS:
            raise ReplayError(
                f"shard {number} has used more serials than the step ids of {self.count} shards "
                "can hold: export the dataset, and import it under a new name"
            )
        return serials

    def own_serials(self, serials: Array) -> tuple[Array, Array]:
        """Each episode's shard, and its serial there."""
        firsts, shards, bases = self._eras
        era = bases[1:].searchsorted(serials, "right")
        turns, numbers = np.divmod(serials - bases[era], shards[era])
        return numbers, firsts[era] + turns

    def steps(self, own: Array, number: int) -> Array:
        steps = self.serials(own >> ROW_BITS, number) << ROW_BITS | own & ROW_MASK
        return np.where(own == NO_STEP, NO_STEP, steps)

    def own_steps(self, steps: Array) -> tuple[Array, Array]:
        numbers, serials = self.own_serials(steps >> ROW_BITS)
        return numbers, serials << ROW_BITS | steps & ROW_MASK

    @property
    def first_serial(self) -> int:
        """The lowest that this shard may use."""
        return next(era.first for era in self.eras if self.number < era.shards)

    @functools.cached_property
    def _eras(self) -> tuple[Array, Array, Array]:
        firsts, shards = np.array(self.eras).T
        return firsts, shards, np.append(0, (np.diff(firsts) * shards[:-1]).cumsum())

    def to_json(self) -> Json:
        data: Json = msgspec.to_builtins(self)
        return data

    @classmethod
    def from_json(cls, data: Any) -> Sharing | None:
        return msgspec.convert(data, cls) if data else None

    def check(self) -> None:
        eras = self.eras
        if not (
            self.version
            and self.number < self.count == len(self.addresses)
            and eras
            and (eras[0].first, eras[-1].shards) == (0, self.count)
            and all(a.first < b.first for a, b in itertools.pairwise(eras))
        ):
            raise InvalidInput(f"this does not describe a dataset's shards: {brief(self)}")


@dataclasses.dataclass(frozen=True)
class Shared:
    """What is the same on all shards of a dataset, but for the `number` in its `sharing`."""

    settings: StoredSettings
    schema: Schema
    # The limiter's settings, for all shards together.
    limiter: Json | None
    sharing: Sharing | None

    @property
    def version(self) -> int:
        return self.sharing.version if self.sharing else 0


@dataclasses.dataclass(frozen=True)
class ShardInfo:
    """What a server says of itself, and of one dataset if it has that."""

    # Is new at each start, and shows when two addresses lead to one server.
    instance: str
    url: str
    # Its place in the dataset that has the most shards.
    neighbour: Sharing | None
    shared: Shared | None = None
    is_read_only: bool = False
    has_rows: bool = False
    next_serial: Count = 0


@dataclasses.dataclass(frozen=True)
class Load:
    """What one shard holds of a dataset's budget and priorities."""

    steps: Count
    stored_bytes: Count
    rows: Count
    max_steps: Count
    max_bytes: Count
    # The greatest priority here, and what the shard has been told of that on the others.
    greatest: float
    elsewhere: float
    # Whether it has outgrown the room that it was last given.
    is_due: bool
    # Its next erasures, in order. The rows are: the step id that each stops before, and the steps
    # and bytes that it frees. `times` says when their rows came, in seconds since 1970.
    erasures: Array
    times: Array


def proposal(shared: Shared) -> ShardsChanged:
    """A shard's refusal of a change that must be made on all of them first."""
    return ShardsChanged(
        "this dataset has shards, so its fields and settings change only through their servers",
        proposed=to_message(shared).header,
    )


def proposed(error: ShardsChanged) -> Shared | None:
    header = error.details.get("proposed")
    return header and from_message(Shared, Message(header))


def union(schemas: Mapping[str, Schema]) -> Schema:
    """One schema for those of several shards, by their names. Raises SchemaError if none fits."""
    (first, whole), *others = sorted(schemas.items(), key=lambda pair: pair[1].provisional)
    fields, owners = dict(whole.fields), dict.fromkeys(whole.fields, first)
    for shard, schema in others:
        for name, field in schema.fields.items():
            known, owner = fields.setdefault(name, field), owners.setdefault(name, shard)
            if known.lacks_shape or (name in whole.blank and name not in schema.blank):
                fields[name] = field
            elif (known.dtype, known.shape) != (field.dtype, field.shape) and not (
                name in schema.blank or field.lacks_shape
            ):
                raise SchemaError(
                    f"field {brief(name)} is {describe(known.dtype, known.shape)} on {owner} but "
                    f"{describe(field.dtype, field.shape)} on {shard}, so they are not one dataset"
                )
    settled = [schema.fields for schema in schemas.values() if not schema.provisional]
    for name, field in fields.items():
        if not field.optional and any(name not in own or own[name].optional for own in settled):
            fields[name] = dataclasses.replace(field, optional=True)
    declared = whole.declared.union(*(schema.declared for _, schema in others))
    awaited = {
        n: spec for s in schemas.values() for n, spec in s.awaited.items() if n not in fields
    }
    return dataclasses.replace(whole, fields=fields, declared=declared, awaited=awaited)
