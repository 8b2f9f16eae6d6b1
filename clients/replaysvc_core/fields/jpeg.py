"""JPEG fields: pictures that are encoded once, on their way in, and only copied from then on."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from replaysvc_core import pictures
from replaysvc_core.arrays import Array
from replaysvc_core.checks import brief
from replaysvc_core.codecs import CODECS, BadChunk, Codec
from replaysvc_core.errors import SchemaError
from replaysvc_core.fields.field import Field, Kind, describe, register
from replaysvc_core.fields.numbers import conform_numbers, wrong_type
from replaysvc_core.messages import Buffer, Json
from replaysvc_core.strings import is_bytes, objects

JPEG = "jpeg"
_DEFAULT_QUALITY = 90
_LIKELY_RATIO = 10


class Jpeg(Kind):
    """Fields whose codec is "jpeg". A writer gives pixels, or the bytes of files."""

    noun = "JPEG"
    codec, dtype = JPEG, "uint8"
    is_exact, is_packed, infers_shape = False, True, True
    decode_smaller = staticmethod(pictures.decode_smaller)

    def remark(self, field: Field) -> str:
        return f"JPEG {field.quality}"

    def packed_bytes(self, field: Field) -> int:
        return field.row_bytes // _LIKELY_RATIO + 1

    def declare(self, name: str, field: Field) -> Field:
        if not pictures.is_picture(field.dtype, field.shape or (1, 1)):
            raise SchemaError(
                f"field {brief(name)}: JPEG holds uint8 pictures shaped [height, width], "
                "[height, width, 1] or [height, width, 3], not "
                f"{describe(field.dtype, field.shape)}. The default codec keeps every bit of any "
                "type"
            )
        super().declare(name, dataclasses.replace(field, quality=None))
        return dataclasses.replace(field, quality=field.quality or _DEFAULT_QUALITY)

    def shape_of(self, name: str, column: Array) -> tuple[int, ...]:
        if is_bytes(column):
            shape = _file_shape(name, column[0])
            return shape[:2] if shape[2] == 1 else shape
        if column.ndim == 1:
            raise SchemaError(f"field {brief(name)} needs a picture, got {brief(column[0])}")
        return column.shape[1:]

    def conform(self, name: str, field: Field, column: Array) -> Array:
        if not is_bytes(column):
            return conform_numbers(name, field, column)
        if column.ndim > 1:
            raise wrong_type(name, field, column)
        for file in column:
            if (shape := _file_shape(name, file)) != (*field.shape, 1)[:3]:
                raise SchemaError(
                    f"field {brief(name)} has the wrong shape: expected {list(field.shape)} per "
                    f"row, got a JPEG file of {list(shape)}"
                )
        return column

    def verify(
        self, name: str, field: Field, packed: Array, reserve: Callable[[int], None]
    ) -> None:
        for file in set(packed.flat):
            reserve(math.prod(_file_shape(name, file)))
            try:
                pictures.verify(file)
            except ValueError as error:
                raise _bad_file(name, error) from None

    def can_pack(self, column: Array) -> bool:
        return pictures.is_picture(column.dtype, column.shape[1:])

    def pack(self, field: Field, column: Array) -> Array:
        return pictures.encode_pictures(column, field.quality or _DEFAULT_QUALITY)

    def packed_zeros(self, field: Field) -> Array:
        return objects([pictures.black(field.shape or (1, 1))])

    def is_chunked(self, field: Field) -> bool:
        return True


class JpegChunks(Codec):
    """Each chunk is one row's JPEG file."""

    keeps_files = True

    def compress(self, rows: Array, *, sealed: bool) -> bytes:
        (file,) = rows
        return bytes(file)

    def decompress(self, data: memoryview, out: Buffer) -> None:
        try:
            pictures.decode_picture(data, out)
        except ValueError as error:
            raise BadChunk(f"a picture cannot be decoded: {error}") from None

    def decoded_size(self, chunk: Buffer) -> int:
        return math.prod(pictures.header_shape(chunk))

    def zarr_metadata(self, dtype: np.dtype[Any]) -> Json:
        return {"name": "imagecodecs_jpeg", "configuration": {}}


def _file_shape(name: str, file: bytes) -> tuple[int, ...]:
    try:
        return pictures.whole_shape(file)
    except ValueError as error:
        raise _bad_file(name, error) from None


def _bad_file(name: str, error: ValueError) -> SchemaError:
    return SchemaError(f"field {brief(name)} cannot take these bytes: {error}")


CODECS[JPEG] = JpegChunks()
register(Jpeg())
