"""The episodes that a sample may use, drawn by weight in time that their number does not change."""

import numpy as np

from replaysvc_client._arrays import Array

from .episodes import PAGE, Episodes
from .filters import Filter, Matches

# Page p's sums are stored plus p times this, so that one binary search serves all pages.
_PAGE_STRIDE = 1 << 42


class Pool:
    """An episode weighs its rows if it has two or more; with `window`, its number of windows."""

    def __init__(self, episodes: Episodes, window: int | None, wanted: Filter | None) -> None:
        self.episodes = episodes
        self.window = window
        self.filter = wanted
        self._matches = wanted and Matches(wanted)
        self._mask: Array | None = None
        self._seen = -1
        self._sums = np.zeros(0, np.int64)
        # For each page, its weight and its number of starts.
        self._totals = np.zeros((0, 2), np.int64)
        self._before = np.zeros(1, np.int64)
        self.total = 0

    @property
    def total_starts(self) -> int:
        return int(self._totals[:, 1].sum())

    def refresh(self) -> None:
        episodes = self.episodes
        if self._seen == episodes.changes:
            return
        if self._matches:
            self._mask = self._matches.refresh(episodes)
        pages = -(-episodes.count // PAGE)
        if pages != len(self._totals):
            self._sums = np.resize(self._sums, pages * PAGE)
            self._totals = np.resize(self._totals, (pages, 2))
        for page in np.flatnonzero(episodes.page_changes[:pages] > self._seen).tolist():
            start = page * PAGE
            starts = self.starts(slice(start, min(start + PAGE, episodes.count)))
            weights = np.zeros(PAGE, np.int64)
            weights[: len(starts)] = self.weight(starts)
            sums = weights.cumsum()
            self._totals[page] = sums[-1], starts.sum()
            self._sums[start : start + PAGE] = sums + page * _PAGE_STRIDE
        self._before = np.concatenate([[0], self._totals[:, 0].cumsum()])
        self.total = int(self._before[-1])
        self._seen = episodes.changes

    def rows(self, slots: Array | slice) -> Array:
        """The rows that these episodes hold; none for those that the filter leaves out."""
        rows: Array = self.episodes.stop[slots] - self.episodes.first[slots]
        return rows if self._mask is None else rows * self._mask[slots]

    def starts(self, slots: Array | slice) -> Array:
        """At how many of these episodes' rows, from the first on, a sequence may start."""
        unusable = 1 if self.window is None else self.window - 1
        return np.asarray(np.maximum(self.rows(slots) - unusable, 0))

    def weight(self, starts: Array) -> Array:
        return starts + (starts > 0) if self.window is None else starts

    def find(self, draws: Array) -> Array:
        """The episode for each 64-bit draw."""
        points = (draws % np.uint64(self.total)).astype(np.int64)
        pages = self._before.searchsorted(points, "right") - 1
        return self._sums.searchsorted(points - self._before[pages] + pages * _PAGE_STRIDE, "right")
