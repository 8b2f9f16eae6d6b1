"""The quick way to take a row that looks just like the one before it, as nearly all do."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ._rows import Layout, Row

_BOOLEANS = (bool, np.bool_)


class Template:
    """Made from a row in the middle of an episode that has passed every check."""

    def __init__(self, row: Mapping[str, Any], layout: Layout) -> None:
        names = list(row)
        self._layout = layout
        self._outline = [*names, *map(type, row.values())]
        self._flags = [names.index(name) for name in ("is_first", "is_last") if name in row]
        self._is_first = names.index("is_first") if "is_first" in row else None
        self._arrays = [
            (position, row[name].dtype, row[name].shape)
            for position, name in enumerate(layout.names)
            if type(row[name]) is np.ndarray
        ]
        self._ranges = layout.ranges + [
            (position, -(2**63) + 1, 2**63 - 1)
            for position, name in enumerate(layout.names)
            if type(row[name]) is int
        ]

    @staticmethod
    def suits(row: Mapping[str, Any], taken: Row) -> bool:
        """Whether the row is flat, and its values need no more than a copy and a comparison."""
        return (
            not taken.layout.inspect
            and [name for name in row if name != "is_first"] == list(taken.layout.names)
            and all(type(row.get(name, False)) in _BOOLEANS for name in ("is_first", "is_last"))
            and all(
                type(row[name]) is type(value)
                and (type(value) is not np.ndarray or row[name].dtype == value.dtype)
                for name, value in zip(taken.layout.names, taken.values, strict=True)
            )
        )

    def take(self, row: Mapping[str, Any]) -> Row | None:
        """A copy of the row, or None if it differs, or starts or ends an episode."""
        if type(row) is not dict:
            return None
        values = list(row.values())
        if [*row, *map(type, values)] != self._outline:
            return None
        for position in self._flags:
            if values[position]:
                return None
        if self._is_first is not None:
            del values[self._is_first]
        for position, low, high in self._ranges:
            if not low <= values[position] <= high:
                return None
        for position, dtype, shape in self._arrays:
            value = values[position]
            if value.shape != shape or (value.dtype is not dtype and value.dtype != dtype):
                return None
            # Unlike `copy`, this keeps the GIL, which the sending thread may be waiting for.
            values[position] = value.tobytes()
        return Row(self._layout, values)
