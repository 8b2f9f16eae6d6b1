"""Where a source's episodes are: one to a file, one to a group, end to end, or across files."""

import dataclasses
import fnmatch
import heapq
import itertools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from replaysvc.formats.alignment import scalars
from replaysvc.formats.columns import (
    BLOCK_BYTES,
    Column,
    Table,
    count_rows,
    cut_table,
    join,
    list_arrays,
    require,
    rows_in,
)
from replaysvc.formats.containers import Tree, open_tree
from replaysvc.formats.episode import Naming
from replaysvc.formats.job import Job, Way, by_number
from replaysvc_core.arrays import Array
from replaysvc_core.errors import InvalidInput
from replaysvc_core.ranges import heads

CHUNK_NAME = re.compile(r"\d{8}T\d{6}(?:F\d+)?-(\w{22})-(\w{22})-(\d+)")
# The kinds of array that bound episodes which lie end to end, as `--episodes` names them.
BOUNDS = ("last", "first", "ends", "splits", "lengths", "index")
# No task of D4RL has a longer time limit.
_LONGEST_LIMIT = 1000
# So many flags in a row are no one-step episodes. AntMaze sets the flag while at the goal.
_SUSPECT_RUN = 5
# dm_env's step types.
_FIRST, _LAST = 0, 2


@dataclasses.dataclass
class Piece:
    """One episode's arrays, under the names and with the rows that its source has."""

    name: str
    # Where it is, for messages.
    origin: str
    table: Table
    path: Path
    # Finds the single values and the attributes of its group, and with a leading `/` the file's.
    value: Callable[[str], Any] = lambda name: None
    naming: Naming = Naming.NUMBERED
    # For its `source` tag, and any others. A file that is one episode has none.
    tags: dict[str, Any] | None = None
    has_start: bool = True
    place: tuple[object, int] | None = None


def whole_file(path: Path, tree: Tree) -> Piece:
    return Piece(path.stem, path.name, tree.table(), path, _values(tree, ""), Naming.CHOSEN)


def in_groups(path: Path, tree: Tree, pattern: str, job: Job) -> Iterator[Piece]:
    """An episode for each group that matches, such as `data/demo_*`."""
    parent, _, wanted = pattern.strip("/").rpartition("/")
    names = [name for name in tree.children(parent) if fnmatch.fnmatchcase(name, wanted)]
    if not names:
        raise InvalidInput(f"it has no group that matches {pattern!r}")
    for name in job.each(sorted(names, key=by_number)):
        group, origin = f"{parent}/{name}".lstrip("/"), f"{name} of {path.name}"
        with job.skipping(origin):
            list_arrays(table := tree.table(group), job, group)
            yield Piece(name, origin, table, path, _values(tree, group), tags={})


def by_suffix(path: Path, tree: Tree, job: Job) -> Iterator[Piece]:
    """An episode for each number in names such as `actions_3`, or `observations_3_1` for a part."""
    members: dict[int, list[tuple[str, str]]] = {}
    for key in tree.children():
        if match := re.fullmatch(r"(.+?)_(\d+)(?:_(\d+))?", key):
            name = match[1] + (f"/obs/{match[3]}" if match[3] else "")
            members.setdefault(int(match[2]), []).append((name, key))
    for number in job.each(sorted(members)):
        origin, keys = f"episode {number} of {path.name}", dict(members[number])
        with job.skipping(origin):
            table = {
                name: column for name, key in keys.items() for column in tree.table(key).values()
            }
            list_arrays({keys[name]: column for name, column in table.items()}, job)
            values = {name: tree.value(key) for name, key in keys.items() if name not in table}
            yield Piece(f"episode_{number}", origin, table, path, values.get, tags={})


@dataclasses.dataclass
class EndToEnd:
    """A file whose episodes follow each other in the same arrays."""

    path: Path
    table: Table
    # The number of steps, or of rows where the source counts those.
    count: int
    job: Job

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
            if column.rows not in (self.count, self.count + len(stops)):
                self.job.note(f"{name!r} was left out, since it does not have a row for each step")
                del table[name]
        for at in self.job.each(range(len(stops))):
            start, stop = int(stops[at - 1]) if at else 0, int(stops[at])
            # An array that has each episode's final observation too runs ahead of the others.
            columns_here = {
                name: c.cut(start, stop)
                if c.rows == self.count
                else c.cut(start + at, stop + at + 1)
                for name, c in table.items()
            }
            values = {name: column.read(at, at + 1)[0] for name, column in each.items()}
            origin = f"episode {numbers[at]} of {self.path.name}"
            yield Piece(
                f"episode_{numbers[at]}", origin, columns_here, self.path, values.get, tags={}
            )

    def stops(self, kind: str, column: Column, name: str, with_finals: bool) -> Array:
        """The row after each episode's last, from an array of any kind but "last".

        `with_finals` allows arrays that have one more row for each episode.
        """
        if kind in ("first", "index"):
            if column.rows != self.count:
                raise InvalidInput(f"{name} has {column.rows} rows, for {self.count} steps")
            starts = (
                column.true_rows()
                if kind == "first"
                else np.flatnonzero(heads(column.read().ravel()))
            )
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
        if kind != "splits":
            # A recorder that was killed has grown some of the arrays, and not yet noted the end.
            whole = stops[-1] + len(stops) if with_finals else stops[-1]
            grown = {n: c for n, c in self.table.items() if stops[-1] < c.rows != whole}
            beyond = max((column.rows - int(stops[-1]) for column in grown.values()), default=0)
            self.job.note("rows after the last episode's end were dropped", "row", beyond)
            self.table, self.count = self.table | cut_table(grown, 0, stops[-1]), int(stops[-1])
        return stops

    def flagged(self, name: str, may_be_goal: bool) -> Array:
        """The steps that are their episodes' last by this flag."""
        if self.table[name].rows != self.count:
            raise InvalidInput(f"{name!r} has {self.table[name].rows} rows, for {self.count} steps")
        rows, choice, gap = self.table[name].true_rows(), self.job.options.done, _SUSPECT_RUN - 1
        if may_be_goal and choice is None and (rows[gap:] - rows[:-gap] == gap).any():
            raise InvalidInput(
                f"its {name} come in runs, so they may mean that a goal is reached, as in AntMaze: "
                "pass --done ignore if episodes go on through them, or --done terminal if not",
                ways=[
                    Way({"--done": "ignore"}, "episodes go on through them"),
                    Way({"--done": "terminal"}, "each ends an episode"),
                ],
            )
        return rows

    def with_time_limits(self, ends: Array, seen: Table, reached: Table, marked: bool) -> Array:
        """The stops of episodes with these last steps, and of those that a time limit ended.

        `marked` says that the flags have those too.
        """
        job, limit, last = self.job, self.job.options.time_limit, self.count - 1
        if reached:
            jumps = np.setdiff1d(_jumps(seen, reached), ends)
            job.note(
                "observations jump where no flag is set, so an episode ends", "place", len(jumps)
            )
            ends = np.union1d(ends, jumps)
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
        return np.union1d(ends + 1, [self.count])


def _jumps(seen: Table, reached: Table) -> Array:
    """The transitions whose next observation is not the one that the next transition starts at."""
    found = [np.zeros(0, np.int64)]
    for name in reached.keys() & seen.keys():
        following, step = seen[name].cut(1), rows_in(BLOCK_BYTES, reached[name].row_bytes)
        for start in range(0, following.rows, step):
            actual = following.read(start, start + step)
            expected = reached[name].read(start, start + len(actual))
            differs = actual != expected
            if actual.dtype.kind == "f":
                differs = ~np.isclose(actual, expected, rtol=1e-6, atol=0, equal_nan=True)
            found.append(np.flatnonzero(differs.reshape(len(actual), -1).any(1)) + start)
    return np.concatenate(found)


def _values(tree: Tree, group: str) -> Callable[[str], Any]:
    return lambda name: tree.value(
        name[1:] if name.startswith("/") else f"{group}/{name}".lstrip("/")
    )


@dataclasses.dataclass
class Stretch:
    """The rows of one episode, or as many of them as the files have."""

    # The file and the row at which it begins.
    file: Path
    row: int
    has_start: bool
    parts: list[Table]
    # Its stream, and a number that is one more than that of an episode which it joins with no gap.
    place: tuple[object, int]
    has_end: bool = False

    def piece(self, name: str, job: Job) -> Piece:
        if not self.has_start:
            job.note("the start is in no file, so the first row at hand became row 0", "episode")
        if not self.has_end:
            job.note("the end is in no file, so the last row at hand ends it", "episode")
        table = {key: join([part[key] for part in self.parts]) for key in self.parts[0]}
        origin = f"{self.file.name} from row {self.row}"
        return Piece(name, origin, table, self.file, has_start=self.has_start)


class Chain:
    """Takes one stream's files in order, and gives each episode once it is complete."""

    def __init__(self) -> None:
        self._open: Stretch | None = None
        self._key, self._number = object(), 0

    def add(self, file: Path, table: Table, firsts: Array, lasts: Array) -> Iterator[Stretch]:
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


def in_shards(files: list[Path], job: Job) -> Iterator[Piece]:
    """dm_env's time steps end to end, cut into numbered files."""
    for stretch in _shard_stretches(files, job):
        with job.skipping(stretch.file.name):
            yield dataclasses.replace(stretch.piece(f"row_{stretch.row}", job), tags={})


def _shard_stretches(files: list[Path], job: Job) -> Iterator[Stretch]:
    chain, previous = Chain(), None
    for path in job.each(files):
        if previous is None or not _follows(previous, path):
            yield from chain.finish()
        previous = None
        with job.skipping(path.name):
            list_arrays(table := open_tree(path).table(), job)
            require(table, "step_type", "observation", "action")
            firsts = table["step_type"].map(lambda kinds: kinds == _FIRST).true_rows()
            lasts = table["step_type"].map(lambda kinds: kinds == _LAST).true_rows()
            yield from job.each(list(chain.add(path, table, firsts, lasts)))
            previous = path
    yield from chain.finish()


def _follows(previous: Path, path: Path) -> bool:
    """False if the shards' numbers show that one between them is missing."""
    before, after = (re.findall(r"\d+", file.stem) for file in (previous, path))
    steps = (int(b) - int(a) for a, b in zip(before, after, strict=False) if int(a) != int(b))
    return next(steps, 1) == 1


def in_chunks(files: list[Path], job: Job) -> Iterator[Piece]:
    """DreamerV3's chunks of each worker's rows, whose names say which chunk comes next."""
    # The chain that each chunk continues, from when its predecessor has been read.
    waiting: dict[str, Chain] = {}
    chunks = _in_order(files)
    unread = {chunk.uuid for chunk in chunks}
    for chunk in job.each(chunks):
        unread.remove(chunk.uuid)
        chain, stretches, goes_on = waiting.pop(chunk.uuid, Chain()), [], False
        with job.skipping(chunk.path.name):
            stretches += _split_chunk(chunk, chain, job)
            goes_on = chunk.successor in unread and chunk.successor not in waiting
        if goes_on and chunk.successor:
            waiting[chunk.successor] = chain
        else:
            stretches += chain.finish()
        for stretch in stretches:
            with job.skipping(stretch.file.name):
                stem = stretch.file.stem
                # The rest of a chunk's name changes as it fills.
                named = CHUNK_NAME.fullmatch(stem)
                piece = stretch.piece(
                    f"{stem[: named.end(1)] if named else stem}-{stretch.row}", job
                )
                piece.naming, piece.place = (
                    Naming.UNIQUE if named else Naming.NUMBERED,
                    stretch.place,
                )
                yield piece


class _Chunk(NamedTuple):
    """One file of a replay folder, as its name describes it."""

    path: Path
    uuid: str
    successor: str | None
    length: int | None


def _in_order(files: list[Path]) -> list[_Chunk]:
    """Oldest first across the workers, so that a budget keeps the newest of each."""
    chunks: dict[str, _Chunk] = {}
    for path in files:
        match = CHUNK_NAME.fullmatch(path.stem)
        chunk = _Chunk(path, path.stem, None, None)
        if match:
            chunk = _Chunk(path, match[1], match[2], int(match[3]))
        # Early versions save a chunk again each time that it has grown.
        rival = chunks.get(chunk.uuid)
        if rival is None or _completeness(chunk) > _completeness(rival):
            chunks[chunk.uuid] = chunk
    successors = {chunk.successor for chunk in chunks.values()}
    ready = sorted(chunks.pop(uuid) for uuid in chunks.keys() - successors)
    order = []
    while ready:
        order.append(heapq.heappop(ready))
        if order[-1].successor in chunks:
            heapq.heappush(ready, chunks.pop(str(order[-1].successor)))
    return order + sorted(chunks.values())


def _completeness(chunk: _Chunk) -> tuple[int, bool]:
    return chunk.length or 0, bool((chunk.successor or "").strip("0"))


def _split_chunk(chunk: _Chunk, chain: Chain, job: Job) -> list[Stretch]:
    list_arrays(table := open_tree(chunk.path).table(), job)
    require(table, "is_first")
    if count_rows(table) < (chunk.length or 0):
        raise InvalidInput(f"it has fewer rows than the {chunk.length} in its name")
    # Early versions also save the part of the buffer that was never written.
    table = cut_table(table, 0, chunk.length)
    lasts = table["is_last"].true_rows() if "is_last" in table else np.zeros(0, np.int64)
    return list(chain.add(chunk.path, table, table["is_first"].true_rows(), lasts))
