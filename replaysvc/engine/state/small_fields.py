"""The small fields of every held row, in memory, so that a batch is one `take` for each."""

from collections.abc import Mapping

import numpy as np

from replaysvc.engine.state.episodes import EpisodeTable
from replaysvc.sampling.ranges import spread
from replaysvc_client._core.arrays import Array, Columns
from replaysvc_client._core.schema import Field
from replaysvc_client._core.update import ROW_BITS


class SmallFields:
    """The small fields of every held row, in memory, as one array for each field.

    Row r of an episode is at position `base + r`, and the episode table says how far its space
    reaches. Space is handed out once and starts as zeros, so a field that a row lacks needs no
    write. Position 0 belongs to no episode and serves as padding.
    """

    def __init__(self, table: EpisodeTable) -> None:
        self._table = table
        self.columns: Columns = {}
        # Columns of what can change later. Their owners keep them zero where no row is held.
        self.mutable: Columns = {}
        self._top = self._capacity = 1

    def set_fields(self, fields: Mapping[str, Field]) -> None:
        """A field's type changes only while all its values are zeros."""
        old, self.columns = self.columns, {}
        for name, field in fields.items():
            if field.storage == "memory":
                column = old.get(name)
                if column is None or (column.dtype, column.shape[1:]) != (field.dtype, field.shape):
                    column = np.zeros((self._capacity, *field.shape), field.dtype)
                self.columns[name] = column

    def add_mutable(self, name: str, dtype: type[np.generic]) -> Array:
        return self.mutable.setdefault(name, np.zeros(self._capacity, dtype))

    def held(self) -> tuple[Array, Array]:
        """The step id and the position of every held row."""
        table = self._table
        live = table.live()
        first, counts = table.first[live], table.stop[live] - table.first[live]
        steps = spread(table.serial[live] << ROW_BITS | first, counts)
        return steps, spread(table.base[live] + first, counts)

    def lay_out(self) -> None:
        """Give every episode of a freshly loaded table its space, filled with zeros."""
        table = self._table
        table.limit[:] = table.stop
        self._allot(table.live(), 0)
        for columns in (self.columns, self.mutable):
            for name, column in columns.items():
                columns[name] = np.zeros((self._capacity, *column.shape[1:]), column.dtype)

    def write(self, at: Array | slice, columns: Columns, source: Array | slice) -> None:
        for name, column in columns.items():
            target = self.columns.get(name)
            if target is not None and (target.dtype, target.shape[1:]) == (
                column.dtype,
                column.shape[1:],
            ):
                target[at] = column[source]

    def reserve(self, slot: int, stop: int, final: bool) -> int:
        """Make space for the episode's rows up to `stop - 1`, and return its base."""
        table = self._table
        if stop > table.limit[slot]:
            first = int(table.first[slot])
            size = stop - first if final else (stop - first) * 3 // 2 + 32
            if self._top + size > self._capacity:
                self._compact(size)
            start, held = int(table.base[slot]) + first, int(table.stop[slot]) - first
            if held and table.base[slot] + table.limit[slot] == self._top:
                self._top = start
            elif held:
                for column in (*self.columns.values(), *self.mutable.values()):
                    column[self._top : self._top + held] = column[start : start + held]
                for column in self.mutable.values():
                    column[start : start + held] = 0
            table.base[slot], table.limit[slot] = self._top - first, first + size
            self._top += size
        return int(table.base[slot])

    def take(self, names: list[str], positions: Array) -> Columns:
        return {name: self.columns[name].take(positions, axis=0, mode="clip") for name in names}

    def _compact(self, extra: int) -> None:
        table = self._table
        live = table.live()
        table.limit[live] = np.where(table.running[live], table.limit[live], table.stop[live])
        first = table.first[live]
        positions = spread(table.base[live] + first, table.limit[live] - first)
        self._allot(live, extra)
        for columns in (self.columns, self.mutable):
            for name, column in columns.items():
                new = np.zeros((self._capacity, *column.shape[1:]), column.dtype)
                column.take(positions, axis=0, out=new[1 : self._top], mode="clip")
                columns[name] = new

    def _allot(self, live: Array, extra: int) -> None:
        table = self._table
        sizes = table.limit[live] - table.first[live]
        table.base[live] = 1 + sizes.cumsum() - sizes - table.first[live]
        self._top = 1 + int(sizes.sum())
        self._capacity = (self._top + extra) * 3 // 2 + 256
