"""Carries out each kind of request on an open store, for the HTTP routes and in process."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, assert_never, cast

from replaysvc.engine.call import Call
from replaysvc.engine.dataset import OpenDataset
from replaysvc.engine.read.listing import described, list_episodes, matches, where_of
from replaysvc.engine.read.reader import checked_bytes
from replaysvc.engine.shard import admit_shared
from replaysvc.engine.state.catalog import Catalog
from replaysvc.engine.store import OpenStore
from replaysvc.engine.upkeep.compaction import request_bytes
from replaysvc.engine.write.admit import admit_settings, admit_upload, verify_packed
from replaysvc.engine.write.first_priorities import FirstPriorities
from replaysvc.engine.write.runs import Receipt
from replaysvc.storage.files import storage_error
from replaysvc.storage.manifest import Counters
from replaysvc_core import requests
from replaysvc_core.arrays import Array, Columns
from replaysvc_core.batches import BatchReply, Cursor, KeyedChunks, machine_digest
from replaysvc_core.errors import DatasetGone, InvalidInput, NotFound, ShardsChanged
from replaysvc_core.info import DatasetSettings, EpisodeFilters, StoredSettings
from replaysvc_core.requests import Channel
from replaysvc_core.sampling.planner import not_ready
from replaysvc_core.schema import Schema
from replaysvc_core.sharing import ShardInfo, proposed
from replaysvc_core.statistics import Summary
from replaysvc_core.tags import Tags, check_tags, edited_tags, merged_tags, without_tags
from replaysvc_core.update import check_step_ids
from replaysvc_core.upload import AppendReply, Progress, Upload, decompressed


class Service:
    """Checks each request against the store's limits, and hands it to its dataset."""

    def __init__(self, store: OpenStore, whole: Callable[[str], Channel] | None = None) -> None:
        """`whole` leads to all shards of a dataset, for senders that know of this one only."""
        self.store, self.limits, self.whole = store, store.limits, whole

    def serve(self, call: Call, request: requests.Request[requests.R]) -> requests.R:
        """May block on the disk, but never waits for data: it raises SampleTimeout at once."""
        if not request.takes_any_seat:
            self.check_seat(call)
        return cast(requests.R, self._serve(call, cast(requests.AnyRequest, request)))

    def check_seat(self, call: Call) -> None:
        """Raise ShardsChanged if the sender would take this store for all of a dataset's."""
        if (seat := call.ref.seat) is None:
            return
        if dataset := self.store.find(call.ref.name) if call.ref.name else None:
            fits = not dataset.catalog.sharing or dataset.catalog.sharing.fits(seat)
        else:
            fits = bool(seat) or not self.store.neighbour()
        if not fits:
            raise ShardsChanged("this server is one of several shards")

    def _serve(self, call: Call, request: requests.AnyRequest) -> Any:
        store, check_name = self.store, self.limits.check_name
        match request:
            case requests.Append(upload, merge):
                return self._append(call, upload, is_patient=merge == "soon")
            case requests.DrawBatches():
                return self._draw(call, request)
            case requests.ReadWindows():
                return self._batches(call, store.require(call), request)
            case requests.GetChunks(epoch, keys):
                return self._chunks(call, epoch, keys)
            case requests.UpdateSteps(update):
                reply = store.writable(call).changes.update(update, call.reserve, call.id)
                if update.priority is not None:
                    self._balance(call)
                return reply
            case requests.FillField(field, steps, values):
                return store.writable(call).changes.fill(field, steps, values, call.reserve)
            case requests.Ping():
                return None
            case requests.ListDatasets():
                return [dataset.info() for dataset in store.datasets()]
            case requests.Configure(settings):
                return self._configure(call, settings)
            case requests.GetInfo():
                return store.require(call).info()
            case requests.GetSchema():
                return store.require(call).catalog.schema
            case requests.GetShard():
                return self._shard(call)
            case requests.Share():
                return self._share(call, request)
            case requests.Measure(rows):
                return store.require(call).part.measure(rows)
            case requests.Settle():
                return store.writable(call).part.settle(request)
            case requests.Balance():
                return self._balance(call)
            case requests.GetStatistics(lifetime=True):
                return store.require(call).lifetime_statistics()
            case requests.GetStatistics(episodes):
                summaries = self._summaries(call, episodes, None, request.where)
                return {name: summary.statistics() for name, summary in summaries.items()}
            case requests.GetSummaries(episodes, keep, where):
                return self._summaries(call, episodes, keep, where)
            case requests.GetTrueRows(where):
                dataset = store.require(call)
                return dataset.guard.retrying(dataset.reader.true_rows, where)
            case requests.DeleteDataset():
                return store.drop(call)
            case requests.ListEpisodes(query):
                return list_episodes(self._judged(call, query), query)
            case requests.GetEpisode(id):
                return store.require(call).reader.summary(id)
            case requests.HasEpisodes(ids):
                found = store.resolve(call)
                return [bool(found and id in found.catalog.table.slots) for id in ids]
            case requests.MatchEpisodes():
                return matches(self._judged(call, request.filters), request)
            case requests.DescribeEpisodes(steps):
                return described(store.require(call).catalog, steps)
            case requests.FindProblems():
                dataset = store.require(call)
                return dataset.guard.retrying(dataset.reader.problems, request)
            case requests.EraseEpisodes(steps):
                dataset = store.writable(call)
                ids = [episode.id for episode, _ in described(dataset.catalog, steps)]
                return dataset.changes.delete_held(ids)
            case requests.EditTags(id, add, remove):
                edit = functools.partial(edited_tags, add=add, remove=remove)
                return store.writable(call).changes.change_tags(id, edit, call.id)
            case requests.ReadStretches():
                dataset = store.require(call)
                return dataset.guard.retrying(dataset.reader.stretches, request, call.reserve)
            case requests.GetProgress(id):
                found = store.resolve(call)
                return found.reader.progress(id) if found else Progress()
            case requests.ReadRows(id, start, stop, fields, once):
                dataset = store.require(call)
                return dataset.guard.retrying(
                    dataset.reader.rows, id, start, stop, fields, call.reserve, once
                )
            case requests.SetTags():
                return self._set_tags(call, request)
            case requests.DeleteEpisode(id):
                return store.require(call).changes.delete_episode(id, call.id)
            case requests.GetChunkFiles(epoch, machine, segments):
                dataset = store.require(call)
                if not (store.offers_files and machine == machine_digest(epoch, "reader")):
                    return {}
                return dataset.guard.retrying(dataset.reader.chunk_files, epoch, segments)
            case requests.GetCursor():
                found = store.resolve(call)
                # All of a dataset that is still to come is fresh.
                return [found.reader.cursor() if found else Cursor.start()]
            case requests.NoteUse():
                return store.require(call).reader.note_use(call.learner, request)
            case requests.Follow():
                dataset, given = store.require(call), (request, call.reserve, bool(call.ref.seat))
                if delta := dataset.guard.retrying(dataset.reader.delta, *given):
                    self._offer_files(delta.empty_reply)
                return delta
            case requests.GetSegmentField(epoch, field, number):
                dataset = store.require(call)
                return dataset.guard.retrying(dataset.reader.segment_field, epoch, field, number)
            case requests.Pay():
                dataset = store.require(call)
                return dataset.guard.retrying(dataset.rate_limit.pay, request, call.id)
            case requests.CallLimiter():
                dataset = store.require(call)
                return dataset.guard.retrying(dataset.rate_limit.serve, request)
            case requests.MakeSnapshot(id, key):
                return store.snapshot(call, check_name(id, "a snapshot's name"), key)
            case requests.ListSnapshots():
                return store.snapshots.describe(store.require(call))
            case requests.DeleteSnapshot(id):
                return store.delete_snapshot(call, check_name(id, "a snapshot's name"))
            case requests.Fork(to, key):
                return store.fork(call, to, key)
            case requests.Restore(id, kept):
                check_name(id, "a snapshot's name")
                check_name(kept, "a snapshot's name")
                return store.restore(call, request)
            case requests.PutWeights(id, arrays):
                return self._put_weights(call, check_name(id, "the name of weights"), arrays)
            case requests.GetWeights(id, newer_than):
                check_name(id, "the name of weights")
                # An actor may ask before the dataset exists.
                found = store.resolve(call)
                return found and found.guard.retrying(
                    found.weights.get, id, newer_than, call.reserve
                )
            case _:
                assert_never(request)

    def current_schema(self, call: Call) -> Schema:
        """The dataset's schema, or the one that it would start with."""
        dataset = self.store.resolve(call)
        return dataset.catalog.schema if dataset else Schema()

    def store_upload(self, call: Call, upload: Upload) -> Receipt:
        """Store an upload that is not compressed, and create the dataset if need be."""
        priorities = FirstPriorities(upload)
        upload = priorities.upload
        if call.ref.identity and self.store.resolve(call) is None:
            # This raises that the dataset is lost, before its rows can be refused as misfits.
            self.store.create(call, _empty_catalog())
        verify_packed(upload, self.current_schema(call), self.limits, call.reserve)
        if self.store.resolve(call) is None:
            # A first write that is refused must not leave an empty dataset behind.
            catalog = _empty_catalog()
            record, _ = admit_upload(catalog, upload, self.limits, 0, lambda *_: {})
            if record:
                self.store.create(call, catalog)
        while True:
            dataset = self.store.writable(call)
            try:
                receipt = dataset.changes.append(upload, call.id)
                break
            except ShardsChanged as error:
                if not ((whole := self._whole_for(call)) and (shared := proposed(error))):
                    raise
            whole.send(requests.Share(shared))
        if update := priorities.update(dataset.catalog):
            dataset.changes.update(update, call.reserve, None)
            dataset.part.has_new_priorities = True
        if call.ref.seat is None and dataset.part.asks_balance(is_patient=False):
            self._balance(call)
        return receipt

    def _whole_for(self, call: Call) -> Channel | None:
        """The way to all shards, if the call's dataset has any and its sender does not know."""
        dataset = self.store.resolve(call) if call.ref.seat is None else None
        return (
            self.whole(dataset.name) if self.whole and dataset and dataset.catalog.shard else None
        )

    def _balance(self, call: Call) -> None:
        if whole := self._whole_for(call):
            whole.send(requests.Balance())

    def _shard(self, call: Call) -> ShardInfo:
        store = self.store
        about = store.instance, store.url, store.neighbour()
        if not (dataset := store.resolve(call) if call.ref.name else None):
            return ShardInfo(*about)
        with (catalog := dataset.catalog).lock:
            state = dataset.is_read_only, catalog.rows > 0, catalog.counters.next_serial
            return ShardInfo(*about, catalog.shared, *state)

    def _share(self, call: Call, request: requests.Share) -> None:
        if self.store.resolve(call) is None:
            catalog = _empty_catalog()
            if record := admit_shared(catalog, request.shared, self.limits):
                catalog.apply(record)
            self.store.create(call, catalog, bool(call.ref.identity or request.lost))
        self.store.writable(call).part.share(request.shared)

    def _append(self, call: Call, upload: Upload, *, is_patient: bool) -> AppendReply:
        def reserve(size: int) -> None:
            self.limits.check("max_decoded_bytes", size, "the decoded size of the upload in bytes")
            call.reserve(size)

        return self.append_decoded(call, decompressed(upload, reserve), is_patient=is_patient)

    def append_decoded(self, call: Call, upload: Upload, *, is_patient: bool) -> AppendReply:
        receipt, dataset = self.store_upload(call, upload), self.store.require(call)
        return AppendReply(
            receipt.stored,
            receipt.started,
            dataset.catalog.settings.idle_timeout,
            dataset.catalog.running,
            dataset.rate_limit.lead,
            dataset.rate_limit.allowance,
            request_bytes(dataset.catalog),
            bool(call.ref.seat) and dataset.part.asks_balance(is_patient),
        )

    def _configure(self, call: Call, settings: DatasetSettings) -> None:
        if whole := self._whole_for(call):
            return whole.send(requests.Configure(settings))
        dataset = self.store.resolve(call)
        if dataset is None:
            catalog, lost = _empty_catalog(), bool(call.ref.identity or settings.get("lost"))
            if record := admit_settings(catalog, settings, self.limits):
                catalog.apply(record)
            dataset = self.store.create(call, catalog, lost)
        dataset.changes.configure(settings, call.id)

    def _draw(self, call: Call, request: requests.DrawBatches) -> BatchReply:
        checked_bytes(self.limits, request, {})
        try:
            dataset = self.store.require(call)
            if (used := request.used) is not None:
                # A request that gets no batch still says how far its learner has come.
                note = requests.NoteUse(request.options, used, request.stream)
                dataset.reader.note_use(call.learner, note)
            paid_for = request.at_most(
                dataset.guard.retrying(dataset.rate_limit.admit, request, call.id)
            )
            return self._batches(call, dataset, paid_for)
        except DatasetGone:
            raise
        except NotFound as error:
            raise not_ready(str(error)) from None

    def _batches(
        self, call: Call, dataset: OpenDataset, request: requests.DrawBatches | requests.ReadWindows
    ) -> BatchReply:
        reply = dataset.guard.retrying(dataset.reader.batches, request, call.reserve, call.learner)
        if reply.plans:
            self._offer_files(reply)
        return reply

    def _offer_files(self, reply: BatchReply) -> None:
        if self.store.offers_files:
            reply.machine = machine_digest(reply.epoch, "store")

    def _chunks(self, call: Call, epoch: str, keys: dict[str, list[int]]) -> dict[str, KeyedChunks]:
        dataset, attempts = self.store.require(call), itertools.count()

        def read() -> dict[str, KeyedChunks]:
            if next(attempts):
                raise NotFound(
                    "a chunk is damaged, and its episodes have been set aside: plan again"
                )
            return dataset.reader.chunks(epoch, keys, call.reserve)

        return dataset.guard.retrying(read)

    def _summaries(
        self, call: Call, steps: Array | None, keep: int | None, where: tuple[str, ...]
    ) -> dict[str, Summary]:
        dataset, checked = (
            self.store.require(call),
            None if steps is None else check_step_ids(steps),
        )
        return dataset.guard.retrying(dataset.reader.summaries, checked, keep, where)

    def _judged(self, call: Call, filters: EpisodeFilters) -> Catalog:
        """The catalog, once it knows which rows pass the filters."""
        dataset = self.store.require(call)
        dataset.guard.retrying(dataset.reader.judge, where_of(filters))
        return dataset.catalog

    def _set_tags(self, call: Call, request: requests.SetTags) -> None:
        tags = check_tags(request.tags)

        def change(old: Tags) -> Tags:
            return merged_tags(without_tags(old, request.remove), tags) if request.merge else tags

        self.store.require(call).changes.change_tags(request.id, change, call.id)

    def _put_weights(self, call: Call, id: str, arrays: Columns) -> int:
        size = sum(array.nbytes for array in arrays.values())
        self.limits.check("max_decoded_bytes", size, "the size of the weights in bytes")
        if not arrays:
            raise InvalidInput("the weights hold no arrays")
        if any(array.dtype.hasobject for array in arrays.values()):
            raise InvalidInput("weights must be numbers")
        if self.store.resolve(call) is None:
            self.store.create(call, _empty_catalog())
        dataset = self.store.writable(call)
        dataset.upkeep.require_space(size)
        try:
            return dataset.weights.put(id, arrays, call.id)
        except OSError as error:
            raise storage_error(error, f"store weights {id!r}") from error


def _empty_catalog() -> Catalog:
    return Catalog(StoredSettings(), Schema(), Counters())
