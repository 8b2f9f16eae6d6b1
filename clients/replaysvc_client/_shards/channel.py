"""Shards as one store: a request goes to those that it concerns, and their replies are joined."""

from __future__ import annotations

import contextlib
import dataclasses
import heapq
import logging
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from replaysvc_client._read.following import Notes
from replaysvc_client._shards import chunks, merging
from replaysvc_client._shards.budget import balance
from replaysvc_client._shards.dataset import ShardedDataset
from replaysvc_client._shards.drawing import Drawing, follow
from replaysvc_client._shards.limiting import ShardLimiters
from replaysvc_client._shards.placing import Placer, ShardWriter
from replaysvc_client._shards.seating import Seating, home
from replaysvc_client._shards.writing import ShardedRowQueue
from replaysvc_client._write.row_queue import RowQueue
from replaysvc_core import requests
from replaysvc_core.arrays import Array, Columns
from replaysvc_core.batches import Cursor
from replaysvc_core.errors import DatasetGone, NotFound, ReplayError, Unreachable
from replaysvc_core.fields.names import SET, STEP_ID
from replaysvc_core.identity import DatasetRef
from replaysvc_core.info import (
    BUDGETS,
    LOST_FILE,
    LOST_PROBLEM,
    DatasetInfo,
    DatasetSettings,
    EpisodeFilters,
    EpisodeInfo,
    EpisodeQuery,
    Matches,
    check_budget,
)
from replaysvc_core.problems import Problems
from replaysvc_core.requests import R, Request
from replaysvc_core.sampling.mirror import Mirror
from replaysvc_core.sampling.true_rows import edges_of
from replaysvc_core.schema import Schema
from replaysvc_core.statistics import FieldStatistics, Summary
from replaysvc_core.threads import in_parallel
from replaysvc_core.update import Update, UpdateReply

if TYPE_CHECKING:
    from typing import assert_never

log = logging.getLogger("replaysvc")
_SORT_KEYS: dict[str, Callable[[EpisodeInfo], float]] = {
    "time": lambda episode: episode.started,
    "score": lambda episode: float(np.fmax(episode.score, -np.inf)),
    "length": lambda episode: episode.rows,
}


class ShardedChannel:
    """To a dataset on several shards. Rows and batches go straight to and from their own."""

    def __init__(self, dataset: ShardedDataset) -> None:
        self._dataset, self.name = dataset, dataset.name
        self._limiters, self._notes = ShardLimiters(dataset), Notes(self)
        self._placer = Placer(dataset, self._limiters)
        self._drawing = Drawing(dataset, self._limiters, self._notes)

    def __reduce__(self) -> tuple[Any, ...]:
        return ShardedChannel, (self._dataset,)

    @property
    def address(self) -> str:
        return repr(self._dataset.ring)

    def send(self, request: Request[R], retry_seconds: float | None = None) -> R:
        given = cast(requests.DatasetRequest, request)
        return cast(
            R, self._dataset.retrying(lambda: self._route(given, retry_seconds), retry_seconds)
        )

    def follow(
        self, request: requests.Follow, mirror: Mirror | None, seconds: float | None
    ) -> Mirror | None:
        return self._dataset.retrying(
            lambda: follow(self._dataset, request, mirror, seconds), seconds
        )

    def identities(self) -> list[str]:
        return [ref.identity for ref in self._dataset.refs.copy().values() if ref.identity]

    def row_queue(self, pace: bool, max_delay: float) -> RowQueue:
        count = len(self._dataset.ring.listed)
        with contextlib.suppress(ReplayError):
            count = max(count, len(self._dataset.seating(0).shards))
        return ShardedRowQueue(self._dataset, self._limiters, count, pace, max_delay)

    def episodes(self, query: EpisodeQuery) -> Iterator[EpisodeInfo]:
        dataset = self._dataset

        def first_pages() -> tuple[Seating, dict[int, Any]]:
            return (seating := dataset.seating()), dataset.each(
                seating, requests.ListEpisodes(query)
            )

        def listing(number: int) -> Iterator[EpisodeInfo]:
            page, writer = pages[number], ShardWriter(dataset, number)
            while True:
                yield from (_with_joined_id(seating, number, each) for each in page.episodes)
                if page.next is None:
                    return
                page = writer.send(
                    requests.ListEpisodes(dataclasses.replace(query, cursor=page.next))
                )

        seating, pages = dataset.retrying(first_pages, None)
        yield from heapq.merge(
            *map(listing, pages), key=_SORT_KEYS[query.sort], reverse=query.order == "desc"
        )

    def _route(self, request: requests.DatasetRequest, seconds: float | None) -> Any:
        dataset = self._dataset
        match request:
            case requests.DrawBatches() | requests.ReadWindows():
                return self._drawing.batches(request, seconds)
            case requests.Append():
                return self._placer.append(request, seconds)
            case requests.PutWeights():
                return ShardWriter(dataset, 0).send(request, seconds)
            case requests.Share(shared):
                dataset.agree(shared, seconds)
                return None
            case requests.Configure(settings):
                return dataset.ring.runner.run(lambda: self._configure(settings))
        seating = dataset.seating(seconds)
        match request:
            case requests.Ping():
                return None
            case requests.GetChunks():
                return chunks.chunks(dataset, seating, request)
            case requests.GetChunkFiles():
                return chunks.chunk_files(dataset, seating, request)
            case requests.GetSegmentField():
                return chunks.segment_field(dataset, seating, request)
            case requests.Pay():
                return self._limiters.pay(seating, request, seconds)
            case requests.NoteUse():
                dataset.each(seating, self._notes.filled(request), needed=False)
                return None
            case requests.GetCursor():
                found = dataset.each(seating, request, needed=False)
                return [found.get(n, [Cursor.start()])[0] for n in range(len(seating.shards))]
            case requests.Balance():
                return balance(dataset, seating)
            case requests.UpdateSteps(update):
                return self._update(seating, update)
            case requests.FillField():
                return self._fill(seating, request)
            case requests.ListDatasets():
                return merging.merge_datasets(*self._ask_all(seating, request))
            case requests.GetInfo():
                return self._info(seating)
            case requests.GetSchema():
                return self._schema(seating, seconds)
            case requests.GetStatistics(lifetime=True):
                return merging.merge_totals(self._ask_all(seating, request)[0])
            case requests.GetStatistics():
                return self._statistics(seating, request)
            case requests.GetTrueRows():
                return _joined_edges(seating, dataset.each(seating, request))
            case requests.ListSnapshots():
                return merging.merge_snapshots(self._ask_all(seating, request)[0])
            case requests.DeleteDataset() | requests.DeleteSnapshot():
                return dataset.ring.runner.run(lambda: self._wherever_it_is(seating, request))
            case requests.MakeSnapshot(id):
                made = self._on_all_or_none(request, self.name, requests.DeleteSnapshot(id))
                return merging.merge_snapshot(made)
            case requests.Fork(to):
                self._on_all_or_none(request, to, requests.DeleteDataset())
                return None
            case requests.Restore():
                return dataset.ring.runner.run(lambda: self._restore(request))
            case requests.GetWeights():
                return dataset.shard(seating, 0).send(request, seconds)
            case requests.GetProgress():
                return max(dataset.each(seating, request, seconds).values())
            case requests.GetEpisode(id):
                return _with_joined_id(seating, *self._at_episode(seating, id, request))
            case requests.SetTags(id) | requests.EditTags(id) | requests.DeleteEpisode(id):
                return self._at_episode(seating, id, request)[1]
            case requests.ReadRows():
                return self._read_rows(seating, request)
            case requests.MatchEpisodes():
                return self._matches(seating, request)
            case requests.DescribeEpisodes(steps):
                described = self._by_steps(seating, steps, requests.DescribeEpisodes).items()
                return [
                    (_with_joined_id(seating, n, e), later)
                    for n, own in described
                    for e, later in own
                ]
            case requests.FindProblems():
                return self._problems(seating, request)
            case requests.EraseEpisodes(steps):
                return sum(self._by_steps(seating, steps, requests.EraseEpisodes).values())
        if TYPE_CHECKING:
            assert_never(request)
        raise ReplayError(f"{request.operation} can be asked of one shard only")

    def _configure(self, settings: DatasetSettings) -> None:
        """One shard judges the change, and proposes it. Every shard must be there."""
        dataset = self._dataset
        seating, infos = dataset.agree(None), list[DatasetInfo]()
        channels = [dataset.shard(seating, number) for number in range(len(seating.shards))]
        if seating.holders:
            infos = in_parallel(lambda channel: channel.send(requests.GetInfo()), channels)
        for key in BUDGETS:
            size = sum(info.steps if key == "max_steps" else info.stored_bytes for info in infos)
            check_budget(settings, key, size, getattr(infos[0], key) if infos else 0)
        judge = max(range(len(infos)), key=lambda n: infos[n].total_episodes, default=0)
        own = settings | {"shrink": True}
        if lifetime := settings.get("lifetime"):
            others = infos[:judge] + infos[judge + 1 :]
            own["lifetime"] = {
                "total_steps": max(0, lifetime["total_steps"] - sum(i.total_steps for i in others)),
                "total_episodes": max(
                    0, lifetime["total_episodes"] - sum(i.total_episodes for i in others)
                ),
            }
        channels[judge].send(requests.Configure(own))
        if settings.keys() & BUDGETS:
            balance(dataset, seating)

    def _info(self, seating: Seating) -> DatasetInfo:
        """A shard that has come back without the dataset is reported as damage."""
        found, lost = self._ask_all(seating, requests.GetInfo())
        info = merging.merge_dataset(found, lost)
        lacking = set(map(repr, seating.shards[: seating.sharing.whole])) - {*found, *lost}
        reports = [
            {"file": f"{LOST_FILE} on {shard}", "problem": LOST_PROBLEM, "episodes": []}
            for shard in sorted(lacking)
        ]
        return dataclasses.replace(info, damage=[*info.damage, *reports])

    def _schema(self, seating: Seating, seconds: float | None) -> Schema:
        """The first shard has the newest, but another's will do while that one is lost."""
        if not seating.sharing.version and seating.shared:
            return seating.shared.schema
        for number in range(len(seating.shards)):
            for schema in self._dataset.each(
                seating, requests.GetSchema(), numbers=[number], needed=False
            ).values():
                return schema
        return next(iter(self._dataset.each(seating, requests.GetSchema(), seconds).values()))

    def _read_rows(self, seating: Seating, request: requests.ReadRows) -> Columns:
        """Of shards that do not know each other, one may lack a field. It is then absent there."""
        lacking: dict[str, Any] = {}
        if not seating.sharing.version and seating.shared:
            number = self._at_episode(seating, request.id, requests.GetEpisode(request.id))[0]
            whole, own = seating.shared.schema, seating.holders[seating.shards[number]].schema
            known, names = (
                whole.fields | whole.set_flags,
                whole.with_set_flags(request.fields or whole.fields),
            )
            lacking = {
                n: known[n] for n in names if n in known and n.removeprefix(SET) not in own.fields
            }
            request = dataclasses.replace(
                request, fields=[n for n in names if n not in lacking] or ["is_first"]
            )
        number, arrays = self._at_episode(seating, request.id, request)
        if STEP_ID in arrays:
            arrays[STEP_ID] = seating.sharing.steps(arrays[STEP_ID], number)
        rows = len(next(iter(arrays.values())))
        return arrays | {name: field.zeros(rows) for name, field in lacking.items()}

    def _statistics(
        self, seating: Seating, request: requests.GetStatistics
    ) -> dict[str, FieldStatistics]:
        # One shard may hold all of the dataset's extremes.
        keep = Summary.keep_for(self._info(seating).rows)
        if (steps := request.episodes) is None:
            found = self._dataset.each(seating, requests.GetSummaries(None, keep, request.where))
        else:
            numbers, own = seating.sharing.own_steps(steps)
            found = self._dataset.each(
                seating, lambda n: requests.GetSummaries(own[numbers == n], keep, request.where)
            )
        return merging.merge_summaries(list(found.values()), keep)

    def _matches(self, seating: Seating, request: requests.MatchEpisodes) -> Matches:
        count, since = len(seating.shards), request.unchanged_since
        moments = dict(enumerate(since.split(","))) if since is not None else {}
        # Nothing has been counted on a shard that was lost then.
        never = None if since is None else "0.0/0"
        found = self._dataset.each(
            seating, lambda n: dataclasses.replace(request, unchanged_since=moments.get(n) or never)
        )
        steps = [seating.sharing.steps(own.step_id, number) for number, own in found.items()]
        columns = [(own.rows, own.score, own.started) for own in found.values()]
        rows, score, started = map(np.concatenate, zip(*columns, strict=True))
        moment = ",".join(found[n].moment if n in found else "" for n in range(count))
        joined = Matches(np.concatenate(steps), rows, score, started, moment)
        return joined.take(joined.started.argsort(kind="stable"))

    def _problems(self, seating: Seating, request: requests.FindProblems) -> Problems:
        """Each shard judges its episodes by what is usual on all of them."""
        parts = self._dataset.each(seating, requests.FindProblems(request.seconds)).values()
        usual = {
            name: np.concatenate([part.usual[name] for part in parts if name in part.usual])
            for name in {name for part in parts for name in part.usual}
        }
        numbers, own = seating.sharing.own_steps(request.describe)
        found = self._dataset.each(
            seating, lambda n: requests.FindProblems(0, own[numbers == n], usual)
        )
        return Problems(
            np.concatenate([seating.sharing.steps(part.steps, n) for n, part in found.items()]),
            np.concatenate([part.kinds for part in found.values()]),
            [problem for part in found.values() for problem in part.described],
            sum(part.rows for part in found.values()),
            sum(part.unread_rows for part in found.values()),
            usual,
        )

    def _by_steps(
        self, seating: Seating, steps: Array, kind: Callable[[Array], Request[R]]
    ) -> dict[int, R]:
        numbers, own = seating.sharing.own_steps(steps)
        return self._dataset.each(
            seating, lambda n: kind(own[numbers == n]), numbers=np.unique(numbers).tolist()
        )

    def _fill(self, seating: Seating, request: requests.FillField) -> int:
        numbers, own = seating.sharing.own_steps(request.steps)

        def fill(number: int) -> int:
            its = numbers == number
            share = requests.FillField(request.field, own[its], request.values[its])
            return self._dataset.shard(seating, number).send(share)

        return sum(in_parallel(fill, np.unique(numbers).tolist()))

    def _update(self, seating: Seating, update: Update) -> UpdateReply:
        numbers, steps = seating.sharing.own_steps(update.step_id)
        update = dataclasses.replace(update, step_id=steps)
        replies = self._dataset.each(
            seating,
            lambda n: requests.UpdateSteps(update.take(numbers == n)),
            numbers=np.unique(numbers).tolist(),
        )
        updated, dropped = (
            sum(r["updated"] for r in replies.values()),
            int((~np.isin(numbers, [*replies])).sum()),
        )
        if dropped:
            log.warning("an update of %d steps is dropped, since their shard has gone", dropped)
        if update.priority is not None and seating.sharing.version:
            balance(self._dataset, seating)
        return UpdateReply(
            updated=updated, skipped=dropped + sum(r["skipped"] for r in replies.values())
        )

    def _ask_all(self, seating: Seating, request: Request[R]) -> tuple[dict[str, R], list[str]]:
        """The replies by the shards' addresses, and the addresses of the shards that are lost."""
        replies = self._dataset.each(seating, request)
        lost = [repr(s) for n, s in enumerate(seating.shards) if n not in replies and s.is_lost()]
        return {repr(seating.shards[number]): reply for number, reply in replies.items()}, lost

    def _on_all_or_none(self, request: Request[R], name: str, undo: Request[None]) -> list[R]:
        """Copy a dataset on every shard, or else send `undo` about `name` to those that have."""
        dataset, done = self._dataset, list[Any]()
        seating = dataset.agree(None)
        self._info(seating)

        def attempt(number: int) -> R:
            reply = dataset.shard(seating, number).send(request)
            done.append(number)
            return reply

        def everywhere() -> list[R]:
            try:
                return in_parallel(attempt, range(len(seating.shards)))
            except ReplayError:
                for number in done:
                    with contextlib.suppress(ReplayError):
                        seating.shards[number].send(
                            DatasetRef(name, None, seating.sharing.seat(number)), undo
                        )
                raise

        return dataset.ring.runner.run(everywhere)

    def _restore(self, request: requests.Restore) -> None:
        """Shards that have been added since the snapshot are emptied."""
        dataset = self._dataset
        seating = dataset.agree(None)
        snapshot = ShardedDataset(dataset.ring, f"{self.name}@{request.id}", {})
        then = snapshot.seating()
        if len(snapshot.each(then, requests.GetSchema())) < len(then.shards):
            raise Unreachable(f"a restore needs every shard of {seating.shards}")

        def restore(number: int) -> None:
            shard = dataset.shard(seating, number)
            if number < len(then.shards):
                return shard.send(request)
            held = shard.send(requests.MatchEpisodes(EpisodeFilters()))
            shard.send(requests.MakeSnapshot(request.kept, request.key))
            shard.send(requests.EraseEpisodes(held.step_id))

        in_parallel(restore, range(len(seating.shards)))
        first = dataset.shard(seating, 0).send(requests.GetShard()).shared
        balance(dataset, dataset.agree(first))

    def _wherever_it_is(self, seating: Seating, request: Request[None]) -> None:
        """Ask every shard. At least one must not raise NotFound."""

        def attempt(number: int) -> NotFound | None:
            try:
                return self._dataset.shard(seating, number).send(request)
            except NotFound as error:
                return error

        # Nothing is deleted while any is lost.
        in_parallel(
            lambda n: self._dataset.shard(seating, n).send(requests.Ping()),
            range(len(seating.shards)),
        )
        errors = in_parallel(attempt, range(len(seating.shards)))
        if errors[0] and all(errors):
            raise errors[0]

    def _at_episode(self, seating: Seating, id: str, request: Request[R]) -> tuple[int, R]:
        """The number and the answer of the shard that has an episode. Its home is asked first."""
        count, errors = len(seating.shards), list[NotFound]()
        first = home(id, count)
        for number in sorted(range(count), key=lambda n: (seating.shards[n].is_lost(), n != first)):
            try:
                for pair in self._dataset.each(seating, request, numbers=[number]).items():
                    return pair
            except DatasetGone:
                raise
            except NotFound as error:
                errors.append(error)
        if lost := [shard for shard in seating.shards if self._dataset.ring.can_skip(shard)]:
            raise Unreachable(f"episode {id!r} is on no shard that answers, and {lost} are lost")
        self._info(seating)
        raise max(errors, key=lambda error: bool(error.details.get("erased")))


def _joined_edges(seating: Seating, found: dict[int, Array]) -> Array:
    starts = np.concatenate([seating.sharing.steps(own[::2], n) for n, own in found.items()])
    return edges_of(
        starts, starts + np.concatenate([own[1::2] - own[::2] for own in found.values()])
    )


def _with_joined_id(seating: Seating, number: int, episode: EpisodeInfo) -> EpisodeInfo:
    step = seating.sharing.steps(np.array(episode.step_id), number).item()
    return dataclasses.replace(episode, step_id=step)
