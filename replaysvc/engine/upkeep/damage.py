"""What happens to episodes whose stored rows fail a checksum.

They leave the dataset, so that no batch is ever wrong. Whatever can still be read of them is
saved under `damaged/` as .npz files, which `replaysvc import` takes.
"""

import functools
import logging
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from replaysvc.engine.state.catalog import Catalog, Orphan
from replaysvc.storage.files import Files
from replaysvc.storage.records import SetAside, damage_report
from replaysvc.storage.row_source import Damaged, RowSource
from replaysvc.storage.segment import Segment
from replaysvc_core.arrays import Array, Columns
from replaysvc_core.npz import write_npz
from replaysvc_core.ranges import distinct

log = logging.getLogger("replaysvc")

_SALVAGE_BYTES = 64 << 20


class LostSegment(RowSource):
    """Stands in for a segment that is lost."""

    def __init__(self, rows: int) -> None:
        super().__init__(rows, 0, {})

    def verify(self) -> Array:
        return np.zeros(self.rows, bool)


def set_aside(
    files: Files,
    directory: Path,
    catalog: Catalog,
    damage: Damaged,
    read_rows: Callable[[str, int, int], Columns],
) -> SetAside:
    """Save what is readable, and return the record that takes the damaged episodes out."""
    table, source = catalog.table, damage.source
    verify = functools.cache(lambda source: source.verify())
    removals = []
    step = max(2, _SALVAGE_BYTES // catalog.row_bytes)
    for slot in distinct(catalog.placement.held_in([source]).slots).tolist():
        found = catalog.placement.find(table.held(np.array([slot])))
        parts = list(
            zip(catalog.sources.objects[found.source], found.start, found.rows, strict=True)
        )
        if all(
            verify(holder)[at : at + rows].all() for holder, at, rows in parts if holder is source
        ):
            continue
        episode, serial, first = table.ids[slot], table.serial.item(slot), table.first.item(slot)
        good = np.concatenate([verify(holder)[at : at + rows] for holder, at, rows in parts])
        # A running episode, or one in pieces, stays from after its last bad row. Others go whole.
        stays = len(parts) > 1 or table.running[slot]
        cut = int(np.flatnonzero(~good)[-1]) + 1 if stays else len(good)
        for low, high in _stretches(good[:cut]):
            for row in range(first + low, first + high, step):
                rows = read_rows(episode, row, min(row + step, first + high))
                _save(files, directory, f"{serial}-{row}", rows)
        removals.append((episode, serial, first + cut))
    file = f"segments/{source.entry.name}" if isinstance(source, Segment) else "segments"
    report = damage_report(file, str(damage), [episode for episode, _, _ in removals])
    return SetAside(removals, report)


def save_orphans(files: Files, directory: Path, catalog: Catalog, orphans: list[Orphan]) -> None:
    """Save journal rows that no longer join their episode, as long stretches."""
    stretch: list[Columns] = []
    name, expected = "", None
    for entry in sorted(orphans, key=lambda orphan: (orphan.serial, orphan.offset)):
        block, start, stop = entry.block, entry.start, entry.start + entry.rows
        rows = {key: column[start:stop] for key, column in (block.small | block.strings).items()}
        for key, field in catalog.schema.fixed.items():
            if key in block.strings:
                rows[key] = field.kind.unpack(field, rows[key])
            elif field.storage == "chunks" and key in block.chunk_rows:
                rows[key] = np.concatenate(list(block.read_rows(key, field, start, stop)))
        if stretch and (entry.serial, entry.offset, rows.keys()) != expected:
            _save(files, directory, name, _join(stretch))
            stretch = []
        if not stretch:
            name = f"{entry.serial}-{entry.offset}"
        stretch.append(rows)
        expected = entry.serial, entry.offset + entry.rows, rows.keys()
    if stretch:
        _save(files, directory, name, _join(stretch))


def _join(stretch: list[Columns]) -> Columns:
    return {name: np.concatenate([rows[name] for rows in stretch]) for name in stretch[0]}


def _stretches(good: Array) -> Iterator[list[int]]:
    yield from np.flatnonzero(np.diff(good, prepend=False, append=False)).reshape(-1, 2).tolist()


def _save(files: Files, directory: Path, name: str, rows: Columns) -> None:
    if files.read_only:
        return
    try:
        files.ensure_directory(directory / "damaged")
        files.write_file(directory / "damaged" / f"episode-{name}.npz", [write_npz(rows)])
        files.sync_path(directory / "damaged")
    except OSError as error:
        log.error("cannot save the readable rows of a damaged episode: %s", error)
