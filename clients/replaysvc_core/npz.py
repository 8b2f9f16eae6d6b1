"""numpy's .npz files, read without unpickling and without trusting the sizes in them."""

import io
import math
import tokenize
import warnings
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path, PureWindowsPath
from typing import IO, Any, NamedTuple
from urllib.parse import quote

import numpy as np
from numpy.lib import format as npy

from replaysvc_core.arrays import Array, Columns
from replaysvc_core.checks import brief
from replaysvc_core.errors import InvalidInput

_ERRORS = (
    *(zipfile.BadZipFile, zlib.error, tokenize.TokenError, EOFError, OSError, RuntimeError),
    *(ValueError, TypeError, KeyError, IndexError, SyntaxError, OverflowError),
)


PICKLED = "holds pickled objects, which are never loaded"


class Header(NamedTuple):
    """What a .npy file says of its array."""

    shape: tuple[int, ...]
    fortran: bool
    dtype: np.dtype[Any]

    def parse(self, data: bytes, shape: tuple[int, ...]) -> Array:
        return np.frombuffer(data, self.dtype).reshape(shape, order="F" if self.fortran else "C")


def read_npz(file: Path | IO[bytes], check_size: Callable[[int, int], None]) -> Columns:
    """The file's arrays. `check_size` is given their number and bytes before any is read."""
    try:
        with zipfile.ZipFile(file) as archive:
            members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
            check_size(len(members), sum(member.file_size for member in members))
            return {member.filename[:-4]: _read_member(archive, member) for member in members}
    except InvalidInput:
        raise
    except _ERRORS as error:
        raise InvalidInput(f"not a readable .npz file, or cut off: {error}") from None


def write_npz(columns: Columns) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, array in columns.items():
            with archive.open(member_name(name), "w", force_zip64=True) as member:
                plain = array.astype(str) if array.dtype.hasobject else array
                npy.write_array(member, plain, allow_pickle=False)
    return buffer.getvalue()


def member_name(field: str) -> str:
    """A name that would lead out of the archive when it is unpacked is percent-encoded."""
    name = f"{field}.npy"
    path = PureWindowsPath(name)
    return quote(name, safe="") if path.anchor or ".." in path.parts or "\\" in name else name


def read_header(member: zipfile.ZipInfo, file: IO[bytes]) -> Header:
    """Read the start of an open member, and check it against the member's size."""
    name = brief(member.filename[:-4])
    # zipfile bounds what it inflates for these two methods only.
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise InvalidInput(f"field {name} is compressed in a way that numpy does not write")
    old = npy.read_magic(file) == (1, 0)
    # Files from Python 2 are read correctly, with a warning.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        header = Header(*(npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(file))
    size = math.prod(header.shape) * header.dtype.itemsize
    fits = size == member.file_size - file.tell() and min(header.shape, default=0) >= 0
    if not (fits or header.dtype.hasobject):
        raise InvalidInput(f"field {name} does not match its shape")
    return header


def _read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Array:
    with archive.open(member) as file:
        header = read_header(member, file)
        if header.dtype.hasobject:
            raise InvalidInput(f"field {brief(member.filename[:-4])} {PICKLED}")
        return header.parse(file.read(), header.shape)
