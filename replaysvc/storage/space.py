"""Keeps a disk from filling so far that nothing could be freed on it."""

import contextlib
import math
import os
import tempfile
import time
from pathlib import Path
from typing import IO

from replaysvc.storage.files import Files
from replaysvc_core.errors import StorageFull

# Enough for a thousand deletions in a journal, and for the manifest that follows them.
_RESERVE_BYTES = 256 << 10
_FRESH_SECONDS = 0.1


class Space:
    """A store's free disk space, and a small file that it gives up when others have taken that."""

    def __init__(self, files: Files, store: Path) -> None:
        self._files = files
        self._store = store
        # It has no name, so that nothing copies it and a killed process leaves nothing behind.
        self._reserve: IO[bytes] | None = None
        # The free bytes at the last look, less twice what has been asked for since.
        self._free, self._looked = 0.0, -math.inf

    def require(self, nbytes: int, headroom: int) -> None:
        """Raise StorageFull unless `headroom` bytes would stay free after a write of `nbytes`."""
        now, needed = time.monotonic(), nbytes + headroom + _RESERVE_BYTES
        if self._free < 2 * needed or now - self._looked > _FRESH_SECONDS:
            self._free, self._looked = self._files.free(self._store), now
            if self._free < needed:
                raise StorageFull(
                    f"the disk is full: {self._free:,} bytes are free, and this write needs "
                    f"{needed:,} with the room to seal it. Lower a budget, or delete something"
                )
        self._free -= 2 * nbytes

    def keep_reserve(self) -> None:
        """Write the reserve file if there is none, and the disk can spare it."""
        with contextlib.suppress(OSError), contextlib.ExitStack() as undo:
            if not self._reserve and self._files.free(self._store) >= 4 * _RESERVE_BYTES:
                file = undo.enter_context(tempfile.TemporaryFile(dir=self._store, buffering=0))
                # Random, so that a file system which compresses still sets the space aside.
                file.write(os.urandom(_RESERVE_BYTES))
                self._reserve = file
                undo.pop_all()

    def free_reserve(self) -> bool:
        """Give the reserve file's space back. Says whether there was one."""
        file, self._reserve = self._reserve, None
        if file:
            file.close()
        return bool(file)
