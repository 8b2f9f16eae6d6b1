"""What can change after a row is stored: its priority, and where its mutable fields' values are."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Mapping

import numpy as np

from replaysvc.engine.state.marks import Marks
from replaysvc.storage.records import REFERENCES
from replaysvc.storage.values import CHECKSUM_BYTES, RECORD_BITS
from replaysvc_core.arrays import Array
from replaysvc_core.fields import Field
from replaysvc_core.ranges import distinct
from replaysvc_core.sampling.episodes import Ranges
from replaysvc_core.sampling.row_columns import PAGE_BITS
from replaysvc_core.sampling.selectors import BLOCK_BITS
from replaysvc_core.update import ROW_BITS

COLUMN = "priority"
# The blocks of at least this many updates are remembered for selectors that have missed them.
_UPDATES_KEPT = 256


class Priorities:
    """The priority of every held row."""

    def __init__(self, marks: Marks) -> None:
        self._marks = marks
        # The greatest priority in each page of positions, unless the page is stale.
        self._greatest = np.zeros(0, np.float32)
        self._log: collections.deque[Array] = collections.deque()
        self._logged = self.updates = 0

    def at(self, positions: Array) -> Array:
        column = self._marks.columns.get(COLUMN)
        return np.ones(positions.shape, np.float32) if column is None else column[positions]

    def blocks_updated_since(self, updates: int) -> list[Array] | None:
        missed = self.updates - updates
        if missed > len(self._log):
            return None
        return list(itertools.islice(reversed(self._log), missed))

    def column(self) -> Array:
        """Until this is first called, every priority is 1 and none is stored."""
        marks = self._marks
        if COLUMN not in marks.columns:
            column = marks.add_column(COLUMN, np.float32)
            for positions in marks.held_positions():
                column[positions] = 1
            marks.stale[:] = True
        return marks.columns[COLUMN]

    def set(self, slots: Array, rows: Array, values: Array) -> None:
        """No row is given twice."""
        column = self.column()
        positions = self._marks.table.base[slots] + rows
        column[positions] = values
        self._marks.stale[positions >> PAGE_BITS] = True
        self._log.append(distinct(slots << ROW_BITS | rows >> BLOCK_BITS))
        self._logged += len(self._log[-1]) + 16
        self.updates += 1
        # A selector that has missed more blocks than there are does as well to sum them all.
        while len(self._log) > _UPDATES_KEPT and self._logged > len(column) >> BLOCK_BITS:
            self._logged -= len(self._log.popleft()) + 16

    def greatest(self) -> float:
        """Of the held rows, if any is stored."""
        column, stale = self._marks.columns[COLUMN], self._marks.stale
        if len(self._greatest) != len(stale) or stale.all():
            self._greatest = column.reshape(len(stale), -1).max(axis=1)
        else:
            self._greatest[stale] = column.reshape(len(stale), -1)[stale].max(axis=1)
        stale[:] = False
        return float(self._greatest.max())

    def admit(self, positions: Array, elsewhere: float) -> None:
        """New rows get the greatest priority that any held row has, or 1 if that is 0."""
        if (column := self._marks.columns.get(COLUMN)) is not None:
            priority = max(self.greatest(), elsewhere) or 1
            column[positions] = self._greatest[positions >> PAGE_BITS] = priority

    def forget(self, positions: Array) -> None:
        if (column := self._marks.columns.get(COLUMN)) is not None:
            column[positions] = 0
            self._marks.stale[positions >> PAGE_BITS] = True


class References:
    """For each mutable field and row, where in the value files its value is.

    A reference of 0 stands for no value.
    """

    def __init__(self, marks: Marks) -> None:
        self._marks = marks
        self.record_bytes: dict[str, int] = {}
        # The bytes that are referred to, by file and in all.
        self.live: collections.Counter[int] = collections.Counter()
        self.nbytes = 0
        # Above every file ever referred to, so that an old reference never meets a new file.
        self.next_file = 1

    def set_fields(self, fields: Mapping[str, Field]) -> None:
        for name in self.record_bytes.keys() - fields.keys():
            self._count(name, self._marks.columns.pop(REFERENCES + name), -1)
        self.record_bytes = {n: f.stored.row_bytes + CHECKSUM_BYTES for n, f in fields.items()}
        for name in fields:
            if REFERENCES + name not in self._marks.columns:
                self._marks.add_column(REFERENCES + name, np.int64)

    def at(self, name: str, positions: Array) -> Array:
        return self._marks.columns[REFERENCES + name][positions]

    def put(self, name: str, positions: Array, refs: Array) -> None:
        self._count(name, self.at(name, positions), -1)
        self._marks.columns[REFERENCES + name][positions] = refs
        self._count(name, refs, 1)
        self.next_file = max(self.next_file, (int(refs.max(initial=0)) >> RECORD_BITS) + 1)

    def forget(self, positions: Array) -> None:
        for name in self.record_bytes:
            self._count(name, self.at(name, positions), -1)
            self._marks.columns[REFERENCES + name][positions] = 0

    def nbytes_in(self, ranges: Ranges) -> Array | int:
        """The size of the values in each of these ranges."""
        if not self.record_bytes:
            return 0
        positions, rows = self._marks.positions(ranges), ranges.rows
        sizes = [size * (self.at(name, positions) != 0) for name, size in self.record_bytes.items()]
        return np.add.reduceat(np.sum(sizes, axis=0), rows.cumsum() - rows)

    def _count(self, name: str, refs: Array, sign: int) -> None:
        numbers, counts = np.unique(refs[refs != 0] >> RECORD_BITS, return_counts=True)
        for number, count in zip(numbers.tolist(), counts.tolist(), strict=True):
            size = sign * count * self.record_bytes[name]
            self.nbytes += size
            self.live[number] += size
            if not self.live[number]:
                del self.live[number]
