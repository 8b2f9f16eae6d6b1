"""The `meta/` columns of a segment: one entry for each episode, or piece of one, in it."""

import json

import numpy as np

from replaysvc_client._arrays import Array, Columns
from replaysvc_client._checks import Tags

from .table import EpisodeTable


def build_meta(table: EpisodeTable, slots: Array, first: Array, stop: Array) -> Columns:
    """Each entry carries its whole episode's summary as of now, so the newest one counts."""
    meta = {
        "episode_ends": (stop - first).cumsum(),
        "episode_ids": _pack_text([table.ids[slot] for slot in slots.tolist()]),
        "first_rows": first,
        "counts": np.stack(
            [c[slots] for c in (table.serial, table.stop, table.born, table.last)], 1
        ),
        "scores": table.score[slots],
        "times": np.stack([table.started[slots], table.updated[slots]], 1),
    }
    tags = [table.tags[slot] for slot in slots.tolist()]
    if any(tags):
        meta["tags"] = _pack_text([json.dumps(entry) if entry else "" for entry in tags])
    if table.logs:
        meta["logs"] = np.stack([sums[slots] for sums in table.logs.values()], 1)
    return meta


def table_columns(meta: Columns) -> Columns:
    serial, stop, born, last = meta["counts"].T
    started, updated = meta["times"].T
    return {
        "serial": serial,
        "stop": stop,
        "born": born,
        "last": last,
        "score": meta["scores"],
        "started": started,
        "updated": updated,
    }


def read_ids(meta: Columns) -> list[str]:
    return _unpack_text(meta["episode_ids"])


def read_tags(meta: Columns) -> list[Tags | None]:
    if "tags" not in meta:
        return [None] * len(meta["scores"])
    texts = _unpack_text(meta["tags"])
    parsed = {text: json.loads(text) if text else None for text in set(texts)}
    return [parsed[text] for text in texts]


def _pack_text(texts: list[str]) -> Array:
    """UTF-8 padded with zeros, since zarr has no string type that every reader knows."""
    return np.array([text.encode() for text in texts], "S").view(np.uint8).reshape(len(texts), -1)


def _unpack_text(column: Array) -> list[str]:
    return [text.decode() for text in column.view(f"S{column.shape[1]}").ravel().tolist()]
