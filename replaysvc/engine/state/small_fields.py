"""Where each source's small fields are in the address space, so that a batch is one gather a field.

A segment's are mapped from its files, and a block's are arrays. numpy cannot index many arrays at
once, and a call for each would make a batch dearer with every segment. So rows are copied by their
addresses, out of one array that spans the address space.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Mapping

import numpy as np

from replaysvc.storage.row_source import RowSource
from replaysvc_core.arrays import Array, Columns
from replaysvc_core.fields import Field
from replaysvc_core.fields.names import SET
from replaysvc_core.ranges import grown, spread

# The address of that array's element 0, which numpy does not allow to be null.
_ORIGIN = 4096
# numpy wants its size in bytes below 2**63, and with items this large it still spans 2**48.
_LARGEST_ITEM = 2**15 - 1
_ADDRESSES_AT_ONCE = 1 << 19


def _address(array: Array) -> int:
    return int(array.__array_interface__["data"][0]) - _ORIGIN


# The flags of a field that all rows of a source have, or that none has, are one of these.
_FLAGS = np.array([True, False])
ALL_SET, _NONE_SET = _address(_FLAGS), _address(_FLAGS[1:])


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
        layout.append((_address(arrays[-1]), step))
    return View(arrays, np.array(layout, np.int64).reshape(-1, 2).T)


def gather(
    fields: Mapping[str, Field], layouts: Array, starts: Array, counts: Array, length: int
) -> Columns:
    """Stretches of rows end to end, for each field. `layouts` are those of the stretches' views.

    Unless `length` is 0, they make up sequences that long, and none runs across two.

    The caller holds those views, and has made sure that the stretches lie inside their sources.
    Each large call of numpy hands the GIL over, so all fields share as many calls as they can.
    """
    steps = layouts[1]
    addresses, cells = layouts[0] + starts * steps, counts.cumsum() - counts
    sizes, total = (
        np.array([field.row_bytes for field in fields.values()], np.int64),
        int(counts.sum()),
    )
    # A stretch that is a whole sequence is one item to copy.
    whole = (counts == length) & (steps.all(axis=0) | (length == 1))
    by_sequence = (
        2 * length * np.count_nonzero(whole) > total
        and length * sizes.max(initial=0) <= _LARGEST_ITEM
    )
    if not by_sequence:
        columns = list(_by_row(sizes, addresses, steps, counts))
    else:
        # The other sequences get a copy of a whole one first, and then their own rows.
        stand_ins = np.where(whole, np.arange(len(whole)), whole.argmax())[cells % length == 0]
        pairs = zip(sizes.tolist(), addresses[:, stand_ins], strict=True)
        columns = [_memory(length * size)[addresses].view(f"V{size}") for size, addresses in pairs]
        if len(others := np.flatnonzero(~whole)):
            patched = spread(cells[others], counts[others])
            rows = _by_row(sizes, addresses[:, others], steps[:, others], counts[others])
            for column, picked in zip(columns, rows, strict=True):
                column[patched] = picked
    return {
        name: column.view(field.dtype).reshape(total, *field.shape)
        for (name, field), column in zip(fields.items(), columns, strict=True)
    }


def _by_row(sizes: Array, addresses: Array, steps: Array, counts: Array) -> Iterator[Array]:
    """Each field's rows, as items of its size."""
    cells = np.arange(counts.sum())
    addresses = addresses - (counts.cumsum() - counts) * steps
    count = max(1, _ADDRESSES_AT_ONCE // max(1, len(cells)))
    for some in (slice(at, at + count) for at in range(0, len(sizes), count)):
        step = sizes[some, None] if steps[some].all() else steps[some].repeat(counts, axis=1)
        places = addresses[some].repeat(counts, axis=1)
        places += cells * step
        yield from (
            _memory(size)[addresses]
            for size, addresses in zip(sizes[some].tolist(), places, strict=True)
        )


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
