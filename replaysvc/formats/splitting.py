"""Where a source's episodes are: one to a file, one to a group, end to end, or across files."""

import dataclasses
import fnmatch
import heapq
import itertools
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from replaysvc.formats.attributes import keep_in_about, plain_value
from replaysvc.formats.columns import Table, count_rows, cut_table, join, list_arrays, require
from replaysvc.formats.containers import Tree, open_tree, tfrecord
from replaysvc.formats.episode import Naming
from replaysvc.formats.job import Job, by_number
from replaysvc_core.arrays import Array
from replaysvc_core.errors import InvalidInput

CHUNK_NAME = re.compile(r"\d{8}T\d{6}(?:F\d+)?-(\w{22})-(\w{22})-(\d+)")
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
    # Its own single values, and those of its file.
    attributes: dict[str, Any] = dataclasses.field(default_factory=dict)
    shared: dict[str, Any] = dataclasses.field(default_factory=dict)
    # If it was cut from longer arrays, which have been checked as a whole: its place in those.
    first_step: int | None = None
    # As in `Episode`.
    seams: dict[int, str] = dataclasses.field(default_factory=dict)


def whole_file(path: Path, tree: Tree, table: Table) -> Piece:
    piece = Piece(path.stem, path.name, table, path, _values(tree, ""), Naming.CHOSEN)
    piece.attributes = attributes_of(tree)
    return piece


def in_groups(path: Path, tree: Tree, pattern: str, job: Job) -> Iterator[Piece]:
    """An episode for each group that matches, such as `data/demo_*`."""
    parent, _, wanted = pattern.strip("/").rpartition("/")
    names = [name for name in tree.children(parent) if fnmatch.fnmatchcase(name, wanted)]
    if not names:
        raise InvalidInput(f"it has no group that matches {pattern!r}")
    shared = shared_attributes(path, tree, parent, job)
    note_outside(tree, parent, set(names), job, beside=True)
    for name in job.each(sorted(names, key=by_number)):
        group, origin = f"{parent}/{name}".lstrip("/"), f"{name} of {path.name}"
        with job.skipping(origin):
            list_arrays(table := tree.table(group), job, group)
            piece = Piece(name, origin, table, path, _values(tree, group), tags={}, shared=shared)
            piece.attributes = attributes_of(tree, group)
            yield piece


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


def in_records(files: list[Path], job: Job) -> Iterator[Piece]:
    """An episode for each record of a TensorFlow dataset's shards, which is named by its folder."""
    (folder,) = files
    with job.skipping(tfrecord.FEATURES):
        dataset = tfrecord.Dataset(folder)
        for name, value in dataset.about.items():
            keep_in_about(job, "rlds", name, value)
        for shard in job.each(dataset.shards()):
            with job.skipping(shard.path.name):
                progress = job.each(range(shard.length or 0))
                for number, record in enumerate(shard.records()):
                    next(progress, None)
                    origin = f"episode {number} of {shard.path.name}"
                    with job.skipping(origin):
                        table, values = dataset.parse(record)
                        list_arrays(table, job, "steps")
                        name, tags = f"{shard.split}_{shard.first + number}", {"split": shard.split}
                        piece = Piece(name, origin, table, folder.parent, tags=tags)
                        piece.attributes = {key: plain_value(v) for key, v in values.items()}
                        yield piece


def attributes_of(tree: Tree, group: str = "") -> dict[str, Any]:
    return {name: plain_value(value) for name, value in tree.values(group).items()}


def shared_attributes(path: Path, tree: Tree, group: str, job: Job) -> dict[str, Any]:
    """Those of a file of many episodes, and of the group that has them. They go to `about`."""
    if values := attributes_of(tree) | attributes_of(tree, group):
        keep_in_about(job, "attributes", path.name, values)
    return values


def note_outside(tree: Tree, group: str, used: Collection[str], job: Job, beside: bool) -> None:
    """List what a group has but those `used`, and perhaps what lies `beside` it."""
    top = group.partition("/")[0]
    names = [name for name in tree.children() if name != top] if group and beside else []
    names += [f"{group}/{n}".lstrip("/") for n in tree.children(group) if n not in used]
    if arrays := [name for name in names if tree.value(name) is None]:
        job.note(f"outside the episodes, and so not stored: {', '.join(arrays)}")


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
    # The file of each part.
    files: list[Path] = dataclasses.field(default_factory=list)

    def piece(self, name_at: Callable[[Path, int], str], job: Job) -> Piece:
        """`name_at` names an episode that begins in a file at a row."""
        if not self.has_start:
            job.note("the start is in no file, so the first row at hand became row 0", "episode")
        if not self.has_end:
            job.note("the end is in no file, so the last row at hand ends it", "episode")
        table = {key: join([part[key] for part in self.parts]) for key in self.parts[0]}
        origin = f"{self.file.name} from row {self.row}"
        name, starts = name_at(self.file, self.row), np.cumsum(list(map(count_rows, self.parts)))
        seams = {
            int(row): name_at(file, 0) for row, file in zip(starts, self.files[1:], strict=False)
        }
        return Piece(name, origin, table, self.file, has_start=self.has_start, seams=seams)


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
            self._open.files.append(file)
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
            yield dataclasses.replace(stretch.piece(lambda _, row: f"row_{row}", job), tags={})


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
                named, piece = CHUNK_NAME.fullmatch(stretch.file.stem), stretch.piece(_name_at, job)
                piece.naming, piece.place = (
                    Naming.UNIQUE if named else Naming.NUMBERED,
                    stretch.place,
                )
                yield piece


def _name_at(chunk: Path, row: int) -> str:
    # The rest of a chunk's name changes as it fills.
    named = CHUNK_NAME.fullmatch(chunk.stem)
    return f"{chunk.stem[: named.end(1)] if named else chunk.stem}-{row}"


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
