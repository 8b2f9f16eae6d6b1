"""An upload: rows for any number of episodes, stored whole or not at all."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from replaysvc_core.arrays import DTYPES, Array, Columns, flatten
from replaysvc_core.checks import brief, check_count, check_name
from replaysvc_core.codecs import (
    CODECS,
    DEFAULT_CODEC,
    BadChunk,
    PackedChunks,
    rows_per_chunk,
)
from replaysvc_core.errors import InvalidInput, SchemaError
from replaysvc_core.fields import LARGE_ROW_BYTES, parse_field
from replaysvc_core.messages import Json, Message
from replaysvc_core.schema import Table
from replaysvc_core.strings import size_of, to_values
from replaysvc_core.tags import Tags, check_tags
from replaysvc_core.update import ROW_MASK

# What a row costs in memory even if it has no fields.
_ROW_BYTES = 16

_REPLY_KEYS = {"allowance": "room"}
_RUN_COLUMNS = 6
# Far past any episode's end, and far from overflowing.
_MAX_OFFSET = 2**62
# How much a writer puts into one request, until a store has said what suits it.
UPLOAD_BYTES = 4 << 20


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


class Link(NamedTuple):
    """The episode that a new one follows in its chain."""

    episode: str
    # The rows that it was given. If it has another number, or is unknown, the chain has a gap.
    # None is for a link made by hand, which is refused in such a case.
    rows: int | None = None


class Trimmed(NamedTuple):
    """What a copy of an episode lacks: its rows before this one, and the sum of their rewards."""

    first_row: int
    score: float


@dataclasses.dataclass
class Runs:
    """Any number of runs, as columns."""

    ids: list[str]
    # Its rows are each run's offset (-1 for None), table, rows, end, first tick and last tick.
    matrix: Array
    # By the run's number.
    tags: dict[int, Tags] = dataclasses.field(default_factory=dict)
    follows: dict[int, Link] = dataclasses.field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.ids)

    @classmethod
    def of(cls, runs: Sequence[Run]) -> Runs:
        numbers, tick = [], 0
        for run in runs:
            offset = -1 if run.offset is None else run.offset
            ticks = run.ticks or (tick, tick + max(0, run.rows - 1))
            numbers.append((offset, run.table, run.rows, run.end, *ticks))
            tick += run.rows
        tags = {number: run.tags for number, run in enumerate(runs) if run.tags}
        matrix = np.array(numbers, np.int64).reshape(-1, _RUN_COLUMNS).T
        return cls([run.episode for run in runs], matrix, tags)

    def to_list(self) -> list[Run]:
        runs = []
        for number, (offset, table, rows, end, *ticks) in enumerate(self.matrix.T.tolist()):
            where = None if offset < 0 else offset, table, rows, bool(end)
            runs.append(Run(self.ids[number], *where, tuple(ticks), self.tags.get(number)))
        return runs


@dataclasses.dataclass
class Upload:
    """Tables of rows, and the runs that say which episode each row belongs to."""

    tables: list[Table]
    runs: Runs
    # Running episodes that are still alive, though they have no rows here.
    touch: list[str] = dataclasses.field(default_factory=list)
    # Whether its steps earn credit with the dataset's limiter.
    limited: bool = True
    # Whether runs that only repeat rows set their tags too. Otherwise, if someone has changed the
    # tags since, a repeat leaves them. A run without rows always sets its tags.
    retags: bool = False
    # By id, the episodes that may start past row 0.
    trimmed: dict[str, Trimmed] = dataclasses.field(default_factory=dict)
    # Whether its writer is waiting for the limiter. Only the viewer is told.
    held: bool = False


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
    # A shard whose limiter has not started gives no lead.
    lead: float | None = None
    allowance: int | None = None
    # How many bytes of rows one upload should hold, when that many are waiting.
    request_bytes: int = UPLOAD_BYTES

    def to_json(self) -> Json:
        return {_REPLY_KEYS.get(key, key): value for key, value in vars(self).items()}

    @classmethod
    def from_json(cls, data: Json) -> AppendReply:
        keys = {
            field.name: _REPLY_KEYS.get(field.name, field.name) for field in dataclasses.fields(cls)
        }
        return cls(**{name: data[key] for name, key in keys.items() if key in data})


def untyped_dtype(array: Array) -> str:
    """What Python numbers are stored as when nothing says otherwise."""
    return "float32" if array.dtype.kind == "f" else array.dtype.name


def table_from_columns(arrays: Any) -> Table:
    """A table from `{field: [rows, ...]}`."""
    table = Table(0, {})
    for name, value in flatten(arrays).items():
        column, untyped = to_values(name, value)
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


def encode_upload(upload: Upload, *, runs_as_json: bool = False) -> Message:
    """The body of `POST .../append`; docs/reference/http.md describes it.

    A server of the first release takes only `runs_as_json`, which for one run is also quicker.
    """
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
    runs = upload.runs
    header: Json = {"tables": tables, "touch": upload.touch, "limited": upload.limited}
    header |= {key: own for key in ("retags", "trimmed", "held") if (own := getattr(upload, key))}
    if runs.follows:
        header["follows"] = [(number, *link) for number, link in runs.follows.items()]
    if runs_as_json or len(runs) < 2:
        return Message(header | {"runs": runs.to_list()}, arrays)
    if runs.tags:
        header["tags"] = list(runs.tags.items())
    ids = np.frombuffer("/".join(runs.ids).encode(), np.uint8)
    return Message(header, arrays | {"runs": runs.matrix, "ids": ids})


def decode_upload(message: Message, reserve: Callable[[int], None]) -> Upload:
    """The reverse of `encode_upload`. Raises InvalidInput.

    It trusts nothing in the message, but leaves the store to check the ids of new episodes.
    `reserve` is given the decoded size before that much is allocated, and may raise.
    """
    try:
        specs = message.header["tables"]
        size = sum(map(size_of, message.arrays.values())) + sum(map(_decoded_size, specs))
        reserve(size)
        tables = [_table(message, number, spec) for number, spec in enumerate(specs)]
        if "runs" in message.header:
            runs = Runs.of([_run(Run(*run)) for run in message.header["runs"]])
        else:
            runs = _runs(message)
        _check_runs(runs, [table.rows for table in tables] or [0])
        for number, episode, rows in message.header.get("follows", ()):
            runs.follows[check_count(number, "a run with a link", 0, len(runs) - 1)] = Link(
                check_name(episode, "follows"), None if rows is None else check_count(rows, "rows")
            )
        touch = list(message.header.get("touch", ()))
        if not set(map(type, touch)) <= {str}:
            raise TypeError("touch must list episodes' ids")
        trimmed = {
            episode: Trimmed(check_count(row, "a first row", 0, ROW_MASK), float(score))
            for episode, (row, score) in message.header.get("trimmed", {}).items()
        }
    except InvalidInput:
        raise
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError, BadChunk) as error:
        raise InvalidInput(f"not a valid upload: {type(error).__name__}: {error}") from None
    limited, retags = (
        message.header.get("limited") is not False,
        message.header.get("retags") is True,
    )
    return Upload(tables, runs, touch, limited, retags, trimmed)


def _decoded_size(spec: dict[str, Any]) -> int:
    compressed = spec.get("compressed", {}).items()
    row_bytes = sum(parse_field(name, field).row_bytes for name, field in compressed)
    return check_count(spec["rows"], "rows", 1) * (row_bytes + _ROW_BYTES)


def _table(message: Message, number: int, spec: dict[str, Any]) -> Table:
    table = Table(int(spec["rows"]), {})
    for name in dict.fromkeys(spec["fields"]):
        if not isinstance(name, str):
            raise TypeError(f"field name {brief(name)} is not a string")
        if name in spec.get("compressed", {}):
            field = parse_field(name, spec["compressed"][name])
            packed = PackedChunks(
                *(message.arrays[f"{number}/{part}/{name}"] for part in ("chunks", "sizes"))
            )
            column = np.empty((table.rows, *field.shape), field.dtype)
            _decompress(packed, column)
            table.chunks[name] = packed
        else:
            column = message.arrays[f"{number}/rows/{name}"]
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


def _run(run: Run) -> Run:
    """A run as JSON gave it, with its types checked."""
    ticks = None
    if run.ticks is not None:
        first, last = (check_count(tick, "a tick") for tick in run.ticks)
        ticks = first, last
    if not isinstance(run.end, bool):
        raise TypeError("a run's end must be true or false")
    return Run(
        check_name(run.episode, "an episode's id"),
        None if run.offset is None else min(check_count(run.offset, "offset"), _MAX_OFFSET),
        check_count(run.table, "a run's table"),
        check_count(run.rows, "a run's rows"),
        run.end,
        ticks,
        None if run.tags is None else check_tags(run.tags),
    )


def _runs(message: Message) -> Runs:
    text, matrix = message.arrays["ids"].tobytes(), message.arrays["runs"]
    count = text.count(b"/") + 1
    if matrix.dtype != np.int64 or matrix.shape != (_RUN_COLUMNS, count):
        raise ValueError(f"runs must be int64 [{_RUN_COLUMNS}, {count}], a column for each id")
    tags = {
        check_count(number, "a run with tags", 0, count - 1): check_tags(own)
        for number, own in message.header.get("tags", ())
    }
    return Runs(text.decode().split("/"), matrix, tags)


def _check_runs(runs: Runs, sizes: list[int]) -> None:
    """`sizes` are the tables' numbers of rows."""
    total, matrix = sum(sizes), runs.matrix
    ranges = {
        "offset": (-1, _MAX_OFFSET),
        "table": (0, len(sizes) - 1),
        "rows": (0, total),
        "end": (0, 1),
        "first tick": (0, total),
        "last tick": (0, total),
    }
    extremes = matrix if len(runs) < 3 else np.stack([matrix.min(1), matrix.max(1)], 1)
    for (name, (low, high)), values in zip(ranges.items(), extremes.tolist(), strict=True):
        if not all(low <= value <= high for value in values):
            raise ValueError(f"a run's {name} must be from {low} to {high}")
    covered = (
        matrix[2] if len(runs) == len(sizes) == 1 else np.bincount(matrix[1], matrix[2], len(sizes))
    )
    if covered.tolist() != sizes:
        raise InvalidInput("not a valid upload: the runs do not add up to the tables' rows")
