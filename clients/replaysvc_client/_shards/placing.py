"""Which shard each episode of an upload goes to, and the sending of each shard's share."""

from __future__ import annotations

import contextlib
import dataclasses
import math

import numpy as np

from replaysvc_client._shards.budget import balance
from replaysvc_client._shards.dataset import ShardedDataset
from replaysvc_client._shards.limiting import ShardLimiters
from replaysvc_client._shards.seating import Seating, home
from replaysvc_core.errors import ReplayError
from replaysvc_core.requests import Append, HasEpisodes, R, Request
from replaysvc_core.schema import Table
from replaysvc_core.threads import in_parallel
from replaysvc_core.upload import AppendReply, Runs, Upload


class ShardWriter:
    """A `Channel` to one shard. It brings the others whatever its writes mean for them."""

    def __init__(self, dataset: ShardedDataset, number: int) -> None:
        self._dataset, self._number, self.name = dataset, number, dataset.name

    @property
    def address(self) -> str:
        return repr(self._dataset.ring)

    def send(self, request: Request[R], retry_seconds: float | None = None) -> R:
        dataset = self._dataset

        def attempt() -> R:
            seating = (dataset.agreed if request.creates else dataset.seating)(retry_seconds)
            reply = dataset.shard(seating, self._number).send(request, retry_seconds)
            if isinstance(reply, AppendReply) and reply.asks_balance:
                # The rows are stored, and the shard will ask again.
                with contextlib.suppress(ReplayError):
                    balance(dataset, seating)
            return reply

        return dataset.retrying(attempt, retry_seconds)


class Placer:
    """Takes uploads as one store would. An episode goes where its chain is, or else home."""

    def __init__(self, dataset: ShardedDataset, limiters: ShardLimiters) -> None:
        self._dataset, self._limiters = dataset, limiters
        # The shards of the running episodes whose ids are random.
        self._placed: dict[str, int] = {}

    def append(self, request: Append, seconds: float | None) -> AppendReply:
        """Each episode's rows are stored whole or not at all, but one shard may fail alone."""
        dataset, upload = self._dataset, request.upload
        seating = dataset.agreed(seconds)
        places = self._places(seating, upload, seconds)

        def post(number: int) -> AppendReply:
            share = _with_episodes(upload, {id for id, at in places.items() if at == number})
            return ShardWriter(dataset, number).send(Append(share, request.merge), seconds)

        replies = in_parallel(post, sorted(set(places.values())) or [dataset.live(seating, 0)])
        for id, ends in zip(upload.runs.ids, upload.runs.end.tolist(), strict=True):
            if ends:
                self._placed.pop(id, None)
        leads = [reply.lead for reply in replies if reply.lead is not None]
        allowance = min((r.allowance for r in replies if r.allowance is not None), default=None)
        if allowance is not None and len(leads) < len(replies):
            allowance = math.ceil(
                self._limiters.start_if_due(seating, seconds) / len(seating.shards)
            )
        return AppendReply(
            sum(reply.stored for reply in replies),
            sum(reply.started for reply in replies),
            replies[0].idle_timeout,
            sum(reply.running_episodes for reply in replies),
            sum(leads) if leads else None,
            allowance,
            min(reply.request_bytes for reply in replies),
        )

    def _places(self, seating: Seating, upload: Upload, seconds: float | None) -> dict[str, int]:
        runs, count = upload.runs, len(seating.shards)
        links = {runs.ids[run]: link.episode for run, link in runs.follows.items()}
        ids = list(dict.fromkeys([*links.values(), *upload.touch, *runs.ids]))
        known = self._placed if upload.unique_ids else {}
        places = {id: known[id] for id in ids if id in known}
        if unknown := [id for id in ids if id not in places]:
            # A random id that begins here can be on no shard that is lost.
            starting = {id for id, at in zip(runs.ids, runs.offset, strict=True) if at == 0}
            needed = not (upload.unique_ids and starting.issuperset(unknown))
            found = self._dataset.each(seating, HasEpisodes(unknown), seconds, needed=needed)
            places |= {
                id: n
                for n, has in found.items()
                for id, is_held in zip(unknown, has, strict=True)
                if is_held
            }
        for id in runs.ids:
            if id not in places and links.get(id) in places:
                places[id] = places[links[id]]
            elif id not in places:
                number = home(id, count)
                is_lost = upload.unique_ids and seating.shards[number].is_lost()
                places[id] = self._dataset.live(seating, number) if is_lost else number
        places = {id: places[id] for id in (*upload.touch, *runs.ids) if id in places}
        known.update(places)
        return places


def _with_episodes(upload: Upload, ids: set[str]) -> Upload:
    """The upload with only these episodes' runs, and their rows."""
    touch, runs = [id for id in upload.touch if id in ids], upload.runs
    (kept,) = np.array([id in ids for id in runs.ids], bool).nonzero()
    if len(kept) == len(runs):
        return dataclasses.replace(upload, touch=touch)
    is_kept, numbers = np.isin(np.arange(len(runs)), kept), kept.tolist()
    matrix, tables = runs.matrix[:, kept], list[Table]()
    share = Runs(
        [runs.ids[old] for old in numbers],
        matrix,
        {new: runs.tags[old] for new, old in enumerate(numbers) if old in runs.tags},
        {new: runs.follows[old] for new, old in enumerate(numbers) if old in runs.follows},
    )
    share.table[:] = 0
    for number, table in enumerate(upload.tables):
        its = runs.table == number
        if len(rows := np.flatnonzero(is_kept[its].repeat(runs.rows[its]))):
            share.table[its[kept]] = len(tables)
            tables.append(table.take(rows))
    # The runs keep the order in which they began.
    order = share.first_tick.argsort(kind="stable")
    share.first_tick[order] = share.rows[order].cumsum() - share.rows[order]
    share.last_tick[:] = share.first_tick + np.maximum(share.rows - 1, 0)
    return dataclasses.replace(upload, tables=tables, runs=share, touch=touch)
