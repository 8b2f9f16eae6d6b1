"""Rebuilds a store's datasets from its archive, beside the store, and moves them in at once."""

import asyncio
import dataclasses
import logging
import os
import time
from pathlib import Path

from replaysvc.archive.bucket import Bucket
from replaysvc.archive.layout import INDEX, ArchiveRecord, Index, Stored
from replaysvc.archive.ownership import Ownership
from replaysvc.archive.transfer import download, download_record, for_each, list_uploads, matches
from replaysvc.storage.files import Files, checked_parts, read_checked
from replaysvc.storage.journal import Position
from replaysvc.storage.manifest import Manifest, publish_manifest, stage_manifest
from replaysvc.storage.records import damage_report
from replaysvc_core.errors import StorageError

log = logging.getLogger("replaysvc")

# The lost disk gave out serials and versions of weights that the archive never saw, and learners
# and actors still hold them. Each restore skips this many. More would use up the 31 bits that a
# step id has for its serial, which shards share.
SKIPPED = 1 << 20
_REPORT_SECONDS = 2.0


class Restore:
    """Downloads an archive's datasets into a store's directory.

    What an interrupted restore left in `staging` is used again, if it proves sound.
    """

    def __init__(self, bucket: Bucket, ownership: Ownership, staging: Path) -> None:
        self._bucket = bucket
        self._ownership = ownership
        self._staging = staging
        self._files = Files()
        self._done = self._total = self._fetched = 0
        self._damaged: set[Stored] = set()

    async def run(self) -> None:
        """Leaves `staging` complete and durable."""
        started, records = time.monotonic(), await self._read_records()
        # Snapshots and forks share files, here as they did on the lost disk.
        places: dict[Stored, list[Path]] = {}
        for directory, record in records.items():
            for name, stored in record.files.items():
                places.setdefault(stored, []).append(self._staging / directory / name)
        self._total = sum(stored.size for stored in places)
        log.info("restoring %s from %s", _megabytes(self._total), self._bucket.url)
        uploads = await list_uploads(self._bucket)
        reporting = asyncio.create_task(self._report())
        try:
            await for_each(places, lambda s: self._fetch(s, uploads.get(s.key, {}), places[s][0]))
            # Counted before anything is served: this disk too may be lost before it uploads.
            await self._ownership.commit(_one_more_restore)
            # On a thread, so that knocks are answered while the disk syncs.
            await asyncio.to_thread(self._assemble, records, places)
        finally:
            reporting.cancel()
        log.info(
            "restored %d datasets and snapshots in %.1f s: %s, of which %s were downloaded now",
            len(records),
            time.monotonic() - started,
            _megabytes(self._total),
            _megabytes(self._fetched),
        )

    async def _read_records(self) -> dict[str, ArchiveRecord]:
        records = {}
        for directory, entry in self._ownership.index.entries.items():
            record = await download_record(self._bucket, entry.record)
            if record is None:
                raise StorageError(
                    f"cannot restore {directory!r}: {self._bucket.url}/{entry.record.key} is "
                    f"missing or damaged. Put it back, or take that entry out of {INDEX}"
                )
            records[directory] = record
        return records

    async def _fetch(self, stored: Stored, objects: dict[str, int], path: Path) -> None:
        def progress(size: int) -> None:
            self._done += size
            self._fetched += size

        if await matches(stored, path):
            self._done += stored.size
            return
        # Twice, since the first may have been spoilt on its way.
        for _ in range(2):
            self._remove(path)
            await download(self._bucket, stored, objects, path, progress)
            if await matches(stored, path):
                return
        self._damaged.add(stored)
        log.error("%s/%s is missing or damaged", self._bucket.url, stored.key)

    def _assemble(
        self, records: dict[str, ArchiveRecord], places: dict[Stored, list[Path]]
    ) -> None:
        for first, *others in places.values():
            for path in others if first.exists() else ():
                self._remove(path)
                self._share(first, path)
        for directory, record in records.items():
            root = self._staging / directory
            for name in ("journal", "segments"):
                (root / name).mkdir(parents=True, exist_ok=True)
            skip = SKIPPED * self._ownership.index.entries[directory].restores
            self._renumber_weights(root, record, skip)
            stage_manifest(self._files, root, self._manifest(record, skip))
            publish_manifest(self._files, root)
        # These protect every file and name, before the rename that makes them the store.
        for folder, _, names in os.walk(self._staging, topdown=False):
            for name in (*names, "."):
                self._files.sync_path(Path(folder, name))

    def _manifest(self, record: ArchiveRecord, skip: int) -> Manifest:
        manifest = record.manifest
        # The store's own checksums then tell which rows are sound, and it serves those.
        damage = [
            damage_report(name, "the archive's copy is missing or damaged")
            for name, stored in record.files.items()
            if stored in self._damaged
        ]
        manifest = dataclasses.replace(manifest, damage=manifest.damage + damage)
        if manifest.snapshot:
            return manifest
        counters = manifest.counters
        return dataclasses.replace(
            manifest,
            # Another number makes it due for upload.
            generation=manifest.generation + 1,
            journal=Position(),
            # If these went on, new rows would get the step ids of their lost ones.
            running=[],
            counters=dataclasses.replace(counters, next_serial=counters.next_serial + skip),
        )

    def _renumber_weights(self, root: Path, record: ArchiveRecord, skip: int) -> None:
        """Actors ask for versions newer than the last that they got."""
        for path in (root / name for name in record.files if name.startswith("weights/")):
            if path.exists() and (frame := read_checked(path.read_bytes())):
                version = frame.header["version"] = int(path.name) + skip
                self._files.write_file(path.with_name(str(version)), checked_parts(frame))
            self._remove(path)

    def _share(self, source: Path, target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        if source.is_dir():
            for path in source.iterdir():
                self._share(path, target / path.name)
            return
        try:
            self._files.link(source, target)
        except OSError:
            # The file system has no hard links. Any other cause will show again.
            self._files.write_file(target, [self._files.read(source)])

    def _remove(self, path: Path) -> None:
        if path.exists():
            self._files.remove_tree(path)

    async def _report(self) -> None:
        while True:
            await asyncio.sleep(_REPORT_SECONDS)
            done = min(self._done, self._total)
            share = 100 * done // max(1, self._total)
            log.info("restoring: %s of %s (%d%%)", _megabytes(done), _megabytes(self._total), share)


def _one_more_restore(index: Index) -> Index:
    entries = {path: e._replace(restores=e.restores + 1) for path, e in index.entries.items()}
    return dataclasses.replace(index, entries=entries)


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB"
