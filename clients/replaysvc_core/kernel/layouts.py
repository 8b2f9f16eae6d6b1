"""What the kernel reads from: columns of small fields, and block tables of frames."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from replaysvc_core.arrays import Array

BLOCK_BYTES = 32
# A block's number in its group is a uint16.
GROUP_BLOCKS = 1 << 16
# The key of a stretch of rows that have no value. A chunk's key is above it, and a table's below.
ZEROS = -1


def address(array: Array) -> int:
    return array.ctypes.data


class Layouts(NamedTuple):
    """Where some sources have some small fields. Whoever uses it keeps their arrays alive."""

    # `[2, fields, sources]`: the address of row 0, and the step to the next row.
    addresses: Array
    # Each source's number of rows.
    limits: Array


@dataclasses.dataclass(frozen=True, eq=False)
class BlockTable:
    """Frames cut into blocks. Each group of rows keeps its distinct blocks, and indices into them.

    Unlike a compressed chunk, it gives any one frame at the speed of a copy.
    """

    # `[rows, blocks in a row]`, as uint16.
    index: Array
    # Where each group's blocks start, and where the last group's end.
    starts: Array
    # `[blocks, BLOCK_BYTES]`. A row's last block is padded with zeros.
    blocks: Array
    group_rows: int
    # What the compiled kernel needs of it.
    description: tuple[int, ...] = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        bounds, groups = self.starts, -(-len(self.index) // self.group_rows)
        if len(bounds) != groups + 1 or (np.diff([0, *bounds, len(self.blocks)]) < 0).any():
            raise IndexError("a block table's groups lie outside its blocks")
        addresses = map(address, (self.index, bounds, self.blocks))
        object.__setattr__(self, "description", (*addresses, len(self.index), self.group_rows))

    @property
    def nbytes(self) -> int:
        return self.index.nbytes + self.blocks.nbytes


class BlockTables:
    """The tables of one field that some batches need. Table t has the key `ZEROS - 1 - t`."""

    def __init__(self, tables: Sequence[BlockTable] = ()) -> None:
        self.tables = list(tables)
        self.widths = {table.index.shape[1] for table in tables}
        self.descriptions = np.array([table.description for table in tables], np.int64)
        self.address = address(self.descriptions)


def blocks_in(row_bytes: int) -> int:
    return -(-row_bytes // BLOCK_BYTES)
