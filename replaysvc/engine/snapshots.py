"""Snapshots and forks: datasets that share another's files as they were at one checkpoint."""

import contextlib
import dataclasses
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from replaysvc.engine.dataset import OpenDataset
from replaysvc.storage.files import Files, file_name, storage_error
from replaysvc.storage.journal import Position
from replaysvc.storage.manifest import Manifest, NoManifest, clone_dataset, read_manifest
from replaysvc_client._core.checks import brief
from replaysvc_client._core.info import SnapshotInfo
from replaysvc_client.errors import Conflict, InvalidInput, NotFound, StorageError

# Directories on their way in or out. No dataset's directory starts with a dot.
TEMPORARY = ".temporary-"
# Snapshot S of dataset D is read under the name D@S.
SEPARATOR = "@"
# An open snapshot has its small fields in memory, so it is let go when nobody reads it.
_IDLE_SECONDS = 60.0


class SnapshotManager:
    """Creates, opens and deletes the snapshots of datasets.

    The store makes sure that only one thread at a time creates or deletes any.
    """

    def __init__(self, files: Files, root: Path, load: Callable[[Path], OpenDataset]) -> None:
        self._files = files
        self._root = root
        self._load = load
        # Held while a snapshot is opened or closed. It protects `_open`, which has when each
        # was last used.
        self._lock = threading.Lock()
        self._open: dict[Path, tuple[OpenDataset, float]] = {}

    def find(self, dataset: OpenDataset, name: str) -> OpenDataset | None:
        path = _path(dataset, name)
        with self._lock:
            if path in self._open:
                snapshot = self._open[path][0]
            elif name and self._files.exists(path):
                with _reporting(f"open snapshot {name!r}"):
                    snapshot = self._load(path)
            else:
                return None
            self._open[path] = snapshot, time.monotonic()
            return snapshot

    def describe(self, dataset: OpenDataset) -> list[SnapshotInfo]:
        with _reporting("list snapshots"), self._lock:
            paths = snapshot_directories(self._files, dataset.directory)
            found = [read_manifest(self._files, path)[0].snapshot for path in paths]
        return sorted(filter(None, found), key=lambda about: about.created)

    def create(self, dataset: OpenDataset, name: str, uid: str) -> SnapshotInfo:
        """Repeating a call with the same `uid` gives the snapshot that the first one made."""
        if SEPARATOR in name:
            raise InvalidInput(f"a snapshot's name cannot hold {SEPARATOR!r}, got {brief(name)}")
        path, full_name = _path(dataset, name), f"{dataset.name}{SEPARATOR}{name}"
        with _reporting(f"make snapshot {name!r}"):
            if not self._files.exists(path):
                self._files.ensure_directory(path.parent)
                with dataset.pinned() as manifest:
                    about = SnapshotInfo(name, time.time(), **manifest.size or {})
                    own = dataclasses.replace(manifest, name=full_name, uid=uid, snapshot=about)
                    self._clone(dataset, own, path)
            manifest = read_manifest(self._files, path)[0]
            if manifest.uid != uid or not manifest.snapshot:
                raise Conflict(f"dataset {dataset.name!r} has a snapshot {name!r} already")
            # These protect the snapshot's whole path.
            for directory in (path.parent, dataset.directory):
                self._files.sync_path(directory)
        return manifest.snapshot

    def fork(self, dataset: OpenDataset, name: str, uid: str, path: Path) -> None:
        """The caller syncs the parent of `path`."""
        with _reporting(f"fork dataset {dataset.name!r}"), dataset.pinned() as manifest:
            self._clone(
                dataset, dataclasses.replace(manifest, name=name, uid=uid, snapshot=None), path
            )

    def delete(self, dataset: OpenDataset, name: str) -> None:
        path, trash = _path(dataset, name), self._temporary()
        with _reporting(f"delete snapshot {name!r}"):
            with self._lock:
                if not self._files.exists(path):
                    if self._files.exists(path.parent):
                        # An earlier attempt may have failed after its rename.
                        self._files.sync_path(path.parent)
                    raise NotFound(f"dataset {dataset.name!r} has no snapshot {brief(name)}")
                self._close([path])
                self._files.rename(path, trash)
            # Protects the rename: a half-deleted snapshot must never come back.
            self._files.sync_path(path.parent)
            self._files.remove_tree(trash)

    def close_all(self, dataset: OpenDataset) -> None:
        with self._lock:
            self._close([path for path in self._open if dataset.directory in path.parents])

    def release_idle(self, now: float) -> None:
        # One that is being opened can wait for the next round.
        if self._open and self._lock.acquire(blocking=False):
            self._open = {p: e for p, e in self._open.items() if now - e[1] < _IDLE_SECONDS}
            self._lock.release()

    def _close(self, paths: list[Path]) -> None:
        for path in paths:
            if entry := self._open.pop(path, None):
                entry[0].close(NotFound(f"snapshot {entry[0].name!r} has been deleted"), None)

    def _clone(self, dataset: OpenDataset, manifest: Manifest, path: Path) -> None:
        staging = self._temporary()
        # No writer can go on with an episode here, so running ones count as cut short.
        manifest = dataclasses.replace(manifest, journal=Position(), running=[])
        try:
            clone_dataset(self._files, dataset.directory, manifest, staging)
            self._files.rename(staging, path)
        except OSError:
            with contextlib.suppress(OSError):
                self._files.remove_tree(staging)
            raise

    def _temporary(self) -> Path:
        return self._root / f"{TEMPORARY}{secrets.token_hex(8)}"


def snapshot_directories(files: Files, dataset: Path) -> list[Path]:
    root = dataset / "snapshots"
    names = files.names(root) if files.exists(root) else []
    return [root / name for name in names if files.is_directory(root / name)]


def _path(dataset: OpenDataset, name: str) -> Path:
    return dataset.directory / "snapshots" / file_name(name)


@contextlib.contextmanager
def _reporting(doing: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise storage_error(error, doing) from error
    except NoManifest as error:
        raise StorageError(f"cannot {doing}: {error}; delete that snapshot") from None
