"""Episodes that share their arrays: where each ends, by every array that tells."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from replaysvc.formats.alignment import lacks_value, scalars
from replaysvc.formats.columns import BLOCK_BYTES, Column, Table, cut_table, join, rows_in
from replaysvc.formats.containers.spool import reordered
from replaysvc.formats.endings import DONE_WAYS
from replaysvc.formats.job import Job, Way
from replaysvc.formats.names import ENDINGS, NEXT, REWARDS, Says, as_raised, says
from replaysvc.formats.splitting import Piece
from replaysvc_core.arrays import Array
from replaysvc_core.errors import InvalidInput
from replaysvc_core.ranges import heads

# The kinds of array that bound episodes which lie end to end, as `--episodes` names them.
BOUNDS = ("last", "first", "ends", "splits", "lengths", "index")
# No task of D4RL has a longer time limit.
_LONGEST_LIMIT = 1000
# So many flags in a row are no one-step episodes. AntMaze sets the flag while at the goal.
_SUSPECT_RUN = 5
# So many terminal episodes of the same round length, and none longer, have met a time limit.
_SUSPECT_EPISODES, _SHORTEST_LIMIT = 3, 20
_MOST_ENVIRONMENTS, _TRIAL_STEPS = 4096, 16
_FEWEST_UNUSED = 2
_UNEVEN = (
    "several environments take turns in it, but not always in the same order: add a column "
    "`env_id` or `episode_id`"
)
_AUTORESETS = {
    "same-step": "the next observation of a last step is the next episode's first",
    "next-step": "the step after a last one only resets, as in Gymnasium 1.0's vector environments",
    "disabled": "the environment went on without a reset",
}


@dataclasses.dataclass
class EndToEnd:
    """A file whose episodes follow each other in the same arrays, or take turns there."""

    path: Path
    table: Table
    # The number of steps, or of rows where the source counts those.
    count: int
    job: Job
    # What the arrays that have a value for each step say about episodes.
    kinds: dict[str, Says] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        self.kinds = {n: k for n, k in self.kinds.items() if self.table[n].rows == self.count}
        # For each fault: the steps that it parts from the next, and what to call it.
        self._faults: list[tuple[Array, str]] = []
        # The steps after which another environment's come, or another id's.
        self._breaks = np.zeros(0, np.int64)
        # The steps that the next one did not follow in its own environment.
        self._seams = self._breaks
        self._jumped: Array | None = None
        # For each step, its row in the file, if `regroup` has moved any.
        self._order: Array | None = None
        # Whether only the next observations have told which environment a step is of.
        self._by_turns = False

    def pieces(self, stops: Array, single: tuple[str, ...] = ()) -> Iterator[Piece]:
        """The arrays named in `single` have one value for each episode."""
        # An episode without rows keeps its number.
        (numbers,) = (np.diff(stops, prepend=0) > 0).nonzero()
        stops = stops[numbers]
        each = {
            n: self.table[n] for n in single if n in self.table and self.table[n].rows == len(stops)
        }
        table = {name: column for name, column in self.table.items() if name not in each}
        for name, column in list(table.items()):
            if column.rows in (self.count, self.count + len(stops)):
                continue
            if says(name) in ENDINGS or name.startswith(NEXT):
                raise InvalidInput(f"{name!r} has {column.rows} rows, for {self.count} steps")
            self.job.note(f"{name!r} was left out, since it does not have a row for each step")
            del table[name]
        autoreset = self.job.options.autoreset
        turns = np.arange(len(stops))
        if self._order is not None:
            # In the order in which they begin in the file.
            turns = self._order[np.append(0, stops[:-1])].argsort()
            numbers = turns.argsort()
        for at in self.job.each(turns.tolist()):
            start, stop = int(stops[at - 1]) if at else 0, int(stops[at])
            start += bool(autoreset == "next-step" and at and start - 1 not in self._seams)
            # An array that has each episode's final observation too runs ahead of the others.
            columns_here = {
                name: c.cut(start, stop)
                if c.rows == self.count
                else c.cut(start + at, stop + at + 1)
                for name, c in table.items()
            }
            values = {name: column.read(at, at + 1)[0] for name, column in each.items()}
            origin = f"episode {numbers[at]} of {self.path.name}"
            piece = Piece(f"episode_{numbers[at]}", origin, columns_here, self.path, values.get)
            piece.tags, piece.first_step = {}, start
            for steps, fault in self._faults:
                if (inside := steps[slice(*steps.searchsorted([start, stop - 1]))]).size:
                    self.job.skip(origin, f"after its step {inside[0] - start}, {fault}")
            if start < stop and origin not in self.job.skipped:
                yield piece

    def drop_unused(self) -> None:
        """A buffer that was saved before it had filled ends in rows of nothing but zeros."""
        own, used = {n: c for n, c in self.table.items() if c.rows >= self.count}, 0
        if any(c.rows > self.count or c.dtype.kind not in "biuf" for c in own.values()):
            return
        # In a grid world, a real step may be all zeros.
        seen = (column for name, column in own.items() if not (name in REWARDS or says(name)))
        if not any(column.shape or column.dtype.kind == "f" for column in seen):
            return
        for column in sorted(own.values(), key=lambda column: column.row_bytes):
            start = used
            for block in column.cut(used).blocks():
                if (filled := np.flatnonzero(block.reshape(len(block), -1).any(1))).size:
                    used = start + int(filled[-1]) + 1
                start += len(block)
            if self.count - used < _FEWEST_UNUSED:
                return
        if used:
            text = "rows of nothing but zeros at its end were dropped, as a buffer's unused part"
            self.job.note(text, "row", self.count - used)
            self.table, self.count = self.table | cut_table(own, 0, used), used

    def regroup(self, ids: str | None) -> None:
        """Put each environment's steps together, and each id's, in the order of their numbers."""
        names = [*self._named(Says.ENVIRONMENT), *filter(None, [ids])]
        if ids and names == [ids] and not self._named(Says.STEP):
            starts, values = self._runs(ids)
            if len(np.unique(values)) == len(values):
                # They are together already.
                self._breaks = starts[1:] - 1
                return
        keys = [self._codes(name) for name in names]
        if not keys and (environments := self._stride()) > 1:
            self.job.note(f"the steps of {environments} environments take turns, and were parted")
            keys, self._by_turns = [np.arange(self.count) % environments], True
        if not keys:
            return
        group = keys[0]
        for key in keys[1:]:
            group = group * (key.max() + 1) + key
        order, counter = group.argsort(kind="stable"), self._counter()
        was_unsorted = False
        if ids and counter is not None:
            by_step = np.lexsort((counter, group))
            if (heads(group[by_step]) | heads(counter[by_step])).all():
                order, was_unsorted = by_step, not np.array_equal(order, by_step)
        self._breaks = np.flatnonzero(heads(group[order]))[1:] - 1
        gaps = np.flatnonzero(np.diff(order) != 1)
        if len(keys) > bool(ids):
            self._seams = np.flatnonzero(heads(keys[0][order]))[1:] - 1
        elif gaps.size and self.job.options.autoreset == "next-step":
            raise InvalidInput("--autoreset next-step needs a column `env_id` beside the episodes'")
        if not gaps.size:
            return
        if any(column.rows > self.count for column in self.table.values()):
            raise InvalidInput(f"{names[-1]!r} takes turns, but only some arrays can be so sorted")
        self.table |= {
            n: reordered(c, order) for n, c in self.table.items() if c.rows == len(order)
        }
        self._order = order
        if ids and not was_unsorted:
            self._part_reused(ids, np.setdiff1d(gaps, self._breaks), counter is not None)

    def _part_reused(self, ids: str, gaps: Array, has_counter: bool) -> None:
        """Where an id comes back after others, it may name a new episode."""
        flagged = [self._raised(name) for name in self._named(*ENDINGS)]
        flagged += [self._raised(name) - 1 for name in self._named(Says.FIRST)]
        ended = np.intersect1d(gaps, np.concatenate([gaps[:0], *flagged]))
        self._breaks = np.union1d(self._breaks, ended)
        complete = self._named(Says.TRUNCATED, Says.LAST, Says.DONE, Says.FIRST)
        takes_turns = len(gaps) > self.count / 3
        if len(gaps) > len(ended) and not (has_counter or complete or takes_turns or self._twins()):
            raise InvalidInput(
                f"values of {ids!r} come back after others, and nothing shows whether those "
                "episodes go on there: give each its own id, or add a column `step`"
            )

    def stops(self, kind: str, column: Column, name: str, with_finals: bool) -> Array:
        """The row after each episode's last, from an array of any kind but "last".

        `with_finals` allows arrays that have one more row for each episode.
        """
        if kind in ("first", "index"):
            if column.rows != self.count:
                raise InvalidInput(f"{name} has {column.rows} rows, for {self.count} steps")
            if kind == "index":
                return np.union1d(np.union1d(self._breaks, self._restarts()) + 1, [self.count])
            starts = np.union1d(column.true_rows(), self._breaks + 1)
            return np.append(starts[starts > 0], self.count)
        given = scalars(column).read()
        stops = given.astype(np.int64).cumsum() if kind == "lengths" else given.astype(np.int64)
        if given.ndim != 1 or (np.diff(stops, prepend=0) < 0).any() or (given != given // 1).any():
            raise InvalidInput(f"{name} is not a rising list of row numbers")
        stops = np.append(stops, self.count) if kind == "splits" else stops
        if not stops.size or not stops[-1]:
            raise InvalidInput("it holds no episodes")
        if stops.max() > self.count:
            raise InvalidInput(
                f"its arrays have {self.count} rows, but its episodes end at {stops.max()}"
            )
        if kind == "ends" and stops[-1] == self.count - 1 and self._flags_all(stops):
            # They are the last rows, and not the rows after those.
            return stops + 1
        if kind != "splits":
            # A recorder that was killed has grown some of the arrays, and not yet noted the end.
            whole = stops[-1] + len(stops) if with_finals else stops[-1]
            grown = {n: c for n, c in self.table.items() if stops[-1] < c.rows != whole}
            beyond = max((column.rows - int(stops[-1]) for column in grown.values()), default=0)
            self.job.note("rows after the last episode's end were dropped", "row", beyond)
            self.table, self.count = self.table | cut_table(grown, 0, stops[-1]), int(stops[-1])
        return stops

    def _flags_all(self, steps: Array) -> bool:
        flagged = [self._raised(name) for name in self._named(*ENDINGS)]
        return bool(flagged) and bool(np.isin(steps, np.concatenate(flagged)).all())

    def flagged_stops(self, action: Column | None) -> Array:
        """The stops by flags, by steps' numbers, by jumps of the observations, and by time."""
        job, limit, last = self.job, self.job.options.time_limit, self.count - 1
        vague = [n for n in self._named(Says.TERMINAL) if says(n) is Says.DONE]
        bounding = self._named(Says.TERMINAL, Says.TRUNCATED, Says.LAST, Says.DONE)
        if not (vague or self._named(Says.LAST, Says.DONE)):
            bounding += self._named(Says.ALIVE)
        ends = np.unique(np.concatenate([self._breaks, *map(self._ends_by, bounding)]))
        if action and ends.size and ends[-1] < last:
            # A row without an action may follow each last step, for the final observation.
            blank = action.map(lacks_value).true_rows()
            ends += np.array_equal(np.setdiff1d(ends, self._breaks) + 1, blank)
        ends = np.union1d(ends, self._restarts())
        marked = self._named(Says.TRUNCATED, Says.LAST, Says.DONE, Says.STEP)
        if self._twins():
            ends = np.union1d(ends, self._unflagged_jumps(ends))
        elif limit is None and not marked:
            if np.diff(ends, prepend=-1, append=last).max() > _LONGEST_LIMIT:
                raise InvalidInput(
                    "it has no timeouts, so nothing shows where a time limit ended an episode: "
                    "pass --time-limit N with the task's limit in steps, or 0 if it had none",
                    ways=[
                        Way({"--time-limit": str(_LONGEST_LIMIT)}, "that was the limit"),
                        Way({"--time-limit": "0"}, "there was none"),
                    ],
                )
            job.note("there are no timeouts, so only terminals end episodes; see --time-limit")
        if limit:
            bounds = np.concatenate([[-1], ends, [last]])
            long = np.flatnonzero(np.diff(bounds) > limit)
            cuts = [np.arange(bounds[n] + limit, bounds[n + 1], limit) for n in long]
            ends = np.concatenate([ends, *cuts])
        stops = np.union1d(ends + 1, [self.count])
        if limit is None and not job.options.done and not self._named(Says.TRUNCATED):
            for name in self._named(Says.ALIVE) or vague:
                self._check_no_limit(name, stops)
        return stops

    def _check_no_limit(self, name: str, stops: Array) -> None:
        lengths = np.diff(stops, prepend=0)
        longest = int(lengths.max())
        count = np.isin(stops[lengths == longest] - 1, self._raised(name)).sum()
        if count >= _SUSPECT_EPISODES and longest >= _SHORTEST_LIMIT and not longest % 5:
            raise InvalidInput(
                f"{name!r} ends {count} episodes after {longest} steps, and none later, so it may "
                "mark a time limit and no terminal state there",
                ways=[
                    Way({"--time-limit": str(longest)}, "that was the limit"),
                    Way({"--time-limit": "0"}, "there was none"),
                ],
            )

    def _ends_by(self, name: str) -> Array:
        """The steps that are their episodes' last by this flag."""
        rows, choice, gap = self._raised(name), self.job.options.done, _SUSPECT_RUN - 1
        if self.kinds[name] in (Says.TRUNCATED, Says.LAST):
            return rows
        in_runs = (rows[gap:] - rows[:-gap] == gap).any()
        if in_runs and choice is None:
            raise InvalidInput(
                f"its {name} come in runs, so they may mean that a goal is reached, as in AntMaze: "
                "pass --done ignore if episodes go on through them, or --done terminal if not",
                ways=DONE_WAYS,
            )
        goes_on = choice == "ignore" and (in_runs or self.kinds[name] is not Says.DONE)
        return rows[:0] if goes_on else rows

    def _unflagged_jumps(self, ends: Array) -> Array:
        jumps = np.setdiff1d(self._jumps(), ends)
        others = self.count - 1 - np.count_nonzero(ends < self.count - 1)
        if jumps.size and self._by_turns:
            raise InvalidInput(_UNEVEN)
        if len(jumps) > max(1, others / 2) and self.job.options.time_limit != 1:
            raise InvalidInput(
                f"the next values of {self._twins()[0]!r} are not those of the following row at "
                f"{len(jumps)} of {others} steps, so its rows are not in the order of episodes",
                ways=[Way({"--time-limit": "1"}, "each step may be an episode of its own")],
            )
        self.job.note(
            "observations jump where no flag is set, so an episode ends", "place", len(jumps)
        )
        return jumps

    def check(self, stops: Array) -> None:
        """Hold the stops against the other arrays. An episode that one contradicts is skipped."""
        for name in self._named(Says.EPISODE):
            self._faults.append((self._runs(name)[0][1:] - 1, f"{name!r} changes"))
        if (counter := self._counter()) is not None and self.count > 1:
            rises = np.diff(counter)
            # A count of all environments' steps rises by more.
            odd = rises != 1 if np.median(rises) == 1 else rises <= 0
            name = self._named(Says.STEP)[0]
            self._faults.append((np.flatnonzero(odd), f"{name!r} does not go on by one"))
        if not self._twins():
            if self.job.options.autoreset == "same-step":
                raise InvalidInput("--autoreset same-step needs next observations")
            return
        fault = f"the next values of {self._twins()[0]!r} are not those of the following row"
        self._faults.append((self._jumps(), fault))
        ends, options = stops[stops < self.count] - 1, self.job.options
        joined = np.setdiff1d(ends, self._jumps())
        if flagged := [self._raised(name) for name in self._named(*ENDINGS)]:
            joined = np.intersect1d(joined, np.concatenate(flagged))
        mostly = len(joined) > len(np.setdiff1d(ends, self._seams)) / 2
        is_told = options.autoreset or options.time_limit
        if mostly and not is_told and self._moves_at(joined[:_TRIAL_STEPS]):
            raise InvalidInput(
                "where an episode ends, its next observation is the one that the next episode "
                "starts with, so one of the two has a row of the other",
                ways=[Way({"--autoreset": mode}, when) for mode, when in _AUTORESETS.items()],
            )

    def _moves_at(self, steps: Array) -> bool:
        pairs = [(self.table[name], self.table[NEXT + name]) for name in self._twins()]
        return any(
            differing(seen.cut(step, step + 1), reached.cut(step, step + 1)).size
            for seen, reached in pairs
            for step in steps.tolist()
        )

    def _named(self, *kinds: Says) -> list[str]:
        return [name for name, kind in self.kinds.items() if kind in kinds]

    def _raised(self, name: str) -> Array:
        return as_raised(name, self.kinds[name], self.table[name]).true_rows()

    def _twins(self) -> list[str]:
        return [name.removeprefix(NEXT) for name in self.table if name.startswith(NEXT)]

    def _jumps(self) -> Array:
        """The steps whose next observation is not the one that the next step starts at."""
        if self._jumped is None:
            self._jumped = jumps(self.table)
        return self._jumped

    def _runs(self, name: str) -> tuple[Array, Array]:
        """The rows at which an id changes, and its values there."""
        starts, values, done = [], [], 0
        for block in scalars(self.table[name]).blocks():
            blank = lacks_value(block) if block.dtype.kind == "f" else block == ""
            if block.ndim > 1 or np.any(blank):
                row = done + np.argmax(blank) + 1
                raise InvalidInput(
                    f"{name!r} should have one id in each row, but row {row} has not"
                )
            starts.append(done + np.flatnonzero(heads(block)))
            values.append(block[starts[-1] - done])
            done += len(block)
        changes = heads(np.concatenate(values))
        return np.concatenate(starts)[changes], np.concatenate(values)[changes]

    def _codes(self, name: str) -> Array:
        starts, values = self._runs(name)
        return _numbered(values).repeat(np.diff(starts, append=self.count))

    def _counter(self) -> Array | None:
        names = self._named(Says.STEP)
        return scalars(self.table[names[0]]).read().astype(np.int64) if names else None

    def _restarts(self) -> Array:
        """The steps after which the steps' numbers begin again."""
        if (counter := self._counter()) is None:
            return self._breaks[:0]
        return np.flatnonzero((np.diff(counter) < 0) & (counter[1:] == counter.min()))

    def _stride(self) -> int:
        """How many environments take turns, as the next observations show."""
        twins = [name for name in self._twins() if self.table[name].dtype.kind in "biuf"]
        if not twins or any(column.rows > self.count for column in self.table.values()):
            return 1
        name = min(twins, key=lambda name: self.table[name].row_bytes)
        most = min(
            _MOST_ENVIRONMENTS,
            self.count // 2,
            rows_in(32 * BLOCK_BYTES, self.table[name].row_bytes),
        )
        seen = self.table[name].read(0, most + _TRIAL_STEPS)
        reached = self.table[NEXT + name].read(0, _TRIAL_STEPS)

        def share(stride: int) -> float:
            following = seen[stride:][: len(reached)]
            same = (following == reached[: len(following)]).reshape(len(following), -1)
            return float(same.all(1).mean())

        if most < 2 or share(1) >= 1 / 4:
            return 1
        best = max(range(2, most + 1), key=share)
        if share(best) <= 1 / 2:
            return 1
        starts = {row.tobytes() for row in self.table[name].read(self.count - best)}
        if any(row.tobytes() in starts for row in self.table[NEXT + name].read(self.count - best)):
            raise InvalidInput(_UNEVEN)
        return best


def add_finals(table: Table, job: Job, *, check: bool) -> bool:
    """Replace an episode's twins by a last row of the arrays that they follow, if it has any."""
    twins = [name for name in table if name.startswith(NEXT)]
    if twins and check and (steps := jumps(table)).size:
        raise InvalidInput(
            f"after its step {steps[0]}, the next values of {twins[0].removeprefix(NEXT)!r} are "
            "not those of the following row"
        )
    for name in twins:
        twin, base = table.pop(name), name.removeprefix(NEXT)
        if job.options.autoreset != "same-step":
            table[base] = join([table[base], twin.cut(twin.rows - 1)])
    return bool(twins)


def jumps(table: Table) -> Array:
    """The steps whose twins do not have the values of the following row."""
    found = [
        differing(table[name.removeprefix(NEXT)].cut(1), twin.cut(0, twin.rows - 1))
        for name, twin in table.items()
        if name.startswith(NEXT) and twin.dtype.kind != "V"
    ]
    return np.unique(np.concatenate([np.zeros(0, np.int64), *found]))


def differing(one: Column, other: Column) -> Array:
    """The rows in which two columns differ by more than rounding."""
    found, step = [np.zeros(0, np.int64)], rows_in(BLOCK_BYTES, max(one.row_bytes, 256))
    for start in range(0, one.rows, step):
        actual, expected = one.read(start, start + step), other.read(start, start + step)
        differs: Any = actual != expected
        if actual.dtype.kind == "f":
            differs = ~np.isclose(actual, expected, rtol=1e-6, atol=0, equal_nan=True)
        elif actual.dtype.hasobject and isinstance(actual.flat[0], np.ndarray):
            differs = np.array(
                [bytes(a) != bytes(b) for a, b in zip(actual, expected, strict=True)]
            )
        found.append(np.flatnonzero(differs.reshape(len(actual), -1).any(1)) + start)
    return np.concatenate(found)


def _numbered(values: Array) -> Array:
    """A number for each value, in the order in which they first come."""
    _, firsts, which = np.unique(values, return_index=True, return_inverse=True)
    return np.asarray(firsts.argsort().argsort()[which])
