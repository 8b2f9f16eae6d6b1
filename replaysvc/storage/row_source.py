"""A place that holds rows: a segment on disk, or a block that is still only in the journal."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from replaysvc_client._core.arrays import Array
from replaysvc_client._core.codecs import CODECS, BadChunk
from replaysvc_client._core.schema import Field

_numbers = itertools.count()
_CHUNKS_PER_READ = 64


class Damaged(Exception):
    """A source's stored bytes are not what was written."""

    def __init__(self, source: "RowSource", problem: str) -> None:
        super().__init__(problem)
        self.source = source


class RowSource:
    """Immutable rows. Only large fields are read from here; small ones are kept in memory."""

    def __init__(self, rows: int, nbytes: int, chunk_rows: dict[str, int]) -> None:
        # Unique in this process, so it can name a chunk in a client's cache.
        self.number = next(_numbers)
        self.rows = rows
        self.nbytes = nbytes
        # Rows per chunk for each large field that is here. The others read as zeros.
        self.chunk_rows = chunk_rows

    def chunk_sizes(self, name: str, numbers: Sequence[int]) -> list[int]:
        """The stored sizes of these chunks of a large field. Raises Damaged."""
        raise NotImplementedError

    def read_chunks(self, name: str, numbers: Sequence[int], out: memoryview) -> None:
        """Put the chunks, verified, end to end into as many bytes. Raises Damaged."""
        raise NotImplementedError

    def verify(self) -> Array:
        """For each row, whether all of it can be read."""
        return np.ones(self.rows, bool)

    def read_rows(self, name: str, field: Field, start: int, stop: int) -> Iterator[Array]:
        """Decoded rows of a large field, a chunk at a time."""
        step, codec = self.chunk_rows.get(name), CODECS[field.codec]
        if step is None:
            yield np.broadcast_to(np.zeros((), field.dtype), (stop - start, *field.shape))
            return
        numbers = range(start // step, (stop - 1) // step + 1)
        for at in range(0, len(numbers), _CHUNKS_PER_READ):
            some = numbers[at : at + _CHUNKS_PER_READ]
            sizes = self.chunk_sizes(name, some)
            data = np.empty(sum(sizes), np.uint8).data
            self.read_chunks(name, some, data)
            for number, size in zip(some, sizes, strict=True):
                chunk, data = data[:size], data[size:]
                rows = np.empty(
                    (codec.decoded_size(chunk) // field.row_bytes, *field.shape), field.dtype
                )
                with self._reporting(name):
                    codec.decode_into(chunk, rows)
                yield rows[max(0, start - number * step) : stop - number * step]

    @contextlib.contextmanager
    def _reporting(self, name: str) -> Iterator[None]:
        try:
            yield
        except BadChunk as error:
            raise Damaged(self, f"field {name!r}: {error}") from None


class Block(RowSource):
    """The rows of one table of one append, until they are sealed."""

    def __init__(
        self,
        rows: int,
        nbytes: int,
        chunk_rows: dict[str, int],
        chunks: dict[str, list[memoryview]],
    ) -> None:
        super().__init__(rows, nbytes, chunk_rows)
        self._chunks = chunks

    def chunk_sizes(self, name: str, numbers: Sequence[int]) -> list[int]:
        return [len(self._chunks[name][number]) for number in numbers]

    def read_chunks(self, name: str, numbers: Sequence[int], out: memoryview) -> None:
        for number in numbers:
            chunk = self._chunks[name][number]
            out[: len(chunk)] = chunk
            out = out[len(chunk) :]
