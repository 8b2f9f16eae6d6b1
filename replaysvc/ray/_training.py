"""A whole Dreamer run on Ray: shards, learners, actors and the evaluator."""

import contextlib
import dataclasses
import json
import math
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import ray

from replaysvc.ray._cluster import (
    INTERFACE_VARIABLES,
    POLL_SECONDS,
    NodeLost,
    choose_nodes,
    interface_variables,
    live_nodes,
    offers_gpus,
    on_every_node,
    on_live_node,
    on_node,
    session,
    submit,
)
from replaysvc.ray._shards import Fleet, absolute, check_amount, free_port
from replaysvc.ray._worker import Command, Worker, settled_size, stop, was_killed
from replaysvc_client import InvalidInput, ReplayError
from replaysvc_core.checks import check_count, check_name, check_seconds
from replaysvc_dreamer._command import require_train_extra
from replaysvc_dreamer._config.presets import default_preset
from replaysvc_dreamer._config.schema import Config
from replaysvc_dreamer._config.settings import Settings, resolve
from replaysvc_dreamer._supervisor import Interruption, last_line

# For an actor to send its last rows.
_ACTOR_STOP_SECONDS = 30.0
_CHECKPOINT = "checkpoint.npz"
# For the update that is running, and for writing the checkpoint.
_LEARNER_STOP_SECONDS = 120.0
_CAUSE_SECONDS = 15.0
_REMOVE_SECONDS = 5.0


@dataclasses.dataclass(frozen=True)
class EarlierRun:
    """The node that has a run's folder, and the settings found there."""

    node: str
    config: str
    """Its settings, as YAML."""


def train(
    store: str | os.PathLike[str],
    shards: int,
    logdir: str | os.PathLike[str],
    settings: Mapping[str, Any],
    *,
    learners: int = 1,
    gpus: float | None = None,
    threads: int = 1,
    dataset: str = "train",
    retry_seconds: float = 600,
    address: str | None = None,
    token: str | None = None,
    cpus: float = 1,
    serve_flags: Sequence[str] = (),
    replace_lost: bool = False,
) -> None:
    """Train on shards until a limit in `settings` is reached. Call it from the main thread.

    `settings` are those of `replaysvc train`, by dotted key, such as `task` and `actors`. Each
    learner reserves `cpus` for each of torch's `threads`, and `gpus`: by default one, if the
    cluster has any or can scale up to some. The last five options are those of `start_shards`.
    Ctrl-C and SIGTERM save a checkpoint, stop everything and raise `KeyboardInterrupt` or
    `SystemExit`. The same call resumes.
    """
    require_train_extra("torch", "gymnasium", "PIL", "yaml", "tensorboard", "matplotlib")
    fleet = Fleet(store, shards, token, serve_flags, replace_lost)
    folder, learners = absolute(logdir), check_count(learners, "learners", 1)
    gpus = None if gpus is None else check_amount(gpus, "gpus")
    if learners > 1 and gpus and gpus < 1:
        raise InvalidInput(
            f"with gpus={gpus:g}, Ray would put several learners on one GPU, which NCCL refuses: "
            "give each a whole one, or use one learner"
        )
    cpus, threads = check_amount(cpus, "cpus"), check_count(threads, "threads", 1)
    role = ["replaysvc_dreamer", f"--dataset={check_name(dataset, 'a dataset name')}"]
    if check_seconds(retry_seconds, "retry_seconds") is None:
        raise InvalidInput("retry_seconds must be a finite number")
    role += [f"--retry-seconds={retry_seconds}"]
    assignments = _assignments(settings)
    # Actors get them too, or they could start under those that the last run published.
    role += [f"--set={assignment}" for assignment in assignments]
    _config(None, assignments, "cpu")  # a bad setting is refused before Ray is started
    with Interruption() as interruption, contextlib.ExitStack() as cleanup:
        if private := cleanup.enter_context(session(address)):
            cpus = 0
        with interruption.allowed():
            earlier = find_earlier_run(folder)
            gpus = _default_gpus(private) if gpus is None else gpus
            device = _device_type(gpus)
            config = _config(earlier, assignments, device)
            fleet.place(cpus, cleanup)
            if fleet.resumed != bool(earlier):
                print(_mismatch(fleet.resumed, folder), flush=True)
            followers: list[Worker] = []
            ranks = Learners(folder, learners, _learner_needs(cpus * threads, gpus))
            # In reverse: the checkpoint comes first, and the shards are there for the last rows.
            cleanup.callback(stop, followers, _ACTOR_STOP_SECONDS)
            cleanup.callback(ranks.stop)
            ranks.place(earlier.node if earlier else None)
            parts = _followers(config)
            followers.extend(Worker(name, {"CPU": cpus}) for name in parts)
            for worker in followers:
                worker.wait_for_place()

            variables = {"REPLAYSVC_STORE": ",".join(fleet.start()), "REPLAYSVC_TOKEN": fleet.token}
            if ca_file := os.environ.get("REPLAYSVC_CA_FILE"):
                variables["REPLAYSVC_CA_FILE"] = str(absolute(ca_file))
            # Named, so that a learner that cannot use its GPU fails, and does not take the CPU.
            flags = [f"--threads={threads}", f"--device={device}"]
            flags += ["--role=learner"] if config.task else []
            flags += ["--await-evaluator"] if "evaluator" in parts else []
            ranks.start([*role, *flags], variables)
            for worker in followers:
                log = folder / f"{worker.name}.log"
                worker.start(Command([*role, *parts[worker.name]], log, variables))
            while not ranks.finished():
                for worker in (*fleet.workers, *followers):
                    worker.check()
                time.sleep(POLL_SECONDS)
                interruption.check()


def _assignments(settings: Mapping[str, Any]) -> list[str]:
    """As `--set` takes them. A file's name would mean nothing on another node."""
    if not isinstance(settings, Mapping):
        raise InvalidInput('settings must be a dict, such as {"task": "gym:CartPole-v1"}')
    return [
        f"{key}={json.dumps(value) if value is None or isinstance(value, dict) else value}"
        for key, value in settings.items()
    ]


def _config(earlier: EarlierRun | None, assignments: Sequence[str], device: str) -> Config:
    """What a learner on this type of device will resolve, which says whom else to start."""
    from replaysvc_dreamer._config.yaml_file import read_assignment, read_file

    layers: list[Settings] = []
    if earlier:
        with tempfile.TemporaryDirectory() as scratch:
            (path := Path(scratch, "config.yaml")).write_text(earlier.config)
            layers.append(read_file(path))
    return resolve(None, default_preset(device), [*layers, *map(read_assignment, assignments)])


def _followers(config: Config) -> dict[str, list[str]]:
    """Each one's flags, by its name."""
    if not config.task:
        return {}
    parts = {f"actor-{n}": ["--role=actor", f"--index={n}"] for n in range(config.actors)}
    return parts | ({"evaluator": ["--role=eval"]} if config.evaluation.episodes else {})


def _default_gpus(private: bool) -> float:
    if offers_gpus():
        return 1.0
    if not private:
        print(
            "The cluster has no GPU, and tells of none that it could add, so the learners use the "
            "CPU. To wait for GPUs, give --gpus 1 (gpus=1)",
            flush=True,
        )
    return 0.0


def _device_type(gpus: float) -> str:
    if not gpus:
        return "cpu"
    return "mps" if sys.platform == "darwin" else "cuda"


def gpu_variables(nodes: Sequence[str], gpus: Sequence[Sequence[str]]) -> list[dict[str, str]]:
    """Each rank's view of the GPUs, given each one's node and the GPUs that Ray gave it.

    A rank sees those of all ranks on its node, which NCCL needs to copy straight between them,
    and LOCAL_RANK says which is its own. It sees no others, since they may be another job's.
    """
    variables = []
    for node, node_gpus in zip(nodes, gpus, strict=True):
        shown = [gpu for at, ids in zip(nodes, gpus, strict=True) if at == node for gpu in ids]
        if len(set(shown)) < len(shown):
            raise ReplayError(
                f"Ray gave several learners the same GPU on node {node}, which NCCL refuses: if "
                "that machine runs several Ray nodes, give each its own CUDA_VISIBLE_DEVICES"
            )
        local = shown.index(node_gpus[0]) if node_gpus else 0
        variables.append({"CUDA_VISIBLE_DEVICES": ",".join(shown), "LOCAL_RANK": str(local)})
    return variables


def _learner_needs(cpus: float, gpus: float) -> dict[str, float]:
    return {"CPU": cpus if cpus < 1 else math.ceil(cpus), "GPU": gpus}


def _mismatch(has_data: bool, logdir: Path) -> str:
    if has_data:
        return (
            f"No node has a checkpoint in {logdir}, so a new agent trains on the data that is held"
        )
    return f"No node has any of the shards, so the checkpoint in {logdir} resumes without its data"


def find_earlier_run(logdir: Path) -> EarlierRun | None:
    """The one with the newest checkpoint, if several nodes have such a folder."""
    found = {node: run for node, run in on_every_node(_describe, logdir).items() if run}
    if not found:
        return None
    node = max(found, key=lambda node: found[node][0])
    return EarlierRun(node, found[node][1])


class Learners:
    """The ranks of a run, which are started, and after a failure started again, together."""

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
        try:
            for worker in self._ranks[1:]:
                worker.wait_for_place(movable=True)
        except NodeLost as error:
            self._place_again(str(error))

    def start(self, command: Sequence[str], variables: Mapping[str, str]) -> None:
        self._command, self._variables = command, variables
        while True:
            try:
                return self._start()
            except NodeLost as error:
                self._place_again(str(error))

    def _place_again(self, cause: str) -> None:
        print(f"{cause}, so the learners start again", flush=True)
        self.stop()
        self.place(self._leader)

    def _start(self) -> None:
        # Before the checkpoint is copied: a leader that has lost its host may still be saving.
        self._shown = on_node(self._leader, settled_size, self._log(0))
        folders = self._logdirs()
        shared = dict(self._variables) | (self._rendezvous() if self._count > 1 else {})
        gpus = gpu_variables(self._nodes, [worker.gpus() for worker in self._ranks])
        interfaces = self._interfaces()
        for rank, worker in enumerate(self._ranks):
            rank_variables = {"RANK": str(rank), "WORLD_SIZE": str(self._count)}
            rank_variables |= gpus[rank] | interfaces.get(self._nodes[rank], {})
            arguments = [*self._command, f"--logdir={folders[rank]}"]
            worker.start(
                Command(arguments, self._log(rank), shared | rank_variables, restarts=False)
            )

    def finished(self) -> bool:
        """Never waits for training. Restarts all if one was killed, and raises if one failed."""
        ended = self._ended()
        self._show(self._ranks[0].read(self._log(0), self._shown))
        if all(status == 0 for status in ended.values()):
            return len(ended) == self._count
        # The others fail when one goes, and Ray may tell of them first.
        deadline = time.monotonic() + _CAUSE_SECONDS
        while not _killed(ended) and len(ended) < self._count:
            # It takes Ray longer still to give up a whole node.
            running = (worker for rank, worker in enumerate(self._ranks) if rank not in ended)
            over = time.monotonic() >= deadline and not any(w.is_silent() for w in running)
            time.sleep(POLL_SECONDS)
            ended = self._ended()
            if over:
                break
        if not (killed := _killed(ended)):
            raise self._failure(ended)
        self._place_again(f"learner-{killed[0]} was killed")
        self.start(self._command, self._variables)
        return False

    def stop(self) -> None:
        """The leader saves a checkpoint as it stops."""
        ranks, self._ranks = self._ranks, []
        stop(ranks, _LEARNER_STOP_SECONDS)
        scratch, self._scratch = self._scratch, []
        live = live_nodes().values() if scratch else ()
        if calls := [submit(node, _remove, folder) for node, folder in scratch if node in live]:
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

    def _interfaces(self) -> dict[str, dict[str, str]]:
        """By node, the variables that name its network interface, if the ranks span several."""
        nodes = set(self._nodes)
        if len(nodes) == 1:
            return {}
        given = {name: os.environ.get(name, "") for name in INTERFACE_VARIABLES}
        return {node: on_live_node(node, interface_variables, node, given) for node in nodes}

    def _scratch_folder(self, node: str, checkpoint: object = None) -> Path:
        """Removed when the ranks stop."""
        folder = on_live_node(node, _make_folder, checkpoint)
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
