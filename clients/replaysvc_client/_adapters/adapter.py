"""The calls by which every adapter is saved, loaded, reset and closed."""

from __future__ import annotations

import multiprocessing.context
import multiprocessing.reduction
import re
from collections.abc import Mapping
from typing import Any

from replaysvc_client._adapters.connection import Connection


class Adapter:
    """The life cycle that all adapters have.

    Each takes these keywords. It connects when it is first used.

    Args:
        store: The server's URL, or a directory. By default `REPLAYSVC_STORE`.
        name: The dataset's name. By default a new one for each run. One that has rows may be
            sampled, and adding to it raises Conflict.
        resume: Go on in the dataset `name` although it has rows. Loading one of its checkpoints
            then rolls it back under that name, so that actors elsewhere go on.
        keep_checkpoints: Delete all but this many of the newest checkpoints. By default none is
            deleted.
        token: As for `connect`. By default `REPLAYSVC_TOKEN`. It is never saved.
        retry_seconds: As for `connect`.
        address_file: As for `connect`.
        ca_file: As for `connect`. By default `REPLAYSVC_CA_FILE`.
    """

    _connection: Connection

    def __init_subclass__(cls) -> None:
        multiprocessing.reduction.ForkingPickler.register(cls, _for_another_process)

    @property
    def name(self) -> str:
        """The name of the dataset that it uses now."""
        return self._connection.name

    def state_dict(self) -> dict[str, Any]:
        """Take a snapshot of all that has been added, and return its name, as plain JSON."""
        return self._connection.save()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from exactly the rows of that moment, in a fork of its snapshot.

        With `resume`, the dataset is rolled back instead, and its later rows kept as a snapshot.

        Raises:
            NotFound: The store has no such snapshot.
        """
        self._connection.load(state_dict)
        self._moved()

    def reset(self) -> None:
        """Go on in a new, empty dataset. The old one stays, with its checkpoints."""
        self._connection.start_anew()
        self._moved()

    def close(self) -> None:
        """End the running episodes, and store all that is queued."""
        self._connection.close()

    def __getstate__(self) -> dict[str, Any]:
        """A pickle is a checkpoint, unless it starts a child process, which shares the dataset."""
        if multiprocessing.context.get_spawning_popen():
            return self._shared_state()
        return self._own_state() | {"_checkpoint": self.state_dict()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if token := vars(self).pop("_token", None):
            self._connection.address["token"] = token
        if not vars(self).pop("_is_shared", False):
            # A pickle of release 0.1.0 names only the dataset.
            saved = vars(self).pop("_checkpoint", {"name": self._connection.name})
            self._connection = self._connection_for_loading()
            self.load_state_dict(saved)

    def _own_state(self) -> dict[str, Any]:
        return dict(vars(self))

    def _shared_state(self) -> dict[str, Any]:
        self._connection.flush()
        return self._own_state() | {"_is_shared": True, "_token": self._connection.address["token"]}

    def _connection_for_loading(self) -> Connection:
        self._connection.renew()
        return self._connection

    def _moved(self) -> None:
        """Forget what was known of the dataset, which now is another."""


def _for_another_process(adapter: Adapter) -> tuple[Any, ...]:
    return object.__new__, (type(adapter),), adapter._shared_state()  # noqa: SLF001


def require_version(library: str, found: str, least: str) -> None:
    """Raise ImportError if a trainer's library is too old for its adapter."""
    has, needs = ([int(n) for n in re.findall(r"\d+", text)[:2]] for text in (found, least))
    if has < needs:
        raise ImportError(
            f"this adapter needs {library} {least} or later, and found {found}: "
            f"pip install '{library}>={least}'"
        )
