"""The form in which a writer's small uploads travel, so that many become one at little cost.

A server parses each layout of fields once, and joins columns as bytes.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import msgspec
import numpy as np

from replaysvc_core.arrays import DTYPES
from replaysvc_core.codecs import PackedChunks
from replaysvc_core.errors import InvalidInput
from replaysvc_core.messages import Buffer
from replaysvc_core.schema import Table
from replaysvc_core.tags import Tags
from replaysvc_core.upload import Link, Runs, Upload
from replaysvc_core.wire import Count, Positive

SMALL_BYTES = 1 << 16
_RUN_BYTES = Runs.blank([""]).matrix.nbytes
# Each field's name, dtype and shape; and `Table.untyped`.
_Layout = tuple[list[tuple[str, str, list[Count]]], dict[str, str]]


class _Table(msgspec.Struct, array_like=True):
    """A table as `compressed` gives it."""

    layout: bytes
    rows: Positive
    columns: list[bytes]
    # For each large field, its chunks and their sizes.
    chunks: dict[str, tuple[bytes, list[Count]]]


class _Upload(msgspec.Struct, array_like=True):
    """An upload that has unique ids, and whose other options are at their defaults."""

    tables: list[_Table]
    ids: list[str]
    # `Runs.matrix`, one run after another.
    runs: bytes
    tags: dict[Count, Tags]
    follows: dict[Count, Link]
    touch: list[str]


_decode = msgspec.msgpack.Decoder(_Upload).decode


def pack_small(upload: Upload) -> bytes | None:
    """A writer's compressed upload; None if it is not small, or has text or files."""
    tables, size = [], 0
    for table in upload.tables:
        columns = table.columns.values()
        size += table.nbytes + sum(chunks.data.nbytes for chunks in table.chunks.values())
        if size > SMALL_BYTES or any(column.dtype.hasobject for column in columns):
            return None
        fields = [(name, _name_of(c.dtype), c.shape[1:]) for name, c in table.columns.items()]
        chunks = {n: (data.tobytes(), sizes.tolist()) for n, (data, sizes) in table.chunks.items()}
        layout = msgspec.msgpack.encode((fields, table.untyped))
        tables.append(_Table(layout, table.rows, [column.tobytes() for column in columns], chunks))
    runs = upload.runs
    small = _Upload(
        tables, runs.ids, runs.matrix.T.tobytes(), runs.tags, runs.follows, upload.touch
    )
    try:
        body = msgspec.msgpack.encode(small)
    except (OverflowError, UnicodeEncodeError):
        # Tags may hold any integer, and any string.
        return None
    return body if len(body) <= SMALL_BYTES else None


def unpack_together(bodies: Sequence[Buffer]) -> Upload:
    """One compressed upload, in which the rows of each come after those of the one before.

    Raises InvalidInput if any is malformed, or has runs that do not add up to its own tables.
    """
    try:
        return _joined([_decode(body) for body in bodies])
    except (msgspec.MsgspecError, ValueError, KeyError, OverflowError, RecursionError) as error:
        raise InvalidInput(f"not a valid upload: {error!r:.300}") from None


def _joined(uploads: list[_Upload]) -> Upload:
    kinds: dict[Hashable, tuple[int, list[_Table]]] = {}
    runs, touch, shifts, numbers, sizes = Runs.blank([]), list[str](), [], list[int](), []
    rows = 0
    for upload in uploads:
        first, count = len(runs.ids), len(upload.ids)
        if (
            len(upload.runs) != count * _RUN_BYTES
            or max((*upload.tags, *upload.follows, -1)) >= count
        ):
            raise ValueError("its runs do not match their ids")
        shifts.append((count, len(upload.tables), len(numbers), rows))
        layouts = set()
        for table in upload.tables:
            # Runs take a table's rows in their own order, so an upload's tables stay apart. And
            # a last chunk may be short, so nothing can follow it.
            is_apart = table.chunks or table.layout in layouts
            layouts.add(table.layout)
            kind = id(table) if is_apart else table.layout
            number, alike = kinds.setdefault(kind, (len(kinds), []))
            numbers.append(number)
            sizes.append(table.rows)
            alike.append(table)
            rows += table.rows
        runs.tags.update((first + run, tags) for run, tags in upload.tags.items())
        runs.follows.update((first + run, link) for run, link in upload.follows.items())
        runs.ids += upload.ids
        touch += upload.touch
    matrix = np.frombuffer(b"".join([upload.runs for upload in uploads]), np.int64)
    runs.matrix = matrix.reshape(len(runs), _RUN_BYTES // 8).T.copy()
    counts, *each = np.array(shifts).T
    table_counts, first_tables, first_ticks = (column.repeat(counts) for column in each)
    has_rows = runs.rows != 0
    tables = (runs.table + first_tables) * has_rows
    if (has_rows & ((runs.table < 0) | (runs.table >= table_counts))).any() or sizes != [
        *np.bincount(tables[has_rows], runs.rows[has_rows], len(sizes))
    ]:
        raise ValueError("its runs do not add up to its tables' rows")
    runs.table[:] = np.array([*numbers, 0])[tables]
    runs.matrix[4:] += first_ticks
    return Upload([_table(alike) for _, alike in kinds.values()], runs, touch, unique_ids=True)


def _table(alike: list[_Table]) -> Table:
    (fields, untyped), chunks = _layout(alike[0].layout), alike[0].chunks
    table = Table(sum(part.rows for part in alike), {}, untyped)
    given = zip(*(part.columns for part in alike), strict=True)
    for (name, dtype, shape), parts in zip(fields, given, strict=True):
        row_bytes = 0 if name in chunks else DTYPES[dtype].itemsize * math.prod(shape)
        if [*map(len, parts)] != [part.rows * row_bytes for part in alike]:
            raise ValueError(f"field {name!r} does not match its shape")
        column = np.frombuffer(bytearray().join(parts), DTYPES[dtype])
        table.columns[name] = column.reshape(0 if name in chunks else table.rows, *shape)
    for name, (data, sizes) in chunks.items():
        table.chunks[name] = PackedChunks(np.frombuffer(data, np.uint8), np.array(sizes, np.int64))
    return table


@functools.lru_cache(64)
def _layout(text: bytes) -> _Layout:
    return msgspec.msgpack.decode(text, type=_Layout)


@functools.cache
def _name_of(dtype: np.dtype[Any]) -> str:
    """numpy works it out anew at each call."""
    return dtype.name
