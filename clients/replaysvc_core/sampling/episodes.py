"""What sampling needs to know of a dataset's episodes. A store and a learner each keep it."""

import abc
from typing import ClassVar, NamedTuple

import numpy as np

from replaysvc_core.arrays import Array
from replaysvc_core.options import SampleOptions
from replaysvc_core.ranges import grown, spread
from replaysvc_core.update import ROW_BITS

# Episodes are kept in pages, so that a change makes only one page's sums out of date.
PAGE_BITS = 10
PAGE = 1 << PAGE_BITS
# A slot shifted by this, plus a first row or a stop, is a key that sorts ranges.
KEY_BITS = ROW_BITS + 1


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


class Ranges(NamedTuple):
    """Rows `first[i]` to `stop[i] - 1` of the episode in `slots[i]`, for each i. None is empty."""

    slots: Array
    first: Array
    stop: Array

    @property
    def rows(self) -> Array:
        return np.asarray(self.stop - self.first)

    def take(self, which: Array | slice) -> "Ranges":
        return Ranges(self.slots[which], self.first[which], self.stop[which])

    @classmethod
    def one(cls, slot: int, first: int, stop: int) -> "Ranges":
        return cls(*np.array([[slot], [first], [stop]]))

    @classmethod
    def union(cls, *some: "Ranges") -> "Ranges":
        """The same rows in order, with ranges that meet or overlap made one."""
        slots, first, stop = map(np.concatenate, zip(*some, strict=True))
        order = (slots << KEY_BITS | first).argsort(kind="stable")
        slots, first = slots[order], first[order]
        reach = np.maximum.accumulate(slots << KEY_BITS | stop[order])
        apart = np.ones(len(slots) + 1, bool)
        apart[1:-1] = (slots << KEY_BITS | first)[1:] > reach[:-1]
        return cls(slots[apart[:-1]], first[apart[:-1]], reach[apart[1:]] & (1 << KEY_BITS) - 1)


class EpisodeColumns(abc.ABC):
    """Episodes in the order of their serials, as one array for each attribute.

    An episode's position here is its slot. Slots change in `compact`; serials do not.
    """

    TYPES: ClassVar[dict[str, type[np.generic]]] = {
        **dict.fromkeys(("serial", "first", "stop", "born", "last"), np.int64),
        **dict.fromkeys(("follows", "follower", "base", "limit"), np.int64),
        "score": np.float64,
        "running": np.bool_,
        "undrawn": np.int8,
    }
    # Whether its slots are laid out as in no other copy of the same episodes.
    has_own_layout: ClassVar[bool] = False
    # A number that no other episode of the dataset ever has.
    serial: Array
    # The episode holds rows `first` to `stop - 1`. The two are equal once it is erased.
    first: Array
    stop: Array
    # The dataset's count of arrived rows when its row 0 and its last row came.
    born: Array
    last: Array
    # The step id after its predecessor's last row, and its successor's serial. 0 stands for none.
    follows: Array
    follower: Array
    # Owned by RowColumns, in which row r is at `base + r`.
    base: Array
    limit: Array
    score: Array
    running: Array
    # 1 if its last row lacks its observations, and so is never drawn.
    undrawn: Array
    count: int
    # For each page, the value of `changes` at its last change.
    page_changes: Array

    def __init__(self) -> None:
        # The number of changes so far, and of the times that episodes moved to other slots.
        self.changes = self.layout = 0
        for name, dtype in self.TYPES.items():
            setattr(self, name, np.zeros(0, dtype))
        self._rebuild(np.zeros(0, np.int64))

    @abc.abstractmethod
    def named(self, wanted: Filter) -> Array:
        """For each slot, whether its tags and its split pass the filter."""

    def add_slots(self, serials: Array) -> slice:
        """Add episodes that hold no rows yet, and return their slots."""
        if self.count + len(serials) >= len(self.serial):
            self._resize(np.arange(self.count), len(serials))
        slots = slice(self.count, self.count + len(serials))
        self.serial[slots], self.count = serials, slots.stop
        return slots

    def link(self, slots: Array, follows: Array) -> None:
        """Give these episodes their predecessors, in the form of the `follows` column."""
        self.follows[slots] = follows
        previous = self.by_serial(follows - 1 >> ROW_BITS)
        known = previous < self.count
        self.follower[previous[known]] = self.serial[slots[known]]

    def changed(self, slots: Array | int) -> None:
        """Note that these episodes have changed, for those who keep sums over them."""
        self.changes += 1
        self.page_changes[slots >> PAGE_BITS] = self.changes

    def shards_of(self, slots: Array) -> Array:
        """One store is shard 0."""
        return np.zeros(len(slots), np.int64)

    def live(self) -> Array:
        return np.flatnonzero(self.stop[: self.count] > self.first[: self.count])

    def by_serial(self, serials: Array) -> Array:
        """The slot of each of these episodes, or one that holds no rows and never has."""
        slots = self.serial[: self.count].searchsorted(serials)
        # There is always a slot after the last.
        slots[self.serial[slots] != serials] = self.count
        return slots

    def clip(self, serials: Array, first: Array, stop: Array) -> tuple[Array, Ranges]:
        """Which of these ranges of rows are at least partly held, and those parts."""
        slots = self.by_serial(serials)
        first, stop = np.maximum(first, self.first[slots]), np.minimum(stop, self.stop[slots])
        held = first < stop
        return held, Ranges(slots[held], first[held], stop[held])

    def held(self, slots: Array) -> Ranges:
        """All the rows that these episodes hold."""
        return Ranges(slots, self.first[slots], self.stop[slots])

    def compact(self, live: int) -> bool:
        """Drop erased episodes' slots once they are the majority. Says whether slots changed."""
        if self.count < 2 * live + 64:
            return False
        self._rebuild(self.live())
        return True

    def _rebuild(self, kept: Array) -> None:
        self.count = len(kept)
        self.layout += 1
        self._resize(kept, 0)

    def _resize(self, kept: Array, extra: int) -> None:
        capacity = (len(kept) + extra) * 5 // 4 + 64
        for name in self.TYPES:
            setattr(self, name, grown(getattr(self, name)[kept], capacity))
        self._all_changed()

    def _all_changed(self) -> None:
        self.changes += 1
        self.page_changes = np.full((len(self.serial) >> PAGE_BITS) + 1, self.changes)


def maybe_changed(page_changes: Array, count: int, seen: int) -> Array:
    """Of `count` slots, those of the pages that have changed since the change numbered `seen`."""
    starts = np.flatnonzero(page_changes > seen) << PAGE_BITS
    return spread(starts, np.clip(count - starts, 0, PAGE))


def drawn_stop(episodes: EpisodeColumns, slots: Array | slice) -> Array:
    """The row after the last that may be drawn, for each of these episodes."""
    return np.asarray(episodes.stop[slots] - episodes.undrawn[slots])


def pace(episodes: EpisodeColumns, slots: Array) -> Array:
    """The rows that arrived in the dataset, on average, from one of these episodes' to the next."""
    rows = np.maximum(1, episodes.stop[slots] - 1)
    return np.asarray((episodes.last[slots] - episodes.born[slots]) / rows)


def arrival(episodes: EpisodeColumns, slots: Array, rows: Array) -> Array:
    """When these rows came, by the dataset's count of rows. It is interpolated."""
    return np.asarray(episodes.born[slots] + pace(episodes, slots) * rows)
