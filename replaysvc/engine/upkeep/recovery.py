"""Builds a dataset's state from its directory: manifest, then segments, then the journal."""

import collections
import contextlib
import dataclasses
from pathlib import Path

from replaysvc.engine.state.catalog import Catalog, Orphan
from replaysvc.engine.state.limiter import make_limiter
from replaysvc.engine.upkeep.compaction import to_unpack
from replaysvc.engine.upkeep.encoding import restore_state
from replaysvc.engine.upkeep.loading import load_segments
from replaysvc.engine.upkeep.marks_files import MarksFiles
from replaysvc.storage.files import Files, read_checked
from replaysvc.storage.journal import Gap, Journal
from replaysvc.storage.manifest import Manifest, NoManifest, read_manifest
from replaysvc.storage.migration import state_holds_marks, upgraded_record
from replaysvc.storage.records import damage_report, record_from_message
from replaysvc.storage.row_source import Damaged
from replaysvc.storage.segment import Segment
from replaysvc_core.errors import StorageError

_ATTEMPTS = 10


@dataclasses.dataclass
class Recovered:
    """A dataset's state as read from its directory, and what was found amiss there."""

    manifest: Manifest
    catalog: Catalog
    journal: Journal
    marks: MarksFiles
    segments: list[Segment] = dataclasses.field(default_factory=list)
    # Whether the directory needs a checkpoint to match the catalog.
    stale: bool = False
    # Damage whose episodes must be set aside before anything is served.
    damaged: list[Damaged] = dataclasses.field(default_factory=list)
    orphans: list[Orphan] = dataclasses.field(default_factory=list)


def recover(files: Files, directory: Path) -> Recovered:
    """Writes no file, so it works on a full disk.

    Without the store's lock, an owner may delete files meanwhile. Then this starts again.
    """
    for _ in range(_ATTEMPTS):
        with contextlib.suppress(_Superseded):
            return _recover(files, directory)
    raise StorageError(
        f"{directory} changes faster than it can be read; connect to the server that owns it"
    )


def is_superseded(files: Files, directory: Path, manifest: Manifest) -> bool:
    """Whether another process has replaced this manifest, and so may have deleted its files."""
    if not files.read_only:
        return False
    try:
        now = read_manifest(files, directory)[0]
    except NoManifest:
        return True
    return (now.uid, now.generation) != (manifest.uid, manifest.generation)


class _Superseded(Exception):
    """The manifest that a recovery began with has been replaced."""


def _recover(files: Files, directory: Path) -> Recovered:
    # A killed process may have renamed a manifest without syncing. Files will be deleted on the
    # word of this one, so it must not be able to go back to the old.
    files.sync_path(directory)
    if files.exists(directory / "snapshots"):
        # Likewise a snapshot, which must not vanish once it has been seen.
        files.sync_path(directory / "snapshots")
    manifest, bad_copies, copies_agree = read_manifest(files, directory)
    # Some ways of copying a store drop empty directories.
    for name in ("journal", "segments"):
        files.ensure_directory(directory / name)
    catalog = Catalog(manifest.settings, manifest.schema, dataclasses.replace(manifest.counters))
    catalog.limiter = make_limiter(manifest.limiter) if manifest.limiter else None
    catalog.created = manifest.created
    catalog.damage, catalog.sharing = list(manifest.damage), manifest.sharing
    journal = Journal(files, directory / "journal", manifest.journal)
    result = Recovered(manifest, catalog, journal, MarksFiles(catalog), stale=not copies_agree)
    for name in bad_copies:
        catalog.report(damage_report(name, "it cannot be read; the other copy was used"))
    try:
        # The files that go at every checkpoint come first.
        changes = collections.deque(journal.replay())
        names = filter(None, (manifest.erased, manifest.state, *(manifest.marks or ())))
        contents = {n: files.read(directory / n) for n in names if files.exists(directory / n)}
        if is_superseded(files, directory, manifest):
            raise _Superseded
        result.segments, result.damaged = load_segments(files, directory, manifest, catalog)
    except FileNotFoundError:
        if is_superseded(files, directory, manifest):
            raise _Superseded from None
        raise
    amiss = result.damaged or catalog.damage != manifest.damage
    if amiss and is_superseded(files, directory, manifest):
        raise _Superseded
    _load_state(result, contents)
    catalog.set_tags({serial: tags for tags, serials in manifest.tags or () for serial in serials})
    catalog.table.relabelled = {serial for _, serials in manifest.tags or () for serial in serials}
    catalog.enforce_budget()

    while changes:
        result.stale = True
        if isinstance(change := changes.popleft(), Gap):
            catalog.report(damage_report(f"journal/{change.file}", change.problem))
        else:
            record = record_from_message(upgraded_record(change), directory / "journal")
            result.orphans += catalog.apply(record)
    # On a full disk, the data of a segment whose rows are all erased goes before the manifest does.
    result.damaged = [d for d in result.damaged if catalog.sources.live_rows(d.source)]
    result.stale |= catalog.damage != manifest.damage
    if not files.read_only and to_unpack(catalog, result.segments, files.free(directory)):
        result.stale = True
    return result


def _load_state(result: Recovered, contents: dict[str, bytes]) -> None:
    """Load erased ids, statistics, answers and marks into a catalog that has its episodes."""
    manifest, catalog = result.manifest, result.catalog
    if manifest.erased and not catalog.tombstones.load(contents.get(manifest.erased, b"")):
        catalog.report(damage_report(manifest.erased, "the list of erased ids cannot be read"))
    catalog.references.next_file = manifest.values.next if manifest.values else 1
    if manifest.state:
        if state := read_checked(contents.get(manifest.state, b"")):
            restore_state(catalog, state)
            if state_holds_marks(manifest) and "steps" in state.arrays:
                result.marks.load(None, state)
        else:
            lost = "priorities, mutable values and " if state_holds_marks(manifest) else ""
            problem = f"it cannot be read; {lost}statistics start anew"
            catalog.report(damage_report(manifest.state, problem))
    marks = {name: read_checked(contents.pop(name, b"")) for name in manifest.marks or ()}
    # Without one of them, the others would bring back values that have been replaced.
    sound = all(marks.values())
    for name, message in marks.items():
        if message is None:
            problem = "it cannot be read; priorities and mutable values start anew"
            catalog.report(damage_report(name, problem))
        elif sound:
            result.marks.load(name, message)
