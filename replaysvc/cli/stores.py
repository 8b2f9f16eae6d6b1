"""The `--store` and `--token` flags, and the client that they give."""

import argparse
import os
from pathlib import Path

import replaysvc
from replaysvc_client import Client, NotFound, connect
from replaysvc_client._core.owner import server_of


def add_store_arguments(
    parser: argparse.ArgumentParser,
    what: str = "a directory, a URL, or shards' URLs with commas between",
) -> None:
    store = os.environ.get("REPLAYSVC_STORE") or None
    parser.add_argument(
        "--store", default=store, required=store is None, help=f"{what} (or REPLAYSVC_STORE)"
    )
    parser.add_argument(
        "--token",
        default=os.environ.get("REPLAYSVC_TOKEN") or None,
        help="a bearer token (or REPLAYSVC_TOKEN, which other users cannot see in `ps`)",
    )


def open_client(
    args: argparse.Namespace, *, writes: bool = False, retry_seconds: float = 60
) -> Client:
    """A directory that a server owns is reached through that server."""
    store = args.store
    if "://" not in store:
        store = Path(store).expanduser()
        if not writes and not server_of(store):
            return replaysvc.open(existing_store(args.store), read_only=True)
    ca_file = os.environ.get("REPLAYSVC_CA_FILE")
    return connect(store, args.token, retry_seconds=retry_seconds, ca_file=ca_file)


def existing_store(directory: str) -> Path:
    path = Path(directory).expanduser()
    if not (path / "datasets").is_dir():
        raise NotFound(f"there is no store in {directory}")
    return path
