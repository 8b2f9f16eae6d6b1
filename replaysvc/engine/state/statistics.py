"""Running statistics of the vector fields, over every row that a dataset has ever had.

A write only notes its rows. They are summed at the next checkpoint, or for whoever asks before.
"""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from replaysvc.storage.row_source import Block
from replaysvc_core.arrays import Array
from replaysvc_core.fields import Field
from replaysvc_core.fields.names import SET, is_outcome
from replaysvc_core.statistics import FieldStatistics, Moments, finite_rows

_MAX_ELEMENTS = 4096
_ELEMENTS_AT_ONCE = 1 << 16

# A block, and the start and the stop of some rows in it.
Rows = tuple[Block, int, int]


class Counted(NamedTuple):
    """The moments of a field's finite rows, and how many rows had the field, finite or not."""

    given: int
    moments: Moments

    def merged(self, other: "Counted") -> "Counted":
        return Counted(self.given + other.given, self.moments.merged(other.moments))


@dataclasses.dataclass(frozen=True)
class Totals:
    """The statistics of all fields at one moment. Immutable."""

    rows: int = 0
    fields: dict[str, Counted] = dataclasses.field(default_factory=dict)

    def with_rows(self, noted: list[Rows], fields: Mapping[str, Field]) -> "Totals":
        sums = {
            name: _with(self._of(name, field), _columns(noted, name, field))
            for name, field in fields.items()
            if is_vector(field)
        }
        return Totals(self.rows + sum(stop - start for _, start, stop in noted), sums)

    def with_values(self, name: str, field: Field, column: Array) -> "Totals":
        """With values that rows which were counted have gained since."""
        if not is_vector(field):
            return self
        return Totals(self.rows, self.fields | {name: _with(self._of(name, field), [column])})

    def summary(self) -> dict[str, FieldStatistics]:
        return {
            name: counted.moments.statistics()
            for name, counted in self.fields.items()
            if counted.moments.rows
        }

    def _of(self, name: str, field: Field) -> Counted:
        known = self.fields.get(name)
        # A field's shape changes only while its values are all the zeros of rows 0.
        if known is None or known.moments.values.shape[1:] != field.shape:
            return Counted(0, Moments(0, np.zeros((4, *field.shape))))
        return known


class RunningStatistics:
    """Collects new rows, and merges them into the `Totals` in bulk."""

    def __init__(self) -> None:
        self.totals = Totals()
        self.noted: list[Rows] = []

    def settle(self, totals: Totals, count: int) -> None:
        """Take totals that include the first `count` notes."""
        self.totals = totals
        del self.noted[:count]


def is_vector(field: Field) -> bool:
    is_image = len(field.shape) > 1 and (field.storage == "chunks" or field.dtype == np.uint8)
    is_small = field.kind.is_fixed and math.prod(field.shape) <= _MAX_ELEMENTS
    return is_small and field.dtype != bool and not is_image


def _with(counted: Counted, columns: Iterable[Array]) -> Counted:
    with np.errstate(all="ignore"):
        for column in _batched(columns):
            counted = counted.merged(Counted(len(column), Moments.of_rows(finite_rows(column))))
    return counted


def _columns(noted: list[Rows], name: str, field: Field) -> Iterator[Array]:
    """The field's values, without those that are absent, as row 0's action and reward are."""
    has_filler = is_outcome(name, field.role)
    for block, start, stop in noted:
        parts: Iterable[Array] = ()
        if name in block.chunk_rows:
            parts = block.read_rows(name, field, start, stop)
        elif (column := block.small.get(name)) is not None and column.shape[1:] == field.shape:
            parts = [field.kind.widen(field, column[start:stop])]
        for part in parts:
            rows = np.arange(start, start := start + len(part))
            if (is_set := block.small.get(SET + name)) is not None:
                part, rows = part[is_set[rows]], rows[is_set[rows]]
            if has_filler and len(block.firsts):
                part = part[~np.isin(rows, block.firsts)]
            if len(part):
                yield part


def _batched(columns: Iterable[Array]) -> Iterator[Array]:
    """Neither so small that Python's time counts, nor so large that float64 copies do."""
    waiting, size = [], 0
    for column in columns:
        step = max(1, _ELEMENTS_AT_ONCE // column[:1].size)
        for start in range(0, len(column), step):
            waiting.append(column[start : start + step])
            size += waiting[-1].size
            if size >= _ELEMENTS_AT_ONCE:
                yield np.concatenate(waiting)
                waiting, size = [], 0
    if waiting:
        yield np.concatenate(waiting)
