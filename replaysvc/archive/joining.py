"""Decides how a disk and an archive stand to each other, and takes the archive if that is safe."""

import contextlib
import dataclasses
from pathlib import Path

from replaysvc_client.errors import StorageError

from ..engine.store import dataset_directories
from ..storage.files import Files
from ..storage.manifest import NoManifest, read_manifest
from .bucket import Bucket
from .layout import Index
from .marker import Marker, MarkerFile
from .ownership import Fenced, Ownership, ask_owner, find_index


class Disk:
    """The places in a store's directory that its archive uses."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.marker = MarkerFile(directory / "datasets")
        # A restore builds the datasets here, with a marker of its own.
        self.staged = MarkerFile(directory / "archive" / "restoring")
        self.backlog = directory / "archive" / "backlog"
        self._files = Files()

    def has_datasets(self) -> bool:
        exists = self.marker.datasets.exists()
        return exists and bool(dataset_directories(self._files, self.directory))

    def older_than(self, index: Index) -> str | None:
        """A dataset that has gone back in time, as when its directory is put back from a backup."""
        for directory, entry in index.entries.items():
            with contextlib.suppress(NoManifest):
                manifest = read_manifest(self._files, self.marker.datasets / directory)[0]
                if manifest["uid"] == entry.uid and manifest["generation"] < entry.generation:
                    return str(manifest["name"])
        return None

    def discard_staged(self) -> None:
        if self.staged.datasets.exists():
            self._files.remove_tree(self.staged.datasets)

    def adopt_staged(self) -> None:
        """One rename, so the store has all of a restore and its marker, or nothing of either."""
        files, root = self._files, self.marker.datasets
        # Whatever is no dataset, and yet is here, is moved along and not deleted.
        for name in files.names(root) if root.exists() else ():
            if (self.staged.datasets / name).exists():
                files.remove_tree(root / name)
            else:
                files.rename(root / name, self.staged.datasets / name)
        files.rename(self.staged.datasets, root)
        # Protects the rename, before any write is acknowledged.
        files.sync_path(self.directory)


async def join(bucket: Bucket, disk: Disk, keep: str | None, *, may_restore: bool) -> Ownership:
    """The result's marker is `disk.staged` if the datasets have yet to be restored."""
    while True:
        found = await find_index(bucket)
        marker = disk.marker
        if found.etag is None and (earlier := marker.read()):
            keep = keep or earlier.keep
        index = dataclasses.replace(found.index, keep=keep or found.index.keep)
        try:
            if found.etag is None or _wrote(disk.marker.read(), index):
                if disk.older_than(index):
                    raise _refusal(bucket.url, disk, index)
                disk.discard_staged()
            elif disk.has_datasets() or not may_restore:
                raise _refusal(bucket.url, disk, index)
            else:
                marker = disk.staged
                if not _wrote(marker.read(), index):
                    await ask_owner(bucket, found)
                    disk.discard_staged()
            ownership = Ownership(bucket, marker, found)
            await ownership.claim(index)
            return ownership
        except Fenced:
            continue  # The index has changed since it was read, so judge it again.


def _wrote(marker: Marker | None, index: Index) -> bool:
    return marker is not None and marker.archive == index.id and index.stamp in marker.stamps


def _refusal(url: str, disk: Disk, index: Index) -> StorageError:
    marker = disk.marker.read()
    if name := disk.older_than(index):
        relation = f"is behind the archive {url}, which has a later state of dataset {name!r}"
    elif marker and marker.archive == index.id:
        relation = f"is behind the archive {url}, which a server on another disk has written since"
    else:
        relation = f"has datasets, and the archive {url} belongs to another store"
    return StorageError(
        f"the store in {disk.directory} {relation}. Neither was changed. To restore the archive, "
        "use an empty directory; to archive this store, use an empty prefix"
    )
