"""`replaysvc ls`."""

import argparse

from replaysvc.cli.stores import add_store_arguments, open_client
from replaysvc.cli.terminal import print_json, print_table, size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_store_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> int:
    with open_client(args, retry_seconds=3) as client:
        datasets = client.datasets()
    if args.json:
        print_json({"datasets": datasets})
    elif not datasets:
        print("The store has no datasets yet.")
    else:
        print_table(
            ("dataset", "steps", "budget", "episodes", "running", "stored", "raw", ""),
            [
                (
                    *(info.name, info.steps, info.max_steps or "none"),
                    *(info.episodes, info.running_episodes),
                    *(size(info.stored_bytes), size(info.raw_bytes)),
                    "damaged: see `replaysvc show`" if info.damage else "",
                )
                for info in datasets
            ],
        )
    return 0
