"""System calls that some builds of Python, kernels or file systems lack."""

import contextlib
import ctypes
import errno
import os
import socket
import sys
from collections.abc import Iterator

# The kernels' numbers for TCP_NOTSENT_LOWAT. A Python that was built against old headers, as
# conda-forge's is, has no name for the option.
_NOTSENT_LOWAT = {"linux": 25, "darwin": 0x201}
# What fsync gives where a file system, such as squashfs, has none for directories.
_NO_DIRECTORY_SYNC = {errno.EINVAL, errno.ENOTSUP, errno.EROFS}


def limit_unsent(connection: socket.socket, nbytes: int) -> None:
    """Have sending wait for the peer's progress, which megabytes of kernel buffer would hide."""
    if option := _NOTSENT_LOWAT.get(sys.platform):
        with contextlib.suppress(OSError):
            connection.setsockopt(socket.IPPROTO_TCP, option, nbytes)


def sync_file_system(path: os.PathLike[str]) -> bool:
    """Make all of the file system that has this path durable. False where there is no such call."""
    if sys.platform != "linux":
        return False
    descriptor = os.open(path, os.O_RDONLY)
    try:
        if ctypes.CDLL(None, use_errno=True).syncfs(descriptor):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), path)
    finally:
        os.close(descriptor)
    return True


@contextlib.contextmanager
def unless_directory_cannot_sync(path: os.PathLike[str]) -> Iterator[None]:
    """Around an fsync of `path`. A failed write still raises, and so does any file's fsync."""
    try:
        yield
    except OSError as error:
        if not (error.errno in _NO_DIRECTORY_SYNC and os.path.isdir(path)):
            raise
