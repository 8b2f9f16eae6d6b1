"""How a catalog's columns are laid out in a segment's `meta/` arrays and in the state file."""

import json

import numpy as np

from replaysvc.engine.state.catalog import Catalog
from replaysvc.engine.state.episodes import EpisodeTable
from replaysvc.engine.state.mutable import COLUMN
from replaysvc.engine.state.statistics import Counted, Totals
from replaysvc.sampling.ranges import spread
from replaysvc.storage.records import REFERENCES
from replaysvc_client._core.arrays import Array, Columns
from replaysvc_client._core.checks import Tags
from replaysvc_client._core.frames import Frame
from replaysvc_client._core.info import Moments
from replaysvc_client._core.update import ROW_BITS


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


def capture_mutable(catalog: Catalog) -> Frame:
    """Copies, so that the dataset can go on while they are written."""
    table, mutable = catalog.table, catalog.small_fields.mutable
    if not mutable:
        return Frame()
    live = table.live()
    first, counts = table.first[live], table.stop[live] - table.first[live]
    positions = spread(table.base[live] + first, counts)
    arrays = {f"marks/{name}": column[positions] for name, column in mutable.items()}
    return Frame({}, arrays | {"steps": table.serial[live] << ROW_BITS | first, "rows": counts})


def with_statistics(mutable: Frame, totals: Totals) -> Frame:
    counts = {name: (own.given, own.moments.rows) for name, own in totals.fields.items()}
    arrays = {f"statistics/{name}": own.moments.values for name, own in totals.fields.items()}
    return Frame({"rows": totals.rows, "counts": counts}, mutable.arrays | arrays)


def restore(catalog: Catalog, state: Frame) -> None:
    """Into a catalog that has its episodes. Damage may have cost it some that the state has."""
    header, arrays = state.header, state.arrays
    fields = {
        name: Counted(given, Moments(rows, np.array(arrays[f"statistics/{name}"])))
        for name, (given, rows) in header["counts"].items()
    }
    catalog.statistics.totals = Totals(header["rows"], fields)
    catalog.answers.load(header.get("answers", {}))
    if "steps" not in arrays:
        return
    held, slots, rows = catalog.table.locate(spread(arrays["steps"], arrays["rows"]))
    positions = catalog.table.base[slots] + rows
    if (priorities := arrays.get(f"marks/{COLUMN}")) is not None:
        catalog.priorities.set(slots, rows, positions, priorities[held])
    for name in catalog.schema.mutable:
        catalog.references.put(name, positions, arrays[f"marks/{REFERENCES}{name}"][held])
