"""From a reply's plans and chunks to the arrays of a batch."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Callable, Mapping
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

    # Compressed bytes. With `keep_decoded`, its first use puts the decoded ones here.
    content: Any
    codec: Codec
    keep_decoded: bool = False

    def decoded(self) -> Any:
        """A cached chunk's bytes, decoded at their first use. Two threads may both do that."""
        if type(content := self.content) is bytes:
            decoded = np.empty(self.codec.decoded_size(content), np.uint8)
            self.codec.decode_into(content, decoded.data)
            content = self.content = decoded
        return content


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
            self._in_parallel(
                lambda share: copy_rows(share[0], share[1], gather.chunks, gather.row_bytes), shares
            )
        else:
            copy_rows(out, copies, gather.chunks, gather.row_bytes)
        return out.view(gather.dtype).reshape(gather.shape)


def copy_rows(out: Array, copies: Array, chunks: Mapping[int, Chunk], row_bytes: int) -> None:
    """Fill the bytes of `out` with stretches of chunks, given as in `Gather.copies`.

    Each chunk is decoded at most once. Raises BadChunk, with the chunk's `key` if one is to blame.
    """
    sizes = copies[:, 2] * row_bytes
    if sizes.sum() != len(out):
        raise BadChunk("its plan does not cover it")
    plan = np.stack([copies[:, 0], copies[:, 1] * row_bytes, sizes, sizes.cumsum() - sizes], 1)
    # numpy copies without the GIL, so that several threads can. A memoryview keeps it, which is
    # quicker for a small copy than handing it over.
    target, scratch, in_scratch = out.data, out.data[:0], ZEROS
    try:
        for key, start, size, place in plan[copies[:, 0].argsort(kind="stable")].tolist():
            if key == ZEROS:
                out[place : place + size] = 0
            elif (chunk := chunks[key]).keep_decoded:
                decoded = chunk.decoded()[start : start + size]
                if size >= _WITHOUT_GIL_FROM:
                    out[place : place + size] = decoded
                else:
                    target[place : place + size] = decoded.data
            elif in_scratch == key:
                target[place : place + size] = scratch[start : start + size]
            elif (whole := chunk.codec.decoded_size(chunk.content)) == size:
                chunk.codec.decode_into(chunk.content, target[place : place + size])
            else:
                scratch = scratch if len(scratch) == whole else np.empty(whole, np.uint8).data
                chunk.codec.decode_into(chunk.content, scratch)
                target[place : place + size], in_scratch = scratch[start : start + size], key
    except BadChunk as error:
        error.key = key
        raise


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
        start = 0
        for recipe, stop in zip(recipes, plan.ends.tolist(), strict=True):
            recipe.gathers[name] = Gather(
                plan.dtype, plan.shape, plan.copies[start:stop], chunks[name]
            )
            start = stop
    return recipes


def only_batch(reply: BatchReply, assembler: Assembler | None = None) -> Columns:
    """The batch in a reply that holds just one, and its chunks."""
    return (assembler or Assembler()).assemble(recipes_of(reply, inline_chunks(reply))[0])
