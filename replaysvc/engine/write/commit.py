"""The committer: concurrent writes share one fsync, and then change the catalog in order."""

import collections
import contextlib
import copy
import dataclasses
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

from replaysvc.engine.state.catalog import Catalog
from replaysvc.storage.answers import replay
from replaysvc.storage.files import is_full, storage_error
from replaysvc.storage.journal import Journal
from replaysvc.storage.records import Answered, Append, Configure, DeleteEpisodes, Record, Trim
from replaysvc_core.errors import Conflict, NotFound, ReplayError, StorageError, error_to_json
from replaysvc_core.identity import RequestId
from replaysvc_core.messages import Message

T = TypeVar("T")
_MAX_GROUP_BYTES = 64 << 20


class UndeclaredFeatures(Exception):
    """A record needs features that the manifest does not list yet, and was not written."""

    def __init__(self, features: frozenset[str]) -> None:
        super().__init__(f"the manifest does not list {sorted(features)}")
        self.features = features


@dataclasses.dataclass
class _Write:
    """A caller's write in the queue, and in the end its result or error."""

    # Given the records admitted before it in its group: its own record, if any, and its result.
    admit: Callable[[list[Record]], tuple[Record | None, Any]]
    # The episodes that it depends on; None if it depends on the whole dataset.
    episodes: set[str] | None
    request: RequestId | None
    repeatable: bool
    result: Any = None
    error: Exception | None = None
    done: bool = False


class Committer:
    """The one way to change a dataset: append records to the journal, fsync, then apply them.

    A change is applied in memory only once it is on disk, so a failure needs no undoing.

    There is no thread here: whichever caller finds the journal free writes for all who wait.
    """

    def __init__(
        self,
        journal: Journal,
        catalog: Catalog,
        on_applied: Callable[[list[Record]], None],
        on_sync: Callable[[float], None],
        on_change: Callable[[], None],
        make_room: Callable[[], bool],
    ) -> None:
        """`on_applied` runs under the catalog's lock, and `on_change` once that is released.

        `make_room` frees a little of a full disk if it can, and says whether it did.
        """
        self._make_room = make_room
        self._journal = journal
        self._catalog = catalog
        self._on_applied = on_applied
        self._on_sync = on_sync
        self.on_change = on_change
        # The features of the manifest on disk, which the checkpointer keeps up to date.
        self.features: frozenset[str] = frozenset()
        # Whether the dataset has been closed, so that not even `force` may write.
        self.closed = False
        # Protects the queue and `_busy`. Whoever sets `_busy` has the turn, and alone may change
        # the catalog or write the journal.
        self._turn = threading.Condition()
        self._queue: collections.deque[_Write] = collections.deque()
        self._busy = False
        self._fatal_error: ReplayError | None = None

    @property
    def fatal_error(self) -> ReplayError | None:
        """Once set, every write raises it.

        Each gets a copy: one error would hold the tracebacks, and so the rows, of all callers.
        """
        return self._fatal_error and copy.copy(self._fatal_error)

    @fatal_error.setter
    def fatal_error(self, error: ReplayError) -> None:
        self._fatal_error = error

    def commit(
        self,
        admit: Callable[[list[Record]], tuple[Record | None, T]],
        episodes: set[str] | None,
        request: RequestId | None = None,
        *,
        repeatable: bool = False,
    ) -> T:
        """Run `admit` in the turn, store its record, and return its result.

        `episodes` are those whose state `admit` looks at; None stands for the whole dataset.

        With a `request`, the result must be JSON. It is stored with the record, and a copy of the
        request gets it without running `admit`. If `admit` is `repeatable`, a copy runs it again.
        """
        if request and episodes is not None:
            # A sender's requests are judged one after another. No episode's id has a slash.
            episodes = episodes | {f"/{request.sender}"}
        write = _Write(admit, episodes, request, repeatable)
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

    def commit_record(self, record: Record) -> None:
        """Store a record that is valid whatever the others in its group do."""
        self.commit(lambda _: (record, None), set())

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[None]:
        """Take the turn. No write is between the journal and the catalog while it is held."""
        with self._turn:
            self._turn.wait_for(lambda: not self._busy)
            self._busy = True
        try:
            yield
        finally:
            self._release()

    def force(self, record: Record) -> None:
        """Apply a record even if the disk is full; a checkpoint will store it. Needs the turn."""
        with contextlib.suppress(OSError):
            self._journal.append([record.to_message()])
        self.apply([record])

    def apply(self, records: list[Record]) -> None:
        """Change the catalog without writing the journal. Needs the turn."""
        with self._catalog.lock:
            for record in records:
                self._catalog.apply(record)
            self._on_applied(records)
        self.on_change()

    def _release(self) -> None:
        with self._turn:
            self._busy = False
            self._turn.notify_all()

    def _commit_group(self) -> None:
        group: list[_Write] = []
        records: list[Record] = []
        messages: list[Message] = []
        claimed: set[str] = set()
        size = 0
        while self._queue and size < _MAX_GROUP_BYTES:
            write = self._queue[0]
            # Each write is judged against memory, which does not show the group's records yet.
            if records and (write.episodes is None or not claimed.isdisjoint(write.episodes)):
                break
            self._queue.popleft()
            try:
                admitted = self._admit(write, records)
            except Exception as error:
                admitted, write.error = [], error
            if not admitted:
                write.done = True
                continue
            group.append(write)
            records += admitted
            messages += (record.to_message() for record in admitted)
            size += sum(array.nbytes for array in messages[-len(admitted)].arrays.values())
            if write.episodes is None or (isinstance(admitted[0], Append) and admitted[0].schema):
                break
            claimed |= write.episodes
        if records:
            self._write(group, records, messages)

    def _admit(self, write: _Write, group: list[Record]) -> list[Record]:
        """A write's records: its change if it has one, and its request's answer."""
        if self.fatal_error:
            raise self.fatal_error
        answer = self._catalog.answers.find(write.request)
        if answer and ("error" in answer or not write.repeatable):
            write.result = replay(answer)
            return []
        try:
            record, write.result = write.admit(group)
        except (Conflict, NotFound) as error:
            if not write.request:
                raise
            # A late copy might find the dataset changed, and do what its sender was told had
            # failed.
            write.error = error
            return [Answered(write.request, error_to_json(error))]
        if record and not record.features <= self.features:
            raise UndeclaredFeatures(record.features)
        schema = record.schema if isinstance(record, Append | Configure) else None
        if schema and self._catalog.dropped & schema.fields.keys():
            # The checkpoint that this brings about leaves no value of the field that had the name.
            raise UndeclaredFeatures(frozenset())
        records = [record] if record else []
        if write.request and not answer:
            result = None if write.repeatable else write.result
            records.append(Answered(write.request, {"result": result}))
        return records

    def _append(self, records: list[Record], messages: list[Message]) -> None:
        try:
            self._journal.append(messages)
        except OSError as error:
            frees = all(
                isinstance(record, (Configure, DeleteEpisodes, Trim, Answered))
                for record in records
            )
            if not (frees and is_full(error) and self._make_room()):
                raise
            self._journal.append(messages)

    def _write(self, group: list[_Write], records: list[Record], messages: list[Message]) -> None:
        failure: ReplayError | None = None
        try:
            started = time.perf_counter()
            try:
                self._append(records, messages)
            except OSError as error:
                failure = storage_error(error, "write the journal")
                return
            self._on_sync(time.perf_counter() - started)
            self.apply(records)
        except BaseException as error:
            # Memory may no longer match the journal. Only a recovery can tell.
            self.fatal_error = StorageError(
                f"a write was interrupted by {error!r}; reopen the store, and nothing is lost"
            )
            failure = self.fatal_error
            raise
        finally:
            for write in group:
                write.error, write.done = failure or write.error, True
