"""What a sample asks for."""

from __future__ import annotations

import dataclasses
import secrets
from typing import Any

from ._checks import brief, check_count, check_field_list
from .errors import InvalidInput

MODES = ("stitch", "within", "pad")


@dataclasses.dataclass(frozen=True)
class SampleOptions:
    batch_size: int
    length: int
    seed: int
    mode: str
    fields: list[str] | None
    min_steps: int
    limited: bool


def sample_options(
    batch_size: Any,
    length: Any,
    seed: Any = None,
    mode: Any = "stitch",
    fields: Any = None,
    min_steps: Any = 1,
    limited: Any = True,
) -> SampleOptions:
    """Checked options, with a fresh seed if none is given."""
    if mode not in MODES:
        raise InvalidInput(f"mode must be one of {MODES}, got {brief(mode)}")
    return SampleOptions(
        check_count(batch_size, "batch_size", 1),
        check_count(length, "length", 1),
        secrets.randbits(53) if seed is None else check_count(seed, "seed", 0, 2**64 - 1),
        mode,
        check_field_list(fields),
        check_count(min_steps, "min_steps"),
        bool(limited),
    )


def check_index(index: Any) -> int:
    return check_count(index, "index", 0, 2**62)
