"""An upload: rows for any number of episodes, stored whole or not at all."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from replaysvc_client._core.arrays import DTYPES, Array, Columns, flatten, to_array
from replaysvc_client._core.checks import Tags, brief, check_count, check_tags
from replaysvc_client._core.codecs import (
    CODECS,
    DEFAULT_CODEC,
    BadChunk,
    PackedChunks,
    rows_per_chunk,
)
from replaysvc_client._core.frames import Frame, Json
from replaysvc_client._core.schema import LARGE_ROW_BYTES, Table, parse_field
from replaysvc_client.errors import InvalidInput, SchemaError

# What a row costs in memory even if it has no fields.
_ROW_BYTES = 16

_REPLY_KEYS = {"allowance": "room"}


class Run(NamedTuple):
    """The next `rows` rows of table number `table`, which belong to one episode."""

    episode: str
    offset: int | None
    table: int
    rows: int
    end: bool = False
    # Where its first and last row stood among the upload's rows as they were produced.
    # Erasure uses this to tell which of several interleaved episodes holds the oldest row.
    ticks: tuple[int, int] | None = None
    tags: Tags | None = None


@dataclasses.dataclass
class Upload:
    """Tables of rows, and the runs that say which episode each row belongs to."""

    tables: list[Table]
    runs: list[Run]
    # Running episodes that are still alive, though they have no rows here.
    touch: list[str] = dataclasses.field(default_factory=list)
    # Whether its steps earn credit with the dataset's limiter.
    limited: bool = True


@dataclasses.dataclass(frozen=True)
class AppendReply:
    """What an upload did, and what a writer needs to pace itself and keep its episodes open."""

    # The number of rows that were new.
    stored: int
    # The ids in it of episodes that were erased before, and so were not stored again.
    erased: list[str]
    idle_timeout: float = 0.0
    running_episodes: int = 0
    # With a limiter: the rows that learners are owed, and the steps that paced writers may add.
    lead: float | None = None
    allowance: int | None = None

    def to_json(self) -> Json:
        return {_REPLY_KEYS.get(key, key): value for key, value in vars(self).items()}

    @classmethod
    def from_json(cls, data: Json) -> AppendReply:
        return cls(*(data[_REPLY_KEYS.get(f.name, f.name)] for f in dataclasses.fields(cls)))


def untyped_dtype(array: Array) -> str:
    """What Python numbers are stored as when nothing says otherwise."""
    return "float32" if array.dtype.kind == "f" else array.dtype.name


def table_from_columns(arrays: Any) -> Table:
    """A table from `{field: [rows, ...]}`."""
    table = Table(0, {})
    for name, value in flatten(arrays).items():
        column, untyped = to_array(name, value)
        if not column.ndim:
            raise SchemaError(f"field {brief(name)} is a single value; expected one for each row")
        if table.columns and len(column) != table.rows:
            raise SchemaError(
                f"field {brief(name)} has {len(column)} rows, but "
                f"{brief(next(iter(table.columns)))} has {table.rows}"
            )
        table.rows, table.columns[name] = len(column), column
        if untyped:
            table.untyped[name] = untyped_dtype(column)
    if not table.columns:
        raise SchemaError("there are no fields to store")
    return table


def check_is_first(flags: Array, offset: int, episode: str) -> None:
    """Refuse an `is_first` past row 0, among rows that start at number `offset`."""
    skip = int(offset == 0)
    if flags[skip:].any():
        row = offset + skip + int(flags[skip:].nonzero()[0][0])
        raise SchemaError(
            f"field 'is_first' is true at row {row} of episode {brief(episode)}; only row 0 "
            "can be first, so store what follows as another episode"
        )


def encode_upload(upload: Upload) -> Frame:
    """The body of `POST .../append`; docs/reference/http.md describes it."""
    arrays: Columns = {}
    tables = []
    for number, table in enumerate(upload.tables):
        compressed = {}
        for name, column in table.columns.items():
            if table.rows and column.nbytes >= table.rows * LARGE_ROW_BYTES:
                data, sizes = CODECS[DEFAULT_CODEC].encode_column(column)
                arrays[f"{number}/chunks/{name}"], arrays[f"{number}/sizes/{name}"] = data, sizes
                compressed[name] = {"dtype": column.dtype.name, "shape": column.shape[1:]}
            else:
                arrays[f"{number}/rows/{name}"] = column
        tables.append(
            {
                "rows": table.rows,
                "fields": list(table.columns),
                "untyped": table.untyped,
                "compressed": compressed,
            }
        )
    header = {"tables": tables, "runs": upload.runs, "touch": upload.touch}
    return Frame(header | {"limited": upload.limited}, arrays)


def decode_upload(
    frame: Frame, reserve: Callable[[int], None], check_id: Callable[[object], str]
) -> Upload:
    """The reverse of `encode_upload`, trusting nothing in the frame. Raises InvalidInput.

    `reserve` is given the decoded size before that much is allocated, and `check_id` each episode
    id. Either may raise.
    """
    try:
        specs = frame.header["tables"]
        size = sum(array.nbytes for array in frame.arrays.values()) + sum(map(_decoded_size, specs))
        reserve(size)
        tables = [_table(frame, number, spec) for number, spec in enumerate(specs)]
        total = sum(table.rows for table in tables)
        runs = [_run(Run(*run), len(tables), total, check_id) for run in frame.header["runs"]]
        touch = [check_id(name) for name in frame.header.get("touch", ())]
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
            packed = PackedChunks(
                *(frame.arrays[f"{number}/{part}/{name}"] for part in ("chunks", "sizes"))
            )
            column = np.empty((table.rows, *field.shape), field.dtype)
            _decompress(packed, column)
            table.chunks[name] = packed
        else:
            column = frame.arrays[f"{number}/rows/{name}"]
            if column.shape[:1] != (table.rows,):
                raise ValueError(f"field {brief(name)} does not have {table.rows} rows")
        table.columns[name] = column
    table.untyped = {name: DTYPES[dtype].name for name, dtype in spec.get("untyped", {}).items()}
    return table


def _decompress(packed: PackedChunks, column: Array) -> None:
    sizes, step = packed.sizes, rows_per_chunk(column[:1].nbytes)
    if sizes.dtype != np.int64 or sizes.shape != (math.ceil(len(column) / step),):
        raise ValueError(f"expected one int64 size for each chunk of {step} rows")
    for number, chunk in enumerate(packed.unpack()):
        CODECS[DEFAULT_CODEC].decode_into(chunk, column[number * step : (number + 1) * step])


def _run(run: Run, tables: int, total: int, check_id: Callable[[object], str]) -> Run:
    ticks = None
    if run.ticks is not None:
        first, last = (check_count(tick, "a tick", 0, total) for tick in run.ticks)
        ticks = first, last
    if not isinstance(run.end, bool):
        raise TypeError("a run's end must be true or false")
    return Run(
        check_id(run.episode),
        None if run.offset is None else check_count(run.offset, "offset"),
        check_count(run.table, "a run's table", 0, max(0, tables - 1)),
        check_count(run.rows, "a run's rows"),
        run.end,
        ticks,
        None if run.tags is None else check_tags(run.tags),
    )
