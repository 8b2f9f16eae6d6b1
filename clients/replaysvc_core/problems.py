"""What a store says of its bad episodes."""

from __future__ import annotations

import dataclasses
from typing import Literal, get_args

from replaysvc_core.arrays import Array, Columns

ProblemKind = Literal["nan", "black", "frozen", "constant", "outlier", "length"]
PROBLEM_KINDS: tuple[ProblemKind, ...] = get_args(ProblemKind)


@dataclasses.dataclass(frozen=True)
class Problem:
    """Something that looks wrong in an episode.

    Attributes:
        episode: The episode's id.
        step: The number of the row at which it shows.
        kind: "nan", "black", "frozen", "constant", "outlier" or "length".
        field: The field that has it. None for a length.
        text: What is wrong, in words.
    """

    episode: str
    step: int
    kind: ProblemKind
    field: str | None
    text: str


@dataclasses.dataclass(frozen=True)
class Problems:
    """The findings in the rows that have been read so far."""

    # For each finding: its step id, and its place in PROBLEM_KINDS.
    steps: Array
    kinds: Array
    # Those that were asked to be described.
    described: list[Problem]
    rows: int
    unread_rows: int
    # Figures of a sample of the episodes, with a row for each, from which follows what is usual.
    usual: Columns
