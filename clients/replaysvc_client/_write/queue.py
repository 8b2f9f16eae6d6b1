"""Queues that send rows and updates in the background, and flush when the process exits.

A caller's thread only appends to a deque and waits on a `Signal`, so Ctrl-C cannot harm a queue.
"""

from __future__ import annotations

import abc
import atexit
import collections
import contextlib
import functools
import logging
import math
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from replaysvc_client._core.identity import DatasetRef
from replaysvc_client._core.schema import Schema
from replaysvc_client._core.store import Store
from replaysvc_client._core.update import Update, join_updates
from replaysvc_client._core.upload import UPLOAD_BYTES
from replaysvc_client._threads import OnDemand, Signal
from replaysvc_client._write.pending import Item, Pending
from replaysvc_client._write.sender import Sending
from replaysvc_client.errors import (
    DatasetGone,
    NotFound,
    ReplayError,
    SchemaError,
    TooLarge,
    Unreachable,
)

log = logging.getLogger("replaysvc")
T = TypeVar("T")

# Rows are taken this much before their time is up, which leaves time to encode them.
_HEAD_START = 0.015
_QUEUE_BYTES = 64 << 20
_RETRY_PAUSE = 0.5
_LOG_EVERY = 30.0
# The bounds on the pause before a paced writer that has to wait asks again.
_ASK_SOONEST, _ASK_LATEST = 0.02, 0.25
# Joining larger updates would cost more in copying than it saves in requests.
_UPDATE_REQUEST_BYTES = 4 << 20
_UPDATE_QUEUE_BYTES = 256 << 20
_IDLE_SECONDS = 5.0


class SendQueue(abc.ABC, Generic[T]):
    """Items that a background thread sends in order, and that are flushed if the process exits.

    One thread at a time may add to it.
    """

    def __init__(self, noun: str, thread: OnDemand) -> None:
        self._noun = noun
        # Each call's items, with the count and the bytes of all items up to them. An entry stays
        # here until it is done. Only the sending thread takes any out.
        self._entries: collections.deque[tuple[list[T], int, int]] = collections.deque()
        self._queued = self._queued_bytes = self._done = self._done_bytes = 0
        # The first wakes the sending thread, and the second those who wait for it.
        self._added, self._progress = Signal(), Signal()
        self._thread = thread
        # Items were lost to this. It stays until a caller has seen it.
        self._fatal_error: ReplayError | None = None
        self._pid = os.getpid()
        # The thread keeps the queue alive for as long as it has anything to send.
        cancel = _at_exit(functools.partial(_close_at_exit, weakref.ref(self)))
        weakref.finalize(self, cancel).atexit = False

    @property
    def is_finished(self) -> bool:
        """Whether it has nothing left to send or to report."""
        return not (self._entries or self._fatal_error)

    @property
    def _bytes(self) -> int:
        return self._queued_bytes - self._done_bytes

    @abc.abstractmethod
    def close(self) -> None:
        """Wait until everything is sent, or raise the error that prevents it."""

    @abc.abstractmethod
    def _run(self) -> None:
        """The thread's work. It returns once it has nothing to do."""

    def _add(self, items: list[T], count: int, size: int) -> None:
        # Ctrl-C between these lines leaves the totals a little low, which does no harm.
        count, size = self._queued + count, self._queued_bytes + size
        self._entries.append((items, count, size))
        self._queued, self._queued_bytes = count, size

    def _wake(self) -> None:
        self._added.notify()
        if self._entries:
            self._thread.ensure(self._run, self._entries.__len__)

    def _finish(self, entries: int) -> None:
        """Mark the oldest entries as done, by emptying their lists."""
        for _ in range(entries):
            items, self._done, self._done_bytes = self._entries[0]
            items.clear()
            self._entries.popleft()
        self._progress.notify()

    def _last_items(self) -> list[T]:
        """A list that is empty once all that has been added so far is done."""
        try:
            return self._entries[-1][0]
        except IndexError:
            return []

    def _wait_for(self, ready: Callable[[], object], why: str) -> None:
        self._wake()
        while not self._progress.wait_for(ready, _LOG_EVERY):
            log.warning("%s: %d %s are not stored yet", why, self._queued - self._done, self._noun)

    def _report(self, error: ReplayError) -> None:
        log.error("%s", error)
        self._fatal_error = self._fatal_error or error

    def _raise_stored(self) -> None:
        if self._fatal_error:
            try:
                raise self._fatal_error
            finally:
                self._fatal_error = None


class RowQueue(SendQueue[Item]):
    """A writer's rows on their way to the store, with a bound on their memory."""

    def __init__(self, sender: Sending, pace: bool, max_delay: float) -> None:
        super().__init__("rows", OnDemand("replaysvc-writer"))
        self._sender = sender
        self._pace = pace
        self._linger = max_delay - _HEAD_START
        # Until these are done, items are sent without waiting for more.
        self._wanted: list[Item] = []
        self._due = 0.0
        # The newest items when the last request was put together.
        self._last_taken: list[Item] = []
        # A paced writer may queue items until `_queued` reaches this.
        self._allowed = 1 if pace else math.inf
        self._held_since: float | None = None
        # Sending is held up by this, and the rows are kept.
        self._retryable_error: ReplayError | None = None
        # Whether the last attempt failed, even if a caller has seen its error.
        self.held_up = False
        self._closed = self._released = False

    def wait_for_capacity(self) -> None:
        has_capacity = (
            self._queued_bytes - self._done_bytes < _QUEUE_BYTES and self._queued < self._allowed
        )
        if has_capacity and not (self._retryable_error or self._fatal_error or self._closed):
            return
        self._raise_stored()
        self._wait(lambda: self._bytes < _QUEUE_BYTES, "the writer's queue is full")
        if self._queued >= self._allowed:
            try:
                self._held_since = time.monotonic()
                self.hurry()
                self._wait_for_learners()
            finally:
                self._held_since = None

    def id_of(self, episode: int) -> str | None:
        return self._sender.id_of(episode)

    def wait_while_full(self) -> None:
        """Unlike `wait_for_capacity`, this raises only what keeps a full queue full."""
        self._wait(lambda: self._bytes < _QUEUE_BYTES, "the writer's queue is full", fatal=False)

    def hurry(self) -> None:
        """Send what is queued now."""
        self._wanted = self._last_items()
        self._wake()

    def is_sent_within(self, seconds: float) -> bool:
        """Wait for all that is queued to be stored, but not for an attempt after one has failed."""
        self._progress.wait_for(lambda: not self._entries or self._has_error(fatal=False), seconds)
        return not self._entries

    def raise_if_held_up(self) -> None:
        """Raise the error that keeps its rows from being stored, if there is one."""
        if error := self._retryable_error:
            raise error

    def raise_unless_silent(self) -> None:
        """Raise a stored error, unless it says only that the server does not answer."""
        if self._fatal_error or not isinstance(self._retryable_error, Unreachable | None):
            self._raise_stored()

    def put(self, items: list[Item]) -> None:
        """Queue rows and episodes' ends, all or none. Putting the same list again adds nothing."""
        # In this order: a list that has left the queue is empty by then.
        if not (self._entries and self._last_items() is items) and items:
            count = size = 0
            for item in items:
                if isinstance(item, tuple):
                    count, size = count + 1, size + item[1].layout.nbytes
                else:
                    count, size = count + len(item), size + item.nbytes
            if not self._entries:
                self._due = time.monotonic() + self._linger
            self._add(items, count, size)
            waiting = self._queued_bytes - self._done_bytes
            if len(self._entries) <= 1 or waiting - size < UPLOAD_BYTES <= waiting:
                self._wake()
        else:
            self._wake()
        if self._closed:
            raise ReplayError("this writer is closed")

    def flush(self) -> None:
        # An old error may have gone, so only an attempt that ends from now on counts.
        self._retryable_error = None
        items = self._wanted = self._last_items()
        self._wait(lambda: not items, "flush is waiting", fatal=False)
        if self._fatal_error:
            self._raise_stored()

    def close(self) -> None:
        """After Ctrl-C it is still open. After an error, what it could not store is given up."""
        if self._closed:
            return
        try:
            self.flush()
        except ReplayError as error:
            items = [item for own, *_ in self._entries.copy() for item in own]
            if unsent := sum(1 if isinstance(i, tuple) else len(i.episode) for i in items):
                error.args = (f"{error}; the writer is closed, with {unsent} rows not stored",)
                log.error("%s", error)
            self._close_queue()
            raise
        self._close_queue()

    def release(self) -> None:
        """Let the thread end once the queue is empty. Safe in a finalizer."""
        self._released = True
        self._added.notify()

    @property
    def is_finished(self) -> bool:
        return self._closed or (self._released and super().is_finished)

    def _close_queue(self) -> None:
        self._closed = True
        self._added.notify()
        self._progress.notify()

    def _wait_for_learners(self) -> None:
        def ready() -> object:
            return self._queued < self._allowed or self._has_error(fatal=True)

        while not self._progress.wait_for(ready, _LOG_EVERY):
            log.warning("a paced writer is waiting: learners are %s rows behind", self._sender.lead)
        self._raise_stored()

    def _wait(self, ready: Callable[[], bool], why: str, *, fatal: bool = True) -> None:
        while not ready():
            self._wait_for(lambda: ready() or self._has_error(fatal), why)
            if not ready() and self._has_error(fatal):
                self._raise_stored()

    def _has_error(self, fatal: bool) -> object:
        return self._retryable_error or self._closed or (fatal and self._fatal_error)

    def _raise_stored(self) -> None:
        super()._raise_stored()
        if error := self._retryable_error:
            self._retryable_error = None
            raise error
        if self._closed:
            raise ReplayError("this writer is closed")

    def _run(self) -> None:
        """It stays while the writer is open, to keep quiet episodes alive."""
        try:
            while (entries := self._next_request()) is not None:
                self._deliver(entries)
        except Exception as error:
            log.exception("a writer's thread failed")
            self._fatal_error = ReplayError(f"the writer's thread failed: {error!r}")
            self._close_queue()
        if self._closed:
            self._entries.clear()

    def _next_request(self) -> list[list[Item]] | None:
        """Wait for the next items to send.

        Returns an empty list when only a keep-alive or a question to the limiter is due, and None
        once closed.
        """
        last_reply = time.monotonic()

        def due() -> float:
            if self._closed or (self._released and not self._entries):
                return 0.0
            if self._entries:
                return 0.0 if self._wanted or self._bytes >= UPLOAD_BYTES else self._due
            if (held := self._held_since) is not None and self._queued >= self._allowed:
                return last_reply + min(max((last_reply - held) / 4, _ASK_SOONEST), _ASK_LATEST)
            return self._sender.heartbeat_due

        while (delay := (at := due()) - time.monotonic()) > 0:
            self._added.wait_for(lambda: due() < at, delay)
        if self._closed or (self._released and not self._entries):
            return None
        entries, waiting = [], self._entries.copy()
        self._last_taken = waiting[-1][0] if waiting else []
        for items, _, size in waiting:
            entries.append(items)
            if size - self._done_bytes >= self._sender.request_bytes:
                break
        return entries

    def _deliver(self, entries: list[list[Item]]) -> None:
        if not entries and self._held_since is None:
            self._sender.heartbeat()
            return
        began = time.monotonic()
        # The sender takes each part off this list once it is done with it.
        parts = [Pending.join([item for items in entries for item in items])] if entries else []
        while not self._closed:
            try:
                if entries:
                    self._sender.send(parts, self._report)
                else:
                    self._sender.ask_limiter()
            except ReplayError as error:
                self._retryable_error, self.held_up = error, True
                self._progress.notify()
                self._added.wait_for(lambda: self._closed, _RETRY_PAUSE)
                continue
            self._retryable_error, self.held_up = None, False
            if entries and entries[-1] is self._last_taken:
                # All that is left came while this was on its way.
                self._due = began + self._linger
            self._finish(len(entries))
            if self._pace:
                allowance = self._sender.allowance
                if allowance != math.inf:
                    # Writers that start together would each take the whole allowance, before
                    # the store knows of the others.
                    allowance = min(allowance, 1 + self._done // 2)
                self._allowed = self._done + allowance
                self._progress.notify()
            return


class _Queued(NamedTuple):
    """An update, and the dataset whose step ids it has."""

    ref: DatasetRef
    update: Update


class UpdateQueue(SendQueue[_Queued]):
    """A client's updates to the datasets of one name, on their way to the store.

    Its thread runs only while there has lately been something to send.
    """

    def __init__(self, store: Store) -> None:
        super().__init__("updates", OnDemand("replaysvc-updater", ends=True))
        self._store = store
        self._schemas = weakref.WeakKeyDictionary[DatasetRef, Schema]()
        # Among callers only: the sending thread never takes it.
        self._adding = threading.RLock()
        self._gone = weakref.WeakSet[DatasetRef]()

    def forget_schema(self) -> None:
        self._schemas.clear()

    def put(self, ref: DatasetRef, update: Update) -> None:
        with self._unless_gone(ref):
            update = self._checked(ref, update)
            self._raise_stored()
            if self._bytes >= _UPDATE_QUEUE_BYTES:
                self._wait_for(lambda: self._bytes < _UPDATE_QUEUE_BYTES, "the queue is full")
            if len(update.step_id):
                with self._adding:
                    self._add([_Queued(ref, update)], 1, update.nbytes)
                self._wake()

    def flush(self) -> None:
        items = self._last_items()
        self._wait_for(lambda: not items, "flush is waiting")
        self._raise_stored()

    def close(self) -> None:
        if self._pid == os.getpid():
            self.flush()

    @contextlib.contextmanager
    def _unless_gone(self, ref: DatasetRef) -> Iterator[None]:
        """A deleted dataset's steps are erased ones, and so are passed over."""
        try:
            yield
        except DatasetGone as error:
            if ref not in self._gone:
                self._gone.add(ref)
                log.warning("updates are passed over: %s", error)

    def _checked(self, ref: DatasetRef, update: Update) -> Update:
        """A private copy in the schema's types, so that a bad value raises in its own call."""
        if update.fields:
            try:
                update = update.conformed(self._schemas.get(ref) or Schema())
            except SchemaError:
                try:
                    schema = self._schemas[ref] = self._store.schema(ref)
                except DatasetGone:
                    raise
                except NotFound:
                    schema = Schema()
                update = update.conformed(schema)
        return update.take(np.arange(len(update.step_id)))

    def _run(self) -> None:
        idle = 0.0 if threading.current_thread() is threading.main_thread() else _IDLE_SECONDS
        while self._added.wait_for(self._entries.__len__, idle):
            self._send_next()

    def _send_next(self) -> None:
        ref, updates = self._next_request()
        count = len(updates)
        try:
            with self._unless_gone(ref):
                self._send(ref, updates)
        except Exception as error:
            kind = type(error) if isinstance(error, ReplayError) else ReplayError
            details = getattr(error, "details", {})
            self._report(kind(f"an earlier update was not stored: {error}", **details))
            if kind.status >= 500:
                # Each of those that wait would only fail as slowly.
                count = len(self._entries)
        self._finish(count)

    def _next_request(self) -> tuple[DatasetRef, list[Update]]:
        """The oldest update, with the neighbours that set the same things."""
        (ref, first), *others = (items[0] for items, *_ in self._entries.copy())
        updates, size, sets = [first], first.nbytes, first.to_frame().arrays.keys()
        for own, update in others:
            size += update.nbytes
            if size > _UPDATE_REQUEST_BYTES or (own, update.to_frame().arrays.keys()) != (
                ref,
                sets,
            ):
                break
            updates.append(update)
        return ref, updates

    def _send(self, ref: DatasetRef, updates: list[Update]) -> None:
        try:
            self._post(ref, join_updates(updates))
        except ReplayError as error:
            if len(updates) == 1 or error.status != 400:
                raise
            # One is bad, and must not take the others with it.
            errors = []
            for update in updates:
                try:
                    self._post(ref, update)
                except ReplayError as own:
                    errors.append(own)
            if errors:
                raise errors[0] from None

    def _post(self, ref: DatasetRef, update: Update) -> None:
        try:
            self._store.update(ref, update)
        except TooLarge:
            if len(update.step_id) < 2:
                raise
            for half in np.array_split(np.arange(len(update.step_id)), 2):
                self._post(ref, update.take(half))


def _close_at_exit(reference: Callable[[], SendQueue[Any] | None]) -> None:
    queue = reference()
    if queue and queue._pid == os.getpid():
        try:
            queue.close()
        except ReplayError as error:
            log.error("%s that were unsent at exit failed: %s", queue._noun, error)


def _at_exit(call: Callable[[], None]) -> Callable[[], None]:
    """Returns a function that cancels it. Later calls run first."""
    atexit.register(call)
    # A child of multiprocessing ends without atexit, but runs these.
    process, util = (sys.modules.get(f"multiprocessing.{name}") for name in ("process", "util"))
    in_child = process and util and process.parent_process()
    finalizer = util.Finalize(None, call, exitpriority=10) if util and in_child else None

    def cancel() -> None:
        atexit.unregister(call)
        if finalizer:
            finalizer.cancel()

    return cancel
