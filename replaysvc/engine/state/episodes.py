"""A dataset's episodes as columns, and the ids of those that were erased lately."""

import dataclasses
import hashlib
import itertools
from collections.abc import Callable, Collection

import numpy as np

from replaysvc.storage.files import verified, with_checksum
from replaysvc_core.arrays import Array, Columns
from replaysvc_core.options import is_valid
from replaysvc_core.ranges import grown
from replaysvc_core.sampling.episodes import KEY_BITS, EpisodeColumns, Named, maybe_changed
from replaysvc_core.tags import Tags, tag_group, tag_test
from replaysvc_core.update import ROW_BITS, ROW_MASK

REMEMBERED = 100_000
_NAMED_BYTES = 64 << 20


@dataclasses.dataclass
class _Named:
    """Which slots' tags and ids pass a filter, as of some change in some layout."""

    mask: Array
    tests: list[Callable[[Tags | None], bool]]
    ids: frozenset[str]
    layout: int = -1
    seen: int = -1


class EpisodeTable(EpisodeColumns):
    """A dataset's episodes: what sampling needs, and what only the store does."""

    TYPES = EpisodeColumns.TYPES | {
        "started": np.float64,
        "updated": np.float64,
        "heard": np.float64,
        "labelled": np.int64,
        "touched": np.int64,
        "moved": np.int64,
        "revised": np.int64,
        "oldest": np.float64,
        "sealed": np.int64,
        "parts_at": np.int64,
        "parts": np.int32,
        "parts_room": np.int32,
    }
    # When its row 0 and its last row came, in seconds since 1970.
    started: Array
    updated: Array
    # When its writer was last heard of, by this process's clock.
    heard: Array
    # The value of `changes` when it was added or its tags were last set; when it last changed in
    # any way; when some of its rows last went to another source; and at its last `revise`.
    labelled: Array
    touched: Array
    moved: Array
    revised: Array
    # Owned by Budget.
    oldest: Array
    # Owned by Placement.
    sealed: Array
    parts_at: Array
    parts: Array
    parts_room: Array

    def __init__(self) -> None:
        self.ids: list[str] = []
        self.tags: list[Tags | None] = []
        # The serials of the episodes whose tags may be newer than those in their segments.
        self.relabelled: set[int] = set()
        self.logs: Columns = {}
        self.slots: dict[str, int] = {}
        # For the filters that were used last.
        self._named: dict[Named, _Named] = {}
        super().__init__()

    def load(
        self, ids: list[str], tags: list[Tags | None], columns: Columns, logs: Columns
    ) -> None:
        self.ids, self.tags, self.logs = ids, tags, logs
        for name, dtype in self.TYPES.items():
            setattr(self, name, columns.get(name, np.zeros(len(ids), dtype)))
        self._rebuild(np.arange(len(ids)))

    def add(self, ids: list[str], serials: Array) -> slice:
        """Add episodes that hold no rows yet, and return their slots."""
        slots = self.add_slots(serials)
        self.slots.update(zip(ids, itertools.count(slots.start)))
        self.ids += ids
        self.tags += [None] * len(ids)
        self.labelled[slots] = self.changes = self.changes + 1
        return slots

    def set_tags(self, slot: int, tags: Tags) -> None:
        # By their spelling, since Python takes 0 and False for equal, and a filter does not.
        if repr(tags or None) != repr(self.tags[slot] or None):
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

    def remove(self, slots: Array) -> None:
        """Forget episodes that hold no rows any more. Their slots stay until `compact`."""
        for slot in slots.tolist():
            del self.slots[self.ids[slot]]
            self.ids[slot], self.tags[slot] = "", None
        self.running[slots] = self.undrawn[slots] = False

    def changed(self, slots: Array | int) -> None:
        super().changed(slots)
        self.touched[slots] = self.changes

    def revise(self, slots: Array) -> None:
        """Note that rows which these episodes had already now have other values."""
        self.changed(slots)
        self.revised[slots] = self.changes

    def named(self, wanted: Named) -> Array:
        """Tags and ids are looked at only when they are new."""
        known = self._named.pop(wanted, None) or _Named(
            np.zeros(0, np.int64 if wanted.balance else bool),
            [*map(tag_test, wanted.tags)],
            frozenset(wanted.episodes),
        )
        self._named[wanted] = known
        while len(self._named) > 1 + _NAMED_BYTES // (len(self.serial) + 10_000):
            del self._named[next(iter(self._named))]
        if known.layout != self.layout:
            known.layout, known.seen = self.layout, -1
        slots = maybe_changed(self.page_changes, self.count, known.seen)
        slots = slots[self.labelled[slots] > known.seen]
        kept: list[int] = self.begun(slots, wanted.since, wanted.until).tolist()
        if known.ids:
            kept = [slot for slot in kept if self.ids[slot] in known.ids]
        for has_tag in known.tests:
            kept = [slot for slot in kept if has_tag(self.tags[slot])]
        if split := wanted.split:
            fraction = wanted.valid_fraction
            kept = [s for s in kept if is_valid(self.ids[s], fraction) == (split == "valid")]
        known.mask, known.seen, key = (
            grown(known.mask, len(self.serial)),
            self.changes,
            wanted.balance,
        )
        known.mask[slots] = 0
        known.mask[kept] = [tag_group(self.tags[slot], key) for slot in kept] if key else 1
        return known.mask

    def begun(self, slots: Array, since: float | None, until: float | None) -> Array:
        """Those of these episodes that began between two times."""
        slots = slots if since is None else slots[self.started[slots] >= since]
        return slots if until is None else slots[self.started[slots] <= until]

    def by_id(self, ids: Collection[str]) -> Array:
        """The slot of each of these episodes, or -1."""
        return np.fromiter(map(self.slots.get, ids, itertools.repeat(-1)), np.int64, len(ids))

    def locate(self, steps: Array) -> tuple[Array, Array, Array]:
        """Which of these step ids are held, and the slots and row numbers of those."""
        slots, rows = self.by_serial(steps >> ROW_BITS), steps & ROW_MASK
        held = (self.first[slots] <= rows) & (rows < self.stop[slots])
        return held, slots[held], rows[held]

    def add_logs(self, slots: Array, logs: Columns) -> None:
        for name, sums in logs.items():
            if name not in self.logs:
                self.logs[name] = np.zeros(len(self.serial))
            with np.errstate(all="ignore"):
                np.add.at(self.logs[name], slots, sums)

    def _rebuild(self, kept: Array) -> None:
        self.ids = [self.ids[slot] for slot in kept.tolist()]
        self.tags = [self.tags[slot] for slot in kept.tolist()]
        self.slots = {episode: slot for slot, episode in enumerate(self.ids)}
        super()._rebuild(kept)

    def _resize(self, kept: Array, extra: int) -> None:
        super()._resize(kept, extra)
        self.logs = {name: grown(sums[kept], len(self.serial)) for name, sums in self.logs.items()}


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
