"""Each held row's priority. Until the first update they are all 1, and take no memory."""

import collections
import itertools

import numpy as np

from replaysvc_client._arrays import Array
from replaysvc_client._update import ROW_BITS

from ..sampling.priority import BLOCK_BITS
from ..sampling.ranges import distinct
from .arena import Arena

COLUMN = "priority"
# A selector that has missed more updates than this works out all its sums again.
_UPDATES_KEPT = 256


class Priorities:
    def __init__(self, arena: Arena) -> None:
        self._arena = arena
        # The greatest priority and how many rows have it. With none, it must be looked for again.
        self._top, self._ties = 0.0, 0
        self._log: collections.deque[Array] = collections.deque(maxlen=_UPDATES_KEPT)
        self.updates = 0

    def at(self, positions: Array) -> Array:
        column = self._arena.marks.get(COLUMN)
        return np.ones(positions.shape, np.float32) if column is None else column[positions]

    def blocks_updated_since(self, updates: int) -> list[Array] | None:
        missed = self.updates - updates
        if missed > len(self._log):
            return None
        return list(itertools.islice(reversed(self._log), missed))

    def set(self, slots: Array, rows: Array, positions: Array, values: Array) -> None:
        """No row is given twice."""
        if COLUMN not in self._arena.marks:
            self._arena.add_mark(COLUMN, np.float32)[self._arena.held()[1]] = 1
        self.forget(positions)
        self._put(positions, values)
        self._log.append(distinct(slots << ROW_BITS | rows >> BLOCK_BITS))
        self.updates += 1

    def admit(self, positions: slice) -> None:
        """New rows get the greatest priority that any held row has, or 1 if that is 0."""
        if (column := self._arena.marks.get(COLUMN)) is not None:
            if not self._ties:
                self._top = float(column.max())
                self._ties = int(np.count_nonzero(column == self._top)) if self._top else 0
            self._put(positions, np.full(positions.stop - positions.start, self._top or 1))

    def forget(self, positions: Array | slice) -> None:
        if (column := self._arena.marks.get(COLUMN)) is not None:
            if self._ties:
                self._ties -= int(np.count_nonzero(column[positions] == self._top))
            column[positions] = 0

    def _put(self, positions: Array | slice, values: Array) -> None:
        self._arena.marks[COLUMN][positions] = values
        if self._ties and (top := float(values.max(initial=0))) >= self._top:
            self._ties = self._ties * (top == self._top) + int(np.count_nonzero(values == top))
            self._top = top
