"""An update: new priorities, or new values of mutable fields, for steps that are stored."""

from __future__ import annotations

import dataclasses
from typing import Any, TypedDict

import numpy as np

from replaysvc_core.arrays import DTYPES, Array, BufferPool, Columns, convert, flatten, to_array
from replaysvc_core.checks import brief
from replaysvc_core.errors import InvalidInput, SchemaError
from replaysvc_core.schema import Schema

# A step's id is its episode's serial and, in these low bits, its row number.
ROW_BITS = 32
ROW_MASK = (1 << ROW_BITS) - 1
MAX_SERIALS = 1 << (63 - ROW_BITS)
# The id of a cell that holds no row.
NO_STEP = -1
_POOL = BufferPool()


@dataclasses.dataclass
class Update:
    """New priorities, or values of mutable fields, for some step ids.

    Every array has one entry for each step.
    """

    step_id: Array
    priority: Array | None
    fields: Columns

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays.values())

    def take(self, which: Array) -> Update:
        """A copy of the entries that these numbers, or this mask, pick."""
        which = np.arange(len(self.step_id))[which]
        priority = None if self.priority is None else self.priority[which]
        fields = {
            name: values.take(
                which, 0, _POOL.empty((len(which), *values.shape[1:]), values.dtype), "clip"
            )
            for name, values in self.fields.items()
        }
        return Update(self.step_id[which], priority, fields)

    def conformed(self, schema: Schema) -> Update:
        return Update(self.step_id, self.priority, schema.conform_mutable(self.fields))

    def last_of_each(self) -> Update:
        """Without the entries that a later one for the same step overrides."""
        last = np.unique(self.step_id[::-1], return_index=True)[1]
        if len(last) == len(self.step_id):
            return self
        return self.take(np.sort(len(self.step_id) - 1 - last))

    @property
    def arrays(self) -> Columns:
        """As the route `/update` takes them in a safetensors file."""
        arrays = {f"fields/{name}": values for name, values in self.fields.items()}
        if self.priority is not None:
            arrays["priority"] = self.priority
        return arrays | {"step_id": self.step_id}


class UpdateReply(TypedDict):
    """How many steps an update changed, and how many it passed over because they are erased."""

    updated: int
    skipped: int


def join_updates(updates: list[Update]) -> Update:
    """Updates that set the same things, in order, as one."""
    if len(updates) == 1:
        return updates[0]
    messages = [update.arrays for update in updates]
    return update_from_arrays(
        {key: np.concatenate([f[key] for f in messages]) for key in messages[0]}
    )


def update_from_arrays(arrays: Columns) -> Update:
    """The reverse of `Update.arrays`, with every check."""
    rest = dict(arrays)
    step_id, priority = rest.pop("step_id", None), rest.pop("priority", None)
    if step_id is None or not all(key.startswith("fields/") for key in rest):
        raise InvalidInput(
            "an update has the arrays step_id, and priority or fields/NAME or both; got "
            + brief(", ".join(arrays))
        )
    return make_update(step_id, priority, {k.removeprefix("fields/"): v for k, v in rest.items()})


def make_update(step_id: Any, priority: Any, fields: Any) -> Update:
    """A checked, flat update without the cells that hold no row. It may share their memory."""
    steps = check_step_ids(step_id)
    if priority is None and not fields:
        raise InvalidInput("an update needs a priority, or fields, or both")
    columns = {}
    for name, value in flatten(fields or {}).items():
        values = to_array(name, value)[0]
        if values.shape[: steps.ndim] != steps.shape:
            raise SchemaError(
                f"field {brief(name)} needs a value for each step id: expected a shape that "
                f"starts with {list(steps.shape)}, got {list(values.shape)}"
            )
        columns[name] = values.reshape(steps.size, *values.shape[steps.ndim :])
    real = steps.ravel() != NO_STEP
    priorities = None if priority is None else check_priorities(priority, steps.shape, real)
    update = Update(steps.ravel(), priorities, columns)
    return update if real.all() else update.take(real)


def check_step_ids(given: Any) -> Array:
    steps = to_array("step_id", given)[0]
    if steps.size and (steps.dtype.kind not in "iu" or steps.itemsize != 8):
        raise InvalidInput(
            f"step_id must be int64, as sample/step_id is: {steps.dtype} has lost some of its bits"
        )
    steps = convert("step_id", steps, DTYPES["int64"])
    if (steps < NO_STEP).any():
        raise InvalidInput(f"{steps.min()} is not a step id")
    return steps


def check_priorities(given: Any, shape: tuple[int, ...], real: Array | bool = True) -> Array:
    """A flat float32 copy, with a value for each id of this shape. Only the `real` ones count."""
    values = to_array("priority", given)[0]
    if values.shape == (*shape, 1):
        values = values[..., 0]
    # One for each sequence must say so, as [B, 1]: numpy would take a bare [B] for [T].
    sizes = zip(values.shape, shape, strict=False)
    if values.ndim and (values.ndim != len(shape) or any(a not in (1, b) for a, b in sizes)):
        raise InvalidInput(
            f"priority must be one number, or have step_id's shape {list(shape)} or 1 in place "
            f"of some of its sizes; got {list(values.shape)}"
        )
    values = np.broadcast_to(values, shape).ravel()
    with np.errstate(all="ignore"):
        result = values.astype(np.float32)
    bad = ~((values >= 0) & np.isfinite(result)) & real
    if bad.any():
        raise InvalidInput(
            f"a priority must be a finite float32 that is not negative, got {values[bad][0]}"
        )
    return result
