"""The replay-ratio limiter on shards.

Each shard keeps a lead of its own, within its share of the tolerance. A step earns credit on the
shard that stores it, but a batch is paid for on whichever shard has the most, wherever its rows
lie. So a writer waits only for a shard on which learners can pay, and learners wait only while
every shard has room: the two sides never wait for each other.

Only `min_steps` is a matter for all shards together. The first client to see that they have had
that many steps starts their limiters, and tells each how many of its steps earn nothing.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping

from replaysvc_client._shards.dataset import ShardedDataset
from replaysvc_client._shards.merging import merge_limiter, unstarted_credit
from replaysvc_core.errors import DatasetGone, NotFound, SampleTimeout, Unreachable
from replaysvc_core.info import LimiterPart
from replaysvc_core.requests import CallLimiter
from replaysvc_core.threads import in_parallel


class ShardLimiters:
    """The limiters of a dataset's shards, as they have just reported themselves, by number."""

    def __init__(
        self,
        dataset: ShardedDataset,
        parts: Mapping[int, LimiterPart],
        retry_seconds: float | None = None,
    ) -> None:
        self._dataset, self._retry_seconds = dataset, retry_seconds
        self._parts = dict(parts)

    @classmethod
    def ask(cls, dataset: ShardedDataset) -> ShardLimiters:
        found = dataset.read(lambda reader: reader.send(CallLimiter()))[0]
        return cls(dataset, {number: part for number, part in found.items() if part})

    def start_if_due(self) -> int:
        """Start those that have not started, or return how many steps `min_steps` still lacks."""
        parts = list(self._parts.values())
        if not parts:
            return 0
        lacking = parts[0]["min_steps"] - sum(part["total_steps"] for part in parts)
        if lacking > 0 and not any(part["started"] for part in parts):
            return lacking
        # The steps that earn are shared out by where they were written.
        earning, early = unstarted_credit(parts), sum(part["early_steps"] for part in parts)
        calls: dict[int, CallLimiter] = {}
        for number, part in self._parts.items():
            if not part["started"]:
                earned = earning * part["early_steps"] // early if early else 0
                earning, early = earning - earned, early - part["early_steps"]
                calls[number] = CallLimiter(start=part["early_steps"] - earned)
        self._call(calls)
        return 0

    def set_starved(self, starved: bool) -> None:
        """While a learner lacks data, whatever it is owed, no shard may hold writers back."""
        told = [number for number, part in self._parts.items() if starved or part["starved"]]
        self._call({number: CallLimiter(starved=starved) for number in told})

    def pay(self, rows: int) -> bool:
        """Charge one shard for these rows. False if none has any credit."""
        for number, part in sorted(self._parts.items(), key=lambda pair: -pair[1]["lead"]):
            if part["lead"] > -part["tolerance"] / part["shards"]:
                # Another learner may have been quicker.
                with contextlib.suppress(SampleTimeout):
                    if self._at(number, CallLimiter(charge=rows)):
                        return True
        return False

    def waiting_for_minimum(self) -> str:
        steps = sum(part["total_steps"] for part in self._parts.values())
        least = max(part["min_steps"] for part in self._parts.values())
        return (
            f"dataset {self._dataset.name!r} has had {steps} steps, and its limiter's min_steps "
            f"is {least}"
        )

    def waiting_for_credit(self) -> str:
        whole = merge_limiter(list(self._parts.values()))
        assert whole
        return (
            f"dataset {self._dataset.name!r} is limited to {whole['ratio']:g} sampled rows a step, "
            f"and learners are {math.ceil(-whole['lead'])} rows ahead (tolerance "
            f"{whole['tolerance']}): more steps must be written"
        )

    def _call(self, calls: Mapping[int, CallLimiter]) -> None:
        def call(number: int) -> None:
            if part := self._at(number, calls[number]):
                self._parts[number] = part

        in_parallel(call, list(calls))

    def _at(self, number: int, call: CallLimiter) -> LimiterPart | None:
        """None if the shard has lost its limiter since it reported, or may be done without."""
        try:
            return self._dataset.readers[number].send(call, self._retry_seconds)
        except (NotFound, Unreachable) as error:
            lost = isinstance(error, Unreachable)
            if isinstance(error, DatasetGone) or (lost and not self._dataset.ring.allow_lost):
                raise
            return None
