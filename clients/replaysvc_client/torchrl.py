"""A stand-in for TorchRL's `TensorDictReplayBuffer`."""

from __future__ import annotations

import collections
import contextlib
import json
import pathlib
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase

from replaysvc_client import Dataset, Field, InvalidInput, NotFound
from replaysvc_client._adapters import (
    Arrays,
    Connection,
    Path,
    WholeBatches,
    differ,
    new_name,
    tensor_fields,
    write_transitions,
)

__all__ = ["ReplayBuffer"]

# The keys that have a field of the same meaning, which lacks their last axis of one.
_SCALARS = {"next/reward": "reward", "next/done": "is_last", "next/terminated": "is_terminal"}
_KEYS = {field: key for key, field in _SCALARS.items()}
_NO_OBSERVATIONS = ("done", "terminated", "truncated", "reward", "action")
# At least this many trajectories are kept running. Past that, those heard of longest ago are ended.
_RUNNING = 1024
_EPSILON = 1e-8


class ReplayBuffer:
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
        priority_key: The key that `update_tensordict_priority` reads.
        token: As for `connect`. By default `REPLAYSVC_TOKEN`.
        retry_seconds: As for `connect`.
        address_file: As for `connect`.
        ca_file: As for `connect`. By default `REPLAYSVC_CA_FILE`.

    Attributes:
        name: The dataset's name.
    """

    # A collector with several processes asks for these. If it found no storage that is initialised,
    # it would add a made-up batch and then empty the buffer.
    shared = True
    _storage = types.SimpleNamespace(initialized=True)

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
        priority_key: str = "td_error",
        token: str | None = None,
        retry_seconds: float | None = 60,
        address_file: Path | None = None,
        ca_file: Path | None = None,
    ) -> None:
        self.name, self.batch_size, self.beta = name or new_name("torchrl"), batch_size, beta
        self._slice_len, self._priority_key = slice_len, priority_key
        self._selector = {"select": "priority", "priority_exponent": alpha} if prioritized else {}
        address = store, self.name, token, retry_seconds, address_file, ca_file
        self._connection = Connection(*address, max_steps=int(max_size), erase="rows")
        self._transforms: list[Any] = []
        self._fields: dict[str, Field] = {}
        # Each running trajectory's last observation, as bytes.
        self._last: collections.OrderedDict[int, bytes] = collections.OrderedDict()

    def __len__(self) -> int:
        return self._connection.flushed().info().steps

    @property
    def write_count(self) -> int:
        """All transitions that the dataset has been given, erased or not."""
        return self._connection.flushed().info().total_steps

    def add(self, data: TensorDictBase) -> None:
        """Add one transition, or one of each environment."""
        self.extend(data.unsqueeze(-1))

    def extend(self, data: TensorDictBase) -> None:
        """Add transitions whose last axis is time. They are on disk when it returns."""
        for transform in reversed(self._transforms):
            data = transform.inv(data) if hasattr(transform, "inv") else data
        lanes = np.arange(data.numel()) // max(1, data.shape[-1])
        columns = {
            key: v.detach().cpu().numpy() for key, v in data.reshape(-1).flatten_keys("/").items()
        }
        lanes = columns.get("collector/traj_ids", lanes)
        (order,) = columns.pop("collector/mask", np.ones(len(lanes), bool)).nonzero()
        if not len(order):
            return
        order = order[lanes[order].argsort(kind="stable")]
        obs, arrival = _fields({key: column[order] for key, column in columns.items()})
        if not self._connection.has_writer:
            self._last.clear()
            self._connection.declare(_declarations(obs, arrival))
        lanes, writer = lanes[order], self._connection.writer
        starts, ranks = (
            self._starts(lanes, obs, arrival),
            np.arange(len(lanes)) - lanes.searchsorted(lanes),
        )
        for members in np.split(ranks.argsort(kind="stable"), np.bincount(ranks).cumsum()[:-1]):
            before, after = ({k: v[members] for k, v in part.items()} for part in (obs, arrival))
            write_transitions(writer, lanes[members].tolist(), starts[members], before, after)
        while len(self._last) > max(_RUNNING, 4 * int(np.count_nonzero(ranks == 0))):
            writer.end_episode(self._last.popitem(last=False)[0])
        # The learner may be another process, which takes this call's return for the rows' arrival.
        writer.flush()
        self._connection.wrote(len(lanes))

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
        self._fields = tensor_fields(data)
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
        steps, values = torch.as_tensor(index).reshape(-1), torch.as_tensor(priority).detach()
        if self._selector:
            values = (
                values.reshape(len(steps), -1).amax(1) if values.numel() > 1 else values.reshape(())
            )
            self._connection.data.update(steps, priority=values + _EPSILON)

    def update_tensordict_priority(self, data: TensorDictBase) -> None:
        """Set the priorities of a sample from the errors that the loss has written into it."""
        if self._selector:
            self.update_priority(data["index"], data[self._priority_key])

    def append_transform(self, transform: Any) -> ReplayBuffer:
        """Apply a transform to each sample, and its inverse, if any, to all that is added."""
        self._transforms.append(transform)
        return self

    def empty(self) -> None:
        """Delete the dataset."""
        self._connection.clear()

    def share(self, shared: bool = True) -> ReplayBuffer:
        """Does nothing: any process can use the dataset."""
        return self

    def state_dict(self) -> dict[str, Any]:
        """The dataset's name, once all that is queued is on disk."""
        return {"name": self._connection.flushed().name}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on with the dataset that the state names, as it is now."""
        self._connection.close()
        self.name = self._connection.name = state_dict["name"]

    def dumps(self, path: Path) -> None:
        """Save `state_dict` in this folder."""
        pathlib.Path(path).mkdir(parents=True, exist_ok=True)
        pathlib.Path(path, "replaysvc.json").write_text(json.dumps(self.state_dict()), "utf-8")

    def loads(self, path: Path) -> None:
        """Load what `dumps` has saved."""
        self.load_state_dict(json.loads(pathlib.Path(path, "replaysvc.json").read_text("utf-8")))

    def close(self) -> None:
        """End the running episodes, and store all that is queued."""
        self._connection.close()

    def _starts(self, lanes: Any, obs: Arrays, arrival: Arrays) -> Any:
        """Whether each transition does not go on from the one before it in its trajectory."""
        ended, starts = arrival["is_last"], np.ones(len(lanes), bool)
        if len(lanes) > 1:
            pairs = {key: arrival[key][:-1] for key in obs}, {key: obs[key][1:] for key in obs}
            starts[1:] = ended[:-1] | differ(*pairs)
        keys, firsts, counts = np.unique(lanes, return_index=True, return_counts=True)
        for lane, first, last in zip(keys.tolist(), firsts, firsts + counts - 1, strict=True):
            seen = b"".join(obs[key][first].tobytes() for key in sorted(obs))
            starts[first] = self._last.pop(lane, None) != seen
            if not ended[last]:
                self._last[lane] = b"".join(arrival[key][last].tobytes() for key in sorted(obs))
        return starts

    def _open_stream(self, data: Dataset, sequences: int) -> WholeBatches:
        length = (self._slice_len or 1) + 1
        options: dict[str, Any] = self._connection.unblocked | {"mode": "within", "ids": True}
        # The fields are known once there is something to draw.
        data.sample(1, length, fields=[], **options)
        self._fields = tensor_fields(data)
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
        flat = {
            k: torch.from_numpy(np.array(v).reshape(-1, *v.shape[2:])) for k, v in values.items()
        }
        return TensorDict(flat, len(flat["index"])).unflatten_keys("/")

    def _transformed(self, data: TensorDictBase) -> TensorDictBase:
        for transform in self._transforms:
            data = transform(data)
        return data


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
        n: {"dtype": c.dtype, "shape": c.shape[1:], "role": role(n)} for n, c in arrival.items()
    }
