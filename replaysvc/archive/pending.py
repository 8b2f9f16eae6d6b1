"""What a store has for its archive: its last checkpoints, and erased segments that wait."""

import contextlib
import dataclasses
import logging
import shutil
import threading
from collections.abc import Iterator
from pathlib import Path

from replaysvc.archive.layout import ArchiveRecord, dataset_folder
from replaysvc.archive.transfer import size_on_disk
from replaysvc.engine.dataset import OpenDataset
from replaysvc.engine.snapshots import snapshot_directories
from replaysvc.engine.store import OpenStore
from replaysvc.storage.files import Files
from replaysvc.storage.manifest import COPIES, Manifest, NoManifest, read_manifest
from replaysvc.storage.row_source import Damaged
from replaysvc.storage.segment import Segment
from replaysvc_core.codecs import BadChunk

log = logging.getLogger("replaysvc")
# Of the room that would be free without the backlog. Writers come before a bucket that is down.
_SHARE = 0.25


@dataclasses.dataclass(frozen=True)
class Subject:
    """A dataset, or one of its snapshots."""

    directory: Path
    manifest: Manifest
    dataset: OpenDataset
    # The paths of the newest weights, within the directory.
    weights: set[str]

    @property
    def is_snapshot(self) -> bool:
        return self.directory != self.dataset.directory

    @property
    def unsealed_since(self) -> float | None:
        return None if self.is_snapshot else self.dataset.schedule.unsealed_since

    def has_checkpoint_of(self, record: ArchiveRecord) -> bool:
        return (self.manifest.uid, self.manifest.generation) == (
            record.manifest.uid,
            record.manifest.generation,
        )

    def verify(self, manifest: Manifest, path: str) -> bool:
        """Whether a segment is sound, or has its damage reported. Else the dataset is told."""
        if any(report["file"] == path for report in manifest.damage):
            return True
        (entry,) = (entry for entry in manifest.segments if path == f"segments/{entry.name}")
        with contextlib.suppress(BadChunk):
            segment = Segment(Files(), self.directory / "segments", entry)
            if segment.read_meta() and segment.verify().all():
                return True
        for live in list(self.dataset.upkeep.checkpointer.segments):
            if live.entry == entry:
                self.dataset.guard.set_aside(Damaged(live, "some of its rows cannot be read"))
        return False

    @contextlib.contextmanager
    def lend(self) -> Iterator[tuple[Manifest, set[str]]]:
        """As `Cleanup.lend`. Deleting the dataset or the snapshot still takes the files away."""
        if self.is_snapshot:
            yield self.manifest, set(self.manifest.files)
        else:
            with self.dataset.cleanup.lend() as lent:
                yield lent


class Pending:
    """Works out what the store holds that the archive lacks.

    Any thread may use it.
    """

    def __init__(self, store: OpenStore) -> None:
        self._store = store
        self._root = store.directory / "datasets"
        self._files = Files()
        # Snapshots' manifests, which never change, each with what tells it from a namesake.
        self._manifests: dict[Path, tuple[tuple[int, int], Manifest]] = {}

    def subjects(self) -> dict[str, Subject]:
        """By directory, as in the index. A dataset comes before its snapshots."""
        found, manifests = [], {}
        for dataset in self._store.loaded():
            # It may be deleted as we look.
            with contextlib.suppress(FileNotFoundError):
                weights = newest_weights(dataset.directory)
                found.append(Subject(dataset.directory, dataset.manifest, dataset, weights))
                for path in snapshot_directories(self._files, dataset.directory):
                    with contextlib.suppress(FileNotFoundError, NoManifest):
                        manifests[path] = self._snapshot_manifest(path)
                        found.append(Subject(path, manifests[path][1], dataset, set()))
        self._manifests = manifests
        return {str(subject.directory.relative_to(self._root)): subject for subject in found}

    def still_there(self, subject: Subject) -> bool:
        """If so, every file that was read from its directory was its own."""
        if subject.dataset not in self._store.loaded() or not subject.directory.exists():
            return False
        if not subject.is_snapshot:
            return True
        with contextlib.suppress(FileNotFoundError, NoManifest):
            manifest = self._snapshot_manifest(subject.directory)[1]
            return manifest.uid == subject.manifest.uid
        return False

    def is_deleted(self, directory: str) -> bool:
        """One that is only damaged is not, nor one whose directory went while the store has it."""
        owner = self._root / directory.partition("/")[0]
        if (self._root / directory).exists():
            return False
        if any(dataset.directory == owner for dataset in self._store.loaded()):
            return (owner / COPIES[0]).exists()
        return True

    def ahead_by(self, records: dict[str, ArchiveRecord], serials: int) -> set[str]:
        """The datasets that have given out more than this many serials since their records."""
        return {
            dataset.name
            for dataset in self._store.loaded()
            if (record := records.get(dataset.directory.name))
            and dataset.catalog.counters.next_serial
            > record.manifest.counters.next_serial + serials
        }

    def _snapshot_manifest(self, path: Path) -> tuple[tuple[int, int], Manifest]:
        status = path.stat()
        identity = status.st_ino, status.st_ctime_ns
        known = self._manifests.get(path)
        if known and known[0] == identity:
            return known
        return identity, read_manifest(self._files, path)[0]


def newest_weights(directory: Path) -> set[str]:
    root, newest = directory / "weights", set()
    for folder in root.iterdir() if root.exists() else ():
        paths = folder.iterdir() if folder.is_dir() else ()
        if versions := [int(path.name) for path in paths if path.name.isdigit()]:
            newest.add(f"weights/{folder.name}/{max(versions)}")
    return newest


def weights_of(record: ArchiveRecord) -> dict[str, str]:
    """The path of each folder's version."""
    paths = (path for path in record.files if path.startswith("weights/"))
    return {path.rpartition("/")[0]: path for path in paths}


class Backlog:
    """Erased segments that have yet to be uploaded.

    They wait in ROOT/NAME/UID/, which outlasts a restart.
    """

    def __init__(self, root: Path) -> None:
        self._root = root
        self._files = Files()
        self.enabled = False
        # Names of the segments that are in the bucket, and so need not wait.
        self.uploaded: set[str] = set()
        self.skipped = 0
        self._skipping = False
        # Protects `_sizes`. The store's thread adds to it, and the archive's takes away.
        self._lock = threading.Lock()
        self._sizes: dict[Path, int] = {}
        for path in sorted(root.glob("*/*/*")):
            if path.name.startswith("."):
                self._files.remove_tree(path)
            else:
                self._sizes[path] = size_on_disk(path)

    @property
    def nbytes(self) -> int:
        with self._lock:
            return sum(self._sizes.values())

    def waiting(self) -> list[tuple[str, Path]]:
        """Each segment with its dataset's folder, oldest first."""
        with self._lock:
            return [(f"{path.parent.parent.name}/{path.parent.name}", path) for path in self._sizes]

    def rescue(self, manifest: Manifest, segment: Path) -> bool:
        if not self.enabled or segment.name in self.uploaded:
            return False
        try:
            size, held = size_on_disk(segment), self.nbytes
            if held + size > _SHARE * (held + shutil.disk_usage(segment).free):
                return self._skip("the backlog has its share of the free disk")
            target = self._root / dataset_folder(manifest) / segment.name
            self._files.ensure_directory(target.parent)
            self._files.rename(segment, target)
        except OSError as error:
            return self._skip(str(error))
        self._skipping = False
        with self._lock:
            self._sizes[target] = size
        return True

    def remove(self, path: Path) -> None:
        with self._lock:
            del self._sizes[path]
        # Renamed first, so that a restart never takes half of it for a segment.
        trash = path.with_name(f".{path.name}")
        with contextlib.suppress(FileNotFoundError):
            self._files.rename(path, trash)
            self._files.remove_tree(trash)

    def _skip(self, cause: str) -> bool:
        if not self._skipping:
            log.error("erased segments are being deleted without reaching the archive: %s", cause)
        self.skipped += 1
        self._skipping = True
        return False
