"""The chunks of all shards under one set of keys, so that a learner caches them as one store's.

An epoch is those of the shards, joined by plus signs.
"""

from __future__ import annotations

import numpy as np

from replaysvc_client._shards.dataset import ShardedDataset
from replaysvc_client._shards.seating import Seating
from replaysvc_core.arrays import Array
from replaysvc_core.batches import CHUNK_BITS, ChunkFiles, KeyedChunks, SegmentField, machine_digest
from replaysvc_core.codecs import PackedChunks
from replaysvc_core.errors import NotFound
from replaysvc_core.kernel.layouts import ZEROS
from replaysvc_core.requests import GetChunkFiles, GetChunks, GetSegmentField, R, Request

# Below these bits a key has its chunk's number, and whether that is sealed.
_KEPT_BITS = CHUNK_BITS + 1


def joined_keys(own: Array, number: int, count: int, bits: int = _KEPT_BITS) -> Array:
    keys = ((own >> bits) * count + number) << bits | own & (1 << bits) - 1
    return np.where(own == ZEROS, ZEROS, keys)


def _by_shard(
    wanted: dict[str, list[int]], count: int, bits: int = _KEPT_BITS
) -> dict[int, dict[str, list[int]]]:
    found: dict[int, dict[str, list[int]]] = {}
    for name, keys in wanted.items():
        for key in keys:
            turn, number = divmod(key >> bits, count)
            found.setdefault(number, {}).setdefault(name, []).append(
                turn << bits | key & (1 << bits) - 1
            )
    return found


def from_each(
    dataset: ShardedDataset, seating: Seating, asked: dict[int, Request[R]]
) -> dict[int, R]:
    """Raises NotFound if a shard that a plan names has gone, as for rows that have."""
    replies = dataset.each(seating, asked.__getitem__, numbers=asked)
    if len(replies) < len(asked):
        raise NotFound("a shard has gone: plan again")
    return replies


def chunks(dataset: ShardedDataset, seating: Seating, request: GetChunks) -> dict[str, KeyedChunks]:
    epochs = request.epoch.split("+")
    asked = {
        n: GetChunks(epochs[n], keys) for n, keys in _by_shard(request.keys, len(epochs)).items()
    }
    replies, joined = from_each(dataset, seating, dict(asked)), {}
    for name in request.keys:
        parts = {n: reply[name] for n, reply in replies.items() if name in reply}
        keys = [joined_keys(part.keys, n, len(epochs)) for n, part in parts.items()]
        data, sizes = map(
            np.concatenate, zip(*(part.packed for part in parts.values()), strict=True)
        )
        joined[name] = KeyedChunks(np.concatenate(keys), PackedChunks(data, sizes))
    return joined


def chunk_files(dataset: ShardedDataset, seating: Seating, request: GetChunkFiles) -> ChunkFiles:
    epochs = request.epoch.split("+")
    asked = {
        n: GetChunkFiles(epochs[n], machine_digest(epochs[n], "reader"), segments)
        for n, segments in _by_shard(request.segments, len(epochs), 1).items()
    }
    joined: ChunkFiles = {name: {} for name in request.segments}
    for number, reply in from_each(dataset, seating, dict(asked)).items():
        for name, files in reply.items():
            segments = joined_keys(np.array(list(files), np.int64), number, len(epochs), 1)
            joined[name].update(zip(segments.tolist(), files.values(), strict=True))
    return joined


def segment_field(
    dataset: ShardedDataset, seating: Seating, request: GetSegmentField
) -> SegmentField:
    epochs, name = request.epoch.split("+"), request.field
    ((number, own),) = _by_shard({name: [request.segment]}, len(epochs), 1).items()
    asked = GetSegmentField(epochs[number], name, own[name][0])
    return from_each(dataset, seating, {number: asked})[number]
