"""A run's whole state in one file of plain arrays. Loading it unpickles nothing."""

import json
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor

from replaysvc_client import ReplayError
from replaysvc_dreamer import settings
from replaysvc_dreamer.config import Config

FILE = "checkpoint.npz"
_RUN = "run/json"


@dataclass(frozen=True)
class Checkpoint:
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


def read_checkpoint(logdir: Path) -> Checkpoint | None:
    path = logdir / FILE
    if not path.is_file():
        return None
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as arrays:
            run = json.loads(arrays[_RUN].tobytes())
            tensors = {name: torch.from_numpy(arrays[name]) for name in arrays if name != _RUN}
        return Checkpoint(**run | {"config": settings.restore(run["config"]), "tensors": tensors})
    except (zipfile.BadZipFile, EOFError, ValueError, KeyError, TypeError) as error:
        raise ReplayError(
            f"cannot resume from {path}: remove it to start anew ({type(error).__name__})"
        ) from None
