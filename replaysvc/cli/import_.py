"""`replaysvc import`."""

import argparse
import collections
import contextlib
import dataclasses
import functools
import itertools
import os
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from replaysvc.cli.stores import add_store_arguments, erased_steps, open_client
from replaysvc.cli.terminal import (
    Progress,
    comma_list,
    count,
    print_notes,
    print_table,
    renaming,
    size,
)
from replaysvc.formats.detection import detect, lfs_pointers
from replaysvc.formats.end_to_end import BOUNDS
from replaysvc.formats.episode import Episode
from replaysvc.formats.importing import LOSSLESS, Sink, Tally, codecs_for, select
from replaysvc.formats.job import Job, Options, Stop, Unreadable
from replaysvc.formats.layouts import ALIASES, FORMATS
from replaysvc_client import InvalidInput, ReplayError
from replaysvc_core.checks import printable
from replaysvc_core.fields.jpeg import JPEG
from replaysvc_core.fields.names import FLAGS
from replaysvc_core.fields.video import VIDEO

_ALIGNMENTS = {
    "to": "to (each row has the action that led to it); nothing is shifted",
    "from": "from (each row has the action taken at it); actions and rewards move one row later",
    "action": "action from, reward to; only actions move one row later",
}
# How many of the files or episodes that are skipped for one reason are named.
_NAMED = 3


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
    parser.add_argument("--max-steps", type=count, metavar="N", help="set a budget; 0 for none")
    parser.add_argument(
        "--dry-run",
        action="store_true",
        help="show the arrays, format, alignment and fields; store nothing",
    )
    group = parser.add_argument_group("fields")
    group.add_argument(
        "--fields",
        type=comma_list,
        action="extend",
        metavar="A,B",
        help="the fields to keep beside actions, reward and flags; patterns work, and a lone * "
        "is all that are kept by default",
    )
    group.add_argument(
        "--rename",
        type=_renaming,
        action="append",
        default=[],
        metavar="OLD=NEW",
        help="store a field under another name; may be repeated",
    )
    group.add_argument(
        "--keep-axes", action="store_true", help="do not move pictures' channels last"
    )
    group.add_argument(
        "--codec",
        choices=[LOSSLESS, JPEG, VIDEO],
        help="how to store cameras' pictures; by default video stays video, JPEG stays JPEG, and "
        "others keep every bit",
    )
    group = parser.add_argument_group("ends of episodes")
    group.add_argument(
        "--done",
        choices=("terminal", "ignore"),
        help="whether the source's done flags mark terminal states",
    )
    group.add_argument(
        "--time-limit",
        type=count,
        metavar="N",
        help="the steps after which an episode ended, for files without timeouts; 0 for never",
    )
    group.add_argument(
        "--autoreset",
        choices=("same-step", "next-step", "disabled"),
        help="when the environment was reset, in Gymnasium's words, if the rows show the reset",
    )
    group = parser.add_argument_group("layout", "for files that no known tool wrote")
    group.add_argument(
        "--aligned",
        choices=list(_ALIGNMENTS),
        help="whether a row's action and reward led `to` its observation or came `from` it; with "
        "`action`, the action came from it and the reward led to it",
    )
    group.add_argument(
        "--episodes",
        type=_episodes,
        metavar="WHERE",
        help="file, groups:PATTERN, or KIND:ARRAY for episodes end to end, where KIND is "
        + ", ".join(BOUNDS),
    )
    for name, what in (
        ("action", "actions"),
        ("reward", "rewards"),
        ("terminal", "terminal flags"),
    ):
        group.add_argument(f"--{name}", metavar="ARRAY", help=f"the array of {what}")
    # A dry run needs no store, so `run` asks for it.
    parser._option_string_actions["--store"].required = False
    parser.set_defaults(refuse=parser.error)


def run(args: argparse.Namespace) -> int:
    lacking = [f"--{name}" for name in ("store", "dataset") if getattr(args, name) is None]
    if lacking and not args.dry_run:
        args.refuse(f"the following arguments are required: {', '.join(lacking)}")
    given = {field.name: getattr(args, field.name) for field in dataclasses.fields(Options)}
    given.update(fields=tuple(args.fields or "*"), rename=dict(args.rename))
    options = Options(**given)
    reasons: collections.Counter[str] = collections.Counter()
    pointers = functools.cache(functools.partial(lfs_pointers, args.source.expanduser()))
    with Progress() as progress:

        def cause(error: ReplayError, origin: str = "") -> str:
            """A file that Git LFS has not downloaded fails as any damaged one does."""
            for path in pointers() if not error.details.get("ways") else ():
                if not origin or path.name in f"{origin} {error}":
                    which = "it" if origin.endswith(path.name) else path.name
                    return f"{which} is only a pointer of Git LFS: run `git lfs pull` in the clone"
            return str(error)

        def on_skip(error: Unreadable) -> None:
            reasons[reason := cause(error, error.origin)] += 1
            if reasons[reason] == 1:
                progress.say(f"skipped {error.origin}: {reason}")
                _print_ways(args, error, job)
            elif reasons[reason] <= _NAMED:
                progress.say(f"skipped {error.origin}: likewise")

        job = Job(options, on_skip)
        try:
            _run(args, job, progress)
        except (InvalidInput, Stop) as error:
            if args.dry_run and not error.details.get("ways"):
                _print_arrays(job, sys.stdout)
            progress.say(
                str(error)
                if isinstance(error, Stop)
                else cause(error, getattr(error, "origin", ""))
            )
            _print_ways(args, error, job)
            return 1
    return int(bool(job.skipped))


def _run(args: argparse.Namespace, job: Job, progress: Progress) -> None:
    found = detect(args.source.expanduser(), ALIASES.get(args.format, args.format), job)
    if found is None:
        if not args.dry_run:
            _summarize(args.dataset, Tally(), job)
        return
    name, files = found
    episodes = select(FORMATS[name].read(files, job), job)
    # Most mistakes show in the first episode, and should leave no store or dataset behind.
    first = next(episodes, None)
    if first and args.codec not in (None, LOSSLESS) and not codecs_for(first, job.options):
        raise InvalidInput(
            f"--codec {args.codec} finds no uint8 grey or RGB pictures with their channels last "
            f"among {', '.join(first.columns)}; depth, masks and labels are never encoded"
        )
    episodes = itertools.chain([first] if first else [], episodes)
    if args.dry_run:
        _dry_run(args, name, episodes, job, progress)
    elif first:
        _import(args, episodes, job, progress)
    elif job.skipped:
        _summarize(args.dataset, Tally(), job)
    else:
        raise InvalidInput(f"{args.source} holds no episodes")


def _renaming(text: str) -> tuple[str, str]:
    if set(names := renaming(text)) & set(FLAGS):
        raise argparse.ArgumentTypeError(f"{', '.join(FLAGS)} are set by the import itself")
    return names


def _episodes(text: str) -> str:
    kind, _, name = text.partition(":")
    if text != "file" and not (name and kind in ("groups", *BOUNDS)):
        raise argparse.ArgumentTypeError(
            f"expected file, groups:PATTERN or KIND:ARRAY, with a KIND among {BOUNDS}; got {text!r}"
        )
    return text


def _print_ways(args: argparse.Namespace, error: ReplayError, job: Job) -> None:
    """The arrays, and the command again with each set of flags that would let it go on."""
    if not (ways := error.details.get("ways")):
        return
    _print_arrays(job, sys.stderr)
    flags = ["store", "dataset", "format", "max_steps", "dry_run"]
    flags += [field.name for field in dataclasses.fields(Options)]
    given = {f"--{name.replace('_', '-')}": getattr(args, name) for name in flags}
    given |= {"--fields": args.fields and ",".join(args.fields), "--rename": None}
    for way in ways:
        words = [
            "replaysvc",
            "import",
            os.path.join("." * str(args.source).startswith("-"), args.source),
        ]
        for flag, value in (given | way.flags).items():
            if value is True:
                words.append(flag)
            elif value not in (None, "", []) and value is not False:
                words += [f"{flag}={value}"] if str(value).startswith("-") else [flag, str(value)]
        words += [f"--rename={old}={new}" for old, new in args.rename]
        print(printable(f"if {way.when}:"), file=sys.stderr)
        print(printable(f"  {shlex.join(words)}"), file=sys.stderr)


def _print_arrays(job: Job, file: TextIO) -> None:
    if job.arrays:
        with contextlib.redirect_stdout(file):
            print_table(
                ("array", "dtype", "shape"), [(name, *about) for name, about in job.arrays.items()]
            )
            print()


def _import(
    args: argparse.Namespace, episodes: Iterator[Episode], job: Job, progress: Progress
) -> None:
    with open_client(args, writes=True) as client:
        data = client.dataset(args.dataset, max_steps=args.max_steps)
        erased, warned = erased_steps(data), False

        def tick() -> None:
            nonlocal warned
            if progress.due():
                tally = sink.tally
                progress.show(job.fraction, tally.episodes + tally.before, tally.steps)
                if not warned and erased_steps(data) > erased:
                    progress.say("the dataset's budget is full, and its oldest steps are going")
                    warned = True

        sink = Sink(client, args.dataset, job, tick)
        try:
            for episode in episodes:
                sink.add(episode)
            sink.flush()
        except KeyboardInterrupt:
            progress.say("interrupted; the same command goes on from here")
            raise
        erased = erased_steps(data) - erased
        about = data.info().about if job.about and sink.tally.episodes else job.about
        if job.about.keys() - about.keys():
            with job.skipping("the source's description"):
                client.dataset(args.dataset, about=job.about | about)
    progress.clear()
    _summarize(args.dataset, sink.tally, job)
    if erased:
        print(
            f"the dataset is over its budget, so its oldest {erased:,} steps were erased; "
            "import again with a larger --max-steps to keep all"
        )


def _summarize(dataset: str, tally: Tally, job: Job) -> None:
    print(
        f"imported {tally.episodes:,} episodes ({tally.steps:,} steps) into {dataset!r}; "
        f"{tally.before:,} were imported before, {len(job.skipped):,} skipped"
    )
    print_notes(job.notes)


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
            codecs = codecs_for(episode, job.options)
            for field, column in episode.columns.items():
                role = episode.role_of(field) + (f", as {codecs[field]}" if field in codecs else "")
                fields[field, column.dtype.name, str(list(column.shape)), role] = None
        if progress.due():
            progress.show(job.fraction, total, steps)
    progress.clear()
    print(f"format: {name} ({FORMATS[name].title})")
    if job.aligned:
        print(f"alignment: {_ALIGNMENTS[job.aligned]}")
    print(
        f"found {total:,} episodes ({steps:,} steps, {size(nbytes)} raw), of which {terminal:,} "
        f"end in a terminal state; {len(job.skipped):,} skipped\n"
    )
    _print_arrays(job, sys.stdout)
    print_table(("field", "dtype", "shape", "role"), list(fields))
    print()
    budget = args.max_steps or 0
    if 0 < budget < steps:
        job.note(f"a budget of {budget:,} steps would keep only the newest; see --max-steps")
    print_notes(job.notes)
    print("dry run: nothing was stored")
