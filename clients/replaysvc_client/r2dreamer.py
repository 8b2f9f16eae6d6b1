"""A stand-in for the `Buffer` of NM512/r2dreamer."""

from __future__ import annotations

import os
from typing import Any

import torch
from tensordict import TensorDict

from replaysvc_client import Dataset
from replaysvc_client._adapters import (
    Adapter,
    Connection,
    Path,
    WholeBatches,
    cache_fields,
    tensor_fields,
)
from replaysvc_client._latents import LocalLatents
from replaysvc_client.torch import to_device

__all__ = ["Buffer"]

_LATENTS = ("stoch", "deter")
# A dataset has these as scalars, and r2dreamer with an axis of one.
_SCALARS = ("is_first", "is_last", "is_terminal", "reward")


class Buffer(Adapter):
    """Keeps each environment's rows as a chain, and draws windows that follow one across episodes.

    Args:
        config: r2dreamer's `config.buffer`.
        store: The server's URL, or a directory. By default `REPLAYSVC_STORE`.
        name: The dataset's name. By default a new one for each run.
        run: The other keywords that all adapters take.
    """

    _latents: LocalLatents | None = None

    def __init__(
        self, config: Any, store: Path | None = None, name: str | None = None, **run: Any
    ) -> None:
        self.device = torch.device(config.device)
        self.batch_size, self.batch_length = int(config.batch_size), int(config.batch_length)
        self._connection = Connection(
            "r2dreamer", config.max_size, {"aligned": "action"}, store=store, name=name, **run
        )

    def add_transition(self, data: TensorDict) -> None:
        """Add a row of each environment, with the action that was chosen at it."""
        columns = {key: value for key, value in data.items() if key != "episode"}

        def declare() -> None:
            shapes = {key: columns[key].shape[1:] for key in _LATENTS}
            self._connection.configure(fields=cache_fields(shapes))

        self._connection.writer(declare).add_batch(columns)
        self._connection.wrote(data.shape[0])

    def sample(self) -> tuple[TensorDict, torch.Tensor, tuple[torch.Tensor, ...]]:
        """Draw `[B, T]` rows with the actions that led to them.

        Returns:
            The rows, their step ids for `update`, and the latents of the row before each window.
                The rows have no latents of their own, since the learner computes those.
        """
        batch = self._connection.batch(None, self._open_stream)
        arrays = {
            key: array[..., None] if key in _SCALARS else array
            for key, array in batch.items()
            if not key.startswith("sample/")
        }
        rows = to_device(arrays | self._local().get(batch["sample/step_id"][:, 0]), self.device)
        initial = tuple(rows.pop(key) for key in _LATENTS)
        rows = {key: cells[:, 1:] for key, cells in rows.items()}
        data = TensorDict(rows, (self.batch_size, self.batch_length), self.device)
        return data, torch.as_tensor(batch["sample/step_id"][:, 1:]), initial

    def update(self, index: torch.Tensor, stoch: torch.Tensor, deter: torch.Tensor) -> None:
        """Keep new latents for the rows that `sample` gave, in a temporary file."""
        self._local().put(index, {"stoch": stoch, "deter": deter})

    def count(self) -> int:
        """The rows held, from which r2dreamer takes its first step.

        Raises:
            Conflict: They are an earlier run's, from which an untrained agent would count on.
        """
        self._connection.check_is_own()
        return self._connection.flushed().info().rows

    def state_dict(self) -> dict[str, Any]:
        """Store the newest latents, take a snapshot, and return its name."""
        self._write_back()
        return super().state_dict()

    def close(self) -> None:
        """End the running episodes, and store all that is queued, and the newest latents."""
        self._write_back()
        super().close()
        self._latents = None

    def _write_back(self) -> None:
        if self._latents:
            self._local().write_back()

    def _own_state(self) -> dict[str, Any]:
        return vars(self) | {"_latents": None}

    def _moved(self) -> None:
        self._latents = None

    def _local(self) -> LocalLatents:
        if not self._latents or self._latents.pid != os.getpid():
            fields = self._connection.flushed().info().fields
            self._latents = LocalLatents(
                self._connection.data, {key: fields[key] for key in _LATENTS}
            )
        return self._latents

    def _open_stream(self, data: Dataset) -> WholeBatches:
        fields = [name for name in tensor_fields(data) if name not in _LATENTS]
        options = self._connection.unblocked | {"mode": "chain", "context": 1, "ids": True}
        return WholeBatches(data, self.batch_size, self.batch_length, fields=fields, **options)
