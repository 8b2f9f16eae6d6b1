"""The servers that a client knows, and which of them are answering."""

from __future__ import annotations

import contextlib
import logging
import math
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, Protocol, TypeVar, runtime_checkable

from replaysvc_core.errors import ReplayError, Unreachable
from replaysvc_core.identity import DatasetRef
from replaysvc_core.requests import GetShard, R, Request, Store
from replaysvc_core.threads import Runner

log = logging.getLogger("replaysvc")

T = TypeVar("T")
_PROBE_EVERY = 0.25
# How long a read waits for a shard before it goes on without, where that is allowed.
_GRACE_SECONDS = 3.0


@runtime_checkable
class Server(Store, Protocol):
    """A store that has an address."""

    @property
    def may_move(self) -> bool:
        """Whether it is named by a file, to which any server may write its address."""

    def at(self, url: str) -> Store: ...


class Shard:
    """A `Store` that remembers whether its server answered."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._lost = self._closed = False
        self._prober: threading.Thread | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Shard, (self.store,)

    def __repr__(self) -> str:
        return repr(self.store)

    def send(self, ref: DatasetRef, request: Request[R], retry_seconds: float | None = None) -> R:
        lost = False
        try:
            return self.store.send(ref, request, retry_seconds)
        except (Unreachable, KeyboardInterrupt) as error:
            lost = self._lost or isinstance(error, Unreachable)
            raise
        finally:
            if lost != self._lost:
                self._lost = lost
                log.warning("shard %s %s", self, "is lost" if lost else "is back")
                self.is_lost()

    def close(self) -> None:
        self._closed = True
        self.store.close()

    def is_lost(self) -> bool:
        """Never blocks. A lost shard is looked for in the background, until it is back."""
        if self._lost and not (self._prober and self._prober.is_alive()):
            self._prober = threading.Thread(
                target=Shard._probe, args=[weakref.ref(self)], name="replaysvc-probe", daemon=True
            )
            with contextlib.suppress(RuntimeError):  # The process is exiting.
                self._prober.start()
        return self._lost

    @staticmethod
    def _probe(reference: Callable[[], Shard | None]) -> None:
        while (shard := reference()) and not shard._closed and not shard.answers():
            del shard
            time.sleep(_PROBE_EVERY)

    def answers(self) -> bool:
        with contextlib.suppress(ReplayError):
            self.send(DatasetRef(""), GetShard(), 0)
        return not self._lost


class Ring:
    """The stores that a client was given, and those that these have led it to."""

    def __init__(self, stores: list[Store], allow_lost: bool, retry_seconds: float | None) -> None:
        self.listed = [Shard(store) for store in stores]
        self._found: dict[str, Shard] = {}
        self.allow_lost = allow_lost
        self._retry_seconds = math.inf if retry_seconds is None else retry_seconds
        # For how long to wait for a shard before seeing whether it is lost.
        self.grace_seconds = _GRACE_SECONDS
        # For work on all shards that Ctrl-C must not leave half done.
        self.runner = Runner()

    def __repr__(self) -> str:
        return ",".join(map(repr, self.listed))

    def close(self) -> None:
        for shard in (*self.listed, *self._found.copy().values()):
            shard.close()

    def at(self, addresses: tuple[str, ...]) -> list[Shard]:
        """The servers at those of a shard's addresses to which the token may be sent."""
        if not isinstance(server := self.listed[0].store, Server):
            return []
        schemes = ("https://",) if repr(server).startswith("https") else ("https://", "http://")
        return [
            self._found.get(url) or self._found.setdefault(url, Shard(server.at(url)))
            for url in dict.fromkeys(addresses)
            if url.startswith(schemes)
        ]

    def can_skip(self, shard: Shard) -> bool:
        """Whether a shard is lost, and this client may go on without it. Never blocks."""
        return self.allow_lost and shard.is_lost()

    def ask(
        self,
        shard: Shard,
        send: Callable[[float | None], T],
        seconds: float | None,
        *,
        needed: bool,
    ) -> T | None:
        """What `send` gives when told how long to retry; None if the shard may be done without."""
        if needed and not self.allow_lost:
            return send(seconds)
        with contextlib.suppress(Unreachable):
            if not shard.is_lost():
                return send(self.grace_seconds if needed else 0)
        return None

    def until_one_answers(self, attempt: Callable[[], T | None], seconds: float | None) -> T:
        limit = min(self._retry_seconds, math.inf if seconds is None else seconds)
        deadline = time.monotonic() + limit
        while (result := attempt()) is None:
            if time.monotonic() >= deadline:
                raise Unreachable(f"cannot reach any of the shards {self.listed}")
            time.sleep(_PROBE_EVERY / 5)
        return result
