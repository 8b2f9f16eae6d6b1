"""The blocks and segments that hold a dataset's rows, and how much of each is still held."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from replaysvc.engine.state.small_fields import SmallFields
from replaysvc.storage.row_source import RowSource
from replaysvc_core.arrays import Array
from replaysvc_core.ranges import grown
from replaysvc_core.sampling.cells import PADDING


class Sources:
    """A dataset's row sources, as columns. A source's position here is its index.

    An index is given to another source once the last of its rows has been let go.
    """

    def __init__(self) -> None:
        self.objects = np.array([RowSource(1, 0, {})], object)
        # For each source: its rows, those that are still held, and its size.
        self.rows, self.live, self.size = np.array([[1], [0], [0]])
        self.small_fields = SmallFields()
        # By the source's number.
        self._indices: dict[int, int] = {}
        self._free: list[int] = []
        # The sum of the sources' sizes, each in proportion to its live rows, and the same
        # sum for those that are not sealed.
        self.nbytes = self.unsealed_bytes = 0

    def add(self, source: RowSource) -> int:
        """Give it an index. `hold` must follow, for at least one row."""
        if not self._free:
            count, capacity = len(self.rows), 2 * len(self.rows) + 6
            self.objects, self.rows, self.live, self.size = (
                grown(column, capacity)
                for column in (self.objects, self.rows, self.live, self.size)
            )
            self.small_fields.grow(capacity)
            self._free = list(range(capacity - 1, count - 1, -1))
        index = self._indices[source.number] = self._free.pop()
        self.objects[index], self.rows[index], self.size[index] = source, source.rows, source.nbytes
        return index

    def add_used(self, sources: Sequence[RowSource], used: Array) -> Array:
        """Add the sources that `used` names by their places in the list. Returns their indices."""
        indices = np.zeros(len(sources), np.int64)
        for place in np.bincount(used).nonzero()[0].tolist():
            indices[place] = self.add(sources[place])
        return np.asarray(indices[used])

    def replace(self, old: RowSource, new: RowSource) -> None:
        """With one that has the same rows in the same places."""
        if (index := self.index(old)) != PADDING:
            live = self.live.item(index)
            self.nbytes += new.nbytes * live // new.rows - old.nbytes * live // old.rows
            self._indices[new.number] = self._indices.pop(old.number)
            self.objects[index], self.size[index] = new, new.nbytes
            self.small_fields.forget(index)

    def index(self, source: RowSource) -> int:
        """PADDING if none of its rows is held."""
        return self._indices.get(source.number, PADDING)

    def by_number(self, number: int) -> RowSource | None:
        return self.objects[self._indices[number]] if number in self._indices else None

    def live_rows(self, source: RowSource) -> int:
        return int(self.live[self.index(source)])

    def hold(self, indices: Array, rows: Array) -> None:
        """Count more rows of these sources as held; or fewer, where `rows` is negative."""
        changes = np.bincount(indices, rows)
        for index in changes.nonzero()[0].tolist():
            self.hold_one(index, int(changes[index]))

    def hold_one(self, index: int, rows: int) -> None:
        source, old = self.objects[index], self.live.item(index)
        new = self.live[index] = old + rows
        growth = source.nbytes * new // source.rows - source.nbytes * old // source.rows
        self.nbytes += growth
        if not source.is_sealed:
            self.unsealed_bytes += growth
        if not new:
            del self._indices[source.number]
            self.objects[index] = None
            self.small_fields.forget(index)
            self._free.append(index)
