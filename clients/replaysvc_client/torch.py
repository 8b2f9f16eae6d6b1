"""Batches as torch tensors."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator, Mapping
from typing import Any

from ._dataset import Dataset
from ._stream import Stream

try:
    import torch
    from torch.utils.data import IterableDataset, get_worker_info
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("replaysvc_client.torch needs torch: pip install torch") from error

__all__ = ["BatchStream"]

Batch = dict[str, torch.Tensor]


class BatchStream(IterableDataset[Batch]):
    """An endless stream of batches on `device`. `options` are those of `Dataset.stream`.

    Each DDP rank and DataLoader worker gets its own sequence, derived from the seed. Rank 0
    without workers gets exactly the batches of `data.stream(..., seed=seed)`. Iterating again
    goes on where the last loop stopped. Pixels stay uint8.
    """

    def __init__(
        self,
        data: Dataset,
        batch_size: int,
        length: int,
        *,
        device: str | torch.device = "cpu",
        **options: Any,
    ) -> None:
        self._data = data
        self._shape = (batch_size, length)
        self._device = torch.device(device)
        self._options = options
        # Opening a stream checks the options and picks a seed, and fetches nothing.
        with data.stream(batch_size, length, **options) as stream:
            self._state = stream.state_dict()
        self._stream: Stream | None = None
        self._rank: int | None = None

    def __iter__(self) -> Iterator[Batch]:
        if get_worker_info() is not None:
            self._stream = None
        on_cuda = self._device.type == "cuda"
        side = torch.cuda.Stream(self._device) if on_cuda else None  # type: ignore[no-untyped-call]
        while True:
            batch = self._next(side)
            self._state["index"] += 1
            yield batch

    def state_dict(self) -> dict[str, int]:
        """The position after the last batch handed out. It is the same on every rank."""
        return dict(self._state)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        with self._data.stream(*self._shape) as stream:
            stream.load_state_dict(state)
            self._state = stream.state_dict()
        self.close()

    def close(self) -> None:
        """Stop fetching. Iterating again starts anew from the same position."""
        if self._stream is not None:
            self._stream.close()
        self._stream = None

    def __enter__(self) -> BatchStream:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker is outside the process group, so it is told its parent's rank.
        return self.__dict__ | {"_stream": None, "_rank": self._own_rank()}

    def _next(self, side: torch.cuda.Stream | None) -> Batch:
        if self._stream is None:
            position: dict[str, Any] = {"seed": self._own_seed(), "index": self._state["index"]}
            self._stream = self._data.stream(*self._shape, **self._options | position)
        batch = {name: torch.from_numpy(array) for name, array in next(self._stream).items()}
        if side is None:
            return {name: tensor.to(self._device) for name, tensor in batch.items()}
        # The copy runs beside the kernels that the last step has queued. torch's pinned
        # allocator does not hand a block out again until its copy has finished.
        with torch.cuda.stream(side):
            batch = {
                k: v.pin_memory().to(self._device, non_blocking=True) for k, v in batch.items()
            }
        main = torch.cuda.current_stream(self._device)
        main.wait_stream(side)
        for tensor in batch.values():
            tensor.record_stream(main)
        return batch

    def _own_rank(self) -> int:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            return torch.distributed.get_rank()
        return int(os.environ.get("RANK", 0)) if self._rank is None else self._rank

    def _own_seed(self) -> int:
        worker = get_worker_info()
        identity = (self._own_rank(), worker.id if worker else 0)
        if identity == (0, 0):
            return self._state["seed"]
        digest = hashlib.blake2b(repr((self._state["seed"], identity)).encode(), digest_size=8)
        return int.from_bytes(digest.digest(), "little")
