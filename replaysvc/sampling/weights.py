"""Draws episodes in proportion to a weight, in time that does not grow with their number."""

from typing import Protocol

import numpy as np

from replaysvc_client._arrays import Array

# Episodes are kept in pages. A change recomputes one page's sums and the short list of page totals.
PAGE_BITS = 10
_PAGE = 1 << PAGE_BITS
# Page p's sums are stored plus p times this, so that one binary search serves all pages.
_PAGE_STRIDE = 1 << 42


class Episodes(Protocol):
    """Episodes in order. One holds rows `first` to `stop - 1`; an erased one holds none."""

    count: int
    first: Array
    stop: Array
    # The number of changes so far, and for each page its value at the page's last change.
    changes: int
    page_changes: Array


class Weights:
    """An episode weighs its rows if it has two or more; with `window`, its number of windows."""

    def __init__(self, window: int | None) -> None:
        self._window = window
        self._seen = -1
        self._sums = np.zeros(0, np.int64)
        self._totals = np.zeros(0, np.int64)
        self._before = np.zeros(1, np.int64)
        self.total = 0

    def refresh(self, episodes: Episodes) -> None:
        if self._seen == episodes.changes:
            return
        pages = -(-episodes.count // _PAGE)
        if pages != len(self._totals):
            self._sums = np.resize(self._sums, pages * _PAGE)
            self._totals = np.resize(self._totals, pages)
        for page in np.flatnonzero(episodes.page_changes[:pages] > self._seen).tolist():
            start = page * _PAGE
            stop = min(start + _PAGE, episodes.count)
            rows = episodes.stop[start:stop] - episodes.first[start:stop]
            weights = np.zeros(_PAGE, np.int64)
            if self._window is None:
                weights[: len(rows)] = np.where(rows > 1, rows, 0)
            else:
                weights[: len(rows)] = np.maximum(rows - (self._window - 1), 0)
            sums = weights.cumsum()
            self._totals[page] = sums[-1]
            self._sums[start : start + _PAGE] = sums + page * _PAGE_STRIDE
        self._before = np.concatenate([[0], self._totals.cumsum()])
        self.total = int(self._before[-1])
        self._seen = episodes.changes

    def find(self, draws: Array) -> Array:
        """The episode for each 64-bit draw."""
        points = (draws % np.uint64(self.total)).astype(np.int64)
        pages = self._before.searchsorted(points, "right") - 1
        return self._sums.searchsorted(points - self._before[pages] + pages * _PAGE_STRIDE, "right")
