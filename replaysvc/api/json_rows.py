"""Rows and arrays as JSON, in which every number is untyped."""

import itertools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from replaysvc_core.arrays import DTYPES, Array, Columns, convert, flatten
from replaysvc_core.checks import brief
from replaysvc_core.errors import SchemaError
from replaysvc_core.schema import Schema, Table
from replaysvc_core.strings import to_values

_NON_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
_MAX_DIMENSIONS = 18


def tables_from_rows(rows: list[Any], schema: Schema) -> list[Table]:
    """Tables that hold the rows in order. Neighbours with the same fields share one."""
    flat = [flatten(row) for row in rows]
    if not all(flat):
        raise SchemaError("a row needs at least one field")
    # Row 0 may spell its action differently, so the first row always has a table of its own.
    groups = [flat[:1]] if flat else []
    groups += [list(group) for _, group in itertools.groupby(flat[1:], _outline)]
    return [_table(group, schema) for group in groups]


def arrays_from_json(values: Mapping[str, Any], schema: Schema | None = None) -> Columns:
    """Each nested list as one array, whatever its shape."""
    table = _table([flatten(values)], schema or Schema())
    return {name: column[0, ...] for name, column in table.columns.items()}


def _outline(row: Mapping[str, Any]) -> dict[str, list[int]]:
    """Each field's shape, as far as its first elements tell."""
    shapes: dict[str, list[int]] = {}
    for name, value in row.items():
        shape = shapes[name] = []
        while isinstance(value, list):
            shape.append(len(value))
            value = value[0] if value else None
    return shapes


def _table(rows: list[dict[str, Any]], schema: Schema) -> Table:
    table = Table(len(rows), {})
    for name, shape in _outline(rows[0]).items():
        if len(shape) >= _MAX_DIMENSIONS:
            raise SchemaError(f"field {brief(name)} has too many dimensions")
        field = schema.fields.get(name)
        values = [row[name] for row in rows]
        # The words for numbers that are not finite are text only in a field that is known to be.
        words = any(type(value) is str and value not in _NON_FINITE for value in values)
        if not field.kind.is_numeric if field and name not in schema.blank else words:
            table.columns[name] = to_values(name, values)[0]
            continue
        column = _column(name, values, shape, field.dtype if field else DTYPES["float32"])
        table.columns[name] = column
        table.untyped[name] = "bool" if column.dtype == bool else "float32"
    return table


def _column(name: str, leaves: list[Any], shape: list[int], target: np.dtype[Any]) -> Array:
    """The values at a width that loses nothing."""
    full_shape = (len(leaves), *shape)
    for size in shape:
        if set(map(type, leaves)) - {list} or set(map(len, leaves)) - {size}:
            raise SchemaError(f"field {brief(name)} is not a rectangular array")
        leaves = list(itertools.chain.from_iterable(leaves))
    kinds = set(map(type, leaves))
    if not kinds <= {bool, int, float}:
        leaves = [_NON_FINITE.get(leaf, leaf) if type(leaf) is str else leaf for leaf in leaves]
        for leaf in leaves:
            if type(leaf) not in (bool, int, float):
                raise SchemaError(
                    f"field {brief(name)} must be a rectangular array of numbers, booleans, "
                    f'"NaN", "Infinity" or "-Infinity"; it holds {brief(leaf)}'
                )
        kinds = set(map(type, leaves))
    if kinds == {bool}:
        return np.array(leaves, bool).reshape(full_shape)
    if float not in kinds:
        return _integers(name, leaves).reshape(full_shape)
    if int in kinds:
        # Integers must stay exact, though the floats beside them may be rounded.
        whole = _integers(name, [leaf for leaf in leaves if type(leaf) is int])
        convert(name, whole, target if target.kind == "f" else DTYPES["float64"])
    return np.array(leaves, np.float64).reshape(full_shape)


def _integers(name: str, leaves: list[int]) -> Array:
    low, high = min(leaves, default=0), max(leaves, default=0)
    if low >= -(2**63) and high < 2**63:
        return np.array(leaves, np.int64)
    if low >= 0 and high < 2**64:
        return np.array(leaves, np.uint64)
    raise SchemaError(f"field {brief(name)} holds integers that do not fit in 64 bits")
