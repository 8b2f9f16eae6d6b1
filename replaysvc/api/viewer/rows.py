"""Reads the rows that the viewer names by step id, and says which of them have no value."""

import itertools
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from replaysvc.api.viewer.episodes import described
from replaysvc.api.viewer.source import Source
from replaysvc.engine.limits import Limits
from replaysvc_core.arrays import Array, array_to_json
from replaysvc_core.checks import brief
from replaysvc_core.errors import InvalidInput, NotFound, SchemaError
from replaysvc_core.fields import Field, parse_field
from replaysvc_core.fields.names import FLAGS, PRIORITY, SET, is_reward
from replaysvc_core.info import EpisodeFilters, EpisodeInfo
from replaysvc_core.messages import Json, Message
from replaysvc_core.ranges import distinct, heads, spread
from replaysvc_core.requests import GetEpisode, GetSchema, MatchEpisodes, ReadRows
from replaysvc_core.update import NO_STEP, ROW_BITS, ROW_MASK

# What a cell holds: a value, no row (or no longer), or a row that lacks the field.
VALUE, NO_ROW, UNSET = 0, 1, 2
_BLOCK_BYTES = 8 << 20
# One search looks through about this much, and the page then asks for the next.
_SEARCH_BYTES = 64 << 20
_SAMPLE_STRETCHES = 16
_NAMED_ELEMENTS = 4
# Of a ragged row, for choosing how many to read at once.
_LIKELY_LENGTH = 4096


class Values(NamedTuple):
    """One field in some cells: an array with a row for each, and each one's state."""

    array: Array
    states: Array


class Rows:
    """Any of a dataset's rows, in any order, while the budget erases them."""

    def __init__(self, source: Source, limits: Limits, reserve: Callable[[int], None]) -> None:
        self._source, self._schema = source, source.send(GetSchema())
        self._limits = limits
        # Is given the bytes that a reply is about to take, and may wait for them.
        self.reserve = reserve
        self._reserved = 0

    def field(self, name: str) -> Field:
        if name == PRIORITY:
            return parse_field("priority", {"dtype": "float32"})
        if (field := self._schema.fields.get(name)) is None:
            raise SchemaError(f"dataset {self._source.part.name!r} has no field {brief(name)}")
        return field

    def check_size(self, name: str, rows: int) -> None:
        size = rows * self.field(name).row_bytes
        self._limits.check("max_batch_bytes", size, f"the size in bytes of {rows} rows of {name}")

    def read(self, steps: Array, name: str, packed: bool = False) -> Values:
        """With `packed`, the values come as bytes, and a cell without a row is empty.

        Those of a ragged field always come as objects, each an array.
        """
        field = self.field(name)
        self.check_size(name, len(steps))
        may_lack = field.role == "observation" or (field.optional and name not in FLAGS)
        flags = [SET + name] if may_lack and name != PRIORITY else []
        if packed:
            name, field = field.packed_name(name), parse_field(name, {"dtype": "str"})
        # The largest read stands for all, with room for what is worked out from it.
        if (size := 3 * len(steps) * field.row_bytes) > self._reserved:
            self.reserve(size - self._reserved)
            self._reserved = size
        array = field.zeros(len(steps))
        if field.is_ragged:
            name, array = field.packed_name(name), field.kind.packed_zeros(field).repeat(len(steps))
        states = np.full(len(steps), NO_ROW, np.uint8)
        names, episodes = (
            [name, *flags],
            described(self._source, distinct(steps[steps != NO_STEP] & ~ROW_MASK)),
        )
        for at, stop in _stretches(steps):
            step = int(steps[at])
            while held := _held(episodes, step, stop - at):
                episode, start, end = held
                try:
                    found = self._source.send(ReadRows(episode, start, end, names))
                except (NotFound, InvalidInput):
                    episodes.pop(step >> ROW_BITS)
                    episodes |= described(self._source, np.array([step]))
                    if _held(episodes, step, stop - at) == held:
                        raise
                    continue
                cells = slice(first := at + start - (steps[at] & ROW_MASK), first + end - start)
                array[cells] = found[name]
                states[cells] = np.where(found[flags[0]], VALUE, UNSET) if flags else VALUE
                break
        return Values(array, states)

    def message(self, steps: Array, names: list[str]) -> Message:
        """`values/NAME` and `states/NAME` for each of these fields.

        A ragged field's rows come end to end, and `sizes/NAME` has their lengths.
        """
        size = len(steps) * sum(self.field(name).row_bytes for name in names)
        self._limits.check("max_batch_bytes", size, "the size of these rows in bytes")
        self.reserve(2 * size)
        arrays = {}
        for name in names:
            array, arrays[f"states/{name}"] = self.read(steps, name)
            if self.field(name).is_ragged:
                size += sum(row.nbytes for row in array)
                self._limits.check("max_batch_bytes", size, "the size of these rows in bytes")
                self.reserve(2 * sum(row.nbytes for row in array))
                arrays[f"sizes/{name}"] = np.array([len(row) for row in array], np.uint32)
                array = np.concatenate([*array])
            arrays[f"values/{name}"] = array
        return Message({}, arrays)

    def blocks(self, steps: Array, name: str) -> Iterator[tuple[int, Values]]:
        """As `read`, a few megabytes at a time, each with the number of its first cell."""
        size = max(1, _BLOCK_BYTES // max(8, _likely_bytes(self.field(name))))
        for start in range(0, len(steps), size):
            yield start, self.read(steps[start : start + size], name)

    def sample(self, name: str, episode: str | None, most: int) -> Array:
        """Values from all over an episode, or the dataset: the same while that does not change."""
        most = max(2, min(most, _BLOCK_BYTES // max(1, self.field(name).row_bytes)))
        if episode is None:
            held = self._source.send(MatchEpisodes(EpisodeFilters()))
            firsts, rows = held.step_id, held.rows
        else:
            one = self._source.send(GetEpisode(episode))
            firsts, rows = np.array([[one.step_id], [one.rows]])
        stops, ends = firsts + rows, rows.cumsum()
        places = np.arange(min(most, total := ends[-1] if len(ends) else 0))
        if total > most:
            # In stretches, since neighbouring rows cost little more than one.
            length = most // (count := min(most, _SAMPLE_STRETCHES))
            starts = np.linspace(0, total - length, count).astype(np.int64)
            places = (starts[:, None] + np.arange(length)).ravel()
        which = ends.searchsorted(places, "right")
        values = self.read(stops[which] - (ends[which] - places), name)
        return np.asarray(values.array[values.states == VALUE])

    def find(self, episode: str, what: str, row: int, backward: bool) -> Json:
        """The nearest row from this one on with a "reward" that is not zero, or a float's "flaw".

        Gives its `row`, and for each of its `fields` that has any, their `count` and the first
        `elements` with their `values`. Or it gives the `next` row, if there are more to look at.
        """
        fields, held = self._schema.fields, self._source.send(GetEpisode(episode))
        floats = [name for name, field in fields.items() if field.dtype.kind == "f"]
        names = floats if what == "flaw" else list(filter(is_reward, fields))
        first, stop, serial = held.first_row, held.first_row + held.rows, held.step_id >> ROW_BITS
        left = (
            range(min(row, stop - 1), first - 1, -1) if backward else range(max(row, first), stop)
        )
        some = left[: max(1, _SEARCH_BYTES // (64 + sum(_likely_bytes(fields[n]) for n in names)))]
        steps = np.arange(some.start, some.stop, some.step) + (serial << ROW_BITS)
        hits: dict[int, Json] = {}

        def is_odd(values: Array) -> Array:
            return np.asarray(~np.isfinite(values) if what == "flaw" else values != 0)

        for name in names if some else ():
            array = self.read(np.sort(steps), name).array[:: some.step]
            if fields[name].is_ragged:
                has_any = np.array([is_odd(values).any() for values in array])
            else:
                has_any = np.asarray(is_odd(array).reshape(len(some), -1).any(1))
            for at in np.flatnonzero(has_any)[:1].tolist():
                named = (odd := np.flatnonzero(is_odd(array[at])))[:_NAMED_ELEMENTS]
                hits.setdefault(at, {})[name] = {
                    "count": len(odd),
                    "elements": named.tolist(),
                    "values": array_to_json(array[at].ravel()[named]),
                }
        if hits:
            return {"row": some[min(hits)], "fields": hits[min(hits)]}
        return {"next": left[len(some)]} if len(some) < len(left) else {}


def _likely_bytes(field: Field) -> int:
    return field.row_bytes * (_LIKELY_LENGTH if field.is_ragged else 1)


def _held(episodes: dict[int, EpisodeInfo], step: int, count: int) -> tuple[str, int, int] | None:
    """The episode, the start and the stop of those of these steps that are held."""
    if not (episode := episodes.get(step >> ROW_BITS)):
        return None
    row, first = step & ROW_MASK, episode.first_row
    start, stop = max(row, first), min(row + count, first + episode.rows)
    return (episode.id, start, stop) if start < stop else None


def parse_steps(text: str, most: int) -> Array:
    """From stretches such as `4294967296:64,-1:3`: a first step id, or -1 for none, and a count."""
    pairs = [re.fullmatch(r"(-1|[0-9]{1,18}):([0-9]{1,9})", part) for part in text.split(",")]
    starts, counts = np.array([pair.groups() for pair in pairs if pair], np.int64).reshape(-1, 2).T
    if len(starts) < len(pairs) or not 0 < counts.sum() <= most:
        raise InvalidInput(f"rows must be STEP:COUNT,... for 1 to {most} rows, got {brief(text)}")
    return np.where(starts.repeat(counts) < 0, NO_STEP, spread(starts, counts))


def _stretches(steps: Array) -> Iterator[tuple[int, int]]:
    """The bounds of each run of consecutive step ids."""
    bounds = [
        *np.flatnonzero(heads(steps - np.arange(len(steps))) | heads(steps == NO_STEP)).tolist(),
        len(steps),
    ]
    return ((a, b) for a, b in itertools.pairwise(bounds) if steps[a] != NO_STEP)
