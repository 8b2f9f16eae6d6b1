"""How a caller's rows become stored ones, whose action and reward led to their observation.

| aligned | a row's action | its reward, and whether it ended |
| --- | --- | --- |
| "to" | led to its observation | led to it |
| "from" | was taken at its observation | came of that action |
| "action" | was taken at its observation | led to it |
"""

from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any, Literal, get_args

import numpy as np

from replaysvc_core.arrays import Array, flatten, to_array
from replaysvc_core.checks import brief
from replaysvc_core.errors import InvalidInput, SchemaError
from replaysvc_core.fields.names import ENDINGS, FLAGS, SET, goes_with_action, is_outcome
from replaysvc_core.fields.ragged import cut_to_sizes
from replaysvc_core.schema import Schema, Table
from replaysvc_core.strings import objects
from replaysvc_core.upload import table_from_columns

Aligned = Literal["to", "from", "action"]
_ENDS = ("is_terminal", "is_last")


def check_aligned(aligned: Any) -> None:
    if not isinstance(aligned, str) or aligned not in get_args(Aligned):
        raise InvalidInput(f"aligned must be one of {get_args(Aligned)}, got {brief(aligned)}")


def moving(names: Iterable[str], aligned: str, schema: Schema, *, needs_action: bool) -> list[str]:
    """Those of a row's fields that belong in the next stored row."""
    roles = {name: schema.role_of(name.removeprefix(SET)) for name in names}
    declared = (field for field in schema.fields.values() if field.role == "action")
    if needs_action and "action" not in roles.values() and not any(f.optional for f in declared):
        raise SchemaError(
            f"aligned={aligned!r} found no action in this row: name it 'action', or declare its "
            "field with role='action'"
        )
    moves = is_outcome if aligned == "from" else goes_with_action
    moved = [name for name, role in roles.items() if moves(name.removeprefix(SET), role)]
    # A row with no step of its own, such as a final observation, keeps its flags.
    return moved + [name for name in _ENDS if name in roles and moved and aligned == "from"]


def last_step(table: Table, schema: Schema) -> Table | None:
    """For rows aligned "from" that nothing follows: the rows that hold their steps, if any.

    Their other fields are absent, and hold the values of the row before.
    """
    if not (moved := moving(table.columns, "from", schema, needs_action=False)):
        return None
    seen = [n for n in table.columns if n not in (*moved, *FLAGS) and not n.startswith(SET)]
    seen = [name for name in seen if schema.role_of(name) != "log"]
    absent = {SET + name: np.zeros(table.rows, bool) for name in seen}
    return table.only([*moved, *seen]).with_columns(absent)


def names_an_ending(row: Container[str]) -> bool:
    return "terminated" in row or "truncated" in row or "done" in row


def with_ending_flags(
    row: Mapping[str, Any], schema: Schema, as_flags: Callable[[str, Any], Any]
) -> dict[str, Any]:
    """A row, or columns, with `is_terminal` and `is_last` in place of Gymnasium's words.

    A word that is also a field of the dataset stays too.
    """
    words = [name for name in (*ENDINGS, "done") if name in row]
    result = {name: v for name, v in row.items() if name not in words or name in schema.fields}
    if words == ["done"]:
        if "done" in schema.fields:
            return result
        raise SchemaError(
            "`done` alone is ambiguous: give `terminated` for a true end and `truncated` for a "
            "time limit, or declare the field 'done' to store it as it is"
        )
    for flag, sources in ("is_terminal", ["terminated"]), ("is_last", words):
        for name in (name for name in (flag, *sources) if name in row):
            result[flag] = as_flags(name, row[name]) | as_flags(flag, result.get(flag, False))
    return result


def flag_column(name: str, value: Any) -> Array:
    """Booleans, from a column of them in any type."""
    column = to_array(name, value)[0]
    flags = column.astype(bool)
    if column.shape[1:] not in ((), (1,)) or (flags != column).any():
        raise SchemaError(f"field {name!r} must be one true or false value, got {brief(value)}")
    return flags.reshape(-1)


def check_only_last_ends(ends: Array) -> None:
    if ends[:-1].any():
        raise InvalidInput(
            f"row {ends.argmax()} is terminated or truncated, but more rows follow: store those "
            "as another episode"
        )


def episode_table(
    arrays: Any, aligned: str, known: Schema, get_schema: Callable[[], Schema]
) -> Table:
    """A whole episode as it is stored. It asks for a fresh schema only if it must."""
    columns = cut_to_sizes(flatten(arrays))
    if aligned == "to" and not names_an_ending(columns):
        return table_from_columns(columns, known)
    schema = get_schema()
    if names_an_ending(columns):
        words = columns.keys() & ENDINGS
        columns = with_ending_flags(columns, schema, flag_column)
        if words:
            check_only_last_ends(columns["is_last"])
    if aligned == "to":
        return table_from_columns(columns, schema)
    moved = moving(columns, aligned, schema, needs_action=True)
    # Beside a final observation, flags may have a value for each row or for each step.
    moved = [n for n in moved if n not in _ENDS or len(columns[n]) == len(columns[moved[0]])]
    seen = table_from_columns({name: c for name, c in columns.items() if name not in moved}, schema)
    if not moved:
        return seen
    steps = table_from_columns({name: columns[name] for name in moved})
    if steps.rows not in (seen.rows, seen.rows - (aligned == "from")):
        raise SchemaError(f"there are {seen.rows} observations for {steps.rows} actions")
    if aligned == "from" and steps.rows == seen.rows:
        seen = _with_absent_row(seen, schema)
    delayed = {name: np.concatenate([_filler(name, c), c]) for name, c in steps.columns.items()}
    return seen.beside(Table(0, {n: c[: seen.rows] for n, c in delayed.items()}, steps.untyped))


def _filler(name: str, column: Array) -> Array:
    if column.dtype.hasobject:
        return objects([column[0][:0]])
    return np.full((1, *column.shape[1:]), name == "discount", column.dtype)


def _with_absent_row(seen: Table, schema: Schema) -> Table:
    rows = seen.take(np.append(np.arange(seen.rows), seen.rows - 1))
    for name, column in list(rows.columns.items()):
        if name in FLAGS or (schema.role_of(name) == "log" and not column.dtype.hasobject):
            column[-1] = 0
        if name not in FLAGS and not name.startswith(SET):
            rows.columns.setdefault(SET + name, np.ones(rows.rows, bool))[-1] = False
    return rows
