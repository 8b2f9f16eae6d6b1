"""Block tables as files in the temporary folder, which all of a user's processes map and share.

Whoever maps a file holds a shared lock on it through the map, and whoever writes one holds the
exclusive lock. So a file that can be locked is left over from a process that was killed.
"""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import stat
import struct
import sys
import tempfile
import time
from collections.abc import Generator, Iterable
from pathlib import Path

import numpy as np
from crc32c import crc32c

from replaysvc_core.arrays import Array, raw_bytes
from replaysvc_core.checks import brief
from replaysvc_core.errors import InvalidInput
from replaysvc_core.kernel import KERNEL
from replaysvc_core.kernel.layouts import BLOCK_BYTES, BlockTable, blocks_in
from replaysvc_core.mapping import map_file

if sys.platform != "win32":
    import fcntl

# A file has the blocks, the groups' starts, the index, these numbers, and a CRC-32C of all that.
_SIZES = struct.Struct("<4q")
_LEFT_OVER_SECONDS = 60
# Frames whose table would be larger than this share of them do as well without one.
_MOST_SHARE = 0.8


class Unsuitable(Exception):
    """These frames have too few blocks in common."""


def folder() -> Path:
    """Raises OSError unless it is this user's alone, since tables hold the frames."""
    if sys.platform == "win32":
        raise OSError(errno.ENOTSUP, "block tables need POSIX locks")
    path = Path(tempfile.gettempdir(), f"replaysvc-tables-{os.getuid()}")
    path.mkdir(0o700, exist_ok=True)
    found = path.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise PermissionError(errno.EACCES, "it is not private", str(path))
    return path


def open_table(path: Path) -> BlockTable | None:
    """None if there is none, or it is damaged."""
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            data = map_file(file.fileno())
    except (FileNotFoundError, BlockingIOError):
        return None
    if len(data) < 4 + _SIZES.size or crc32c(data[:-4].data) != data[-4:].view("<u4")[0]:
        path.unlink(missing_ok=True)
        return None
    rows, width, group_rows, count = _SIZES.unpack(data[-4 - _SIZES.size : -4].tobytes())
    stops = np.cumsum([count * BLOCK_BYTES, 8 * (-(-rows // group_rows) + 1), 2 * rows * width])
    blocks, starts, index, _ = np.split(data, stops)
    index, blocks = index.view(np.uint16).reshape(rows, width), blocks.reshape(-1, BLOCK_BYTES)
    return BlockTable(index, starts.view(np.int64), blocks, group_rows)


def write_table(path: Path, groups: Iterable[Array], raw_size: int) -> Generator[int, None, None]:
    """Write the table of these groups of frames, `[rows, bytes]`, and yield each one's size.

    Raises Unsuitable, BlockingIOError if another process is writing it, or any other OSError.
    """
    _make_room(path.parent, int(_MOST_SHARE * raw_size))
    unfinished = path.with_suffix(".part")
    with unfinished.open("ab") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if not (
            unfinished.exists() and os.path.samestat(unfinished.stat(), os.fstat(file.fileno()))
        ):
            # Another process has finished this very file meanwhile.
            return
        try:
            file.truncate(0)
            indices, starts, checksum, size, seen = [], [0], 0, 0, 0
            for frames in groups:
                index, blocks = KERNEL.encode(_blocks(frames))
                size, seen = size + index.nbytes + blocks.nbytes, seen + frames.nbytes
                if size > _MOST_SHARE * seen:
                    raise Unsuitable
                indices.append(index.reshape(len(frames), -1))
                starts.append(starts[-1] + len(blocks))
                file.write(blocks.data)
                checksum = crc32c(raw_bytes(blocks), checksum)
                yield frames.nbytes
            index = np.concatenate(indices)
            sizes = _SIZES.pack(*index.shape, len(indices[0]), starts[-1])
            rest = np.array(starts, np.int64).tobytes() + index.tobytes() + sizes
            file.write(rest + crc32c(rest, checksum).to_bytes(4, "little"))
            file.flush()
            unfinished.replace(path)
        except BaseException:
            unfinished.unlink(missing_ok=True)
            raise


def _blocks(frames: Array) -> Array:
    padding = blocks_in(frames.shape[1]) * BLOCK_BYTES - frames.shape[1]
    return (np.pad(frames, [(0, 0), (0, padding)]) if padding else frames).reshape(-1, BLOCK_BYTES)


def _make_room(tables: Path, size: int) -> None:
    """Delete what is left over, and raise OSError unless `size` more bytes then fit."""
    used = 0
    for path in tables.iterdir():
        with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
            found = os.fstat(file.fileno())
            used += found.st_size
            with contextlib.suppress(BlockingIOError):
                if time.time() - found.st_mtime > _LEFT_OVER_SECONDS:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    path.unlink()
                    used -= found.st_size
    if used + size > min(_most_bytes(), (used + shutil.disk_usage(tables).free) // 2):
        raise OSError(errno.ENOSPC, "block tables have all the room that they may take")


def _most_bytes() -> int:
    given = os.environ.get("REPLAYSVC_TABLE_BYTES")
    if not given:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 4
    if not given.isdecimal():
        raise InvalidInput(f"REPLAYSVC_TABLE_BYTES must be a number of bytes, got {brief(given)}")
    return int(given)
