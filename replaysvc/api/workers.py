"""Runs the service's blocking calls off the event loop, on threads shared out by dataset."""

import asyncio
import collections
import contextlib
import math
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar
from urllib.parse import unquote

import numpy as np
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from replaysvc.api.bodies import JSON_GROWTH
from replaysvc.api.flow import HOLD, SMALL_BYTES, Flow, Hold
from replaysvc.api.parts import Parts
from replaysvc.api.waits import Waits
from replaysvc.engine.call import Call, Learner
from replaysvc.engine.service import Service
from replaysvc_core.errors import InvalidInput, SampleTimeout, Unreachable
from replaysvc_core.identity import (
    DATASET_HEADER,
    LABEL_HEADER,
    MAX_LABEL,
    PARTS_HEADER,
    REQUEST_HEADER,
    DatasetRef,
    RequestId,
)
from replaysvc_core.messages import Buffer

T = TypeVar("T")
# For each kind of work, the threads that one dataset may use. Writers mostly wait for the same
# fsync, so many threads are cheap and make large groups. "bulk" is rows and weights.
_THREADS = {"write": 64, "sample": 8, "query": 4, "bulk": 4, "viewer": 4, "status": 4, "shards": 4}
# This many datasets may be stuck at once before the others run short of threads.
_SHARES = 8
_RECHECK_SECONDS = 0.01
_JOINED_AT_ONCE = 4 << 20


class HttpCall(Call):
    """A call that came over HTTP."""

    def __init__(self, http: Request, name: str = "") -> None:
        headers, host = http.headers, http.client.host if http.client else ""
        self.http = http
        self.hold: Hold = http.scope[HOLD]
        # What the client calls itself, if anything.
        self.label = unquote(headers.get(LABEL_HEADER, ""))[:MAX_LABEL]
        id = RequestId.from_text(text) if (text := headers.get(REQUEST_HEADER)) else None
        ref = DatasetRef(name, headers.get(DATASET_HEADER))
        super().__init__(ref, id, Learner(self.label or host, host), self.hold.reserve)

    def identified(self, response: Response) -> Response:
        """Tell the client which dataset has answered."""
        if identity := self.ref.identity:
            response.raw_headers.append((DATASET_HEADER.encode(), identity.encode("latin-1")))
        return response


class ThreadPools:
    """The threads on which requests call the service, and the count of those that wait.

    Each call makes its whole reply on its thread, since encoding one may be slow too.
    """

    def __init__(self, service: Service) -> None:
        self.service = service
        self.limits = service.limits
        self.flow = Flow(self.limits.max_decoded_bytes)
        self.parts = Parts(service.store)
        # Separate pools, so that a slow disk under the writers does not hold up samples.
        self._pools = {
            kind: ThreadPoolExecutor(count * _SHARES, f"replaysvc-{kind}")
            for kind, count in _THREADS.items()
        }
        self._shares: weakref.WeakValueDictionary[tuple[str, str], asyncio.Semaphore]
        self._shares = weakref.WeakValueDictionary()
        self.waiting: collections.Counter[str] = collections.Counter()
        self.waited_seconds = 0.0
        self.waits = Waits()

    def stop(self) -> None:
        """Send waiting requests away, so that they do not hold up a shutdown."""
        self.flow.stopping = True
        self.service.store.notify()

    async def read(
        self, call: HttpCall, reply: Callable[[], Response], kind: str = "query"
    ) -> Response:
        return call.identified(await self.run(kind, call.ref.name, reply))

    async def write(
        self, call: HttpCall, reply: Callable[[Buffer], Response], kind: str = "write"
    ) -> Response:
        """Run a write on the request's body."""
        with self.waits.writing(call.http.scope, call.label):
            body = await self.body(call)
            with self._counted("writes"):
                return call.identified(await self.run(kind, call.ref.name, lambda: reply(body)))

    async def parsed(self, call: HttpCall, parse: Callable[[Buffer], T]) -> T:
        """What `parse` makes of the body of a request that changes nothing."""
        body = await self.body(call)
        if len(body) <= SMALL_BYTES:
            return parse(body)
        await call.hold.reserve_soon(JSON_GROWTH * len(body))
        call.hold.stop_waiting()
        return await self.run("query", call.ref.name, lambda: parse(body))

    async def run(self, kind: str, dataset: str, job: Callable[[], T]) -> T:
        async with self._share(kind, dataset):
            return await asyncio.get_running_loop().run_in_executor(self._pools[kind], job)

    async def view(self, call: HttpCall, reply: Callable[[], Response]) -> Response:
        """A read for the viewer. One that the page has cancelled by its turn is not carried out."""
        async with self._share("viewer", call.ref.name):
            if await call.http.is_disconnected():
                raise ClientDisconnect
            return await asyncio.get_running_loop().run_in_executor(self._pools["viewer"], reply)

    def _share(self, kind: str, dataset: str) -> asyncio.Semaphore:
        if (share := self._shares.get((kind, dataset))) is None:
            share = self._shares[kind, dataset] = asyncio.Semaphore(_THREADS[kind])
        return share

    async def when_ready(
        self, call: HttpCall, timeout: float | None, reply: Callable[[], Response]
    ) -> Response:
        """Try again after each change, for as long as `reply` raises SampleTimeout."""
        try:
            return await self._try_sample(call, reply)
        except SampleTimeout:
            if timeout == 0:
                raise
        loop, changed = asyncio.get_running_loop(), asyncio.Event()
        started = loop.time()
        deadline = started + (math.inf if timeout is None else timeout)

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # The loop has just closed.
                loop.call_soon_threadsafe(changed.set)

        with self._counted("samples"), self.service.store.watching(call.ref.name, wake):
            while not self.flow.stopping and not await call.http.is_disconnected():
                changed.clear()
                try:
                    return await self._try_sample(call, reply)
                except SampleTimeout:
                    if (now := loop.time()) >= deadline:
                        raise
                await asyncio.sleep(_RECHECK_SECONDS)
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(changed.wait(), min(deadline - loop.time(), 1.0))
                self.waited_seconds += loop.time() - now
        raise Unreachable("the server is stopping")

    async def _try_sample(self, call: HttpCall, reply: Callable[[], Response]) -> Response:
        try:
            response = await self.read(call, reply, "sample")
        except SampleTimeout as error:
            self.flow.release(call.hold)
            reason = error.details.get("reason", str(error))
            self.waits.must_wait(call.http.scope, "sample", call.label, reason)
            raise
        self.waits.may_go_on(call.http.scope)
        return response

    async def body(self, call: HttpCall) -> Buffer:
        """The request's body. It counts against the memory as it arrives, and no sooner."""
        headers, hold = call.http.headers, call.hold
        limit, what = "max_request_bytes", "the size of the request in bytes"
        if "json" in headers.get("content-type", ""):
            limit = min(limit, "max_json_bytes", key=lambda name: getattr(self.limits, name))
        if headers.get("content-encoding", "identity") != "identity":
            raise InvalidInput("Content-Encoding is not supported: send the body as it is")
        if id := headers.get(PARTS_HEADER):
            return await self.run("write", call.ref.name, lambda: self.parts.read(id, hold.reserve))
        self.limits.check(limit, int(headers.get("content-length", 0)), what)
        pieces, size = [], 0
        hold.wait_for_peer()
        try:
            async for piece in call.http.stream():
                size += len(piece)
                self.limits.check(limit, size, what)
                await hold.reserve_soon(len(piece))
                hold.moved(len(piece))
                pieces.append(piece)
        finally:
            hold.stop_waiting()
        if size <= _JOINED_AT_ONCE:
            return b"".join(pieces)
        return await self.run("write", call.ref.name, lambda: _joined(pieces, size))

    @contextlib.contextmanager
    def _counted(self, kind: str) -> Iterator[None]:
        if self.waiting[kind] >= self.limits.max_waiting_requests:
            raise Unreachable(
                f"{self.waiting[kind]} {kind} are waiting already (max_waiting_requests)",
                limit="max_waiting_requests",
            )
        self.waiting[kind] += 1
        try:
            yield
        finally:
            self.waiting[kind] -= 1


def _joined(pieces: list[bytes], size: int) -> Buffer:
    """Each piece is let go once it is copied, so that the body is never in memory twice."""
    body = np.empty(size, np.uint8).data
    while pieces:
        piece = pieces.pop()
        size -= len(piece)
        body[size : size + len(piece)] = piece
    return body
