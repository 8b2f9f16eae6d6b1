"""Work that must be done before the process ends."""

from __future__ import annotations

import atexit
import collections
import math
import os
import sys
import threading
import time
from collections.abc import Callable

from replaysvc_client._core.store import log
from replaysvc_client._write.rows import Row
from replaysvc_client._write.sender import Episode, Item, Sending
from replaysvc_client.errors import ReplayError, Unreachable

_LINGER = 0.085
_REQUEST_BYTES = 4 << 20
_QUEUE_BYTES = 64 << 20
_RETRY_PAUSE = 0.5
_END_BYTES = 100
_LOG_EVERY = 30.0
# The bounds on the pause before a paced writer that has to wait asks again.
_ASK_SOONEST, _ASK_LATEST = 0.02, 0.25


def at_exit(call: Callable[[], None]) -> Callable[[], None]:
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


class Outbox:
    def __init__(self, sender: Sending, pace: bool) -> None:
        self._sender = sender
        self._pace = pace
        # Protects everything below, and wakes both the thread and whoever waits for it.
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._items: collections.deque[Item] = collections.deque()
        self._bytes = 0
        self._queued = self._stored = self._wanted = 0
        self._due = 0.0
        # A paced writer may queue items until `_queued` reaches this.
        self._allowed = 1 if pace else math.inf
        self._held_since: float | None = None
        # Sending is held up by this, and the rows are kept.
        self._obstacle: ReplayError | None = None
        # Whether the last attempt failed, even if a caller has seen its error.
        self.held_up = False
        # Rows were lost to this. It stays until a caller has seen it.
        self._refusal: ReplayError | None = None
        self._closed = self._released = False
        self._pid = os.getpid()
        self._thread = threading.Thread(target=self._run, name="replaysvc-writer", daemon=True)
        self._cancel_exit = at_exit(self._at_exit)
        self._thread.start()

    def wait_for_room(self) -> None:
        has_room = self._bytes < _QUEUE_BYTES and self._queued < self._allowed
        if has_room and not (self._obstacle or self._refusal or self._closed):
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
        """Unlike `wait_for_room`, this raises only what keeps a full queue full."""
        with self._changed:
            while self._bytes >= _QUEUE_BYTES:
                self._wait("the writer's queue is full", refusals=False)

    def hurry(self) -> None:
        """Send what is queued now."""
        with self._changed:
            self._wanted = self._queued
            self._changed.notify_all()

    def raise_unless_silent(self) -> None:
        """Raise a stored error, unless it says only that the server does not answer."""
        if self._refusal or (self._obstacle and not isinstance(self._obstacle, Unreachable)):
            with self._changed:
                self._raise_stored()

    def put(self, episode: Episode, row: Row | None) -> None:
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
            # An old obstacle may have gone, so only an attempt that ends from now on counts.
            self._obstacle = None
            self._changed.notify_all()
            while self._stored < target:
                self._wait("flush is waiting", refusals=False)
            if self._refusal:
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
            if not self._closed and self._stored < self._queued:
                log.error("a writer closed with %d rows unsent", self._queued - self._stored)
            self._closed = True
            self._changed.notify_all()

    def _at_exit(self) -> None:
        if self._pid == os.getpid():
            try:
                self.close()
            except ReplayError as error:
                log.error("a writer that was open at exit failed: %s", error)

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

    def _wait(self, why: str, *, refusals: bool = True) -> None:
        if not self._changed.wait(_LOG_EVERY):
            log.warning("%s: %d rows are not stored yet", why, self._queued - self._stored)
        if self._obstacle or self._closed or refusals:
            self._raise_stored()

    def _raise_stored(self) -> None:
        if self._refusal:
            error, self._refusal = self._refusal, None
            raise error
        if self._obstacle:
            error, self._obstacle = self._obstacle, None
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
                self._refusal = ReplayError(f"the writer's thread failed: {error!r}")
                self._closed = True
                self._changed.notify_all()
        finally:
            self._cancel_exit()

    def _next_request(self) -> list[Item] | None:
        """Items that are due, none if only a word with the store is, or None to stop."""
        with self._changed:
            last_reply = time.monotonic()
            while True:
                if self._closed or (self._released and not self._items):
                    return None
                urgent = self._wanted > self._stored or self._bytes >= _REQUEST_BYTES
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
                    self._sender.send(parts, self._refuse)
                else:
                    self._sender.ask_limiter()
            except ReplayError as error:
                with self._changed:
                    self._obstacle, self.held_up = error, True
                    self._changed.notify_all()
                time.sleep(_RETRY_PAUSE)
                continue
            with self._changed:
                self._obstacle, self.held_up = None, False
                self._stored += len(items)
                if self._pace:
                    allowance = self._sender.allowance
                    if allowance != math.inf:
                        # Writers that start together would each take all the room, before the
                        # store knows of the others.
                        allowance = min(allowance, 1 + self._stored // 2)
                    self._allowed = self._stored + allowance
                self._bytes -= sum(map(_size, items))
                self._changed.notify_all()
            return

    def _refuse(self, error: ReplayError) -> None:
        with self._changed:
            self._refusal = self._refusal or error


def _size(item: Item) -> int:
    return item[1].layout.nbytes if item[1] else _END_BYTES
