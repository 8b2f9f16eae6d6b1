"""From a reply's plans and chunks to the arrays of a batch."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from replaysvc_core.arrays import Array, BufferPool, Columns
from replaysvc_core.batches import ZEROS, BatchReply, KeyedChunks
from replaysvc_core.codecs import CODECS, BadChunk, Codec
from replaysvc_core.errors import StorageError
from replaysvc_core.messages import Buffer

_WITHOUT_GIL_FROM = 1 << 16
_DECODERS = min(8, os.cpu_count() or 1)
# Decoding this much takes several times as long as starting a thread.
_BYTES_PER_DECODER = 1 << 19


@dataclasses.dataclass(slots=True)
class Chunk:
    """One chunk as a stream holds it: compressed, or decoded if it is to be kept so."""

    # Compressed; or, once used, if `keep_decoded`, as its assembler keeps it.
    content: Any
    codec: Codec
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


class Assembler:
    """Builds batches, in memory that it takes back once nothing refers to it."""

    def __init__(self, in_parallel: Callable[..., object] | None = None) -> None:
        """`in_parallel` calls a function with each item of a list, so that threads share JPEG."""
        self._pool = BufferPool(largest=math.inf)
        self._in_parallel = in_parallel

    def assemble(self, recipe: Recipe) -> Columns:
        try:
            return {name: self._gather(g) for name, g in recipe.gathers.items()} | recipe.arrays
        except BadChunk as error:
            raise StorageError(f"a batch cannot be decoded: {error}") from None

    def _gather(self, gather: Gather) -> Any:
        out = self._pool.lease(gather.row_bytes * gather.shape[0] * gather.shape[1])
        copies, count = gather.copies, min(_DECODERS, len(out) // _BYTES_PER_DECODER)
        slow = (c.codec.keeps_files and not c.keep_decoded for c in gather.chunks.values())
        if self._in_parallel and count > 1 and any(slow):
            parts = np.array_split(copies, count)
            stops = np.cumsum([part[:, 2].sum() * gather.row_bytes for part in parts])
            shares = list(zip(np.split(out, stops[:-1]), parts, strict=True))
            self._in_parallel(lambda own: self._fill(own[0], gather, own[1].tolist()), shares)
        else:
            self._fill(out, gather, copies.tolist())
        return out.view(gather.dtype).reshape(gather.shape)

    def _fill(self, out: Array, gather: Gather, copies: list[list[int]]) -> None:
        # numpy copies without the GIL, so that several threads can. A memoryview keeps it, which
        # is quicker for a small copy than handing it over.
        row_bytes, chunks, target, position = gather.row_bytes, gather.chunks, out.data, 0
        scratch, in_scratch = target[:0], ZEROS
        for key, first, rows in copies:
            start, size = first * row_bytes, rows * row_bytes
            stop = position + size
            if key == ZEROS:
                out[position:stop] = 0
            elif (chunk := chunks[key]).keep_decoded:
                decoded = self._decoded(chunk)[start : start + size]
                if size >= _WITHOUT_GIL_FROM:
                    out[position:stop] = decoded
                else:
                    target[position:stop] = decoded.data
            elif (whole := chunk.codec.decoded_size(chunk.content)) == size:
                chunk.codec.decode_into(chunk.content, target[position:stop])
            else:
                if len(scratch) != whole:
                    scratch = np.empty(whole, np.uint8).data
                if in_scratch != key:
                    chunk.codec.decode_into(chunk.content, scratch)
                    in_scratch = key
                target[position:stop] = scratch[start : start + size]
            position = stop
        if position != len(out):
            raise BadChunk("its plan does not cover it")

    def _decoded(self, chunk: Chunk) -> Any:
        """A cached chunk's bytes, decoded at their first use. Two threads may both do that."""
        content = chunk.content
        if type(content) is bytes:
            decoded = np.empty(chunk.codec.decoded_size(content), np.uint8)
            chunk.codec.decode_into(content, decoded.data)
            content = chunk.content = self._keep(decoded)
        return content

    def _keep(self, decoded: Array) -> Any:
        return decoded


def unpack_chunks(chunks: KeyedChunks, name: str) -> dict[int, Buffer]:
    """Each of a field's chunks by its key, verified."""
    try:
        return dict(zip(chunks.keys.tolist(), chunks.packed.unpack(), strict=True))
    except BadChunk as error:
        raise StorageError(f"field {name!r} was damaged on its way here: {error}") from None


def inline_chunks(reply: BatchReply) -> dict[str, dict[int, Chunk]]:
    """The chunks that came in a reply, by field and key."""
    return {
        name: {
            key: Chunk(data, CODECS[plan.codec])
            for key, data in unpack_chunks(reply.chunks[name], name).items()
        }
        for name, plan in reply.plans.items()
    }


def recipes_of(reply: BatchReply, chunks: dict[str, dict[int, Chunk]]) -> list[Recipe]:
    """A recipe for each batch of a reply, given the chunks that its plans name."""
    recipes = [Recipe({}, {}) for _ in range(reply.count)]
    for name, array in reply.rows.items():
        for recipe, rows in zip(recipes, array, strict=True):
            recipe.arrays[name] = rows
    for name, plan in reply.plans.items():
        own, start = chunks[name], 0
        for recipe, stop in zip(recipes, plan.ends.tolist(), strict=True):
            recipe.gathers[name] = Gather(plan.dtype, plan.shape, plan.copies[start:stop], own)
            start = stop
    return recipes


def only_batch(reply: BatchReply, assembler: Assembler | None = None) -> Columns:
    """The batch in a reply that holds just one, and its chunks."""
    return (assembler or Assembler()).assemble(recipes_of(reply, inline_chunks(reply))[0])
