"""A dataset's episodes as columns, and the ids of those that were erased lately."""

import hashlib
import itertools
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from replaysvc.storage.files import verified, with_checksum
from replaysvc_core.arrays import Array, Columns
from replaysvc_core.sampling.episodes import PAGE_BITS
from replaysvc_core.tags import Tags
from replaysvc_core.update import ROW_BITS, ROW_MASK

_COLUMNS = {
    "serial": np.int64,
    "first": np.int64,
    "stop": np.int64,
    "born": np.int64,
    "last": np.int64,
    "score": np.float64,
    "started": np.float64,
    "updated": np.float64,
    "running": np.bool_,
    "undrawn": np.int8,
    "follows": np.int64,
    "follower": np.int64,
    "heard": np.float64,
    "labelled": np.int64,
    "oldest": np.float64,
    "base": np.int64,
    "limit": np.int64,
    "sealed": np.int64,
    "parts_at": np.int64,
    "parts": np.int32,
    "parts_room": np.int32,
}
REMEMBERED = 100_000
# A slot shifted by this, plus a first row or a stop, is a key that sorts ranges.
KEY_BITS = ROW_BITS + 1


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


class EpisodeTable:
    """The episodes of a dataset, as one array for each attribute.

    An episode's position here is its slot. Slots change in `compact`; ids and serials do not.
    """

    # A number that no other episode of the dataset ever has.
    serial: Array
    # The episode holds rows `first` to `stop - 1`. The two are equal once it is erased.
    first: Array
    stop: Array
    # The dataset's count of arrived rows when its row 0 and its last row came.
    born: Array
    last: Array
    score: Array
    # The same two moments, in seconds since 1970.
    started: Array
    updated: Array
    running: Array
    # 1 if its last row lacks its observations, and so is never drawn.
    undrawn: Array
    # The step id after its predecessor's last row, and its successor's serial. 0 stands for none.
    follows: Array
    follower: Array
    # When its writer was last heard of, by this process's clock.
    heard: Array
    # The value of `changes` when it was added or its tags were last set.
    labelled: Array
    # Owned by Budget.
    oldest: Array
    # Owned by Marks.
    base: Array
    limit: Array
    # Owned by Placement.
    sealed: Array
    parts_at: Array
    parts: Array
    parts_room: Array

    def __init__(self) -> None:
        self.count = 0
        self.ids: list[str] = []
        self.tags: list[Tags | None] = []
        # The serials of the episodes whose tags may be newer than those in their segments.
        self.relabelled: set[int] = set()
        self.logs: Columns = {}
        self.slots: dict[str, int] = {}
        self.changes = self.layout = 0
        for name, dtype in _COLUMNS.items():
            setattr(self, name, np.zeros(0, dtype))
        self._rebuild(np.zeros(0, np.int64))

    def load(
        self, ids: list[str], tags: list[Tags | None], columns: Columns, logs: Columns
    ) -> None:
        self.ids, self.tags, self.logs = ids, tags, logs
        for name, dtype in _COLUMNS.items():
            setattr(self, name, columns.get(name, np.zeros(len(ids), dtype)))
        self._rebuild(np.arange(len(ids)))

    def add(self, ids: list[str], serials: Array) -> slice:
        """Add episodes that hold no rows yet, and return their slots."""
        if self.count + len(ids) >= len(self.serial):
            self._resize(np.arange(self.count), len(ids))
        slots = slice(self.count, self.count + len(ids))
        self.slots.update(zip(ids, itertools.count(self.count)))
        self.count += len(ids)
        self.ids += ids
        self.tags += [None] * len(ids)
        self.serial[slots] = serials
        self.labelled[slots] = self.changes = self.changes + 1
        return slots

    def set_tags(self, slot: int, tags: Tags) -> None:
        if tags != (self.tags[slot] or []):
            self.tags[slot] = tags or None
            self.relabelled.add(self.serial.item(slot))
            self.changed(slot)
            self.labelled[slot] = self.changes

    def unsaved_tags(self) -> list[tuple[Tags, list[int]]]:
        """The tags that a checkpoint must put into its manifest, each with its episodes' serials.

        An episode that has unsealed rows is left out from now on: those rows will take its tags
        into a segment.
        """
        slots = self.by_serial(np.array(sorted(self.relabelled), np.int64))
        slots = slots[
            (self.first[slots] < self.stop[slots]) & (self.sealed[slots] >= self.stop[slots])
        ]
        serials = self.serial[slots].tolist()
        found: dict[str, tuple[Tags, list[int]]] = {}
        for slot, serial in zip(slots.tolist(), serials, strict=True):
            tags = self.tags[slot] or []
            found.setdefault(repr(tags), (tags, []))[1].append(serial)
        self.relabelled = set(serials)
        return list(found.values())

    def link(self, slots: Array, follows: Array) -> None:
        """Give these episodes their predecessors, in the form of the `follows` column."""
        self.follows[slots] = follows
        previous = self.by_serial(follows - 1 >> ROW_BITS)
        known = previous < self.count
        self.follower[previous[known]] = self.serial[slots[known]]

    def remove(self, slots: Array) -> None:
        """Forget episodes that hold no rows any more. Their slots stay until `compact`."""
        for slot in slots.tolist():
            del self.slots[self.ids[slot]]
            self.ids[slot], self.tags[slot] = "", None
        self.running[slots] = self.undrawn[slots] = False

    def changed(self, slots: Array | int) -> None:
        """Note that these episodes have changed, for those who keep sums over them."""
        self.changes += 1
        self.page_changes[slots >> PAGE_BITS] = self.changes

    def live(self) -> Array:
        return np.flatnonzero(self.stop[: self.count] > self.first[: self.count])

    def by_id(self, ids: Collection[str]) -> Array:
        """The slot of each of these episodes, or -1."""
        return np.fromiter(map(self.slots.get, ids, itertools.repeat(-1)), np.int64, len(ids))

    def by_serial(self, serials: Array) -> Array:
        """The slot of each of these episodes, or one that holds no rows and never has."""
        slots = self.serial[: self.count].searchsorted(serials)
        # There is always a slot after the last.
        slots[self.serial[slots] != serials] = self.count
        return slots

    def locate(self, steps: Array) -> tuple[Array, Array, Array]:
        """Which of these step ids are held, and the slots and row numbers of those."""
        slots, rows = self.by_serial(steps >> ROW_BITS), steps & ROW_MASK
        held = (self.first[slots] <= rows) & (rows < self.stop[slots])
        return held, slots[held], rows[held]

    def clip(self, serials: Array, first: Array, stop: Array) -> tuple[Array, Ranges]:
        """Which of these ranges of rows are at least partly held, and those parts."""
        slots = self.by_serial(serials)
        first, stop = np.maximum(first, self.first[slots]), np.minimum(stop, self.stop[slots])
        held = first < stop
        return held, Ranges(slots[held], first[held], stop[held])

    def held(self, slots: Array) -> Ranges:
        """All the rows that these episodes hold."""
        return Ranges(slots, self.first[slots], self.stop[slots])

    def add_logs(self, slots: Array, logs: Columns) -> None:
        for name, sums in logs.items():
            if name not in self.logs:
                self.logs[name] = np.zeros(len(self.serial))
            with np.errstate(all="ignore"):
                np.add.at(self.logs[name], slots, sums)

    def compact(self) -> bool:
        """Drop erased episodes' slots once they are the majority. Says whether slots changed."""
        if self.count < 2 * len(self.slots) + 64:
            return False
        self._rebuild(self.live())
        return True

    def _rebuild(self, kept: Array) -> None:
        self.ids = [self.ids[slot] for slot in kept.tolist()]
        self.tags = [self.tags[slot] for slot in kept.tolist()]
        self.slots = {episode: slot for slot, episode in enumerate(self.ids)}
        self.count = len(kept)
        self.layout += 1
        self._resize(kept, 0)

    def _resize(self, kept: Array, extra: int) -> None:
        capacity = (len(kept) + extra) * 5 // 4 + 64

        def moved(column: Array) -> Array:
            new = np.zeros(capacity, column.dtype)
            new[: len(kept)] = column[kept]
            return new

        for name in _COLUMNS:
            setattr(self, name, moved(getattr(self, name)))
        self.logs = {name: moved(column) for name, column in self.logs.items()}
        self.changes += 1
        self.page_changes = np.full((capacity >> PAGE_BITS) + 1, self.changes)


class Tombstones:
    """The ids of erased episodes, so that a writer learns when its episode has gone.

    For each erased id, kept as a 64-bit hash, the number of rows that it was given. All but the
    newest are in arrays, which take a sixth of a dict's memory.
    """

    def __init__(self) -> None:
        self._newest: dict[int, int] = {}
        self._settle(np.zeros((0, 2), "<u8"))

    def add(self, episode: str, rows: int) -> None:
        self._newest[_hash(episode)] = rows
        if len(self._newest) > REMEMBERED // 32:
            self._settle(self._all())

    def get(self, episode: str) -> int | None:
        """The rows that it had, if it is remembered."""
        found = self._find(episode)
        # Format version 2 kept a digest in the bits above.
        return found and found & (1 << KEY_BITS) - 1

    def _find(self, episode: str) -> int | None:
        key = _hash(episode)
        if key in self._newest or not len(self._pairs):
            return self._newest.get(key)
        place = self._hashes.searchsorted(np.uint64(key), "right") - 1
        found, rows = self._pairs[self._order[place]].tolist()
        return int(rows) if found == key else None

    def to_bytes(self) -> bytes:
        return b"".join(with_checksum(self._all().tobytes()))

    def load(self, data: bytes) -> bool:
        """Says whether the bytes were sound."""
        if len(data) % 16 != 4 or verified(data) is None:
            return False
        self._settle(np.frombuffer(data[:-4], "<u8").reshape(-1, 2))
        return True

    def _all(self) -> Array:
        newest = np.array(list(self._newest.items()), "<u8").reshape(-1, 2)
        return np.concatenate([self._pairs, newest])[-REMEMBERED:]

    def _settle(self, pairs: Array) -> None:
        """`pairs` of hash and rows are oldest first. `_hashes` are theirs, sorted by `_order`."""
        self._pairs, self._order = pairs, pairs[:, 0].argsort(kind="stable").astype(np.int32)
        self._hashes, self._newest = pairs[self._order, 0], {}


def _hash(episode: str) -> int:
    return int.from_bytes(hashlib.blake2b(episode.encode(), digest_size=8).digest(), "little")
