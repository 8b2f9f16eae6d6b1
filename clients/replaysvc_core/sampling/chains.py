"""Chains: the episodes that one environment played in a row, and the windows that cross them.

An episode names its predecessor by the step id after that one's last row. The link holds only
while the predecessor ends there and the episode still has its row 0, so any lost row breaks it.
"""

from collections.abc import Callable, Iterator

import numpy as np

from replaysvc_core.arrays import Array
from replaysvc_core.ranges import distinct, grown
from replaysvc_core.sampling.episodes import PAGE_BITS, EpisodeColumns, Filter, maybe_changed
from replaysvc_core.sampling.pool import Pool
from replaysvc_core.update import ROW_BITS

Step = Callable[[EpisodeColumns, Array], Array]


def before(episodes: EpisodeColumns, slots: Array) -> Array:
    """The slot of each episode's predecessor, or one that holds no rows."""
    found = _named_before(episodes, slots)
    joins = (episodes.serial[found] << ROW_BITS) + episodes.stop[found] == episodes.follows[slots]
    return np.where(joins & (episodes.first[slots] == 0), found, episodes.count)


def after(episodes: EpisodeColumns, slots: Array) -> Array:
    """The slot of each episode's successor, or one that holds no rows."""
    found = _named_after(episodes, slots)
    return np.where(before(episodes, found) == slots, found, episodes.count)


def _named_before(episodes: EpisodeColumns, slots: Array) -> Array:
    return episodes.by_serial(episodes.follows[slots] - 1 >> ROW_BITS)


def _named_after(episodes: EpisodeColumns, slots: Array) -> Array:
    serials = episodes.follower[slots]
    return episodes.by_serial(serials - (serials == 0))


class ChainPool(Pool):
    """A pool whose starts have `context` rows of their chain before them and `length` from there.

    An episode that the filter leaves out is a gap in its chain.
    """

    def __init__(
        self, episodes: EpisodeColumns, context: int, length: int, wanted: Filter | None
    ) -> None:
        super().__init__(episodes, length, wanted)
        self._context, self._ahead = context, length - 1
        self._layout = -1

    def first(self, slots: Array | slice) -> Array:
        return np.asarray(self.episodes.first[slots] + self._head[slots])

    def span(self, slots: Array | slice) -> Array:
        return np.asarray(np.maximum(self.rows(slots) - self._head[slots] - self._tail[slots], 0))

    def _changed_pages(self) -> Array:
        """A change to an episode also moves the starts of those within a window of it."""
        episodes, seen = self.episodes, self._seen
        if self._layout != episodes.layout:
            self._layout, seen = episodes.layout, -1
            # For each slot: how many rows at either end are no starts, and its rows when last seen.
            self._head, self._tail, self._first, self._rows = np.zeros((4, 0), np.int64)
        for name in ("_head", "_tail", "_first", "_rows"):
            setattr(self, name, grown(getattr(self, name), len(episodes.stop)))
        slots = maybe_changed(episodes.page_changes, episodes.count, seen)
        first, rows = episodes.first[slots], self.rows(slots)
        changed = slots[(first != self._first[slots]) | (rows != self._rows[slots])]
        self._first[slots], self._rows[slots] = first, rows
        pages = np.maximum(episodes.page_changes, self._same_size(self.page_changes))
        for lacking, need, toward, back in (
            (self._head, self._context, before, _named_after),
            (self._tail, self._ahead, after, _named_before),
        ):
            near = [found for _, found, _ in self._walk(changed, need, back)]
            moved = distinct(np.concatenate([changed, *near]))
            missing = np.full(len(moved), need)
            for walkers, _, left in self._walk(moved, need, toward):
                missing[walkers] = np.maximum(left, 0)
            lacking[moved], pages[moved >> PAGE_BITS] = missing, episodes.changes
        return np.asarray(pages)

    def _same_size(self, pages: Array) -> Array:
        count = len(self.episodes.page_changes)
        return grown(pages, count)[:count]

    def _walk(self, slots: Array, rows: int, step: Step) -> Iterator[tuple[Array, Array, Array]]:
        """Go along the chains from these episodes, until `rows` rows are passed or there is a gap.

        For each step: which of the walks took it, where they are, and the rows still needed.
        """
        walkers, left = np.arange(len(slots)), np.full(len(slots), rows)
        while len(going := np.flatnonzero(left > 0)):
            slots = step(self.episodes, slots[going])
            held = self.rows(slots)
            walkers, slots, left = (
                c[held > 0] for c in (walkers[going], slots, left[going] - held)
            )
            yield walkers, slots, left
