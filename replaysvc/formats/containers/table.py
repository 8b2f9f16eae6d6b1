"""Tables with a row for each step: CSV, JSON Lines, Parquet and Lance."""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from replaysvc.formats.columns import BLOCK_BYTES, OPAQUE, BlockCache, Column, Table, rows_in
from replaysvc.formats.containers.arrow import Parquet, dtype_of, to_numpy
from replaysvc.formats.containers.spool import spooled
from replaysvc.formats.containers.text_table import WHOLE, read_text
from replaysvc.formats.job import blame, need
from replaysvc.formats.names import ACTIONS, OBSERVATIONS, plain
from replaysvc_core.arrays import Array
from replaysvc_core.strings import size_of

TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".parquet", ".lance")
_NUMBERED = re.compile(r"(.*?[^\W\d_])[\W_]*(\d+)\]?")
_PARQUET_ROWS = 256


class TableTree:
    """A table as a `Tree` without groups. Numbered columns, such as `obs_0`, make one array."""

    def __init__(self, path: Path) -> None:
        self._path = path

    @functools.cached_property
    def _table(self) -> Table:
        readers = {".parquet": _read_parquet, ".lance": _read_lance}
        return _with_vectors(readers.get(self._path.suffix.lower(), read_text)(self._path))

    def children(self, group: str = "") -> list[str]:
        return [] if group else list(dict.fromkeys(name.partition("/")[0] for name in self._table))

    def table(self, group: str = "") -> Table:
        return (
            {"": self._table[group]} if group in self._table else {} if group else dict(self._table)
        )

    def value(self, path: str) -> Any:
        return None

    def values(self, group: str = "") -> dict[str, Any]:
        return {}


def _with_vectors(table: Table) -> Table:
    members: dict[str, dict[int, str]] = {}
    for name, column in table.items():
        if (
            (match := _NUMBERED.fullmatch(name))
            and not column.shape
            and column.dtype.kind in "biuf"
        ):
            members.setdefault(match[1], {})[int(match[2])] = name
    result = dict(table)
    for stem, numbered in members.items():
        is_usual = plain(stem).removeprefix("next_") in (*OBSERVATIONS, *ACTIONS, "state")
        is_whole = min(numbered) < 2 and max(numbered) - min(numbered) == len(numbered) - 1
        if stem not in table and is_whole and (len(numbered) > 1 or is_usual):
            result[stem] = _stacked([result.pop(numbered[number]) for number in sorted(numbered)])
    return result


def _stacked(parts: list[Column]) -> Column:
    dtype = np.result_type(*(part.dtype for part in parts))

    def fetch(start: int, stop: int) -> Array:
        return np.stack([part.read(start, stop) for part in parts], 1, dtype=dtype)

    rows = parts[0].rows
    step = rows_in(BLOCK_BYTES // 4, dtype.itemsize * len(parts))
    return Column(dtype, (len(parts),), rows, BlockCache(fetch, rows, step))


def _leaves(name: str, values: Any) -> Iterator[tuple[str, Any]]:
    """A struct's fields by their paths. Hugging Face keeps a picture's file under `bytes`."""
    if not need("pyarrow", "arrow").types.is_struct(values.type):
        yield name, values
    elif [field.name for field in values.type] == ["bytes", "path"]:
        yield name, values.flatten()[0]
    else:
        for field, child in zip(values.type, values.flatten(), strict=True):
            yield from _leaves(f"{name}/{field.name}", child)


def _read_parquet(path: Path) -> Table:
    file, table = Parquet(path, path.name, "arrow"), {}

    def blocks(top: str, name: str) -> Iterator[Any]:
        for values in file.arrays(top, _PARQUET_ROWS):
            yield dict(_leaves(top, values))[name]

    for top in file.names if file.rows else ():
        # pandas saves its index so.
        for name, _ in (
            () if top.startswith("__index_") else _leaves(top, next(file.arrays(top, 1)))
        ):
            table[name] = _spooled(path, file.rows, functools.partial(blocks, top, name))
    return table


def _spooled(path: Path, rows: int, blocks: Callable[[], Iterator[Any]]) -> Column:
    """Missing numbers are NaN. The column is copied when it is first read."""
    has_nulls, like = False, None
    for values in blocks():
        has_nulls |= bool(values.null_count)
        if like is None and values.null_count < len(values):
            like = to_numpy(values.drop_null()[:1], "arrow")
        if like is not None and like.dtype.kind not in "biuf":
            break
    if like is None or like.dtype == OPAQUE:
        return Column(OPAQUE, (), rows, lambda start, stop: np.zeros(stop - start, OPAQUE))
    dtype, shape = dtype_of(like), like.shape[1:]
    has_nulls &= dtype.kind in "biuf"
    if has_nulls and dtype.kind != "f":
        dtype = WHOLE

    def convert(values: Any) -> Array:
        if not has_nulls:
            return to_numpy(values, "arrow")
        block = np.full((len(values), *shape), np.nan, dtype)
        if values.null_count < len(values):
            block[np.asarray(values.is_valid())] = to_numpy(values.drop_null(), "arrow")
        return block

    @functools.cache
    def copy() -> Column:
        with blame(path.name):
            return spooled(map(convert, blocks()))

    column = Column(dtype, shape, rows, lambda start, stop: copy().read(start, stop))
    return dataclasses.replace(column, object_bytes=max(column.object_bytes, size_of(like)))


def open_lance(path: Path) -> Any:
    # Caches would grow with the table, each of whose rows is read once.
    settings = {"metadata_cache_size_bytes": 8 << 20, "index_cache_size_bytes": 0}
    return need("lance", "lance").dataset(str(path.resolve()), **settings)


def _read_lance(path: Path) -> Table:
    data = open_lance(path)
    rows = data.count_rows()

    def column(name: str) -> Column:
        def fetch(start: int, stop: int) -> Array:
            return to_numpy(data.take(np.arange(start, stop), [name])[name], "lance")

        like = fetch(0, 1)
        cache = BlockCache(fetch, rows, rows_in(BLOCK_BYTES, size_of(like)))
        return Column(dtype_of(like), like.shape[1:], rows, cache, object_bytes=size_of(like))

    return {name: column(name) for name in data.schema.names if rows}
