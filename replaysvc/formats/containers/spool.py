"""Columns in temporary files, for sources that can only be read from start to end."""

import dataclasses
import functools
import os
import tempfile
import weakref
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from replaysvc.formats.columns import Column, in_memory
from replaysvc_core.arrays import Array
from replaysvc_core.strings import TEXT, objects

# Less than this stays in memory.
_SMALL_BYTES = 64 << 10


class Spool:
    """Takes blocks of rows, and then gives any of them."""

    def __init__(self, near: Path | None = None) -> None:
        folder = str(near) if near else None
        self._file = tempfile.SpooledTemporaryFile(_SMALL_BYTES, dir=folder)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._like, self._rows = np.zeros(0), 0
        # For text and files, whose bytes this one has: where each starts and stops.
        self._spans: Spool | None = None
        self._is_text = False

    def add(self, block: Array) -> None:
        self._like, self._rows = block[:0].copy(), self._rows + len(block)
        if not block.dtype.hasobject:
            self._file.write(block.tobytes())
            return
        self._spans, values = self._spans or Spool(), block.ravel().tolist()
        self._is_text |= any(isinstance(value, str) for value in values[:1])
        data = [v.encode(errors="surrogatepass") if self._is_text else bytes(v) for v in values]
        bounds = np.cumsum([self._file.tell(), *map(len, data)])
        self._spans.add(np.stack([bounds[:-1], bounds[1:]], 1).reshape(*block.shape, 2))
        self._file.write(b"".join(data))

    def column(self) -> Column:
        dtype = TEXT if self._is_text else self._like.dtype
        return Column(dtype, self._like.shape[1:], self._rows, self.read)

    def read(self, start: int, stop: int) -> Array:
        shape = stop - start, *self._like.shape[1:]
        if not self._spans:
            size = self._like.itemsize * int(np.prod(shape[1:]))
            data = self._bytes(start * size, stop * size)
            return np.frombuffer(data, self._like.dtype).reshape(shape)
        files = [
            self._bytes(*span) for span in self._spans.read(start, stop).reshape(-1, 2).tolist()
        ]
        texts = [file.decode(errors="surrogatepass") for file in files] if self._is_text else files
        return objects(texts).reshape(shape)

    def _bytes(self, start: int, stop: int) -> bytes:
        self._file.seek(start, os.SEEK_SET)
        return self._file.read(stop - start)


def spooled(blocks: Iterable[Array]) -> Column:
    spool = Spool()
    for block in blocks:
        spool.add(block)
    return spool.column()


def reordered(column: Column, order: Array) -> Column:
    """The column's rows in this order. It is read once, when the first of them is."""

    @functools.cache
    def source() -> Column:
        small = column.rows * column.row_bytes <= 64 * _SMALL_BYTES and not column.dtype.hasobject
        return in_memory(column.read()) if small else spooled(column.blocks())

    def fetch(start: int, stop: int) -> Array:
        rows = order[start:stop]
        low, high = int(rows.min()), int(rows.max()) + 1
        if (high - low) * column.row_bytes <= _SMALL_BYTES * 16 and not column.dtype.hasobject:
            return np.asarray(source().read(low, high)[rows - low])
        return np.concatenate([source().read(row, row + 1) for row in rows.tolist()])

    return dataclasses.replace(column, fetch=fetch, files=None)
