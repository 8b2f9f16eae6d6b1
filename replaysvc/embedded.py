"""The transport to a store in this process."""

import atexit
import functools
import os
import queue
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from replaysvc.engine.limits import Limits
from replaysvc.engine.service import Service
from replaysvc.engine.store import Store, open_store
from replaysvc_client import Client
from replaysvc_client._core.frames import Frame
from replaysvc_client._core.store import log
from replaysvc_client.errors import InvalidInput, ReplayError, SampleTimeout, Unreachable

_WRITES = frozenset(
    {"append", "configure", "delete_episode", "drop", "put_weights", "update"}
    | {"snapshot", "delete_snapshot", "fork"}
)
_RETRY_SECONDS = 60.0


def open(directory: str | os.PathLike[str], *, limits: Limits | None = None) -> Client:
    """A client of the store in `directory`, which is created if it is missing.

    This process owns the directory until the client is closed. Raises StoreLocked if another
    one does.
    """
    if "://" in os.fspath(directory):
        raise InvalidInput(f"{directory} is a URL: reach it with replaysvc_client.connect")
    return Client(LocalTransport(open_store(Path(directory), limits or Limits())))


class LocalTransport:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._service = Service(store)
        self._pid = os.getpid()
        atexit.register(self.close)

    def __repr__(self) -> str:
        return str(self._store.directory)

    def __reduce__(self) -> NoReturn:
        raise self._elsewhere()

    def close(self) -> None:
        if self._pid == os.getpid():
            atexit.unregister(self.close)
            self._store.close()

    def call(
        self,
        operation: str,
        arguments: dict[str, Any],
        upload: Frame | None = None,
        *,
        patience: float | None = None,
    ) -> Frame:
        if self._pid != os.getpid():
            raise self._elsewhere()
        keywords: dict[str, Any] = (
            dict(arguments) if upload is None else arguments | {"upload": upload}
        )
        timeout = keywords.pop("timeout", 0)

        def run() -> Frame:
            reply = getattr(self._service, operation)(**keywords)
            return reply if isinstance(reply, Frame) else Frame(reply)

        attempt: Callable[[], Frame] = run
        if threading.current_thread() is threading.main_thread() and self._writes(
            operation, arguments
        ):
            attempt = functools.partial(_uninterrupted, run)
        if timeout:
            return self._wait(attempt, timeout)
        return self._insist(attempt, _RETRY_SECONDS if patience is None else patience)

    def _writes(self, operation: str, arguments: dict[str, Any]) -> bool:
        if operation != "batches":
            return operation in _WRITES
        dataset = self._store.find(arguments["name"])
        return bool(dataset and dataset.catalog.limiter)

    def _insist(self, attempt: Callable[[], Frame], seconds: float) -> Frame:
        """A store that is only busy is asked again, as a client asks a server."""
        deadline = time.monotonic() + seconds
        while True:
            try:
                return attempt()
            except Unreachable as error:
                if self._store.closed or time.monotonic() >= deadline:
                    raise
                log.warning("%s; still trying", error)

    def _wait(self, attempt: Callable[[], Frame], timeout: float) -> Frame:
        changed, deadline = threading.Event(), time.monotonic() + timeout
        with self._store.watching(changed.set):
            while True:
                changed.clear()
                try:
                    return attempt()
                except SampleTimeout:
                    if (left := deadline - time.monotonic()) <= 0 or not changed.wait(left):
                        raise

    def _elsewhere(self) -> ReplayError:
        return ReplayError(
            f"a store opened with replaysvc.open works only in process {self._pid}; to share it, "
            f"run `replaysvc serve --store {self}` and connect to that"
        )


def _uninterrupted(write: Callable[[], Frame]) -> Frame:
    """Ctrl-C lands in the main thread. A write runs elsewhere, so it is never left half done."""
    outcomes: queue.SimpleQueue[Frame | BaseException] = queue.SimpleQueue()

    def run() -> None:
        try:
            outcomes.put(write())
        except BaseException as error:
            outcomes.put(error)

    threading.Thread(target=run, name="replaysvc-write").start()
    if isinstance(outcome := outcomes.get(), Frame):
        return outcome
    try:
        raise outcome
    finally:
        # Its traceback leads back here, and that cycle would hold the dataset.
        del outcome
