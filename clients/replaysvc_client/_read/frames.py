"""Where a batch's large fields come from: a block table, the cache, a mapped file, or the store."""

from __future__ import annotations

import functools

import numpy as np

from replaysvc_client._read.cache import ChunkCache
from replaysvc_client._read.direct import FILES, HeldChunks
from replaysvc_client._read.tables import FieldTables
from replaysvc_core.assemble import NO_TABLES, Chunk, Gather, unpack_chunks
from replaysvc_core.batches import CHUNK_BITS, SEALED, BatchReply
from replaysvc_core.codecs import CODECS
from replaysvc_core.kernel.layouts import ZEROS
from replaysvc_core.messages import Buffer
from replaysvc_core.requests import Channel, GetChunks

# Bytes that do not cross the socket count for less.
_MAPPED_DISCOUNT = 4


class Frames:
    """For one fetcher. Without a cache it keeps nothing, and uses no tables."""

    def __init__(self, channel: Channel, cache: ChunkCache | None) -> None:
        self._channel, self._cache = channel, cache
        self._tables: dict[str, FieldTables] = {}
        # For each field, the segments whose chunks the cache has had.
        self._cached: dict[str, set[int]] = {}
        self._received = 0

    def gathers(self, reply: BatchReply) -> tuple[dict[str, Gather], int]:
        """One for each plan, and the bytes that they took. Raises NotFound if a chunk has gone."""
        if not reply.plans:
            return {}, 0
        channel, cache = self._channel, self._cache
        FILES.note(channel, reply)
        if cache:
            # The page cache has the sealed chunks of a store whose files can be read.
            stored = reply.unsealed_bytes if FILES.can_read(channel) else reply.stored_bytes
            cache.fit((channel.address, channel.name), reply.raw_bytes, stored)
        self._received = sum(plan.copies.nbytes for plan in reply.plans.values())
        gathers, missing = {}, {}
        for name in reply.plans:
            gather = gathers[name] = self._with_tables(reply, name)
            keys = set(gather.copies[gather.copies[:, 0] > ZEROS, 0].tolist())
            held = gather.chunks = HeldChunks(cache.find(reply.epoch, name, keys) if cache else {})
            if name in reply.chunks:
                held |= self._keep(reply, name, unpack_chunks(reply.chunks[name], name))
            if FILES.can_read(channel) and (lacking := keys - held.keys()):
                mapped = FILES.read(channel, reply.epoch, name, lacking, held)
                held |= self._keep(reply, name, mapped, mapped=True)
            if lacking := keys - held.keys():
                missing[name] = list(lacking)
        for name, sent in channel.send(GetChunks(reply.epoch, missing)).items() if missing else ():
            gathers[name].chunks |= self._keep(reply, name, unpack_chunks(sent, name))
        return gathers, self._received

    def _with_tables(self, reply: BatchReply, name: str) -> Gather:
        plan = reply.plans[name]
        if not self._cache:
            return Gather(plan.dtype, plan.shape, plan.copies, {}, NO_TABLES)
        if name not in self._tables:
            self._tables[name], self._cached[name] = FieldTables(self._channel, name), set()
        if CODECS[plan.codec].has_clips:
            # No two frames of a video share a block.
            return Gather(plan.dtype, plan.shape, plan.copies, {}, NO_TABLES)
        chunks = functools.partial(
            _for_a_table,
            self._channel,
            self._cache,
            self._cached[name],
            reply.epoch,
            name,
            plan.codec,
        )
        copies, tables = self._tables[name].use(reply.epoch, plan, chunks)
        if cached := self._cached[name]:
            in_tables = plan.copies[copies[:, 0] < ZEROS, 0] >> CHUNK_BITS
            if replaced := cached.intersection(in_tables.tolist()):
                self._cache.forget(reply.epoch, name, replaced)
                cached -= replaced
        return Gather(plan.dtype, plan.shape, copies, {}, tables)

    def _keep(
        self, reply: BatchReply, name: str, data: dict[int, Buffer], mapped: bool = False
    ) -> dict[int, Chunk]:
        codec, cache = CODECS[reply.plans[name].codec], self._cache
        self._received += sum(map(len, data.values())) // (_MAPPED_DISCOUNT if mapped else 1)
        if not cache:
            return {key: Chunk(content, codec) for key, content in data.items()}
        add = functools.partial(cache.add, reply.epoch, name, codec, only_decoded=mapped)
        if not self._tables[name].will_cover:
            self._cached[name] |= {key >> CHUNK_BITS for key in data if key & SEALED}
            return add(data)
        sealed = {key: data.pop(key) for key in list(data) if key & SEALED}
        self._cached[name] |= {key >> CHUNK_BITS for key in sealed if not mapped}
        return add(data) | add(sealed, may_decode=False)


def _for_a_table(
    channel: Channel,
    cache: ChunkCache,
    cached: set[int],
    epoch: str,
    name: str,
    codec: str,
    keys: set[int],
) -> dict[int, Chunk]:
    """Chunks that are on the host. Those that are sent stay cached until the table is made."""
    found = HeldChunks()
    for key, chunk in cache.find(epoch, name, keys).items():
        if isinstance(content := chunk.content, (bytes, np.ndarray)):
            found[key] = Chunk(content, chunk.codec, isinstance(content, np.ndarray))
    data = (
        FILES.read(channel, epoch, name, keys - found.keys(), found)
        if FILES.can_read(channel)
        else {}
    )
    if lacking := list(keys - found.keys() - data.keys()):
        sent = unpack_chunks(channel.send(GetChunks(epoch, {name: lacking}))[name], name)
        found |= cache.add(epoch, name, CODECS[codec], sent, may_decode=False)
        cached.add(lacking[0] >> CHUNK_BITS)
    return found | {key: Chunk(content, CODECS[codec]) for key, content in data.items()}
