"""Choosing a device and its precision, and giving it work without waiting for it."""

from __future__ import annotations

import ctypes
import glob
import os
import platform
import warnings
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Generic, TypeVar

import torch
from numpy.typing import NDArray
from torch import Tensor

from replaysvc_client import ReplayError
from replaysvc_core.errors import cause_of
from replaysvc_dreamer._config.schema import Config
from replaysvc_dreamer._model.inputs import Batch

_Result = TypeVar("_Result")
# Earlier GPUs only emulate bfloat16.
_AMPERE = (8, 0)
# cuDNN and the compiler pick their kernels during the first calls, which a graph must not hold.
_WARM_UP_CALLS = 3
# M_MMAP_THRESHOLD and M_TRIM_THRESHOLD. By default, glibc hands an update's large tensors back to
# the system, and the next update faults their pages in again.
_MALLOC_OPTIONS = {-3: 32 << 20, -1: 1 << 30}


def choose_device(name: str) -> torch.device:
    """The device of that name, checked, or for "auto" the best that this machine has.

    A GPU with no index is this rank's own. It becomes the current one before anything touches
    CUDA, so that no rank leaves a context on another's.
    """
    if name == "auto":
        name = _best_device()
    try:
        device = torch.device(name)
        if device.type == "cuda" and torch.cuda.is_available():
            if device.index is None:
                device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
                name = str(device)
            torch.cuda.set_device(device)
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:  # what torch raises, by backend
        raise ReplayError(f"cannot use device {name!r}: {cause_of(error)}") from None
    return device


def _best_device() -> str:
    """Raises ReplayError where the CPU would silently stand in for a GPU that torch cannot use."""
    with warnings.catch_warnings(record=True) as caught:
        # torch tells of a driver that is too old only by a warning.
        warnings.simplefilter("always")
        if torch.cuda.is_available():
            return "cuda"
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if not hidden and (caught or torch.cuda.device_count() or glob.glob("/dev/nvidia[0-9]*")):
        build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "no CUDA"
        causes = "".join(f" ({cause_of(Warning(warning.message))})" for warning in caught)
        raise ReplayError(
            f"this machine has a GPU that torch {torch.__version__}, built with {build}, cannot "
            f"use{causes}: install a torch that suits the driver, or pass --device cpu"
        )
    return "mps" if torch.backends.mps.is_available() else "cpu"


def configure_torch(config: Config) -> None:
    """Set those of torch's options for the whole process that follow from a run's settings."""
    if config.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(config.deterministic)
    torch.backends.cudnn.benchmark = not config.deterministic
    if platform.libc_ver()[0] == "glibc":
        for option, value in _MALLOC_OPTIONS.items():
            ctypes.CDLL(None).mallopt(option, value)


def compute_dtype(config: Config, device: torch.device) -> torch.dtype:
    """The type in which the networks' products are computed. Weights stay float32."""
    if config.precision != "auto":
        dtype: torch.dtype = getattr(torch, config.precision)
        return dtype
    if device.type == "cuda" and torch.cuda.get_device_capability(device) >= _AMPERE:
        return torch.bfloat16
    return torch.float32


def casting(config: Config, device: torch.device) -> AbstractContextManager[object]:
    """The run's mixed precision, if it has any. A weight is cast once, not at each time step."""
    dtype = compute_dtype(config, device)
    return nullcontext() if dtype == torch.float32 else torch.autocast(device.type, dtype)


class HostCopy:
    """Tensors on their way to the host. From CUDA they go to pinned memory, and no one waits."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors, self._arrived = dict(tensors), None
        if on_cuda := {name: tensor for name, tensor in tensors.items() if tensor.is_cuda}:
            self._tensors |= {k: v.to("cpu", non_blocking=True) for k, v in on_cuda.items()}
            stream = torch.cuda.current_stream(next(iter(on_cuda.values())).device)
            self._arrived = stream.record_event()

    def arrays(self) -> dict[str, NDArray[Any]]:
        """Waits for these tensors only, and not for work that the device was given since."""
        if self._arrived is not None:
            self._arrived.synchronize()
        return {name: tensor.cpu().numpy() for name, tensor in self._tensors.items()}


class CudaGraph(Generic[_Result]):
    """A function of a batch, recorded at its first call and then replayed with one launch.

    The function must change nothing, read no value on the host, and get the same shapes each time.
    It may read tensors that are changed in place, such as weights, and draw random numbers. Its
    result is tensors within tuples and dicts.
    """

    def __init__(self, function: Callable[[Batch], _Result]) -> None:
        self._function = function
        self._inputs: dict[str, Tensor] = {}

    def __call__(self, batch: Batch) -> _Result:
        if _layout(batch) != _layout(self._inputs):
            self._record(batch)
        for name, values in batch.items():
            self._inputs[name].copy_(values)
        self._graph.replay()
        # The next replay overwrites the graph's own tensors.
        result: _Result = _clone(self._outputs)
        return result

    def _record(self, batch: Batch) -> None:
        inputs = {name: values.clone() for name, values in batch.items()}
        self._graph = torch.cuda.CUDAGraph()
        stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
        stream.wait_stream(torch.cuda.current_stream())
        # The caller has seeded the replay that follows.
        with torch.random.fork_rng(devices=[torch.cuda.current_device()]):
            with torch.cuda.stream(stream):
                for _ in range(_WARM_UP_CALLS):
                    self._function(inputs)
            try:
                # The threads of the batch stream go on using CUDA meanwhile.
                with torch.cuda.graph(
                    self._graph, stream=stream, capture_error_mode="thread_local"
                ):
                    self._outputs = self._function(inputs)
            except RuntimeError as error:
                raise ReplayError(
                    "cannot record an update as a CUDA graph: set cuda_graph=false "
                    f"({cause_of(error)})"
                ) from error
        torch.cuda.current_stream().wait_stream(stream)
        self._inputs = inputs


def _layout(batch: Batch) -> dict[str, tuple[torch.Size, torch.dtype]]:
    return {name: (values.shape, values.dtype) for name, values in batch.items()}


def _clone(item: Any) -> Any:
    if isinstance(item, Tensor):
        return item.clone()
    if isinstance(item, dict):
        return {name: _clone(value) for name, value in item.items()}
    parts = map(_clone, item)
    return item._make(parts) if hasattr(item, "_make") else tuple(parts)
