"""What ties a dreamerv3-torch log folder to its datasets, and the import of its .npz files."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import logging
import os
import secrets
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from replaysvc_client import Client, Conflict, Dataset, InvalidInput, NotFound
from replaysvc_core.arrays import Columns
from replaysvc_core.npz import read_npz

log = logging.getLogger("replaysvc")


_STATE = "replaysvc.json"
# One line for each .npz file that must not be imported or counted again.
_SEEN = "replaysvc-seen.txt"
_EVALUATION_STEPS = 1_000_000
_MAX_FILE_BYTES = 16 << 30


@dataclasses.dataclass
class _State:
    """What a log folder remembers of its datasets."""

    train: str
    eval: str
    # Where this was written, which tells a copied folder from a moved one.
    directory: str
    # The run's lifetime steps minus the training dataset's. Files too old to import raise it,
    # and offline episodes lower it.
    step_offset: int = 0
    # The run's lifetime steps while an import is under way, and so the offset is not known.
    steps_at_import: int | None = None
    # Whether the training dataset, still empty, is being replaced by a fork of the offline one.
    forking: bool = False


class RunFolder:
    """A run's folder of training episodes. Opening a new one creates the run's two datasets."""

    def __init__(
        self, client: Client, directory: Path, name: str | None, about: dict[str, Any]
    ) -> None:
        self._about = about = {"logdir": str(directory.parent)} | about
        self.directory = directory
        self._client = client
        self._declared: dict[str, set[str]] = {}
        state = _read_state(directory)
        if state is None:
            stem = f"{name or _label(directory)}-{secrets.token_hex(4)}"
            state = _State(f"{stem}-train", f"{stem}-eval", str(directory))
            client.dataset(state.train, precision=32, about=about)
            client.dataset(state.eval, precision=32, about=about, max_steps=_EVALUATION_STEPS)
            directory.mkdir(parents=True, exist_ok=True)
            (directory / _SEEN).unlink(missing_ok=True)
        else:
            self._check_resume(state)
        self._state = dataclasses.replace(state, directory=str(directory))
        self._save()
        self.train, self.eval = client.dataset(state.train), client.dataset(state.eval)

    def steps(self) -> int:
        """All steps that the run has collected, erased or not, imported yet or not."""
        if self._state.steps_at_import is not None:
            return self._state.steps_at_import
        waiting = sum(map(_steps_in_name, self._unseen(self.directory)))
        return self.train.info().total_steps + self._state.step_offset + waiting

    def go_on_in(self, name: str, steps: int) -> None:
        """Make this the training dataset, with the run's count of steps at `steps`."""
        self.train = self._client.dataset(name, precision=32, erase="episodes")
        self._declared.pop(name, None)
        self._state.train, self._state.step_offset = name, steps - self.train.info().total_steps
        self._save()

    def _set_budget(self, max_steps: int) -> None:
        try:
            self._client.dataset(self.train.name, max_steps=max_steps, shrink=self._state.forking)
        except Conflict:
            raise Conflict(
                f"dataset_size {max_steps} would erase steps of dataset {self.train.name!r} for "
                f"good. If you mean that, first run client.dataset({self.train.name!r}, "
                f"max_steps={max_steps}, shrink=True)"
            ) from None

    def import_training(self, source: Path, budget: int) -> None:
        """Set the budget, and import the files of an offline `source` and then the run's own."""
        local_files = self._unseen(self.directory)
        offline = [] if source == self.directory else self._unseen(source)
        if not (local_files or offline) and self._state.steps_at_import is None:
            self._set_budget(budget)
            return
        self._state.steps_at_import = steps = self.steps()
        self._state.forking |= bool(offline) and not self.train.info().total_episodes
        self._save()
        if self._state.forking and offline:
            shared = self._offline_dataset(source, _newest(offline, budget))
            self._client.delete_dataset(self.train.name)
            self.train = shared.fork(self.train.name)
            self._client.dataset(self.train.name, about=self._about)
            self.mark_seen(path.stem for path in offline)
            offline = []
        self._set_budget(budget)
        self._import(self.train, _newest(offline + local_files, budget))
        self.mark_seen(path.stem for path in offline + local_files)
        self._state.step_offset = steps - self.train.info().total_steps
        self._state.steps_at_import, self._state.forking = None, False
        self._save()

    def import_evaluation(self, source: Path) -> None:
        if files := self._unseen(source):
            self._import(self.eval, _newest(files, self.eval.info().max_steps))
            self.mark_seen(path.stem for path in files)

    def mark_seen(self, stems: Iterable[str]) -> None:
        with (self.directory / _SEEN).open("a", encoding="utf-8") as file:
            file.writelines(f"{stem}\n" for stem in stems)
            file.flush()
            # Otherwise a file could outlive its line, and be counted a second time.
            os.fsync(file.fileno())

    def declare_optional(self, data: Dataset, row: Mapping[str, Any]) -> None:
        """Declare the keys of this row that other rows, or whole episodes, may lack."""
        if data.name not in self._declared:
            fields = data.info().fields
            self._declared[data.name] = {key for key in fields if fields[key].optional}
        declared = self._declared[data.name]
        for key in row.keys() - declared:
            if key == "logprob" or is_log(key):
                value = np.asarray(row[key])
                # A logged number may be an integer in one row and a fraction in the next.
                dtype = "float32" if key == "logprob" else value.dtype if value.ndim else "float64"
                role = "log" if is_log(key) else "extra"
                spec = {"dtype": dtype, "shape": value.shape, "optional": True, "role": role}
                self._client.dataset(data.name, fields={key: spec})
                declared.add(key)

    def _offline_dataset(self, source: Path, files: list[Path]) -> Dataset:
        """The dataset of just these files, which every run that starts from them forks."""
        about = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files]
        digest = hashlib.blake2b(json.dumps(about).encode(), digest_size=8).hexdigest()
        data = self._client.dataset(f"{_label(source)}-{digest}-offline", precision=32)
        held = {episode.id for episode in data.episodes()}
        self._import(data, [path for path in files if path.stem not in held])
        return data

    def _check_resume(self, state: _State) -> None:
        afresh = f"to start with new datasets, delete {self.directory / _STATE}"
        origin = Path(state.directory)
        if os.path.isfile(origin / _STATE) and not origin.samefile(self.directory):
            original = _read_state(origin)
            if original and original.train == state.train:
                raise Conflict(
                    f"{self.directory} is a copy of {origin}, and the two runs would mix in "
                    f"dataset {state.train!r}. Resume the original or remove it; {afresh}"
                )
        if state.forking:
            self._client.dataset(state.train, precision=32)
        existing = {info.name for info in self._client.datasets()}
        if missing := [name for name in (state.train, state.eval) if name not in existing]:
            raise NotFound(
                f"this run's episodes are in {' and '.join(map(repr, missing))}, which "
                f"{self._client} does not have. Connect to the store that has them; {afresh}"
            )

    def _unseen(self, directory: Path) -> list[Path]:
        """Oldest first: the names begin with the time."""
        ledger = self.directory / _SEEN
        seen = set(ledger.read_text("utf-8").splitlines()) if ledger.exists() else set()
        return sorted(path for path in directory.glob("[!.]*.npz") if path.stem not in seen)

    def _import(self, data: Dataset, files: list[Path]) -> None:
        if files:
            log.warning("importing %d .npz files into dataset %r", len(files), data.name)
        for path in files:
            try:
                columns = _read_episode(path)
            except InvalidInput as error:
                log.warning("skipped %s: %s", path, error)
                continue
            try:
                self.declare_optional(data, {key: column[0] for key, column in columns.items()})
                # The file's name is the id, so an import that is repeated stores nothing twice.
                data.add_episode(columns, id=path.stem, limited=False)
            except (InvalidInput, Conflict) as error:
                raise type(error)(f"cannot import {path}: {error}", **error.details) from None

    def _save(self) -> None:
        draft = self.directory / f"{_STATE}.new"
        with draft.open("w", encoding="utf-8") as file:
            json.dump(dataclasses.asdict(self._state), file, indent=2)
            file.flush()
            # The rename must never expose an empty file.
            os.fsync(file.fileno())
        draft.replace(self.directory / _STATE)


def is_log(key: str) -> bool:
    """dreamerv3-torch's rule, which is wider than the store's."""
    return "log_" in key


def _read_state(directory: Path) -> _State | None:
    try:
        return _State(**json.loads((directory / _STATE).read_text("utf-8")))
    except FileNotFoundError:
        return None
    except (ValueError, TypeError) as error:
        raise InvalidInput(
            f"{directory / _STATE} should name this run's datasets, but is damaged: {error}"
        ) from None


def _label(directory: Path) -> str:
    """The log folder's name, cut to fit a dataset's."""
    return "".join(filter(str.isprintable, directory.parent.name))[:48] or "dreamer"


def _newest(files: list[Path], budget: int) -> list[Path]:
    """Without those that the budget would erase at once, which are not worth reading."""
    steps, first = 0, len(files)
    while first and not 0 < budget <= steps:
        first -= 1
        steps += _steps_in_name(files[first])
    return files[first:]


def _steps_in_name(path: Path) -> int:
    rows = path.stem.rpartition("-")[2]
    return max(0, int(rows) - 1) if rows.isdecimal() else 0


def _read_episode(path: Path) -> Columns:
    """The file's own fields and no others, since new episodes of the run must match them."""
    columns = read_npz(path, _check_size)
    if "reward" not in columns or not columns["reward"].ndim or not len(columns["reward"]):
        raise InvalidInput("it holds no rewards, so it is no episode")
    # A log that only some steps reported is saved without saying which.
    rows = columns["reward"].shape[:1]
    return {k: v for k, v in columns.items() if v.shape[:1] == rows or not is_log(k)}


def _check_size(fields: int, size: int) -> None:
    if size > _MAX_FILE_BYTES:
        raise InvalidInput(f"its arrays would take {size:,} bytes, too many for one episode")
