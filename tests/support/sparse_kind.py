"""A whole new kind of field: vectors that are mostly zeros, of which only the rest is stored."""

import numpy as np

from replaysvc_client import SchemaError
from replaysvc_core.fields.field import SPANS, Kind, register
from replaysvc_core.fields.numbers import conform_numbers
from replaysvc_core.strings import is_bytes, objects

ENTRY = np.dtype([("index", "<u4"), ("value", "<f4")])


class Sparse(Kind):
    noun, codec, dtype, is_packed = "sparse vectors", "sparse", "float32", True

    def conform(self, name, field, column):
        return column if is_bytes(column) else conform_numbers(name, field, column)

    def verify(self, name, field, packed, reserve):
        try:
            self.unpack(field, packed)
        except (ValueError, IndexError):
            raise SchemaError(f"field {name!r} was given no sparse vector") from None

    def can_pack(self, column):
        return column.dtype == np.float32 and column.ndim == 2

    def pack(self, field, column):
        entries = (np.array([(i, row[i]) for i in row.nonzero()[0]], ENTRY) for row in column)
        return objects([row.tobytes() for row in entries])

    def packed_zeros(self, field):
        return objects([b""])

    def stored(self, field):
        return SPANS

    def gather(self, field, stored, heap):
        return heap(stored, bytes)

    def unpack(self, field, packed):
        vectors = field.zeros(len(packed))
        for vector, data in zip(vectors, packed, strict=True):
            entries = np.frombuffer(data, ENTRY)
            vector[entries["index"]] = entries["value"]
        return vectors


def install():
    register(Sparse())
