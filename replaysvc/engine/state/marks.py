"""Columns with an entry for each held row, for what can change after the row is stored."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from replaysvc.engine.state.episodes import EpisodeTable
from replaysvc_core.arrays import Array
from replaysvc_core.ranges import distinct, heads, spread
from replaysvc_core.sampling.row_columns import PAGE_BITS, RowColumns, in_portions
from replaysvc_core.sampling.selectors import BLOCK_BITS
from replaysvc_core.update import ROW_BITS


class Marks(RowColumns):
    """Priorities and references, as one array for each. A dataset that has neither pays nothing.

    Every position without a held row is zero.
    """

    def __init__(self, table: EpisodeTable) -> None:
        super().__init__(table)
        # The pages of positions whose values may have fallen or moved. `Priorities` clears it.
        self.stale = np.zeros(0, bool)
        # The blocks of rows that no checkpoint has, as step ids shifted right by BLOCK_BITS.
        self._changed: list[Array] = []

    def add_column(self, name: str, dtype: type[np.generic]) -> Array:
        if not self.columns:
            self.lay_out()
        return self.columns.setdefault(name, np.zeros(self.capacity, dtype))

    def lay_out(self) -> None:
        """Give every episode its space, filled with zeros."""
        self.table.limit[:] = self.table.stop
        types, self.columns = {name: c.dtype for name, c in self.columns.items()}, {}
        self._compact(0)
        self.columns = {name: np.zeros(self.capacity, dtype) for name, dtype in types.items()}

    def held(self) -> tuple[Array, Array]:
        """The step id and the position of every held row."""
        ranges = self.table.held(self.table.live())
        steps = spread(self.table.serial[ranges.slots] << ROW_BITS | ranges.first, ranges.rows)
        return steps, self.positions(ranges)

    def held_positions(self) -> Iterator[Array]:
        """The position of every held row, as many at a time as take little memory."""
        held = self.table.held(self.table.live())
        return (self.positions(held.take(some)) for some in in_portions(held))

    def note(self, steps: Array) -> None:
        """Note that these steps' marks must go into the next checkpoint."""
        blocks = steps >> BLOCK_BITS
        self._changed.append(blocks[heads(blocks)])
        if len(self._changed) > 256:
            self._changed = [self.take_changed()]

    def take_changed(self) -> Array:
        """The blocks that have been noted since the last call, in order."""
        changed, self._changed = self._changed, []
        return distinct(np.concatenate([np.zeros(0, np.int64), *changed]))

    def _move(self, old: Array, new: Array) -> None:
        super()._move(old, new)
        self.stale[old >> PAGE_BITS] = self.stale[new >> PAGE_BITS] = True

    def _compact(self, extra: int) -> None:
        super()._compact(extra)
        self.stale = np.ones(self.capacity >> PAGE_BITS, bool)
