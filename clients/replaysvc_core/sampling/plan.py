"""Plans: which rows of which episodes make up some batches.

Every draw is a hash of (seed, batch index, sequence, pick), so a batch depends neither on the
batches before it nor on how many are planned at once.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from replaysvc_core.arrays import Array
from replaysvc_core.options import GOAL_LAWS, Goal, SampleOptions
from replaysvc_core.sampling.chains import after, before
from replaysvc_core.sampling.draws import choose, draws, fractions
from replaysvc_core.sampling.episodes import EpisodeColumns, drawn_stop
from replaysvc_core.sampling.groups import Groups
from replaysvc_core.sampling.pool import Pool
from replaysvc_core.sampling.selectors import Selector, choose_in_rows

_START, _FIRST_PICK = 0, 1
_SELECTOR_DRAWS = 5


class Plan(NamedTuple):
    """Which rows of which episodes fill some batches.

    Stretches of rows in the order of their cells, counted through all batches.
    """

    episode: Array
    row: Array
    rows: Array
    cell: Array

    def take(self, which: Array) -> "Plan":
        return Plan(*(column[which] for column in self))


def uniform_starts(pool: Pool, keys: Array) -> tuple[Array, Array]:
    """Each sequence's first episode and row. The pool is fresh and not empty."""
    drawn = draws(keys, 0, 2)
    episode = pool.find(drawn[:, _FIRST_PICK])
    starts = pool.starts(episode).view(np.uint64)
    return episode, pool.start(episode, (drawn[:, _START] % starts).view(np.int64))


def selected_starts(
    pool: Pool, keys: Array, weights: Mapping[str, float], selectors: Mapping[str, Selector]
) -> tuple[Array, Array, Array]:
    """As `uniform_starts`, with a selector chosen for each sequence, and importance weights."""
    drawn = fractions(keys, b"select", 1 + _SELECTOR_DRAWS)
    shares = np.array(list(weights.values())) / sum(weights.values())
    chosen = choose(shares, drawn[:, 0])
    episode, row = np.zeros((2, len(keys)), np.int64)
    for number, name in enumerate(weights):
        if (picked := np.flatnonzero(chosen == number)).size:
            if name == "uniform":
                episode[picked], row[picked] = uniform_starts(pool, keys[picked])
            else:
                episode[picked] = selectors[name].episodes(drawn[picked, 1:])
                row[picked] = selectors[name].rows(episode[picked], drawn[picked, 1:])
    chance = np.zeros(len(keys))
    for share, name in zip(shares, weights, strict=True):
        chance += share * (selectors[name].weight(episode, row) / selectors[name].total)
    return episode, row, (1 / (pool.total_starts * chance)).astype(np.float32)


def balanced_starts(
    keys: Array, batches: Array, laws: Sequence[tuple[float, Selector]], starts: Groups
) -> tuple[Array, Array, Array]:
    """As `selected_starts` within a group, of which each has the same share of a batch.

    `batches` has each sequence's batch, and `starts` weighs each episode by its starts.
    """
    drawn, by_law = fractions(keys, b"balance", 3 + _SELECTOR_DRAWS), [s.groups() for _, s in laws]
    totals = np.stack([groups.total(starts.names) for groups in by_law], 1)
    present = np.flatnonzero(totals.any(axis=1))
    # In each batch, evenly spaced points with one random offset, in a random order.
    order = (batches + drawn[:, -1]).argsort(kind="stable")
    firsts, sizes = batches[order].searchsorted(batches), np.bincount(batches)[batches]
    points = np.empty(len(keys))
    points[order] = np.arange(len(keys))
    points = (points - firsts + drawn[order[firsts], -2]) / sizes
    at = present[np.minimum(points * len(present), len(present) - 1).astype(np.int64)]
    names, totals = starts.names[at], totals[at]
    # A selector that has nothing to draw in a group leaves its share to the others.
    shares = (totals > 0) * np.array([share for share, _ in laws])
    shares /= shares.sum(axis=1, keepdims=True)
    chosen = choose_in_rows(shares, drawn[:, 0])
    episode, row = np.zeros((2, len(keys)), np.int64)
    for number, (_, selector) in enumerate(laws):
        if (picked := np.flatnonzero(chosen == number)).size:
            episode[picked] = by_law[number].find(names[picked], drawn[picked, 1])
            row[picked] = selector.rows(episode[picked], drawn[picked, 1:])
    weights = np.stack([selector.weight(episode, row) for _, selector in laws], 1)
    chance = (shares * weights / np.where(totals > 0, totals, 1)).sum(axis=1)
    return episode, row, (1 / (starts.total(names) * chance)).astype(np.float32)


def make_plan(
    pool: Pool, options: SampleOptions, keys: Array | None, episode: Array, row: Array
) -> Plan:
    """Plan sequences that start at these rows. One whose row is not held gets no rows at all.

    Without `keys` they are read and not drawn, and so reach every row.
    """
    episodes, length = pool.episodes, options.length
    if options.mode == "chain":
        return _along_chains(episodes, episode, row, options.context, options.width)
    stop = episodes.stop[episode] if keys is None else drawn_stop(episodes, episode)
    rows = np.minimum(stop - row, length)
    plan = Plan(episode, row, rows, np.arange(len(row)) * length)
    if options.mode == "stitch" and keys is not None:
        plan = _stitch(episodes, pool, keys, length, plan)
    elif options.mode == "pad":
        plan = plan.take((rows > 0) & (row >= episodes.first[episode]))
    if options.width > length:
        plan = _with_context(episodes, plan, options)
    if options.goal and keys is not None:
        goals = _goals(episodes, options.goal, keys, episode, row)
        cell = np.arange(1, len(row) + 1) * options.width - 1
        plan = _merged([plan, Plan(episode, goals, np.ones_like(row), cell).take(goals >= 0)])
    return plan


def _with_context(episodes: EpisodeColumns, plan: Plan, options: SampleOptions) -> Plan:
    """Put the rows before each sequence's start in front of it, as far as they are held."""
    sequence, position = np.divmod(plan.cell, options.length)
    # A join starts at its episode's first row, so it reaches back by nothing.
    back = np.minimum(options.context, plan.row - episodes.first[plan.episode])
    cell = sequence * options.width + options.context + position - back
    return Plan(plan.episode, plan.row - back, plan.rows + back, cell)


def _goals(episodes: EpisodeColumns, goal: Goal, keys: Array, episode: Array, row: Array) -> Array:
    """The row that is each start's goal, or -1 where the law is "random"."""
    law, drawn = fractions(keys, b"goal", 2).T
    last, earliest = drawn_stop(episodes, episode) - 1, np.maximum(episodes.first[episode], 1)
    if goal.discount is None:
        ahead = drawn * (last - row)
    else:
        with np.errstate(all="ignore"):
            ahead = np.fmin(np.log1p(-drawn) / -abs(np.log(goal.discount)), last - row)
    rows = {
        "current": row,
        "future": np.minimum(row + 1 + ahead.astype(np.int64), last),
        "final": last,
        "episode": earliest + (drawn * (last + 1 - earliest)).astype(np.int64),
    }
    return np.choose(choose(goal.weights, law), [rows.get(name, -1) for name in GOAL_LAWS])


def _along_chains(
    episodes: EpisodeColumns, episode: Array, row: Array, context: int, width: int
) -> Plan:
    """Windows of `width` rows that begin `context` rows before these. Their chains have all."""
    episode, row = episode.copy(), row - context
    # An episode that has a predecessor has its row 0.
    while len(early := np.flatnonzero(row < 0)):
        episode[early] = before(episodes, episode[early])
        if (episode[early] == episodes.count).any():
            raise AssertionError("a window begins before its chain")
        row[early] += drawn_stop(episodes, episode[early])
    parts, cell, left = [], np.arange(len(row)) * width, np.full(len(row), width)
    while len(episode):
        rows = np.minimum(drawn_stop(episodes, episode) - row, left)
        if not rows.all():
            raise AssertionError("a window runs past its chain's end")
        parts.append(Plan(episode, row, rows, cell))
        episode, cell, left = (c[rows < left] for c in (episode, cell + rows, left - rows))
        episode, row = after(episodes, episode), np.zeros_like(episode)
    return _merged(parts)


def _merged(parts: list[Plan]) -> Plan:
    whole = Plan(*map(np.concatenate, zip(*parts, strict=True)))
    return whole.take(whole.cell.argsort(kind="stable"))


def _stitch(episodes: EpisodeColumns, pool: Pool, keys: Array, length: int, plan: Plan) -> Plan:
    """Fill each short sequence with further episodes, each from its first row."""
    short = np.flatnonzero(plan.rows < length)
    if not short.size:
        return plan
    parts, filled = [plan], plan.rows[short]
    # Several picks are drawn at once and the spare ones dropped: a guess that costs only time.
    pick, width = _FIRST_PICK + 1, 1 + length // (2 * int(plan.rows.mean()))
    while short.size:
        episode = pool.find_like(draws(keys[short], pick, width), plan.episode[short])
        first = episodes.first[episode]
        held = drawn_stop(episodes, episode) - first
        ends = filled[:, None] + held.cumsum(axis=1)
        position = ends - held
        used = position < length
        rows = np.minimum(held, length - position)
        cell = position + short[:, None] * length
        parts.append(Plan(episode[used], first[used], rows[used], cell[used]))
        still = ends[:, -1] < length
        short, filled, pick, width = short[still], ends[still, -1], pick + width, 2 * width
    return _merged(parts)
