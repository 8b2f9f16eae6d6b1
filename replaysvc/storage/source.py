"""A place that holds rows: a segment on disk, or a block that is still only in the journal."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from replaysvc_client._arrays import Array
from replaysvc_client._chunks import BadChunk, decode_chunk, decoded_size
from replaysvc_client._fields import Field
from replaysvc_client._frames import Buffer

_numbers = itertools.count()
_CHUNKS_PER_READ = 64


class Damaged(Exception):
    """A source's stored bytes are not what was written."""

    def __init__(self, source: "Source", problem: str) -> None:
        super().__init__(problem)
        self.source = source


class Source:
    """Immutable rows. Only large fields are read from here; small ones are kept in memory."""

    def __init__(self, rows: int, nbytes: int, chunk_rows: dict[str, int]) -> None:
        # Unique in this process, so it can name a chunk in a client's cache.
        self.number = next(_numbers)
        self.rows = rows
        self.nbytes = nbytes
        # Rows per chunk for each large field that is here. The others read as zeros.
        self.chunk_rows = chunk_rows

    def read_chunks(self, name: str, numbers: Sequence[int]) -> list[Buffer]:
        """Verified chunks of a large field, for numbers in rising order. Raises Damaged."""
        raise NotImplementedError

    def verify(self) -> Array:
        """For each row, whether all of it can be read."""
        return np.ones(self.rows, bool)

    def read_rows(self, name: str, field: Field, start: int, stop: int) -> Iterator[Array]:
        """Decoded rows of a large field, a chunk at a time."""
        step = self.chunk_rows.get(name)
        if step is None:
            yield np.broadcast_to(np.zeros((), field.dtype), (stop - start, *field.shape))
            return
        numbers = range(start // step, (stop - 1) // step + 1)
        for at in range(0, len(numbers), _CHUNKS_PER_READ):
            some = numbers[at : at + _CHUNKS_PER_READ]
            for number, chunk in zip(some, self.read_chunks(name, some), strict=True):
                rows = np.empty((decoded_size(chunk) // field.row_bytes, *field.shape), field.dtype)
                try:
                    decode_chunk(chunk, rows)
                except BadChunk as error:
                    raise Damaged(self, f"field {name!r}: {error}") from None
                yield rows[max(0, start - number * step) : stop - number * step]


class Block(Source):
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

    def read_chunks(self, name: str, numbers: Sequence[int]) -> list[Buffer]:
        chunks = self._chunks[name]
        return [chunks[number] for number in numbers]
