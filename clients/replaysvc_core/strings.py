"""Columns whose values differ in length: text as `str`, packed values as `bytes`, and arrays.

In memory such a column is an array of objects. In a message or a segment it is two arrays: the
distinct values end to end, and for each row the start and the stop of its own.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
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
    return array.dtype.hasobject and not (is_bytes(array) or is_arrays(array))


def is_bytes(array: Array) -> bool:
    return array.dtype.hasobject and array.size > 0 and type(array.flat[0]) is bytes


def is_arrays(array: Array) -> bool:
    return array.dtype.hasobject and array.size > 0 and isinstance(array.flat[0], np.ndarray)


def distinct_objects(array: Array) -> tuple[list[Any], Array]:
    """Each object once, and for each cell the number of its own."""
    values = array.ravel().tolist()
    ids = np.fromiter(map(id, values), np.int64, len(values))
    _, examples, which = np.unique(ids, return_index=True, return_inverse=True)
    return [values[at] for at in examples.tolist()], which.reshape(array.shape)


def mapped(change: Callable[[Any], Any], array: Array) -> Array:
    """What `change` makes of each object. Cells that share one share the result."""
    values, which = distinct_objects(array)
    return objects([*map(change, values)])[which.ravel()].reshape(array.shape)


def size_of(array: Array) -> int:
    """About how many bytes an array takes, with the strings that it holds."""
    if not array.dtype.hasobject:
        return array.nbytes
    if is_arrays(array):
        return array.nbytes + sum({id(value): value.nbytes for value in array.flat}.values())
    return array.nbytes + sum(map(len, set(array.flat) if is_text(array) else array.flat))


def same_values(one: Array, other: Array) -> bool:
    """Whether two arrays of one type are equal bit for bit."""
    if is_arrays(one):
        pairs = zip(one.flat, other.flat, strict=True)
        return all(a is b or (a.shape == b.shape and same_values(a, b)) for a, b in pairs)
    if one.dtype.hasobject:
        return bool(one.tolist() == other.tolist())
    return bool(np.array_equal(raw_bytes(one), raw_bytes(other)))


def pack_strings(array: Array) -> tuple[Array, Array]:
    """The spans, as int64 `[..., 2]`, and the bytes. An empty value has the span (0, 0).

    Arrays are joined along their first axis, and keep their type.
    """
    data: list[Any]
    if is_arrays(array):
        data, which = distinct_objects(array)
        joined = np.concatenate([value for value in data if len(value)] or data[:1])
    else:
        values = array.ravel().tolist()
        numbers = dict(zip(dict.fromkeys(values), itertools.count()))
        data = [v.encode(errors="surrogatepass") if isinstance(v, str) else v for v in numbers]
        which = np.fromiter(map(numbers.__getitem__, values), np.int64, len(values))
        joined = np.frombuffer(b"".join(data), np.uint8)
    sizes = np.fromiter(map(len, data), np.int64, len(data))
    spans = np.stack([sizes.cumsum() - sizes, sizes.cumsum()], 1) * (sizes > 0)[:, None]
    return spans[which].reshape(*array.shape, 2), joined


def as_text(data: Any) -> str:
    return str(data, "utf-8", "surrogatepass")


def unpack_strings(spans: Array, data: Array, decode: Callable[[Any], object] = as_text) -> Array:
    """The reverse of `pack_strings`. Raises ValueError unless the two arrays fit each other."""
    if spans.dtype != np.int64 or spans.shape[-1:] != (2,):
        raise ValueError("spans must be pairs of int64")
    pairs = spans.reshape(-1, 2)
    _, examples, which = np.unique(pairs[:, 1], return_index=True, return_inverse=True)
    distinct = pairs[examples]
    # Spans that overlap could make a few bytes into any number.
    bounds = np.concatenate([[0], distinct.ravel(), [len(data)]])
    if (bounds[1:] < bounds[:-1]).any() or (distinct[which, 0] != pairs[:, 0]).any():
        raise ValueError("spans overlap, or lie outside their bytes")
    values = [decode(data[start:stop]) for start, stop in distinct.tolist()]
    return objects(values)[which].reshape(spans.shape[:-1])
