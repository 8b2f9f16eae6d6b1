"""A whole Dreamer run on Ray: shards, learners, actors and the evaluator."""

import contextlib
import json
import math
import os
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import ray

from replaysvc_client import InvalidInput
from replaysvc_client._checks import check_count, check_name, check_seconds
from replaysvc_dreamer.arguments import require_train_extra
from replaysvc_dreamer.config import Config
from replaysvc_dreamer.interruption import Interruption
from replaysvc_dreamer.settings import Settings, resolve

from ._host import Job
from ._learners import EarlierRun, Learners, find_earlier_run
from ._nodes import POLL_SECONDS
from ._session import session
from ._shards import Fleet, absolute, check_amount
from ._worker import Worker, stop

# For an actor to send its last rows.
_STOP_SECONDS = 30.0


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
    cluster has any. The last five options are those of `start_shards`. Ctrl-C and SIGTERM save a
    checkpoint, stop everything and raise `KeyboardInterrupt` or `SystemExit`. The same call
    resumes.
    """
    require_train_extra("torch", "gymnasium", "PIL", "yaml", "tensorboard", "matplotlib")
    fleet = Fleet(store, shards, token, serve_flags, replace_lost)
    folder, learners = absolute(logdir), check_count(learners, "learners", 1)
    gpus = None if gpus is None else check_amount(gpus, "gpus")
    cpus, threads = check_amount(cpus, "cpus"), check_count(threads, "threads", 1)
    role = ["replaysvc_dreamer", f"--dataset={check_name(dataset, 'a dataset name')}"]
    if check_seconds(retry_seconds, "retry_seconds") is None:
        raise InvalidInput("retry_seconds must be a finite number")
    role += [f"--retry-seconds={retry_seconds}"]
    assignments = _assignments(settings)
    # Actors get them too, or they could start under those that the last run published.
    role += [f"--set={assignment}" for assignment in assignments]
    _config(None, assignments)  # a bad setting is refused before Ray is started
    with Interruption() as interruption, contextlib.ExitStack() as cleanup:
        if cleanup.enter_context(session(address)):
            cpus = 0
        with interruption.allowed():
            earlier = find_earlier_run(folder)
            config = _config(earlier, assignments)
            fleet.place(cpus, cleanup)
            if fleet.resumed != bool(earlier):
                print(_mismatch(fleet.resumed, folder), flush=True)
            followers: list[Worker] = []
            team = Learners(folder, learners, _learner_needs(cpus * threads, gpus))
            # In reverse: the checkpoint comes first, and the shards are there for the last rows.
            cleanup.callback(stop, followers, _STOP_SECONDS)
            cleanup.callback(team.stop)
            team.place(earlier.node if earlier else None)
            parts = _followers(config)
            followers.extend(Worker(name, {"CPU": cpus}) for name in parts)
            for worker in followers:
                worker.wait_for_place()

            variables = {"REPLAYSVC_STORE": ",".join(fleet.start()), "REPLAYSVC_TOKEN": fleet.token}
            if ca_file := os.environ.get("REPLAYSVC_CA_FILE"):
                variables["REPLAYSVC_CA_FILE"] = str(absolute(ca_file))
            flags = [f"--threads={threads}", *(["--role=learner"] if config.task else [])]
            flags += ["--await-evaluator"] if "evaluator" in parts else []
            team.start([*role, *flags], variables)
            for worker in followers:
                log = folder / f"{worker.name}.log"
                worker.start(Job([*role, *parts[worker.name]], log, variables))
            while not team.finished():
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


def _config(earlier: EarlierRun | None, assignments: Sequence[str]) -> Config:
    """Enough of what the learner will resolve to know whom to start."""
    from replaysvc_dreamer.config_file import read_assignment, read_file

    layers: list[Settings] = []
    if earlier:
        with tempfile.TemporaryDirectory() as scratch:
            (path := Path(scratch, "config.yaml")).write_text(earlier.config)
            layers.append(read_file(path))
    return resolve(None, "tiny", [*layers, *map(read_assignment, assignments)])


def _followers(config: Config) -> dict[str, list[str]]:
    """Each one's flags, by its name."""
    if not config.task:
        return {}
    parts = {f"actor-{n}": ["--role=actor", f"--index={n}"] for n in range(config.actors)}
    return parts | ({"evaluator": ["--role=eval"]} if config.evaluation.episodes else {})


def _learner_needs(cpus: float, gpus: float | None) -> dict[str, float]:
    if gpus is None:
        gpus = float("GPU" in ray.cluster_resources())
    return {"CPU": cpus if cpus < 1 else math.ceil(cpus), "GPU": gpus}


def _mismatch(has_data: bool, logdir: Path) -> str:
    if has_data:
        return (
            f"No node has a checkpoint in {logdir}, so a new agent trains on the data that is held"
        )
    return f"No node has any of the shards, so the checkpoint in {logdir} resumes without its data"
