"""`replaysvc export`."""

import argparse
import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

from replaysvc.cli.stores import add_store_arguments, open_client
from replaysvc.cli.terminal import Progress, print_notes
from replaysvc.formats.exporting import Outgoing
from replaysvc.formats.job import Job, Options
from replaysvc.formats.layouts import WRITERS
from replaysvc.formats.tools.lerobot_export import VERSIONS
from replaysvc_client import InvalidInput

_STAGING = ".unfinished"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("destination", type=Path, metavar="DEST", help="a new or empty folder")
    add_store_arguments(parser)
    parser.add_argument("--dataset", required=True, metavar="NAME")
    parser.add_argument(
        "--format",
        choices=list(WRITERS),
        help="by default dreamerv3-torch's npz, or zarr if DEST ends in .zarr",
    )
    parser.add_argument(
        "--fps",
        type=float,
        help="for lerobot, the frame rate; by default `fps` in the dataset's about",
    )
    parser.add_argument(
        "--lerobot-version",
        type=lambda text: {"3": "3.0"}.get(version := text.removeprefix("v"), version),
        choices=list(VERSIONS),
        help="3.0 by default; openpi and GR00T read 2.1",
    )


def run(args: argparse.Namespace) -> int:
    folder = args.destination.expanduser().resolve()
    name = args.format or ("zarr" if folder.suffix == ".zarr" else "npz")
    if args.fps is not None and (name != "lerobot" or not args.fps > 0):
        raise InvalidInput("--fps takes a number above 0, and applies only to --format lerobot")
    if args.lerobot_version and name != "lerobot":
        raise InvalidInput("--lerobot-version applies only to --format lerobot")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InvalidInput(
            f"{args.destination} exists and is not an empty folder, and nothing is ever "
            "overwritten: remove it or name another"
        )
    with open_client(args) as client, Progress() as progress:

        def tick() -> None:
            if progress.due():
                progress.show(job.fraction, outgoing.episodes, outgoing.steps)

        job = Job(Options())
        outgoing = Outgoing(
            client.dataset(args.dataset), folder, job, tick, args.fps, args.lerobot_version
        )
        if not outgoing.summaries:
            raise InvalidInput(f"dataset {args.dataset!r} holds no episodes")
        with _staging(folder) as staging:
            WRITERS[name](outgoing, staging)
            if not outgoing.episodes:
                raise InvalidInput(f"every episode of {args.dataset!r} was erased meanwhile")
    episodes = outgoing.episodes - outgoing.left_out
    print(
        f"exported {episodes:,} episodes ({outgoing.steps:,} steps) of {args.dataset!r} "
        f"to {args.destination} as {name}"
    )
    print_notes(job.notes)
    return 0


@contextlib.contextmanager
def _staging(folder: Path) -> Iterator[Path]:
    """A hidden folder whose files move up at the end, so that no reader takes a part for all."""
    existed, staging = folder.exists(), folder / _STAGING
    # This also keeps a second export out of the same destination.
    staging.mkdir(parents=True)
    try:
        yield staging
    except BaseException:
        shutil.rmtree(staging, ignore_errors=True)
        if not existed:
            with contextlib.suppress(OSError):
                folder.rmdir()
        raise
    for path in sorted(staging.iterdir()):
        path.rename(folder / path.name)
    staging.rmdir()
