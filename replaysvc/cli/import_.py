"""`replaysvc import`."""

import argparse
import sys
from pathlib import Path

from replaysvc_client import Client, Conflict, InvalidInput, NotFound
from replaysvc_client._arrays import Columns

from ..formats.dreamer_npz import OPTIONAL, episode_files, read_episode
from .stores import add_store_arguments, open_store
from .text import count


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source", type=Path, metavar="SOURCE", help="a folder of .npz files, or one"
    )
    add_store_arguments(parser)
    parser.add_argument("--dataset", required=True, metavar="NAME")
    parser.add_argument(
        "--format", choices=("npz", "dreamerv3-torch"), help="two names for one layout"
    )
    parser.add_argument("--max-steps", type=count, metavar="N", help="set the budget; 0 for none")


def run(args: argparse.Namespace) -> int:
    files = episode_files(args.source.expanduser())
    skipped = 0
    with open_store(args, create=True) as client:
        data = client.dataset(args.dataset, max_steps=args.max_steps)
        steps, episodes, erased = _totals(client, args.dataset)
        declared: set[str] = set()
        for number, path in enumerate(files, 1):
            try:
                columns = read_episode(path)
                _declare_optional(client, args.dataset, columns, declared)
                # The file's name is the id, so a second run stores nothing twice.
                data.add_episode(columns, id=path.stem, limited=False)
            except (InvalidInput, Conflict) as error:
                print(f"replaysvc: skipped {path.name}: {error}", file=sys.stderr)
                skipped += 1
            if sys.stderr.isatty():
                print(f"{number} of {len(files)} files", end="\r", file=sys.stderr)
        steps_now, episodes_now, erased_now = _totals(client, args.dataset)
    new = episodes_now - episodes
    print(
        f"imported {new:,} episodes ({steps_now - steps:,} steps) into {args.dataset!r}; "
        f"{max(0, len(files) - skipped - new):,} were imported before, {skipped:,} skipped"
    )
    if erased_now > erased:
        print(
            f"the dataset is over its budget, so its oldest {erased_now - erased:,} steps were "
            "erased; import into a new dataset with a larger --max-steps to keep all"
        )
    return int(skipped > 0)


def _totals(client: Client, name: str) -> tuple[int, int, int]:
    """Lifetime steps, lifetime episodes and erased steps."""
    try:
        info = client.dataset(name).info()
    except NotFound:
        return 0, 0, 0
    return info.total_steps, info.total_episodes, info.total_steps - info.steps


def _declare_optional(client: Client, name: str, columns: Columns, declared: set[str]) -> None:
    for field in columns.keys() & set(OPTIONAL) - declared:
        spec = {"dtype": columns[field].dtype, "shape": columns[field].shape[1:], "optional": True}
        client.dataset(name, fields={field: spec})
        declared.add(field)
