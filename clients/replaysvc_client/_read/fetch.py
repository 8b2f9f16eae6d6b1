"""Fetching: asks a store for batches' plans, and gets the chunks that they name."""

from __future__ import annotations

import abc
import contextlib
import dataclasses
import logging
import time
from typing import Any

from replaysvc_client._read.cache import ChunkCache
from replaysvc_client._read.direct import FILES, HeldChunks
from replaysvc_core.assemble import Chunk, Recipe, recipes_of, unpack_chunks
from replaysvc_core.batches import ZEROS, BatchReply, Cursor, SamplingWeight
from replaysvc_core.codecs import CODECS
from replaysvc_core.errors import NotFound, ReplayError, SampleTimeout, TooLarge
from replaysvc_core.messages import Buffer
from replaysvc_core.options import SampleOptions
from replaysvc_core.requests import BatchRequest, Channel, DrawBatches, GetChunks, NoteUse

log = logging.getLogger("replaysvc")


# About this much a request: less pays for round trips, more delays the first batch in it.
REQUEST_BYTES = 8 << 20
# Bytes that need no decoding, or that do not cross the socket, count for less.
_ROWS_DISCOUNT, _MAPPED_DISCOUNT = 2, 4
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

    def attempt(self, channel: Channel, request: BatchRequest) -> BatchReply | None:
        """The reply, or None to be called again. Raises SampleTimeout when the time is up."""
        try:
            if self._slice and isinstance(request, DrawBatches):
                request = dataclasses.replace(request, wait=self._slice)
            return channel.send(request, self.left())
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

    def fetch(self, request: DrawBatches, wait: Wait) -> list[Recipe]:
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
            self._affordable = max(1, REQUEST_BYTES * len(recipes) // max(1, self.received))
        return recipes

    @abc.abstractmethod
    def request(self, request: DrawBatches, wait: Wait) -> list[Recipe]:
        """Make the request as it is."""

    @abc.abstractmethod
    def report(self, options: SampleOptions, used: int) -> None:
        """Try to tell the store, for its viewer, which batch the caller has taken last."""

    def _count_for(self, request: DrawBatches) -> int:
        return 1 if self.cursor else min(request.count, self._affordable)

    def _fetch_batches(self, request: DrawBatches, wait: Wait) -> list[Recipe]:
        return self.request(request, wait)


class DatasetFetcher(Fetcher):
    """Fetches from one dataset of one store.

    A chunk comes from the cache, or else from its file, or else from the store. Without a cache,
    the chunks that the store must send come with their plans.
    """

    def __init__(self, channel: Channel, cache: ChunkCache | None, cursor: Any) -> None:
        super().__init__()
        self._channel = channel
        self._cache = cache
        # Whether the last plan named a chunk that was gone before it could be read.
        self._lost_race = False
        self.cursor = cursor

    def request(self, request: BatchRequest, wait: Wait) -> list[Recipe]:
        changes: dict[str, Any] = {"online": Cursor(**self.cursor)} if self.cursor else {}
        if self._lost_race:
            # The limiter has been paid for these batches already.
            request = request.with_options(limited=False)
        elif self._cache or FILES.can_read(self._channel):
            changes["chunks"] = "none" if self._cache else "unsealed"
        request = dataclasses.replace(request, **changes)
        self.received, self.limited = 0, False
        reply = wait.attempt(self._channel, request)
        if reply is None:
            return []
        self.limited, self.weight = reply.limiter, reply.weight
        try:
            found = self._chunks(reply) if reply.plans else {}
        except NotFound:
            # A plan that is sent with all its chunks cannot fail so.
            self._lost_race, self._affordable = True, reply.count
            return []
        self.received += sum(array.nbytes for array in reply.rows.values()) // _ROWS_DISCOUNT
        self.received += sum(plan.copies.nbytes for plan in reply.plans.values())
        self._lost_race, self.cursor = False, reply.online and reply.online._asdict()
        return recipes_of(reply, found)

    def report(self, options: SampleOptions, used: int) -> None:
        with contextlib.suppress(ReplayError):
            self._channel.send(NoteUse(options, used), 0)

    def _chunks(self, reply: BatchReply) -> dict[str, dict[int, Chunk]]:
        """The chunks that the reply's plans name. Raises NotFound if any has gone since."""
        channel = self._channel
        FILES.note(channel, reply)
        cache, direct = self._cache, FILES.can_read(channel)
        if cache:
            # The page cache has the sealed chunks of a store whose files can be read.
            stored = reply.unsealed_bytes if direct else reply.stored_bytes
            cache.fit((channel.address, channel.name), reply.raw_bytes, stored)
        found: dict[str, dict[int, Chunk]] = {}
        missing = {}
        for name, plan in reply.plans.items():
            keys = set(plan.copies[:, 0].tolist()) - {ZEROS}
            held = found[name] = HeldChunks(cache.find(reply.epoch, name, keys) if cache else {})
            if name in reply.chunks:
                held |= self._keep(reply, name, unpack_chunks(reply.chunks[name], name))
            if direct and (lacking := keys - held.keys()):
                mapped = FILES.read(channel, reply.epoch, name, lacking, held)
                held |= self._keep(reply, name, mapped, mapped=True)
            if lacking := keys - held.keys():
                missing[name] = list(lacking)
        for name, sent in channel.send(GetChunks(reply.epoch, missing)).items() if missing else ():
            found[name] |= self._keep(reply, name, unpack_chunks(sent, name))
        return found

    def _keep(
        self, reply: BatchReply, name: str, data: dict[int, Buffer], mapped: bool = False
    ) -> dict[int, Chunk]:
        codec = CODECS[reply.plans[name].codec]
        self.received += sum(map(len, data.values())) // (_MAPPED_DISCOUNT if mapped else 1)
        if self._cache:
            return self._cache.add(reply.epoch, name, codec, data, only_decoded=mapped)
        return {key: Chunk(content, codec) for key, content in data.items()}
