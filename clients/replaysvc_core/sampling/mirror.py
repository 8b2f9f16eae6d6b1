"""A learner's copy of a dataset's episodes and small fields, from which it plans as a store does.

For a large field it keeps each row's chunk and place there. Rows never change, so each comes once.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from replaysvc_core.arrays import Array, BufferPool, Columns
from replaysvc_core.batches import BatchReply, Delta
from replaysvc_core.fields import Field
from replaysvc_core.kernel import KERNEL
from replaysvc_core.kernel.layouts import ZEROS, Layouts, address
from replaysvc_core.ranges import heads, spread
from replaysvc_core.requests import DrawBatches
from replaysvc_core.sampling.cells import Cells, Stretches
from replaysvc_core.sampling.drawn import Drawn
from replaysvc_core.sampling.episodes import EpisodeColumns, Filter, Ranges
from replaysvc_core.sampling.planner import Planner
from replaysvc_core.sampling.row_columns import RowColumns
from replaysvc_core.schema import Schema
from replaysvc_core.threads import in_parallel, threads_for

# The episodes' columns that a delta has.
COLUMNS = ("serial", "first", "stop", "born", "last", "follows", "score", "running", "undrawn")
# The source of every cell that has a row.
_COLUMNS = 1
# For the episode table and the planner's sums.
_EPISODE_BYTES = 150


def mirrored_row_bytes(fields: Mapping[str, Field]) -> int:
    return max(1, sum(_no_row(field).nbytes for field in fields.values()))


def mirror_bytes(fields: Mapping[str, Field], rows: int, episodes: int, running: int) -> int:
    """The most that a mirror takes, with its spare room and while a column is laid out anew."""
    largest = max((_no_row(field).nbytes for field in fields.values()), default=0)
    positions = (rows + 32 * running) * 3 // 2
    return positions * mirrored_row_bytes(fields) + rows * largest + _EPISODE_BYTES * episodes


class _Episodes(EpisodeColumns):
    """The store tells a mirror which episodes pass the one filter that it has."""

    TYPES = EpisodeColumns.TYPES | {"passes": np.bool_}
    passes: Array

    def named(self, wanted: Filter) -> Array:
        return self.passes


class Mirror:
    """For one thread. Batches can be drawn whenever the last delta was complete."""

    def __init__(self, name: str, schema: Schema, fields: dict[str, Field]) -> None:
        self.schema, self._fields = schema, fields
        self.table = _Episodes()
        self.rows = self._episodes = self._running = self.max_steps = self.next_serial = 0
        self._no_rows = {name: _no_row(f) for name, f in fields.items() if name != "is_first"}
        self._columns = RowColumns(self.table)
        self._columns.columns = {name: row[:0] for name, row in self._no_rows.items()}
        self._planner = Planner(name, self, None)
        self._pool = BufferPool(largest=math.inf)
        self._empty_reply = BatchReply(0)

    @property
    def steps(self) -> int:
        return self.rows - self._episodes

    @property
    def nbytes(self) -> int:
        return mirror_bytes(self._fields, self.rows, self.table.count, self._running)

    def apply(self, delta: Delta) -> None:
        table, columns = self.table, self._columns
        if delta.lists_all:
            live = table.live()
            gone = live[~np.isin(table.serial[live], delta.episodes["serial"])]
            self._count(gone, -1)
            table.first[gone], table.running[gone] = table.stop[gone], False
            table.changed(gone)
        self._change_episodes(delta.episodes)
        new, moved = (
            columns.positions(Ranges(table.by_serial(serials), first, stop))
            for serials, first, stop in (delta.new, delta.moved)
        )
        for name, values in delta.values.items():
            columns.columns[name][new] = values
        for name, (keys, first, rows) in ((n, copies.T) for n, copies in delta.copies.items()):
            places = np.stack([keys.repeat(rows), spread(first, rows)], 1)
            columns.columns[name][np.concatenate([new, moved])] = places
        table.compact(self._episodes)
        columns.shrink(self.rows, self._running)
        self.max_steps, self.next_serial = delta.max_steps, delta.next_serial
        self._empty_reply = delta.empty_reply

    def batches(self, request: DrawBatches) -> tuple[BatchReply, Drawn]:
        """What the store would have given for no chunks. Raises SampleTimeout as it would."""
        planned = self._planner.plan(request)
        cells = Cells(self, planned, request.options, self._fields)
        reply = dataclasses.replace(
            self._empty_reply,
            count=planned.reply.count,
            rows=cells.read(),
            plans={name: plan for name, plan, _ in cells.large()},
            weight=planned.reply.weight,
            online=planned.reply.online,
        )
        return reply, Drawn.of(request, planned, cells)

    def find(self, ranges: Ranges) -> Stretches:
        start, count = self.table.base[ranges.slots] + ranges.first, len(ranges.slots)
        return Stretches(np.arange(count), np.full(count, _COLUMNS), start, ranges.rows)

    def locate(self, source: Array, start: Array, rows: Array, names: list[str]) -> _Located:
        return _Located(self, source, start, rows, names)

    def gather(self, names: list[str], source: Array, start: Array, rows: Array) -> Columns:
        total, columns = int(rows.sum()), [self._columns.columns[name] for name in names]
        outs = [self._pool.empty((total, *column.shape[1:]), column.dtype) for column in columns]
        no_rows = [self._no_rows[name] for name in names]
        addresses = [[address(a), address(b)] for a, b in zip(no_rows, columns, strict=True)]
        steps = [[0, row.nbytes] for row in no_rows]
        limits = np.array([2**62, self._columns.capacity])
        layouts = Layouts(np.array([addresses, steps], np.int64).reshape(2, -1, 2), limits)
        # Scattered rows wait on memory, and each core can wait for its own.
        count = threads_for(sum(out.nbytes for out in outs))
        cuts = np.arange(count + 1) * len(rows) // count
        places = np.append(0, rows.cumsum())[cuts] if count > 1 else (0, total)

        def fill(n: int) -> None:
            some, shares = slice(*cuts[n : n + 2]), [out[places[n] : places[n + 1]] for out in outs]
            KERNEL.gather(layouts, source[some], start[some], rows[some], shares)

        in_parallel(fill, range(count))
        return dict(zip(names, outs, strict=True))

    def _change_episodes(self, changed: Columns) -> None:
        table, serials = self.table, changed["serial"]
        is_live = changed["first"] < changed["stop"]
        is_new = is_live & (table.by_serial(serials) == table.count)
        new = table.add_slots(serials[is_new])
        table.link(np.arange(new.start, new.stop), changed["follows"][is_new])
        slots = table.by_serial(serials)
        # An episode may have come and gone since the last delta.
        known = slots < table.count
        slots, is_live, stop = slots[known], is_live[known], changed["stop"][known]
        self._count(slots, -1)
        for name in changed.keys() - {"stop"}:
            getattr(table, name)[slots] = changed[name][known]
        # One that keeps none of its earlier rows gets its space anew.
        anew = slots[table.stop[slots] <= table.first[slots]]
        table.stop[anew], table.limit[anew] = table.first[anew], 0
        self._columns.reserve(slots[is_live], stop[is_live])
        table.stop[slots] = stop
        self._count(slots, 1)
        if len(slots):
            table.changed(slots)

    def _count(self, slots: Array, sign: int) -> None:
        rows = self.table.held(slots).rows
        self.rows += sign * int(rows.sum())
        self._episodes += sign * int(np.count_nonzero(rows))
        self._running += sign * int(self.table.running[slots].sum())


class _Located(NamedTuple):
    """Some stretches of a mirror's columns."""

    mirror: Mirror
    source: Array
    start: Array
    rows: Array
    names: list[str]

    def small(self) -> Columns:
        return self.mirror.gather(self.names, self.source, self.start, self.rows)

    def chunk_copies(self, name: str) -> Array:
        keys, places = self.mirror.gather([name], self.source, self.start, self.rows)[name].T
        is_held = keys != ZEROS
        begins = heads(keys) | (heads(places - np.arange(len(keys))) & is_held)
        begins[self.rows.cumsum()[:-1]] = True
        (firsts,) = begins.nonzero()
        rows = np.diff(firsts, append=len(keys))
        return np.stack([keys[firsts], places[firsts] * is_held[firsts], rows], 1)


def _no_row(field: Field) -> Array:
    """What a mirror's column gives for a cell that has no row."""
    return np.array([[ZEROS, 0]]) if field.storage == "chunks" else field.zeros(1)
