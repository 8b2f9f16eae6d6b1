"""Columns with an entry for each held row, for what can change after the row is stored."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from replaysvc.engine.state.episodes import EpisodeTable, Ranges
from replaysvc_core.arrays import Array, Columns
from replaysvc_core.ranges import distinct, groups, heads, spread
from replaysvc_core.sampling.selectors import BLOCK_BITS
from replaysvc_core.update import ROW_BITS

# Positions are grouped in pages, for those who keep a summary of each.
PAGE_BITS = 8
_PORTION_ROWS = 1 << 20


class Marks:
    """Priorities and references, as one array for each. A dataset that has neither pays nothing.

    Row r of an episode is at position `base + r`, and the episode table says how far its space
    reaches. Every position without a held row is zero. Position 0 serves as padding.
    """

    def __init__(self, table: EpisodeTable) -> None:
        self.table = table
        self.columns: Columns = {}
        self._top = self._capacity = 0
        # The pages whose values may have fallen or moved. `Priorities` clears it.
        self.stale = np.zeros(0, bool)
        # The blocks of rows that no checkpoint has, as step ids shifted right by BLOCK_BITS.
        self._changed: list[Array] = []

    def add_column(self, name: str, dtype: type[np.generic]) -> Array:
        if not self.columns:
            self.lay_out()
        return self.columns.setdefault(name, np.zeros(self._capacity, dtype))

    def lay_out(self) -> None:
        """Give every episode its space, filled with zeros."""
        self.table.limit[:] = self.table.stop
        types, self.columns = {name: c.dtype for name, c in self.columns.items()}, {}
        self._compact(0)
        self.columns = {name: np.zeros(self._capacity, dtype) for name, dtype in types.items()}

    def positions(self, ranges: Ranges) -> Array:
        return spread(self.table.base[ranges.slots] + ranges.first, ranges.rows)

    def held(self) -> tuple[Array, Array]:
        """The step id and the position of every held row."""
        ranges = self.table.held(self.table.live())
        steps = spread(self.table.serial[ranges.slots] << ROW_BITS | ranges.first, ranges.rows)
        return steps, self.positions(ranges)

    def held_positions(self) -> Iterator[Array]:
        """The position of every held row, as many at a time as take little memory."""
        held = self.table.held(self.table.live())
        return (self.positions(held.take(some)) for some in in_portions(held))

    def reserve(self, slots: Array, stop: Array) -> None:
        """Make space for these episodes' rows up to `stop - 1`, before the table's `stop` moves."""
        table, short = self.table, stop > self.table.limit[slots]
        if not short.any():
            return
        sizes = _with_room(stop - table.first[slots], table.running[slots])
        if self._top + sizes[short].sum() > self._capacity:
            self._compact(int(sizes.sum()))
            # That takes spare room away, even from episodes that had enough.
            short = stop > table.limit[slots]
        slots = slots[short]
        old = self.positions(table.held(slots))
        self._allot(slots, sizes[short])
        new = self.positions(table.held(slots))
        for column in self.columns.values():
            column[new], column[old] = column[old], 0
        self.stale[old >> PAGE_BITS] = self.stale[new >> PAGE_BITS] = True

    def shrink(self, rows: int, running: int) -> None:
        """Give memory back if the rows and running episodes that are held need far less."""
        if self._capacity > 4 * rows + 64 * running + 4096:
            self._compact(0)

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

    def _compact(self, extra: int) -> None:
        table = self.table
        held = table.held(table.live())
        room = _with_room(held.rows, table.running[held.slots])
        sizes, old = np.minimum(table.limit[held.slots] - held.first, room), table.base[held.slots]
        self._top = 1
        self._allot(held.slots, sizes)
        pages = ((self._top + extra) * 3 // 2 >> PAGE_BITS) + 1
        self._capacity, self.stale = pages << PAGE_BITS, np.ones(pages, bool)
        columns = {name: np.zeros(self._capacity, c.dtype) for name, c in self.columns.items()}
        for some in in_portions(held) if columns else ():
            ranges = held.take(some)
            was, now = spread(old[some] + ranges.first, ranges.rows), self.positions(ranges)
            for name, column in columns.items():
                column[now] = self.columns[name][was]
        self.columns = columns

    def _allot(self, slots: Array, sizes: Array) -> None:
        table, first = self.table, self.table.first[slots]
        table.base[slots], table.limit[slots] = (
            self._top + sizes.cumsum() - sizes - first,
            first + sizes,
        )
        self._top += int(sizes.sum())


def in_portions(ranges: Ranges) -> list[Array]:
    """The ranges' numbers, in groups of about a million rows."""
    return groups(ranges.rows.cumsum() // _PORTION_ROWS)


def _with_room(rows: Array, running: Array) -> Array:
    return np.asarray(rows + running * (rows // 2 + 32))
