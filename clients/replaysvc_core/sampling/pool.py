"""The episodes and starts that a sample may use: filtered, and drawn by weight."""

import numpy as np

from replaysvc_core.arrays import Array
from replaysvc_core.kernel import KERNEL
from replaysvc_core.ranges import grown
from replaysvc_core.sampling.draws import as_fractions
from replaysvc_core.sampling.episodes import PAGE, EpisodeColumns, Filter, drawn_stop, within_bounds
from replaysvc_core.sampling.groups import Groups
from replaysvc_core.sampling.true_rows import TrueRows
from replaysvc_core.update import ROW_BITS, ROW_MASK

# Page p's sums are stored plus p times this, so that one binary search serves all pages.
_PAGE_STRIDE = 1 << 42


class Pool:
    """The episodes that can be drawn, with the weight of each.

    An episode weighs its rows if it has two or more. With `window` or `where`, its starts.
    """

    def __init__(self, episodes: EpisodeColumns, window: int | None, wanted: Filter | None) -> None:
        self.episodes = episodes
        self.window = window
        self.filter = wanted
        self.where = wanted.where if wanted else ()
        self.groups = Groups(episodes, wanted.named) if wanted and wanted.named.balance else None
        self._mask = np.zeros(0, bool)
        self._seen = -1
        self._sums = np.zeros(0, np.int64)
        # For each page, its weight and its number of starts.
        self._totals = np.zeros((0, 2), np.int64)
        self._before = np.zeros(1, np.int64)
        self.total = 0
        # For each page, the number of the last change that moved a start in it.
        self.page_changes = np.zeros(0, np.int64)

    @property
    def total_starts(self) -> int:
        return int(self._totals[:, 1].sum())

    def refresh(self) -> None:
        episodes = self.episodes
        if self._seen == episodes.changes:
            return
        if self.filter:
            self._refresh_mask(self.filter)
        self.page_changes = self._changed_pages()
        pages = -(-episodes.count // PAGE)
        if pages != len(self._totals):
            self._sums = np.resize(self._sums, pages * PAGE)
            self._totals = np.resize(self._totals, (pages, 2))
        for low, high in _runs(self.page_changes[:pages] > self._seen):
            starts = self.starts(slice(low * PAGE, min(high * PAGE, episodes.count)))
            starts = grown(starts, (high - low) * PAGE).reshape(-1, PAGE)
            sums = self._sums[low * PAGE : high * PAGE].reshape(-1, PAGE)
            self.weight(starts).cumsum(axis=1, out=sums)
            self._totals[low:high, 0], self._totals[low:high, 1] = sums[:, -1], starts.sum(axis=1)
            sums += np.arange(low, high)[:, None] * _PAGE_STRIDE
        self._before = np.concatenate([[0], self._totals[:, 0].cumsum()])
        self.total = int(self._before[-1])
        if self.groups:
            stale = self.page_changes > self._seen
            self.groups.refresh(stale, lambda slots: self.weight(self.starts(slots)))
        self._seen = episodes.changes

    def rows(self, slots: Array | slice) -> Array:
        """These episodes' rows that may be drawn; none for those that the filter leaves out."""
        rows: Array = drawn_stop(self.episodes, slots) - self.episodes.first[slots]
        return rows * self._mask[slots] if self.filter else rows

    def first(self, slots: Array | slice) -> Array:
        """The first row of each of these episodes at which a sequence fits."""
        return np.asarray(self.episodes.first[slots])

    def span(self, slots: Array | slice) -> Array:
        """At how many of these episodes' rows, from `first` on, a sequence fits."""
        unusable = 1 if self.window is None else self.window - 1
        return np.asarray(np.maximum(self.rows(slots) - unusable, 0))

    def starts(self, slots: Array | slice) -> Array:
        """At how many of those a sequence may start."""
        if not self.where:
            return self.span(slots)
        true, low = self._true_rows, self._step(slots, self.first(slots))
        return np.asarray(true.below(low + self.span(slots)) - true.below(low))

    def start(self, slots: Array, numbers: Array) -> Array:
        """The row of each episode that has so many starts before it."""
        if not self.where:
            return np.asarray(self.first(slots) + numbers)
        below = self._true_rows.below(self._step(slots, self.first(slots)))
        return self._true_rows.member(below + numbers) & ROW_MASK

    def runs(self, slots: Array) -> tuple[Array, Array, Array]:
        """For each run of starts: its episode's place in `slots`, its first row, and its length."""
        first, span = self.first(slots), self.span(slots)
        if not self.where:
            return span.nonzero()[0], first[span > 0], span[span > 0]
        low = self._step(slots, first)
        owner, steps, counts = self._true_rows.runs(low, low + span)
        return owner, steps & ROW_MASK, counts

    def allows(self, slots: Array, rows: Array) -> Array | bool:
        """Whether `where` lets a sequence start at each of these rows."""
        return not self.where or self._true_rows.has(self._step(slots, rows))

    def weight(self, starts: Array) -> Array:
        return starts if self.window or self.where else starts + (starts > 0)

    def find_like(self, draws: Array, slots: Array) -> Array:
        """As `find`, but each row of draws stays in the group of its slot, if there are groups."""
        if not self.groups:
            return self.find(draws)
        groups = self.groups.of(slots).repeat(draws.shape[1])
        return self.groups.find(groups, as_fractions(draws.ravel())).reshape(draws.shape)

    def find(self, draws: Array) -> Array:
        """The episode for each 64-bit draw."""
        points = (draws % np.uint64(self.total)).view(np.int64)
        if len(self._totals) > 1:
            pages = KERNEL.search(self._before[1:], points)
            points += pages * _PAGE_STRIDE - self._before[pages]
        return KERNEL.search(self._sums, points)

    @property
    def _true_rows(self) -> TrueRows:
        return self.episodes.true_rows.get(self.where) or TrueRows()

    def _step(self, slots: Array | slice, rows: Array) -> Array:
        return np.asarray((self.episodes.serial[slots] << ROW_BITS) + rows)

    def _refresh_mask(self, wanted: Filter) -> None:
        episodes = self.episodes
        named, self._mask = episodes.named(wanted.named), grown(self._mask, len(episodes.stop))
        for low, high in _runs(episodes.page_changes > self._seen):
            slots = slice(low * PAGE, min(high * PAGE, len(episodes.stop)))
            self._mask[slots] = (named[slots] != 0) & within_bounds(episodes, slots, wanted)

    def _changed_pages(self) -> Array:
        return self.episodes.page_changes


def _runs(flags: Array) -> list[list[int]]:
    """The start and the stop of each run of true flags."""
    padded = np.concatenate([[False], flags, [False]])
    runs: list[list[int]] = np.flatnonzero(padded[1:] != padded[:-1]).reshape(-1, 2).tolist()
    return runs
