"""A stand-in for the `Buffer` of nicklashansen/tdmpc2."""

from __future__ import annotations

import hashlib
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from replaysvc_client import Dataset
from replaysvc_client._adapters import (
    Adapter,
    Arrays,
    Connection,
    Path,
    WholeBatches,
    tensor_fields,
)
from replaysvc_client.torch import to_device
from replaysvc_core.arrays import raw_bytes, to_array

__all__ = ["Buffer"]

# TD-MPC2 fills these with NaN in row 0, where nothing has led to the observation.
_ARRIVAL = {"action": "action", "reward": "reward", "terminated": "is_terminal"}
_EPISODES_AT_ONCE = 4096


class Buffer(Adapter):
    """Keeps whole episodes, and draws windows of `horizon + 1` rows from inside them.

    Args:
        cfg: TD-MPC2's config.
        store: The server's URL, or a directory. By default `REPLAYSVC_STORE`.
        name: The dataset's name. By default a new one for each run.
        device: Where batches arrive. By default the first GPU, if there is one.
        run: The other keywords that all adapters take.
    """

    def __init__(
        self,
        cfg: Any,
        store: Path | None = None,
        name: str | None = None,
        *,
        device: str | torch.device | None = None,
        **run: Any,
    ) -> None:
        self.cfg = cfg
        self._device = torch.device(device or ("cuda:0" if torch.cuda.is_available() else "cpu"))
        self._capacity = int(min(cfg.buffer_size, cfg.steps))
        self._connection = Connection("tdmpc2", self._capacity, store=store, name=name, **run)

    @property
    def capacity(self) -> int:
        """The step budget."""
        return self._capacity

    @property
    def num_eps(self) -> int:
        """The number of episodes that the dataset has been given."""
        return self._connection.data.info().total_episodes

    def add(self, td: TensorDict) -> int:
        """Store one episode of shape `[T + 1]`, and return `num_eps`."""
        self._writable().add_episode({k: v[0] for k, v in _columns(td[None]).items()})
        self._connection.wrote(len(td))
        return self.num_eps

    def load(self, td: TensorDict) -> int:
        """Store episodes of shape `[N, T + 1]`, and return `num_eps`.

        Those that an earlier call has stored, in this run or another, are passed over.
        """
        for start in range(0, len(td), _EPISODES_AT_ONCE):
            columns = _columns(td[start : start + _EPISODES_AT_ONCE])
            digest, about = _digest(columns), self._connection.data.info().about
            if digest in (done := about.get("loads", [])):
                continue
            data = self._writable()
            if cut_short := about.get("loading"):
                for episode in list(data.episodes(tags=cut_short)):
                    data.delete_episode(episode.id)
            self._connection.note(loading=digest)
            with data.writer(tags=[digest]) as writer:
                for row in range(td.shape[1]):
                    writer.add_batch({key: column[:, row] for key, column in columns.items()})
            self._connection.note(loading=None, loads=[*done, digest])
            self._connection.wrote(columns["reward"].size)
        return self.num_eps

    def sample(self) -> tuple[Any, torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor | None]:
        """Draw obs `[H + 1, B, ...]`; action, reward and terminated `[H, B, ...]`; task `[B]`."""
        tensors = to_device(self._connection.batch(None, self._open_stream), self._device)
        batch = {key: tensor.transpose(0, 1).contiguous() for key, tensor in tensors.items()}
        reward = batch["reward"].unsqueeze(-1)
        terminated = batch.get("is_terminal", torch.zeros_like(batch["reward"]))
        parts = {key[4:]: value for key, value in batch.items() if key.startswith("obs/")}
        obs = (
            TensorDict(parts, batch["is_first"].shape).unflatten_keys("/")
            if parts
            else batch["obs"]
        )
        task = batch["task"][0] if "task" in batch else None
        return obs, batch["action"], reward, terminated.unsqueeze(-1).to(reward.dtype), task

    def _writable(self) -> Dataset:
        """Opening the writer claims the dataset, and gives it the budget."""
        self._connection.writer()
        return self._connection.data

    def _open_stream(self, data: Dataset) -> WholeBatches:
        fields, length = tensor_fields(data), self.cfg.horizon + 1
        cells = {key: range(1, length) for key in _ARRIVAL.values()} | {"task": range(1)}
        offsets = {key: places for key, places in cells.items() if key in fields}
        names = [*offsets, *(key for key in fields if key.split("/")[0] == "obs")]
        options: dict[str, Any] = self._connection.unblocked | {
            "mode": "within",
            "prefetch": self._connection.prefetch,
        }
        return WholeBatches(
            data, self.cfg.batch_size, length, fields=names, offsets=offsets, **options
        )


def _digest(columns: Arrays) -> str:
    digest = hashlib.blake2b(digest_size=8)
    for name, column in sorted(columns.items()):
        digest.update(repr((name, column.shape)).encode())
        digest.update(raw_bytes(column))
    return f"load-{digest.hexdigest()}"


def _columns(td: TensorDict) -> Arrays:
    """The fields of `[N, T + 1]` episodes, as a dataset has them."""
    given = td.exclude("episode").flatten_keys("/")
    columns = {key: to_array(key, value)[0] for key, value in given.items()}
    for key in _ARRIVAL.keys() & columns.keys():
        column = columns.pop(key).copy()
        column[:, 0] = 0
        columns[_ARRIVAL[key]] = column.astype(np.bool_) if key == "terminated" else column
    return columns
