"""From "the action taken at this observation" to "the action that led to it"."""

import dataclasses
from typing import NamedTuple

import numpy as np

from replaysvc.formats.columns import (
    Column,
    Table,
    channels_last,
    count_rows,
    cut_table,
    filled,
    flag,
    is_pixels,
    join,
)
from replaysvc.formats.job import Job, mentions_action
from replaysvc.formats.names import ENDINGS, Says, is_single, says
from replaysvc_core.arrays import Array
from replaysvc_core.errors import InvalidInput
from replaysvc_core.fields.names import FLAGS, SET, guess_role, is_outcome

DONE_NAMES = ("done", "dones", "terminal", "terminals", "next.done")


class Aligned(NamedTuple):
    """An episode's rows as they are stored. The last two are as `Episode` describes them."""

    columns: Table
    repeats_last: bool
    former: Table


@dataclasses.dataclass
class TransitionTable:
    """An episode as a from-aligned format has it."""

    # What was seen. Row t stays row t.
    observations: Table
    # What was done at observation t, and what came of it. Row t becomes row t + 1.
    outcomes: Table
    # Whether step t ended in a terminal state.
    terminals: Column | None = None
    # What was saved beside each observation, with or without the final one.
    states: Table = dataclasses.field(default_factory=dict)
    former: Table = dataclasses.field(default_factory=dict)
    # For each of these fields, the name that it had in the source.
    sources: dict[str, str] = dataclasses.field(default_factory=dict)

    @classmethod
    def by_names(cls, table: Table, job: Job) -> "TransitionTable":
        """From a table in which only names tell actions from observations."""
        options, steps = job.options, cls({}, {})
        for name, column in table.items():
            side, key = steps.outcomes, name
            if name.startswith(SET):
                continue
            if name in DONE_NAMES and "done" not in steps.outcomes:
                key, column = "done", as_flags(column)
            elif name in ("actions", "rewards") and name[:-1] not in table:
                key = name[:-1]
            elif options.is_action(name):
                key = name.replace("action.", "action/", 1)
            elif name.startswith("next."):
                key = name if name[5:] in table else name[5:]
            elif name not in FLAGS and says(name) in ENDINGS and is_single(column):
                steps.former[name] = column
            elif options.is_reward(name) or is_outcome(name, "extra"):
                if "reward" not in (name, options.rename.get(name)) and name != "discount":
                    steps.former[name] = column
            else:
                side = steps.observations
                column = column if name in FLAGS else channels_last(name, column, job)
                if mentions_action(name) and options.picks(name) and not name.startswith("obs"):
                    job.note(
                        f"{name!r} was read as an observation; if it is the action taken at its "
                        f"row, pass --rename {name}=action/{name}"
                    )
            side[key], steps.sources[key] = column, name
            if says(key) is Says.TERMINAL and side is steps.outcomes and is_single(column):
                steps.terminals = column
            if SET + name in table:
                side[SET + key] = as_flags(table[SET + name])
        if not any(map(options.is_action, steps.outcomes)):
            job.note("the source has no action; if one of its fields is, pass --rename NAME=action")
        return steps

    def align(self, job: Job) -> Aligned:
        """The rows. With as many outcomes as observations, the last has absent observations."""
        outcomes = dict(self.outcomes)
        rows = max((column.rows for column in self.observations.values()), default=0)
        if self.terminals is not None:
            outcomes["is_terminal"] = as_flags(self.terminals)
            self.observations.pop("is_terminal", None)
        if not rows:
            raise InvalidInput("it holds no rows")
        steps = count_rows(outcomes) if outcomes else rows - 1
        if steps not in (rows - 1, rows):
            raise InvalidInput(f"it has {rows} observations for {steps} actions")
        # Only some may have their final value.
        count_rows({n: c for n, c in self.observations.items() if c.rows != steps} or {"": flag(0)})
        if twice := outcomes.keys() & (self.observations | self.states):
            raise InvalidInput(f"it has two fields that would be named {min(twice)!r}")
        if (end := first_done(outcomes, job)) is not None:
            outcomes = cut_table(outcomes, 0, end + 1) | {"is_terminal": flag(end + 1, end)}
            steps, rows = end + 1, min(rows, end + 2)
        # The last step's row, if the source lacks its observation.
        total, columns = steps + 1, {}
        job.note(
            "the final observation is not in the source, so the last row has only its step",
            "episode",
            total > rows,
        )
        seen = self.states | self.observations
        for name, column in seen.items():
            columns[name] = column.cut(0, total)
            if column.rows < total:
                # An observation holds its last value, and a state that ends early holds zeros.
                holds = column.rows == rows or name in self.observations
                stand_in = column.cut(column.rows - 1) if holds else filled(column, 1)
                columns[name] = join([column, *[stand_in] * (total - column.rows)])
        for name, column in seen.items():
            if column.rows < total and name not in FLAGS and not name.startswith(SET):
                had = seen.get(SET + name) or filled(flag(1), column.rows, True)
                columns[SET + name] = join([had, flag(total - column.rows)])
        for name, column in outcomes.items():
            columns[name] = delay(name, column, total)
            if not (name in FLAGS or name.startswith(SET) or is_outcome(name, guess_role(name))):
                columns.setdefault(SET + name, join([flag(1), filled(flag(1), steps, True)]))
        return Aligned(with_flags(columns, total), total > rows, self.former)


def first_done(table: Table, job: Job) -> int | None:
    """Where a `done`, which may only mean success or the end of a recording, ends the episode."""
    name, choice = "done" if "done" in table else "is_terminal", job.options.done
    if name == "is_terminal" and choice == "ignore":
        table.pop(name, None)
    if name not in table or choice == "ignore" or not len(done := table[name].true_rows()):
        return None
    after = table[name].rows - int(done[0]) - 1
    if choice == "terminal":
        text, lost = (
            "rows after the first done flag were dropped",
            _reward(table, int(done[0]) + 1, job),
        )
        job.note(text, "row", after, reward=lost, way="--done ignore keeps them")
        return int(done[0])
    if name == "done":
        job.note(
            "done flags may mean success or a time limit, so they made no row terminal",
            "episode",
            way="pass --done terminal if they should",
        )
    elif after:
        job.note(
            "rows follow a terminal one, as they do in the source",
            "episode",
            way="--done terminal ends an episode at its first, and --done ignore clears them",
        )
    return None


def _rewards(table: Table, job: Job) -> list[Column]:
    return [
        c for name, c in table.items() if job.options.is_reward(name) and c.dtype.kind in "biuf"
    ]


def _reward(table: Table, start: int, job: Job) -> float:
    """The sum of the rewards from this row on."""
    blocks = (block for column in _rewards(table, job) for block in column.cut(start).blocks())
    return sum(float(block.sum(dtype=np.float64)) for block in blocks)


def name_observations(table: Table, job: Job, *, usually_first: bool = False) -> Table:
    """Observations under the names that they are stored by, with channels last.

    The key "" is an observation that has no name of its own.
    """
    named = {}
    for name, column in table.items():
        if not name:
            name = "image" if is_pixels(column) else "obs"
        elif guess_role(name) in ("action", "extra") or name.startswith(("sample/", "next_obs")):
            # Such as a previous action, which must not pass for the real one.
            name = f"obs/{name}"
        named[name] = channels_last(name, column, job, usually_first=usually_first)
    return named


def delay(name: str, column: Column, rows: int) -> Column:
    return join([filled(column, 1, 1 if name == "discount" else None), column.cut(0, rows - 1)])


def with_flags(table: Table, rows: int) -> Table:
    """The table of one whole episode, with the three flags and with plain scalars."""
    table = {name: scalars(c) if name in ("reward", "discount") else c for name, c in table.items()}
    terminal = as_flags(table["is_terminal"]) if "is_terminal" in table else flag(rows)
    return table | {
        "is_first": flag(rows, 0),
        "is_last": flag(rows, rows - 1),
        "is_terminal": terminal,
    }


def lacks_value(rows: Array) -> Array:
    """For each row, whether it is all NaN, as is an empty cell and some tools' filler."""
    if rows.dtype.kind != "f":
        return np.zeros(len(rows), bool)
    return np.asarray(np.isnan(rows).all(tuple(range(1, rows.ndim))))


def scalars(column: Column) -> Column:
    return column.map(lambda rows: rows[:, 0]) if column.shape == (1,) else column


def as_flags(column: Column) -> Column:
    return scalars(column).map(lambda rows: rows.astype(bool))


def zero_discounts(table: Table, rows: int) -> Column:
    """Terminals as dm_env marks them. Row 0's discount means nothing, and is often left 0."""
    if "discount" not in table:
        return flag(rows)
    return join([flag(1), scalars(table["discount"]).cut(1).map(lambda values: values == 0)])


def subtree(table: Table, root: str) -> Table:
    """The columns under `root`, by the rest of their paths. `root` itself gets the key ""."""
    return {
        name[len(root) + 1 :]: column
        for name, column in table.items()
        if name == root or name.startswith(f"{root}/")
    }


def under(root: str, table: Table) -> Table:
    return {f"{root}/{name}" if name else root: column for name, column in table.items()}
