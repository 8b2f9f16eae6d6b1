"""Builds a dataset's state from its directory: manifest, then segments, then the journal."""

import collections
import dataclasses
import time
from pathlib import Path

import numpy as np

from replaysvc.engine.state.catalog import Catalog, Orphan
from replaysvc.engine.state.limiter import Limiter
from replaysvc.engine.state.placement import Part
from replaysvc.engine.upkeep.damage import LostSegment
from replaysvc.engine.upkeep.encoding import read_ids, read_tags, restore, table_columns
from replaysvc.sampling.ranges import spread
from replaysvc.storage.files import Files, read_checked
from replaysvc.storage.journal import Gap, Journal
from replaysvc.storage.manifest import Manifest, read_manifest
from replaysvc.storage.records import damage_report, record_from_frame
from replaysvc.storage.row_source import Damaged
from replaysvc.storage.segment import Segment
from replaysvc_client._core.arrays import Array, Columns
from replaysvc_client._core.codecs import BadChunk


@dataclasses.dataclass
class Recovered:
    """A dataset's state as read from its directory, and what was found amiss there."""

    manifest: Manifest
    catalog: Catalog
    journal: Journal
    segments: list[Segment] = dataclasses.field(default_factory=list)
    # Whether the directory needs a checkpoint to match the catalog.
    stale: bool = False
    # Damage whose episodes must be set aside before anything is served.
    damaged: list[Damaged] = dataclasses.field(default_factory=list)
    orphans: list[Orphan] = dataclasses.field(default_factory=list)


def recover(files: Files, directory: Path) -> Recovered:
    """Writes no file, so it works on a full disk."""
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
    catalog.limiter = Limiter(**manifest.limiter) if manifest.limiter else None
    catalog.damage, catalog.sharing = list(manifest.damage), manifest.sharing
    journal = Journal(files, directory / "journal", manifest.journal)
    result = Recovered(manifest, catalog, journal, stale=not copies_agree)
    for name in bad_copies:
        catalog.report(damage_report(name, "it cannot be read; the other copy was used"))
    if manifest.erased:
        path = directory / manifest.erased
        if not (files.exists(path) and catalog.tombstones.load(files.read(path))):
            catalog.report(damage_report(path.name, "the list of erased ids cannot be read"))
    metas = []
    for entry in manifest.segments:
        try:
            segment = Segment(files, directory / "segments", entry)
            metas.append(segment.read_meta())
            result.segments.append(segment)
        except BadChunk as error:
            catalog.report(damage_report(f"segments/{entry.name}", f"{error}; its rows are lost"))
    if metas:
        _load_episodes(result, metas)
    catalog.references.next_file = manifest.values.next if manifest.values else 1
    if manifest.state:
        path = directory / manifest.state
        if state := files.exists(path) and read_checked(files.read(path)):
            restore(catalog, state)
        else:
            problem = "it cannot be read; priorities, mutable values and statistics start anew"
            catalog.report(damage_report(path.name, problem))
    # Anyone who was writing gets the whole idle timeout to come back.
    running = np.flatnonzero(catalog.table.running).tolist()
    catalog.touched = {catalog.table.ids[slot]: time.monotonic() for slot in running}
    catalog.enforce_budget()
    for change in journal.replay():
        result.stale = True
        if isinstance(change, Gap):
            catalog.report(damage_report(f"journal/{change.file}", change.problem))
        else:
            result.orphans += catalog.apply(record_from_frame(change, directory / "journal"))
    # On a full disk, the data of a segment whose rows are all erased goes before the manifest does.
    result.damaged = [d for d in result.damaged if catalog.placement.live.get(d.source.number)]
    result.stale |= catalog.damage != manifest.damage
    return result


def _load_episodes(result: Recovered, metas: list[Columns]) -> None:
    manifest, catalog, segments = result.manifest, result.catalog, result.segments
    table = catalog.table
    parts = [table_columns(meta) for meta in metas]
    columns = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    serials = columns["serial"]
    bounds = np.array(manifest.live, np.int64).ravel()
    entries = np.flatnonzero(bounds.searchsorted(serials, "right") % 2)
    # An episode's newest entry has its current summary.
    live, newest = np.unique(serials[entries][::-1], return_index=True)
    newest = entries[::-1][newest]
    columns = {name: column[newest] for name, column in columns.items()}
    columns["running"] = np.isin(live, manifest.running)
    columns["first"] = np.zeros(len(live), np.int64)
    for serial, first in manifest.trimmed:
        slot = int(live.searchsorted(serial))
        if slot < len(live) and live[slot] == serial:
            columns["first"][slot] = first
    # With its newest piece lost, all that is known of an episode may be rows trimmed long ago.
    held = columns["first"] < columns["stop"]
    live, newest = live[held], newest[held]
    ids = [episode for meta in metas for episode in read_ids(meta)]
    tags = [entry for meta in metas for entry in read_tags(meta)]
    table.load(
        [ids[entry] for entry in newest.tolist()],
        [tags[entry] for entry in newest.tolist()],
        {name: column[held] for name, column in columns.items()},
        {name: sums[newest] for name, sums in _logs(segments, metas).items()},
    )
    catalog.rows = int((table.stop - table.first).sum())
    catalog.small_fields.lay_out()
    table.home[:] = -1
    pieces: dict[int, list[Part]] = collections.defaultdict(list)
    # Newest first, because a rewritten episode may have left older copies behind.
    for segment, meta in zip(segments[::-1], metas[::-1], strict=True):
        _load_rows(result, segment, meta, live, pieces)
    lost = LostSegment(catalog.rows + 1)
    for slot in np.flatnonzero(table.home[: table.count] < 0).tolist():
        catalog.placement.append(slot, Part(table.first.item(slot), table.stop.item(slot), lost, 0))
        for part in pieces[slot][::-1]:
            catalog.placement.replace(slot, part)
    if lost.number in catalog.placement.live:
        result.damaged.append(Damaged(lost, "some of their rows were in a segment that is lost"))


def _load_rows(
    result: Recovered, segment: Segment, meta: Columns, live: Array, pieces: dict[int, list[Part]]
) -> None:
    """Fill the small fields and the placement from one segment."""
    catalog = result.catalog
    table = catalog.table
    if not len(live):
        return
    serials, ends = meta["counts"][:, 0], meta["episode_ends"]
    slots = np.minimum(live.searchsorted(serials), len(live) - 1)
    stop = meta["first_rows"] + np.diff(ends, prepend=0)
    first = np.maximum(meta["first_rows"], table.first[slots])
    used = (live[slots] == serials) & (first < stop) & (table.home[slots] < 0)
    slots, first, stop, base = slots[used], first[used], stop[used], (ends - stop)[used]
    small, damaged = segment.read_small()
    if damaged:
        result.damaged.append(Damaged(segment, f"field {damaged[0]!r} is cut off or corrupt"))
    if "discount" not in small and catalog.fills_discount():
        field = catalog.schema.fields["discount"]
        small["discount"] = np.ones((segment.rows, *field.shape), field.dtype)
    whole = (first == table.first[slots]) & (stop == table.stop[slots])
    whole &= np.isin(slots, list(pieces), invert=True)
    table.home[slots[whole]], table.home_base[slots[whole]] = segment.number, base[whole]
    counts = (stop - first)[whole]
    catalog.placement.count(segment, int(counts.sum()))
    at = spread((table.base[slots] + first)[whole], counts)
    catalog.small_fields.write(at, small, spread((base + first)[whole], counts))
    for slot, low, high, offset in zip(
        *(column[~whole].tolist() for column in (slots, first, stop, base)), strict=True
    ):
        for part in _uncovered(Part(low, high, segment, offset), pieces[slot]):
            start = table.base.item(slot)
            source = slice(offset + part.first, offset + part.stop)
            catalog.small_fields.write(slice(start + part.first, start + part.stop), small, source)
            pieces[slot].append(part)


def _uncovered(part: Part, newer: list[Part]) -> list[Part]:
    left = [part]
    for other in newer:
        if other.first < part.stop and part.first < other.stop:
            sides = [s for p in left for s in (p.clip(0, other.first), p.clip(other.stop, p.stop))]
            left = [side for side in sides if side.first < side.stop]
    return left


def _logs(segments: list[Segment], metas: list[Columns]) -> Columns:
    """Each log field's sums, for all entries of all segments."""
    names = {name: None for segment in segments for name in segment.log_names}
    return {
        name: np.concatenate(
            [
                meta["logs"][:, segment.log_names.index(name)]
                if name in segment.log_names
                else np.zeros(len(meta["scores"]))
                for segment, meta in zip(segments, metas, strict=True)
            ]
        )
        for name in names
    }
