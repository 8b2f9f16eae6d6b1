"""A stand-in for the `Replay` of danijar/dreamerv3, the DreamerV3 in JAX."""

from __future__ import annotations

import collections
import pathlib
import re
import threading
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from replaysvc_client import Conflict, Dataset, InvalidInput, SchemaError
from replaysvc_client._adapters import (
    Arrays,
    Connection,
    Path,
    WholeBatches,
    cache_fields,
    new_name,
    tensor_fields,
)

__all__ = ["Replay"]

_ACTION = re.compile(r"actions?(/.*)?|act_.*")
_LATENT = re.compile(r"(dyn|enc|dec)/.*")
# The folders that the trainer gives its replays, with a replica's number if there are several.
_FOLDER = re.compile(r"(?:^|/)(?:replay|(eval_replay|replay_eval))(?:/(\d{5}))?$")
_NAME_FILE = "replaysvc-dataset.txt"
_STEPID_BYTES = 20


class Replay:
    """Keeps each worker's steps as a chain, and draws windows that follow one across episodes.

    Any number of threads may call it.

    Args:
        length: The number of rows in a window.
        capacity: The step budget. None means no limit.
        directory: The replay's folder in the log folder. Without `name`, a file there remembers
            the dataset, so that the run resumes with it.
        online: Put each fresh window into a training batch once.
        chunksize: Has no effect.
        selector: Must be None. Windows are drawn uniformly.
        store: The server's URL, or a directory. By default `REPLAYSVC_STORE`.
        name: The dataset's name. By default a new one for each run. An evaluation replay and a
            replica add their folder's name to it.
        actions: The keys of the actions. By default `action` and those that begin with `act_`.
        replay_context: If given, latents are fetched for only this many rows of each window, and
            the others, which the agent does not read, are zeros.
        token: As for `connect`. By default `REPLAYSVC_TOKEN`.
        retry_seconds: As for `connect`.
        address_file: As for `connect`.
        ca_file: As for `connect`. By default `REPLAYSVC_CA_FILE`.

    Attributes:
        name: The dataset's name.
    """

    def __init__(
        self,
        length: int,
        capacity: float | None = None,
        directory: Any = None,
        *,
        online: bool = False,
        chunksize: int | None = None,
        selector: None = None,
        store: Path | None = None,
        name: str | None = None,
        actions: Iterable[str] | None = None,
        replay_context: int | None = None,
        token: str | None = None,
        retry_seconds: float | None = 60,
        address_file: Path | None = None,
        ca_file: Path | None = None,
    ) -> None:
        if selector is not None:
            raise InvalidInput("this replay draws uniformly: set replay.fracs.uniform to 1")
        self.length, self.capacity = length, int(capacity or 0)
        self.name, resumed = _dataset_name(name, directory)
        address = store, self.name, token, retry_seconds, address_file, ca_file
        self._connection = Connection(
            *address, {"aligned": "action"}, max_steps=self.capacity, erase="rows"
        )
        self._data = self._connection.data
        self._actions = [actions] if isinstance(actions, str) else actions and list(actions)
        self._latent_rows = min(replay_context or length, length)
        # Windows are fresh from now on, though the first sample may come later.
        with self._data.stream(1, 1, online=True) as stream:
            self._fresh_from = stream.state_dict() if online else None
        self._streams: dict[tuple[str, int], WholeBatches] = {}
        self._locks: dict[str, threading.Lock] = collections.defaultdict(threading.Lock)
        self._rows, self._counts = collections.Counter[Any](), collections.Counter[str]()
        chains = _chain_lengths(self._data)
        self._windows = sum(max(0, rows - length + 1) for rows in chains)
        self._longest = max(chains, default=0)
        self._marker = None if name or resumed or directory is None else _marker(directory)
        if resumed and not self._data.info().total_episodes:
            raise Conflict(
                f"this run's steps are in dataset {self.name!r}, which is not in this store. Name "
                f"the store that has it; to start afresh, delete {_marker(directory)}"
            )

    def __len__(self) -> int:
        """The number of windows, without a request."""
        # A window can be drawn once the row after it has come, which holds its last action.
        windows = self._windows if self._longest > self.length else 0
        return min(windows, self.capacity or windows)

    def add(self, step: Mapping[str, Any], worker: int = 0) -> None:
        """Add a worker's next row, with the action that was chosen at it."""
        row = {key: np.asarray(value) for key, value in step.items() if not key.startswith("log/")}
        with self._locks["add"]:
            if not self._rows:
                self._declare(row)
            self._connection.writer.add(row, int(worker))
            if self._marker and not self._rows:
                self._connection.writer.flush()
                _remember(self._marker, self.name)
            self._rows[int(worker)] += 1
            self._longest = max(self._longest, rows := self._rows[int(worker)])
            self._windows += rows >= self.length
            self._counts["inserts"] += rows >= self.length

    def sample(self, batch: int, mode: str = "train") -> Arrays:
        """Draw `[batch, length, ...]` for each key, and `stepid`.

        Blocks until there is a window.
        """
        with self._locks[f"sample {mode}"]:
            if (mode, batch) not in self._streams:
                self._streams[mode, batch] = self._open_stream(batch, mode)
            drawn = next(self._streams[mode, batch])
        self._counts["samples"] += batch if mode == "train" else 0
        data = {key: array for key, array in drawn.items() if not key.startswith("sample/")}
        for key, array in data.items():
            if array.shape[1] < self.length:
                data[key] = np.zeros((batch, self.length, *array.shape[2:]), array.dtype)
                data[key][:, : array.shape[1]] = array
        data["is_first"][:, 0] = True
        data["stepid"] = np.zeros((batch, self.length, _STEPID_BYTES), np.uint8)
        data["stepid"][..., :8] = drawn["sample/step_id"][:, :-1, None].astype("<i8").view(np.uint8)
        return data

    def update(self, data: Mapping[str, Any]) -> None:
        """Write back latents, or priorities, for the rows with the ids in `stepid`."""
        fields = {key: value for key, value in data.items() if key not in ("stepid", "priority")}
        steps = np.ascontiguousarray(np.asarray(data["stepid"])[..., :8]).view("<i8")[..., 0]
        if fields or "priority" in data:
            self._data.update(steps, priority=data.get("priority"), fields=fields)
        self._counts["updates"] += steps.size

    def stats(self) -> dict[str, float]:
        """The size, and the counts since the last call."""
        counts, self._counts = self._counts, collections.Counter()
        inserts, samples = counts["inserts"], counts["samples"]
        return {key: counts[key] for key in ("inserts", "samples", "updates")} | {
            "items": len(self),
            "streams": len(self._rows),
            "replay_ratio": self.length * samples / inserts if inserts else np.nan,
        }

    def save(self) -> None:
        """Wait until every row so far is on disk. A checkpoint needs nothing else of it."""
        self._connection.flushed()

    def load(self, data: None = None) -> None:
        """Does nothing: the dataset still has its rows."""

    def close(self) -> None:
        """End the running episodes, and store all that is queued."""
        self._connection.close()

    def _declare(self, row: Arrays) -> None:
        actions = self._actions or list(filter(_ACTION.fullmatch, row))
        if not actions or not set(actions) <= row.keys():
            raise SchemaError(f"pass actions=[...] with the actions' keys, from among {list(row)}")
        fields = cache_fields({key: row[key].shape for key in filter(_LATENT.fullmatch, row)})
        for key in actions:
            fields[key] = {"dtype": row[key].dtype, "shape": row[key].shape, "role": "action"}
        self._connection.declare(fields)

    def _open_stream(self, batch: int, mode: str) -> WholeBatches:
        """A window is the cells from -1 on, since the action chosen at a row is in the next one."""
        window: dict[str, Any] = {"mode": "chain", "context": 1, "limited": False}
        self._connection.flushed().sample(1, self.length, fields=[], **window)
        offsets = {
            key: range(self.length)
            if field.role == "action"
            else range(-1, (self._latent_rows if field.mutable else self.length) - 1)
            for key, field in tensor_fields(self._data).items()
            if not key.startswith("log/")
        }
        window |= {"fields": offsets, "offsets": offsets, "ids": True}
        if mode != "train":
            return WholeBatches(self._data, batch, self.length, prefetch=0, cache_bytes=0, **window)
        batches = WholeBatches(
            self._data, batch, self.length, online=bool(self._fresh_from), prefetch=2, **window
        )
        if self._fresh_from:
            batches.stream.load_state_dict(self._fresh_from)
        return batches


def _chain_lengths(data: Dataset) -> list[int]:
    """The rows of each chain that the dataset holds."""
    rows: dict[str | None, int] = {}
    for episode in data.episodes():
        rows[episode.id] = rows.pop(episode.follows, 0) + episode.rows
    return list(rows.values())


def _dataset_name(name: str | None, directory: Any) -> tuple[str, bool]:
    """The name, and whether it is one that the folder remembers."""
    found = _FOLDER.search(str(directory or ""))
    parts = [part for part in (found.groups() if found else ()) if part]
    if not name and directory is not None and (marker := _marker(directory)).exists():
        return marker.read_text("utf-8").strip(), True
    return "-".join([name or new_name("dreamerv3"), *parts]), False


def _marker(directory: Any) -> pathlib.Path:
    if "://" in str(directory):
        raise InvalidInput(f"{directory} is no local folder, so pass name= for the run's dataset")
    return pathlib.Path(str(directory)).expanduser() / _NAME_FILE


def _remember(marker: pathlib.Path, name: str) -> None:
    marker.parent.mkdir(parents=True, exist_ok=True)
    draft = marker.with_suffix(".new")
    draft.write_text(name, "utf-8")
    draft.replace(marker)
