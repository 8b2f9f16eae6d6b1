"""How a stream's batches reach a device, and the chunks that it caches there."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from replaysvc_client._read.cache import ChunkCache
from replaysvc_client.torch._device_tables import DeviceTables, Place
from replaysvc_client.torch._devices import Batch, SideStream, is_too_wide, to_device, to_tensor
from replaysvc_core.arrays import Array
from replaysvc_core.assemble import Assembler, Gather, copy_rows
from replaysvc_core.kernel.layouts import ZEROS, BlockTable


@dataclasses.dataclass
class _DeviceChunk:
    """A cached chunk's decoded bytes on a device. Only the stream that made them may use them."""

    tensor: torch.Tensor
    side: SideStream

    def __getitem__(self, span: slice) -> Array:
        """Some bytes on the host, for a mixture in which another source has the field as rows."""
        with self.side.current():
            return self.tensor[span].cpu().numpy()


@dataclasses.dataclass
class _Staged:
    """One large field of one batch, with whatever the device lacks of it in one host array."""

    gather: Gather
    on_device: dict[int, _DeviceChunk]
    # By their keys, the tables that have a place on the device.
    placed: dict[int, tuple[BlockTable, Place]]
    tables: DeviceTables
    # First the whole chunks that are to be cached, and then the rows that are in no cached chunk.
    host: Array
    # The sizes in bytes of those chunks, by key, and of those stretches of rows.
    chunk_sizes: dict[int, int]
    row_sizes: list[int]

    def join(self, side: SideStream) -> torch.Tensor:
        """Copy to the device once, cache the new chunks there, and put the field together."""
        gather, row_bytes = self.gather, self.gather.row_bytes
        sizes = [*self.chunk_sizes.values(), *self.row_sizes]
        arrived = iter(to_tensor(self.host, side.device).split_with_sizes(sizes) if sizes else ())
        cached = dict(self.on_device)
        for key in self.chunk_sizes:
            chunk, decoded = gather.chunks[key], next(arrived)
            # An earlier batch may have brought it since this one was staged.
            if not isinstance(content := chunk.content, _DeviceChunk):
                # A copy, since a view would keep all that came with it alive.
                content = chunk.content = _DeviceChunk(decoded.clone(), side)
            cached[key] = content
        in_tables, dtype = (
            np.isin(gather.copies[:, 0], [*self.placed]),
            getattr(torch, gather.dtype.name),
        )
        if self.placed:
            frames = self.tables.frames(self.placed, gather.copies[in_tables], side.device)
            frames = frames[:, :row_bytes].reshape(-1)
            if in_tables.all():
                return frames.view(dtype).reshape(gather.shape)
            tabled = iter(
                frames.split_with_sizes((gather.copies[in_tables, 2] * row_bytes).tolist())
            )
        pieces = [
            cached[key].tensor[first * row_bytes : (first + rows) * row_bytes]
            if key in cached
            else next(tabled if key in self.placed else arrived)
            for key, first, rows in gather.copies.tolist()
        ]
        return torch.cat(pieces).view(dtype).reshape(gather.shape)


class StagingAssembler(Assembler):
    """Decodes what a cache on a device lacks of each large field. It never calls the device."""

    # Whether this process has made one.
    used = False

    def __init__(self, device: torch.device, cache: ChunkCache | None) -> None:
        super().__init__()
        StagingAssembler.used = True
        self._device, self._tables = device, DeviceTables(cache)

    def _gather(self, gather: Gather) -> Any:
        if is_too_wide(gather.dtype, self._device):
            # It is cached and put together on the host, and narrowed on its way over.
            return super()._gather(gather)
        copies, chunks = gather.copies.tolist(), gather.chunks
        # Each content is read once, since another thread may replace it at any moment.
        cached = {
            k: chunks[k].content for k, _, _ in copies if k > ZEROS and chunks[k].keep_decoded
        }
        on_device = {key: chunk for key, chunk in cached.items() if isinstance(chunk, _DeviceChunk)}
        chunk_sizes = {
            key: chunks[key].codec.decoded_size(chunk) if type(chunk) is bytes else len(chunk)
            for key, chunk in cached.items()
            if key not in on_device
        }
        tables = {k: gather.tables.tables[ZEROS - 1 - k] for k, _, _ in copies if k < ZEROS}
        placed = {k: (t, place) for k, t in tables.items() if (place := self._tables.place(t))}
        others = [copy for copy in copies if copy[0] not in cached and copy[0] not in placed]
        row_sizes = [rows * gather.row_bytes for _, _, rows in others]
        host, start = self._pool.lease(sum(chunk_sizes.values()) + sum(row_sizes)), 0
        for key, size in chunk_sizes.items():
            if type(cached[key]) is bytes:
                chunks[key].codec.decode_into(cached[key], host[start : start + size].data)
            else:
                # A mixture has decoded it on the host already.
                host[start : start + size] = cached[key]
            start += size
        rest = np.array(others, np.int64).reshape(-1, 3)
        copy_rows(chunks, gather.tables, gather.row_bytes, rest, host[start:])
        return _Staged(gather, on_device, placed, self._tables, host, chunk_sizes, row_sizes)


class Delivery:
    """Takes one stream's batches to a device, with at most one copy from the host for each field.

    This runs on the caller's thread, and the stream's own threads only decode. So they depend on
    no current device, and cannot disturb the capture of a CUDA graph.
    """

    def __init__(self, device: torch.device, cache_device: torch.device | None) -> None:
        self._side = SideStream(device)
        # Cached chunks are made, read and freed in this one stream's order, so need no events.
        self._cache_side = self._side
        if cache_device is not None and cache_device != device:
            self._cache_side = SideStream(cache_device)
        self.device = self._side.device
        self.cache_device = None if cache_device is None else self._cache_side.device

    def deliver(self, assembled: Mapping[str, Any]) -> Batch:
        """The batch on the device, in memory that no later batch or cached chunk shares."""
        side, cache_side = self._side, self._cache_side
        arrays = {name: a for name, a in assembled.items() if not isinstance(a, _Staged)}
        joined = {}
        if staged := [name for name in assembled if name not in arrays]:
            with cache_side.current():
                joined = {name: assembled[name].join(cache_side) for name in staged}
            cache_side.hand_over(joined)
        if cache_side.device.type == "cpu":
            arrays |= {name: joined.pop(name).numpy() for name in staged}
        with side.current():
            batch = to_device(arrays, self.device)
        side.hand_over(batch)
        # Between two GPUs, torch orders a copy after the work of both of their current streams.
        batch |= {name: tensor.to(self.device) for name, tensor in joined.items()}
        return {name: batch[name] for name in assembled}
