"""The base of the queues that send in the background, and flush when the process exits.

A caller's thread only appends to a deque and waits on a `Signal`, so Ctrl-C cannot harm a queue.
"""

from __future__ import annotations

import abc
import atexit
import collections
import functools
import logging
import os
import sys
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from replaysvc_core.errors import ReplayError
from replaysvc_core.threads import OnDemand, Signal

log = logging.getLogger("replaysvc")
T = TypeVar("T")

LOG_EVERY = 30.0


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
        while not self._progress.wait_for(ready, LOG_EVERY):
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
