"""A segment: episodes, or pieces of them, end to end in one immutable zarr v3 group."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from crc32c import crc32c

from replaysvc.storage.files import Files
from replaysvc.storage.row_source import Damaged, RowSource
from replaysvc.storage.zarr_array import BLOCK_ROWS, ArrayLayout, RawArray, ZarrArray, zarr_json
from replaysvc_core.arrays import Array, Columns
from replaysvc_core.batches import ChunkFile
from replaysvc_core.codecs import BadChunk
from replaysvc_core.fields import Field, parse_field
from replaysvc_core.fields.names import SET
from replaysvc_core.mapping import may_keep_maps
from replaysvc_core.messages import Json
from replaysvc_core.ranges import spread
from replaysvc_core.schema import FLAG

# Once this share of a segment has been read, the rest is checked too, to be done with checking.
_CHECK_ALL_FROM = 0.25
# A heap lies in rows of this many bytes, which makes its checksums few.
HEAP_WIDTH = 64
# A smaller heap than this is kept in memory, and a larger one is mapped.
_MAPPED_HEAP = 1 << 14


class SegmentEntry(NamedTuple):
    """How a manifest names a segment. The checksum is that of its top `zarr.json`."""

    name: str
    checksum: int


class Segment(RowSource):
    """Reads one segment's arrays, and checks them against their checksums."""

    is_sealed = True

    def __init__(self, files: Files, directory: Path, entry: SegmentEntry) -> None:
        """Open a segment. Raises BadChunk if even its description cannot be read."""
        self._files = files
        self.path = directory / entry.name
        self.entry = entry
        about = self.description()
        rows = about["rows"]
        self.log_names: list[str] = about["logs"]
        self.fields: dict[str, Field] = {}
        self._data: dict[str, ZarrArray] = {}
        self._raw: dict[str, RawArray] = {}
        self._heaps: dict[str, RawArray] = {}
        # For each heap that has passed its checksums: its bytes, unless they cannot be kept.
        self._sound_heaps: dict[str, Array | None] = {}

        def shard(layout: ArrayLayout) -> ZarrArray:
            return ZarrArray(files, self.path, layout, about["checksums"][layout.path])

        for name, spec in about["fields"].items():
            path, step, raw = spec.pop("path"), spec.pop("chunk_rows"), spec.pop("raw", False)
            if text := spec.pop("text", None):
                layout = heap_layout(**text)
                self._heaps[name] = RawArray(
                    files, self.path, layout, about["checksums"][layout.path]
                )
            self.fields[name] = FLAG if name.startswith(SET) else parse_field(name, spec)
            field = self.fields[name].stored
            codec = None if raw else field.codec
            layout = ArrayLayout(path, field.dtype.name, (rows, *field.shape), step, codec)
            if raw:
                self._raw[name] = RawArray(files, self.path, layout, about["checksums"][path])
            else:
                self._data[name] = shard(layout)
        self._meta = {
            name: shard(ArrayLayout(f"meta/{name}", **spec)) for name, spec in about["meta"].items()
        }
        large = [name for name, field in self.fields.items() if field.storage == "chunks"]
        super().__init__(rows, about["bytes"], {n: self._data[n].layout.chunk_rows for n in large})
        # The small fields that must be decoded into memory to be read, and their size there.
        self.compressed = self._data.keys() - large
        self.decoded_bytes = rows * sum(
            self.fields[name].stored.row_bytes for name in self.compressed
        )
        # The blocks of the raw arrays that have not been checked, and the rows found damaged.
        self._unchecked = np.full(-(-rows // BLOCK_ROWS), bool(self._raw))
        self._bad: dict[str, Array] = {}

    def description(self) -> Json:
        """The attributes of its group, read anew. Raises BadChunk."""
        try:
            text = self._files.read(self.path / "zarr.json")
        except FileNotFoundError:
            raise BadChunk("the segment is missing") from None
        if crc32c(text) != self.entry.checksum:
            raise BadChunk("the segment's zarr.json fails its checksum")
        about: Json = json.loads(text)["attributes"]
        return about

    def chunk_sizes(self, name: str, numbers: Sequence[int]) -> list[int]:
        with self._reporting(name):
            return self._data[name].sizes(numbers)

    def read_chunks(self, name: str, numbers: Sequence[int], out: memoryview) -> None:
        with self._reporting(name):
            shard = self._data[name]
            for number, chunk in zip(numbers, shard.read_into(numbers, out), strict=True):
                shard.check(number, chunk)

    def chunk_file(self, name: str) -> ChunkFile:
        """What a reader needs to take a large field's chunks from their file. Raises Damaged."""
        with self._reporting(name):
            return self._data[name].chunk_file()

    def file_size(self, path: str) -> int:
        """Of the file of the array that is at this path within it."""
        arrays = (*self._arrays().values(), *self._heaps.values())
        (shard,) = (array.layout.shard for array in arrays if array.layout.path == path)
        return self._files.size(self.path / shard)

    def read_meta(self) -> Columns:
        meta = {}
        for name, shard in self._meta.items():
            meta[name], sound = shard.read()
            if not sound.all():
                raise BadChunk(f"meta/{name} cannot be read")
        return meta

    def small_columns(self) -> Columns:
        columns = {name: array.map() for name, array in self._raw.items()}
        for name in self.compressed:
            columns[name], sound = self._data[name].read()
            if not sound.all():
                self._bad[name] = ~sound
        return columns

    def forget_checks(self, starts: Array, counts: Array) -> None:
        self._unchecked[_blocks(starts, counts)] = bool(self._raw)
        for name, data in list(self._sound_heaps.items()):
            # A small one is a copy, which no damage to its file reaches.
            if data is None or data.nbytes >= _MAPPED_HEAP:
                self._sound_heaps.pop(name, None)

    def heap(self, name: str) -> Array:
        if (data := self._sound_heaps.get(name)) is None:
            if name not in self._sound_heaps and not self._heaps[name].verify().all():
                raise Damaged(self, f"the heap of field {name!r} is cut off or corrupt")
            data = self._heaps[name].map()
            data = data.copy() if (small := data.nbytes < _MAPPED_HEAP) else data
            self._sound_heaps[name] = data if small or may_keep_maps() else None
        return data

    def check_small(self, starts: Array, counts: Array) -> bool:
        wanted = np.zeros(len(self._unchecked), bool)
        wanted[_blocks(starts, counts)] = True
        if np.count_nonzero(wanted | ~self._unchecked) >= _CHECK_ALL_FROM * len(wanted):
            wanted[:] = True
        if len(numbers := np.flatnonzero(wanted & self._unchecked)):
            for name, array in self._raw.items():
                if not array.sound_blocks(numbers.tolist()).all():
                    self._bad[name] = ~array.verify()
            self._unchecked[numbers] = False
        # In this order, since another thread may be checking too.
        checked, bad = not self._unchecked.any(), self._bad.copy()
        for name, rows in bad.items():
            if rows[spread(starts, counts)].any():
                raise Damaged(self, f"field {name!r} is cut off or corrupt")
        return checked and not bad

    def incomplete(self) -> list[str]:
        """The fields in which a quick look finds damage."""
        arrays = (*self._arrays().items(), *self._heaps.items())
        return [name for name, array in arrays if not array.is_complete()]

    def verify(self) -> Array:
        sound = np.all([shard.verify() for shard in self._arrays().values()], axis=0)
        return np.asarray(sound & all(heap.verify().all() for heap in self._heaps.values()))

    def wrong_metadata(self) -> list[str]:
        """The files, needed only by other zarr readers, that are not what was written."""
        expected = {f"{group}/zarr.json": zarr_json("group") for group in ("data", "meta")}
        for shard in (*self._arrays().values(), *self._heaps.values(), *self._meta.values()):
            expected[f"{shard.layout.path}/zarr.json"] = shard.layout.metadata()
        return [
            path
            for path, text in expected.items()
            if not self._files.exists(self.path / path)
            or self._files.read(self.path / path) != text
        ]

    def _arrays(self) -> dict[str, ZarrArray | RawArray]:
        return {**self._data, **self._raw}


def _blocks(starts: Array, counts: Array) -> Array:
    """The checksummed blocks that these stretches of rows touch."""
    low = starts // BLOCK_ROWS
    return spread(low, (starts + counts - 1) // BLOCK_ROWS + 1 - low)


def heap_layout(path: str, rows: int) -> ArrayLayout:
    return ArrayLayout(path, "uint8", (rows, HEAP_WIDTH), rows, None)
