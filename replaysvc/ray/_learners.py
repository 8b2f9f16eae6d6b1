"""The ranks of a run's learner. They share collectives, so they start and restart together."""

import dataclasses
import shutil
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import ray

from replaysvc_client import ReplayError

from ._disks import free_port
from ._host import Job, last_line, settled_size, was_killed
from ._nodes import POLL_SECONDS, choose_nodes, on_every_node, on_node, submit
from ._worker import Worker, stop

_CHECKPOINT = "checkpoint.npz"
# For the update that is running, and for writing the checkpoint.
_STOP_SECONDS = 120.0
_CAUSE_SECONDS = 15.0
_REMOVE_SECONDS = 5.0


@dataclasses.dataclass(frozen=True)
class EarlierRun:
    node: str
    config: str
    """Its settings, as YAML."""


def find_earlier_run(logdir: Path) -> EarlierRun | None:
    """The one with the newest checkpoint, if several nodes have such a folder."""
    found = {node: run for node, run in on_every_node(_describe, logdir).items() if run}
    if not found:
        return None
    node = max(found, key=lambda node: found[node][0])
    return EarlierRun(node, found[node][1])


class Learners:
    def __init__(self, logdir: Path, count: int, needs: Mapping[str, float]) -> None:
        self._logdir, self._count, self._needs = logdir, count, needs
        self._ranks: list[Worker] = []
        self._scratch: list[tuple[str, Path]] = []
        self._shown = 0

    def place(self, leader: str | None) -> None:
        """Rank 0 stays with the log folder. The others go where Ray likes, each time anew."""
        what = "the learners"
        self._leader = leader or choose_nodes(1, self._needs, what)[0]
        self._ranks = [Worker("learner-0", self._needs, self._leader, restarts=False)]
        self._ranks[0].wait_for_place()
        self._nodes = [self._leader, *choose_nodes(self._count - 1, self._needs, what)]
        for rank in range(1, self._count):
            self._ranks.append(Worker(f"learner-{rank}", self._needs, self._nodes[rank], False))
        for worker in self._ranks:
            worker.wait_for_place()

    def start(self, command: Sequence[str], variables: Mapping[str, str]) -> None:
        self._command, self._variables = command, variables
        # Before the checkpoint is copied: a leader that has lost its host may still be saving.
        self._shown = on_node(self._leader, settled_size, self._log(0))
        folders = self._logdirs()
        shared = dict(variables) | (self._rendezvous() if self._count > 1 else {})
        if not self._needs["GPU"]:
            # A GPU that Ray has not given to this process may be another's.
            shared["CUDA_VISIBLE_DEVICES"] = ""
        for rank, worker in enumerate(self._ranks):
            # Ray shows each rank only its own GPU.
            own = {"RANK": str(rank), "WORLD_SIZE": str(self._count), "LOCAL_RANK": "0"}
            arguments = [*command, f"--logdir={folders[rank]}"]
            worker.start(Job(arguments, self._log(rank), shared | own, restarts=False))

    def finished(self) -> bool:
        """Never waits for training. Restarts all if one was killed, and raises if one failed."""
        ended = self._ended()
        self._show(self._ranks[0].read(self._log(0), self._shown))
        if all(status == 0 for status in ended.values()):
            return len(ended) == self._count
        # The others fail when one goes, and Ray may tell of them first.
        deadline = time.monotonic() + _CAUSE_SECONDS
        while not _killed(ended) and len(ended) < self._count and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
            ended = self._ended()
        if not (killed := _killed(ended)):
            raise self._failure(ended)
        print(f"learner-{killed[0]} was killed, so the learners start again", flush=True)
        self.stop()
        self.place(self._leader)
        self.start(self._command, self._variables)
        return False

    def stop(self) -> None:
        """The leader saves a checkpoint as it stops."""
        ranks, self._ranks = self._ranks, []
        stop(ranks, _STOP_SECONDS)
        scratch, self._scratch = self._scratch, []
        if calls := [submit(node, _remove, folder) for node, folder in scratch]:
            ray.wait(calls, num_returns=len(calls), timeout=_REMOVE_SECONDS)

    def _ended(self) -> dict[int, int | None]:
        return {rank: w.status() for rank, w in enumerate(self._ranks) if w.has_ended()}

    def _failure(self, ended: Mapping[int, int | None]) -> ReplayError:
        """With what each rank said last, once if they agree."""
        said: dict[str, int] = {}
        for rank in (rank for rank, status in ended.items() if status):
            said.setdefault(on_node(self._nodes[rank], last_line, self._log(rank)), rank)
        return ReplayError("; ".join(f"learner-{rank}: {line}" for line, rank in said.items()))

    def _logdirs(self) -> list[Path]:
        """Other ranks only read the checkpoint, so each of their nodes gets a copy."""
        folders = {self._leader: self._logdir}
        if others := set(self._nodes) - {self._leader}:
            checkpoint = submit(self._leader, _read_checkpoint, self._logdir)
            folders |= {node: self._scratch_folder(node, checkpoint) for node in others}
        return [folders[node] for node in self._nodes]

    def _rendezvous(self) -> dict[str, str]:
        if len(set(self._nodes)) > 1:
            port = on_node(self._leader, free_port)
            return {"MASTER_ADDR": self._leader, "MASTER_PORT": str(port)}
        return {
            "REPLAYSVC_RENDEZVOUS_FILE": str(self._scratch_folder(self._leader) / "rendezvous"),
            "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        }

    def _scratch_folder(self, node: str, checkpoint: object = None) -> Path:
        """Removed when the ranks stop."""
        folder = on_node(node, _make_folder, checkpoint)
        self._scratch.append((node, folder))
        return folder

    def _show(self, output: bytes) -> None:
        lines = output[: output.rfind(b"\n") + 1]
        self._shown += len(lines)
        for line in lines.decode(errors="replace").splitlines():
            # Its error is raised here, and so would be said twice.
            if not line.startswith("replaysvc: "):
                print(line, flush=True)

    def _log(self, rank: int) -> Path:
        return self._logdir / f"learner-{rank}.log"


def _killed(ended: Mapping[int, int | None]) -> list[int]:
    return [rank for rank, status in ended.items() if status is None or was_killed(status)]


def _describe(logdir: Path) -> tuple[float, str] | None:
    try:
        return (logdir / _CHECKPOINT).stat().st_mtime, (logdir / "config.yaml").read_text()
    except FileNotFoundError:
        return None


def _read_checkpoint(logdir: Path) -> bytes | None:
    path = logdir / _CHECKPOINT
    return path.read_bytes() if path.exists() else None


def _make_folder(checkpoint: bytes | None) -> Path:
    folder = Path(tempfile.mkdtemp(prefix="replaysvc-learner-"))
    if checkpoint is not None:
        (folder / _CHECKPOINT).write_bytes(checkpoint)
    return folder


def _remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
