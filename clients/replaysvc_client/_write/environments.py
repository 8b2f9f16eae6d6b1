"""What a writer remembers of each environment: its running episode, and the actions that wait."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence

import numpy as np

from replaysvc_core.arrays import Array
from replaysvc_core.checks import brief
from replaysvc_core.errors import InvalidInput
from replaysvc_core.ranges import distinct, grown

NO_EPISODE = -1
# Of the keys that have no running episode, at least this many of the newest keep their chains.
IDLE_CHAINS = 4096


class Environments:
    """Columns with an entry for each environment's key. That entry's position is its lane."""

    def __init__(self) -> None:
        self.lanes: dict[Hashable, int] = {}
        # The number of its running episode, and that of its latest, whether that has ended or not.
        self.episode, self.latest = np.zeros(0, np.int64), np.zeros(0, np.int64)
        # What its last row left for the next, as a dict, or as a table and a row: the action, if
        # rows are not aligned "to", or the observation that a transition arrived at.
        self.actions, self.action_row = np.zeros(0, object), np.zeros(0, np.int64)
        # For those that `Writer.tag` was called for: the episode's number, and all of its tags.
        self.tags = np.zeros(0, object)
        # The keys of the last batch, and their lanes.
        self._last: tuple[Sequence[Hashable], Array] = range(0), np.zeros(0, np.int64)
        self._kept = 0

    def lane(self, key: Hashable) -> int:
        """The key gets one if it is new."""
        if key not in self.lanes:
            if (count := len(self.lanes)) >= len(self.episode):
                size = 2 * count + 16
                self.actions, self.action_row = (
                    grown(self.actions, size),
                    grown(self.action_row, size),
                )
                self.tags = grown(self.tags, size)
                more = np.full(size - count, NO_EPISODE)
                self.latest = np.concatenate([self.latest[:count], more])
                self.episode = np.concatenate([self.episode, more])
            self.lanes[key] = count
        return self.lanes[key]

    def lanes_of(self, keys: Sequence[Hashable]) -> Array:
        """Raises InvalidInput if a key is given twice."""
        if keys != self._last[0]:
            lanes = np.fromiter(
                map(self.lanes.get, keys, itertools.repeat(-1)), np.int64, len(keys)
            )
            for at in np.flatnonzero(lanes < 0).tolist():
                lanes[at] = self.lane(keys[at])
            if len(distinct(lanes)) < len(keys):
                raise InvalidInput(f"envs must be {len(keys)} different keys, got {brief(keys)}")
            self._last = keys, lanes
        return self._last[1]

    def running(self) -> Array:
        return np.flatnonzero(self.episode != NO_EPISODE)

    def tidied(self) -> Environments:
        """The same; or, if many keys have come since the last time, the running and the newest."""
        if len(self.lanes) < 2 * self._kept + 1024:
            return self
        new, keys = Environments(), list(self.lanes)
        (idle,) = ((self.episode == NO_EPISODE) & (self.latest != NO_EPISODE)).nonzero()
        kept = np.concatenate([self.running(), idle[self.latest[idle].argsort()[-IDLE_CHAINS:]]])
        new.lanes = {keys[lane]: place for place, lane in enumerate(kept.tolist())}
        new.episode, new.actions, new.tags = self.episode[kept], self.actions[kept], self.tags[kept]
        new.latest, new.action_row, new._kept = self.latest[kept], self.action_row[kept], len(kept)
        return new
