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
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType

from replaysvc_client import ReplayError

_POLL_SECONDS = 0.1
_STOP_SECONDS = 8.0
# A child that dies this often within this time will not get better.
_MAX_DEATHS = 3
_DEATH_WINDOW_SECONDS = 300.0


@dataclass
class _Child:
    command: Callable[[], Sequence[object]]
    process: subprocess.Popen[bytes]
    deaths: list[float] = field(default_factory=list)


class Processes:
    """Each child writes to `<name>.log` in `folder`. `give_up` is called from another thread."""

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
        processes = [child.process for child in self._children.values()]
        for process in processes:
            process.terminate()
        deadline = time.monotonic() + _STOP_SECONDS
        for process in processes:
            try:
                process.wait(max(0.0, deadline - time.monotonic()))
            except subprocess.TimeoutExpired:
                process.kill()
            _release(process)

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
                return subprocess.Popen(
                    [sys.executable, "-m", __name__, *map(str, command)],
                    stdin=subprocess.PIPE,
                    stdout=log,
                    stderr=log,
                    env={**inherited, **self._variables},
                )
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
        _release(child.process)
        now = time.monotonic()
        child.deaths = [at for at in child.deaths if now - at < _DEATH_WINDOW_SECONDS] + [now]
        if len(child.deaths) == _MAX_DEATHS:
            lines = self._log(name).read_text(errors="replace").strip().splitlines()
            said = f"; its last output was: {lines[-1]}" if lines else ""
            raise ReplayError(f"{name} ended {_MAX_DEATHS} times, now with status {status}{said}")
        # A scheduler's signal reaches every process at once, and is no reason for a restart.
        if not self._stopping.wait(0.5):
            child.process = self._launch(name, child.command())
            pid = child.process.pid
            print(f"{name} ended with status {status}, and runs again (pid {pid})", flush=True)

    def _log(self, name: str) -> Path:
        return self._folder / f"{name}.log"


def _release(process: subprocess.Popen[bytes]) -> None:
    assert process.stdin is not None
    process.stdin.close()
    process.wait()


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
