"""Who is waiting for data or for a slow write, as the viewer shows it."""

import time
from typing import Any, NamedTuple

from starlette.types import Scope

# A waiting sample tries again every second, so one that is silent for longer has gone.
_GONE_SECONDS = 2.5
_SLOW_WRITE_SECONDS = 1.0
_MAX_REMEMBERED = 4096


class _WaitingSample(NamedTuple):
    """One client's wait for data: when it began, when it last asked, and why it waits."""

    since: float
    latest: float
    reason: str


class Waits:
    """The samples that have lately found no data, and the writes in progress."""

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
