"""The kernel of `kernel.c`, behind the methods of the numpy one."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from replaysvc_core.arrays import Array
from replaysvc_core.kernel.fallback import Kernel
from replaysvc_core.kernel.layouts import BlockTables, Layouts, address, blocks_in

_ARGUMENTS = {"gather": 11, "decode": 7, "encode": 4, "search": 5, "splitmix": 5}
_NO_MEMORY = -2
# Less work than this keeps the GIL, which would take longer to get back from a busy thread.
_WITHOUT_GIL_FROM = 2048


class Compiled(Kernel):
    """Hands addresses to the library, which checks every index."""

    name = "compiled"

    def __init__(self, library: Path) -> None:
        self._libraries = ctypes.PyDLL(str(library)), ctypes.CDLL(str(library))
        for name, count in _ARGUMENTS.items():
            for function in (getattr(loaded, name) for loaded in self._libraries):
                function.argtypes, function.restype = [ctypes.c_int64] * count, ctypes.c_int64

    def gather(
        self, layouts: Layouts, source: Array, start: Array, count: Array, outs: Sequence[Array]
    ) -> None:
        addresses, limits, *stretches = map(_int64, (*layouts, source, start, count))
        total = len(outs[0]) if outs else 0
        if addresses.shape != (2, len(outs), len(limits)) or len({*map(len, stretches)}) > 1:
            raise IndexError("the kernel's arrays do not match")
        if total:
            sizes = _int64([out.nbytes // total for out in outs])
            targets = _int64([address(out) for out in outs])
            tables = len(outs), len(limits), addresses, limits, sizes, targets
            self._call("gather", total * len(outs), *tables, total, len(source), *stretches)

    def decode(self, tables: BlockTables, copies: Array, out: Array) -> int:
        rows, size = out.shape
        if not tables.widths <= {blocks_in(size)} or copies.shape[1:] != (3,):
            raise IndexError("the kernel's arrays do not match")
        given = tables.address, len(tables.tables), _int64(copies), len(copies), size, out, rows
        return self._call("decode", out.size >> 6, *given)

    def encode(self, blocks: Array) -> tuple[Array, Array]:
        blocks = np.ascontiguousarray(blocks)
        index, distinct = np.empty(len(blocks), np.uint16), np.empty_like(blocks)
        return index, distinct[
            : self._call("encode", len(index), blocks, len(index), index, distinct)
        ]

    def search(self, rising: Array, points: Array) -> Array:
        if points.size < 256:
            return super().search(rising, points)
        out = np.empty(points.shape, np.int64)
        self._call("search", out.size, _int64(rising), len(rising), _int64(points), out.size, out)
        return out

    def splitmix(self, keys: Array, start: int, count: int) -> Array:
        keys, out = np.ascontiguousarray(keys, np.uint64), np.empty((*keys.shape, count), np.uint64)
        self._call("splitmix", out.size >> 4, keys, keys.size, start, count, out)
        return out

    def _call(self, name: str, work: int, *arguments: Array | int) -> int:
        function = getattr(self._libraries[work >= _WITHOUT_GIL_FROM], name)
        result: int = function(*[address(a) if isinstance(a, np.ndarray) else a for a in arguments])
        if result < 0:
            raise (
                MemoryError if result == _NO_MEMORY else IndexError(f"{name} was given a bad index")
            )
        return result


def _int64(values: Any) -> Array:
    return np.ascontiguousarray(values, np.int64)
