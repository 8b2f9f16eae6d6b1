"""`replaysvc rm`."""

import argparse
import contextlib
import sys

from replaysvc.cli.stores import add_filter_arguments, add_store_arguments, filters_of, open_client
from replaysvc_core.errors import InvalidInput, NotFound


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_store_arguments(parser)
    parser.add_argument(
        "--dataset", required=True, metavar="NAME", help="a dataset, or NAME@SNAPSHOT"
    )
    parser.add_argument("--yes", "-y", action="store_true", help="do not ask first")
    add_filter_arguments(parser)


def run(args: argparse.Namespace) -> int:
    filters = filters_of(args)
    with open_client(args, writes=True, creates=False) as client:
        data = client.dataset(args.dataset)
        info = data.info()
        if not filters:
            is_dataset = any(listed.name == args.dataset for listed in client.datasets())
            snapshots = len(data.snapshots()) if is_dataset else 0
            print(
                f"{args.dataset!r} holds {info.episodes:,} episodes ({info.steps:,} steps)"
                + f", and has {snapshots:,} snapshots that go with it" * bool(snapshots)
            )
            _confirm(args, "Erase it all?")
            if is_dataset:
                client.delete_dataset(args.dataset)
            else:
                owner, _, snapshot = args.dataset.rpartition("@")
                client.dataset(owner).delete_snapshot(snapshot)
            print(f"erased {args.dataset!r}")
            return 0
        if filters.keys() & {"min_score", "max_score", "max_length"} or args.sort in (
            "score",
            "length",
        ):
            # A running episode's score and length are not its last word.
            filters.setdefault("running", False)
        # Only what has been counted is erased, whatever arrives while the user thinks.
        episodes = list(data.episodes(**filters))
        steps = sum(episode.steps for episode in episodes)
        print(f"{len(episodes):,} of {info.episodes:,} episodes match ({steps:,} steps)")
        if episodes:
            _confirm(args, "Erase them?")
        for episode in episodes:
            # The budget may have been quicker.
            with contextlib.suppress(NotFound):
                data.delete_episode(episode.id)
        print(f"erased {len(episodes):,} episodes; {data.info().episodes:,} are left")
    return 0


def _confirm(args: argparse.Namespace, question: str) -> None:
    if not args.yes:
        print(f"{question} [y/N] ", end="", flush=True)
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            raise InvalidInput("nothing was erased; --yes erases without asking")
