"""The general reader: finds the episodes among a source's arrays, as a layout describes them."""

import contextlib
import dataclasses
import re
from collections.abc import Iterator
from pathlib import Path

from replaysvc.formats.attributes import instruction_in, repeated, sorted_out
from replaysvc.formats.columns import Table, count_rows, list_arrays, require
from replaysvc.formats.containers import Tree, open_tree
from replaysvc.formats.end_to_end import BOUNDS, EndToEnd
from replaysvc.formats.episode import Episode, extras, source_tags
from replaysvc.formats.job import Job, Way
from replaysvc.formats.layout import Layout
from replaysvc.formats.names import NEXT, Says, plain, says
from replaysvc.formats.rows import aligned_rows, claim, no_action
from replaysvc.formats.splitting import (
    Piece,
    by_suffix,
    in_chunks,
    in_groups,
    in_records,
    in_shards,
    note_outside,
    shared_attributes,
    whole_file,
)
from replaysvc_core.errors import InvalidInput

# What bounds episodes that lie end to end, where a layout leaves that to the arrays' names.
_LISTS = {
    "ends": "(meta_)?(episode|ep|traj|trajectory)_ends",
    "lengths": "(episode|ep|traj|trajectory|path)_len(gth)?s?",
    "splits": "(episode|ep|traj|trajectory)_(offset|start)s?",
}
_ACROSS = {"shards": in_shards, "chunks": in_chunks, "records": in_records}


def read(layout: Layout, files: list[Path], job: Job) -> Iterator[Episode]:
    layout = layout.steered(job.options)
    for piece in _pieces(layout, files, job):
        with job.skipping(piece.origin):
            yield _episode(layout, piece, job)


def _pieces(layout: Layout, files: list[Path], job: Job) -> Iterator[Piece]:
    """Each episode's arrays."""
    if across := _ACROSS.get(layout.episodes or ""):
        yield from across(files, job)
        return
    for path in job.each(files):
        with job.skipping(path.name):
            tree = open_tree(path)
            if hasattr(tree, "on_absent"):
                # Writers leave out a chunk that is all zeros, so it cannot be told from a lost
                # file.
                text = "absent chunks were read as blank; check that the copy is complete"
                tree.on_absent = lambda key, text=text: job.note(text, "chunk")
            pattern = None if layout.episodes else find_groups(layout, tree)
            where = f"groups:{pattern}" if pattern else layout.episodes
            if where == "suffixes":
                yield from by_suffix(path, tree, job)
            elif where and where.startswith("groups:"):
                yield from in_groups(path, tree, where.partition(":")[2], job)
            else:
                list_arrays(table := tree.table(layout.root), job, layout.root)
                table = layout.tidied(table, job)
                kind, _, names = (where or _find_episodes(layout, table, job)).partition(":")
                if kind in BOUNDS:
                    yield from _end_to_end(layout, path, tree, table, kind, names, job)
                else:
                    yield whole_file(path, tree, table)


def find_groups(layout: Layout, tree: Tree, parent: str = "") -> str | None:
    """The pattern of the numbered groups that each have an action, at the top or one level down."""
    children = tree.children(parent)
    if any(name.partition("/")[0] in children for name in layout.action):
        return None
    numbered = [match for name in children if (match := re.fullmatch(r"(\D*)\d+", name))]
    for match in numbered[:1]:
        group = f"{parent}/{match[0]}".lstrip("/")
        if any(name.partition("/")[0] in tree.children(group) for name in layout.action):
            return f"{parent}/{match[1]}[0-9]*".lstrip("/")
    deeper = (find_groups(layout, tree, name) for name in children if not (parent or numbered))
    return next(filter(None, deeper), None)


def _lists(table: Table, steps: int) -> dict[str, str]:
    """The arrays that list where episodes are, with the kind of each."""
    return {
        name: kind
        for kind, pattern in _LISTS.items()
        for name, column in table.items()
        if re.fullmatch(pattern, plain(name)) and not (kind == "splits" and column.rows >= steps)
    }


def _count_steps(layout: Layout, table: Table) -> int:
    actions = claim(dict(table), layout.action)
    if layout.action and not actions:
        raise no_action(layout, table)
    # Without an action, the shortest array is the one that has no final observations.
    return count_rows(actions) if actions else min((c.rows for c in table.values()), default=0)


def _find_episodes(layout: Layout, table: Table, job: Job) -> str:
    steps = _count_steps(layout, table)
    for name, kind in _lists(table, steps).items():
        return f"{kind}:{name}"
    # Flags that have as many rows as the observations but not the actions leave no doubt either.
    kinds = {n: kind for n, kind in layout.kinds(table, job).items() if table[n].rows == steps}
    for wanted, how in ((Says.EPISODE, "index"), (Says.FIRST, "first")):
        for name in (name for name, kind in kinds.items() if kind is wanted):
            return f"{how}:{name}"
    for name in (name for name, kind in kinds.items() if kind is Says.RESET):
        raise InvalidInput(
            f"{name!r} may flag the first step of each episode, or the last",
            ways=[
                Way({"--episodes": f"{w}:{name}"}, f"it flags the {w}") for w in ("first", "last")
            ],
        )
    has_twins = any(name.startswith(NEXT) for name in table)
    return "last:" if kinds or has_twins or job.options.time_limit else "file"


def _end_to_end(
    layout: Layout, path: Path, tree: Tree, table: Table, kind: str, names: str, job: Job
) -> Iterator[Piece]:
    name = names.partition(",")[0]
    bound = table.get(name) or tree.table(name).get("") if name else None
    if name and not bound:
        require(table, name)
    if kind in _LISTS:
        table.pop(name, None)
    if layout.root:
        note_outside(tree, "meta", {name.removeprefix("meta/")}, job, beside=False)
    lists = {
        n: (how, table.pop(n)) for n, how in _lists(table, _count_steps(layout, table)).items()
    }
    kinds = dataclasses.replace(layout, episodes=f"{kind}:{names}").kinds(table, job)
    flat = EndToEnd(path, table, _count_steps(layout, table), job, kinds)
    if kind not in _LISTS:
        flat.drop_unused()
        flat.regroup(name if kind == "index" else None)
    actions = claim(dict(flat.table), layout.action)
    if kind == "last" or bound is None:
        stops = flat.flagged_stops(actions.get("") if layout.guesses else None)
    else:
        stops = flat.stops(kind, flat.table.get(name, bound), name, with_finals=bool(actions))
    for other, (how, column) in lists.items():
        if {0, *flat.stops(how, column, other, True)} != {0, *stops}:
            raise InvalidInput(
                f"{other!r} and {name or 'its flags'!r} put episodes in other places"
            )
    flat.check(stops)
    if kind == "first":
        flat.table.pop(name, None)
    shared = shared_attributes(path, tree, layout.root, job)
    single = (*layout.terminal, *(n for n in table if says(n) in (Says.TERMINAL, Says.DONE)))
    for piece in flat.pieces(stops, single):
        piece.shared = shared
        yield piece


def _episode(layout: Layout, piece: Piece, job: Job) -> Episode:
    arrays = dataclasses.replace(
        piece, table=dict(piece.table), tags=piece.tags and dict(piece.tags)
    )
    if layout.prepare:
        layout.prepare(arrays, job)
    aligned, others, spare = aligned_rows(layout, arrays, job)
    former, columns = aligned.former, aligned.columns
    if layout.formerly:
        given = arrays if layout.formerly.prepare is layout.prepare else piece
        # A job of its own, since nothing is to be told of this reading.
        quiet = Job(job.options)
        with contextlib.suppress(InvalidInput):
            former = aligned_rows(layout.formerly, given, quiet, checks=False)[0].columns
    spare |= {
        name
        for name in (*others, *columns)
        if re.fullmatch(layout.spare, name) and (name in others or not layout.observations)
    }
    rows = columns["is_first"].rows
    tags, values = sorted_out(arrays.attributes, rows, job)
    if task := instruction_in(arrays.attributes) or instruction_in(arrays.shared):
        tags["task"], values["task"] = task, repeated(task, rows)
    values = {name: column for name, column in values.items() if name not in columns}
    spare |= set() if layout.keeps_values else values.keys() - {"task"}
    if arrays.tags is not None:
        tags = source_tags(piece.path.name, job, **tags | arrays.tags)
    elif tags:
        tags = source_tags(piece.path.name, job, **tags)
    episode = Episode(
        piece.name,
        piece.origin,
        columns | values,
        arrays.naming,
        tags or None,
        extras({*others, *spare, "done"})
        | extras(values, optional=True)
        | extras(values.keys() - {"task"}, optional=True, per="episode"),
        frozenset({*spare, "done"} if layout.done or job.aligned == "from" else spare),
        piece.place,
        aligned.repeats_last,
        former,
        incidental=frozenset(values),
        seams=piece.seams,
    )
    if piece.tags is None and piece.place is None:
        # Dreamer writes it for some episodes and not for others.
        episode.specs["logprob"] = {"optional": True}
    return episode if piece.has_start else episode.starting_at(0)
