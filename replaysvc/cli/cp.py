"""`replaysvc cp`."""

import argparse
import contextlib
import os
from pathlib import Path

from replaysvc.cli.stores import (
    add_filter_arguments,
    add_store_arguments,
    erased_steps,
    filters_of,
    open_client,
)
from replaysvc.cli.terminal import comma_list, renaming
from replaysvc_core.errors import InvalidInput


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_store_arguments(parser)
    parser.add_argument("--dataset", required=True, metavar="NAME", help="the dataset to copy from")
    parser.add_argument(
        "--to",
        metavar="NAME",
        help="the dataset to add to; by default the same name",
    )
    parser.add_argument("--to-store", metavar="STORE", help="its store; by default the same one")
    parser.add_argument(
        "--to-token",
        default=os.environ.get("REPLAYSVC_TO_TOKEN", ""),
        help="the bearer token of --to-store (or REPLAYSVC_TO_TOKEN)",
    )
    parser.add_argument(
        "--fields", type=comma_list, action="extend", metavar="A,B", help="copy only these fields"
    )
    parser.add_argument(
        "--rename",
        type=renaming,
        action="append",
        default=[],
        metavar="OLD=NEW",
        help="copy a field under another name, in place of any that has it; may be repeated",
    )
    add_filter_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if not (args.to or args.to_store):
        raise InvalidInput("say where to copy to, with --to NAME or --to-store STORE")
    name, filters = args.to or args.dataset.partition("@")[0], filters_of(args)
    elsewhere = args.to_store and _place(args.to_store) != _place(args.store)
    with contextlib.ExitStack() as clients:
        client = other = clients.enter_context(
            open_client(args, writes=not elsewhere, creates=False)
        )
        source = client.dataset(args.dataset)
        # A mistake here should leave no store behind.
        source.info()
        if elsewhere:
            # An empty token keeps the source's own from being sent to the other store.
            there = argparse.Namespace(store=args.to_store, token=args.to_token)
            other = clients.enter_context(open_client(there, writes=True))
        target = other.dataset(name)
        erased = erased_steps(target) if any(i.name == name for i in other.datasets()) else None
        copied = source.copy_to(target, args.fields, dict(args.rename), **filters)
        info = target.info()
        lost = 0 if erased is None else erased_steps(target) - erased
    print(
        f"copied {copied:,} episodes to {name!r}, which now holds {info.episodes:,} "
        f"({info.steps:,} steps)"
    )
    if lost:
        print(f"it is over its budget, so its oldest {lost:,} steps were erased")
    return 0


def _place(store: str) -> object:
    return store.rstrip("/") if "://" in store else Path(store).expanduser().resolve()
