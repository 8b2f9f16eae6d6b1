"""What a client's datasets, writers and streams share, and what they do differently on shards."""

from __future__ import annotations

import dataclasses
import functools
import os
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from replaysvc_client._read.cache import ChunkCache
from replaysvc_client._read.fetch import DatasetFetcher, Fetcher
from replaysvc_client._write.row_queue import RowQueue
from replaysvc_client._write.sender import Sender, random_id
from replaysvc_client._write.update_queue import UpdateQueue
from replaysvc_core.arrays import Columns
from replaysvc_core.assemble import Assembler, only_batch
from replaysvc_core.batches import BatchReply, BatchRequest, Cursor
from replaysvc_core.errors import InvalidInput, ReplayError, Unreachable
from replaysvc_core.identity import DatasetRef
from replaysvc_core.info import EpisodeInfo, EpisodeQuery
from replaysvc_core.options import SampleOptions
from replaysvc_core.store import Store
from replaysvc_core.threads import in_parallel


class _Closable(Protocol):
    """A writer, stream or queue that a client closes when it closes."""

    def close(self) -> None: ...


class Backend:
    """A store, the handles that must close before it does, and the ways to write and draw.

    These are the ways for a single store. `ShardedBackend` has those for several.
    """

    is_sharded = False

    def __init__(self, store: Store) -> None:
        self.store = store
        self.handles: weakref.WeakSet[_Closable] = weakref.WeakSet()
        self._update_queues: dict[tuple[int, str], UpdateQueue] = {}
        # Each with its process, and how many were left when the finished ones were last taken out.
        self._row_queues: dict[RowQueue, int] = {}
        self._kept_before = 0
        # The identities of the datasets that this client has deleted.
        self.deleted: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.store,)

    def update_queue(self, name: str) -> UpdateQueue:
        """The one queue for all of this process's updates to a dataset, which keeps their order."""
        key = os.getpid(), name
        return self._update_queues.get(key) or self._update_queues.setdefault(
            key, UpdateQueue(self.store)
        )

    def forget_schema(self, name: str) -> None:
        if queue := self._update_queues.get((os.getpid(), name)):
            queue.forget_schema()

    def keep(self, queue: RowQueue) -> RowQueue:
        """Have `close` wait for a queue and report its errors, even once its writer is dropped."""
        if len(self._row_queues) > 2 * self._kept_before:
            for old in [old for old in list(self._row_queues) if old.is_finished]:
                self._row_queues.pop(old, None)
            self._kept_before = len(self._row_queues)
        self._row_queues[queue] = os.getpid()
        return queue

    def close(self) -> None:
        """Close everything and then the store, and raise the first error. Ctrl-C leaves it open."""
        pid, errors = os.getpid(), []
        queues: list[_Closable] = [
            queue for queue, own in list(self._row_queues.items()) if own == pid
        ]
        for part in (*list(self.handles), *queues, *list(self._update_queues.values()), self.store):
            try:
                part.close()
            except ReplayError as error:
                errors.append(error)
        if errors:
            raise errors[0]

    def row_queue(self, ref: DatasetRef, pace: bool, max_delay: float) -> RowQueue:
        """A new queue, for one writer."""
        return RowQueue(Sender(self.store, ref), pace, max_delay)

    def new_episode_id(self) -> str:
        return random_id()

    def fetcher(self, ref: DatasetRef, cache: ChunkCache | None, cursor: Any) -> Fetcher:
        """A new fetcher, for one sample or stream. `cursor` is from a stream's state, if online."""
        if cursor and not (isinstance(cursor, dict) and cursor.keys() == set(Cursor._fields)):
            raise InvalidInput("this state is not that of an online stream over one dataset")
        return DatasetFetcher(self.store, ref, cache, cursor)

    def cursor(self, ref: DatasetRef) -> Any:
        """Where the dataset ends now, in the form that a stream's state keeps."""
        try:
            return self.store.retrying_for(0).cursor(ref)._asdict()
        except Unreachable:
            # A learner may start before its server. Then whatever it finds is fresh.
            return Cursor(0, [])._asdict()

    def episodes(self, ref: DatasetRef, query: EpisodeQuery) -> Iterator[EpisodeInfo]:
        """The episodes on all of a query's pages."""
        while True:
            page = self.store.list_episodes(ref, query)
            yield from page.episodes
            if page.next is None:
                return
            query = dataclasses.replace(query, cursor=page.next)

    def one_pass(self, ref: DatasetRef, options: SampleOptions) -> Iterator[Columns]:
        return pass_batches(functools.partial(self.store.batches, ref), options)


def pass_batches(
    ask: Callable[[BatchRequest], BatchReply], options: SampleOptions, end_serial: int = 2**62
) -> Iterator[Columns]:
    """The batches of an ordered pass over the episodes before a serial."""
    place: tuple[int, int] | None = 0, end_serial
    assembler = Assembler(in_parallel)
    while place:
        reply = ask(BatchRequest(options, ordered=place))
        place = reply.ordered
        if reply.rows["is_first"].size:
            yield only_batch(reply, assembler)
