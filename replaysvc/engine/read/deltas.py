"""What a learner's mirror lacks of a dataset. The store keeps nothing for any mirror."""

from collections.abc import Callable

import numpy as np

from replaysvc.engine.read.located import LocatedRows
from replaysvc.engine.state.catalog import Catalog
from replaysvc.engine.state.episodes import EpisodeTable
from replaysvc_core.arrays import Array
from replaysvc_core.batches import BatchReply, Cursor, Delta, Position
from replaysvc_core.fields import Field
from replaysvc_core.ranges import distinct, spread
from replaysvc_core.requests import Follow
from replaysvc_core.sampling.cells import small_names
from replaysvc_core.sampling.episodes import Ranges, filter_of, maybe_changed
from replaysvc_core.sampling.mirror import COLUMNS, TIMES, mirror_bytes, mirrored_row_bytes
from replaysvc_core.sampling.planner import uses_priorities
from replaysvc_core.sampling.selectors import BLOCK_BITS
from replaysvc_core.update import ROW_BITS, ROW_MASK

DELTA_BYTES = 8 << 20


def can_follow(catalog: Catalog, request: Follow, fields: dict[str, Field]) -> bool:
    """A mirror has no rows where learners share what changes at every batch."""
    size = mirror_bytes(fields, catalog.rows, catalog.table.count, catalog.running)
    return request.max_bytes is None or not (
        uses_priorities(request.options)
        or any(
            f.mutable or (f.storage == "memory" and not f.kind.is_fixed) for f in fields.values()
        )
        or size > request.max_bytes
    )


def plan_delta(
    catalog: Catalog,
    request: Follow,
    fields: dict[str, Field],
    empty_reply: BatchReply,
    max_batch_bytes: int,
    is_part: bool,
) -> Callable[[], Delta]:
    """Call it under the catalog's lock, and what it returns outside. That may raise Damaged."""
    table, epoch = catalog.table, f"{empty_reply.epoch}/{catalog.schema_changes}"
    known = request.position if request.position and request.position.epoch == epoch else None
    seen, lists_all = known.changes if known else -1, not known or known.layout != table.layout
    slots = table.live() if lists_all else maybe_changed(table.page_changes, table.count, seen)
    slots = slots if lists_all else slots[table.touched[slots] > seen]
    episodes = {name: getattr(table, name)[slots] for name in COLUMNS + TIMES * is_part}
    wanted = filter_of(request.options)
    episodes["passes"] = table.named(wanted.named)[slots] if wanted else np.ones(len(slots), bool)

    most = max(1, min(DELTA_BYTES, max_batch_bytes) // mirrored_row_bytes(fields))
    cursor = rewound(table, known.cursor, slots, seen) if known else Cursor.start()
    new, cursor, is_complete = new_rows(catalog, cursor, most)
    where = request.options.where
    true = table.passing(where, table.held(slots)) if where else new.take(slice(0))
    large = [name for name, field in fields.items() if field.storage == "chunks"]
    has_moved = (table.moved[slots] > seen) & (table.first[slots] < table.stop[slots])
    moved = table.held(slots[has_moved & bool(large and known)])
    values = LocatedRows.of(catalog, new, small_names(fields))
    both = LocatedRows.of(catalog, Ranges(*map(np.concatenate, zip(new, moved, strict=True))), ())
    weighed = new.take(slice(0))
    if uses_priorities(request.options):
        weighed = Ranges(*map(np.concatenate, zip(new, _updated(catalog, known), strict=True)))
    positions = spread(table.base[weighed.slots] + weighed.first, weighed.rows)
    delta = Delta(
        Position(epoch, table.layout, table.changes, catalog.priorities.updates, cursor),
        is_complete,
        None if known else (catalog.schema, fields),
        episodes,
        lists_all,
        _by_serial(table, new),
        {},
        _by_serial(table, moved),
        {},
        _by_serial(table, weighed),
        catalog.priorities.at(positions),
        where,
        _by_serial(table, true),
        catalog.max_steps,
        max_batch_bytes,
        empty_reply,
    )

    def read() -> Delta:
        delta.values = values.small()
        delta.copies = {name: both.chunk_copies(name) for name in large}
        return delta

    return read


def _updated(catalog: Catalog, known: Position | None) -> Ranges:
    """Rows among which are all whose priorities have been set since a position."""
    table, priorities = catalog.table, catalog.priorities
    if not known or known.updates == priorities.updates:
        return table.held(np.zeros(0, np.int64))
    blocks = priorities.blocks_updated_since(known.updates)
    if not blocks or known.layout != table.layout:
        return table.held(table.live())
    keys = distinct(np.concatenate(blocks))
    first = (keys & ROW_MASK) << BLOCK_BITS
    return table.clip(table.serial[keys >> ROW_BITS], first, first + (1 << BLOCK_BITS))[1]


def rewound(table: EpisodeTable, cursor: Cursor, slots: Array, seen: int) -> Cursor:
    """The cursor for which all rows are fresh of those episodes that were revised since `seen`."""
    slots = slots[table.revised[slots] > seen]
    return Cursor(cursor.serial, np.concatenate([table.serial[slots] << ROW_BITS, cursor.steps]))


def new_rows(catalog: Catalog, cursor: Cursor, most: int) -> tuple[Ranges, Cursor, bool]:
    """Up to `most` of the rows from a cursor on, the cursor after them, and whether that is all."""
    table = catalog.table
    slots, first = catalog.unserved([cursor])
    first = np.clip(first, table.first[slots], table.stop[slots])
    left = table.stop[slots] - first
    before = left.cumsum() - left
    stop = first + np.clip(most - before, 0, left)
    # The episodes after these are new to the mirror, and get no rows this time.
    count = int(np.count_nonzero((before < most) | (table.serial[slots] < cursor.serial)))
    serial = table.serial.item(slots[count]) if count < len(slots) else catalog.counters.next_serial
    waiting = (table.running[slots] | (stop < table.stop[slots]))[:count]
    steps = (table.serial[slots] << ROW_BITS | stop)[:count][waiting]
    return (
        Ranges(slots, first, stop).take(first < stop),
        Cursor(serial, steps),
        left.sum().item() <= most,
    )


def _by_serial(table: EpisodeTable, ranges: Ranges) -> Array:
    return np.stack([table.serial[ranges.slots], ranges.first, ranges.stop])
