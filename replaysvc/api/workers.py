"""Runs the service's blocking calls off the event loop, with bounded memory and waiting."""

import asyncio
import collections
import contextlib
import functools
import math
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, ParamSpec, TypeVar

from starlette.requests import Request
from starlette.types import Scope

from replaysvc.engine.service import Service
from replaysvc_client._core.frames import Buffer
from replaysvc_client.errors import InvalidInput, SampleTimeout, Unreachable

T = TypeVar("T")
P = ParamSpec("P")
# Writers mostly wait for the same fsync, so many threads are cheap and make large groups.
_WRITE_THREADS = 64
_READ_THREADS = 8
# Bodies up to this size are read without reserving memory.
_SMALL_BODY = 1 << 16
_STALL_SECONDS = 30.0
_RECHECK_SECONDS = 0.01
# A waiting sample tries again every second, so one that is silent for longer has gone.
_GONE_SECONDS = 2.5
_SLOW_WRITE_SECONDS = 1.0
_MAX_REMEMBERED = 4096


class ThreadPools:
    """The threads on which requests call the service, and the count of those that wait."""

    def __init__(self, service: Service) -> None:
        self.service = service
        self.limits = service.limits
        # Separate pools, so that a slow disk under the writers does not hold up samples.
        self._writers = ThreadPoolExecutor(_WRITE_THREADS, "replaysvc-write")
        self._readers = ThreadPoolExecutor(_READ_THREADS, "replaysvc-read")
        self._body_freed = asyncio.Condition()
        self._body_bytes = 0
        self._stopping = False
        self.waiting: collections.Counter[str] = collections.Counter()
        self.waited_seconds = 0.0
        self.waits = Waits()

    def stop(self) -> None:
        """Send waiting samples away, so that they do not hold up a shutdown."""
        self._stopping = True
        self.service.store.notify()

    async def read(self, call: Callable[P, T], *arguments: P.args, **keywords: P.kwargs) -> T:
        job = functools.partial(call, *arguments, **keywords)
        return await asyncio.get_running_loop().run_in_executor(self._readers, job)

    async def write(self, request: Request, call: Callable[[Buffer], T]) -> T:
        """Run a write on the request's body."""
        with self._counted("writes"):
            self.waits.write_began(request.scope)
            try:
                async with self.body(request) as body:
                    loop = asyncio.get_running_loop()
                    return await loop.run_in_executor(self._writers, call, body)
            finally:
                self.waits.ended(request.scope)

    async def when_ready(self, request: Request, timeout: float | None, call: Callable[[], T]) -> T:
        """Try `call` again after each change, for as long as it raises SampleTimeout."""
        try:
            return await self._try_sample(request, call)
        except SampleTimeout:
            if timeout == 0:
                raise
        loop, changed = asyncio.get_running_loop(), asyncio.Event()
        started = loop.time()
        deadline = started + (math.inf if timeout is None else timeout)

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # The loop has just closed.
                loop.call_soon_threadsafe(changed.set)

        with self._counted("samples"), self.service.store.watching(wake):
            while not self._stopping and not await request.is_disconnected():
                changed.clear()
                try:
                    return await self._try_sample(request, call)
                except SampleTimeout:
                    if (now := loop.time()) >= deadline:
                        raise
                await asyncio.sleep(_RECHECK_SECONDS)
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(changed.wait(), min(deadline - loop.time(), 1.0))
                self.waited_seconds += loop.time() - now
        raise Unreachable("the server is stopping")

    async def _try_sample(self, request: Request, call: Callable[[], T]) -> T:
        try:
            result = await self.read(call)
        except SampleTimeout as error:
            # The viewer's own look at a batch is no learner's wait.
            if "replaysvc-viewer" not in request.headers:
                self.waits.sample_waits(request.scope, error.details.get("reason", str(error)))
            raise
        self.waits.ended(request.scope)
        return result

    @contextlib.asynccontextmanager
    async def body(self, request: Request) -> AsyncIterator[Buffer]:
        """The request's body, read once it fits in memory beside the others."""
        limit, what = "max_request_bytes", "the size of the request in bytes"
        if "json" in request.headers.get("content-type", ""):
            limit = min(limit, "max_json_bytes", key=lambda name: getattr(self.limits, name))
        if request.headers.get("content-encoding", "identity") != "identity":
            raise InvalidInput("Content-Encoding is not supported: send the body as it is")
        size = int(request.headers.get("content-length", 0))
        self.limits.check(limit, size, what)
        if "transfer-encoding" in request.headers:
            size = getattr(self.limits, limit) // 2
        if size <= _SMALL_BODY and "transfer-encoding" not in request.headers:
            yield await request.body()
            return
        async with self._reserved(size):
            yield await self._read_large(request, limit, what)

    async def _read_large(self, request: Request, limit: str, what: str) -> bytes:
        """A client that stalls must not keep its memory for ever."""
        parts, received = [], 0
        try:
            async with asyncio.timeout(_STALL_SECONDS) as stall:
                async for part in request.stream():
                    received += len(part)
                    self.limits.check(limit, received, what)
                    parts.append(part)
                    stall.reschedule(asyncio.get_running_loop().time() + _STALL_SECONDS)
        except TimeoutError:
            raise Unreachable(f"the body stalled for {_STALL_SECONDS:g} s") from None
        return b"".join(parts)

    @contextlib.asynccontextmanager
    async def _reserved(self, size: int) -> AsyncIterator[None]:
        async with self._body_freed:
            await self._body_freed.wait_for(
                lambda: self._body_bytes + size <= self.limits.max_request_bytes
            )
            self._body_bytes += size
        try:
            yield
        finally:
            self._body_bytes -= size
            async with self._body_freed:
                self._body_freed.notify_all()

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


class _WaitingSample(NamedTuple):
    """One client's wait for data: when it began, when it last asked, and why it waits."""

    since: float
    latest: float
    reason: str


class Waits:
    """Who is waiting for what, as the viewer shows it."""

    def __init__(self) -> None:
        # By connection, so that a client that asks again after each timeout counts as one wait.
        self._samples: dict[tuple[str, Any], _WaitingSample] = {}
        self._writes: dict[tuple[str, Any], float] = {}

    def sample_waits(self, scope: Scope, reason: str) -> None:
        key, now = _key(scope), time.monotonic()
        earlier = self._samples.pop(key, None)
        goes_on = earlier and now - earlier.latest < _GONE_SECONDS
        self._samples[key] = _WaitingSample(
            earlier.since if earlier and goes_on else now, now, reason
        )
        if len(self._samples) > _MAX_REMEMBERED:
            del self._samples[next(iter(self._samples))]

    def write_began(self, scope: Scope) -> None:
        self._writes[_key(scope)] = time.monotonic()

    def ended(self, scope: Scope) -> None:
        key = _key(scope)
        self._samples.pop(key, None)
        self._writes.pop(key, None)

    def current(self) -> list[dict[str, Any]]:
        """Requests that wait for one reason from one host are counted together."""
        now, slow = time.monotonic(), "its upload, or the disk, is slow"
        waits = [
            (key, "sample", sample.since, sample.reason)
            for key, sample in self._samples.items()
            if now - sample.latest < _GONE_SECONDS
        ]
        waits += [
            (key, "write", since, slow)
            for key, since in self._writes.items()
            if now - since > _SLOW_WRITE_SECONDS
        ]
        groups: dict[tuple[str, ...], list[float]] = {}
        for (path, client), kind, since, reason in waits:
            group = (path.split("/")[3], kind, client[0] if client else "", reason)
            groups.setdefault(group, []).append(now - since)
        return [
            dict(zip(("dataset", "kind", "host", "reason"), group, strict=True))
            | {"requests": len(ages), "seconds": max(ages)}
            for group, ages in sorted(groups.items())
        ]


def _key(scope: Scope) -> tuple[str, Any]:
    """The path is /v1/datasets/NAME or one below it."""
    return scope["path"], scope["client"]
