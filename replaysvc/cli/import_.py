"""`replaysvc import`."""

import argparse
import itertools
from collections.abc import Iterator
from pathlib import Path

from replaysvc.cli.stores import add_store_arguments, open_client
from replaysvc.cli.terminal import Progress, count, print_notes, print_table, size
from replaysvc.formats.detection import detect
from replaysvc.formats.episode import Episode
from replaysvc.formats.importing import Sink, Tally, select
from replaysvc.formats.job import Job, Options
from replaysvc.formats.registry import ALIASES, FORMATS
from replaysvc_client import Client, InvalidInput, NotFound
from replaysvc_client._core.info import DEFAULT_MAX_STEPS
from replaysvc_client._core.schema import FLAGS, guess_role


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", type=Path, metavar="SOURCE", help="a folder or a file")
    add_store_arguments(parser)
    parser.add_argument("--dataset", metavar="NAME", help="the dataset to add to")
    parser.add_argument(
        "--format",
        choices=[*FORMATS, *ALIASES],
        metavar="F",
        help=f"needed only where the files leave doubt: {', '.join(FORMATS)}",
    )
    parser.add_argument("--max-steps", type=count, metavar="N", help="set the budget; 0 for none")
    parser.add_argument(
        "--dry-run",
        action="store_true",
        help="show the format, alignment and fields; store nothing",
    )
    parser.add_argument(
        "--fields",
        type=lambda text: text.split(","),
        action="extend",
        metavar="A,B",
        help="the fields to keep beside actions, reward and flags; patterns work, and a lone * "
        "is all that are kept by default",
    )
    parser.add_argument(
        "--rename",
        type=_renaming,
        action="append",
        default=[],
        metavar="OLD=NEW",
        help="store a field under another name; may be repeated",
    )
    parser.add_argument(
        "--done",
        choices=("terminal", "ignore"),
        help="whether the source's done flags mark terminal states",
    )
    parser.add_argument(
        "--time-limit",
        type=count,
        metavar="N",
        help="the steps after which an episode ended, for D4RL files without timeouts; 0 for never",
    )
    # A dry run needs no store, so `run` asks for it.
    parser._option_string_actions["--store"].required = False
    parser.set_defaults(refuse=parser.error)


def run(args: argparse.Namespace) -> int:
    lacking = [f"--{name}" for name in ("store", "dataset") if getattr(args, name) is None]
    if lacking and not args.dry_run:
        args.refuse(f"the following arguments are required: {', '.join(lacking)}")
    options = Options(tuple(args.fields or "*"), dict(args.rename), args.done, args.time_limit)
    with Progress() as progress:
        job = Job(options, lambda origin, problem: progress.say(f"skipped {origin}: {problem}"))
        found = detect(args.source.expanduser(), ALIASES.get(args.format, args.format), job)
        if found is None:
            if not args.dry_run:
                _summarize(args.dataset, Tally(), job)
            return 1
        name, files = found
        for option in ("done", "time_limit"):
            if getattr(options, option) is not None and option not in FORMATS[name].flags:
                raise InvalidInput(f"--{option.replace('_', '-')} does not apply to format {name}")
        episodes = select(FORMATS[name].read(files, job), job)
        if args.dry_run:
            _dry_run(args, name, episodes, job, progress)
        else:
            _import(args, episodes, job, progress)
    return int(bool(job.skipped))


def _renaming(text: str) -> tuple[str, str]:
    old, _, new = text.rpartition("=")
    if not old or not new:
        raise argparse.ArgumentTypeError(f"expected OLD=NEW, got {text!r}")
    if {old, new} & set(FLAGS):
        raise argparse.ArgumentTypeError(f"{', '.join(FLAGS)} are set by the import itself")
    return old, new


def _import(
    args: argparse.Namespace, episodes: Iterator[Episode], job: Job, progress: Progress
) -> None:
    # Most mistakes show in the first episode, and should leave no store or dataset behind.
    first = next(episodes, None)
    if first is None:
        if not job.skipped:
            raise InvalidInput(f"{args.source} holds no episodes")
        _summarize(args.dataset, Tally(), job)
        return
    with open_client(args, writes=True) as client:
        client.dataset(args.dataset, max_steps=args.max_steps)
        erased, warned = _erased_steps(client, args.dataset), False

        def tick() -> None:
            nonlocal warned
            if progress.due():
                tally = sink.tally
                progress.show(job.fraction, tally.episodes + tally.before, tally.steps)
                if not warned and _erased_steps(client, args.dataset) > erased:
                    progress.say("the dataset's budget is full, and its oldest steps are going")
                    warned = True

        sink = Sink(client, args.dataset, job, tick)
        try:
            for episode in itertools.chain([first], episodes):
                sink.add(episode)
            sink.flush()
        except KeyboardInterrupt:
            progress.say("interrupted; the same command goes on from here")
            raise
        erased = _erased_steps(client, args.dataset) - erased
    progress.clear()
    _summarize(args.dataset, sink.tally, job)
    if erased:
        print(
            f"the dataset is over its budget, so its oldest {erased:,} steps were erased; "
            "import into a new dataset with a larger --max-steps to keep all"
        )


def _summarize(dataset: str, tally: Tally, job: Job) -> None:
    print(
        f"imported {tally.episodes:,} episodes ({tally.steps:,} steps) into {dataset!r}; "
        f"{tally.before:,} were imported before, {len(job.skipped):,} skipped"
    )
    job.note(
        "some that were imported before have been erased since, and stay so; "
        "a new dataset would take them",
        "episode",
        tally.gone,
    )
    print_notes(job.notes)


def _erased_steps(client: Client, name: str) -> int:
    try:
        info = client.dataset(name).info()
    except NotFound:
        return 0
    return info.total_steps - info.steps


def _dry_run(
    args: argparse.Namespace, name: str, episodes: Iterator[Episode], job: Job, progress: Progress
) -> None:
    """Reads flags and descriptions, but no more of the images than it takes to know their shape."""
    fields: dict[tuple[object, ...], None] = {}
    total = steps = terminal = nbytes = 0
    for episode in episodes:
        with job.skipping(episode.origin):
            if "is_terminal" in episode.columns:
                terminal += bool(episode.columns["is_terminal"].read(episode.rows - 1).any())
            total, steps = total + 1, steps + episode.rows - 1
            nbytes += episode.rows * episode.row_bytes
            for field, column in episode.columns.items():
                role = episode.specs.get(field, {}).get("role") or guess_role(field)
                fields[field, column.dtype.name, str(list(column.shape)), role] = None
        if progress.due():
            progress.show(job.fraction, total, steps)
    progress.clear()
    print(f"format: {name} ({FORMATS[name].title})")
    print(f"alignment: {FORMATS[name].alignment}")
    print(
        f"found {total:,} episodes ({steps:,} steps, {size(nbytes)} raw), of which {terminal:,} "
        f"end in a terminal state; {len(job.skipped):,} skipped\n"
    )
    print_table(("field", "dtype", "shape", "role"), list(fields))
    print()
    budget = DEFAULT_MAX_STEPS if args.max_steps is None else args.max_steps
    if 0 < budget < steps:
        job.note(f"a budget of {budget:,} steps would keep only the newest; see --max-steps")
    print_notes(job.notes)
    print("dry run: nothing was stored")
