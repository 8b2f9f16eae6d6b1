"""Builds a catalog's episodes and placement from its segments' `meta/` arrays.

No row is read, except in a segment that has been reported damaged.
"""

from __future__ import annotations

import time
from pathlib import Path

import numpy as np

from replaysvc.engine.state.catalog import Catalog
from replaysvc.engine.upkeep.damage import LostSegment
from replaysvc.engine.upkeep.encoding import read_ids, read_pieces, read_tags, table_columns
from replaysvc.storage.files import Files
from replaysvc.storage.manifest import Manifest
from replaysvc.storage.records import damage_report
from replaysvc.storage.row_source import Damaged, RowSource
from replaysvc.storage.segment import Segment
from replaysvc_core.arrays import Array, Columns
from replaysvc_core.codecs import BadChunk
from replaysvc_core.ranges import distinct, heads, spread, tails
from replaysvc_core.sampling.episodes import KEY_BITS, Ranges
from replaysvc_core.tags import Tags


def load_segments(
    files: Files, directory: Path, manifest: Manifest, catalog: Catalog
) -> tuple[list[Segment], list[Damaged]]:
    """The segments that could be opened, and the damage whose episodes must be set aside."""
    summaries, segments, pieces = _Summaries(manifest), [], []
    # Newest first, because an episode's newest entry has its current summary.
    for entry in reversed(manifest.segments):
        try:
            segment = Segment(files, directory / "segments", entry)
            meta = segment.read_meta()
        except BadChunk as error:
            catalog.report(damage_report(f"segments/{entry.name}", f"{error}; its rows are lost"))
            continue
        live = summaries.add(meta, segment.log_names)
        segments.append(segment)
        pieces.append([column[live] for column in read_pieces(meta)])
    segments.reverse()
    if not segments:
        return [], []
    summaries.load_into(catalog)
    lost = LostSegment(catalog.rows + 1)
    _place(catalog, [lost, *segments], pieces[::-1])
    damaged, suspect = [], {report["file"] for report in manifest.damage}
    for segment in segments[::-1]:
        if names := segment.incomplete():
            damaged.append(Damaged(segment, f"field {names[0]!r} is cut off or corrupt"))
        elif f"segments/{segment.entry.name}" in suspect and not segment.verify().all():
            damaged.append(Damaged(segment, "some of its rows cannot be read"))
    if catalog.sources.live_rows(lost):
        damaged.append(Damaged(lost, "some of their rows were in a segment that is lost"))
    return segments, damaged


class _Summaries:
    """Collects the first summary that it is given of each episode that a manifest holds."""

    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._bounds = np.array(manifest.live, np.int64).ravel()
        sizes = self._bounds[1::2] - self._bounds[::2]
        # A held episode's rank among them all is its serial plus its range's shift.
        self._shifts = sizes.cumsum() - sizes - self._bounds[::2]
        self._seen = np.zeros(sizes.sum(), bool)
        self._ids: list[str] = []
        self._tags: list[Tags | None] = []
        self._columns: list[Columns] = []
        self._logs: list[Columns] = []

    def add(self, meta: Columns, log_names: list[str]) -> Array:
        """Returns the numbers of the entries whose episodes are held."""
        serials = meta["counts"][:, 0]
        places = self._bounds.searchsorted(serials, "right")
        (live,) = (places % 2).nonzero()
        ranks = serials[live] + self._shifts[places[live] // 2]
        unseen = ~self._seen[ranks]
        new = live[unseen][np.unique(ranks[unseen], return_index=True)[1]]
        self._seen[ranks] = True
        meta = {name: column[new] for name, column in meta.items()}
        self._ids += read_ids(meta)
        self._tags += read_tags(meta)
        self._columns.append(table_columns(meta))
        self._logs.append({name: meta["logs"][:, at] for at, name in enumerate(log_names)})
        return live

    def load_into(self, catalog: Catalog) -> None:
        table, parts = catalog.table, self._columns
        columns = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        order = columns["serial"].argsort(kind="stable")
        serials = columns["serial"][order]
        trimmed, first_rows = np.array(self._manifest.trimmed, np.int64).reshape(-1, 2).T
        first, known = np.zeros(len(order), np.int64), np.isin(trimmed, serials)
        first[serials.searchsorted(trimmed[known])] = first_rows[known]
        # With its newest piece lost, all that is known of an episode may be rows trimmed long ago.
        held = first < columns["stop"][order]
        order = order[held]
        columns = {name: column[order] for name, column in columns.items()}
        columns["first"], columns["running"] = (
            first[held],
            np.isin(serials[held], self._manifest.running),
        )
        # Anyone who was writing gets the whole idle timeout to come back.
        columns["heard"] = np.full(len(order), time.monotonic())
        blank = [np.zeros(len(part["serial"])) for part in parts]
        logs = {
            name: np.concatenate(
                [sums.get(name, b) for sums, b in zip(self._logs, blank, strict=True)]
            )[order]
            for name in {name: None for sums in self._logs for name in sums}
        }
        listed = order.tolist()
        table.load(
            [self._ids[at] for at in listed], [self._tags[at] for at in listed], columns, logs
        )
        catalog.loaded()


def _place(catalog: Catalog, sources: list[RowSource], pieces: list[list[Array]]) -> None:
    """`pieces` are those of each source but the first, which gets the rows that they lack."""
    table = catalog.table
    source = np.arange(1, len(sources), dtype=np.int32).repeat(
        [len(columns[0]) for columns in pieces]
    )
    serials, first, stop, start = map(np.concatenate, zip(*pieces, strict=True))
    pieces.clear()
    held, ranges = table.clip(serials, first, stop)
    source, base = source[held], (start - first)[held]
    del serials, first, stop, start
    order = (ranges.slots << KEY_BITS | ranges.first).argsort(kind="stable")
    parts = ranges.take(order)
    overlap = (parts.first[1:] < parts.stop[:-1]) & ~heads(parts.slots)[1:]
    if overlap.any() or parts.rows.sum() != catalog.rows:
        # A rewritten episode may have left older copies behind, or a segment may be lost.
        everything = table.held(np.arange(table.count))
        parts, order = _overlay(Ranges(*map(np.concatenate, zip(everything, ranges, strict=True))))
        source = np.concatenate([np.zeros(table.count, np.int32), source])
        base = np.concatenate([-everything.first, base])
    del ranges
    indices = catalog.sources.add_used(sources, source[order])
    catalog.placement.append(parts, indices, base[order] + parts.first)


def _overlay(layers: Ranges) -> tuple[Ranges, Array]:
    """The rows of these ranges in order, each from the last range that has it, and its number."""
    low, high = (layers.slots << KEY_BITS | row for row in (layers.first, layers.stop))
    edges = distinct(np.concatenate([low, high]))
    low, high = edges.searchsorted(low), edges.searchsorted(high)
    # For the rows from each edge to the next.
    winner = np.full(len(edges), -1)
    np.maximum.at(winner, spread(low, high - low), np.arange(len(low)).repeat(high - low))
    starts, stops = ((ends(winner) & (winner >= 0)).nonzero()[0] for ends in (heads, tails))
    slots, first = np.divmod(edges[starts], 1 << KEY_BITS)
    return Ranges(slots, first, first + edges[stops + 1] - edges[starts]), winner[starts]
