"""Carries out each kind of request on an open store, for the HTTP routes and in process."""

import dataclasses
import itertools
from typing import Any, assert_never, cast

from replaysvc.engine.call import Call
from replaysvc.engine.dataset import OpenDataset
from replaysvc.engine.read.listing import list_episodes
from replaysvc.engine.read.reader import batch_bytes
from replaysvc.engine.state.catalog import Catalog
from replaysvc.engine.store import OpenStore
from replaysvc.engine.upkeep.compaction import request_bytes
from replaysvc.engine.write.admit import admit_settings, admit_upload, verify_packed
from replaysvc.engine.write.first_priorities import FirstPriorities
from replaysvc.engine.write.runs import Receipt
from replaysvc.storage.files import storage_error
from replaysvc.storage.manifest import Counters
from replaysvc.storage.records import StoredSettings
from replaysvc_core import requests
from replaysvc_core.arrays import Array, Columns
from replaysvc_core.batches import BatchReply, Cursor, KeyedChunks, SamplingWeight, machine_digest
from replaysvc_core.errors import DatasetGone, InvalidInput, NotFound
from replaysvc_core.info import DatasetSettings
from replaysvc_core.options import SampleOptions
from replaysvc_core.sampling.planner import not_ready
from replaysvc_core.schema import Schema
from replaysvc_core.statistics import Summary
from replaysvc_core.tags import Tags, check_tags, merged_tags, without_tags
from replaysvc_core.update import check_step_ids
from replaysvc_core.upload import AppendReply, Progress, Upload, decompressed


class Service:
    """Checks each request against the store's limits, and hands it to its dataset."""

    def __init__(self, store: OpenStore) -> None:
        self.store = store
        self.limits = store.limits

    def serve(self, call: Call, request: requests.Request[requests.R]) -> requests.R:
        """May block on the disk, but never waits for data: it raises SampleTimeout at once."""
        return cast(requests.R, self._serve(call, cast(requests.AnyRequest, request)))

    def _serve(self, call: Call, request: requests.AnyRequest) -> Any:
        store, check_name = self.store, self.limits.check_name
        match request:
            case requests.Append(upload):
                return self._append(call, upload)
            case requests.DrawBatches():
                return self._draw(call, request)
            case requests.ReadWindows():
                return self._batches(call, store.require(call), request)
            case requests.GetChunks(epoch, keys):
                return self._chunks(call, epoch, keys)
            case requests.UpdateSteps(update):
                return store.writable(call).changes.update(update, call.reserve, call.id)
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
            case requests.GetSharing():
                return store.require(call).catalog.sharing
            case requests.GetStatistics(lifetime=True):
                return store.require(call).lifetime_statistics()
            case requests.GetStatistics(episodes):
                summaries = self._summaries(call, episodes, None)
                return {name: summary.statistics() for name, summary in summaries.items()}
            case requests.GetSummaries(episodes, keep):
                return self._summaries(call, episodes, keep)
            case requests.DeleteDataset():
                return store.drop(call)
            case requests.ListEpisodes(query):
                return list_episodes(store.require(call).catalog, query)
            case requests.GetEpisode(id):
                return store.require(call).reader.summary(id)
            case requests.GetProgress(id):
                found = store.resolve(call)
                return found.reader.progress(id) if found else Progress()
            case requests.ReadRows(id, start, stop, fields):
                dataset = store.require(call)
                return dataset.guard.retrying(
                    dataset.reader.rows, id, start, stop, fields, call.reserve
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
                return found.reader.cursor() if found else Cursor.start()
            case requests.NoteUse():
                return store.require(call).reader.note_batch(call.learner, request)
            case requests.Follow():
                dataset = store.require(call)
                if delta := dataset.guard.retrying(dataset.reader.delta, request, call.reserve):
                    self._offer_files(delta.empty_reply)
                return delta
            case requests.GetSegmentField(epoch, field, number):
                dataset = store.require(call)
                return dataset.guard.retrying(dataset.reader.segment_field, epoch, field, number)
            case requests.GetWeight(options):
                return self._weight(call, options)
            case requests.CallLimiter():
                dataset = store.require(call)
                return dataset.guard.retrying(dataset.rate_limit.serve, request, call.id)
            case requests.MakeSnapshot(id, key):
                return store.snapshot(call, check_name(id, "a snapshot's name"), key)
            case requests.ListSnapshots():
                return store.snapshots.describe(store.require(call))
            case requests.DeleteSnapshot(id):
                return store.delete_snapshot(call, check_name(id, "a snapshot's name"))
            case requests.Fork(to, key):
                return store.fork(call, to, key)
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
        verify_packed(upload, self.current_schema(call), self.limits, call.reserve)
        if self.store.resolve(call) is None:
            # A first write that is refused must not leave an empty dataset behind.
            catalog = _empty_catalog()
            record, _ = admit_upload(catalog, upload, self.limits, 0, lambda *_: {})
            if record:
                self.store.create(call, catalog)
        dataset = self.store.writable(call)
        receipt = dataset.changes.append(upload, call.id)
        if update := priorities.update(dataset.catalog):
            dataset.changes.update(update, call.reserve, None)
        return receipt

    def _append(self, call: Call, upload: Upload) -> AppendReply:
        def reserve(size: int) -> None:
            self.limits.check("max_decoded_bytes", size, "the decoded size of the upload in bytes")
            call.reserve(size)

        return self.append_decoded(call, decompressed(upload, reserve))

    def append_decoded(self, call: Call, upload: Upload) -> AppendReply:
        receipt, dataset = self.store_upload(call, upload), self.store.require(call)
        return AppendReply(
            receipt.stored,
            receipt.started,
            dataset.catalog.settings.idle_timeout,
            dataset.catalog.running,
            dataset.rate_limit.lead,
            dataset.rate_limit.allowance,
            request_bytes(dataset.catalog),
        )

    def _configure(self, call: Call, settings: DatasetSettings) -> None:
        dataset = self.store.resolve(call)
        if dataset is None:
            catalog, lost = _empty_catalog(), bool(call.ref.identity or settings.get("lost"))
            if record := admit_settings(catalog, settings, self.limits):
                catalog.apply(record)
            dataset = self.store.create(call, catalog, lost)
        dataset.changes.configure(settings, call.id)

    def _draw(self, call: Call, request: requests.DrawBatches) -> BatchReply:
        batch_bytes(self.limits, request, {})
        try:
            dataset = self.store.require(call)
            dataset.reader.note_use(call.learner, request.options, request.used)
            paid_for = request.at_most(dataset.rate_limit.admit(request, call.id))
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

    def _weight(self, call: Call, options: SampleOptions) -> SamplingWeight:
        try:
            dataset = self.store.require(call)
            weight = dataset.guard.retrying(dataset.reader.sampling_weight, options)
            return dataclasses.replace(weight, part=dataset.rate_limit.part)
        except DatasetGone:
            raise
        except NotFound as error:
            return SamplingWeight(0, 0, reason=str(error))

    def _summaries(self, call: Call, steps: Array | None, keep: int | None) -> dict[str, Summary]:
        dataset, checked = (
            self.store.require(call),
            None if steps is None else check_step_ids(steps),
        )
        return dataset.guard.retrying(dataset.reader.summaries, checked, keep)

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
