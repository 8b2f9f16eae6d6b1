"""Reads the body of an append, trusting nothing in it."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from replaysvc.engine.limits import Limits
from replaysvc_client._core.arrays import DTYPES, Array
from replaysvc_client._core.checks import brief, check_count, check_tags
from replaysvc_client._core.codecs import BadChunk, decode_chunk, rows_per_chunk, split_chunks
from replaysvc_client._core.frames import Frame
from replaysvc_client._core.schema import Table, parse_field
from replaysvc_client._core.upload import Run, Upload
from replaysvc_client.errors import InvalidInput

# What a row costs in memory even if it has no fields.
_ROW_BYTES = 16


def decode_upload(frame: Frame, limits: Limits, reserve: Callable[[int], None]) -> Upload:
    """`reserve` is given the decoded size before that much is allocated."""
    try:
        specs = frame.header["tables"]
        size = sum(array.nbytes for array in frame.arrays.values()) + sum(map(_decoded_size, specs))
        limits.check("max_decoded_bytes", size, "the decoded size of the upload in bytes")
        reserve(size)
        tables = [_table(frame, number, spec) for number, spec in enumerate(specs)]
        total = sum(table.rows for table in tables)
        runs = [_run(Run(*run), len(tables), total, limits) for run in frame.header["runs"]]
        touch = [
            limits.check_name(name, "an episode's id") for name in frame.header.get("touch", ())
        ]
    except InvalidInput:
        raise
    except (KeyError, TypeError, ValueError, AttributeError, BadChunk) as error:
        raise InvalidInput(f"not a valid upload: {type(error).__name__}: {error}") from None
    covered = [0] * max(1, len(tables))
    for run in runs:
        covered[run.table] += run.rows
    if covered != ([table.rows for table in tables] or [0]):
        raise InvalidInput("not a valid upload: the runs do not add up to the tables' rows")
    return Upload(tables, runs, touch, frame.header.get("limited") is not False)


def _decoded_size(spec: dict[str, Any]) -> int:
    compressed = spec.get("compressed", {}).items()
    row_bytes = sum(parse_field(name, field).row_bytes for name, field in compressed)
    return check_count(spec["rows"], "rows", 1) * (row_bytes + _ROW_BYTES)


def _table(frame: Frame, number: int, spec: dict[str, Any]) -> Table:
    table = Table(int(spec["rows"]), {})
    for name in dict.fromkeys(spec["fields"]):
        if not isinstance(name, str):
            raise TypeError(f"field name {brief(name)} is not a string")
        if name in spec.get("compressed", {}):
            field = parse_field(name, spec["compressed"][name])
            data, sizes = (frame.arrays[f"{number}/{part}/{name}"] for part in ("chunks", "sizes"))
            column = np.empty((table.rows, *field.shape), field.dtype)
            _decompress(data, sizes, column)
            table.chunks[name] = data, sizes
        else:
            column = frame.arrays[f"{number}/rows/{name}"]
            if column.shape[:1] != (table.rows,):
                raise ValueError(f"field {brief(name)} does not have {table.rows} rows")
        table.columns[name] = column
    table.untyped = {name: DTYPES[dtype].name for name, dtype in spec.get("untyped", {}).items()}
    return table


def _decompress(data: Array, sizes: Array, column: Array) -> None:
    step = rows_per_chunk(column[:1].nbytes)
    if sizes.dtype != np.int64 or sizes.shape != (math.ceil(len(column) / step),):
        raise ValueError(f"expected one int64 size for each chunk of {step} rows")
    for number, chunk in enumerate(split_chunks(data, sizes)):
        decode_chunk(chunk, column[number * step : (number + 1) * step])


def _run(run: Run, tables: int, total: int, limits: Limits) -> Run:
    ticks = None
    if run.ticks is not None:
        first, last = (check_count(tick, "a tick", 0, total) for tick in run.ticks)
        ticks = first, last
    if not isinstance(run.end, bool):
        raise TypeError("a run's end must be true or false")
    return Run(
        limits.check_name(run.episode, "an episode's id"),
        None if run.offset is None else check_count(run.offset, "offset"),
        check_count(run.table, "a run's table", 0, max(0, tables - 1)),
        check_count(run.rows, "a run's rows"),
        run.end,
        ticks,
        None if run.tags is None else check_tags(run.tags),
    )
