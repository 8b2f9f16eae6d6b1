"""The rows in which some boolean fields are true, as runs of step ids."""

import numpy as np

from replaysvc_core.arrays import Array
from replaysvc_core.ranges import distinct, grown, heads, spread


def edges_of(starts: Array, stops: Array) -> Array:
    """Runs that do not overlap, as each one's start and stop in turn, in order."""
    return np.sort(np.concatenate([starts, stops]))


class TrueRows:
    """A set of step ids. It counts and finds its members in any ranges by binary search."""

    def __init__(self) -> None:
        # With room to grow: the runs' edges, and the number of members below each. The first run
        # is empty, so that every step has an edge below it.
        self._edges, self._below, self._count = np.full(2, -1), np.zeros(2, np.int64), 2

    @classmethod
    def of(cls, edges: Array) -> "TrueRows":
        (rows := cls()).replace(edges, edges)
        return rows

    @property
    def edges(self) -> Array:
        return self._edges[: self._count]

    def replace(self, ranges: Array, runs: Array) -> None:
        """Within `ranges`, only `runs` are members from now on. Both come from `edges_of`."""
        if not len(ranges):
            return
        # Rows mostly come at the end, and then little is copied.
        kept = max(2, int(self.edges.searchsorted(ranges[0])) & ~1)
        old = self.edges[kept:]
        points = distinct(np.concatenate([old, ranges, runs]))
        inside = np.where(_has(ranges, points), _has(runs, points), _has(old, points))
        edges = points[heads(np.append(False, inside))[1:]]
        sizes = np.zeros(len(edges), np.int64)
        sizes[1::2] = edges[1::2] - edges[::2]
        self._count = kept + len(edges)
        if self._count > len(self._edges):
            self._edges, self._below = (
                grown(a, 2 * self._count) for a in (self._edges, self._below)
            )
        self._edges[kept : self._count] = edges
        self._below[kept : self._count] = self._below[kept - 1] + sizes.cumsum()

    def has(self, steps: Array) -> Array:
        return _has(self.edges, steps)

    def below(self, steps: Array) -> Array:
        """How many members are less than each step."""
        at = self.edges.searchsorted(steps, "right") - 1
        return np.asarray(self._below[at] + (steps - self._edges[at]) * (at & 1 == 0))

    def member(self, numbers: Array) -> Array:
        """The member that has so many below it."""
        at = self._below[: self._count].searchsorted(numbers, "right") - 1
        return np.asarray(self._edges[at] + numbers - self._below[at])

    def runs(self, low: Array, high: Array) -> tuple[Array, Array, Array]:
        """For each run within these ranges: its range's number, its first step, and its length."""
        first = self.edges.searchsorted(low, "right") >> 1
        counts = ((self.edges.searchsorted(high) + 1 >> 1) - first) * (low < high)
        owner, at = np.arange(len(low)).repeat(counts), 2 * spread(first, counts)
        starts = np.maximum(self._edges[at], low[owner])
        return owner, starts, np.minimum(self._edges[at + 1], high[owner]) - starts


def _has(edges: Array, steps: Array) -> Array:
    return np.asarray(edges.searchsorted(steps, "right") & 1, bool)
