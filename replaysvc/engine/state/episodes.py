"""A dataset's episodes as columns, and the ids of those that were erased lately."""

import hashlib

import numpy as np

from replaysvc.sampling.episodes import PAGE_BITS
from replaysvc.storage.files import verified, with_checksum
from replaysvc_client._core.arrays import Array, Columns
from replaysvc_client._core.checks import Tags
from replaysvc_client._core.update import ROW_BITS, ROW_MASK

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
    "base": np.int64,
    "limit": np.int64,
    "home": np.int64,
    "home_base": np.int64,
}
REMEMBERED = 100_000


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
    # Owned by SmallFields.
    base: Array
    limit: Array
    # Owned by Placement.
    home: Array
    home_base: Array

    def __init__(self) -> None:
        self.count = 0
        self.ids: list[str] = []
        self.tags: list[Tags | None] = []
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

    def add(self, episode: str, serial: int) -> int:
        if self.count == len(self.serial):
            self._resize(np.arange(self.count))
        slot = self.slots[episode] = self.count
        self.count += 1
        self.ids.append(episode)
        self.tags.append(None)
        self.serial[slot] = serial
        self.home[slot] = -1
        return slot

    def remove(self, slot: int) -> None:
        del self.slots[self.ids[slot]]
        self.ids[slot], self.tags[slot] = "", None
        self.first[slot] = self.stop[slot]
        self.running[slot] = False
        self.changed(slot)

    def changed(self, slot: int) -> None:
        """Note that the episode's rows have changed, for those who keep sums over them."""
        self.changes += 1
        self.page_changes[slot >> PAGE_BITS] = self.changes

    def live(self) -> Array:
        return np.flatnonzero(self.stop[: self.count] > self.first[: self.count])

    def locate(self, steps: Array) -> tuple[Array, Array, Array]:
        """Which of these step ids are held, and the slots and row numbers of those."""
        serials, rows = steps >> ROW_BITS, steps & ROW_MASK
        # The slot after the last, if there is one, holds no rows.
        slots = np.minimum(self.serial[: self.count].searchsorted(serials), len(self.serial) - 1)
        held = self.serial[slots] == serials
        held &= (self.first[slots] <= rows) & (rows < self.stop[slots])
        return held, slots[held], rows[held]

    def add_log(self, slot: int, name: str, total: float) -> None:
        if name not in self.logs:
            self.logs[name] = np.zeros(len(self.serial))
        self.logs[name][slot] = float(self.logs[name][slot]) + total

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
        self._resize(kept)

    def _resize(self, kept: Array) -> None:
        capacity = len(kept) * 5 // 4 + 64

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
    """The ids of erased episodes, so that a repeated write does not bring one back.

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
