"""What a client shares with its datasets, writers and streams."""

from __future__ import annotations

import os
import weakref
from typing import Any, Protocol

from replaysvc_client._core.store import Transport
from replaysvc_client._core.upload import Upload, encode_upload
from replaysvc_client._write.updater import Updater


class _Closable(Protocol):
    def close(self) -> None: ...


class Link:
    """A transport, and the writers and streams that must close before it does."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self.call = transport.call
        self.close = transport.close
        self.users: weakref.WeakSet[_Closable] = weakref.WeakSet()
        self._updaters: dict[tuple[int, str], Updater] = {}

    def append(self, dataset: str, upload: Upload) -> dict[str, Any]:
        return self.call("append", {"name": dataset}, encode_upload(upload)).header

    def updater(self, dataset: str) -> Updater:
        """One for all handles on a dataset, so that their updates keep their order."""
        key = os.getpid(), dataset
        if key not in self._updaters:
            self.users.add(self._updaters.setdefault(key, Updater(self._transport, dataset)))
        return self._updaters[key]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._transport,)

    def __repr__(self) -> str:
        return repr(self._transport)
