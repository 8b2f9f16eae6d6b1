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
from typing import Any, TypeVar

from replaysvc.engine.limits import Limits
from replaysvc.engine.locks import NamedLocks
from replaysvc.engine.read_only import ReadOnlyStore
from replaysvc.engine.service import Service
from replaysvc.engine.store import OpenStore, open_store
from replaysvc_client import Client
from replaysvc_core.arrays import Columns
from replaysvc_core.batches import BatchReply, BatchRequest
from replaysvc_core.errors import InvalidInput, SampleTimeout, Unreachable
from replaysvc_core.identity import DatasetRef
from replaysvc_core.store import Store
from replaysvc_core.threads import Runner
from replaysvc_core.upload import AppendReply, Upload, encode_upload

log = logging.getLogger("replaysvc")
T = TypeVar("T")
_RETRY_SECONDS = 60.0
# Those that own a directory and have not been closed.
_handles: set[EmbeddedStore] = set()
_opening = NamedLocks()


def open(
    directory: str | os.PathLike[str], *, limits: Limits | None = None, read_only: bool = False
) -> Client:
    """Open the store in a directory, in this process, and return a client of it.

    This process owns the directory until the client is closed. To write to a store from several
    processes, run `replaysvc serve` and use `replaysvc_client.connect`.

    Args:
        directory: Where the store is. It is created if it is missing.
        limits: The bounds on one request, if the defaults do not suit.
        read_only: Take no lock and write nothing. This works on a read-only mount, in any number
            of processes, and in DataLoader workers. Writes raise Conflict, and no limiter applies.
            Beside a live owner it shows the store as it was when opened, or at some later time.

    Raises:
        StoreLocked: Another process owns the directory.
        NotFound: With `read_only`, there is no store in the directory.
        StorageError: The directory cannot be read, or a later release wrote it.
    """
    if "://" in os.fspath(directory):
        raise InvalidInput(f"{directory} is a URL: reach it with replaysvc_client.connect")
    if read_only:
        return Client(_read_only(Path(directory), limits or Limits()))
    return Client(EmbeddedStore(open_store(Path(directory), limits or Limits())).registered())


def shared_store(directory: str, retry_seconds: float | None) -> EmbeddedStore:
    """For `connect`: the store that this process has open there, or else a newly opened one.

    It stays open until all of its clients are closed.
    """
    path = Path(directory).resolve()
    with _opening.hold(f"{os.getpid()}:{path}"):
        here = [
            h.store
            for h in _handles.copy()
            if h.store.directory == path and h.store.pid == os.getpid()
        ]
        handle = EmbeddedStore(here[0] if here else open_store(path, Limits())).registered()
    handle._retry_seconds = math.inf if retry_seconds is None else retry_seconds
    return handle


def _read_only(directory: Path, limits: Limits) -> EmbeddedStore:
    return EmbeddedStore(ReadOnlyStore(directory, limits))


class EmbeddedStore(Service):
    """The service as a `Store`. It adds the waiting and retrying that HTTP would have done.

    Ctrl-C lands in the main thread, so that thread's operations run on another, and are never left
    half done. They get copies of the caller's arrays.
    """

    _retry_seconds: float | None = None

    def __init__(self, store: OpenStore) -> None:
        super().__init__(store)
        self._runner = Runner()
        self._memory = _Memory(self.limits.max_decoded_bytes)

    def __repr__(self) -> str:
        return str(self.store.directory)

    def __reduce__(self) -> tuple[Any, ...]:
        if self.store.files.read_only:
            return _read_only, (self.store.directory, self.limits)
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

    def retrying_for(self, seconds: float | None) -> EmbeddedStore:
        if seconds is None:
            return self
        view = object.__new__(EmbeddedStore)
        vars(view).update(vars(self), _retry_seconds=seconds)
        return view

    def append(self, ref: DatasetRef, upload: Upload) -> AppendReply:
        # Through a message, so that it is compressed and checked just as a server's would be.
        message = encode_upload(upload)
        message.arrays |= {key: a.copy() for key, a in message.arrays.items() if "/rows/" in key}
        size = sum(table.nbytes for table in upload.tables)

        def store(service: Service) -> AppendReply:
            with self._memory.hold(size):
                return service.append_message(ref, message)

        return self._run(store)

    def put_weights(self, ref: DatasetRef, id: str, arrays: Columns) -> int:
        return self._run(Service.put_weights, ref, id, {k: a.copy() for k, a in arrays.items()})

    def batches(self, ref: DatasetRef, request: BatchRequest, timeout: float = 0) -> BatchReply:
        if not timeout:
            return self._run(Service.batches, ref, request)
        changes: queue.SimpleQueue[None] = queue.SimpleQueue()
        deadline = time.monotonic() + timeout
        with self.store.watching(ref.name, lambda: changes.put(None) if changes.empty() else None):
            while True:
                try:
                    return self._run(Service.batches, ref, request)
                except SampleTimeout:
                    if (left := deadline - time.monotonic()) <= 0:
                        raise
                with contextlib.suppress(queue.Empty):
                    changes.get(timeout=left)

    def _run(self, operation: Callable[..., T], *arguments: Any) -> T:
        """Ask a store that is only busy again, as a client asks a server."""
        self.store.check_process()
        seconds = _RETRY_SECONDS if self._retry_seconds is None else self._retry_seconds
        deadline = time.monotonic() + seconds
        while True:
            try:
                return self._runner.run(functools.partial(operation, self, *arguments))
            except Unreachable as error:
                if self.store.closed or time.monotonic() >= deadline:
                    raise
                if not error.details.get("reloaded"):
                    log.warning("%s; still trying", error)


# Every other operation is the service's own, by way of `_run`.
for _name in vars(Store).keys() & vars(Service).keys() - vars(EmbeddedStore).keys():
    if not _name.startswith("_"):
        setattr(
            EmbeddedStore, _name, functools.partialmethod(EmbeddedStore._run, vars(Service)[_name])
        )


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
