"""Copies of arrays to a device, which do not wait for a GPU."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from replaysvc_client._sampleable import Sampleable
from replaysvc_core.arrays import Array
from replaysvc_core.fields.field import BFLOAT16

# Tensors, except that text stays a numpy array of strings.
Batch = dict[str, Any]
_WITHOUT_FLOAT64 = {"mps"}


def to_device(arrays: Mapping[str, Any], device: torch.device | str) -> Batch:
    """A batch's arrays as tensors on `device`. Text is passed on, and float64 is float32 on MPS.

    On CUDA the copies are queued on the current stream and not waited for, and the arrays may be
    changed as soon as this returns. On the CPU a tensor may share its array's memory.
    """
    return {name: _moved(value, torch.device(device)) for name, value in arrays.items()}


def _moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, dict):
        return to_device(value, device)
    return value if value.dtype.kind in "OSU" else to_tensor(value, device)


def with_bfloat16(batch: Batch, names: Collection[str]) -> Batch:
    """Those fields' float32 values came from bfloat16, so nothing is rounded."""
    return {
        key: with_bfloat16(value, names)
        if isinstance(value, dict)
        else value.bfloat16()
        if key in names
        else value
        for key, value in batch.items()
    }


def bfloat16_fields(data: Sampleable) -> set[str]:
    """The fields that all datasets have as bfloat16."""
    schemas = [member._schema() for member, weight in data._members().items() if weight]
    return set.intersection(
        *({n for n, f in s.fields.items() if f.codec == BFLOAT16} for s in schemas)
    )


def to_tensor(array: Array, device: torch.device) -> torch.Tensor:
    """One array of numbers, as `to_device` moves it."""
    if device.type == "cuda":
        dtype = getattr(torch, array.dtype.name)
        # torch does not hand out this pinned memory again until the copy from it has finished.
        pinned = torch.empty(array.shape, dtype=dtype, device="cpu", pin_memory=True)
        np.copyto(pinned.numpy(), array)
        return pinned.to(device, non_blocking=True)
    narrowed = np.float32 if is_too_wide(array.dtype, device) else None
    if array.flags.carray and not narrowed and device.type == "cpu":
        return torch.from_numpy(array)
    # torch takes neither a read-only array nor one that runs backwards.
    return torch.from_numpy(np.require(array, narrowed, ["C", "W"])).to(device)


def is_too_wide(dtype: np.dtype[Any], device: torch.device) -> bool:
    return dtype == np.float64 and device.type in _WITHOUT_FLOAT64


def indexed(device: torch.device) -> torch.device:
    """The device, with "cuda" replaced by this thread's current GPU: each thread has its own.

    Until CUDA has started no GPU has been chosen, and asking would start it, after which a forked
    process cannot use it. So "cuda" is then left as it is.
    """
    if device.type == "cuda" and device.index is None and torch.cuda.is_initialized():
        return torch.device("cuda", torch.cuda.current_device())
    return device


class SideStream:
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
                if isinstance(value, dict):
                    self.hand_over(value)
                elif isinstance(value, torch.Tensor):
                    # Or a later batch could get its memory while the caller's kernels read it.
                    value.record_stream(callers)
        return batch
