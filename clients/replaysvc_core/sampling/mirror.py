"""A learner's copy of a dataset's episodes and small fields, from which it plans as a store does.

For a large field it keeps each row's chunk and place there. Rows never change, so each comes once.
"""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from replaysvc_core.arrays import Array, BufferPool, Columns
from replaysvc_core.batches import BatchReply, Cursor, Delta, Position
from replaysvc_core.fields import Field
from replaysvc_core.fields.names import PRIORITY
from replaysvc_core.kernel import KERNEL
from replaysvc_core.kernel.layouts import ZEROS, Layouts, address
from replaysvc_core.ranges import heads, spread
from replaysvc_core.requests import BatchRequest, DrawBatches, ReadWindows
from replaysvc_core.sampling.cells import Cells, ReadMutable, Stretches, small_names
from replaysvc_core.sampling.drawn import Drawn
from replaysvc_core.sampling.episodes import EpisodeColumns, Named, Ranges
from replaysvc_core.sampling.planner import Planned, Planner
from replaysvc_core.sampling.row_columns import RowColumns
from replaysvc_core.sampling.selectors import BLOCK_BITS
from replaysvc_core.sampling.windows import unserved
from replaysvc_core.schema import Schema
from replaysvc_core.threads import in_parallel, threads_for
from replaysvc_core.update import ROW_BITS

# The episodes' columns that a delta has.
COLUMNS = ("serial", "first", "stop", "born", "last", "follows", "score", "running", "undrawn")
# And those that a mirror of several shards needs too.
TIMES = ("started", "updated")
# The source of every cell that has a row.
_COLUMNS = 1
# For the episode table and the planner's sums.
_EPISODE_BYTES = 150
_UPDATES_KEPT = 256


def mirrored_row_bytes(fields: Mapping[str, Field]) -> int:
    return max(1, sum(no_row(field).nbytes for field in fields.values()))


def mirror_bytes(fields: Mapping[str, Field], rows: int, episodes: int, running: int) -> int:
    """The most that a mirror takes, with its spare room and while a column is laid out anew."""
    largest = max((no_row(field).nbytes for field in fields.values()), default=0)
    positions = (rows + 32 * running) * 3 // 2
    return positions * mirrored_row_bytes(fields) + rows * largest + _EPISODE_BYTES * episodes


class MirroredEpisodes(EpisodeColumns):
    """The store tells a mirror which episodes pass the one filter that it has."""

    TYPES = EpisodeColumns.TYPES | {"passes": np.int64}
    passes: Array

    def named(self, wanted: Named) -> Array:
        return self.passes


class _Priorities:
    """A mirror's priorities, as a selector reads them."""

    def __init__(self, columns: RowColumns) -> None:
        self._columns, self.updates = columns, 0
        self._log: collections.deque[Array] = collections.deque(maxlen=_UPDATES_KEPT)

    def at(self, positions: Array) -> Array:
        return np.asarray(self._columns.columns[PRIORITY][positions])

    def blocks_updated_since(self, updates: int) -> list[Array] | None:
        missed = self.updates - updates
        return None if missed > len(self._log) else list(self._log)[len(self._log) - missed :]

    def set(self, ranges: Ranges, values: Array) -> None:
        columns = self._columns
        if PRIORITY not in columns.columns:
            columns.columns[PRIORITY] = np.zeros(columns.capacity, np.float32)
        columns.columns[PRIORITY][columns.positions(ranges)] = values
        low, high = ranges.first >> BLOCK_BITS, ranges.stop - 1 >> BLOCK_BITS
        self._log.append(spread(ranges.slots << ROW_BITS | low, high + 1 - low))
        self.updates += 1


class Mirror:
    """For one thread. Batches can be drawn whenever it `is_complete`."""

    # No batch is to be planned from it if it was brought up to date longer ago than this.
    lag = 0.25

    def __init__(
        self, name: str, schema: Schema, fields: dict[str, Field], table: MirroredEpisodes
    ) -> None:
        self.schema, self._fields, self.table = schema, fields, table
        self.rows = self._episodes = self._running = self.max_steps = 0
        self._no_rows = {name: no_row(f) for name, f in fields.items() if name != "is_first"}
        self._columns = RowColumns(table)
        self._columns.columns = {name: row[:0] for name, row in self._no_rows.items()}
        self._priorities = _Priorities(self._columns)
        self.planner = Planner(name, self, self._priorities)
        self._pool = BufferPool(largest=math.inf)
        self.empty_reply, self.is_complete = BatchReply(0), False
        # By shard. One store is shard 0.
        self.positions: dict[int, Position] = {}

    @property
    def steps(self) -> int:
        return self.rows - self._episodes

    @property
    def nbytes(self) -> int:
        return mirror_bytes(self._fields, self.rows, self.table.count, self._running)

    def apply(self, delta: Delta, shard: int = 0) -> None:
        self.positions[shard], self.is_complete = delta.position, delta.is_complete
        self.max_steps, self.empty_reply = delta.max_steps, delta.empty_reply
        table, columns = self.table, self._columns
        if delta.lists_all:
            live = table.live()
            live = live[table.shards_of(live) == shard]
            gone = live[~np.isin(table.serial[live], delta.episodes["serial"])]
            self._count(gone, -1)
            table.first[gone], table.running[gone] = table.stop[gone], False
            table.changed(gone)
        elif not (delta.episodes["serial"].size or delta.new.size or delta.weighed.size):
            return
        self._change_episodes(delta.episodes)
        new, moved, weighed, true = (
            Ranges(table.by_serial(serials), first, stop) for serials, first, stop in delta.ranges
        )
        if delta.where:
            changed = table.held(table.by_serial(delta.episodes["serial"]))
            table.judge(delta.where, changed.take(changed.rows > 0), true)
        at_new = columns.positions(new)
        for name, values in delta.values.items():
            if fits(values, self._no_rows.get(name)):
                columns.columns[name][at_new] = values
        for name in self._no_rows:
            if name in delta.copies:
                positions = np.concatenate([at_new, columns.positions(moved)])
                columns.columns[name][positions] = places_of(delta.copies[name])
            elif self._fields[name].storage == "chunks":
                columns.columns[name][at_new] = self._no_rows[name]
        if len(delta.priorities):
            self._priorities.set(weighed, delta.priorities)
        table.compact(self._episodes)
        columns.shrink(self.rows, self._running)

    def batches(self, request: DrawBatches) -> tuple[BatchReply, Drawn]:
        """What the store would have given for no chunks. Raises SampleTimeout as it would."""
        planned = self.plan(request)
        cells = Cells(self, planned, request.options, self._fields, request.by_cell or ())
        return self.read(request, planned, cells)

    def plan(self, request: DrawBatches | ReadWindows) -> Planned:
        return self.planner.plan(request)

    def read(
        self,
        request: BatchRequest,
        planned: Planned,
        cells: Cells,
        read_mutable: ReadMutable | None = None,
    ) -> tuple[BatchReply, Drawn]:
        reply = dataclasses.replace(
            self.empty_reply,
            count=planned.reply.count,
            rows=cells.read(read_mutable),
            plans={name: plan for name, plan, _ in cells.large()},
            online=planned.reply.online,
        )
        return reply, Drawn.of(request, planned, cells)

    def unserved(self, cursors: list[Cursor]) -> tuple[Array, Array]:
        return unserved(self.table.serial[: self.table.count], cursors)

    def cursors_at(self, steps: Array) -> list[Cursor]:
        return [Cursor(self.positions[0].cursor.serial, steps)]

    def find(self, ranges: Ranges) -> Stretches:
        start, count = self.table.base[ranges.slots] + ranges.first, len(ranges.slots)
        return Stretches(np.arange(count), np.full(count, _COLUMNS), start, ranges.rows)

    def locate(
        self, source: Array, start: Array, rows: Array, fields: dict[str, Field]
    ) -> Gathered:
        return Gathered(self._gather([*fields], source, start, rows), rows, fields)

    def _gather(self, names: list[str], source: Array, start: Array, rows: Array) -> Columns:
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


class Gathered(NamedTuple):
    """Some stretches of fields' rows. A large field's column has each row's chunk and place."""

    columns: Columns
    rows: Array
    fields: dict[str, Field]

    def small(self) -> Columns:
        return {name: self.columns[name] for name in small_names(self.fields)}

    def chunk_copies(self, name: str) -> Array:
        keys, places = self.columns[name].T
        is_held = keys != ZEROS
        begins = heads(keys) | (heads(places - np.arange(len(keys))) & is_held)
        begins[self.rows.cumsum()[:-1]] = True
        (firsts,) = begins.nonzero()
        rows = np.diff(firsts, append=len(keys))
        return np.stack([keys[firsts], places[firsts] * is_held[firsts], rows], 1)


def places_of(copies: Array) -> Array:
    """The chunk and the place there of each row of some `FieldPlan.copies`."""
    keys, first, rows = copies.T
    return np.stack([keys.repeat(rows), spread(first, rows)], 1)


def no_row(field: Field) -> Array:
    """What a mirror's column gives for a cell that has no row."""
    return np.array([[ZEROS, 0]]) if field.storage == "chunks" else field.kind.packed_zeros(field)


def fits(values: Array, row: Array | None) -> bool:
    """A shard that has only rows 0 may have a field as zeros of another type."""
    return row is not None and (values.dtype, values.shape[1:]) == (row.dtype, row.shape[1:])
