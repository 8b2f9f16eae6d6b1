"""When a stream plans from a mirror of its dataset, and how it keeps that up to date."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import time
from collections.abc import Callable, Hashable
from typing import Protocol

from replaysvc_client._read.cache import ChunkCache
from replaysvc_core.batches import BatchReply
from replaysvc_core.errors import ReplayError, SampleTimeout, Unreachable
from replaysvc_core.options import SampleOptions
from replaysvc_core.requests import Channel, DrawBatches, Follow, NoteUse, Pay
from replaysvc_core.sampling.drawn import MAX_SHOWN_CELLS, Drawn
from replaysvc_core.sampling.episodes import filter_of
from replaysvc_core.sampling.mirror import Mirror

# A stream that makes no more requests than this never has a mirror.
_FIRST_REQUESTS = 3
_ASK_AGAIN_SECONDS = 10.0
_LAGS_BETWEEN_NOTES = 4
_NOTED_STREAMS, _NOTED_REPLIES = 32, 512
# A stream pays the limiter ahead of need only if it takes this many batches within a lag.
_FAST_BATCHES = 32
# By a dataset's name, how often this process has changed it. Mirrors then catch up at once.
OWN_CHANGES: collections.Counter[str] = collections.Counter()


class Followable(Channel, Protocol):
    """A channel that can bring a mirror up to date."""

    def follow(
        self, request: Follow, mirror: Mirror | None, seconds: float | None
    ) -> Mirror | None:
        """That mirror or a new one; None if the store must plan these batches itself."""


class Kept:
    """A mirror, if there is one, and whether it is due to be brought up to date."""

    def __init__(self, name: str) -> None:
        self.mirror: Mirror | None = None
        self._name, self._due, self._own_changes = name, 0.0, 0
        # The rows that have been drawn from it since the store last heard.
        self.sampled_rows = 0

    @property
    def is_behind(self) -> bool:
        return time.monotonic() >= self._due or self._own_changes != OWN_CHANGES[self._name]

    def expire(self) -> None:
        self._due = 0.0

    def follow(
        self,
        update: Callable[[Follow, Mirror | None, float | None], Mirror | None],
        options: SampleOptions,
        max_bytes: int | None,
        seconds: float | None,
    ) -> None:
        started, changes = time.monotonic(), OWN_CHANGES[self._name]
        self.mirror = update(
            Follow(options, None, max_bytes, self.sampled_rows), self.mirror, seconds
        )
        self._due, self._own_changes = started + (self.mirror or Mirror).lag, changes
        self.sampled_rows = 0


class Notes:
    """Tells the viewer of batches that the store has not planned."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        # For each stream and filter: when its next note is due, and the batches not yet passed.
        self._streams: dict[Hashable, tuple[float, collections.deque[Drawn]]] = {}

    def add(self, drawn: Drawn, lag: float) -> None:
        request, options, now = drawn.request, drawn.request.options, time.monotonic()
        used = drawn.last if request.used is None else request.used
        self.forget(request)
        key = request.stream, filter_of(options)
        due, ahead = self._streams.pop(key, (0.0, collections.deque(maxlen=_NOTED_REPLIES)))
        self._streams[key] = now + _LAGS_BETWEEN_NOTES * lag if now >= due else due, ahead
        for old in list(self._streams)[:-_NOTED_STREAMS]:
            self._streams.pop(old, None)
        if options.batch_size * options.width <= MAX_SHOWN_CELLS and options.fields != []:
            ahead.append(drawn)
        with contextlib.suppress(IndexError):
            while ahead[0].request.options.seed != options.seed or ahead[0].last < used:
                ahead.popleft()
        if now >= due:
            self.send(NoteUse(options, used, request.stream))

    def forget(self, request: DrawBatches) -> None:
        """These batches are being planned again."""
        with contextlib.suppress(LookupError):
            ahead = self._streams[request.stream, filter_of(request.options)][1]
            while ahead[-1].last >= request.index:
                ahead.pop()

    def send(self, note: NoteUse) -> None:
        with contextlib.suppress(ReplayError):
            self._channel.send(self.filled(note), 0)

    def filled(self, note: NoteUse) -> NoteUse:
        found = self._streams.get((note.stream, filter_of(note.options)))
        for drawn in found[1].copy() if found else ():
            if drawn.request.index <= note.used <= drawn.last:
                batch, options = drawn.batch(note.used), drawn.request.options
                if len(batch["number"]):
                    note = dataclasses.replace(note, options=options, batch=batch)
        return note


class Follower:
    """Answers one fetcher's requests for batches where it can. The store answers the others.

    Loading a mirror takes no more time than the store's answers have, so short streams pay little.
    """

    def __init__(self, channel: Followable, cache: ChunkCache) -> None:
        self._channel, self._cache = channel, cache
        # Those that the store has taken, and so has checked.
        self._options: SampleOptions | None = None
        self._kept, self._notes = Kept(channel.name), Notes(channel)
        self._requests, self._seconds_to_spend, self._ask_again = 0, 0.0, 0.0
        # The rows that the limiter has been paid for, and that have not been drawn.
        self._credit = 0

    def batches(self, request: DrawBatches, retry_seconds: float | None) -> BatchReply | None:
        """None if the store must be asked."""
        if request.used is None or request.options != self._options:
            return None
        if self._should_follow():
            self._follow(request.options, retry_seconds)
        if not ((mirror := self._kept.mirror) and mirror.is_complete):
            return None
        try:
            mirror.planner.ready(request.options)
        except SampleTimeout:
            self._kept.expire()
            return None
        if request.options.limited and mirror.empty_reply.limiter:
            if not (count := self._paid_for(request, retry_seconds)):
                return None
            request = request.at_most(count)
        reply, drawn = mirror.batches(request)
        self._kept.sampled_rows += len(drawn.is_first) * request.options.length
        self._notes.add(drawn, mirror.lag)
        return reply

    def answered(self, options: SampleOptions, seconds: float) -> None:
        """The store has given batches with these options, in this time."""
        if options != self._options:
            self._drop()
            self._options, self._requests = options, 0
        self._requests += 1
        self._seconds_to_spend = min(self._seconds_to_spend + seconds, Mirror.lag)

    def give_up(self, request: DrawBatches) -> None:
        """The plan of these batches named rows that have gone, so the mirror is behind."""
        self._kept.expire()
        self._notes.forget(request)

    def report(self, note: NoteUse) -> None:
        self._notes.send(note)

    def _paid_for(self, request: DrawBatches, retry_seconds: float | None) -> int:
        count, rows = request.shape[0], request.shape[1] * request.options.length
        if request.only and request.count > 1:
            return 0
        if self._credit < rows:
            lately = self._kept.sampled_rows // rows
            pay = Pay(rows, count, lately * (lately >= _FAST_BATCHES))
            with contextlib.suppress(SampleTimeout):
                self._credit += rows * self._channel.send(pay, retry_seconds)
        count = min(count, self._credit // rows)
        self._credit -= count * rows
        return count

    def _should_follow(self) -> bool:
        if (mirror := self._kept.mirror) and mirror.is_complete:
            return self._kept.is_behind
        is_worth = self._requests >= _FIRST_REQUESTS and self._seconds_to_spend > 0
        return is_worth and time.monotonic() >= self._ask_again

    def _follow(self, options: SampleOptions, retry_seconds: float | None) -> None:
        started, room, kept = time.monotonic(), self._cache.room_for(self), self._kept
        try:
            kept.follow(self._channel.follow, options, room, retry_seconds)
        except Unreachable:
            raise
        except ReplayError:
            # The request for batches will say what is wrong, or wait for it to pass.
            kept.mirror = None
        if not kept.mirror or kept.mirror.nbytes > room:
            self._drop()
            self._ask_again = started + _ASK_AGAIN_SECONDS
            return
        self._cache.reserve(self, kept.mirror.nbytes)
        if not kept.mirror.is_complete:
            self._seconds_to_spend -= time.monotonic() - started

    def _drop(self) -> None:
        self._kept.mirror = None
        self._cache.reserve(self, 0)
