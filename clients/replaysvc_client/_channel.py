"""The way from a handle to its dataset. This is the only seam between one store and shards."""

from __future__ import annotations

import abc
import dataclasses
import logging
from collections.abc import Iterator
from typing import Any, cast

from replaysvc_client._read.cache import ChunkCache
from replaysvc_client._read.fetch import DatasetFetcher, Fetcher, Wait
from replaysvc_client._read.following import OWN_CHANGES
from replaysvc_client._write.row_queue import RowQueue
from replaysvc_client._write.sender import Sender, random_id
from replaysvc_core import requests
from replaysvc_core.assemble import Recipe
from replaysvc_core.batches import Cursor
from replaysvc_core.errors import DatasetGone, InvalidInput, Unreachable
from replaysvc_core.identity import DatasetRef
from replaysvc_core.info import DatasetSettings, EpisodeInfo, EpisodeQuery
from replaysvc_core.requests import R, Request, Store
from replaysvc_core.upload import compressed

log = logging.getLogger("replaysvc")


class DatasetChannel(abc.ABC):
    """A `Channel`, with the ways to write and to draw that take more than one request."""

    name: str
    # The settings that the handle was given, with which it makes a lost dataset anew.
    settings: DatasetSettings
    keeps_chains: bool

    @property
    @abc.abstractmethod
    def address(self) -> str: ...

    @abc.abstractmethod
    def send(self, request: Request[R], retry_seconds: float | None = None) -> R: ...

    @abc.abstractmethod
    def identities(self) -> list[str]:
        """The dataset identities that this channel has seen, one for each shard."""

    @abc.abstractmethod
    def new_episode_id(self) -> str: ...

    @abc.abstractmethod
    def row_queue(self, pace: bool, max_delay: float) -> RowQueue:
        """A new queue, for one writer."""

    @abc.abstractmethod
    def fetcher(self, cache: ChunkCache | None, cursor: Any) -> Fetcher:
        """A new fetcher, for one sample or stream. `cursor` is from a stream's state, if online."""

    @abc.abstractmethod
    def cursor(self) -> Any:
        """Where the dataset ends now, in the form that a stream's state keeps."""

    @abc.abstractmethod
    def windows(self, request: requests.ReadWindows) -> Recipe: ...

    @abc.abstractmethod
    def episodes(self, query: EpisodeQuery) -> Iterator[EpisodeInfo]:
        """The episodes on all of a query's pages."""


class StoreChannel(DatasetChannel):
    """To a dataset in one store."""

    keeps_chains = True

    def __init__(self, store: Store, ref: DatasetRef) -> None:
        self._store, self._ref = store, ref
        self.name, self.settings = ref.name, DatasetSettings()

    @property
    def address(self) -> str:
        return repr(self._store)

    def send(self, request: Request[R], retry_seconds: float | None = None) -> R:
        """A write that creates datasets first restores one that the store has lost."""
        if isinstance(request, requests.Append):
            request = cast(Request[R], requests.Append(compressed(request.upload), request.merge))
        try:
            return self._send(request, retry_seconds)
        except DatasetGone as error:
            if not (request.creates and error.details.get("lost")):
                raise
            log.warning(
                "%s: %s; it is made anew, and its earlier rows are lost", self.address, error
            )
        self._restore(retry_seconds)
        return self._send(request, retry_seconds)

    def identities(self) -> list[str]:
        return [self._ref.identity] if self._ref.identity else []

    def new_episode_id(self) -> str:
        return random_id()

    def row_queue(self, pace: bool, max_delay: float) -> RowQueue:
        return RowQueue(Sender(self), pace, max_delay)

    def fetcher(self, cache: ChunkCache | None, cursor: Any) -> Fetcher:
        if cursor and not (isinstance(cursor, dict) and cursor.keys() == set(Cursor._fields)):
            raise InvalidInput("this state is not that of an online stream over one dataset")
        return DatasetFetcher(self, cache, cursor)

    def cursor(self) -> Any:
        try:
            return self.send(requests.GetCursor(), 0)._asdict()
        except Unreachable:
            # A learner may start before its server. Then whatever it finds is fresh.
            return Cursor.start()._asdict()

    def windows(self, request: requests.ReadWindows) -> Recipe:
        fetcher = DatasetFetcher(self, None, None)
        while not (recipe := fetcher.request(request, Wait(None))):
            pass
        return recipe

    def episodes(self, query: EpisodeQuery) -> Iterator[EpisodeInfo]:
        while True:
            page = self.send(requests.ListEpisodes(query))
            yield from page.episodes
            if page.next is None:
                return
            query = dataclasses.replace(query, cursor=page.next)

    def _send(self, request: Request[R], retry_seconds: float | None) -> R:
        try:
            return self._store.send(self._ref, request, retry_seconds)
        finally:
            if request.writes and not isinstance(
                request, (requests.UpdateSteps, requests.PutWeights)
            ):
                OWN_CHANGES[self.name] += 1

    def _restore(self, retry_seconds: float | None) -> None:
        self.send(requests.Configure(self.settings | {"lost": True}), retry_seconds)
