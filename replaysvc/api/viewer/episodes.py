"""Episodes as the viewer lists them: any page, the next in the order, and changing a selection."""

import contextlib
import dataclasses
import hashlib
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

from replaysvc.api.viewer.queries import CountedQuery, Filters, NeighbourQuery, PageQuery, TagEdit
from replaysvc.api.viewer.source import Source
from replaysvc.api.viewer.typed import typed_tags
from replaysvc_core.arrays import Array, json_number
from replaysvc_core.errors import Conflict, NotFound, TooLarge
from replaysvc_core.info import EpisodeFilters, EpisodeInfo, Matches, shown_scores
from replaysvc_core.messages import Json
from replaysvc_core.options import FilterKeywords, check_filters
from replaysvc_core.problems import PROBLEM_KINDS
from replaysvc_core.requests import (
    DescribeEpisodes,
    EditTags,
    EraseEpisodes,
    FindProblems,
    GetEpisode,
    MatchEpisodes,
)
from replaysvc_core.tags import spelt_tags
from replaysvc_core.update import NO_STEP, ROW_BITS
from replaysvc_core.wire import to_json

Q = TypeVar("Q", bound=Filters)
# For so long one request looks through rows for problems. The page then asks again.
SEARCH_SECONDS = 0.5
_MAX_TAGGED, _TAGGED_AT_ONCE = 10_000, 16


def episode_json(episode: EpisodeInfo) -> Json:
    """A summary for the page: tags and step ids as text, which keeps their digits in JavaScript."""
    summary: Json = to_json(episode)
    return summary | {
        "tags": spelt_tags(episode.tags),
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
    """A page of the episodes that match, and what was `counted`, to find just those again."""
    query = _with_typed_tags(source, query)
    unread = source.send(FindProblems(SEARCH_SECONDS)).unread_rows if query.problem else 0
    found = _matching(source, query)
    count, steps, keys = len(found.rows), found.step_id, _sort_keys(found, query)
    counted = {"moment": found.moment, "matches": count, "tag": query.tag or []}
    if query.problem and count:
        counted |= {"digest": _digest(found), "until": found.started.max().item()}
    # Past the end, as after a deletion, comes the last page.
    offset = min(query.offset, max(0, count - 1) // query.limit * query.limit)
    if query.order == "desc":
        steps, keys = steps[::-1], -keys[::-1]
    held = described(source, steps := steps[_ranks(keys, offset, query.limit)])
    return {
        "episodes": [episode_json(held[s]) for s in (steps >> ROW_BITS).tolist() if s in held],
        "problems": to_json(source.send(FindProblems(0, steps)).described) if query.problem else [],
        "unread_rows": unread,
        "offset": offset,
        "matches": count,
        "counted": counted,
    }


def neighbour(source: Source, id: str, query: NeighbourQuery) -> str | None:
    """The id of the next episode that matches, or the previous. This one need not match."""
    found, is_reversed = _matching(source, query), (query.order == "desc") != query.backward
    try:
        here = source.send(GetEpisode(id))
        own: Any = here.step_id, here.rows, shown_scores(np.array(here.score)), here.started
    except NotFound:
        own = NO_STEP if query.step is None else query.step, query.rows, query.score, query.started
    found = found.take(found.step_id >> ROW_BITS != own[0] >> ROW_BITS)
    columns = found.step_id, found.rows, found.score, found.started
    steps, rows, score, started = (np.append(*pair) for pair in zip(columns, own, strict=True))
    both = Matches(steps, rows, score, started, found.moment)
    by_time = np.lexsort((both.step_id, both.started))
    order = by_time[_sort_keys(both.take(by_time), query).argsort(kind="stable")]
    steps = steps[order[::-1] if is_reversed else order]
    # From an episode whose place is not known, the list begins anew.
    start = 0 if own[0] == NO_STEP else (steps == own[0]).argmax() + 1
    for step in steps[start:][steps[start:] != NO_STEP]:
        for episode in described(source, np.array([step])).values():
            return episode.id
    return None


def erase(source: Source, query: CountedQuery) -> int:
    return source.send(EraseEpisodes(_counted(source, query)))


def tag(source: Source, query: CountedQuery, edit: TagEdit) -> int:
    """Gives the number of episodes that have been tagged."""
    if query.matches > _MAX_TAGGED:
        raise TooLarge(f"the viewer tags up to {_MAX_TAGGED:,} episodes at once")
    held = described(source, _counted(source, query)).values()

    def one(episode: EpisodeInfo) -> bool:
        with contextlib.suppress(NotFound):
            source.send(EditTags(episode.id, edit.add, edit.remove))
            return True
        return False

    # Edits that wait together share a sync of the journal.
    with ThreadPoolExecutor(_TAGGED_AT_ONCE, "replaysvc-tags") as threads:
        return sum(threads.map(one, held))


def _counted(source: Source, query: CountedQuery) -> Array:
    """The episodes that were counted, but none that has begun or changed since then."""
    steps = _matching(source, query, query.moment).step_id
    # An episode may turn into an outlier with no change of its own.
    is_other = query.problem and _digest(_matching(source, query)) != query.digest
    if is_other or len(steps) > query.matches:
        raise Conflict("other episodes match now than were counted, so none was changed")
    return steps


def _digest(found: Matches) -> str:
    return hashlib.sha256(np.sort(found.step_id >> ROW_BITS).tobytes()).hexdigest()


def _matching(source: Source, query: Filters, unchanged_since: str | None = None) -> Matches:
    query = _with_typed_tags(source, query)
    filters = {
        field.name: getattr(query, field.name) for field in dataclasses.fields(EpisodeFilters)
    }
    parts = {key: getattr(query, key) for key in ("split", "valid_fraction", "balance")}
    view = check_filters(FilterKeywords, parts)
    found = source.send(
        MatchEpisodes(EpisodeFilters(**filters), query.text, unchanged_since, view=view)
    )
    if not query.problem:
        return found
    problems = source.send(FindProblems(0))
    kinds = [at for at, kind in enumerate(PROBLEM_KINDS) if query.problem in (kind, "any")]
    serials = problems.steps[np.isin(problems.kinds, kinds)] >> ROW_BITS
    return found.take(np.isin(found.step_id >> ROW_BITS, serials))


def _with_typed_tags(source: Source, query: Q) -> Q:
    tags = [tag for text in query.typed or () for tag in typed_tags(source, text)]
    return dataclasses.replace(query, tag=[*(query.tag or ()), *tags] or None, typed=None)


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
