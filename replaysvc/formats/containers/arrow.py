"""Arrow and Parquet files, through pyarrow."""

import dataclasses
import functools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from replaysvc.formats.columns import BLOCK_BYTES, OPAQUE, Column, ForwardReader, Table, rows_in
from replaysvc.formats.job import blame, need
from replaysvc_core.arrays import Array
from replaysvc_core.errors import InvalidInput
from replaysvc_core.strings import TEXT, objects, size_of

# What an encoded image is taken to weigh, in choosing how many rows to read at once.
_FILE_BYTES = 64 << 10


def open_episode(path: Path, extra: str) -> Table:
    """The columns of a file that holds one episode. Nested ones are named by their paths."""
    arrow = need("pyarrow", extra)
    if path.suffix == ".parquet":
        with need("pyarrow.parquet", extra).ParquetFile(path) as file:
            data = file.read()
    else:
        data = arrow.ipc.open_file(arrow.memory_map(str(path))).read_all()
    table: Table = {}

    def visit(name: str, field: Any, values: Any) -> None:
        if arrow.types.is_struct(field.type):
            for child, child_values in zip(field.type, values.flatten(), strict=True):
                visit(f"{name}/{child.name}", child, child_values)
            return
        table[name] = _column(values, extra)
        if (shape := (field.metadata or {}).get(b"shape")) is not None:
            table[name] = reshaped(table[name], [int(size) for size in shape.split(b",") if size])

    for field, values in zip(data.schema, data.columns, strict=True):
        visit(field.name, field, values)
    return table


class ArrowRows:
    """A file of Hugging Face's `datasets` as a `Tree`: a row is a group, and its lists arrays."""

    def __init__(self, path: Path) -> None:
        arrow = need("pyarrow", "arrow")
        self._data = arrow.ipc.open_stream(arrow.memory_map(str(path))).read_all()

    def children(self, group: str = "") -> list[str]:
        if not group:
            return list(map(str, range(self._data.num_rows)))
        return (
            list(self._data.column_names)
            if group.isdigit() and int(group) < self._data.num_rows
            else []
        )

    def table(self, group: str = "") -> Table:
        cells = {name: self._data[name][int(group)] for name in self.children(group) if group}
        return {
            name: _column(cell.values, "arrow")
            for name, cell in cells.items()
            if hasattr(cell, "values")
        }

    def value(self, path: str) -> Any:
        row, _, name = path.partition("/")
        cell = self._data[name][int(row)] if row and name in self.children(row) else None
        return None if cell is None or hasattr(cell, "values") else cell.as_py()

    def values(self, group: str = "") -> dict[str, Any]:
        found = {name: self.value(f"{group}/{name}") for name in self.children(group) if group}
        return {name: value for name, value in found.items() if value is not None}


def _column(values: Any, extra: str) -> Column:
    first = to_numpy(values[:1], extra)
    return Column(
        dtype_of(first), first.shape[1:], len(values), lambda a, b: to_numpy(values[a:b], extra)
    )


def reshaped(column: Column, shape: list[int]) -> Column:
    """Arrow keeps each row flat."""
    return (
        column if column.dtype == TEXT else column.map(lambda rows: rows.reshape(len(rows), *shape))
    )


@dataclasses.dataclass
class Parquet:
    """The columns of one Parquet file.

    A file that may hold many episodes. Each column streams by itself.
    """

    path: Path
    origin: str
    extra: str

    def __post_init__(self) -> None:
        with blame(self.origin), self._open() as file:
            self.names: list[str] = file.schema_arrow.names
            self.rows: int = file.metadata.num_rows

    def column(self, name: str, *, as_json: bool = False) -> Column:
        """With `as_json`, its values become text, whatever their type."""
        with blame(self.origin):
            first = next(self._blocks(name, 1, as_json))
        dtype = dtype_of(first)
        step = rows_in(BLOCK_BYTES // 4, _FILE_BYTES if dtype.hasobject else size_of(first))
        cursor = ForwardReader(lambda: self._blocks(name, step, as_json))
        return Column(dtype, first.shape[1:], self.rows, cursor)

    def records(self, names: list[str]) -> Iterator[dict[str, Any]]:
        with self._open() as file:
            for batch in file.iter_batches(1024, columns=names):
                yield from batch.to_pylist()

    def arrays(self, name: str, step: int) -> Iterator[Any]:
        """A column as Arrow arrays of `step` rows."""
        with self._open() as file:
            for batch in file.iter_batches(step, columns=[name], use_threads=False):
                yield batch.column(name)

    def _blocks(self, name: str, step: int, as_json: bool) -> Iterator[Array]:
        dump = functools.partial(json.dumps, ensure_ascii=False, default=str)
        for values in self.arrays(name, step):
            if as_json:
                yield objects([dump(value) if value else "" for value in values.to_pylist()])
            else:
                yield to_numpy(values, self.extra)

    def _open(self) -> Any:
        # Without these settings, a column's whole row group is read before its first row.
        reader = need("pyarrow.parquet", self.extra).ParquetFile
        return reader(self.path, buffer_size=BLOCK_BYTES, pre_buffer=False)


def dtype_of(rows: Array) -> np.dtype[Any]:
    return TEXT if rows.dtype.hasobject and isinstance(next(rows.flat, None), str) else rows.dtype


def to_numpy(values: Any, extra: str) -> Array:
    """Numbers as an array, and text and files as objects. Missing text is empty."""
    arrow = need("pyarrow", extra)
    types = arrow.types
    if isinstance(values, arrow.ChunkedArray):
        values = values.chunk(0) if values.num_chunks == 1 else values.combine_chunks()
    shape = [len(values)]
    while True:
        values = getattr(values, "storage", values)
        kind = values.type
        if not (types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)):
            break
        lengths = set(values.value_lengths().unique().to_pylist())
        if len(lengths) > 1 or None in lengths:
            raise InvalidInput("a field has rows of different lengths")
        shape.append(max(lengths, default=0))
        values = values.flatten()
    if types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind):
        if values.null_count:
            raise InvalidInput("a field has missing values")
        return np.asarray(values.to_numpy(zero_copy_only=False)).reshape(shape)
    if types.is_binary(kind) or types.is_large_binary(kind) or types.is_struct(kind):
        return np.fromiter(values.to_pylist(), object, len(values)).reshape(shape)
    kind = kind.value_type if types.is_dictionary(kind) else kind
    if types.is_string(kind) or types.is_large_string(kind) or types.is_null(kind):
        return objects([text or "" for text in values.to_pylist()]).reshape(shape)
    return np.zeros(shape, OPAQUE)
