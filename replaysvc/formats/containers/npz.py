""".npz files of any size. Nothing in them is unpickled."""

import dataclasses
import math
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy

from replaysvc.formats.columns import Column, ForwardReader, Table, in_memory, rows_in, with_strings
from replaysvc.formats.job import Unreadable, blame
from replaysvc_core.arrays import Array
from replaysvc_core.checks import brief
from replaysvc_core.npz import PICKLED, Header, member_name, read_header
from replaysvc_core.strings import TEXT

# Arrays up to this size are read at once. It is also what a streamed one keeps in memory.
_BLOCK_BYTES = 256 << 10


@dataclasses.dataclass
class NpzFile:
    """The arrays of one .npz file, and its comments."""

    columns: Table
    # The zip file's comment, and those of its arrays.
    comment: bytes
    comments: dict[str, bytes]


def open_npz(path: Path) -> NpzFile:
    """The file's arrays, except those that are a single value."""
    with zipfile.ZipFile(path) as file:
        archive = NpzFile({}, file.comment, {})
        for member in file.infolist():
            name = member.filename.removesuffix(".npy")
            if name != member.filename and (column := _column(path, file, member)):
                archive.columns[name], archive.comments[name] = column, member.comment
    return archive


class NpzTree:
    """An .npz file as a `Tree`, whose groups are the parts of its arrays' names."""

    def __init__(self, path: Path) -> None:
        self._path, self._file = path, zipfile.ZipFile(path)
        names = (name for name in self._file.namelist() if name.endswith(".npy"))
        # For each group, the paths of the arrays under it.
        self._under: dict[str, list[str]] = {}
        for name in (name.removesuffix(".npy") for name in names):
            parts = name.split("/")
            for depth in range(len(parts) + 1):
                self._under.setdefault("/".join(parts[:depth]), []).append(name)

    def children(self, group: str = "") -> list[str]:
        inside = (_within(name, group) for name in self._under.get(group, ()))
        return list(dict.fromkeys(filter(None, (name.partition("/")[0] for name in inside))))

    def table(self, group: str = "") -> Table:
        members = {name: self._file.getinfo(f"{name}.npy") for name in self._under.get(group, ())}
        found = {name: _column(self._path, self._file, member) for name, member in members.items()}
        return {_within(name, group): column for name, column in found.items() if column}

    def value(self, path: str) -> Any:
        if path not in self._under.get(path, ()):
            return None
        with self._file.open(member := self._file.getinfo(f"{path}.npy")) as stream:
            header = read_header(member, stream)
            single = not (header.shape or header.dtype.hasobject)
            return header.parse(stream.read(), ())[()] if single else None

    def values(self, group: str = "") -> dict[str, Any]:
        found = {_within(name, group): self.value(name) for name in self._under.get(group, ())}
        return {name: value for name, value in found.items() if value is not None}


def _within(name: str, group: str) -> str:
    return name[len(group) + 1 :] if group else name


def write_member(file: zipfile.ZipFile, name: str, column: Column, comment: bytes) -> None:
    if column.dtype == TEXT:
        longest = max(max(map(len, block)) for block in column.blocks())
        column = column.map(lambda rows: rows.astype(f"U{max(1, longest)}"))
    member = zipfile.ZipInfo(member_name(name))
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
    column = _plain_column(path, file, member)
    return with_strings(column) if column and column.dtype.kind in "SU" else column


def _plain_column(path: Path, file: zipfile.ZipFile, member: zipfile.ZipInfo) -> Column | None:
    with file.open(member) as stream:
        shape, _, dtype = header = read_header(member, stream)
        if dtype.hasobject:
            return _pickled(path, brief(member.filename[:-4]), shape)
        if not shape:
            return None
        if member.file_size <= _BLOCK_BYTES:
            return in_memory(header.parse(stream.read(), shape))
        array = _Array(path, member.filename, stream.tell(), header)
    cursor = ForwardReader(array.blocks)

    def fetch(start: int, stop: int) -> Array:
        with blame(path.name):
            return array.whole() if stop - start == shape[0] else cursor(start, stop)

    return Column(dtype, shape[1:], shape[0], fetch)


def _pickled(path: Path, name: str, shape: tuple[int, ...]) -> Column:
    def refuse(start: int, stop: int) -> Array:
        raise Unreadable(path.name, f"field {name} {PICKLED}")

    return Column(np.dtype(object), shape[1:], shape[0] if shape else 1, refuse)


@dataclasses.dataclass
class _Array:
    """One member. It opens the file by itself, so that thousands can wait without a descriptor."""

    path: Path
    member: str
    header_bytes: int
    header: Header
    damage: Unreadable | None = None

    def whole(self) -> Array:
        with zipfile.ZipFile(self.path) as file, file.open(self.member) as stream:
            stream.read(self.header_bytes)
            return self.header.parse(stream.read(), self.header.shape)

    def blocks(self) -> Iterator[Array]:
        (rows, *shape), fortran, dtype = self.header
        if fortran:
            # No row of it is complete before the end.
            yield self.whole()
            return
        self._verify()
        row_bytes = dtype.itemsize * math.prod(shape)
        step = rows_in(_BLOCK_BYTES, row_bytes)
        full, rest = divmod(rows - 1, step)
        with zipfile.ZipFile(self.path) as file, file.open(self.member) as stream:
            stream.read(self.header_bytes)
            for _ in range(full):
                yield self.header.parse(stream.read(step * row_bytes), (step, *shape))
            last = self.header.parse(stream.read(), (rest + 1, *shape))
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
