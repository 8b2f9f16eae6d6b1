"""A writer's way to several shards: one queue that deals episodes out, and a queue for each."""

from __future__ import annotations

import collections
import functools
import math
import secrets
import time
import weakref
from collections.abc import Callable

import numpy as np

from replaysvc_client._shards.dataset import ShardedDataset
from replaysvc_client._shards.limiting import ShardLimiters
from replaysvc_client._shards.placing import ShardWriter
from replaysvc_client._shards.seating import home
from replaysvc_client._write.environments import IDLE_CHAINS
from replaysvc_client._write.pending import Pending
from replaysvc_client._write.row_queue import RowQueue
from replaysvc_client._write.sender import Sender, random_id
from replaysvc_core.errors import DatasetGone, NotFound, ReplayError, Unreachable
from replaysvc_core.ranges import distinct
from replaysvc_core.threads import in_parallel
from replaysvc_core.upload import UPLOAD_BYTES

# A queue whose writer has been dropped ends at most this much later.
_LOOK_UP_SECONDS = 5.0
# What a paced writer adds at a time for a shard that it goes on without. Its episode may end
# meanwhile, and these steps then go to another shard, whatever that one's lead.
_STEPS_WHILE_LOST = 16


class ShardedRowQueue(RowQueue):
    """A row queue for each shard, behind the interface of one.

    A lost shard holds up only the episodes that were running on it, unless a limiter paces them.
    """

    def __init__(
        self,
        dataset: ShardedDataset,
        limiters: ShardLimiters,
        count: int,
        pace: bool,
        max_delay: float,
    ) -> None:
        senders = [
            Sender(ShardWriter(dataset, number), functools.partial(_id_for, number, count))
            for number in range(count)
        ]
        # Made first, so that at exit they close last.
        self._lanes = [RowQueue(sender, False, max_delay) for sender in senders]
        pacer = _Pacer(dataset, limiters, self._lanes, senders) if pace else None
        dealer = _Dealer(dataset, self._lanes, pacer)
        for lane in self._lanes:
            weakref.finalize(dealer, lane.release).atexit = False
        super().__init__(dealer, pace, max_delay)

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
    """Hands each episode's rows to the queue of its shard, in the place of a `Sender`."""

    request_bytes = UPLOAD_BYTES

    def __init__(
        self, dataset: ShardedDataset, lanes: list[RowQueue], pacer: _Pacer | None
    ) -> None:
        self._dataset, self._lanes = dataset, lanes
        # For each running episode, its shard and its chain's. They differ if that one was lost.
        self._placed: dict[int, int] = {}
        self._chains: dict[int, int] = {}
        # The chains' shards for the ended episodes that nothing follows yet, oldest first.
        self._ended: collections.OrderedDict[int, int] = collections.OrderedDict()
        self._remembered = 0
        # Writers that each have few environments must not all begin with the same shard.
        self._turn = secrets.randbelow(len(lanes))
        self.heartbeat_due = 0.0
        self._pacer = pacer
        # The shards that the writer's next rows are expected to go to.
        self._in_use: set[int] = set()
        self.allowance = math.inf
        self.lead: float | None = None

    def id_of(self, episode: int) -> str | None:
        number = self._placed.get(episode)
        return None if number is None else self._lanes[number].id_of(episode)

    def heartbeat(self) -> None:
        """Each shard's own queue keeps its episodes open, so this only sets when to look up."""
        self.heartbeat_due = time.monotonic() + _LOOK_UP_SECONDS

    def ask_limiter(self) -> None:
        if self._pacer:
            self.allowance, self.lead = self._pacer.allowance(self._in_use, ask=True)

    def hurry(self) -> None:
        """Each shard's own queue is hurried with every row that it gets."""

    def send(
        self, parts: list[Pending], report: Callable[[ReplayError], None], can_wait: bool
    ) -> None:
        if parts:
            self._deal(parts)
        if self._pacer:
            self.allowance, self.lead = self._pacer.allowance(self._in_use, ask=False)

    def _deal(self, parts: list[Pending]) -> None:
        (pending,), placed = parts, self._placed
        episodes = [*np.concatenate([pending.episode, pending.ended]).tolist(), *pending.tags]
        if new := sorted(set(episodes) - placed.keys()):
            self._place(new, dict(pending.links.tolist()))
        homes = np.array(list(map(placed.__getitem__, episodes)))
        lanes = {number: self._lanes[number] for number in distinct(homes).tolist()}
        for lane in lanes.values():
            lane.wait_while_full()
        parts.pop()
        for number, lane in lanes.items():
            rows, ends, _ = np.split(homes == number, [len(pending.episode), len(pending)])
            share = pending.select(rows, ends)
            share.tags = {key: tags for key, tags in pending.tags.items() if placed[key] == number}
            lane.put([share])
        self._remembered = max(self._remembered, 2 * (len(placed) + IDLE_CHAINS))
        for episode in pending.ended.tolist():
            del placed[episode]
            self._ended[episode] = self._chains.pop(episode)
        while len(self._ended) > self._remembered:
            self._ended.popitem(last=False)
        for lane in lanes.values():
            lane.hurry()
        self._in_use = {*placed.values()} or {*lanes}

    def _place(self, episodes: list[int], links: dict[int, int]) -> None:
        """Chains are dealt out in turn. One leaves its shard only while that is held up."""
        seating = self._dataset.agreed()
        count = min(len(self._lanes), len(seating.shards))
        shunned = {n for n, lane in enumerate(self._lanes) if lane.held_up}
        live = functools.cache(lambda first: self._dataset.live(seating, first, shunned, count))
        for episode in episodes:
            previous = links.get(episode, -1)
            if (chain := self._chains.get(previous, self._ended.pop(previous, None))) is None:
                chain, self._turn = self._turn % count, self._turn + 1
            self._placed[episode], self._chains[episode] = live(chain), chain


def _id_for(number: int, count: int) -> str:
    """A random id whose home is this shard, where it is looked for first."""
    while home(episode := random_id(), count) != number:
        pass
    return episode


class _Pacer:
    """Works out how many steps a paced writer may add, from the shards that it writes to."""

    def __init__(
        self,
        dataset: ShardedDataset,
        limiters: ShardLimiters,
        lanes: list[RowQueue],
        senders: list[Sender],
    ) -> None:
        self._ring, self._dataset, self._limiters = dataset.ring, dataset, limiters
        self._lanes, self._senders = lanes, senders

    def allowance(self, numbers: set[int], ask: bool) -> tuple[float, float | None]:
        """The least that any of these shards allows, and their lead.

        It goes by their replies to the rows that they were last sent, or it `ask`s them anew.
        """
        allowed = in_parallel(lambda number: self._allowed_by(number, ask), list(numbers))
        steps = dict(zip(numbers, allowed, strict=True))
        # Those with a limiter that has not started cannot tell how many steps the dataset lacks.
        early = [n for n in numbers if steps[n] is None]
        if early:
            lacking = self._start_if_due()
            for number in early:
                sender = self._senders[number]
                steps[number] = math.ceil(lacking * sender.share / len(self._lanes))
        leads = [lead for n in numbers if (lead := self._senders[n].lead) is not None]
        least = min(
            (allowed_steps for allowed_steps in steps.values() if allowed_steps is not None),
            default=1,
        )
        return least, sum(leads) if leads else None

    def _start_if_due(self) -> int:
        try:
            return self._dataset.retrying(
                lambda: self._limiters.start_if_due(self._dataset.seating()), None
            )
        except DatasetGone:
            raise
        except NotFound:
            return 1

    def _allowed_by(self, number: int, ask: bool) -> float | None:
        """None if the shard's limiter has not started."""
        ring, lane, sender = self._ring, self._lanes[number], self._senders[number]
        if sender.allowance == math.inf:
            return math.inf
        shard = self._dataset.seating().shards[number]
        if ring.can_skip(shard):
            return _STEPS_WHILE_LOST
        if not lane.is_sent_within(ring.grace_seconds):
            if ring.allow_lost and not shard.answers():
                return _STEPS_WHILE_LOST
            if ask:
                lane.raise_if_held_up()
            return 0
        if ask:
            try:
                # The lane's thread has nothing to send, and so changes nothing in its sender.
                sender.ask_limiter(ring.grace_seconds if ring.allow_lost else None)
            except Unreachable:
                if not ring.allow_lost:
                    raise
                return _STEPS_WHILE_LOST
        if sender.lead is None and sender.allowance != math.inf:
            return None
        return sender.allowance
