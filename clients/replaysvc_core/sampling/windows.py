"""The online queue: fresh windows, which are served in turn instead of drawn.

A stream keeps its own cursor, so a repeated request or a restart serves none twice.
"""

import numpy as np

from replaysvc_core.arrays import Array
from replaysvc_core.batches import Cursor
from replaysvc_core.errors import InvalidInput
from replaysvc_core.ranges import groups, heads, spread, tails
from replaysvc_core.sampling.chains import ChainPool, before
from replaysvc_core.sampling.draws import fractions
from replaysvc_core.sampling.episodes import EpisodeColumns, arrival, drawn_stop, pace
from replaysvc_core.sampling.pool import Pool
from replaysvc_core.update import ROW_BITS, ROW_MASK

# Of more fresh windows than this, or than two for each chain, the oldest are passed over.
QUEUE_WINDOWS = 1024


def cursor_at_end(episodes: EpisodeColumns, next_serial: int) -> Cursor:
    slots = np.flatnonzero(episodes.running)
    return Cursor(next_serial, (episodes.serial[slots] << ROW_BITS | episodes.stop[slots]))


def fresh_windows(
    pool: Pool, slots: Array, rows: Array, length: int, most: int
) -> tuple[Array, Array, Array]:
    """The episodes and first rows of up to `most` windows, oldest first, and the steps that wait.

    The fresh rows are laid end to end, chain by chain, and cut into windows there. Unless the pool
    follows chains, each episode is a chain by itself.
    """
    episodes, chained = pool.episodes, isinstance(pool, ChainPool)
    chain = _chains(pool, slots) if chained else np.arange(len(slots))
    order = chain.argsort(kind="stable")
    slots, chain = slots[order], heads(chain[order]).cumsum() - 1
    stops = drawn_stop(episodes, slots)
    rows = np.clip(rows[order], pool.first(slots), stops)
    usable = pool.rows(slots) if chained else pool.starts(slots)
    left = (stops - rows) * (usable > 0)
    ends = left.cumsum()
    low, high = (ends - left)[heads(chain)], ends[tails(chain)]
    running = episodes.running[slots[tails(chain)]]

    def locate(places: Array) -> tuple[Array, Array]:
        owners = ends.searchsorted(places, "right")
        return slots[owners], stops[owners] + places - ends[owners]

    # An ended episode's last window may be short, unless windows must be whole.
    counts = (high - low + (~running & (pool.window is None)) * (length - 1)) // length
    bound = max(QUEUE_WINDOWS, most, 2 * int(running.sum()))
    passed = np.maximum(counts - bound, 0)
    owners = np.arange(len(counts)).repeat(counts - passed)
    starts = low[owners] + spread(passed, counts - passed) * length
    lasts = np.minimum(starts + length, high[owners]) - 1
    dropped, arrived = max(0, len(lasts) - bound), arrival(episodes, *locate(lasts))
    if dropped:
        last_slots, last_rows = locate(lasts)
        # Each shard loses the same share, or the one whose uploads land first would starve.
        for own in groups(episodes.shards_of(last_slots)):
            later = _shuffled(
                episodes, arrived[own], owners[own], last_slots[own], last_rows[own], length
            )
            arrived[own[later.argsort(kind="stable")]] = (np.arange(len(own)) + 0.5) / len(own)
    order = arrived.argsort(kind="stable")
    passed += np.bincount(owners[order[: dropped + most]], minlength=len(counts))
    used = np.clip((low + passed * length)[chain] - (ends - left), 0, left)
    waiting = running | (passed < counts)
    if chained:
        # An ended chain may yet go on, so the newest keep the rows that are short of a window.
        (short,) = (~waiting & (low + passed * length < high)).nonzero()
        newest = episodes.last[slots[tails(chain)][short]].argsort(kind="stable")[-bound:]
        waiting[short[newest]] = True
    more = episodes.running[slots] | (waiting[chain] & (used < left))
    steps = (episodes.serial[slots] << ROW_BITS) + rows + used
    served = locate(starts[order[dropped : dropped + most]])
    return *served, steps[more]


def _shuffled(
    episodes: EpisodeColumns, arrived: Array, chain: Array, slots: Array, rows: Array, length: int
) -> Array:
    """Arrival times, each put off at random by less than the time that its window took to fill.

    Environments that step together always arrive in one order, so the same would always be dropped.
    """
    steps = (episodes.serial[slots] << ROW_BITS | rows).view(np.uint64)
    each_step, last = pace(episodes, slots), episodes.last[slots]
    # An environment's place in that order must count for nothing.
    later = arrived + np.minimum(last.max() - last, each_step)
    later += fractions(steps, b"online", 1)[:, 0] * each_step * length
    # Each chain's windows keep their order.
    offsets = chain * (later.max() + 1)
    return np.asarray(np.maximum.accumulate(later + offsets) - offsets)


def _chains(pool: Pool, slots: Array) -> Array:
    """For each of these slots, which rise, the position of the first among them in its chain."""
    walkers, previous = np.arange(len(slots)), before(pool.episodes, slots)
    found = np.minimum(slots.searchsorted(previous), walkers)
    joined = (slots[found] == previous) & (pool.rows(previous) > 0) & (pool.rows(slots) > 0)
    first = np.where(joined, found, walkers)
    while (first != first[first]).any():
        first = first[first]
    return first


def unserved(serials: Array, cursors: list[Cursor]) -> tuple[Array, Array]:
    """The places of those of one store's serials that may have fresh rows, and the first such."""
    if len(cursors) > 1:
        raise InvalidInput(f"this state is that of an online stream over {len(cursors)} shards")
    cursor, steps = cursors[0], cursors[0].steps
    new = int(serials.searchsorted(cursor.serial))
    slots = serials.searchsorted(steps >> ROW_BITS)
    steps, slots = steps[slots < new], slots[slots < new]
    known = serials[slots] == steps >> ROW_BITS
    order = slots[known].argsort(kind="stable")
    once = np.flatnonzero(known)[order[heads(slots[known][order])]]
    slots, steps = slots[once], steps[once]
    slots = np.concatenate([slots, np.arange(new, len(serials))])
    rows = np.concatenate([steps & ROW_MASK, np.zeros(len(serials) - new, np.int64)])
    return slots, rows
