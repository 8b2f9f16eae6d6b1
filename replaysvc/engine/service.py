"""The operations of a store, as both the HTTP routes and the in-process transport call them."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from replaysvc_client._arrays import Columns
from replaysvc_client._batches import only_batch
from replaysvc_client._checks import check_count
from replaysvc_client._frames import Frame
from replaysvc_client._options import check_index, sample_options
from replaysvc_client._schema import Schema
from replaysvc_client._upload import Upload
from replaysvc_client.errors import InvalidInput, NotFound

from ..storage.files import storage_error
from .admission import Receipt, admit_upload
from .catalog import Catalog, Counters, Settings
from .configuring import admit_settings
from .listing import Query, list_episodes, summaries
from .reading import batch_bytes, not_ready
from .room import Room
from .store import Store
from .uploads import decode_upload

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
        dataset = self.store.get(name)
        with dataset.lock:
            return list_episodes(dataset.catalog, Query(**query))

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

    def batches(
        self, name: str, index: int = 0, count: int = 1, chunks: bool = True, **options: Any
    ) -> Frame:
        """Plans and their chunks. Raises SampleTimeout at once if the dataset is not ready."""
        checked, index = sample_options(**options), check_index(index)
        count = check_count(count, "count", 1, _MAX_BATCHES)
        batch_bytes(self.limits, checked, 0)
        try:
            dataset = self.store.get(name)
            count = dataset.pacing.admit(checked, count)
            return dataset.read(lambda: dataset.reader.batches(checked, index, count, chunks))
        except NotFound as error:
            raise not_ready(str(error)) from None

    def chunks(self, name: str, epoch: str, keys: dict[str, list[int]]) -> Frame:
        dataset = self.store.get(name)
        return dataset.read(lambda: dataset.reader.chunks(epoch, keys))

    def sample(self, name: str, **options: Any) -> Columns:
        return only_batch(self.batches(name, **options))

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
        try:
            return {"version": dataset.weights.put(id, upload.arrays)}
        except OSError as error:
            raise storage_error(error, f"store weights {id!r}") from error

    def get_weights(self, name: str, id: str, newer_than: int) -> Frame:
        """Empty if there are none so new. An actor may ask before the dataset exists."""
        self.limits.check_name(id, "the name of weights")
        dataset = self.store.find(name)
        return dataset.read(lambda: dataset.weights.get(id, newer_than)) if dataset else Frame()


def _empty_catalog() -> Catalog:
    return Catalog(Settings(), Schema(), Counters())
