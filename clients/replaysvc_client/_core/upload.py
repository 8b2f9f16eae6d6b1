"""An upload: rows for any number of episodes, stored whole or not at all."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

from replaysvc_client._core.arrays import Array, Columns, flatten, to_array
from replaysvc_client._core.checks import Tags, brief
from replaysvc_client._core.codecs import encode_column, join_chunks
from replaysvc_client._core.frames import Frame
from replaysvc_client._core.schema import LARGE_ROW_BYTES, Table
from replaysvc_client.errors import SchemaError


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
    tables: list[Table]
    runs: list[Run]
    # Running episodes that are still alive, though they have no rows here.
    touch: list[str] = dataclasses.field(default_factory=list)
    # Whether its steps earn credit with the dataset's limiter.
    limited: bool = True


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
    """The body of `POST .../append`; docs/http.md describes it."""
    arrays: Columns = {}
    tables = []
    for number, table in enumerate(upload.tables):
        compressed = {}
        for name, column in table.columns.items():
            if table.rows and column.nbytes >= table.rows * LARGE_ROW_BYTES:
                data, sizes = join_chunks(encode_column(column))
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
