"""Large buffers that are used again, since fresh pages cost more than the copy into them."""

from __future__ import annotations

import collections
import weakref

import numpy as np

from ._arrays import Array

_POOLED_FROM = 1 << 18
_KEPT = 8


class BufferPool:
    def __init__(self, largest: float = 32 << 20) -> None:
        """Buffers over `largest` bytes are not kept, so that one huge reply pins no memory."""
        self._largest = largest
        self._free: collections.deque[Array] = collections.deque(maxlen=_KEPT)

    def lease(self, size: int) -> Array:
        """Uninitialised bytes, which return to the pool once nothing refers to them."""
        if not _POOLED_FROM <= size <= self._largest:
            return np.empty(size, np.uint8)
        memory = self._take(size)
        # Every view and tensor made from the lease keeps it alive, and it does not own its
        # memory, so its death is the moment when the memory is free again.
        lease = np.frombuffer(memory.data, np.uint8, size)
        weakref.finalize(lease, self._free.append, memory).atexit = False
        return lease

    def _take(self, size: int) -> Array:
        """The buffer freed last that suits, as it is likeliest to be in the processor's cache."""
        unsuitable = []
        try:
            while not size <= len(memory := self._free.pop()) <= 2 * size:
                unsuitable.append(memory)
        except IndexError:
            # With room to spare, because replies vary in size.
            memory = np.empty(size * 5 // 4, np.uint8)
        self._free.extend(reversed(unsuitable))
        return memory
