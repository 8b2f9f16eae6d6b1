"""Batches from several shards: each sequence picks one by its weight, and stays there."""

from __future__ import annotations

import dataclasses
import functools
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from replaysvc_client._read.cache import ChunkCache
from replaysvc_client._read.combine import Combiner, member_cursors, merge_recipes
from replaysvc_client._read.fetch import DatasetFetcher, Wait
from replaysvc_client._shards.dataset import ShardedDataset
from replaysvc_client._shards.limiting import ShardLimiters
from replaysvc_client._shards.ring import no_chains
from replaysvc_client._shards.schemas import all_fields, asking_for, check_agreement, filled
from replaysvc_core.arrays import Array
from replaysvc_core.assemble import Gather, Recipe
from replaysvc_core.batches import SamplingWeight
from replaysvc_core.errors import SampleTimeout, TooLarge, Unreachable
from replaysvc_core.fields import Field
from replaysvc_core.fields.names import SET, STEP_ID
from replaysvc_core.kernel.layouts import ZEROS
from replaysvc_core.options import SampleOptions
from replaysvc_core.requests import Batches, DrawBatches, GetSchema, GetWeight, ReadWindows
from replaysvc_core.sampling.draws import choose, fractions, sequence_keys
from replaysvc_core.schema import FLAG
from replaysvc_core.threads import in_parallel
from replaysvc_core.update import NO_STEP

# A stream that fetches many batches at once uses the weights in replies, if they are this new.
_FRESH_SECONDS = 0.1
_POLL_SECONDS = 0.05


class ShardCombiner(Combiner):
    """Fetches a dataset's batches from all of its shards, each in proportion to what it holds."""

    def __init__(self, dataset: ShardedDataset, cache: ChunkCache | None, cursor: Any) -> None:
        shards = zip(dataset.readers, member_cursors(cursor, len(dataset.ring)), strict=True)
        super().__init__([(f"shard {s.address}", DatasetFetcher(s, cache, at)) for s, at in shards])
        self._ring = dataset.ring
        self._dataset = dataset
        # What each shard last said of its weight and steps, and when.
        self._reports: dict[int, tuple[SamplingWeight, float]] = {}
        # The batch that the limiter has been paid for, which may take several attempts to fetch.
        self._paid: int | None = None

    def _assign(self, request: DrawBatches, wait: Wait) -> Array | None:
        options = request.options
        if options.mode == "chain":
            raise no_chains("mode 'chain'", len(self._ring))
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

    def _limit(self, request: DrawBatches, ready: bool, wait: Wait) -> str | None:
        """Pay the limiter, if there is one and the data is `ready`; or say why it holds back."""
        parts = {n: report.part for n, (report, _) in self._reports.items() if report.part}
        self.limited = bool(parts)
        if not parts:
            return None
        if request.count > 1:
            raise TooLarge("a dataset with a limiter is drawn from one batch at a time")
        limiters = ShardLimiters(self._dataset, parts, wait.left())
        if limiters.start_if_due():
            return limiters.waiting_for_minimum()
        limiters.set_starved(not ready)
        if ready and self._paid != request.index:
            if not limiters.pay(request.shape[1] * request.options.length):
                return limiters.waiting_for_credit()
            self._paid = request.index
        return None

    def request(self, request: DrawBatches, wait: Wait) -> Recipe | None:
        if recipe := super().request(request, wait):
            self._paid = None
        return recipe

    def _ask_weights(self, options: SampleOptions, retry_seconds: float | None) -> None:
        dataset, ring, request = self._dataset, self._ring, GetWeight(options)
        replies = dataset.read(lambda shard: shard.send(request, retry_seconds), retry_seconds)[0]
        fields = {number: reply.fields or {} for number, reply in replies.items() if reply.weight}
        check_agreement(ring, fields)
        if fields:
            absent = [ring.shards[n] for n, reply in replies.items() if reply.fields is None]
            dataset.check_whole(min(fields), absent)
        self._reports = {number: (reply, time.monotonic()) for number, reply in replies.items()}

    def _ask(self, member: int, request: DrawBatches, wait: Wait) -> Recipe | None:
        fetcher = self._members[member]
        # The minimum holds for all shards together, so none is asked to wait for it.
        limited = request.options.limited and self._paid != request.index
        request = request.with_options(min_steps=0, limited=limited)
        try:
            recipe = _from_shard(
                self._dataset, member, request, lambda asked: fetcher.request(asked, wait.briefly())
            )
        except (SampleTimeout, Unreachable) as error:
            if isinstance(error, Unreachable) and not self._ring.allow_lost:
                raise
            # It has lost its data, or is lost itself, since it gave its weight.
            self._reports = {}
            self._start_again()
            if isinstance(error, SampleTimeout):
                wait.missed(f"on {self._names[member]}, {error.details['reason']}")
                time.sleep(_POLL_SECONDS)
            return None
        if recipe and fetcher.weight and member in (reports := self._reports):
            reports[member] = fetcher.weight, time.monotonic()
        return recipe


def read_windows(dataset: ShardedDataset, request: ReadWindows) -> Recipe:
    """Each window comes from the shard that has its step."""
    options, real = request.options, request.steps != NO_STEP
    homes, steps = dataset.ring.local_ids(request.steps)
    # A window without a step goes to any shard that has the dataset.
    anywhere = homes[real][0] if real.any() else min(dataset.read(lambda s: s.send(GetSchema()))[0])
    homes, steps = np.where(real, homes, anywhere), np.where(real, steps, NO_STEP)
    # Not every shard need have every field yet, or know its type.
    fields = all_fields(dataset)
    if options.fields is None:
        options = options.with_fields([n for n, field in fields.items() if field.role != "log"])
    fields |= {SET + name: FLAG for name in fields}

    def read(number: int) -> Recipe:
        shard, asked = (
            dataset.readers[number],
            ReadWindows.at(steps[homes == number], options, request.strict),
        )
        recipe = _from_shard(dataset, number, asked, shard.windows)
        assert recipe
        for name in fields.keys() & (options.fields or ()) - recipe.gathers.keys():
            filled(recipe.arrays, {name: fields[name]}, (len(asked.steps), options.cells(name)))
        return recipe

    numbers = np.unique(homes).tolist()
    recipes = dict(zip(numbers, in_parallel(read, numbers), strict=True))
    return merge_recipes(recipes, homes, [f"shard {shard}" for shard in dataset.ring.shards])


def _from_shard(
    dataset: ShardedDataset,
    number: int,
    request: Batches,
    fetch: Callable[[Batches], Recipe | None],
) -> Recipe | None:
    """One shard's sequences, with the dataset's step ids, and zeros for fields that it lacks."""
    names = request.options.fields
    recipe, lacking = asking_for(
        names or [],
        functools.partial(all_fields, dataset),
        lambda some: fetch(request.with_fields(some) if names else request),
    )
    if recipe:
        _add_zeros(recipe, lacking, request.options)
        if STEP_ID in recipe.arrays:
            recipe.arrays[STEP_ID] = dataset.ring.global_ids(recipe.arrays[STEP_ID], number)
    return recipe


def _add_zeros(recipe: Recipe, fields: dict[str, Field], options: SampleOptions) -> None:
    size = len(recipe.arrays["is_first"])
    for name, field in fields.items():
        shape = (size, length := options.cells(name), *field.shape)
        if field.storage == "chunks":
            copies = np.tile([ZEROS, 0, length], (size, 1))
            recipe.gathers[name] = Gather(field.dtype, shape, copies, {})
        else:
            recipe.arrays[name] = field.zeros(size, length)
