"""The replay-ratio limiter: how many rows may be sampled for each step written."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from replaysvc_core.checks import brief, check_count, is_number
from replaysvc_core.errors import InvalidInput
from replaysvc_core.info import LIMITER_SETTINGS


@dataclasses.dataclass
class Limiter:
    """The counts that tie rows sampled to steps written.

    Samples go ahead while `lead > -tolerance`, and paced writers while `lead <= tolerance`.

    One of the two always holds, so the two sides never wait for each other.
    """

    ratio: float
    tolerance: int = 16_384
    min_steps: int = 0
    # Rows that learners are owed. Negative when they are ahead.
    lead: float = 0.0
    sampled_rows: int = 0
    written_steps: int = 0

    def settings(self) -> dict[str, Any]:
        return {"ratio": self.ratio, "tolerance": self.tolerance, "min_steps": self.min_steps}

    @property
    def band(self) -> float:
        """How far the lead may stray either way."""
        return self.tolerance

    def wrote(self, steps: int, total_steps: int) -> None:
        """Steps up to the minimum size earn nothing, or learners would start with a burst."""
        earning = max(0, min(steps, total_steps - self.min_steps))
        self.written_steps += earning
        self.lead += earning * self.ratio

    def sampled(self, rows: int) -> None:
        self.sampled_rows += rows
        self.lead -= rows

    def affordable(self, rows: int, total_steps: int) -> int:
        """How many batches of this many rows may go now. Any credit at all admits one."""
        if total_steps < self.min_steps:
            return 0
        # Rounded up by floor division, since true division can turn a tiny credit into zero.
        return max(0, -int(-(self.lead + self.band) // rows))

    def waiting_for(self, total_steps: int) -> str:
        if total_steps < self.min_steps:
            return f"has had {total_steps} steps, and its limiter's min_steps is {self.min_steps}"
        steps = math.floor(-(self.lead + self.tolerance) / self.ratio) + 1
        return (
            f"is limited to {self.ratio:g} sampled rows a step, and learners are {-self.lead:.0f} "
            f"rows ahead (tolerance {self.tolerance}): {steps} more steps must be written"
        )

    def allowance(self, total_steps: int) -> int:
        """How many steps paced writers may add now."""
        return max(0, self.min_steps - total_steps) + self._room()

    def _room(self) -> int:
        steps = math.floor((self.band - self.lead) / self.ratio) + 1
        if self.lead + self.band <= 0:
            return max(1, steps)
        return 0 if self.lead >= self.band else steps


@dataclasses.dataclass
class ShardLimiter(Limiter):
    """One shard's part of a limiter: the whole dataset's settings, and counts of its own.

    Its lead stays within an equal share of the tolerance. It cannot tell when all shards together
    have had `min_steps`, so it keeps its steps aside until a client starts it.
    """

    shards: int = 1
    started: bool = False
    early_steps: int = 0

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"shards": self.shards}

    @property
    def band(self) -> float:
        return self.tolerance / self.shards

    def after_start(self, free_steps: int) -> dict[str, Any]:
        """Its state once started, if so many of its early steps earn nothing."""
        earning = max(0, self.early_steps - free_steps)
        return vars(self) | {
            "started": True,
            "early_steps": 0,
            "written_steps": self.written_steps + earning,
            "lead": self.lead + earning * self.ratio,
        }

    def wrote(self, steps: int, total_steps: int) -> None:
        if self.started:
            self.written_steps += steps
            self.lead += steps * self.ratio
        else:
            self.early_steps += steps

    def affordable(self, rows: int, total_steps: int) -> int:
        return super().affordable(rows, self.min_steps) if self.started else 0

    def waiting_for(self, total_steps: int) -> str:
        return "has no credit on this shard"

    def allowance(self, total_steps: int) -> int:
        """Before its start, that is for a writer that knows of no other shard."""
        return self._room() if self.started else max(0, self.min_steps - total_steps)


def make_limiter(state: Mapping[str, Any], earlier: Limiter | None = None) -> Limiter:
    """From stored values. A change of its settings keeps what `earlier` has counted so far."""
    merged = (vars(earlier) if earlier else {}) | dict(state)
    if "shards" not in merged:
        return Limiter(**merged)
    limiter = ShardLimiter(**merged)
    if earlier and limiter.min_steps > earlier.min_steps:
        limiter.started = False
    return limiter


def check_limiter(given: Any, current: Limiter | None) -> dict[str, Any] | None:
    """The limiter's settings after a change that may name only some. False turns it off."""
    if given is False:
        return None
    keys = LIMITER_SETTINGS
    if not isinstance(given, Mapping) or not set(given) <= {*keys, "shards"}:
        raise InvalidInput(
            f"limiter must be False or a dict with any of {keys}, got {brief(given)}"
        )
    merged = current.settings() if current else {}
    merged |= {key: value for key, value in given.items() if value is not None}
    ratio = merged.pop("ratio", None)
    if not (is_number(ratio) and 1e-6 <= ratio <= 1e9):
        raise InvalidInput(f"the limiter's ratio must be from 1e-6 to 1e9, got {brief(ratio)}")
    counts = {
        key: check_count(value, f"the limiter's {key}", int(key == "shards"))
        for key, value in merged.items()
    }
    return make_limiter(counts | {"ratio": float(ratio)}).settings()
