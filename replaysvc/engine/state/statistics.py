"""Running statistics of the vector fields, over every row that a dataset has ever had.

A write only notes its rows. They are summed at the next checkpoint, or for whoever asks before.
"""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from replaysvc.storage.row_source import Block
from replaysvc_client._core.arrays import Array, Columns
from replaysvc_client._core.schema import Field, is_large

_MAX_ELEMENTS = 4096
_ELEMENTS_AT_ONCE = 1 << 18

# Rows `start` to `stop - 1` of an appended table: its large fields, small fields, start and stop.
Rows = tuple[Block, Columns, int, int]


class Moments(NamedTuple):
    """`given` counts the rows that had the field, and `rows` those with finite values."""

    given: int
    rows: int
    # The mean, the sum of squared differences from it, the minimum and the maximum.
    values: Array

    def merged(self, other: "Moments") -> "Moments":
        if not (self.rows and other.rows):
            return (self if self.rows else other)._replace(given=self.given + other.given)
        rows, (a, b) = self.rows + other.rows, (self.values, other.values)
        step = b[0] - a[0]
        mean = a[0] + step * (other.rows / rows)
        squares = a[1] + b[1] + step**2 * (self.rows * other.rows / rows)
        values = np.stack([mean, squares, np.minimum(a[2], b[2]), np.maximum(a[3], b[3])])
        return Moments(self.given + other.given, rows, values)


@dataclasses.dataclass(frozen=True)
class Totals:
    rows: int = 0
    fields: dict[str, Moments] = dataclasses.field(default_factory=dict)

    def with_rows(self, noted: list[Rows], fields: Mapping[str, Field]) -> "Totals":
        sums = {}
        for name, field in fields.items():
            if _is_vector(field):
                moments = self._of(name, field)
                with np.errstate(all="ignore"):
                    for column in _batched(_columns(noted, name, field)):
                        moments = moments.merged(_moments(column))
                sums[name] = moments
        return Totals(self.rows + sum(stop - start for _, _, start, stop in noted), sums)

    def summary(self, fields: Mapping[str, Field]) -> dict[str, dict[str, Any]]:
        summaries = {}
        for name, moments in self.fields.items():
            field = fields[name]
            if (lacking := self.rows - moments.given) and not field.optional:
                # Rows 0 that came without a required field count as what they read as.
                filler = _moments(np.full((1, *field.shape), name == "discount"))
                moments = moments.merged(Moments(lacking, lacking, filler.values))
            if moments.rows:
                mean, squares, low, high = moments.values
                arrays = {"mean": mean, "std": np.sqrt(squares / moments.rows)}
                summaries[name] = {"count": moments.rows, **arrays, "min": low, "max": high}
        return summaries

    def _of(self, name: str, field: Field) -> Moments:
        moments = self.fields.get(name)
        # A field's shape changes only while its values are all the zeros of rows 0.
        if moments is None or moments.values.shape[1:] != field.shape:
            return Moments(0, 0, np.zeros((4, *field.shape)))
        return moments


class Statistics:
    def __init__(self) -> None:
        self.totals = Totals()
        self.noted: list[Rows] = []

    def note(self, block: Block, small: Columns, start: int, stop: int) -> None:
        if self.noted and self.noted[-1][0] is block and self.noted[-1][3] == start:
            start = self.noted.pop()[2]
        self.noted.append((block, small, start, stop))

    def settle(self, totals: Totals, count: int) -> None:
        """Take totals that include the first `count` notes."""
        self.totals = totals
        del self.noted[:count]


def _is_vector(field: Field) -> bool:
    is_image = len(field.shape) > 1 and (is_large(field) or field.dtype == np.uint8)
    return not (is_image or field.dtype == bool or math.prod(field.shape) > _MAX_ELEMENTS)


def _columns(noted: list[Rows], name: str, field: Field) -> Iterator[Array]:
    for block, small, start, stop in noted:
        if name in block.chunk_rows:
            yield from block.read_rows(name, field, start, stop)
        elif (column := small.get(name)) is not None and column.shape[1:] == field.shape:
            yield column[start:stop]


def _batched(columns: Iterable[Array]) -> Iterator[Array]:
    """Neither so small that Python's time counts, nor so large that float64 copies do."""
    waiting, size = [], 0
    for column in columns:
        step = max(1, _ELEMENTS_AT_ONCE // column[:1].size)
        for start in range(0, len(column), step):
            waiting.append(column[start : start + step])
            size += waiting[-1].size
            if size >= _ELEMENTS_AT_ONCE:
                yield np.concatenate(waiting, dtype=np.float64)
                waiting, size = [], 0
    if waiting:
        yield np.concatenate(waiting, dtype=np.float64)


def _moments(column: Array) -> Moments:
    given, column = len(column), column.astype(np.float64, copy=False)
    if not np.isfinite(column).all():
        column = column[np.isfinite(column).reshape(given, -1).all(axis=1)]
    if not len(column):
        return Moments(given, 0, np.zeros((4, *column.shape[1:])))
    mean = column.mean(axis=0)
    squares = np.square(column - mean).sum(axis=0)
    return Moments(given, len(column), np.stack([mean, squares, column.min(0), column.max(0)]))
