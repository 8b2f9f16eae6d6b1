"""Episodes as the viewer lists them: any page, the next in the order, and erasing a selection."""

import time

import numpy as np

from replaysvc.api.viewer.queries import EraseQuery, Filters, NeighbourQuery, PageQuery
from replaysvc.engine.dataset import OpenDataset
from replaysvc.engine.read.listing import matching, sort_keys, still_held, summaries, table_copy
from replaysvc.engine.state.catalog import Catalog
from replaysvc.engine.state.episodes import EpisodeTable
from replaysvc_core.arrays import Array, json_number
from replaysvc_core.checks import brief
from replaysvc_core.errors import Conflict, NotFound
from replaysvc_core.info import EpisodeInfo
from replaysvc_core.messages import Json
from replaysvc_core.sampling.chains import after
from replaysvc_core.tags import tag_filter
from replaysvc_core.wire import to_json

# Sums of float32 rewards are right to about this many digits.
_SCORE_DIGITS = 6


def episode_json(episode: EpisodeInfo) -> Json:
    """A summary for the page: tags and step ids as text, which keeps their digits in JavaScript."""
    summary: Json = to_json(episode)
    return summary | {
        "tags": tag_filter(episode.tags),
        "origin": str(episode.step_id - episode.first_row),
        "shown_score": json_number(_rounded(np.array(episode.score)).item()),
    }


def one_episode(catalog: Catalog, id: str) -> Json | None:
    """With the id of the one that it is `followed_by` in its chain. None if it is not held."""
    table = catalog.table
    with catalog.lock:
        if (slot := table.slots.get(id)) is None:
            return None
        later = after(table, np.array([slot])).item()
        followed_by = (table.ids[later] or None) if later < table.count else None
        return episode_json(summaries(catalog, [slot])[0]) | {"followed_by": followed_by}


def browse(catalog: Catalog, query: PageQuery) -> Json:
    """A page of the episodes that match, their number, and the moment at which it was `counted`."""
    counted = time.time()
    table, slots = _matching(catalog, query)
    # Past the end, as after a deletion, comes the last page.
    offset = min(query.offset, max(0, len(slots) - 1) // query.limit * query.limit)
    keys = sort_keys(table, slots, query.sort)
    if query.order == "desc":
        slots, keys = slots[::-1], -keys[::-1]
    page = still_held(catalog, table, slots[_ranks(keys, offset, query.limit)])
    return {
        "episodes": list(map(episode_json, page)),
        "offset": offset,
        "matches": len(slots),
        "counted": {"time": counted, "changes": table.changes, "matches": len(slots)},
    }


def neighbour(dataset: OpenDataset, id: str, query: NeighbourQuery) -> str | None:
    """The id of the next episode that matches, or the previous. This one need not match."""
    table, slots = _matching(dataset.catalog, query)
    if id not in table.ids:
        raise NotFound(f"dataset {dataset.name!r} has no episode {brief(id)}")
    slots = np.union1d(slots, [current := table.ids.index(id)])
    order = slots[sort_keys(table, slots, query.sort).argsort(kind="stable")].tolist()
    place = order.index(current) + (-1 if (query.order == "desc") != query.backward else 1)
    return table.ids[order[place]] if 0 <= place < len(order) else None


def erase(dataset: OpenDataset, query: EraseQuery) -> int:
    """Erase the episodes that were counted, but none that has begun or changed since then."""
    table, slots = _matching(dataset.catalog, query)
    slots = slots[(table.updated[slots] <= query.time) & (table.labelled[slots] <= query.changes)]
    if len(slots) > query.matches:
        raise Conflict(f"{len(slots)} episodes match now, and not {query.matches}: none was erased")
    return dataset.changes.delete_held([table.ids[slot] for slot in slots.tolist()])


def _matching(catalog: Catalog, query: Filters) -> tuple[EpisodeTable, Array]:
    """A copy of the table whose scores are as they are shown, and the slots that match in it."""
    table = table_copy(catalog)
    table.score = _rounded(table.score)
    slots = matching(table, query)
    if query.text:
        slots = slots[np.array([query.text in episode for episode in table.ids], bool)[slots]]
    return table, slots


def _rounded(scores: Array) -> Array:
    """To the digits that are shown, but never coarser than to a whole number."""
    with np.errstate(all="ignore"):
        places = _SCORE_DIGITS - 1 - np.floor(np.log10(np.abs(scores)))
        scale = 10.0 ** np.nan_to_num(places).clip(0, 300)
        return np.asarray(np.rint(scores * scale) / scale)


def _ranks(keys: Array, offset: int, limit: int) -> Array:
    """What a stable argsort has from `offset` on, without sorting all the keys."""
    if not len(keys):
        return np.zeros(0, np.int64)
    ends = [offset, min(offset + limit, len(keys)) - 1]
    low, high = np.partition(keys, ends)[ends]
    near = np.flatnonzero((keys >= low) & (keys <= high))
    skipped = offset - np.count_nonzero(keys < low)
    return near[np.argsort(keys[near], kind="stable")][skipped : skipped + limit]
