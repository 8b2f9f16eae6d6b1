"""Where each source's small fields are in the address space, so that a batch is one gather a field.

A segment's are mapped from its files, and a block's are arrays. A call for each would make a batch
dearer with every segment, so the kernel copies rows by their addresses.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

import numpy as np

from replaysvc.storage.row_source import RowSource
from replaysvc_core.arrays import Array
from replaysvc_core.fields import Field
from replaysvc_core.fields.names import SET
from replaysvc_core.kernel.layouts import address
from replaysvc_core.ranges import grown

# The flags of a field that all rows of a source have, or that none has, are one of these.
_FLAGS = np.array([True, False])
ALL_SET, _NONE_SET = address(_FLAGS), address(_FLAGS[1:])


@dataclasses.dataclass(frozen=True, eq=False)
class View:
    """One source's small fields."""

    # Holding these keeps the addresses valid.
    arrays: list[Array]
    # Two rows, with a column for each field: the address of row 0, and the step to the next.
    layout: Array


class SmallFields:
    """The views of a dataset's sources, by their indices. Each is made when it is first read."""

    views: Array
    # Whether all of the source's small fields have passed their checksums.
    checked: Array
    # The views' layouts, along the last axis.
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
        more = np.zeros((2, len(self.fields), capacity - len(self.views)), np.int64)
        self.views = np.concatenate([self.views, np.full(more.shape[2], None)])
        self.checked = grown(self.checked, capacity)
        self.layouts = np.concatenate([self.layouts, more], axis=2)

    def remember(self, index: int, view: View, checked: bool) -> None:
        self.views[index], self.layouts[..., index], self.checked[index] = (
            view,
            view.layout,
            checked,
        )

    def forget(self, index: int) -> None:
        self.views[index], self.checked[index] = None, False

    def _reset(self, capacity: int) -> None:
        self.views = np.full(capacity, None)
        self.checked = np.zeros(capacity, bool)
        self.layouts = np.zeros((2, len(self.fields), capacity), np.int64)
        self.remember(0, view_of(None, self.fields), checked=True)


def view_of(source: RowSource | None, fields: Mapping[str, Field]) -> View:
    """A field that the source lacks is absent, and reads as zeros. None stands for padding.

    One of another type reads as zeros too, since a type changes only while all its values are.
    Rows lack a required `discount` only if they are rows 0, where it reads as 1.
    """
    columns, large = (source.small_columns(), source.chunk_rows) if source else ({}, {})
    arrays, layout = [], []
    for name, declared in fields.items():
        column, step, field = columns.get(name), declared.stored.row_bytes, declared.stored
        if column is None and name.startswith(SET):
            flagged = name.removeprefix(SET)
            layout.append((ALL_SET if flagged in columns or flagged in large else _NONE_SET, 0))
            continue
        if column is None or (column.dtype, column.shape[1:]) != (field.dtype, field.shape):
            one = name == "discount" and column is None and bool(source) and not field.optional
            column, step = np.full(field.shape, one, field.dtype), 0
        arrays.append(np.ascontiguousarray(column))
        layout.append((address(arrays[-1]), step))
    return View(arrays, np.array(layout, np.int64).reshape(-1, 2).T)
