"""The operations of a store, as both the HTTP routes and the in-process transport call them."""

import contextlib
import dataclasses
import secrets
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from replaysvc.engine.json_rows import array_to_json
from replaysvc.engine.limits import Room
from replaysvc.engine.read.batches import Request, not_ready
from replaysvc.engine.read.listing import Query, list_episodes, summaries
from replaysvc.engine.read.reader import batch_bytes
from replaysvc.engine.state.catalog import Catalog, Counters, Settings
from replaysvc.engine.store import Store
from replaysvc.engine.uploads import decode_upload
from replaysvc.engine.write.admit import Receipt, admit_settings, admit_upload
from replaysvc.sampling.windows import Cursor, cursor_at_end
from replaysvc.storage.files import storage_error
from replaysvc_client._core.arrays import Columns
from replaysvc_client._core.batches import only_batch
from replaysvc_client._core.checks import check_count
from replaysvc_client._core.frames import Frame
from replaysvc_client._core.options import check_index, sample_options
from replaysvc_client._core.schema import Schema
from replaysvc_client._core.update import Update, update_from_arrays
from replaysvc_client._core.upload import Upload
from replaysvc_client.errors import InvalidInput, NotFound

Json = dict[str, Any]
_MAX_BATCHES = 256


class Service:
    """Every method may block on the disk, and none waits for data."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.limits = store.limits
        self._room = Room(self.limits.max_decoded_bytes)

    @contextlib.contextmanager
    def decoding(self) -> Iterator[Callable[[int], None]]:
        """Gives a function, to be called once, that holds room for an upload until the end."""
        with contextlib.ExitStack() as stack:
            yield lambda nbytes: stack.enter_context(self._room.hold(nbytes))

    def list_datasets(self) -> Json:
        return {"datasets": [dataset.info() for dataset in self.store.datasets()]}

    def configure(self, name: str, **settings: Any) -> Json:
        dataset = self.store.find(name)
        if dataset is None:
            catalog = _empty_catalog()
            if change := admit_settings(catalog, settings, self.limits):
                catalog.apply(change)
            dataset = self.store.create(name, catalog)
        dataset.configure(settings)
        return dataset.info()

    def info(self, name: str) -> Json:
        return self.store.get(name).info()

    def drop(self, name: str) -> Json:
        self.store.drop(name)
        return {"deleted": name}

    def schema(self, name: str) -> Json:
        return self.store.get(name).catalog.schema.to_json()

    def current_schema(self, name: str) -> Schema:
        dataset = self.store.find(name)
        return dataset.catalog.schema if dataset else Schema()

    def append(self, name: str, upload: Frame) -> Json:
        with self.decoding() as reserve:
            receipt = self.store_upload(name, decode_upload(upload, self.limits, reserve))
        dataset = self.store.get(name)
        return {
            "stored": receipt.stored,
            "erased": receipt.erased,
            "idle_timeout": dataset.catalog.settings.idle_timeout,
            "running_episodes": len(dataset.catalog.touched),
            **dataset.pacing.standing(),
        }

    def store_upload(self, name: str, upload: Upload) -> Receipt:
        dataset = self.store.find(name)
        if dataset is None:
            # A first write that is refused must not leave an empty dataset behind.
            catalog = _empty_catalog()
            change, _ = admit_upload(catalog, upload, self.limits, 0, lambda *_: {})
            dataset = self.store.create(name, catalog) if change else self.store.get(name)
        return dataset.append(upload)

    def list_episodes(self, name: str, **query: Any) -> Json:
        return list_episodes(self.store.get(name).catalog, Query(**query))

    def episode(self, name: str, id: str) -> Json:
        dataset = self.store.get(name)
        with dataset.lock:
            return summaries(dataset.catalog, [dataset.reader.slot(id)])[0]

    def delete_episode(self, name: str, id: str) -> Json:
        self.store.get(name).delete_episode(id)
        return {"deleted": id}

    def read_rows(
        self, name: str, id: str, start: int | None, stop: int | None, fields: list[str] | None
    ) -> Frame:
        dataset = self.store.get(name)
        return Frame({}, dataset.read(lambda: dataset.reader.rows(id, start, stop, fields)))

    def batches(self, name: str, chunks: bool = True, **given: Any) -> Frame:
        """Plans and their chunks. Raises SampleTimeout at once if the dataset is not ready."""
        request = _request(**given)
        batch_bytes(self.limits, request, 0)
        try:
            dataset = self.store.get(name)
            count = dataset.pacing.admit(request)
            if request.only is None and count != request.count:
                request = dataclasses.replace(request, count=count)
            return dataset.read(lambda: dataset.reader.batches(request, chunks))
        except NotFound as error:
            if request.ordered:
                raise
            if request.only == []:
                return Frame({"weight": 0, "steps": 0, "reason": str(error)})
            raise not_ready(str(error)) from None

    def cursor(self, name: str) -> Json:
        """Where an online stream that opens now begins. A dataset that is to come is all fresh."""
        if (dataset := self.store.find(name)) is None:
            return Cursor(0, []).to_json()
        with dataset.lock:
            catalog = dataset.catalog
            return cursor_at_end(catalog.table, catalog.counters.next_serial).to_json()

    def chunks(self, name: str, epoch: str, keys: dict[str, list[int]]) -> Frame:
        dataset = self.store.get(name)
        return dataset.read(lambda: dataset.reader.chunks(epoch, keys))

    def sample(self, name: str, **options: Any) -> Columns:
        return only_batch(self.batches(name, **options))

    def update(self, name: str, upload: Frame) -> Json:
        size = sum(array.nbytes for array in upload.arrays.values())
        self.limits.check("max_request_bytes", size, "the size of the update in bytes")
        return self.store_update(name, update_from_arrays(upload.arrays))

    def store_update(self, name: str, update: Update) -> Json:
        dataset = self.store.writable(name)
        fields = dataset.catalog.schema.mutable
        row_bytes = sum(fields[key].row_bytes for key in update.fields if key in fields)
        size = len(update.step_id) * row_bytes
        self.limits.check("max_decoded_bytes", size, "the size of the values in bytes")
        with self._room.hold(size):
            return dataset.write_back.update(update)

    def statistics(self, name: str) -> Json:
        return {
            "fields": {
                field: {key: array_to_json(np.asarray(value)) for key, value in summary.items()}
                for field, summary in self.store.get(name).statistics().items()
            }
        }

    def snapshot(self, name: str, id: str, key: str | None = None) -> Json:
        """`key` makes the request safe to repeat."""
        self.limits.check_name(id, "a snapshot's name")
        return self.store.snapshot(name, id, key or secrets.token_hex(16))

    def list_snapshots(self, name: str) -> Json:
        return {"snapshots": self.store.snapshots.describe(self.store.get(name))}

    def delete_snapshot(self, name: str, id: str) -> Json:
        self.store.delete_snapshot(name, self.limits.check_name(id, "a snapshot's name"))
        return {"deleted": id}

    def fork(self, name: str, to: str, key: str | None = None) -> Json:
        return self.store.fork(name, to, key or secrets.token_hex(16)).info()

    def put_weights(self, name: str, id: str, upload: Frame) -> Json:
        self.limits.check_name(id, "the name of weights")
        self.limits.check(
            "max_request_bytes",
            sum(a.nbytes for a in upload.arrays.values()),
            "the size of the weights in bytes",
        )
        if not upload.arrays:
            raise InvalidInput("the weights hold no arrays")
        dataset = self.store.find(name) or self.store.create(name, _empty_catalog())
        if dataset.is_snapshot:
            raise dataset.read_only()
        try:
            return {"version": dataset.weights.put(id, upload.arrays)}
        except OSError as error:
            raise storage_error(error, f"store weights {id!r}") from error

    def get_weights(self, name: str, id: str, newer_than: int) -> Frame:
        """Empty if there are none so new. An actor may ask before the dataset exists."""
        self.limits.check_name(id, "the name of weights")
        dataset = self.store.find(name)
        return dataset.read(lambda: dataset.weights.get(id, newer_than)) if dataset else Frame()


def _request(
    index: int = 0,
    count: int = 1,
    only: list[int] | None = None,
    online: Json | None = None,
    ordered: tuple[int, int] | None = None,
    **given: Any,
) -> Request:
    options, count = sample_options(**given), check_count(count, "count", 1, _MAX_BATCHES)
    if (online or ordered) and count > 1:
        raise InvalidInput("online and ordered batches come one at a time: count must be 1")
    if ordered and (online or only is not None or options.select or options.mode != "pad"):
        raise InvalidInput("an ordered pass has mode 'pad', and takes no select, online or only")
    if only is not None:
        sequences = check_count(count * options.batch_size, "count times batch_size", 1, 1 << 24)
        check_count(max(only, default=0), "a sequence in only", 0, sequences - 1)
    if ordered:
        options = dataclasses.replace(options, limited=False)
    cursor = Cursor(**online) if online else None
    return Request(options, check_index(index), count, only, cursor, ordered)


def _empty_catalog() -> Catalog:
    return Catalog(Settings(), Schema(), Counters())
