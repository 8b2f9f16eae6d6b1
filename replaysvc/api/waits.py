"""Who is waiting for data, for the limiter or for a slow write, as the viewer shows it."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from starlette.types import Scope

# A waiting client tries again every second, so one that is silent for longer has gone.
_GONE_SECONDS = 2.5
_SLOW_WRITE_SECONDS = 1.0
_MAX_REMEMBERED = 4096
_LABELS_SHOWN = 4
# The dataset, the route below it, and the client's address.
_Connection = tuple[str, str, Any]


class _Wait(NamedTuple):
    """One client's wait: who waits and why, when that began, and when it last asked."""

    kind: str
    label: str
    reason: str
    since: float
    latest: float


class Waits:
    """The samples and the paced writers that were lately told to wait, and writes in progress."""

    def __init__(self) -> None:
        # By connection, so that a client that asks again after each timeout counts as one wait.
        self._told: dict[_Connection, _Wait] = {}
        self._writes: dict[_Connection, _Wait] = {}

    def must_wait(self, scope: Scope, kind: str, label: str, reason: str) -> None:
        key, now = _key(scope), time.monotonic()
        earlier = self._told.pop(key, None)
        since = earlier.since if earlier and now - earlier.latest < _GONE_SECONDS else now
        self._told[key] = _Wait(kind, label, reason, since, now)
        if len(self._told) > _MAX_REMEMBERED:
            del self._told[next(iter(self._told))]

    def may_go_on(self, scope: Scope) -> None:
        self._told.pop(_key(scope), None)

    @contextlib.contextmanager
    def writing(self, scope: Scope, label: str) -> Iterator[None]:
        now, key = time.monotonic(), _key(scope)
        self._writes[key] = _Wait("write", label, "its upload, or the disk, is slow", now, now)
        try:
            yield
        finally:
            self._writes.pop(key, None)

    def current(self) -> list[dict[str, Any]]:
        """Requests that wait for one reason from one host are counted together."""
        now = time.monotonic()
        told = [pair for pair in self._told.items() if now - pair[1].latest < _GONE_SECONDS]
        slow = [pair for pair in self._writes.items() if now - pair[1].since > _SLOW_WRITE_SECONDS]
        groups: dict[tuple[str, ...], list[_Wait]] = {}
        for (dataset, _, client), wait in told + slow:
            group = dataset, wait.kind, client[0] if client else "", wait.reason
            groups.setdefault(group, []).append(wait)
        return [
            dict(zip(("dataset", "kind", "host", "reason"), group, strict=True))
            | {
                "requests": len(waits),
                "labels": sorted({wait.label for wait in waits} - {""})[:_LABELS_SHOWN],
                "seconds": now - min(wait.since for wait in waits),
            }
            for group, waits in sorted(groups.items())
        ]


def _key(scope: Scope) -> _Connection:
    """Every write and sample has a path with `/datasets/NAME` in it."""
    dataset, _, route = scope["path"].partition("/datasets/")[2].partition("/")
    return dataset, route, scope["client"]
