"""Queues that send rows and updates in the background, and flush when the process exits."""

from __future__ import annotations

import abc
import atexit
import collections
import logging
import math
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

import numpy as np

from replaysvc_client._core.schema import Schema
from replaysvc_client._core.store import Store, schema_or_empty
from replaysvc_client._core.update import Update, join_updates
from replaysvc_client._write.rows import Row
from replaysvc_client._write.sender import Item, OpenEpisode, Sending
from replaysvc_client.errors import ReplayError, SchemaError, TooLarge, Unreachable

log = logging.getLogger("replaysvc")


T = TypeVar("T")

_LINGER = 0.085
_REQUEST_BYTES = 4 << 20
_QUEUE_BYTES = 64 << 20
_RETRY_PAUSE = 0.5
_END_BYTES = 100

_LOG_EVERY = 30.0
# The bounds on the pause before a paced writer that has to wait asks again.
_ASK_SOONEST, _ASK_LATEST = 0.02, 0.25

_UPDATE_REQUEST_BYTES = 32 << 20
_UPDATE_QUEUE_BYTES = 256 << 20
_IDLE_SECONDS = 5.0


class SendQueue(abc.ABC, Generic[T]):
    """Items that a background thread sends in order, and that are flushed if the process exits."""

    def __init__(self, noun: str) -> None:
        self._noun = noun
        # Protects all of the queue's state, and wakes both the thread and whoever waits for it.
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._items: collections.deque[T] = collections.deque()
        # The size of the items that are not done, those being sent included.
        self._bytes = 0
        # How many items have ever been queued, and how many of them are done.
        self._queued = self._done = 0
        # Items were lost to this. It stays until a caller has seen it.
        self._fatal_error: ReplayError | None = None
        self._pid = os.getpid()

    @abc.abstractmethod
    def close(self) -> None:
        """Wait until everything is sent, or raise the error that prevents it."""

    @abc.abstractmethod
    def _run(self) -> None:
        """The thread's work. It calls `_cancel_exit` when it ends."""

    def _start(self, name: str) -> None:
        self._cancel_exit = _at_exit(self._close_at_exit)
        threading.Thread(target=self._run, name=name, daemon=True).start()

    def _close_at_exit(self) -> None:
        if self._pid == os.getpid():
            try:
                self.close()
            except ReplayError as error:
                log.error("%s that were unsent at exit failed: %s", self._noun, error)

    def _wait_for_change(self, why: str) -> None:
        if not self._changed.wait(_LOG_EVERY):
            log.warning("%s: %d %s are not stored yet", why, self._queued - self._done, self._noun)

    def _raise_stored(self) -> None:
        if self._fatal_error:
            error, self._fatal_error = self._fatal_error, None
            raise error


class RowQueue(SendQueue[Item]):
    """A writer's rows on their way to the store, with a bound on their memory."""

    def __init__(self, sender: Sending, pace: bool) -> None:
        super().__init__("rows")
        self._sender = sender
        self._pace = pace
        # Items up to this number are sent without waiting for more.
        self._wanted = 0
        self._due = 0.0
        # A paced writer may queue items until `_queued` reaches this.
        self._allowed = 1 if pace else math.inf
        self._held_since: float | None = None
        # Sending is held up by this, and the rows are kept.
        self._retryable_error: ReplayError | None = None
        # Whether the last attempt failed, even if a caller has seen its error.
        self.held_up = False
        self._closed = self._released = False
        self._start("replaysvc-writer")

    def wait_for_capacity(self) -> None:
        has_capacity = self._bytes < _QUEUE_BYTES and self._queued < self._allowed
        if has_capacity and not (self._retryable_error or self._fatal_error or self._closed):
            return
        with self._changed:
            self._raise_stored()
            while self._bytes >= _QUEUE_BYTES:
                self._wait("the writer's queue is full")
            try:
                while self._queued >= self._allowed:
                    self._wait_for_learners()
            finally:
                self._held_since = None

    def wait_while_full(self) -> None:
        """Unlike `wait_for_capacity`, this raises only what keeps a full queue full."""
        with self._changed:
            while self._bytes >= _QUEUE_BYTES:
                self._wait("the writer's queue is full", fatal=False)

    def hurry(self) -> None:
        """Send what is queued now."""
        with self._changed:
            self._wanted = self._queued
            self._changed.notify_all()

    def raise_unless_silent(self) -> None:
        """Raise a stored error, unless it says only that the server does not answer."""
        if self._fatal_error or (
            self._retryable_error and not isinstance(self._retryable_error, Unreachable)
        ):
            with self._changed:
                self._raise_stored()

    def put(self, episode: OpenEpisode, row: Row | None) -> None:
        """Queue a row, or with None the episode's end."""
        with self._lock:
            size = row.layout.nbytes if row else _END_BYTES
            if not self._items:
                self._due = time.monotonic() + _LINGER
                self._changed.notify_all()
            elif self._bytes < _REQUEST_BYTES <= self._bytes + size:
                self._changed.notify_all()
            # With no call between these, Ctrl-C cannot leave the counts ahead of the queue.
            self._bytes += size
            self._queued += 1
            self._items.append((episode, row))

    def flush(self) -> None:
        with self._changed:
            target = self._wanted = self._queued
            # An old error may have gone, so only an attempt that ends from now on counts.
            self._retryable_error = None
            self._changed.notify_all()
            while self._done < target:
                self._wait("flush is waiting", fatal=False)
            if self._fatal_error:
                self._raise_stored()

    def close(self) -> None:
        if self._closed:
            return
        try:
            self.flush()
        finally:
            self._close_queue()

    def release(self) -> None:
        """Let the thread end once the queue is empty. Safe in a finalizer: it takes no lock."""
        self._released = True

    def _close_queue(self) -> None:
        with self._changed:
            if not self._closed and self._done < self._queued:
                log.error("a writer closed with %d rows unsent", self._queued - self._done)
            self._closed = True
            self._changed.notify_all()

    def _wait_for_learners(self) -> None:
        if self._held_since is None:
            self._held_since = time.monotonic()
            self._wanted = self._queued
            self._changed.notify_all()
        before = (time.monotonic() - self._held_since) // _LOG_EVERY
        started = self._held_since
        self._changed.wait(_LOG_EVERY)
        if (time.monotonic() - started) // _LOG_EVERY > before:
            log.warning("a paced writer is waiting: learners are %s rows behind", self._sender.lead)
        self._raise_stored()

    def _wait(self, why: str, *, fatal: bool = True) -> None:
        self._wait_for_change(why)
        if self._retryable_error or self._closed or fatal:
            self._raise_stored()

    def _raise_stored(self) -> None:
        super()._raise_stored()
        if self._retryable_error:
            error, self._retryable_error = self._retryable_error, None
            raise error
        if self._closed:
            raise ReplayError("this writer is closed")

    def _run(self) -> None:
        try:
            while (items := self._next_request()) is not None:
                self._deliver(items)
        except Exception as error:
            log.exception("a writer's thread failed")
            with self._changed:
                self._fatal_error = ReplayError(f"the writer's thread failed: {error!r}")
                self._closed = True
                self._changed.notify_all()
        finally:
            self._cancel_exit()

    def _next_request(self) -> list[Item] | None:
        """Wait for the next items to send.

        Returns an empty list when only a keep-alive or a question to the limiter is due, and None
        once closed.
        """
        with self._changed:
            last_reply = time.monotonic()
            while True:
                if self._closed or (self._released and not self._items):
                    return None
                urgent = self._wanted > self._done or self._bytes >= _REQUEST_BYTES
                due = (0.0 if urgent else self._due) if self._items else self._sender.heartbeat_due
                if self._held_since is not None and self._queued >= self._allowed:
                    pause = min(max((last_reply - self._held_since) / 4, _ASK_SOONEST), _ASK_LATEST)
                    due = min(due, last_reply + pause)
                if (delay := due - time.monotonic()) <= 0:
                    break
                self._changed.wait(delay)
            items, size = [], 0
            while self._items and size < _REQUEST_BYTES:
                items.append(self._items.popleft())
                size += _size(items[-1])
            return items

    def _deliver(self, items: list[Item]) -> None:
        if not items and self._held_since is None:
            self._sender.heartbeat()
            return
        # The sender takes each part off this list once it is done with it.
        parts = [items]
        while not self._closed:
            try:
                if items:
                    self._sender.send(parts, self._report)
                else:
                    self._sender.ask_limiter()
            except ReplayError as error:
                with self._changed:
                    self._retryable_error, self.held_up = error, True
                    self._changed.notify_all()
                time.sleep(_RETRY_PAUSE)
                continue
            with self._changed:
                self._retryable_error, self.held_up = None, False
                self._done += len(items)
                if self._pace:
                    allowance = self._sender.allowance
                    if allowance != math.inf:
                        # Writers that start together would each take the whole allowance, before
                        # the store knows of the others.
                        allowance = min(allowance, 1 + self._done // 2)
                    self._allowed = self._done + allowance
                self._bytes -= sum(map(_size, items))
                self._changed.notify_all()
            return

    def _report(self, error: ReplayError) -> None:
        with self._changed:
            self._fatal_error = self._fatal_error or error


def _size(item: Item) -> int:
    return item[1].layout.nbytes if item[1] else _END_BYTES


class UpdateQueue(SendQueue[Update]):
    """A client's updates to one dataset, on their way to the store.

    Its thread runs only while there has lately been something to send.
    """

    def __init__(self, store: Store, dataset: str) -> None:
        super().__init__("updates")
        self._store = store
        self._dataset = dataset
        self._schema = Schema()
        self._running = False

    def forget_schema(self) -> None:
        self._schema = Schema()

    def _checked(self, update: Update) -> Update:
        """A private copy in the schema's types, so that a bad value raises in its own call."""
        if update.fields:
            try:
                update = update.conformed(self._schema)
            except SchemaError:
                self._schema = schema_or_empty(self._store, self._dataset)
                update = update.conformed(self._schema)
        return update.take(np.arange(len(update.step_id)))

    def put(self, update: Update) -> None:
        update = self._checked(update)
        with self._changed:
            self._raise_stored()
            while self._bytes >= _UPDATE_QUEUE_BYTES:
                self._wait_for_change("the queue of updates is full")
            if not len(update.step_id):
                return
            self._bytes += update.nbytes
            self._queued += 1
            self._items.append(update)
            self._changed.notify_all()
            if not self._running:
                self._running = True
                self._start("replaysvc-updater")

    def flush(self) -> None:
        with self._changed:
            target = self._queued
            while self._done < target:
                self._wait_for_change("flush is waiting")
            self._raise_stored()

    def close(self) -> None:
        if self._pid == os.getpid():
            self.flush()

    def _run(self) -> None:
        while updates := self._next_request():
            failure = None
            try:
                self._send(updates)
            except Exception as error:
                kind = type(error) if isinstance(error, ReplayError) else ReplayError
                details = getattr(error, "details", {})
                failure = kind(f"an earlier update was not stored: {error}", **details)
            with self._changed:
                if failure and failure.status >= 500:
                    # Each of those that wait would only fail as slowly.
                    updates += self._items
                    self._items.clear()
                self._fatal_error = self._fatal_error or failure
                self._bytes -= sum(update.nbytes for update in updates)
                self._done += len(updates)
                self._changed.notify_all()

    def _next_request(self) -> list[Update]:
        """Neighbours that set the same things; none if the thread should end."""
        with self._changed:
            if not self._changed.wait_for(lambda: self._items, _IDLE_SECONDS):
                self._running = False
                self._cancel_exit()
                return []
            updates = [self._items.popleft()]
            size, sets = updates[0].nbytes, updates[0].to_frame().arrays.keys()
            while self._items and self._items[0].to_frame().arrays.keys() == sets:
                if (size := size + self._items[0].nbytes) > _UPDATE_REQUEST_BYTES:
                    break
                updates.append(self._items.popleft())
            return updates

    def _send(self, updates: list[Update]) -> None:
        try:
            self._post(join_updates(updates))
        except ReplayError as error:
            if len(updates) == 1 or error.status != 400:
                raise
            # One is bad, and must not take the others with it.
            errors = []
            for update in updates:
                try:
                    self._post(update)
                except ReplayError as own:
                    errors.append(own)
            if errors:
                raise errors[0] from None

    def _post(self, update: Update) -> None:
        half = len(update.step_id) // 2
        if not half or update.nbytes <= 2 * _UPDATE_REQUEST_BYTES:
            try:
                self._store.update(self._dataset, update)
                return
            except TooLarge:
                if not half:
                    raise
        self._post(update.take(slice(half)))
        self._post(update.take(slice(half, None)))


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
