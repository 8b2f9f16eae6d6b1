"""Chunks: a few rows of one field, as zarr's codec chain `bytes, blosc, crc32c` stores them."""

from __future__ import annotations

import struct

import numpy as np
from crc32c import crc32c
from numcodecs import blosc

from replaysvc_client._core.arrays import Array, raw_bytes
from replaysvc_client._core.frames import Buffer

# Smaller chunks compress worse; larger ones decode rows that a sequence does not need.
_CHUNK_BYTES = 200_000
_SIZES = struct.Struct("<4xI4xI")
_CRC_BYTES = 4
# A checksum takes a few microseconds, less than handing the GIL over.
_KEEP_GIL = 0


class BadChunk(Exception):
    """The bytes are not the chunk that they should be."""


def rows_per_chunk(row_bytes: int) -> int:
    return 1 << max(0, (_CHUNK_BYTES // row_bytes).bit_length() - 1)


def blosc_settings(itemsize: int, *, sealed: bool) -> tuple[str, int, bool]:
    """Compressor, level and shuffle. A sealed chunk is read many times, so it gets more care."""
    return ("lz4hc", 1, itemsize > 1) if sealed else ("lz4", 5, itemsize > 1)


def encode_chunk(rows: Array, *, sealed: bool) -> bytes:
    name, level, shuffle = blosc_settings(rows.itemsize, sealed=sealed)
    flat = np.ascontiguousarray(rows).reshape(-1).view(f"u{rows.itemsize}")
    data: bytes = blosc.compress(flat, name.encode(), level, int(shuffle), min(flat.nbytes, 2**20))
    return data + crc32c(data, 0, _KEEP_GIL).to_bytes(_CRC_BYTES, "little")


def encode_column(column: Array) -> list[bytes]:
    """A column as unsealed chunks, of which the last may be short."""
    step = rows_per_chunk(column[0].nbytes)
    return [encode_chunk(column[i : i + step], sealed=False) for i in range(0, len(column), step)]


def check_chunk(chunk: Buffer) -> None:
    view = memoryview(chunk)
    body, stored = view[:-_CRC_BYTES], view[-_CRC_BYTES:]
    if len(body) < _SIZES.size or crc32c(body, 0, _KEEP_GIL) != int.from_bytes(stored, "little"):
        raise BadChunk("a chunk fails its checksum")


def decoded_size(chunk: Buffer) -> int:
    size: int = _SIZES.unpack_from(chunk)[0]
    return size


def decode_chunk(chunk: Buffer, out: Buffer | Array) -> None:
    """Decode a chunk that passed `check_chunk` into exactly as many contiguous bytes."""
    body = memoryview(chunk)[:-_CRC_BYTES]
    target = raw_bytes(out) if isinstance(out, np.ndarray) else out
    # blosc trusts its header, and leaves the rest of a larger buffer as it was.
    if _SIZES.unpack_from(body) != (len(target), len(body)):
        raise BadChunk("a chunk has the wrong size")
    try:
        blosc.decompress(body, target)
    except (RuntimeError, ValueError) as error:
        raise BadChunk(f"a chunk cannot be decoded: {error}") from None


def join_chunks(chunks: list[Buffer] | list[bytes]) -> tuple[Array, Array]:
    """Chunks as two arrays for a frame: their bytes end to end, and their sizes."""
    sizes = np.array([len(chunk) for chunk in chunks], np.int64)
    return np.frombuffer(b"".join(chunks), np.uint8), sizes


def split_chunks(data: Array, sizes: Array) -> list[memoryview]:
    """The reverse of `join_chunks`, with every checksum verified."""
    lengths = sizes.tolist()
    if sum(lengths) != data.nbytes or min(lengths, default=1) <= 0:
        raise BadChunk("the chunks' sizes do not add up")
    view, chunks, position = raw_bytes(data), [], 0
    for length in lengths:
        chunks.append(view[position : position + length])
        check_chunk(chunks[-1])
        position += length
    return chunks
