"""The systems that we are compared with, each at the best of the settings tried."""

import contextlib
import functools
import itertools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.common.episodes import Episode, length, tiled
from benchmarks.common.timing import BATCH, LENGTH, Contender, drawing, fastest

_REVERB = ["dm-reverb[tensorflow]==0.14.0", "numpy<2"]
_TRIAL_ROWS = 3000


def columns(episodes: list[Episode], rows: int) -> Episode:
    chosen = list(tiled(episodes, rows))
    return {name: np.concatenate([episode[name] for episode in chosen]) for name in chosen[0]}


def numpy_gather(arrays: Episode) -> tuple[str, Contender]:
    """The floor: uniform windows from flat arrays in this process, with no episode edges."""
    random, window = np.random.default_rng(0), np.arange(LENGTH)
    outputs = {name: np.empty((BATCH, LENGTH, *a.shape[1:]), a.dtype) for name, a in arrays.items()}

    def positions() -> Any:
        return random.integers(length(arrays) - LENGTH, size=(BATCH, 1)) + window

    def index() -> object:
        at = positions()
        return {name: array[at] for name, array in arrays.items()}

    def take() -> object:
        at = positions()
        return {
            name: a.take(at, axis=0, out=outputs[name], mode="clip") for name, a in arrays.items()
        }

    ways = {"indexing": drawing(index), "take into reused arrays": drawing(take)}
    return (best := fastest(ways)), ways[best]


def torchrl(arrays: Episode) -> tuple[str, Contender]:
    """In process. Its slices stay inside episodes, and may be shorter where those are."""
    import torch
    from tensordict import TensorDict
    from torchrl.data import ReplayBuffer, SliceSampler, TensorStorage

    rows = length(arrays)
    fields = {name: torch.from_numpy(array) for name, array in arrays.items()}
    fields["trajectory"] = fields["is_first"].cumsum(0)
    storage = TensorStorage(TensorDict(fields, [rows]))
    strict = bool(fields["trajectory"].bincount()[1:].max() >= LENGTH)

    def contender(threads: int, prefetch: int | None) -> Contender:
        sampler = SliceSampler(
            slice_len=LENGTH,
            traj_key="trajectory",
            cache_values=True,
            strict_length=strict,
            truncated_key=None,
        )
        buffer = ReplayBuffer(
            storage=storage, sampler=sampler, batch_size=BATCH * LENGTH, prefetch=prefetch
        )

        def run(seconds: float) -> float:
            torch.set_num_threads(threads)
            return drawing(buffer.sample)(seconds)

        return run

    settings = itertools.product((1, os.cpu_count() or 1), (None, 2))
    ways = {
        f"{threads} threads, prefetch {n or 0}": contender(threads, n) for threads, n in settings
    }
    return (best := fastest(ways)), ways[best]


def reverb_python(environment: Path) -> Path | None:
    """Reverb needs numpy 1 and an old TensorFlow, so it gets an environment of its own."""
    python, stamp = environment / "bin" / "python", environment / ".ready"
    if not stamp.exists():
        print(f"installing Reverb into {environment}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", environment], check=True)
        if subprocess.run([python, "-m", "pip", "install", "--quiet", *_REVERB]).returncode:
            print("Reverb is left out: it needs Linux and Python 3.11", file=sys.stderr)
            return None
        stamp.touch()
    return python


class Reverb(contextlib.ExitStack):
    """A Reverb server that holds the rows, with a client in another process."""

    def __init__(self, python: Path, episodes: list[Episode], rows: int) -> None:
        super().__init__()
        directory = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self._file, self._log = str(directory / "rows.npz"), directory / "log"
        np.savez(self._file, **columns(episodes, min(rows, sum(map(length, episodes)))))
        self._worker = self.enter_context(
            subprocess.Popen(
                [python, "-m", "benchmarks.peers.reverb_worker"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self.enter_context(self._log.open("w")),
                text=True,
            )
        )
        trials = {str(n): functools.partial(self._trial, n) for n in (8, 16, 32, 64)}
        chunk_length = int(fastest(trials))
        self._call("fill", self._file, rows, chunk_length)
        ways = {
            f"{streams} streams, {in_flight} in flight": functools.partial(
                self._call, "sample", streams, in_flight
            )
            for streams, in_flight in ((2, 32), (2, 128), (4, 32), (8, 32))
        }
        best = fastest(ways)
        self.settings, self.sample = f"chunks of {chunk_length}, {best}", ways[best]

    def write(self, rows: int) -> float:
        """Rows a second, at the chunk length that writes fastest. It replaces what is held."""
        best = max((8, 16, 32), key=lambda n: self._call("fill", self._file, _TRIAL_ROWS, n))
        return self._call("fill", self._file, rows, best)

    def _trial(self, chunk_length: int, seconds: float) -> float:
        self._call("fill", self._file, _TRIAL_ROWS, chunk_length)
        return self._call("sample", 4, 32, seconds)

    def _call(self, *command: object) -> float:
        print(json.dumps(command), file=self._worker.stdin, flush=True)
        if not (answer := self._worker.stdout.readline()):
            raise RuntimeError(f"Reverb failed:\n{self._log.read_text()[-3000:]}")
        return float(answer)
