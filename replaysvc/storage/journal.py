"""The journal: checksummed records of every change since the manifest was written.

A record is a header and some messages, and is written with one fsync. A file is named
`<file number>-<sequence number of its first record>.log`, and is never written again once a
write to it has failed or its process has ended.
"""

import contextlib
import dataclasses
import re
import struct
from collections.abc import Iterator
from pathlib import Path

from crc32c import crc32c

from replaysvc.storage.files import Files
from replaysvc_core.errors import InvalidInput
from replaysvc_core.messages import Buffer, Message, decode_message, encode_message

_MAGIC = b"RSVCJRN1"
# Magic, sequence number, payload size, payload checksum. The header's own checksum follows.
_HEADER = struct.Struct("<8sQQI")
_HEADER_BYTES = _HEADER.size + 4
_NAME = re.compile(r"(\d+)-(\d+)\.log")


@dataclasses.dataclass(frozen=True)
class Position:
    """Where the records that a manifest does not cover begin."""

    file: int = 0
    sequence: int = 0


@dataclasses.dataclass(frozen=True)
class Gap:
    """Records that cannot be read."""

    file: str
    problem: str


class Journal:
    """A dataset's numbered journal files, of which the last is appended to."""

    def __init__(self, files: Files, directory: Path, start: Position) -> None:
        self._files = files
        self._directory = directory
        self._next_file = start.file
        self._sequence = start.sequence
        self._descriptor: int | None = None
        self._name = ""
        self._size = 0

    def replay(self) -> Iterator[Message | Gap]:
        """Every change from the start position on. Call it once, before `append`."""
        found = [entry for entry in self._list() if entry[0] >= self._next_file]
        for position, (number, first, name) in enumerate(found):
            # A later file that starts at the same number replaces a record whose write failed.
            limit = min((entry[1] for entry in found[position + 1 :]), default=None)
            # After a kill, these bytes may be in the page cache only. A retry will be told that
            # they are stored, so they must reach the disk first.
            self._files.sync_path(self._directory / name)
            data = self._files.read(self._directory / name)
            end = 0
            if first > self._sequence and (limit is None or first <= limit):
                yield self._skip_to(first, found[position - 1][2] if position else name)
            for sequence, messages, stop in _records(name, data):
                if limit is not None and sequence >= limit:
                    break
                if sequence > self._sequence:
                    yield self._skip_to(sequence, name)
                if sequence == self._sequence:
                    yield from messages
                    self._sequence += 1
                end = stop
            if limit is None and not _is_torn(name, data, end):
                yield Gap(name, "the last record fails its checksum")
            self._next_file = number + 1
        if found:
            self._files.sync_path(self._directory)

    def append(self, messages: list[Message]) -> None:
        """Write one record and make it durable. After an OSError it counts as not written."""
        payload: list[Buffer] = []
        for message in messages:
            parts = encode_message(message)
            size = sum(map(len, parts))
            payload += [size.to_bytes(8, "little"), *parts, bytes(-size % 8)]
        checksum = 0
        for part in payload:
            checksum = crc32c(part, checksum)
        size = sum(map(len, payload))
        header = _HEADER.pack(_MAGIC, self._sequence, size, checksum)
        try:
            descriptor = self._open()
            header += _header_checksum(header, self._name, self._size)
            self._files.write_all(descriptor, [header, *payload])
            # This is the fsync behind every acknowledgement.
            self._files.sync(descriptor)
        except OSError:
            self._abandon()
            raise
        self._size += _HEADER_BYTES + size
        self._sequence += 1

    def rotate(self) -> Position:
        """Close the current file. Later records start at the position returned."""
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            self._files.close(descriptor)
        return Position(self._next_file, self._sequence)

    @property
    def is_open(self) -> bool:
        return self._descriptor is not None

    def files_before(self, position: Position) -> list[Path]:
        return [
            self._directory / name for number, _, name in self._list() if number < position.file
        ]

    def first_position(self) -> Position:
        """Where the oldest file on disk begins, for when no manifest says so."""
        found = self._list()
        return Position(*found[0][:2]) if found else Position()

    def _open(self) -> int:
        if self._descriptor is None:
            self._name, self._size = f"{self._next_file:08d}-{self._sequence}.log", 0
            self._next_file += 1
            self._descriptor = self._files.create(self._directory / self._name)
            # Protects the file's name, without which its records would be lost.
            self._files.sync_path(self._directory)
        return self._descriptor

    def _abandon(self) -> None:
        """After a failure nobody knows what the file holds, so the next record goes elsewhere."""
        if self._descriptor is not None:
            with contextlib.suppress(OSError):
                self._files.truncate(self._descriptor, self._size)
                self._files.sync(self._descriptor)
            with contextlib.suppress(OSError):
                self.rotate()

    def _skip_to(self, sequence: int, name: str) -> Gap:
        lost, self._sequence = sequence - self._sequence, sequence
        return Gap(name, f"{lost} journal records are missing or fail their checksum")

    def _list(self) -> list[tuple[int, int, str]]:
        matches = filter(None, map(_NAME.fullmatch, self._files.names(self._directory)))
        return sorted((int(match[1]), int(match[2]), match[0]) for match in matches)


def _header_checksum(header: Buffer, name: str, offset: int) -> bytes:
    """Bound to its place, so that a journal stored as somebody's data is not taken for records."""
    return crc32c(header, crc32c(f"{name}@{offset}".encode())).to_bytes(4, "little")


def _header(name: str, data: bytes, offset: int) -> tuple[int, int, int] | None:
    header = data[offset : offset + _HEADER.size]
    if data[offset + _HEADER.size : offset + _HEADER_BYTES] != _header_checksum(
        header, name, offset
    ):
        return None
    return _HEADER.unpack(header)[1:]


def _records(name: str, data: bytes) -> Iterator[tuple[int, list[Message], int]]:
    """The sound records of a file: sequence number, messages, and the offset of the end."""
    offset = 0
    while (offset := data.find(_MAGIC, offset)) >= 0:
        messages = None
        if header := _header(name, data, offset):
            sequence, size, checksum = header
            stop = offset + _HEADER_BYTES + size
            payload = memoryview(data)[offset + _HEADER_BYTES : stop]
            if len(payload) == size and crc32c(payload) == checksum:
                messages = _messages(payload)
        if messages is None:
            offset += 1
        else:
            yield sequence, messages, stop
            offset = stop


def _messages(payload: memoryview) -> list[Message] | None:
    messages = []
    while payload:
        size = int.from_bytes(payload[:8], "little")
        try:
            messages.append(decode_message(payload[8 : 8 + size]))
        except InvalidInput:
            return None
        payload = payload[8 + size + -size % 8 :]
    return messages


def _is_torn(name: str, data: bytes, offset: int) -> bool:
    """Whether what follows the last sound record is nothing, or a write that a crash cut short."""
    written = len(data.rstrip(b"\0")) - offset
    header = _header(name, data, offset)
    return written < _HEADER_BYTES or (
        header is not None and len(data) - offset < _HEADER_BYTES + header[1]
    )
