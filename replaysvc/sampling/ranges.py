"""Many ranges of numbers at once."""

import numpy as np

from replaysvc_client._core.arrays import Array


def spread(starts: Array, counts: Array) -> Array:
    """`starts[i]` and the `counts[i] - 1` numbers after it, for each i, end to end."""
    ends = counts.cumsum()
    result = np.repeat(starts - (ends - counts), counts)
    result += np.arange(len(result))
    return result


def distinct(numbers: Array) -> Array:
    """As `np.unique`, which takes several times as long on a batch's worth."""
    numbers = np.sort(numbers)
    first = np.ones(len(numbers), bool)
    first[1:] = numbers[1:] != numbers[:-1]
    return numbers[first]


def grown(array: Array, size: int) -> Array:
    """The array, with zeros added if it is shorter than `size`."""
    if len(array) >= size:
        return array
    return np.concatenate([array, np.zeros(size - len(array), array.dtype)])
