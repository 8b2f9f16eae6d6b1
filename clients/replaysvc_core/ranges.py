"""Many ranges of numbers at once."""

import numpy as np

from replaysvc_core.arrays import Array


def spread(starts: Array, counts: Array) -> Array:
    """`starts[i]` and the `counts[i] - 1` numbers after it, for each i, end to end."""
    ends = counts.cumsum()
    result: Array = (starts - (ends - counts)).repeat(counts)
    result += np.arange(len(result))
    return result


def distinct(numbers: Array) -> Array:
    """As `np.unique`, which takes several times as long on a batch's worth."""
    numbers = np.sort(numbers)
    return np.asarray(numbers[heads(numbers)])


def grown(array: Array, size: int) -> Array:
    """The array, with zeros added if it is shorter than `size`."""
    if len(array) >= size:
        return array
    return np.concatenate([array, np.zeros(size - len(array), array.dtype)])


def heads(numbers: Array) -> Array:
    """Whether each number differs from the one before it."""
    differs = np.empty(len(numbers), bool)
    differs[:1] = True
    differs[1:] = numbers[1:] != numbers[:-1]
    return differs


def tails(numbers: Array) -> Array:
    """Whether each number differs from the one after it."""
    differs = np.empty(len(numbers), bool)
    differs[-1:] = True
    differs[:-1] = numbers[1:] != numbers[:-1]
    return differs


def matrix_row(number: int) -> property:
    """Names one row of an object's `matrix`, whose rows are the columns of a table."""
    return property(lambda table: table.matrix[number])


def groups(numbers: Array) -> list[Array]:
    """The indices of equal numbers, in order, for each number from the least."""
    order = numbers.argsort(kind="stable")
    starts = heads(numbers[order]).nonzero()[0].tolist()
    return [order[start:stop] for start, stop in zip(starts, [*starts[1:], None], strict=False)]
