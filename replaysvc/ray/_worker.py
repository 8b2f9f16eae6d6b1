"""One of our commands, kept running on a node: `Host` is the Ray actor, and `Worker` its handle.

The command is a child process, because a server and a learner each need a main thread and its
signals.
"""

import contextlib
import dataclasses
import fcntl
import os
import signal
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, cast

import ray
from ray.exceptions import RayError

from replaysvc.ray._cluster import (
    NodeLost,
    check_live,
    is_ready,
    lack,
    own_errors,
    pinned,
    wait_until,
)
from replaysvc_client import ReplayError
from replaysvc_dreamer._supervisor import Failures, last_line, launch, reap, stop_children

# Longer than a child outlives its host.
_ORPHAN_SECONDS = 15.0
_PAUSE_SECONDS = 0.2
_USAGE_ERROR = 2
_ANSWER_SECONDS = 15.0


@dataclasses.dataclass(frozen=True)
class Command:
    """What a host runs, and whether it runs it again."""

    arguments: Sequence[str]
    """What follows `python -m`."""
    log: Path
    variables: Mapping[str, str] = dataclasses.field(repr=False)
    """They hold the token, which must not show in a command line or a log."""
    restarts: bool = True
    endless: bool = False
    """It is run again even if it ends well."""
    needs: Path | None = None
    """A file that is there only while the command's disk is."""


class Host:
    """The Ray actor. It runs one command as a child process, and again when that fails."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._process: subprocess.Popen[bytes] | None = None
        self._stopping = threading.Event()
        # Held while a child is started, so that `stop` cannot miss it.
        self._starting = threading.Lock()

    def __repr__(self) -> str:
        """Ray puts this before the lines that it forwards."""
        return getattr(self, "_name", "host")

    def run(self, command: Command) -> int | str:
        """The last exit status, or why it was given up. Ray repeats this call if the host dies.

        Nothing is raised, since Ray would print that with a traceback.
        """
        failures = Failures()
        while True:
            if command.needs and not command.needs.exists():
                return self._give_up(
                    command, f"is not started on an empty disk: {command.needs} is gone"
                )
            status = self._run_once(command)
            if self._stopping.is_set() or not command.restarts or not (status or command.endless):
                return status
            if status and not was_killed(status) and (failures.add() or status == _USAGE_ERROR):
                return self._give_up(command, f"cannot run: {last_line(command.log)}")
            print(f"{self._name} ended with status {status}, and runs again", flush=True)
            self._stopping.wait(_PAUSE_SECONDS)

    def stop(self, seconds: float) -> None:
        """Give the child this long to end by itself."""
        with self._starting:
            self._stopping.set()
        if self._process:
            stop_children([self._process], seconds)

    def gpus(self) -> list[str]:
        """Those that Ray has given it, as CUDA_VISIBLE_DEVICES names them on its node."""
        return [str(gpu) for gpu in ray.get_gpu_ids()]

    def read(self, path: Path, offset: int = 0) -> bytes:
        """Nothing if the file is not there yet."""
        try:
            with path.open("rb") as file:
                file.seek(offset)
                return file.read()
        except FileNotFoundError:
            return b""

    def _run_once(self, command: Command) -> int:
        command.log.parent.mkdir(parents=True, exist_ok=True)
        with command.log.open("ab") as log:
            _outwait_orphan(log)
            with self._starting:
                if self._stopping.is_set():
                    return 0
                # In a session of its own: a signal to the process group must not overtake `stop`.
                variables = {**os.environ, **command.variables}
                self._process = process = launch(command.arguments, log, variables, session=True)
        return reap(process)

    def _give_up(self, command: Command, reason: str) -> str:
        if command.endless:
            # A program that started only shards is not watching them.
            print(self._name, reason, flush=True)
        return f"{self._name} {reason}"


def was_killed(status: int) -> bool:
    """From outside, so that the command itself is not at fault."""
    return status in (-signal.SIGKILL, -signal.SIGTERM, 128 + signal.SIGTERM)


def settled_size(log: Path) -> int:
    """The log's length, once the process that wrote it has gone."""
    with contextlib.suppress(FileNotFoundError), log.open("r+b") as file:
        _outwait_orphan(file)
        return os.fstat(file.fileno()).st_size
    return 0


def _outwait_orphan(log: BinaryIO) -> None:
    """A child inherits this lock with its output, so it is free once a dead host's child has gone.

    Until then that child may hold a store's lock and port, or be writing a checkpoint.
    """
    deadline = time.monotonic() + _ORPHAN_SECONDS
    while time.monotonic() < deadline:
        try:
            fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        except BlockingIOError:
            time.sleep(0.05)
        except OSError:
            return  # a cluster's file system may have no locks


class Worker:
    """The driver's handle on a `Host`.

    Made before its command is known, since a command may depend on where all the others are.
    """

    def __init__(
        self, name: str, needs: Mapping[str, float], node: str | None = None, restarts: bool = True
    ) -> None:
        self.name, self._needs, self._node = name, needs, node
        self._restarts = -1 if restarts else 0
        options = {
            "num_cpus": needs["CPU"],
            "num_gpus": needs.get("GPU", 0),
            "resources": pinned(node) if node else {},
            "max_restarts": self._restarts,
            # `run` occupies one thread for good.
            "max_concurrency": 4,
        }
        host = cast(Any, ray.remote(Host)).options(**options).remote(name)
        self.host, self._placed = host, host.__ray_ready__.remote()
        self.run: Any = None

    def wait_for_place(self, *, movable: bool = False) -> None:
        """It waits for a lost node to come back, or raises NodeLost if it is `movable`."""
        what = f"{self.name} on node {self._node}" if self._node else self.name

        def placed() -> bool:
            if movable and self._node:
                check_live(self._node)
            return is_ready(self._placed)

        wait_until(placed, lambda: lack(what, 1, self._needs))

    def is_silent(self) -> bool:
        """Whether its host does not answer, although Ray has not given it up yet."""
        return not ray.wait([self.host.__ray_ready__.remote()], timeout=_ANSWER_SECONDS)[0]

    def gpus(self) -> list[str]:
        """Raises NodeLost if its host has died."""
        try:
            gpus: list[str] = ray.get(self.host.gpus.remote())
        except ray.exceptions.RayActorError:
            raise NodeLost(f"the Ray worker of {self.name} is lost") from None
        return gpus

    def start(self, command: Command) -> None:
        self.run = self.host.run.options(max_task_retries=self._restarts).remote(command)

    def has_ended(self) -> bool:
        return is_ready(self.run)

    def status(self) -> int | None:
        """The exit status; None if the host died. Raises if the command could not be kept going."""
        with own_errors(self.name), contextlib.suppress(ray.exceptions.RayActorError):
            status: int | str = ray.get(self.run)
            if isinstance(status, str):
                raise ReplayError(status)
            return status
        return None

    def check(self) -> None:
        """Raise if the command could not be kept going."""
        if self.has_ended():
            self.status()

    def read(self, path: Path, offset: int = 0) -> bytes:
        """From a file on its node. Nothing while the host is away."""
        try:
            content: bytes = ray.get(self.host.read.remote(path, offset), timeout=_ANSWER_SECONDS)
        except RayError:
            return b""
        return content


def stop(workers: Sequence[Worker], seconds: float) -> None:
    """Stop their commands together, and give their resources back."""
    hosts = [worker.host for worker in workers if worker.run is not None]
    try:
        # A host whose node has gone may never answer, so only those that are there are waited for.
        calls = {host.__ray_ready__.remote(): host.stop.remote(seconds) for host in hosts}
        present, _ = ray.wait(list(calls), num_returns=len(calls) or 1, timeout=_ANSWER_SECONDS)
        if stops := [calls[answer] for answer in present]:
            ray.wait(stops, num_returns=len(stops), timeout=seconds + _ANSWER_SECONDS)
    finally:
        for worker in workers:
            ray.kill(worker.host)
