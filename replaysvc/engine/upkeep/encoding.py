"""How a catalog's columns are laid out in a segment's `meta/` arrays and in the state file."""

import json

import numpy as np

from replaysvc.engine.state.catalog import Catalog
from replaysvc.engine.state.episodes import EpisodeTable
from replaysvc.engine.state.statistics import Counted, Totals
from replaysvc_core.arrays import Array, Columns
from replaysvc_core.messages import Json, Message
from replaysvc_core.sampling.episodes import Ranges
from replaysvc_core.statistics import Moments
from replaysvc_core.tags import Tags


def build_meta(table: EpisodeTable, pieces: Ranges) -> Columns:
    """Each entry carries its whole episode's summary as of now, so the newest one counts."""
    slots, listed = pieces.slots, pieces.slots.tolist()
    meta = {
        "episode_ends": pieces.rows.cumsum(),
        "episode_ids": _pack_text(list(map(table.ids.__getitem__, listed))),
        "first_rows": pieces.first,
        "counts": np.stack(
            [c[slots] for c in (table.serial, table.stop, table.born, table.last)], 1
        ),
        "scores": table.score[slots],
        "times": np.stack([table.started[slots], table.updated[slots]], 1),
    }
    tags = list(map(table.tags.__getitem__, listed))
    if any(tags):
        meta["tags"] = _pack_text([json.dumps(entry) if entry else "" for entry in tags])
    if (follows := table.follows[slots]).any():
        meta["follows"] = follows
    if (undrawn := table.undrawn[slots]).any():
        meta["undrawn"] = undrawn
    if table.logs:
        meta["logs"] = np.stack([sums[slots] for sums in table.logs.values()], 1)
    return meta


def read_pieces(meta: Columns) -> tuple[Array, Array, Array, Array]:
    """For each entry: its serial, its first row and stop, and where it starts in the segment."""
    ends, first = meta["episode_ends"], meta["first_rows"]
    rows = np.diff(ends, prepend=0)
    return meta["counts"][:, 0], first, first + rows, ends - rows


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
        "follows": meta.get("follows", np.zeros_like(serial)),
        "undrawn": meta.get("undrawn", np.zeros(len(serial), np.int8)),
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
    return np.array(list(map(str.encode, texts)), "S").view(np.uint8).reshape(len(texts), -1)


def _unpack_text(column: Array) -> list[str]:
    return [text.decode() for text in column.view(f"S{column.shape[1]}").ravel().tolist()]


def build_state(totals: Totals, answers: Json) -> Message:
    counts = {
        name: (counted.given, counted.moments.rows) for name, counted in totals.fields.items()
    }
    arrays = {
        f"statistics/{name}": counted.moments.values for name, counted in totals.fields.items()
    }
    return Message({"rows": totals.rows, "counts": counts, "answers": answers}, arrays)


def restore_state(catalog: Catalog, state: Message) -> None:
    header, arrays = state.header, state.arrays
    fields = {
        name: Counted(given, Moments(rows, np.array(arrays[f"statistics/{name}"])))
        for name, (given, rows) in header["counts"].items()
    }
    catalog.statistics.totals = Totals(header["rows"], fields)
    catalog.answers.load(header.get("answers", {}))
