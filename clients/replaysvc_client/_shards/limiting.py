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
import time

from replaysvc_client._shards.dataset import ShardedDataset
from replaysvc_client._shards.merging import merge_limiter, unstarted_credit
from replaysvc_client._shards.seating import Seating
from replaysvc_core.errors import SampleTimeout
from replaysvc_core.info import LimiterPart
from replaysvc_core.requests import CallLimiter, Pay
from replaysvc_core.sampling.planner import not_ready

# A learner asks for the shards' leads this often, times their number, or when it finds no credit.
_FRESH_SECONDS = 1 / 16


class ShardLimiters:
    """The limiters of a dataset's shards, as they last reported themselves, by number."""

    def __init__(self, dataset: ShardedDataset) -> None:
        self._dataset = dataset
        self._parts: dict[int, LimiterPart] = {}
        self._due = 0.0

    def start_if_due(self, seating: Seating, seconds: float | None = None) -> int:
        """Start those that have not started, or return how many steps `min_steps` still lacks."""
        parts = list((found := self._call(seating, None, seconds)).values())
        if not parts:
            return 0
        lacking = parts[0]["min_steps"] - sum(part["total_steps"] for part in parts)
        if lacking > 0 and not any(part["started"] for part in parts):
            return lacking
        # The steps that earn are shared out by where they were written.
        earning, early = unstarted_credit(parts), sum(part["early_steps"] for part in parts)
        calls: dict[int, CallLimiter] = {}
        for number, part in found.items():
            if not part["started"]:
                earned = earning * part["early_steps"] // early if early else 0
                earning, early = earning - earned, early - part["early_steps"]
                calls[number] = CallLimiter(start=part["early_steps"] - earned)
        self._call(seating, calls, seconds)
        return 0

    def starve(self, seating: Seating, seconds: float | None) -> None:
        """While a learner lacks data, whatever it is owed, no shard may hold writers back."""
        self._call(
            seating, dict.fromkeys(range(len(seating.shards)), CallLimiter(starved=True)), seconds
        )
        self._due = 0.0

    def pay(self, seating: Seating, request: Pay, seconds: float | None) -> int:
        if time.monotonic() < self._due and (paid := self._charge(seating, request, seconds)):
            return paid
        lacking, parts, name = self.start_if_due(seating, seconds), self._parts, self._dataset.name
        if not (whole := merge_limiter(list(parts.values()))):
            return request.batches
        if lacking:
            least = whole["min_steps"]
            raise not_ready(
                f"dataset {name!r} has had {least - lacking} steps, and its limiter's min_steps is "
                f"{least}"
            )
        self._call(
            seating, {n: CallLimiter(starved=False) for n in parts if parts[n]["starved"]}, seconds
        )
        self._due = time.monotonic() + _FRESH_SECONDS * len(seating.shards)
        if paid := self._charge(seating, request, seconds):
            return paid
        raise not_ready(
            f"dataset {name!r} is limited to {whole['ratio']:g} sampled rows a step, and learners "
            f"are {math.ceil(-whole['lead'])} rows ahead (tolerance {whole['tolerance']}): "
            "more steps must be written"
        )

    def _charge(self, seating: Seating, request: Pay, seconds: float | None) -> int:
        """On the shard that has the most credit. 0 if none has any."""
        for number, part in sorted(self._parts.items(), key=lambda pair: -pair[1]["lead"]):
            if part["lead"] > -part["tolerance"] / part["shards"]:
                # Another learner may have been quicker.
                with contextlib.suppress(SampleTimeout):
                    for paid in self._dataset.each(
                        seating, request, seconds, numbers=[number]
                    ).values():
                        part["lead"] -= paid * request.rows
                        return paid
        return 0

    def _call(
        self, seating: Seating, calls: dict[int, CallLimiter] | None, seconds: float | None
    ) -> dict[int, LimiterPart]:
        """Without `calls`, it only asks all of them."""
        request = CallLimiter() if calls is None else calls.__getitem__
        replies = self._dataset.each(seating, request, seconds, numbers=calls)
        known = {} if calls is None else self._parts
        self._parts = known | {number: part for number, part in replies.items() if part}
        return self._parts
