"""The one method through which a client reaches a store."""

from __future__ import annotations

import logging
import time
from typing import Any, Protocol

from replaysvc_client._core.frames import Frame
from replaysvc_client.errors import SampleTimeout

log = logging.getLogger("replaysvc")

_WAIT_SLICE = 1.0
_LOG_EVERY = 30.0


class Transport(Protocol):
    def call(
        self,
        operation: str,
        arguments: dict[str, Any],
        upload: Frame | None = None,
        *,
        patience: float | None = None,
    ) -> Frame:
        """Run one operation. `patience` shortens the time spent retrying a silent server."""

    def close(self) -> None: ...


class Wait:
    """One caller's wait for a dataset to become ready, made of short waits in the store."""

    def __init__(self, timeout: float | None) -> None:
        self._timeout = timeout
        self._started = time.monotonic()
        self._next_log = 0.0
        self._slice = 0.0
        self._brief = False

    def attempt(
        self, transport: Transport, operation: str, arguments: dict[str, Any]
    ) -> Frame | None:
        """The reply, or None to be called again. Raises SampleTimeout when the time is up."""
        try:
            return transport.call(
                operation, arguments | {"timeout": self._slice}, patience=self.left()
            )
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
        """As patient with a silent server, but it raises at once if the data is not ready."""
        brief = Wait(self.left())
        brief._brief = True
        return brief

    def left(self) -> float | None:
        if self._timeout is None:
            return None
        return max(0.0, self._started + self._timeout - time.monotonic())
