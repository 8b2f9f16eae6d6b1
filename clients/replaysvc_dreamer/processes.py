"""Child processes that are restarted when they die, and never outlive their parent.

Run as a module, this is the child's side: it runs the module that its arguments name.
"""

from __future__ import annotations

import os
import runpy
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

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


if __name__ == "__main__":
    threading.Thread(target=_end_with_parent, daemon=True).start()
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
