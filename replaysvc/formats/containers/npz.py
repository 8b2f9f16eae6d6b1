""".npz files of any size. Nothing in them is unpickled."""

import dataclasses
import math
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from replaysvc.formats.columns import Column, Cursor, Table, rows_in
from replaysvc.formats.job import Unreadable, blame
from replaysvc_client._core.arrays import Array
from replaysvc_client._core.checks import brief
from replaysvc_client.errors import InvalidInput

# Arrays up to this size are read at once. It is also what a streamed one keeps in memory.
_BLOCK_BYTES = 256 << 10


@dataclasses.dataclass
class Archive:
    columns: Table
    # The zip file's comment, and those of its arrays.
    comment: bytes
    comments: dict[str, bytes]


def open_npz(path: Path) -> Archive:
    """The file's arrays, except those that are a single value."""
    with zipfile.ZipFile(path) as file:
        archive = Archive({}, file.comment, {})
        for member in file.infolist():
            name = member.filename.removesuffix(".npy")
            if name != member.filename and (column := _column(path, file, member)):
                archive.columns[name], archive.comments[name] = column, member.comment
    return archive


def write_member(file: zipfile.ZipFile, name: str, column: Column, comment: bytes) -> None:
    member = zipfile.ZipInfo(f"{name}.npy")
    member.compress_type, member.comment = zipfile.ZIP_DEFLATED, comment
    header = {
        "descr": column.dtype.str,
        "fortran_order": False,
        "shape": (column.rows, *column.shape),
    }
    with file.open(member, "w", force_zip64=True) as stream:
        npy.write_array_header_1_0(stream, header)
        for block in column.blocks():
            stream.write(block.tobytes())


def _column(path: Path, file: zipfile.ZipFile, member: zipfile.ZipInfo) -> Column | None:
    name = brief(member.filename[:-4])
    # zipfile bounds what it inflates for these two methods only.
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise InvalidInput(f"field {name} is compressed in a way that numpy does not write")
    with file.open(member) as stream:
        shape, fortran, dtype = _header(stream)
        if dtype.hasobject:
            return _pickled(path, name, shape)
        if not shape:
            return None
        if min(shape) < 0 or math.prod(shape) * dtype.itemsize != member.file_size - stream.tell():
            raise InvalidInput(f"field {name} does not match its shape")
        array = _Array(path, member.filename, stream.tell(), dtype, shape, fortran)
        if member.file_size <= _BLOCK_BYTES:
            rows = array.parse(stream.read(), shape[0])
            return Column(dtype, shape[1:], shape[0], lambda start, stop: rows[start:stop])
    cursor = Cursor(array.blocks)

    def fetch(start: int, stop: int) -> Array:
        with blame(path.name):
            return array.whole() if stop - start == shape[0] else cursor(start, stop)

    return Column(dtype, shape[1:], shape[0], fetch)


def _header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    old = npy.read_magic(stream) == (1, 0)
    # Files from Python 2 are read correctly, with a warning.
    with warnings.catch_warnings(action="ignore"):
        return npy.read_array_header_1_0(stream) if old else npy.read_array_header_2_0(stream)


def _pickled(path: Path, name: str, shape: tuple[int, ...]) -> Column:
    def refuse(start: int, stop: int) -> Array:
        raise Unreadable(path.name, f"field {name} holds pickled objects, which are never loaded")

    return Column(np.dtype(object), shape[1:], shape[0] if shape else 1, refuse)


@dataclasses.dataclass
class _Array:
    """One member. It opens the file by itself, so that thousands can wait without a descriptor."""

    path: Path
    member: str
    header_bytes: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    fortran: bool
    damage: Unreadable | None = None

    def parse(self, data: bytes, rows: int) -> Array:
        order: Any = "F" if self.fortran else "C"
        return np.frombuffer(data, self.dtype).reshape((rows, *self.shape[1:]), order=order)

    def whole(self) -> Array:
        with zipfile.ZipFile(self.path) as file, file.open(self.member) as stream:
            stream.read(self.header_bytes)
            return self.parse(stream.read(), self.shape[0])

    def blocks(self) -> Iterator[Array]:
        if self.fortran:
            # No row of it is complete before the end.
            yield self.whole()
            return
        self._verify()
        row_bytes = self.dtype.itemsize * math.prod(self.shape[1:])
        step = rows_in(_BLOCK_BYTES, row_bytes)
        full, rest = divmod(self.shape[0] - 1, step)
        with zipfile.ZipFile(self.path) as file, file.open(self.member) as stream:
            stream.read(self.header_bytes)
            for _ in range(full):
                yield self.parse(stream.read(step * row_bytes), step)
            last = self.parse(stream.read(), rest + 1)
        yield last

    def _verify(self) -> None:
        """The checksum comes after the last row, too late for the rows already stored."""
        if self.damage is None:
            try:
                with (
                    blame(self.path.name),
                    zipfile.ZipFile(self.path) as file,
                    file.open(self.member) as stream,
                ):
                    while stream.read(_BLOCK_BYTES):
                        pass
                return
            except Unreadable as error:
                self.damage = error
        raise Unreadable(self.damage.origin, str(self.damage))
