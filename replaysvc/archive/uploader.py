"""Brings the archive up to the store's last checkpoints: files, then a record, then the index."""

import asyncio
import contextlib
import dataclasses
import itertools
import logging
import math
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from replaysvc.archive.bucket import Bucket
from replaysvc.archive.layout import (
    SEGMENT_TOP,
    ArchiveRecord,
    IndexEntry,
    Stored,
    content_name,
    contents,
    dataset_folder,
    is_segment,
    new_key,
    parse_key,
)
from replaysvc.archive.ownership import Ownership
from replaysvc.archive.pending import Backlog, Pending, Subject, newest_weights, weights_of
from replaysvc.archive.transfer import (
    digest_file,
    download_record,
    list_uploads,
    upload_file,
    upload_record,
    upload_segment,
)

log = logging.getLogger("replaysvc")
# A learner may publish large weights every second.
WEIGHTS_SECONDS = 30.0
# How often a long upload notes its progress in the index.
_PROGRESS_SECONDS = 30.0
# The backlog's turn in each round, so that it does not hold up what is live.
_BACKLOG_SECONDS = 10.0


class Uploader:
    """Uploads what is pending, and then makes it current by writing the index."""

    def __init__(
        self, bucket: Bucket, ownership: Ownership, pending: Pending, backlog: Backlog
    ) -> None:
        self._bucket = bucket
        self._ownership = ownership
        self._pending = pending
        self._backlog = backlog
        index = ownership.index
        self._cleaner = Cleaner(bucket, index.epoch, index.keep == "all")
        self._numbers = itertools.count()
        # Those of the index. Replaced and never changed, since other threads read it.
        self.records: dict[str, ArchiveRecord] = {}
        # What is in the bucket and will stay for this round, by content name.
        self._present: dict[str, Stored] = {}
        # Directories whose records name something that the bucket has lost.
        self.incomplete: set[str] = set()
        # The part of that which this round uploaded for a record that it could not finish.
        self._unfinished: dict[str, Stored] = {}
        self._untidy = True
        self._weights_at: dict[str, float] = {}
        self._noted_at = time.monotonic()
        # The archive has every change from before this time.
        self.complete_at = time.monotonic()
        # What keeps a directory from being uploaded, other than the bucket.
        self.problems: dict[str, str] = {}
        self.failures = 0

    async def load(self) -> None:
        """Learn what the bucket holds, which a rule or a person may have changed."""
        index, records = self._ownership.index, {}
        for directory, entry in index.entries.items():
            if record := await download_record(self._bucket, entry.record):
                records[directory] = record
        uploads = await list_uploads(self._bucket)
        self._cleaner.note(uploads)
        for name, stored in (*index.spare.items(), *contents(records)):
            if sum(uploads.get(stored.key, {}).values()) == stored.size:
                self._present[name] = stored
        present = set(self._present.values())
        for directory, record in records.items():
            if not present.issuperset(record.files.values()):
                log.warning("the archive has lost files of %r: uploading them again", directory)
                self.incomplete.add(directory)
        for key, objects in uploads.items():
            if f"{key}/{SEGMENT_TOP}" in objects and (upload := parse_key(key)):
                self._note_uploaded(upload.name)
        self.records = records

    def is_current(self, directory: str, subject: Subject, *, exactly: bool = True) -> bool:
        """Whether the archive has its last checkpoint, and its newest or quite new weights."""
        record = self.records.get(directory)
        if not record or directory in self.incomplete or not subject.has_checkpoint_of(record):
            return False
        return subject.weights == set(weights_of(record).values()) or (
            not exactly and self._has_recent_weights(directory, subject)
        )

    async def run_round(self, *, last: bool) -> None:
        complete_at = time.monotonic()
        problems: dict[str, str] = {}
        self._unfinished = {}
        subjects = {}
        with self._noting("the store", problems):
            subjects = self._pending.subjects()
        for directory, subject in subjects.items():
            # Asked before the manifest is chosen, so that a checkpoint in between hides nothing.
            complete_at = min(complete_at, subject.unsealed_since or math.inf)
            # A snapshot is restored into its dataset, so it waits for that.
            if directory.partition("/")[0] not in problems:
                with self._noting(directory, problems):
                    if not self.is_current(directory, subject, exactly=last):
                        await self._archive(directory, subject, last)
            if subject.weights and not self.is_current(directory, subject):
                complete_at = min(complete_at, self._weights_at.get(directory, complete_at))
        with self._noting("the index", problems):
            await self._forget_deleted()
        with self._noting("the backlog", problems):
            await self._upload_backlog(math.inf if last else time.monotonic() + _BACKLOG_SECONDS)
        if not problems:
            self.complete_at = complete_at
        with self._noting("the index", problems):
            await self._tidy()
        self.problems = problems

    async def release(self) -> None:
        """Tell the next server that it need not wait, and what it need not upload again."""
        await self._ownership.commit(
            lambda index: dataclasses.replace(index, owner="", spare=self._spare(self.records))
        )

    async def _archive(self, directory: str, subject: Subject, last: bool) -> None:
        folder, old = dataset_folder(subject.dataset.manifest), self.records.get(directory)
        earlier = old.files if old and old.manifest.uid == subject.manifest.uid else {}
        files = {}
        if subject.weights:
            if old and earlier and not last and self._has_recent_weights(directory, subject):
                files = {path: earlier[path] for path in weights_of(old).values()}
            else:
                files = await self._upload_weights(folder, subject.directory, earlier)
                self._weights_at[directory] = time.monotonic()
        # This checkpoint is seen through, however many follow it meanwhile. Chasing the newest
        # would never end where sealing is faster than the network.
        with subject.lend() as (manifest, lent):
            waiting = sorted(lent)
            lent.difference_update(self._present)
            for path in waiting:
                try:
                    is_new = path.startswith("segments/") and path not in self._present
                    files[path] = await self._upload(folder, subject.directory, path, earlier)
                    # Afterwards, so that what was sent was sound too.
                    if is_new and not await asyncio.to_thread(subject.verify, manifest, path):
                        del self._present[path], files[path]
                        raise OSError(f"{path} is damaged, and must not replace a sound copy")
                except OSError:
                    if not self._pending.still_there(subject):
                        return
                    # The last record stands, which is better than a newer one with a hole.
                    self._unfinished |= {content_name(p, s): s for p, s in files.items()}
                    self._unfinished |= {p: self._present[p] for p in waiting if p in self._present}
                    raise
                lent.discard(path)
                if time.monotonic() > self._noted_at + _PROGRESS_SECONDS and path not in earlier:
                    await self._commit({})
        if not self._pending.still_there(subject):
            return
        record = ArchiveRecord(manifest, files)
        stored = await upload_record(self._bucket, self._new_key(folder, "record.json"), record)
        entry = self._ownership.index.entries.get(directory)
        namesake = entry and entry.uid != manifest.uid
        await self._commit({directory: (stored, record)}, [directory] if namesake else [])
        self.incomplete.discard(directory)
        log.debug("archived checkpoint %d of %r", manifest.generation, manifest.name)

    async def _upload(
        self, folder: str, directory: Path, path: str, earlier: dict[str, Stored]
    ) -> Stored:
        if path.startswith("segments/"):
            if path not in self._present:
                key = self._new_key(folder, path)
                self._present[path] = await upload_segment(self._bucket, key, directory / path)
                self._note_uploaded(Path(path).name)
            return self._present[path]
        with (directory / path).open("rb") as file:
            # Within one dataset, a path's content changes only by growing.
            size, stored = os.fstat(file.fileno()).st_size, earlier.get(path)
            digest = stored.sha256 if stored and stored.size == size else None
            digest = digest or await digest_file(file, size)
            if digest not in self._present:
                key = self._new_key(folder, path)
                await upload_file(self._bucket, key, file, size)
                self._present[digest] = Stored(key, size, digest)
        return self._present[digest]

    async def _upload_weights(
        self, folder: str, directory: Path, earlier: dict[str, Stored]
    ) -> dict[str, Stored]:
        files: dict[str, Stored] = {}
        # A version may be replaced before it is opened, so look again after each.
        while True:
            done = {Path(path).parent for path in files}
            left = [path for path in newest_weights(directory) if Path(path).parent not in done]
            if not left:
                return files
            with contextlib.suppress(FileNotFoundError):
                files[left[0]] = await self._upload(folder, directory, left[0], earlier)

    def _has_recent_weights(self, directory: str, subject: Subject) -> bool:
        names = {path.rpartition("/")[0] for path in subject.weights}
        age = time.monotonic() - self._weights_at.get(directory, -math.inf)
        return age < WEIGHTS_SECONDS and names == weights_of(self.records[directory]).keys()

    async def _forget_deleted(self) -> None:
        if deleted := list(filter(self._pending.is_deleted, self._ownership.index.entries)):
            await self._commit({}, deleted)

    async def _tidy(self) -> None:
        if self._untidy:
            self._present = dict(contents(self.records)) | self._unfinished
            if self._ownership.index.spare != self._spare(self.records):
                await self._commit({})
            await self._cleaner.delete_all_but(self._needed())
            self._untidy = bool(self._unfinished)

    async def _upload_backlog(self, stop_at: float) -> None:
        for folder, path in self._backlog.waiting():
            if self._backlog.enabled and path.name not in self._backlog.uploaded:
                key = self._new_key(folder, f"segments/{path.name}")
                # One that lacks a file was damaged, and no later attempt would do better.
                with contextlib.suppress(FileNotFoundError):
                    await upload_segment(self._bucket, key, path)
                    self._note_uploaded(path.name)
            self._backlog.remove(path)
            if time.monotonic() > stop_at:
                return

    async def _commit(
        self, added: dict[str, tuple[Stored, ArchiveRecord]], deleted: Sequence[str] = ()
    ) -> None:
        """Take out these directories, with the snapshots in them, and give those new records."""

        def stays(directory: str) -> bool:
            return directory not in deleted and directory.partition("/")[0] not in deleted

        records = {name: record for name, record in self.records.items() if stays(name)}
        records |= {name: record for name, (_, record) in added.items()}
        entries = {name: e for name, e in self._ownership.index.entries.items() if stays(name)}
        for name, (stored, record) in added.items():
            entries[name] = IndexEntry(stored, record.manifest.uid, record.manifest.generation)
        spare = {} if added or deleted else self._spare(records)
        await self._ownership.commit(
            lambda index: dataclasses.replace(index, entries=entries, spare=spare)
        )
        self.records, self._noted_at, self._untidy = records, time.monotonic(), True

    def _spare(self, records: dict[str, ArchiveRecord]) -> dict[str, Stored]:
        named = dict(contents(records))
        return {name: stored for name, stored in self._present.items() if name not in named}

    def _needed(self) -> set[str]:
        index = self._ownership.index
        needed = [*self._present.values(), *index.spare.values()]
        needed += (stored for _, stored in contents(self.records))
        return {stored.key for stored in needed} | {e.record.key for e in index.entries.values()}

    def _new_key(self, folder: str, path: str) -> str:
        key = new_key(folder, path, self._ownership.index.epoch, next(self._numbers))
        self._cleaner.note([key])
        self._untidy = True
        return key

    def _note_uploaded(self, segment: str) -> None:
        if self._backlog.enabled:
            self._backlog.uploaded.add(segment)

    @contextlib.contextmanager
    def _noting(self, what: str, problems: dict[str, str]) -> Iterator[None]:
        """One directory that cannot be read must not hold up the others."""
        try:
            yield
        except OSError as error:
            self.failures += 1
            problems[what] = str(error)
            if what not in self.problems:
                log.error("cannot archive %s, and will keep trying: %s", what, error)


class Cleaner:
    """Deletes the objects that the index no longer needs.

    A successor starts from the last index that this server wrote, and adds only keys of a later
    epoch. So whatever that index lacks, from this epoch or before, is safe to delete for ever.
    """

    def __init__(self, bucket: Bucket, epoch: int, keep_all: bool) -> None:
        self._bucket = bucket
        self._epoch = epoch
        self._keep_all = keep_all
        # The keys that may be in the bucket, and that may be deleted once nothing needs them.
        self._keys: set[str] = set()

    def note(self, keys: Iterable[str]) -> None:
        for upload in filter(None, map(parse_key, keys)):
            if upload.epoch <= self._epoch and not (self._keep_all and is_segment(upload.key)):
                self._keys.add(upload.key)

    async def delete_all_but(self, needed: set[str]) -> None:
        """`needed` must cover an index that is known to be in the bucket, and every later one."""
        unneeded = sorted(self._keys - needed)
        files = [key for key in unneeded if not is_segment(key)]
        segments = [key for key in unneeded if is_segment(key)]
        await self._bucket.delete([*files, *(f"{key}/{SEGMENT_TOP}" for key in segments)])
        self._keys.difference_update(files)
        for key in segments:
            await self._bucket.delete(list(await self._bucket.sizes(key)))
            self._keys.remove(key)
