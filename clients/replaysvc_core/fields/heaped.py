"""Arrays that lie in a heap: those that differ in length, and those that an episode's rows share.

A packed value is the array itself, and rows that share one have the same object.
"""

import dataclasses
import functools
import math

import numpy as np

from replaysvc_core.arrays import Array, Columns
from replaysvc_core.checks import brief
from replaysvc_core.codecs import DEFAULT_CODEC
from replaysvc_core.errors import SchemaError
from replaysvc_core.fields.field import BFLOAT16, SPANS, Field, Heap, Kind, describe, register
from replaysvc_core.fields.names import SIZE
from replaysvc_core.fields.numbers import wrong_type
from replaysvc_core.fields.ragged import padded, sizes_of
from replaysvc_core.strings import TEXT, is_arrays, mapped, objects

_CODECS = (DEFAULT_CODEC, BFLOAT16)


class Heaped(Kind):
    """Each array is a column of the field's `_element`, whose kind checks and stores it."""

    noun = "arrays of any length or of a whole episode"
    rank = 3
    is_packed = takes_classes = True

    def claims(self, field: Field) -> bool:
        if field.is_ragged or field.per != "episode" or field.dtype == TEXT:
            return field.is_ragged
        # A smaller value takes less in every row than its span would.
        size = field.dtype.itemsize * math.prod(field.shape)
        return size > SPANS.row_bytes or field.codec not in _CODECS

    def remark(self, field: Field) -> str:
        return _element(field).kind.remark(_element(field))

    def row_bytes(self, field: Field) -> int:
        """The longest row is not known, so one that is ragged counts as a single element."""
        return _element(field).row_bytes * (field.shape[0] or 1) if field.shape else 0

    def packed_bytes(self, field: Field) -> int:
        return SPANS.row_bytes

    def declare(self, name: str, field: Field) -> Field:
        if field.dtype == TEXT or field.codec not in _CODECS or isinstance(field.classes, tuple):
            raise SchemaError(
                f"field {brief(name)}: {self.noun} hold numbers with no codec, and with one number "
                "of classes if any"
            )
        return super().declare(name, field)

    def conform(self, name: str, field: Field, column: Array) -> Array:
        if not is_arrays(column):
            if column.dtype.hasobject or column.ndim < 2:
                raise wrong_type(name, field, column)
            column = objects(column)
        element, nothing = _element(field), self.packed_zeros(field)[0]

        def checked(value: Array) -> Array:
            if field.is_ragged and not len(value):
                return np.asarray(nothing)
            if value.shape[1:] != element.shape or field.shape[0] not in (None, len(value)):
                wanted, given = (
                    describe(field.dtype, field.shape),
                    describe(value.dtype, value.shape),
                )
                raise SchemaError(
                    f"field {brief(name)} has the wrong shape: expected {wanted}, got {given}"
                )
            return element.kind.conform(name, element, value)

        return mapped(checked, column)

    def takes_all_like(self, field: Field, column: Array) -> bool:
        element = _element(field)
        return (
            is_arrays(column)
            and field.is_ragged
            and element.kind.takes_all_like(element, column[0])
        )

    def packed_zeros(self, field: Field) -> Array:
        return objects([field.zeros()])

    def all_zeros(self, field: Field, packed: Array) -> bool:
        return not any(len(value) if field.is_ragged else value.any() for value in packed)

    def stored(self, field: Field) -> Field:
        return SPANS

    def store(self, field: Field, packed: Array) -> Array:
        element = _element(field)
        return mapped(lambda value: element.kind.store(element, value).tobytes(), packed)

    def gather(self, field: Field, stored: Array, heap: Heap) -> Array:
        element = _element(field)

        def decode(data: memoryview) -> Array:
            values = np.frombuffer(data, element.stored.dtype).reshape(-1, *element.shape)
            return element.kind.widen(element, values) if data else field.zeros()

        return heap(stored, decode)

    def unpack(self, field: Field, packed: Array) -> Array:
        return padded("", packed) if len(packed) else field.zeros(0)

    def present(self, name: str, field: Field, packed: Array, width: int | None) -> Columns:
        values = field.zeros(0) if not len(packed) else packed
        if not field.is_ragged:
            return {name: values}
        return {
            name: padded(name, packed, width) if width else values,
            SIZE + name: sizes_of(packed),
        }

    def zeros(self, field: Field, shape: tuple[int, ...]) -> Array:
        return np.zeros([size or 0 for size in shape], field.dtype)


@functools.lru_cache(4096)
def _element(field: Field) -> Field:
    """The type of what lies along a value's first axis."""
    return dataclasses.replace(field, shape=field.shape[1:], per="row")


register(Heaped())
