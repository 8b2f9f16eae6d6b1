"""A place that holds rows: a segment on disk, or a block that is still only in the journal."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from replaysvc.storage.records import StoredTable
from replaysvc_core.arrays import Array, Columns
from replaysvc_core.codecs import CODECS, BadChunk, PackedChunks, clip_starts
from replaysvc_core.fields import Field
from replaysvc_core.strings import pack_strings

_numbers = itertools.count()
_CHUNKS_PER_READ = 64


class Damaged(Exception):
    """A source's stored bytes are not what was written."""

    def __init__(self, source: "RowSource", problem: str) -> None:
        super().__init__(problem)
        self.source = source


class RowSource:
    """Immutable rows: large fields as compressed chunks, and small ones as arrays."""

    is_sealed = False

    def __init__(self, rows: int, nbytes: int, chunk_rows: dict[str, int]) -> None:
        # Unique in this process, so it can name a chunk in a client's cache.
        self.number = 2 * next(_numbers) + self.is_sealed
        self.rows = rows
        self.nbytes = nbytes
        # Rows per chunk for each large field that is here. The others are absent.
        self.chunk_rows = chunk_rows
        self._clip_starts: dict[str, Array] = {}

    def small_columns(self) -> Columns:
        """The small fields that are here, mapped or in memory. `check_small` vouches for rows."""
        return {}

    def check_small(self, starts: Array, counts: Array) -> bool:
        """Raise Damaged unless these stretches of the small fields are sound.

        Returns whether all rows are now known to be, so that no further check is needed.
        """
        return True

    def forget_checks(self, starts: Array, counts: Array) -> None:
        """Have these stretches checked again when next read, since a mapped file can change."""

    def heap(self, name: str) -> Array:
        """The bytes that a field's small column has the spans of. Raises Damaged."""
        raise NotImplementedError

    def chunk_sizes(self, name: str, numbers: Sequence[int]) -> list[int]:
        """The stored sizes of these chunks of a large field. Raises Damaged."""
        raise NotImplementedError

    def read_chunks(self, name: str, numbers: Sequence[int], out: memoryview) -> None:
        """Put the chunks, verified, end to end into as many bytes. Raises Damaged."""
        raise NotImplementedError

    def verify(self) -> Array:
        """For each row, whether all of it can be read."""
        return np.ones(self.rows, bool)

    def clip_starts(self, name: str) -> Array:
        """For each row of a field that has clips, the chunk that holds it. Raises Damaged."""
        if name not in self._clip_starts:
            self._clip_starts[name] = clip_starts(self.chunk_sizes(name, range(self.rows)))
        return self._clip_starts[name]

    def chunks(self, name: str, numbers: Sequence[int]) -> Iterator[memoryview]:
        """Each of these chunks of a large field, as it is stored. Raises Damaged."""
        for at in range(0, len(numbers), _CHUNKS_PER_READ):
            some = numbers[at : at + _CHUNKS_PER_READ]
            sizes = self.chunk_sizes(name, some)
            data = np.empty(sum(sizes), np.uint8).data
            self.read_chunks(name, some, data)
            for size in sizes:
                yield data[:size]
                data = data[size:]

    def decode(self, name: str, field: Field, numbers: Sequence[int]) -> Iterator[Array]:
        """The rows of each of these chunks of a large field. Raises Damaged."""
        codec = CODECS[field.codec]
        for chunk in self.chunks(name, numbers):
            count = codec.decoded_size(chunk) // field.row_bytes
            rows = np.empty((count, *field.shape), field.dtype)
            with self._reporting(name):
                codec.decode_into(chunk, rows)
            yield rows

    def read_rows(self, name: str, field: Field, start: int, stop: int) -> Iterator[Array]:
        """Consecutive rows of a large field that is here, a chunk at a time."""
        step = self.chunk_rows[name]
        numbers: Sequence[int] = range(start // step, (stop - 1) // step + 1)
        if CODECS[field.codec].has_clips:
            numbers = np.unique(self.clip_starts(name)[start:stop]).tolist()
        for number, rows in zip(numbers, self.decode(name, field, numbers), strict=True):
            yield rows[max(0, start - number * step) : stop - number * step]

    @contextlib.contextmanager
    def _reporting(self, name: str) -> Iterator[None]:
        try:
            yield
        except BadChunk as error:
            raise Damaged(self, f"field {name!r}: {error}") from None


class Block(RowSource):
    """The rows of one table of one append, until they are sealed."""

    # The numbers of its rows that are episodes' rows 0.
    firsts: Array = np.zeros(0, np.int64)

    def __init__(self, table: StoredTable) -> None:
        self.small: Columns = {}
        # Those whose `small` column holds spans, as they came.
        self.strings: Columns = {}
        self._heaps: Columns = {}
        self._chunks: dict[str, list[memoryview]] = {}
        nbytes = table.rows
        for name, column in table.columns.items():
            if isinstance(column, PackedChunks):
                self._chunks[name] = column.unpack()
                nbytes += column.data.nbytes
            elif column.dtype.hasobject:
                self.strings[name] = column
                self.small[name], self._heaps[name] = pack_strings(column)
                nbytes += self.small[name].nbytes + self._heaps[name].nbytes
            else:
                self.small[name] = column
                nbytes += column.nbytes
        super().__init__(table.rows, nbytes, table.chunk_rows)

    def small_columns(self) -> Columns:
        return self.small

    def heap(self, name: str) -> Array:
        return self._heaps[name]

    def chunk_sizes(self, name: str, numbers: Sequence[int]) -> list[int]:
        return [len(self._chunks[name][number]) for number in numbers]

    def read_chunks(self, name: str, numbers: Sequence[int], out: memoryview) -> None:
        for number in numbers:
            chunk = self._chunks[name][number]
            out[: len(chunk)] = chunk
            out = out[len(chunk) :]
