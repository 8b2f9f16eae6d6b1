"""Episode summaries: filtered, sorted and paged, and the viewer's figures over all of them."""

import contextlib
import copy
from typing import Any

import numpy as np

from replaysvc.engine.state.catalog import Catalog, is_summed
from replaysvc.engine.state.episodes import EpisodeTable
from replaysvc.sampling.chains import before
from replaysvc_client._core.arrays import Array
from replaysvc_client._core.checks import brief
from replaysvc_client._core.info import EpisodeInfo, EpisodePage, EpisodeQuery, episode_to_json
from replaysvc_client._core.tags import tag_test
from replaysvc_client._core.update import ROW_BITS
from replaysvc_client.errors import InvalidInput

_SCORE_GROUPS = 120
_LENGTH_BINS = 30


def summaries(catalog: Catalog, slots: list[int]) -> list[EpisodeInfo]:
    table = catalog.table
    logs = [
        (name, table.logs.get(name))
        for name in catalog.schema.fields
        if is_summed(name, catalog.schema)
    ]
    columns = (table.first, table.stop, table.score, table.running, table.started, table.updated)
    own = np.array(slots, np.int64)
    steps, previous = table.serial[own] << ROW_BITS | table.first[own], before(table, own)
    return [
        EpisodeInfo(
            id=table.ids[slot],
            rows=stop - first,
            steps=stop - first - 1,
            first_row=first,
            score=score,
            running=running,
            tags=(table.tags[slot] or []).copy(),
            logs={name: 0.0 if sums is None else sums.item(slot) for name, sums in logs},
            started=started,
            updated=updated,
            step_id=step,
            follows=(table.ids[other] or None) if other < table.count else None,
        )
        for slot, step, other, first, stop, score, running, started, updated in zip(
            slots,
            steps.tolist(),
            previous.tolist(),
            *(column[slots].tolist() for column in columns),
            strict=True,
        )
    ]


def next_page(table: EpisodeTable, query: EpisodeQuery) -> tuple[Array, str | None]:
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


def matching(table: EpisodeTable, query: EpisodeQuery) -> Array:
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


def _parse_cursor(query: EpisodeQuery) -> tuple[float, int]:
    try:
        # In a hand-made URL, the + of an exponent arrives as a space.
        sort, order, key, serial = (query.cursor or "").replace(" ", "+").split("_")
        if (sort, order) == (query.sort, query.order) and abs(int(serial)) < 2**63:
            return float(key), int(serial)
    except ValueError:
        pass
    raise InvalidInput(f"cursor {brief(query.cursor)} is not the `next` of a page in this order")


def list_episodes(catalog: Catalog, query: EpisodeQuery) -> EpisodePage:
    """One page. A filter by tag is slow, so it works on a copy and lets writers go on."""
    with contextlib.nullcontext() if query.tag else catalog.lock:
        table = _copy(catalog) if query.tag else catalog.table
        slots, cursor = next_page(table, query)
        return EpisodePage(_still_held(catalog, table, slots), cursor)


def browse(catalog: Catalog, query: EpisodeQuery, offset: int, text: str) -> dict[str, Any]:
    """The page at `offset` among the episodes that match `query` and have `text` in their id."""
    table = _copy(catalog)
    slots = matching(table, query)
    if text:
        slots = slots[np.array([text in episode for episode in table.ids], bool)[slots]]
    # Past the end, as after a deletion, comes the last page.
    offset = min(offset, max(0, len(slots) - 1) // query.limit * query.limit)
    keys = sort_keys(table, slots, query.sort)
    if query.order == "desc":
        slots, keys = slots[::-1], -keys[::-1]
    page = _still_held(catalog, table, slots[_ranks(keys, offset, query.limit)])
    return {"episodes": list(map(episode_to_json, page)), "offset": offset, "matches": len(slots)}


def profile(catalog: Catalog) -> dict[str, Any]:
    """The scores and lengths of the ended episodes, at a size that does not grow with them."""
    table = _copy(catalog, names=False)
    ended = matching(table, EpisodeQuery(running=False))
    scored = ended[np.isfinite(table.score[ended])]
    return {
        "scores": _score_groups(table.score[scored], table.started[scored]),
        "not_finite": len(ended) - len(scored),
        "lengths": _length_bins(table.stop[ended] - table.first[ended] - 1),
    }


def _copy(catalog: Catalog, names: bool = True) -> EpisodeTable:
    """Only what filters and sorts read is copied, and the ids and tags only with `names`."""
    with catalog.lock:
        table = copy.copy(catalog.table)
        for name in ("serial", "first", "stop", "score", "started", "running"):
            setattr(table, name, getattr(table, name)[: table.count].copy())
        if names:
            table.ids, table.tags = table.ids.copy(), table.tags.copy()
    return table


def _still_held(catalog: Catalog, table: EpisodeTable, slots: Array) -> list[EpisodeInfo]:
    """The summaries of these slots, less the episodes erased since the table was copied."""
    ids = [table.ids[slot] for slot in slots.tolist()]
    with catalog.lock:
        held = catalog.table.slots
        return summaries(catalog, [held[episode] for episode in ids if episode in held])


def _ranks(keys: Array, offset: int, limit: int) -> Array:
    """What a stable argsort has from `offset` on, without sorting all the keys."""
    if not len(keys):
        return np.zeros(0, np.int64)
    ends = [offset, min(offset + limit, len(keys)) - 1]
    low, high = np.partition(keys, ends)[ends]
    near = np.flatnonzero((keys >= low) & (keys <= high))
    skipped = offset - np.count_nonzero(keys < low)
    return near[np.argsort(keys[near], kind="stable")][skipped : skipped + limit]


def _score_groups(scores: Array, started: Array) -> list[dict[str, Any]]:
    count = min(len(scores), _SCORE_GROUPS)
    if not count:
        return []
    return [
        {
            "episodes": len(group),
            "started": times.item(0),
            "low": float(group.min()),
            # Dividing first keeps a sum of huge scores finite.
            "mean": float(np.clip((group / len(group)).sum(), group.min(), group.max())),
            "high": float(group.max()),
        }
        for group, times in zip(
            np.array_split(scores, count), np.array_split(started, count), strict=True
        )
    ]


def _length_bins(steps: Array) -> list[dict[str, int]]:
    if not len(steps):
        return []
    low, high = int(steps.min()), int(steps.max())
    widths = (factor * 10**power for power in range(19) for factor in (1, 2, 5))
    width = next(width for width in widths if high // width - low // width < _LENGTH_BINS)
    counts = np.bincount(steps // width - low // width).tolist()
    return [
        {"low": place * width, "high": (place + 1) * width - 1, "episodes": count}
        for place, count in enumerate(counts, low // width)
    ]
