"""The operations of the `Store` protocol, carried out on an open store.

The HTTP routes call these, and `EmbeddedStore` gives them to a client in the same process.
"""

import dataclasses
import itertools

from replaysvc.engine.read.batches import not_ready
from replaysvc.engine.read.listing import list_episodes, summaries
from replaysvc.engine.read.reader import batch_bytes
from replaysvc.engine.state.catalog import Catalog
from replaysvc.engine.store import OpenStore
from replaysvc.engine.upkeep.compaction import request_bytes
from replaysvc.engine.write.admit import admit_settings, admit_upload, verify_packed
from replaysvc.engine.write.runs import Receipt
from replaysvc.storage.files import storage_error
from replaysvc.storage.manifest import Counters
from replaysvc.storage.records import StoredSettings
from replaysvc_core.arrays import Columns
from replaysvc_core.batches import (
    BatchReply,
    BatchRequest,
    ChunkFiles,
    Cursor,
    KeyedChunks,
    SamplingWeight,
    machine_digest,
)
from replaysvc_core.errors import DatasetGone, InvalidInput, NotFound
from replaysvc_core.identity import DatasetRef
from replaysvc_core.info import (
    DatasetInfo,
    DatasetSettings,
    EpisodeInfo,
    EpisodePage,
    EpisodeQuery,
    FieldStatistics,
    LimiterCall,
    LimiterPart,
    Sharing,
    SnapshotInfo,
)
from replaysvc_core.messages import Message
from replaysvc_core.options import SampleOptions
from replaysvc_core.sampling.windows import cursor_at_end
from replaysvc_core.schema import Schema
from replaysvc_core.tags import Tags, check_tags
from replaysvc_core.update import Update, UpdateReply
from replaysvc_core.upload import AppendReply, Upload, decode_upload


class Service:
    """Every operation of a store, as both the HTTP routes and the embedded store call it.

    Checks each request against the limits, and hands it to its dataset.

    Every method may block on the disk, and none waits for data. `Store` documents them.
    """

    def __init__(self, store: OpenStore) -> None:
        self.store = store
        self.limits = store.limits

    def list_datasets(self) -> list[DatasetInfo]:
        return [dataset.info() for dataset in self.store.datasets()]

    def configure(self, ref: DatasetRef, settings: DatasetSettings) -> None:
        dataset = self.store.resolve(ref)
        if dataset is None:
            catalog = _empty_catalog()
            if record := admit_settings(catalog, settings, self.limits):
                catalog.apply(record)
            dataset = self.store.create(ref, catalog, bool(ref.identity or settings.get("lost")))
        dataset.configure(settings, ref.request)

    def info(self, ref: DatasetRef) -> DatasetInfo:
        return self.store.require(ref).info()

    def drop(self, ref: DatasetRef) -> None:
        self.store.drop(ref)

    def schema(self, ref: DatasetRef) -> Schema:
        return self.store.require(ref).catalog.schema

    def sharing(self, ref: DatasetRef) -> Sharing | None:
        return self.store.require(ref).catalog.sharing

    def limiter(self, ref: DatasetRef, call: LimiterCall) -> LimiterPart | None:
        """Serve a client that holds the replay ratio over several shards."""
        dataset = self.store.require(ref)
        return dataset.retrying(dataset.rate_limit.serve, call, ref.request)

    def current_schema(self, ref: DatasetRef) -> Schema:
        """The dataset's schema, or the one that it would start with."""
        dataset = self.store.resolve(ref)
        return dataset.catalog.schema if dataset else Schema()

    def append_message(self, ref: DatasetRef, message: Message) -> AppendReply:
        """`Store.append`, for an upload as `encode_upload` gives it."""
        limits = self.limits

        def check_size(size: int) -> None:
            limits.check("max_decoded_bytes", size, "the decoded size of the upload in bytes")
            ref.reserve(size)

        receipt = self.store_upload(ref, decode_upload(message, check_size))
        dataset = self.store.require(ref)
        return AppendReply(
            receipt.stored,
            receipt.erased,
            dataset.catalog.settings.idle_timeout,
            dataset.catalog.running,
            dataset.rate_limit.lead,
            dataset.rate_limit.allowance,
            request_bytes(dataset.catalog),
        )

    def store_upload(self, ref: DatasetRef, upload: Upload) -> Receipt:
        """Store an upload that has been decoded, and create the dataset if need be."""
        verify_packed(upload, self.current_schema(ref), self.limits, ref.reserve)
        dataset = self.store.resolve(ref)
        if dataset is None:
            # A first write that is refused must not leave an empty dataset behind.
            catalog = _empty_catalog()
            record, _ = admit_upload(catalog, upload, self.limits, 0, lambda *_: {})
            dataset = self.store.create(ref, catalog) if record else self.store.require(ref)
        return dataset.append(upload, ref.request)

    def list_episodes(self, ref: DatasetRef, query: EpisodeQuery) -> EpisodePage:
        return list_episodes(self.store.require(ref).catalog, query)

    def episode(self, ref: DatasetRef, id: str) -> EpisodeInfo:
        dataset = self.store.require(ref)
        with dataset.catalog.lock:
            return summaries(dataset.catalog, [dataset.reader.slot(id)])[0]

    def delete_episode(self, ref: DatasetRef, id: str) -> None:
        self.store.require(ref).delete_episode(id, ref.request)

    def set_tags(self, ref: DatasetRef, id: str, tags: Tags) -> None:
        checked = check_tags(tags)
        self.store.require(ref).change_tags(id, lambda _: checked, ref.request)

    def read_rows(
        self,
        ref: DatasetRef,
        id: str,
        start: int | None,
        stop: int | None,
        fields: list[str] | None,
    ) -> Columns:
        dataset = self.store.require(ref)
        return dataset.retrying(dataset.reader.rows, id, start, stop, fields, ref.reserve)

    def batches(self, ref: DatasetRef, request: BatchRequest) -> BatchReply:
        """Raises SampleTimeout at once if the dataset is not ready."""
        batch_bytes(self.limits, request, {})
        try:
            dataset = self.store.require(ref)
            dataset.reader.note_use(ref.learner, request)
            count = dataset.rate_limit.admit(request, ref.request)
            if request.only is None and count != request.count:
                request = dataclasses.replace(request, count=count)
            reply = dataset.retrying(dataset.reader.batches, request, ref.reserve, ref.learner)
            if reply.plans and self.store.offers_files:
                reply.machine = machine_digest(reply.epoch, "store")
            return reply
        except NotFound as error:
            if not request.draws or isinstance(error, DatasetGone):
                raise
            raise not_ready(str(error)) from None

    def chunks(
        self, ref: DatasetRef, epoch: str, keys: dict[str, list[int]]
    ) -> dict[str, KeyedChunks]:
        dataset = self.store.require(ref)
        attempts = itertools.count()

        def read() -> dict[str, KeyedChunks]:
            if next(attempts):
                raise NotFound(
                    "a chunk is damaged, and its episodes have been set aside: plan again"
                )
            return dataset.reader.chunks(epoch, keys, ref.reserve)

        return dataset.retrying(read)

    def chunk_files(
        self, ref: DatasetRef, epoch: str, machine: str, numbers: dict[str, list[int]]
    ) -> ChunkFiles:
        dataset = self.store.require(ref)
        if not (self.store.offers_files and machine == machine_digest(epoch, "reader")):
            return {}
        return dataset.retrying(dataset.reader.chunk_files, epoch, numbers)

    def sampling_weight(
        self, ref: DatasetRef, options: SampleOptions, used: int | None = None
    ) -> SamplingWeight:
        try:
            dataset = self.store.require(ref)
            dataset.reader.note_use(ref.learner, BatchRequest(options, used=used))
            weight = dataset.retrying(dataset.reader.sampling_weight, options)
            return dataclasses.replace(weight, part=dataset.rate_limit.part)
        except DatasetGone:
            raise
        except NotFound as error:
            return SamplingWeight(0, 0, reason=str(error))

    def cursor(self, ref: DatasetRef) -> Cursor:
        if (dataset := self.store.resolve(ref)) is None:
            # All of a dataset that is still to come is fresh.
            return Cursor(0, [])
        with dataset.catalog.lock:
            return cursor_at_end(dataset.catalog.table, dataset.catalog.counters.next_serial)

    def update(self, ref: DatasetRef, update: Update) -> UpdateReply:
        dataset = self.store.writable(ref)
        fields = dataset.catalog.schema.mutable
        row_bytes = sum(fields[key].row_bytes for key in update.fields if key in fields)
        size = len(update.step_id) * row_bytes
        self.limits.check("max_decoded_bytes", size, "the size of the values in bytes")
        ref.reserve(size)
        dataset.require_space(size + update.step_id.nbytes)
        return dataset.updater.update(update, ref.request)

    def statistics(self, ref: DatasetRef) -> dict[str, FieldStatistics]:
        return self.store.require(ref).statistics()

    def snapshot(self, ref: DatasetRef, id: str, key: str) -> SnapshotInfo:
        return self.store.snapshot(ref, self.limits.check_name(id, "a snapshot's name"), key)

    def list_snapshots(self, ref: DatasetRef) -> list[SnapshotInfo]:
        return self.store.snapshots.describe(self.store.require(ref))

    def delete_snapshot(self, ref: DatasetRef, id: str) -> None:
        self.store.delete_snapshot(ref, self.limits.check_name(id, "a snapshot's name"))

    def fork(self, ref: DatasetRef, to: str, key: str) -> None:
        self.store.fork(ref, to, key)

    def put_weights(self, ref: DatasetRef, id: str, arrays: Columns) -> int:
        self.limits.check_name(id, "the name of weights")
        size = sum(array.nbytes for array in arrays.values())
        self.limits.check("max_decoded_bytes", size, "the size of the weights in bytes")
        if not arrays:
            raise InvalidInput("the weights hold no arrays")
        if any(array.dtype.hasobject for array in arrays.values()):
            raise InvalidInput("weights must be numbers")
        dataset = self.store.resolve(ref) or self.store.create(ref, _empty_catalog())
        if dataset.is_read_only:
            raise dataset.read_only()
        dataset.require_space(size)
        try:
            return dataset.weights.put(id, arrays, ref.request)
        except OSError as error:
            raise storage_error(error, f"store weights {id!r}") from error

    def get_weights(self, ref: DatasetRef, id: str, newer_than: int) -> tuple[int, Columns] | None:
        self.limits.check_name(id, "the name of weights")
        # An actor may ask before the dataset exists.
        dataset = self.store.resolve(ref)
        return (
            dataset.retrying(dataset.weights.get, id, newer_than, ref.reserve) if dataset else None
        )


def _empty_catalog() -> Catalog:
    return Catalog(StoredSettings(), Schema(), Counters())
