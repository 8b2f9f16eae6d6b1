"""What a store has for its archive: datasets and snapshots, each at its last checkpoint."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path

from ..engine.dataset import Dataset
from ..engine.snapshots import snapshot_directories
from ..engine.store import Store
from ..storage.files import Files
from ..storage.manifest import COPIES, Manifest, NoManifest, named_files, read_manifest
from .layout import Record


@dataclasses.dataclass(frozen=True)
class Subject:
    """A dataset, or one of its snapshots."""

    directory: Path
    manifest: Manifest
    dataset: Dataset
    # The paths of the newest weights, within the directory.
    weights: set[str]

    @property
    def is_snapshot(self) -> bool:
        return self.directory != self.dataset.directory

    @property
    def unsealed_since(self) -> float | None:
        return None if self.is_snapshot else self.dataset.keeper.unsealed_since

    def has_checkpoint_of(self, record: Record) -> bool:
        return all(self.manifest[key] == record.manifest[key] for key in ("uid", "generation"))

    @contextlib.contextmanager
    def lend(self) -> Iterator[tuple[Manifest, set[str]]]:
        """As `Keeper.lend`. Deleting the dataset or the snapshot still takes the files away."""
        if self.is_snapshot:
            yield self.manifest, set(named_files(self.manifest))
        else:
            with self.dataset.keeper.lend() as lent:
                yield lent


class Survey:
    """Any thread may use it."""

    def __init__(self, store: Store) -> None:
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
                found.append(Subject(dataset.directory, dataset.keeper.manifest, dataset, weights))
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
            return bool(manifest["uid"] == subject.manifest["uid"])
        return False

    def is_deleted(self, directory: str) -> bool:
        """One that is only damaged is not, nor one whose directory went while the store has it."""
        owner = self._root / directory.partition("/")[0]
        if (self._root / directory).exists():
            return False
        if any(dataset.directory == owner for dataset in self._store.loaded()):
            return (owner / COPIES[0]).exists()
        return True

    def ahead_by(self, records: dict[str, Record], serials: int) -> set[str]:
        """The datasets that have given out more than this many serials since their records."""
        return {
            dataset.name
            for dataset in self._store.loaded()
            if (record := records.get(dataset.directory.name))
            and dataset.catalog.counters.next_serial
            > record.manifest["counters"]["next_serial"] + serials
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


def weights_of(record: Record) -> dict[str, str]:
    """The path of each folder's version."""
    paths = (path for path in record.files if path.startswith("weights/"))
    return {path.rpartition("/")[0]: path for path in paths}
