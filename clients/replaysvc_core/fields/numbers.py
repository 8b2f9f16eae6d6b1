"""The plain kind of field: arrays of one dtype and shape, which are stored as they come."""

import numpy as np

from replaysvc_core.arrays import Array, convert
from replaysvc_core.checks import brief
from replaysvc_core.errors import SchemaError
from replaysvc_core.fields.field import Field, Kind, describe, register
from replaysvc_core.fields.names import SCALARS
from replaysvc_core.fields.ragged import padded, sizes_of
from replaysvc_core.strings import is_arrays, is_bytes


class Numbers(Kind):
    """Any field that no other kind claims."""

    noun, rank = "numbers", 0
    is_plain = is_fixed = takes_classes = True

    def claims(self, field: Field) -> bool:
        return True

    def conform(self, name: str, field: Field, column: Array) -> Array:
        if name in SCALARS and column.shape[1:] == (1,) and not field.shape:
            column = column[:, 0]
        return conform_numbers(name, field, column)


def conform_numbers(name: str, field: Field, column: Array) -> Array:
    """The column in the field's dtype, if it has the field's shape and keeps to its classes."""
    if is_arrays(column):
        if np.ptp(sizes_of(column)):
            raise not_rectangular(name)
        column = padded(name, column)
    if column.dtype.hasobject:
        raise wrong_type(name, field, column)
    if column.shape[1:] != field.shape:
        hint = f"; pass a {field.kind.noun} file as bytes" * (
            field.kind.is_packed and column.ndim == 2
        )
        raise SchemaError(
            f"field {brief(name)} has the wrong shape: expected "
            f"{describe(field.dtype, field.shape)} per row, got "
            f"{describe(column.dtype, column.shape[1:])}{hint}"
        )
    column = convert(name, column, field.dtype)
    if field.classes is not None and field.dtype.kind in "iu":
        limit = np.asarray(field.classes)
        if limit.shape in ((), field.shape) and (outside := (column < 0) | (column >= limit)).any():
            raise SchemaError(
                f"field {brief(name)} has {field.classes} classes, counted from 0, "
                f"got {column[outside].flat[0]}"
            )
    return column


def wrong_type(name: str, field: Field, column: Array) -> SchemaError:
    if is_bytes(column) and not field.kind.is_packed:
        return unexpected_bytes(name)
    return SchemaError(
        f"field {brief(name)} must hold {describe(field.dtype, field.shape)} in each row, got "
        f"{brief(column[:1].tolist()[0])}"
    )


def not_rectangular(name: str) -> SchemaError:
    return SchemaError(
        f"field {brief(name)} is not a rectangular array: if its rows differ in length, declare it "
        "with a shape such as [None, 3]"
    )


def unexpected_bytes(name: str) -> SchemaError:
    return SchemaError(
        f"field {brief(name)} was given bytes: declare it with codec='jpeg' if they are JPEG "
        "files, or decode them if they are text"
    )


register(Numbers())
