"""Where each source's small fields are in the address space, so that a batch is one gather a field.

A segment's are mapped from its files, and a block's are arrays. numpy cannot index many arrays at
once, and a call for each would make a batch dearer with every segment. So rows are copied by their
addresses, out of one array that spans the address space.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping

import numpy as np

from replaysvc_client._core.arrays import Array, Columns
from replaysvc_client._core.ranges import grown
from replaysvc_client._core.schema import Field

# The address of that array's element 0, which numpy does not allow to be null.
_ORIGIN = 4096
# numpy wants its size in bytes below 2**63, and with items this large it still spans 2**48.
_LARGEST_ITEM = 2**15 - 1


@dataclasses.dataclass(frozen=True, eq=False)
class View:
    """One source's small fields."""

    # Holding these keeps the addresses valid.
    arrays: list[Array]
    # For each field, the address of row 0 and the bytes from one row to the next.
    layout: Array


class SmallFields:
    """The views of a dataset's sources, by their indices. Each is made when it is first read."""

    views: Array
    # Whether all of the source's small fields have passed their checksums.
    checked: Array
    # For each field, each source's entry from its view's layout.
    layouts: Array

    def __init__(self) -> None:
        self.fields: dict[str, Field] = {}
        self._reset(1)

    def set_fields(self, fields: Mapping[str, Field]) -> None:
        small = {name: field for name, field in fields.items() if field.storage == "memory"}
        if small != self.fields:
            self.fields = small
            self._reset(len(self.views))

    def grow(self, capacity: int) -> None:
        more = np.zeros((len(self.fields), capacity - len(self.views), 2), np.int64)
        self.views = np.concatenate([self.views, np.full(more.shape[1], None)])
        self.checked = grown(self.checked, capacity)
        self.layouts = np.concatenate([self.layouts, more], axis=1)

    def remember(self, index: int, view: View, checked: bool) -> None:
        self.views[index], self.layouts[:, index], self.checked[index] = view, view.layout, checked

    def forget(self, index: int) -> None:
        self.views[index], self.checked[index] = None, False

    def _reset(self, capacity: int) -> None:
        self.views = np.full(capacity, None)
        self.checked = np.zeros(capacity, bool)
        self.layouts = np.zeros((len(self.fields), capacity, 2), np.int64)
        self.remember(0, view_of({}, self.fields, padding=True), checked=True)


def view_of(columns: Columns, fields: Mapping[str, Field], *, padding: bool = False) -> View:
    """A field that is not among the columns reads as zeros.

    So does one of another type, since a type changes only while all its values are zeros. Rows
    lack a required `discount` only if they are rows 0, where it reads as 1.
    """
    arrays, layout = [], []
    for name, field in fields.items():
        column, step = columns.get(name), field.row_bytes
        if column is None or (column.dtype, column.shape[1:]) != (field.dtype, field.shape):
            one = name == "discount" and column is None and not (field.optional or padding)
            column, step = np.full(field.shape, one, field.dtype), 0
        arrays.append(np.ascontiguousarray(column))
        layout.append((arrays[-1].__array_interface__["data"][0] - _ORIGIN, step))
    return View(arrays, np.array(layout, np.int64).reshape(-1, 2))


def gather(field: Field, layout: Array, starts: Array, counts: Array) -> Array:
    """Stretches of one field's rows, end to end. `layout` has each one's entry from its view.

    The caller holds those views, and has made sure that the stretches lie inside their sources.
    """
    if not len(counts):
        return np.zeros((0, *field.shape), field.dtype)
    address, step = layout.T
    size, address = field.row_bytes, address + starts * step
    longest = int(counts.max())
    if (longest == 1 or step.all()) and counts.min() == longest <= _LARGEST_ITEM // size:
        size *= longest
    else:
        ends = counts.cumsum()
        if step.all():
            steps = np.arange(0, ends[-1] * size, size)
        else:
            steps = np.arange(ends[-1]) * step.repeat(counts)
        address = (address - (ends - counts) * step).repeat(counts)
        address += steps
    rows: Array = _memory(size)[address]
    return rows.view(field.dtype).reshape(-1, *field.shape)


class _Memory:
    """The address space, as overlapping items of one size that begin at every byte."""

    def __init__(self, size: int) -> None:
        self.__array_interface__ = {
            "version": 3,
            "data": (_ORIGIN, True),
            "shape": ((2**63 - 1) // max(size, 64),),
            "strides": (1,),
            "typestr": f"|V{size}",
        }


@functools.lru_cache(1024)
def _memory(size: int) -> Array:
    return np.asarray(_Memory(size))
