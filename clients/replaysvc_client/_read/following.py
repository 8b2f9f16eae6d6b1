"""When a stream plans from a mirror of its dataset, and how it keeps that up to date."""

from __future__ import annotations

import collections
import contextlib
import time

from replaysvc_client._read.cache import ChunkCache
from replaysvc_core.batches import BatchReply, Position
from replaysvc_core.errors import ReplayError, SampleTimeout, Unreachable
from replaysvc_core.options import SampleOptions
from replaysvc_core.requests import Channel, DrawBatches, Follow, NoteUse
from replaysvc_core.sampling.drawn import MAX_SHOWN_CELLS, Drawn
from replaysvc_core.sampling.mirror import Mirror

# No batch is planned from a mirror that was brought up to date longer ago than this.
LAG_SECONDS = 0.25
# A stream that makes no more requests than this never has a mirror.
_FIRST_REQUESTS = 3
_ASK_AGAIN_SECONDS = 10.0
_REPORT_SECONDS = 1.0
# By a dataset's name, how often this process has changed it. Mirrors then catch up at once.
OWN_CHANGES: collections.Counter[str] = collections.Counter()


class Follower:
    """Answers one fetcher's requests for batches where it can. The store answers the others.

    Loading a mirror takes no more time than the store's answers have, so short streams pay little.
    """

    def __init__(self, channel: Channel, cache: ChunkCache) -> None:
        self._channel, self._cache = channel, cache
        # Those that the store has taken, and so has checked.
        self._options: SampleOptions | None = None
        self._mirror: Mirror | None = None
        self._position: Position | None = None
        self._is_complete, self._requests, self._seconds_to_spend = False, 0, 0.0
        self._due = self._report_due = 0.0
        self._own_changes = self._sampled_rows = 0
        self._drawn: collections.deque[Drawn] = collections.deque()

    def batches(self, request: DrawBatches, retry_seconds: float | None) -> BatchReply | None:
        """None if the store must be asked."""
        if request.used is None or request.options != self._options:
            return None
        if self._should_follow():
            self._follow(request.options, retry_seconds)
        if not (self._mirror and self._is_complete):
            return None
        try:
            reply, drawn = self._mirror.batches(request)
        except SampleTimeout:
            self.expire()
            return None
        self._sampled_rows += len(drawn.is_first) * request.options.length
        self._drawn.append(drawn)
        while self._drawn and self._drawn[0].last < request.used:
            self._drawn.popleft()
        if time.monotonic() >= self._report_due:
            self.report(request.options, request.used)
        return reply

    def answered(self, options: SampleOptions, seconds: float) -> None:
        """The store has given batches with these options, in this time."""
        if options != self._options:
            self._drop()
            self._options, self._requests = options, 0
        self._requests += 1
        self._seconds_to_spend = min(self._seconds_to_spend + seconds, LAG_SECONDS)

    def expire(self) -> None:
        """The mirror is known to be behind."""
        self._own_changes = -1

    def report(self, options: SampleOptions, used: int) -> None:
        self._report_due, note = time.monotonic() + _REPORT_SECONDS, NoteUse(options, used)
        for drawn in self._drawn if options.batch_size * options.width <= MAX_SHOWN_CELLS else ():
            if drawn.request.index <= used <= drawn.last:
                batch = drawn.batch(used)
                note.batch = batch if len(batch["number"]) else None
        with contextlib.suppress(ReplayError):
            self._channel.send(note, 0)

    def _should_follow(self) -> bool:
        is_due = time.monotonic() >= self._due
        if self._is_complete:
            return is_due or self._own_changes != OWN_CHANGES[self._channel.name]
        is_worth = self._requests >= _FIRST_REQUESTS and self._seconds_to_spend > 0
        return is_worth and (is_due or self._mirror is not None)

    def _follow(self, options: SampleOptions, retry_seconds: float | None) -> None:
        started, changes = time.monotonic(), OWN_CHANGES[self._channel.name]
        request = Follow(options, self._position, self._cache.room_for(self), self._sampled_rows)
        try:
            delta = self._channel.send(request, retry_seconds)
        except Unreachable:
            raise
        except ReplayError:
            # The request for batches will say what is wrong, or wait for it to pass.
            delta = None
        self._sampled_rows = 0
        if delta is None:
            self._drop()
            self._due = started + _ASK_AGAIN_SECONDS
            return
        if delta.start:
            self._mirror = Mirror(self._channel.name, *delta.start)
        assert self._mirror
        self._mirror.apply(delta)
        self._cache.reserve(self, self._mirror.nbytes)
        self._position, self._is_complete = delta.position, delta.is_complete
        self._due, self._own_changes = started + LAG_SECONDS, changes
        if not delta.is_complete:
            self._seconds_to_spend -= time.monotonic() - started

    def _drop(self) -> None:
        self._mirror, self._position, self._is_complete = None, None, False
        self._cache.reserve(self, 0)
