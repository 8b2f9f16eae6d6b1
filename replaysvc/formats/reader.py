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
    lacks_value,
    name_observations,
    scalars,
    subtree,
    under,
    with_flags,
    zero_discounts,
)
from replaysvc.formats.attributes import instruction_in, repeated, sorted_out
from replaysvc.formats.columns import (
    Column,
    Table,
    channels_last,
    count_rows,
    cut_table,
    decoded,
    flag,
    holds_pictures,
    list_arrays,
    require,
)
from replaysvc.formats.containers import Tree, open_tree
from replaysvc.formats.end_to_end import BOUNDS, EndToEnd, add_finals
from replaysvc.formats.endings import Endings
from replaysvc.formats.episode import Episode, extras, source_tags
from replaysvc.formats.job import Job, Options, Stop, Way, mentions_action
from replaysvc.formats.names import (
    ENDINGS,
    EXTRAS,
    NEXT,
    Says,
    is_single,
    plain,
    respelled,
    says,
    with_twins,
)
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
from replaysvc_core.checks import brief
from replaysvc_core.errors import InvalidInput
from replaysvc_core.fields.names import FLAGS, goes_with_action, guess_role, is_outcome
from replaysvc_core.strings import TEXT

Names = tuple[str, ...]
# What bounds episodes that lie end to end, where a layout leaves that to the arrays' names.
_LISTS = {
    "ends": "(meta_)?(episode|ep|traj|trajectory)_ends",
    "lengths": "(episode|ep|traj|trajectory|path)_len(gth)?s?",
    "splits": "(episode|ep|traj|trajectory)_(offset|start)s?",
}
_ACROSS = {"shards": in_shards, "chunks": in_chunks, "records": in_records}
_ALIGNMENTS = {
    "from": "each action was taken at its row's observation",
    "to": "each action led to its row's observation",
    "action": "each action was taken at its row's observation, and each reward led there",
}


@dataclasses.dataclass(frozen=True)
class Layout:
    """How a tool saves episodes. Of each tuple of names, the first that a file has is used."""

    # As `--episodes` takes it; also "suffixes", or one of `_ACROSS`. None is for the reader to see.
    episodes: str | None
    # "to" if a row has the action that led to it, "from" if it has the one taken there and what
    # came of that, and "action" if only the action is the one taken there. None is as above.
    aligned: str | None
    # For episodes end to end, the group that has their arrays.
    root: str = ""
    # With no observations, every array keeps its name, and that tells what it is.
    observations: Names = ()
    # Whether anyone may have named the arrays, so that each name and each filler is a clue.
    guesses: bool = False
    action: Names = ()
    reward: Names = ()
    # Flags, for each step or for the whole episode, where `names` would not know them or would take
    # them otherwise: of terminal states, of any end, and of ends that are terminal on request.
    terminal: Names = ()
    last: Names = ()
    done: Names = ()
    # Patterns of the other arrays: those that are observations too, those left out unless asked
    # for, those that tell what came of a step, and those never read.
    observed: str = ""
    spare: str = ""
    outcomes: str = ""
    ignored: str = ""
    # Pictures with their channels first are "moved", "usually" so shaped, or "kept" as they are.
    axes: str = "moved"
    # Whether a row that is flagged last, and has only zeros for its step, has no step.
    pads_last: bool = False
    # Whether single values that are too long for a tag are stored unasked.
    keeps_values: bool = False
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

    def kinds(self, table: Table, job: Job) -> dict[str, Says]:
        """What its arrays say about episodes. One that the user renames says nothing."""
        how, _, bounds = (self.episodes or "").partition(":")
        own = dict.fromkeys(self.done, Says.DONE) | dict.fromkeys(self.last, Says.LAST)
        own |= dict.fromkeys(self.terminal, Says.TERMINAL)
        found = {}
        for name, column in table.items():
            kind = None if name in job.options.rename else says(name)
            if kind is Says.TERMINAL and job.options.terminal:
                kind = Says.DONE
            if not (kind in (*ENDINGS, Says.FIRST) or self.guesses):
                kind = None
            # A mask may be a picture, and a time any number.
            may_be_other = kind not in (*ENDINGS, Says.FIRST) or kind is Says.ALIVE
            is_time = kind is Says.STEP and column.dtype.kind not in "iu"
            if is_time or (may_be_other and not is_single(column)):
                kind = None
            if name in bounds.split(",") and not (how == "last" and kind in ENDINGS):
                kind = {"last": Says.LAST, "first": Says.FIRST, "index": Says.EPISODE}.get(how)
            if kind := own.get(name, kind):
                found[name] = kind
        return found

    def tidied(self, table: Table, job: Job, *, again: bool = False) -> Table:
        """The arrays that are read, with the usual spellings, and with twins named as such."""
        bounds = (self.episodes or "").partition(":")[2].split(",")
        ignored = [n for n in table if re.fullmatch(self.ignored, n) and n not in bounds]
        if ignored:
            roots = dict.fromkeys(name.partition("/")[0] for name in ignored)
            job.note(f"left out, since the format needs none of it: {', '.join(roots)}")
        table = {name: column for name, column in table.items() if name not in ignored}
        table = respelled(table, job) if self.guesses else table
        by_values = self.guesses and self.aligned in (None, "from") and not again
        return with_twins(table, job, by_values=by_values)

    def read(self, files: list[Path], job: Job) -> Iterator[Episode]:
        layout = self.steered(job.options)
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
    actions = _claim(dict(table), layout.action)
    if layout.action and not actions:
        raise _no_action(layout, table)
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
        flat.regroup(name if kind == "index" else None)
    actions = _claim(dict(flat.table), layout.action)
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
    aligned, others, spare = _rows(layout, arrays, job)
    former, columns = aligned.former, aligned.columns
    if layout.formerly:
        given = arrays if layout.formerly.prepare is layout.prepare else piece
        # A job of its own, since nothing is to be told of this reading.
        quiet = Job(job.options)
        with contextlib.suppress(InvalidInput):
            former = _rows(layout.formerly, given, quiet, checks=False)[0].columns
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
        extras({*others, *spare, "done"}) | extras(values, optional=True),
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


def _rows(
    layout: Layout, piece: Piece, job: Job, *, checks: bool = True
) -> tuple[Aligned, set[str], set[str]]:
    """The aligned rows, the names of the extras among them, and those of the bookkeeping."""
    table, options = (
        layout.tidied(piece.table, job, again=piece.first_step is not None),
        job.options,
    )
    for key in ("action", "reward", "terminal"):
        name = getattr(options, key)
        if name and not subtree(table, name) and piece.value(name) is None:
            raise Stop(f"--{key} names {brief(name)}, which is not an array of {piece.origin}")
    has_final = add_finals(table, job, check=piece.first_step is None)
    outcomes = under("action", _claim(table, layout.action))
    if layout.action and not outcomes:
        raise _no_action(layout, table)
    outcomes |= under("reward", _claim(table, layout.reward))
    seen = _claim(table, layout.observations)
    if layout.observations and not layout.guesses and not seen:
        raise InvalidInput(
            f"it has no {layout.observations[0]!r}, only {brief(', '.join(piece.table))}"
        )
    for side in (seen, table) if layout.guesses and not seen else (seen,):
        side |= {
            name: decoded(c, "hdf5")
            for name, c in side.items()
            if options.picks(name or "image") and holds_pictures(c)
        }
    named = name_observations(seen, job, usually_first=layout.axes == "usually")
    longest = max((c.rows for c in (named or table).values()), default=0)
    steps = count_rows(outcomes) if outcomes else min((c.rows for c in table.values()), default=0)
    if (stated := piece.attributes.get("num_samples", steps)) not in (steps, longest):
        raise InvalidInput(f"it has {steps} steps, where its num_samples says {stated}")
    has_final |= bool(outcomes) and longest == steps + 1
    aligned = job.aligned = _alignment(layout, piece, outcomes, has_final, job, checks)

    kinds = layout.kinds(table, job)
    flags = {name: kind for name, kind in kinds.items() if kind in (*ENDINGS, Says.FIRST)}
    bookkeeping = (kinds.keys() - flags.keys()) | (
        table.keys() & {"index"} if layout.guesses else set()
    )
    if aligned == "from" or layout.guesses or layout.observations:
        endings = Endings.taken_from(table, flags, steps)
    else:
        # Such a file's rows are stored as they are, flags and all.
        flags = {n: kind for n, kind in flags.items() if n not in (*FLAGS, "done")}
        flags = {n: kind for n, kind in flags.items() if is_single(table[n])}
        told = {} if "is_terminal" in table else flags
        endings = Endings.taken_from(
            dict(table), told, max((table[n].rows for n in told), default=0)
        )
    if aligned == "from" and not has_final and _ends_on_filler(layout, outcomes, endings):
        outcomes = cut_table(outcomes, 0, steps := steps - 1)
        table |= {n: c.cut(0, steps) for n, c in table.items() if _is_outcome(n, layout, options)}
        endings.drop_last_step()
    if checks:
        endings.check(job, strict=layout.guesses or layout.pads_last)
        outcomes |= _without_blanks(outcomes, aligned) if layout.guesses else {}
    terminals, done = endings.settled(job)
    for name in (*layout.terminal, *piece.attributes, "terminated", "terminal"):
        is_flag = name in layout.terminal or says(name) is Says.TERMINAL
        if terminals is None and outcomes and is_flag and (value := piece.value(name)) is not None:
            terminals = flag(steps, steps - 1 if value else -1)
    discount = table.get("discount") or table.get("discounts") or flag(0)
    if terminals is None and aligned == "from" and is_single(discount) and discount.rows == steps:
        terminals = scalars(discount).map(np.logical_not)
    if done:
        outcomes["done"] = done

    others = {
        n for n in table if (named or layout.observed) and not re.fullmatch(layout.observed, n)
    }
    others |= bookkeeping | (flags.keys() & table.keys())
    others |= {
        n
        for n in table
        if layout.guesses and (re.fullmatch(EXTRAS, n) or _is_outcome(n, layout, options))
    }
    others -= {*named, *options.rename} if layout.guesses and not named else named.keys()
    if aligned != "from":
        ends = {"is_terminal": terminals} if terminals and options.done != "ignore" else {}
        rest = {
            n: c if layout.axes == "kept" else channels_last(n, c, job) for n, c in table.items()
        }
        columns = _as_stored(rest | named | outcomes | ends, piece, aligned == "action", job)
        return Aligned(columns, False, {}), others, bookkeeping
    if named:
        if not outcomes:
            acted = [n for n in table if options.is_action(n) or options.is_reward(n)]
            outcomes = {name: table.pop(name) for name in acted}
        transitions = TransitionTable(named, outcomes)
    else:
        own = {name: table.pop(name) for name in list(table) if name not in others}
        transitions = TransitionTable.by_names(own | outcomes, job)
        transitions.former |= table
    transitions.terminals = terminals
    _place_others(transitions, table, layout, job)
    return transitions.align(job), others, bookkeeping


def _is_outcome(name: str, layout: Layout, options: Options) -> bool:
    """Whether an array tells of a step, and not of the observation before it."""
    acted = mentions_action(name) or options.is_action(name) or options.is_reward(name)
    told = is_outcome(name, "extra") or bool(re.fullmatch(layout.outcomes, name))
    return (acted or told) and not name.startswith(("prev", "last_", "obs"))


def _blank_edges(column: Column | None) -> tuple[bool, bool]:
    """Whether its first row is blank, and whether its last is."""
    if not column or column.dtype.kind != "f" or column.rows < 2:
        return False, False
    first, last = (lacks_value(column.read(row, row + 1))[0] for row in (0, column.rows - 1))
    return bool(first), bool(last)


def _ends_on_filler(layout: Layout, outcomes: Table, endings: Endings) -> bool:
    """Whether the last row has only the final observation, beside a step that was never taken."""
    if layout.pads_last and endings.marks_last():
        numbers = (c.read(c.rows - 1) for c in outcomes.values() if c.dtype.kind in "biuf")
        return not any(np.nan_to_num(row).any() for row in numbers)
    return layout.guesses and _blank_edges(next(iter(outcomes.values()), None))[1]


def _without_blanks(outcomes: Table, aligned: str) -> Table:
    """Only a row that has no step may lack its action or its reward."""
    mended = {}
    for name, column in outcomes.items():
        if column.dtype == TEXT:
            raise InvalidInput(f"{name!r} holds text, such as {brief(column.read(0, 1)[0])}")
        if column.dtype.kind != "f":
            continue
        column = mended[name] = column.holding(column.rows)
        spare = -1 if aligned == "from" else column.rows - 1 if aligned == name[:6] else 0
        if blank := sorted(set(column.map(lacks_value).true_rows().tolist()) - {spare}):
            raise InvalidInput(f"its step {blank[0]} has no {name}")
        if column.dtype.metadata:
            mended[name] = column.map(lambda rows: np.nan_to_num(rows).astype(np.int64))
    return mended


def _alignment(
    layout: Layout, piece: Piece, outcomes: Table, has_final: bool, job: Job, checks: bool
) -> str:
    possible, sign = ["from", "to"], ""
    if has_final:
        possible, sign = ["from"], "it has one more observation than actions"
    elif layout.guesses and checks:
        reward = outcomes.get("reward")
        (no_first, no_last), (unpaid_first, unpaid_last) = map(
            _blank_edges, (next(iter(outcomes.values()), None), reward)
        )
        is_number = reward and reward.dtype.kind in "biuf"
        unpaid = reward and is_number and (unpaid_first or not reward.read(0, 1).any())
        possible += ["action"] if unpaid else []
        if no_first:
            possible, sign = ["to"], "its first row has no action"
        elif no_last and (unpaid_last or not reward):
            either = not reward and layout.aligned == "action"
            possible, sign = ["action" if either else "from"], "its last row has no action"
        elif no_last:
            paid = reward and is_number and reward.read(reward.rows - 1).any()
            possible = ["action"] if unpaid_first or paid else ["from", "action"]
            sign = "its last row has a reward and no action"
        elif unpaid_first:
            possible, sign = ["to", "action"], "its first row has no reward"
    ways = [Way({"--aligned": name}, _ALIGNMENTS[name]) for name in possible]
    if layout.aligned and sign and layout.aligned not in possible:
        raise InvalidInput(f"{sign}, so it is not aligned {layout.aligned!r}", ways=ways)
    if layout.aligned or len(possible) == 1:
        return layout.aligned or possible[0]
    raise Stop(
        f"{piece.path.name} is ambiguous: nothing in it shows whether an action led to its row's "
        "observation, as with --format npz, or was taken there",
        ways=ways,
    )


def _place_others(transitions: TransitionTable, others: Table, layout: Layout, job: Job) -> None:
    """Sort the other arrays into what came of each step and what was there before it."""
    steps, options = count_rows(transitions.outcomes or transitions.observations), job.options
    for name, column in others.items():
        if column.rows not in (steps, steps + 1):
            job.note(f"{name!r} was left out, since it does not have a row for each step")
        elif column.rows == steps and _is_outcome(name, layout, options):
            transitions.outcomes[name] = column
        elif name in transitions.observations:
            job.note(f"{name!r} was left out, since an observation has the same name")
        else:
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
