"""Chooses which rows a checkpoint writes into which new segments."""

import collections
import dataclasses
import enum
from collections.abc import Iterator

from replaysvc.engine.state.catalog import Catalog
from replaysvc.engine.state.placement import Part
from replaysvc.storage.row_source import Block
from replaysvc.storage.segment import Segment

_SEGMENT_ROWS = 65_536
_SEGMENT_RAW_BYTES = 128 << 20
# Under a small budget, segments still hold this much, or sealing would be all that is done.
_SMALLEST_ROWS = 4096
_SMALLEST_RAW_BYTES = 1 << 20
_SEGMENTS_PER_BUDGET = 8
# Erased rows may take this share of the live bytes, apart from those in one segment.
_DEAD_SHARE = 0.1
# In segments' worth of rows: the most that one checkpoint reads back, so that writers get a turn.
_REWRITE_LIMIT = 4


class Effort(enum.Enum):
    """How much compaction a checkpoint does.

    The share of erased rows past which any segment is worth rewriting.
    """

    BUSY = 1.0
    IDLE = 0.25
    CLOSING = 0.0


@dataclasses.dataclass
class Piece:
    """Consecutive rows of one episode, and where they are now."""

    slot: int
    parts: list[Part]

    @property
    def first(self) -> int:
        return self.parts[0].first

    @property
    def stop(self) -> int:
        return self.parts[-1].stop


@dataclasses.dataclass
class Choice:
    """What a checkpoint will do: the new segments' pieces, and the old segments to keep."""

    new: list[list[Piece]]
    kept: list[Segment]
    # Whether another checkpoint would find more to rewrite.
    unfinished: bool


def segment_rows(catalog: Catalog) -> int:
    """How many rows a segment should hold."""
    settings, row_bytes = catalog.settings, catalog.row_bytes
    rows = _SEGMENT_ROWS
    if settings.max_steps:
        rows = min(rows, settings.max_steps // _SEGMENTS_PER_BUDGET)
    if settings.max_bytes:
        stored = max(1, catalog.stored_bytes // catalog.rows) if catalog.rows else row_bytes
        rows = min(rows, settings.max_bytes // _SEGMENTS_PER_BUDGET // stored)
    smallest = min(_SMALLEST_ROWS, _SMALLEST_RAW_BYTES // row_bytes)
    return max(1, min(max(rows, smallest), _SEGMENT_RAW_BYTES // row_bytes))


def choose(
    catalog: Catalog,
    segments: list[Segment],
    effort: Effort,
    suspect: set[str],
    rewrites: int | None = None,
) -> Choice:
    """Every unsealed row, and the sealed ones that are better off elsewhere.

    Rows of running episodes are sealed too, as pieces in segments of their own, so that the
    whole journal can go. Once such an episode has ended it is written again, whole.

    When the disk is nearly full, `rewrites` is the most segments to rewrite, and only to free
    space.
    """
    table, placement, target = catalog.table, catalog.placement, segment_rows(catalog)
    allowance, unfinished = _REWRITE_LIMIT * target, False
    live = collections.Counter(placement.live)
    joined = set()
    for episode, parts in placement.scattered.items():
        slot = table.slots[episode]
        if table.running[slot] or table.first[slot] or table.stop[slot] > 2 * target:
            continue
        sealed = [part for part in parts if isinstance(part.source, Segment)]
        if sealed and rewrites is not None:
            continue
        if sealed and allowance <= 0:
            unfinished = True
            continue
        joined.add(slot)
        for part in sealed:
            live[part.source.number] -= part.stop - part.first
            allowance -= part.stop - part.first
    moving = {number for number, source in placement.sources.items() if isinstance(source, Block)}
    unsealed = sum(live[number] for number in moving)
    held = [segment for segment in segments if live[segment.number]]
    moving |= {segment.number for segment in held if segment.entry.name in suspect}
    allowance = max(allowance, target)
    tiny = _tiny(held, live, unsealed, target) if rewrites is None else ()
    for count, segment in enumerate((*_wasteful(held, live, effort), *tiny)):
        if allowance <= 0 or count == rewrites:
            unfinished = rewrites != 0
            break
        moving.add(segment.number)
        allowance -= live[segment.number]
    whole: list[Piece] = []
    pieces: list[Piece] = []
    for slot in sorted(joined.union(placement.slots_in(moving))):
        parts = placement.all_parts(slot)
        chosen = [part for part in parts if slot in joined or part.source.number in moving]
        if len(chosen) == len(parts) and not table.running[slot]:
            whole += _pieces(slot, chosen, 2 * target)
        else:
            pieces += _pieces(slot, chosen, 2 * target)
    kept = [segment for segment in held if segment.number not in moving]
    return Choice([*_pack(whole, target), *_pack(pieces, target)], kept, unfinished)


def _wasteful(held: list[Segment], live: dict[int, int], effort: Effort) -> Iterator[Segment]:
    share = {segment: 1 - live[segment.number] / segment.rows for segment in held}
    dead = {segment: segment.nbytes * share[segment] for segment in held}
    # The segment at the front of the queue is about to go by itself.
    front = max(held, key=dead.__getitem__, default=None)
    waste = sum(dead[segment] for segment in held if segment is not front)
    allowed = _DEAD_SHARE * sum(segment.nbytes - dead[segment] for segment in held)
    for segment in sorted(held, key=share.__getitem__, reverse=True):
        if share[segment] > effort.value or (waste > allowed and segment is not front):
            waste -= 0 if segment is front else dead[segment]
            yield segment


def _tiny(held: list[Segment], live: dict[int, int], rows: int, target: int) -> Iterator[Segment]:
    """Small segments join those of their own size, so each row is rewritten only a few times."""
    small = [segment for segment in held if segment.rows < target // 2]
    for segment in sorted(small, key=lambda segment: live[segment.number]):
        if live[segment.number] > 2 * rows:
            return
        rows += live[segment.number]
        yield segment


def _pieces(slot: int, parts: list[Part], longest: int) -> list[Piece]:
    """Neighbouring parts as pieces of at most `longest` rows."""
    pieces: list[Piece] = []
    for part in parts:
        first = part.first
        while first < part.stop:
            last = pieces[-1] if pieces else None
            if last and last.stop == first and first - last.first < longest:
                last.parts.append(part.clip(first, last.first + longest))
            else:
                pieces.append(Piece(slot, [part.clip(first, first + longest)]))
            first = pieces[-1].stop
    return pieces


def _pack(pieces: list[Piece], target: int) -> list[list[Piece]]:
    """Pieces in order, in segments of even size."""
    total = sum(piece.stop - piece.first for piece in pieces)
    size = total / max(1, round(total / target))
    segments: list[list[Piece]] = []
    rows = size
    for piece in pieces:
        if rows >= size:
            segments.append([])
            rows = 0
        segments[-1].append(piece)
        rows += piece.stop - piece.first
    return segments
