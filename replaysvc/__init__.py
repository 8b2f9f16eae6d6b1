"""replaysvc: an episodic replay dataset service. `open` gives its client API in process."""

import os
from pathlib import Path

from replaysvc_client import Client, InvalidInput

from .engine.limits import Limits

__all__ = ["Limits", "open"]


def open(directory: str | os.PathLike[str], *, limits: Limits | None = None) -> Client:
    """A client of the store in `directory`, which is created if it is missing.

    This process owns the directory until the client is closed. Raises StoreLocked if another
    one does.
    """
    from .engine.local import LocalTransport
    from .engine.store import open_store

    if "://" in os.fspath(directory):
        raise InvalidInput(f"{directory} is a URL: reach it with replaysvc_client.connect")
    return Client(LocalTransport(open_store(Path(directory), limits or Limits())))
