"""Plans: which rows of which episodes make up some batches.

Every draw is a hash of (seed, batch index, sequence, pick), so a batch depends neither on the
batches before it nor on how many are planned at once.
"""

from typing import NamedTuple

import numpy as np

from replaysvc_client._arrays import Array
from replaysvc_client._options import SampleOptions

from .weights import Episodes, Weights

_GAMMA = np.uint64(0x9E3779B97F4A7C15)
_START, _FIRST_PICK = 0, 1


class Plan(NamedTuple):
    """Stretches of rows in the order of their cells, counted through all batches."""

    episode: Array
    row: Array
    rows: Array
    cell: Array


def make_plan(
    episodes: Episodes, weights: Weights, options: SampleOptions, index: int, batches: int
) -> Plan:
    """Plan batches `index` to `index + batches - 1`. The weights are fresh and not all zero."""
    length = options.length
    seed = _mix(np.array([options.seed], np.uint64))
    keys = _draws(_draws(seed, index, batches), 0, options.batch_size).ravel()
    draws = _draws(keys, 0, 2)
    episode = weights.find(draws[:, _FIRST_PICK])
    first, stop = episodes.first[episode], episodes.stop[episode]
    starts = stop - first - (length - 1 if options.mode == "within" else 1)
    row = first + (draws[:, _START] % starts.astype(np.uint64)).astype(np.int64)
    rows = np.minimum(stop - row, length)
    plan = Plan(episode, row, rows, np.arange(len(keys)) * length)
    return _stitch(episodes, weights, keys, length, plan) if options.mode == "stitch" else plan


def _stitch(episodes: Episodes, weights: Weights, keys: Array, length: int, plan: Plan) -> Plan:
    """Fill each short sequence with further episodes, each from its first row."""
    short = np.flatnonzero(plan.rows < length)
    if not short.size:
        return plan
    parts, filled = [plan], plan.rows[short]
    # Several picks are drawn at once and the spare ones dropped: a guess that costs only time.
    pick, width = _FIRST_PICK + 1, 1 + length // (2 * int(plan.rows.mean()))
    while short.size:
        episode = weights.find(_draws(keys[short], pick, width))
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


def _draws(keys: Array, start: int, count: int) -> Array:
    """Numbers `start` to `start + count - 1` of each key's SplitMix64 sequence."""
    steps = np.arange(start + 1, start + 1 + count, dtype=np.uint64) * _GAMMA
    return _mix(keys[..., None] + steps)


def _mix(x: Array) -> Array:
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray(x ^ (x >> np.uint64(31)))
