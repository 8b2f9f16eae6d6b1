"""Snapshots and forks: datasets that share another's files as they were at one checkpoint."""

import contextlib
import dataclasses
import secrets
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from replaysvc.engine.dataset import OpenDataset
from replaysvc.engine.locks import NamedLocks
from replaysvc.storage.files import Files, file_name, storage_error
from replaysvc.storage.journal import Position
from replaysvc.storage.manifest import Manifest, NoManifest, clone_dataset, read_manifest
from replaysvc_core.checks import brief
from replaysvc_core.errors import (
    Conflict,
    DatasetGone,
    InvalidInput,
    NotFound,
    SchemaError,
    StorageError,
)
from replaysvc_core.info import SnapshotInfo
from replaysvc_core.sharing import union

# Directories on their way in or out. No dataset's directory starts with a dot.
TEMPORARY = ".temporary-"
# Holds the directory of a dataset that is being rolled back.
_STAGED = ".restored"
# Snapshot S of dataset D is read under the name D@S.
SEPARATOR = "@"
# An open snapshot has its episodes in memory and its files mapped, so it is let go when nobody
# reads it.
_IDLE_SECONDS = 60.0


@dataclasses.dataclass
class _Opened:
    """An open snapshot, and when it was last asked for."""

    snapshot: OpenDataset
    used: float


class SnapshotManager:
    """Creates, opens and deletes the snapshots of datasets.

    The store makes sure that only one thread at a time creates or deletes a dataset's.
    """

    def __init__(self, files: Files, root: Path, load: Callable[[Path], OpenDataset]) -> None:
        self._files = files
        self._root = root
        self._load = load
        # A snapshot's is held while it is opened or closed.
        self._locks = NamedLocks()
        # By the identity of its dataset, and its own name.
        self._open: dict[tuple[str, str], _Opened] = {}

    def find(self, dataset: OpenDataset, name: str) -> OpenDataset | None:
        key, path = (dataset.identity, name), _path(dataset, name)
        with self._locks.hold(str(path)):
            if (opened := self._open.get(key)) is None:
                if not (name and self._files.exists(path)):
                    return None
                with _reporting(f"open snapshot {name!r}"):
                    opened = self._open[key] = _Opened(self._load(path), time.monotonic())
            opened.used = time.monotonic()
            return opened.snapshot

    def describe(self, dataset: OpenDataset) -> list[SnapshotInfo]:
        found = []
        with _reporting("list snapshots"):
            for path in snapshot_directories(self._files, dataset.directory):
                with self._locks.hold(str(path)):
                    if self._files.exists(path):
                        found.append(read_manifest(self._files, path)[0].snapshot)
        return sorted(filter(None, found), key=lambda about: about.created)

    def uid(self, dataset: OpenDataset, name: str) -> str | None:
        """None if there is no such snapshot, and "" if its manifest cannot be read."""
        path = _path(dataset, name)
        with _reporting(f"find snapshot {name!r}"), contextlib.suppress(NoManifest):
            return read_manifest(self._files, path)[0].uid if self._files.exists(path) else None
        return ""

    def create(self, dataset: OpenDataset, name: str, uid: str) -> SnapshotInfo:
        """Repeating a call with the same `uid` gives the snapshot that the first one made."""
        if SEPARATOR in name:
            raise InvalidInput(f"a snapshot's name cannot hold {SEPARATOR!r}, got {brief(name)}")
        path, full_name = _path(dataset, name), f"{dataset.name}{SEPARATOR}{name}"
        with _reporting(f"make snapshot {name!r}"):
            if not self._files.exists(path):
                self._files.ensure_directory(path.parent)
                with dataset.upkeep.pinned() as manifest:
                    about = SnapshotInfo(name, time.time(), **manifest.size or {})
                    cloned = dataclasses.replace(manifest, name=full_name, uid=uid, snapshot=about)
                    self._clone(dataset, cloned, path)
            manifest = read_manifest(self._files, path)[0]
            if manifest.uid != uid or not manifest.snapshot:
                raise Conflict(f"dataset {dataset.name!r} has a snapshot {name!r} already")
            # These protect the snapshot's whole path.
            for directory in (path.parent, dataset.directory):
                self._files.sync_path(directory)
        return manifest.snapshot

    def fork(
        self, dataset: OpenDataset, name: str, uid: str, path: Path, first_serial: int
    ) -> None:
        """New episodes get serials from `first_serial` or later.

        The caller syncs `path`'s parent.
        """
        with _reporting(f"fork dataset {dataset.name!r}"), dataset.upkeep.pinned() as manifest:
            serial = max(first_serial, manifest.counters.next_serial)
            counters = dataclasses.replace(manifest.counters, next_serial=serial)
            named = dataclasses.replace(manifest, name=name, uid=uid, created=time.time())
            # No writer goes on with an episode in a fork, so running ones count as cut short.
            cloned = dataclasses.replace(named, counters=counters, snapshot=None, running=[])
            self._clone(dataset, cloned, path)

    def stage_restore(self, dataset: OpenDataset, snapshot: OpenDataset, uid: str) -> None:
        """Make the directory that is to replace the dataset's. From then on, that is certain."""
        now, then = dataset.manifest, snapshot.manifest
        schema = then.schema
        # Fields that have been added since stay, for the writers that send them.
        with contextlib.suppress(SchemaError):
            schema = union({"then": then.schema, "now": now.schema})
        serial = max(now.counters.next_serial, then.counters.next_serial)
        counters = dataclasses.replace(then.counters, next_serial=serial, restored_at=serial)
        restored = dataclasses.replace(
            then,
            features=then.features | now.features,
            name=now.name,
            uid=uid,
            schema=schema,
            counters=counters,
            sharing=now.sharing,
            running=[],
            snapshot=None,
        )
        self._files.ensure_directory(self._root / _STAGED)
        self._clone(snapshot, restored, self._root / _STAGED / dataset.directory.name)

    def finish_restores(self, only: str | None = None) -> None:
        """Put staged directories in their datasets' places. A crash may stop it anywhere."""
        files, staged = self._files, self._root / _STAGED
        for name in files.names(staged) if files.exists(staged) else ():
            if only not in (None, name):
                continue
            old, new, trash = self._root / name, staged / name, self._temporary()
            # Protects the staged directory, before anything is taken from the old one.
            files.sync_path(staged)
            if had_old := files.exists(old):
                for kept in ("snapshots", "weights"):
                    if files.exists(old / kept):
                        files.rename(old / kept, new / kept)
                # These protect the snapshots, before the old directory goes.
                for directory in (new, old):
                    files.sync_path(directory)
                files.rename(old, trash)
            files.rename(new, old)
            # These protect the rename: a restore that was done again would undo later writes.
            for directory in (self._root, staged):
                files.sync_path(directory)
            if had_old:
                files.remove_tree(trash)

    def delete(self, dataset: OpenDataset, name: str, uid: str | None) -> None:
        """Delete the snapshot that had this `uid`, unless that has been done.

        None raises NotFound.
        """
        path, trash = _path(dataset, name), self._temporary()
        with _reporting(f"delete snapshot {name!r}"):
            with self._locks.hold(str(path)):
                if there := uid is not None and uid == self.uid(dataset, name):
                    self._close(dataset, name)
                    self._files.rename(path, trash)
            # Protects the rename, be it an earlier attempt's: a half-deleted snapshot must never
            # come back.
            if self._files.exists(path.parent):
                self._files.sync_path(path.parent)
            if there:
                self._files.remove_tree(trash)
        if uid is None:
            raise NotFound(f"dataset {dataset.name!r} has no snapshot {brief(name)}")

    def close_all(self, dataset: OpenDataset) -> None:
        for identity, name in list(self._open):
            if identity == dataset.identity:
                self._close(dataset, name)

    def release_idle(self, now: float) -> None:
        for key, opened in list(self._open.items()):
            if now - opened.used >= _IDLE_SECONDS:
                self._open.pop(key, None)

    def _close(self, dataset: OpenDataset, name: str) -> None:
        if opened := self._open.pop((dataset.identity, name), None):
            opened.snapshot.close(DatasetGone(f"snapshot {name!r} has been deleted"), None)

    def _clone(self, dataset: OpenDataset, manifest: Manifest, path: Path) -> None:
        staging = self._temporary()
        manifest = dataclasses.replace(manifest, journal=Position())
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
