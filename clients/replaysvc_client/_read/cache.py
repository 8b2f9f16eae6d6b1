"""A learner's chunk cache, so that a chunk crosses the network once and is decoded once."""

from __future__ import annotations

import collections
import math
import threading
import weakref
from collections.abc import Container, Hashable, Iterable, Mapping
from typing import Any

from replaysvc_core.assemble import Chunk
from replaysvc_core.batches import CHUNK_BITS
from replaysvc_core.codecs import Codec
from replaysvc_core.messages import Buffer

# What Python spends on one entry.
_ENTRY_BYTES = 400
_SLACK_BYTES = 16 << 20
_GOLDEN_RATIO = 0x9E3779B97F4A7C15


class ChunkCache:
    """The chunks that a stream has been sent, within a budget of bytes.

    Keeps chunks decoded as far as there is room, and the others compressed.

    A store never changes a chunk or reuses its key within one epoch, so nothing here goes stale.
    Chunks of erased or rewritten rows are never asked for again, and so are the first to leave.
    """

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = self._capacity = max_bytes
        self._decoded_share, self._max_decoded = 1.0, math.inf
        self._decoded_bytes = 0
        # Protects all of the cache: a stream's old fetching thread may overlap with its new one.
        self._lock = threading.Lock()
        # Keyed by epoch, field and chunk, least recently used first, with each entry's size.
        self._entries: collections.OrderedDict[tuple[Any, ...], tuple[Chunk, int]]
        self._entries = collections.OrderedDict()
        self.nbytes = 0
        self._datasets: dict[Hashable, tuple[int, int]] = {}
        # What others have taken of the budget, such as mirrors.
        self._reserved = weakref.WeakKeyDictionary[object, int]()

    def room_for(self, owner: object) -> int:
        """The most that this owner may reserve."""
        with self._lock:
            others = sum(self._reserved.values()) - self._reserved.get(owner, 0)
        return max(0, self._max_bytes - others)

    def reserve(self, owner: object, nbytes: int) -> None:
        """Leave this much of the budget to an owner, for as long as that lives."""
        with self._lock:
            self._reserved[owner] = nbytes

    def forget(self, epoch: str, name: str, numbers: Container[int]) -> None:
        """Drop the chunks of these sources."""
        with self._lock:
            of_field = (key for key in self._entries if key[:2] == (epoch, name))
            for key in [key for key in of_field if key[2] >> CHUNK_BITS in numbers]:
                self._drop(key)

    def fit(self, dataset: Hashable, raw_bytes: int, stored_bytes: int) -> None:
        """Adapt to a dataset whose large fields take this much, decoded and compressed."""
        with self._lock:
            self._datasets[dataset] = raw_bytes, stored_bytes
            raw_bytes, stored_bytes = map(sum, zip(*self._datasets.values(), strict=True))
        room = self.room_for(self)
        usable = 0.95 * room
        if raw_bytes <= usable:
            self._decoded_share, self._max_decoded = 1.0, math.inf
        else:
            self._decoded_share = max(0.0, usable - stored_bytes) / max(1, raw_bytes - stored_bytes)
            self._max_decoded = self._decoded_share * raw_bytes
        # A small dataset must not fill a large cache with the chunks that it has erased.
        self._capacity = min(room, raw_bytes * 3 // 2 + _SLACK_BYTES)

    def find(self, epoch: str, name: str, keys: Iterable[int]) -> dict[int, Chunk]:
        found, entries = {}, self._entries
        with self._lock:
            for key in keys:
                if entry := entries.get(full := (epoch, name, key)):
                    entries.move_to_end(full)
                    found[key] = entry[0]
        return found

    def add(
        self,
        epoch: str,
        name: str,
        codec: Codec,
        fetched: Mapping[int, Buffer],
        *,
        only_decoded: bool = False,
        may_decode: bool = True,
    ) -> dict[int, Chunk]:
        """With `only_decoded`, chunks that would be kept compressed are handed back as they are."""
        added = {}
        with self._lock:
            for key, data in fetched.items():
                if (entry := self._entries.get((epoch, name, key))) is None:
                    # By a hash of the key, so that the same chunks are chosen each time.
                    decode = (key * _GOLDEN_RATIO >> 32) % 2**32 < self._decoded_share * 2**32
                    # Among few chunks, the hash may choose more than their share.
                    decode &= self._decoded_bytes + codec.decoded_size(data) <= self._max_decoded
                    decode &= may_decode
                    if only_decoded and not decode:
                        added[key] = Chunk(data, codec)
                        continue
                    size = _ENTRY_BYTES + (codec.decoded_size(data) if decode else len(data))
                    # A copy, since a view would keep the whole reply alive.
                    entry = self._entries[epoch, name, key] = (
                        Chunk(bytes(data), codec, decode),
                        size,
                    )
                    self.nbytes += size
                    self._decoded_bytes += size * decode
                added[key] = entry[0]
            while self.nbytes > self._capacity:
                self._drop(next(iter(self._entries)))
        return added

    def _drop(self, key: tuple[Any, ...]) -> None:
        chunk, size = self._entries.pop(key)
        self.nbytes -= size
        self._decoded_bytes -= size * chunk.keep_decoded
