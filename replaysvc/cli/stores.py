"""The flags that name a store and pick its episodes, and the client that they give."""

import argparse
import contextlib
import datetime
import os
from pathlib import Path
from typing import Any

import replaysvc
from replaysvc.cli.terminal import count
from replaysvc_client import Client, Dataset, NotFound, connect
from replaysvc_core.errors import InvalidInput
from replaysvc_core.options import EpisodeKeywords
from replaysvc_core.owner import server_of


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
    args: argparse.Namespace,
    *,
    writes: bool = False,
    creates: bool = True,
    retry_seconds: float = 60,
) -> Client:
    """A directory that a server owns is reached through that server."""
    store = args.store
    if "://" not in store:
        store = Path(store).expanduser()
        if not creates:
            existing_store(args.store)
        if not writes and not server_of(store):
            return replaysvc.open(existing_store(args.store), read_only=True)
    return connect(store, args.token, retry_seconds=retry_seconds)


def erased_steps(data: Dataset) -> int:
    try:
        info = data.info()
    except NotFound:
        return 0
    return info.total_steps - info.steps


def existing_store(directory: str) -> Path:
    path = Path(directory).expanduser()
    if not (path / "datasets").is_dir():
        raise NotFound(f"there is no store in {directory}")
    return path


def add_filter_arguments(parser: argparse.ArgumentParser) -> None:
    """Flags that pick episodes, as the options of `Dataset.episodes` do."""
    group = parser.add_argument_group("filters", "an episode must pass all that are given")
    group.add_argument(
        "--tag",
        dest="tags",
        action="append",
        metavar="T",
        help="a tag or key=value; may be repeated",
    )
    for bound in ("min", "max"):
        group.add_argument(f"--{bound}-score", type=float, metavar="X")
    for bound in ("min", "max"):
        group.add_argument(f"--{bound}-length", type=count, metavar="ROWS")
    for bound in ("since", "until"):
        group.add_argument(
            f"--{bound}",
            type=_moment,
            metavar="TIME",
            help="of its start: a date such as 2026-05-31T18:00, or seconds since 1970",
        )
    state = group.add_mutually_exclusive_group()
    state.add_argument("--running", action="store_const", const=True)
    state.add_argument("--ended", dest="running", action="store_const", const=False)
    group.add_argument("--split", choices=("train", "valid"))
    group.add_argument("--valid-fraction", type=float, metavar="X")
    group.add_argument("--sort", choices=("time", "score", "length"), help="the order for --limit")
    group.add_argument("--order", choices=("asc", "desc"))
    group.add_argument("--limit", type=count, metavar="N", help="only the first N in that order")


def filters_of(args: argparse.Namespace) -> dict[str, Any]:
    """Those of the flags above that were given."""
    given = {key: getattr(args, key, None) for key in EpisodeKeywords.__annotations__}
    if (args.sort or args.order) and args.limit is None:
        raise InvalidInput("--sort and --order pick no episodes without --limit")
    return {key: value for key, value in given.items() if value is not None}


def _moment(text: str) -> float:
    with contextlib.suppress(ValueError):
        return datetime.datetime.fromisoformat(text).timestamp()
    with contextlib.suppress(ValueError):
        return float(text)
    raise argparse.ArgumentTypeError(f"expected a date or seconds since 1970, got {text!r}")
