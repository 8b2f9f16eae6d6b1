"""From one episode's arrays to its rows: what each array is, and by how much it moves."""

import re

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
from replaysvc.formats.columns import (
    Column,
    Table,
    channels_last,
    count_rows,
    cut_table,
    decoded,
    flag,
    holds_pictures,
)
from replaysvc.formats.end_to_end import add_finals
from replaysvc.formats.endings import Endings
from replaysvc.formats.job import Job, Options, Stop, Way, mentions_action
from replaysvc.formats.layout import Layout, Names
from replaysvc.formats.names import ENDINGS, EXTRAS, Says, is_single, says
from replaysvc.formats.splitting import Piece
from replaysvc_core.checks import brief
from replaysvc_core.errors import InvalidInput
from replaysvc_core.fields.names import FLAGS, goes_with_action, guess_role, is_outcome
from replaysvc_core.strings import TEXT

_ALIGNMENTS = {
    "from": "each action was taken at its row's observation",
    "to": "each action led to its row's observation",
    "action": "each action was taken at its row's observation, and each reward led there",
}


def aligned_rows(
    layout: Layout, piece: Piece, job: Job, *, checks: bool = True
) -> tuple[Aligned, set[str], set[str]]:
    """The rows, the names of the extras among them, and those of the bookkeeping."""
    options, was_cut = job.options, piece.first_step is not None
    table = layout.tidied(piece.table, job, again=was_cut)
    has_final = add_finals(table, job, check=not was_cut)
    seen, outcomes = _main_arrays(layout, table, piece, job)
    longest = max((c.rows for c in (seen or table).values()), default=0)
    steps = count_rows(outcomes) if outcomes else min((c.rows for c in table.values()), default=0)
    if (stated := piece.attributes.get("num_samples", steps)) not in (steps, longest):
        raise InvalidInput(f"it has {steps} steps, where its num_samples says {stated}")
    has_final |= bool(outcomes) and longest == steps + 1
    aligned = job.aligned = _alignment(layout, piece, outcomes, has_final, job, checks)

    kinds = layout.kinds(table, job)
    bookkeeping = {name for name, kind in kinds.items() if kind not in (*ENDINGS, Says.FIRST)}
    flags = {name: kind for name, kind in kinds.items() if name not in bookkeeping}
    bookkeeping |= table.keys() & {"index"} if layout.guesses else set()
    if aligned == "from" or layout.guesses or layout.observations:
        endings = Endings.taken_from(table, flags, steps)
    else:
        # Such a file's rows are stored as they are, flags and all.
        flags = {
            n: k for n, k in flags.items() if n not in (*FLAGS, "done") and is_single(table[n])
        }
        told = {} if "is_terminal" in table else flags
        endings = Endings.taken_from(dict(table), told, longest)
    if aligned == "from" and not has_final and _ends_on_filler(layout, outcomes, endings):
        outcomes = cut_table(outcomes, 0, steps := steps - 1)
        table |= {n: c.cut(0, steps) for n, c in table.items() if _is_outcome(n, layout, options)}
        endings.drop_last_step()
    if checks:
        endings.check(job, strict=layout.guesses or layout.pads_last)
        outcomes = _without_blanks(outcomes, aligned, job) if layout.guesses else outcomes
    terminals, done = endings.settled(job)
    if outcomes and not terminals:
        terminals = _other_terminals(layout, table if aligned == "from" else {}, piece, steps)
    outcomes |= {"done": done} if done else {}

    others = _extras(layout, table, seen, options) | bookkeeping | (flags.keys() & table.keys())
    if aligned == "from":
        transitions = _transitions(table, seen, outcomes, others, job)
        transitions.terminals = terminals
        _place_others(transitions, table, layout, job)
        return transitions.align(job), others, bookkeeping
    ends = {"is_terminal": terminals} if terminals and options.done != "ignore" else {}
    rest = {n: c if layout.axes == "kept" else channels_last(n, c, job) for n, c in table.items()}
    columns = _as_stored(rest | seen | outcomes | ends, piece, aligned == "action", job)
    return Aligned(columns, False, {}), others, bookkeeping


def _main_arrays(layout: Layout, table: Table, piece: Piece, job: Job) -> tuple[Table, Table]:
    """Take out the observations, and the action and reward, under the names that they get."""
    for key in ("action", "reward", "terminal"):
        name = getattr(job.options, key)
        if name and not subtree(table, name) and piece.value(name) is None:
            raise Stop(f"--{key} names {brief(name)}, which is not an array of {piece.origin}")
    outcomes = under("action", claim(table, layout.action))
    if layout.action and not outcomes:
        raise no_action(layout, table)
    outcomes |= under("reward", claim(table, layout.reward))
    seen = claim(table, layout.observations)
    if layout.observations and not layout.guesses and not seen:
        raise InvalidInput(
            f"it has no {layout.observations[0]!r}, only {brief(', '.join(piece.table))}"
        )
    pictures = table if layout.guesses and not seen else seen
    for name, column in pictures.items():
        if job.options.picks(name or "image") and holds_pictures(column):
            pictures[name] = decoded(column, "hdf5")
    return name_observations(seen, job, usually_first=layout.axes == "usually"), outcomes


def _other_terminals(layout: Layout, table: Table, piece: Piece, steps: int) -> Column | None:
    """Without flags for each step: by one for the whole episode, or by a discount of 0."""
    names = [name for name in piece.attributes if says(name) is Says.TERMINAL]
    for name in (*layout.terminal, *names, "terminated", "terminal"):
        if (value := piece.value(name)) is not None:
            return flag(steps, steps - 1 if value else -1)
    discount = table.get("discount") or table.get("discounts")
    if discount and is_single(discount) and discount.rows == steps:
        return scalars(discount).map(np.logical_not)
    return None


def _extras(layout: Layout, table: Table, seen: Table, options: Options) -> set[str]:
    """Those of the other arrays that are no observations."""
    if seen or layout.observed:
        return {name for name in table if not re.fullmatch(layout.observed, name)} - seen.keys()
    names = table.keys() - options.rename.keys() if layout.guesses else ()
    return {n for n in names if re.fullmatch(EXTRAS, n) or _is_outcome(n, layout, options)}


def _transitions(
    table: Table, seen: Table, outcomes: Table, others: set[str], job: Job
) -> TransitionTable:
    """It leaves the `others` in the table."""
    if seen:
        acted = [n for n in table if job.options.is_action(n) or job.options.is_reward(n)]
        return TransitionTable(seen, outcomes or {name: table.pop(name) for name in acted})
    own = {name: table.pop(name) for name in list(table) if name not in others}
    transitions = TransitionTable.by_names(own | outcomes, job)
    transitions.former |= table
    return transitions


def _is_outcome(name: str, layout: Layout, options: Options) -> bool:
    """Whether an array tells of a step, and not of the observation before it."""
    acted = mentions_action(name) or options.is_action(name) or options.is_reward(name)
    told = is_outcome(name, "extra") or bool(re.fullmatch(layout.outcomes, name))
    # Such as the last action, or a mask of those that are allowed.
    return (acted or told) and not re.search(r"^(prev|last_|obs)|mask|valid|legal|avail", name)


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


def _without_blanks(outcomes: Table, aligned: str, job: Job) -> Table:
    """Only a row that has no step may lack its action or its reward."""
    mended = dict(outcomes)
    for name, column in outcomes.items():
        if column.dtype == TEXT:
            raise InvalidInput(f"{name!r} holds text, such as {brief(column.read(0, 1)[0])}")
        if column.dtype.kind != "f":
            continue
        column = mended[name] = column.holding(column.rows)
        blank = column.map(lacks_value).true_rows()
        moves = aligned == "action" and name.startswith("action")
        stepless = [] if aligned == "from" else [column.rows - 1 if moves else 0]
        if name == "reward" and len(blank) == column.rows > 1:
            job.note("a reward that is NaN in every row was left out", "episode")
            del mended[name]
        elif (lacking := np.setdiff1d(blank, stepless)).size:
            raise InvalidInput(f"its step {lacking[0]} has no {name}")
        elif column.dtype.metadata:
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
        reward = None if all(_blank_edges(reward)) else reward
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


def claim(table: Table, names: Names) -> Table:
    """Take out the arrays under the first of these names that is there, by the rest of theirs."""
    for name in names:
        if found := subtree(table, name):
            for key in under(name, found):
                del table[key]
            return found
    return {}


def no_action(layout: Layout, table: Table) -> InvalidInput:
    likely = [
        name for name in table if re.search("act|cmd|command|ctrl|control|^[au]$", name, re.I)
    ]
    return InvalidInput(
        f"it has no {layout.action[0]!r}, only {brief(', '.join(table))}: "
        "name the array of actions with --action",
        ways=[Way({"--action": name}, "that is it") for name in (likely or list(table))[:4]],
    )
