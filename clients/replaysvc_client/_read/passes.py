"""One pass over a dataset: list its episodes, and then read their windows in order."""

from __future__ import annotations

import collections
from collections.abc import Iterator
from typing import Protocol

import numpy as np

from replaysvc_core.arrays import Columns
from replaysvc_core.assemble import Assembler, Recipe
from replaysvc_core.errors import DatasetGone, NotFound
from replaysvc_core.info import EpisodeInfo, EpisodeQuery
from replaysvc_core.options import Listing, SampleOptions
from replaysvc_core.requests import Channel, GetEpisode, ReadWindows
from replaysvc_core.threads import in_parallel


class _Readable(Channel, Protocol):
    """What a pass needs of a `DatasetChannel`."""

    def windows(self, request: ReadWindows) -> Recipe: ...

    def episodes(self, query: EpisodeQuery) -> Iterator[EpisodeInfo]: ...


def one_pass(channel: _Readable, listing: Listing, options: SampleOptions) -> Iterator[Columns]:
    size, assembler = options.batch_size, Assembler(in_parallel)
    # Each episode's id, and the step ids at which its windows that are still to come start.
    left = collections.deque(
        (episode.id, range(episode.step_id, episode.step_id + episode.rows, options.length))
        for episode in listing.keep(channel.episodes(listing.query))
    )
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


def _still_held(channel: Channel, id: str, starts: range) -> range:
    try:
        first = channel.send(GetEpisode(id)).step_id
    except DatasetGone:
        raise
    except NotFound:
        return range(0)
    return range(max(first, starts.start + 1), starts.stop, starts.step)
