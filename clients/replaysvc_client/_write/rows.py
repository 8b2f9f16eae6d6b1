"""A writer's rows: copied, and checked against the schema, in the caller's thread.

Checking here means that a bad row raises from `add` and takes no good row with it. Rows with the
same fields and types share a Layout, so only the first of them pays for the full check.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from replaysvc_core.arrays import DTYPES, NATIVE, Array, flatten, to_array
from replaysvc_core.checks import brief, check_field_name
from replaysvc_core.errors import ReplayError, SchemaError
from replaysvc_core.fields import Field
from replaysvc_core.fields.names import SET
from replaysvc_core.fields.ragged import cut_to_sizes, to_column
from replaysvc_core.requests import Channel, schema_or_empty
from replaysvc_core.schema import FLAG, Schema, Table
from replaysvc_core.strings import is_arrays, mapped, objects, size_of, to_values
from replaysvc_core.upload import untyped_dtype

_PLAIN = {bool: "bool", int: "int64", float: "float32"}
_NUMPY_SCALARS = {dtype.type for dtype in DTYPES.values()}
_MAX_LAYOUTS = 4096
# What Python spends on holding a value, apart from its data.
_VALUE_OVERHEAD = 120
_BOOLEANS = (bool, np.bool_)
_STRINGS = (str, bytes)


class _AnyLength(np.ndarray):
    """One row's value of a ragged field. Rows of different lengths can then share a layout."""


@dataclasses.dataclass(eq=False)
class RowLayout:
    """The names and types that some rows share, and which of their values need checking."""

    names: tuple[str, ...]
    untyped: dict[str, str]
    # The dtype and shape of each value that is an array, or the bytes of one.
    arrays: dict[str, tuple[np.dtype[Any], tuple[int, ...]]]
    nbytes: int
    # Positions of scalars that need converting, with a range inside which that is sure to work.
    ranges: list[tuple[int, float, float]] = dataclasses.field(default_factory=list)
    # Names of fields whose values must be looked at in every row.
    inspect: list[str] = dataclasses.field(default_factory=list)


class Row(NamedTuple):
    """One checked row: its values, in the order of its layout's names."""

    layout: RowLayout
    values: list[Any]


def stack(rows: Sequence[Row]) -> Table:
    """Rows of one layout as a table."""
    layout = rows[0].layout
    columns = zip(*(row.values for row in rows), strict=True)
    table = Table(len(rows), {}, layout.untyped)
    for name, column in zip(layout.names, columns, strict=True):
        if name in layout.arrays:
            dtype, shape = layout.arrays[name]
            table.columns[name] = np.frombuffer(b"".join(column), dtype).reshape(len(rows), *shape)
        elif type(column[0]) is _AnyLength:
            table.columns[name] = objects([*map(np.asarray, column)])
        elif type(column[0]) in _STRINGS:
            table.columns[name] = objects(column)
        else:
            table.columns[name] = np.array(column)
    return table


def batch_table(columns: Mapping[str, Any]) -> Table:
    """Flat columns as arrays, which may share the caller's memory."""
    table = Table(0, {})
    for name, value in cut_to_sizes(columns).items():
        is_plain = type(value) is np.ndarray and value.dtype in NATIVE
        column, untyped = (value, False) if is_plain else to_column(name, value)
        if not is_plain and is_arrays(column):
            column = mapped(np.array, column)
        if not column.ndim or (table.columns and len(column) != table.rows):
            raise SchemaError(
                f"field {brief(name)} needs one entry for each of the {table.rows or 'N'} "
                f"environments, got shape {list(column.shape)}"
            )
        table.rows, table.columns[name] = len(column), column
        if untyped:
            table.untyped[name] = untyped_dtype(column)
    return table


class RowChecker:
    """Copies a writer's rows, and checks them against the schema that they will meet.

    That is the store's schema as it will be once this writer's rows have arrived.
    """

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._schema: Schema | None = None
        # The rows that changed the schema, to be applied again to a fresher one.
        self._examples: list[tuple[Table, bool]] = []
        self._layouts: dict[tuple[Any, ...], RowLayout] = {}

    @property
    def schema(self) -> Schema:
        if self._schema is None:
            self._schema = self._fetch() or Schema()
        return self._schema

    def mark(self) -> tuple[Schema, int]:
        return self.schema, len(self._examples)

    def undo(self, mark: tuple[Schema, int]) -> None:
        """Forget the rows checked since `mark`, which will not be sent after all."""
        self._layouts.clear()
        self._schema, count = mark
        del self._examples[count:]

    def take(self, row: Mapping[str, Any], past_first_row: bool) -> Row:
        """A private, checked copy of a row. `past_first_row` is false for an episode's row 0."""
        key: list[Any] = [past_first_row]
        values = []
        untyped, ragged = {}, self.schema.ragged
        for name, value in row.items():
            kind = type(value)
            if name in ragged and (array := to_array(name, value)[0]).ndim:
                key += (name, array.dtype, array.shape[1:], len(array).bit_length(), _AnyLength)
                value = array.copy().view(_AnyLength)
            elif kind is np.ndarray and value.dtype in NATIVE:
                key += (name, value.dtype, value.shape)
                value = value.copy()
            elif kind in _NUMPY_SCALARS or (
                kind in _PLAIN and (kind is not int or abs(value) < 2**63)
            ):
                key += (name, kind)
            elif kind in _STRINGS:
                # Rows of a layout count alike against the queue's size, so they must be near.
                key += (name, kind, (len(value) >> 8).bit_length())
            elif isinstance(value, Mapping):
                return self.take(flatten(row), past_first_row)
            else:
                array, plain = to_values(name, value)
                if array.dtype.hasobject:
                    if array.ndim:
                        raise SchemaError(f"field {brief(name)} takes one string in each row")
                    return self.take({**row, name: array.item()}, past_first_row)
                key += (name, array.dtype, array.shape, plain)
                value = array.copy()
                if plain:
                    untyped[name] = untyped_dtype(array)
            values.append(value)
        layout = self._layouts.get(tuple(key))
        if layout is None or not self._fits(layout, values):
            if layout is None:
                layout = _new_layout(dict(zip(row, values, strict=True)), untyped)
            self._check(Row(layout, values), past_first_row)
            if len(self._layouts) >= _MAX_LAYOUTS:
                self._layouts.clear()
            # Which row settles a blank field depends on values, so those rows are all looked at.
            if not self.schema.blank:
                self._layouts[tuple(key)] = layout
        return Row(layout, values)

    def _fits(self, layout: RowLayout, values: list[Any]) -> bool:
        for position, low, high in layout.ranges:
            if not low <= values[position] <= high:
                return False
        if layout.inspect:
            named = dict(zip(layout.names, values, strict=True))
            table = Table(1, {name: _as_column(named[name]) for name in layout.inspect})
            try:
                self.schema.conform(table, past_first_row=False)
            except SchemaError:
                return False
        return True

    def check_table(self, table: Table, past_first_row: Array) -> None:
        """Check many rows at once. `past_first_row` has a flag for each."""
        if not past_first_row.all():
            table = self.schema.without_filler(table, ~past_first_row)
        if past_first_row.all() or not self.schema.provisional:
            self._check_table(table, bool(past_first_row.any()))
            return
        self._check_table(table.take(np.flatnonzero(~past_first_row)), False)
        if past_first_row.any():
            self._check_table(table.take(np.flatnonzero(past_first_row)), True)

    def _check_table(self, table: Table, past_first_row: bool) -> Schema:
        if not table.columns:
            raise SchemaError("a row needs at least one field")
        for name in table.columns:
            check_field_name(name.removeprefix(SET) if isinstance(name, str) else name)
        try:
            base = self.schema
            schema = base.absorb([(table, past_first_row)])
            schema.conform(table, past_first_row)
        except SchemaError:
            # Someone may have declared the field since this writer last looked.
            fresh = self._fetch()
            if fresh is None:
                raise
            base = fresh.absorb(self._examples)
            schema = base.absorb([(table, past_first_row)])
            schema.conform(table, past_first_row)
        if schema is not base:
            self._examples.append((table, past_first_row))
        if schema is not self._schema:
            self._layouts.clear()
            self._schema = schema
        return schema

    def _check(self, row: Row, past_first_row: bool) -> None:
        table, layout = stack([row]), row.layout
        cleared = table if past_first_row else self.schema.without_filler(table, slice(None))
        schema = self._check_table(cleared, past_first_row)
        ranges, inspect = [], []
        for position, (name, column) in enumerate(table.columns.items()):
            field = schema.fields.get(name, FLAG)
            if field.kind.takes_all_like(field, column):
                continue
            if column.ndim == 1 and (safe := _safe_range(column.dtype, field)):
                ranges.append((position, *safe))
            else:
                inspect.append(name)
        layout.ranges, layout.inspect = ranges, inspect

    def _fetch(self) -> Schema | None:
        try:
            return schema_or_empty(self._channel, 0)
        except ReplayError:
            # `add` does not wait for a server. The sender meets the same error and reports it.
            return None


def _new_layout(row: dict[str, Any], untyped: dict[str, str]) -> RowLayout:
    plain = {name: _PLAIN[type(value)] for name, value in row.items() if type(value) in _PLAIN}
    arrays = {name: (v.dtype, v.shape) for name, v in row.items() if type(v) is np.ndarray}
    nbytes = sum(size_of(_as_column(value)) + _VALUE_OVERHEAD for value in row.values())
    return RowLayout(tuple(row), untyped | plain, arrays, nbytes)


def _as_column(value: Any) -> Array:
    return objects([value]) if type(value) in (*_STRINGS, _AnyLength) else np.asarray(value)[None]


def _safe_range(source: np.dtype[Any], field: Field) -> tuple[float, float] | None:
    target = field.dtype
    if not field.kind.is_plain or field.shape or isinstance(field.classes, tuple) or source == "f2":
        return None
    if target.kind == "f":
        info = np.finfo(target if source.kind != "f" else min(source, target))
        top = float(info.max) if source.kind == "f" else 2 ** (info.nmant + 1)
        return -top, top
    if source.kind == "f":
        return None
    if field.classes is not None or target.kind == "b":
        return 0, min((field.classes or 2) - 1, 1 if target.kind == "b" else np.iinfo(target).max)
    return np.iinfo(target).min, min(np.iinfo(target).max, 2**63 - 1)


class Template:
    """A fast path for rows that look like the last one. It saves a third of the time of `add`.

    Made from a row in the middle of an episode that has passed every check.
    """

    def __init__(self, row: Mapping[str, Any], layout: RowLayout) -> None:
        names = list(row)
        self._layout = layout
        self._outline = [*names, *map(type, row.values())]
        self._flags = [names.index(name) for name in ("is_first", "is_last") if name in row]
        self._is_first = names.index("is_first") if "is_first" in row else None
        self._arrays = [
            (position, row[name].dtype, row[name].shape)
            for position, name in enumerate(layout.names)
            if type(row[name]) is np.ndarray
        ]
        self._texts = [
            (position, 2 * len(row[name]) + 256)
            for position, name in enumerate(layout.names)
            if type(row[name]) is str
        ]
        self._ranges = layout.ranges + [
            (position, -(2**63) + 1, 2**63 - 1)
            for position, name in enumerate(layout.names)
            if type(row[name]) is int
        ]

    @staticmethod
    def suits(row: Mapping[str, Any], taken: Row) -> bool:
        """Whether the row is flat, and its values need no more than a copy and a comparison."""
        return (
            not taken.layout.inspect
            and [name for name in row if name != "is_first"] == list(taken.layout.names)
            and all(type(row.get(name, False)) in _BOOLEANS for name in ("is_first", "is_last"))
            and all(
                type(row[name]) is type(value)
                and (type(value) is not np.ndarray or row[name].dtype == value.dtype)
                for name, value in zip(taken.layout.names, taken.values, strict=True)
            )
        )

    def take(self, row: Mapping[str, Any]) -> Row | None:
        """A copy of the row, or None if it differs, or starts or ends an episode."""
        if type(row) is not dict:
            return None
        values = list(row.values())
        if [*row, *map(type, values)] != self._outline:
            return None
        for position in self._flags:
            if values[position]:
                return None
        if self._is_first is not None:
            del values[self._is_first]
        for position, low, high in self._ranges:
            if not low <= values[position] <= high:
                return None
        for position, longest in self._texts:
            if len(values[position]) > longest:
                return None
        for position, dtype, shape in self._arrays:
            value = values[position]
            if value.shape != shape or (value.dtype is not dtype and value.dtype != dtype):
                return None
            # Unlike `copy`, this keeps the GIL, which the sending thread may be waiting for.
            values[position] = value.tobytes()
        return Row(self._layout, values)
