"""Batches and windows as torch tensors, and a module that normalises them."""

from __future__ import annotations

import dataclasses
import hashlib
import logging
import operator
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from replaysvc_client._core.arrays import Array
from replaysvc_client._core.assemble import Assembler, Gather
from replaysvc_client._core.batches import ZEROS, BatchRequest
from replaysvc_client._core.checks import brief, check_count
from replaysvc_client._core.info import FieldStatistics
from replaysvc_client._core.options import (
    FilterKeywords,
    PassKeywords,
    options_without_draws,
)
from replaysvc_client._dataset import Dataset, Source
from replaysvc_client._read.stream import Stream
from replaysvc_client._threads import in_parallel
from replaysvc_client.errors import InvalidInput

try:
    import torch
    from torch.utils.data import IterableDataset, default_collate, get_worker_info
    from torch.utils.data._utils.collate import default_collate_fn_map
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("replaysvc_client.torch needs torch: pip install torch") from error

__all__ = ["BatchStream", "Normalizer", "Windows"]

log = logging.getLogger("replaysvc")

# Tensors, except that text stays a numpy array of strings.
Batch = dict[str, Any]
_MAX_WORKERS = 1024
_WITHOUT_FLOAT64 = {"mps"}


def _to_device(arrays: Mapping[str, Array], device: torch.device) -> Batch:
    """The arrays as tensors on `device`. Text is passed on, and float64 is float32 on MPS.

    On CUDA the copies are queued on the current stream and not waited for, and the arrays may be
    changed as soon as this returns. On the CPU a tensor may share its array's memory.
    """
    return {
        name: array if array.dtype.kind in "OSU" else _tensor(array, device)
        for name, array in arrays.items()
    }


def _tensor(array: Array, device: torch.device) -> torch.Tensor:
    if device.type == "cuda":
        dtype = getattr(torch, array.dtype.name)
        # torch does not hand out this pinned memory again until the copy from it has finished.
        pinned = torch.empty(array.shape, dtype=dtype, device="cpu", pin_memory=True)
        np.copyto(pinned.numpy(), array)
        return pinned.to(device, non_blocking=True)
    narrowed = np.float32 if _is_too_wide(array.dtype, device) else None
    # torch takes neither a read-only array nor one that runs backwards.
    return torch.from_numpy(np.require(array, narrowed, ["C", "W"])).to(device)


def _is_too_wide(dtype: np.dtype[Any], device: torch.device) -> bool:
    return dtype == np.float64 and device.type in _WITHOUT_FLOAT64


class BatchStream(IterableDataset[Batch]):
    """An endless stream of batches on `device`. `options` are those of `Dataset.stream`.

    Each DDP rank and DataLoader worker gets its own sequence, derived from the seed. Rank 0
    without workers gets exactly the batches of `data.stream(..., seed=seed)`. Iterating again
    goes on where the last loop stopped; with workers, each loop has sequences of its own, which
    the seed and the loop's number fix. Pixels stay uint8, and text stays an array of strings.

    With `cache_device`, the stream's decoded chunks are kept there, within `cache_bytes`, and
    batches are gathered there, so that a cached frame is copied to the device only once.
    """

    def __init__(
        self,
        data: Source,
        batch_size: int,
        length: int,
        *,
        device: str | torch.device = "cpu",
        cache_device: str | torch.device | None = None,
        **options: Any,
    ) -> None:
        self._data = data
        self._shape = (batch_size, length)
        self._device = torch.device(device)
        self._cache_device = None if cache_device is None else torch.device(cache_device)
        self._options = options
        # Opening a stream checks the options and picks a seed, and fetches nothing.
        with data.stream(batch_size, length, **options) as stream:
            self._state = stream.state_dict()
        self._stream: Stream | None = None
        self._rank: int | None = None
        # How many loops each DataLoader worker has begun, in memory that all of them share.
        self._epochs = _shared(torch.zeros(_MAX_WORKERS, dtype=torch.int64))
        self._epoch, self._in_worker = 0, False

    def __iter__(self) -> Iterator[Batch]:
        if (worker := get_worker_info()) is not None:
            # A loop's workers are copies, and this count is all that reaches the next loop's.
            self._epoch = int(self._epochs[worker.id % _MAX_WORKERS])
            self._epochs[worker.id % _MAX_WORKERS] += 1
            if self._in_worker:
                self.close()
            self._stream, self._in_worker = None, True
        elif self._stream and self._stream.state_dict()["index"] != self._state["index"]:
            # Ctrl-C came between taking a batch and handing it out.
            self.close()
        return self._batches()

    def _batches(self) -> Iterator[Batch]:
        on_cuda = self._device.type == "cuda"
        side = torch.cuda.Stream(self._device) if on_cuda else None  # type: ignore[no-untyped-call]
        while True:
            batch = self._next(side)
            assert self._stream is not None
            if not self._in_worker:
                self._state = self._stream.state_dict() | {"seed": self._state["seed"]}
            yield batch

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch handed out. It is the same on every rank."""
        epoch = int(self._epochs[0])
        return self._state | ({"epoch": epoch} if epoch else {})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a position that `state_dict` gave, on any rank."""
        with self._data.stream(*self._shape, **self._options) as stream:
            stream.load_state_dict(state)
            epoch = check_count(state.get("epoch", 0), "a stream's epoch")
            self.close()
            self._state = stream.state_dict()
        self._epochs.fill_(epoch)

    def close(self) -> None:
        """Stop fetching. Iterating again starts anew from the same position."""
        stream, self._stream = self._stream, None
        if stream is not None:
            stream.close()

    def __enter__(self) -> BatchStream:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker is outside the process group, so it is told its parent's rank.
        return self.__dict__ | {"_stream": None, "_rank": self._own_rank()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        # A copy that is not a worker's has counts of its own, which its workers must share in turn.
        _shared(self._epochs)

    def _next(self, side: torch.cuda.Stream | None) -> Batch:
        if self._stream is None:
            stream = self._data.stream(*self._shape, **self._options)
            stream.load_state_dict(self._state | {"seed": self._own_seed()})
            if self._cache_device is not None:
                stream._assembler = _DeviceAssembler(self._cache_device)
            self._stream = stream
        arrays = next(self._stream)
        batch = {name: torch.as_tensor(a) for name, a in arrays.items() if a.dtype != object}
        if side is None:
            return arrays | {name: tensor.to(self._device) for name, tensor in batch.items()}
        main = torch.cuda.current_stream(self._device)
        for name, tensor in batch.items():
            if tensor.is_cuda:
                # An assembler's thread gathered it on its device's default stream.
                main.wait_stream(torch.cuda.default_stream(tensor.device))
                batch[name] = tensor.to(self._device)
            else:
                # The copy runs beside the kernels that the last step has queued. torch's pinned
                # allocator does not hand a block out again until its copy has finished.
                with torch.cuda.stream(side):
                    batch[name] = tensor.pin_memory().to(self._device, non_blocking=True)
            batch[name].record_stream(main)
        main.wait_stream(side)
        return arrays | batch

    def _own_rank(self) -> int:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            return torch.distributed.get_rank()
        return int(os.environ.get("RANK", 0)) if self._rank is None else self._rank

    def _own_seed(self) -> int:
        worker = get_worker_info()
        identity: tuple[int, ...] = (self._own_rank(), worker.id if worker else 0)
        identity += (self._epoch,) if self._epoch else ()
        if identity == (0, 0):
            return int(self._state["seed"])
        digest = hashlib.blake2b(repr((self._state["seed"], identity)).encode(), digest_size=8)
        return int.from_bytes(digest.digest(), "little")


def _shared(tensor: torch.Tensor) -> torch.Tensor:
    tensor.share_memory_()  # type: ignore[no-untyped-call]
    return tensor


class _Window(dict[str, Any]):
    """An item that knows the batch it is cut from, so that collating need not copy it again."""

    # For each tensor field: the batch's tensor, and the rows that its items were given.
    source: dict[str, tuple[torch.Tensor, tuple[torch.Tensor, ...]]]

    @classmethod
    def split(cls, batch: Mapping[str, Array]) -> list[Batch]:
        tensors = {name: torch.as_tensor(a) for name, a in batch.items() if not a.dtype.hasobject}
        source = {name: (whole, whole.unbind()) for name, whole in tensors.items()}
        # DataLoader's own collate function refuses an array of objects, and takes a list.
        columns = [source[name][1] if name in source else a.tolist() for name, a in batch.items()]
        items = [cls(zip(batch, own, strict=True)) for own in zip(*columns, strict=True)]
        for item in items:
            item.source = source
        return [*items]

    @staticmethod
    def collate(items: Sequence[_Window], **_: Any) -> Batch:
        """Whatever a caller has replaced, reshaped, added or reordered is collated as usual."""

        def column(name: str) -> Any:
            given = [item[name] for item in items]
            whole, rows = items[0].source.get(name, (None, ()))
            same = len(given) == len(rows) and all(map(operator.is_, given, rows))
            if (
                whole is not None
                and same
                and {row.stride() for row in rows} == {whole.stride()[1:]}
            ):
                return whole
            return default_collate(given)

        return {name: column(name) for name in items[0]}

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


default_collate_fn_map[_Window] = _Window.collate


class Windows(torch.utils.data.Dataset[Batch]):
    """The window at every start that a dataset holds now, as a map-style dataset for epochs.

    An item is a dict of `[T, ...]` tensors, as `Dataset.read` gives them, with `sample/mask`. A
    `DataLoader` makes one request for each batch. A window that has been erased since is masked
    out, so give it a snapshot if the dataset is being written to.

    Args:
        data: The dataset.
        length: The number of rows from each start on.
        mode: With "pad", every row but an episode's last is a start. With "within", every row is
            that has `length` rows of its episode from there on.
        options: Those of `Dataset.read`, and the filters of `Dataset.sample`.
    """

    def __init__(self, data: Dataset, length: int, *, mode: str = "pad", **options: Any) -> None:
        if not isinstance(data, Dataset):
            raise InvalidInput(f"Windows takes one dataset, got {brief(data)}: use ConcatDataset")
        if mode not in ("pad", "within"):
            raise InvalidInput(f"mode must be 'pad' or 'within', got {brief(mode)}")
        checked = options_without_draws("Windows", PassKeywords, 1, length, options)
        self._data, self._options = data, checked
        # Kept between batches, since fresh memory costs as much as decoding JPEG into it.
        self._assembler = Assembler(in_parallel)
        filters = {key: options[key] for key in FilterKeywords.__annotations__ if key in options}
        filters["tags"] = checked.tags
        found = [(episode.step_id, episode.rows) for episode in data.episodes(**filters)]
        steps, rows = np.array(found, np.int64).reshape(-1, 2).T
        starts = np.maximum(rows - (1 if mode == "pad" else length - 1), 0)
        # An episode has the items before its end, and an item's step id is its number plus a shift.
        self._ends = starts.cumsum()
        self._shifts = steps - (self._ends - starts)
        self._warned = False

    def __len__(self) -> int:
        return int(self._ends[-1]) if len(self._ends) else 0

    def __getitem__(self, index: int) -> Batch:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Batch]:
        """Several items, read in one request."""
        numbers = np.array(list(map(operator.index, indices)), np.int64)
        for outside in numbers[(numbers < -len(self)) | (numbers >= len(self))]:
            raise IndexError(f"there is no window {outside} among {len(self)}")
        numbers[numbers < 0] += len(self)
        steps = numbers + self._shifts[self._ends.searchsorted(numbers, "right")]
        if not len(steps):
            return []
        request = BatchRequest(
            dataclasses.replace(self._options, batch_size=len(steps)), at=steps.tolist()
        )
        batch = self._data._one_batch(request, None, self._assembler)
        if not (batch.pop("sample/lengths").all() or self._warned):
            self._warned = True
            log.warning("%r has erased some of these windows, which are masked out", self._data)
        return _Window.split(batch)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_assembler": Assembler(in_parallel)}


class Normalizer(torch.nn.Module):
    """`(x - mean) / std` for one field, from its entry in `Dataset.statistics()`.

    The statistics are buffers, so they move and are saved with the module, and change only in
    `update`. An element that deviates by less than `min_std` is centred but not scaled.
    """

    mean: torch.Tensor
    std: torch.Tensor

    def __init__(self, statistics: FieldStatistics, min_std: float = 1e-6) -> None:
        super().__init__()
        self._min_std = min_std
        for name in ("mean", "std"):
            self.register_buffer(name, torch.zeros(statistics.mean.shape, dtype=torch.float32))
        self.update(statistics)

    def update(self, statistics: FieldStatistics) -> None:
        """Take newer statistics of the same field."""
        if statistics.mean.shape != self.mean.shape:
            raise InvalidInput(
                f"these statistics have shape {list(statistics.mean.shape)}, "
                f"and this Normalizer {list(self.mean.shape)}"
            )
        std = np.where(statistics.std < self._min_std, 1, statistics.std)
        self.mean.copy_(torch.as_tensor(statistics.mean))
        self.std.copy_(torch.as_tensor(std))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Normalise values whose last axes have the field's shape."""
        return (x - self.mean) / self.std

    def inverse(self, x: torch.Tensor) -> torch.Tensor:
        """Turn normalised values back into the field's own units."""
        return x * self.std + self.mean


class _DeviceAssembler(Assembler):
    """Keeps decoded chunks as tensors, and joins a batch from them in one operation."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def _keep(self, decoded: Array) -> torch.Tensor:
        return torch.from_numpy(decoded).to(self._device)

    def _gather(self, gather: Gather) -> torch.Tensor:
        row_bytes, copies = gather.row_bytes, gather.copies.tolist()
        kept = [key != ZEROS and gather.chunks[key].keep_decoded for key, _, _ in copies]
        # The rows that are not kept there are decoded here, and go over in one copy.
        others = [copy for copy, there in zip(copies, kept, strict=True) if not there]
        sizes = [rows * row_bytes for _, _, rows in others]
        staged = np.empty(sum(sizes), np.uint8)
        self._fill(staged, gather, others)
        fresh = iter(self._keep(staged).split_with_sizes(sizes))
        pieces = [
            self._decoded(gather.chunks[key])[first * row_bytes : (first + rows) * row_bytes]
            if there
            else next(fresh)
            for (key, first, rows), there in zip(copies, kept, strict=True)
        ]
        return torch.cat(pieces).view(getattr(torch, gather.dtype.name)).reshape(gather.shape)
