"""Batches from several shards: each sequence picks one by its weight, and stays there."""

from __future__ import annotations

import dataclasses
import functools
import time
from typing import Any

import numpy as np

from replaysvc_client._read.cache import ChunkCache
from replaysvc_client._read.combine import Combiner, Round, member_cursors
from replaysvc_client._read.fetch import DatasetFetcher, Wait
from replaysvc_client._shards.limiting import ShardLimiters
from replaysvc_client._shards.ring import Ring, no_chains
from replaysvc_client._shards.schemas import all_fields, asking_for, check_agreement
from replaysvc_core.arrays import Array
from replaysvc_core.assemble import Gather, Recipe
from replaysvc_core.batches import ZEROS, BatchRequest, SamplingWeight
from replaysvc_core.errors import SampleTimeout, TooLarge, Unreachable
from replaysvc_core.fields import Field
from replaysvc_core.identity import DatasetRef
from replaysvc_core.options import SampleOptions
from replaysvc_core.sampling.draws import choose, fractions, sequence_keys
from replaysvc_core.store import RemoteStore
from replaysvc_core.update import NO_STEP

# A stream that fetches many batches at once uses the weights in replies, if they are this new.
_FRESH_SECONDS = 0.1
_POLL_SECONDS = 0.05


class ShardCombiner(Combiner):
    """Fetches a dataset's batches from all of its shards, each in proportion to what it holds."""

    def __init__(
        self, ring: Ring, dataset: DatasetRef, cache: ChunkCache | None, cursor: Any
    ) -> None:
        shards = zip(ring.shards, ring.readers, member_cursors(cursor, len(ring)), strict=True)
        super().__init__(
            [
                (
                    f"shard {shard}",
                    DatasetFetcher(store, dataset, cache, own),
                )
                for shard, store, own in shards
            ]
        )
        self._ring = ring
        self._dataset = dataset
        # What each shard last said of its weight and steps, and when.
        self._reports: dict[int, tuple[SamplingWeight, float]] = {}
        # The batch that the limiter has been paid for, which may take several attempts to fetch.
        self._paid: int | None = None

    def _assign(self, request: BatchRequest, wait: Wait) -> Array | None:
        options = request.options
        if options.mode == "chain":
            raise no_chains("mode 'chain'", len(self._ring))
        if request.at is not None:
            return self._homes(np.array(request.at))
        oldest = min((when for _, when in self._reports.values()), default=0.0)
        if request.count == 1 or time.monotonic() - oldest > _FRESH_SECONDS:
            self._ask_weights(dataclasses.replace(options, min_steps=0), wait.left())
        reports = {number: report for number, (report, _) in self._reports.items()}
        weights = [reports[n].weight if n in reports else 0 for n in range(len(self._ring))]
        steps, needed = sum(report.steps for report in reports.values()), options.min_steps
        ready = steps >= needed and any(weights)
        held = self._limit(request, ready, wait) if options.limited else None
        if ready and not held:
            keys = sequence_keys(options, request.index, request.count)
            return choose(weights, fractions(keys, b"shard", 1)[:, 0])
        fullest = max(reports, key=lambda number: reports[number].steps)
        if held:
            reason = held
        elif 0 < steps < needed:
            reason = f"dataset {self._dataset.name!r} has {steps} steps, and min_steps is {needed}"
        else:
            reason = f"on {self._names[fullest]}, the fullest, {reports[fullest].reason}"
        self._reports = {}
        wait.missed(reason)
        time.sleep(_POLL_SECONDS)
        return None

    def _limit(self, request: BatchRequest, ready: bool, wait: Wait) -> str | None:
        """Pay the limiter, if there is one and the data is `ready`; or say why it holds back."""
        parts = {n: report.part for n, (report, _) in self._reports.items() if report.part}
        self.limited = bool(parts)
        if not parts:
            return None
        if request.count > 1:
            raise TooLarge("a dataset with a limiter is drawn from one batch at a time")
        limiters = ShardLimiters(self._ring, self._dataset, parts, wait.left())
        if limiters.start_if_due():
            return limiters.waiting_for_minimum()
        limiters.set_starved(not ready)
        if ready and self._paid != request.index:
            if not limiters.pay(request.sequences * request.options.length):
                return limiters.waiting_for_credit()
            self._paid = request.index
        return None

    def _merge(self, done: Round) -> Recipe:
        self._paid = None
        return super()._merge(done)

    def _homes(self, steps: Array) -> Array:
        """The shard of each step. Cells without a step go to one that has the dataset."""
        homes, real = self._ring.local_ids(steps)[0], steps != NO_STEP
        if not real.any():
            found = self._ring.read(self._dataset, lambda reader: reader.schema(self._dataset))[0]
            return np.full(len(steps), min(found))
        return np.where(real, homes, homes[real][0])

    def _ask_weights(self, options: SampleOptions, retry_seconds: float | None) -> None:
        def ask(reader: RemoteStore) -> SamplingWeight:
            return reader.retrying_for(retry_seconds).sampling_weight(self._dataset, options)

        ring = self._ring
        replies = ring.read(self._dataset, ask, retry_seconds)[0]
        fields = {number: reply.fields or {} for number, reply in replies.items() if reply.weight}
        check_agreement(ring, fields)
        if fields:
            absent = [ring.shards[n] for n, reply in replies.items() if reply.fields is None]
            ring.check_whole(self._dataset, min(fields), absent)
        self._reports = {number: (reply, time.monotonic()) for number, reply in replies.items()}

    def _ask(self, source: int, request: BatchRequest, wait: Wait) -> list[Recipe]:
        member, names = self._members[source], request.options.fields
        if request.at is not None:
            steps = np.array(request.at)
            local = np.where(steps == NO_STEP, NO_STEP, self._ring.local_ids(steps)[1])
            request = dataclasses.replace(request, at=local.tolist())
            if names is None:
                # Not every shard need have every field yet.
                fields = all_fields(self._ring, self._dataset).items()
                names = [name for name, field in fields if field.role != "log"]

        def ask(some: list[str]) -> list[Recipe]:
            # The minimum holds for all shards together, so none is asked to wait for it.
            own = request.with_options(min_steps=0)
            if self._paid == request.index:
                own = own.with_options(limited=False)
            own = own.with_fields(some) if names else own
            return member.request(own, wait.briefly())

        try:
            known = functools.partial(all_fields, self._ring, self._dataset)
            recipes, lacking = asking_for(names or [], known, ask)
        except (SampleTimeout, Unreachable) as error:
            if isinstance(error, Unreachable) and not (self._ring.allow_lost and request.draws):
                raise
            # It has lost its data, or is lost itself, since it gave its weight.
            self._reports = {}
            self._start_again()
            if isinstance(error, SampleTimeout):
                wait.missed(f"on {self._names[source]}, {error.details['reason']}")
                time.sleep(_POLL_SECONDS)
            return []
        if recipes and member.weight and source in (reports := self._reports):
            reports[source] = member.weight, time.monotonic()
        for recipe in recipes:
            _add_zeros(recipe, lacking, request.options)
            arrays = recipe.arrays
            if "sample/step_id" in arrays:
                arrays["sample/step_id"] = self._ring.global_ids(arrays["sample/step_id"], source)
        return recipes


def _add_zeros(recipe: Recipe, fields: dict[str, Field], options: SampleOptions) -> None:
    size = len(recipe.arrays["is_first"])
    for name, field in fields.items():
        shape = (size, length := options.cells(name), *field.shape)
        if field.storage == "chunks":
            copies = np.tile([ZEROS, 0, length], (size, 1))
            recipe.gathers[name] = Gather(field.dtype, shape, copies, {})
        else:
            recipe.arrays[name] = field.zeros(size, length)
