"""Gymnasium's spaces as fields, and their values as parts of rows."""

from __future__ import annotations

import collections
import dataclasses
import functools
import operator
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from replaysvc_client._dataset import Dataset, channel_of
from replaysvc_core.arrays import DTYPES, Array, Columns, convert, to_array
from replaysvc_core.checks import brief
from replaysvc_core.errors import Conflict, InvalidInput, SchemaError
from replaysvc_core.fields import Field, describe, field_to_json
from replaysvc_core.fields.names import SCALARS, guess_role
from replaysvc_core.requests import Configure, schema_or_empty
from replaysvc_core.schema import narrowed
from replaysvc_core.strings import TEXT, objects, to_values

_MIN_IMAGE_SIDE = 8


@dataclasses.dataclass(frozen=True)
class Leaf:
    """One array inside a space, found in the space's values by the keys in `path`."""

    name: str
    path: tuple[Hashable, ...]
    field: Field
    # Classes count from zero, wherever a discrete space starts.
    start: Array | None = None

    # In a Sequence: the keys within its elements, and whether those come stacked.
    inner: tuple[Hashable, ...] = ()
    is_stacked: bool = True

    def find(self, value: Any, *, batched: bool = False) -> Array:
        try:
            value = _follow(value, self.path)
            if self.field.is_ragged:
                return objects([*map(self._elements, value)]) if batched else self._elements(value)
        except (LookupError, TypeError):
            raise SchemaError(f"field {brief(self.name)} is missing from {brief(value)}") from None
        return to_values(self.name, value)[0]

    def _elements(self, sequence: Any) -> Array:
        inner = self.inner
        parts = (
            _follow(sequence, inner) if self.is_stacked else [_follow(e, inner) for e in sequence]
        )
        return to_array(self.name, parts)[0]

    def copy(self, array: Array, *, batched: bool = False) -> Array:
        """One environment's value as it is stored, or a batch of them, in memory of its own."""
        dtype, shape = self.field.dtype, self.field.shape
        if self.field.is_ragged:
            rows = [
                a - self.start if self.start is not None and len(a) else a.copy()
                for a in (array if batched else [array])
            ]
            column = self.field.kind.conform(self.name, self.field, objects(rows))
            return column if batched else np.asarray(column[0])
        batch, given = array.shape[:batched], array.shape[batched:]
        if given != shape and [n for n in given if n != 1] != [n for n in shape if n != 1]:
            raise SchemaError(
                f"field {brief(self.name)} does not fit its space: expected "
                f"{describe(dtype, shape)}, got {describe(array.dtype, given)}"
            )
        array = array.reshape(batch + shape)
        if not self.field.kind.is_numeric or array.dtype.hasobject:
            # The writer checks that the two agree.
            return array.copy()
        if self.start is not None:
            array = np.asarray(convert(self.name, array, DTYPES["int64"]) - self.start)
        return convert(self.name, array, dtype).copy()


def observation_leaves(space: Space[Any]) -> list[Leaf]:
    name = "" if isinstance(space, spaces.Dict) else "image" if _is_image(space) else "obs"
    return list(space_leaves(space, name, "observation"))


def action_leaves(space: Space[Any]) -> list[Leaf]:
    return list(space_leaves(space, "action", "action"))


def read(leaves: Sequence[Leaf], value: Any) -> Columns:
    """A copy of one environment's observation or action."""
    return {leaf.name: leaf.copy(leaf.find(value)) for leaf in leaves}


def read_batch(leaves: Sequence[Leaf], value: Any, wanted: Array) -> Columns:
    """A copy for all environments. Only the values of the `wanted` ones need make sense."""
    columns = {}
    for leaf in leaves:
        column = leaf.find(value, batched=True)
        if column.shape[:1] != wanted.shape:
            raise SchemaError(
                f"field {brief(leaf.name)} needs one entry for each of the {len(wanted)} "
                f"environments, got shape {list(column.shape)}"
            )
        if wanted.all():
            columns[leaf.name] = leaf.copy(column, batched=True)
        else:
            columns[leaf.name] = leaf.field.kind.packed_zeros(leaf.field).repeat(len(wanted), 0)
            if wanted.any():
                columns[leaf.name][wanted] = leaf.copy(column[wanted], batched=True)
    return columns


def declare(data: Dataset, leaves: Sequence[Leaf]) -> None:
    """Give the dataset these fields. What it has already, or was declared with, stays."""
    names = collections.Counter([*SCALARS, *(leaf.name for leaf in leaves)])
    if clashes := [name for name, count in names.items() if count > 1]:
        raise InvalidInput(
            f"cannot record the keys {clashes}: other fields have those names. Rename or drop "
            "them in a wrapper, such as gymnasium.wrappers.FilterObservation"
        )
    schema = schema_or_empty(channel_of(data))
    fields = {}
    for leaf in leaves:
        new, old = leaf.field, schema.fields.get(leaf.name)
        if old is not None and old.lacks_shape:
            old = dataclasses.replace(old, shape=new.shape)
        if old is None or old.shape != new.shape or _kind(old) != _kind(new):
            # If the dataset holds rows of another type, the store refuses this and says why.
            new = dataclasses.replace(new, dtype=narrowed(new.dtype, schema.precision))
        elif old.classes is None:
            new = dataclasses.replace(old, classes=new.classes)
        elif new.classes is None or np.all(np.less_equal(new.classes, old.classes)):
            new = old
        else:
            raise Conflict(
                f"field {brief(leaf.name)} of dataset {data.name!r} has {old.classes} classes, "
                f"and this environment needs {new.classes}: use another dataset"
            )
        fields[leaf.name] = field_to_json(new) | schema.awaited.get(leaf.name, {})
    channel_of(data).send(Configure({"fields": fields}))


def space_leaves(
    space: Space[Any], name: str, role: str, path: tuple[Hashable, ...] = (), strict: bool = True
) -> Iterator[Leaf]:
    """The arrays and texts in a space. Graphs, and sequences within sequences, are refused.

    Unless it is `strict`, those, all sequences and the texts are left out.
    """
    if isinstance(space, (spaces.Dict, spaces.Tuple)):
        parts = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
        for key, part in parts:
            inner = f"{name}/{key}" if name else str(key)
            yield from space_leaves(part, inner, role, (*path, key), strict)
        return
    if isinstance(space, spaces.Sequence) and strict:
        for leaf in space_leaves(space.feature_space, name, role):
            if leaf.field.is_ragged or not leaf.field.kind.is_numeric:
                raise InvalidInput(f"cannot record {name!r}, a Sequence of sequences or of text")
            count = None if isinstance(leaf.field.classes, tuple) else leaf.field.classes
            field = dataclasses.replace(leaf.field, shape=(None, *leaf.field.shape), classes=count)
            yield Leaf(leaf.name, path, field, leaf.start, leaf.path, space.stack)
        return
    classes: int | tuple[int, ...] | None = None
    if isinstance(space, spaces.Discrete):
        classes = int(space.n)
    elif isinstance(space, spaces.MultiDiscrete):
        classes = tuple(space.nvec.ravel().tolist())
    elif isinstance(space, spaces.MultiBinary):
        classes = 2
    elif not (isinstance(space, spaces.Box) or (strict and space.dtype == TEXT)):
        if not strict:
            return
        raise InvalidInput(
            f"cannot record {name!r}, whose space is {space}: expected Box, Discrete, "
            "MultiDiscrete, MultiBinary or Text, or a Dict, Tuple or Sequence of those"
        )
    if role == "observation" and guess_role(name) == "log":
        role = "log"
    start = np.asarray(getattr(space, "start", 0), np.int64)
    field = Field(np.dtype(space.dtype), tuple(space.shape or ()), role, role == "log", classes)
    yield Leaf(name, path, field, start if start.any() else None)


def _follow(value: Any, keys: tuple[Hashable, ...]) -> Any:
    return functools.reduce(operator.getitem, keys, value)


def _is_image(space: Space[Any]) -> bool:
    if not isinstance(space, spaces.Box) or space.dtype != np.uint8 or len(space.shape) < 2:
        return False
    coloured = len(space.shape) == 3 and space.shape[-1] == 3
    return coloured or sum(side >= _MIN_IMAGE_SIDE for side in space.shape) >= 2


def _kind(field: Field) -> str:
    return field.dtype.kind.replace("u", "i")
