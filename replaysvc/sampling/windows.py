"""Windows that are served in turn instead of drawn: fresh ones, and those of an ordered pass.

Whoever reads them keeps its own place, so a repeated request or a restart serves none twice.
"""

import numpy as np

from replaysvc.sampling.episodes import EpisodeColumns, arrival
from replaysvc.sampling.pool import Pool
from replaysvc_client._core.arrays import Array
from replaysvc_client._core.batches import Cursor
from replaysvc_client._core.ranges import spread
from replaysvc_client._core.update import ROW_BITS, ROW_MASK

# Of more fresh windows than this, the oldest are passed over.
QUEUE_WINDOWS = 1024


def cursor_at_end(episodes: EpisodeColumns, next_serial: int) -> Cursor:
    slots = np.flatnonzero(episodes.running)
    return Cursor(next_serial, (episodes.serial[slots] << ROW_BITS | episodes.stop[slots]).tolist())


def fresh_windows(
    pool: Pool, cursor: Cursor, next_serial: int, length: int, most: int
) -> tuple[Array, Array, Cursor]:
    """The episodes and first rows of up to `most` windows, oldest first, and the cursor after."""
    episodes = pool.episodes
    slots, rows = _unserved(episodes, cursor)
    left = (episodes.stop[slots] - rows) * (pool.starts(slots) > 0)
    # An ended episode's last window may be short, unless windows must lie within episodes.
    short = ~episodes.running[slots] & (pool.window is None)
    counts = (left + short * (length - 1)) // length
    bound = max(QUEUE_WINDOWS, most)
    passed = np.maximum(counts - bound, 0)
    owners, numbers = (
        np.repeat(np.arange(len(slots)), counts - passed),
        spread(passed, counts - passed),
    )
    starts = rows[owners] + numbers * length
    ends = np.minimum(starts + length, episodes.stop[slots[owners]])
    order = arrival(episodes, slots[owners], ends - 1).argsort(kind="stable")
    dropped = max(0, len(order) - bound)
    served = order[dropped : dropped + most]
    passed += np.bincount(owners[order[: dropped + most]], minlength=len(slots))
    more = episodes.running[slots] | (passed < counts)
    steps = episodes.serial[slots] << ROW_BITS | rows + passed * length
    return slots[owners[served]], starts[served], Cursor(next_serial, steps[more].tolist())


def next_windows(
    pool: Pool, step: int, end_serial: int, length: int, most: int
) -> tuple[Array, Array, int | None]:
    """Up to `most` windows from this step id on, and the id after them; None at the end."""
    episodes = pool.episodes
    serials = episodes.serial[: episodes.count]
    low, high = serials.searchsorted([step >> ROW_BITS, end_serial]).tolist()
    slots = low + np.flatnonzero(pool.rows(slice(low, high)))[: most + 2]
    rows = episodes.first[slots]
    rows = np.maximum(rows, (step & ROW_MASK) * (serials[slots] == step >> ROW_BITS))
    counts = np.clip(-((rows - episodes.stop[slots]) // length), 0, most + 1)
    counts[counts.cumsum() - counts > most] = 0
    owners = np.repeat(slots, counts)
    starts = np.repeat(rows, counts) + spread(np.zeros_like(counts), counts) * length
    after = int(serials[owners[most]] << ROW_BITS | starts[most]) if len(owners) > most else None
    return owners[:most], starts[:most], after


def _unserved(episodes: EpisodeColumns, cursor: Cursor) -> tuple[Array, Array]:
    """The episodes that may have fresh rows, and the first such row of each."""
    serials, steps = episodes.serial[: episodes.count], np.array(cursor.steps, np.int64)
    new = int(serials.searchsorted(cursor.serial))
    slots = serials.searchsorted(steps >> ROW_BITS)
    steps, slots = steps[slots < new], slots[slots < new]
    known = serials[slots] == steps >> ROW_BITS
    slots, once = np.unique(slots[known], return_index=True)
    steps = steps[known][once]
    slots = np.concatenate([slots, np.arange(new, episodes.count)])
    rows = np.concatenate([steps & ROW_MASK, np.zeros(episodes.count - new, np.int64)])
    return slots, np.clip(rows, episodes.first[slots], episodes.stop[slots])
