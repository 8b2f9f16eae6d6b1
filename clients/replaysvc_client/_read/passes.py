"""One pass over a dataset: list its episodes, and then read their windows in order."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, Protocol

import numpy as np

from replaysvc_core.arrays import Array, Columns
from replaysvc_core.assemble import Assembler, Recipe
from replaysvc_core.errors import DatasetGone, NotFound
from replaysvc_core.info import EpisodeInfo, EpisodeQuery
from replaysvc_core.narrowing import FILTERS, reusable
from replaysvc_core.options import (
    Listing,
    PassKeywords,
    SampleOptions,
    check_listing,
    options_without_draws,
)
from replaysvc_core.requests import Channel, GetEpisode, GetTrueRows, ReadWindows
from replaysvc_core.sampling.true_rows import TrueRows, edges_of
from replaysvc_core.threads import in_parallel


class _Readable(Channel, Protocol):
    """What a pass needs of a `DatasetChannel`."""

    def windows(self, request: ReadWindows) -> Recipe: ...

    def episodes(self, query: EpisodeQuery) -> Iterator[EpisodeInfo]: ...


def pass_options(
    what: str, batch_size: Any, length: Any, given: Mapping[str, Any]
) -> tuple[Listing, SampleOptions]:
    """Which episodes and rows to take in turn, and what to read of each window."""
    given = reusable(given)
    options_without_draws(what, PassKeywords, batch_size, length, given)
    cells = {key: value for key, value in given.items() if key not in FILTERS}
    listing = check_listing({key: value for key, value in given.items() if key in FILTERS})
    return listing, options_without_draws(what, PassKeywords, batch_size, length, cells)


def passing(channel: Channel, where: tuple[str, ...], low: Array, high: Array) -> tuple[Array, ...]:
    """The parts of these ranges of step ids that pass, as `TrueRows.runs` gives them."""
    edges = channel.send(GetTrueRows(where)) if where else edges_of(low, high)
    return TrueRows.of(edges).runs(low, high)


def listed_rows(channel: _Readable, listing: Listing) -> TrueRows:
    """The rows that pass, of the episodes that do."""
    listed = ((e.step_id, e.rows) for e in listing.keep(channel.episodes(listing.query)))
    steps, rows = np.fromiter(itertools.chain.from_iterable(listed), np.int64).reshape(-1, 2).T
    _, steps, rows = passing(channel, listing.filters.where, steps, steps + rows)
    return TrueRows.of(edges_of(steps, steps + rows))


def one_pass(channel: _Readable, listing: Listing, options: SampleOptions) -> Iterator[Columns]:
    size, assembler = options.batch_size, Assembler(in_parallel)
    # Each episode's id, and the step ids at which its windows that are still to come start.
    left = collections.deque(_starts(channel, listing, options.length))
    while left:
        taken: list[tuple[str, range]] = []
        steps: list[int] = []
        while left and len(steps) < size:
            taken.append(left.popleft())
            starts, room = taken[-1][1], size - len(steps)
            steps += starts[:room]
            # Not a slice, which would round the stop.
            rest = range(starts.start + room * starts.step, starts.stop, starts.step)
        batch = assembler.assemble(
            channel.windows(ReadWindows.at(np.array(steps), options, strict=False))
        )
        if erased := set(np.array(steps)[batch["sample/lengths"] == 0].tolist()):
            # The budget has overtaken the pass, so these episodes go on from their first held row.
            held = [
                (id, _still_held(channel, id, starts) if starts[0] in erased else starts)
                for id, starts in taken
            ]
            left.extendleft((id, starts) for id, starts in reversed(held) if starts)
            continue
        if rest:
            left.appendleft((taken[-1][0], rest))
        yield batch


def _starts(channel: _Readable, listing: Listing, length: int) -> Iterator[tuple[str, range]]:
    found = {e.id: (e.step_id, e.rows) for e in listing.keep(channel.episodes(listing.query))}
    ids, (steps, rows) = [*found], np.array([*found.values()], np.int64).reshape(-1, 2).T
    runs, covered = passing(channel, listing.filters.where, steps, steps + rows), range(0)
    for number, first, count in np.stack(runs, 1).tolist():
        if starts := range(covered.stop if first in covered else first, first + count, length):
            covered = range(starts[-1], starts[-1] + length)
            yield ids[number], starts


def _still_held(channel: Channel, id: str, starts: range) -> range:
    try:
        first = channel.send(GetEpisode(id)).step_id
    except DatasetGone:
        raise
    except NotFound:
        return range(0)
    return range(max(first, starts.start + 1), starts.stop, starts.step)
