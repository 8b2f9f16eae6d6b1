"""What a client shares with its datasets, writers and streams."""

from __future__ import annotations

import weakref
from typing import Any, Protocol

from ._transport import Transport


class _Closable(Protocol):
    def close(self) -> None: ...


class Link:
    """A transport, and the writers and streams that must close before it does."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self.call = transport.call
        self.close = transport.close
        self.users: weakref.WeakSet[_Closable] = weakref.WeakSet()

    def __reduce__(self) -> tuple[Any, ...]:
        return Link, (self._transport,)

    def __repr__(self) -> str:
        return repr(self._transport)
