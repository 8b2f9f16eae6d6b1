"""Keeps up with the rows that pass each `where` in use, by reading only those that are new."""

import dataclasses
import threading

import numpy as np

from replaysvc.engine.read.deltas import new_rows, rewound
from replaysvc.engine.read.located import LocatedRows
from replaysvc.engine.read.values import read_values
from replaysvc.engine.state.catalog import Catalog
from replaysvc.storage.values import ValueFiles
from replaysvc_core.arrays import Array
from replaysvc_core.batches import Cursor
from replaysvc_core.checks import brief
from replaysvc_core.errors import InvalidInput
from replaysvc_core.fields import Field, describe
from replaysvc_core.fields.names import SET
from replaysvc_core.ranges import heads, spread, tails
from replaysvc_core.sampling.cells import without_row_0
from replaysvc_core.sampling.episodes import maybe_changed
from replaysvc_core.sampling.selection import named_fields
from replaysvc_core.sampling.true_rows import TrueRows
from replaysvc_core.schema import Schema
from replaysvc_core.update import ROW_BITS, ROW_MASK

_KEPT = 32
_ROWS_AT_ONCE = 1 << 18
_VALUE_BYTES_AT_ONCE = 16 << 20


@dataclasses.dataclass
class _Progress:
    """How far the rows have been read, as of which change of the table and which schema."""

    cursor: Cursor
    seen: int
    schema: Schema
    is_all: bool = False


class WhereReader:
    """Fills in the episode table's `true_rows`."""

    def __init__(self, name: str, catalog: Catalog, values: ValueFiles) -> None:
        self._name, self._catalog, self._values = name, catalog, values
        self._progress: dict[tuple[str, ...], _Progress] = {}
        self._reading = threading.Lock()

    def refresh(self, where: tuple[str, ...]) -> None:
        """Call it outside the catalog's lock. May raise Damaged."""
        with self._reading:
            while not self._read_some(where):
                pass

    def _read_some(self, where: tuple[str, ...]) -> bool:
        """Says whether that was all."""
        catalog, table = self._catalog, self._catalog.table
        with catalog.lock:
            schema, known = catalog.schema, self._progress.get(where)
            if (fields := self._fields(where)) is None:
                return True
            if not known or known.schema is not schema:
                known = _Progress(Cursor.start(), table.changes, schema)
            elif known.seen == table.changes and known.is_all:
                return True
            # From here on, updates of these fields are noted.
            table.true_rows.setdefault(where, TrueRows())
            changed = maybe_changed(table.page_changes, table.count, known.seen)
            most = min(
                _ROWS_AT_ONCE,
                *(_VALUE_BYTES_AT_ONCE // _read_bytes(f) + 1 for f in fields.values()),
            )
            ranges, cursor, is_all = new_rows(
                catalog, rewound(table, known.cursor, changed, known.seen), most
            )
            progress = _Progress(cursor, table.changes, schema, is_all)
            serials = table.serial[ranges.slots]
            located = LocatedRows.of(
                catalog, ranges, [n for n, f in fields.items() if not f.mutable]
            )
            references = {
                name: catalog.references.at(name.removeprefix(SET), catalog.marks.positions(ranges))
                for name, field in fields.items()
                if field.mutable
            }
        steps = spread(serials << ROW_BITS | ranges.first, ranges.rows)
        steps = steps[self._passes(fields, schema, steps, located, references)]
        run = steps - np.arange(len(steps))
        starts, stops = steps[heads(run)], steps[tails(run)] + 1
        with catalog.lock:
            true = table.clip(starts >> ROW_BITS, starts & ROW_MASK, stops - (starts & ~ROW_MASK))[
                1
            ]
            table.judge(where, table.clip(serials, ranges.first, ranges.stop)[1], true)
            self._progress.pop(where, None)
            self._progress[where] = progress
            for old in [*self._progress][:-_KEPT]:
                del self._progress[old], table.true_rows[old]
        return is_all

    def _passes(
        self,
        fields: dict[str, Field],
        schema: Schema,
        steps: Array,
        located: LocatedRows,
        references: dict[str, Array],
    ) -> Array:
        passes, is_row_0, small = np.ones(len(steps), bool), steps & ROW_MASK == 0, located.small()
        for key, field in fields.items():
            name = key.removeprefix(SET)
            if key == "is_first":
                passes &= is_row_0
            elif not field.mutable:
                flags = small[key].ravel() != 0
                passes &= without_row_0(name, schema.fields[name], flags, is_row_0 & (key != name))
            elif key != name and field.durable:
                passes &= references[key] != 0
            else:
                values, is_set = read_values(self._values, name, field, steps, references[key])
                passes &= is_set if key != name else values.ravel() != 0
        return passes

    def _fields(self, where: tuple[str, ...]) -> dict[str, Field] | None:
        """A mutable field stands for its flags too. None if a first row may yet bring one."""
        schema = self._catalog.schema
        if schema.provisional and not {n.removeprefix(SET) for n in where} <= schema.fields.keys():
            return None
        fields = {}
        for key in where:
            name = key.removeprefix(SET) if key.removeprefix(SET) in schema.mutable else key
            field = fields[key] = named_fields(self._name, schema, [name])[name]
            is_flag = field.dtype == bool or (field.classes == 2 and field.dtype.kind in "iu")
            if not key.startswith(SET) and not (is_flag and field.shape in ((), (1,))):
                raise InvalidInput(
                    f"where needs one boolean in each row, but field {brief(key)} is "
                    f"{describe(field.dtype, field.shape)}: derive such a field from it"
                )
        return fields


def _read_bytes(field: Field) -> int:
    return 1 if field.durable else field.row_bytes
