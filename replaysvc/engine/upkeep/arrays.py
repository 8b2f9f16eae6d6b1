"""From rows that are held to the arrays of a segment."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np

from replaysvc.engine.read.located import LocatedRows
from replaysvc.engine.upkeep.compaction import Compression
from replaysvc.engine.upkeep.encoding import read_pieces
from replaysvc.storage.segment_writing import FieldRows
from replaysvc_core.arrays import Array, Columns
from replaysvc_core.codecs import CODECS
from replaysvc_core.fields import Field
from replaysvc_core.fields.names import SET
from replaysvc_core.sampling.cells import without_row_0
from replaysvc_core.schema import FLAG
from replaysvc_core.strings import pack_strings


class OutOfTime(Exception):
    """A stop could not wait for the checkpoint. The journal still has every row."""


def large_rows(rows: LocatedRows, name: str, field: Field) -> Iterator[Array]:
    """A large field's packed values, in consecutive arrays."""
    return (rows.files if CODECS[field.codec].keeps_files else rows.large)(name, field)


def segment_arrays(
    fields: Mapping[str, Field],
    rows: LocatedRows,
    meta: Columns,
    values: Mapping[str, Iterable[Array]],
    compression: Compression,
    late: Callable[[], bool],
) -> dict[str, FieldRows]:
    """Each field's array, with its flags if some rows lack it.

    `values` has the packed rows of those that are to be stored, and of any flags.
    """
    _, first, _, start = read_pieces(meta)
    is_first, sources, arrays = np.zeros(meta["episode_ends"][-1], bool), rows.sources(), {}
    is_first[start[first == 0]] = True

    def small(name: str, field: Field, packed: Array) -> FieldRows:
        column, heap = field.kind.store(field, packed), None
        if column.dtype.hasobject:
            column, heap = pack_strings(column)
        return FieldRows(
            field, [column], compression.stays_raw(name, field.stored, column, sources), heap
        )

    for name, field in fields.items():
        if name == "is_first":
            arrays[name] = small(name, field, is_first)
        elif name not in values:
            continue
        elif field.storage == "memory":
            arrays[name] = small(name, field, *values[name])
        else:
            store = functools.partial(field.kind.store, field)
            arrays[name] = FieldRows(field, map(store, _in_time(values[name], late)))
        for flags in values.get(SET + name, ()):
            if (flags < without_row_0(name, field, np.ones_like(flags), is_first)).any():
                arrays[SET + name] = small(SET + name, FLAG, flags)
    return arrays


def _in_time(stretches: Iterable[Array], late: Callable[[], bool]) -> Iterator[Array]:
    for rows in stretches:
        if late():
            raise OutOfTime
        yield rows
