"""The way from a handle to its dataset. This is the only seam between one store and shards."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from replaysvc_client._read.cache import ChunkCache
from replaysvc_client._read.fetch import DatasetFetcher, Fetcher, Wait
from replaysvc_client._shards.channel import ShardedChannel
from replaysvc_client._shards.dataset import ShardedDataset
from replaysvc_client._shards.ring import Ring, Server
from replaysvc_client._store_channel import StoreChannel
from replaysvc_client._write.row_queue import RowQueue
from replaysvc_client._write.sender import Sender
from replaysvc_core import requests
from replaysvc_core.assemble import Recipe
from replaysvc_core.batches import Cursor, cursors_to_state
from replaysvc_core.errors import ReplayError, ShardsChanged, Unreachable
from replaysvc_core.identity import DatasetRef
from replaysvc_core.info import DatasetSettings, EpisodeInfo, EpisodeQuery
from replaysvc_core.requests import R, Request
from replaysvc_core.sampling.mirror import Mirror

T = TypeVar("T")


class DatasetChannel:
    """A `Channel`, with the ways to write and to draw that take more than one request.

    It leads to one store until that says that the dataset has shards.
    """

    def __init__(self, ring: Ring, name: str) -> None:
        self._ring, self.name = ring, name
        # The settings that the handle was given, with which it makes a lost dataset anew.
        self.settings = DatasetSettings()
        self._to: StoreChannel | ShardedChannel
        if ring.listed[1:]:
            self._to = ShardedChannel(ShardedDataset(ring, name, self.settings))
        else:
            self._to = StoreChannel(ring.listed[0].store, DatasetRef(name), self.settings)

    @property
    def address(self) -> str:
        return repr(self._ring)

    def send(self, request: Request[R], retry_seconds: float | None = None) -> R:
        return self._wherever(lambda to: to.send(request, retry_seconds))

    def follow(
        self, request: requests.Follow, mirror: Mirror | None, seconds: float | None
    ) -> Mirror | None:
        return self._wherever(lambda to: to.follow(request, mirror, seconds))

    def identities(self) -> list[str]:
        """The dataset identities that this channel has seen, one for each shard."""
        return self._to.identities()

    def row_queue(self, pace: bool, max_delay: float) -> RowQueue:
        """A new queue, for one writer."""
        if isinstance(self._ring.listed[0].store, Server) and not self.identities():
            # With a queue for each shard, a lost one holds up only its own episodes.
            with contextlib.suppress(ReplayError):
                self.send(requests.Ping(), 0)
        if isinstance(self._to, ShardedChannel):
            return self._to.row_queue(pace, max_delay)
        return RowQueue(Sender(self), pace, max_delay)

    def fetcher(self, cache: ChunkCache | None, cursor: Any) -> Fetcher:
        """A new fetcher, for one sample or stream. `cursor` is from a stream's state, if online."""
        return DatasetFetcher(self, cache, cursor)

    def cursor(self) -> Any:
        """Where the dataset ends now, in the form that a stream's state keeps."""
        try:
            return cursors_to_state(self.send(requests.GetCursor(), 0))
        except Unreachable:
            # A learner may start before its server. Then whatever it finds is fresh.
            return cursors_to_state([Cursor.start()])

    def windows(self, request: requests.ReadWindows) -> Recipe:
        fetcher = DatasetFetcher(self, None, None)
        while not (recipe := fetcher.request(request, Wait(None))):
            pass
        return recipe

    def episodes(self, query: EpisodeQuery) -> Iterator[EpisodeInfo]:
        """The episodes on all of a query's pages."""

        def begin(to: StoreChannel | ShardedChannel) -> Iterator[EpisodeInfo]:
            episodes = to.episodes(query)
            return itertools.chain(list(itertools.islice(episodes, 1)), episodes)

        yield from self._wherever(begin)

    def _wherever(self, call: Callable[[StoreChannel | ShardedChannel], T]) -> T:
        try:
            return call(to := self._to)
        except ShardsChanged:
            if not (
                isinstance(to, StoreChannel) and isinstance(self._ring.listed[0].store, Server)
            ):
                raise
        if self._to is to:
            dataset = ShardedDataset(self._ring, self.name, self.settings)
            dataset.refs[self._ring.listed[0]] = to.ref
            self._to = ShardedChannel(dataset)
        return call(self._to)
