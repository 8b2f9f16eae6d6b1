"""Who owns a store's directory, as its lock file tells."""

from __future__ import annotations

import json
import os
import platform
import urllib.parse
from pathlib import Path

from replaysvc_core.errors import StorageError, StoreLocked
from replaysvc_core.messages import Json

LOCK_FILE = "lock"


def owner_of(directory: str | os.PathLike[str]) -> Json | None:
    """The `host`, `pid` and `url` of the process that holds the lock; None if there is none.

    The URL is None for an owner that is no server, and empty for a server that is starting.
    """
    if not (path := Path(directory, LOCK_FILE)).exists():
        return None
    import fcntl  # Not at the top, since the client runs on Windows too.

    with path.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return read_owner(file.fileno())
    return None


def read_owner(descriptor: int) -> Json:
    try:
        owner = json.loads(os.pread(descriptor, 4096, 0))
        return {key: owner[key] for key in ("host", "pid", "url")}
    except (OSError, ValueError, KeyError, TypeError):
        return {}


def server_of(directory: str | os.PathLike[str]) -> str | None:
    """The URL of the server that owns a directory: None if none does, and empty while it starts."""
    try:
        owner = owner_of(directory) or {}
    except OSError as error:
        raise StorageError(f"cannot read the lock of {directory}: {error.strerror}") from None
    url: str | None = owner.get("url")
    host = urllib.parse.urlsplit(url or "").hostname
    if host in ("127.0.0.1", "::1", "localhost") and owner["host"] != platform.node():
        raise StoreLocked(
            f"{directory} is served on host {owner['host']}, which listens only to itself at "
            f"{url}; give that server a --host, or connect to a URL that reaches it",
            **owner,
        )
    return url
