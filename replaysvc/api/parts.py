"""Bodies that arrive in parts, because they are too large for one request or for a proxy.

The parts wait in a file with no name. Nothing changes until a request takes them as its body, and
so that request is still stored whole or not at all.
"""

import contextlib
import dataclasses
import tempfile
import threading
import time
from collections.abc import Callable
from typing import IO

import numpy as np

from replaysvc.engine.store import OpenStore
from replaysvc.storage.files import storage_error
from replaysvc_core.errors import Conflict, InvalidInput, Unreachable
from replaysvc_core.messages import Buffer

_MAX_BODIES = 256
# In bodies of the largest size: the most that may wait on the disk.
_DISK_SHARE = 4
_EXPIRY_SECONDS = 120.0
# With no room for another, a body that has been left alone this long is given up.
_CROWDED_SECONDS = 5.0


@dataclasses.dataclass
class _Body:
    """The first `received` of a body's `size` bytes."""

    file: IO[bytes]
    size: int
    used: float
    received: int = 0
    # Held while the file is written, read or closed.
    lock: threading.Lock = dataclasses.field(default_factory=threading.Lock)


class Parts:
    """The bodies that are on their way, by the ids that their clients chose."""

    def __init__(self, store: OpenStore) -> None:
        self._store = store
        self._bodies: dict[str, _Body] = {}
        # Held while a body is begun.
        self._lock = threading.Lock()

    def __bool__(self) -> bool:
        return bool(self._bodies)

    def add(self, id: str, offset: int, size: int, part: Buffer) -> int:
        """Take the bytes from `offset` on, and return how many have come. Safe to repeat."""
        self._store.limits.check_length(id, "a body's id")
        self._store.limits.check("max_decoded_bytes", size, "the size of the request in bytes")
        try:
            body = self._find(id, offset) if offset else self._begin(id, size)
            if size != body.size or offset + len(part) > size:
                raise InvalidInput(f"this part does not fit a body of {body.size:,} bytes")
            self._store.space.require(len(part), 0)
            with body.lock:
                if body.file.closed:
                    raise _missing()
                body.file.seek(offset)
                body.file.write(part)
                body.file.flush()
                body.received = max(body.received, offset + len(part))
                return body.received
        except OSError as error:
            self.discard(id)
            raise storage_error(error, "keep a part of a request") from error

    def read(self, id: str, reserve: Callable[[int], None]) -> Buffer:
        """A whole body. It stays, in case its request is repeated."""
        body = self._find(id, None)
        reserve(body.size)
        with body.lock:
            if body.file.closed:
                raise _missing()
            content = np.empty(body.size, np.uint8).data
            self._store.files.fill(body.file.fileno(), 0, content)
        return content

    def discard(self, id: str) -> None:
        if body := self._bodies.pop(id, None):
            with body.lock, contextlib.suppress(OSError):
                body.file.close()

    def expire(self, seconds: float = _EXPIRY_SECONDS) -> None:
        for id, body in list(self._bodies.items()):
            if time.monotonic() - body.used > seconds:
                self.discard(id)

    def _find(self, id: str, offset: int | None) -> _Body:
        """The body, which must have come as far as `offset`, or else to its end."""
        body = self._bodies.get(id)
        if body is None or body.received < (offset or body.size):
            raise _missing()
        body.used = time.monotonic()
        return body

    def _begin(self, id: str, size: int) -> _Body:
        with self._lock:
            if id not in self._bodies:
                if self._is_crowded(size):
                    self.expire(_CROWDED_SECONDS)
                if self._is_crowded(size):
                    raise Unreachable("too many requests are arriving in parts")
                file = tempfile.TemporaryFile(dir=self._store.directory)  # noqa: SIM115
                self._bodies[id] = _Body(file, size, time.monotonic())
            return self._bodies[id]

    def _is_crowded(self, size: int) -> bool:
        sizes = [size, *(body.size for body in list(self._bodies.values()))]
        room = _DISK_SHARE * self._store.limits.max_decoded_bytes
        return len(sizes) > _MAX_BODIES or sum(sizes) > room


def _missing() -> Conflict:
    return Conflict("the server lacks the earlier parts of this request", parts_missing=True)
