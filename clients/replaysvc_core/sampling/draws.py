"""Random numbers as hashes of a seed and a position, so that none depends on those before it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from replaysvc_core.arrays import Array
from replaysvc_core.kernel import KERNEL
from replaysvc_core.options import SampleOptions


def sequence_keys(options: SampleOptions, index: int, batches: int) -> Array:
    """What the draws come from, for each sequence of batches `index` to `index + batches - 1`."""
    seed = _mix(np.array([options.seed], np.uint64))
    return draws(draws(seed, index, batches), 0, options.batch_size).ravel()


def draws(keys: Array, start: int, count: int) -> Array:
    """Numbers `start` to `start + count - 1` of each key's SplitMix64 sequence."""
    return KERNEL.splitmix(keys, start + 1, count)


def fractions(keys: Array, purpose: bytes, count: int) -> Array:
    """Numbers from [0, 1), unrelated to the keys' `draws` and to those for another purpose."""
    mixed = _mix(keys ^ np.uint64(int.from_bytes(purpose, "little")))
    return as_fractions(draws(mixed, 0, count))


def as_fractions(drawn: Array) -> Array:
    return np.asarray((drawn >> np.uint64(11)) * 2.0**-53)


def choose(weights: Array | Sequence[float], drawn: Array) -> Array:
    """An index for each number from [0, 1), in proportion to weights. None of weight zero."""
    sums = np.cumsum(weights, dtype=np.float64)
    return np.asarray(sums.searchsorted(points_between(0, sums[-1], drawn), "right"))


def points_between(low: Array | int, high: Array, drawn: Array) -> Array:
    # Rounding must not carry a point to the end of its range.
    return np.asarray(np.minimum(low + drawn * (high - low), np.nextafter(high, 0)))


def _mix(keys: Array) -> Array:
    return KERNEL.splitmix(keys, 0, 1)[..., 0]
