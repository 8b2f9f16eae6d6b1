"""Kinds of file, opened as columns. These modules know nothing about episodes."""

from pathlib import Path
from typing import Any, Protocol

from replaysvc.formats.columns import Table
from replaysvc.formats.containers.arrow import ArrowRows
from replaysvc.formats.containers.hdf5 import Hdf5Tree
from replaysvc.formats.containers.npz import NpzTree
from replaysvc.formats.containers.table import TABLE_SUFFIXES, TableTree

HDF5_SUFFIXES = (".hdf5", ".h5", ".hdf")


class Tree(Protocol):
    """Arrays in nested groups, whatever kind of file has them. A path's parts have `/` between."""

    def children(self, group: str = "") -> list[str]:
        """The names directly in a group; none if it is an array, or is not there."""

    def table(self, group: str = "") -> Table:
        """The arrays under a path, by the rest of theirs. If it is an array, that is under ""."""

    def value(self, path: str) -> Any:
        """An attribute, or an array that is a single value. None if there is neither."""

    def values(self, group: str = "") -> dict[str, Any]:
        """All of those that are directly in a group."""


def open_tree(path: Path) -> Tree:
    if path.suffix in HDF5_SUFFIXES:
        return Hdf5Tree(path)
    if path.suffix.lower() in TABLE_SUFFIXES:
        return TableTree(path)
    if path.suffix == ".arrow":
        return ArrowRows(path)
    if path.is_dir() or path.suffix == ".zip":
        from replaysvc.formats.containers.zarr import Group

        return Group(path)
    return NpzTree(path)
