"""A run's state in one file of plain arrays, and the dataset snapshots that go with it.

Loading a checkpoint unpickles nothing. A run keeps the name that `--dataset` gives, its home, for
its policy and its evaluations. Its episodes are there too, until a resume forks a snapshot. No
dataset is ever deleted here.
"""

import json
import re
import secrets
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor

from replaysvc_client import Client, InvalidInput, NotFound, ReplayError
from replaysvc_core.errors import cause_of
from replaysvc_dreamer._config import settings
from replaysvc_dreamer._config.schema import Config
from replaysvc_dreamer._train.distributed import Ranks

FILE = "checkpoint.npz"
_RUN = "run/json"


@dataclass(frozen=True)
class TrainerCheckpoint:
    """All that a run needs to go on: settings, tensors, the stream's position, and its dataset."""

    config: Config
    tensors: dict[str, Tensor]
    """The learner's weights, optimisers and counters."""
    stream: dict[str, Any]
    seconds: float
    metrics_bytes: int
    """The length of the metrics file, whose later lines describe updates that were not saved."""
    home: str = ""
    """The run's `--dataset`."""
    dataset: str = ""
    """What it trained on: its home, or a fork."""
    snapshot: str = ""
    """The snapshot of `dataset` that was taken with this checkpoint, if any."""

    def write(self, file: BinaryIO) -> None:
        run = vars(self) | {"config": settings.flatten(self.config)}
        del run["tensors"]
        arrays = {name: tensor.cpu().numpy() for name, tensor in self.tensors.items()}
        arrays[_RUN] = np.frombuffer(json.dumps(run).encode(), np.uint8)
        np.savez(file, **arrays)  # type: ignore[arg-type]


def read_checkpoint(logdir: Path) -> TrainerCheckpoint | None:
    path = logdir / FILE
    if not path.is_file():
        return None
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as arrays:
            run = json.loads(arrays[_RUN].tobytes())
            tensors = {name: torch.from_numpy(arrays[name]) for name in arrays if name != _RUN}
        return TrainerCheckpoint(
            **run | {"config": settings.restore(run["config"]), "tensors": tensors}
        )
    except (zipfile.BadZipFile, EOFError, ValueError, KeyError, TypeError) as error:
        raise ReplayError(
            f"cannot resume from {path} ({type(error).__name__}: {cause_of(error)}): "
            "remove it to start anew"
        ) from None


def choose_dataset(
    client: Client, home: str, config: Config, saved: TrainerCheckpoint | None, ranks: Ranks
) -> str:
    """The dataset to train on, the same on every rank. The leader forks it if need be."""
    if saved is None:
        return home
    if saved.snapshot and config.replay.snapshots:
        if saved.home != home:
            raise InvalidInput(
                f"the checkpoint goes with a snapshot of the run on dataset {saved.home!r}: give "
                f"that as --dataset, or set replay.snapshots=false to train on {home!r} as it is"
            )
        return _fork_name(home, ranks.total(_fork(client, saved) if ranks.leads else 0))
    dataset = saved.dataset if saved.home == home else home
    if ranks.leads and saved.snapshot:
        print(f"Not forking snapshot {_full_name(saved)!r}, which is kept", flush=True)
    elif ranks.leads and config.replay.snapshots:
        print(f"The checkpoint has no snapshot, so {dataset!r} is used as it is", flush=True)
    return dataset


class CheckpointSnapshots:
    """Takes a dataset snapshot for each checkpoint, and deletes the older ones.

    One process's snapshots. They share a random prefix, so that it deletes no one else's.
    """

    def __init__(self, client: Client, dataset: str) -> None:
        self._client, self._dataset = client, dataset
        self._prefix = f"checkpoint-{secrets.token_hex(4)}"
        self._newest = ""

    def take(self, update: int) -> str:
        """Call before the checkpoint is written, so that it never names a missing snapshot."""
        name = f"{self._prefix}-{update}"
        if name != self._newest:
            self._client.dataset(self._dataset).snapshot(name)
            self._newest = name
        return name

    def prune(self) -> None:
        """Call once the checkpoint is on disk."""
        _delete_superseded(self._client, self._dataset, self._newest)


def _fork(client: Client, saved: TrainerCheckpoint) -> int:
    """Fork the checkpoint's snapshot, and return the fork's number. The snapshot stays."""
    pattern = re.compile(re.escape(_fork_name(saved.home, "")) + "([0-9]+)")
    forks = filter(None, (pattern.fullmatch(info.name) for info in client.datasets()))
    number = 1 + max((int(fork[1]) for fork in forks), default=0)
    name = _fork_name(saved.home, number)
    try:
        fork = client.dataset(_full_name(saved)).fork(name)
    except NotFound:
        raise NotFound(
            f"the checkpoint's snapshot {_full_name(saved)!r} is not in this store: set "
            f"replay.snapshots=false to resume on {saved.dataset!r} as it is"
        ) from None
    # An inherited limiter would wait for writers that know nothing of the fork. A learner with
    # actors sets its own.
    client.dataset(name, limiter=False)
    print(
        f"Forked snapshot {_full_name(saved)!r} as dataset {name!r}, with "
        f"{fork.info().steps:,} steps. Only actors of `replaysvc train` follow it there. "
        f"Dataset {saved.dataset!r} is kept.",
        flush=True,
    )
    # A crash right after the checkpoint leaves the snapshot before it.
    _delete_superseded(client, saved.dataset, saved.snapshot)
    return number


def _delete_superseded(client: Client, dataset: str, kept: str) -> None:
    """Delete the earlier snapshots of the process that made `kept`."""
    data = client.dataset(dataset)
    prefix, _, update = kept.rpartition("-")
    for about in data.snapshots():
        stem, _, number = about.name.rpartition("-")
        if stem == prefix and number.isdecimal() and int(number) < int(update):
            data.delete_snapshot(about.name)
            print(f"Deleted the superseded snapshot '{dataset}@{about.name}'", flush=True)


def _fork_name(home: str, number: int | str) -> str:
    return f"{home}.fork-{number}"


def _full_name(saved: TrainerCheckpoint) -> str:
    return f"{saved.dataset}@{saved.snapshot}"
