"""Episode summaries: filtered, sorted and paged."""

import dataclasses
import json
import math
from typing import Any

import numpy as np

from replaysvc_client._arrays import Array
from replaysvc_client._checks import brief
from replaysvc_client.errors import InvalidInput

from ..sampling.filters import tag_test
from .admission import is_summed
from .catalog import Catalog
from .table import EpisodeTable


@dataclasses.dataclass(frozen=True)
class Query:
    limit: int = 100
    cursor: str | None = None
    sort: str = "time"
    order: str = "asc"
    min_score: float | None = None
    max_score: float | None = None
    min_length: int | None = None
    max_length: int | None = None
    since: float | None = None
    until: float | None = None
    tag: list[str] | None = None
    running: bool | None = None


def json_number(value: float) -> float | str:
    """JSON has no non-finite numbers, so they are written as "NaN", "Infinity", "-Infinity"."""
    return value if math.isfinite(value) else json.dumps(value)


def summaries(catalog: Catalog, slots: list[int]) -> list[dict[str, Any]]:
    table = catalog.table
    logs = [
        (name, table.logs.get(name))
        for name in catalog.schema.fields
        if is_summed(name, catalog.schema)
    ]
    columns = (table.first, table.stop, table.score, table.running, table.started, table.updated)
    return [
        {
            "id": table.ids[slot],
            "rows": stop - first,
            "steps": stop - first - 1,
            "first_row": first,
            "score": json_number(score),
            "running": running,
            "tags": (table.tags[slot] or []).copy(),
            "logs": {
                name: 0.0 if sums is None else json_number(sums.item(slot)) for name, sums in logs
            },
            "started": started,
            "updated": updated,
        }
        for slot, first, stop, score, running, started, updated in zip(
            slots, *(column[slots].tolist() for column in columns), strict=True
        )
    ]


def next_page(table: EpisodeTable, query: Query) -> tuple[Array, str | None]:
    """Its slots, and a cursor. That is a place in the order, so erasures meanwhile skip nothing."""
    slots = matching(table, query)
    sign = -1 if query.order == "desc" else 1
    serials = sign * table.serial[slots]
    keys = sign * sort_keys(table, slots, query.sort)
    if query.cursor is not None:
        key, serial = _parse_cursor(query)
        after = (keys > key) | ((keys == key) & (serials > serial))
        slots, serials, keys = slots[after], serials[after], keys[after]
    more = len(slots) > query.limit
    if more:
        near = keys <= np.partition(keys, query.limit - 1)[query.limit - 1]
        slots, serials, keys = slots[near], serials[near], keys[near]
    page = np.lexsort((serials, keys))[: query.limit]
    cursor = None
    if more:
        cursor = f"{query.sort}_{query.order}_{keys.item(page[-1])!r}_{serials.item(page[-1])}"
    return slots[page], cursor


def matching(table: EpisodeTable, query: Query) -> Array:
    """The slots of the episodes that pass the query's filters, oldest first."""
    slots = table.live()
    for column, low, high in (
        (table.score, query.min_score, query.max_score),
        (table.stop - table.first, query.min_length, query.max_length),
        (table.started, query.since, query.until),
        (table.running, query.running, query.running),
    ):
        if low is not None:
            slots = slots[column[slots] >= low]
        if high is not None:
            slots = slots[column[slots] <= high]
    for tag in query.tag or ():
        has_tag, tags = tag_test(tag), table.tags
        slots = slots[np.array([has_tag(tags[slot]) for slot in slots.tolist()], bool)]
    return slots


def sort_keys(table: EpisodeTable, slots: Array, sort: str) -> Array:
    if sort == "score":
        return np.asarray(np.fmax(table.score[slots], -np.inf))
    column = table.stop - table.first if sort == "length" else table.serial
    return np.asarray(column[slots], np.float64)


def _parse_cursor(query: Query) -> tuple[float, int]:
    try:
        # In a hand-made URL, the + of an exponent arrives as a space.
        sort, order, key, serial = (query.cursor or "").replace(" ", "+").split("_")
        if (sort, order) == (query.sort, query.order) and abs(int(serial)) < 2**63:
            return float(key), int(serial)
    except ValueError:
        pass
    raise InvalidInput(f"cursor {brief(query.cursor)} is not the `next` of a page in this order")
