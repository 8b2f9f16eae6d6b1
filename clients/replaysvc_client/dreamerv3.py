"""A stand-in for the `Replay` of danijar/dreamerv3, the DreamerV3 in JAX."""

from __future__ import annotations

import collections
import pathlib
import re
import threading
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from replaysvc_client import Conflict, Dataset, InvalidInput, NotFound, ReplayError, SchemaError
from replaysvc_client._adapters import (
    Adapter,
    Arrays,
    Connection,
    WholeBatches,
    cache_fields,
    new_name,
    tensor_fields,
)
from replaysvc_client._adapters.origin import folder_name, origin

__all__ = ["Replay"]

_ACTION = re.compile(r"actions?(/.*)?|act_.*")
_LATENT = re.compile(r"(dyn|enc|dec)/.*")
# The folders that the trainer gives its replays, with a replica's number if there are several.
_FOLDER = re.compile(r"(?:^|/)(?:replay|(eval_replay|replay_eval))(?:/(\d{5}))?$")
_NAME_FILE = "replaysvc-dataset.txt"
# The first 8 bytes are a step id, and the next says how often the replay had been loaded or reset.
_STEPID_BYTES = 20
_WINDOW: dict[str, Any] = {"mode": "chain", "context": 1, "limited": False}


class Replay(Adapter):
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
        name: The dataset's name. By default a new one for each run. An evaluation replay and a
            replica add their folder's name to it.
        actions: The keys of the actions. By default `action` and those that begin with `act_`.
        replay_context: If given, latents are fetched for only this many rows of each window, and
            the others, which the agent does not read, are zeros.
        run: `store`, and the other keywords that all adapters take.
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
        name: str | None = None,
        actions: Iterable[str] | None = None,
        replay_context: int | None = None,
        **run: Any,
    ) -> None:
        if selector is not None:
            raise InvalidInput("this replay draws uniformly: set replay.fracs.uniform to 1")
        self.length, self.capacity = length, int(capacity or 0)
        folder = "" if directory is None else folder_name(directory)
        is_local = folder and "://" not in folder
        self._marker = pathlib.Path(folder, _NAME_FILE) if is_local and not name else None
        name, resumed = _dataset_name(name, folder, self._marker)
        about = origin(logdir=_FOLDER.sub("", folder)) | {"replay_dir": folder}
        self._connection = Connection(
            "dreamerv3", self.capacity, {"aligned": "action"}, about, name=name, **run
        )
        if resumed:
            self._resume(folder)
        self._actions = [actions] if isinstance(actions, str) else actions and list(actions)
        self._latent_rows, self._online = min(replay_context or length, length), online
        self._streams: dict[tuple[str, int], WholeBatches] = {}
        self._locks: dict[str, threading.Lock] = collections.defaultdict(threading.Lock)
        self._counts, self._era = collections.Counter[str](), 0
        self._windows = self._longest = 0
        self._begin()

    def __len__(self) -> int:
        """The number of windows, without a request."""
        # A window can be drawn once the row after it has come, which holds its last action.
        windows = self._windows if self._longest > self.length else 0
        return min(windows, self.capacity or windows)

    def add(self, step: Mapping[str, Any], worker: int = 0) -> None:
        """Add a worker's next row, with the action that was chosen at it."""
        row = {key: np.asarray(value) for key, value in step.items() if not key.startswith("log/")}
        with self._locks["add"]:
            self._connection.writer(lambda: self._declare(row)).add(row, int(worker))
            self._connection.wrote(1)
            if self._marker and not self._rows:
                self._connection.flush()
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
            drawn, era = self._draw(batch, mode)
        self._counts["samples"] += batch if mode == "train" else 0
        data = {key: array for key, array in drawn.items() if not key.startswith("sample/")}
        for key, array in data.items():
            if array.shape[1] < self.length:
                data[key] = np.zeros((batch, self.length, *array.shape[2:]), array.dtype)
                data[key][:, : array.shape[1]] = array
        data["is_first"][:, 0] = True
        data["stepid"] = np.zeros((batch, self.length, _STEPID_BYTES), np.uint8)
        data["stepid"][..., :8] = drawn["sample/step_id"][:, :-1, None].astype("<i8").view(np.uint8)
        data["stepid"][..., 8] = era
        return data

    def update(self, data: Mapping[str, Any]) -> None:
        """Write back latents, or priorities, for the rows with the ids in `stepid`."""
        fields = {key: value for key, value in data.items() if key not in ("stepid", "priority")}
        stepid = np.asarray(data["stepid"])
        steps = np.ascontiguousarray(stepid[..., :8]).view("<i8")[..., 0]
        # The trainer fetches its first batches before it loads its checkpoint.
        if (fields or "priority" in data) and (stepid[..., 8] == self._era).all():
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

    def save(self) -> dict[str, Any]:
        """Take a snapshot, and return its name, which the trainer keeps in its checkpoint."""
        # The trainer saves before its first row, and loading that would skip this check.
        self._connection.check_is_own()
        return self.state_dict()

    def load(self, data: Mapping[str, Any] | None = None) -> None:
        """Go back to what `save` gave. A checkpoint of release 0.1.0 has None, and keeps all."""
        if data is None:
            self._connection.move_to(self.name)
        else:
            self.load_state_dict(data)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """As `load`."""
        with self._locks["add"], self._locks["move"]:
            super().load_state_dict(state_dict)

    def reset(self) -> None:
        """Go on in a new, empty dataset. The old one stays, with its checkpoints."""
        with self._locks["add"], self._locks["move"]:
            super().reset()

    def _resume(self, folder: str) -> None:
        """Only the folder that made the dataset rolls it back. A copy of it gets a fork."""
        try:
            made_in = self._connection.configure().info().about.get("replay_dir", folder)
        except NotFound:
            raise Conflict(
                f"this run's steps are in dataset {self.name!r}, which is not in this store. Name "
                f"the store that has it; to start afresh, delete {self._marker}"
            ) from None
        if made_in == folder:
            self._connection.resume = True
            self._connection.move_to(self.name)

    def _begin(self) -> None:
        self._data = self._connection.data
        # Windows are fresh from now on, though the first sample may come later.
        with self._data.stream(1, 1, online=True) as stream:
            self._fresh_from = stream.state_dict() if self._online else None
        self._rows, chains = collections.Counter[Any](), _chain_lengths(self._data)
        self._windows = sum(max(0, rows - self.length + 1) for rows in chains)
        self._longest = max(chains, default=0)

    def _moved(self) -> None:
        streams, self._streams, self._era = self._streams, {}, (self._era + 1) % 256
        for stream in list(streams.values()):
            stream.close()
        self._begin()

    def _declare(self, row: Arrays) -> None:
        actions = self._actions or list(filter(_ACTION.fullmatch, row))
        if not actions or not set(actions) <= row.keys():
            raise SchemaError(f"pass actions=[...] with the actions' keys, from among {list(row)}")
        fields = cache_fields({key: row[key].shape for key in filter(_LATENT.fullmatch, row)})
        for key in actions:
            fields[key] = {"dtype": row[key].dtype, "shape": row[key].shape, "role": "action"}
        self._connection.configure(fields=fields)

    def _draw(self, batch: int, mode: str) -> tuple[Arrays, int]:
        """A thread that waits here while the replay is loaded or reset goes on with the new one."""
        while True:
            with self._locks["move"]:
                era, data, stream = self._era, self._data, self._streams.get((mode, batch))
            try:
                if stream is None:
                    self._wait_for_a_window(data, era, mode)
                    stream = self._keep(self._open_stream(data, batch, mode), era, (mode, batch))
                return next(stream), era
            except ReplayError:
                with self._locks["move"]:
                    if era == self._era:
                        raise

    def _keep(self, stream: Any, era: int, key: tuple[str, int]) -> Any:
        """A load or a reset closes the streams that are kept, which ends their waits."""
        with self._locks["move"]:
            if era == self._era:
                self._streams[key] = stream
            else:
                stream.close()
        return stream

    def _wait_for_a_window(self, data: Dataset, era: int, mode: str) -> None:
        """The fields are known only then."""
        with self._locks["move"]:
            self._connection.flush()
        with data.stream(1, self.length, fields=[], prefetch=1, **_WINDOW) as waiting:
            next(self._keep(waiting, era, (mode, 0)))

    def _open_stream(self, data: Dataset, batch: int, mode: str) -> WholeBatches:
        """A window is the cells from -1 on, since the action chosen at a row is in the next one."""
        offsets = {
            key: range(self.length)
            if field.role == "action"
            else range(-1, (self._latent_rows if field.mutable else self.length) - 1)
            for key, field in tensor_fields(data).items()
            if not key.startswith("log/")
        }
        window: dict[str, Any] = _WINDOW | {"fields": offsets, "offsets": offsets, "ids": True}
        if mode != "train":
            return WholeBatches(data, batch, self.length, prefetch=0, cache_bytes=0, **window)
        batches = WholeBatches(
            data, batch, self.length, online=bool(self._fresh_from), prefetch=2, **window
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


def _dataset_name(name: str | None, folder: str, marker: pathlib.Path | None) -> tuple[str, bool]:
    """The name, and whether it is one that the folder remembers."""
    if marker and marker.exists():
        return marker.read_text("utf-8").strip(), True
    found = _FOLDER.search(folder)
    parts = [part for part in (found.groups() if found else ()) if part]
    return "-".join([name or new_name("dreamerv3"), *parts]), False


def _remember(marker: pathlib.Path, name: str) -> None:
    marker.parent.mkdir(parents=True, exist_ok=True)
    draft = marker.with_suffix(".new")
    draft.write_text(name, "utf-8")
    draft.replace(marker)
