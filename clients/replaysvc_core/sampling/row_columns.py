"""Columns with an entry for each held row, in which each episode's rows lie together."""

from __future__ import annotations

import numpy as np

from replaysvc_core.arrays import Array, Columns
from replaysvc_core.ranges import groups, spread
from replaysvc_core.sampling.episodes import EpisodeColumns, Ranges

# The columns' length is a multiple of this power of two.
PAGE_BITS = 8
_PORTION_ROWS = 1 << 20


class RowColumns:
    """Row r of an episode is at position `base + r`, and `limit` says how far its space reaches.

    Every position without a held row starts as zeros. Position 0 serves as padding.
    """

    def __init__(self, table: EpisodeColumns) -> None:
        self.table = table
        self.columns: Columns = {}
        self._top = self.capacity = 0

    def positions(self, ranges: Ranges) -> Array:
        return spread(self.table.base[ranges.slots] + ranges.first, ranges.rows)

    def reserve(self, slots: Array, stop: Array) -> None:
        """Make space for these episodes' rows up to `stop - 1`, before the table's `stop` moves."""
        table, short = self.table, stop > self.table.limit[slots]
        if not short.any():
            return
        sizes = _with_room(stop - table.first[slots], table.running[slots])
        if self._top + sizes[short].sum() > self.capacity:
            self._compact(int(sizes.sum()))
            # That takes spare room away, even from episodes that had enough.
            short = stop > table.limit[slots]
        slots = slots[short]
        old = self.positions(table.held(slots))
        self._allot(slots, sizes[short])
        self._move(old, self.positions(table.held(slots)))

    def shrink(self, rows: int, running: int) -> None:
        """Give memory back if the rows and running episodes that are held need far less."""
        if self.capacity > 4 * rows + 64 * running + 4096:
            self._compact(0)

    def _move(self, old: Array, new: Array) -> None:
        for column in self.columns.values():
            column[new], column[old] = column[old], 0

    def _compact(self, extra: int) -> None:
        table = self.table
        held = table.held(table.live())
        room = _with_room(held.rows, table.running[held.slots])
        sizes, old = np.minimum(table.limit[held.slots] - held.first, room), table.base[held.slots]
        self._top = 1
        self._allot(held.slots, sizes)
        self.capacity = ((self._top + extra) * 3 // 2 >> PAGE_BITS) + 1 << PAGE_BITS
        # One column at a time, so that only one is ever there twice.
        for name in self.columns:
            was = self.columns[name]
            column = self.columns[name] = np.zeros((self.capacity, *was.shape[1:]), was.dtype)
            for some in in_portions(held, max(1, was[:1].nbytes // 8)):
                ranges = held.take(some)
                rows = was.take(spread(old[some] + ranges.first, ranges.rows), axis=0)
                column[self.positions(ranges)] = rows

    def _allot(self, slots: Array, sizes: Array) -> None:
        table, first = self.table, self.table.first[slots]
        table.base[slots], table.limit[slots] = (
            self._top + sizes.cumsum() - sizes - first,
            first + sizes,
        )
        self._top += int(sizes.sum())


def in_portions(ranges: Ranges, words: int = 1) -> list[Array]:
    """The ranges' numbers, in groups of about a million words, of which a row has so many."""
    return groups(ranges.rows.cumsum() * words // _PORTION_ROWS)


def _with_room(rows: Array, running: Array) -> Array:
    return np.asarray(rows + running * (rows // 2 + 32))
