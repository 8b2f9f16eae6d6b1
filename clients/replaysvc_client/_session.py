"""What one client's datasets, writers and streams share."""

from __future__ import annotations

import os
import weakref
from typing import Any, Protocol

from replaysvc_client._channel import DatasetChannel
from replaysvc_client._shards.ring import Ring
from replaysvc_client._write.row_queue import RowQueue
from replaysvc_client._write.update_queue import UpdateQueue
from replaysvc_core.errors import ReplayError


class _Closable(Protocol):
    """A writer, stream or queue that a client closes when it closes."""

    def close(self) -> None: ...


class Session:
    """A client's stores, and the handles that must close before they do."""

    def __init__(self, ring: Ring) -> None:
        self.ring = ring
        self.handles: weakref.WeakSet[_Closable] = weakref.WeakSet()
        self._update_queues: dict[tuple[int, str], UpdateQueue] = {}
        # Each queue with its process, and how many were left after finished ones were last removed.
        self._row_queues: dict[RowQueue, int] = {}
        self._kept_before = 0
        # The identities of the datasets that this client has deleted.
        self.deleted: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.ring,)

    def channel(self, name: str) -> DatasetChannel:
        """A new channel to a dataset. The empty name is for requests about the whole store."""
        return DatasetChannel(self.ring, name)

    def update_queue(self, name: str) -> UpdateQueue:
        """The one queue for all of this process's updates to a dataset, which keeps their order."""
        key = os.getpid(), name
        return self._update_queues.get(key) or self._update_queues.setdefault(key, UpdateQueue())

    def flush_updates(self, name: str) -> None:
        """It makes no queue, or a client would keep one for every snapshot that it has read."""
        if queue := self._update_queues.get((os.getpid(), name)):
            queue.flush()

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
        for part in (*list(self.handles), *queues, *list(self._update_queues.values()), self.ring):
            try:
                part.close()
            except ReplayError as error:
                errors.append(error)
        if errors:
            raise errors[0]
