"""Writes a segment: a new one, or an old one again with some fields replaced or left out.

Each is written under a staging name and renamed. The caller syncs the directory that it is in.
"""

import secrets
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from crc32c import crc32c

from replaysvc.storage.files import Files, file_name, share_tree
from replaysvc.storage.row_source import Damaged
from replaysvc.storage.segment import HEAP_WIDTH, Segment, SegmentEntry, heap_layout
from replaysvc.storage.zarr_array import ArrayLayout, encode_array, zarr_json
from replaysvc_core.arrays import Array, Columns
from replaysvc_core.codecs import CODECS, BadChunk, rows_per_chunk
from replaysvc_core.fields import Field, field_to_json
from replaysvc_core.fields.names import SET
from replaysvc_core.messages import Json
from replaysvc_core.ranges import grown


class FieldRows(NamedTuple):
    """One field of a segment, in its stored type. One whose codec keeps files comes as those."""

    field: Field
    stretches: Iterable[Array]
    # If so it is not compressed, and must come as one stretch.
    is_raw: bool = False
    # The bytes that it has the spans of.
    heap: Array | None = None


def write_segment(
    files: Files, path: Path, fields: dict[str, FieldRows], meta: Columns, log_names: list[str]
) -> Segment:
    about = {"rows": int(meta["episode_ends"][-1]), "bytes": 0, "logs": log_names}
    return _write(files, path, about | {"fields": {}, "meta": {}, "checksums": {}}, fields, meta)


def revise_segment(
    files: Files, old: Segment, without: Collection[str], fields: dict[str, FieldRows]
) -> Segment:
    """The same rows under a new name. Arrays that stay are linked, and keep their checksums."""
    try:
        about = old.description()
    except BadChunk as error:
        raise Damaged(old, str(error)) from None
    for name in [name for name in about["fields"] if name.removeprefix(SET) in without]:
        spec = about["fields"].pop(name)
        for path in (part["path"] for part in (spec, spec.get("text")) if part):
            del about["checksums"][path]
            about["bytes"] -= old.file_size(path)
    # Its name sorts as the old one does, since its episodes' summaries are as old.
    name = f"{old.entry.name.partition('-')[0]}-{secrets.token_hex(8)}"
    return _write(files, old.path.with_name(name), about, fields, {}, old.path)


def _write(
    files: Files,
    path: Path,
    about: Json,
    fields: dict[str, FieldRows],
    meta: Columns,
    linked_from: Path | None = None,
) -> Segment:
    staging, rows = path.with_name(f".{path.name}"), about["rows"]
    files.make_directory(staging)
    with files.writing_together() as write:
        for group in ("data", "meta"):
            files.make_directory(staging / group)
            write(staging / group / "zarr.json", [zarr_json("group")])
        for array in about["checksums"]:
            assert linked_from
            share_tree(files, linked_from / array, staging / array)

        def write_array(layout: ArrayLayout, stretches: Iterable[Array]) -> None:
            quickly = layout.path.startswith("meta/")
            parts, checksums = encode_array(layout, stretches, quickly=quickly)
            files.make_directory(staging / layout.path)
            write(staging / layout.path / "zarr.json", [layout.metadata()])
            write(staging / layout.shard, parts)
            about["bytes"] += sum(map(len, parts))
            about["checksums"][layout.path] = checksums

        for name, (field, stretches, is_raw, heap) in fields.items():
            array, stored = f"data/{file_name(name)}", field.stored
            codec = None if is_raw else stored.codec
            step = min(rows, CODECS[codec].chunk_rows(stored.row_bytes)) if codec else rows
            layout = ArrayLayout(array, stored.dtype.name, (rows, *stored.shape), step, codec)
            write_array(layout, stretches)
            where: Json = {"path": array, "chunk_rows": step} | ({} if codec else {"raw": True})
            if heap is not None:
                where["text"] = {"path": f"{array}@text", "rows": len(heap) // HEAP_WIDTH + 1}
                layout = heap_layout(**where["text"])
                write_array(layout, [grown(heap, layout.shape[0] * HEAP_WIDTH)])
            about["fields"][name] = field_to_json(field) | where
        for name, column in meta.items():
            step = min(len(column), rows_per_chunk(column[:1].nbytes))
            write_array(
                ArrayLayout(f"meta/{name}", column.dtype.name, column.shape, step), [column]
            )
            about["meta"][name] = {
                "dtype": column.dtype.name,
                "shape": column.shape,
                "chunk_rows": step,
            }
        text = zarr_json("group", attributes=about)
        write(staging / "zarr.json", [text])
    # These protect the names inside the segment.
    for folder in (*about["checksums"], "data", "meta", "."):
        files.sync_path(staging / folder)
    files.rename(staging, path)
    return Segment(files, path.parent, SegmentEntry(path.name, crc32c(text)))
