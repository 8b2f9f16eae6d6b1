"""From "the action taken at this observation" to "the action that led to it"."""

import dataclasses
import itertools
from collections.abc import Iterator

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
from replaysvc.formats.job import Job, Options, mentions_action
from replaysvc_client._core.arrays import Array
from replaysvc_client._core.schema import FLAGS, guess_role
from replaysvc_client.errors import InvalidInput

NO_FINAL_OBSERVATION = (
    "the final observation is not in the source, so the last action, and any reward and done "
    "flag with it, was dropped"
)
_DONE = ("done", "dones", "terminal", "terminals", "next.done")


@dataclasses.dataclass
class TransitionTable:
    """An episode as a from-aligned format has it."""

    # What was seen. Row t stays row t.
    observations: Table
    # What was done at observation t, and what came of it. Row t becomes row t + 1.
    outcomes: Table
    # Whether step t ended in a terminal state.
    terminals: Column | None = None

    def align(self, job: Job) -> Table:
        """The rows. There may be as many outcomes as observations, and then the last is lost."""
        rows = count_rows(self.observations)
        outcomes = dict(self.outcomes)
        if self.terminals is not None:
            outcomes["is_terminal"] = as_flags(self.terminals)
        if not rows:
            raise InvalidInput("it holds no rows")
        steps = count_rows(outcomes) if outcomes else rows - 1
        if steps not in (rows - 1, rows):
            raise InvalidInput(f"it has {rows} observations for {steps} actions")
        if steps == rows:
            job.note(NO_FINAL_OBSERVATION, "episode")
            if self.terminals is not None and self.terminals.read(rows - 1).any():
                job.note("the terminal state is that missing one, so no row is terminal", "episode")
        if twice := outcomes.keys() & self.observations.keys():
            raise InvalidInput(f"it has two fields that would be named {min(twice)!r}")
        shifted = {name: delay(name, column, rows) for name, column in outcomes.items()}
        return with_flags(self.observations | shifted, rows)


def delay(name: str, column: Column, rows: int) -> Column:
    return join([filled(column, 1, name == "discount"), column.cut(0, rows - 1)])


def with_flags(table: Table, rows: int) -> Table:
    """The table of one whole episode, with the three flags and with plain scalars."""
    table = {name: scalars(c) if name in ("reward", "discount") else c for name, c in table.items()}
    terminal = as_flags(table["is_terminal"]) if "is_terminal" in table else flag(rows)
    return table | {
        "is_first": flag(rows, 0),
        "is_last": flag(rows, rows - 1),
        "is_terminal": terminal,
    }


def scalars(column: Column) -> Column:
    return column.map(lambda rows: rows[:, 0]) if column.shape == (1,) else column


def as_flags(column: Column) -> Column:
    return scalars(column).map(lambda rows: rows.astype(bool))


def zero_discounts(table: Table, rows: int) -> Column:
    """Terminals as dm_env marks them. Row 0's discount means nothing, and is often left 0."""
    if "discount" not in table:
        return flag(rows)
    return join([flag(1), scalars(table["discount"]).cut(1).map(lambda values: values == 0)])


def name_observations(table: Table) -> Table:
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
        named[name] = channels_last(column)
    return named


def subtree(table: Table, root: str) -> Table:
    """The columns under `root`, by the rest of their paths. `root` itself gets the key ""."""
    return {
        name[len(root) + 1 :]: column
        for name, column in table.items()
        if name == root or name.startswith(f"{root}/")
    }


def under(root: str, table: Table) -> Table:
    return {f"{root}/{name}" if name else root: column for name, column in table.items()}


def with_final_row(table: Table) -> Table:
    """For what was saved beside each observation but the final one."""
    return {name: join([column, filled(column, 1)]) for name, column in table.items()}


def align_by_names(table: Table, job: Job) -> Table:
    """The rows of a from-aligned table in which only names tell actions from observations."""
    count_rows(table)
    options = job.options
    steps = TransitionTable({}, {})
    for name, column in table.items():
        if name in _DONE:
            steps.outcomes["done"] = as_flags(column)
        elif name in ("actions", "rewards") and name[:-1] not in table:
            steps.outcomes[name[:-1]] = column
        elif options.is_action(name):
            steps.outcomes[name.replace("action.", "action/", 1)] = column
        elif name.startswith("next."):
            steps.outcomes[name if name[5:] in table else name[5:]] = column
        elif options.is_reward(name) or name == "discount":
            steps.outcomes[name] = column
        else:
            steps.observations[name] = column if name in FLAGS else channels_last(column)
            if mentions_action(name) and options.picks(name) and not name.startswith("obs"):
                job.note(
                    f"{name!r} was read as an observation; if it is the action taken at its row, "
                    f"pass --rename {name}=action/{name}"
                )
    if not any(map(options.is_action, steps.outcomes)):
        job.note("the source has no action; if one of its fields is, pass --rename NAME=action")
    return apply_done(steps.align(job), job)


def is_outcome(name: str) -> bool:
    """Whether `align_by_names` would shift a field of this name even if it were not renamed."""
    special = (*_DONE, "reward", "rewards", "discount")
    return name in special or name.startswith("next.") or Options().is_action(name)


def apply_done(table: Table, job: Job) -> Table:
    """Settle an aligned `done` that may stand for success or for the end of a recording."""
    if "done" not in table or job.options.done == "ignore":
        return table
    rows, done = table["done"].rows, table["done"].true_rows()
    if not len(done):
        return table
    if job.options.done is None:
        job.note(
            "done flags may mean success or a time limit, so they made no row terminal; "
            "pass --done terminal if they should"
        )
        return table
    end = int(done[0]) + 1
    job.note("rows after the first done flag were dropped", "row", rows - end)
    return with_flags(cut_table(table, 0, end) | {"is_terminal": flag(end, end - 1)}, end)


def spans(ends: Array, rows: int, job: Job) -> Iterator[tuple[int, int, int]]:
    """Each episode's number, start and stop, in a flat table whose rows `ends` end episodes."""
    stops = np.union1d(ends + 1, [rows])
    start = 0
    for number, stop in enumerate(job.each(stops)):
        if stop > start:
            yield number, start, int(stop)
        start = int(stop)


@dataclasses.dataclass
class Stretch:
    """The rows of one episode, or as many of them as the files have."""

    # The file and the row at which it begins.
    file: str
    row: int
    has_start: bool
    parts: list[Table]
    # Its stream, and a number that is one more than that of an episode which it joins with no gap.
    place: tuple[object, int]
    has_end: bool = False

    def table(self, job: Job) -> Table:
        if not self.has_start:
            job.note("the start is in no file, so the first row at hand became row 0", "episode")
        if not self.has_end:
            job.note("the end is in no file, so the last row at hand ends it", "episode")
        return {name: join([part[name] for part in self.parts]) for name in self.parts[0]}


class Chain:
    """Takes one stream's files in order, and gives each episode once it is complete."""

    def __init__(self) -> None:
        self._open: Stretch | None = None
        self._key, self._number = object(), 0

    def add(self, file: str, table: Table, firsts: Array, lasts: Array) -> Iterator[Stretch]:
        """`firsts` and `lasts` are the numbers of the file's rows that start and end episodes."""
        rows = count_rows(table)
        starting, ending = set(firsts.tolist()), set(lasts.tolist())
        if self._open and self._open.parts[0].keys() != table.keys():
            yield from self.finish()
        bounds = np.unique(np.concatenate([[0, rows], firsts, lasts + 1])).tolist()
        for start, stop in itertools.pairwise(bounds):
            if self._open and start in starting:
                self._open.has_end = True
                yield from self.finish()
            if not self._open:
                self._number += 1 if start in starting else 2
                self._open = Stretch(file, start, start in starting, [], (self._key, self._number))
            self._open.parts.append(cut_table(table, start, stop))
            if stop - 1 in ending:
                self._open.has_end = True
                yield from self.finish()

    def finish(self) -> Iterator[Stretch]:
        """Call where the stream ends or has a gap, so that no rows are joined across that."""
        stretch, self._open = self._open, None
        if stretch:
            self._number += not stretch.has_end
            yield stretch
