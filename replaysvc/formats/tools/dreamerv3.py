"""The replay folder of DreamerV3 in JAX: chunks of each worker's rows, which cross episodes."""

import heapq
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from replaysvc.formats.alignment import Chain, Stretch, delay, with_flags
from replaysvc.formats.columns import channels_last, count_rows, cut_table, require
from replaysvc.formats.containers.npz import open_npz
from replaysvc.formats.episode import Episode, Naming, extras
from replaysvc.formats.job import Job
from replaysvc_client.errors import InvalidInput

NAME = re.compile(r"\d{8}T\d{6}(?:F\d+)?-(\w{22})-(\w{22})-(\d+)")
# The replay's own bookkeeping, and the latents that it caches.
_SPARE = re.compile(r"(stepid|id|reset|consec|deter|stoch|(dyn|enc|dec)/.*)")


class _Chunk(NamedTuple):
    """One file of a replay folder, as its name describes it."""

    path: Path
    uuid: str
    successor: str | None
    length: int | None


def read(files: list[Path], job: Job) -> Iterator[Episode]:
    # The chain that each chunk continues, from when its predecessor has been read.
    waiting: dict[str, Chain] = {}
    chunks = _in_order(files)
    unread = {chunk.uuid for chunk in chunks}
    for chunk in job.each(chunks):
        unread.remove(chunk.uuid)
        chain, stretches, goes_on = waiting.pop(chunk.uuid, Chain()), [], False
        with job.skipping(chunk.path.name):
            stretches += _split(chunk, chain)
            goes_on = chunk.successor in unread and chunk.successor not in waiting
        if goes_on and chunk.successor:
            waiting[chunk.successor] = chain
        else:
            stretches += chain.finish()
        for stretch in stretches:
            with job.skipping(stretch.file):
                yield _episode(stretch, job)


def _in_order(files: list[Path]) -> list[_Chunk]:
    """Oldest first across the workers, so that a budget keeps the newest of each."""
    chunks: dict[str, _Chunk] = {}
    for path in files:
        match = NAME.fullmatch(path.stem)
        chunk = _Chunk(path, path.stem, None, None)
        if match:
            chunk = _Chunk(path, match[1], match[2], int(match[3]))
        # Early versions save a chunk again each time that it has grown.
        rival = chunks.get(chunk.uuid)
        if rival is None or _completeness(chunk) > _completeness(rival):
            chunks[chunk.uuid] = chunk
    successors = {chunk.successor for chunk in chunks.values()}
    ready = sorted(chunks.pop(uuid) for uuid in chunks.keys() - successors)
    order = []
    while ready:
        order.append(heapq.heappop(ready))
        if order[-1].successor in chunks:
            heapq.heappush(ready, chunks.pop(str(order[-1].successor)))
    return order + sorted(chunks.values())


def _completeness(chunk: _Chunk) -> tuple[int, bool]:
    return chunk.length or 0, bool((chunk.successor or "").strip("0"))


def _split(chunk: _Chunk, chain: Chain) -> list[Stretch]:
    table = open_npz(chunk.path).columns
    require(table, "is_first")
    if count_rows(table) < (chunk.length or 0):
        raise InvalidInput(f"it has fewer rows than the {chunk.length} in its name")
    # Early versions also save the part of the buffer that was never written.
    table = cut_table(table, 0, chunk.length)
    lasts = table["is_last"].true_rows() if "is_last" in table else np.zeros(0, np.int64)
    return list(chain.add(chunk.path.name, table, table["is_first"].true_rows(), lasts))


def _episode(stretch: Stretch, job: Job) -> Episode:
    table = stretch.table(job)
    rows = table["is_first"].rows
    if not any(map(job.options.is_action, table)):
        raise InvalidInput(
            "no field is named 'action', and actions must be shifted: name them with "
            "--rename NAME=action, or --rename NAME=action/NAME for each of several"
        )
    # Rewards are saved with the observation that they came with, so only the actions move.
    columns = {
        name: delay(name, column, rows) if job.options.is_action(name) else channels_last(column)
        for name, column in table.items()
    }
    spare = set(filter(_SPARE.fullmatch, table))
    stem = stretch.file.removesuffix(".npz")
    named = NAME.fullmatch(stem)
    episode = Episode(
        # The rest of a chunk's name changes as it fills.
        f"{stem[: named.end(1)] if named else stem}-{stretch.row}",
        f"{stretch.file} from row {stretch.row}",
        with_flags(columns, rows),
        Naming.UNIQUE if named else Naming.NUMBERED,
        specs=extras(spare),
        spare=frozenset(spare),
        place=stretch.place,
    )
    return episode if stretch.has_start else episode.starting_at(0)
