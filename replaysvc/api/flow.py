"""Bounds what peers can hold: the memory of all requests and replies, and the time of each.

Every request has a `Hold`, which counts its bytes against one budget and notes when the server is
waiting for the peer. `Flow.tick` cuts off peers that are too slow, and sooner if others need
their memory.
"""

import asyncio
import logging
import threading
import time
import weakref
from collections.abc import Collection
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from replaysvc_core.errors import Unreachable

log = logging.getLogger("replaysvc")
HOLD = "replaysvc.hold"
# A request may have this much without counting, since every connection has buffers as large.
SMALL_BYTES = 1 << 16
# A peer may be silent this long. Each `_SLOWEST_RATE` bytes that it moves win back one second.
_STALL_SECONDS = 30.0
_SLOWEST_RATE = 4096
# While a request waits for memory: the same, at a rate that moves a hold in `_HURRIED_SECONDS`.
_HURRIED_STALL_SECONDS = 1.0
_HURRIED_SECONDS = 60.0
# Between requests. Longer than a client's pauses, so that it rarely finds its connection closed.
KEEP_ALIVE_SECONDS = 75
_PIECE_BYTES = 1 << 18
_POLL_SECONDS = 0.01


class Hold:
    """One request's share of the memory, and its peer's deadlines."""

    def __init__(self, flow: "Flow", peer: Any) -> None:
        self._flow = flow
        self.peer = peer
        self.nbytes = 0
        # When the peer is cut off, and when it is if memory is short.
        self.deadline = self.hurried_deadline = 0.0

    def reserve(self, nbytes: int) -> None:
        """Wait, on a worker's thread, until the request may have this much more."""
        while not self._flow.grant(self, self.nbytes + nbytes):
            time.sleep(_POLL_SECONDS)

    async def reserve_soon(self, nbytes: int) -> None:
        """As `reserve`, on the event loop. The wait does not count against the peer."""
        while not self._flow.grant(self, self.nbytes + nbytes):
            self.wait_for_peer()
            await asyncio.sleep(_POLL_SECONDS)

    def resize(self, nbytes: int) -> None:
        """Count exactly this much from now on, which has been allocated already."""
        self._flow.grant(self, nbytes, force=True)

    def wait_for_peer(self) -> None:
        now = time.monotonic()
        self.deadline, self.hurried_deadline = now + _STALL_SECONDS, now + _HURRIED_STALL_SECONDS
        self._flow.awaited.add(self)

    def moved(self, nbytes: int) -> None:
        """Note the peer's progress."""
        now = time.monotonic()
        self.deadline = min(now + _STALL_SECONDS, self.deadline + nbytes / _SLOWEST_RATE)
        earned = _HURRIED_SECONDS * nbytes / max(1, self.nbytes)
        self.hurried_deadline = min(
            now + _HURRIED_STALL_SECONDS,
            max(now - _HURRIED_STALL_SECONDS, self.hurried_deadline) + earned,
        )

    def stop_waiting(self) -> None:
        self._flow.awaited.discard(self)


class Flow:
    """The budget of bytes, and the requests that are waiting for their peers.

    The oldest request that holds anything always gets what it asks for, so that some request can
    always finish. All the others share the budget, of which large ones leave a quarter free.
    """

    def __init__(self, budget: int) -> None:
        self._budget = budget
        # Protects the holds, which are in order of age, and their total.
        self._lock = threading.Lock()
        self._holds: dict[Hold, int] = {}
        self.used = 0
        self._short_until = 0.0
        # Only the event loop uses these. For each connection: its last request, and since when
        # it has had no other.
        self.awaited: set[Hold] = set()
        self._idle: weakref.WeakKeyDictionary[Any, tuple[int, float]] = weakref.WeakKeyDictionary()
        self._next_look = 0.0
        self.cut_off = 0
        self.stopping = False

    def grant(self, hold: Hold, total: int, *, force: bool = False) -> bool:
        """Let a hold have `total` bytes if they fit. Raises Unreachable once the server stops."""
        if total <= SMALL_BYTES and hold.nbytes <= SMALL_BYTES:
            hold.nbytes = total
            return True
        with self._lock:
            # A request that has to wait takes its place in the order all the same.
            held = self._holds.setdefault(hold, 0)
            oldest, oldest_bytes = next(iter(self._holds.items()))
            share = self._budget if total <= self._budget // 16 else self._budget * 3 // 4
            if force or hold is oldest or self.used - oldest_bytes - held + total <= share:
                self.used += total - held
                hold.nbytes = self._holds[hold] = total
                if total <= SMALL_BYTES:
                    self.used -= self._holds.pop(hold)
                return True
        if self.stopping:
            raise Unreachable("the server is stopping")
        self._short_until = time.monotonic() + 10 * _POLL_SECONDS
        return False

    def release(self, hold: Hold) -> None:
        self.awaited.discard(hold)
        hold.nbytes = 0
        if hold in self._holds:
            with self._lock:
                self.used -= self._holds.pop(hold)

    def tick(self, connections: Collection[Any]) -> None:
        """Cut off the slow among uvicorn's connections. Call it often, on the event loop."""
        now = time.monotonic()
        slow = {
            hold.peer
            for hold in self.awaited
            if now > hold.deadline
            or (hold.hurried_deadline < now < self._short_until and hold.nbytes > SMALL_BYTES)
        }
        if now >= self._next_look:
            self._next_look = now + 1
            slow.update(c.client for c in connections if self._has_idled_too_long(c, now))
        for connection in [c for c in connections if c.client in slow] if slow else ():
            log.info("cutting off %s, which is silent or too slow", connection.client)
            self.cut_off += 1
            connection.transport.abort()

    def _has_idled_too_long(self, connection: Any, now: float) -> bool:
        """uvicorn waits for ever for the rest of a request's head, and to send a reply's end."""
        cycle = connection.cycle
        if cycle and not cycle.response_complete:
            self._idle.pop(connection, None)
            return False
        # A reference to the request itself would keep its memory.
        mark = cycle.scope.setdefault("replaysvc.seen", now) if cycle else 0
        last, since = self._idle.get(connection, (None, now))
        if last != mark:
            self._idle[connection], since = (mark, now), now
        return now - since > (KEEP_ALIVE_SECONDS + 5 if cycle else _STALL_SECONDS)


class Paced:
    """ASGI middleware that gives each request its `Hold`, and sends large replies in pieces."""

    def __init__(self, app: ASGIApp, flow: Flow) -> None:
        self._app = app
        self._flow = flow

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        hold = scope[HOLD] = Hold(self._flow, scope["client"])

        async def paced(message: Message) -> None:
            if message["type"] == "http.response.start":
                hold.resize(int(dict(message["headers"]).get(b"content-length", 0)))
                hold.wait_for_peer()
            body = message.get("body", b"")
            if hold.nbytes <= SMALL_BYTES or not body:
                return await send(message)
            # Each `send` first waits for the socket to take nearly all that came before. What is
            # left is in the tail, a copy, and so the whole reply is free when the hold ends.
            view, more = memoryview(body), message.get("more_body", False)
            tail = len(view) if more else max(0, len(view) - SMALL_BYTES)
            for start in range(0, tail, _PIECE_BYTES):
                piece = view[start : min(start + _PIECE_BYTES, tail)]
                await send({**message, "body": piece, "more_body": True})
                hold.moved(len(piece))
            if not more:
                await send({**message, "body": bytes(view[tail:])})

        try:
            await self._app(scope, receive, paced)
        finally:
            self._flow.release(hold)
