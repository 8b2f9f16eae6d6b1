"""Sends each request about a dataset to the shards that it concerns, and merges their replies."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import heapq
import itertools
import logging
import secrets
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from replaysvc_client._channel import DatasetChannel, StoreChannel
from replaysvc_client._read.cache import ChunkCache
from replaysvc_client._read.fetch import Fetcher
from replaysvc_client._shards import merging
from replaysvc_client._shards.dataset import ShardedDataset, share_of
from replaysvc_client._shards.drawing import ShardCombiner, read_windows
from replaysvc_client._shards.ring import Ring, no_chains
from replaysvc_client._shards.schemas import (
    all_fields,
    asking_for,
    copy_schema,
    filled,
    first_settled,
)
from replaysvc_client._shards.writing import ShardedRowQueue
from replaysvc_client._write.row_queue import RowQueue
from replaysvc_core import requests
from replaysvc_core.arrays import Array, Columns
from replaysvc_core.assemble import Recipe
from replaysvc_core.errors import Conflict, InvalidInput, NotFound, ReplayError, Unreachable
from replaysvc_core.fields import Field
from replaysvc_core.fields.names import SET, STEP_ID
from replaysvc_core.identity import DatasetRef
from replaysvc_core.info import (
    BUDGETS,
    LOST_FILE,
    LOST_PROBLEM,
    DatasetInfo,
    DatasetSettings,
    EpisodeInfo,
    EpisodeQuery,
)
from replaysvc_core.requests import R, Request
from replaysvc_core.schema import Table
from replaysvc_core.statistics import FieldStatistics, Summary
from replaysvc_core.threads import in_parallel
from replaysvc_core.update import Update, UpdateReply
from replaysvc_core.upload import AppendReply, Runs, Upload

if TYPE_CHECKING:
    from typing import assert_never

log = logging.getLogger("replaysvc")
# Reads of many episodes do not ask every shard for its fields each time.
_FIELDS_SECONDS = 1.0
_SORT_KEYS: dict[str, Callable[[EpisodeInfo], float]] = {
    "time": lambda episode: episode.started,
    "score": lambda episode: float(np.fmax(episode.score, -np.inf)),
    "length": lambda episode: episode.rows,
}


class ShardedChannel(DatasetChannel):
    """To a dataset on several shards. Rows and batches go straight to and from their own."""

    keeps_chains = False

    def __init__(self, ring: Ring, name: str) -> None:
        self._ring, self._dataset = ring, ShardedDataset(ring, name)
        self.name, self.settings = name, self._dataset.settings
        # The fields of all shards, with the ring's `changes` and the time when they were asked for.
        self._fields: tuple[dict[str, Field], int, float] = {}, -1, 0.0

    @property
    def address(self) -> str:
        return repr(self._ring)

    def send(self, request: Request[R], retry_seconds: float | None = None) -> R:
        self._ring.changes += not isinstance(request, requests.ReadRows)
        return cast(R, self._route(cast(requests.DatasetRequest, request), retry_seconds))

    def identities(self) -> list[str]:
        return [ref.identity for ref in self._dataset.refs if ref.identity]

    def new_episode_id(self) -> str:
        return self._ring.new_id(self._ring.live(secrets.randbelow(len(self._ring)), set()))

    def row_queue(self, pace: bool, max_delay: float) -> RowQueue:
        return ShardedRowQueue(self._dataset, pace, max_delay)

    def fetcher(self, cache: ChunkCache | None, cursor: Any) -> Fetcher:
        return ShardCombiner(self._dataset, cache, cursor)

    def cursor(self) -> list[Any]:
        return in_parallel(StoreChannel.cursor, self._dataset.shards)

    def windows(self, request: requests.ReadWindows) -> Recipe:
        return read_windows(self._dataset, request)

    def episodes(self, query: EpisodeQuery) -> Iterator[EpisodeInfo]:
        def begin(shard: StoreChannel) -> Iterator[EpisodeInfo]:
            # The first page is read here, where a shard that is lost is dealt with.
            episodes = shard.episodes(query)
            return itertools.chain(list(itertools.islice(episodes, 1)), episodes)

        self._ring.changes += 1
        found = self._dataset.read(begin)[0].items()
        listings = [
            map(functools.partial(self._with_global_id, n), listing) for n, listing in found
        ]
        yield from heapq.merge(*listings, key=_SORT_KEYS[query.sort], reverse=query.order == "desc")

    def _route(self, request: requests.DatasetRequest, retry_seconds: float | None) -> Any:
        dataset, ring = self._dataset, self._ring
        match request:
            case requests.ListDatasets():
                return merging.merge_datasets(*self._ask_all(request))
            case requests.GetStatistics(lifetime=True):
                return merging.merge_totals(self._ask_all(request)[0])
            case requests.GetStatistics(episodes):
                return self._statistics(episodes)
            case requests.ListSnapshots():
                return merging.merge_snapshots(self._ask_all(request)[0])
            case requests.GetInfo():
                return self._info()
            case requests.GetSchema():
                if retry_seconds != 0:
                    ring.live(0, set())
                return first_settled(dataset)
            case requests.Configure(settings):
                return self._configure(settings)
            case requests.DeleteDataset() | requests.DeleteSnapshot():
                ring.runner.run(lambda: self._wherever_it_is(request))
                return None
            case requests.Append(upload):
                return self._append(upload)
            case requests.GetProgress(id):
                return dataset.shards[ring.home(id)].send(request)
            case requests.UpdateSteps(update):
                return self._update(update)
            case requests.GetEpisode(id):
                return self._with_global_id(*self._at_episode(id, request))
            case requests.SetTags(id) | requests.DeleteEpisode(id):
                return self._at_episode(id, request)[1]
            case requests.ReadRows():
                return self._read_rows(request)
            case requests.MakeSnapshot(id):
                made = self._on_all_or_none(request, self.name, requests.DeleteSnapshot(id))
                return merging.merge_snapshot(made)
            case requests.Fork(to):
                self._on_all_or_none(request, to, requests.DeleteDataset())
                return None
            case requests.PutWeights() | requests.GetWeights():
                return dataset.writer(0).send(cast(Request[Any], request))
        if TYPE_CHECKING:
            assert_never(request)
        raise ReplayError(f"{request.operation} can be asked of one shard only")

    def _configure(self, settings: DatasetSettings) -> None:
        """Each shard gets an equal share of the budgets, and a part of the limiter."""
        dataset, count = self._dataset, len(self._ring)
        shares = [share_of(settings, number, count) for number in range(count)]
        for key in BUDGETS:
            if 0 < settings.get(key, 0) < count:
                raise InvalidInput(
                    f"{key} is divided among the shards, so it must be {count} or more"
                )
        if any(key in settings for key in BUDGETS) and not settings.get("shrink"):
            self._check_nothing_is_erased(settings, shares)

        def apply() -> None:
            # A shard that has lost the dataset first gets the settings that this call leaves out.
            in_parallel(dataset.prepare, range(count))
            in_parallel(
                lambda n: dataset.shards[n].send(requests.Configure(shares[n])), range(count)
            )
            dataset.record_whole()

        self._ring.runner.run(apply)

    def _info(self) -> DatasetInfo:
        """A shard that has come back without the dataset is reported as damage."""
        found, lost = self._ask_all(requests.GetInfo())
        info, readers = merging.merge_dataset(found, lost), self._dataset.readers
        lacking = [shard.address for shard in readers if shard.address not in (*found, *lost)]
        holder = next(shard for shard in readers if shard.address in found)
        if not (lacking and (sharing := self._dataset.sharing_on(holder))):
            return info
        reports = [
            {"file": f"{LOST_FILE} on {shard}", "problem": LOST_PROBLEM, "episodes": []}
            for shard in lacking
        ]
        return dataclasses.replace(
            info,
            max_steps=sharing["max_steps"],
            max_bytes=sharing["max_bytes"],
            damage=[*info.damage, *reports],
        )

    def _append(self, upload: Upload) -> AppendReply:
        """Each episode's rows are stored whole or not at all, but one shard may fail alone."""
        if any(link.rows is None for link in upload.runs.follows.values()):
            raise no_chains("follows", len(self._ring))
        upload = dataclasses.replace(upload, runs=dataclasses.replace(upload.runs, follows={}))
        homes = list(map(self._ring.home, upload.runs.ids))

        def post(number: int) -> AppendReply:
            copy_schema(self._dataset, number)
            share = _with_runs(upload, [home == number for home in homes])
            return self._dataset.writer(number).send(requests.Append(share))

        replies = in_parallel(post, sorted(set(homes)))
        return AppendReply(sum(r.stored for r in replies), sum(r.started for r in replies))

    def _read_rows(self, request: requests.ReadRows) -> Columns:
        """Fields that only other shards have read as zeros."""
        (known, changes, when), names = self._fields, request.fields
        if changes != self._ring.changes or time.monotonic() - when > _FIELDS_SECONDS:
            changes, known = self._ring.changes, all_fields(self._dataset)
            self._fields = known, changes, time.monotonic()

        def read(some: list[str]) -> tuple[int, Columns]:
            asked = dataclasses.replace(request, fields=names and ["is_first", *some])
            return self._at_episode(request.id, asked)

        (number, arrays), lacking = asking_for(names or [], lambda: all_fields(self._dataset), read)
        wanted = {name: field for name, field in known.items() if not names or name in names}
        arrays = filled(arrays, wanted | lacking, arrays["is_first"].shape)
        if STEP_ID in arrays:
            arrays[STEP_ID] = self._ring.global_ids(arrays[STEP_ID], number)
        return {n: a for n, a in arrays.items() if not names or n in names or n.startswith(SET)}

    def _statistics(self, steps: Array | None) -> dict[str, FieldStatistics]:
        # One shard may hold all of the dataset's extremes.
        keep = Summary.keep_for(self._info().rows)

        def ask(shard: StoreChannel) -> dict[str, Summary]:
            if steps is None:
                return shard.send(requests.GetSummaries(None, keep))
            homes, local = self._ring.local_ids(steps)
            here = homes == self._dataset.readers.index(shard)
            return shard.send(requests.GetSummaries(local[here], keep))

        return merging.merge_summaries(list(self._dataset.read(ask)[0].values()), keep)

    def _update(self, update: Update) -> UpdateReply:
        numbers, steps = self._ring.local_ids(update.step_id)
        update = dataclasses.replace(update, step_id=steps)

        def post(number: int) -> UpdateReply:
            share = update.take(numbers == number)
            try:
                return self._dataset.readers[number].send(requests.UpdateSteps(share))
            except Unreachable as error:
                if not self._ring.allow_lost:
                    raise
                log.warning("an update of %d steps is dropped: %s", len(share.step_id), error)
                return UpdateReply(updated=0, skipped=len(share.step_id))

        replies = in_parallel(post, np.unique(numbers).tolist())
        return UpdateReply(
            updated=sum(reply["updated"] for reply in replies),
            skipped=sum(reply["skipped"] for reply in replies),
        )

    def _with_global_id(self, number: int, episode: EpisodeInfo) -> EpisodeInfo:
        step = self._ring.global_ids(np.array(episode.step_id), number).item()
        return dataclasses.replace(episode, step_id=step)

    def _ask_all(self, request: Request[R]) -> tuple[dict[str, R], list[str]]:
        """The replies by the shards' addresses, and the addresses of the shards that are lost."""
        replies, lost = self._dataset.read(lambda shard: shard.send(request))
        return {repr(self._ring.shards[number]): reply for number, reply in replies.items()}, lost

    def _check_nothing_is_erased(
        self, settings: DatasetSettings, shares: list[DatasetSettings]
    ) -> None:
        """Each shard would refuse too, but only after the others had taken their new budgets."""
        for shard, share in zip(self._dataset.shards, shares, strict=True):
            with contextlib.suppress(NotFound):
                info = shard.send(requests.GetInfo())
                for key in BUDGETS:
                    size = info.steps if key == "max_steps" else info.stored_bytes
                    if 0 < share.get(key, 0) < size and share[key] != getattr(info, key):
                        raise Conflict(
                            f"{key}={settings[key]} leaves {share[key]} for shard {shard.address}, "
                            f"which holds {size}, so it would erase data: "
                            "pass shrink=True if you mean that"
                        )

    def _on_all_or_none(self, request: Request[R], name: str, undo: Request[None]) -> list[R]:
        """Copy a dataset on every shard, or else send `undo` about `name` to those that have."""
        dataset, ring = self._dataset, self._ring
        holders = self._wherever_it_is(requests.GetInfo())
        dataset.check_whole(holders[0], [s for n, s in enumerate(ring.shards) if n not in holders])
        done: list[int] = []

        def attempt(number: int) -> R:
            if number not in holders:
                dataset.prepare(number)
                dataset.shards[number].send(requests.Configure({}))
            reply = dataset.shards[number].send(request)
            done.append(number)
            return reply

        def everywhere() -> list[R]:
            try:
                return in_parallel(attempt, range(len(ring)))
            except ReplayError:
                for number in done:
                    with contextlib.suppress(ReplayError):
                        ring.shards[number].send(DatasetRef(name), undo)
                raise

        return ring.runner.run(everywhere)

    def _wherever_it_is(self, request: Request[Any]) -> list[int]:
        """Ask every shard, and return those that did not raise NotFound. At least one must not."""

        def attempt(shard: StoreChannel) -> NotFound | None:
            try:
                shard.send(request)
            except NotFound as error:
                return error
            return None

        errors = in_parallel(attempt, self._dataset.shards)
        if errors[0] and all(errors):
            raise errors[0]
        return [number for number, error in enumerate(errors) if not error]

    def _at_episode(self, id: str, request: Request[R]) -> tuple[int, R]:
        """The number and the answer of the shard that has an episode.

        That is its home, unless it was written straight to a shard, or the shards have changed.
        """
        home, errors = self._ring.home(id), []
        for number in sorted(range(len(self._ring)), key=lambda number: number != home):
            try:
                return number, self._dataset.readers[number].send(request)
            except (NotFound, Unreachable) as error:
                if isinstance(error, Unreachable) and not self._ring.allow_lost:
                    raise
                errors.append(error)
        raise max(errors, key=lambda error: isinstance(error, Unreachable))


def _with_runs(upload: Upload, wanted: list[bool]) -> Upload:
    """The upload with only some of its runs, and their rows."""
    if all(wanted):
        return upload
    tables: list[Table] = []
    runs, given = [], list(zip(upload.runs.to_list(), wanted, strict=True))
    for number, table in enumerate(upload.tables):
        table_runs = [(run._replace(ticks=None), on) for run, on in given if run.table == number]
        rows = np.repeat([on for _, on in table_runs], [run.rows for run, _ in table_runs])
        runs += [
            run._replace(table=len(tables) if rows.any() else 0) for run, on in table_runs if on
        ]
        if rows.any():
            columns = {name: column[rows] for name, column in table.columns.items()}
            tables.append(Table(int(rows.sum()), columns, table.untyped))
    return dataclasses.replace(upload, tables=tables, runs=Runs.of(runs))
