"""A store in the caller's own process, with no server in between."""

from __future__ import annotations

import atexit
import functools
import logging
import os
import queue
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn, TypeVar

from replaysvc.engine.limits import Limits
from replaysvc.engine.service import Service
from replaysvc.engine.store import open_store
from replaysvc_client import Client
from replaysvc_client._core.batches import BatchReply, BatchRequest
from replaysvc_client._core.update import Update, UpdateReply
from replaysvc_client._core.upload import AppendReply, Upload, encode_upload
from replaysvc_client.errors import InvalidInput, SampleTimeout, Unreachable

log = logging.getLogger("replaysvc")
T = TypeVar("T")
_RETRY_SECONDS = 60.0


def open(directory: str | os.PathLike[str], *, limits: Limits | None = None) -> Client:
    """Open the store in a directory, in this process, and return a client of it.

    This process owns the directory until the client is closed. To share a store between
    processes, run `replaysvc serve` and use `replaysvc_client.connect`.

    Args:
        directory: Where the store is. It is created if it is missing.
        limits: The bounds on one request, if the defaults do not suit.

    Raises:
        StoreLocked: Another process owns the directory.
        StorageError: The directory cannot be read, or a later release wrote it.
    """
    if "://" in os.fspath(directory):
        raise InvalidInput(f"{directory} is a URL: reach it with replaysvc_client.connect")
    store = EmbeddedStore(open_store(Path(directory), limits or Limits()))
    atexit.register(store.close)
    return Client(store)


class EmbeddedStore(Service):
    """The service as a `Store`. It adds the waiting and retrying that HTTP would have done."""

    _retry_seconds: float | None = None

    def __repr__(self) -> str:
        return str(self.store.directory)

    def __reduce__(self) -> NoReturn:
        raise self.store.wrong_process()

    def close(self) -> None:
        if self.store.pid == os.getpid():
            atexit.unregister(self.close)
            self.store.close()

    def retrying_for(self, seconds: float | None) -> EmbeddedStore:
        if seconds is None:
            return self
        view = object.__new__(EmbeddedStore)
        vars(view).update(vars(self), _retry_seconds=seconds)
        return view

    def append(self, name: str, upload: Upload) -> AppendReply:
        # Through a frame, so that it is compressed and checked just as a server's would be.
        return self.append_frame(name, encode_upload(upload))

    def update(self, name: str, update: Update) -> UpdateReply:
        self.limits.check("max_request_bytes", update.nbytes, "the size of the update in bytes")
        return super().update(name, update)

    def batches(self, name: str, request: BatchRequest, timeout: float = 0) -> BatchReply:
        attempt = functools.partial(super().batches, name, request)
        if (dataset := self.store.find(name)) and dataset.catalog.limiter:
            # The limiter's charge is a write.
            attempt = functools.partial(self.run_write, attempt)
        if not timeout:
            return attempt()
        changed, deadline = threading.Event(), time.monotonic() + timeout
        with self.store.watching(changed.set):
            while True:
                changed.clear()
                try:
                    return attempt()
                except SampleTimeout:
                    if (left := deadline - time.monotonic()) <= 0 or not changed.wait(left):
                        raise

    def run_write(self, write: Callable[[], T]) -> T:
        """Ask a store that is only busy again, as a client asks a server."""
        if self.store.pid != os.getpid():
            raise self.store.wrong_process()
        in_main_thread = threading.current_thread() is threading.main_thread()
        seconds = _RETRY_SECONDS if self._retry_seconds is None else self._retry_seconds
        deadline = time.monotonic() + seconds
        while True:
            try:
                return _uninterrupted(write) if in_main_thread else write()
            except Unreachable as error:
                if self.store.closed or time.monotonic() >= deadline:
                    raise
                log.warning("%s; still trying", error)


def _uninterrupted(write: Callable[[], T]) -> T:
    """Ctrl-C lands in the main thread. A write runs elsewhere, so it is never left half done."""
    outcomes: queue.SimpleQueue[T | BaseException] = queue.SimpleQueue()

    def run() -> None:
        try:
            outcomes.put(write())
        except BaseException as error:
            outcomes.put(error)

    threading.Thread(target=run, name="replaysvc-write").start()
    if not isinstance(outcome := outcomes.get(), BaseException):
        return outcome
    try:
        raise outcome
    finally:
        # Its traceback leads back here, and that cycle would hold the dataset.
        del outcome
