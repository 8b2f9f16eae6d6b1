"""Reads the values of mutable fields from their files, by the references in the catalog."""

from collections.abc import Iterator

import numpy as np

from replaysvc.engine.state.catalog import Catalog
from replaysvc.storage.records import MoveValues, damage_report
from replaysvc.storage.values import RECORD_BITS, ValueFiles, value_file
from replaysvc_core.arrays import Array, BufferPool
from replaysvc_core.fields import Field

_MOVED_AT_ONCE = 16 << 20


_POOL = BufferPool(largest=128 << 20)


class BadValues(Exception):
    """Values that fail their checksum. `record` takes them away from their rows."""

    def __init__(self, name: str, steps: Array, refs: Array) -> None:
        self.file = value_file(int(refs[0]) >> RECORD_BITS)
        super().__init__(f"values of field {name!r} cannot be read, and are now unset")
        report = damage_report(self.file, str(self))
        self.record = MoveValues(name, steps, refs, np.zeros_like(refs), report)


def read_values(
    files: ValueFiles, name: str, field: Field, steps: Array, refs: Array
) -> tuple[Array, Array]:
    """The value that each reference names, or zeros, and whether each is set. Raises BadValues.

    A cache's value that fails its checksum was lost in a crash. It is unset, and no damage.
    """
    flat, is_set = refs.ravel(), refs.ravel() != 0
    size = field.stored.row_bytes
    out = _POOL.lease(len(flat) * size).reshape(len(flat), size)
    if len(cells := np.flatnonzero(flat)):
        wanted, which = np.unique(flat[cells], return_inverse=True)
        values, sound = files.read(wanted, size, durable=field.durable)
        if len(bad := cells[~sound[which]]) and field.durable:
            bad_steps, once = np.unique(steps.ravel()[bad], return_index=True)
            raise BadValues(name, bad_steps, flat[bad[once]])
        is_set[bad] = False
        if len(wanted) == len(cells):
            out[cells[which.argsort()]] = values
        else:
            out[cells] = values[which]
    out[~is_set] = 0
    stored = out.view(field.stored.dtype).reshape(*refs.shape, *field.shape)
    return field.kind.widen(field, stored), is_set.reshape(refs.shape)


def held_references(catalog: Catalog) -> dict[str, tuple[Field, Array, Array]]:
    """For each mutable field, every held row's step id and reference."""
    if not catalog.schema.mutable:
        return {}
    steps, positions = catalog.marks.held()
    fields = catalog.schema.mutable.items()
    return {name: (field, steps, catalog.references.at(name, positions)) for name, field in fields}


def in_file_order(
    found: dict[str, tuple[Field, Array, Array]], files: list[int]
) -> Iterator[tuple[str, Field, Array, Array]]:
    """Those in these files, as many at a time as are comfortable to read."""
    for name, (field, steps, refs) in found.items():
        wanted = np.flatnonzero(np.isin(refs >> RECORD_BITS, files))
        wanted = wanted[refs[wanted].argsort()]
        step = max(1, _MOVED_AT_ONCE // field.row_bytes)
        for start in range(0, len(wanted), step):
            some = wanted[start : start + step]
            yield name, field, steps[some], refs[some]
