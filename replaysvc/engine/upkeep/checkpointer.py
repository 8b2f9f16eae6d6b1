"""Keeps a dataset's directory in step with its catalog: when to checkpoint, and what to delete."""

import contextlib
import copy
import logging
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from replaysvc.engine.upkeep.checkpoint import Checkpoint
from replaysvc.engine.upkeep.compaction import Effort, choose, segment_rows
from replaysvc.engine.upkeep.recovery import Recovered
from replaysvc.engine.write.commit import Committer
from replaysvc.storage.files import Files, storage_error
from replaysvc.storage.journal import Position
from replaysvc.storage.manifest import Manifest, named_files, publish_manifest
from replaysvc.storage.values import ValueFiles, value_file
from replaysvc_client._core.frames import Frame
from replaysvc_client.errors import StorageError, Unreachable

log = logging.getLogger("replaysvc")

_QUIET_SECONDS = 5.0
_OLDEST_SECONDS = 60.0
_PROMPT_SECONDS = 0.5
_RETRY_SECONDS = 2.0
# Bounds the time that a restart spends on the journal when requests are tiny.
_MAX_CHANGES = 8192
# In segments' worth of unsealed rows: where writers are made to wait.
_BACKLOG = 3
_BACKLOG_WAIT = 10.0
# Files of replaced values go at a checkpoint, so one is due when they take this much and a
# quarter of the live values.
_REPLACED_BYTES = 16 << 20

# Given a dataset's manifest and a segment that is about to be deleted, it may move the segment
# elsewhere, and says whether it did. Sealing waits for it.
Rescue = Callable[[Manifest, Path], bool]


class Keeper:
    def __init__(
        self,
        files: Files,
        directory: Path,
        recovered: Recovered,
        values: ValueFiles,
        committer: Committer,
        lock: threading.RLock,
        reads: set[object],
    ) -> None:
        self._files = files
        self._directory = directory
        self._catalog = recovered.catalog
        self._journal = recovered.journal
        self._values = values
        self._committer = committer
        self._lock = lock
        self._reads = reads
        # The last manifest known to be durable. Nothing that it names may be deleted.
        self.manifest = recovered.manifest
        self._generation: int = recovered.manifest["generation"]
        self.segments = recovered.segments
        # Files named by a manifest that may or may not have reached the disk.
        self._uncertain: set[str] = set()
        # Files that are gone from the catalog, each with the reads that may still use it.
        self._retired: dict[str, set[object]] = {}
        # What each `lend` in progress still needs. The lock protects the dict.
        self._lent: dict[object, set[str]] = {}
        self.rescue: Rescue | None = None
        self._untidy = True
        self._sealed = threading.Condition(lock)
        self._sealed_clock: int = recovered.manifest["counters"]["clock"]
        self._changes = int(recovered.stale)
        self._first_change = self._last_change = time.monotonic()
        self._not_before = 0.0
        self._prompt = recovered.stale
        self._failure: StorageError | None = None
        self.changed_since_opening = recovered.stale

    @property
    def unsealed_rows(self) -> int:
        return self._catalog.counters.clock - self._sealed_clock

    @property
    def unsealed_since(self) -> float | None:
        """About when the oldest change came that the manifest lacks, if there is one."""
        with self._lock:
            return self._first_change if self._changes else None

    @contextlib.contextmanager
    def lend(self) -> Iterator[tuple[Manifest, set[str]]]:
        """The last manifest, and a set of its files that stay on disk while they are in the set.

        Checkpoints and sweeps go on meanwhile, so the borrower may be slow.
        """
        token: object = object()
        with self._lock:
            manifest = self.manifest
            names = self._lent[token] = set(named_files(manifest))
        try:
            yield manifest, names
        finally:
            with self._lock:
                del self._lent[token]

    def note(self, change: Frame) -> None:
        """Count a change. Call it under the dataset's lock."""
        self._last_change = time.monotonic()
        if not self._changes:
            self._first_change = self._last_change
        self._changes += 1
        self.changed_since_opening = True
        # After a deletion or a new budget, people look for the room that it made.
        self._prompt |= change.header.keys().isdisjoint(("entries", "sampled", "update"))

    def is_full(self) -> bool:
        return self.unsealed_rows >= segment_rows(self._catalog) or self._changes >= _MAX_CHANGES

    def wait_for_room(self) -> None:
        """Slow writers down to the pace of sealing, which bounds memory and journal."""

        def has_room() -> bool:
            return self.unsealed_rows < _BACKLOG * segment_rows(self._catalog)

        with self._sealed:
            self._sealed.wait_for(
                lambda: has_room() or self._failure or self._committer.refusal, _BACKLOG_WAIT
            )
            if not has_room():
                busy = Unreachable("the disk is not keeping up with the writers")
                raise self._committer.refusal or copy.copy(self._failure) or busy

    def wake_writers(self) -> None:
        with self._sealed:
            self._sealed.notify_all()

    def due(self, now: float) -> Effort | None:
        """How hard to tidy up if a checkpoint is due."""
        if now < self._not_before:
            return None
        if self._replaced_bytes() > _REPLACED_BYTES + self._catalog.references.nbytes // 4:
            return Effort.BUSY
        if not self._changes:
            return None
        if self.is_full() or now - self._first_change >= _OLDEST_SECONDS:
            return Effort.IDLE if self._prompt else Effort.BUSY
        if now - self._last_change >= _QUIET_SECONDS or (
            self._prompt and now - self._first_change >= _PROMPT_SECONDS
        ):
            return Effort.IDLE
        return None

    def checkpoint(self, effort: Effort, late: Callable[[], bool]) -> bool:
        """Says whether another would find more to do. One thread at a time may call this."""
        catalog, started = self._catalog, time.perf_counter()
        self._values.rotate()
        with self._committer.exclusive(), self._lock:
            if isinstance(self._committer.refusal, StorageError):
                raise self._committer.refusal
            choice = choose(catalog, self.segments, effort, self._damaged("segments"))
            # Each attempt has its own number, so it never overwrites a failed one's files.
            self._generation += 1
            identity = {key: self.manifest[key] for key in ("name", "uid")}
            identity["generation"] = self._generation
            checkpoint = Checkpoint(catalog, choice, identity, self._journal.rotate())
            sizes, busy, next_file = self._values.survey()
            values = {"held": sorted(catalog.references.live), "busy": sorted(busy)}
            checkpoint.manifest["values"] = values | {"next": next_file}
            changes, self._prompt = self._changes, False
        self._untidy = True
        try:
            checkpoint.write_segments(self._files, self._directory, late)
            checkpoint.stage_manifest(self._files, self._directory)
            self._uncertain |= _named(checkpoint.manifest)
            publish_manifest(self._files, self._directory)
        except OSError as error:
            with self._sealed:
                self._failure = storage_error(error, f"seal dataset {identity['name']!r}")
                self._not_before = time.monotonic() + _RETRY_SECONDS
                self._sealed.notify_all()
            raise copy.copy(self._failure) from error
        with self._committer.exclusive(), self._sealed:
            old, self.segments = self.segments, checkpoint.install(catalog)
            erased = catalog.erased_rows
            catalog.enforce_budget()
            for segment in set(old) - set(self.segments):
                self._retired[f"segments/{segment.entry.name}"] = set(self._reads)
            for number in sizes.keys() - {*values["held"], *busy}:
                self._retired.setdefault(value_file(number), set(self._reads))
            self.manifest, self._uncertain, self._failure = checkpoint.manifest, set(), None
            self._sealed_clock = checkpoint.manifest["counters"]["clock"]
            unfinished = choice.unfinished or catalog.erased_rows != erased
            self._changes += unfinished - changes
            self._prompt |= unfinished
            self._first_change = time.monotonic()
            self._sealed.notify_all()
        seconds = time.perf_counter() - started
        log.debug("%s: wrote %d segments in %.2f s", identity["name"], len(choice.new), seconds)
        return unfinished

    def sweep(self) -> None:
        """Delete what no manifest and no read needs. Never call it during a checkpoint."""
        if not self._untidy:
            return
        files, directory = self._files, self._directory
        self._retired = {
            name: reads for name, reads in self._retired.items() if reads & self._reads
        }
        needed = _named(self.manifest) | self._uncertain | self._retired.keys()
        with self._lock:
            lent = {name for names in self._lent.values() for name in names.copy()} - needed
        needed |= lent
        unneeded = self._journal.files_before(Position(**self.manifest["journal"]))
        names = [f"segments/{name}" for name in files.names(directory / "segments")]
        names += [name for name in files.names(directory) if name.startswith(("erased-", "state-"))]
        unneeded += [directory / name for name in names if name not in needed]
        # The journal may refer to any value file that is newer than the manifest.
        newer = self.manifest.get("values", {}).get("next", 0)
        for number in self._values.survey()[0]:
            if number < newer and value_file(number) not in needed:
                self._values.remove(number)
        for path in unneeded:
            if path.name in self._damaged(path.parent.name):
                files.ensure_directory(directory / "damaged")
                files.rename(path, directory / "damaged" / path.name)
            elif not self._rescued(path):
                files.remove_tree(path)
        self._untidy = bool(self._retired or lent)

    def _rescued(self, path: Path) -> bool:
        whole_segment = path.parent.name == "segments" and not path.name.startswith(".")
        return bool(self.rescue and whole_segment and self.rescue(self.manifest, path))

    def _replaced_bytes(self) -> int:
        """In the value files that only the manifest and the journal still refer to."""
        sizes, busy, _ = self._values.survey()
        with self._lock:
            unused = sizes.keys() - self._catalog.references.live.keys() - busy
        values = self.manifest.get("values", {"held": [], "busy": [], "next": 0})
        named = {*values["held"], *values["busy"]}
        return sum(sizes[n] for n in unused if n >= values["next"] or n in named)

    def _damaged(self, folder: str) -> set[str]:
        paths = (report["file"].partition("/") for report in list(self._catalog.damage))
        return {name for parent, _, name in paths if parent == folder}


def _named(manifest: Manifest) -> set[str]:
    return {*named_files(manifest), *map(value_file, manifest.get("values", {}).get("busy", ()))}
