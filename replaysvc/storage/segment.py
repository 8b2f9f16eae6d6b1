"""A segment: episodes, or pieces of them, end to end in one immutable zarr v3 group."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from crc32c import crc32c

from replaysvc.storage.files import Files, file_name
from replaysvc.storage.row_source import RowSource
from replaysvc.storage.zarr_array import (
    ArrayLayout,
    ZarrArray,
    chunk_checksums,
    encode_shard,
    zarr_json,
)
from replaysvc_client._core.arrays import Array, Columns
from replaysvc_client._core.codecs import BadChunk, rows_per_chunk
from replaysvc_client._core.schema import Field, field_to_json, parse_field


class SegmentEntry(NamedTuple):
    """How a manifest names a segment. The checksum is that of its top `zarr.json`."""

    name: str
    checksum: int


class Segment(RowSource):
    """Reads one segment's arrays, and checks them against their checksums."""

    def __init__(self, files: Files, directory: Path, entry: SegmentEntry) -> None:
        """Open a segment. Raises BadChunk if even its description cannot be read."""
        self._files = files
        self.path = directory / entry.name
        self.entry = entry
        try:
            text = files.read(self.path / "zarr.json")
        except FileNotFoundError:
            raise BadChunk("the segment is missing") from None
        if crc32c(text) != entry.checksum:
            raise BadChunk("the segment's zarr.json fails its checksum")
        about = json.loads(text)["attributes"]
        rows = about["rows"]
        self.log_names: list[str] = about["logs"]
        self.fields: dict[str, Field] = {}
        self._data: dict[str, ZarrArray] = {}

        def shard(layout: ArrayLayout) -> ZarrArray:
            return ZarrArray(files, self.path, layout, about["checksums"][layout.path])

        for name, spec in about["fields"].items():
            path, step = spec.pop("path"), spec.pop("chunk_rows")
            field = self.fields[name] = parse_field(name, spec)
            self._data[name] = shard(
                ArrayLayout(path, field.dtype.name, (rows, *field.shape), step, field.codec)
            )
        self._meta = {
            name: shard(ArrayLayout(f"meta/{name}", **spec)) for name, spec in about["meta"].items()
        }
        large = [name for name, field in self.fields.items() if field.storage == "chunks"]
        super().__init__(rows, about["bytes"], {n: self._data[n].layout.chunk_rows for n in large})

    def chunk_sizes(self, name: str, numbers: Sequence[int]) -> list[int]:
        with self._reporting(name):
            return self._data[name].sizes(numbers)

    def read_chunks(self, name: str, numbers: Sequence[int], out: memoryview) -> None:
        with self._reporting(name):
            shard = self._data[name]
            for number, chunk in zip(numbers, shard.read_into(numbers, out), strict=True):
                shard.check(number, chunk)

    def read_meta(self) -> Columns:
        meta = {}
        for name, shard in self._meta.items():
            meta[name], sound = shard.read()
            if not sound.all():
                raise BadChunk(f"meta/{name} cannot be read")
        return meta

    def read_small(self) -> tuple[Columns, list[str]]:
        """The small fields, and the names of all fields in which a quick look found damage."""
        columns, damaged = {}, []
        for name, shard in self._data.items():
            if name in self.chunk_rows:
                whole = shard.is_complete()
            else:
                columns[name], sound = shard.read()
                whole = bool(sound.all())
            if not whole:
                damaged.append(name)
        return columns, damaged

    def verify(self) -> Array:
        return np.asarray(np.all([shard.verify() for shard in self._data.values()], axis=0))

    def wrong_metadata(self) -> list[str]:
        """The files, needed only by other zarr readers, that are not what was written."""
        expected = {f"{group}/zarr.json": zarr_json("group") for group in ("data", "meta")}
        for shard in (*self._data.values(), *self._meta.values()):
            expected[f"{shard.layout.path}/zarr.json"] = shard.layout.metadata()
        return [
            path
            for path, text in expected.items()
            if not self._files.exists(self.path / path)
            or self._files.read(self.path / path) != text
        ]


def write_segment(
    files: Files,
    directory: Path,
    name: str,
    rows: int,
    fields: Mapping[str, tuple[Field, Iterable[Array]]],
    meta: Columns,
    log_names: list[str],
) -> Segment:
    """Write a segment under a staging name and rename it. The caller syncs `directory`."""
    staging = directory / f".{name}"
    files.make_directory(staging)
    for group in ("data", "meta"):
        files.make_directory(staging / group)
        files.write_file(staging / group / "zarr.json", [zarr_json("group")])
    about: dict[str, Any] = {"rows": rows, "bytes": 0, "logs": log_names, "fields": {}, "meta": {}}
    about["checksums"] = {}

    def write_array(layout: ArrayLayout, stretches: Iterable[Array]) -> None:
        parts = encode_shard(layout, stretches)
        files.make_directory(staging / layout.path)
        files.write_file(staging / layout.path / "zarr.json", [layout.metadata()])
        files.write_file(staging / layout.shard, parts)
        files.sync_path(staging / layout.path)
        about["bytes"] += sum(map(len, parts))
        about["checksums"][layout.path] = chunk_checksums(parts)

    for field_name, (field, stretches) in fields.items():
        step = min(rows, rows_per_chunk(field.row_bytes))
        path = f"data/{file_name(field_name)}"
        layout = ArrayLayout(path, field.dtype.name, (rows, *field.shape), step, field.codec)
        write_array(layout, stretches)
        about["fields"][field_name] = field_to_json(field) | {"path": path, "chunk_rows": step}
    for meta_name, column in meta.items():
        step = min(len(column), rows_per_chunk(column[:1].nbytes))
        layout = ArrayLayout(f"meta/{meta_name}", column.dtype.name, column.shape, step)
        write_array(layout, [column])
        about["meta"][meta_name] = {
            "dtype": layout.dtype,
            "shape": layout.shape,
            "chunk_rows": step,
        }
    text = zarr_json("group", attributes=about)
    files.write_file(staging / "zarr.json", [text])
    # These protect the names inside the segment; each array's directory is synced already.
    for path_in_staging in (staging / "data", staging / "meta", staging):
        files.sync_path(path_in_staging)
    files.rename(staging, directory / name)
    return Segment(files, directory, SegmentEntry(name, crc32c(text)))
