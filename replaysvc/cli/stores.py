"""The `--store` and `--token` flags, and the client that they give."""

import argparse
import os
from pathlib import Path

import replaysvc
from replaysvc_client import Client, NotFound, StoreLocked, connect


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
    args: argparse.Namespace, *, create: bool = False, retry_seconds: float = 60
) -> Client:
    """A directory that a server owns is reached through that server."""
    url = args.store
    if "://" not in url:
        try:
            return replaysvc.open(args.store if create else existing_store(args.store))
        except StoreLocked as error:
            url = error.details.get("url")
            if not url:
                raise
    ca_file = os.environ.get("REPLAYSVC_CA_FILE")
    return connect(url, args.token, retry_seconds=retry_seconds, ca_file=ca_file)


def existing_store(directory: str) -> Path:
    path = Path(directory).expanduser()
    if not (path / "datasets").is_dir():
        raise NotFound(f"there is no store in {directory}")
    return path
