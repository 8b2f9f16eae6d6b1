"""One process owns a store's directory, by a kernel lock that dies with it."""

import contextlib
import fcntl
import json
import os
import socket
import weakref
from pathlib import Path
from typing import Any

from replaysvc_client.errors import StoreLocked

_held: "weakref.WeakSet[DirectoryLock]" = weakref.WeakSet()


class DirectoryLock:
    """The lock file of a store, which also says who holds it."""

    def __init__(self, directory: Path) -> None:
        self._descriptor = os.open(directory / "lock", os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            owner = self._owner()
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
        self.announce(None)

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

    def _owner(self) -> dict[str, Any]:
        try:
            owner = json.loads(os.pread(self._descriptor, 4096, 0))
            return {key: owner[key] for key in ("host", "pid", "url")}
        except (OSError, ValueError, KeyError, TypeError):
            return {}


def _release_in_child() -> None:
    """A forked child that outlived its parent would otherwise keep the store locked."""
    for lock in list(_held):
        lock.release()


os.register_at_fork(after_in_child=_release_in_child)
