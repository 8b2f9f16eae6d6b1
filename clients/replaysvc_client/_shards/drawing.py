"""Batches from shards. The client plans them from a mirror of all, by the laws of one server."""

from __future__ import annotations

import collections
import dataclasses
import functools
import time
from typing import Any

import numpy as np

from replaysvc_client._read.following import Kept, Notes
from replaysvc_client._shards.chunks import from_each, joined_keys
from replaysvc_client._shards.dataset import ShardedDataset
from replaysvc_client._shards.limiting import ShardLimiters
from replaysvc_client._shards.mirror import JoinedMirror
from replaysvc_client._shards.seating import Seating
from replaysvc_core.arrays import Array, Columns
from replaysvc_core.batches import BatchReply, Delta
from replaysvc_core.errors import DatasetGone, NotFound, SampleTimeout, TooLarge
from replaysvc_core.fields import Field
from replaysvc_core.fields.names import SET
from replaysvc_core.requests import DrawBatches, Follow, Measure, Pay, ReadStretches, ReadWindows
from replaysvc_core.sampling.cells import PADDING, Cells, Stretches
from replaysvc_core.sampling.episodes import Ranges, filter_of
from replaysvc_core.sampling.mirror import Gathered, Mirror, fits, no_row, places_of
from replaysvc_core.sampling.planner import not_ready, uses_priorities
from replaysvc_core.sampling.selection import batch_bytes, sampled_fields
from replaysvc_core.schema import FLAG
from replaysvc_core.sharing import union
from replaysvc_core.update import NO_STEP, ROW_BITS

# Mirrors are kept for this many filters.
_KEPT = 16
# Of a mirror's lag, the pause before a request that waits is tried again.
_PAUSE_SHARE = 0.2


def follow(
    dataset: ShardedDataset, request: Follow, mirror: Mirror | None, seconds: float | None
) -> JoinedMirror | None:
    seating = dataset.seating(seconds)
    sharing, count = seating.sharing, len(seating.shards)
    same = isinstance(mirror, JoinedMirror) and mirror.sharing.seat(0) == sharing.seat(0)
    known = mirror.positions if mirror and same else {}
    room = dict.fromkeys(range(count), request.max_bytes)
    if request.max_bytes and not known:
        rows = {n: load.rows for n, load in dataset.each(seating, Measure(), seconds).items()}
        room = {
            n: request.max_bytes * (rows.get(n, 0) + 64) // (sum(rows.values()) + 64) for n in room
        }
    replies = dataset.each(
        seating,
        lambda n: Follow(
            request.options, known.get(n), room[n], (request.sampled_rows + n) // count
        ),
        seconds,
    )
    deltas = {number: delta for number, delta in replies.items() if delta}
    if len(deltas) < len(replies):
        return None
    if not known:
        mirror = _new_mirror(dataset.name, seating, request, deltas)
    elif deltas.keys() != known.keys() or any(delta.start for delta in deltas.values()):
        return follow(dataset, dataclasses.replace(request, sampled_rows=0), None, seconds)
    assert isinstance(mirror, JoinedMirror)
    mirror.apply_all(deltas)
    return mirror


def _new_mirror(
    name: str, seating: Seating, request: Follow, deltas: dict[int, Delta]
) -> JoinedMirror:
    filled = {n: d for n, d in deltas.items() if len(d.episodes["serial"])} or deltas
    schema = union({f"shard {seating.shards[n]}": d.start[0] for n, d in filled.items() if d.start})
    fields = {}
    if request.max_bytes is not None:
        fields = sampled_fields(name, schema, request.options, has_all=not schema.provisional)
    return JoinedMirror(name, schema, fields, seating.sharing)


class Drawing:
    """Answers requests for batches as a store does, from mirrors that have no rows."""

    def __init__(self, dataset: ShardedDataset, limiters: ShardLimiters, notes: Notes) -> None:
        self._dataset, self._limiters, self._notes = dataset, limiters, notes
        # By filter. A thread takes a mirror out while it uses it.
        self._idle: collections.OrderedDict[Any, list[Kept]] = collections.OrderedDict()

    def __reduce__(self) -> tuple[Any, ...]:
        return Drawing, (self._dataset, self._limiters, self._notes)

    def batches(self, request: DrawBatches | ReadWindows, seconds: float | None) -> BatchReply:
        options = request.options
        wanted = filter_of(options)
        key = wanted and (wanted.named, wanted.where), uses_priorities(options)
        try:
            kept = self._idle[key].pop()
        except LookupError:
            kept = Kept(self._dataset.name)
        try:
            reply = self._draw(kept, request, seconds)
        except SampleTimeout:
            self._put_back(key, kept)
            if isinstance(request, DrawBatches):
                time.sleep(min(request.wait, _PAUSE_SHARE * (kept.mirror or Mirror).lag))
            raise
        self._put_back(key, kept)
        return reply

    def _put_back(self, key: Any, kept: Kept) -> None:
        self._idle[key] = [*self._idle.pop(key, []), kept]
        for old in list(self._idle)[:-_KEPT]:
            self._idle.pop(old, None)

    def _draw(
        self, kept: Kept, request: DrawBatches | ReadWindows, seconds: float | None
    ) -> BatchReply:
        dataset, options = self._dataset, request.options
        is_draw = isinstance(request, DrawBatches)
        may_lag = isinstance(request, DrawBatches) and request.used is not None
        is_fresh, is_paid = False, not (is_draw and options.limited)
        if not may_lag or uses_priorities(options):
            kept.expire()
        while True:
            while kept.is_behind or not (kept.mirror and kept.mirror.is_complete):
                try:
                    kept.follow(functools.partial(follow, dataset), options, None, seconds)
                except NotFound as error:
                    raise (
                        error
                        if isinstance(error, DatasetGone) or not is_draw
                        else not_ready(str(error))
                    ) from None
                if is_fresh := bool(kept.mirror and kept.mirror.is_complete):
                    break
            mirror, seating = kept.mirror, dataset.seating(seconds)
            assert isinstance(mirror, JoinedMirror)
            fields = sampled_fields(dataset.name, mirror.schema, options, has_all=mirror.steps > 0)
            request = _within_limit(request, fields, mirror.max_batch_bytes)
            if not is_paid and mirror.empty_reply.limiter:
                request, is_paid = self._paid_for(seating, kept, request, seconds), True
            try:
                planned = mirror.plan(request)
            except SampleTimeout:
                kept.expire()
                if is_fresh:
                    raise
                continue
            rows = _RemoteRows(dataset, seating, mirror, fields)
            try:
                cells = Cells(rows, planned, options, fields)
                reply, drawn = mirror.read(request, planned, cells, rows.read_mutable)
            except DatasetGone:
                raise
            except NotFound:
                kept.expire()
                continue
            kept.sampled_rows += len(drawn.is_first) * options.length
            self._notes.add(drawn, mirror.lag)
            return reply

    def _paid_for(
        self,
        seating: Seating,
        kept: Kept,
        request: DrawBatches | ReadWindows,
        seconds: float | None,
    ) -> DrawBatches | ReadWindows:
        assert kept.mirror and isinstance(request, DrawBatches)
        if request.only and request.count > 1:
            raise TooLarge("a dataset with a limiter takes `only` for one batch at a time")
        try:
            kept.mirror.planner.ready(request.options)
        except SampleTimeout:
            kept.expire()
            self._limiters.starve(seating, seconds)
            raise
        count, size = request.shape
        return request.at_most(
            self._limiters.pay(seating, Pay(size * request.options.length, count), seconds)
        )


def _within_limit(
    request: DrawBatches | ReadWindows, fields: dict[str, Field], most: int
) -> DrawBatches | ReadWindows:
    size, what = batch_bytes(request, fields)
    if size > most:
        raise TooLarge(
            f"{what} is {size:,}, past max_batch_bytes of {most:,}", limit="max_batch_bytes"
        )
    return request.at_most(most // size)


class _RemoteRows:
    """The `Rows` of a batch's cells, which stay on their shards. A source is a shard."""

    def __init__(
        self,
        dataset: ShardedDataset,
        seating: Seating,
        mirror: JoinedMirror,
        fields: dict[str, Field],
    ) -> None:
        self._dataset, self._seating, self._sharing = dataset, seating, mirror.sharing
        self._epochs, self._fields = mirror.empty_reply.epoch.split("+"), fields
        self.table, self.schema = mirror.table, mirror.schema

    def find(self, ranges: Ranges) -> Stretches:
        numbers, steps = self._sharing.own_steps(
            self.table.serial[ranges.slots] << ROW_BITS | ranges.first
        )
        return Stretches(np.arange(len(steps)), numbers + 1, steps, ranges.rows)

    def locate(
        self, source: Array, start: Array, rows: Array, fields: dict[str, Field]
    ) -> Gathered:
        return Gathered(self._gather(source, start, rows, fields), rows, fields)

    def read_mutable(self, name: str, steps: Array) -> tuple[Array, Array]:
        numbers, own = self._sharing.own_steps(steps.ravel())
        source = np.where(steps.ravel() == NO_STEP, PADDING, numbers + 1)
        fields = {name: self._fields[name], SET + name: FLAG}
        values, is_set = self._gather(source, own, np.ones_like(own), fields).values()
        return values, is_set.reshape(steps.shape)

    def _gather(
        self, source: Array, start: Array, rows: Array, fields: dict[str, Field]
    ) -> Columns:
        asked = {
            n - 1: ReadStretches(
                self._epochs[n - 1], start[source == n], rows[source == n], [*fields]
            )
            for n in np.unique(source[source != PADDING]).tolist()
        }
        owners = source.repeat(rows) - 1
        columns = {name: no_row(field).repeat(len(owners), 0) for name, field in fields.items()}
        for number, reply in from_each(self._dataset, self._seating, dict(asked)).items():
            (cells,) = (owners == number).nonzero()
            for name, values in reply.items():
                if name in fields and fields[name].storage == "chunks":
                    values = places_of(values)
                    values[:, 0] = joined_keys(values[:, 0], number, len(self._epochs))
                if fits(values, columns.get(name)):
                    columns[name][cells] = values
        return columns
