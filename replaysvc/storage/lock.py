"""One process owns a store's directory, by a kernel lock that dies with it."""

import contextlib
import fcntl
import json
import os
import socket
import time
import weakref
from pathlib import Path

from replaysvc_core.errors import StoreLocked
from replaysvc_core.owner import LOCK_FILE, read_owner

_held: "weakref.WeakSet[DirectoryLock]" = weakref.WeakSet()


class DirectoryLock:
    """The lock file of a store, which also says who holds it."""

    def __init__(self, directory: Path, *, serving: bool = False, read_only: bool = False) -> None:
        """A `read_only` lock writes nothing, and keeps out only those that would."""
        flags = os.O_RDONLY if read_only else os.O_RDWR | os.O_CREAT
        self._descriptor = os.open(directory / LOCK_FILE, flags, 0o666)
        try:
            self._take(fcntl.LOCK_SH if read_only else fcntl.LOCK_EX)
        except BlockingIOError:
            owner = read_owner(self._descriptor)
            self.release()
            way_in = f"connect to it at {owner['url']}" if owner.get("url") else None
            raise StoreLocked(
                f"{directory} is owned by process {owner.get('pid', '?')} on host "
                f"{owner.get('host', '?')}; {way_in or 'to share a store, run `replaysvc serve`'}",
                **owner,
            ) from None
        except OSError:
            self.release()
            raise
        _held.add(self)
        if not read_only:
            self.announce("" if serving else None)

    def announce(self, url: str | None) -> None:
        """Say who owns the store and where it answers. A full disk must not stop a start."""
        owner = {"host": socket.gethostname(), "pid": os.getpid(), "url": url}
        with contextlib.suppress(OSError):
            size = os.pwrite(self._descriptor, json.dumps(owner).encode().ljust(512), 0)
            os.ftruncate(self._descriptor, size)

    def release(self) -> None:
        # Closing, not unlocking: in a forked child this must leave the parent's lock alone.
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)

    def _take(self, kind: int) -> None:
        # Whoever asks who the owner is holds the lock for a moment.
        for _ in range(5):
            with contextlib.suppress(BlockingIOError):
                return fcntl.flock(self._descriptor, kind | fcntl.LOCK_NB)
            time.sleep(0.01)
        fcntl.flock(self._descriptor, kind | fcntl.LOCK_NB)


def _release_in_child() -> None:
    """A forked child that outlived its parent would otherwise keep the store locked."""
    for lock in list(_held):
        lock.release()


os.register_at_fork(after_in_child=_release_in_child)
