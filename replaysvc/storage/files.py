"""The one layer through which a store reaches the file system.

The first group of methods are single system calls. Tests replace them, to fail any one of them
and to forget what was never synced.
"""

import contextlib
import errno
import fcntl
import hashlib
import math
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from urllib.parse import quote, unquote

import numpy as np
from crc32c import crc32c

from replaysvc_core.arrays import Array
from replaysvc_core.errors import StorageError, StorageFull
from replaysvc_core.mapping import map_file
from replaysvc_core.messages import Buffer, Message, decode_message, encode_message
from replaysvc_core.system import unless_directory_cannot_sync

_MAX_BUFFERS = 512
_MAX_LENGTH = 120
_UNSYNCED_FILES = 32
_UNSUPPORTED = {errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOTTY, errno.EINVAL}

_NO_LINKS = (errno.EPERM, errno.EXDEV, errno.EMLINK, errno.ENOTSUP, errno.ENOSYS)


class Files:
    """The file system calls of a store. Tests replace the basic ones to inject faults."""

    read_only = False

    def create(self, path: Path) -> int:
        return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND, 0o666)

    def open(self, path: Path) -> int:
        """A file or a directory, for reading or syncing."""
        return os.open(path, os.O_RDONLY)

    def write(self, descriptor: int, parts: Sequence[Buffer]) -> int:
        """Append some of the parts, and return the number of bytes written."""
        return os.writev(descriptor, parts)

    def open_to_overwrite(self, path: Path) -> int:
        return os.open(path, os.O_WRONLY)

    def write_at(self, descriptor: int, offset: int, data: memoryview) -> int:
        """Overwrite from `offset` on with some of the data, and return how many bytes."""
        return os.pwrite(descriptor, data, offset)

    def read_into(self, descriptor: int, offset: int, buffer: memoryview) -> int:
        """Fill some of the buffer, and return the number of bytes read: 0 at the file's end."""
        return os.preadv(descriptor, [buffer], offset)

    def map(self, descriptor: int) -> Array:
        """The bytes of a file that never changes, read from the disk as they are touched."""
        return map_file(descriptor)

    def sync(self, descriptor: int) -> None:
        if sys.platform == "darwin":
            # There, fsync leaves the data in the drive's cache.
            try:
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
                return
            except OSError as error:
                # Some file systems, such as SMB shares, have only fsync. Any other error is a
                # failed write, which a second sync could hide by succeeding.
                if error.errno not in _UNSUPPORTED:
                    raise
        os.fsync(descriptor)

    def truncate(self, descriptor: int, size: int) -> None:
        os.ftruncate(descriptor, size)

    def close(self, descriptor: int) -> None:
        os.close(descriptor)

    def make_directory(self, path: Path) -> None:
        os.mkdir(path)

    def rename(self, source: Path, target: Path) -> None:
        os.replace(source, target)

    def link(self, source: Path, target: Path) -> None:
        os.link(source, target)

    def remove(self, path: Path) -> None:
        """A file, or an empty directory."""
        (os.rmdir if self.is_directory(path) else os.unlink)(path)

    def names(self, directory: Path) -> list[str]:
        return sorted(os.listdir(directory))

    def is_directory(self, path: Path) -> bool:
        return path.is_dir() and not path.is_symlink()

    def exists(self, path: Path) -> bool:
        return path.exists()

    def read(self, path: Path) -> bytes:
        return path.read_bytes()

    def size(self, path: Path) -> int:
        return path.stat().st_size

    def free(self, path: Path) -> float:
        """The bytes that can still be written. Some network file systems report no size at all."""
        usage = shutil.disk_usage(path)
        return usage.free if usage.total else math.inf

    # Built on the calls above.

    def write_all(self, descriptor: int, parts: Iterable[Buffer]) -> None:
        left = [memoryview(part) for part in parts if len(part)]
        position = 0
        while position < len(left):
            written = self.write(descriptor, left[position : position + _MAX_BUFFERS])
            while position < len(left) and written >= len(left[position]):
                written -= len(left[position])
                position += 1
            if written:
                left[position] = left[position][written:]

    def fill(self, descriptor: int, offset: int, buffer: memoryview) -> None:
        """Fill the whole buffer, with zeros for what lies past the file's end."""
        while buffer and (count := self.read_into(descriptor, offset, buffer)):
            offset, buffer = offset + count, buffer[count:]
        buffer[:] = bytes(len(buffer))

    def read_writable(self, path: Path) -> memoryview:
        """A file that never changes, in memory that arrays can use without another copy."""
        content, descriptor = np.empty(self.size(path), np.uint8).data, self.open(path)
        try:
            self.fill(descriptor, 0, content)
        finally:
            self.close(descriptor)
        return content

    def write_file(self, path: Path, parts: Iterable[Buffer]) -> None:
        """A new file whose bytes are durable. Its name is not until the directory is synced."""
        descriptor = self.create(path)
        try:
            self.write_all(descriptor, parts)
            self.sync(descriptor)
        finally:
            self.close(descriptor)

    @contextlib.contextmanager
    def writing_together(self) -> Iterator[Callable[[Path, Iterable[Buffer]], None]]:
        """Gives a `write_file` whose files are durable once the block has ended.

        Syncs that follow one another share the file system's commits, and so are quicker.
        """
        unsynced: list[int] = []
        with contextlib.ExitStack() as opened:

            def sync_all() -> None:
                while unsynced:
                    self.sync(unsynced.pop(0))
                opened.close()

            def write(path: Path, parts: Iterable[Buffer]) -> None:
                if len(unsynced) == _UNSYNCED_FILES:
                    sync_all()
                unsynced.append(descriptor := self.create(path))
                opened.callback(self.close, descriptor)
                self.write_all(descriptor, parts)

            yield write
            sync_all()

    def sync_path(self, path: Path) -> None:
        descriptor = self.open(path)
        try:
            with unless_directory_cannot_sync(path):
                self.sync(descriptor)
        finally:
            self.close(descriptor)

    def ensure_directory(self, path: Path) -> None:
        """Create a directory and its parents if they are missing, with durable names."""
        if not self.exists(path):
            self.ensure_directory(path.parent)
            self.make_directory(path)
            self.sync_path(path.parent)

    def remove_tree(self, path: Path) -> None:
        if self.is_directory(path):
            for name in self.names(path):
                self.remove_tree(path / name)
        self.remove(path)


class ReadOnlyFiles(Files):
    """Changes nothing on the disk: it skips syncs, and refuses writes."""

    read_only = True

    def create(self, path: Path) -> int:
        raise _refused(path)

    def make_directory(self, path: Path) -> None:
        raise _refused(path)

    def rename(self, source: Path, target: Path) -> None:
        raise _refused(target)

    def link(self, source: Path, target: Path) -> None:
        raise _refused(target)

    def remove(self, path: Path) -> None:
        raise _refused(path)

    def names(self, directory: Path) -> list[str]:
        """Some ways of copying a store drop empty directories."""
        return super().names(directory) if directory.exists() else []

    def sync_path(self, path: Path) -> None:
        pass

    def ensure_directory(self, path: Path) -> None:
        pass


def _refused(path: Path) -> OSError:
    return OSError(errno.EROFS, "the store was opened read-only", str(path))


def is_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT)


def storage_error(error: OSError, doing: str) -> StorageError:
    if is_full(error):
        return StorageFull(f"cannot {doing}: the disk is full")
    return StorageError(f"cannot {doing}: {error.strerror or error}")


def with_checksum(*parts: Buffer) -> list[Buffer]:
    """These bytes, and after them their CRC32C."""
    checksum = 0
    for part in parts:
        checksum = crc32c(part, checksum)
    return [*parts, checksum.to_bytes(4, "little")]


def verified(data: Buffer) -> memoryview | None:
    """What `with_checksum` was given, or None if the bytes are damaged."""
    content = memoryview(data)[:-4]
    return content if with_checksum(content)[-1] == data[-4:] else None


def checked_parts(message: Message) -> list[Buffer]:
    """A message as the content of a file that can tell when it is damaged."""
    return with_checksum(*encode_message(message))


def read_checked(data: Buffer) -> Message | None:
    """The message, with writable arrays; None if the file is damaged."""
    content = verified(data)
    if not content:
        return None
    return decode_message(bytearray(content) if content.readonly else content)


def file_name(name: str) -> str:
    """Plain lower-case names stay as they are. No two names give the same result."""
    text = quote(name, safe="").replace("~", "%7E")
    if text.startswith((".", "__")) or text == "zarr.json":
        text = f"%{ord(text[0]):02X}{text[1:]}"
    # A digest tells apart names that were cut short, or that differ only in case.
    if len(text) > _MAX_LENGTH or re.search("[A-Z]", name):
        return f"{text[:_MAX_LENGTH]}~{hashlib.blake2b(name.encode(), digest_size=8).hexdigest()}"
    return text


def original_name(text: str) -> str:
    """The reverse of `file_name`, except that a name which was cut short stays so."""
    return unquote(text.partition("~")[0], errors="ignore")


def share_tree(files: Files, old: Path, new: Path) -> list[Path]:
    """Hard-link a file or all in a directory, or else copy. Gives the directories to sync."""
    if files.is_directory(old):
        files.make_directory(new)
        return [new, *(d for n in files.names(old) for d in share_tree(files, old / n, new / n))]
    try:
        files.link(old, new)
    except OSError as error:
        if error.errno not in _NO_LINKS:
            raise
        files.write_file(new, [files.read(old)])
    return []
