"""A store that takes no lock and writes nothing, so that any number of processes can read it."""

from __future__ import annotations

import contextlib
import math
import os
import threading
from pathlib import Path

from replaysvc.engine.dataset import OpenDataset
from replaysvc.engine.limits import Limits
from replaysvc.engine.store import OpenStore
from replaysvc.storage.files import ReadOnlyFiles, storage_error
from replaysvc_core.errors import NotFound

_ATTEMPTS = 10
# By process, since a child may have inherited its parent's while that was held.
_reopening: dict[int, threading.Lock] = {}


class ReadOnlyStore(OpenStore):
    """The datasets as they were when it was opened.

    If an owner has since deleted files that a read needs, that dataset is loaded again.
    """

    def __init__(self, directory: Path, limits: Limits) -> None:
        directory = directory.expanduser().resolve()
        try:
            if not (directory / "datasets").is_dir():
                raise NotFound(f"there is no store in {directory}")
            super().__init__(directory, ReadOnlyFiles(), limits)
        except OSError as error:
            raise storage_error(error, f"open the store in {directory}") from error
        self._ready_in = os.getpid()

    def check_process(self) -> None:
        """A forked child opens the store afresh, since its parent's threads may have held locks."""
        if self._ready_in != os.getpid():
            with _reopening.setdefault(os.getpid(), threading.Lock()):
                if self._ready_in != os.getpid() and not self.closed:
                    ReadOnlyStore.__init__(self, self.directory, self.limits)

    def find(self, name: str) -> OpenDataset | None:
        self.check_process()
        with self._naming.hold(name):
            dataset = super().find(name)
            if dataset is None or not dataset.guard.is_superseded:
                return dataset
            if dataset.is_snapshot:
                self.snapshots.release_idle(math.inf)
            else:
                del self._datasets[name]
                try:
                    if self.files.exists(dataset.directory):
                        self.load(dataset.directory)
                except BaseException:
                    self._datasets[name] = dataset
                    raise
            return super().find(name)

    def _open(self, directory: Path) -> OpenDataset:
        # An owner may delete a file of values between its being listed and looked at.
        for _ in range(_ATTEMPTS):
            with contextlib.suppress(FileNotFoundError):
                return super()._open(directory)
        return super()._open(directory)
