"""What sampling needs to know of a dataset's episodes. A store and a learner each keep it."""

import abc
import operator
from typing import ClassVar, NamedTuple

import numpy as np

from replaysvc_core.arrays import Array
from replaysvc_core.checks import brief
from replaysvc_core.info import EpisodeFilters
from replaysvc_core.options import DEFAULTS, SampleOptions
from replaysvc_core.ranges import grown, spread
from replaysvc_core.sampling.true_rows import TrueRows, edges_of
from replaysvc_core.update import ROW_BITS

# Episodes are kept in pages, so that a change makes only one page's sums out of date.
PAGE_BITS = 10
PAGE = 1 << PAGE_BITS
# A slot shifted by this, plus a first row or a stop, is a key that sorts ranges.
KEY_BITS = ROW_BITS + 1


class Named(NamedTuple):
    """The conditions on what an episode is called, labelled and dated, which only a store has."""

    tags: tuple[str, ...]
    episodes: tuple[str, ...]
    split: str | None
    valid_fraction: float
    since: float | None
    until: float | None
    balance: str | None


class Filter(NamedTuple):
    """The conditions that an episode, and the row that starts a sequence, must meet."""

    named: Named
    where: tuple[str, ...]
    min_score: float | None
    max_score: float | None
    min_length: int | None
    max_length: int | None
    running: bool | None

    def __str__(self) -> str:
        given = self.named._asdict() | self._asdict()
        given["tags"] = tuple(tag.replace("\n", " or ") for tag in given["tags"])
        shown = (key for key in given if key != "named" and given[key] != DEFAULTS[key])
        return ", ".join(f"{key}={brief(given[key])}" for key in shown)


_NAMED, _OTHERS = operator.attrgetter(*Named._fields), operator.attrgetter(*Filter._fields[1:])


def _filter(options: SampleOptions) -> Filter:
    return Filter(Named._make(_NAMED(options)), *_OTHERS(options))


_NO_FILTER = _filter(SampleOptions(1, 1))


def filter_of(options: SampleOptions) -> Filter | None:
    return None if (found := _filter(options)) == _NO_FILTER else found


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
        **dict.fromkeys(("follows", "follower", "base", "limit", "judged"), np.int64),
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
    # The value of `changes` when its rows were last looked at for any of `true_rows`.
    judged: Array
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
        # For each `where` that is in use.
        self.true_rows: dict[tuple[str, ...], TrueRows] = {}
        for name, dtype in self.TYPES.items():
            setattr(self, name, np.zeros(0, dtype))
        self._rebuild(np.zeros(0, np.int64))

    @abc.abstractmethod
    def named(self, wanted: Named) -> Array:
        """For each slot, 0 unless it passes. With `balance`, one that does has its `tag_group`."""

    def judge(self, where: tuple[str, ...], ranges: Ranges, true: Ranges) -> None:
        """Note that of the rows in `ranges`, just those in `true` pass."""
        rows = self.true_rows.setdefault(where, TrueRows())
        rows.replace(self.edges(ranges), self.edges(true))
        if len(ranges.slots):
            self.changed(ranges.slots)
            self.judged[ranges.slots] = self.changes

    def passing(self, where: tuple[str, ...], ranges: Ranges) -> Ranges:
        """The parts of these ranges whose rows pass."""
        origins, rows = self.serial[ranges.slots] << ROW_BITS, self.true_rows.get(where, TrueRows())
        owner, steps, counts = rows.runs(origins + ranges.first, origins + ranges.stop)
        first = steps - origins[owner]
        return Ranges(ranges.slots[owner], first, first + counts)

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
        for where in self.true_rows:
            held = self.held(self.live())
            true, self.true_rows[where] = self.passing(where, held), TrueRows()
            self.judge(where, held, true)
        return True

    def edges(self, ranges: Ranges) -> Array:
        """The ranges as `TrueRows` takes them."""
        origins = self.serial[ranges.slots] << ROW_BITS
        return edges_of(origins + ranges.first, origins + ranges.stop)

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


def within_bounds(
    episodes: EpisodeColumns, slots: Array | slice, wanted: Filter | EpisodeFilters
) -> Array:
    """Whether these episodes have the scores, lengths and state that are wanted."""
    rows = episodes.stop[slots] - episodes.first[slots]
    passes = np.ones(len(rows), bool)
    for column, low, high in (
        (episodes.score[slots], wanted.min_score, wanted.max_score),
        (rows, wanted.min_length, wanted.max_length),
        (episodes.running[slots], wanted.running, wanted.running),
    ):
        if low is not None:
            passes &= column >= low
        if high is not None:
            passes &= column <= high
    return passes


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
