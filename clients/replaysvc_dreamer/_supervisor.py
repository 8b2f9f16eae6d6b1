"""Starting and stopping processes safely: children that are restarted, and signals that wait.

Run as a module, this is a child's side: it runs the module that its arguments name, and ends with
its parent. Imports no torch.
"""

from __future__ import annotations

import os
import runpy
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import IO

from replaysvc_client import ReplayError

_POLL_SECONDS = 0.1
_STOP_SECONDS = 8.0
# A child that fails this often within this time will not get better.
_MAX_FAILURES = 3
_FAILURE_SECONDS = 300.0
_TAIL_BYTES = 4096


class Failures:
    """The times at which one command has failed lately."""

    def __init__(self) -> None:
        self._times: list[float] = []

    def add(self) -> bool:
        """Count a failure now. Returns whether it is time to give up."""
        now = time.monotonic()
        self._times = [at for at in self._times if now - at < _FAILURE_SECONDS] + [now]
        return len(self._times) == _MAX_FAILURES


def launch(
    command: Sequence[object], log: IO[bytes], variables: Mapping[str, str], session: bool = False
) -> subprocess.Popen[bytes]:
    """Run `python -m` with this command, in a child that ends when this process does."""
    return subprocess.Popen(
        [sys.executable, "-m", __name__, *map(str, command)],
        stdin=subprocess.PIPE,
        stdout=log,
        stderr=log,
        env=variables,
        start_new_session=session,
    )


def stop_children(processes: Sequence[subprocess.Popen[bytes]], seconds: float) -> None:
    """Ask these children to end, and kill those that have not after `seconds`."""
    for process in processes:
        process.terminate()
    deadline = time.monotonic() + seconds
    for process in processes:
        try:
            process.wait(max(0.0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            process.kill()
        reap(process)


def reap(process: subprocess.Popen[bytes]) -> int:
    """Wait for a child to end, close its pipe, and return its status."""
    assert process.stdin is not None
    try:
        return process.wait()
    finally:
        process.stdin.close()


def last_line(log: Path) -> str:
    """The end of a child's output, which usually says why it failed."""
    with suppress(OSError, IndexError), log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - _TAIL_BYTES))
        line = file.read().decode(errors="replace").strip().splitlines()[-1]
        return line.removeprefix("replaysvc: ")
    return f"{log} is empty"


@dataclass
class _Child:
    """A running command, and what it takes to start it again."""

    command: Callable[[], Sequence[object]]
    process: subprocess.Popen[bytes]
    failures: Failures = field(default_factory=Failures)


class Processes:
    """Child processes that are started again when they fail, until one fails too often.

    Each writes to `<name>.log` in `folder`. `give_up` is called from another thread.
    """

    def __init__(
        self, folder: Path, variables: Mapping[str, str], give_up: Callable[[Exception], None]
    ) -> None:
        self._folder, self._variables, self._give_up = folder, variables, give_up
        self._children: dict[str, _Child] = {}
        self._stopping = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="replaysvc-watcher", daemon=True)

    def __enter__(self) -> Processes:
        self._watcher.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stopping.set()
        self._watcher.join()
        stop_children([child.process for child in self._children.values()], _STOP_SECONDS)

    def start(self, name: str, command: Callable[[], Sequence[object]]) -> int:
        """Run `python -m` with what `command` gives at each start, and return the pid."""
        child = _Child(command, self._launch(name, command()))
        self._children[name] = child
        return child.process.pid

    def _launch(self, name: str, command: Sequence[object]) -> subprocess.Popen[bytes]:
        self._folder.mkdir(parents=True, exist_ok=True)
        # torchrun's variables would make a child take itself for a learner's rank.
        inherited = {k: v for k, v in os.environ.items() if k not in ("RANK", "WORLD_SIZE")}
        # The child inherits the blocked SIGINT, so Ctrl-C reaches only this process, which stops
        # the others in order.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        try:
            with self._log(name).open("ab") as log:
                return launch(command, log, {**inherited, **self._variables})
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _watch(self) -> None:
        try:
            while not self._stopping.wait(_POLL_SECONDS):
                for name, child in list(self._children.items()):
                    if status := child.process.poll():
                        self._restart(name, child, status)
        except (ReplayError, OSError) as error:
            self._give_up(error)

    def _restart(self, name: str, child: _Child, status: int) -> None:
        reap(child.process)
        if child.failures.add():
            raise ReplayError(
                f"{name} ended {_MAX_FAILURES} times, now with status {status}; "
                f"its last output was: {last_line(self._log(name))}"
            )
        # A scheduler's signal reaches every process at once, and is no reason for a restart.
        if not self._stopping.wait(0.5):
            child.process = self._launch(name, child.command())
            pid = child.process.pid
            print(f"{name} ended with status {status}, and runs again (pid {pid})", flush=True)

    def _log(self, name: str) -> Path:
        return self._folder / f"{name}.log"


def _end_with_parent() -> None:
    # The pipe closes when the parent ends, also if it is killed.
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(_STOP_SECONDS)
    os._exit(1)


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


if __name__ == "__main__":
    threading.Thread(target=_end_with_parent, daemon=True).start()
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
