"""Many ranges of numbers at once, and the ids of steps."""

import numpy as np

from replaysvc_client._arrays import Array

# A step's id is its episode's serial and, in these low bits, its row number.
ROW_BITS = 32
ROW_MASK = (1 << ROW_BITS) - 1


def spread(starts: Array, counts: Array) -> Array:
    """`starts[i]` and the `counts[i] - 1` numbers after it, for each i, end to end."""
    ends = counts.cumsum()
    result = np.repeat(starts - (ends - counts), counts)
    result += np.arange(len(result))
    return result


def grown(array: Array, size: int) -> Array:
    """The array, with zeros added if it is shorter than `size`."""
    if len(array) >= size:
        return array
    return np.concatenate([array, np.zeros(size - len(array), array.dtype)])
