"""Which source holds which rows of each episode.

An episode is a list of parts, each a stretch of one source. All lists lie in the same few arrays,
so that any number of episodes are looked up, extended or trimmed at once. A part's key is its
list's position and its own last row. The keys rise through all lists, so one search finds any row.
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from replaysvc.engine.state.episodes import EpisodeTable
from replaysvc.engine.state.sources import Sources
from replaysvc.storage.row_source import RowSource
from replaysvc_core.arrays import Array
from replaysvc_core.ranges import heads, spread, tails
from replaysvc_core.sampling.cells import PADDING, Stretches
from replaysvc_core.sampling.episodes import Ranges
from replaysvc_core.update import ROW_BITS, ROW_MASK

# A few running episodes get more spare room, up to this in all, so that their lists move less
# often.
_SPARE = 1024


class Placement:
    """The lists of parts.

    The episode table has each list's position, length and room, and the row up to which the
    episode is sealed. Parts that have been trimmed away stay in a list until it moves.
    """

    _keys: Array
    # The lists reach up to here.
    _top: int

    def __init__(self, table: EpisodeTable, sources: Sources) -> None:
        self._table = table
        self._sources = sources
        self._allocate(0)

    def find(self, ranges: Ranges) -> Stretches:
        """The stretches that make up these held rows, in order."""
        slots, first, stop = ranges
        lists = self._table.parts_at[slots] << ROW_BITS
        parts, owner = self._search(lists | first), np.arange(len(slots))
        (longer,) = (self._keys[parts] < lists + stop - 1).nonzero()
        if len(longer):
            counts = np.ones(len(slots), np.int64)
            counts[longer] += self._search((lists + stop - 1)[longer]) - parts[longer]
            parts, owner = spread(parts, counts), owner.repeat(counts)
            stop = np.minimum((self._keys[parts] & ROW_MASK) + 1, stop[owner])
            first, starts = np.roll(stop, 1), first
            first[counts.cumsum() - counts] = starts
        return Stretches(owner, self._source[parts], self._base[parts] + first, stop - first)

    def unsealed(self) -> Ranges:
        """The held rows that are still in blocks."""
        table = self._table
        first = np.maximum(table.first[: table.count], table.sealed[: table.count])
        (slots,) = (first < table.stop[: table.count]).nonzero()
        return Ranges(slots, first[slots], table.stop[slots])

    def held_in(self, sources: Iterable[RowSource]) -> Ranges:
        """The held rows that are in these sources."""
        table, wanted = self._table, np.zeros(len(self._sources.rows), bool)
        wanted[list(map(self._sources.index, sources))] = True
        wanted[PADDING] = False
        (parts,) = wanted[self._source[: self._top * wanted.any()]].nonzero()
        slots, keys = table.by_serial(self._serial[parts].astype(np.int64)), self._keys[parts]
        at, stop = table.parts_at[slots], (keys & ROW_MASK) + 1
        first = np.where(parts > at, (self._keys[parts - 1] & ROW_MASK) + 1, 0)
        first = np.maximum(first, table.first[slots])
        current = (at <= parts) & (parts < at + table.parts[slots]) & (first < stop)
        return Ranges(slots, first, stop).take(current)

    def append(self, ranges: Ranges, source: Array, start: Array) -> None:
        """Add parts after their episodes' last ones. The ranges are in order."""
        table, slots = self._table, ranges.slots
        (leading,) = heads(slots).nonzero()
        leading_slots, counts = slots[leading], np.diff(leading, append=len(slots))
        self._reserve(leading_slots, counts)
        self._write(
            spread(table.parts_at[leading_slots] + table.parts[leading_slots], counts),
            ranges,
            source,
            start,
        )
        table.parts[leading_slots] += counts

    def append_one(self, slot: int, first: int, block: RowSource) -> None:
        """`append` in plain numbers, for a whole block."""
        table = self._table
        if table.parts.item(slot) == table.parts_room.item(slot):
            self._reserve(np.array([slot]), np.ones(1, np.int64))
        at, parts, index = (
            table.parts_at.item(slot),
            table.parts.item(slot),
            self._sources.add(block),
        )
        self._keys[at + parts] = (at << ROW_BITS) + first + block.rows - 1
        self._source[at + parts], self._base[at + parts] = index, -first
        self._serial[at + parts], table.parts[slot] = table.serial.item(slot), parts + 1
        self._sources.hold_one(index, block.rows)

    def release(self, ranges: Ranges) -> None:
        """Let go of rows that are being erased or moved."""
        found = self.find(ranges)
        self._sources.hold(found.source, -found.rows)

    def replace(self, ranges: Ranges, source: Array, start: Array) -> None:
        """Move held rows into segments.

        The ranges are in order, and each begins where a part, or the range before it, does.
        """
        table, (slots, first, stop) = self._table, ranges
        leading, last = heads(slots), tails(slots)
        leading_slots = slots[leading]
        self._reserve(leading_slots, np.diff(leading.nonzero()[0], append=len(slots)))
        self.release(ranges)
        at = table.parts_at[slots]
        low, high = self._search(at << ROW_BITS | first), self._search((at << ROW_BITS) + stop)
        # After each new part come the old ones up to the next new part, or to the list's end.
        end = at + table.parts[slots]
        kept = np.maximum(np.where(last, end, np.roll(low, -1)) - high, 0)
        before = (kept + 1).cumsum() - (kept + 1)
        places = before + (low - before)[leading][leading.cumsum() - 1]
        old, new = spread(high, kept), spread(places + 1, kept)
        for column in self._columns():
            column[new] = column[old]
        self._write(places, ranges, source, start)
        new_end = (places + 1 + kept)[last]
        spare = np.maximum(end[last] - new_end, 0)
        self._keys[spread(new_end, spare)] = (at[last] << ROW_BITS | ROW_MASK).repeat(spare)
        table.parts[leading_slots] = new_end - at[last]
        table.sealed[leading_slots] = np.maximum(table.sealed[leading_slots], stop[last])
        table.changed(leading_slots)
        table.moved[leading_slots] = table.changes

    def compact(self, extra: int = 0) -> None:
        """Keep only the lists of held episodes, with space for `extra` more parts."""
        table, live = self._table, self._table.live()
        low, counts = self._held(live)
        room = np.where(table.running[live], table.parts_room[live], counts)
        old = self._columns()
        self._allocate((int(room.sum()) + extra) * 3 // 2)
        self._move(live, low, counts, room, old)

    def _search(self, keys: Array) -> Array:
        return self._keys[: self._top].searchsorted(keys)

    def _write(self, places: Array, ranges: Ranges, source: Array, start: Array) -> None:
        slots, first, stop = ranges
        self._keys[places] = (self._table.parts_at[slots] << ROW_BITS) + (stop - 1)
        self._source[places], self._base[places] = source, start - first
        self._serial[places] = self._table.serial[slots]
        self._sources.hold(source, stop - first)

    def _reserve(self, slots: Array, extra: Array) -> None:
        """Make room for more parts in these episodes' lists."""
        table = self._table
        # Compacting takes spare room away, even from lists that had enough.
        while (short := table.parts[slots] + extra > table.parts_room[slots]).any():
            short_slots = slots[short]
            low, counts = self._held(short_slots)
            room = counts + extra[short]
            room += table.running[short_slots] * np.maximum(
                room, min(_SPARE // len(short_slots), 16)
            )
            if self._top + room.sum() <= len(self._keys):
                self._move(short_slots, low, counts, room, self._columns())
                return
            self.compact(2 * int((self._held(slots)[1] + extra).sum()) + _SPARE)

    def _held(self, slots: Array) -> tuple[Array, Array]:
        """The position of each episode's first part with held rows, and the parts from there on."""
        at, parts = self._table.parts_at[slots], self._table.parts[slots]
        low = self._search(at << ROW_BITS | self._table.first[slots])
        return low, (at + parts - low) * (parts > 0)

    def _move(self, slots: Array, low: Array, counts: Array, room: Array, old: list[Array]) -> None:
        """Copy parts out of the `old` columns into new lists."""
        table, at = self._table, self._top + room.cumsum() - room
        top, self._top = self._top, self._top + int(room.sum())
        self._keys[top : self._top] = (at << ROW_BITS | ROW_MASK).repeat(room)
        sources, targets = spread(low, counts), spread(at, counts)
        self._keys[targets] = (at << ROW_BITS).repeat(counts) | old[0][sources] & ROW_MASK
        for column, was in zip(self._columns()[1:], old[1:], strict=True):
            column[targets] = was[sources]
        table.parts_at[slots], table.parts[slots], table.parts_room[slots] = at, counts, room

    def _columns(self) -> list[Array]:
        return [self._keys, self._source, self._base, self._serial]

    def _allocate(self, capacity: int) -> None:
        self._top = 0
        # Row r of a part is row `base + r` of its source. Spare room has the greatest key.
        self._keys, self._base = (np.zeros(capacity + 64, np.int64) for _ in range(2))
        self._source, self._serial = (np.zeros(capacity + 64, np.int32) for _ in range(2))
