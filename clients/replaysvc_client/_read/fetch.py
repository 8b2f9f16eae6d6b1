"""Fetching: has a mirror or the store plan batches, and finds the frames that they name."""

from __future__ import annotations

import abc
import contextlib
import dataclasses
import logging
import threading
import time
from typing import Any

from replaysvc_client._read.cache import ChunkCache
from replaysvc_client._read.direct import FILES
from replaysvc_client._read.following import Followable, Follower
from replaysvc_client._read.frames import Frames
from replaysvc_core.assemble import Recipe
from replaysvc_core.batches import BatchReply, cursors_from_state, cursors_to_state
from replaysvc_core.errors import NotFound, ReplayError, SampleTimeout, TooLarge
from replaysvc_core.requests import BatchRequest, Channel, DrawBatches, NoteUse
from replaysvc_core.strings import size_of
from replaysvc_core.threads import start_thread

log = logging.getLogger("replaysvc")


# About this much a request: less pays for round trips, more delays the first batch in it.
REQUEST_BYTES = 8 << 20
# Bytes that need no decoding count for less.
_ROWS_DISCOUNT = 2
_WAIT_SLICE = 1.0
_LOG_EVERY = 30.0
_REPORT_SECONDS = 0.5


class Wait:
    """One caller's wait for a dataset to become ready, made of short waits in the store."""

    def __init__(self, timeout: float | None) -> None:
        self._timeout = timeout
        self._started = time.monotonic()
        self._next_log = 0.0
        self._slice = 0.0
        self._brief = False

    def attempt(self, channel: Channel, request: BatchRequest) -> BatchReply | None:
        """The reply, or None to be called again. Raises SampleTimeout when the time is up."""
        try:
            if self._slice and isinstance(request, DrawBatches):
                request = dataclasses.replace(request, wait=self._slice)
            return channel.send(request, self.left())
        except SampleTimeout as error:
            if self._brief:
                raise
            reason = error.details["reason"]
        self.missed(reason)
        return None

    def missed(self, reason: str) -> None:
        """Note that the data is not ready. Raises SampleTimeout when the time is up."""
        waited, left = time.monotonic() - self._started, self.left()
        if left == 0:
            raise SampleTimeout(f"no batch after {self._timeout:g} s: {reason}", reason=reason)
        if waited >= self._next_log:
            log.warning("waiting for a batch: %s", reason)
            self._next_log = waited + _LOG_EVERY
        self._slice = _WAIT_SLICE if left is None else min(left, _WAIT_SLICE)

    def briefly(self) -> Wait:
        """A wait that retries a silent server, but raises at once if the data is not ready."""
        brief = Wait(self.left())
        brief._brief = True
        return brief

    def left(self) -> float | None:
        if self._timeout is None:
            return None
        return max(0.0, self._started + self._timeout - time.monotonic())


class Fetcher(abc.ABC):
    """Gets batches, as recipes, for one sample or stream.

    A call that returns None has waited a little or lost a race, and should be made again.
    """

    # Where fresh windows begin after the batches fetched so far; None unless online.
    cursor: Any

    def __init__(self) -> None:
        # From the last reply: its size, and whether there is a limiter.
        self.received = 0
        self.limited = False
        # For how long ahead it pays to plan batches in one request.
        self.seconds_ahead = 0.0
        # How many batches make a request of a good size.
        self._affordable = 1

    def fetch(self, request: DrawBatches, wait: Wait) -> Recipe | None:
        """The first of the request's batches, as many as suit one round trip."""
        if (count := self._count_for(request)) != request.count:
            request = dataclasses.replace(request, count=count)
        try:
            recipe = self._fetch_batches(request, wait)
        except TooLarge:
            if count == 1:
                raise
            self._affordable = 1
            return None
        if recipe:
            self._affordable = max(1, REQUEST_BYTES * recipe.count // max(1, self.received))
        return recipe

    @abc.abstractmethod
    def request(self, request: DrawBatches, wait: Wait) -> Recipe | None:
        """Make the request as it is."""

    @abc.abstractmethod
    def report(self, note: NoteUse) -> None:
        """Try to tell the store, for its viewer, which batch the caller has taken last."""

    def report_last(self, first: DrawBatches, used: int) -> None:
        """The stream has stopped. Its process may be about to end, so this waits a little."""
        note = NoteUse(first.options, used, first.stream, is_last=True)
        thread = threading.Thread(None, self.report, "replaysvc-request", [note], daemon=True)
        start_thread(thread)
        if thread.is_alive():
            thread.join(_REPORT_SECONDS)

    def _count_for(self, request: DrawBatches) -> int:
        return 1 if self.cursor else min(request.count, self._affordable)

    def _fetch_batches(self, request: DrawBatches, wait: Wait) -> Recipe | None:
        return self.request(request, wait)


class DatasetFetcher(Fetcher):
    """Fetches from one dataset of one store.

    With a cache, it plans for itself where it can. Without one, the chunks that the store must send
    come with their plans.
    """

    def __init__(self, channel: Followable, cache: ChunkCache | None, cursor: Any) -> None:
        super().__init__()
        self._channel = channel
        self._frames = Frames(channel, cache)
        self._follower = cache and Follower(channel, cache)
        # How many plans in a row have named a chunk that was gone before it could be read.
        self._races_lost = 0
        self.cursor = cursor and cursors_to_state(cursors_from_state(cursor))

    def request(self, request: BatchRequest, wait: Wait) -> Recipe | None:
        changes: dict[str, Any] = {}
        if self.cursor:
            changes["online"] = cursors_from_state(self.cursor)
        if self._races_lost:
            # The limiter has been paid for these batches already.
            request = request.with_options(limited=False)
        # A plan that is sent with all its chunks cannot lose, but is far larger, so it comes last.
        if self._races_lost < 2 and (self._follower or FILES.can_read(self._channel)):
            changes["chunks"] = "none" if self._follower else "unsealed"
        self.received, self.limited = 0, False
        if (reply := self._plan(dataclasses.replace(request, **changes), wait)) is None:
            return None
        self.limited = reply.limiter
        self.seconds_ahead = reply.seconds_ahead
        try:
            gathers, self.received = self._frames.gathers(reply)
        except NotFound:
            self._races_lost += 1
            self._affordable = reply.count if reply.limiter else 1
            return None
        self.received += sum(map(size_of, reply.rows.values())) // _ROWS_DISCOUNT
        self._races_lost, self.cursor = 0, reply.online and cursors_to_state(reply.online)
        return Recipe(reply.rows, gathers, reply.count)

    def report(self, note: NoteUse) -> None:
        if self._follower:
            return self._follower.report(note)
        with contextlib.suppress(ReplayError):
            self._channel.send(note, 0)

    def _plan(self, request: BatchRequest, wait: Wait) -> BatchReply | None:
        follower = self._follower
        if not (follower and isinstance(request, DrawBatches)):
            return wait.attempt(self._channel, request)
        if self._races_lost:
            follower.give_up(request)
            return wait.attempt(self._channel, request)
        if reply := follower.batches(request, wait.left()):
            return reply
        started = time.monotonic()
        if reply := wait.attempt(self._channel, request):
            follower.answered(request.options, time.monotonic() - started)
        return reply
