"""Deletes a dataset's files once no manifest, no read and no borrower needs them."""

import contextlib
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from replaysvc.engine.upkeep.recovery import Recovered
from replaysvc.storage.files import Files
from replaysvc.storage.manifest import Manifest, ValueFileNumbers
from replaysvc.storage.segment import Segment
from replaysvc.storage.values import ValueFiles, value_file

# Given a dataset's manifest and a segment that is about to be deleted, it may move the segment
# elsewhere, and says whether it did. Sealing waits for it.
Rescue = Callable[[Manifest, Path], bool]


class Cleanup:
    """Deletes a dataset's files once nothing needs them.

    Knows the last durable manifest, and who still uses files that it does not name.

    `reads` holds a token for each read in progress.
    """

    def __init__(
        self,
        files: Files,
        directory: Path,
        recovered: Recovered,
        values: ValueFiles,
        reads: set[object],
    ) -> None:
        self._files = files
        self._directory = directory
        self._catalog = recovered.catalog
        self._journal = recovered.journal
        self._values = values
        self._lock = recovered.catalog.lock
        self._reads = reads
        # The last manifest known to be durable. Nothing that it names may be deleted.
        self.manifest = recovered.manifest
        # Files named by a manifest that may or may not have reached the disk.
        self._uncertain: set[str] = set()
        # Files that are gone from the catalog, each with the reads that may still use it.
        self._retired: dict[str, set[object]] = {}
        # What each `lend` in progress still needs. The lock protects the dict.
        self._lent: dict[object, set[str]] = {}
        self.rescue: Rescue | None = None
        # Whether a sweep may find anything. A checkpoint sets it before it writes a file.
        self.untidy = True

    @contextlib.contextmanager
    def lend(self) -> Iterator[tuple[Manifest, set[str]]]:
        """The last manifest, and a set of its files that stay on disk while they are in the set.

        Checkpoints and sweeps go on meanwhile, so the borrower may be slow.
        """
        token: object = object()
        with self._lock:
            manifest = self.manifest
            names = self._lent[token] = set(manifest.files)
        self._values.freeze(manifest.values.held if manifest.values else ())
        try:
            yield manifest, names
        finally:
            with self._lock:
                del self._lent[token]

    def publishing(self, manifest: Manifest) -> None:
        """Keep a manifest's files from now on: even if publishing it fails, it may be on disk."""
        self._uncertain |= _named(manifest)

    def published(self, manifest: Manifest, retired: list[str]) -> None:
        """Take a durable manifest, and the files that the catalog has just let go of."""
        for name in retired:
            self._retired.setdefault(name, set(self._reads))
        self.manifest, self._uncertain = manifest, set()

    def sweep(self) -> None:
        """Delete what no manifest and no read needs. Never call it during a checkpoint."""
        if not self.untidy:
            return
        files, directory = self._files, self._directory
        self._retired = {
            name: reads for name, reads in self._retired.items() if reads & self._reads
        }
        needed = _named(self.manifest) | self._uncertain | self._retired.keys()
        with self._lock:
            lent = {name for names in self._lent.values() for name in names.copy()} - needed
        needed |= lent
        unneeded = self._journal.files_before(self.manifest.journal)
        names = [f"segments/{name}" for name in files.names(directory / "segments")]
        names += [
            name
            for name in files.names(directory)
            if name.startswith(("erased-", "state-", "marks-"))
        ]
        unneeded += [directory / name for name in names if name not in needed]
        # The journal may refer to any value file that is newer than the manifest.
        newer = self.manifest.values.next if self.manifest.values else 0
        for number in self._values.sizes()[0]:
            if number < newer and value_file(number) not in needed:
                self._values.remove(number)
        for path in unneeded:
            if path.name in self.damaged(path.parent.name):
                files.ensure_directory(directory / "damaged")
                files.rename(path, directory / "damaged" / path.name)
            elif not self._rescued(path):
                files.remove_tree(path)
        self.untidy = bool(self._retired or lent)

    def free_erased(self, segments: list[Segment]) -> bool:
        """Delete the data that only erased rows use, with no new manifest. Says if there was any.

        This is for a disk too full for a checkpoint. A segment keeps its episodes' summaries, so
        that a recovery comes by way of the journal to the same erasures.
        """
        files, catalog = self._files, self._catalog
        # First, since a file that is busy may gain references at any time.
        sizes, busy, _ = self._values.sizes()
        with self._lock:
            reads = set(self._reads)
            lent = {name for names in self._lent.values() for name in names.copy()}
            erased = [s for s in segments if not catalog.sources.live_rows(s)]
            numbers = sizes.keys() - catalog.references.live.keys() - busy
        folders = [s.path / "data" for s in erased if f"segments/{s.entry.name}" not in lent]
        folders = list(filter(files.exists, folders))
        numbers = {number for number in numbers if value_file(number) not in lent}
        if not (folders or numbers):
            return False
        # A read that was planned before the erasure may still use them.
        while reads & self._reads:
            time.sleep(0.01)
        for folder in folders:
            files.remove_tree(folder)
        for number in numbers:
            self._values.remove(number)
        return True

    def _rescued(self, path: Path) -> bool:
        whole_segment = path.parent.name == "segments" and not path.name.startswith(".")
        return bool(self.rescue and whole_segment and self.rescue(self.manifest, path))

    def replaced_bytes(self) -> int:
        """The size of the value files that only the manifest and the journal still refer to."""
        sizes, busy, _ = self._values.sizes()
        with self._lock:
            unused = sizes.keys() - self._catalog.references.live.keys() - busy
        values = self.manifest.values or ValueFileNumbers([], [], 0)
        named = {*values.held, *values.busy}
        return sum(sizes[n] for n in unused if n >= values.next or n in named)

    def damaged(self, folder: str) -> set[str]:
        """The names, in one of the dataset's folders, of the files that are reported damaged."""
        paths = (report["file"].partition("/") for report in list(self._catalog.damage))
        return {name for parent, _, name in paths if parent == folder}


def _named(manifest: Manifest) -> set[str]:
    return {*manifest.files, *map(value_file, manifest.values.busy if manifest.values else ())}
