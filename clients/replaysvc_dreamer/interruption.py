"""Stop signals that take effect only where it is safe. Imports no torch."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


class Interruption:
    """Holds back Ctrl-C, SIGTERM and SIGHUP, except inside `allowed()`.

    An exception in the middle of importing torch, starting a process or cleaning up leaves a
    traceback or an orphan behind. Ctrl-C arrives as `KeyboardInterrupt`, and the others as
    `SystemExit` with the shell's status for the signal. Only the first signal counts.
    """

    def __init__(self) -> None:
        self._signal: int | None = None
        self._error: Exception | None = None
        self._allowed = False

    def __enter__(self) -> Interruption:
        numbers = [signal.SIGINT, signal.SIGTERM]
        # nohup asks for a hang-up to be ignored.
        if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
            numbers.append(signal.SIGHUP)
        self._handlers = {number: signal.signal(number, self._receive) for number in numbers}
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        if exception[0] is None:
            self.check()

    @contextmanager
    def allowed(self) -> Iterator[None]:
        """Let a signal, also one that has already come, interrupt this block."""
        self._allowed = True
        try:
            self.check()
            yield
        finally:
            self._allowed = False

    @contextmanager
    def held(self) -> Iterator[None]:
        """Make a signal wait for the end of this block."""
        allowed, self._allowed = self._allowed, False
        try:
            yield
        finally:
            self._allowed = allowed
            if allowed:
                self.check()

    def abort(self, error: Exception) -> None:
        """From another thread: interrupt the main one, as a signal would, with `error`."""
        if self._signal is None:
            self._error = error
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    def check(self) -> None:
        """Raise if a signal has come. Call it in loops: a finaliser can swallow the first raise."""
        if self._signal is None:
            return
        self._allowed = False
        if self._error:
            raise self._error
        raise KeyboardInterrupt if self._signal == signal.SIGINT else SystemExit(128 + self._signal)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if self._signal is None:
            self._signal = number
        if self._allowed:
            self.check()
