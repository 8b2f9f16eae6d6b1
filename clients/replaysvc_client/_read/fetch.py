"""A learner's chunk cache, so that a chunk crosses the network once and is decoded once."""

from __future__ import annotations

import collections
import math
import threading
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, Protocol

from replaysvc_client._core.batches import (
    ZEROS,
    Chunk,
    Recipe,
    inline_chunks,
    read_batches,
    read_chunks,
)
from replaysvc_client._core.codecs import decoded_size
from replaysvc_client._core.frames import Buffer, Frame
from replaysvc_client._core.options import SampleOptions
from replaysvc_client._core.store import Transport, Wait
from replaysvc_client.errors import NotFound, TooLarge

# What Python spends on one entry.
_ENTRY_BYTES = 400
_SLACK_BYTES = 16 << 20
_GOLDEN_RATIO = 0x9E3779B97F4A7C15
# About this much a request: less pays for round trips, more delays the first batch in it.
REQUEST_BYTES = 8 << 20


class ChunkCache:
    """Keeps chunks decoded as far as there is room, and the others compressed.

    A store never changes a chunk or reuses its key within one epoch, so nothing here goes stale.
    Chunks of erased or rewritten rows are never asked for again, and so are the first to leave.
    """

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = self._capacity = max_bytes
        self._decoded_share, self._decoded_room = 1.0, math.inf
        self._decoded_bytes = 0
        # Protects all of the cache: a stream's old fetching thread may overlap with its new one.
        self._lock = threading.Lock()
        # Keyed by epoch, field and chunk, least recently used first, with each entry's size.
        self._entries: collections.OrderedDict[tuple[Any, ...], tuple[Chunk, int]]
        self._entries = collections.OrderedDict()
        self.nbytes = 0
        self._datasets: dict[Hashable, tuple[int, int]] = {}

    def fit(self, dataset: Hashable, raw_bytes: int, stored_bytes: int) -> None:
        """Adapt to a dataset whose large fields take this much, decoded and compressed."""
        with self._lock:
            self._datasets[dataset] = raw_bytes, stored_bytes
            raw_bytes, stored_bytes = map(sum, zip(*self._datasets.values(), strict=True))
        room = 0.95 * self._max_bytes
        if raw_bytes <= room:
            self._decoded_share, self._decoded_room = 1.0, math.inf
        else:
            self._decoded_share = max(0.0, room - stored_bytes) / max(1, raw_bytes - stored_bytes)
            self._decoded_room = self._decoded_share * raw_bytes
        # A small dataset must not fill a large cache with the chunks that it has erased.
        self._capacity = min(self._max_bytes, raw_bytes * 3 // 2 + _SLACK_BYTES)

    def find(self, epoch: str, name: str, keys: Iterable[int]) -> dict[int, Chunk]:
        found, entries = {}, self._entries
        with self._lock:
            for key in keys:
                if entry := entries.get(full := (epoch, name, key)):
                    entries.move_to_end(full)
                    found[key] = entry[0]
        return found

    def add(self, epoch: str, name: str, fetched: Mapping[int, Buffer]) -> dict[int, Chunk]:
        added = {}
        with self._lock:
            for key, data in fetched.items():
                if (entry := self._entries.get((epoch, name, key))) is None:
                    # By a hash of the key, so that the same chunks are chosen each time.
                    decode = (key * _GOLDEN_RATIO >> 32) % 2**32 < self._decoded_share * 2**32
                    # Among few chunks, the hash may choose more than their share.
                    decode &= self._decoded_bytes + decoded_size(data) <= self._decoded_room
                    size = _ENTRY_BYTES + (decoded_size(data) if decode else len(data))
                    # A copy, since a view would keep the whole reply alive.
                    entry = self._entries[epoch, name, key] = Chunk(bytes(data), decode), size
                    self.nbytes += size
                    self._decoded_bytes += size * decode
                added[key] = entry[0]
            while self.nbytes > self._capacity:
                chunk, size = self._entries.popitem(last=False)[1]
                self.nbytes -= size
                self._decoded_bytes -= size * chunk.keep_decoded
        return added


class Fetching(Protocol):
    """What a stream gets its batches from."""

    def fetch(self, index: int, count: int, wait: Wait) -> list[Recipe]:
        """Up to `count` batches from `index` on. With none, the caller should call again."""

    @property
    def cursor(self) -> Any:
        """Where fresh windows begin after the batches fetched so far; None unless online."""


class Fetcher:
    def __init__(
        self,
        transport: Transport,
        dataset: str,
        options: SampleOptions,
        cache: ChunkCache | None,
        cursor: Any,
    ) -> None:
        self._transport = transport
        self._dataset = dataset
        self._request = {"name": dataset, **options.to_request()}
        self._cache = cache
        self._affordable = 1
        self._inline = cache is None
        self.cursor = cursor
        # The size of the last fetch, and the header of its reply.
        self.received = 0
        self.header: dict[str, Any] = {}

    def fetch(self, index: int, count: int, wait: Wait) -> list[Recipe]:
        count = 1 if self.cursor else min(count, self._affordable)
        try:
            recipes = self.request({"index": index, "count": count}, wait)
        except TooLarge:
            if count == 1:
                raise
            self._affordable = 1
            return []
        if recipes:
            self._affordable = max(1, REQUEST_BYTES * len(recipes) // self.received)
        elif self._inline and self.header:
            self._affordable = self.header["count"]
        return recipes

    def request(self, which: dict[str, Any], wait: Wait) -> list[Recipe]:
        """The batches that these keys of a request name; none if it should be made again."""
        request = self._request | which | {"chunks": self._inline}
        if self.cursor:
            request["online"] = self.cursor
        if self._inline and self._cache:
            # The limiter has been paid for these batches already.
            request["limited"] = False
        self.received, self.header = 0, {}
        reply = wait.attempt(self._transport, "batches", request)
        if reply is None:
            return []
        self.header = reply.header
        try:
            chunks = self._through(self._cache, reply) if self._cache else inline_chunks(reply)
        except NotFound:
            # A chunk has gone since the plan was made. A plan sent with its chunks cannot fail so.
            self._inline = True
            return []
        self._count(reply)
        self._inline, self.cursor = self._cache is None, reply.header.get("online")
        return read_batches(reply, chunks)

    def _through(self, cache: ChunkCache, reply: Frame) -> dict[str, dict[int, Chunk]]:
        header = reply.header
        if not header["chunked"]:
            return {}
        epoch = header["epoch"]
        dataset = id(self._transport), self._dataset
        cache.fit(dataset, header["raw_bytes"], header["stored_bytes"])
        chunks, missing = {}, {}
        for name in header["chunked"]:
            keys = set(reply.arrays[f"copies/{name}"][:, 0].tolist()) - {ZEROS}
            chunks[name] = cache.find(epoch, name, keys)
            if lacking := keys - chunks[name].keys():
                missing[name] = list(lacking)
        if missing and not self._inline:
            request = {"name": self._dataset, "epoch": epoch, "keys": missing}
            reply = self._transport.call("chunks", request)
            self._count(reply)
        for name in missing:
            chunks[name] |= cache.add(epoch, name, read_chunks(reply, name))
        return chunks

    def _count(self, reply: Frame) -> None:
        self.received += sum(array.nbytes for array in reply.arrays.values())
