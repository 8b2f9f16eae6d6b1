"""Gets the next few batches of a stream from the store, and the chunks that the cache lacks."""

from __future__ import annotations

from ._batches import ZEROS, Chunk, Recipe, inline_chunks, read_batches, read_chunks
from ._cache import ChunkCache
from ._frames import Frame
from ._options import SampleOptions
from ._transport import Transport, Wait
from .errors import NotFound, TooLarge

# About this much a request: less pays for round trips, more delays the first batch in it.
_REQUEST_BYTES = 8 << 20


class Fetcher:
    def __init__(
        self, transport: Transport, dataset: str, options: SampleOptions, cache: ChunkCache | None
    ) -> None:
        self._transport = transport
        self._dataset = dataset
        self._request = {"name": dataset, **vars(options)}
        self._cache = cache
        self._affordable = 1
        self._received = 0
        self._inline = cache is None

    def fetch(self, index: int, count: int, wait: Wait) -> list[Recipe]:
        """Up to `count` batches from `index` on. With none, the caller should call again."""
        count = min(count, self._affordable)
        request = self._request | {"index": index, "count": count, "chunks": self._inline}
        if self._inline and self._cache:
            # The limiter has been paid for these batches already.
            request["limited"] = False
        self._received, reply = 0, None
        try:
            reply = wait.attempt(self._transport, "batches", request)
            if reply is None:
                return []
            chunks = self._through(self._cache, reply) if self._cache else inline_chunks(reply)
        except NotFound:
            # A chunk has gone since the plan was made. A plan sent with its chunks cannot fail so.
            if self._inline:
                raise
            self._inline, self._affordable = True, reply.header["count"] if reply else 1
            return []
        except TooLarge:
            if count == 1:
                raise
            self._affordable = 1
            return []
        recipes = read_batches(reply, chunks)
        self._count(reply)
        self._affordable = max(1, _REQUEST_BYTES * len(recipes) // self._received)
        self._inline = self._cache is None
        return recipes

    def _through(self, cache: ChunkCache, reply: Frame) -> dict[str, dict[int, Chunk]]:
        header = reply.header
        if not header["chunked"]:
            return {}
        epoch = header["epoch"]
        cache.fit(header["raw_bytes"], header["stored_bytes"])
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
        self._received += sum(array.nbytes for array in reply.arrays.values())
