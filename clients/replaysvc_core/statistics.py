"""A field's statistics, in forms that merge exactly across writes, reads and shards."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import numpy as np

from replaysvc_core.arrays import Array


@dataclasses.dataclass(frozen=True)
class FieldStatistics:
    """One field's statistics over `count` rows. Each array is float64, in the field's shape.

    `q01` and `q99` are the 1st and 99th percentiles. Lifetime totals have none.
    """

    count: int
    mean: Array
    std: Array
    min: Array
    max: Array
    q01: Array | None = None
    q99: Array | None = None


class Moments(NamedTuple):
    """The count, mean, spread and range of some rows."""

    rows: int
    # Stacked: the mean, the sum of squared differences from it, the minimum and the maximum.
    values: Array

    @classmethod
    def of(cls, known: FieldStatistics) -> Moments:
        squares = known.std**2 * known.count
        return cls(known.count, np.stack([known.mean, squares, known.min, known.max]))

    @classmethod
    def of_rows(cls, column: Array) -> Moments:
        if not len(column):
            return cls(0, np.zeros((4, *column.shape[1:])))
        deviations = column.astype(np.float64)
        deviations -= (mean := deviations.mean(axis=0))
        squares = np.einsum("i...,i...->...", deviations, deviations)
        return cls(len(column), np.stack([mean, squares, column.min(0), column.max(0)]))

    def merged(self, other: Moments) -> Moments:
        if not (self.rows and other.rows):
            return self if self.rows else other
        rows, (a, b) = self.rows + other.rows, (self.values, other.values)
        step = b[0] - a[0]
        mean = a[0] + step * (other.rows / rows)
        squares = a[1] + b[1] + step**2 * (self.rows * other.rows / rows)
        return Moments(
            rows, np.stack([mean, squares, np.minimum(a[2], b[2]), np.maximum(a[3], b[3])])
        )

    def statistics(self) -> FieldStatistics:
        mean, squares, low, high = self.values
        return FieldStatistics(
            self.rows, *map(np.array, (mean, np.sqrt(squares / self.rows), low, high))
        )


class Summary(NamedTuple):
    """Some rows' moments, and enough of each element's extremes for the outer percentiles."""

    moments: Moments
    # All of the rows, or at least each element's lowest and highest `keep`, in any order.
    extremes: Array

    @classmethod
    def of(cls, column: Array) -> Summary:
        return cls(Moments.of_rows(column), column)

    @staticmethod
    def keep_for(rows: int) -> int:
        """How many extremes on either side are enough for this many rows in all."""
        return rows // 100 + 2

    def merged(self, other: Summary, keep: int) -> Summary:
        values = np.concatenate([self.extremes, other.extremes])
        if len(values) > 2 * keep:
            values.partition([keep - 1, len(values) - keep], axis=0)
            values = np.concatenate([values[:keep], values[-keep:]])
        return Summary(self.moments.merged(other.moments), values)

    def statistics(self) -> FieldStatistics:
        rising = np.sort(self.extremes, axis=0).astype(np.float64)
        rank, share = divmod((self.moments.rows - 1) / 100, 1)
        pair = [int(rank), min(int(rank) + 1, len(rising) - 1)]
        q01, q99 = (np.array(a + share * (b - a)) for a, b in (rising[pair], rising[::-1][pair]))
        return dataclasses.replace(self.moments.statistics(), q01=q01, q99=q99)


def finite_rows(column: Array) -> Array:
    if column.dtype.kind != "f" or (finite := np.isfinite(column)).all():
        return column
    return np.asarray(column[finite.reshape(len(column), -1).all(axis=1)])
