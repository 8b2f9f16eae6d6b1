"""`replaysvc.open`: a client of a store in this process."""

import os
from pathlib import Path

from replaysvc.embedded import owned_store, read_only_store
from replaysvc.engine.limits import Limits
from replaysvc_client import Client, InvalidInput


def open(
    directory: str | os.PathLike[str], *, limits: Limits | None = None, read_only: bool = False
) -> Client:
    """Open the store in a directory, in this process, and return a client of it.

    This process owns the directory until the client is closed. To write to a store from several
    processes, run `replaysvc serve` and use `replaysvc_client.connect`.

    Args:
        directory: Where the store is. It is created if it is missing.
        limits: The bounds on one request, if the defaults do not suit.
        read_only: Take no lock and write nothing. This works on a read-only mount, in any number
            of processes, and in DataLoader workers. Writes raise Conflict, and no limiter applies.
            Beside a live owner it shows the store as it was when opened, or at some later time.

    Raises:
        StoreLocked: Another process owns the directory.
        NotFound: With `read_only`, there is no store in the directory.
        StorageError: The directory cannot be read, or a later release wrote it.
    """
    if "://" in os.fspath(directory):
        raise InvalidInput(f"{directory} is a URL: reach it with replaysvc_client.connect")
    opener = read_only_store if read_only else owned_store
    return Client(opener(Path(directory), limits or Limits()))
