"""HDF5 files, through h5py."""

import math
from pathlib import Path
from typing import Any

from replaysvc.formats.columns import BLOCK_BYTES, TEXT, BlockCache, Column, Table, rows_in
from replaysvc.formats.job import need
from replaysvc_client._core.arrays import Array

# h5py's own choice of chunks spans more rows the longer the array is, so this needs a bound.
_MAX_BLOCK_BYTES = 64 << 20


def open_hdf5(path: Path, mode: str = "r") -> Any:
    """The file. One that is only read closes by itself with the last of its columns."""
    # Blocks are cached here, so HDF5's cache of each array's chunks would hold a second copy.
    return need("h5py", "hdf5").File(path, mode, rdcc_nbytes=0)


def columns_of(group: Any) -> Table:
    """Every array under the group, by its path, except those that are a single value."""
    table: Table = {}

    def visit(name: str, node: Any) -> None:
        if getattr(node, "shape", None):
            table[name] = column_of(node)

    # This follows no link into another file.
    group.visititems(visit)
    return table


def column_of(array: Any) -> Column:
    def fetch(start: int, stop: int) -> Array:
        rows: Array = array[start:stop]
        return rows

    text = (array.dtype.metadata or {}).get("vlen") in (str, bytes)
    column = Column(TEXT if text else array.dtype, array.shape[1:], array.shape[0], fetch)
    if array.chunks is None:
        return column
    chunk = array.chunks[0]
    step = chunk * max(1, rows_in(BLOCK_BYTES // 4, column.row_bytes) // chunk)
    step = math.ceil(step / math.ceil(step / rows_in(_MAX_BLOCK_BYTES, column.row_bytes)))
    return Column(column.dtype, column.shape, column.rows, BlockCache(fetch, column.rows, step))
