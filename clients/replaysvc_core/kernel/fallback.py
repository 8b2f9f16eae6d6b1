"""The kernel in numpy. It serves where there is no compiler, and is the compiled one's oracle."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from replaysvc_core.arrays import Array
from replaysvc_core.kernel.layouts import BLOCK_BYTES, ZEROS, BlockTable, BlockTables, Layouts

_GAMMA = np.uint64(0x9E3779B97F4A7C15)
# The address of `_memory`'s element 0, which numpy does not allow to be null.
_ORIGIN = 4096
_BLOCK = np.dtype(f"V{BLOCK_BYTES}")


class Kernel:
    """Each method raises IndexError for an index that is out of range."""

    name = "numpy"

    def gather(
        self, layouts: Layouts, source: Array, start: Array, count: Array, outs: Sequence[Array]
    ) -> None:
        """Fill each field's `[rows, ...]` in `outs` with these stretches of rows, end to end."""
        if (
            (np.minimum(np.minimum(source, start), count) < 0).any()
            or (start > layouts.limits[source] - count).any()
            or any(len(out) != count.sum() for out in outs)
        ):
            raise IndexError("a stretch lies outside its source")
        sources = source.repeat(count)
        rows = (start - (count.cumsum() - count)).repeat(count) + np.arange(len(sources))
        # numpy cannot index many arrays at once, so rows are taken from the address space itself.
        for out, first, step in zip(outs, *layouts.addresses, strict=True):
            if out.size:
                memory = _memory(out[0].nbytes)
                places = (first - _ORIGIN)[sources] + step[sources] * rows
                out.reshape(-1).view(memory.dtype)[:] = memory[places]

    def decode(self, tables: BlockTables, copies: Array, out: Array) -> int:
        """Fill the bytes `[rows, size]` with stretches, each given as key, first row and count.

        It passes over the stretches of chunks, and returns how many those are.
        """
        if (copies[:, 2] < 0).any() or copies[:, 2].sum() != len(out):
            raise IndexError("the stretches do not cover the rows")
        place = 0
        for key, first, count in copies.tolist():
            if key == ZEROS:
                out[place : place + count] = 0
            elif key < ZEROS:
                _decode(tables.tables[ZEROS - 1 - key], first, out[place : place + count])
            place += count
        return int(np.count_nonzero(copies[:, 0] > ZEROS))

    def encode(self, blocks: Array) -> tuple[Array, Array]:
        """A group's blocks as an index for each, and the distinct ones in order of first use."""
        words, hashes = blocks.view(np.uint64), np.zeros(len(blocks), np.uint64)
        for column in words.T:
            hashes = (hashes ^ (hashes >> np.uint64(29)) ^ column) * _GAMMA
        _, firsts, index = np.unique(hashes, return_index=True, return_inverse=True)
        if not np.array_equal(words[firsts[index]], words):
            _, firsts, index = np.unique(
                blocks.view(_BLOCK), return_index=True, return_inverse=True
            )
        order = firsts.argsort()
        return order.argsort().astype(np.uint16)[index.ravel()], blocks[firsts[order]]

    def search(self, rising: Array, points: Array) -> Array:
        """For each point, how many of the numbers are at most that."""
        return np.asarray(rising.searchsorted(points, "right"))

    def splitmix(self, keys: Array, start: int, count: int) -> Array:
        """Numbers `start` to `start + count - 1` of each key's SplitMix64 sequence."""
        x = keys[..., None] + np.arange(start, start + count, dtype=np.uint64) * _GAMMA
        x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        return np.asarray(x ^ (x >> np.uint64(31)))


def _decode(table: BlockTable, first: int, out: Array) -> None:
    if not 0 <= first <= len(table.index) - len(out):
        raise IndexError("a stretch lies outside its table")
    while len(out):
        group = first // table.group_rows
        count = min(len(out), (group + 1) * table.group_rows - first)
        blocks = table.blocks[table.starts[group] : table.starts[group + 1]].view(_BLOCK)[:, 0]
        if (index := table.index[first : first + count]).max() >= len(blocks):
            raise IndexError("a block lies outside its group")
        if out.shape[1] % BLOCK_BYTES:
            out[:count] = blocks.take(index).view(np.uint8)[:, : out.shape[1]]
        else:
            # With any other mode, numpy would write to a buffer first.
            blocks.take(index, out=out[:count].view(_BLOCK), mode="clip")
        first, out = first + count, out[count:]


class _Memory:
    """The address space, as overlapping items of one size that begin at every byte."""

    def __init__(self, size: int) -> None:
        self.__array_interface__ = {
            "version": 3,
            "data": (_ORIGIN, True),
            "shape": ((2**63 - 1) // max(size, 64),),
            "strides": (1,),
            "typestr": f"|V{size}",
        }


@functools.lru_cache(1024)
def _memory(size: int) -> Array:
    return np.asarray(_Memory(size))
