"""One server at a time writes an archive: the one whose conditional write of the index came last.

Safety rests on that write alone, and on no clock. The knock only keeps a second server from
taking the archive, by mistake, from a first one that is well.
"""

import asyncio
import contextlib
import dataclasses
import hashlib
import json
import logging
import os
import secrets
import socket
from collections.abc import Callable
from pathlib import Path

from replaysvc.archive.bucket import Bucket
from replaysvc.archive.layout import DATASETS, INDEX, KNOCK, Index
from replaysvc.engine.store import dataset_directories
from replaysvc.storage.files import Files
from replaysvc.storage.manifest import NoManifest, read_manifest
from replaysvc_core.errors import StorageError, StoreLocked

log = logging.getLogger("replaysvc")
LISTEN_SECONDS = 1.0
ANSWER_SECONDS = 8.0
# It lies among the datasets, so that whatever wipes or replaces them takes it along. Otherwise
# a wiped disk would pass for one whose datasets were deleted. No dataset's directory has an @.
_NAME = "@archive"
# One sector, rewritten in place: that is atomic, and works on a full disk.
_BYTES = 512
_STAMPS = 8


@dataclasses.dataclass(frozen=True)
class Marker:
    """What a store remembers of its archive, to tell whether the two still belong together."""

    archive: str
    # A digest of the URL.
    place: str
    keep: str
    # Of the index that was last seen, and of those that may have been written since.
    stamps: list[str]

    def is_at(self, url: str) -> bool:
        return self.place == place_of(url)


class MarkerFile:
    """The file that holds a store's `Marker`."""

    def __init__(self, datasets: Path) -> None:
        self.datasets = datasets

    def read(self) -> Marker | None:
        try:
            return Marker(**json.loads((self.datasets / _NAME).read_bytes()))
        except (FileNotFoundError, ValueError, TypeError):
            return None

    def write(self, marker: Marker, *, create: bool) -> None:
        """Without `create`, it fails if the disk has been wiped under the server."""
        stamps = list(dict.fromkeys(marker.stamps))[:_STAMPS]
        content = json.dumps(vars(marker) | {"stamps": stamps}).encode().ljust(_BYTES)
        files = Files()
        if create:
            files.ensure_directory(self.datasets)
        descriptor = os.open(self.datasets / _NAME, os.O_WRONLY | os.O_CREAT * create, 0o666)
        try:
            os.pwrite(descriptor, content, 0)
            # Protects a stamp, before the bucket has it.
            files.sync(descriptor)
        finally:
            os.close(descriptor)
        if create:
            # Protects the file's name, likewise.
            files.sync_path(self.datasets)


def place_of(url: str) -> str:
    return hashlib.sha256(url.encode()).hexdigest()[:16]


class Fenced(StorageError):
    """Another server has written the index."""


@dataclasses.dataclass(frozen=True)
class Found:
    """The index as it was read, and the ETag that a conditional write must match."""

    index: Index
    # None if the index is not in the bucket yet.
    etag: str | None


async def find_index(bucket: Bucket) -> Found:
    if found := await bucket.read(INDEX):
        return Found(Index.from_bytes(found[0], bucket.url), found[1])
    if await bucket.sizes(DATASETS):
        raise StorageError(
            f"{bucket.url} has objects under {DATASETS}/ but no {INDEX}: choose an empty prefix"
        )
    return Found(Index(secrets.token_hex(16)), None)


async def ask_owner(bucket: Bucket, found: Found) -> None:
    """Raises StoreLocked if the index's owner is alive, and Fenced if it stops meanwhile."""
    owner = found.index.owner
    if not owner:
        return
    log.info("waiting %.0f s to see whether %s still writes %s", ANSWER_SECONDS, owner, bucket.url)
    knock = secrets.token_hex(8).encode()
    await bucket.write(KNOCK, len(knock), lambda: [knock])
    for _ in range(round(2 * ANSWER_SECONDS / LISTEN_SECONDS)):
        await asyncio.sleep(LISTEN_SECONDS / 2)
        now = await find_index(bucket)
        if now.etag == found.etag:
            continue
        if not now.index.owner:
            raise Fenced(f"{owner} has stopped")
        raise StoreLocked(
            f"the archive {bucket.url} is being written by {now.index.owner}: stop that server, "
            "or give this one a prefix of its own"
        )
    log.warning("%s does not answer: taking over the archive", owner)


class Ownership:
    """This server's claim on an archive, renewed by each write of the index."""

    def __init__(self, bucket: Bucket, marker: MarkerFile, found: Found) -> None:
        self._bucket = bucket
        self.marker = marker
        # The last index known to be in the bucket.
        self.index, self._etag = found.index, found.etag
        # Stamps of the writes since then whose fate is unknown, newest first.
        self._unsure: list[str] = []
        self._knock: tuple[bytes, str] | None = None
        # Held from making an index until it is in the bucket.
        self._turn = asyncio.Lock()

    async def claim(self, index: Index) -> None:
        """Take the archive. From here on, the last owner's writes of the index fail."""
        await self._check_conditions()
        self._knock = await self._bucket.read(KNOCK)
        if (marker := self.marker.read()) and marker.archive == index.id:
            # The last process's last write may still be on its way.
            self._unsure = marker.stamps
        owner = f"process {os.getpid()} on host {socket.gethostname()}"
        async with self._turn:
            claimed = dataclasses.replace(index, epoch=index.epoch + 1, owner=owner)
            await self._write(claimed, claiming=True)

    async def commit(self, change: Callable[[Index], Index]) -> None:
        async with self._turn:
            await self._write(change(self.index), claiming=False)

    async def listen(self) -> None:
        """Show each server that knocks that this one is alive. Raises Fenced if that came too late.

        These requests also reveal an outage while there is nothing to upload.
        """
        while True:
            await asyncio.sleep(LISTEN_SECONDS)
            knock = await self._bucket.read(KNOCK)
            if knock != self._knock:
                # A server that cannot write its disk gives no answer, and so can be replaced.
                with contextlib.suppress(OSError):
                    await self.commit(lambda index: index)
                    self._knock = knock

    async def _write(self, index: Index, *, claiming: bool) -> None:
        bucket, last = self._bucket, self.index
        index = dataclasses.replace(index, stamp=secrets.token_hex(8))
        stamps = [index.stamp, last.stamp, *self._unsure]
        marker = Marker(index.id, place_of(bucket.url), index.keep, stamps)
        self.marker.write(marker, create=claiming)
        self._unsure = [index.stamp, *self._unsure]
        # An earlier process's write may have changed what a claim was made from.
        our_stamps = {last.stamp, index.stamp} if claiming else set(stamps)
        while (etag := await bucket.swap(INDEX, index.to_bytes(), self._etag)) is None:
            found = await bucket.read(INDEX, required=True)
            assert found is not None
            theirs = Index.from_bytes(found[0], bucket.url)
            if theirs.stamp not in our_stamps:
                raise Fenced(f"{theirs.owner or 'another server'} has taken over {bucket.url}")
            # Only the reply to a write of ours was lost, or the bucket was busy.
            self._etag = found[1]
            await asyncio.sleep(0.05)
        self.index, self._etag, self._unsure = index, etag, []

    async def _check_conditions(self) -> None:
        """Some S3 servers accept a conditional write and ignore the condition."""
        key, content = f"probe-{secrets.token_hex(8)}", b"probe"
        await self._bucket.write(key, len(content), lambda: [content])
        ignored = [await self._bucket.swap(key, content, etag) for etag in (None, f'"{0:032}"')]
        await self._bucket.delete([key])
        if any(ignored):
            raise StorageError(
                f"{self._bucket.url} ignores If-Match or If-None-Match on writes, so nothing "
                "would keep two servers from ruining the archive: use a bucket that honours them"
            )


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
                if manifest.uid == entry.uid and manifest.generation < entry.generation:
                    return manifest.name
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
                    raise _mismatch(bucket.url, disk, index)
                disk.discard_staged()
            elif disk.has_datasets() or not may_restore:
                raise _mismatch(bucket.url, disk, index)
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


def _mismatch(url: str, disk: Disk, index: Index) -> StorageError:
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
