"""`replaysvc show`."""

import argparse
import collections
import json
import sys
import time

import numpy as np

from replaysvc.cli.stores import add_store_arguments, open_client
from replaysvc.cli.terminal import print_json, print_table, score_plot, size
from replaysvc_client import Dataset, EpisodeInfo, NotFound
from replaysvc_core.checks import printable
from replaysvc_core.display import remarks
from replaysvc_core.fields.names import FLAGS, SET, SIZE

_NEWEST = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_store_arguments(parser)
    parser.add_argument("--dataset", required=True, metavar="NAME")
    parser.add_argument("episode", nargs="?", metavar="EPISODE", help="an episode's id")
    parser.add_argument(
        "--problems",
        action="store_true",
        help="list NaN, frozen or black cameras, stuck actions or states, and outliers",
    )
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> int:
    with open_client(args, retry_seconds=3) as client:
        data = client.dataset(args.dataset)
        if args.problems:
            _show_problems(data, args.episode, args.json)
        elif args.episode is None:
            _show_dataset(data, args.json)
        else:
            _show_episode(data, args.episode, args.json)
    return 0


def _show_dataset(data: Dataset, as_json: bool) -> None:
    info, episodes = data.info(), list(data.episodes())
    if as_json:
        print_json(vars(info) | {"summaries": episodes})
        return
    budget = f"{info.max_steps:,}" if info.max_steps else "unlimited"
    print(f"{info.steps:,} of {budget} steps, in {info.episodes:,} episodes", end=" ")
    print(f"({info.running_episodes:,} running)")
    print(f"{size(info.stored_bytes)} stored, {size(info.raw_bytes)} raw")
    print(f"lifetime: {info.total_steps:,} steps, {info.total_episodes:,} episodes")
    if info.created:
        print(f"created: {time.strftime('%F %T', time.localtime(info.created))}")
    if info.shards:
        print(printable(f"shards: {', '.join(info.shards)}"))
    if info.about:
        about = json.dumps(info.about)
        print(f"about: {about[:400]}{'... (--json has all)' * (len(about) > 400)}")
    for report in info.damage:
        print(printable(f"damaged: {report['file']}: {report['problem']}"))
    print()
    print_table(
        ("field", "dtype", "shape", "role", ""),
        [
            (name, field.dtype_name, list(field.shape), field.role, remarks(field))
            for name, field in info.fields.items()
        ],
    )
    if plot := score_plot([e.score for e in episodes if not e.running], sys.stdout.encoding):
        print("", *plot, sep="\n")
    if episodes:
        print()
        _print_episodes(episodes[-_NEWEST:])
    if len(episodes) > _NEWEST:
        print(f"These are the newest {_NEWEST}; --json lists all.")


def _summary(data: Dataset, episode: str) -> EpisodeInfo:
    summary = next((summary for summary in data.episodes() if summary.id == episode), None)
    if summary is None:
        raise NotFound(f"dataset {data.name!r} has no episode {episode!r}")
    return summary


def _show_problems(data: Dataset, episode: str | None, as_json: bool) -> None:
    ids = [each.id for each in (data.episodes() if episode is None else [_summary(data, episode)])]
    tenths: set[int] = set()

    def tell(share: float) -> None:
        if int(10 * share) not in tenths:
            tenths.add(int(10 * share))
            print(f"read {share:.0%} of the rows", file=sys.stderr)

    problems = data.problems(tell)
    # Those that have begun meanwhile come last.
    places = {id: place for place, id in enumerate(ids)}
    problems = [problem for problem in problems if episode in (None, problem.episode)]
    problems.sort(key=lambda problem: places.setdefault(problem.episode, len(places)))
    if as_json:
        print_json(problems)
        return
    if problems:
        print_table(("episode", "step", "problem"), [(p.episode, p.step, p.text) for p in problems])
        print()
    bad = len({problem.episode for problem in problems})
    print(f"Found problems in {f'{bad:,}' if bad else 'none'} of {len(places):,} episodes.")


def _show_episode(data: Dataset, episode: str, as_json: bool) -> None:
    summary = _summary(data, episode)
    if as_json:
        print_json(summary)
        return
    _print_episodes([summary])
    print()
    rows, texts, fields = [], [], data.info().fields
    arrays = data.episode(episode, fields=[*fields, *(SET + n for n in fields if n not in FLAGS)])
    for name in fields:
        array = arrays[name]
        # One that is per episode has a single flag, which gives it an axis of rows too.
        is_set = arrays.get(SET + name, ...)
        present, absent = array[is_set], np.count_nonzero(~arrays.get(SET + name, np.True_))
        if (sizes := arrays.get(SIZE + name)) is not None:
            present = present[np.arange(present.shape[1]) < sizes[is_set][:, None]]
        if array.dtype.hasobject:
            texts += [(name, *pair) for pair in collections.Counter(present).most_common(_NEWEST)]
            continue
        figures: list[object] = ["-"] * 3
        if present.size:
            with np.errstate(all="ignore"):
                figures = [*map(float, (present.min(), present.mean(dtype="f8"), present.max()))]
        rows.append((name, fields[name].dtype_name, list(array.shape), *figures, absent))
    print_table(("field", "dtype", "shape", "min", "mean", "max", "absent rows"), rows)
    if texts:
        print()
        print_table(("field", "text", "rows"), texts)


def _print_episodes(episodes: list[EpisodeInfo]) -> None:
    print_table(
        ("episode", "steps", "first row", "score", "state", "tags"),
        [
            (
                *(e.id, e.steps, e.first_row, e.score, "running" if e.running else "ended"),
                json.dumps(e.tags, ensure_ascii=False) if e.tags else "",
            )
            for e in episodes
        ],
    )
