"""Reads from a dataset: batches, chunks and the rows of one episode."""

import collections
import contextlib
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
from replaysvc_client._options import SampleOptions
from replaysvc_client.errors import InvalidInput, NotFound, SampleTimeout, SchemaError

from ..sampling.plan import Plan, make_plan
from ..sampling.weights import Weights
from ..storage.source import Source
from .arena import spread
from .catalog import Catalog
from .limits import Limits
from .placement import Part

# A chunk's key is its source's number and, in these low bits, its own.
_CHUNK_BITS = 22
_CHUNK_MASK = (1 << _CHUNK_BITS) - 1
# What planning costs in memory for each cell of a batch, at most.
_PLAN_BYTES = 64
_WEIGHTS_KEPT = 8
_POOL = BufferPool()


class Reader:
    """Plans under the dataset's lock, and reads from the disk outside it."""

    def __init__(self, name: str, catalog: Catalog, lock: threading.RLock, limits: Limits) -> None:
        self._name = name
        self._catalog = catalog
        self._lock = lock
        self._limits = limits
        self._weights: collections.OrderedDict[int | None, Weights] = collections.OrderedDict()
        # Chunk keys mean something only together with this.
        self._epoch = secrets.token_hex(8)
        # One token for each read in progress. A retired segment stays until those are gone.
        self.in_progress: set[object] = set()
        self.sampled_rows = 0

    def batches(self, options: SampleOptions, index: int, count: int, chunks: bool) -> Frame:
        """Up to `count` batches. Raises SampleTimeout at once if the dataset is not ready."""
        catalog = self._catalog
        with self._reading():
            with self._lock:
                fields, count = self._batch_fields(options, count)
                plan = make_plan(catalog.table, self._ready(options), options, index, count)
                shape = (count, options.batch_size, options.length)
                small = self._small(plan, fields, shape, padded=options.mode == "pad")
                reply = Frame({"count": count, "chunked": {}})
                reply.arrays = {f"rows/{name}": array for name, array in small.items()}
                large = {name: field for name, field in fields.items() if is_large(field)}
                stretches = self._stretches(plan, shape) if large else []
                reply.header |= {
                    "epoch": self._epoch,
                    "raw_bytes": catalog.rows * sum(field.row_bytes for field in large.values()),
                    "stored_bytes": catalog.placement.nbytes,
                }
                self.sampled_rows += count * options.batch_size * options.length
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

    def check_ready(self, options: SampleOptions, count: int) -> int:
        """How many of `count` batches `batches` would give. Raises what it would raise."""
        with self._lock:
            count = self._batch_fields(options, count)[1]
            self._ready(options)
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
                fields = self._select(catalog.schema.fields if names is None else names)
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
                parts = catalog.placement.parts(slot, start, stop) if start < stop else []
            for name, field in fields.items():
                if is_large(field):
                    columns[name] = np.empty((stop - start, *field.shape), field.dtype)
                    filled = 0
                    for rows in read_parts(parts, name, field):
                        columns[name][filled : filled + len(rows)] = rows
                        filled += len(rows)
            return {name: columns[name] for name in fields}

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

    def _batch_fields(self, options: SampleOptions, count: int) -> tuple[dict[str, Field], int]:
        """The fields to sample, and how many batches of them one reply may hold."""
        known = self._catalog.schema.fields
        names = options.fields
        if names is None:
            names = [name for name, field in known.items() if field.role != "log"]
        elif not self._catalog.steps:
            # The fields asked for may be still to come.
            names = [name for name in names if name in known]
        fields = self._select(names)
        size = batch_bytes(self._limits, options, sum(f.row_bytes for f in fields.values()))
        return fields, min(count, self._limits.max_batch_bytes // size)

    def _ready(self, options: SampleOptions) -> Weights:
        catalog, table = self._catalog, self._catalog.table
        window = options.length if options.mode == "within" else None
        weights = self._weights.get(window) or self._weights.setdefault(window, Weights(window))
        self._weights.move_to_end(window)
        if len(self._weights) > _WEIGHTS_KEPT:
            self._weights.popitem(last=False)
        weights.refresh(table)
        if catalog.steps < options.min_steps:
            reason = f"has {catalog.steps} steps, and min_steps is {options.min_steps}"
            if 0 < catalog.settings.max_steps < options.min_steps:
                reason += f", more than its max_steps of {catalog.settings.max_steps}"
            elif table.slots and not catalog.steps:
                reason += "; none of its episodes has two rows"
        elif not catalog.steps:
            reason = "has no episode with two rows"
        elif not weights.total:
            longest = (table.stop - table.first).max()
            reason = f"has no episode of {window} rows for mode 'within'; the longest has {longest}"
        else:
            return weights
        raise not_ready(f"dataset {self._name!r} {reason}")

    def _small(
        self, plan: Plan, fields: dict[str, Field], shape: tuple[int, int, int], padded: bool
    ) -> Columns:
        positions = spread(self._catalog.table.base[plan.episode] + plan.row, plan.rows)
        made = {"is_first": np.zeros(shape, bool)}
        made["is_first"].reshape(-1)[plan.cell] = True
        if padded:
            lengths = made["sample/lengths"] = plan.rows.reshape(shape[:2])
            mask = made["sample/mask"] = np.arange(shape[2]) < lengths[..., None]
            real, positions = positions, np.zeros(shape, np.int64)
            positions[mask] = real
        names = [name for name in _small_names(fields) if name != "is_first"]
        return self._catalog.arena.take(names, positions.reshape(shape)) | made

    def _stretches(self, plan: Plan, shape: tuple[int, int, int]) -> list[list[Part]]:
        """For each batch, the parts that fill it, in order."""
        cells = shape[1] * shape[2]
        batches: list[list[Part]] = [[] for _ in range(shape[0])]
        gaps = np.diff(plan.cell, append=shape[0] * cells) - plan.rows
        parts = self._catalog.placement.parts
        for slot, row, rows, cell, gap in zip(*(c.tolist() for c in (*plan, gaps)), strict=True):
            batch = batches[cell // cells]
            batch += parts(slot, row, row + rows)
            if gap:
                batch.append(Part(0, gap, _PADDING, 0))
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


def not_ready(reason: str) -> SampleTimeout:
    return SampleTimeout(f"no batch in time: {reason}", reason=reason)


def batch_bytes(limits: Limits, options: SampleOptions, row_bytes: int) -> int:
    size = options.batch_size * options.length * max(row_bytes, _PLAN_BYTES)
    what = f"the size in bytes of batch_size {options.batch_size} by length {options.length}"
    limits.check("max_batch_bytes", size, what)
    return size


def read_parts(parts: Iterable[Part], name: str, field: Field) -> Iterator[Array]:
    for part in parts:
        yield from part.source.read_rows(name, field, part.base + part.first, part.base + part.stop)


def _small_names(fields: dict[str, Field]) -> list[str]:
    return [name for name, field in fields.items() if not is_large(field)]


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
