"""Batches and windows as torch tensors, and a module that normalises them."""

from __future__ import annotations

import atexit
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from replaysvc_client._read.prefetch import end_prefetching
from replaysvc_client._read.ranks import own_rank
from replaysvc_client._read.stream import Position, Stream
from replaysvc_client._sampleable import Sampleable
from replaysvc_client.transitions import TransitionKeywords, stream_transitions
from replaysvc_core.checks import check_count
from replaysvc_core.narrowing import reusable
from replaysvc_core.options import StreamKeywords, listing_options
from replaysvc_core.threads import join_named

try:
    import torch
    from torch.utils.data import IterableDataset, get_worker_info
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("replaysvc_client.torch needs torch: pip install torch") from error

from replaysvc_client.torch._delivery import Delivery, StagingAssembler
from replaysvc_client.torch._devices import (
    Batch,
    bfloat16_fields,
    indexed,
    to_device,
    to_tensor,
    with_bfloat16,
)
from replaysvc_client.torch._normalizer import Normalizer
from replaysvc_client.torch._windows import Windows

if TYPE_CHECKING:
    from typing import Unpack

__all__ = ["BatchStream", "Normalizer", "TransitionStream", "Windows", "to_device", "to_tensor"]

_Self = TypeVar("_Self")
_MAX_WORKERS = 1024
# A thread that has not ended after this long is waiting on a pipe or a socket, outside torch.
_EXIT_SECONDS = 2.0


@atexit.register
def _wait_for_threads_in_torch() -> None:
    """At exit Python ends daemon threads where they stand, and one in torch aborts the process."""
    if get_worker_info() is not None:
        # A DataLoader worker does not wait for the thread that sends its last batches.
        join_named("QueueFeederThread", _EXIT_SECONDS)
    if StagingAssembler.used:
        # A stream's threads free the tensors of a cache on a device.
        end_prefetching(_EXIT_SECONDS)


class _TensorStream(IterableDataset[Batch]):
    """A stream's batches on a device, for any rank and DataLoader worker."""

    def __init__(
        self,
        data: Sampleable,
        aliases: Mapping[str, Any],
        open_stream: Callable[..., Stream],
        device: str | torch.device,
        cache_device: str | torch.device | None,
    ) -> None:
        """`aliases` has the keys of a batch that stand for a field of another name."""
        self._data, self._aliases = data, aliases
        # The keys of the last batch, and those that are to be bfloat16.
        self._keys, self._bfloat16 = set[str](), set[str]()
        self._device = indexed(torch.device(device))
        self._cache_device = None if cache_device is None else indexed(torch.device(cache_device))
        # Opening a stream checks the options and picks a seed, and fetches nothing.
        with open_stream() as stream:
            self._start = stream.state_dict()
        self._open = functools.partial(open_stream, seed=self._start["seed"])
        # Where the stream was after the last batch handed out.
        self._reached: Position | None = None
        self._stream: Stream | None = None
        self._delivery: Delivery | None = None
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
        elif self._stream and self._stream.state_dict()["index"] != self._state()["index"]:
            # Ctrl-C came between taking a batch and handing it out.
            self.close()
        return self._batches()

    def _batches(self) -> Iterator[Batch]:
        while True:
            batch = self._next()
            assert self._stream is not None
            if not self._in_worker:
                self._reached = self._stream._position
            yield batch

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch handed out. It is the same on every rank."""
        epoch = int(self._epochs[0])
        return self._state() | ({"epoch": epoch} if epoch else {})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a position that `state_dict` gave, on any rank."""
        with self._open() as stream:
            stream.load_state_dict(state)
            epoch = check_count(state.get("epoch", 0), "a stream's epoch")
            self.close()
            self._start, self._reached = stream.state_dict(), None
        self._epochs.fill_(epoch)

    def close(self) -> None:
        """Stop fetching. Iterating again starts anew from the same position."""
        stream, self._stream, self._delivery = self._stream, None, None
        if stream is not None:
            stream.close()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker is outside the process group, so it is told its parent's rank.
        return self.__dict__ | {"_stream": None, "_delivery": None, "_rank": own_rank(self._rank)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        # A copy that is not a worker's has counts of its own, which its workers must share in turn.
        _shared(self._epochs)

    def _state(self) -> dict[str, Any]:
        reached = self._reached.state() if self._reached else {}
        return self._start | reached

    def _next(self) -> Batch:
        if self._stream is None or self._delivery is None:
            delivery = Delivery(self._device, self._cache_device)
            self._device, self._cache_device = delivery.device, delivery.cache_device
            stream, worker = self._open(), get_worker_info()
            stream.load_state_dict(self._state())
            stream._identity = own_rank(self._rank), worker.id if worker else 0
            stream._identity += (self._epoch,) if self._epoch else ()
            if self._cache_device is not None:
                stream._assembler = StagingAssembler(self._cache_device, stream._own_cache())
            self._stream, self._delivery = stream, delivery
        batch = self._delivery.deliver(next(self._stream))
        if batch.keys() != self._keys:
            names = bfloat16_fields(self._data)
            aliases = {key for key, name in self._aliases.items() if name in names}
            self._keys, self._bfloat16 = set(batch), names - self._aliases.keys() | aliases
        return with_bfloat16(batch, self._bfloat16) if self._bfloat16 else batch


class BatchStream(_TensorStream):
    """An endless stream of batches on `device`. `options` are those of `Dataset.stream`.

    Each DDP rank and DataLoader worker gets its own sequence, derived from the seed. Rank 0
    without workers gets exactly the batches of `data.stream(..., seed=seed)`. Iterating again
    goes on where the last loop stopped; with workers, each loop has sequences of its own, which
    the seed and the loop's number fix. Pixels stay uint8, and text stays an array of strings.

    With `cache_device`, the stream's block tables and decoded chunks are kept there, within
    `cache_bytes`, and batches are gathered there, so that a frame is not copied at each use.

    On CUDA, a batch is ready for whatever is queued on the CUDA stream that was current when it
    was taken, and taking it does not wait for the GPU. "cuda" with no index means the current GPU
    of the thread that calls this constructor or, if CUDA has not started by then, of the one that
    takes the first batch. On MPS, float64 fields arrive as float32.
    """

    @listing_options(StreamKeywords, Sampleable.stream)
    def __init__(
        self,
        data: Sampleable,
        batch_size: int,
        length: int,
        *,
        device: str | torch.device = "cpu",
        cache_device: str | torch.device | None = None,
        **options: Unpack[StreamKeywords],
    ) -> None:
        open_stream = functools.partial(data.stream, batch_size, length, **reusable(options))
        super().__init__(data, {}, open_stream, device, cache_device)


class TransitionStream(_TensorStream):
    """An endless stream of transitions on `device`. `options` are those of `stream_transitions`.

    Ranks, workers, devices and the state are as for `BatchStream`.
    """

    @listing_options(TransitionKeywords, stream_transitions)
    def __init__(
        self,
        data: Sampleable,
        batch_size: int,
        *,
        device: str | torch.device = "cpu",
        **options: Unpack[TransitionKeywords],
    ) -> None:
        given: dict[str, Any] = {"obs": "obs", "action": "action"} | reusable(options)
        aliases = {
            key: given.get(key.removeprefix("next_"))
            for key in ("obs", "next_obs", "action", "goal")
        }
        aliases = {key: name for key, name in aliases.items() if isinstance(name, str)}
        open_stream = functools.partial(stream_transitions, data, batch_size, **given)
        super().__init__(data, aliases, open_stream, device, None)


def _shared(tensor: torch.Tensor) -> torch.Tensor:
    tensor.share_memory_()  # type: ignore[no-untyped-call]
    return tensor
