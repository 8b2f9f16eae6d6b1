"""From a reply's plans and chunks to the arrays of a batch."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from replaysvc_client._core.arrays import DTYPES, Array, BufferPool, Columns
from replaysvc_client._core.codecs import BadChunk, decode_chunk, decoded_size, split_chunks
from replaysvc_client._core.frames import Buffer, Frame
from replaysvc_client.errors import StorageError

# The key of the chunk that rows without a value come from.
ZEROS = -1


@dataclasses.dataclass(slots=True)
class Chunk:
    # Compressed; or, once used, if `keep_decoded`, as its assembler keeps it.
    content: Any
    keep_decoded: bool = False


@dataclasses.dataclass
class Gather:
    """How to put together one large field of one batch."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    # For each stretch of rows, in the batch's order: chunk key, first row in the chunk, rows.
    copies: Array
    chunks: dict[int, Chunk]

    @property
    def row_bytes(self) -> int:
        return self.dtype.itemsize * math.prod(self.shape[2:])


@dataclasses.dataclass
class Recipe:
    """A batch whose small fields are ready and whose large ones are not."""

    arrays: Columns
    gathers: dict[str, Gather]
    # False if its chunks are all decoded already, so that threads would not make it faster.
    decodes: bool = False


def read_chunks(reply: Frame, name: str) -> dict[int, Buffer]:
    try:
        chunks = split_chunks(reply.arrays[f"chunks/{name}"], reply.arrays[f"sizes/{name}"])
    except BadChunk as error:
        raise StorageError(f"field {name!r} was damaged on its way here: {error}") from None
    return dict(zip(reply.arrays[f"keys/{name}"].tolist(), chunks, strict=True))


def inline_chunks(reply: Frame) -> dict[str, dict[int, Chunk]]:
    return {
        name: {key: Chunk(data) for key, data in read_chunks(reply, name).items()}
        for name in reply.header["chunked"]
    }


def read_batches(reply: Frame, chunks: dict[str, dict[int, Chunk]]) -> list[Recipe]:
    """The batches in a reply of `POST .../batches`, given each large field's chunks."""
    recipes = [Recipe({}, {}) for _ in range(reply.header["count"])]
    for key, array in reply.arrays.items():
        if key.startswith("rows/"):
            name = key.removeprefix("rows/")
            for recipe, rows in zip(recipes, array, strict=True):
                recipe.arrays[name] = rows
    for name, spec in reply.header["chunked"].items():
        dtype, shape = DTYPES[spec["dtype"]], tuple(spec["shape"])
        copies, start = reply.arrays[f"copies/{name}"], 0
        decodes = any(not c.keep_decoded or type(c.content) is bytes for c in chunks[name].values())
        for recipe, stop in zip(recipes, reply.arrays[f"ends/{name}"].tolist(), strict=True):
            recipe.gathers[name] = Gather(dtype, shape, copies[start:stop], chunks[name])
            recipe.decodes |= decodes
            start = stop
    return recipes


def only_batch(reply: Frame) -> Columns:
    """The batch in a reply that holds one, with its chunks."""
    return Assembler().assemble(read_batches(reply, inline_chunks(reply))[0])


def pass_batches(ask: Callable[[list[int]], Frame], end_serial: int = 2**62) -> Iterator[Columns]:
    """An ordered pass. `ask` gives the reply for a value of the request's `ordered`."""
    place = [0, end_serial]
    while place:
        reply = ask(place)
        place = reply.header["ordered"]
        if reply.arrays["rows/is_first"].size:
            yield only_batch(reply)


class Assembler:
    """Builds batches, in memory that it takes back once nothing refers to it."""

    def __init__(self) -> None:
        self._pool = BufferPool(largest=math.inf)

    def assemble(self, recipe: Recipe) -> Columns:
        try:
            return {name: self._gather(g) for name, g in recipe.gathers.items()} | recipe.arrays
        except BadChunk as error:
            raise StorageError(f"a batch cannot be decoded: {error}") from None

    def _gather(self, gather: Gather) -> Any:
        out = self._pool.lease(gather.row_bytes * gather.shape[0] * gather.shape[1])
        self._fill(out, gather, gather.copies.tolist())
        return out.view(gather.dtype).reshape(gather.shape)

    def _fill(self, out: Array, gather: Gather, copies: list[list[int]]) -> None:
        # memoryviews copy without letting go of the GIL. Handing it over for each chunk costs
        # more than the copy, and up to 5 ms each time if the caller's thread is busy.
        row_bytes, chunks, target, position = gather.row_bytes, gather.chunks, out.data, 0
        scratch = target[:0]
        for key, first, rows in copies:
            start, size = first * row_bytes, rows * row_bytes
            stop = position + size
            if key == ZEROS:
                out[position:stop] = 0
            elif (chunk := chunks[key]).keep_decoded:
                target[position:stop] = self._decoded(chunk)[start : start + size]
            elif (whole := decoded_size(chunk.content)) == size:
                decode_chunk(chunk.content, target[position:stop])
            else:
                if len(scratch) != whole:
                    scratch = np.empty(whole, np.uint8).data
                decode_chunk(chunk.content, scratch)
                target[position:stop] = scratch[start : start + size]
            position = stop
        if position != len(out):
            raise BadChunk("its plan does not cover it")

    def _decoded(self, chunk: Chunk) -> Any:
        """A cached chunk's bytes, decoded at their first use. Two threads may both do that."""
        content = chunk.content
        if type(content) is bytes:
            decoded = np.empty(decoded_size(content), np.uint8)
            decode_chunk(content, decoded.data)
            content = chunk.content = self._keep(decoded)
        return content

    def _keep(self, decoded: Array) -> Any:
        return decoded.data
