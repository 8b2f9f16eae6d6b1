"""Files mapped into memory, without holding a descriptor as Python's `mmap` does before 3.13."""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import weakref

import numpy as np

from replaysvc_core.arrays import Array

# Half of what Linux allows a process by default.
_MAX_MAPS = 32_000
_maps: weakref.WeakSet[_Map] = weakref.WeakSet()


class _Map:
    """Mapped bytes as numpy sees them. They are unmapped once no array refers to them."""

    def __init__(self, address: int, size: int) -> None:
        self.__array_interface__ = {
            "version": 3,
            "data": (address, True),
            "shape": (size,),
            "typestr": "|u1",
        }
        weakref.finalize(self, _libc().munmap, address, size).atexit = False
        _maps.add(self)


def map_file(descriptor: int) -> Array:
    """A file that never changes, as read-only bytes. The descriptor may be closed afterwards."""
    size = os.fstat(descriptor).st_size
    if not size:
        return np.zeros(0, np.uint8)
    address = _libc().mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
    if address == ctypes.c_void_p(-1).value:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return np.asarray(_Map(address, size))


def may_keep_maps() -> bool:
    """Whether this process has few enough maps that another may be kept for later."""
    return len(_maps) < _MAX_MAPS


@functools.cache
def _libc() -> ctypes.CDLL:
    libc, span = ctypes.CDLL(None, use_errno=True), (ctypes.c_void_p, ctypes.c_size_t)
    libc.mmap.restype = ctypes.c_void_p
    libc.mmap.argtypes = [*span, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
    libc.munmap.argtypes = span
    return libc
