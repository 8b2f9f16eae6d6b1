"""The selector that favours new rows: a start's chance halves with each half-life of its age."""

import math

import numpy as np

from replaysvc_client._arrays import Array
from replaysvc_client._draws import choose

from .episodes import arrival, pace
from .pool import Pool

# Without a half-life, the rows held span this many.
_HALF_LIVES_HELD = 10


class Recent:
    """Ages count the rows that have arrived since, so episodes side by side age alike."""

    def __init__(self, pool: Pool, half_life: float | None) -> None:
        self._pool = pool
        self._half_life = half_life
        self._seen = -1
        self.total = 0.0

    def refresh(self) -> None:
        """The pool is fresh, and not empty."""
        episodes = self._pool.episodes
        if self._seen == episodes.changes:
            return
        rows = int((episodes.stop - episodes.first).sum())
        self._rate = math.log(2) / (self._half_life or max(1, rows / _HALF_LIVES_HELD))
        starts = self._pool.starts(slice(episodes.count))
        slots = self._slots = np.flatnonzero(starts)
        starts = starts[slots]
        times = arrival(episodes, slots, episodes.first[slots] + starts - 1)
        self._newest = times.max()
        # Back from an episode's last start, the chances are a geometric series.
        decay = self._decay(slots)
        series = np.expm1(-decay * starts) / np.expm1(-decay)
        self._mass = np.exp((times - self._newest) * self._rate) * series
        self.total, self._seen = float(self._mass.sum()), episodes.changes

    def draw(self, draws: Array) -> tuple[Array, Array]:
        slots = self._slots[choose(self._mass, draws[:, 0])]
        starts, decay = self._pool.starts(slots), self._decay(slots)
        back = (-np.log1p(draws[:, 1] * np.expm1(-decay * starts)) / decay).astype(np.int64)
        return slots, self._pool.episodes.first[slots] + np.maximum(starts - 1 - back, 0)

    def chance(self, slots: Array, rows: Array) -> Array:
        times = arrival(self._pool.episodes, slots, rows)
        return np.asarray(np.exp((times - self._newest) * self._rate) / self.total)

    def _decay(self, slots: Array) -> Array:
        return np.maximum(pace(self._pool.episodes, slots) * self._rate, 1e-30)
