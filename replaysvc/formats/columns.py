"""Arrays that stay in their files until some of their rows are asked for."""

import bisect
import dataclasses
import io
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from replaysvc.formats.job import need
from replaysvc_client._core.arrays import Array
from replaysvc_client._core.checks import brief
from replaysvc_client.errors import InvalidInput

# Large enough that Python's share of a pass over a column is small.
BLOCK_BYTES = 1 << 20
# The dtype of a column that holds no numbers, and is therefore left out.
TEXT = np.dtype("U1")
_CHANNELS = (1, 3, 4)
# A smaller grid with few planes is more likely a board than a picture.
_MIN_SIDE = 16
_SAMPLED_ROWS = 8


@dataclasses.dataclass(frozen=True)
class Column:
    """One field's rows. Reading forwards is always cheap; going back may start a file again."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    rows: int
    fetch: Callable[[int, int], Array]

    @property
    def row_bytes(self) -> int:
        return self.dtype.itemsize * math.prod(self.shape)

    def read(self, start: int = 0, stop: int | None = None) -> Array:
        stop = self.rows if stop is None else min(stop, self.rows)
        if start >= stop:
            return np.zeros((0, *self.shape), self.dtype)
        array = self.fetch(start, stop)
        if array.shape != (stop - start, *self.shape):
            raise InvalidInput(
                f"expected rows shaped {[stop - start, *self.shape]}, got {list(array.shape)}"
            )
        return array

    def blocks(self) -> Iterator[Array]:
        step = rows_in(BLOCK_BYTES, self.row_bytes)
        return (self.read(start, start + step) for start in range(0, self.rows, step))

    def cut(self, start: int, stop: int | None = None) -> "Column":
        rows = max(0, (self.rows if stop is None else min(stop, self.rows)) - start)
        return Column(self.dtype, self.shape, rows, lambda a, b: self.fetch(start + a, start + b))

    def map(self, change: Callable[[Array], Array]) -> "Column":
        """The column after a change that treats each row alone."""
        empty = change(self.read(0, 0))
        return Column(empty.dtype, empty.shape[1:], self.rows, lambda a, b: change(self.read(a, b)))

    def true_rows(self) -> Array:
        """The numbers of the rows that are not zero, in a column of flags."""
        if math.prod(self.shape) != 1:
            raise InvalidInput(f"expected one flag for each row, got shape {list(self.shape)}")
        found, start = [np.zeros(0, np.int64)], 0
        for block in self.blocks():
            found.append(np.flatnonzero(block) + start)
            start += len(block)
        return np.concatenate(found)


Table = dict[str, Column]


def rows_in(nbytes: int, row_bytes: int) -> int:
    return max(1, nbytes // max(1, row_bytes))


def in_memory(array: Array) -> Column:
    return Column(array.dtype, array.shape[1:], len(array), lambda start, stop: array[start:stop])


def filled(like: Column, rows: int, value: float = 0) -> Column:
    return Column(
        like.dtype, like.shape, rows, lambda a, b: np.full((b - a, *like.shape), value, like.dtype)
    )


def flag(rows: int, true_at: int = -1) -> Column:
    """False in every row but `true_at`."""
    return Column(np.dtype(bool), (), rows, lambda start, stop: np.arange(start, stop) == true_at)


def as_text(column: Column) -> Column:
    return filled(dataclasses.replace(column, dtype=TEXT), column.rows)


def join(columns: Sequence[Column]) -> Column:
    first = columns[0]
    for column in columns:
        if column.shape != first.shape:
            raise InvalidInput(
                f"rows shaped {list(column.shape)} cannot follow rows shaped {list(first.shape)}"
            )
    if len(columns) == 1:
        return first
    dtype = np.result_type(*{column.dtype for column in columns})
    starts = [0, *itertools.accumulate(column.rows for column in columns)]

    def fetch(start: int, stop: int) -> Array:
        numbers = range(bisect.bisect_right(starts, start) - 1, bisect.bisect_left(starts, stop))
        parts = [columns[n].read(max(0, start - starts[n]), stop - starts[n]) for n in numbers]
        if len(parts) == 1:
            return parts[0].astype(dtype, copy=False)
        return np.concatenate(parts, dtype=dtype)

    return Column(dtype, first.shape, starts[-1], fetch)


def cut_table(table: Mapping[str, Column], start: int, stop: int | None = None) -> Table:
    return {name: column.cut(start, stop) for name, column in table.items()}


def count_rows(table: Mapping[str, Column]) -> int:
    """The number of rows, on which the columns must agree."""
    if not table:
        raise InvalidInput("it holds no arrays")
    first, rows = next((name, column.rows) for name, column in table.items())
    for name, column in table.items():
        if column.rows != rows:
            raise InvalidInput(
                f"field {brief(name)} has {column.rows} rows, but {brief(first)} has {rows}"
            )
    return rows


def require(table: Mapping[str, object], *names: str) -> None:
    for name in names:
        if name not in table:
            raise InvalidInput(f"it has no {name!r}, only {brief(', '.join(table))}")


class ForwardReader:
    """Fetches rows from a source that only runs forwards, holding one block of it."""

    def __init__(self, begin: Callable[[], Iterator[Array]]) -> None:
        self._begin = begin
        self._blocks: Iterator[Array] | None = None
        self._start, self._block = 0, np.zeros(0)

    def __call__(self, start: int, stop: int) -> Array:
        # Taken out meanwhile, so that after an error the next call begins again.
        blocks, self._blocks = self._blocks, None
        if blocks is None or start < self._start:
            blocks, self._start, self._block = self._begin(), 0, np.zeros(0)
        parts = []
        while True:
            end = self._start + len(self._block)
            if start < end:
                parts.append(self._block[max(0, start - self._start) : stop - self._start])
            if stop <= end:
                self._blocks = blocks
                return np.concatenate(parts)
            block = next(blocks, None)
            if block is None:
                raise InvalidInput(f"it is cut off after {end} rows")
            self._start, self._block = end, block


class BlockCache:
    """Fetches rows in whole blocks and keeps the last, so that no chunk is decoded twice."""

    def __init__(self, fetch: Callable[[int, int], Array], rows: int, step: int) -> None:
        self._fetch, self._rows, self._step = fetch, rows, step
        self._start, self._block = -1, np.zeros(0)

    def __call__(self, start: int, stop: int) -> Array:
        rows = np.zeros(0)
        for first in range(start - start % self._step, stop, self._step):
            if first != self._start:
                # Dropped first, so that two blocks are never held.
                self._start, self._block = -1, np.zeros(0)
                self._block = self._fetch(first, min(first + self._step, self._rows))
                self._start = first
            if first <= start:
                rows = np.empty((stop - start, *self._block.shape[1:]), self._block.dtype)
            low, high = max(start, first), min(stop, first + self._step)
            rows[low - start : high - start] = self._block[low - first : high - first]
        return rows


def is_pixels(column: Column) -> bool:
    shape = column.shape
    return column.dtype == np.uint8 and (
        len(shape) in (3, 4) or (len(shape) == 2 and min(shape) >= _MIN_SIDE)
    )


def channels_last(column: Column, *, usually_first: bool = False) -> Column:
    """With `usually_first`, for tools that stack frames there, any count of channels is moved."""
    if column.dtype != np.uint8 or len(column.shape) != 3:
        return column
    planes, height, width = column.shape
    if usually_first:
        first = height == width or planes < min(height, width)
    else:
        first = planes in _CHANNELS and min(height, width) >= _MIN_SIDE
    return column.map(lambda rows: rows.transpose(0, 2, 3, 1)) if first else column


def floats_as_bytes(column: Column) -> Column:
    """uint8 for an image whose floats are whole numbers up to 255. Others stay as they are."""
    shape = column.shape
    if column.dtype.kind != "f" or len(shape) != 3 or not {shape[0], shape[2]} & {*_CHANNELS}:
        return column
    rows = np.unique(np.linspace(0, column.rows - 1, min(column.rows, _SAMPLED_ROWS), dtype=int))
    frames = [column.read(row, row + 1) for row in rows.tolist()]
    if all(map(_fits_bytes, frames)) and any(frame.max() > 1 for frame in frames):
        return column.map(_to_bytes)
    return column


def decoded(files: Column, extra: str, shape: tuple[int, ...] | None = None) -> Column:
    """Images from a column that has a JPEG or PNG file in each row."""

    def decode(file: Any) -> Array:
        reader = need("PIL.Image", extra)
        with reader.open(io.BytesIO(bytes(file)), formats=["JPEG", "PNG"]) as image:
            return np.asarray(image.convert("RGB") if image.mode == "P" else image)

    dtype = np.dtype(np.uint8)
    if shape is None:
        first = decode(files.read(0, 1)[0])
        dtype, shape = first.dtype, first.shape
    # Pillow leaves out an axis of one channel.
    axes = (None,) if shape[2:] == (1,) else ()

    def fetch(start: int, stop: int) -> Array:
        return np.stack([decode(file) for file in files.read(start, stop)])[(..., *axes)]

    return Column(dtype, shape, files.rows, fetch)


def _fits_bytes(values: Array) -> bool:
    return bool(((values >= 0) & (values <= 255) & (values == np.rint(values))).all())


def _to_bytes(values: Array) -> Array:
    if not _fits_bytes(values):
        raise InvalidInput("its image has values that are not whole numbers from 0 to 255")
    return values.astype(np.uint8)
