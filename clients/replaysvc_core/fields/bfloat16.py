"""bfloat16 fields. numpy has no such type, so reads give float32, of which half is stored."""

import dataclasses
import math
from typing import Any

import numpy as np

from replaysvc_core.arrays import DTYPES, Array, from_bfloat16
from replaysvc_core.checks import brief
from replaysvc_core.codecs import CODECS, DEFAULT_CODEC, Codec
from replaysvc_core.errors import SchemaError
from replaysvc_core.fields.field import BFLOAT16, LARGE_ROW_BYTES, Field, Kind, register
from replaysvc_core.fields.numbers import conform_numbers
from replaysvc_core.messages import Buffer, Json

_HALF, _QUIET = np.uint32(16), np.uint32(1 << 22)


class Bfloat16(Kind):
    """Values are rounded to the nearest on their way in, as torch rounds them."""

    noun = codec = BFLOAT16
    dtype = "float32"
    is_exact, is_fixed = False, True

    def claims(self, field: Field) -> bool:
        return field.codec == BFLOAT16 and field.dtype == np.float32

    def packed_bytes(self, field: Field) -> int:
        return field.stored.row_bytes

    def conform(self, name: str, field: Field, column: Array) -> Array:
        given = np.ascontiguousarray(conform_numbers(name, field, column))
        bits = given.view(np.uint32)
        nearest = bits + np.uint32(0x7FFF) + (bits >> _HALF & np.uint32(1))
        rounded = from_bfloat16(np.where(np.isnan(given), bits | _QUIET, nearest) >> _HALF)
        lost = (
            np.isinf(rounded) & np.isfinite(given)
            if column.dtype.kind in "fO"
            else rounded != given
        )
        if lost.any():
            raise SchemaError(
                f"field {brief(name)} is bfloat16, which cannot hold {given[lost].flat[0]}; "
                "declare a dtype that can"
            )
        return rounded

    def takes_all_like(self, field: Field, column: Array) -> bool:
        return False

    def stored(self, field: Field) -> Field:
        is_large = 2 * math.prod(field.shape) >= LARGE_ROW_BYTES
        codec = BFLOAT16 if is_large else DEFAULT_CODEC
        return dataclasses.replace(field, dtype=DTYPES["uint16"], codec=codec, per="row")

    def store(self, field: Field, packed: Array) -> Array:
        return np.asarray(packed.view(np.uint32) >> _HALF, np.uint16)

    def widen(self, field: Field, stored: Array) -> Array:
        return from_bfloat16(stored)


class HighHalves(Codec):
    """The default codec's chunks of uint16, which decode to float32."""

    growth = 2
    _plain = CODECS[DEFAULT_CODEC]

    def compress(self, rows: Array, *, sealed: bool) -> bytes:
        return self._plain.compress(rows, sealed=sealed)

    def decompress(self, data: memoryview, out: Buffer) -> None:
        wide = np.frombuffer(out, np.uint32)
        halves = np.empty(len(wide), np.uint16)
        self._plain.decompress(data, halves.view(np.uint8).data)
        np.left_shift(halves, _HALF, out=wide, dtype=np.uint32)

    def decoded_size(self, chunk: Buffer) -> int:
        return self.growth * self._plain.decoded_size(chunk)

    def zarr_metadata(self, dtype: np.dtype[Any]) -> Json:
        return self._plain.zarr_metadata(dtype)


CODECS[BFLOAT16] = HighHalves()
register(Bfloat16())
