"""Episodes as the viewer lists them: any page, the next in the order, and erasing a selection."""

import dataclasses
from typing import Any

import numpy as np

from replaysvc.api.viewer.queries import EraseQuery, Filters, NeighbourQuery, PageQuery
from replaysvc.api.viewer.source import Source
from replaysvc_core.arrays import Array, json_number
from replaysvc_core.errors import Conflict, NotFound
from replaysvc_core.info import EpisodeFilters, EpisodeInfo, Matches, shown_scores
from replaysvc_core.messages import Json
from replaysvc_core.requests import DescribeEpisodes, EraseEpisodes, GetEpisode, MatchEpisodes
from replaysvc_core.tags import tag_filter
from replaysvc_core.update import ROW_BITS
from replaysvc_core.wire import to_json


def episode_json(episode: EpisodeInfo) -> Json:
    """A summary for the page: tags and step ids as text, which keeps their digits in JavaScript."""
    summary: Json = to_json(episode)
    return summary | {
        "tags": tag_filter(episode.tags),
        "origin": str(episode.step_id - episode.first_row),
        "shown_score": json_number(shown_scores(np.array(episode.score)).item()),
    }


def one_episode(source: Source, id: str) -> Json:
    """The `episode` with the id that it is `followed_by`, or else whether it has been `erased`."""
    try:
        found = source.send(DescribeEpisodes(np.array([source.send(GetEpisode(id)).step_id])))
    except NotFound as error:
        return {"episode": None, "erased": bool(error.details.get("erased"))}
    held = [episode_json(episode) | {"followed_by": later} for episode, later in found]
    return {"episode": held[0] if held else None, "erased": not held}


def described(source: Source, steps: Array) -> dict[int, EpisodeInfo]:
    """By serial, those of these steps' episodes that are held."""
    return {e.step_id >> ROW_BITS: e for e, _ in source.send(DescribeEpisodes(steps))}


def browse(source: Source, query: PageQuery) -> Json:
    """A page of the episodes that match, their number, and the moment at which it was `counted`."""
    found = _matching(source, query)
    count, steps, keys = len(found.rows), found.step_id, _sort_keys(found, query)
    # Past the end, as after a deletion, comes the last page.
    offset = min(query.offset, max(0, count - 1) // query.limit * query.limit)
    if query.order == "desc":
        steps, keys = steps[::-1], -keys[::-1]
    held = described(source, steps := steps[_ranks(keys, offset, query.limit)])
    return {
        "episodes": [episode_json(held[s]) for s in (steps >> ROW_BITS).tolist() if s in held],
        "offset": offset,
        "matches": count,
        "counted": {"moment": found.moment, "matches": count},
    }


def neighbour(source: Source, id: str, query: NeighbourQuery) -> str | None:
    """The id of the next episode that matches, or the previous. This one need not match."""
    here, found = source.send(GetEpisode(id)), _matching(source, query)
    found = found.take(found.step_id >> ROW_BITS != here.step_id >> ROW_BITS)
    own: Any = here.step_id, here.rows, shown_scores(np.array(here.score)), here.started
    columns = found.step_id, found.rows, found.score, found.started
    steps, rows, score, started = (np.append(*pair) for pair in zip(columns, own, strict=True))
    both = Matches(steps, rows, score, started, found.moment)
    by_time = np.lexsort((both.step_id, both.started))
    order = by_time[_sort_keys(both.take(by_time), query).argsort(kind="stable")]
    order = order[::-1] if (query.order == "desc") != query.backward else order
    for step in both.step_id[order[(order == len(found.rows)).argmax() + 1 :]]:
        for episode in described(source, np.array([step])).values():
            return episode.id
    return None


def erase(source: Source, query: EraseQuery) -> int:
    """Erase the episodes that were counted, but none that has begun or changed since then."""
    steps = _matching(source, query, query.moment).step_id
    if len(steps) > query.matches:
        raise Conflict(f"{len(steps)} episodes match now, and not {query.matches}: none was erased")
    return source.send(EraseEpisodes(steps))


def _matching(source: Source, query: Filters, unchanged_since: str | None = None) -> Matches:
    filters = {
        field.name: getattr(query, field.name) for field in dataclasses.fields(EpisodeFilters)
    }
    return source.send(MatchEpisodes(EpisodeFilters(**filters), query.text, unchanged_since))


def _sort_keys(found: Matches, query: Filters) -> Array:
    if query.sort == "score":
        return np.asarray(np.fmax(found.score, -np.inf))
    return np.asarray(
        found.rows if query.sort == "length" else np.arange(len(found.rows)), np.float64
    )


def _ranks(keys: Array, offset: int, limit: int) -> Array:
    """What a stable argsort has from `offset` on, without sorting all the keys."""
    if not len(keys):
        return np.zeros(0, np.int64)
    ends = [offset, min(offset + limit, len(keys)) - 1]
    low, high = np.partition(keys, ends)[ends]
    near = np.flatnonzero((keys >= low) & (keys <= high))
    skipped = offset - np.count_nonzero(keys < low)
    return near[np.argsort(keys[near], kind="stable")][skipped : skipped + limit]
