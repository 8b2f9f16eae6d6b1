"""Uploads whole episodes, in a way that can be stopped and run again.

`add_episode`, copies and imports all use it.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence

from replaysvc_core.errors import TooLarge
from replaysvc_core.requests import Append, Channel, GetProgress
from replaysvc_core.schema import Table
from replaysvc_core.tags import Tags
from replaysvc_core.upload import AppendReply, Link, Progress, Run, Runs, Trimmed, Upload

# Small episodes share a request, and so an fsync.
_EPISODES_AT_ONCE = 256


@dataclasses.dataclass
class Episode:
    """The rows of an episode that are to be uploaded, and a way to read them."""

    id: str
    rows: range
    # Is given a start and a stop. It may be asked for the same rows again.
    read: Callable[[int, int], Table]
    row_bytes: int
    # Whether its last row ends it.
    ends: bool = True
    tags: Tags | None = None
    follows: Link | None = None
    # If its rows start past row 0: the score of those before them.
    earlier_score: float = 0.0


@dataclasses.dataclass
class Uploader:
    """Sends episodes in requests of about `request_bytes`, or less once the store refuses that."""

    channel: Channel
    request_bytes: int
    # As in `Upload`.
    limited: bool = False
    retags: bool = False
    unique_ids: bool = False

    def has_room(self, episodes: int, nbytes: int) -> bool:
        """Whether `send_together` suits this many episodes, of this size in all."""
        return episodes <= _EPISODES_AT_ONCE and nbytes <= self.request_bytes

    def send_together(self, episodes: Sequence[Episode]) -> AppendReply:
        """Store whole episodes in one request. If it raises, only singly can a bad one be told."""
        return self._append([(episode, episode.rows) for episode in episodes])

    def send(self, episode: Episode, start: int) -> Iterator[range]:
        """Store an episode from this row on. Yields after each request, with its rows."""
        while left := range(start, episode.rows.stop):
            rows = self._append_some(episode, left, from_end=False)
            yield rows
            start = rows.stop

    def compare(self, episode: Episode, *, id_is_proof: bool = False) -> Progress:
        """What the dataset has had under the episode's id. Raises Conflict if that is another.

        The store compares the last rows that both have. If it has them all, this ends its episode.
        With `id_is_proof`, an episode that has no row to compare passes for the same.
        """
        progress = self.channel.send(GetProgress(episode.id))
        first, stop = episode.rows.start, min(progress.rows, episode.rows.stop)
        # Of two versions, the shorter has `is_last` on a row where the longer does not.
        if progress.ended and progress.rows != episode.rows.stop:
            stop -= id_is_proof or stop > first + 1
        if first < stop:
            ends = episode.ends and progress.rows == episode.rows.stop
            repeat = dataclasses.replace(episode, ends=ends, tags=None, follows=None)
            self._append_some(repeat, range(first, stop), from_end=True)
        return progress

    def _append_some(self, episode: Episode, rows: range, *, from_end: bool) -> range:
        """Store as many of these rows as one request takes."""
        while True:
            count = max(1, self.request_bytes // max(1, episode.row_bytes))
            some = rows[-count:] if from_end else rows[:count]
            try:
                self._append([(episode, some)])
                return some
            except TooLarge as error:
                if len(some) == 1 or "max_bytes" not in error.details:
                    raise
                self.request_bytes = len(some) // 2 * episode.row_bytes

    def _append(self, stretches: list[tuple[Episode, range]]) -> AppendReply:
        read = [episode.read(rows.start, rows.stop) for episode, rows in stretches]
        alike = [list(tables) for _, tables in itertools.groupby(read, lambda table: table.layout)]
        numbers = [number for number, tables in enumerate(alike) for _ in tables]
        listed = []
        for (episode, rows), number in zip(stretches, numbers, strict=True):
            ends = episode.ends and rows.stop == episode.rows.stop
            tags = episode.tags if rows.start == episode.rows.start else None
            listed.append(Run(episode.id, rows.start, number, len(rows), ends, tags=tags))
        runs = Runs.of(listed)
        upload = Upload(list(map(Table.joined, alike)), runs, limited=self.limited)
        upload.retags, upload.unique_ids = self.retags, self.unique_ids
        for number, (episode, rows) in enumerate(stretches):
            if episode.follows and not rows.start:
                runs.follows[number] = episode.follows
            if rows.start == episode.rows.start > 0:
                upload.trimmed[episode.id] = Trimmed(rows.start, episode.earlier_score)
        return self.channel.send(Append(upload))
