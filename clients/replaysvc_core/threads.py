"""Ways to work with threads that Ctrl-C cannot break.

A KeyboardInterrupt can land between any two lines, and leave a lock held or a condition half
updated. So a caller's thread shares no lock with a background one: it appends to a deque, and
waits on a `Signal`. Work that must not be left half done runs on a `Runner`.
"""

from __future__ import annotations

import collections
import functools
import os
import queue
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

T = TypeVar("T")
_IDLE_SECONDS = 5.0
_MOST_THREADS = min(8, os.cpu_count() or 1)


class Signal:
    """Wakes the threads that wait for a change, as a condition would, but with no lock."""

    def __init__(self) -> None:
        self._waiters: set[queue.SimpleQueue[None]] = set()

    def notify(self) -> None:
        """Call it after the change."""
        for waiter in self._waiters.copy():
            waiter.put(None)
            self._waiters.discard(waiter)

    def wait_for(self, ready: Callable[[], object], timeout: float | None = None) -> bool:
        """Returns false if the time ran out first."""
        deadline = None if timeout is None else time.monotonic() + timeout
        while not ready():
            waiter: queue.SimpleQueue[None] = queue.SimpleQueue()
            self._waiters.add(waiter)
            try:
                if ready():
                    break
                waiter.get(timeout=deadline and max(0.0, deadline - time.monotonic()))
            except queue.Empty:
                return bool(ready())
            finally:
                self._waiters.discard(waiter)
        return True


class OnDemand:
    """A thread that is started whenever there is work and none is running."""

    def __init__(self, name: str, *, ends: bool = False) -> None:
        """If the work `ends` once there is none, the caller does it when no thread can start."""
        self._name = name
        self._start: Callable[[threading.Thread], None]
        self._start = start_thread if ends else threading.Thread.start
        # Only the thread takes it, so a start that is interrupted or repeated does no harm.
        self._running = threading.Lock()

    def ensure(self, run: Callable[[], None], has_work: Callable[[], object]) -> None:
        """Call it after adding work. `run` may return whenever it has found none."""

        def main() -> None:
            while has_work() and self._running.acquire(blocking=False):
                try:
                    run()
                finally:
                    self._running.release()

        if not self._running.locked():
            self._start(threading.Thread(target=main, name=self._name, daemon=True))


class Runner:
    """Runs the main thread's calls on another, one after the other.

    A call that Ctrl-C interrupts goes on to its end there, and the next one waits for it.
    """

    def __init__(self) -> None:
        self._pid = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Runner, ()

    def run(self, call: Callable[[], T]) -> T:
        if threading.current_thread() is not threading.main_thread():
            return call()
        if self._pid != os.getpid():
            self._jobs: collections.deque[Any] = collections.deque()
            self._added, self._thread = Signal(), OnDemand("replaysvc-call", ends=True)
            self._pid = os.getpid()
        outcomes: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
        self._jobs.append((call, outcomes))
        self._added.notify()
        self._thread.ensure(functools.partial(_work, self._jobs, self._added), self._jobs.__len__)
        result: T
        result, error = outcomes.get()
        if error is None:
            return result
        try:
            raise error
        finally:
            # Its traceback leads back here, and that cycle would hold all that the call used.
            del error


def _work(jobs: collections.deque[Any], added: Signal) -> None:
    # While the process exits, this may be the caller's own thread, which must not linger.
    idle = 0.0 if threading.current_thread() is threading.main_thread() else _IDLE_SECONDS
    while added.wait_for(jobs.__len__, idle):
        _finish(*jobs.popleft())


def _finish(call: Callable[[], Any], outcomes: queue.SimpleQueue[Any]) -> None:
    try:
        outcomes.put((call(), None))
    except BaseException as error:
        outcomes.put((None, error))


def start_thread(thread: threading.Thread) -> None:
    try:
        thread.start()
    except RuntimeError:
        # From Python 3.12 on, no thread can start while the process exits.
        thread.run()


def join_named(name: str, seconds: float) -> None:
    """Wait for every thread of this name to end, for at most `seconds` in all."""
    deadline = time.monotonic() + seconds
    for thread in threading.enumerate():
        if thread.name == name and thread.is_alive():
            thread.join(max(0.0, deadline - time.monotonic()))


def threads_for(nbytes: int, worth_one: int = 1 << 20) -> int:
    """How many threads it pays to start for this much, if `worth_one` pays for one."""
    return max(1, min(_MOST_THREADS, nbytes // worth_one))


def in_parallel(call: Callable[[Any], T], items: Sequence[Any]) -> list[T]:
    """The results in order, or the first error once all calls have ended."""
    results: list[Any] = [None] * len(items)
    errors: dict[int, Exception] = {}

    def run(place: int) -> None:
        try:
            results[place] = call(items[place])
        except Exception as error:
            errors[place] = error

    # Not an executor's, which would keep a process alive while they retry a dead server.
    threads = [
        threading.Thread(target=run, args=[place], name="replaysvc-request", daemon=True)
        for place in range(1, len(items))
    ]
    for thread in threads:
        start_thread(thread)
    if items:
        run(0)
    for thread in filter(threading.Thread.is_alive, threads):
        thread.join()
    if errors:
        raise errors[min(errors)]
    return results
