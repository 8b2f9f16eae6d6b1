"""The laws for where a sequence starts: evenly, by priority, and by age."""

import abc
import math
from collections.abc import Callable
from typing import Protocol

import numpy as np

from replaysvc_core.arrays import Array
from replaysvc_core.ranges import distinct, grown, spread
from replaysvc_core.sampling.draws import choose, points_between
from replaysvc_core.sampling.episodes import (
    PAGE,
    PAGE_BITS,
    arrival,
    drawn_stop,
    maybe_changed,
    pace,
)
from replaysvc_core.sampling.groups import Groups
from replaysvc_core.sampling.pool import Pool
from replaysvc_core.update import ROW_BITS, ROW_MASK

BLOCK_BITS = 6
_BLOCK = np.arange(1 << BLOCK_BITS)
_GROUP = 128
_BLOCKS_AT_ONCE = 2048
# Without a half-life, the rows held span this many.
_HALF_LIVES_HELD = 10
_ROUNDED_FROM, _ROUNDED_BITS = 1 << 17, 9
# Exponents that round down to the same multiple of this share one selector. If they vary, its
# sums are kept at these Chebyshev nodes, and interpolated to about twelve digits.
EXPONENT_STEP = 1 / 32
_NODES = (1 + np.cos((np.arange(8) + 0.5) * np.pi / 8)) / 2


class PrioritySource(Protocol):
    """Where the priority selector reads priorities, and learns which have changed."""

    # The number of updates so far.
    updates: int

    def at(self, positions: Array) -> Array: ...

    def blocks_updated_since(self, updates: int) -> list[Array] | None:
        """Each as `slot << ROW_BITS | block`; None if that is no longer known."""


class Selector(abc.ABC):
    """A law for where a sequence starts: an episode by its weight, and then one of its rows."""

    def __init__(self, pool: Pool) -> None:
        self._pool, self.total = pool, 0.0
        # For each slot, the weight of its starts.
        self._masses = np.zeros(0)
        self._grouped: tuple[Groups, Array, int] | None = None

    @abc.abstractmethod
    def refresh(self) -> None:
        """The pool is fresh, and not empty."""

    @abc.abstractmethod
    def episodes(self, draws: Array) -> Array:
        """An episode for each row of numbers from [0, 1)."""

    @abc.abstractmethod
    def rows(self, slots: Array, draws: Array) -> Array:
        """A start in each episode, from the same numbers."""

    @abc.abstractmethod
    def weight(self, slots: Array, rows: Array) -> Array:
        """The chance of each of these starts, times `total`."""

    def groups(self) -> Groups:
        """The same weights, by the groups of a pool that has `balance`."""
        pool, masses = self._pool, grown(self._masses, len(self._pool.page_changes) * PAGE)
        assert pool.filter
        groups, old, seen = self._grouped or (Groups(pool.episodes, pool.filter.named), masses, -1)
        stale = pool.page_changes > seen
        stale[np.flatnonzero(masses != grown(old, len(masses))[: len(masses)]) >> PAGE_BITS] = True
        groups.refresh(stale, masses.__getitem__)
        self._grouped = groups, masses.copy() if stale.any() else old, pool.episodes.changes
        return groups


class Prioritised(Selector):
    """Draws starts in proportion to a power of their priority, from sums kept by block and by
    episode.
    """

    def __init__(
        self, pool: Pool, priorities: PrioritySource, exponent: float, anywhere_in: int | None
    ) -> None:
        """The drawn step starts its sequence, or lies anywhere in the first `anywhere_in` rows."""
        super().__init__(pool)
        self._priorities = priorities
        self._exponent, self._nodes = exponent, np.array([exponent])
        # What the sums at each node count for.
        self._shares = np.ones(1)
        self._length = anywhere_in
        self._layout = self._updates = -1

    def set_exponent(self, exponent: float) -> None:
        """To another within the same `EXPONENT_STEP`. Call `refresh` next."""
        if exponent == self._exponent:
            return
        if len(self._nodes) == 1:
            self._nodes, self._layout = (exponent // EXPONENT_STEP + _NODES) * EXPONENT_STEP, -1
        apart = self._nodes[:, None] - self._nodes + np.eye(len(_NODES))
        factors = np.where(np.eye(len(_NODES)), 1, (exponent - self._nodes) / apart)
        self._exponent, self._shares = exponent, factors.prod(axis=1)
        if self._layout == self._pool.episodes.layout:
            self._blocks[: self._top] = self._at_nodes[: self._top] @ self._shares
            self._sum_episodes(np.flatnonzero(self._limit > self._first))

    def refresh(self) -> None:
        episodes = self._pool.episodes
        updated = None
        if self._layout == episodes.layout:
            updated = self._priorities.blocks_updated_since(self._updates)
        if updated is None:
            updated = []
            self._reset()
        self._updates = self._priorities.updates
        blocks, slots = [*updated], []
        if self._seen != episodes.changes:
            if (changed := self._follow_episodes()) is None:
                self._layout = -1
                return self.refresh()
            blocks.append(changed[0])
            slots.append(changed[1])
        if blocks:
            keys = distinct(np.concatenate(blocks))
            self._sum_blocks(keys >> ROW_BITS, keys & ROW_MASK)
            self._sum_episodes(distinct(np.concatenate([keys >> ROW_BITS, *slots])))

    def episodes(self, draws: Array) -> Array:
        if self._pool.episodes.has_own_layout:
            return _choose_slots(self._groups, self._by_group(), draws[:, 0])
        groups = choose(self._groups, draws[:, 0])
        return np.asarray(groups * _GROUP + choose_in_rows(self._by_group()[groups], draws[:, 1]))

    def rows(self, slots: Array, draws: Array) -> Array:
        (low, counts), base = self._block_range(slots), self._base[slots]
        blocks = choose_in_ranges(self._blocks, base + low, counts, draws[:, 2]) - base
        rows = blocks << BLOCK_BITS
        rows += choose_in_rows(self._weights(slots, rows[:, None] + _BLOCK), draws[:, 3])
        if self._length:
            earliest, choices = self._starts_around(slots, rows[:, None])
            rows = earliest[:, 0] + (draws[:, 4] * choices[:, 0]).astype(np.int64)
        return np.asarray(rows)

    def weight(self, slots: Array, rows: Array) -> Array:
        steps = rows[:, None] + np.arange(self._length or 1)
        weights = self._weights(slots, steps)
        if self._length:
            weights /= np.maximum(1, self._starts_around(slots, steps)[1])
        return np.asarray(weights.sum(axis=1))

    def _starts_around(self, slots: Array, steps: Array) -> tuple[Array, Array]:
        """The earliest start whose sequence holds each step, and how many such there are."""
        first = self._first[slots][:, None]
        earliest = np.maximum(first, steps - ((self._length or 1) - 1))
        latest = np.minimum(steps, first + self._pool.span(slots)[:, None] - 1)
        return earliest, latest - earliest + 1

    def _reset(self) -> None:
        episodes = self._pool.episodes
        self._layout, self._seen = episodes.layout, -1
        # An episode's rows `first` to `limit - 1` can be drawn. The sum of its block b is at
        # `base + b` of `_blocks`, where it has space up to block `block_limit - 1`.
        self._first, self._limit, self._base, self._block_limit = np.zeros((4, 0), np.int64)
        self._masses, self._groups = np.zeros(0), np.zeros(0)
        rows = int((episodes.stop - episodes.first).sum())
        self._blocks, self._top = np.zeros(4 * ((rows >> BLOCK_BITS) + episodes.count) + 1024), 0
        self._at_nodes = np.zeros((len(self._blocks) * (len(self._nodes) > 1), len(self._nodes)))

    def _follow_episodes(self) -> tuple[Array, Array] | None:
        """The blocks and episodes that have gained or lost rows; None if space has run out."""
        episodes = self._pool.episodes
        groups = len(episodes.stop) // _GROUP + 1
        self._groups = grown(self._groups, groups)
        for name in ("_first", "_limit", "_base", "_block_limit", "_masses"):
            setattr(self, name, grown(getattr(self, name), groups * _GROUP))
        slots = maybe_changed(self._pool.page_changes, episodes.count, self._seen)
        first, starts = self._pool.first(slots), self._pool.span(slots)
        limit = (
            np.where(starts > 0, drawn_stop(episodes, slots), first)
            if self._length
            else first + starts
        )
        judged = (episodes.judged[slots] > self._seen) & bool(self._pool.where)
        differs = (first != self._first[slots]) | (limit != self._limit[slots]) | judged
        changed = slots[differs]
        # In a chain, an episode's starts may also shrink at their end, or grow at their beginning.
        old_limit = np.minimum(self._limit[changed], limit[differs] - 1) * ~judged[differs]
        self._block_limit[slots[first < self._first[slots]]] = 0
        self._first[changed], self._limit[changed] = first[differs], limit[differs]
        low, counts = self._block_range(changed)
        slots, old_limit, low, counts = (c[counts > 0] for c in (changed, old_limit, low, counts))
        moves = low + counts > self._block_limit[slots]
        sizes = (counts + counts * episodes.running[slots] // 2)[moves]
        if self._top + sizes.sum() > len(self._blocks):
            return None
        self._base[slots[moves]] = self._top + sizes.cumsum() - sizes - low[moves]
        self._block_limit[slots[moves]] = low[moves] + sizes
        self._top += int(sizes.sum())
        self._seen = episodes.changes
        new = np.where(moves, low, np.clip(old_limit >> BLOCK_BITS, low, low + counts))
        keys = slots << ROW_BITS
        return np.concatenate([keys | low, spread(keys | new, low + counts - new)]), changed

    def _block_range(self, slots: Array) -> tuple[Array, Array]:
        first, limit = self._first[slots], self._limit[slots]
        low = first >> BLOCK_BITS
        return low, (((limit - 1) >> BLOCK_BITS) + 1 - low) * (limit > first)

    def _sum_blocks(self, slots: Array, blocks: Array) -> None:
        low, counts = self._block_range(slots)
        held = (low <= blocks) & (blocks < low + counts)
        slots, blocks = slots[held], blocks[held]
        for start in range(0, len(slots), _BLOCKS_AT_ONCE):
            some, numbers = (c[start : start + _BLOCKS_AT_ONCE] for c in (slots, blocks))
            rows, places = (numbers[:, None] << BLOCK_BITS) + _BLOCK, self._base[some] + numbers
            self._blocks[places] = self._weights(some, rows).sum(axis=1)
            if len(self._nodes) > 1:
                priorities = self._weights(some, rows, 1)
                logs = np.log(priorities, out=np.full(rows.shape, -np.inf), where=priorities > 0)
                self._at_nodes[places] = np.stack([np.exp(n * logs).sum(1) for n in self._nodes], 1)

    def _sum_episodes(self, slots: Array) -> None:
        self._masses[slots] = 0
        groups = distinct(slots // _GROUP)
        low, counts = self._block_range(slots)
        slots, low, counts = (column[counts > 0] for column in (slots, low, counts))
        if len(slots):
            blocks = self._blocks[spread(self._base[slots] + low, counts)]
            self._masses[slots] = np.add.reduceat(blocks, counts.cumsum() - counts)
        self._groups[groups] = self._by_group()[groups].sum(axis=1)
        self.total = float(self._groups.sum())

    def _by_group(self) -> Array:
        return self._masses.reshape(-1, _GROUP)

    def _weights(self, slots: Array, rows: Array, exponent: float | None = None) -> Array:
        """For a row of row numbers in each episode; zero for those that cannot be drawn."""
        drawable = (rows >= self._first[slots][:, None]) & (rows < self._limit[slots][:, None])
        drawable &= self._pool.allows(slots[:, None], rows)
        positions = self._pool.episodes.base[slots][:, None] + rows
        weights = np.zeros(rows.shape)
        values = self._priorities.at(positions[drawable]).astype(np.float64)
        weights[drawable] = values if (power := exponent or self._exponent) == 1 else values**power
        return weights


class Even(Selector):
    """The uniform law. Where the pool weighs each episode by its starts, all starts are alike,
    which is what priorities to the power of 0 come to.
    """

    def refresh(self) -> None:
        self._pool.refresh()
        self.total = self._pool.total

    def episodes(self, draws: Array) -> Array:
        return self._pool.find((draws[:, 0] * self.total).astype(np.uint64))

    def rows(self, slots: Array, draws: Array) -> Array:
        return self._pool.start(slots, (draws[:, 1] * self._pool.starts(slots)).astype(np.int64))

    def weight(self, slots: Array, rows: Array) -> Array:
        starts = self._pool.starts(slots)
        return np.asarray(self._pool.weight(starts) / starts)

    def groups(self) -> Groups:
        assert self._pool.groups
        return self._pool.groups


class Recent(Selector):
    """Draws starts with a chance that halves with age. One that came at `_anchor` weighs 1.

    Ages count the rows that have arrived since, so episodes side by side age alike.
    """

    def __init__(self, pool: Pool, half_life: float | None, rows_held: Callable[[], int]) -> None:
        super().__init__(pool)
        self._half_life, self._rows_held = half_life, rows_held
        self._seen = self._layout = -1
        self._rate = self._anchor = 0.0
        self._groups = np.zeros(0)

    def refresh(self) -> None:
        episodes, rows = self._pool.episodes, self._rows_held()
        if self._seen == episodes.changes:
            return
        rate = math.log(2) / (self._half_life or _default_half_life(rows))
        if (rate, episodes.layout) == (self._rate, self._layout):
            self._weigh(maybe_changed(self._pool.page_changes, episodes.count, self._seen))
        if (rate, episodes.layout) != (self._rate, self._layout) or not 1e-30 < self.total < 1e30:
            self._rate, self._layout, slots = rate, episodes.layout, np.arange(episodes.count)
            self._masses, self._groups = np.zeros(0), np.zeros(0)
            owner, first, counts = self._pool.runs(slots)
            self._anchor = arrival(episodes, owner, first + counts - 1).max()
            self._weigh(slots)
        self._seen = episodes.changes

    def episodes(self, draws: Array) -> Array:
        return _choose_slots(self._groups, self._masses.reshape(-1, _GROUP), draws[:, 0])

    def rows(self, slots: Array, draws: Array) -> Array:
        owner, first, counts = self._pool.runs(slots)
        if len(owner) > len(slots):
            masses, runs = self._of_runs(slots[owner], first, counts), np.bincount(owner)
            chosen = choose_in_ranges(masses, runs.cumsum() - runs, runs, draws[:, 2])
            first, counts = first[chosen], counts[chosen]
        decay = self._decay(slots)
        back = (-np.log1p(draws[:, 1] * np.expm1(-decay * counts)) / decay).astype(np.int64)
        return np.asarray(first + np.maximum(counts - 1 - back, 0))

    def weight(self, slots: Array, rows: Array) -> Array:
        # Above zero however old, since a balanced group may have no newer rows.
        ages = self._anchor - arrival(self._pool.episodes, slots, rows)
        return np.asarray(np.exp(np.clip(-ages * self._rate, -600, 100)))

    def _weigh(self, slots: Array) -> None:
        count = len(self._pool.episodes.stop) // _GROUP + 1
        self._groups, self._masses = grown(self._groups, count), grown(self._masses, count * _GROUP)
        groups, (owner, first, counts) = slots[::_GROUP] // _GROUP, self._pool.runs(slots)
        masses = self._of_runs(slots[owner], first, counts)
        self._masses[slots] = np.bincount(owner, masses, len(slots))
        self._groups[groups] = self._masses.reshape(-1, _GROUP)[groups].sum(axis=1)
        self.total = float(self._groups.sum())

    def _of_runs(self, slots: Array, first: Array, counts: Array) -> Array:
        """Back from a run's last start, the weights are a geometric series."""
        decay = self._decay(slots)
        series = np.expm1(-decay * counts) / np.expm1(-decay)
        return np.asarray(self.weight(slots, first + counts - 1) * series)

    def _decay(self, slots: Array) -> Array:
        return np.maximum(pace(self._pool.episodes, slots) * self._rate, 1e-30)


def _default_half_life(rows: int) -> float:
    """For many rows it moves in steps, since each change has every episode weighed again."""
    shift = rows.bit_length() - _ROUNDED_BITS if rows >= _ROUNDED_FROM else 0
    return max(1, (rows >> shift << shift) / _HALF_LIVES_HELD)


def _choose_slots(totals: Array, masses: Array, draws: Array) -> Array:
    """One number picks both a group and a slot in it, so the slots' layout changes no draw."""
    sums = np.append(0, totals.cumsum())
    points = points_between(0, sums[-1], draws)
    groups = sums.searchsorted(points, "right") - 1
    within = (points - sums[groups]) / totals[groups]
    return np.asarray(groups * _GROUP + choose_in_rows(masses[groups], within))


def choose_in_rows(weights: Array, draws: Array) -> Array:
    """A column for each row of `weights`."""
    sums = weights.cumsum(axis=1)
    return np.asarray((sums > points_between(0, sums[:, -1], draws)[:, None]).argmax(axis=1))


def choose_in_ranges(weights: Array, starts: Array, counts: Array, draws: Array) -> Array:
    """An index from each range of `weights`. Ranges with the same start are the same."""
    starts, examples, which = np.unique(starts, return_index=True, return_inverse=True)
    counts = counts[examples]
    indices, ends = spread(starts, counts), counts.cumsum()
    # Each range is scaled to a sum of one, so that a heavy one costs the next no precision.
    shares = weights[indices]
    shares /= np.repeat(np.add.reduceat(shares, ends - counts), counts)
    sums = np.concatenate([[0], shares.cumsum()])
    points = points_between(sums[(ends - counts)[which]], sums[ends[which]], draws)
    return np.asarray(indices[sums.searchsorted(points, "right") - 1])
