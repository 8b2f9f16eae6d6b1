"""Gets the next few batches of a stream from the store, and the chunks that the cache lacks."""

from __future__ import annotations

from typing import Any, Protocol

from ._batches import ZEROS, Chunk, Recipe, inline_chunks, read_batches, read_chunks
from ._cache import ChunkCache
from ._frames import Frame
from ._options import SampleOptions
from ._transport import Transport, Wait
from .errors import NotFound, TooLarge

# About this much a request: less pays for round trips, more delays the first batch in it.
REQUEST_BYTES = 8 << 20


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
