"""The episodes that a sample may use: filtered by tag, score and split, and drawn by weight."""

import numpy as np

from replaysvc_core.arrays import Array
from replaysvc_core.kernel import KERNEL
from replaysvc_core.ranges import grown
from replaysvc_core.sampling.episodes import PAGE, EpisodeColumns, Filter, drawn_stop

# Page p's sums are stored plus p times this, so that one binary search serves all pages.
_PAGE_STRIDE = 1 << 42


class Pool:
    """The episodes that can be drawn, with the weight of each.

    An episode weighs its rows if it has two or more; with `window`, its number of windows.
    """

    def __init__(self, episodes: EpisodeColumns, window: int | None, wanted: Filter | None) -> None:
        self.episodes = episodes
        self.window = window
        self.filter = wanted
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
        self._seen = episodes.changes

    def rows(self, slots: Array | slice) -> Array:
        """These episodes' rows that may be drawn; none for those that the filter leaves out."""
        rows: Array = drawn_stop(self.episodes, slots) - self.episodes.first[slots]
        return rows * self._mask[slots] if self.filter else rows

    def first(self, slots: Array) -> Array:
        """The first row of each of these episodes at which a sequence may start."""
        return np.asarray(self.episodes.first[slots])

    def starts(self, slots: Array | slice) -> Array:
        """At how many of these episodes' rows, from `first` on, a sequence may start."""
        unusable = 1 if self.window is None else self.window - 1
        return np.asarray(np.maximum(self.rows(slots) - unusable, 0))

    def weight(self, starts: Array) -> Array:
        return starts + (starts > 0) if self.window is None else starts

    def find(self, draws: Array) -> Array:
        """The episode for each 64-bit draw."""
        points = (draws % np.uint64(self.total)).view(np.int64)
        if len(self._totals) > 1:
            pages = KERNEL.search(self._before[1:], points)
            points += pages * _PAGE_STRIDE - self._before[pages]
        return KERNEL.search(self._sums, points)

    def _refresh_mask(self, wanted: Filter) -> None:
        episodes = self.episodes
        named, self._mask = episodes.named(wanted), grown(self._mask, len(episodes.stop))
        for low, high in _runs(episodes.page_changes > self._seen):
            slots = slice(low * PAGE, min(high * PAGE, len(episodes.stop)))
            passes = named[slots] & ~(episodes.running[slots] & wanted.ended)
            if wanted.min_score is not None:
                passes &= episodes.score[slots] >= wanted.min_score
            if wanted.max_score is not None:
                passes &= episodes.score[slots] <= wanted.max_score
            self._mask[slots] = passes

    def _changed_pages(self) -> Array:
        return self.episodes.page_changes


def _runs(flags: Array) -> list[list[int]]:
    """The start and the stop of each run of true flags."""
    padded = np.concatenate([[False], flags, [False]])
    runs: list[list[int]] = np.flatnonzero(padded[1:] != padded[:-1]).reshape(-1, 2).tolist()
    return runs
