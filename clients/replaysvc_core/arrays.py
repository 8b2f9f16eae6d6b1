"""numpy arrays: from users' values, between dtypes without silent loss, and in reused memory."""

from __future__ import annotations

import collections
import json
import math
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaysvc_core.checks import brief
from replaysvc_core.errors import SchemaError

Array = NDArray[Any]
Columns = dict[str, Array]
DTYPES: dict[str, np.dtype[Any]] = {
    name: np.dtype(name)
    for name in (
        *("bool", "float16", "float32", "float64"),
        *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    )
}
NATIVE = frozenset(DTYPES.values())
_MAX_NESTING = 32
_POOLED_FROM = 1 << 18
_KEPT = 8


def flatten(row: Any, prefix: str = "", depth: int = 0) -> dict[str, Any]:
    """Nested dicts as one dict with `a/b` keys."""
    if not isinstance(row, Mapping):
        raise SchemaError(f"expected a dict of fields, got {brief(row)}")
    if depth > _MAX_NESTING:
        raise SchemaError(f"field {brief(prefix)} is nested more than {_MAX_NESTING} deep")
    flat: dict[str, Any] = {}
    for key, value in row.items():
        if not isinstance(key, str):
            raise SchemaError(f"field names must be strings, got {brief(key)}")
        name = prefix + key
        nested = isinstance(value, Mapping)
        for leaf, item in (
            flatten(value, name + "/", depth + 1) if nested else {name: value}
        ).items():
            if leaf in flat:
                raise SchemaError(f"field {brief(leaf)} is given twice, once nested and once flat")
            flat[leaf] = item
    return flat


def to_array(name: str, value: Any) -> tuple[Array, bool]:
    """The value as a native, C-ordered array, and whether it was untyped (Python numbers).

    Untyped values come back at full width, so that a float64 field gets every bit of them.
    The array may share memory with the value.
    """
    if type(value) is np.ndarray and value.dtype in NATIVE and value.flags.c_contiguous:
        return value, False
    leaf = value
    while isinstance(leaf, (list, tuple)) and leaf:
        leaf = leaf[0]
    untyped = type(leaf) in (bool, int, float, list, tuple)
    try:
        array = np.asarray(_from_torch(value) if hasattr(leaf, "detach") else value)
    except (TypeError, ValueError, OverflowError, RuntimeError, Warning) as error:
        raise SchemaError(f"field {brief(name)} is not a rectangular array: {error}") from None
    if array.dtype.name == "bfloat16":
        array = array.astype(np.float32)
    if array.dtype.name not in DTYPES:
        raise SchemaError(
            f"field {brief(name)} must hold booleans, or integers or floats of at most 64 bits; "
            f"got {brief(value)}"
        )
    if untyped and array.ndim and array.dtype.kind == "f":
        array = _keep_integers_exact(name, value, array)
    return np.asarray(array, DTYPES[array.dtype.name], order="C"), untyped


def _from_torch(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return [_from_torch(item) for item in value]
    if not hasattr(value, "detach"):
        return value
    tensor = value.detach().cpu()
    return (tensor.float() if str(tensor.dtype) == "torch.bfloat16" else tensor).numpy()


def _keep_integers_exact(name: str, value: Any, array: Array) -> Array:
    """numpy turns a list into float64 if it mixes huge integers with floats or small ones."""
    if not (np.abs(array) >= 2.0**53).any():
        return array
    leaves = np.array(value, dtype=object).ravel().tolist()
    if all(type(leaf) is int and leaf >= 0 for leaf in leaves):
        return np.array(value, dtype=np.uint64)
    for leaf in leaves:
        if type(leaf) is int and float(leaf) != leaf:
            raise SchemaError(f"field {brief(name)}: no dtype holds {leaf} and its neighbours")
    return array


def convert(name: str, array: Array, dtype: np.dtype[Any]) -> Array:
    """The array in `dtype`. Only the rounding of a float to a narrower float may be lost."""
    if array.dtype == dtype:
        return array
    with np.errstate(all="ignore"):
        result = array.astype(dtype)
        if array.dtype.kind == "f" and dtype.kind == "f":
            lost = np.isinf(result) & np.isfinite(array)
        else:
            lost = (result.astype(array.dtype) != array) | ((result < 0) != (array < 0))
            # A cast that saturates survives the round trip, so the range is checked as well.
            for floats, integers in ((array, dtype), (result, array.dtype)):
                if floats.dtype.kind == "f" and integers.kind in "iu":
                    top = float(np.iinfo(integers).max + 1)
                    lost |= np.isinf(floats) | (floats.astype(np.float64) >= top)
    if lost.any():
        raise SchemaError(
            f"field {brief(name)} is {dtype}, which cannot hold {array[lost].flat[0].item()!r} "
            f"(given as {array.dtype}); declare a dtype that can"
        )
    return result


def from_bfloat16(bits: Array) -> Array:
    """A bfloat16 is the high half of a float32."""
    return np.asarray(np.left_shift(bits, 16, dtype=np.uint32)).view(np.float32)


def raw_bytes(array: Array) -> memoryview:
    """The array's bytes in C order, without a copy where it is contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


class BufferPool:
    """Lends out large buffers, and takes each back once no array refers to it."""

    def __init__(self, largest: float = 32 << 20) -> None:
        """Buffers over `largest` bytes are not kept, so that one huge reply pins no memory."""
        self._largest = largest
        self._free: collections.deque[Array] = collections.deque(maxlen=_KEPT)

    def lease(self, size: int) -> Array:
        """Uninitialised bytes, which return to the pool once nothing refers to them."""
        if not _POOLED_FROM <= size <= self._largest:
            return np.empty(size, np.uint8)
        memory = self._take(size)
        # Every view and tensor made from the lease keeps it alive, and it does not own its
        # memory, so its death is the moment when the memory is free again.
        lease = np.frombuffer(memory.data, np.uint8, size)
        weakref.finalize(lease, self._free.append, memory).atexit = False
        return lease

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        """As `np.empty`, without the page faults that a fresh large array costs."""
        if dtype.hasobject:
            return np.empty(shape, dtype)
        return self.lease(math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)

    def _take(self, size: int) -> Array:
        """The buffer freed last that suits, as it is likeliest to be in the processor's cache."""
        unsuitable = []
        try:
            while not size <= len(memory := self._free.pop()) <= 2 * size:
                unsuitable.append(memory)
        except IndexError:
            # With room to spare, because replies vary in size.
            memory = np.empty(size * 5 // 4, np.uint8)
        self._free.extend(reversed(unsuitable))
        return memory


def json_number(value: float) -> float | str:
    """JSON has no non-finite numbers, so they are written as "NaN", "Infinity", "-Infinity"."""
    return value if math.isfinite(value) else json.dumps(value)


def array_to_json(array: Array) -> Any:
    if array.dtype.kind != "f" or np.isfinite(array).all():
        return array.tolist()
    return np.asarray(np.frompyfunc(json_number, 1, 1)(array)).tolist()
