"""From a reply's plans and chunks to the arrays of a batch."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from replaysvc_core.arrays import Array, BufferPool, Columns
from replaysvc_core.batches import BatchReply, KeyedChunks
from replaysvc_core.codecs import CODECS, BadChunk, Codec, content_of
from replaysvc_core.errors import StorageError
from replaysvc_core.fields.ragged import dense
from replaysvc_core.kernel import KERNEL
from replaysvc_core.kernel.layouts import ZEROS, BlockTables
from replaysvc_core.messages import Buffer
from replaysvc_core.strings import is_arrays
from replaysvc_core.threads import threads_for

_WITHOUT_GIL_FROM = 1 << 16
# Decoding this much takes several times as long as starting a thread.
_BYTES_PER_DECODER = 1 << 19
NO_TABLES = BlockTables()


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
    """How to put together one large field of some sequences."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    # For each stretch of rows, in order: its chunk's or table's key, its first row there, its rows.
    copies: Array
    chunks: dict[int, Chunk]
    tables: BlockTables = NO_TABLES

    @property
    def row_bytes(self) -> int:
        return self.dtype.itemsize * math.prod(self.shape[2:])


@dataclasses.dataclass
class Recipe:
    """Batches whose small fields are ready and whose large ones are not."""

    arrays: Columns
    gathers: dict[str, Gather]
    # Their sequences lie end to end.
    count: int = 1

    @property
    def is_ready(self) -> bool:
        """Whether its arrays are all that there is to its batches."""
        return not (self.gathers or any(map(is_arrays, self.arrays.values())))

    def split(self) -> list[Recipe]:
        """A recipe for each batch."""
        if self.count == 1:
            return [self]
        columns = [
            a.reshape(self.count, len(a) // self.count, *a.shape[1:]) for a in self.arrays.values()
        ]
        recipes = [
            Recipe(dict(zip(self.arrays, rows, strict=True)), {})
            for rows in zip(*columns, strict=True)
        ]
        for name, whole in self.gathers.items():
            shape = whole.shape[0] // self.count, *whole.shape[1:]
            borders = np.arange(self.count + 1) * shape[0] * shape[1]
            ends = whole.copies[:, 2].cumsum().searchsorted(borders, "right").tolist()
            for recipe, start, stop in zip(recipes, ends, ends[1:], strict=False):
                copies = whole.copies[start:stop]
                recipe.gathers[name] = Gather(
                    whole.dtype, shape, copies, whole.chunks, whole.tables
                )
        return recipes


class Assembler:
    """Builds batches, in memory that it takes back once nothing refers to it."""

    def __init__(self, in_parallel: Callable[..., object] | None = None) -> None:
        """`in_parallel` calls a function with each item of a list, so that threads share frames."""
        self._pool = BufferPool(largest=math.inf)
        self._in_parallel = in_parallel

    def assemble(self, recipe: Recipe) -> Columns:
        try:
            return {n: self._gather(g) for n, g in recipe.gathers.items()} | dense(recipe.arrays)
        except BadChunk as error:
            raise StorageError(f"a batch cannot be decoded: {error}") from None

    def _gather(self, gather: Gather) -> Any:
        out = self._pool.lease(gather.row_bytes * gather.shape[0] * gather.shape[1])
        fill = functools.partial(copy_rows, gather.chunks, gather.tables, gather.row_bytes)
        if self._in_parallel and (count := _decoders(gather, len(out))) > 1:
            parts = np.array_split(gather.copies, count)
            stops = np.cumsum([part[:, 2].sum() * gather.row_bytes for part in parts])
            shares = list(zip(parts, np.split(out, stops[:-1]), strict=True))
            self._in_parallel(lambda share: fill(*share), shares)
        else:
            fill(gather.copies, out)
        return out.view(gather.dtype).reshape(gather.shape)


def _decoders(gather: Gather, nbytes: int) -> int:
    """How many threads it pays to start."""
    slow = (c.codec.keeps_files and not c.keep_decoded for c in gather.chunks.values())
    return threads_for(nbytes, _BYTES_PER_DECODER if any(slow) else 8 * _BYTES_PER_DECODER)


def copy_rows(
    chunks: Mapping[int, Chunk], tables: BlockTables, row_bytes: int, copies: Array, out: Array
) -> None:
    """Fill the bytes of `out` with stretches of rows, given as in `Gather.copies`.

    Each chunk is decoded at most once. Raises BadChunk, with the chunk's `key` if one is to blame.
    """
    try:
        if not KERNEL.decode(tables, copies, out.reshape(-1, row_bytes)):
            return
    except IndexError:
        raise BadChunk("its plan does not fit its rows") from None
    sizes = copies[:, 2] * row_bytes
    plan = np.stack([copies[:, 0], copies[:, 1] * row_bytes, sizes, sizes.cumsum() - sizes], 1)
    plan = plan[copies[:, 0] > ZEROS]
    # numpy copies without the GIL, so that several threads can. A memoryview keeps it, which is
    # quicker for a small copy than handing it over.
    target, scratch, in_scratch = out.data, out.data[:0], ZEROS
    in_clips: dict[int, list[tuple[int, Buffer]]] = {}
    try:
        for key, start, size, place in plan[plan[:, 0].argsort(kind="stable")].tolist():
            if (chunk := chunks[key]).keep_decoded:
                decoded = chunk.decoded()[start : start + size]
                if size >= _WITHOUT_GIL_FROM:
                    out[place : place + size] = decoded
                else:
                    target[place : place + size] = decoded.data
            elif chunk.codec.has_clips:
                in_clips.setdefault(key, []).append((start, target[place : place + size]))
            elif in_scratch == key:
                target[place : place + size] = scratch[start : start + size]
            elif (whole := chunk.codec.decoded_size(chunk.content)) == size:
                chunk.codec.decode_into(chunk.content, target[place : place + size])
            else:
                scratch = scratch if len(scratch) == whole else np.empty(whole, np.uint8).data
                chunk.codec.decode_into(chunk.content, scratch)
                target[place : place + size], in_scratch = scratch[start : start + size], key
        for key, parts in in_clips.items():
            chunks[key].codec.decompress_rows(content_of(chunks[key].content), parts)
    except BadChunk as error:
        error.key = key
        raise


def unpack_chunks(chunks: KeyedChunks, name: str) -> dict[int, Buffer]:
    """Each of a field's chunks by its key, verified."""
    try:
        return dict(zip(chunks.keys.tolist(), chunks.packed.unpack(), strict=True))
    except BadChunk as error:
        raise StorageError(f"field {name!r} was damaged on its way here: {error}") from None


def only_batch(reply: BatchReply) -> Columns:
    """The batch in a reply that holds just one, and its chunks."""
    gathers = {}
    for name, (dtype, shape, codec, copies) in reply.plans.items():
        sent = unpack_chunks(reply.chunks[name], name).items()
        chunks = {key: Chunk(data, CODECS[codec]) for key, data in sent}
        gathers[name] = Gather(dtype, shape, copies, chunks)
    return Assembler().assemble(Recipe(reply.rows, gathers))
