"""From a reply's plans and chunks to the arrays of a batch."""

from __future__ import annotations

import collections
import dataclasses
import math
import weakref
from typing import Any

import numpy as np

from ._arrays import DTYPES, Array, Columns
from ._chunks import BadChunk, decode_chunk, decoded_size, split_chunks
from ._frames import Buffer, Frame
from .errors import StorageError

# The key of the chunk that rows without a value come from.
ZEROS = -1
_POOLED_BUFFERS = 8


@dataclasses.dataclass
class Gather:
    """How to put together one large field of one batch."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    # For each stretch of rows, in the batch's order: chunk key, first row in the chunk, rows.
    copies: list[list[int]]
    chunks: dict[int, Buffer]


@dataclasses.dataclass
class Recipe:
    """A batch whose small fields are ready and whose large ones are not."""

    arrays: Columns
    gathers: dict[str, Gather]


def read_chunks(reply: Frame, name: str) -> dict[int, Buffer]:
    try:
        chunks = split_chunks(reply.arrays[f"chunks/{name}"], reply.arrays[f"sizes/{name}"])
    except BadChunk as error:
        raise StorageError(f"field {name!r} was damaged on its way here: {error}") from None
    return dict(zip(reply.arrays[f"keys/{name}"].tolist(), chunks, strict=True))


def read_batches(reply: Frame) -> list[Recipe]:
    """The batches in a reply of `POST .../batches`."""
    recipes = [Recipe({}, {}) for _ in range(reply.header["count"])]
    for key, array in reply.arrays.items():
        if key.startswith("rows/"):
            for recipe, rows in zip(recipes, array, strict=True):
                recipe.arrays[key[5:]] = rows
    for name, spec in reply.header["chunked"].items():
        chunks = read_chunks(reply, name)
        copies, start = reply.arrays[f"copies/{name}"].tolist(), 0
        for recipe, stop in zip(recipes, reply.arrays[f"ends/{name}"].tolist(), strict=True):
            dtype, shape = DTYPES[spec["dtype"]], tuple(spec["shape"])
            recipe.gathers[name] = Gather(dtype, shape, copies[start:stop], chunks)
            start = stop
    return recipes


class Assembler:
    """Builds batches, in memory that it takes back once nothing refers to it."""

    def __init__(self) -> None:
        self._free: dict[int, collections.deque[Array]] = {}

    def assemble(self, recipe: Recipe) -> Columns:
        try:
            return {name: self._gather(g) for name, g in recipe.gathers.items()} | recipe.arrays
        except BadChunk as error:
            raise StorageError(f"a batch cannot be decoded: {error}") from None

    def _gather(self, gather: Gather) -> Array:
        row_bytes = gather.dtype.itemsize * math.prod(gather.shape[2:])
        out = self._lease(row_bytes * gather.shape[0] * gather.shape[1])
        target, position = out.data, 0
        scratch = memoryview(b"")
        for key, first, rows in gather.copies:
            start, size = first * row_bytes, rows * row_bytes
            if key == ZEROS:
                out[position : position + size] = 0
            elif (whole := decoded_size(chunk := gather.chunks[key])) == size:
                decode_chunk(chunk, target[position : position + size])
            else:
                if len(scratch) < whole:
                    scratch = np.empty(whole, np.uint8).data
                decode_chunk(chunk, scratch[:whole])
                target[position : position + size] = scratch[:whole][start : start + size]
            position += size
        if position != len(out):
            raise BadChunk("its plan does not cover it")
        return out.view(gather.dtype).reshape(gather.shape)

    def _lease(self, size: int) -> Array:
        """Bytes to fill. Fresh pages cost more than the copy into them, hence the pool."""
        free = self._free.setdefault(size, collections.deque(maxlen=_POOLED_BUFFERS))
        try:
            memory = free.pop()
        except IndexError:
            memory = np.empty(size, np.uint8)
        # Every view and tensor made from the lease keeps it alive, and it does not own its
        # memory, so its death is the moment when the memory is free again.
        lease = np.frombuffer(memory.data, np.uint8)
        weakref.finalize(lease, free.append, memory).atexit = False
        return lease
