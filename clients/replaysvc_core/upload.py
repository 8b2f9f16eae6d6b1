"""An upload: rows for any number of episodes, stored whole or not at all."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Annotated, Any, NamedTuple

import numpy as np
from msgspec import Meta

from replaysvc_core.arrays import DTYPES, Array, flatten
from replaysvc_core.checks import brief, check_count, check_name
from replaysvc_core.codecs import CODECS, DEFAULT_CODEC, BadChunk, PackedChunks, rows_per_chunk
from replaysvc_core.errors import InvalidInput, SchemaError
from replaysvc_core.fields import LARGE_ROW_BYTES
from replaysvc_core.fields.field import Pack
from replaysvc_core.fields.names import SET
from replaysvc_core.fields.ragged import cut_to_sizes, to_column
from replaysvc_core.ranges import matrix_row
from replaysvc_core.schema import Schema, Table
from replaysvc_core.strings import is_arrays, objects
from replaysvc_core.tags import Tags, check_tags
from replaysvc_core.update import ROW_MASK
from replaysvc_core.wire import Count

# What a row costs in memory even if it has no fields.
_ROW_BYTES = 16

_NO_SCHEMA = Schema()
_RUN_COLUMNS = 6
# Far past any episode's end, and far from overflowing.
_MAX_OFFSET = 2**62
# How much a writer puts into one request, until a store has said what suits it.
UPLOAD_BYTES = 4 << 20
# An episode's packers may hold a video encoder each.
_MOST_PACKERS = 256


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
    rows: Count | None = None


class Trimmed(NamedTuple):
    """What a copy of an episode lacks: its rows before this one, and the sum of their rewards."""

    first_row: Annotated[int, Meta(ge=0, le=ROW_MASK)]
    score: float


@dataclasses.dataclass
class Runs:
    """Any number of runs, as columns."""

    ids: list[str]
    # The properties name its rows, which are as in `Run`. An offset of -1 stands for None.
    matrix: Array
    # By the run's number.
    tags: dict[int, Tags] = dataclasses.field(default_factory=dict)
    follows: dict[int, Link] = dataclasses.field(default_factory=dict)

    offset, table, rows, end, first_tick, last_tick = map(matrix_row, range(_RUN_COLUMNS))

    def __len__(self) -> int:
        return len(self.ids)

    @classmethod
    def blank(cls, ids: list[str]) -> Runs:
        return cls(ids, np.zeros((_RUN_COLUMNS, len(ids)), np.int64))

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
    # Whether runs that only repeat rows add their tags too. Otherwise, if someone has changed the
    # tags since, a repeat leaves them. A run without rows always adds its tags.
    retags: bool = False
    # Whether its sender made the ids at random, so that rows which an erased id has had before
    # can only be a repeat. Otherwise row 0 under such an id starts a new episode.
    unique_ids: bool = False
    # By id, the episodes that may start past row 0.
    trimmed: dict[str, Trimmed] = dataclasses.field(default_factory=dict)
    # Whether its writer is waiting for the limiter. Only the viewer is told.
    held: bool = False


@dataclasses.dataclass(frozen=True)
class AppendReply:
    """What an upload did, and what a writer needs to pace itself and keep its episodes open."""

    # The numbers of rows and of episodes that were new.
    stored: int
    started: int
    idle_timeout: float = 0.0
    running_episodes: int = 0
    # With a limiter: the rows that learners are owed, and the steps that paced writers may add.
    # A shard whose limiter has not started gives no lead.
    lead: float | None = None
    allowance: int | None = None
    # How many bytes of rows one upload should hold, when that many are waiting.
    request_bytes: int = UPLOAD_BYTES
    # Whether a shard asks this writer to hold the whole dataset to its budget.
    asks_balance: bool = False


class Progress(NamedTuple):
    """What a dataset has had of one episode."""

    # The rows that it has been given, trimmed or not. 0 if the dataset holds no such episode.
    rows: int = 0
    ended: bool = False


def untyped_dtype(array: Array) -> str:
    """What Python numbers are stored as when nothing says otherwise."""
    return "float32" if array.dtype.kind == "f" else array.dtype.name


def table_from_columns(arrays: Any, schema: Schema = _NO_SCHEMA) -> Table:
    """A table from `{field: [rows, ...]}`. A field that is per episode may come as one value."""
    table, once, unshaped = Table(0, {}), {}, {}
    for name, value in cut_to_sizes(flatten(arrays)).items():
        column, untyped = to_column(name, value)
        if untyped:
            table.untyped[name] = untyped_dtype(column)
        spec = schema.episode_declarations.get(name.removeprefix(SET))
        if spec and not is_arrays(column):
            shape = () if name.startswith(SET) or column.dtype.hasobject else spec.get("shape")
            if shape is None and column.ndim:
                unshaped[name] = column
            if shape is None or column.ndim == len(shape):
                once[name] = objects([column]) if column.ndim else column[None]
                continue
        if not column.ndim:
            raise SchemaError(f"field {brief(name)} is a single value; expected one for each row")
        if table.columns and len(column) != table.rows:
            raise SchemaError(
                f"field {brief(name)} has {len(column)} rows, but "
                f"{brief(next(iter(table.columns)))} has {table.rows}"
            )
        table.rows, table.columns[name] = len(column), column
    if not table.columns:
        raise SchemaError("there are no fields to store")
    for name, column in unshaped.items():
        if len(column) == table.rows and (column == column[0]).all():
            raise SchemaError(
                f"field {brief(name)} is per episode, and {list(column.shape)} may be one value or "
                "one for each row: declare its shape"
            )
    return table.with_columns({name: value.repeat(table.rows) for name, value in once.items()})


def check_is_first(flags: Array, offset: int, episode: str) -> None:
    """Refuse an `is_first` past row 0, among rows that start at number `offset`."""
    skip = int(offset == 0)
    if flags[skip:].any():
        row = offset + skip + int(flags[skip:].nonzero()[0][0])
        raise SchemaError(
            f"field 'is_first' is true at row {row} of episode {brief(episode)}; only row 0 "
            "can be first, so store what follows as another episode"
        )


# By an episode's id: its next row, and the packers of its fields, which have had the rows before.
Packers = dict[str, tuple[int | None, dict[str, Pack]]]


def packed(tables: list[Table], runs: Runs, schema: Schema, packers: Packers) -> list[Table]:
    """The tables with their values packed, each episode's apart. It updates `packers`."""
    fields = [schema.to_pack(table) for table in tables] if schema.packed else [{}] * len(tables)
    if not (any(fields) or packers):
        return tables
    parts: list[dict[str, list[Array]]] = [{name: [] for name in names} for names in fields]
    done = [0] * len(tables)
    for run in runs.to_list():
        expected, packs = packers.pop(run.episode, (None, {}))
        packs = packs if expected == run.offset else {}
        for name, field in fields[run.table].items() if run.rows else ():
            rows = tables[run.table].columns[name][done[run.table] :][: run.rows]
            parts[run.table][name].append(packs.setdefault(name, field.kind.packer(field))(rows))
        if run.rows:
            done[run.table] += run.rows
        if packs and not run.end and len(packers) < _MOST_PACKERS:
            packers[run.episode] = None if run.offset is None else run.offset + run.rows, packs
    return [
        table.with_columns({name: np.concatenate(some) for name, some in columns.items() if some})
        for table, columns in zip(tables, parts, strict=True)
    ]


def compressed(upload: Upload) -> Upload:
    """The upload as it travels, in memory that no caller shares.

    A large column goes as chunks. Its place is kept by a column of no rows, which gives its type.
    """
    tables = []
    for given in upload.tables:
        tables.append(table := Table(given.rows, {}, given.untyped))
        for name, column in given.columns.items():
            if given.rows and column.nbytes >= given.rows * LARGE_ROW_BYTES:
                table.chunks[name], column = CODECS[DEFAULT_CODEC].encode_column(column), column[:0]
            table.columns[name] = column.copy()
    return dataclasses.replace(upload, tables=tables)


def decompressed(upload: Upload, reserve: Callable[[int], None]) -> Upload:
    """The reverse of `compressed`. Raises InvalidInput.

    It trusts nothing but the types, and leaves the store to check the ids of new episodes.
    `reserve` is given the decoded size before that much is allocated, and may raise.
    """
    runs = upload.runs
    try:
        reserve(sum(map(decoded_size, upload.tables)))
        tables = list(map(_decompressed, upload.tables))
        _check_runs(runs, [table.rows for table in tables] or [0])
    except InvalidInput:
        raise
    except (KeyError, ValueError, BadChunk) as error:
        raise InvalidInput(f"not a valid upload: {type(error).__name__}: {error}") from None
    for number in (*runs.tags, *runs.follows):
        check_count(number, "the number of a run", 0, len(runs) - 1)
    for link in runs.follows.values():
        check_name(link.episode, "follows")
    tags = {number: check_tags(given) for number, given in runs.tags.items()}
    return dataclasses.replace(
        upload, tables=tables, runs=Runs(runs.ids, runs.matrix, tags, runs.follows)
    )


def decoded_size(table: Table) -> int:
    columns = map(table.columns.__getitem__, table.chunks)
    row_bytes = sum(column.itemsize * math.prod(column.shape[1:]) for column in columns)
    return table.nbytes + check_count(table.rows, "rows", 1) * (row_bytes + _ROW_BYTES)


def _decompressed(table: Table) -> Table:
    columns = {}
    for name, column in table.columns.items():
        if name in table.chunks:
            column = np.empty((table.rows, *column.shape[1:]), DTYPES[column.dtype.name])
            _decompress(table.chunks[name], column)
        if column.shape[:1] != (table.rows,):
            raise ValueError(f"field {brief(name)} does not have {table.rows} rows")
        columns[name] = column
    untyped = {name: DTYPES[dtype].name for name, dtype in table.untyped.items()}
    return Table(table.rows, columns, untyped, table.chunks)


def _decompress(packed: PackedChunks, column: Array) -> None:
    sizes, step = packed.sizes, rows_per_chunk(max(1, column[:1].nbytes))
    if packed.data.dtype != np.uint8 or packed.data.ndim != 1:
        raise ValueError("expected chunks as one row of bytes")
    if sizes.dtype != np.int64 or sizes.shape != (math.ceil(len(column) / step),):
        raise ValueError(f"expected one int64 size for each chunk of {step} rows")
    for number, chunk in enumerate(packed.unpack()):
        CODECS[DEFAULT_CODEC].decode_into(chunk, column[number * step : (number + 1) * step])


def _check_runs(runs: Runs, sizes: list[int]) -> None:
    """`sizes` are the tables' numbers of rows."""
    total, matrix = sum(sizes), runs.matrix
    if matrix.dtype != np.int64 or matrix.shape != (_RUN_COLUMNS, len(runs)):
        raise ValueError(f"runs must be int64 [{_RUN_COLUMNS}, {len(runs)}], a column for each id")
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
        runs.rows
        if len(runs) == len(sizes) == 1
        else np.bincount(runs.table, runs.rows, len(sizes))
    )
    if covered.tolist() != sizes:
        raise InvalidInput("not a valid upload: the runs do not add up to the tables' rows")
