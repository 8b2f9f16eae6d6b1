"""The sampling laws, enumerated exactly, and a test of observed counts against them."""

import collections
from fractions import Fraction

import numpy as np
from scipy import stats

from .cells import rows

SIGNIFICANCE = 1e-4


def fill(data, lengths):
    for number, length in enumerate(lengths):
        data.add_episode(rows(number, length, image=None), id=str(number))


def first_picks(lengths):
    """(episode, start, probability): episodes by their rows, starts up to the last but one."""
    total = sum(n for n in lengths if n > 1)
    return [
        (episode, start, Fraction(n, total) / (n - 1))
        for episode, n in enumerate(lengths)
        for start in range(n - 1)
    ]


def stitch_law(lengths, length):
    total = sum(n for n in lengths if n > 1)
    law = collections.Counter()

    def extend(sequence, probability):
        if len(sequence) >= length:
            law[tuple(sequence[:length])] += probability
            return
        for episode, n in enumerate(lengths):
            if n > 1:
                joined = sequence + [(episode, row) for row in range(n)]
                extend(joined, probability * Fraction(n, total))

    for episode, start, probability in first_picks(lengths):
        extend([(episode, row) for row in range(start, lengths[episode])], probability)
    assert sum(law.values()) == 1
    return law


def count_sequences(batch):
    cells = np.stack([batch["episode"], batch["row"]], -1)
    sequences, counts = np.unique(cells, axis=0, return_counts=True)
    return {
        tuple(map(tuple, s)): n for s, n in zip(sequences.tolist(), counts.tolist(), strict=True)
    }


def follows(counts, law):
    if not set(counts) <= set(law):
        return False
    expected = [float(probability) * sum(counts.values()) for probability in law.values()]
    return stats.chisquare([counts.get(key, 0) for key in law], expected).pvalue > SIGNIFICANCE


def chain_law(chains, width):
    """Every window of these lists of (episode, row) is equally likely."""
    windows = [tuple(c[at : at + width]) for c in chains for at in range(len(c) - width + 1)]
    return {window: 1 / len(windows) for window in windows}
