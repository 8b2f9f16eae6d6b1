"""The episodes that a sample may use: filtered by tag, score and split, and drawn by weight."""

from typing import NamedTuple

import numpy as np

from replaysvc_core.arrays import Array
from replaysvc_core.options import SampleOptions, is_valid
from replaysvc_core.ranges import grown
from replaysvc_core.sampling.episodes import PAGE, EpisodeColumns, drawn_stop, maybe_changed
from replaysvc_core.tags import tag_test

# Page p's sums are stored plus p times this, so that one binary search serves all pages.
_PAGE_STRIDE = 1 << 42


class Filter(NamedTuple):
    """The conditions that an episode must meet to be sampled."""

    tags: tuple[str, ...]
    min_score: float | None
    max_score: float | None
    split: str | None
    valid_fraction: float
    ended: bool

    def __str__(self) -> str:
        given = {key: value for key, value in self._asdict().items() if value not in (None, ())}
        if not self.split:
            del given["valid_fraction"]
        if not self.ended:
            del given["ended"]
        return ", ".join(f"{key}={value!r}" for key, value in given.items())


def filter_of(options: SampleOptions) -> Filter | None:
    found = Filter(*(getattr(options, key) for key in Filter._fields))
    return None if (*found[:4], found.ended) == ((), None, None, None, False) else found


class Matches:
    """Which episodes pass a filter. Tags and ids are looked at only when they are new."""

    def __init__(self, wanted: Filter) -> None:
        self._filter = wanted
        self._layout = self._seen = -1
        # For each slot: whether its tags and split pass, and whether its score and state do too.
        self._named = np.zeros(0, bool)
        self._mask = np.zeros(0, bool)

    def refresh(self, episodes: EpisodeColumns) -> Array:
        if self._layout != episodes.layout:
            self._layout, self._seen = episodes.layout, -1
        if self._seen != episodes.changes:
            self._named = grown(self._named, len(episodes.stop))
            self._mask = grown(self._mask, len(episodes.stop))
            slots = maybe_changed(episodes.page_changes, episodes.count, self._seen)
            relabelled = slots[episodes.labelled[slots] > self._seen]
            self._named[relabelled] = False
            self._named[self._passing(episodes, relabelled)] = True
            passes, (_, low, high, _, _, ended) = self._named[slots], self._filter
            if ended:
                passes &= ~episodes.running[slots]
            if low is not None:
                passes &= episodes.score[slots] >= low
            if high is not None:
                passes &= episodes.score[slots] <= high
            self._mask[slots], self._seen = passes, episodes.changes
        return self._mask

    def _passing(self, episodes: EpisodeColumns, slots: Array) -> list[int]:
        tags, _, _, split, fraction, _ = self._filter
        kept: list[int] = slots.tolist()
        for has_tag in map(tag_test, tags):
            kept = [slot for slot in kept if has_tag(episodes.tags[slot])]
        if split:
            kept = [s for s in kept if is_valid(episodes.ids[s], fraction) == (split == "valid")]
        return kept


class Pool:
    """The episodes that can be drawn, with the weight of each.

    An episode weighs its rows if it has two or more; with `window`, its number of windows.
    """

    def __init__(self, episodes: EpisodeColumns, window: int | None, wanted: Filter | None) -> None:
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
        # For each page, the number of the last change that moved a start in it.
        self.page_changes = np.zeros(0, np.int64)

    @property
    def total_starts(self) -> int:
        return int(self._totals[:, 1].sum())

    def refresh(self) -> None:
        episodes = self.episodes
        if self._seen == episodes.changes:
            return
        if self._matches:
            self._mask = self._matches.refresh(episodes)
        self.page_changes = self._changed_pages()
        pages = -(-episodes.count // PAGE)
        if pages != len(self._totals):
            self._sums = np.resize(self._sums, pages * PAGE)
            self._totals = np.resize(self._totals, (pages, 2))
        for page in np.flatnonzero(self.page_changes[:pages] > self._seen).tolist():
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
        """These episodes' rows that may be drawn; none for those that the filter leaves out."""
        rows: Array = drawn_stop(self.episodes, slots) - self.episodes.first[slots]
        return rows if self._mask is None else rows * self._mask[slots]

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
        points = (draws % np.uint64(self.total)).astype(np.int64)
        pages = self._before.searchsorted(points, "right") - 1
        return self._sums.searchsorted(points - self._before[pages] + pages * _PAGE_STRIDE, "right")

    def _changed_pages(self) -> Array:
        return self.episodes.page_changes
