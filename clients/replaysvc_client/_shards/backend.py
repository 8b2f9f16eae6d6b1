"""How a client writes to and draws from several shards."""

from __future__ import annotations

import dataclasses
import functools
import heapq
import itertools
import logging
import secrets
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from replaysvc_client._backend import Backend, pass_batches
from replaysvc_client._read.cache import ChunkCache
from replaysvc_client._read.fetch import Fetcher
from replaysvc_client._shards.drawing import ShardCombiner
from replaysvc_client._shards.schemas import all_fields, asking_for, filled
from replaysvc_client._shards.store import ShardedStore
from replaysvc_client._shards.writing import ShardedRowQueue
from replaysvc_client._write.row_queue import RowQueue
from replaysvc_core.arrays import Columns
from replaysvc_core.batches import BatchReply, BatchRequest
from replaysvc_core.errors import Unreachable
from replaysvc_core.identity import DatasetRef
from replaysvc_core.info import EpisodeInfo, EpisodeQuery
from replaysvc_core.options import SampleOptions
from replaysvc_core.store import RemoteStore
from replaysvc_core.threads import in_parallel

log = logging.getLogger("replaysvc")
_SORT_KEYS: dict[str, Callable[[EpisodeInfo], float]] = {
    "time": lambda episode: episode.started,
    "score": lambda episode: float(np.fmax(episode.score, -np.inf)),
    "length": lambda episode: episode.rows,
}


class ShardedBackend(Backend):
    """Rows and batches go straight to and from their shards, without waiting for the others."""

    is_sharded = True

    def __init__(self, store: ShardedStore) -> None:
        super().__init__(store)
        self._sharded = store
        self._ring = store.ring

    def row_queue(self, ref: DatasetRef, pace: bool, max_delay: float) -> RowQueue:
        return ShardedRowQueue(self._ring, ref, pace, max_delay)

    def new_episode_id(self) -> str:
        return self._ring.new_id(self._ring.live(secrets.randbelow(len(self._ring)), set()))

    def fetcher(self, ref: DatasetRef, cache: ChunkCache | None, cursor: Any) -> Fetcher:
        return ShardCombiner(self._ring, ref, cache, cursor)

    def cursor(self, ref: DatasetRef) -> list[Any]:
        return in_parallel(lambda shard: Backend(shard).cursor(ref), self._ring.writers)

    def episodes(self, ref: DatasetRef, query: EpisodeQuery) -> Iterator[EpisodeInfo]:
        def with_global_id(number: int, episode: EpisodeInfo) -> EpisodeInfo:
            step = self._ring.global_ids(np.array(episode.step_id), number).item()
            return dataclasses.replace(episode, step_id=step)

        def begin(reader: RemoteStore) -> Iterator[EpisodeInfo]:
            # The first page is read here, where the ring deals with a shard that is lost.
            episodes = Backend(reader).episodes(ref, query)
            return itertools.chain(list(itertools.islice(episodes, 1)), episodes)

        self._sharded.forget_fields()
        found = self._ring.read(ref, begin)[0].items()
        listings = [map(functools.partial(with_global_id, number), own) for number, own in found]
        yield from heapq.merge(*listings, key=_SORT_KEYS[query.sort], reverse=query.order == "desc")

    def one_pass(self, ref: DatasetRef, options: SampleOptions) -> Iterator[Columns]:
        """Passes over one shard after another."""
        ring = self._ring
        fields = all_fields(ring, ref)
        ends = ring.read(ref, lambda reader: reader.cursor(ref).serial)[0]
        names = options.fields
        if names is None:
            names = [key for key, field in fields.items() if field.role != "log"]
        wanted = {key: fields[key] for key in names if key in fields}

        def ask(reader: RemoteStore, request: BatchRequest) -> BatchReply:
            def call(some: list[str]) -> BatchReply:
                return reader.batches(ref, request.with_fields(some))

            return asking_for(names, lambda: fields, call)[0]

        for number, end in ends.items():
            own = functools.partial(ask, ring.readers[number])
            try:
                for batch in pass_batches(own, options, end) if end else ():
                    if options.ids:
                        batch["sample/step_id"] = ring.global_ids(batch["sample/step_id"], number)
                    for key, field in wanted.items():
                        batch = filled(
                            batch, {key: field}, (len(batch["is_first"]), options.cells(key))
                        )
                    yield batch
            except Unreachable as error:
                if not ring.allow_lost:
                    raise
                log.warning("a pass goes on without the rest of a shard: %s", error)
