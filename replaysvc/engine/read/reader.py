"""Reads from a dataset: batches, chunks and the rows of one episode."""

import contextlib
import hashlib
import itertools
import secrets
from collections.abc import Iterable, Iterator
from typing import cast

import numpy as np

from replaysvc.engine.call import Learner, Reserve
from replaysvc.engine.limits import Limits
from replaysvc.engine.read.deltas import DELTA_BYTES, can_follow, plan_delta
from replaysvc.engine.read.draws import Draws
from replaysvc.engine.read.listing import summaries
from replaysvc.engine.read.located import LocatedRows, StoredRows
from replaysvc.engine.read.problems import find_problems
from replaysvc.engine.read.statistics import summarise
from replaysvc.engine.read.survey import Survey
from replaysvc.engine.read.values import read_values
from replaysvc.engine.read.where import WhereReader
from replaysvc.engine.state.catalog import Catalog
from replaysvc.storage.row_source import RowSource
from replaysvc.storage.segment import Segment
from replaysvc.storage.values import ValueFiles
from replaysvc_core.arrays import Array, BufferPool, Columns
from replaysvc_core.batches import (
    CHUNK_BITS,
    CHUNK_MASK,
    SEALED,
    BatchReply,
    ChunkFiles,
    Cursor,
    Delta,
    KeyedChunks,
    SegmentField,
)
from replaysvc_core.checks import brief
from replaysvc_core.codecs import PackedChunks
from replaysvc_core.errors import InvalidInput, NotFound
from replaysvc_core.fields import Field
from replaysvc_core.fields.names import PRIORITY, SET, SIZE, STEP_ID
from replaysvc_core.fields.ragged import dense, dense_bytes
from replaysvc_core.info import EpisodeInfo
from replaysvc_core.kernel.layouts import ZEROS
from replaysvc_core.options import SampleOptions
from replaysvc_core.problems import Problems
from replaysvc_core.ranges import spread
from replaysvc_core.requests import (
    BatchRequest,
    DrawBatches,
    FindProblems,
    Follow,
    NoteUse,
    ReadStretches,
    ReadWindows,
)
from replaysvc_core.sampling.cells import Cells, small_names, without_row_0
from replaysvc_core.sampling.drawn import Drawn
from replaysvc_core.sampling.episodes import Ranges
from replaysvc_core.sampling.planner import Planner
from replaysvc_core.sampling.selection import PLAN_BYTES, batch_bytes, named_fields, sampled_fields
from replaysvc_core.sampling.windows import cursor_at_end
from replaysvc_core.statistics import Summary
from replaysvc_core.update import NO_STEP, ROW_BITS, ROW_MASK
from replaysvc_core.upload import Progress

_POOL = BufferPool()


class Reader:
    """Serves a dataset's batches, chunks and episode rows.

    Plans under the dataset's lock, and reads from the disk outside it.
    """

    def __init__(self, name: str, catalog: Catalog, values: ValueFiles, limits: Limits) -> None:
        self._name = name
        self._catalog = catalog
        self._lock = catalog.lock
        self._limits = limits
        self._values = values
        self._planner = Planner(name, catalog, catalog.priorities)
        self.draws, self._survey = Draws(catalog), Survey(catalog)
        self._where = WhereReader(name, catalog, values)
        # Chunk keys mean something only together with this.
        self._epoch = secrets.token_hex(8)
        # One token for each read in progress. A retired segment stays until those are gone.
        self.in_progress: set[object] = set()
        self.sampled_rows = 0
        # If so, a later dataset of this name must not use the same step ids.
        self.may_have_given_ids = True

    def batches(
        self, request: DrawBatches | ReadWindows, reserve: Reserve, learner: Learner | None = None
    ) -> BatchReply:
        """Some or all of the batches. Raises SampleTimeout at once if the dataset is not ready."""
        catalog, options = self._catalog, request.options
        fields, count = self._batch_fields(request)
        in_reply = {name: field for name, field in fields.items() if field.storage != "chunks"}
        reserve(count * checked_bytes(self._limits, request, in_reply))
        self.judge(options.where)
        with self._reading():
            with self._lock:
                fields, count = self._batch_fields(request)
                request = request.at_most(count)
                self.may_have_given_ids |= options.ids
                planned = self._planner.plan(request)
                reply = self._reply(planned.reply, fields)
                cells = Cells(StoredRows(catalog), planned, options, fields)
                references = {
                    name: catalog.references.at(name, cells.positions(catalog.table, name))
                    for name, field in fields.items()
                    if field.mutable
                }
                self.sampled_rows += len(cells.is_first) * options.length
                if learner:
                    self.draws.drew(learner, Drawn.of(request, planned, cells), *planned.starts)
            reply.rows = cells.read(
                lambda name, steps: read_values(
                    self._values, name, fields[name], steps, references[name]
                )
            )
            self._check_padded(reply.rows, reserve)
            for name, plan, located in cells.large():
                reply.plans[name], copies = plan, plan.copies
                if request.chunks != "none":
                    wanted = copies[:, 0] & SEALED == 0 if request.chunks == "unsealed" else ...
                    keys = set(copies[wanted, 0].tolist()) - {ZEROS}
                    sources = cast(LocatedRows, located).by_number
                    reply.chunks[name] = self._read_chunks(name, keys, sources, reserve)
            return reply

    def look(self, request: DrawBatches) -> Drawn:
        """The rows that `batches` would give. Nothing is counted or charged."""
        self.judge(request.options.where)
        with self._lock:
            self._sampled_fields(request.options)
            planned = self._planner.plan(request)
            cells = Cells(StoredRows(self._catalog), planned, request.options, {})
            return Drawn.of(request, planned, cells)

    def delta(self, request: Follow, reserve: Reserve, is_part: bool) -> Delta | None:
        """If the dataset `is_part` of one on shards, the others may have more rows and fields."""
        catalog, most = self._catalog, self._limits.max_batch_bytes
        if not request.position:
            reserve(2 * min(DELTA_BYTES, most) + PLAN_BYTES * catalog.table.count)
        self.judge(request.options.where)
        with self._reading():
            with self._lock:
                self.sampled_rows += request.sampled_rows
                fields = self._sampled_fields(request.options, is_part)
                fields = {} if request.max_bytes is None else fields
                if not (can_follow(catalog, request, fields) and (catalog.steps or is_part)):
                    return None
                self.may_have_given_ids |= request.options.ids
                reply = self._reply(BatchReply(0), fields or catalog.schema.fields)
                read = plan_delta(catalog, request, fields, reply, most, is_part)
            return read()

    def judge(self, where: tuple[str, ...]) -> None:
        """Bring the table's `true_rows` up to date. Call it outside the lock."""
        if where:
            with self._reading():
                self._where.refresh(where)

    def true_rows(self, where: tuple[str, ...]) -> Array:
        self.judge(where)
        with self._lock:
            table = self._catalog.table
            return table.edges(table.passing(where, table.held(table.live())))

    def stretches(self, request: ReadStretches, reserve: Reserve) -> Columns:
        catalog, total = self._catalog, int(request.rows.sum())
        known = catalog.schema.fields | catalog.schema.set_flags
        fields = {name: known[name] for name in request.fields if name in known}
        size = total * (
            PLAN_BYTES + sum(f.row_bytes for f in fields.values() if f.storage != "chunks")
        )
        self._limits.check("max_batch_bytes", size, "the size of these rows in bytes")
        reserve(size)
        with self._reading():
            with self._lock:
                first = request.steps & ROW_MASK
                ranges = catalog.table.clip(request.steps >> ROW_BITS, first, first + request.rows)[
                    1
                ]
                if request.epoch != self._epoch or ranges.rows.sum() != total:
                    raise NotFound("some of these rows are gone: plan again")
                located = LocatedRows.of(catalog, ranges, small_names(fields))
                references = {
                    name: catalog.references.at(name, catalog.marks.positions(ranges))
                    for name, field in fields.items()
                    if field.mutable
                }
            columns, steps = located.small(), spread(request.steps, request.rows)
            self._check_padded(columns, reserve)
            for name, field in fields.items():
                if field.mutable:
                    found = read_values(self._values, name, field, steps, references[name])
                    columns[name], columns[SET + name] = found
                elif field.storage == "chunks":
                    columns[name] = located.chunk_copies(name)
            return columns

    def note_use(self, learner: Learner | None, note: NoteUse) -> None:
        """A learner says which batch it has had last, and what that held if it planned it."""
        if not learner:
            return
        if note.batch:
            drawn = Drawn.of_note(note)
            starts = note.batch["steps"][:, note.options.context]
            starts = starts[starts != NO_STEP]
            if sharing := self._catalog.shard:
                numbers, starts = sharing.own_steps(starts)
                starts = starts[numbers == sharing.number]
            with self._lock:
                self.draws.drew(learner, drawn, *self._catalog.table.locate(starts)[1:])
        with self._lock:
            self.draws.reach(learner, note)

    def check_ready(self, request: DrawBatches) -> int:
        """How many batches `batches` would give. Raises what it would raise."""
        self.judge(request.options.where)
        with self._lock:
            count = self._batch_fields(request)[1]
            self._planner.ready(request.options)
            return count

    def chunks(
        self, epoch: str, keys: dict[str, list[int]], reserve: Reserve
    ) -> dict[str, KeyedChunks]:
        """The chunks that an earlier plan named, if they are all still here."""
        sources = {}
        with self._reading():
            with self._lock:
                for name, wanted in keys.items():
                    for key in wanted:
                        source = self._catalog.sources.by_number(key >> CHUNK_BITS)
                        step = source.chunk_rows.get(name) if source else None
                        if epoch != self._epoch or not (
                            source and step and (key & CHUNK_MASK) * step < source.rows
                        ):
                            raise NotFound(
                                f"chunk {key} of field {brief(name)} is gone: plan again"
                            )
                        sources[source.number] = source
            return {
                name: self._read_chunks(name, set(field_keys), sources, reserve)
                for name, field_keys in keys.items()
            }

    def chunk_files(self, epoch: str, numbers: dict[str, list[int]]) -> ChunkFiles:
        """The files of these segments' large fields, as far as they are still here."""
        with self._reading():
            with self._lock:
                sources = self._catalog.sources
                found = [
                    (name, sources.by_number(n))
                    for name, field_numbers in numbers.items()
                    for n in set(field_numbers)
                ]
            files: ChunkFiles = {name: {} for name in numbers}
            for name, source in found:
                if (
                    epoch == self._epoch
                    and isinstance(source, Segment)
                    and name in source.chunk_rows
                ):
                    files[name][source.number] = source.chunk_file(name)
            return files

    def segment_field(self, epoch: str, name: str, number: int) -> SegmentField:
        with self._reading():
            with self._lock:
                source = self._catalog.sources.by_number(number) if epoch == self._epoch else None
            if not (isinstance(source, Segment) and name in source.chunk_rows):
                raise NotFound(f"segment {number} of field {brief(name)} is gone")
            about = repr((source.entry, name, source.chunk_file(name).checksums))
            identity = hashlib.blake2b(about.encode(), digest_size=16).hexdigest()
            return SegmentField(identity, source.rows, source.chunk_rows[name])

    def rows(
        self,
        episode: str,
        start: int | None,
        stop: int | None,
        names: list[str] | None,
        reserve: Reserve = lambda nbytes: None,
        once: bool = False,
    ) -> Columns:
        catalog = self._catalog
        with self._reading():
            with self._lock:
                slot = self.slot(episode)
                schema = catalog.schema
                names = schema.with_set_flags(schema.fields if names is None else names)
                made = {STEP_ID, PRIORITY, *(SET + name for name in catalog.schema.mutable)}
                packed = {
                    n: f for n, f in catalog.schema.packed.items() if f.packed_name(n) in names
                }
                made |= {field.packed_name(name) for name, field in packed.items()}
                fields = self._select([name for name in names if name not in made])
                # Whether a cache's value is set shows only when it is read.
                mutable = catalog.schema.mutable.items()
                fields |= {n: f for n, f in mutable if not f.durable and SET + n in names}
                self.may_have_given_ids |= STEP_ID in names
                start, stop = self._range(slot, start, stop)
                single = {n: f for n, f in fields.items() if once and f.per == "episode"}
                row_bytes = sum(f.row_bytes for n, f in fields.items() if n not in single)
                row_bytes += sum(field.packed_bytes for field in packed.values())
                self._limits.check(
                    "max_batch_bytes",
                    (stop - start) * row_bytes,
                    "the size of these rows in bytes",
                    start=start,
                    stop=stop,
                    max_rows=self._limits.max_batch_bytes // max(1, row_bytes),
                )
                positions = np.arange(start, stop) + catalog.table.base[slot]
                columns = {"is_first": np.arange(start, stop) == 0}
                steps = np.arange(start, stop) + (catalog.table.serial[slot] << ROW_BITS)
                refs = {n: catalog.references.at(n, positions) for n in catalog.schema.mutable}
                columns |= {STEP_ID: steps, PRIORITY: catalog.priorities.at(positions)}
                ranges, wanted = Ranges.one(slot, start, stop), small_names(fields | packed)
                located = LocatedRows.of(catalog, ranges.take(ranges.rows > 0), wanted)
            reserve((stop - start) * row_bytes)
            # Copies and exports read through here, so that they carry no damage on.
            small = located.verified()
            columns |= {SET + name: references != 0 for name, references in refs.items()}
            for name, field in fields.items():
                if field.mutable:
                    found = read_values(self._values, name, field, steps, refs[name])
                    columns[name], columns[SET + name] = found
                elif name in schema.set_flags:
                    flags, key = (
                        small.get(name, np.ones(stop - start, bool)),
                        name.removeprefix(SET),
                    )
                    columns[name] = without_row_0(
                        key, schema.fields[key], flags, columns["is_first"]
                    )
                elif field.storage == "chunks":
                    columns[name] = located.values(name, field, small, packed=False)
                elif name != "is_first":
                    columns |= field.kind.present(name, field, small[name], None)
            keys = [
                key
                for name in names
                for key in (name, SIZE + name)
                if key == name or key in columns
            ]
            ones = [key for name in single for key in (name, SIZE + name, SET + name)] * (
                start < stop
            )
            columns |= {key: columns[key][:1] for key in ones if key in columns}
            self._check_padded(columns, reserve, start=start, stop=stop)
            columns = dense(columns)
            columns |= {key: columns[key][0, ...] for key in ones if key in columns}
            for name, field in packed.items():
                columns[field.packed_name(name)] = located.values(name, field, small, packed=True)
            return {key: columns[key] for key in keys}

    def summaries(
        self, steps: Array | None, keep: int | None = None, where: tuple[str, ...] = ()
    ) -> dict[str, Summary]:
        """Of the held rows of the episodes that have these steps, or else of all."""
        self.judge(where)
        with self._reading():
            return summarise(self._catalog, steps, keep, where)

    def problems(self, request: FindProblems) -> Problems:
        with self._reading():
            return find_problems(self._catalog, self._survey, request)

    def summary(self, episode: str) -> EpisodeInfo:
        with self._lock:
            return summaries(self._catalog, [self.slot(episode)])[0]

    def progress(self, episode: str) -> Progress:
        with self._lock:
            table = self._catalog.table
            if (slot := table.slots.get(episode)) is not None:
                return Progress(table.stop.item(slot), not table.running[slot])
            return Progress()

    def cursor(self) -> Cursor:
        with self._lock:
            return cursor_at_end(self._catalog.table, self._catalog.counters.next_serial)

    def slot(self, episode: str) -> int:
        slot = self._catalog.table.slots.get(episode)
        if slot is None:
            erased = self._catalog.tombstones.get(episode) is not None
            raise NotFound(
                f"dataset {self._name!r} has no episode {brief(episode)}"
                + ("; it has been erased" if erased else ""),
                erased=erased,
            )
        return slot

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        token = object()
        self.in_progress.add(token)
        try:
            yield
        finally:
            self.in_progress.discard(token)

    def _check_padded(self, columns: Columns, reserve: Reserve, **rows: int) -> None:
        """Only now is it known how long the rows of ragged fields are."""
        if size := dense_bytes(columns):
            if rows:
                rows["max_rows"] = (rows["stop"] - rows["start"]) // 2
            self._limits.check(
                "max_batch_bytes", size, "the padded size of these rows in bytes", **rows
            )
            reserve(size)

    def _select(self, names: Iterable[str]) -> dict[str, Field]:
        return named_fields(self._name, self._catalog.schema, names)

    def _range(self, slot: int, start: int | None, stop: int | None) -> tuple[int, int]:
        table = self._catalog.table
        first, end = table.first.item(slot), table.stop.item(slot)
        if start is not None and 0 <= start < first:
            raise InvalidInput(
                f"start={start}, but the rows of episode {brief(table.ids[slot])} before "
                f"{first} have been erased",
                first_row=first,
            )
        start, stop, _ = slice(start, stop).indices(end)
        return max(start, first), max(stop, start, first)

    def _reply(self, reply: BatchReply, fields: dict[str, Field]) -> BatchReply:
        """Fill in what a reply says of the dataset."""
        catalog = self._catalog
        large = sum(field.row_bytes for field in fields.values() if field.storage == "chunks")
        reply.epoch, reply.limiter = self._epoch, catalog.limiter is not None
        reply.raw_bytes, reply.stored_bytes = catalog.rows * large, catalog.sources.nbytes
        reply.unsealed_bytes = catalog.sources.unsealed_bytes
        return reply

    def _batch_fields(self, request: BatchRequest) -> tuple[dict[str, Field], int]:
        """The fields to sample, and how many batches of them one reply may hold."""
        fields = self._sampled_fields(request.options)
        size = checked_bytes(self._limits, request, fields)
        return fields, min(request.shape[0], self._limits.max_batch_bytes // size)

    def _sampled_fields(self, options: SampleOptions, is_part: bool = False) -> dict[str, Field]:
        has_all = self._catalog.steps > 0 and not is_part
        return sampled_fields(self._name, self._catalog.schema, options, has_all=has_all)

    def _read_chunks(
        self, name: str, wanted_keys: set[int], sources: dict[int, RowSource], reserve: Reserve
    ) -> KeyedChunks:
        keys = sorted(wanted_keys)
        numbers: dict[int, list[int]] = {}
        for key in keys:
            numbers.setdefault(key >> CHUNK_BITS, []).append(key & CHUNK_MASK)
        sizes = [sources[n].chunk_sizes(name, wanted) for n, wanted in numbers.items()]
        total = sum(map(sum, sizes))
        self._limits.check("max_batch_bytes", total, "the size of the batch's chunks in bytes")
        reserve(total)
        # From the page cache straight into the reply.
        data = _POOL.lease(total)
        out = data.data
        for (number, wanted), size in zip(numbers.items(), map(sum, sizes), strict=True):
            sources[number].read_chunks(name, wanted, out[:size])
            out = out[size:]
        packed = PackedChunks(data, np.fromiter(itertools.chain(*sizes), np.int64))
        return KeyedChunks(np.array(keys, np.int64), packed)


def checked_bytes(limits: Limits, request: BatchRequest, fields: dict[str, Field]) -> int:
    """The size of one batch of these fields. Raises TooLarge."""
    size, what = batch_bytes(request, fields)
    limits.check("max_batch_bytes", size, what)
    return size
