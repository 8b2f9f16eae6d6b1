"""Which rows some batches had, as the viewer shows them."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from replaysvc_core.arrays import Array, Columns
from replaysvc_core.errors import InvalidInput
from replaysvc_core.ranges import spread
from replaysvc_core.requests import BatchRequest, DrawBatches, NoteUse
from replaysvc_core.sampling.cells import Cells
from replaysvc_core.sampling.plan import Plan
from replaysvc_core.sampling.planner import Planned
from replaysvc_core.update import NO_STEP, ROW_MASK

# The viewer shows no larger batch.
MAX_SHOWN_CELLS = 1 << 18


class Drawn(NamedTuple):
    """The rows of one reply's batches, by step ids, which outlast the episodes' slots."""

    # Windows that were read by their step ids stand as batch 0 of a draw with their options.
    request: DrawBatches
    is_read: bool
    # Its `episode` holds the step id of each episode's row 0.
    plan: Plan
    # Shaped [sequences, cells].
    is_first: Array
    # Those with an entry for each sequence.
    arrays: Columns

    @classmethod
    def of(cls, request: BatchRequest, planned: Planned, cells: Cells) -> Drawn:
        shown = request if isinstance(request, DrawBatches) else DrawBatches(request.options)
        plan = Plan(cells.origins, *planned.plan[1:])
        # Copies, since a learner may write to its batch.
        arrays = {name: array.copy() for name, array in planned.arrays.items()}
        return cls(shown, shown is not request, plan, cells.is_first.copy(), arrays)

    @classmethod
    def of_note(cls, note: NoteUse) -> Drawn:
        """The reverse of `batch`, for one that a learner has planned for itself."""
        options, arrays = note.options, dict(note.batch or {})
        steps, is_first, numbers = (
            arrays.pop(n, np.zeros(0)) for n in ("steps", "is_first", "number")
        )
        if (
            [a.dtype.name for a in (steps, is_first, numbers)] != ["int64", "bool", "int64"]
            or not 0 < steps.size <= MAX_SHOWN_CELLS
            or {steps.shape, is_first.shape} != {(numbers.size, options.width)}
            or {array.shape for array in (numbers, *arrays.values())} != {(numbers.size,)}
            or not arrays.keys() <= {"sample/weight", "sample/online"}
        ):
            raise InvalidInput("these arrays do not describe a batch")
        (cells,) = (steps.ravel() != NO_STEP).nonzero()
        held = steps.ravel()[cells]
        plan = Plan(held & ~ROW_MASK, held & ROW_MASK, np.ones_like(cells), cells)
        only = (numbers % options.batch_size).tolist()
        request = DrawBatches(options, note.used, only=only, stream=note.stream)
        return cls(request, False, plan, is_first, arrays)

    @property
    def last(self) -> int:
        """The index of its last batch."""
        request = self.request
        last = len(self.is_first) - 1 if request.only is None else max(request.only)
        return request.index + last // request.options.batch_size

    def batch(self, index: int) -> Columns:
        """Each cell's `steps` and `is_first`, and each sequence's `number` and other arrays."""
        request, size, plan = self.request, self.request.options.batch_size, self.plan
        steps = np.full(self.is_first.shape, NO_STEP)
        steps.ravel()[spread(plan.cell, plan.rows)] = spread(plan.episode + plan.row, plan.rows)
        numbers = np.arange(len(steps)) if request.only is None else np.array(request.only)
        in_batch = numbers // size == index - request.index
        arrays = {"steps": steps, "is_first": self.is_first, "number": numbers % size}
        return {name: array[in_batch] for name, array in (arrays | self.arrays).items()}
