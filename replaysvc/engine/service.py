"""The operations of the `Store` protocol, carried out on an open store.

The HTTP routes call these, and `EmbeddedStore` gives them to a client in the same process.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

from replaysvc.engine.limits import MemoryBudget
from replaysvc.engine.read.batches import not_ready
from replaysvc.engine.read.listing import list_episodes, summaries
from replaysvc.engine.read.reader import batch_bytes
from replaysvc.engine.state.catalog import Catalog
from replaysvc.engine.store import OpenStore
from replaysvc.engine.write.admit import Receipt, admit_settings, admit_upload
from replaysvc.sampling.windows import cursor_at_end
from replaysvc.storage.files import storage_error
from replaysvc.storage.manifest import Counters
from replaysvc.storage.records import StoredSettings
from replaysvc_client._core.arrays import Columns
from replaysvc_client._core.batches import (
    BatchReply,
    BatchRequest,
    Cursor,
    KeyedChunks,
    SamplingWeight,
)
from replaysvc_client._core.frames import Frame
from replaysvc_client._core.info import (
    DatasetInfo,
    DatasetSettings,
    EpisodeInfo,
    EpisodePage,
    EpisodeQuery,
    FieldStatistics,
    SnapshotInfo,
)
from replaysvc_client._core.options import SampleOptions
from replaysvc_client._core.schema import Schema
from replaysvc_client._core.update import Update, UpdateReply
from replaysvc_client._core.upload import AppendReply, Upload, decode_upload
from replaysvc_client.errors import InvalidInput, NotFound

T = TypeVar("T")
W = TypeVar("W", bound=Callable[..., Any])


def writes(method: W) -> W:
    """Mark an operation as one that changes the store, so that it goes through `run_write`."""

    @functools.wraps(method)
    def run(service: "Service", /, *args: Any, **kwargs: Any) -> Any:
        return service.run_write(functools.partial(method, service, *args, **kwargs))

    return cast(W, run)


class Service:
    """Every operation of a store, as both the HTTP routes and the embedded store call it.

    Checks each request against the limits, and hands it to its dataset.

    Every method may block on the disk, and none waits for data. `Store` documents them.
    """

    def __init__(self, store: OpenStore) -> None:
        self.store = store
        self.limits = store.limits
        self._memory = MemoryBudget(self.limits.max_decoded_bytes)

    def run_write(self, write: Callable[[], T]) -> T:
        """Carry out a write. A subclass may do that on another thread, or more than once."""
        return write()

    @contextlib.contextmanager
    def decoding(self) -> Iterator[Callable[[int], None]]:
        """Gives a function, to be called once, that reserves memory until the block ends."""
        with contextlib.ExitStack() as stack:
            yield lambda nbytes: stack.enter_context(self._memory.hold(nbytes))

    def list_datasets(self) -> list[DatasetInfo]:
        return [dataset.info() for dataset in self.store.datasets()]

    @writes
    def configure(self, name: str, settings: DatasetSettings) -> None:
        dataset = self.store.find(name)
        if dataset is None:
            catalog = _empty_catalog()
            if record := admit_settings(catalog, settings, self.limits):
                catalog.apply(record)
            dataset = self.store.create(name, catalog)
        dataset.configure(settings)

    def info(self, name: str) -> DatasetInfo:
        return self.store.get(name).info()

    @writes
    def drop(self, name: str) -> None:
        self.store.drop(name)

    def schema(self, name: str) -> Schema:
        return self.store.get(name).catalog.schema

    def current_schema(self, name: str) -> Schema:
        """The dataset's schema, or the one that it would start with."""
        dataset = self.store.find(name)
        return dataset.catalog.schema if dataset else Schema()

    @writes
    def append_frame(self, name: str, frame: Frame) -> AppendReply:
        """`Store.append`, for an upload as `encode_upload` gives it."""
        limits = self.limits
        with self.decoding() as reserve:

            def check_size(size: int) -> None:
                limits.check("max_decoded_bytes", size, "the decoded size of the upload in bytes")
                reserve(size)

            upload = decode_upload(
                frame, check_size, lambda id: limits.check_name(id, "an episode's id")
            )
            receipt = self.store_upload(name, upload)
        dataset = self.store.get(name)
        return AppendReply(
            receipt.stored,
            receipt.erased,
            dataset.catalog.settings.idle_timeout,
            len(dataset.catalog.touched),
            dataset.rate_limit.lead,
            dataset.rate_limit.allowance,
        )

    def store_upload(self, name: str, upload: Upload) -> Receipt:
        """Store an upload that has been decoded, and create the dataset if need be."""
        dataset = self.store.find(name)
        if dataset is None:
            # A first write that is refused must not leave an empty dataset behind.
            catalog = _empty_catalog()
            record, _ = admit_upload(catalog, upload, self.limits, 0, lambda *_: {})
            dataset = self.store.create(name, catalog) if record else self.store.get(name)
        return dataset.append(upload)

    def list_episodes(self, name: str, query: EpisodeQuery) -> EpisodePage:
        return list_episodes(self.store.get(name).catalog, query)

    def episode(self, name: str, id: str) -> EpisodeInfo:
        dataset = self.store.get(name)
        with dataset.catalog.lock:
            return summaries(dataset.catalog, [dataset.reader.slot(id)])[0]

    @writes
    def delete_episode(self, name: str, id: str) -> None:
        self.store.get(name).delete_episode(id)

    def read_rows(
        self, name: str, id: str, start: int | None, stop: int | None, fields: list[str] | None
    ) -> Columns:
        dataset = self.store.get(name)
        return dataset.retrying(dataset.reader.rows, id, start, stop, fields)

    def batches(self, name: str, request: BatchRequest) -> BatchReply:
        """Raises SampleTimeout at once if the dataset is not ready."""
        batch_bytes(self.limits, request, 0)
        try:
            dataset = self.store.get(name)
            count = dataset.rate_limit.admit(request)
            if request.only is None and count != request.count:
                request = dataclasses.replace(request, count=count)
            return dataset.retrying(dataset.reader.batches, request)
        except NotFound as error:
            if request.ordered:
                raise
            raise not_ready(str(error)) from None

    def chunks(self, name: str, epoch: str, keys: dict[str, list[int]]) -> dict[str, KeyedChunks]:
        dataset = self.store.get(name)
        return dataset.retrying(dataset.reader.chunks, epoch, keys)

    def sampling_weight(self, name: str, options: SampleOptions) -> SamplingWeight:
        try:
            dataset = self.store.get(name)
            return dataset.retrying(dataset.reader.sampling_weight, options)
        except NotFound as error:
            return SamplingWeight(0, 0, reason=str(error))

    def cursor(self, name: str) -> Cursor:
        if (dataset := self.store.find(name)) is None:
            # All of a dataset that is still to come is fresh.
            return Cursor(0, [])
        with dataset.catalog.lock:
            return cursor_at_end(dataset.catalog.table, dataset.catalog.counters.next_serial)

    @writes
    def update(self, name: str, update: Update) -> UpdateReply:
        dataset = self.store.writable(name)
        fields = dataset.catalog.schema.mutable
        row_bytes = sum(fields[key].row_bytes for key in update.fields if key in fields)
        size = len(update.step_id) * row_bytes
        self.limits.check("max_decoded_bytes", size, "the size of the values in bytes")
        with self._memory.hold(size):
            return dataset.updater.update(update)

    def statistics(self, name: str) -> dict[str, FieldStatistics]:
        return self.store.get(name).statistics()

    @writes
    def snapshot(self, name: str, id: str, key: str) -> SnapshotInfo:
        return self.store.snapshot(name, self.limits.check_name(id, "a snapshot's name"), key)

    def list_snapshots(self, name: str) -> list[SnapshotInfo]:
        return self.store.snapshots.describe(self.store.get(name))

    @writes
    def delete_snapshot(self, name: str, id: str) -> None:
        self.store.delete_snapshot(name, self.limits.check_name(id, "a snapshot's name"))

    @writes
    def fork(self, name: str, to: str, key: str) -> None:
        self.store.fork(name, to, key)

    @writes
    def put_weights(self, name: str, id: str, arrays: Columns) -> int:
        self.limits.check_name(id, "the name of weights")
        size = sum(array.nbytes for array in arrays.values())
        self.limits.check("max_request_bytes", size, "the size of the weights in bytes")
        if not arrays:
            raise InvalidInput("the weights hold no arrays")
        dataset = self.store.find(name) or self.store.create(name, _empty_catalog())
        if dataset.is_snapshot:
            raise dataset.read_only()
        try:
            return dataset.weights.put(id, arrays)
        except OSError as error:
            raise storage_error(error, f"store weights {id!r}") from error

    def get_weights(self, name: str, id: str, newer_than: int) -> tuple[int, Columns] | None:
        self.limits.check_name(id, "the name of weights")
        # An actor may ask before the dataset exists.
        dataset = self.store.find(name)
        return dataset.retrying(dataset.weights.get, id, newer_than) if dataset else None


def _empty_catalog() -> Catalog:
    return Catalog(StoredSettings(), Schema(), Counters())
