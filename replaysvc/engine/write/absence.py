"""Absent values in an upload: where they may be, what their cells hold, and the last step.

A step whose resulting observation is unknown is stored as an episode's last row, in which the
observations are absent and hold those of the row before.
"""

from collections.abc import Callable

import numpy as np

from replaysvc.storage.records import ENDS_UNDRAWN, Entries
from replaysvc_core.arrays import Array, Columns
from replaysvc_core.checks import brief
from replaysvc_core.errors import SchemaError
from replaysvc_core.fields.names import SET, is_outcome
from replaysvc_core.schema import Schema


def settle_absent(schema: Schema, columns: Columns, firsts: Array, lasts: Array) -> None:
    """Check the flags among a table's packed columns, and put zeros into its absent cells.

    `firsts` and `lasts` are the numbers of its rows that start and that end episodes.
    """
    for key in columns.keys() & schema.set_flags.keys():
        name, absent = key.removeprefix(SET), ~columns[key]
        field, within = schema.fields[name], absent.copy()
        within[firsts] = within[lasts] = False
        if within.any() and not field.optional:
            raise SchemaError(
                f"field {brief(name)} is absent in the middle of an episode: declare it with "
                "optional=True"
            )
        absent[lasts] &= ~_lacks_observation(schema, columns, lasts)
        absent[firsts] &= not is_outcome(name, field.role)
        kind, column = field.kind, columns[name]
        if not kind.all_zeros(field, kind.take(column, np.flatnonzero(absent))):
            rows = np.where(absent, len(column), np.arange(len(column)))
            columns[name] = kind.take(np.concatenate([column, kind.packed_zeros(field)]), rows)


def mark_undrawn(
    schema: Schema, tables: list[Columns], entries: Entries, was_rewarded: Callable[[int], bool]
) -> None:
    """Keep each last step from being drawn, unless it is terminal or has the only reward.

    `was_rewarded` says whether the rows that are stored under a serial have any reward.
    """

    def is_rewarded(table: int, start: int, stop: int) -> bool:
        names = tables[table].keys() & schema.rewards
        return any(tables[table][name][start:stop].any() for name in names)

    for at in np.flatnonzero(entries.end * entries.rows).tolist():
        serial, _, table, start, rows, *_ = entries.matrix[:, at].tolist()
        columns, last = tables[table], start + rows - 1
        if not _lacks_observation(schema, columns, np.array([last])).any():
            continue
        if "is_terminal" in columns and columns["is_terminal"][last]:
            continue
        earlier = entries.matrix[2:5, entries.serial.searchsorted(serial) : at].T.tolist()
        if (
            not is_rewarded(table, last, last + 1)
            or any(
                is_rewarded(n, a, a + size) for n, a, size in [*earlier, (table, start, rows - 1)]
            )
            or was_rewarded(serial)
        ):
            entries.end[at] = ENDS_UNDRAWN


def _lacks_observation(schema: Schema, columns: Columns, rows: Array) -> Array:
    lacking = np.zeros(len(rows), bool)
    for key in columns.keys() & schema.set_flags.keys():
        field = schema.fields[key.removeprefix(SET)]
        if field.role == "observation" and not field.optional:
            lacking |= ~columns[key][rows]
    return lacking
