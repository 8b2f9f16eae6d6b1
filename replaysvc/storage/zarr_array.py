"""One zarr v3 array as a single file: a shard of small compressed chunks, or the raw rows."""

import functools
import json
import math
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from replaysvc.storage.files import Files, verified, with_checksum
from replaysvc_core.arrays import DTYPES, Array, raw_bytes
from replaysvc_core.batches import ChunkFile
from replaysvc_core.codecs import CODECS, DEFAULT_CODEC, BadChunk, check_chunk, clip_starts
from replaysvc_core.messages import Buffer, Json, pieces
from replaysvc_core.ranges import grown

_LITTLE_ENDIAN = {"name": "bytes", "configuration": {"endian": "little"}}
_CRC = {"name": "crc32c"}
# A raw array has a checksum for each block of this many rows.
BLOCK_ROWS = 1024


class ArrayLayout(NamedTuple):
    """All that is needed to read an array."""

    path: str
    dtype: str
    shape: Sequence[int]
    chunk_rows: int
    # None for a raw array, which is one chunk.
    codec: str | None = DEFAULT_CODEC

    @property
    def chunks(self) -> int:
        return -(-self.shape[0] // self.chunk_rows)

    @property
    def shard(self) -> str:
        return f"{self.path}/c" + ".0" * len(self.shape)

    @property
    def row_bytes(self) -> int:
        return DTYPES[self.dtype].itemsize * math.prod(self.shape[1:])

    def metadata(self) -> bytes:
        codecs: list[Json] = [_LITTLE_ENDIAN]
        if self.codec:
            codec = CODECS[self.codec]
            # One that keeps files takes the array itself, and not its bytes.
            chain = [*codecs[codec.keeps_files :], codec.zarr_metadata(DTYPES[self.dtype]), _CRC]
            sharding = {
                "chunk_shape": [self.chunk_rows, *self.shape[1:]],
                "codecs": chain,
                "index_codecs": [_LITTLE_ENDIAN, _CRC],
                # At the start, so that a truncated file loses only its last chunks.
                "index_location": "start",
            }
            codecs = [{"name": "sharding_indexed", "configuration": sharding}]
        grid = {"chunk_shape": [self.chunks * self.chunk_rows, *self.shape[1:]]}
        return zarr_json(
            "array",
            shape=list(self.shape),
            data_type=self.dtype,
            chunk_grid={"name": "regular", "configuration": grid},
            chunk_key_encoding={"name": "default", "configuration": {"separator": "."}},
            fill_value=False if self.dtype == "bool" else 0,
            codecs=codecs,
        )


def zarr_json(node_type: str, **entries: Any) -> bytes:
    return json.dumps({"zarr_format": 3, "node_type": node_type, **entries}).encode()


def encode_array(
    layout: ArrayLayout, stretches: Iterable[Array], *, quickly: bool = False
) -> tuple[list[Buffer], str]:
    """The file's parts, from the array's rows in stretches of any length.

    With them come the checksums of its chunks or blocks, in hex, to be kept apart from the file.
    An array that is seldom read may be compressed `quickly`, as unsealed chunks are.
    """
    if layout.codec:
        encode = functools.partial(CODECS[layout.codec].encode, sealed=not quickly)
        chunks = _encode_chunks(layout, encode, stretches)
        sizes = np.array([len(chunk) for chunk in chunks], "<u8")
        offsets = _index_bytes(len(chunks)) + np.cumsum(sizes) - sizes
        index = np.stack([offsets, sizes], axis=1).astype("<u8").tobytes()
        return [b"".join(with_checksum(index)), *chunks], b"".join(
            chunk[-4:] for chunk in chunks
        ).hex()
    (rows,) = stretches
    blocks = pieces([data := raw_bytes(rows)], BLOCK_ROWS * layout.row_bytes)
    return [data], b"".join(with_checksum(block)[-1] for block in blocks).hex()


def _encode_chunks(
    layout: ArrayLayout, encode: Callable[[Array], bytes], stretches: Iterable[Array]
) -> list[bytes]:
    buffer = np.zeros((layout.chunk_rows, *layout.shape[1:]), layout.dtype)
    chunks, filled = [], 0
    for rows in stretches:
        while len(rows):
            count = min(len(rows), len(buffer) - filled)
            if count == len(buffer):
                chunks.append(encode(rows[:count]))
                rows = rows[count:]
                continue
            buffer[filled : filled + count] = rows[:count]
            rows, filled = rows[count:], filled + count
            if filled == len(buffer):
                chunks.append(encode(buffer))
                filled = 0
    if len(chunks) * len(buffer) + filled != layout.shape[0]:
        raise AssertionError(f"{layout.path} was given the wrong number of rows")
    if filled:
        # zarr stores an edge chunk at full size.
        buffer[filled:] = 0
        chunks.append(encode(buffer))
    return chunks


def _index_bytes(chunks: int) -> int:
    return 16 * chunks + 4


def parse_index(data: bytes, chunks: int) -> list[int]:
    """The offset of each chunk, and that of the end. Ours lie end to end, in order."""
    if len(data) != _index_bytes(chunks) or verified(data) is None:
        raise BadChunk("the shard's index fails its checksum")
    bounds = [len(data)]
    for offset, size in np.frombuffer(data[:-4], "<u8").reshape(chunks, 2).tolist():
        if offset != bounds[-1] or not 0 < size < 2**32:
            raise BadChunk("the shard's index lacks a chunk")
        bounds.append(offset + size)
    return bounds


class ZarrArray:
    """Reads a compressed array. It keeps no descriptor open, so any number can be in use."""

    def __init__(self, files: Files, directory: Path, layout: ArrayLayout, checksums: str) -> None:
        self._files = files
        self._checksums = bytes.fromhex(checksums)
        self._path = directory / layout.shard
        self.layout = layout
        self._bounds: list[int] | None = None

    def sizes(self, numbers: Sequence[int]) -> list[int]:
        bounds = self._index()
        return [bounds[number + 1] - bounds[number] for number in numbers]

    def chunk_file(self) -> ChunkFile:
        return ChunkFile(str(self._path), self._index(), self._checksums.hex())

    def read_into(self, numbers: Sequence[int], out: memoryview) -> list[memoryview]:
        """Put these chunks end to end, unverified. Neighbours are read in one call."""
        bounds, chunks = self._index(), []
        descriptor = self._open()
        try:
            position = start = 0
            for at, number in enumerate(numbers, 1):
                stop = position + bounds[number + 1] - bounds[number]
                chunks.append(out[position:stop])
                position = stop
                if at == len(numbers) or numbers[at] != number + 1:
                    self._files.fill(
                        descriptor, bounds[number + 1] - (stop - start), out[start:stop]
                    )
                    start = stop
            return chunks
        finally:
            self._files.close(descriptor)

    def check(self, number: int, chunk: memoryview) -> None:
        """A chunk's own checksum shows that it is whole, but not that it belongs here."""
        check_chunk(chunk)
        if chunk[-4:] != self._checksums[4 * number : 4 * number + 4]:
            raise BadChunk("a chunk is not the one that was written there")

    def read(self) -> tuple[Array, Array]:
        """The whole array, and for each row whether it could be read."""
        rows, step = self.layout.shape[0], self.layout.chunk_rows
        array = np.zeros((self.layout.chunks * step, *self.layout.shape[1:]), self.layout.dtype)
        sound = self._scan(array)
        return array[:rows], sound

    def verify(self) -> Array:
        """For each row, whether it can be read."""
        return self._scan(None)

    def is_complete(self) -> bool:
        """A quick check that reads only the index."""
        try:
            return self._index()[-1] <= self._files.size(self._path)
        except BadChunk:
            return False

    def _scan(self, array: Array | None) -> Array:
        assert self.layout.codec
        step, codec = self.layout.chunk_rows, CODECS[self.layout.codec]
        sound = np.zeros(self.layout.shape[0], bool)
        scratch = np.empty(step * self.layout.row_bytes * codec.growth, np.uint8)
        try:
            numbers = range(self.layout.chunks)
            chunks = self.read_into(numbers, np.empty(sum(self.sizes(numbers)), np.uint8).data)
        except BadChunk:
            return sound
        for number, chunk in enumerate(chunks):
            rows = slice(number * step, (number + 1) * step)
            try:
                self.check(number, chunk)
                # A file was decoded when it came, and its checksum shows that it is the same.
                if not codec.keeps_files:
                    codec.decode_into(chunk, scratch if array is None else array[rows])
            except BadChunk:
                continue
            sound[rows] = True
        return sound & sound[clip_starts(self.sizes(numbers))] if codec.has_clips else sound

    def _index(self) -> list[int]:
        if self._bounds is None:
            index = bytearray(_index_bytes(self.layout.chunks))
            descriptor = self._open()
            try:
                self._files.fill(descriptor, 0, memoryview(index))
            finally:
                self._files.close(descriptor)
            self._bounds = parse_index(bytes(index), self.layout.chunks)
        return self._bounds

    def _open(self) -> int:
        try:
            return self._files.open(self._path)
        except FileNotFoundError:
            raise BadChunk("the shard is missing") from None


class RawArray:
    """Reads an uncompressed array, which can be mapped."""

    def __init__(self, files: Files, directory: Path, layout: ArrayLayout, checksums: str) -> None:
        self._files = files
        self._checksums = bytes.fromhex(checksums)
        self._path = directory / layout.shard
        self.layout = layout
        self._size = layout.shape[0] * layout.row_bytes

    def map(self) -> Array:
        """All rows, unverified. What a damaged file lacks reads as zeros."""
        try:
            descriptor = self._files.open(self._path)
        except FileNotFoundError:
            data = np.zeros(0, np.uint8)
        else:
            try:
                data = self._files.map(descriptor)
            finally:
                self._files.close(descriptor)
        whole = grown(data, self._size)[: self._size]
        return whole.view(self.layout.dtype).reshape(self.layout.shape)

    def sound_blocks(self, numbers: Sequence[int]) -> Array:
        """Whether each of these blocks passes its checksum.

        They are read with plain calls, so that a failing disk gives an error and not a signal.
        """
        sound, step = np.zeros(len(numbers), bool), BLOCK_ROWS * self.layout.row_bytes
        try:
            descriptor = self._files.open(self._path)
        except FileNotFoundError:
            return sound
        try:
            buffer, size = (
                np.empty(min(step, self._size), np.uint8).data,
                self._files.size(self._path),
            )
            for at, number in enumerate(numbers):
                block = buffer[: self._size - number * step]
                if number * step + len(block) <= size:
                    self._files.fill(descriptor, number * step, block)
                    stated = self._checksums[4 * number : 4 * number + 4]
                    sound[at] = with_checksum(block)[-1] == stated
        finally:
            self._files.close(descriptor)
        return sound

    def verify(self) -> Array:
        """For each row, whether it can be read."""
        sound = self.sound_blocks(range(len(self._checksums) // 4))
        return sound.repeat(BLOCK_ROWS)[: self.layout.shape[0]]

    def is_complete(self) -> bool:
        """A quick check that reads only the size."""
        return self._files.exists(self._path) and self._files.size(self._path) >= self._size
