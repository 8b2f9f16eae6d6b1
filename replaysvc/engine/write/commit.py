"""Group commit: concurrent writes share one journal record and one fsync."""

import collections
import contextlib
import copy
import dataclasses
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

from replaysvc.storage.files import storage_error
from replaysvc.storage.journal import Journal
from replaysvc_client._core.frames import Frame
from replaysvc_client.errors import ReplayError, StorageError

T = TypeVar("T")
_MAX_GROUP_BYTES = 64 << 20


@dataclasses.dataclass
class _Write:
    # Given the changes admitted before it in its group: its own change, if any, and its result.
    admit: Callable[[list[Frame]], tuple[Frame | None, Any]]
    # The episodes that it depends on; None if it depends on the whole dataset.
    episodes: set[str] | None
    result: Any = None
    error: Exception | None = None
    done: bool = False


class Committer:
    """A change is applied in memory only once it is on disk, so a failure needs no undoing.

    There is no thread here: whichever caller finds the journal free writes for all who wait.
    """

    def __init__(
        self,
        journal: Journal,
        apply: Callable[[list[Frame]], None],
        on_sync: Callable[[float], None],
    ) -> None:
        self._journal = journal
        self._apply = apply
        self._on_sync = on_sync
        # Protects the queue and `_busy`. Whoever sets `_busy` alone may change the dataset.
        self._turn = threading.Condition()
        self._queue: collections.deque[_Write] = collections.deque()
        self._busy = False
        self._refusal: ReplayError | None = None

    @property
    def refusal(self) -> ReplayError | None:
        """Once set, every write raises it.

        Each gets a copy: one error would gather the frames, and so the rows, of all who raise it.
        """
        return self._refusal and copy.copy(self._refusal)

    @refusal.setter
    def refusal(self, error: ReplayError) -> None:
        self._refusal = error

    def commit(
        self, admit: Callable[[list[Frame]], tuple[Frame | None, T]], episodes: set[str] | None
    ) -> T:
        write = _Write(admit, episodes)
        with self._turn:
            self._queue.append(write)
        while not write.done:
            with self._turn:
                self._turn.wait_for(lambda: write.done or not self._busy)
                if write.done:
                    break
                self._busy = True
            try:
                self._commit_group()
            finally:
                self._release()
        if write.error:
            try:
                raise write.error
            finally:
                # Its traceback leads back here, and that cycle would hold the dataset.
                write.error = None
        return cast(T, write.result)

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[None]:
        """No write is between the journal and memory while this is held."""
        with self._turn:
            self._turn.wait_for(lambda: not self._busy)
            self._busy = True
        try:
            yield
        finally:
            self._release()

    def _release(self) -> None:
        with self._turn:
            self._busy = False
            self._turn.notify_all()

    def _commit_group(self) -> None:
        group: list[_Write] = []
        changes: list[Frame] = []
        claimed: set[str] = set()
        size = 0
        while self._queue and size < _MAX_GROUP_BYTES:
            write = self._queue[0]
            # Each write is judged against memory, which does not show the group's changes yet.
            if changes and (write.episodes is None or not claimed.isdisjoint(write.episodes)):
                break
            self._queue.popleft()
            change = None
            try:
                if self.refusal:
                    raise self.refusal
                change, write.result = write.admit(changes)
            except Exception as error:
                write.error = error
            if change is None:
                write.done = True
                continue
            group.append(write)
            changes.append(change)
            size += sum(array.nbytes for array in change.arrays.values())
            if write.episodes is None or "schema" in change.header:
                break
            claimed |= write.episodes
        if changes:
            self._write(group, changes)

    def _write(self, group: list[_Write], changes: list[Frame]) -> None:
        failure: ReplayError | None = None
        try:
            started = time.perf_counter()
            try:
                self._journal.append(changes)
            except OSError as error:
                failure = storage_error(error, "write the journal")
                return
            self._on_sync(time.perf_counter() - started)
            self._apply(changes)
        except BaseException as error:
            # Memory may no longer match the journal. Only a recovery can tell.
            self.refusal = StorageError(
                f"a write was interrupted by {error!r}; reopen the store, and nothing is lost"
            )
            failure = self.refusal
            raise
        finally:
            for write in group:
                write.error, write.done = failure, True
