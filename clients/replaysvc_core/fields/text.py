"""Text fields: one string in each row. A heap holds each distinct string once."""

import numpy as np

from replaysvc_core.arrays import Array
from replaysvc_core.checks import brief
from replaysvc_core.codecs import DEFAULT_CODEC
from replaysvc_core.errors import SchemaError
from replaysvc_core.fields.field import SPANS, Field, Heap, Kind, describe, register
from replaysvc_core.fields.numbers import wrong_type
from replaysvc_core.strings import TEXT, as_text, is_text


class Text(Kind):
    """Fields whose dtype is `str`. Their arrays hold objects."""

    noun, rank = "text", 2
    is_numeric = False

    def claims(self, field: Field) -> bool:
        return field.dtype == TEXT

    def row_bytes(self, field: Field) -> int:
        return SPANS.row_bytes

    def declare(self, name: str, field: Field) -> Field:
        field = super().declare(name, field)
        if field.shape or field.codec != DEFAULT_CODEC:
            raise SchemaError(
                f"field {brief(name)}: text is one string in each row, with no codec; got "
                f"{describe(field.dtype, field.shape)}"
            )
        return field

    def conform(self, name: str, field: Field, column: Array) -> Array:
        if column.ndim > 1 or not is_text(column):
            raise wrong_type(name, field, column)
        return column

    def takes_all_like(self, field: Field, column: Array) -> bool:
        return is_text(column)

    def stored(self, field: Field) -> Field:
        return SPANS

    def gather(self, field: Field, stored: Array, heap: Heap) -> Array:
        return heap(stored, as_text)

    def zeros(self, field: Field, shape: tuple[int, ...]) -> Array:
        return np.full(shape, "", object)


register(Text())
