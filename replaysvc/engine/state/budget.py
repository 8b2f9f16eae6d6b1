"""FIFO erasure: which rows must go for a dataset to fit its budget.

Rows go in the order in which they arrived, which is interpolated inside an episode. An ended
episode that is whole, and would fit the budget, goes at once when its row 0 is the oldest. A
running one keeps its last row. With `erase="rows"`, no episode goes at once.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from replaysvc.engine.state.episodes import EpisodeTable
from replaysvc.engine.state.mutable import References
from replaysvc.engine.state.placement import Placement
from replaysvc.engine.state.sources import Sources
from replaysvc_core.arrays import Array
from replaysvc_core.info import StoredSettings
from replaysvc_core.ranges import spread, tails
from replaysvc_core.sampling.episodes import Ranges, arrival, pace

# The most erasures that are put in order at one time.
_AT_ONCE = 1 << 16


class _Due(NamedTuple):
    """The episodes that hold the oldest rows."""

    slots: Array
    # Whether each goes whole, and otherwise how many of its rows may go one by one.
    whole: Array
    counts: Array
    # The rows that all of that comes to.
    rows: int


class Budget:
    """Decides which rows to erase, oldest first, when a dataset is over its budget."""

    def __init__(
        self, table: EpisodeTable, placement: Placement, sources: Sources, references: References
    ) -> None:
        self._table = table
        self._placement = placement
        self._sources = sources
        self._references = references
        # In this layout of the table, the episodes before slot `_low` are all erased.
        self._layout, self._low = table.layout, 0

    def update(self, slots: Array) -> None:
        """Call it after these episodes have gained or lost rows, or have ended."""
        table, first = self._table, self._table.first[slots]
        erasable = table.stop[slots] - first > table.running[slots]
        table.oldest[slots] = np.where(erasable, arrival(table, slots, first), np.inf)

    def update_running(self, slot: int) -> None:
        """`update` in plain numbers, for a running episode that has gained rows."""
        table, born = self._table, self._table.born.item(slot)
        step = (table.last.item(slot) - born) / (table.stop.item(slot) - 1)
        table.oldest[slot] = born + step * table.first.item(slot)

    def choose(
        self, steps: int, rows: int, clock: int, settings: StoredSettings, scale: int
    ) -> Ranges | None:
        """Rows to erase, if any, to fit `scale` budgets. Call it again once they have been."""
        stored = self._sources.nbytes + self._references.nbytes
        excess_steps = steps - scale * settings.max_steps if settings.max_steps else 0
        excess_bytes = stored - scale * settings.max_bytes if settings.max_bytes else 0
        if excess_steps <= 0 and excess_bytes <= 0:
            return None
        wanted = max(excess_steps, -(-excess_bytes * rows // max(1, stored)))
        if (erased := self.erasures(wanted, clock, settings)) is None:
            return None
        enough = self.steps_in(erased).cumsum() >= excess_steps
        if excess_bytes > 0:
            enough &= self.bytes_in(erased).cumsum() >= excess_bytes
        return self.up_to(erased.take(slice(np.count_nonzero(~enough) + 1)), settings)

    def erasures(self, rows: int, clock: int, settings: StoredSettings) -> Ranges | None:
        """The next ones in order, for about so many rows. Each is a whole episode, or one row."""
        table, wanted = self._table, min(_AT_ONCE, rows)
        if (found := self._oldest(wanted, clock, settings)) is None:
            return None
        (slots, whole, counts, _), until = found
        owner, row = np.arange(len(slots)).repeat(counts), spread(table.first[slots], counts)
        ages = arrival(table, slots[owner], row)
        order = ages.argsort(kind="stable")[: min(wanted, np.count_nonzero(ages <= until))]
        owner, row = owner[order], row[order]
        return Ranges(slots[owner], row, np.where(whole[owner], table.stop[slots[owner]], row + 1))

    def up_to(self, erased: Ranges, settings: StoredSettings) -> Ranges:
        """What some erasures come to, as one range for each episode."""
        table, order = self._table, np.lexsort((erased.stop, erased.slots))
        slots, _, stop = erased.take(order[tails(erased.slots[order])])
        if settings.erase == "episodes":
            # An ended episode's last row is of no use alone.
            stop = stop + (~table.running[slots] & (stop == table.stop[slots] - 1))
        return Ranges(slots, table.first[slots], stop)

    def steps_in(self, ranges: Ranges) -> Array:
        """An episode's last row is no step."""
        return np.asarray(ranges.rows - (ranges.stop == self._table.stop[ranges.slots]))

    def _oldest(
        self, wanted: int, clock: int, settings: StoredSettings
    ) -> tuple[_Due, float] | None:
        """Those with rows that came by a certain time, which makes them about `wanted` rows."""
        table = self._table
        if self._layout != table.layout:
            self._layout, self._low = table.layout, 0
        while self._low < table.count and table.first[self._low] == table.stop[self._low]:
            self._low += 1
        oldest = self._ages(min(table.oldest[self._low], clock)).min(initial=np.inf)
        if oldest == np.inf:
            return None
        # A row arrives at every tick, but some have been erased out of turn.
        span, due = wanted, self._due(oldest + wanted, wanted, settings)
        while due.rows < wanted and oldest + span < clock:
            more = self._due(oldest + 4 * span, wanted, settings)
            if more.counts.sum() > 8 * wanted + 2 * len(more.slots):
                break
            span, due = 4 * span, more
        return due, oldest + span

    def _ages(self, until: float) -> Array:
        """The `oldest` column from `_low` on, as far as episodes began by this time."""
        table = self._table
        return table.oldest[self._low : table.born[: table.count].searchsorted(int(until), "right")]

    def _due(self, until: float, most: int, settings: StoredSettings) -> _Due:
        table = self._table
        slots = self._low + (self._ages(until) <= until).nonzero()[0]
        first, stop, ended = table.first[slots], table.stop[slots], ~table.running[slots]
        by_row = settings.erase == "rows"
        whole = ended & (not by_row) & (first == 0) & (stop - 1 <= (settings.max_steps or np.inf))
        if settings.max_bytes and whole.any():
            whole[whole] = self.bytes_in(table.held(slots[whole])) <= settings.max_bytes
        whole |= ended & (first == stop - 1)
        # With one to spare, against rounding.
        came = (until - table.born[slots]) / np.maximum(pace(table, slots), 1e-12) + 2
        counts = np.minimum(np.minimum(came, stop - 1 + (ended & by_row)) - first, most).astype(
            np.int64
        )
        counts = np.where(whole, 1, np.maximum(counts, 1))
        return _Due(slots, whole, counts, int(np.where(whole, stop - first, counts).sum()))

    def bytes_in(self, ranges: Ranges) -> Array:
        """What each of these ranges takes of the byte budget."""
        found, sources = self._placement.find(ranges), self._sources
        sizes = found.rows * (sources.size[found.source] / sources.rows[found.source])
        return np.asarray(np.bincount(found.owner, sizes) + self._references.nbytes_in(ranges))
