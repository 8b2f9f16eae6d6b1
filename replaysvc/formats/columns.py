"""Arrays that stay in their files until some of their rows are asked for."""

import bisect
import contextlib
import dataclasses
import io
import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from replaysvc.formats.job import Job, need
from replaysvc_core.arrays import Array
from replaysvc_core.checks import brief
from replaysvc_core.errors import InvalidInput
from replaysvc_core.fields.jpeg import JPEG
from replaysvc_core.pictures import HAS_JPEG, decode_strictly
from replaysvc_core.strings import TEXT, is_text, objects

# Large enough that Python's share of a pass over a column is small.
BLOCK_BYTES = 1 << 20
# The dtype of a column that holds neither numbers nor text, and is therefore left out.
OPAQUE = np.dtype("V1")
_CHANNELS = (1, 3, 4)
# A smaller grid with few planes is more likely a board than a picture.
_MIN_SIDE = 16
_SAMPLED_ROWS = 8
_TEXT_BYTES = 256
_JPEG_START, _JPEG_END = b"\xff\xd8\xff", b"\xff\xd9"
# In a PNG file: where its bits for each channel and its kind of colour are.
_PNG_START, _PNG_BITS = b"\x89PNG", slice(24, 26)


@dataclasses.dataclass(frozen=True)
class Column:
    """One field's rows. Reading forwards is always cheap; going back may start a file again."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    rows: int
    fetch: Callable[[int, int], Array]
    # For pictures that the source keeps as JPEG or video: that codec, and if they can be stored as
    # they are, the same rows as files, or as the places of their frames in clips.
    files: "Column | None" = None
    codec: str | None = None
    # What a row of objects is taken to weigh, in choosing how many to read at once.
    object_bytes: int = _TEXT_BYTES

    @property
    def row_bytes(self) -> int:
        size = self.object_bytes if self.held_as.hasobject else self.dtype.itemsize
        return size * math.prod(self.shape)

    @property
    def held_as(self) -> np.dtype[Any]:
        """The dtype of the arrays that it gives."""
        return np.dtype(object) if self.dtype == TEXT else self.dtype

    def read(self, start: int = 0, stop: int | None = None) -> Array:
        stop = self.rows if stop is None else min(stop, self.rows)
        if start >= stop:
            return np.zeros((0, *self.shape), self.held_as)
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
        files = self.files and self.files.cut(start, stop)
        return dataclasses.replace(
            self, rows=rows, fetch=lambda a, b: self.fetch(start + a, start + b), files=files
        )

    def cached(self) -> "Column":
        """The same, read whole and kept when any of it is first read."""
        return dataclasses.replace(self, fetch=BlockCache(self.read, self.rows, self.rows))

    def holding(self, rows: int) -> "Column":
        """The same with its first rows in memory, so that reading those twice costs nothing."""
        held = self.read(0, rows)
        first = dataclasses.replace(self.cut(0, rows), fetch=lambda a, b: held[a:b])
        return join([first, self.cut(rows)]) if rows < self.rows else first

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
    dtype = TEXT if is_text(array) and not isinstance(next(array.flat, ""), tuple) else array.dtype
    return Column(dtype, array.shape[1:], len(array), lambda start, stop: array[start:stop])


def filled(like: Column, rows: int, value: Any = None) -> Column:
    filler = ("" if like.dtype == TEXT else 0) if value is None else value
    return Column(
        like.dtype,
        like.shape,
        rows,
        lambda a, b: np.full((b - a, *like.shape), filler, like.held_as),
    )


def flag(rows: int, true_at: int = -1) -> Column:
    """False in every row but `true_at`."""
    return Column(np.dtype(bool), (), rows, lambda start, stop: np.arange(start, stop) == true_at)


def opaque(column: Column) -> Column:
    return filled(Column(OPAQUE, column.shape, column.rows, column.fetch), column.rows)


def as_text(column: Column) -> Column:
    """A column of any of numpy's kinds of string as one of text. Bytes must be UTF-8."""

    def fetch(start: int, stop: int) -> Array:
        rows = column.fetch(start, stop)
        texts = [v.decode() if isinstance(v, bytes) else v for v in rows.ravel().tolist()]
        return objects(texts).reshape(rows.shape)

    return Column(TEXT, column.shape, column.rows, fetch)


def with_strings(column: Column) -> Column:
    """Text if that is what a column of strings begins with, and otherwise its bytes as they are."""
    try:
        as_text(column).read(0, 1)
    except UnicodeDecodeError:
        return column
    return as_text(column)


def join(columns: Sequence[Column]) -> Column:
    first = columns[0]
    for column in columns:
        if column.shape != first.shape:
            raise InvalidInput(
                f"rows shaped {list(column.shape)} cannot follow rows shaped {list(first.shape)}"
            )
    if len(columns) == 1:
        return first
    dtype = np.result_type(*{column.held_as for column in columns})
    starts = [0, *itertools.accumulate(column.rows for column in columns)]

    def fetch(start: int, stop: int) -> Array:
        numbers = range(bisect.bisect_right(starts, start) - 1, bisect.bisect_left(starts, stop))
        parts = [columns[n].read(max(0, start - starts[n]), stop - starts[n]) for n in numbers]
        if len(parts) == 1:
            return parts[0].astype(dtype, copy=False)
        return np.concatenate(parts, dtype=dtype)

    files = [column.files for column in columns if column.files]
    all_files = join(files) if len(files) == len(columns) else None
    dtype_given = TEXT if first.dtype == TEXT else dtype
    return dataclasses.replace(
        first, dtype=dtype_given, rows=starts[-1], fetch=fetch, files=all_files
    )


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


def is_measurement(name: str) -> bool:
    """Whether a picture of this name has numbers or labels for pixels, which JPEG would spoil."""
    return bool(re.search(r"depth|disparity|mask|label|semantic|instance|seg(?!e)", name, re.I))


def channels_last(name: str, column: Column, job: Job, *, usually_first: bool = False) -> Column:
    """With `usually_first`, for tools that stack frames there, any count of channels is moved."""
    if column.dtype != np.uint8 or len(column.shape) != 3 or job.options.keep_axes:
        return column
    planes, height, width = column.shape
    if usually_first:
        first = height == width or planes < min(height, width)
    else:
        first = planes in _CHANNELS and min(height, width) >= _MIN_SIDE
    if not first:
        return column
    if job.options.picks(name):
        job.note(f"the first axis of {name!r} was moved to the end; --keep-axes leaves it")
    return column.map(lambda rows: rows.transpose(0, 2, 3, 1))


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


def holds_jpeg(column: Column) -> bool:
    """Whether its rows are JPEG files: as bytes, or as arrays that are padded with zeros."""
    if (
        not column.rows
        or len(column.shape) > 1
        or not (column.dtype.kind in "OS" or (column.dtype == np.uint8 and column.shape))
    ):
        return False
    first = column.read(0, 1)[0]
    if not isinstance(first, (bytes, np.ndarray)) or np.ndim(first) > 1:
        return False
    return (data := _unpadded(first)).startswith(_JPEG_START) and data.endswith(_JPEG_END)


def holds_pictures(column: Column) -> bool:
    """Whether its rows are JPEG or PNG files."""
    is_files = column.rows and column.dtype.hasobject and not column.shape
    # What cannot be read is refused later, if it is picked.
    with contextlib.suppress(InvalidInput):
        first = column.read(0, 1)[0] if is_files else None
        return (isinstance(first, bytes) and first.startswith(_PNG_START)) or holds_jpeg(column)
    return False


def decoded(source: Column, extra: str, shape: tuple[int, ...] | None = None) -> Column:
    """Images, with all their bits, from a column that has a JPEG, PNG or TIFF file in each row."""

    def decode(file: bytes) -> Array:
        if HAS_JPEG and file.startswith(_JPEG_START):
            # Pillow takes several times as long, but also knows CMYK and tells what is wrong.
            with contextlib.suppress(ValueError):
                return decode_strictly(file)
        if file.startswith(_PNG_START) and (kind := file[_PNG_BITS])[0] == 16 and kind[1]:
            raise InvalidInput("it has 16-bit colour PNG files, which Pillow would cut to 8 bits")
        with need("PIL.Image", extra).open(
            io.BytesIO(file), formats=["JPEG", "PNG", "TIFF"]
        ) as image:
            return np.asarray(image.convert("RGB") if image.mode == "P" else image)

    files = Column(
        np.dtype(object),
        (),
        source.rows,
        lambda a, b: objects(list(map(_unpadded, source.read(a, b)))),
    )
    dtype, file = np.dtype(np.uint8), files.read(0, 1)[0]
    if shape is None:
        first = decode(file)
        dtype, shape = first.dtype, first.shape
    # Pillow leaves out an axis of one channel.
    axes = (None,) if shape[2:] == (1,) else ()

    def fetch(start: int, stop: int) -> Array:
        return np.stack([decode(file) for file in files.read(start, stop)])[(..., *axes)]

    if not file.startswith(_JPEG_START):
        return Column(dtype, shape, files.rows, fetch)
    files = dataclasses.replace(files, object_bytes=2 * len(file))
    return Column(dtype, shape, files.rows, fetch, files, JPEG)


def _unpadded(file: Any) -> bytes:
    return data.rstrip(b"\0") if (data := bytes(file)).startswith(_JPEG_START) else data


def list_arrays(table: Mapping[str, Column], job: Job, group: str = "") -> None:
    """Note a source's first arrays, for a dry run or a refusal to show."""
    if not job.arrays:
        job.arrays = {
            f"{group}/{name}".lstrip("/"): (column.dtype.name, [column.rows, *column.shape])
            for name, column in table.items()
        }


def _fits_bytes(values: Array) -> bool:
    return bool(((values >= 0) & (values <= 255) & (values == np.rint(values))).all())


def _to_bytes(values: Array) -> Array:
    if not _fits_bytes(values):
        raise InvalidInput("its image has values that are not whole numbers from 0 to 255")
    return values.astype(np.uint8)
