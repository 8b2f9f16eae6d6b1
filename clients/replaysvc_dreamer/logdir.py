"""The folder that a training run writes."""

import itertools
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import PIL.Image
from torch import nn

_RUN = "run.json"
_METRICS = "metrics.jsonl"
_PICTURE = "reconstruction.png"
_WEIGHTS = "model.npz"


class Logdir:
    def __init__(self, path: Path) -> None:
        self.path = path
        path.mkdir(parents=True, exist_ok=True)

    def start(self, description: Mapping[str, Any]) -> Path | None:
        """Begin a run. If an earlier one left files, return the subfolder that they moved to."""
        files = [self.path / name for name in (_RUN, _METRICS, _PICTURE, _WEIGHTS)]
        archive = None
        if earlier := [file for file in files if file.exists()]:
            candidates = (self.path / f"previous-{number}" for number in itertools.count(1))
            archive = next(folder for folder in candidates if not folder.exists())
            archive.mkdir()
            for file in earlier:
                file.rename(archive / file.name)
        (self.path / _RUN).write_text(json.dumps(description, indent=2) + "\n")
        return archive

    def append_metrics(self, metrics: Mapping[str, float]) -> None:
        with (self.path / _METRICS).open("a") as file:
            file.write(json.dumps(metrics) + "\n")

    def save_picture(self, picture: PIL.Image.Image) -> None:
        with self._replace(_PICTURE) as file:
            picture.save(file, "PNG")

    def save_weights(self, model: nn.Module) -> None:
        """Plain arrays by parameter name: loading them unpickles nothing."""
        arrays = {name: tensor.cpu().numpy() for name, tensor in model.state_dict().items()}
        with self._replace(_WEIGHTS) as file:
            np.savez(file, **arrays)

    @contextmanager
    def _replace(self, name: str) -> Iterator[BinaryIO]:
        """A reader, or a run that is stopped while it saves, never meets half a file."""
        staged = self.path / f".{name}.partial"
        try:
            with staged.open("wb") as file:
                yield file
            staged.replace(self.path / name)
        finally:
            staged.unlink(missing_ok=True)
