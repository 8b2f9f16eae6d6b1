"""Views of all of a dataset's episodes, worked out on a copy so that writers are not held up."""

import contextlib
import copy
from typing import Any

import numpy as np

from replaysvc_client._arrays import Array

from .dataset import Dataset
from .listing import Query, matching, next_page, sort_keys, summaries
from .table import EpisodeTable

_SCORE_GROUPS = 120
_LENGTH_BINS = 30


def list_episodes(dataset: Dataset, query: Query) -> dict[str, Any]:
    """Only a filter by tag takes longer than the copy would."""
    with contextlib.nullcontext() if query.tag else dataset.lock:
        table = _copy(dataset) if query.tag else dataset.catalog.table
        slots, cursor = next_page(table, query)
        return {"episodes": _still_held(dataset, table, slots), "next": cursor}


def browse(dataset: Dataset, query: Query, offset: int, text: str) -> dict[str, Any]:
    """The page at `offset` among the episodes that match `query` and have `text` in their id."""
    table = _copy(dataset)
    slots = matching(table, query)
    if text:
        slots = slots[np.array([text in episode for episode in table.ids], bool)[slots]]
    # Past the end, as after a deletion, comes the last page.
    offset = min(offset, max(0, len(slots) - 1) // query.limit * query.limit)
    keys = sort_keys(table, slots, query.sort)
    if query.order == "desc":
        slots, keys = slots[::-1], -keys[::-1]
    page = _still_held(dataset, table, slots[_ranks(keys, offset, query.limit)])
    return {"episodes": page, "offset": offset, "matches": len(slots)}


def profile(dataset: Dataset) -> dict[str, Any]:
    """The scores and lengths of the ended episodes, at a size that does not grow with them."""
    table = _copy(dataset, names=False)
    ended = matching(table, Query(running=False))
    scored = ended[np.isfinite(table.score[ended])]
    return {
        "scores": _score_groups(table.score[scored], table.started[scored]),
        "not_finite": len(ended) - len(scored),
        "lengths": _length_bins(table.stop[ended] - table.first[ended] - 1),
    }


def _copy(dataset: Dataset, names: bool = True) -> EpisodeTable:
    """Only what filters and sorts read is copied, and the ids and tags only with `names`."""
    with dataset.lock:
        table = copy.copy(dataset.catalog.table)
        for name in ("serial", "first", "stop", "score", "started", "running"):
            setattr(table, name, getattr(table, name)[: table.count].copy())
        if names:
            table.ids, table.tags = table.ids.copy(), table.tags.copy()
    return table


def _still_held(dataset: Dataset, table: EpisodeTable, slots: Array) -> list[dict[str, Any]]:
    """The summaries of these slots, less the episodes erased since the table was copied."""
    ids = [table.ids[slot] for slot in slots.tolist()]
    with dataset.lock:
        held = dataset.catalog.table.slots
        return summaries(dataset.catalog, [held[episode] for episode in ids if episode in held])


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
