"""A stand-in for TorchRL's `TensorDictReplayBuffer`."""

from __future__ import annotations

import collections
import contextlib
import itertools
import json
import pathlib
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torchrl  # type: ignore[import-untyped]
from tensordict import NonTensorStack, TensorDict, TensorDictBase

from replaysvc_client import Dataset, Field, InvalidInput, NotFound, Writer
from replaysvc_client._adapters import (
    Adapter,
    Arrays,
    Connection,
    Path,
    WholeBatches,
    require_version,
)
from replaysvc_core.arrays import to_array
from replaysvc_core.checks import brief
from replaysvc_core.schema import model_fields
from replaysvc_core.strings import objects

require_version("torchrl", torchrl.__version__, "0.8")

__all__ = ["ReplayBuffer"]

# The keys that have a field of the same meaning, which lacks their last axis of one.
_SCALARS = {"next/reward": "reward", "next/done": "is_last", "next/terminated": "is_terminal"}
_KEYS = {field: key for key, field in _SCALARS.items()}
_NO_OBSERVATIONS = ("done", "terminated", "truncated", "reward", "action")
# At least this many trajectories are kept running. Past that, those heard of longest ago are ended.
_RUNNING = 1024
_REDUCTIONS: dict[str, Any] = {
    "max": torch.amax,
    "min": torch.amin,
    "mean": torch.mean,
    "median": lambda values, axis: values.median(axis).values,
}
# Keywords of the stock buffers that change nothing in what they give.
_WITHOUT_EFFECT = {"prefetch", "pin_memory", "shared", "compilable"}


class ReplayBuffer(Adapter):
    """Keeps a collector's transitions as episodes, with each observation once.

    A key that is both at the root and under "next" is an observation. The others are stored with
    the row that their transition arrives at, as `action`, `reward`, `root/KEY` and `next/KEY`.

    Args:
        store: The server's URL, or a directory. By default `REPLAYSVC_STORE`.
        name: The dataset's name. By default a new one for each run.
        batch_size: The number of transitions in a sample, unless the call gives one.
        slice_len: Sample slices of this many consecutive transitions, as `SliceSampler` does.
        prioritized: Draw by priority, and add `priority_weight`.
        max_size: The step budget.
        alpha: The power to which priorities are raised.
        beta: The power to which weights are raised.
        priority_key: The key that `extend` and `update_tensordict_priority` take priorities from.
        eps: What is added to each priority.
        reduction: How a transition's errors make one priority: "max", "min", "mean" or "median".
        storage: One of TorchRL's, of which only `max_size` and `device` are used.
        transform: As for `append_transform`.
        run: The other keywords that all adapters take. TorchRL's `prefetch`, `pin_memory`, `shared`
            and `compilable` have no effect, and its others are refused.

    Attributes:
        storage: What TorchRL's trainers and collectors ask of one: its size and its device.
    """

    shared = True

    def __init__(
        self,
        store: Path | None = None,
        name: str | None = None,
        batch_size: int | None = None,
        slice_len: int | None = None,
        prioritized: bool = False,
        *,
        max_size: int = 1_000_000,
        alpha: float = 0.7,
        beta: float = 0.5,
        priority_key: Any = "td_error",
        eps: float = 1e-8,
        reduction: str = "max",
        storage: Any = None,
        transform: Any = None,
        **run: Any,
    ) -> None:
        if run.pop("sampler", None) is not None:
            raise InvalidInput("in place of a sampler, pass slice_len= or prioritized=True")
        if prioritized:
            # Earlier ones look for the weights under another key.
            require_version("torchrl", torchrl.__version__, "0.11")
        if reduction not in _REDUCTIONS:
            raise InvalidInput(f"reduction must be one of {[*_REDUCTIONS]}, got {brief(reduction)}")
        self.batch_size, self.beta, self.priority_key = batch_size, beta, priority_key
        self._slice_len, self._eps, self._reduction = slice_len, eps, reduction
        self._selector = {"select": "priority", "priority_exponent": alpha} if prioritized else {}
        size, device = getattr(storage, "max_size", max_size), getattr(storage, "device", "auto")
        # A collector with several processes that found no storage that is initialised would add a
        # made-up batch, and then empty the buffer.
        self.storage = self._storage = types.SimpleNamespace(
            initialized=True,
            ndim=1,
            max_size=int(size),
            device="cpu" if device == "auto" else device,
        )
        run = {key: value for key, value in run.items() if key not in _WITHOUT_EFFECT}
        self._connection = Connection("torchrl", size, store=store, name=name, **run)
        self._connection.share()
        self._transforms: list[Any] = [] if transform is None else [transform]
        # The fields that samples have, and those of them that were given as bfloat16.
        self._fields: dict[str, Field] = {}
        self._bfloat16: list[str] = []
        # The trajectories that have not ended, from the one that was heard of longest ago.
        self._running: collections.OrderedDict[int, None] = collections.OrderedDict()

    def __len__(self) -> int:
        return self._connection.flushed().info().steps

    @property
    def write_count(self) -> int:
        """All transitions that the dataset has been given, erased or not."""
        return self._connection.flushed().info().total_steps

    def add(self, data: TensorDictBase) -> None:
        """Add one transition, or one of each environment."""
        self.extend(data.unsqueeze(-1))

    def extend(self, data: TensorDictBase, *, update_priority: bool | None = None) -> None:
        """Add transitions whose last axis is time. They are on disk when it returns.

        Unless `update_priority` is false, their `priority_key` gives their first priorities.
        """
        for transform in reversed(self._transforms):
            # One that looks some steps ahead gives nothing until it has them.
            if (data := transform.inv(data) if hasattr(transform, "inv") else data) is None:
                return
        lanes, flat = np.arange(data.numel()) // max(1, data.shape[-1]), data.reshape(-1)
        given = dict(flat.flatten_keys("/").items())
        columns = {key: _column(key, value) for key, value in given.items()}
        lanes = columns.get("collector/traj_ids", lanes)
        (order,) = columns.pop("collector/mask", np.ones(len(lanes), bool)).nonzero()
        if not len(order):
            return
        order = order[lanes[order].argsort(kind="stable")]
        obs, arrival = _fields({key: column[order] for key, column in columns.items()})
        errors = flat.get(self.priority_key, None) if self._selector else None
        priority = None
        if errors is not None and update_priority is not False:
            priority = to_array("priority", self._priorities(errors, len(flat)))[0][order]

        def declare() -> None:
            self._running.clear()
            self._connection.configure(fields=_declarations(obs, arrival))
            tensors = {key: value for key, value in given.items() if torch.is_tensor(value)}
            if narrow := [key for key, value in tensors.items() if value.dtype == torch.bfloat16]:
                self._connection.note(bfloat16=narrow)

        self._write(self._connection.writer(declare), lanes[order], obs, arrival, priority)

    def sample(
        self, batch_size: int | None = None, return_info: bool = False, **waiting: Any
    ) -> Any:
        """Draw a flat batch of transitions, with their step ids as `index`.

        With `return_info`, a dict of `index` and any `priority_weight` comes too. TorchRL's `wait`,
        `timeout` and `cancel_event` have no effect: it waits for `retry_seconds`.
        """
        size, length = batch_size or self.batch_size, self._slice_len or 1
        if not size or size % length:
            raise InvalidInput(f"batch_size must be given, as a multiple of {length}; got {size}")
        batch = self._connection.batch(size, lambda data: self._open_stream(data, size // length))
        data = self._transitions(batch)
        if self._slice_len:
            data["index"] = data["index"][:, None]
            for key in ("truncated", "done"):
                data["next", key][length - 1 :: length] = True
        if self._selector:
            weights = torch.as_tensor(batch["sample/weight"] / batch["sample/weight"].max())
            data["priority_weight"] = (weights**self.beta).repeat_interleave(length)
        info = {key: data[key] for key in ("index", "priority_weight") if key in data}
        data = self._transformed(data)
        return (data, info) if return_info else data

    def __iter__(self) -> Iterator[TensorDictBase]:
        while True:
            yield self.sample()

    def __getitem__(self, index: Any) -> TensorDictBase:
        """The transitions with these values of `index`; or a slice of all, oldest episode first."""
        data = self._connection.flushed()
        self._learn_fields(data)
        if isinstance(index, slice):
            held = [episode.step_id + np.arange(episode.steps) for episode in data.episodes()]
            index = np.concatenate([np.zeros(0, np.int64), *held])[index]
        steps = torch.as_tensor(index).cpu().numpy()
        with contextlib.suppress(NotFound):
            batch = data.read(steps.reshape(-1), 2, fields=self._fields, ids=True)
            if batch["sample/mask"].all():
                return self._transformed(self._transitions(batch).reshape(steps.shape))
        raise IndexError("an index is not that of a held transition; take them from a sample")

    def update_priority(self, index: Any, priority: Any) -> None:
        """Set the priorities of the transitions with these values of `index`, in the background."""
        if self._selector:
            steps = torch.as_tensor(index).reshape(-1)
            self._connection.data.update(steps, priority=self._priorities(priority, len(steps)))

    def update_tensordict_priority(self, data: TensorDictBase) -> None:
        """Set the priorities of a sample from the errors that the loss has written into it."""
        if self._selector:
            self.update_priority(data["index"], data[self.priority_key])

    def append_transform(self, transform: Any, *, invert: bool = False) -> ReplayBuffer:
        """Apply a transform to each sample, and its inverse, if any, to all that is added.

        With `invert`, it is the other way round.
        """
        return self.insert_transform(len(self._transforms), transform, invert=invert)

    def insert_transform(self, index: int, transform: Any, *, invert: bool = False) -> ReplayBuffer:
        """As `append_transform`, at this place among the others."""
        self._transforms.insert(index, _Inverted(transform) if invert else transform)
        return self

    def empty(self) -> None:
        """Go on in a new, empty dataset. The old one stays, with its checkpoints."""
        self.reset()

    def share(self, shared: bool = True) -> ReplayBuffer:
        """Does nothing: any process can use the dataset."""
        return self

    def dumps(self, path: Path) -> None:
        """Save `state_dict` in this folder."""
        pathlib.Path(path).mkdir(parents=True, exist_ok=True)
        pathlib.Path(path, "replaysvc.json").write_text(json.dumps(self.state_dict()), "utf-8")

    def loads(self, path: Path) -> None:
        """Load what `dumps` has saved."""
        self.load_state_dict(json.loads(pathlib.Path(path, "replaysvc.json").read_text("utf-8")))

    def _connection_for_loading(self) -> Connection:
        (connection := super()._connection_for_loading()).share()
        return connection

    def _write(
        self, writer: Writer, lanes: Any, obs: Arrays, arrival: Arrays, priority: Any
    ) -> None:
        """The transitions are sorted by trajectory. One of each is written at a time."""
        ranks = np.arange(len(lanes)) - lanes.searchsorted(lanes)
        after, ended = {key: arrival.pop(key) for key in obs}, arrival.pop("is_last")
        terminal = arrival.pop("is_terminal", np.zeros(len(lanes), bool))
        action: Any = arrival.pop("action", {})
        reward: Any = arrival.pop("reward", {})
        parts = obs, action, reward, after, terminal, ended, lanes, priority, arrival
        in_turns = [_taken(part, ranks.argsort(kind="stable")) for part in parts]
        for start, stop in itertools.pairwise([0, *np.bincount(ranks).cumsum().tolist()]):
            *step, envs, first, extras = [_taken(part, slice(start, stop)) for part in in_turns]
            writer.add_transitions(*step, envs=envs, priority=first, extras=extras)
        for lane, has_ended in dict(zip(lanes.tolist(), ended.tolist(), strict=True)).items():
            self._running.pop(lane, None)
            self._running |= {} if has_ended else {lane: None}
        while len(self._running) > max(_RUNNING, 4 * int(np.count_nonzero(ranks == 0))):
            writer.end_episode(self._running.popitem(last=False)[0])
        # The learner may be another process, which takes this call's return for the rows' arrival.
        writer.flush()
        self._connection.wrote(len(lanes))

    def _priorities(self, errors: Any, count: int) -> Any:
        values = torch.as_tensor(errors).detach().float()
        if values.numel() == 1:
            return values.reshape(1).expand(count) + self._eps
        return _REDUCTIONS[self._reduction](values.reshape(count, -1), 1) + self._eps

    def _learn_fields(self, data: Dataset) -> None:
        """Text that another program has written is left out, since no loss expects it."""
        info = data.info()
        is_own, self._bfloat16 = (
            info.about.get("adapter") == "torchrl",
            info.about.get("bfloat16", []),
        )
        self._fields = {
            n: f for n, f in model_fields(info.fields).items() if is_own or f.kind.is_numeric
        }

    def _open_stream(self, data: Dataset, sequences: int) -> WholeBatches:
        length = (self._slice_len or 1) + 1
        options: dict[str, Any] = self._connection.unblocked | {"mode": "within", "ids": True}
        # The fields are known once there is something to draw.
        data.sample(1, length, fields=[], **options)
        self._learn_fields(data)
        # Batches that were fetched further ahead would be drawn by older priorities.
        options |= self._selector | {"prefetch": 2 if self._selector else self._connection.prefetch}
        return WholeBatches(data, sequences, length, fields=self._fields, **options)

    def _transitions(self, batch: Arrays) -> Any:
        """From windows of rows, the transitions between them."""
        values = {"index": batch["sample/step_id"][:, :-1]}
        for name, field in self._fields.items():
            arriving = batch[name][:, 1:]
            if field.role == "observation":
                values[name], values[f"next/{name}"] = batch[name][:, :-1], arriving
            elif name in _KEYS and _KEYS[name] not in self._fields:
                values[_KEYS[name]] = arriving[..., None]
            elif field.role == "action" or name.startswith(("root/", "next/")):
                values[name.removeprefix("root/")] = arriving
        # A dataset that another program has written may lack these.
        never = np.zeros((*values["index"].shape, 1), bool)
        terminated = values.setdefault("next/terminated", never).astype(bool)
        values.setdefault(
            "next/truncated", values.setdefault("next/done", terminated) & ~terminated
        )
        flat = {k: _tensor(np.array(v).reshape(-1, *v.shape[2:])) for k, v in values.items()}
        flat |= {key: flat[key].bfloat16() for key in self._bfloat16 if key in flat}
        return TensorDict(flat, len(flat["index"])).unflatten_keys("/")

    def _transformed(self, data: TensorDictBase) -> TensorDictBase:
        if self.storage.device != "cpu":
            data = data.to(self.storage.device)
        for transform in self._transforms:
            data = transform(data)
        return data


class _Inverted:
    """A transform that is applied to what is added, and whose inverse is applied to samples."""

    def __init__(self, transform: Any) -> None:
        self.inv = transform

    def __call__(self, data: TensorDictBase) -> Any:
        return self.inv.inv(data) if hasattr(self.inv, "inv") else data


def _taken(part: Any, rows: Any) -> Any:
    if isinstance(part, dict):
        return {key: column[rows] for key, column in part.items()}
    return None if part is None else part[rows]


def _column(key: str, value: Any) -> Any:
    if torch.is_tensor(value):
        return to_array(key, value)[0]
    if not all(isinstance(item, str) for item in value.tolist()):
        raise InvalidInput(f"{key!r} holds neither tensors nor text: exclude it before extend")
    return objects(value.tolist())


def _tensor(column: Any) -> Any:
    return NonTensorStack(*column) if column.dtype.hasobject else torch.from_numpy(column)


def _fields(columns: Arrays) -> tuple[Arrays, Arrays]:
    """The observations that transitions start from, and the rows that they arrive at."""
    obs = {
        key: column
        for key, column in columns.items()
        if f"next/{key}" in columns and key.rpartition("/")[2] not in _NO_OBSERVATIONS
    }
    if not obs or "next/done" not in columns:
        raise InvalidInput(
            "this buffer takes transitions, which have ('next', 'done') and an observation both at "
            f"the root and under 'next'; got the keys {sorted(columns)}"
        )
    arrival: Arrays = {}
    for key, column in columns.items():
        if key in _SCALARS and column.shape[1:] in ((), (1,)):
            arrival[_SCALARS[key]] = column.reshape(-1)
        elif key.startswith("next/"):
            arrival[key[5:] if key[5:] in obs else key] = column
        elif key not in obs and key not in ("index", "priority_weight"):
            arrival[key if key.split("/")[0] == "action" else f"root/{key}"] = column
    done = columns["next/done"]
    arrival.setdefault("is_last", np.asarray(done.reshape(len(done), -1).all(1)))
    return obs, arrival


def _declarations(obs: Arrays, arrival: Arrays) -> dict[str, dict[str, Any]]:
    def role(name: str) -> str:
        return (
            "observation" if name in obs else "action" if "action" in name.split("/") else "extra"
        )

    return {
        n: {"dtype": str if c.dtype.hasobject else c.dtype, "shape": c.shape[1:], "role": role(n)}
        for n, c in arrival.items()
    }
