"""Bounds the memory that concurrent uploads take once they are decoded."""

import contextlib
import threading
from collections.abc import Iterator


class Room:
    def __init__(self, nbytes: int) -> None:
        self._all = self._free = nbytes
        # Protects `_free`.
        self._changed = threading.Condition()

    @contextlib.contextmanager
    def hold(self, nbytes: int) -> Iterator[None]:
        """Waits until this much is free. Asking for more than there is takes all of it."""
        nbytes = min(nbytes, self._all)
        with self._changed:
            self._changed.wait_for(lambda: self._free >= nbytes)
            self._free -= nbytes
        try:
            yield
        finally:
            with self._changed:
                self._free += nbytes
                self._changed.notify_all()
