"""Which source holds which rows of each episode, and how much of each source is still held."""

import bisect
from operator import itemgetter
from typing import NamedTuple

from replaysvc.engine.state.episodes import EpisodeTable
from replaysvc.storage.row_source import RowSource


class Part(NamedTuple):
    """Rows `first` to `stop - 1` of an episode. Row r is row `base + r` of the source."""

    first: int
    stop: int
    source: RowSource
    base: int

    def clip(self, first: int, stop: int) -> "Part":
        return Part(max(self.first, first), min(self.stop, stop), self.source, self.base)


class Placement:
    """Which block or segment holds each episode's large fields.

    Most episodes lie whole in one source, which the table's `home` column names.

    The others, among them all that are not sealed yet, have a list of parts.
    """

    def __init__(self, table: EpisodeTable) -> None:
        self._table = table
        self.scattered: dict[str, list[Part]] = {}
        # Sources that hold live rows, and how many, by number.
        self.sources: dict[int, RowSource] = {}
        self.live: dict[int, int] = {}
        # Each source's size, in proportion to its live rows.
        self.nbytes = 0

    def parts(self, slot: int, first: int, stop: int) -> list[Part]:
        """The parts that make up these held rows, in order."""
        table = self._table
        home = table.home.item(slot)
        if home >= 0:
            return [Part(first, stop, self.sources[home], table.home_base.item(slot))]
        parts = self.scattered[table.ids[slot]]
        low = bisect.bisect_right(parts, first, key=itemgetter(1))
        high = bisect.bisect_left(parts, stop, key=itemgetter(0))
        return [part.clip(first, stop) for part in parts[low:high]]

    def all_parts(self, slot: int) -> list[Part]:
        return self.parts(slot, self._table.first.item(slot), self._table.stop.item(slot))

    def slots_in(self, numbers: set[int]) -> list[int]:
        """The episodes that have live rows in any of these sources."""
        table = self._table
        slots = [
            table.slots[episode]
            for episode, parts in self.scattered.items()
            if any(part.source.number in numbers for part in parts)
        ]
        for number in numbers:
            slots += (table.home[: table.count] == number).nonzero()[0].tolist()
        return sorted(slots)

    def append(self, slot: int, part: Part) -> None:
        """Add rows after the episode's last. Call it before the table's `stop` moves."""
        self._scatter(slot).append(part)
        self.count(part.source, part.stop - part.first)

    def replace(self, slot: int, new: Part) -> None:
        """Move rows to another source, as far as they are still held."""
        table = self._table
        new = new.clip(table.first.item(slot), table.stop.item(slot))
        if new.first >= new.stop:
            return
        parts = self._scatter(slot)
        self.count(new.source, new.stop - new.first)
        before = [part.clip(0, new.first) for part in parts if part.first < new.first]
        after = [part.clip(new.stop, part.stop) for part in parts if part.stop > new.stop]
        self._release(parts, new.first, new.stop)
        parts[:] = [*before, new, *after]
        if (new.first, new.stop) == (table.first[slot], table.stop[slot]):
            del self.scattered[table.ids[slot]]
            table.home[slot], table.home_base[slot] = new.source.number, new.base

    def trim(self, slot: int, first: int) -> None:
        """Let go of the rows before `first`. Call it before the table's `first` moves."""
        table = self._table
        home, gone = table.home.item(slot), first == table.stop[slot]
        if home >= 0:
            self.count(self.sources[home], table.first.item(slot) - first)
            table.home[slot] = -1 if gone else home
            return
        parts = self.scattered[table.ids[slot]]
        touched = bisect.bisect_left(parts, first, key=itemgetter(0))
        self._release(parts[:touched], 0, first)
        parts[:touched] = [p.clip(first, p.stop) for p in parts[:touched] if p.stop > first]
        if gone:
            del self.scattered[table.ids[slot]]

    def count(self, source: RowSource, rows: int) -> None:
        """Change the number of live rows in a source."""
        old = self.live.get(source.number, 0)
        new = old + rows
        self.nbytes += source.nbytes * new // source.rows - source.nbytes * old // source.rows
        if new:
            self.live[source.number], self.sources[source.number] = new, source
        elif old:
            del self.live[source.number], self.sources[source.number]

    def _release(self, parts: list[Part], first: int, stop: int) -> None:
        for part in parts:
            overlap = min(part.stop, stop) - max(part.first, first)
            if overlap > 0:
                self.count(part.source, -overlap)

    def _scatter(self, slot: int) -> list[Part]:
        table = self._table
        if table.home[slot] >= 0:
            self.scattered[table.ids[slot]] = self.all_parts(slot)
            table.home[slot] = -1
        return self.scattered.setdefault(table.ids[slot], [])
