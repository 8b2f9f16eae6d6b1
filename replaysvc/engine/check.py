"""Verifies every stored byte of a store that nobody is using, and repairs what it can."""

import collections
import dataclasses
import secrets
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from crc32c import crc32c

from replaysvc.engine.read.values import BadValues, held_references, in_file_order, read_values
from replaysvc.engine.state.catalog import Catalog
from replaysvc.engine.store import OpenStore
from replaysvc.engine.upkeep.checkpoint import manifest_of
from replaysvc.engine.upkeep.compaction import Effort
from replaysvc.engine.upkeep.recovery import recover
from replaysvc.storage.files import Files, original_name
from replaysvc.storage.journal import Journal, Position
from replaysvc.storage.manifest import (
    COPIES,
    Counters,
    NoManifest,
    publish_manifest,
    stage_manifest,
)
from replaysvc.storage.records import damage_report
from replaysvc.storage.row_source import Damaged
from replaysvc.storage.segment import Segment, SegmentEntry
from replaysvc.storage.values import ValueFiles
from replaysvc.storage.weights import WeightFiles
from replaysvc_core.codecs import BadChunk
from replaysvc_core.fields.names import SET
from replaysvc_core.info import StoredSettings
from replaysvc_core.schema import Schema


@dataclasses.dataclass
class Verdict:
    """What a check found in one dataset."""

    dataset: str
    episodes: int
    rows: int
    problems: list[str]


def check_dataset(files: Files, directory: Path) -> Verdict:
    """Changes nothing."""
    try:
        recovered = recover(files, directory)
    except NoManifest as error:
        return Verdict(directory.name, 0, 0, [str(error)])
    catalog = recovered.catalog
    problems = [f"{report['file']}: {report['problem']}" for report in catalog.damage]
    for segment in recovered.segments:
        if catalog.sources.live_rows(segment) and (damage := _find_damage(segment)):
            problems.append(f"segments/{segment.entry.name}: {damage}")
    for bad in _find_bad_values(files, directory, catalog):
        problems.append(f"{bad.file}: {bad}")
    for path in WeightFiles(files, directory).damaged():
        problems.append(f"{path.relative_to(directory)}: it fails its checksum")
    return Verdict(recovered.manifest.name, len(catalog.table.slots), catalog.rows, problems)


def repair(files: Files, store: OpenStore) -> None:
    """Set aside damaged episodes, rewrite the rest of their segments, and clear the reports."""
    for name in list(store.broken):
        _rebuild_manifest(files, store.directory / "datasets" / name)
        store.load(store.directory / "datasets" / name)
    for dataset in store.datasets():
        for path in dataset.weights.damaged():
            files.remove(path)
        for segment in list(dataset.upkeep.checkpointer.segments):
            if damage := _find_damage(segment):
                dataset.guard.set_aside(damage)
        for bad in _find_bad_values(files, dataset.directory, dataset.catalog):
            dataset.guard.unset(bad)
        if dataset.catalog.damage:
            dataset.upkeep.seal(Effort.CLOSING)
            dataset.guard.clear_reports()
            dataset.upkeep.seal()


def _find_damage(segment: Segment) -> Damaged | None:
    sound = segment.verify()
    if not sound.all():
        return Damaged(segment, f"{np.count_nonzero(~sound)} of {segment.rows} rows cannot be read")
    wrong = segment.wrong_metadata()
    return Damaged(segment, f"{wrong[0]} is not what was written") if wrong else None


def _find_bad_values(files: Files, directory: Path, catalog: Catalog) -> Iterator[BadValues]:
    values = ValueFiles(files, directory, catalog.references.next_file)
    for some in in_file_order(held_references(catalog), list(catalog.references.live)):
        try:
            read_values(values, *some)
        except BadValues as bad:
            yield bad


def _rebuild_manifest(files: Files, directory: Path) -> None:
    """From the segments alone. Settings are lost, and erased episodes still on disk come back."""
    files.ensure_directory(directory / "damaged")
    for name in COPIES:
        if files.exists(directory / name):
            files.write_file(directory / "damaged" / name, [files.read(directory / name)])
    for name in ("journal", "segments"):
        files.ensure_directory(directory / name)
    fields, entries, lost = dict(Schema().fields), [], []
    # For each serial, the ranges of rows that some segment holds.
    ranges: dict[int, list[tuple[int, int]]] = collections.defaultdict(list)
    counters, generation = Counters(), 0
    for name in files.names(directory / "segments"):
        if not name.partition("-")[0].isdigit():
            continue
        generation = max(generation, int(name.partition("-")[0]))
        try:
            text = files.read(directory / "segments" / name / "zarr.json")
            segment = Segment(files, directory / "segments", SegmentEntry(name, crc32c(text)))
            meta = segment.read_meta()
        except (BadChunk, FileNotFoundError, ValueError, KeyError, TypeError):
            lost.append(damage_report(f"segments/{name}", "it cannot be read"))
            continue
        entries.append(segment.entry)
        fields |= {n: f for n, f in segment.fields.items() if not n.startswith(SET)}
        stops = meta["first_rows"] + np.diff(meta["episode_ends"], prepend=0)
        for (serial, _, _, last), first, stop in zip(
            meta["counts"].tolist(), meta["first_rows"].tolist(), stops.tolist(), strict=True
        ):
            ranges[serial].append((first, stop))
            counters.clock = max(counters.clock, last + 1)
    counters.next_serial = counters.total_episodes = max(ranges, default=-1) + 1
    counters.total_steps = sum(max(stop for _, stop in held) - 1 for held in ranges.values())
    schema = Schema(fields, provisional=not counters.total_steps)
    # Without a budget, so that a guess at it erases nothing.
    catalog = Catalog(StoredSettings(), schema, counters)
    manifest = dataclasses.replace(
        manifest_of(catalog, original_name(directory.name), secrets.token_hex(16)),
        generation=generation,
        journal=Journal(files, directory / "journal", Position()).first_position(),
        live=[[0, counters.next_serial]],
        trimmed=[[serial, min(held)[0]] for serial, held in ranges.items() if min(held)[0]],
        damage=[damage_report(COPIES[0], "it was rebuilt from the segments"), *lost],
        segments=entries,
    )
    stage_manifest(files, directory, manifest)
    publish_manifest(files, directory)
