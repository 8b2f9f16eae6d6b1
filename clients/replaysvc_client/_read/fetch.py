"""Fetching: asks a store for batches' plans, and gets the chunks that they name."""

from __future__ import annotations

import abc
import dataclasses
import logging
import time
from typing import Any, NamedTuple, Protocol

from replaysvc_client._core.assemble import Chunk, Recipe, inline_chunks, recipes_of, unpack_chunks
from replaysvc_client._core.batches import (
    ZEROS,
    BatchReply,
    BatchRequest,
    Cursor,
    KeyedChunks,
    SamplingWeight,
)
from replaysvc_client._core.codecs import CODECS
from replaysvc_client._core.identity import DatasetRef
from replaysvc_client._core.store import Store
from replaysvc_client._read.cache import ChunkCache
from replaysvc_client.errors import NotFound, SampleTimeout, TooLarge

log = logging.getLogger("replaysvc")


# About this much a request: less pays for round trips, more delays the first batch in it.
REQUEST_BYTES = 8 << 20
_WAIT_SLICE = 1.0
_LOG_EVERY = 30.0


class Wait:
    """One caller's wait for a dataset to become ready, made of short waits in the store."""

    def __init__(self, timeout: float | None) -> None:
        self._timeout = timeout
        self._started = time.monotonic()
        self._next_log = 0.0
        self._slice = 0.0
        self._brief = False

    def attempt(
        self, store: Store, dataset: DatasetRef, request: BatchRequest
    ) -> BatchReply | None:
        """The reply, or None to be called again. Raises SampleTimeout when the time is up."""
        try:
            return store.retrying_for(self.left()).batches(dataset, request, self._slice)
        except SampleTimeout as error:
            if self._brief:
                raise
            reason = error.details["reason"]
        self.missed(reason)
        return None

    def missed(self, reason: str) -> None:
        """Note that the data is not ready. Raises SampleTimeout when the time is up."""
        waited, left = time.monotonic() - self._started, self.left()
        if left == 0:
            raise SampleTimeout(f"no batch after {self._timeout:g} s: {reason}", reason=reason)
        if waited >= self._next_log:
            log.warning("waiting for a batch: %s", reason)
            self._next_log = waited + _LOG_EVERY
        self._slice = _WAIT_SLICE if left is None else min(left, _WAIT_SLICE)

    def briefly(self) -> Wait:
        """A wait that retries a silent server, but raises at once if the data is not ready."""
        brief = Wait(self.left())
        brief._brief = True
        return brief

    def left(self) -> float | None:
        if self._timeout is None:
            return None
        return max(0.0, self._started + self._timeout - time.monotonic())


class ChunkSource(Protocol):
    """Where a fetcher gets the chunks that its cache lacks."""

    def read(self, reply: BatchReply, keys: dict[str, list[int]]) -> dict[str, KeyedChunks]:
        """These chunks of a reply's plans, by field. Raises NotFound if any has gone since."""


class StoreChunks(NamedTuple):
    """The chunk source that asks the store which made the plan."""

    store: Store
    dataset: DatasetRef

    def read(self, reply: BatchReply, keys: dict[str, list[int]]) -> dict[str, KeyedChunks]:
        return self.store.chunks(self.dataset, reply.epoch, keys)


class Fetcher(abc.ABC):
    """Gets batches, as recipes, for one sample or stream.

    A call that returns no recipes has waited a little or lost a race, and should be made again.
    """

    # Where fresh windows begin after the batches fetched so far; None unless online.
    cursor: Any

    def __init__(self) -> None:
        # From the last reply: its size, whether there is a limiter, and the dataset's weight.
        self.received = 0
        self.limited = False
        self.weight: SamplingWeight | None = None
        # How many batches make a request of a good size.
        self._affordable = 1

    def fetch(self, request: BatchRequest, wait: Wait) -> list[Recipe]:
        """The first of the request's batches, as many as suit one round trip."""
        if (count := self._count_for(request)) != request.count:
            request = dataclasses.replace(request, count=count)
        try:
            recipes = self._fetch_batches(request, wait)
        except TooLarge:
            if count == 1:
                raise
            self._affordable = 1
            return []
        if recipes:
            self._affordable = max(1, REQUEST_BYTES * len(recipes) // self.received)
        return recipes

    @abc.abstractmethod
    def request(self, request: BatchRequest, wait: Wait) -> list[Recipe]:
        """Make the request as it is."""

    def _count_for(self, request: BatchRequest) -> int:
        return 1 if self.cursor else min(request.count, self._affordable)

    def _fetch_batches(self, request: BatchRequest, wait: Wait) -> list[Recipe]:
        return self.request(request, wait)


class DatasetFetcher(Fetcher):
    """Fetches from one dataset of one store. Without a cache, chunks come with their plans."""

    def __init__(
        self,
        store: Store,
        dataset: DatasetRef,
        cache: ChunkCache | None,
        cursor: Any,
        chunks: ChunkSource,
    ) -> None:
        super().__init__()
        self._store = store
        self._dataset = dataset
        self._cache = cache
        self._chunks = chunks
        self._inline = cache is None
        self.cursor = cursor

    def request(self, request: BatchRequest, wait: Wait) -> list[Recipe]:
        online = Cursor(**self.cursor) if self.cursor else None
        request = dataclasses.replace(request, online=online, chunks=self._inline)
        if self._inline and self._cache:
            # The limiter has been paid for these batches already.
            request = request.with_options(limited=False)
        self.received, self.limited = 0, False
        reply = wait.attempt(self._store, self._dataset, request)
        if reply is None:
            return []
        self.limited, self.weight = reply.limiter, reply.weight
        try:
            chunks = self._through(self._cache, reply) if self._cache else inline_chunks(reply)
        except NotFound:
            # A chunk has gone since the plan was made. A plan sent with its chunks cannot fail so.
            self._inline, self._affordable = True, reply.count
            return []
        self.received += sum(array.nbytes for array in reply.rows.values())
        self.received += sum(plan.copies.nbytes for plan in reply.plans.values())
        self._count(reply.chunks)
        self._inline, self.cursor = self._cache is None, reply.online and reply.online._asdict()
        return recipes_of(reply, chunks)

    def _through(self, cache: ChunkCache, reply: BatchReply) -> dict[str, dict[int, Chunk]]:
        """The chunks that the reply's plans name, from the cache as far as it has them."""
        if not reply.plans:
            return {}
        cache.fit((id(self._store), self._dataset.name), reply.raw_bytes, reply.stored_bytes)
        chunks, missing = {}, {}
        for name, plan in reply.plans.items():
            keys = set(plan.copies[:, 0].tolist()) - {ZEROS}
            chunks[name] = cache.find(reply.epoch, name, keys)
            if lacking := keys - chunks[name].keys():
                missing[name] = list(lacking)
        fetched = reply.chunks
        if missing and not self._inline:
            fetched = self._chunks.read(reply, missing)
            self._count(fetched)
        for name in missing:
            codec = CODECS[reply.plans[name].codec]
            chunks[name] |= cache.add(reply.epoch, name, codec, unpack_chunks(fetched[name], name))
        return chunks

    def _count(self, chunks: dict[str, KeyedChunks]) -> None:
        self.received += sum(own.packed.data.nbytes for own in chunks.values())
