"""Columns of arrays that differ in length: from callers' lists, and into padded batches."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from replaysvc_core.arrays import Array, BufferPool, Columns, to_array
from replaysvc_core.checks import brief
from replaysvc_core.errors import SchemaError
from replaysvc_core.fields.names import SIZE
from replaysvc_core.strings import distinct_objects, is_arrays, objects, to_values

_POOL = BufferPool(largest=256 << 20)


def to_column(name: str, value: Any) -> tuple[Array, bool]:
    """As `to_values`, but the rows may be arrays that differ in their first axis."""
    try:
        return to_values(name, value)
    except SchemaError:
        if not (rows := _ragged_rows(name, value)):
            raise
    return objects(rows), False


def _ragged_rows(name: str, value: Any) -> list[Array]:
    """Its rows, if they are arrays that are alike but for their lengths."""
    is_list = isinstance(value, (list, tuple)) or getattr(value, "dtype", None) == np.object_
    try:
        rows = [to_array(name, row)[0] for row in value] if is_list else []
        return rows if len({row.shape[1:] for row in rows if len(row)}) < 2 else []
    except (SchemaError, TypeError):
        return []


def cut_to_sizes(columns: Mapping[str, Any]) -> Mapping[str, Any]:
    """A padded column beside its `sample/size/FIELD` becomes one of arrays of those lengths."""
    if not (keys := [key for key in columns if key.startswith(SIZE)]):
        return columns
    result = dict(columns)
    for key in keys:
        name, sizes = key.removeprefix(SIZE), to_array(key, result.pop(key))[0]
        wide = to_array(name, result.get(name, 0))[0]
        fits = wide.ndim > sizes.ndim <= 1 and sizes.shape == wide.shape[: sizes.ndim]
        if not (fits and np.isin(sizes, range(wide.shape[sizes.ndim] + 1)).all()):
            raise SchemaError(
                f"{brief(key)} needs the padded field {brief(name)}, and a length for each of its "
                "rows that is within that row"
            )
        rows = [wide[at][: int(size)] for at, size in np.ndenumerate(sizes)]
        result[name] = objects(rows) if sizes.ndim else rows[0]
    return result


def sizes_of(column: Array) -> Array:
    return np.fromiter(map(len, column.flat), np.int64, column.size).reshape(column.shape)


def padded(name: str, column: Array, width: int | None = None) -> Array:
    """A column of arrays as one array, with zeros up to `width` or else the longest."""
    values, which = distinct_objects(column)
    held, longest = [value for value in values if len(value)] or values[:1], max(map(len, values))
    if width is not None and longest > width:
        raise SchemaError(f"field {brief(name)} has a row of {longest}, and pad_to is {width}")
    if len(shapes := {value.shape[1:] for value in held}) > 1:
        raise SchemaError(f"field {brief(name)} has rows of the shapes {brief(shapes)}")
    dtype = np.result_type(*{value.dtype for value in held})
    out = _POOL.empty((column.size, width or longest, *held[0].shape[1:]), dtype)
    for row, at in zip(out, which.ravel().tolist(), strict=True):
        if count := len(values[at]):
            row[:count] = values[at]
        row[count:] = 0
    return out.reshape(*column.shape, *out.shape[1:])


def joined(parts: Sequence[Array]) -> Array:
    """End to end. Parts that were padded to different widths are all padded to the greatest."""
    if len(shapes := {part.shape[1:] for part in parts}) > 1:
        widest = (0, *np.max([*shapes], axis=0))
        pads = ([(0, max(0, w - n)) for w, n in zip(widest, p.shape, strict=True)] for p in parts)
        parts = [*map(np.pad, parts, pads)]
    return np.concatenate(parts)


def dense(columns: Columns) -> Columns:
    """With each column of arrays padded. Only one that comes with its sizes may need that."""
    for name in [name for name, column in columns.items() if is_arrays(column)]:
        if SIZE + name not in columns and np.ptp(sizes_of(columns[name])):
            raise SchemaError(f"field {brief(name)} has different shapes in these datasets")
        columns = columns | {name: padded(name, columns[name])}
    return columns


def dense_bytes(columns: Columns) -> int:
    """What `dense` would allocate."""
    found = (column for column in columns.values() if is_arrays(column))
    return sum(column.size * max(value.nbytes for value in column.flat) for column in found)
