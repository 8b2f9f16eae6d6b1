"""Block tables on a device, all in one tensor, so that a batch of frames is one gather there."""

from __future__ import annotations

import dataclasses
import threading
import weakref
from collections.abc import Mapping

import numpy as np
import torch

from replaysvc_client._read.cache import ChunkCache
from replaysvc_client.torch._devices import to_tensor
from replaysvc_core.arrays import Array
from replaysvc_core.kernel.layouts import BLOCK_BYTES, BlockTable, blocks_in
from replaysvc_core.ranges import groups, spread

# The rest of a stream's cache is for its mirror, and for the newest rows, which no table has yet.
_SHARE = 7 / 8
# A block's number on the device is an int32.
_MOST_BLOCKS = 2**31


@dataclasses.dataclass
class Place:
    """Where a table is in the tensor, counted in blocks: first its blocks, and then its index."""

    start: int
    stop: int
    is_filled: bool = False


class DeviceTables:
    """Any thread may find a table a place. Only the thread that takes batches calls the device."""

    def __init__(self, cache: ChunkCache | None) -> None:
        self._cache, self._capacity = cache, 0
        self._memory: torch.Tensor | None = None
        # A place is free again once its table has gone. The lock protects these and `_capacity`.
        self._places = weakref.WeakKeyDictionary[BlockTable, Place]()
        self._lock = threading.Lock()

    def place(self, table: BlockTable) -> Place | None:
        """None if there is no room for it."""
        with self._lock:
            if table in self._places or not self._cache:
                return self._places.get(table)
            if not self._capacity:
                room = int(_SHARE * self._cache.room_for(self))
                self._capacity = min(room // BLOCK_BYTES, _MOST_BLOCKS)
                self._cache.reserve(self, self._capacity * BLOCK_BYTES)
            size, start = blocks_in(table.nbytes), 0
            taken = sorted((place.start, place.stop) for place in self._places.values())
            for low, high in [*taken, (self._capacity, 0)]:
                if start + size <= low:
                    return self._places.setdefault(table, Place(start, start + size))
                start = high
            return None

    def frames(
        self, tables: Mapping[int, tuple[BlockTable, Place]], copies: Array, device: torch.device
    ) -> torch.Tensor:
        """The rows of these stretches of tables, as bytes `[rows, ...]` padded to whole blocks."""
        if self._memory is None:
            shape = self._capacity, BLOCK_BYTES // 8
            self._memory = torch.empty(shape, dtype=torch.int64, device=device)
        keys, rows = copies[:, 0].repeat(copies[:, 2]), spread(copies[:, 1], copies[:, 2])
        # For each row: where its index starts, in int16, and where its group does, in blocks.
        plan, words = np.empty((2, len(rows)), np.int64), self._memory.view(torch.int16).view(-1)
        for members in groups(keys):
            table, place = tables[keys[members[0]]]
            width, index_start = table.index.shape[1], place.start + len(table.blocks)
            if not place.is_filled:
                for start, array in ((place.start, table.blocks), (index_start, table.index)):
                    arrived = to_tensor(array.reshape(-1).view(np.int16), device)
                    words[start * BLOCK_BYTES // 2 :][: len(arrived)] = arrived
                place.is_filled = True
            plan[0, members] = index_start * BLOCK_BYTES // 2 + rows[members] * width
            plan[1, members] = place.start + table.starts[rows[members] // table.group_rows]
        index_starts, group_starts = to_tensor(plan, device)
        index = words.unfold(0, width, 1)[index_starts].int() & 0xFFFF
        index += group_starts.int()[:, None]
        return self._memory.index_select(0, index.view(-1)).view(torch.uint8).view(len(rows), -1)
