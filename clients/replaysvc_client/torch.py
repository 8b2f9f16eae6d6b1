"""Batches and windows as torch tensors, and a module that normalises them."""

from __future__ import annotations

import atexit
import contextlib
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
from replaysvc_client._read.prefetch import end_prefetching
from replaysvc_client._read.stream import Stream
from replaysvc_client._threads import in_parallel, join_named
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
# A thread that has not ended after this long is waiting on a pipe or a socket, outside torch.
_EXIT_SECONDS = 2.0


@atexit.register
def _wait_for_threads_in_torch() -> None:
    """At exit Python ends daemon threads where they stand, and one in torch aborts the process."""
    if get_worker_info() is not None:
        # A DataLoader worker does not wait for the thread that sends its last batches.
        join_named("QueueFeederThread", _EXIT_SECONDS)
    if _StagingAssembler.used:
        # A stream's threads free the tensors of a cache on a device.
        end_prefetching(_EXIT_SECONDS)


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


def _indexed(device: torch.device) -> torch.device:
    """The device, with "cuda" replaced by this thread's current GPU: each thread has its own.

    Until CUDA has started no GPU has been chosen, and asking would start it, after which a forked
    process cannot use it. So "cuda" is then left as it is.
    """
    if device.type == "cuda" and device.index is None and torch.cuda.is_initialized():
        return torch.device("cuda", torch.cuda.current_device())
    return device


class _SideStream:
    """A CUDA stream whose copies run beside the caller's kernels. Elsewhere it does nothing."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._stream = device, None
        if device.type == "cuda":
            # torch lends out each priority's streams in turn, so one of the usual priority might
            # also be the one on which a caller computes or captures a graph.
            self._stream = torch.cuda.Stream(device, priority=-1)  # type: ignore[no-untyped-call]
            self.device = self._stream.device

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Queue the block's work on this stream."""
        if self._stream is None:
            yield
            return
        # Without the first, leaving the second opens a context on the thread's current GPU.
        with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
            yield

    def hand_over(self, batch: Batch) -> Batch:
        """Make tensors from this stream safe to use on the current one. The host does not wait."""
        if self._stream is not None:
            callers = torch.cuda.current_stream(self.device)
            callers.wait_stream(self._stream)
            for value in batch.values():
                if isinstance(value, torch.Tensor):
                    # Or a later batch could get its memory while the caller's kernels read it.
                    value.record_stream(callers)
        return batch


class BatchStream(IterableDataset[Batch]):
    """An endless stream of batches on `device`. `options` are those of `Dataset.stream`.

    Each DDP rank and DataLoader worker gets its own sequence, derived from the seed. Rank 0
    without workers gets exactly the batches of `data.stream(..., seed=seed)`. Iterating again
    goes on where the last loop stopped; with workers, each loop has sequences of its own, which
    the seed and the loop's number fix. Pixels stay uint8, and text stays an array of strings.

    With `cache_device`, the stream's decoded chunks are kept there, within `cache_bytes`, and
    batches are gathered there, so that a cached frame is copied to the device only once.

    On CUDA, a batch is ready for whatever is queued on the CUDA stream that was current when it
    was taken, and taking it does not wait for the GPU. "cuda" with no index means the current GPU
    of the thread that calls this constructor or, if CUDA has not started by then, of the one that
    takes the first batch. On MPS, float64 fields arrive as float32.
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
        self._device = _indexed(torch.device(device))
        self._cache_device = None if cache_device is None else _indexed(torch.device(cache_device))
        self._options = options
        # Opening a stream checks the options and picks a seed, and fetches nothing.
        with data.stream(batch_size, length, **options) as stream:
            self._state = stream.state_dict()
        self._stream: Stream | None = None
        self._delivery: _Delivery | None = None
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
        while True:
            batch = self._next()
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
        stream, self._stream, self._delivery = self._stream, None, None
        if stream is not None:
            stream.close()

    def __enter__(self) -> BatchStream:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker is outside the process group, so it is told its parent's rank.
        return self.__dict__ | {"_stream": None, "_delivery": None, "_rank": self._own_rank()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        # A copy that is not a worker's has counts of its own, which its workers must share in turn.
        _shared(self._epochs)

    def _next(self) -> Batch:
        if self._stream is None or self._delivery is None:
            delivery = _Delivery(self._device, self._cache_device)
            self._device, self._cache_device = delivery.device, delivery.cache_device
            stream = self._data.stream(*self._shape, **self._options)
            stream.load_state_dict(self._state | {"seed": self._own_seed()})
            if self._cache_device is not None:
                stream._assembler = _StagingAssembler(self._cache_device)
            self._stream, self._delivery = stream, delivery
        return self._delivery.deliver(next(self._stream))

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
        self.mean.copy_(_tensor(statistics.mean, self.mean.device))
        self.std.copy_(_tensor(std, self.std.device))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Normalise values whose last axes have the field's shape."""
        return (x - self.mean) / self.std

    def inverse(self, x: torch.Tensor) -> torch.Tensor:
        """Turn normalised values back into the field's own units."""
        return x * self.std + self.mean


@dataclasses.dataclass
class _DeviceChunk:
    """A cached chunk's decoded bytes on a device. Only the stream that made them may use them."""

    tensor: torch.Tensor
    side: _SideStream

    def __getitem__(self, span: slice) -> Array:
        """Some bytes on the host, for a mixture in which another source has the field as rows."""
        with self.side.current():
            return self.tensor[span].cpu().numpy()


@dataclasses.dataclass
class _Staged:
    """One large field of one batch, with whatever the device lacks of it in one host array."""

    gather: Gather
    on_device: dict[int, _DeviceChunk]
    # First the whole chunks that are to be cached, and then the rows that are in no cached chunk.
    host: Array
    # The sizes in bytes of those chunks, by key, and of those stretches of rows.
    chunk_sizes: dict[int, int]
    row_sizes: list[int]

    def join(self, side: _SideStream) -> torch.Tensor:
        """Copy to the device once, cache the new chunks there, and put the field together."""
        gather, row_bytes = self.gather, self.gather.row_bytes
        sizes = [*self.chunk_sizes.values(), *self.row_sizes]
        arrived = iter(_tensor(self.host, side.device).split_with_sizes(sizes) if sizes else ())
        cached = dict(self.on_device)
        for key in self.chunk_sizes:
            chunk, decoded = gather.chunks[key], next(arrived)
            # An earlier batch may have brought it since this one was staged.
            if not isinstance(content := chunk.content, _DeviceChunk):
                # A copy, since a view would keep all that came with it alive.
                content = chunk.content = _DeviceChunk(decoded.clone(), side)
            cached[key] = content
        pieces = [
            cached[key].tensor[first * row_bytes : (first + rows) * row_bytes]
            if key in cached
            else next(arrived)
            for key, first, rows in gather.copies.tolist()
        ]
        return torch.cat(pieces).view(getattr(torch, gather.dtype.name)).reshape(gather.shape)


class _StagingAssembler(Assembler):
    """Decodes what a cache on a device lacks of each large field. It never calls the device."""

    # Whether this process has made one.
    used = False

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        _StagingAssembler.used = True
        self._device = device

    def _gather(self, gather: Gather) -> Any:
        if _is_too_wide(gather.dtype, self._device):
            # It is cached and put together on the host, and narrowed on its way over.
            return super()._gather(gather)
        copies, chunks = gather.copies.tolist(), gather.chunks
        # Each content is read once, since another thread may replace it at any moment.
        cached = {
            k: chunks[k].content for k, _, _ in copies if k != ZEROS and chunks[k].keep_decoded
        }
        on_device = {key: own for key, own in cached.items() if isinstance(own, _DeviceChunk)}
        chunk_sizes = {
            key: chunks[key].codec.decoded_size(own) if type(own) is bytes else len(own)
            for key, own in cached.items()
            if key not in on_device
        }
        others = [copy for copy in copies if copy[0] not in cached]
        row_sizes = [rows * gather.row_bytes for _, _, rows in others]
        host, start = self._pool.lease(sum(chunk_sizes.values()) + sum(row_sizes)), 0
        for key, size in chunk_sizes.items():
            if type(cached[key]) is bytes:
                chunks[key].codec.decode_into(cached[key], host[start : start + size].data)
            else:
                # A mixture has decoded it on the host already.
                host[start : start + size] = cached[key]
            start += size
        self._fill(host[start:], gather, others)
        return _Staged(gather, on_device, host, chunk_sizes, row_sizes)


class _Delivery:
    """Takes one stream's batches to a device, with at most one copy from the host for each field.

    This runs on the caller's thread, and the stream's own threads only decode. So they depend on
    no current device, and cannot disturb the capture of a CUDA graph.
    """

    def __init__(self, device: torch.device, cache_device: torch.device | None) -> None:
        self._side = _SideStream(device)
        # Cached chunks are made, read and freed in this one stream's order, so need no events.
        self._cache_side = self._side
        if cache_device is not None and cache_device != device:
            self._cache_side = _SideStream(cache_device)
        self.device = self._side.device
        self.cache_device = None if cache_device is None else self._cache_side.device

    def deliver(self, assembled: Mapping[str, Any]) -> Batch:
        """The batch on the device, in memory that no later batch or cached chunk shares."""
        side, cache_side = self._side, self._cache_side
        arrays = {name: a for name, a in assembled.items() if not isinstance(a, _Staged)}
        joined = {}
        if staged := [name for name in assembled if name not in arrays]:
            with cache_side.current():
                joined = {name: assembled[name].join(cache_side) for name in staged}
            cache_side.hand_over(joined)
        if cache_side.device.type == "cpu":
            arrays |= {name: joined.pop(name).numpy() for name in staged}
        with side.current():
            batch = _to_device(arrays, self.device)
        side.hand_over(batch)
        # Between two GPUs, torch orders a copy after the work of both of their current streams.
        batch |= {name: tensor.to(self.device) for name, tensor in joined.items()}
        return {name: batch[name] for name in assembled}
