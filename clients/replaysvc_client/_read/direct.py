"""Direct reads: a learner on the store's machine takes sealed chunks from the files, mapped.

A map keeps its file's bytes, so erasure and compaction cannot harm a batch that is under way. It
also keeps their disk space, so a thread lets go of the files that the store has deleted.
"""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import logging
import os
import re
import time
import weakref
from collections.abc import Iterable
from typing import cast

from replaysvc_core.assemble import Chunk
from replaysvc_core.batches import (
    CHUNK_BITS,
    CHUNK_MASK,
    SEALED,
    BatchReply,
    ChunkFile,
    machine_digest,
)
from replaysvc_core.codecs import BadChunk, check_chunk
from replaysvc_core.mapping import map_file, may_keep_maps
from replaysvc_core.messages import Buffer
from replaysvc_core.requests import Channel, GetChunkFiles
from replaysvc_core.threads import OnDemand

log = logging.getLogger("replaysvc")

# A store can have a reader open nothing else.
_CHUNK_FILE = re.compile(r"/.*/segments/\d+-[0-9a-f]{16}/data/[^/]+/c(\.0)+", re.DOTALL)
_LOOK_SECONDS = 1.0
_UNUSED_SECONDS = 60.0


class HeldChunks(dict[int, Chunk]):
    """One field's chunks for some batches, by key."""


@dataclasses.dataclass
class _Mapped:
    """A chunk file in memory, and when it was last read."""

    path: str
    data: memoryview
    bounds: list[int]
    checksums: bytes
    used: float = dataclasses.field(default_factory=time.monotonic)

    def chunk(self, number: int) -> memoryview:
        """Raises BadChunk unless it is sound, and the one that was written there."""
        chunk = self.data[self.bounds[number] : self.bounds[number + 1]]
        check_chunk(chunk)
        if chunk[-4:] != self.checksums[4 * number : 4 * number + 4]:
            raise BadChunk("a chunk is not the one that was written there")
        return chunk


class _Files:
    """The files that this process has mapped. Each change is one dict operation, with no lock."""

    def __init__(self) -> None:
        # By epoch, field and segment.
        self._mapped: dict[tuple[str, str, int], _Mapped] = {}
        self._held = weakref.WeakValueDictionary[int, HeldChunks]()
        # The addresses of the stores whose files can be read, and the epochs of those whose can't.
        self._offers: set[str] = set()
        self._failed: set[str] = set()
        self._thread = OnDemand("replaysvc-files")

    def note(self, channel: Channel, reply: BatchReply) -> None:
        """Learn from a reply with plans whether the store's files can be read from here."""
        offered = reply.machine == machine_digest(reply.epoch, "store")
        if offered and reply.epoch not in self._failed:
            self._offers.add(channel.address)
        else:
            self._offers.discard(channel.address)

    def can_read(self, channel: Channel) -> bool:
        return channel.address in self._offers

    def read(
        self,
        channel: Channel,
        epoch: str,
        name: str,
        keys: Iterable[int],
        held: HeldChunks,
    ) -> dict[int, Buffer]:
        """Those of a field's chunks that are in files and sound. `held` is where they will go."""
        self._held[id(held)] = held
        by_segment: dict[int, list[int]] = {}
        for key in keys:
            if key & SEALED:
                by_segment.setdefault(key >> CHUNK_BITS, []).append(key)
        files = {number: self._mapped.get((epoch, name, number)) for number in by_segment}
        if lacking := [number for number, file in files.items() if file is None]:
            files |= self._map(channel, epoch, name, lacking)
        found, now = {}, time.monotonic()
        for number, file in files.items():
            # The store is asked for what is damaged, and so finds out.
            with contextlib.suppress(BadChunk):
                if file:
                    file.used = now
                    found.update({key: file.chunk(key & CHUNK_MASK) for key in by_segment[number]})
        return cast(dict[int, Buffer], found)

    def _map(
        self, channel: Channel, epoch: str, name: str, numbers: list[int]
    ) -> dict[int, _Mapped]:
        found = channel.send(GetChunkFiles(epoch, machine_digest(epoch, "reader"), {name: numbers}))
        mapped = {}
        for number, file in found.get(name, {}).items():
            try:
                mapped[number] = _open(file)
            except OSError as error:
                # A file may have been deleted just now, which says nothing of the others.
                segments = file.path.rpartition("/segments/")[0] + "/segments"
                if not (isinstance(error, FileNotFoundError) and os.path.exists(segments)):
                    log.debug(
                        "%s will send frames, since its files cannot be read: %s",
                        channel.address,
                        error,
                    )
                    self._failed.add(epoch)
                    self._offers.discard(channel.address)
        if may_keep_maps():
            self._mapped.update({(epoch, name, number): file for number, file in mapped.items()})
        self._thread.ensure(self._watch, self._mapped.__len__)
        return mapped

    def _watch(self) -> None:
        dropped = False
        while self._mapped or dropped:
            time.sleep(_LOOK_SECONDS * (1 + len(self._mapped) / 1000))
            # Twice after each drop, since a fetch may have been taking chunks from that file.
            before, dropped = dropped, self._drop_unneeded()
            if dropped or before:
                self._copy_out()

    def _drop_unneeded(self) -> bool:
        oldest, files = time.monotonic() - _UNUSED_SECONDS, self._mapped.copy()
        keys = [key for key, f in files.items() if f.used < oldest or not os.path.exists(f.path)]
        for key in keys:
            del self._mapped[key]
        return bool(keys)

    def _copy_out(self) -> None:
        """Give batches that wait, perhaps for long, their own copies of dropped files' chunks."""
        kept = {id(file.data.obj) for file in self._mapped.copy().values()}
        for reference in self._held.valuerefs():
            for chunk in list((reference() or {}).values()):
                content = chunk.content
                if (
                    not chunk.keep_decoded
                    and type(content) is memoryview
                    and id(content.obj) not in kept
                ):
                    chunk.content = bytes(content)


def _open(file: ChunkFile) -> _Mapped:
    if not _CHUNK_FILE.fullmatch(file.path):
        raise OSError(errno.EINVAL, "not a segment's file", file.path)
    descriptor = os.open(file.path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        data = map_file(descriptor).data
    finally:
        os.close(descriptor)
    return _Mapped(file.path, data, file.bounds, bytes.fromhex(file.checksums))


FILES = _Files()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _Files.__init__(FILES))
