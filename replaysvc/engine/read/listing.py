"""Episode summaries: filtered, sorted and paged."""

import contextlib
import copy
import re
import time

import numpy as np

from replaysvc.engine.state.catalog import Catalog, is_summed
from replaysvc.engine.state.episodes import EpisodeTable
from replaysvc_core.arrays import Array
from replaysvc_core.checks import brief
from replaysvc_core.errors import InvalidInput
from replaysvc_core.info import (
    EpisodeFilters,
    EpisodeInfo,
    EpisodePage,
    EpisodeQuery,
    Matches,
    shown_scores,
)
from replaysvc_core.options import SampleOptions, is_valid
from replaysvc_core.ranges import distinct
from replaysvc_core.requests import MatchEpisodes
from replaysvc_core.sampling.chains import after, before
from replaysvc_core.sampling.episodes import within_bounds
from replaysvc_core.tags import tag_group, tag_test
from replaysvc_core.update import ROW_BITS, check_step_ids


def summaries(catalog: Catalog, slots: list[int]) -> list[EpisodeInfo]:
    table = catalog.table
    logs = [
        (name, table.logs.get(name))
        for name in catalog.schema.fields
        if is_summed(name, catalog.schema)
    ]
    columns = (table.first, table.stop, table.score, table.running, table.started, table.updated)
    chosen = np.array(slots, np.int64)
    steps, previous = table.serial[chosen] << ROW_BITS | table.first[chosen], before(table, chosen)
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
    if query.cursor:
        key, serial = _parse_cursor(query)
        later = (keys > key) | ((keys == key) & (serials > serial))
        slots, serials, keys = slots[later], serials[later], keys[later]
    more = len(slots) > query.limit
    if more:
        near = keys <= np.partition(keys, query.limit - 1)[query.limit - 1]
        slots, serials, keys = slots[near], serials[near], keys[near]
    page = np.lexsort((serials, keys))[: query.limit]
    cursor = None
    if more:
        cursor = f"{query.sort}_{query.order}_{keys.item(page[-1])!r}_{serials.item(page[-1])}"
    return slots[page], cursor


def matching(table: EpisodeTable, query: EpisodeFilters) -> Array:
    """The slots of the episodes that pass the query's filters, oldest first."""
    slots = table.begun(table.live(), query.since, query.until)
    slots = slots[within_bounds(table, slots, query)]
    if query.id is not None:
        ids = set(query.id)
        slots = slots[np.array([table.ids[slot] in ids for slot in slots.tolist()], bool)]
    if query.where:
        slots = distinct(table.passing(where_of(query), table.held(slots)).slots)
    for tag in query.tag or ():
        has_tag, tags = tag_test(tag), table.tags
        slots = slots[np.array([has_tag(tags[slot]) for slot in slots.tolist()], bool)]
    return slots


def where_of(query: EpisodeFilters) -> tuple[str, ...]:
    return tuple(sorted(set(query.where or ())))


def matches(catalog: Catalog, request: MatchEpisodes) -> Matches:
    view = request.view or SampleOptions(1, 1)
    names = bool(request.text or view.split or view.balance or _reads_names(request.filters))
    now, table = time.time(), table_copy(catalog, names)
    table.score = table.score if request.exact else shown_scores(table.score)
    slots = matching(table, request.filters)
    if request.text:
        slots = slots[np.array([request.text in episode for episode in table.ids], bool)[slots]]
    if view.split:
        is_in = [is_valid(table.ids[slot], view.valid_fraction) for slot in slots.tolist()]
        slots = slots[np.array(is_in, bool) == (view.split == "valid")]
    if key := view.balance:
        slots = slots[np.array([tag_group(table.tags[slot], key) for slot in slots.tolist()], bool)]
    if (moment := request.unchanged_since) is not None:
        if not (found := re.fullmatch(r"([0-9]{1,12}\.[0-9]+)/([0-9]{1,18})", moment)):
            raise InvalidInput(f"{brief(moment)} is not a moment at which episodes were counted")
        is_old = (table.updated <= float(found[1])) & (table.labelled <= int(found[2]))
        slots = slots[is_old[slots]]
    first = table.first[slots]
    steps, rows = table.serial[slots] << ROW_BITS | first, table.stop[slots] - first
    return Matches(
        steps, rows, table.score[slots], table.started[slots], f"{now!r}/{table.changes}"
    )


def described(catalog: Catalog, steps: Array) -> list[tuple[EpisodeInfo, str | None]]:
    table = catalog.table
    with catalog.lock:
        slots = table.by_serial(check_step_ids(steps).ravel() >> ROW_BITS)
        slots = slots[table.first[slots] < table.stop[slots]]
        later = [table.ids[s] or None if s < table.count else None for s in after(table, slots)]
        return list(zip(summaries(catalog, slots.tolist()), later, strict=True))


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
    with contextlib.nullcontext() if _reads_names(query) else catalog.lock:
        table = table_copy(catalog) if _reads_names(query) else catalog.table
        slots, cursor = next_page(table, query)
        return EpisodePage(still_held(catalog, table, slots), cursor)


def _reads_names(query: EpisodeFilters) -> bool:
    return bool(query.tag or query.id)


def table_copy(catalog: Catalog, names: bool = True) -> EpisodeTable:
    """Only what filters and sorts read is copied, and the ids and tags only with `names`."""
    with catalog.lock:
        table = copy.copy(catalog.table)
        for name in (
            "serial",
            "first",
            "stop",
            "score",
            "started",
            "updated",
            "running",
            "labelled",
        ):
            setattr(table, name, getattr(table, name)[: table.count].copy())
        table.true_rows = copy.deepcopy(table.true_rows)
        if names:
            table.ids, table.tags = table.ids.copy(), table.tags.copy()
    return table


def still_held(catalog: Catalog, table: EpisodeTable, slots: Array) -> list[EpisodeInfo]:
    """The summaries of these slots, less the episodes erased since the table was copied."""
    ids = [table.ids[slot] for slot in slots.tolist()]
    with catalog.lock:
        held = catalog.table.slots
        return summaries(catalog, [held[episode] for episode in ids if episode in held])
