"""The queue of a writer's rows, which batches, paces and retries them."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable

from replaysvc_client._write.pending import Item, Pending
from replaysvc_client._write.queue import LOG_EVERY, SendQueue
from replaysvc_client._write.sender import Sending
from replaysvc_core.errors import ReplayError, Unreachable
from replaysvc_core.threads import OnDemand
from replaysvc_core.upload import UPLOAD_BYTES

log = logging.getLogger("replaysvc")

# Rows are taken this much before their time is up, which leaves time to encode them.
_HEAD_START = 0.015
_QUEUE_BYTES = 64 << 20
_RETRY_PAUSE = 0.5
# The bounds on the pause before a paced writer that has to wait asks again.
_ASK_SOONEST, _ASK_LATEST = 0.02, 0.25
_PATIENT_FROM = 0.05


class RowQueue(SendQueue[Item]):
    """A writer's rows on their way to the store, with a bound on their memory."""

    def __init__(self, sender: Sending, pace: bool, max_delay: float) -> None:
        super().__init__("rows", OnDemand("replaysvc-writer"))
        self._sender = sender
        self._pace = pace
        self._linger = max_delay - _HEAD_START
        # Whether the server may hold an upload for a moment, to store it with others.
        self._is_patient = not pace and max_delay >= _PATIENT_FROM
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
        self._sender.hurry()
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
            items = [item for queued, *_ in self._entries.copy() for item in queued]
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

        while not self._progress.wait_for(ready, LOG_EVERY):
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
                    can_wait = self._is_patient and not self._wanted
                    self._sender.send(parts, self._report, can_wait)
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
