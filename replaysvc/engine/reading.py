"""Reads from a dataset: batches, chunks and the rows of one episode."""

import contextlib
import dataclasses
import itertools
import secrets
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from replaysvc_client._arrays import Array, Columns
from replaysvc_client._batches import ZEROS
from replaysvc_client._buffers import BufferPool
from replaysvc_client._checks import brief
from replaysvc_client._fields import Field, is_large
from replaysvc_client._frames import Frame
from replaysvc_client._update import NO_STEP
from replaysvc_client.errors import InvalidInput, NotFound, SchemaError

from ..sampling.plan import Plan
from ..sampling.ranges import ROW_BITS, spread
from ..storage.source import Source
from ..storage.values import ValueFiles
from .catalog import Catalog
from .limits import Limits
from .placement import Part
from .planning import Planned, Planner, Request
from .write_back import read_values

# A chunk's key is its source's number and, in these low bits, its own.
_CHUNK_BITS = 22
_CHUNK_MASK = (1 << _CHUNK_BITS) - 1
# What planning costs in memory for each cell of a batch, at most.
_PLAN_BYTES = 64
_STEP_ID, _PRIORITY, _SET = "sample/step_id", "sample/priority", "sample/set/"
_POOL = BufferPool()


class Reader:
    """Plans under the dataset's lock, and reads from the disk outside it."""

    def __init__(
        self, name: str, catalog: Catalog, values: ValueFiles, lock: threading.RLock, limits: Limits
    ) -> None:
        self._name = name
        self._catalog = catalog
        self._lock = lock
        self._limits = limits
        self._values = values
        self._planner = Planner(name, catalog)
        # Chunk keys mean something only together with this.
        self._epoch = secrets.token_hex(8)
        # One token for each read in progress. A retired segment stays until those are gone.
        self.in_progress: set[object] = set()
        self.sampled_rows = 0

    def batches(self, request: Request, chunks: bool) -> Frame:
        """Some or all of the batches. Raises SampleTimeout at once if the dataset is not ready."""
        catalog = self._catalog
        with self._reading():
            with self._lock:
                if request.only == []:
                    return Frame({"weight": self._planner.pool(request.options).total})
                fields, count = self._batch_fields(request)
                if request.only is None and count != request.count:
                    request = dataclasses.replace(request, count=count)
                planned = self._planner.plan(request)
                plan, shape = planned.plan, planned.shape
                small, refs, steps = self._small(planned, fields, request)
                reply = Frame({"count": shape[0], "chunked": {}} | planned.header)
                large = {name: field for name, field in fields.items() if _is_chunked(field)}
                stretches = self._stretches(plan, shape) if large else []
                reply.header |= {
                    "epoch": self._epoch,
                    "raw_bytes": catalog.rows * sum(field.row_bytes for field in large.values()),
                    "stored_bytes": catalog.placement.nbytes,
                }
                if request.only and catalog.limiter:
                    reply.header["limiter"] = True
                self.sampled_rows += shape[0] * shape[1] * request.options.length
            for name, column in refs.items():
                small[name] = read_values(self._values, name, fields[name], steps, column)
            reply.arrays = {f"rows/{name}": array for name, array in small.items()}
            sources = {p.source.number: p.source for batch in stretches for p in batch}
            for name, field in large.items():
                copies, ends = _copies(stretches, name)
                reply.header["chunked"][name] = {
                    "dtype": field.dtype.name,
                    "shape": (*shape[1:], *field.shape),
                }
                reply.arrays[f"copies/{name}"], reply.arrays[f"ends/{name}"] = copies, ends
                if chunks:
                    self._add_chunks(
                        reply, name, sorted(set(copies[:, 0].tolist()) - {ZEROS}), sources
                    )
            return reply

    def check_ready(self, request: Request) -> int:
        """How many batches `batches` would give. Raises what it would raise."""
        with self._lock:
            count = self._batch_fields(request)[1]
            self._planner.ready(request.options)
            return count

    def chunks(self, epoch: str, keys: dict[str, list[int]]) -> Frame:
        """The chunks that an earlier plan named, if they are all still here."""
        reply, sources = Frame(), {}
        with self._reading():
            with self._lock:
                for name, wanted in keys.items():
                    for key in wanted:
                        source = self._catalog.placement.sources.get(key >> _CHUNK_BITS)
                        step = source.chunk_rows.get(name) if source else None
                        if epoch != self._epoch or not (
                            source and step and (key & _CHUNK_MASK) * step < source.rows
                        ):
                            raise NotFound(
                                f"chunk {key} of field {brief(name)} is gone: plan again"
                            )
                        sources[source.number] = source
            for name, wanted in keys.items():
                self._add_chunks(reply, name, sorted(set(wanted)), sources)
            return reply

    def rows(
        self, episode: str, start: int | None, stop: int | None, names: list[str] | None
    ) -> Columns:
        catalog = self._catalog
        with self._reading():
            with self._lock:
                slot = self.slot(episode)
                names = list(catalog.schema.fields) if names is None else names
                made = {_STEP_ID, _PRIORITY, *(_SET + name for name in catalog.schema.mutable)}
                fields = self._select([name for name in names if name not in made])
                start, stop = self._range(slot, start, stop)
                row_bytes = sum(field.row_bytes for field in fields.values())
                self._limits.check(
                    "max_batch_bytes",
                    (stop - start) * row_bytes,
                    "the size of these rows in bytes",
                    start=start,
                    stop=stop,
                    max_rows=self._limits.max_batch_bytes // max(1, row_bytes),
                )
                positions = np.arange(start, stop) + catalog.table.base[slot]
                columns = catalog.arena.take(_small_names(fields), positions)
                steps = np.arange(start, stop) + (catalog.table.serial[slot] << ROW_BITS)
                refs = {n: catalog.references.at(n, positions) for n in catalog.schema.mutable}
                columns |= {_SET + name: column != 0 for name, column in refs.items()}
                columns |= {_STEP_ID: steps, _PRIORITY: catalog.priorities.at(positions)}
                parts = catalog.placement.parts(slot, start, stop) if start < stop else []
            for name, field in fields.items():
                if field.mutable:
                    columns[name] = read_values(self._values, name, field, steps, refs[name])
                elif is_large(field):
                    columns[name] = np.empty((stop - start, *field.shape), field.dtype)
                    filled = 0
                    for rows in read_parts(parts, name, field):
                        columns[name][filled : filled + len(rows)] = rows
                        filled += len(rows)
            return {name: columns[name] for name in names}

    def slot(self, episode: str) -> int:
        slot = self._catalog.table.slots.get(episode)
        if slot is None:
            erased = self._catalog.tombstones.get(episode) is not None
            raise NotFound(
                f"dataset {self._name!r} has no episode {brief(episode)}"
                + ("; it has been erased" if erased else "")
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

    def _select(self, names: Iterable[str]) -> dict[str, Field]:
        fields = self._catalog.schema.fields
        for name in names:
            if name not in fields:
                raise SchemaError(
                    f"dataset {self._name!r} has no field {brief(name)}; it has "
                    f"{brief(', '.join(fields))}"
                )
        return {name: fields[name] for name in names}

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

    def _batch_fields(self, request: Request) -> tuple[dict[str, Field], int]:
        """The fields to sample, and how many batches of them one reply may hold."""
        known = self._catalog.schema.fields
        names = request.options.fields
        if names is None:
            names = [name for name, field in known.items() if field.role != "log"]
        elif not self._catalog.steps:
            # The fields asked for may be still to come.
            names = [name for name in names if name in known]
        fields = self._select(names)
        size = batch_bytes(self._limits, request, sum(f.row_bytes for f in fields.values()))
        count = request.count if request.only is None else 1
        return fields, min(count, self._limits.max_batch_bytes // size)

    def _small(
        self, planned: Planned, fields: dict[str, Field], request: Request
    ) -> tuple[Columns, Columns, Array]:
        """The batches' arrays that are in memory, the mutable fields' references, and step ids."""
        catalog, table, options = self._catalog, self._catalog.table, request.options
        plan, shape = planned.plan, planned.shape
        made = {"is_first": np.zeros(shape, bool)}
        made |= {name: array.reshape(shape[:2]) for name, array in planned.arrays.items()}
        # With context, a sequence that starts inside an episode goes on from a restored state.
        firsts = plan.cell[plan.row == table.first[plan.episode]] if options.context else plan.cell
        made["is_first"].reshape(-1)[firsts] = True
        cells = spread(plan.cell, plan.rows) if options.context or options.mode == "pad" else None

        def counted_from(starts: Array, filler: int) -> Array:
            numbers = spread(starts + plan.row, plan.rows)
            if cells is None:
                return numbers.reshape(shape)
            result = np.full(shape, filler)
            result.reshape(-1)[cells] = numbers
            return result

        positions = steps = counted_from(table.base[plan.episode], 0)
        refs = {n: catalog.references.at(n, positions) for n, f in fields.items() if f.mutable}
        made |= {_SET + name: column != 0 for name, column in refs.items()}
        if options.ids or refs:
            steps = counted_from(table.serial[plan.episode] << ROW_BITS, NO_STEP)
        if options.ids:
            made[_STEP_ID] = steps
        if options.mode == "pad":
            mask = made["sample/mask"] = positions != 0
            made["sample/lengths"] = mask[..., options.context :].sum(axis=-1)
        names = [name for name in _small_names(fields) if name != "is_first"]
        return catalog.arena.take(names, positions) | made, refs, steps

    def _stretches(self, plan: Plan, shape: tuple[int, int, int]) -> list[list[Part]]:
        """For each batch, the parts that fill it, in order. None runs on into another sequence."""
        batches: list[list[Part]] = [[] for _ in range(shape[0])]
        parts, length, filled = self._catalog.placement.parts, shape[2], 0
        cells = shape[1] * length

        def pad(stop: int) -> None:
            edge = min(stop, -(-filled // length) * length)
            for low, high in ((filled, edge), (edge, stop)):
                if low < high:
                    batches[low // cells].append(Part(0, high - low, _PADDING, 0))

        for slot, row, rows, cell in zip(*(column.tolist() for column in plan), strict=True):
            if cell > filled:
                pad(cell)
            batches[cell // cells] += parts(slot, row, row + rows)
            filled = cell + rows
        pad(shape[0] * cells)
        return batches

    def _add_chunks(
        self, reply: Frame, name: str, keys: list[int], sources: dict[int, Source]
    ) -> None:
        """Add the chunks of these keys, which are in rising order."""
        numbers: dict[int, list[int]] = {}
        for key in keys:
            numbers.setdefault(key >> _CHUNK_BITS, []).append(key & _CHUNK_MASK)
        sizes = [sources[n].chunk_sizes(name, wanted) for n, wanted in numbers.items()]
        total = sum(map(sum, sizes))
        self._limits.check("max_batch_bytes", total, "the size of the batch's chunks in bytes")
        # From the page cache straight into the reply.
        data = reply.arrays[f"chunks/{name}"] = _POOL.lease(total)
        out = data.data
        for (number, wanted), size in zip(numbers.items(), map(sum, sizes), strict=True):
            sources[number].read_chunks(name, wanted, out[:size])
            out = out[size:]
        reply.arrays[f"sizes/{name}"] = np.fromiter(itertools.chain(*sizes), np.int64)
        reply.arrays[f"keys/{name}"] = np.array(keys, np.int64)


_PADDING = Source(0, 0, {})


def batch_bytes(limits: Limits, request: Request, row_bytes: int) -> int:
    rows = request.options.context + request.options.length
    size = request.sequences * rows * max(row_bytes, _PLAN_BYTES)
    what = f"the size in bytes of batch_size {request.sequences} by length {rows}"
    limits.check("max_batch_bytes", size, what)
    return size


def read_parts(parts: Iterable[Part], name: str, field: Field) -> Iterator[Array]:
    for part in parts:
        yield from part.source.read_rows(name, field, part.base + part.first, part.base + part.stop)


def _small_names(fields: dict[str, Field]) -> list[str]:
    return [name for name, field in fields.items() if not (field.mutable or is_large(field))]


def _is_chunked(field: Field) -> bool:
    return is_large(field) and not field.mutable


def _copies(batches: list[list[Part]], name: str) -> tuple[Array, Array]:
    """Each part as stretches of single chunks, and the index at which each batch's end."""
    copies: list[Any] = []
    ends = []
    for parts in batches:
        for first, stop, source, base in parts:
            step = source.chunk_rows.get(name)
            if step is None:
                copies += (ZEROS, 0, stop - first)
                continue
            chunk, row = divmod(base + first, step)
            key, left = source.number << _CHUNK_BITS | chunk, stop - first
            while row + left > step:
                copies += (key, row, step - row)
                key, left, row = key + 1, left - (step - row), 0
            copies += (key, row, left)
        ends.append(len(copies) // 3)
    return np.array(copies, np.int64).reshape(-1, 3), np.array(ends, np.int64)
