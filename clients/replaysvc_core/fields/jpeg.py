"""JPEG fields: pictures that are encoded once, on their way in, and only copied from then on."""

import abc
import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from replaysvc_core import pictures
from replaysvc_core.arrays import Array
from replaysvc_core.checks import brief
from replaysvc_core.codecs import CODECS, BadChunk, Files
from replaysvc_core.errors import ReplayError, SchemaError
from replaysvc_core.fields.field import Field, Kind, describe, register
from replaysvc_core.fields.numbers import conform_numbers, wrong_type
from replaysvc_core.messages import Buffer, Json
from replaysvc_core.strings import is_bytes, objects

JPEG = "jpeg"
_DEFAULT_QUALITY = 90
_LIKELY_RATIO = 10


class Pictures(Kind):
    """Pictures in a lossy codec. A writer gives pixels, or values that are packed already."""

    dtype = "uint8"
    is_exact, is_packed, infers_shape = False, True, True

    @abc.abstractmethod
    def shapes(self, packed: Array) -> Iterable[tuple[int, ...]]:
        """The heights, widths and channels of packed pictures. Raises ValueError."""

    def remark(self, field: Field) -> str:
        return f"{self.noun} {field.quality}"

    def quality_of(self, field: Field) -> int:
        return field.quality or _DEFAULT_QUALITY

    def declare(self, name: str, field: Field) -> Field:
        if not pictures.is_picture(field.dtype, field.shape or (1, 1)):
            raise SchemaError(
                f"field {brief(name)}: {self.noun} holds uint8 pictures shaped [height, width], "
                "[height, width, 1] or [height, width, 3], not "
                f"{describe(field.dtype, field.shape)}. The default codec keeps every bit of any "
                "type"
            )
        super().declare(name, dataclasses.replace(field, quality=None))
        return dataclasses.replace(field, quality=self.quality_of(field))

    def shape_of(self, name: str, column: Array) -> tuple[int, ...]:
        if is_bytes(column):
            with self.refusing(name):
                shape = next(iter(self.shapes(column.ravel())))
            return shape[:2] if shape[2] == 1 else shape
        if column.ndim == 1:
            raise SchemaError(f"field {brief(name)} needs a picture, got {brief(column[0])}")
        return column.shape[1:]

    def conform(self, name: str, field: Field, column: Array) -> Array:
        if not is_bytes(column):
            return conform_numbers(name, field, column)
        if column.ndim > 1:
            raise wrong_type(name, field, column)
        with self.refusing(name):
            others = set(self.shapes(column)) - {(*field.shape, 1)[:3]}
        if others:
            raise SchemaError(
                f"field {brief(name)} has the wrong shape: expected {list(field.shape)} per "
                f"row, got a {self.noun} file of {list(min(others))}"
            )
        return column

    def can_pack(self, column: Array) -> bool:
        return pictures.is_picture(column.dtype, column.shape[1:])

    def is_chunked(self, field: Field) -> bool:
        return True

    @contextlib.contextmanager
    def refusing(self, name: str) -> Iterator[None]:
        try:
            yield
        except ReplayError:
            raise
        except ValueError as error:
            raise SchemaError(f"field {brief(name)} cannot take these bytes: {error}") from None


class Jpeg(Pictures):
    """Fields whose codec is "jpeg". A packed value is a file."""

    noun = "JPEG"
    codec = JPEG
    decode_smaller = staticmethod(pictures.decode_smaller)

    def packed_bytes(self, field: Field) -> int:
        return field.row_bytes // _LIKELY_RATIO + 1

    def shapes(self, packed: Array) -> Iterable[tuple[int, ...]]:
        return map(pictures.whole_shape, packed)

    def verify(
        self, name: str, field: Field, packed: Array, reserve: Callable[[int], None]
    ) -> None:
        for file in set(packed.flat):
            with self.refusing(name):
                reserve(math.prod(pictures.whole_shape(file)))
                pictures.verify(file)

    def pack(self, field: Field, column: Array) -> Array:
        return pictures.encode_pictures(column, self.quality_of(field))

    def packed_zeros(self, field: Field) -> Array:
        return objects([pictures.black(field.shape or (1, 1))])


class JpegChunks(Files):
    """Each chunk is one row's JPEG file."""

    def decompress(self, data: memoryview, out: Buffer) -> None:
        try:
            pictures.decode_picture(data, out)
        except ValueError as error:
            raise BadChunk(f"a picture cannot be decoded: {error}") from None

    def decoded_size(self, chunk: Buffer) -> int:
        return math.prod(pictures.header_shape(chunk))

    def zarr_metadata(self, dtype: np.dtype[Any]) -> Json:
        return {"name": "imagecodecs_jpeg", "configuration": {}}


CODECS[JPEG] = JpegChunks()
register(Jpeg())
