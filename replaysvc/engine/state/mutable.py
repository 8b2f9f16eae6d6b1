"""What can change after a row is stored: its priority, and where its mutable fields' values are."""

import collections
import itertools
from collections.abc import Mapping

import numpy as np

from replaysvc.engine.state.small_fields import SmallFields
from replaysvc.sampling.ranges import distinct
from replaysvc.sampling.selectors import BLOCK_BITS
from replaysvc.storage.records import REFERENCES
from replaysvc.storage.values import CHECKSUM_BYTES, RECORD_BITS
from replaysvc_client._core.arrays import Array
from replaysvc_client._core.schema import Field
from replaysvc_client._core.update import ROW_BITS

COLUMN = "priority"
# A selector that has missed more updates than this works out all its sums again.
_UPDATES_KEPT = 256


class Priorities:
    """The priority of every held row."""

    def __init__(self, small_fields: SmallFields) -> None:
        self._small_fields = small_fields
        # The greatest priority and how many rows have it. With none, it must be looked for again.
        self._top, self._ties = 0.0, 0
        self._log: collections.deque[Array] = collections.deque(maxlen=_UPDATES_KEPT)
        self.updates = 0

    def at(self, positions: Array) -> Array:
        column = self._small_fields.mutable.get(COLUMN)
        return np.ones(positions.shape, np.float32) if column is None else column[positions]

    def blocks_updated_since(self, updates: int) -> list[Array] | None:
        missed = self.updates - updates
        if missed > len(self._log):
            return None
        return list(itertools.islice(reversed(self._log), missed))

    def set(self, slots: Array, rows: Array, positions: Array, values: Array) -> None:
        """No row is given twice."""
        if COLUMN not in self._small_fields.mutable:
            self._small_fields.add_mutable(COLUMN, np.float32)[self._small_fields.held()[1]] = 1
        self.forget(positions)
        self._put(positions, values)
        self._log.append(distinct(slots << ROW_BITS | rows >> BLOCK_BITS))
        self.updates += 1

    def admit(self, positions: slice) -> None:
        """New rows get the greatest priority that any held row has, or 1 if that is 0."""
        if (column := self._small_fields.mutable.get(COLUMN)) is not None:
            if not self._ties:
                self._top = float(column.max())
                self._ties = int(np.count_nonzero(column == self._top)) if self._top else 0
            self._put(positions, np.full(positions.stop - positions.start, self._top or 1))

    def forget(self, positions: Array | slice) -> None:
        if (column := self._small_fields.mutable.get(COLUMN)) is not None:
            if self._ties:
                self._ties -= int(np.count_nonzero(column[positions] == self._top))
            column[positions] = 0

    def _put(self, positions: Array | slice, values: Array) -> None:
        self._small_fields.mutable[COLUMN][positions] = values
        if self._ties and (top := float(values.max(initial=0))) >= self._top:
            self._ties = self._ties * (top == self._top) + int(np.count_nonzero(values == top))
            self._top = top


class References:
    """For each mutable field and row, where in the value files its value is.

    A reference of 0 stands for no value.
    """

    def __init__(self, small_fields: SmallFields) -> None:
        self._small_fields = small_fields
        self.record_bytes: dict[str, int] = {}
        # The bytes that are referred to, by file and in all.
        self.live: collections.Counter[int] = collections.Counter()
        self.nbytes = 0
        # Above every file ever referred to, so that an old reference never meets a new file.
        self.next_file = 1

    def set_fields(self, fields: Mapping[str, Field]) -> None:
        self.record_bytes = {name: f.row_bytes + CHECKSUM_BYTES for name, f in fields.items()}
        for name in fields:
            if REFERENCES + name not in self._small_fields.mutable:
                self._small_fields.add_mutable(REFERENCES + name, np.int64)

    def at(self, name: str, positions: Array | slice) -> Array:
        return self._small_fields.mutable[REFERENCES + name][positions]

    def put(self, name: str, positions: Array | slice, refs: Array) -> None:
        self._count(name, self.at(name, positions), -1)
        self._small_fields.mutable[REFERENCES + name][positions] = refs
        self._count(name, refs, 1)
        self.next_file = max(self.next_file, (int(refs.max(initial=0)) >> RECORD_BITS) + 1)

    def forget(self, positions: slice) -> None:
        for name in self.record_bytes:
            self._count(name, self.at(name, positions), -1)
            self._small_fields.mutable[REFERENCES + name][positions] = 0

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
