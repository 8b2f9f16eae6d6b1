"""Priorities that favour rows that the model has seldom seen, or predicts badly.

The law is from Kauvar et al., "Curious Replay for Model-Based Adaptation" (2023).
"""

from collections import deque
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaysvc_dreamer.config import CuriousConfig

VISITS = "dreamer/visits"
VISITS_FIELD = {VISITS: {"dtype": "int32", "role": "extra", "mutable": True}}
_LOSS_FLOOR = 0.01

Array = NDArray[Any]


def priority(visits: Array, loss: Array, config: CuriousConfig) -> Array:
    """(c · β^visits + (|loss| + ε)^α) / c.

    Dividing by c changes no chance among these rows. It gives a row with no visits about 1, which
    is what the store gave the rows that it held before the first update.
    """  # noqa: RUF002
    surprise = (np.abs(loss.astype(np.float64)) + _LOSS_FLOOR) ** config.loss_exponent
    return np.asarray(config.visit_decay**visits + surprise / config.visit_scale)


class Visits:
    """Counts how often each row has been trained on.

    A batch that was fetched ahead holds counts from before the updates in between, so those of the
    last `remembered` updates are kept here too.
    """

    def __init__(self, remembered: int) -> None:
        self._recent: deque[tuple[Array, Array]] = deque(maxlen=remembered)

    def count(self, step_id: Array, stored: Array) -> Array:
        """The count of each cell's row once all these cells are included. Both are flat."""
        steps, row, repeats = np.unique(step_id, return_inverse=True, return_counts=True)
        counts = np.zeros(len(steps), np.int64)
        np.maximum.at(counts, row, stored)
        for earlier_steps, earlier_counts in self._recent:
            at = earlier_steps.searchsorted(steps).clip(max=len(earlier_steps) - 1)
            counts = np.maximum(counts, earlier_counts[at] * (earlier_steps[at] == steps))
        counts += repeats
        self._recent.append((steps, counts))
        return np.asarray(counts[row])
