"""Chooses which rows a checkpoint writes into which new segments, and what it compresses there."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Collection, Iterator

import numpy as np

from replaysvc.engine.state.catalog import Catalog
from replaysvc.engine.state.episodes import EpisodeTable
from replaysvc.storage.row_source import RowSource
from replaysvc.storage.segment import Segment
from replaysvc_core.arrays import Array
from replaysvc_core.codecs import CODECS, DEFAULT_CODEC
from replaysvc_core.fields import Field
from replaysvc_core.ranges import groups, spread
from replaysvc_core.sampling.episodes import Ranges

_SEGMENT_ROWS = 1 << 18
_SEGMENT_RAW_BYTES = 128 << 20
# Unsealed small fields are in the server's memory, uncompressed.
_SEGMENT_SMALL_BYTES = 24 << 20
# Under a small budget, segments still hold this much, or sealing would be all that is done.
_SMALLEST_ROWS = 4096
_SMALLEST_RAW_BYTES = 1 << 20
_SEGMENTS_PER_BUDGET = 8
# At its fullest the disk has 11 segments' worth more than is held: three in the journal, the same
# being sealed, four being rewritten, and one that is partly erased.
_SEGMENTS_PER_BYTE_BUDGET = 48
# Erased rows may take this share of the live bytes, apart from those in one segment.
_DEAD_SHARE = 0.1
# In segments' worth of rows: the most that one checkpoint reads back, so that writers get a turn.
_REWRITE_LIMIT = 4
# Compressed small fields must be decoded into memory. A dataset may have this much of them.
_DECODED_BYTES = 64 << 20
_TRIAL_BYTES = 1 << 16
_REQUEST_BYTES = 16 << 20


class Effort(enum.Enum):
    """How much compaction a checkpoint does.

    The share of erased rows past which any segment is worth rewriting.
    """

    BUSY = 1.0
    IDLE = 0.25
    CLOSING = 0.0


@dataclasses.dataclass
class Choice:
    """What a checkpoint will do: the new segments' pieces, and the old segments to keep."""

    new: list[Ranges]
    kept: list[Segment]
    # Whether another checkpoint would find more to rewrite.
    unfinished: bool


def segment_rows(catalog: Catalog) -> int:
    """How many rows a segment should hold."""
    settings, row_bytes = catalog.settings, _row_bytes(catalog)
    rows = _SEGMENT_ROWS
    if settings.max_steps:
        rows = min(rows, settings.max_steps // _SEGMENTS_PER_BUDGET)
    if settings.max_bytes:
        stored = max(1, catalog.stored_bytes // held) if (held := catalog.rows) else row_bytes
        rows = min(rows, settings.max_bytes // _SEGMENTS_PER_BYTE_BUDGET // stored)
    smallest = min(_SMALLEST_ROWS, _SMALLEST_RAW_BYTES // row_bytes)
    largest = min(_SEGMENT_RAW_BYTES // row_bytes, _SEGMENT_SMALL_BYTES // catalog.small_row_bytes)
    return max(1, min(max(rows, smallest), largest))


def request_bytes(catalog: Catalog) -> int:
    """How much a writer with a backlog should send at once: no more than a segment holds."""
    return min(_REQUEST_BYTES, segment_rows(catalog) * _row_bytes(catalog))


def _row_bytes(catalog: Catalog) -> int:
    """What a row takes in memory. Where values vary in size, only the rows held can tell."""
    if catalog.is_plain:
        return catalog.row_bytes
    return max(catalog.packed_row_bytes, catalog.sources.nbytes // max(1, catalog.rows))


def choose(
    catalog: Catalog,
    segments: list[Segment],
    effort: Effort,
    suspect: set[str],
    free: float,
    rewrites: int | None = None,
) -> Choice:
    """Every unsealed row, and the sealed ones that are better off elsewhere.

    Rows of running episodes are sealed too, as pieces, so that the whole journal can go. When the
    disk is nearly full, `rewrites` is the most segments to rewrite, and only to free space.
    `free` is the disk space that is left.
    """
    table, placement, target = catalog.table, catalog.placement, segment_rows(catalog)
    live = {segment: catalog.sources.live_rows(segment) for segment in segments}
    unsealed, allowance = placement.unsealed(), _REWRITE_LIMIT * target
    # Large fields are read in chunks, which short pieces would waste.
    joins = any(field.storage == "chunks" for field in catalog.schema.fixed.values())
    joined, unfinished = unsealed.take(slice(0)), False
    if joins and rewrites is None:
        joined, unfinished = _to_join(table, target, allowance - target)
        found = placement.find(joined)
        moved = np.bincount(found.source, found.rows)
        for index in moved.nonzero()[0].tolist():
            if (source := catalog.sources.objects[index]) in live:
                live[source] -= int(moved[index])
                allowance -= int(moved[index])

    live = {segment: rows for segment, rows in live.items() if rows}
    moving = {segment for segment in live if segment.entry.name in suspect}
    allowance, wanted = max(allowance, target), list(_wasteful(live, effort))
    if rewrites is None:
        wanted += _tiny(live, int(unsealed.rows.sum()), target)
        wanted += to_unpack(catalog, live, free) if effort is not Effort.CLOSING else ()
    for count, segment in enumerate(dict.fromkeys(wanted)):
        if allowance <= 0 or count == rewrites:
            unfinished = rewrites != 0
            break
        moving.add(segment)
        allowance -= live[segment]

    ranges = Ranges.union(unsealed, joined, placement.held_in(moving))
    # Pieces that will be joined later get segments of their own, which then go as a whole.
    whole = (ranges.rows == table.held(ranges.slots).rows) & ~table.running[ranges.slots] & joins
    new = [*_pack(ranges.take(whole), target), *_pack(ranges.take(~whole), target)]
    return Choice(new, [segment for segment in live if segment not in moving], unfinished)


def to_unpack(catalog: Catalog, segments: Collection[Segment], free: float) -> list[Segment]:
    """The segments to rewrite because too many small fields are compressed.

    None is if that might fill the disk, or under a byte budget, where rows that grew would push
    others out.
    """
    decoded = sum(segment.decoded_bytes for segment in segments)
    if not 1.5 * _DECODED_BYTES < decoded < free / 2 or catalog.settings.max_bytes:
        return []
    chosen = [segment for segment in segments if segment.decoded_bytes]
    return sorted(chosen, key=lambda segment: segment.decoded_bytes, reverse=True)


class Compression:
    """Decides which small fields of a checkpoint's segments stay raw, and so can be mapped.

    One is compressed only if that halves it, and only while the dataset has few such.
    """

    def __init__(self, catalog: Catalog, kept: list[Segment]) -> None:
        self._has_byte_budget = bool(catalog.settings.max_bytes)
        self._allowance = _DECODED_BYTES - sum(segment.decoded_bytes for segment in kept)

    def stays_raw(
        self, name: str, field: Field, column: Array, sources: dict[RowSource, int]
    ) -> bool:
        if self._has_byte_budget:
            # Rewriting must not make rows larger, or it would erase others.
            segments = [(s, count) for s, count in sources.items() if isinstance(s, Segment)]
            if 2 * sum(count for s, count in segments if name in s.compressed) > len(column):
                return False
        if field.codec != DEFAULT_CODEC:
            return False
        trial = column[-max(1, _TRIAL_BYTES // field.row_bytes) :]
        if column.nbytes > self._allowance:
            return True
        if 2 * len(CODECS[field.codec].compress(trial, sealed=False)) > trial.nbytes:
            return True
        self._allowance -= column.nbytes
        return False


def _to_join(table: EpisodeTable, target: int, allowance: int) -> tuple[Ranges, bool]:
    """Ended episodes that lie in pieces and are to be written whole, and whether more wait."""
    used = slice(table.count)
    scattered = (table.parts[used] > 1) & (table.sealed[used] > 0) & (table.first[used] == 0)
    (slots,) = (scattered & ~table.running[used] & (table.stop[used] <= 2 * target)).nonzero()
    now = table.sealed[slots].cumsum() - table.sealed[slots] < allowance
    return table.held(slots[now]), not now.all()


def _wasteful(live: dict[Segment, int], effort: Effort) -> Iterator[Segment]:
    share = {
        segment: 1 - rows / segment.rows for segment, rows in live.items() if rows < segment.rows
    }
    dead = {segment: segment.nbytes * share[segment] for segment in share}
    # The segment at the front of the queue is about to go by itself.
    front = max(share, key=dead.__getitem__, default=None)
    waste = sum(dead[segment] for segment in share if segment is not front)
    allowed = _DEAD_SHARE * (sum(segment.nbytes for segment in live) - sum(dead.values()))
    for segment in sorted(share, key=share.__getitem__, reverse=True):
        if share[segment] > effort.value or (waste > allowed and segment is not front):
            waste -= 0 if segment is front else dead[segment]
            yield segment


def _tiny(live: dict[Segment, int], rows: int, target: int) -> Iterator[Segment]:
    """Small segments join those of their own size, so each row is rewritten only a few times."""
    small = [segment for segment in live if segment.rows < target // 2]
    for segment in sorted(small, key=live.__getitem__):
        if live[segment] > 2 * rows:
            return
        rows += live[segment]
        yield segment


def _pack(ranges: Ranges, target: int) -> list[Ranges]:
    """The ranges in order, in segments of even size. One that is very long is cut into pieces."""
    longest = 2 * target
    counts = -(-ranges.rows // longest)
    first = ranges.first.repeat(counts) + spread(np.zeros_like(counts), counts) * longest
    stop = np.minimum(first + longest, ranges.stop.repeat(counts))
    pieces = Ranges(ranges.slots.repeat(counts), first, stop)
    before, total = pieces.rows.cumsum() - pieces.rows, int(ranges.rows.sum())
    number = before * max(1, round(total / target)) // max(1, total)
    return [pieces.take(members) for members in groups(number)]
