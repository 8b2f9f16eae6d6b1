"""Episodes in groups by the value of a tag, from each of which one can be drawn by weight."""

from collections.abc import Callable

import numpy as np

from replaysvc_core.arrays import Array
from replaysvc_core.checks import brief
from replaysvc_core.errors import InvalidInput
from replaysvc_core.ranges import distinct, grown
from replaysvc_core.sampling.draws import points_between
from replaysvc_core.sampling.episodes import PAGE, PAGE_BITS, EpisodeColumns, Named

MAX_GROUPS = 4096
# The weights of a group's episodes in one page are scaled to add up to 2 to this power.
_SCALE_BITS = 31
_PAGE_BITS = _SCALE_BITS + PAGE_BITS + 1


class Groups:
    """Keeps sums for each page and group, so that a change makes only one page's out of date.

    A group is named by its `tag_group`. No draw depends on how the slots are laid out.
    """

    def __init__(self, episodes: EpisodeColumns, named: Named) -> None:
        self._episodes, self._named = episodes, named
        self._reset()

    def of(self, slots: Array) -> Array:
        return np.asarray(self._keys[slots])

    def refresh(self, stale: Array, weights_of: Callable[[Array], Array]) -> None:
        """`stale` says of each page whether its episodes' weights or tags may have changed."""
        count, self._keys = self._episodes.count, self._episodes.named(self._named)
        if self._layout != self._episodes.layout:
            self._reset()
        pages, known = -(-count // PAGE), len(self._totals)
        numbers = np.flatnonzero(grown(stale, pages)[:pages] | (np.arange(pages) >= known))
        if not len(numbers):
            return
        slots = (numbers[:, None] << PAGE_BITS) + np.arange(PAGE)
        held = np.minimum(slots, count - 1)
        weights = weights_of(held.ravel()).reshape(slots.shape) * (slots < count)
        keys = self._keys[held] * (weights > 0)
        if not self._make_room(pages, distinct(keys.ravel())):
            if not known:
                raise InvalidInput(
                    f"balance={brief(self._named.balance)} has over {MAX_GROUPS} values"
                )
            # Some may no longer have any episode.
            self._reset()
            return self.refresh(stale, weights_of)
        groups, rows = self.names.searchsorted(keys), np.arange(len(numbers))[:, None]
        cells = (rows * len(self.names) + groups).ravel()
        totals = np.bincount(cells, weights.ravel(), len(numbers) * len(self.names))
        shares = weights / np.where(weights > 0, totals[cells].reshape(slots.shape), 1)
        order = groups.astype(np.int16).argsort(axis=1, kind="stable")
        sums = np.rint(shares[rows, order].cumsum(axis=1) * 2**_SCALE_BITS).astype(np.int64)
        self._order[numbers], self._sums[numbers] = order, sums + (numbers[:, None] << _PAGE_BITS)
        totals = self._totals[numbers] = totals.reshape(len(numbers), -1)
        self._places[numbers] = (totals > 0).cumsum(axis=1) - 1
        low = numbers[0]
        self._before[low + 1 :] = self._totals[low:]
        self._before[low:].cumsum(axis=0, out=self._before[low:])
        return None

    def total(self, groups: Array) -> Array:
        """The weight of each of these groups."""
        at = np.minimum(self.names.searchsorted(groups), len(self.names) - 1)
        return np.asarray(self._before[-1, at] * (self.names[at] == groups))

    def find(self, groups: Array, drawn: Array) -> Array:
        """An episode of each group, which has weight, for each number from [0, 1)."""
        at, last = self.names.searchsorted(groups), len(self._totals) - 1
        points, pages = points_between(0, self._before[-1, at], drawn), np.zeros(len(at), np.int64)
        for bit in reversed(range(last.bit_length())):
            later = np.minimum(pages + (1 << bit), last)
            pages = np.where(self._before[later, at] <= points, later, pages)
        within = (points - self._before[pages, at]) / self._totals[pages, at] * 2**_SCALE_BITS
        points = np.minimum(within, 2**_SCALE_BITS - 1).astype(np.int64)
        points += (pages << _PAGE_BITS) + (self._places[pages, at] << _SCALE_BITS)
        places = self._sums.ravel().searchsorted(points, "right")
        return np.asarray((pages << PAGE_BITS) + self._order.ravel()[places])

    def _reset(self) -> None:
        self._layout = self._episodes.layout
        # The groups in order. Episodes that have no weight are in the first.
        self.names = np.zeros(1, np.int64)
        # For each page and group: its weight, that of the pages before, and how many of the page's
        # groups that have weight come before it.
        self._totals, self._before = np.zeros((0, 1)), np.zeros((1, 1))
        self._places = np.zeros((0, 1), np.int64)
        # Each page's slots in the order of their groups, and their scaled sums.
        self._order, self._sums = np.zeros((0, PAGE), np.int16), np.zeros((0, PAGE), np.int64)

    def _make_room(self, pages: int, groups: Array) -> bool:
        """Says whether these groups fit."""
        at = self.names.searchsorted(groups)
        is_new = self.names[np.minimum(at, len(self.names) - 1)] != groups
        if len(self.names) - 1 + is_new.sum() > MAX_GROUPS:
            return False
        if is_new.any():
            self.names = np.insert(self.names, at[is_new], groups[is_new])
            for name in ("_totals", "_before", "_places"):
                setattr(self, name, np.insert(getattr(self, name), at[is_new], 0, axis=1))
        if more := pages - len(self._totals):
            for name in ("_totals", "_before", "_places", "_order", "_sums"):
                setattr(self, name, np.pad(getattr(self, name), ((0, more), (0, 0))))
        return True
