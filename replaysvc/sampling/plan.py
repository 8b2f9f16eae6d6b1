"""Plans: which rows of which episodes make up some batches.

Every draw is a hash of (seed, batch index, sequence, pick), so a batch depends neither on the
batches before it nor on how many are planned at once.
"""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

import numpy as np

from replaysvc.sampling.episodes import EpisodeColumns
from replaysvc.sampling.pool import Pool
from replaysvc_client._core.arrays import Array
from replaysvc_client._core.draws import choose, draws, fractions
from replaysvc_client._core.options import SampleOptions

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


class Selector(Protocol):
    """A law for where a sequence starts."""

    total: float

    def refresh(self) -> None: ...

    def draw(self, draws: Array) -> tuple[Array, Array]:
        """An episode and a row for each row of numbers from [0, 1)."""

    def chance(self, slots: Array, rows: Array) -> Array: ...


def uniform_starts(pool: Pool, keys: Array) -> tuple[Array, Array]:
    """Each sequence's first episode and row. The pool is fresh and not empty."""
    drawn = draws(keys, 0, 2)
    episode = pool.find(drawn[:, _FIRST_PICK])
    first, stop = pool.episodes.first[episode], pool.episodes.stop[episode]
    starts = stop - first - (1 if pool.window is None else pool.window - 1)
    return episode, first + (drawn[:, _START] % starts.astype(np.uint64)).astype(np.int64)


def selected_starts(
    pool: Pool, keys: Array, weights: Mapping[str, float], selectors: Mapping[str, Selector]
) -> tuple[Array, Array, Array]:
    """As `uniform_starts`, with a selector chosen for each sequence, and importance weights."""
    drawn = fractions(keys, b"select", 1 + _SELECTOR_DRAWS)
    shares = np.array(list(weights.values())) / sum(weights.values())
    chosen = choose(shares, drawn[:, 0])
    episode, row = np.zeros((2, len(keys)), np.int64)
    for number, name in enumerate(weights):
        if (own := np.flatnonzero(chosen == number)).size:
            episode[own], row[own] = (
                selectors[name].draw(drawn[own, 1:])
                if name in selectors
                else uniform_starts(pool, keys[own])
            )
    chance = np.zeros(len(keys))
    for share, name in zip(shares, weights, strict=True):
        if name in selectors:
            chance += share * selectors[name].chance(episode, row)
        else:
            starts = pool.starts(episode)
            chance += share * pool.weight(starts) / pool.total / starts
    return episode, row, (1 / (pool.total_starts * chance)).astype(np.float32)


def make_plan(pool: Pool, options: SampleOptions, keys: Array, episode: Array, row: Array) -> Plan:
    """Plan sequences that start at these rows."""
    episodes, length = pool.episodes, options.length
    rows = np.minimum(episodes.stop[episode] - row, length)
    plan = Plan(episode, row, rows, np.arange(len(row)) * length)
    if options.mode == "stitch":
        plan = _stitch(episodes, pool, keys, length, plan)
    return _with_context(episodes, plan, length, options.context) if options.context else plan


def _with_context(episodes: EpisodeColumns, plan: Plan, length: int, context: int) -> Plan:
    """Put the rows before each sequence's start in front of it, as far as they are held."""
    sequence, position = np.divmod(plan.cell, length)
    # A join starts at its episode's first row, so it reaches back by nothing.
    back = np.minimum(context, plan.row - episodes.first[plan.episode])
    cell = sequence * (context + length) + context + position - back
    return Plan(plan.episode, plan.row - back, plan.rows + back, cell)


def _stitch(episodes: EpisodeColumns, pool: Pool, keys: Array, length: int, plan: Plan) -> Plan:
    """Fill each short sequence with further episodes, each from its first row."""
    short = np.flatnonzero(plan.rows < length)
    if not short.size:
        return plan
    parts, filled = [plan], plan.rows[short]
    # Several picks are drawn at once and the spare ones dropped: a guess that costs only time.
    pick, width = _FIRST_PICK + 1, 1 + length // (2 * int(plan.rows.mean()))
    while short.size:
        episode = pool.find(draws(keys[short], pick, width))
        first = episodes.first[episode]
        held = episodes.stop[episode] - first
        ends = filled[:, None] + held.cumsum(axis=1)
        position = ends - held
        used = position < length
        rows = np.minimum(held, length - position)
        cell = position + short[:, None] * length
        parts.append(Plan(episode[used], first[used], rows[used], cell[used]))
        still = ends[:, -1] < length
        short, filled, pick, width = short[still], ends[still, -1], pick + width, 2 * width
    whole = [np.concatenate(column) for column in zip(*parts, strict=True)]
    order = whole[-1].argsort()
    return Plan(*(column[order] for column in whole))
