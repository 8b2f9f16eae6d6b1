"""The server's settings for glibc's allocator. With another C library, nothing here applies."""

import ctypes
import platform

_HAS_GLIBC = platform.libc_ver()[0] == "glibc"
# M_ARENA_MAX, M_MMAP_THRESHOLD and M_TRIM_THRESHOLD.
_MALLOC_OPTIONS = {-8: 1, -3: 12 << 20, -1: 64 << 20}


def tune_heap() -> None:
    """Keep one heap, and reuse what is freed there until `trim_heap` gives it back.

    By default each large reply is faulted in afresh, and threads get heaps of their own, each of
    which keeps its peak. Call this before any thread starts: a heap that exists stays in use.
    """
    if _HAS_GLIBC:
        for option, value in _MALLOC_OPTIONS.items():
            ctypes.CDLL(None).mallopt(option, value)


def trim_heap() -> None:
    """Give freed memory back to the system. glibc would keep all that lies below a block in use."""
    if _HAS_GLIBC:
        ctypes.CDLL(None).malloc_trim(0)
