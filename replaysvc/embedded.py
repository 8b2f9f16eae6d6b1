"""A store in the caller's own process, with no server in between."""

from __future__ import annotations

import atexit
import contextlib
import functools
import logging
import math
import os
import queue
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, cast

from replaysvc.engine.call import Call
from replaysvc.engine.limits import Limits
from replaysvc.engine.locks import NamedLocks
from replaysvc.engine.read_only import ReadOnlyStore
from replaysvc.engine.service import Service
from replaysvc.engine.store import OpenStore, open_store
from replaysvc_core.errors import SampleTimeout, Unreachable
from replaysvc_core.identity import DatasetRef
from replaysvc_core.requests import Append, DrawBatches, Follow, PutWeights, R, Request
from replaysvc_core.threads import Runner
from replaysvc_core.upload import decoded_size

log = logging.getLogger("replaysvc")
# Those that own a directory and have not been closed.
_handles: set[EmbeddedStore] = set()
_opening = NamedLocks()


def owned_store(directory: Path, limits: Limits) -> EmbeddedStore:
    return EmbeddedStore(open_store(directory, limits)).registered()


def read_only_store(directory: Path, limits: Limits) -> EmbeddedStore:
    return EmbeddedStore(ReadOnlyStore(directory, limits))


def shared_store(directory: str, retry_seconds: float | None) -> EmbeddedStore:
    """For `connect`: the store that this process has open there, or else a newly opened one.

    It stays open until all of its clients are closed.
    """
    path, pid = Path(directory).resolve(), os.getpid()
    with _opening.hold(f"{pid}:{path}"):
        stores = [handle.store for handle in _handles.copy()]
        here = [store for store in stores if (store.directory, store.pid) == (path, pid)]
        store = here[0] if here else open_store(path, Limits())
        seconds = math.inf if retry_seconds is None else retry_seconds
        return EmbeddedStore(store, seconds).registered()


class EmbeddedStore:
    """The service as a `Store`. It adds the waiting and retrying that HTTP would have done.

    Ctrl-C lands in the main thread, so that thread's requests run on another, and are never left
    half done. They get copies of the caller's arrays.
    """

    def __init__(self, store: OpenStore, retry_seconds: float = 60) -> None:
        self.store = store
        self._service = Service(store)
        self._retry_seconds = retry_seconds
        self._runner = Runner()
        self._memory = _Memory(store.limits.max_decoded_bytes)

    def __repr__(self) -> str:
        return str(self.store.directory)

    def __reduce__(self) -> tuple[Any, ...]:
        if self.store.files.read_only:
            return read_only_store, (self.store.directory, self.store.limits)
        raise self.store.wrong_process()

    def registered(self) -> EmbeddedStore:
        """Have it closed at exit, and its store shared with those who connect to the directory."""
        _handles.add(self)
        atexit.register(self.close)
        return self

    def close(self) -> None:
        def close_if_last() -> None:
            with _opening.hold(f"{os.getpid()}:{self.store.directory}"):
                _handles.discard(self)
                if all(handle.store is not self.store for handle in _handles.copy()):
                    self.store.close()

        if self.store.pid == os.getpid():
            self._runner.run(close_if_last)
            atexit.unregister(self.close)

    def send(self, ref: DatasetRef, request: Request[R], retry_seconds: float | None = None) -> R:
        self.store.check_process()
        limit = min(self._retry_seconds, math.inf if retry_seconds is None else retry_seconds)
        if isinstance(request, Follow) and not ref.seat:
            # The store plans in the learner's process already.
            return cast(R, None)
        if isinstance(request, PutWeights):
            copies = {key: array.copy() for key, array in request.arrays.items()}
            request = cast(Request[R], PutWeights(request.id, copies))
        attempt = functools.partial(self._retrying, Call(ref), request, limit)
        if isinstance(request, DrawBatches) and request.wait:
            return self._when_ready(ref.name, request.wait, attempt)
        return attempt()

    def _when_ready(self, name: str, seconds: float, attempt: Callable[[], R]) -> R:
        """Try again after each change to the dataset, while `attempt` raises SampleTimeout."""
        changes: queue.SimpleQueue[None] = queue.SimpleQueue()
        deadline = time.monotonic() + seconds
        with self.store.watching(name, lambda: changes.put(None) if changes.empty() else None):
            while True:
                try:
                    return attempt()
                except SampleTimeout:
                    if (left := deadline - time.monotonic()) <= 0:
                        raise
                with contextlib.suppress(queue.Empty):
                    changes.get(timeout=left)

    def _retrying(self, call: Call, request: Request[R], seconds: float) -> R:
        """Ask a store that is only busy again, as a client asks a server."""
        deadline = time.monotonic() + seconds
        while True:
            try:
                return self._runner.run(functools.partial(self._serve, call, request))
            except Unreachable as error:
                if self.store.closed or time.monotonic() >= deadline:
                    raise
                if not error.details.get("reloaded"):
                    log.warning("%s; still trying", error)

    def _serve(self, call: Call, request: Request[R]) -> R:
        size = sum(map(decoded_size, request.upload.tables)) if isinstance(request, Append) else 0
        with self._memory.hold(size) if size else contextlib.nullcontext():
            return self._service.serve(call, request)


class _Memory:
    """A semaphore of bytes, which bounds the memory of the uploads that threads decode at once."""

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
