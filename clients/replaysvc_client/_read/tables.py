"""Which segments a learner has block tables for, and the making of more as it draws.

A table stands in for all of a segment's chunks of one field. It can be thrown away at any time.
"""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import hashlib
import logging
import math
import os
import time
import weakref
from collections.abc import Callable, Generator, Iterator
from pathlib import Path

import numpy as np

from replaysvc_client._read import table_files
from replaysvc_core.arrays import Array
from replaysvc_core.assemble import NO_TABLES, Chunk, copy_rows
from replaysvc_core.batches import CHUNK_BITS, CHUNK_MASK, SEALED, FieldPlan, SegmentField
from replaysvc_core.codecs import BadChunk
from replaysvc_core.errors import NotFound
from replaysvc_core.kernel.layouts import GROUP_BLOCKS, ZEROS, BlockTable, BlockTables, blocks_in
from replaysvc_core.mapping import may_keep_maps
from replaysvc_core.ranges import distinct
from replaysvc_core.requests import Channel, GetSegmentField
from replaysvc_core.threads import OnDemand

log = logging.getLogger("replaysvc")

# A stream first draws about this much from segments' chunks. From then on, while tables are
# lacking, it puts as much into them as it draws, but for one request at most `_MOST_AT_ONCE`.
_FIRST_BYTES, _MOST_AT_ONCE, _CHUNK_BYTES = 64 << 20, 64 << 20, 200_000
_MOST_GROUP_ROWS = 256
_UNUSED_SECONDS, _PAUSE_SECONDS, _LOOK_SECONDS = 30.0, 10.0, 1.0
# Gives some chunks of the field by their keys. Raises NotFound if one has gone.
GetChunks = Callable[[set[int]], dict[int, Chunk]]


@dataclasses.dataclass
class _Segment:
    """One segment's table, or None if its frames do not suit one."""

    table: BlockTable | None
    chunk_rows: int
    path: Path
    # When it was last drawn from, by `_Field.clock`.
    used: float


@dataclasses.dataclass
class _Field:
    """This process's tables of one field of one dataset, which outlast a stream for a while."""

    # By the store's epoch and the segment's number. Each change is one dict operation.
    segments: dict[tuple[str, int], _Segment] = dataclasses.field(default_factory=dict)
    users: weakref.WeakSet[FieldTables] = dataclasses.field(default_factory=weakref.WeakSet)
    used: float = 0.0
    # Seconds spent drawing. A pause adds at most `_LOOK_SECONDS`.
    clock: float = 0.0


_fields: dict[tuple[str, str, str], _Field] = {}
_watcher = OnDemand("replaysvc-tables")


class FieldTables:
    """One fetcher's use of one field's tables."""

    def __init__(self, channel: Channel, name: str) -> None:
        self._channel, self._name = channel, name
        self._field = _fields.setdefault((channel.address, channel.name, name), _Field())
        self._field.users.add(self)
        self._credit, self._paused_until, self._was_refused = -_FIRST_BYTES, 0.0, False
        self._making: Generator[int, None, None] | None = None

    @property
    def will_cover(self) -> bool:
        """Whether every segment can be expected to get a table."""
        return bool(self._field.segments) and not self._was_refused

    def use(self, epoch: str, plan: FieldPlan, chunks: GetChunks) -> tuple[Array, BlockTables]:
        """The plan's copies, with tables in place of chunks wherever there are any."""
        keys, field, segments = plan.copies[:, 0], self._field, self._field.segments
        numbers = np.where((keys > ZEROS) & (keys & SEALED > 0), keys >> CHUNK_BITS, -1)
        sealed = [number for number in distinct(numbers).tolist() if number >= 0]
        now = time.monotonic()
        field.clock, field.used = field.clock + min(now - field.used, _LOOK_SECONDS), now
        lacking = [number for number in sealed if (epoch, number) not in segments]
        if lacking and now >= self._paused_until:
            drawn = _CHUNK_BYTES * int(np.count_nonzero(numbers >= 0))
            self._credit = min(self._credit + drawn, _MOST_AT_ONCE)
            self._make(epoch, plan, chunks, lacking)
        tables, found = [], [(-1, 0)]
        for number in sealed:
            if segment := segments.get((epoch, number)):
                segment.used = field.clock
                self._was_refused |= not segment.table
                if segment.table:
                    tables.append(segment.table)
                    found.append((number, segment.chunk_rows))
        if not tables:
            return plan.copies, NO_TABLES
        known, chunk_rows = np.array(found).T
        at = known.searchsorted(numbers, "right") - 1
        at *= known[at] == numbers
        copies = plan.copies.copy()
        copies[:, 0] = np.where(at > 0, ZEROS - at, keys)
        copies[:, 1] += (keys & CHUNK_MASK) * chunk_rows[at]
        return copies, BlockTables(tables)

    def _make(self, epoch: str, plan: FieldPlan, chunks: GetChunks, lacking: list[int]) -> None:
        while self._credit > 0 and (self._making or lacking):
            self._making = self._making or self._table(epoch, lacking.pop(), plan, chunks)
            try:
                self._credit -= next(self._making)
            except (StopIteration, BlockingIOError, NotFound, BadChunk):
                # Another process may be making it. The store finds damage when a batch asks for it.
                self._making, self._credit = None, self._credit - _CHUNK_BYTES
            except OSError as error:
                log.debug("no more block tables for now: %s", error)
                self._making, self._was_refused = None, True
                self._paused_until = time.monotonic() + _PAUSE_SECONDS
                return
            except BaseException:
                self._making = None
                raise

    def _table(
        self, epoch: str, number: int, plan: FieldPlan, chunks: GetChunks
    ) -> Generator[int, None, None]:
        """Map a segment's table, after making it if no process has."""
        segments = self._field.segments
        if (epoch, number) in segments or not may_keep_maps():
            return
        about = self._channel.send(GetSegmentField(epoch, self._name, number))
        row_bytes = plan.dtype.itemsize * math.prod(plan.shape[2:])
        name = hashlib.blake2b(repr((about, row_bytes)).encode(), digest_size=16).hexdigest()
        path = table_files.folder() / f"{name}.table"
        if not (table := table_files.open_table(path)):
            try:
                groups = _groups(number, about, row_bytes, chunks)
                yield from table_files.write_table(path, groups, about.rows * row_bytes)
            except table_files.Unsuitable:
                yield _MOST_GROUP_ROWS * row_bytes
            else:
                if not (table := table_files.open_table(path)):
                    return
        segments[epoch, number] = _Segment(table, about.chunk_rows, path, self._field.clock)
        _watcher.ensure(_watch, _has_tables)


def _groups(number: int, about: SegmentField, row_bytes: int, chunks: GetChunks) -> Iterator[Array]:
    """A segment's frames, as many whole chunks at a time as one group of a table can take."""
    step = about.chunk_rows
    size = min(max(_MOST_GROUP_ROWS, step), GROUP_BLOCKS // blocks_in(row_bytes)) // step * step
    if not size:
        raise table_files.Unsuitable
    for start in range(0, about.rows, size):
        firsts = np.arange(start, min(start + size, about.rows), step)
        keys, counts = number << CHUNK_BITS | firsts // step, np.minimum(step, about.rows - firsts)
        frames = np.empty(counts.sum() * row_bytes, np.uint8)
        copies = np.stack([keys, 0 * keys, counts], 1)
        copy_rows(chunks(set(keys.tolist())), NO_TABLES, row_bytes, copies, frames)
        yield frames.reshape(-1, row_bytes)


def _has_tables() -> bool:
    return any(field.segments for field in _fields.copy().values())


def _watch() -> None:
    while _has_tables():
        time.sleep(_LOOK_SECONDS)
        _drop_unused(_UNUSED_SECONDS)


def _drop_unused(seconds: float) -> None:
    """Time stands still for the tables of a stream that has paused."""
    for field in _fields.copy().values():
        oldest = field.clock + (0 if field.users else time.monotonic() - field.used) - seconds
        for key, segment in field.segments.copy().items():
            if segment.used < oldest:
                field.segments.pop(key, None)
                # Others that have it mapped keep it.
                with contextlib.suppress(OSError):
                    segment.path.unlink()


def _forget() -> None:
    """A child leaves its parent's files to the parent."""
    _fields.clear()
    OnDemand.__init__(_watcher, "replaysvc-tables")


atexit.register(_drop_unused, -math.inf)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)
