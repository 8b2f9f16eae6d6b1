"""The general reader: from arrays in .npz, HDF5 or zarr to episodes, as a layout describes them."""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from replaysvc.formats.alignment import (
    Aligned,
    TransitionTable,
    as_flags,
    delay,
    first_done,
    name_observations,
    subtree,
    under,
    with_flags,
    zero_discounts,
)
from replaysvc.formats.columns import (
    Table,
    channels_last,
    count_rows,
    cut_table,
    decoded,
    flag,
    holds_jpeg,
    join,
    list_arrays,
    require,
)
from replaysvc.formats.containers import Tree, open_tree
from replaysvc.formats.episode import Episode, extras, source_tags
from replaysvc.formats.job import Job, Options, Stop, Way, mentions_action
from replaysvc.formats.splitting import (
    BOUNDS,
    EndToEnd,
    Piece,
    by_suffix,
    in_chunks,
    in_groups,
    in_shards,
    whole_file,
)
from replaysvc_core.arrays import Array
from replaysvc_core.checks import brief
from replaysvc_core.errors import InvalidInput
from replaysvc_core.fields.names import goes_with_action, guess_role, is_outcome
from replaysvc_core.strings import TEXT

Names = tuple[str, ...]
# What bounds episodes that lie end to end, where a layout leaves that to the arrays' names.
_BOUNDS = {
    "ends": ("meta/episode_ends", "episode_ends"),
    "first": ("episode_starts", "episode_start", "is_first"),
    "lengths": ("episode_lengths", "traj_lengths"),
    "index": ("episode_index", "episode_idx", "episode_id", "episode"),
}


@dataclasses.dataclass(frozen=True)
class Layout:
    """How a tool saves episodes. Of each tuple of names, the first that a file has is used."""

    # As `--episodes` takes it; also "suffixes", "shards" or "chunks". None is for the reader to
    # see.
    episodes: str | None
    # "to" if a row has the action that led to it, "from" if it has the one taken there and what
    # came of that, and "action" if only the action is the one taken there. None is as above.
    aligned: str | None
    # For episodes end to end, the group that has their arrays.
    root: str = ""
    # With no observations, every array keeps its name, and that tells what it is.
    observations: Names = ()
    needs_observations: bool = True
    next_observations: Names = ()
    action: Names = ()
    reward: Names = ()
    # Flags, for each step or for the whole episode: of terminal states, of other ends, and of
    # either, which are taken for terminals only on request.
    terminal: Names = ()
    truncated: Names = ()
    done: Names = ()
    # Patterns of the other arrays: those that are observations too, those left out unless asked
    # for, those that tell what came of a step, and those never read.
    observed: str = ""
    spare: str = ""
    outcomes: str = ""
    ignored: str = ""
    # Pictures with their channels first are "moved", "usually" so shaped, or "kept" as they are.
    axes: str = "moved"
    # Mends an episode's arrays, or adds to its tags, before they are read.
    prepare: Callable[[Piece, Job], None] | None = None
    # The reading from which stored episodes' ids are made, if it is another.
    formerly: "Layout | None" = None

    def steered(self, options: Options) -> "Layout":
        """The layout with what the user's flags say in place of its own."""
        named: dict[str, Any] = {
            key: (name,)
            for key in ("action", "reward", "terminal")
            if (name := getattr(options, key))
        }
        layout = dataclasses.replace(self, **named, episodes=options.episodes or self.episodes)
        if options.aligned in (None, self.aligned):
            return layout
        formerly = layout.formerly or dataclasses.replace(layout, aligned=self.aligned or "to")
        return dataclasses.replace(layout, aligned=options.aligned, formerly=formerly)

    def read(self, files: list[Path], job: Job) -> Iterator[Episode]:
        layout = self.steered(job.options)
        for piece in _pieces(layout, files, job):
            with job.skipping(piece.origin):
                yield _episode(layout, piece, job)


def _pieces(layout: Layout, files: list[Path], job: Job) -> Iterator[Piece]:
    """Each episode's arrays."""
    if layout.episodes in ("shards", "chunks"):
        across = in_shards if layout.episodes == "shards" else in_chunks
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
            kind, _, names = (layout.episodes or _find_episodes(layout, tree, job)).partition(":")
            if kind in BOUNDS:
                yield from _end_to_end(layout, path, tree, kind, names.split(","), job)
            elif kind == "file":
                list_arrays((piece := whole_file(path, tree)).table, job)
                yield piece
            elif kind == "suffixes":
                yield from by_suffix(path, tree, job)
            else:
                yield from in_groups(path, tree, names, job)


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


def _find_episodes(layout: Layout, tree: Tree, job: Job) -> str:
    if pattern := find_groups(layout, tree):
        return f"groups:{pattern}"
    table = tree.table()
    for kind, names in _BOUNDS.items():
        for name in filter(table.__contains__, names):
            return f"{kind}:{name}"
    flags = [name for names in (layout.terminal, layout.truncated, layout.done) for name in names]
    steps = _claim(dict(table), layout.action)
    # Flags that have as many rows as the observations but not the actions leave no doubt either.
    flags = [
        name for name in flags if name in table and steps and table[name].rows == count_rows(steps)
    ]
    if flags or _claim(table, layout.next_observations) or job.options.time_limit:
        return f"last:{','.join(flags)}"
    return "file"


def _end_to_end(
    layout: Layout, path: Path, tree: Tree, kind: str, names: list[str], job: Job
) -> Iterator[Piece]:
    list_arrays(table := tree.table(layout.root), job, layout.root)
    table = {
        name: c
        for name, c in table.items()
        if not re.fullmatch(layout.ignored, name) or name in names
    }
    bound = table.pop(names[0], None) or tree.table(names[0]).get("") if kind != "last" else None
    if kind != "last" and bound is None:
        raise InvalidInput(f"it has no {names[0]!r}, only {brief(', '.join(table))}")
    actions = _claim(dict(table), layout.action)
    if layout.action and not actions:
        raise _no_action(layout, table)
    # Without an action, the shortest array is the one that has no final observations.
    count = count_rows(actions) if actions else min((c.rows for c in table.values()), default=0)
    flat = EndToEnd(path, table, count, job)
    if bound is None:
        stops = _flagged_stops(layout, flat, names, job)
    else:
        stops = flat.stops(kind, bound, names[0], with_finals=bool(actions))
    yield from flat.pieces(stops, layout.terminal)


def _flagged_stops(layout: Layout, flat: EndToEnd, names: list[str], job: Job) -> Array:
    table, ends = flat.table, np.zeros(0, np.int64)
    present = [name for name in names if name in table]
    if names != [""] and (not present or names[0] not in table):
        require(table, names[0])
    for name in present:
        if not (name in layout.terminal and job.options.done == "ignore"):
            may_be_goal = name in (*layout.terminal, *layout.done) and name not in layout.truncated
            ends = np.union1d(ends, flat.flagged(name, may_be_goal))
    seen, reached = (
        _claim(dict(table), patterns)
        for patterns in (layout.observations, layout.next_observations)
    )
    marked = any(name not in layout.terminal for name in present)
    return flat.with_time_limits(ends, seen, reached, marked)


def _episode(layout: Layout, piece: Piece, job: Job) -> Episode:
    arrays = dataclasses.replace(
        piece, table=dict(piece.table), tags=piece.tags and dict(piece.tags)
    )
    if layout.prepare:
        layout.prepare(arrays, job)
    aligned, others = _rows(layout, arrays, job)
    former = aligned.former
    if layout.formerly:
        given = arrays if layout.formerly.prepare is layout.prepare else piece
        # A job of its own, since nothing is to be told of this reading.
        quiet = Job(job.options)
        with contextlib.suppress(InvalidInput):
            former = _rows(layout.formerly, given, quiet)[0].columns
    tags = None if arrays.tags is None else source_tags(piece.path.name, job, **arrays.tags)
    spare = {
        name
        for name in (*others, *aligned.columns)
        if re.fullmatch(layout.spare, name) and (name in others or not layout.observations)
    }
    episode = Episode(
        piece.name,
        piece.origin,
        aligned.columns,
        arrays.naming,
        tags,
        extras({*others, *spare, "done"}),
        frozenset({*spare, "done"} if layout.done or layout.aligned == "from" else spare),
        piece.place,
        aligned.repeats_last,
        former,
    )
    if piece.tags is None and piece.place is None:
        # Dreamer writes it for some episodes and not for others.
        episode.specs["logprob"] = {"optional": True}
    return episode if piece.has_start else episode.starting_at(0)


def _rows(layout: Layout, piece: Piece, job: Job) -> tuple[Aligned, set[str]]:
    """The aligned rows, and the names of those that are neither observation, action nor reward."""
    table = {n: c for n, c in piece.table.items() if not re.fullmatch(layout.ignored, n)}
    for key in ("action", "reward", "terminal"):
        name = getattr(job.options, key)
        if name and not subtree(table, name) and piece.value(name) is None:
            raise Stop(f"--{key} names {brief(name)}, which is not an array of {piece.origin}")
    outcomes = under("action", _claim(table, layout.action))
    if layout.action and not outcomes:
        raise _no_action(layout, table)
    outcomes |= under("reward", _claim(table, layout.reward))
    terminals, _, done = (
        _claim(table, patterns).get("")
        for patterns in (layout.terminal, layout.truncated, layout.done)
    )
    if done and not terminals:
        outcomes["done"] = as_flags(done)
    for value in (piece.value(name) for name in layout.terminal if terminals is None and outcomes):
        if value is not None:
            terminals = flag(steps := count_rows(outcomes), steps - 1 if value else -1)
    reached, seen = _claim(table, layout.next_observations), _claim(table, layout.observations)
    if layout.observations and layout.needs_observations and not seen:
        raise InvalidInput(
            f"it has no {layout.observations[0]!r}, only {brief(', '.join(piece.table))}"
        )
    for side in (seen, reached):
        side |= {
            name: decoded(c, "hdf5")
            for name, c in side.items()
            if job.options.picks(name or "image") and holds_jpeg(c)
        }
    has_final = bool(seen) and reached.keys() >= seen.keys()
    if has_final:
        seen = {name: join([c, reached[name].cut(c.rows - 1)]) for name, c in seen.items()}
    named = name_observations(seen, job, usually_first=layout.axes == "usually")
    others = {
        name
        for name in table
        if (named or layout.observed) and not re.fullmatch(layout.observed, name)
    }
    longest = max((c.rows for c in (named or table).values()), default=0)
    has_final |= bool(outcomes) and longest == count_rows(outcomes) + 1
    aligned = job.aligned = _alignment(layout, piece, has_final, job)
    if aligned != "from":
        flags = {"is_terminal": terminals} if terminals and job.options.done != "ignore" else {}
        rest = {
            n: c if layout.axes == "kept" else channels_last(n, c, job) for n, c in table.items()
        }
        columns = _as_stored(rest | named | outcomes | flags, piece, aligned == "action", job)
        return Aligned(columns, False, {}), others - named.keys()
    if not named:
        steps_table = TransitionTable.by_names(table | outcomes, job)
        steps_table.terminals = terminals
        return steps_table.align(job), others
    if not outcomes:
        outcomes = {
            n: table.pop(n)
            for n in list(table)
            if job.options.is_action(n) or job.options.is_reward(n)
        }
    transitions = TransitionTable(named, outcomes, terminals)
    _place_others(transitions, table, layout, job)
    return transitions.align(job), others - named.keys()


def _alignment(layout: Layout, piece: Piece, has_final: bool, job: Job) -> str:
    if has_final and layout.aligned not in (None, "from"):
        raise InvalidInput(
            "it has one more observation than actions, so each action was taken at its row",
            ways=[Way({"--aligned": "from"}, "that is so")],
        )
    if layout.aligned or has_final:
        return layout.aligned or "from"
    raise Stop(
        f"{piece.path.name} is ambiguous: nothing in it shows whether an action led to its row's "
        "observation, as with --format npz, or was taken there",
        ways=[
            Way({"--aligned": "from"}, "each action was taken at its row's observation"),
            Way({"--aligned": "to"}, "each action led to its row's observation"),
        ],
    )


def _place_others(transitions: TransitionTable, others: Table, layout: Layout, job: Job) -> None:
    """Sort the other arrays into what came of each step and what was there before it."""
    steps, options = count_rows(transitions.outcomes), job.options
    for name, column in others.items():
        acted = mentions_action(name) or options.is_action(name) or options.is_reward(name)
        if column.rows not in (steps, steps + 1):
            job.note(f"{name!r} was left out, since it does not have a row for each step")
        elif column.rows == steps and (
            acted or is_outcome(name, "extra") or re.fullmatch(layout.outcomes, name)
        ):
            transitions.outcomes[name] = column
        elif name not in transitions.observations:
            transitions.states[name] = column


def _as_stored(table: Table, piece: Piece, moves_actions: bool, job: Job) -> Table:
    """Rows that are as they are stored, but perhaps for their flags and their actions."""
    options = job.options
    counted = {
        name: column
        for name, column in table.items()
        if column.dtype.kind in "biuf"
        and guess_role(name) != "log"
        and (options.picks(name) or guess_role(name) != "observation")
    }
    if not (rows := count_rows(counted or table)):
        raise InvalidInput("it holds no rows")
    if "is_first" in table and (starts := table["is_first"].cut(1).true_rows()).size:
        raise InvalidInput(
            f"field 'is_first' is true at row {starts[0] + 1}, inside the episode",
            ways=[Way({"--episodes": "first:is_first"}, "it holds several episodes")],
        )
    if moves_actions and not any(map(options.is_action, table)):
        raise InvalidInput(
            "no field is named 'action', and actions must be shifted: name them with "
            "--rename NAME=action, or --rename NAME=action/NAME for each of several"
        )
    columns = {}
    for name, column in table.items():
        if column.rows != rows and guess_role(name) == "log":
            job.note(f"{name!r} was left out where only some steps logged it", "episode")
        elif column.rows != rows and column.dtype == TEXT:
            job.note(f"{name!r} was left out, since it does not have a row for each step")
        elif moves_actions and (options.is_action(name) or goes_with_action(name, "extra")):
            columns[name] = delay(name, column, rows)
        else:
            columns[name] = column
    columns.setdefault("is_terminal", zero_discounts(table, rows))
    if "done" in columns and (end := first_done(columns, job)) is not None:
        rows = end + 1
        columns = cut_table(columns, 0, rows) | {"is_terminal": flag(rows, end)}
    # A file of one episode knows whether that had ended when it was saved.
    chosen = (
        {"is_last": as_flags(columns["is_last"])}
        if "is_last" in columns and piece.origin == piece.path.name
        else {}
    )
    return with_flags(columns, rows) | chosen


def _claim(table: Table, names: Names) -> Table:
    """Take out the arrays under the first of these names that is there, by the rest of theirs."""
    for name in names:
        if found := subtree(table, name):
            for key in under(name, found):
                del table[key]
            return found
    return {}


def _no_action(layout: Layout, table: Table) -> InvalidInput:
    likely = [
        name for name in table if re.search("act|cmd|command|ctrl|control|^[au]$", name, re.I)
    ]
    return InvalidInput(
        f"it has no {layout.action[0]!r}, only {brief(', '.join(table))}: "
        "name the array of actions with --action",
        ways=[Way({"--action": name}, "that is it") for name in (likely or list(table))[:4]],
    )
