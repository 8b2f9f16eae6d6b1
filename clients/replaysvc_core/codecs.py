"""Codecs: how a few rows of one field become a chunk of bytes, and back.

A chunk is a codec's output followed by its CRC-32C, which is what zarr's codec chain
`bytes, <codec>, crc32c` stores. To add a codec, subclass `Codec` and list it in `CODECS`.
"""

from __future__ import annotations

import abc
import dataclasses
import struct
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from crc32c import crc32c
from numcodecs import blosc

from replaysvc_core.arrays import Array, raw_bytes
from replaysvc_core.messages import Buffer, Json

DEFAULT_CODEC = "blosc"
# Smaller chunks compress worse; larger ones decode rows that a sequence does not need.
_CHUNK_BYTES = 200_000
_CRC_BYTES = 4
# A checksum takes a few microseconds, less than handing the GIL over.
_KEEP_GIL = 0
# Where a codec has clips: the file of a row that is in the clip of the row before it.
FOLLOWS = b"+"


class BadChunk(Exception):
    """The bytes are not the chunk that they should be."""

    key: int | None = None


class PackedChunks(NamedTuple):
    """Chunks as two arrays that a message can carry: their bytes end to end, and their sizes."""

    data: Array
    sizes: Array

    @classmethod
    def pack(cls, chunks: Sequence[Buffer]) -> PackedChunks:
        sizes = np.array([len(chunk) for chunk in chunks], np.int64)
        return cls(np.frombuffer(b"".join(chunks), np.uint8), sizes)

    def unpack(self) -> list[memoryview]:
        """A view of each chunk. Raises BadChunk unless all pass their checksums."""
        lengths = self.sizes.tolist()
        if sum(lengths) != self.data.nbytes or min(lengths, default=1) <= 0:
            raise BadChunk("the chunks' sizes do not add up")
        view, chunks, position = raw_bytes(self.data), [], 0
        for length in lengths:
            chunks.append(view[position : position + length])
            check_chunk(chunks[-1])
            position += length
        return chunks


class Codec(abc.ABC):
    """One way to compress chunks. Fields and segments refer to it by its name in `CODECS`.

    What a released name stands for never changes, so a new setting needs a new name.
    """

    # Whether rows are encoded once, on their way in, and only copied from then on. Each is then a
    # file, which is a chunk by itself, and `compress` is given those files and not their pixels.
    keeps_files = False
    # Whether a file may hold the rows after its own too, whose files are then `FOLLOWS`.
    has_clips = False
    # How many times as large the decoded rows are as the array that zarr sees.
    growth = 1

    @abc.abstractmethod
    def compress(self, rows: Array, *, sealed: bool) -> bytes:
        """The rows as bytes. A `sealed` chunk is read many times, and may take longer to make."""

    @abc.abstractmethod
    def decompress(self, data: memoryview, out: Buffer) -> None:
        """Fill all of `out` from what `compress` made, or raise BadChunk."""

    @abc.abstractmethod
    def decoded_size(self, chunk: Buffer) -> int:
        """The size in bytes of a chunk's rows."""

    @abc.abstractmethod
    def zarr_metadata(self, dtype: np.dtype[Any]) -> Json:
        """The entry in a zarr v3 codec chain that reads sealed chunks of this dtype."""

    def decompress_rows(self, data: memoryview, parts: Sequence[tuple[int, Buffer]]) -> None:
        """With `has_clips`: fill each buffer with the decoded bytes from its start on."""
        raise NotImplementedError

    def chunk_rows(self, row_bytes: int) -> int:
        """How many rows of this size share a chunk."""
        return 1 if self.keeps_files else rows_per_chunk(row_bytes)

    def encode(self, rows: Array, *, sealed: bool) -> bytes:
        """The rows as one chunk, with its checksum."""
        data = self.compress(rows, sealed=sealed)
        return data + crc32c(data, 0, _KEEP_GIL).to_bytes(_CRC_BYTES, "little")

    def encode_column(self, column: Array) -> PackedChunks:
        """Any number of rows as unsealed chunks, of which the last may be short."""
        step = self.chunk_rows(column[:1].nbytes)
        starts = range(0, len(column), step)
        return PackedChunks.pack([self.encode(column[i : i + step], sealed=False) for i in starts])

    def decode_into(self, chunk: Buffer, out: Buffer | Array) -> None:
        """Decode a chunk that passed `check_chunk` into contiguous memory of exactly its size."""
        target = raw_bytes(out) if isinstance(out, np.ndarray) else out
        self.decompress(content_of(chunk), target)


class Files(Codec):
    """A codec whose chunks are the files that a kind of field has packed."""

    keeps_files = True

    def compress(self, rows: Array, *, sealed: bool) -> bytes:
        (file,) = rows
        return bytes(file)


@dataclasses.dataclass(frozen=True)
class Blosc(Codec):
    """blosc, with a compressor and level for unsealed chunks and another pair for sealed ones."""

    unsealed: tuple[str, int]
    sealed: tuple[str, int]

    # In blosc's header: the decoded size, and the compressed one.
    _SIZES = struct.Struct("<4xI4xI")

    def compress(self, rows: Array, *, sealed: bool) -> bytes:
        name, level = self.sealed if sealed else self.unsealed
        flat = np.ascontiguousarray(rows).reshape(-1).view(f"u{rows.itemsize}")
        shuffle, block = int(rows.itemsize > 1), min(flat.nbytes, 2**20)
        data: bytes = blosc.compress(flat, name.encode(), level, shuffle, block)
        return data

    def decompress(self, data: memoryview, out: Buffer) -> None:
        # blosc trusts its header, and leaves the rest of a larger buffer as it was.
        if len(data) < self._SIZES.size or self._SIZES.unpack_from(data) != (len(out), len(data)):
            raise BadChunk("a chunk has the wrong size")
        try:
            blosc.decompress(data, out)
        except (RuntimeError, ValueError) as error:
            raise BadChunk(f"a chunk cannot be decoded: {error}") from None

    def decoded_size(self, chunk: Buffer) -> int:
        return int.from_bytes(chunk[4:8], "little")

    def zarr_metadata(self, dtype: np.dtype[Any]) -> Json:
        configuration = {
            "cname": self.sealed[0],
            "clevel": self.sealed[1],
            "shuffle": "shuffle" if dtype.itemsize > 1 else "noshuffle",
            "typesize": dtype.itemsize,
            "blocksize": 0,
        }
        return {"name": "blosc", "configuration": configuration}


CODECS: dict[str, Codec] = {DEFAULT_CODEC: Blosc(unsealed=("lz4", 5), sealed=("lz4hc", 1))}


def codec_to_json(name: str) -> Json:
    """The key that names a codec in a message or a file. No key stands for the default one."""
    return {} if name == DEFAULT_CODEC else {"codec": name}


def codec_features(names: Iterable[str]) -> frozenset[str]:
    """What a manifest must list, so that a release without these codecs refuses to open it."""
    return frozenset(f"codec:{name}" for name in names if name != DEFAULT_CODEC)


def rows_per_chunk(row_bytes: int) -> int:
    """How many rows of this size share a chunk: a power of two."""
    return 1 << max(0, (_CHUNK_BYTES // row_bytes).bit_length() - 1)


def clip_starts(sizes: Sequence[int]) -> Array:
    """For each row of a codec that has clips, the chunk that holds it, from the chunks' sizes."""
    is_file = np.asarray(sizes) != len(FOLLOWS) + _CRC_BYTES
    return np.asarray(np.maximum.accumulate(np.arange(len(is_file)) * is_file))


def content_of(chunk: Buffer) -> memoryview:
    """A chunk without its checksum."""
    return memoryview(chunk)[:-_CRC_BYTES]


def check_chunk(chunk: Buffer) -> None:
    """Raise BadChunk unless the chunk passes its checksum."""
    view = memoryview(chunk)
    body, stored = view[:-_CRC_BYTES], view[-_CRC_BYTES:]
    if not body or crc32c(body, 0, _KEEP_GIL) != int.from_bytes(stored, "little"):
        raise BadChunk("a chunk fails its checksum")
