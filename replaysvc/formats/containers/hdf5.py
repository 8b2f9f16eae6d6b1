"""HDF5 files, through h5py."""

import contextlib
import importlib
import math
from pathlib import Path
from typing import Any

from replaysvc.formats.columns import BLOCK_BYTES, BlockCache, Column, Table, rows_in, with_strings
from replaysvc.formats.job import need
from replaysvc_core.arrays import Array
from replaysvc_core.errors import InvalidInput

# h5py's own choice of chunks spans more rows the longer the array is, so this needs a bound.
_MAX_BLOCK_BYTES = 64 << 20


def open_hdf5(path: Path, mode: str = "r") -> Any:
    """The file. One that is only read closes by itself with the last of its columns."""
    with contextlib.suppress(ImportError):
        # It registers Blosc and other filters, which stable-worldmodel's published files use.
        importlib.import_module("hdf5plugin")
    # Blocks are cached here, so HDF5's cache of each array's chunks would hold a second copy.
    return need("h5py", "hdf5").File(path, mode, rdcc_nbytes=0)


class Hdf5Tree:
    """An HDF5 file as a `Tree`."""

    def __init__(self, path: Path) -> None:
        self._file = open_hdf5(path)

    def children(self, group: str = "") -> list[str]:
        node = self._node(group)
        return list(node) if hasattr(node, "keys") else []

    def table(self, group: str = "") -> Table:
        if hasattr(node := self._node(group), "keys"):
            return columns_of(node)
        return {"": column_of(node)} if getattr(node, "shape", None) else {}

    def value(self, path: str) -> Any:
        parent, _, name = path.rpartition("/")
        if getattr(node := self._node(path), "shape", None) == ():
            return node[()]
        return None if (node := self._node(parent)) is None else node.attrs.get(name)

    def values(self, group: str = "") -> dict[str, Any]:
        if (node := self._node(group)) is None:
            return {}
        nodes = {name: self._node(f"{group}/{name}") for name in self.children(group)}
        single = {name: n[()] for name, n in nodes.items() if getattr(n, "shape", None) == ()}
        return dict(node.attrs) | single

    def _node(self, path: str) -> Any:
        node = self._file
        for name in filter(None, path.split("/")):
            # A link into another file is not followed.
            if not hasattr(node, "keys") or hasattr(node.get(name, getlink=True), "filename"):
                return None
            node = node.get(name)
        return node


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
        try:
            rows: Array = array[start:stop]
        except OSError:
            _check_filters(array)
            raise
        return rows

    column = Column(array.dtype, array.shape[1:], array.shape[0], fetch)
    if array.chunks is not None:
        chunk = array.chunks[0]
        step = chunk * max(1, rows_in(BLOCK_BYTES // 4, column.row_bytes) // chunk)
        step = math.ceil(step / math.ceil(step / rows_in(_MAX_BLOCK_BYTES, column.row_bytes)))
        column = Column(
            column.dtype, column.shape, column.rows, BlockCache(fetch, column.rows, step)
        )
    strings = array.dtype.kind == "S" or (array.dtype.metadata or {}).get("vlen") in (str, bytes)
    return with_strings(column) if strings else column


def _check_filters(array: Any) -> None:
    """Say so if a sound array cannot be read for want of a plugin."""
    settings = array.id.get_create_plist()
    for number in (settings.get_filter(at)[0] for at in range(settings.get_nfilters())):
        if not need("h5py", "hdf5").h5z.filter_avail(number):
            raise InvalidInput(
                f"{array.name} is compressed with HDF5's filter {number}, which is not installed: "
                "pip install hdf5plugin, or set HDF5_PLUGIN_PATH to the folder that has its plugin"
            )
