"""What one client's datasets, writers and streams share."""

from __future__ import annotations

import os
import weakref
from typing import Any, Protocol

from replaysvc_client._channel import DatasetChannel, StoreChannel
from replaysvc_client._shards.channel import ShardedChannel
from replaysvc_client._shards.ring import Ring
from replaysvc_client._write.row_queue import RowQueue
from replaysvc_client._write.update_queue import UpdateQueue
from replaysvc_core.errors import ReplayError
from replaysvc_core.identity import DatasetRef
from replaysvc_core.requests import Store


class _Closable(Protocol):
    """A writer, stream or queue that a client closes when it closes."""

    def close(self) -> None: ...


class Session:
    """A store or a ring of shards, and the handles that must close before it does."""

    def __init__(self, store: Store | Ring) -> None:
        self.store = store
        self.handles: weakref.WeakSet[_Closable] = weakref.WeakSet()
        self._update_queues: dict[tuple[int, str], UpdateQueue] = {}
        # Each queue with its process, and how many were left after finished ones were last removed.
        self._row_queues: dict[RowQueue, int] = {}
        self._kept_before = 0
        # The identities of the datasets that this client has deleted.
        self.deleted: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.store,)

    def channel(self, name: str) -> DatasetChannel:
        """A new channel to a dataset. The empty name is for requests about the whole store."""
        if isinstance(self.store, Ring):
            return ShardedChannel(self.store, name)
        return StoreChannel(self.store, DatasetRef(name))

    def update_queue(self, name: str) -> UpdateQueue:
        """The one queue for all of this process's updates to a dataset, which keeps their order."""
        key = os.getpid(), name
        return self._update_queues.get(key) or self._update_queues.setdefault(key, UpdateQueue())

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
            queue for queue, owner in list(self._row_queues.items()) if owner == pid
        ]
        for part in (*list(self.handles), *queues, *list(self._update_queues.values()), self.store):
            try:
                part.close()
            except ReplayError as error:
                errors.append(error)
        if errors:
            raise errors[0]
