"""The way to a dataset in one store."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Iterator
from typing import cast

from replaysvc_client._read.following import OWN_CHANGES
from replaysvc_core import requests
from replaysvc_core.errors import DatasetGone
from replaysvc_core.identity import DatasetRef
from replaysvc_core.info import DatasetSettings, EpisodeInfo, EpisodeQuery
from replaysvc_core.requests import R, Request, Store
from replaysvc_core.sampling.mirror import Mirror, MirroredEpisodes
from replaysvc_core.upload import compressed

log = logging.getLogger("replaysvc")


class StoreChannel:
    """To a dataset in one store. With `settings`, it makes a dataset anew that the store lost."""

    def __init__(self, store: Store, ref: DatasetRef, settings: DatasetSettings) -> None:
        self._store, self.ref = store, ref
        self.name, self._settings = ref.name, settings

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
        return [self.ref.identity] if self.ref.identity else []

    def follow(
        self, request: requests.Follow, mirror: Mirror | None, seconds: float | None
    ) -> Mirror | None:
        position = mirror.positions[0] if mirror else None
        if (delta := self.send(dataclasses.replace(request, position=position), seconds)) is None:
            return None
        if delta.start:
            mirror = Mirror(self.name, *delta.start, MirroredEpisodes())
        assert mirror
        mirror.apply(delta)
        return mirror

    def episodes(self, query: EpisodeQuery) -> Iterator[EpisodeInfo]:
        while True:
            page = self.send(requests.ListEpisodes(query))
            yield from page.episodes
            if page.next is None:
                return
            query = dataclasses.replace(query, cursor=page.next)

    def _send(self, request: Request[R], retry_seconds: float | None) -> R:
        try:
            return self._store.send(self.ref, request, retry_seconds)
        finally:
            if request.writes and not isinstance(
                request, (requests.UpdateSteps, requests.PutWeights)
            ):
                OWN_CHANGES[self.name] += 1

    def _restore(self, retry_seconds: float | None) -> None:
        self.send(requests.Configure(self._settings | {"lost": True}), retry_seconds)
