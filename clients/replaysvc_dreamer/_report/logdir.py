"""The folder that a training run writes."""

from __future__ import annotations

import dataclasses
import itertools
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import yaml
from tensorboard.compat.proto import event_pb2, summary_pb2  # type: ignore[import-untyped]
from tensorboard.summary.writer import event_file_writer  # type: ignore[import-untyped]

from replaysvc_client import ReplayError
from replaysvc_core.system import unless_directory_cannot_sync
from replaysvc_dreamer._config.schema import Config

_METRICS = "metrics.jsonl"
_CONFIG = "config.yaml"
_RUN = "run.json"
Event, SessionLog, Summary = event_pb2.Event, event_pb2.SessionLog, summary_pb2.Summary


class Logdir:
    """A run's folder: its lock, settings, metrics and pictures.

    Belongs to one learner from `__enter__` to `__exit__`.
    """

    def __init__(self, path: Path) -> None:
        self.path = path

    def __enter__(self) -> Logdir:
        self.path.mkdir(parents=True, exist_ok=True)
        self._metrics = (self.path / _METRICS).open("ab")
        if sys.platform != "win32":
            import fcntl

            # Keeps a second learner from overwriting this one's checkpoint.
            try:
                fcntl.flock(self._metrics, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                self._metrics.close()
                raise ReplayError(f"another learner is using the log folder {self.path}") from None
            except OSError:
                pass  # a cluster's file system may have no locks
        return self

    def __exit__(self, *exception: object) -> None:
        self._metrics.close()

    @property
    def metrics_bytes(self) -> int:
        return os.fstat(self._metrics.fileno()).st_size

    def keep_earlier_files(self) -> Path | None:
        """Copy what `start` would overwrite to a new subfolder, and return that."""
        files = (self.path / name for name in (_METRICS, _CONFIG, _RUN))
        if not (earlier := [file for file in files if file.exists() and file.stat().st_size]):
            return None
        candidates = (self.path / f"previous-{number}" for number in itertools.count(1))
        archive = next(folder for folder in candidates if not folder.exists())
        archive.mkdir()
        for file in earlier:
            shutil.copy(file, archive)
        return archive

    def start(self, config: Config, facts: Mapping[str, Any], metrics_bytes: int) -> None:
        """Describe the run, and drop the metrics past `metrics_bytes`."""
        self._metrics.truncate(min(metrics_bytes, self.metrics_bytes))
        with self.replace(_CONFIG) as file:
            file.write(yaml.safe_dump(dataclasses.asdict(config), sort_keys=False).encode())
        commits = {"replaysvc": _commit(Path(__file__)), "working_directory": _commit(Path.cwd())}
        with self.replace(_RUN) as file:
            file.write(json.dumps({**facts, "git": commits}, indent=2).encode() + b"\n")

    def append_metrics(self, metrics: Mapping[str, float]) -> None:
        self._metrics.write(json.dumps(metrics).encode() + b"\n")
        self._metrics.flush()

    def read_metrics(self) -> list[dict[str, float]]:
        return [json.loads(line) for line in (self.path / _METRICS).read_text().splitlines()]

    def sync_metrics(self) -> None:
        # A checkpoint must not count bytes that a power cut could still take back.
        os.fsync(self._metrics.fileno())

    def sync_names(self) -> None:
        """Make the replacements so far outlast a power cut, which could undo their renames."""
        if sys.platform != "win32":
            descriptor = os.open(self.path, os.O_RDONLY)
            try:
                with unless_directory_cannot_sync(self.path):
                    os.fsync(descriptor)
            finally:
                os.close(descriptor)

    @contextmanager
    def replace(self, name: str) -> Iterator[BinaryIO]:
        """A reader, or a run that is stopped while it saves, never meets half a file."""
        staged = self.path / f".{name}.partial"
        try:
            with staged.open("wb") as file:
                yield file
                file.flush()
                # Or after a power cut the name could lead to bytes that were never written.
                os.fsync(file.fileno())
            staged.replace(self.path / name)
        finally:
            staged.unlink(missing_ok=True)


def _commit(path: Path) -> str | None:
    """The commit of the repository that tracks `path`, with `-dirty` if it has been edited."""
    git = ["git", "-C", str(path if path.is_dir() else path.parent)]
    try:
        for arguments in (
            ["ls-files", "--error-unmatch", str(path)],
            ["describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"],
        ):
            result = subprocess.run(git + arguments, capture_output=True, check=True, timeout=30)
    except (OSError, subprocess.SubprocessError):
        return None
    return result.stdout.decode().strip()


class Board:
    """Writes scalars and videos for TensorBoard."""

    def __init__(self, folder: Path, next_update: int) -> None:
        self._writer = event_file_writer.EventFileWriter(str(folder), flush_secs=10)
        # Tells TensorBoard to forget what an earlier process logged past its checkpoint.
        self._add(next_update, session_log=SessionLog(status=SessionLog.START))

    def scalars(self, update: int, metrics: Mapping[str, float]) -> None:
        values = [Summary.Value(tag=name, simple_value=value) for name, value in metrics.items()]
        self._add(update, summary=Summary(value=values))

    def video(self, update: int, name: str, gif: bytes) -> None:
        width, height = (int.from_bytes(gif[at : at + 2], "little") for at in (6, 8))
        image = Summary.Image(height=height, width=width, colorspace=3, encoded_image_string=gif)
        self._add(update, summary=Summary(value=[Summary.Value(tag=name, image=image)]))

    def close(self) -> None:
        self._writer.close()

    def _add(self, update: int, **content: object) -> None:
        self._writer.add_event(Event(wall_time=time.time(), step=update, **content))
