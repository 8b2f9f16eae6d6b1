"""A writer's way to several shards: one queue that deals episodes out, and a queue for each."""

from __future__ import annotations

import functools
import math
import secrets
import time
import weakref
from collections.abc import Callable

import numpy as np

from replaysvc_client._core.identity import DatasetRef
from replaysvc_client._core.ranges import distinct
from replaysvc_client._core.upload import UPLOAD_BYTES
from replaysvc_client._shards.ring import Ring
from replaysvc_client._shards.schemas import copy_schema
from replaysvc_client._write.pending import Pending
from replaysvc_client._write.queue import RowQueue
from replaysvc_client._write.sender import Sender
from replaysvc_client.errors import ReplayError

# A queue whose writer has been dropped ends at most this much later.
_LOOK_UP_SECONDS = 5.0


class ShardedRowQueue(RowQueue):
    """A row queue for each shard, behind the interface of one.

    A lost shard holds up only the episodes that were running on it.
    """

    def __init__(self, ring: Ring, dataset: DatasetRef, max_delay: float) -> None:
        # Made first, so that at exit they close last.
        self._lanes = [
            RowQueue(
                Sender(shard, dataset, functools.partial(ring.new_id, number)), False, max_delay
            )
            for number, shard in enumerate(ring.writers)
        ]
        dealer = _Dealer(ring, dataset, self._lanes)
        for lane in self._lanes:
            weakref.finalize(dealer, lane.release).atexit = False
        super().__init__(dealer, False, max_delay)

    def wait_for_capacity(self) -> None:
        for lane in self._lanes:
            lane.raise_unless_silent()
        super().wait_for_capacity()

    def flush(self) -> None:
        super().flush()
        for lane in self._lanes:
            lane.flush()

    def close(self) -> None:
        errors = []
        steps = [] if self._closed else [super().flush]
        for step in (*steps, *(lane.close for lane in self._lanes)):
            try:
                step()
            except ReplayError as error:
                errors.append(error)
        self._close_queue()
        if errors:
            raise errors[0]

    @property
    def is_finished(self) -> bool:
        sent = self._closed or all(not (lane._entries or lane._fatal_error) for lane in self._lanes)
        return super().is_finished and sent


class _Dealer:
    """Hands each episode's rows to the queue of its shard.

    Stands in for a Sender.
    """

    allowance = math.inf
    lead = None
    request_bytes = UPLOAD_BYTES

    def __init__(self, ring: Ring, dataset: DatasetRef, lanes: list[RowQueue]) -> None:
        self._ring = ring
        self._dataset = dataset
        self._have_schema: set[int] = set()
        self._lanes = lanes
        self._placed: dict[int, int] = {}
        # Writers that each have few episodes must not all begin with the same shard.
        self._turn = secrets.randbelow(len(ring))
        self.heartbeat_due = 0.0

    def id_of(self, episode: int) -> str | None:
        number = self._placed.get(episode)
        return None if number is None else self._lanes[number].id_of(episode)

    def heartbeat(self) -> None:
        """Each shard's own queue keeps its episodes open, so this only sets when to look up."""
        self.heartbeat_due = time.monotonic() + _LOOK_UP_SECONDS

    def ask_limiter(self) -> None:
        """There is none."""

    def send(self, parts: list[Pending], report: Callable[[ReplayError], None]) -> None:
        (pending,), placed = parts, self._placed
        # Shards keep no chains.
        pending.links = pending.links[:0]
        checked: set[int] = set()
        held_up = {number for number, lane in enumerate(self._lanes) if lane.held_up}
        episodes = [*np.concatenate([pending.episode, pending.ended]).tolist(), *pending.tags]
        for episode in sorted(set(episodes) - placed.keys()):
            placed[episode] = self._ring.live(self._turn, checked, held_up)
            self._turn = placed[episode] + 1
        self._have_schema |= {
            n for n in checked - self._have_schema if copy_schema(self._ring, n, self._dataset)
        }
        homes = np.array(list(map(placed.__getitem__, episodes)))
        lanes = {number: self._lanes[number] for number in distinct(homes).tolist()}
        for lane in lanes.values():
            lane.wait_while_full()
        parts.pop()
        for number, lane in lanes.items():
            rows, ends, _ = np.split(homes == number, [len(pending.episode), len(pending)])
            own = pending.select(rows, ends)
            own.tags = {key: tags for key, tags in pending.tags.items() if placed[key] == number}
            lane.put([own])
        for episode in pending.ended.tolist():
            del placed[episode]
        for lane in lanes.values():
            lane.hurry()
