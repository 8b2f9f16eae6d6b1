"""Merged appends: writers' small uploads that wait together share one admission and one fsync.

They are most of a busy server's requests, so they are taken in front of the application. If
anything is wrong with a group, none of it is stored, and the application serves each by itself.
"""

import asyncio
import contextlib
import dataclasses
import functools
import logging
import re
import time
from collections.abc import Sequence

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from replaysvc.api.access import Guard
from replaysvc.api.bodies import BINARY
from replaysvc.api.flow import Hold
from replaysvc.api.metrics import Metrics
from replaysvc.api.workers import ThreadPools
from replaysvc.engine.call import Call
from replaysvc_core.errors import TooLarge
from replaysvc_core.identity import DATASET_HEADER, SEAT_HEADER, DatasetRef
from replaysvc_core.messages import encode_message
from replaysvc_core.requests import PROTOCOL, Append
from replaysvc_core.small_uploads import SMALL_BYTES, unpack_together
from replaysvc_core.upload import AppendReply, decompressed
from replaysvc_core.wire import to_message

log = logging.getLogger("replaysvc")
# An upload that is in no hurry waits this long for others, if they have been coming as often.
LINGER_SECONDS = 0.025
# A group's memory is not counted with that of requests, so it is bounded here.
_GROUP_UPLOADS, _GROUP_DECODED_BYTES = 128, 32 << 20
_PATH = re.compile(f"/python/{PROTOCOL}/datasets/([^/]+)/{Append.operation}")
_IDENTITY = DATASET_HEADER.encode()
_SEAT = SEAT_HEADER.encode()
# A dataset's name and identity, and the seat that its writers take this server for.
_Key = tuple[str, bytes, bytes]
# The two messages of a response.
_Reply = tuple[Message, Message]


@dataclasses.dataclass
class _Queue:
    """One dataset's uploads that are waiting, each with the future of its reply."""

    waiting: list[tuple[bytes, asyncio.Future[_Reply | None]]]
    # Is set once they are to wait no longer.
    is_due: asyncio.Event
    # The task that empties it, and that ends once none have come for a while.
    task: asyncio.Task[None] | None = None


class Merging:
    """ASGI middleware, and the outermost."""

    def __init__(self, app: ASGIApp, guard: Guard, workers: ThreadPools, metrics: Metrics) -> None:
        self._app, self._guard, self._workers, self._metrics = app, guard, workers, metrics
        self._latency = metrics.latency.labels(Append.operation, 200)
        self._queues: dict[_Key, _Queue] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not (key := self._key(scope)):
            return await self._app(scope, receive, send)
        if (queue := self._queues.get(key)) is None:
            queue = self._queues[key] = _Queue([], asyncio.Event())
            queue.task = asyncio.create_task(self._empty(key))
            return await self._app(scope, receive, send)
        started, hold = time.perf_counter(), Hold(self._workers.flow, scope["client"])
        hold.wait_for_peer()
        try:
            messages = [await receive()]
            while messages[-1].get("more_body"):
                messages.append(await receive())
        finally:
            hold.stop_waiting()
        if messages[-1]["type"] == "http.request" and self._queues.get(key) is queue:
            body = b"".join([message["body"] for message in messages])
            if reply := await self._stored(queue, body, can_wait=scope["query_string"] == b"soon"):
                self._latency.observe(time.perf_counter() - started)
                await send(reply[0])
                return await send(reply[1])

        async def again() -> Message:
            return messages.pop(0) if messages else await receive()

        await self._app(scope, again, send)

    def _key(self, scope: Scope) -> _Key | None:
        """None unless it is a small upload, from a writer that may write."""
        if scope.get("query_string") not in (b"now", b"soon") or scope["method"] != "POST":
            return None
        path, headers = _PATH.fullmatch(scope["path"]), dict(scope["headers"])
        size, limits = int(headers.get(b"content-length", 0)), self._workers.limits
        if (
            path
            and _IDENTITY in headers
            and 0 < size <= min(SMALL_BYTES, limits.max_request_bytes)
            and self._workers.waiting["writes"] < limits.max_waiting_requests
            and self._guard.lets_write(scope)
        ):
            return path[1], headers[_IDENTITY], headers.get(_SEAT, b"")
        return None

    async def _stored(self, queue: _Queue, body: bytes, can_wait: bool) -> _Reply | None:
        reply: asyncio.Future[_Reply | None] = asyncio.get_running_loop().create_future()
        queue.waiting.append((body, reply))
        if not can_wait or len(queue.waiting) >= _GROUP_UPLOADS:
            queue.is_due.set()
        self._workers.waiting["writes"] += 1
        try:
            return await reply
        finally:
            self._workers.waiting["writes"] -= 1

    async def _empty(self, key: _Key) -> None:
        queue = self._queues[key]
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(LINGER_SECONDS):
                    await queue.is_due.wait()
            group, queue.waiting = queue.waiting[:_GROUP_UPLOADS], queue.waiting[_GROUP_UPLOADS:]
            is_patient = not queue.is_due.is_set()
            if not queue.waiting:
                queue.is_due.clear()
            if not group:
                del self._queues[key]
                return
            job = functools.partial(self._store, key, [body for body, _ in group], is_patient)
            replies: Sequence[_Reply | None] = [None] * len(group)
            try:
                replies = await self._workers.run("write", key[0], job)
            except Exception as error:
                log.debug("%d uploads are served one by one: %s", len(group), error)
            for (_, future), reply in zip(group, replies, strict=True):
                if not future.cancelled():
                    future.set_result(reply)

    def _store(self, key: _Key, bodies: list[bytes], is_patient: bool) -> list[_Reply]:
        call = Call(DatasetRef(key[0], key[1].decode("latin-1"), key[2].decode("latin-1")))
        service = self._workers.service
        service.check_seat(call)
        upload = decompressed(unpack_together(bodies), self._check_size)
        reply = service.append_decoded(call, upload, is_patient=is_patient)
        first = rest = _response(call, reply)
        if reply.asks_balance:
            rest = _response(call, dataclasses.replace(reply, asks_balance=False))
        self._metrics.sent.inc(len(rest[1]["body"]) * len(bodies))
        return [first, *[rest] * (len(bodies) - 1)]

    def _check_size(self, nbytes: int) -> None:
        if nbytes > min(_GROUP_DECODED_BYTES, self._workers.limits.max_decoded_bytes):
            raise TooLarge("together they are too large")


def _response(call: Call, reply: AppendReply) -> _Reply:
    body = b"".join(encode_message(to_message(reply)))
    headers = [
        (b"content-length", b"%d" % len(body)),
        (b"content-type", BINARY.encode()),
        (_IDENTITY, str(call.ref.identity).encode()),
    ]
    start = {"type": "http.response.start", "status": 200, "headers": headers}
    return start, {"type": "http.response.body", "body": body}
