"""The values of mutable fields, in files of records.

A record is one value and a CRC-32C. A reference to it is its file's number and its own. A new value
is a new record, so a crash cannot tear one, and a snapshot can share the files.

A field that is not durable is a cache. Its records are never synced, and are overwritten in place
until their file is frozen, which it is before anyone else gets to use it.
"""

import contextlib
import dataclasses
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from crc32c import crc32c

from replaysvc.storage.files import Files
from replaysvc_core.arrays import Array, BufferPool, raw_bytes
from replaysvc_core.errors import NotFound

RECORD_BITS = 32
CHECKSUM_BYTES = 4
_RECORD_MASK = (1 << RECORD_BITS) - 1
_FILE_BYTES = 64 << 20
_POOL = BufferPool(largest=128 << 20)
# A field's name, the size of its values, and whether they are durable.
_Key = tuple[str, int, bool]


@dataclasses.dataclass
class _Open:
    """The value file that is being appended to."""

    number: int
    descriptor: int
    records: int = 0


def value_file(number: int) -> str:
    return f"values/{number:08d}"


class ValueFiles:
    """Appends and reads the values of one dataset's mutable fields."""

    def __init__(self, files: Files, dataset: Path, next_number: int) -> None:
        self._files = files
        self._dataset = dataset
        directory = dataset / "values"
        names = files.names(directory) if files.exists(directory) else []
        self._sizes = {int(n): files.size(directory / n) for n in names if n.isdigit()}
        self._next = max([next_number, *(number + 1 for number in self._sizes)])
        # Held while a file is written. It protects `_open`, the file that each field is filling.
        self._writing = threading.Lock()
        self._open: dict[_Key, _Open] = {}
        self._closed = False
        # Protects `_sizes`, `_next` and `_held`, and is never held during I/O.
        self._lock = threading.Lock()
        # The files of the records that are written, but that nothing refers to yet.
        self._held: dict[object, set[int]] = {}
        self._filling: set[int] = set()
        # The files whose records may be overwritten. Their lock is held to do so, and to read one.
        self._unfrozen: set[int] = set()
        self._in_place = threading.Lock()

    @contextlib.contextmanager
    def holding(self) -> Iterator[set[int]]:
        """Give this to `write`. Until the block ends, the files written to count as busy."""
        token: object = object()
        with self._lock:
            held = self._held[token] = set()
        try:
            yield held
        finally:
            with self._lock:
                del self._held[token]

    def write(self, name: str, values: Array, held: set[int], *, durable: bool) -> Array:
        """Append a column's values, and return a reference for each."""
        size, records = values[:1].nbytes, _records(values)
        with self._writing:
            if self._closed:
                raise NotFound("the dataset has been closed or deleted")
            key = name, size, durable
            try:
                file = self._open.get(key) or self._start(key)
                with self._lock:
                    held.add(file.number)
                    self._sizes[file.number] += records.nbytes
                refs = (file.number << RECORD_BITS) + file.records + np.arange(len(records))
                records[:, size:] = _checksums(records, refs)
                self._files.write_all(file.descriptor, [records.reshape(-1).data])
                if durable:
                    # Protects the values, before the journal refers to them.
                    self._files.sync(file.descriptor)
            except OSError:
                # Nobody knows where the file ends now.
                self._finish(key)
                raise
            file.records += len(records)
            if file.records * records.shape[1] >= _FILE_BYTES:
                self._finish(key)
        return np.asarray(refs)

    def overwrite(self, refs: Array, values: Array) -> Array:
        """Replace these records' values where that is allowed, and say where it was."""
        with self._in_place:
            allowed = np.isin(refs >> RECORD_BITS, list(self._unfrozen))
            if not allowed.any():
                return allowed
            records = _records(values if allowed.all() else values[allowed])
            refs, width = refs[allowed], records.shape[1]
            records[:, -CHECKSUM_BYTES:] = _checksums(records, refs)
            for number, runs in _runs(refs):
                descriptor = self._files.open_to_overwrite(self._dataset / value_file(number))
                try:
                    for record, start, stop in runs:
                        offset, data = record * width, records[start:stop].reshape(-1).data
                        while data:
                            written = self._files.write_at(descriptor, offset, data)
                            offset, data = offset + written, data[written:]
                finally:
                    self._files.close(descriptor)
        return allowed

    def freeze(self, numbers: Iterable[int] | None = None) -> None:
        """From now on, overwrite nothing in these files; by default, in any that there is."""
        with self._in_place:
            self._unfrozen = set() if numbers is None else self._unfrozen.difference(numbers)

    def read(self, refs: Array, size: int, *, durable: bool) -> tuple[Array, Array]:
        """The bytes of these records' values, and whether each is sound."""
        width = size + CHECKSUM_BYTES
        records = _POOL.lease(len(refs) * width).reshape(len(refs), width)
        with contextlib.nullcontext() if durable else self._in_place:
            for number, runs in _runs(refs):
                try:
                    descriptor = self._files.open(self._dataset / value_file(number))
                except FileNotFoundError:
                    records[refs >> RECORD_BITS == number] = 0
                    continue
                try:
                    for record, start, stop in runs:
                        self._files.fill(
                            descriptor, record * width, records[start:stop].reshape(-1).data
                        )
                finally:
                    self._files.close(descriptor)
        sound = (records[:, size:] == _checksums(records, refs)).all(axis=1)
        return records[:, :size], np.asarray(sound)

    def sizes(self) -> tuple[dict[int, int], set[int], int]:
        """Each file's size, the files that may gain references, and the next file's number."""
        with self._lock:
            return dict(self._sizes), self._filling.union(*self._held.values()), self._next

    def remove(self, number: int) -> None:
        self.freeze([number])
        with contextlib.suppress(FileNotFoundError):
            self._files.remove(self._dataset / value_file(number))
        with self._lock:
            del self._sizes[number]

    def rotate(self, *, close: bool = False) -> None:
        """Later values go to new files; or, with `close`, are refused."""
        with self._writing:
            self._closed |= close
            if close:
                self.freeze()
            for key in list(self._open):
                self._finish(key)

    def _start(self, key: _Key) -> _Open:
        files, directory = self._files, self._dataset / "values"
        files.ensure_directory(directory)
        with self._lock:
            number, self._next = self._next, self._next + 1
            self._filling.add(number)
        try:
            descriptor = files.create(self._dataset / value_file(number))
        except OSError:
            with self._lock:
                self._filling.remove(number)
            raise
        file = self._open[key] = _Open(number, descriptor)
        with self._lock:
            self._sizes[number] = 0
        if not key[2]:
            with self._in_place:
                self._unfrozen.add(number)
        # These protect the file's whole path, which an earlier process may have left unsynced.
        files.sync_path(directory)
        files.sync_path(self._dataset)
        return file

    def _finish(self, key: _Key) -> None:
        if file := self._open.pop(key, None):
            with self._lock:
                self._filling.remove(file.number)
            self._files.close(file.descriptor)


def _records(values: Array) -> Array:
    """A row of bytes for each value, with room for its checksum."""
    size = values[:1].nbytes
    records = _POOL.lease(len(values) * (size + CHECKSUM_BYTES)).reshape(len(values), -1)
    records[:, :size] = np.frombuffer(raw_bytes(values), np.uint8).reshape(-1, size)
    return records


def _runs(refs: Array) -> Iterable[tuple[int, list[tuple[int, int, int]]]]:
    """Each file's runs of consecutive records: the first, and its start and stop in `refs`."""
    starts = np.flatnonzero(np.diff(refs, prepend=-1) != 1).tolist()
    runs: dict[int, list[tuple[int, int, int]]] = {}
    for ref, start, stop in zip(
        refs[starts].tolist(), starts, [*starts[1:], len(refs)], strict=False
    ):
        runs.setdefault(ref >> RECORD_BITS, []).append((ref & _RECORD_MASK, start, stop))
    return runs.items()


def _checksums(records: Array, refs: Array) -> Array:
    """Seeded by the reference, so that zeros and a misplaced record both fail."""
    width, data = records.shape[1], records.reshape(-1).data
    seeds = ((refs >> RECORD_BITS) * 0x01000193 + (refs & _RECORD_MASK)) % _RECORD_MASK + 1
    size = width - CHECKSUM_BYTES
    sums = [
        crc32c(data[start : start + size], seed)
        for start, seed in zip(range(0, len(data), width), seeds.tolist(), strict=True)
    ]
    return np.array(sums, "<u4").view(np.uint8).reshape(-1, CHECKSUM_BYTES)
