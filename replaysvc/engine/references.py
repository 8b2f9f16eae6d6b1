"""Which record holds each row's value of each mutable field, and how much of each file is used."""

import collections
from collections.abc import Mapping

import numpy as np

from replaysvc_client._arrays import Array
from replaysvc_client._fields import Field

from ..storage.values import CHECKSUM_BYTES, RECORD_BITS
from .arena import Arena

# A field's column of references, and its array in a change, is named by this and the field.
PREFIX = "values/"


class References:
    """A reference of 0 stands for no value."""

    def __init__(self, arena: Arena) -> None:
        self._arena = arena
        self.record_bytes: dict[str, int] = {}
        # The bytes that are referred to, by file and in all.
        self.live: collections.Counter[int] = collections.Counter()
        self.nbytes = 0
        # Above every file ever referred to, so that an old reference never meets a new file.
        self.next_file = 1

    def set_fields(self, fields: Mapping[str, Field]) -> None:
        self.record_bytes = {name: f.row_bytes + CHECKSUM_BYTES for name, f in fields.items()}
        for name in fields:
            if PREFIX + name not in self._arena.marks:
                self._arena.add_mark(PREFIX + name, np.int64)

    def at(self, name: str, positions: Array | slice) -> Array:
        return self._arena.marks[PREFIX + name][positions]

    def put(self, name: str, positions: Array | slice, refs: Array) -> None:
        self._count(name, self.at(name, positions), -1)
        self._arena.marks[PREFIX + name][positions] = refs
        self._count(name, refs, 1)
        self.next_file = max(self.next_file, (int(refs.max(initial=0)) >> RECORD_BITS) + 1)

    def forget(self, positions: slice) -> None:
        for name in self.record_bytes:
            self._count(name, self.at(name, positions), -1)
            self._arena.marks[PREFIX + name][positions] = 0

    def nbytes_at(self, positions: slice) -> int:
        sizes = self.record_bytes.items()
        return sum(size * int(np.count_nonzero(self.at(name, positions))) for name, size in sizes)

    def _count(self, name: str, refs: Array, sign: int) -> None:
        numbers, counts = np.unique(refs[refs != 0] >> RECORD_BITS, return_counts=True)
        for number, count in zip(numbers.tolist(), counts.tolist(), strict=True):
            size = sign * count * self.record_bytes[name]
            self.nbytes += size
            self.live[number] += size
            if not self.live[number]:
                del self.live[number]
