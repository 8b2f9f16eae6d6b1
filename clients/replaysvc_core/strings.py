"""Columns whose values differ in length: text as `str`, and packed values as `bytes`.

In memory such a column is an array of objects. In a message or a segment it is two arrays: the
distinct values' bytes end to end, and for each row the start and the stop of its own.
"""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from replaysvc_core.arrays import Array, raw_bytes, to_array
from replaysvc_core.checks import brief
from replaysvc_core.errors import SchemaError

# The dtype that a text field declares. Its arrays hold objects.
TEXT = np.dtype(str)
_BYTES = (bytes, bytearray, memoryview)


def to_values(name: str, value: Any) -> tuple[Array, bool]:
    """As `to_array`, but strings and bytes are taken too."""
    leaf = value
    while isinstance(leaf, (list, tuple)) and leaf:
        leaf = leaf[0]
    if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "OSTU" and leaf.size:
        leaf = leaf.flat[0]
    if not isinstance(leaf, (str, *_BYTES)):
        return to_array(name, value)
    given = bytes(value) if isinstance(value, _BYTES) else value
    if isinstance(value, (list, tuple)) and isinstance(value[0], _BYTES):
        # numpy would take a bytearray for a row of numbers.
        given = objects(value)
    array = np.array(given, object)
    kind, kinds = (str, str) if isinstance(leaf, str) else (bytes, _BYTES)
    for at, item in enumerate(array.flat):
        if not isinstance(item, kinds):
            raise SchemaError(f"field {brief(name)} mixes {kind.__name__} with {brief(item)}")
        if type(item) is not kind:
            array.flat[at] = str.__str__(item) if isinstance(item, str) else bytes(item)
    return array, False


def objects(values: Any) -> Array:
    """A sequence as an array with one axis, whatever its items are."""
    return np.fromiter(values, object, len(values))


def is_text(array: Array) -> bool:
    return array.dtype.hasobject and not is_bytes(array)


def is_bytes(array: Array) -> bool:
    return array.dtype.hasobject and array.size > 0 and type(array.flat[0]) is bytes


def size_of(array: Array) -> int:
    """About how many bytes an array takes, with the strings that it holds."""
    if not array.dtype.hasobject:
        return array.nbytes
    return array.nbytes + sum(map(len, set(array.flat) if is_text(array) else array.flat))


def same_values(one: Array, other: Array) -> bool:
    """Whether two arrays of one type are equal bit for bit."""
    if one.dtype.hasobject:
        return bool(one.tolist() == other.tolist())
    return bool(np.array_equal(raw_bytes(one), raw_bytes(other)))


def pack_strings(array: Array) -> tuple[Array, Array]:
    """The spans, as int64 `[..., 2]`, and the bytes. An empty value has the span (0, 0)."""
    values = array.ravel().tolist()
    numbers = dict(zip(dict.fromkeys(values), itertools.count()))
    data = [v.encode(errors="surrogatepass") if isinstance(v, str) else v for v in numbers]
    sizes = np.fromiter(map(len, data), np.int64, len(data))
    spans = np.stack([sizes.cumsum() - sizes, sizes.cumsum()], 1) * (sizes > 0)[:, None]
    which = np.fromiter(map(numbers.__getitem__, values), np.int64, len(values))
    return spans[which].reshape(*array.shape, 2), np.frombuffer(b"".join(data), np.uint8)


def unpack_strings(spans: Array, data: Array, *, text: bool = True) -> Array:
    """The reverse of `pack_strings`. Raises ValueError unless the two arrays fit each other."""
    if spans.dtype != np.int64 or spans.shape[-1:] != (2,):
        raise ValueError("spans must be pairs of int64")
    pairs, view = spans.reshape(-1, 2), raw_bytes(data)
    _, examples, which = np.unique(pairs[:, 1], return_index=True, return_inverse=True)
    distinct = pairs[examples]
    # Spans that overlap could make a few bytes into any number.
    bounds = np.concatenate([[0], distinct.ravel(), [len(view)]])
    if (bounds[1:] < bounds[:-1]).any() or (distinct[which, 0] != pairs[:, 0]).any():
        raise ValueError("spans overlap, or lie outside their bytes")
    parts = [view[start:stop] for start, stop in distinct.tolist()]
    values = [str(part, "utf-8", "surrogatepass") if text else bytes(part) for part in parts]
    return objects(values)[which].reshape(spans.shape[:-1])
