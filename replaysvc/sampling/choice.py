"""Choices in proportion to weights, by draws from [0, 1). A weight of zero is never chosen."""

import numpy as np

from replaysvc_client._arrays import Array
from replaysvc_client._draws import points_between

from .ranges import spread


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
