"""A store: a directory of datasets, and the thread that looks after them."""

import contextlib
import logging
import math
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from replaysvc.engine.dataset import Hooks, OpenDataset
from replaysvc.engine.limits import Limits
from replaysvc.engine.snapshots import SEPARATOR, TEMPORARY, SnapshotManager
from replaysvc.engine.state.catalog import Catalog
from replaysvc.engine.upkeep.checkpoint import OutOfTime, manifest_of
from replaysvc.engine.upkeep.cleanup import Rescue
from replaysvc.storage.files import Files, file_name, storage_error
from replaysvc.storage.lock import DirectoryLock
from replaysvc.storage.manifest import COPIES, NoManifest, publish_manifest, stage_manifest
from replaysvc_client._core.checks import brief
from replaysvc_client._core.info import SnapshotInfo
from replaysvc_client.errors import Conflict, NotFound, ReplayError, StorageError, Unreachable

log = logging.getLogger("replaysvc")
_TICK_SECONDS = 0.2


class OpenStore:
    """A directory's datasets by name, and the upkeep that they share.

    Recovers every dataset when made. `open_store` adds the lock and the thread.
    """

    def __init__(
        self, directory: Path, files: Files, limits: Limits, rescue: Rescue | None = None
    ) -> None:
        self.directory = directory
        self.limits = limits
        self.lock: DirectoryLock | None = None
        # Datasets that cannot be opened, by directory name, with the reason.
        self.broken: dict[str, str] = {}
        self.on_sync: Callable[[float], None] = lambda seconds: None
        # Figures for monitoring, from the archive if the store has one.
        self.archive_figures: Callable[[], dict[str, float]] = dict
        self._files = files
        self._rescue = rescue
        self._root = directory / "datasets"
        self._datasets: dict[str, OpenDataset] = {}
        # Held while a dataset or a snapshot is created or dropped, and while the store closes.
        self._naming = threading.Lock()
        self._watchers: set[Callable[[], None]] = set()
        self._wake = threading.Event()
        self._hooks = Hooks(self.notify, self._wake.set, lambda seconds: self.on_sync(seconds))
        self.snapshots = SnapshotManager(files, self._root, self._open)
        self._thread: threading.Thread | None = None
        self.closed = False
        self.pid = os.getpid()
        self._deadline = math.inf
        files.ensure_directory(self._root)
        # A killed process may have made or renamed these without syncing.
        for path in (self._root, directory):
            files.sync_path(path)
        with contextlib.suppress(PermissionError):
            files.sync_path(directory.parent)
        for name in files.names(self._root):
            if name.startswith(TEMPORARY):
                with contextlib.suppress(OSError):
                    files.remove_tree(self._root / name)
        for path in dataset_directories(files, directory):
            self.load(path)

    def load(self, directory: Path) -> None:
        try:
            dataset = self._open(directory)
        except NoManifest as error:
            self.broken[directory.name] = f"{error}; run `replaysvc check --repair`"
            log.error("%s", self.broken[directory.name])
            return
        if dataset.name in self._datasets:
            twin = self._datasets[dataset.name].directory
            raise StorageError(f"{twin} and {directory} both hold dataset {dataset.name!r}")
        self.broken.pop(directory.name, None)
        self._datasets[dataset.name] = dataset

    def datasets(self) -> list[OpenDataset]:
        self._check_open()
        return self.loaded()

    def loaded(self) -> list[OpenDataset]:
        """The datasets, also while the store is closing."""
        return [dataset for _, dataset in sorted(self._datasets.copy().items())]

    def find(self, name: str) -> OpenDataset | None:
        self._check_open()
        dataset = self._datasets.get(name)
        if dataset is None:
            self.limits.check_name(name, "a dataset's name")
            if file_name(name) in self.broken:
                raise StorageError(self.broken[file_name(name)])
            owner, _, snapshot = name.rpartition(SEPARATOR)
            if parent := self._datasets.get(owner):
                return self.snapshots.find(parent, snapshot)
        return dataset

    def get(self, name: str) -> OpenDataset:
        dataset = self.find(name)
        if dataset is None:
            known = sorted(self._datasets.copy())
            if parent := self._datasets.get(name.rpartition(SEPARATOR)[0]):
                snapshots = self.snapshots.describe(parent)
                known[:0] = (f"{parent.name}{SEPARATOR}{about.name}" for about in snapshots)
            names = ", ".join(map(repr, known[:50])) or "none"
            raise NotFound(f"there is no dataset {brief(name)}; the store has: {names}")
        return dataset

    def writable(self, name: str) -> OpenDataset:
        dataset = self.get(name)
        if dataset.is_snapshot:
            raise dataset.read_only()
        return dataset

    def create(self, name: str, catalog: Catalog) -> OpenDataset:
        """A dataset with this empty catalog's settings, or the one that has the name by now."""
        directory, files = self._root / file_name(name), self._files
        with self._naming:
            if dataset := self.find(name):
                return dataset
            staging = self._root / f"{TEMPORARY}{secrets.token_hex(8)}"
            try:
                # An earlier attempt may have failed after its rename.
                if not files.exists(directory):
                    for path in (staging, staging / "journal", staging / "segments"):
                        files.make_directory(path)
                    stage_manifest(
                        files, staging, manifest_of(catalog, name, secrets.token_hex(16))
                    )
                    publish_manifest(files, staging)
                    files.rename(staging, directory)
                # Protects the dataset's name, before any write to it is acknowledged.
                files.sync_path(self._root)
                self.load(directory)
            except OSError as error:
                with contextlib.suppress(OSError):
                    files.remove_tree(staging)
                raise storage_error(error, f"create dataset {name!r}") from error
            log.info("created dataset %r", name)
            return self.get(name)

    def snapshot(self, name: str, snapshot: str, uid: str) -> SnapshotInfo:
        full_name = self.limits.check_name(f"{name}{SEPARATOR}{snapshot}", "a snapshot's full name")
        with self._naming:
            if full_name in self._datasets:
                raise Conflict(f"{full_name!r} would be the snapshot's name, but is a dataset's")
            return self.snapshots.create(self.writable(name), snapshot, uid)

    def delete_snapshot(self, name: str, snapshot: str) -> None:
        with self._naming:
            self.snapshots.delete(self.writable(name), snapshot)

    def fork(self, source: str, name: str, uid: str) -> OpenDataset:
        """Repeating a call with the same `uid` gives the dataset that the first one made."""
        with self._naming:
            if self.find(name) is None:
                directory = self._root / file_name(name)
                try:
                    # An earlier attempt may have failed after its rename.
                    if not self._files.exists(directory):
                        self.snapshots.fork(self.get(source), name, uid, directory)
                    # Protects the dataset's name, before any write to it is acknowledged.
                    self._files.sync_path(self._root)
                    self.load(directory)
                except OSError as error:
                    raise storage_error(error, f"create dataset {name!r}") from error
                log.info("forked %r as dataset %r", source, name)
            dataset = self.get(name)
        if dataset.manifest.uid != uid:
            raise Conflict(f"there is a dataset {name!r} already: a fork needs a new name")
        self.notify()
        return dataset

    def drop(self, name: str) -> None:
        trash = self._root / f"{TEMPORARY}{secrets.token_hex(8)}"
        with self._naming:
            dataset = self.writable(name)
            dataset.close(NotFound(f"dataset {name!r} has been deleted"), None)
            del self._datasets[name]
            self.snapshots.close_all(dataset)
            try:
                try:
                    self._files.rename(dataset.directory, trash)
                except OSError:
                    self.load(dataset.directory)
                    raise
                # Protects the rename: a half-deleted dataset must never come back.
                self._files.sync_path(self._root)
                self._files.remove_tree(trash)
            except OSError as error:
                raise storage_error(error, f"delete dataset {name!r}") from error
        log.info("deleted dataset %r", name)

    @contextlib.contextmanager
    def watching(self, callback: Callable[[], None]) -> Iterator[None]:
        """Have `callback` called, from any thread, after each change to any dataset."""
        self._watchers.add(callback)
        try:
            yield
        finally:
            self._watchers.discard(callback)

    def notify(self) -> None:
        for callback in self._watchers.copy():
            callback()

    def start(self) -> None:
        self._thread = threading.Thread(target=self._run, name="replaysvc-store", daemon=True)
        self._thread.start()

    def close(self, seconds: float = math.inf, then: Callable[[], None] | None = None) -> None:
        """Seal everything. What is not sealed within `seconds` stays safe in the journal.

        `then` is called after that, while the directory is still locked.
        """
        with self._naming:
            if self.closed:
                return
            self.closed, self._deadline = True, time.monotonic() + seconds
        self._wake.set()
        self.notify()
        with contextlib.ExitStack() as stack:
            # A closed store may be referred to for long, and should hold no rows meanwhile.
            stack.callback(self._datasets.clear)
            stack.callback(self.snapshots.release_idle, math.inf)
            if self.lock:
                stack.callback(self.lock.release)
            if then:
                stack.callback(then)
            if self._thread:
                stack.callback(self._thread.join)
            for dataset in self._datasets.values():
                stack.callback(dataset.close, self._closed_error(), self._late)

    def wrong_process(self) -> ReplayError:
        """The error for any use of this store in a child process."""
        return ReplayError(
            f"a store opened with replaysvc.open works only in process {self.pid}; to share it, "
            f"run `replaysvc serve --store {self.directory}` and connect to that"
        )

    def _open(self, directory: Path) -> OpenDataset:
        dataset = OpenDataset(self._files, directory, self.limits, self._hooks)
        dataset.cleanup.rescue = self._rescue
        return dataset

    def _check_open(self) -> None:
        if self.pid != os.getpid():
            raise self.wrong_process()
        if self.closed:
            raise self._closed_error()

    def _closed_error(self) -> ReplayError:
        return Unreachable(f"the store in {self.directory} is closed")

    def _late(self) -> bool:
        return time.monotonic() > self._deadline

    def _run(self) -> None:
        reported: dict[str, str] = {}
        while not self.closed:
            self._wake.wait(_TICK_SECONDS)
            self._wake.clear()
            self.snapshots.release_idle(time.monotonic())
            self._maintain(reported)

    def _maintain(self, reported: dict[str, str]) -> None:
        for name, dataset in self._datasets.copy().items():
            try:
                dataset.maintain(time.monotonic(), self._late)
            except (OutOfTime, NotFound, Unreachable):
                pass  # The dataset is closing.
            except Exception as error:
                # The thread must outlive a full disk, and say so once rather than every tick.
                if reported.get(name) != repr(error):
                    reported[name] = repr(error)
                    log.error("%s", error, exc_info=not isinstance(error, ReplayError))


def dataset_directories(files: Files, directory: Path) -> list[Path]:
    root = directory / "datasets"
    paths = [root / name for name in files.names(root) if not name.startswith(".")]
    signs = (*COPIES, "segments")
    return [p for p in paths if files.is_directory(p) and any(files.exists(p / m) for m in signs)]


def open_store(
    directory: Path,
    limits: Limits,
    prepare: Callable[[Path], None] | None = None,
    rescue: Rescue | None = None,
) -> OpenStore:
    """`prepare` is given the directory once it is locked, before anything in it is read."""
    files = Files()
    directory = directory.expanduser().resolve()
    with contextlib.ExitStack() as undo:
        try:
            files.ensure_directory(directory)
            lock = DirectoryLock(directory)
            undo.callback(lock.release)
            if prepare:
                prepare(directory)
            store = OpenStore(directory, files, limits, rescue)
        except OSError as error:
            raise storage_error(error, f"open the store in {directory}") from error
        store.lock = lock
        store.start()
        undo.pop_all()
        return store
