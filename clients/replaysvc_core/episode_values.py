"""Fields that are per episode: the value that comes with an episode's first row goes into all."""

from __future__ import annotations

from collections.abc import Container, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from replaysvc_core.arrays import Array
from replaysvc_core.checks import brief
from replaysvc_core.errors import SchemaError
from replaysvc_core.fields import Field
from replaysvc_core.fields.names import SET
from replaysvc_core.schema import FLAG, Table

# By episode: its value as a packed column of one row, or None if it has none.
Known = dict[Hashable, Array | None]


class Stretch(NamedTuple):
    """Some rows of one episode, in one of the tables."""

    episode: Hashable
    table: int
    start: int
    rows: int


def carried(
    name: str,
    field: Field,
    tables: Sequence[Table],
    stretches: Sequence[Stretch],
    known: Known,
    new: Container[Hashable],
) -> list[Table]:
    """The tables with the field in every row. Stretches are in order, and cover the tables.

    It adds the episodes that are `new` to `known`. An episode that is in neither takes the first
    value that it is given.
    """
    kind, given = field.kind, [_given(name, field, table) for table in tables]
    zeros, filled = kind.packed_zeros(field), [list[tuple[Array | None, int]]() for _ in tables]
    for episode, number, start, rows in stretches:
        column, is_set = given[number]
        if episode not in known and (episode in new or is_set[start]):
            if not (is_set[start] or field.optional):
                raise SchemaError(f"field {brief(name)} is missing from an episode's first row")
            known[episode] = column[start : start + 1].copy() if is_set[start] else None
        value = known.get(episode)
        if episode in known and len(column) and is_set[start : start + rows].any():
            again = column[start : start + rows][is_set[start : start + rows]]
            if value is None or not kind.same(again, value.repeat(len(again), 0)):
                raise SchemaError(
                    f"field {brief(name)} is per episode, so it cannot differ from what came with "
                    "the episode's first row"
                )
        filled[number].append((value, rows))
    result = []
    for table, parts in zip(tables, filled, strict=True):
        counts = [rows for _, rows in parts]
        column = np.concatenate([zeros if value is None else value for value, _ in parts])
        flags = np.array([value is not None for value, _ in parts]).repeat(counts)
        rest = table.only(table.columns.keys() - {name, SET + name})
        rest.chunks = {key: chunks for key, chunks in table.chunks.items() if key != name}
        own = {name: column.repeat(counts, 0)} | ({} if flags.all() else {SET + name: flags})
        result.append(rest.with_columns(own))
    return result


def _given(name: str, field: Field, table: Table) -> tuple[Array, Array]:
    """A table's packed values, and which rows have one."""
    if name not in table.columns:
        return np.zeros(0), np.zeros(table.rows, bool)
    flags = FLAG.kind.conform(
        SET + name, FLAG, table.columns.get(SET + name, np.ones(table.rows, bool))
    )
    return field.kind.conform(name, field, table.columns[name]), flags
