"""The operations of a store, and the HTTP request that each one is."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol, TypeVar
from urllib.parse import quote

from replaysvc_client._core.arrays import Columns
from replaysvc_client._core.batches import (
    BatchReply,
    BatchRequest,
    Cursor,
    KeyedChunks,
    SamplingWeight,
    chunks_from_arrays,
)
from replaysvc_client._core.frames import Frame, Json
from replaysvc_client._core.info import (
    DatasetInfo,
    DatasetSettings,
    EpisodePage,
    EpisodeQuery,
    FieldStatistics,
    SnapshotInfo,
    dataset_from_json,
    merge_dataset,
    merge_datasets,
    merge_snapshots,
    merge_statistics,
    snapshot_from_json,
    statistics_from_json,
)
from replaysvc_client._core.options import SampleOptions
from replaysvc_client._core.schema import Schema
from replaysvc_client._core.update import Update, UpdateReply
from replaysvc_client._core.upload import AppendReply, Upload, encode_upload
from replaysvc_client.errors import NotFound

T = TypeVar("T")


class Store(Protocol):
    """All that a client can ask of a store, be it a server, several shards or a local directory.

    `name` is always a dataset's. A write returns once it is on disk. Errors are ReplayErrors.
    """

    def close(self) -> None: ...

    def retrying_for(self, seconds: float | None) -> Store:
        """The same store, but giving up this soon if it is silent or busy. None changes nothing."""

    def list_datasets(self) -> list[DatasetInfo]: ...

    def configure(self, name: str, settings: DatasetSettings) -> None:
        """Create the dataset, or change the settings given."""

    def info(self, name: str) -> DatasetInfo: ...

    def drop(self, name: str) -> None: ...

    def schema(self, name: str) -> Schema: ...

    def append(self, name: str, upload: Upload) -> AppendReply:
        """Store the rows that are new, and create the dataset if need be. Safe to repeat."""

    def list_episodes(self, name: str, query: EpisodeQuery) -> EpisodePage: ...

    def delete_episode(self, name: str, id: str) -> None: ...

    def read_rows(
        self, name: str, id: str, start: int | None, stop: int | None, fields: list[str] | None
    ) -> Columns: ...

    def batches(self, name: str, request: BatchRequest, timeout: float = 0) -> BatchReply:
        """Plan batches. Raises SampleTimeout if the dataset is not ready within `timeout`."""

    def chunks(self, name: str, epoch: str, keys: dict[str, list[int]]) -> dict[str, KeyedChunks]:
        """Chunks that a plan named, by field. Raises NotFound if any has gone since."""

    def sampling_weight(self, name: str, options: SampleOptions) -> SamplingWeight: ...

    def cursor(self, name: str) -> Cursor:
        """Where an online stream that opens now begins."""

    def update(self, name: str, update: Update) -> UpdateReply: ...

    def statistics(self, name: str) -> dict[str, FieldStatistics]: ...

    def snapshot(self, name: str, id: str, key: str) -> SnapshotInfo:
        """Make a snapshot called `id`. Repeating the call with the same `key` makes no other."""

    def list_snapshots(self, name: str) -> list[SnapshotInfo]: ...

    def delete_snapshot(self, name: str, id: str) -> None: ...

    def fork(self, name: str, to: str, key: str) -> None:
        """Make a dataset called `to`. Repeating the call with the same `key` makes no other."""

    def put_weights(self, name: str, id: str, arrays: Columns) -> int: ...

    def get_weights(self, name: str, id: str, newer_than: int) -> tuple[int, Columns] | None: ...


def schema_or_empty(store: Store, name: str) -> Schema:
    """The dataset's schema, or the one that it would start with if it does not exist."""
    try:
        return store.schema(name)
    except NotFound:
        return Schema()


class HttpRequest(NamedTuple):
    """One request. JSON content is the body of a PUT or a POST, and otherwise the query."""

    method: str
    path: str
    content: Json | Frame
    # The dataset that it concerns, if any.
    dataset: str = ""
    # For how many seconds the server may rightly hold it before answering.
    wait: float = 0


class Transport(Protocol):
    """Carries requests to one server."""

    def send(self, request: HttpRequest, retry_seconds: float | None) -> Frame:
        """The reply, a JSON one as a frame's header. `retry_seconds` shortens the retrying."""

    def close(self) -> None: ...


class RemoteStore:
    """A `Store` over HTTP.

    Each operation sends its request through the one of the last five methods that says which
    shards it concerns. For a single server they all come to the same; `ShardedStore` replaces them.
    """

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._retry_seconds: float | None = None

    def __repr__(self) -> str:
        return repr(self._transport)

    def close(self) -> None:
        self._transport.close()

    def retrying_for(self, seconds: float | None) -> RemoteStore:
        if seconds is None:
            return self
        view = copy.copy(self)
        view._retry_seconds = seconds
        return view

    def list_datasets(self) -> list[DatasetInfo]:
        return self._ask_all(
            HttpRequest("GET", "/v1/datasets", {}),
            lambda reply: list(map(dataset_from_json, reply["datasets"])),
            merge_datasets,
        )

    def configure(self, name: str, settings: DatasetSettings) -> None:
        self.send(_request("PUT", name, content=dict(settings)))

    def info(self, name: str) -> DatasetInfo:
        return self._ask_all(_request("GET", name), dataset_from_json, merge_dataset)

    def drop(self, name: str) -> None:
        self._send_to_all(_request("DELETE", name))

    def schema(self, name: str) -> Schema:
        return Schema.from_json(self.send(_request("GET", name, "schema")).header)

    def append(self, name: str, upload: Upload) -> AppendReply:
        request = _request("POST", name, "append", content=encode_upload(upload))
        return AppendReply.from_json(self.send(request).header)

    def list_episodes(self, name: str, query: EpisodeQuery) -> EpisodePage:
        request = _request("GET", name, "episodes", content=vars(query))
        return EpisodePage.from_json(self.send(request).header)

    def delete_episode(self, name: str, id: str) -> None:
        self._send_to_episode(id, _request("DELETE", name, "episodes", id))

    def read_rows(
        self, name: str, id: str, start: int | None, stop: int | None, fields: list[str] | None
    ) -> Columns:
        query = {"start": start, "stop": stop, "fields": fields}
        return self.send(_request("GET", name, "episodes", id, "rows", content=query)).arrays

    def batches(self, name: str, request: BatchRequest, timeout: float = 0) -> BatchReply:
        body = request.to_json() | {"timeout": timeout}
        reply = self.send(_request("POST", name, "batches", content=body, wait=timeout))
        return BatchReply.from_frame(reply)

    def chunks(self, name: str, epoch: str, keys: dict[str, list[int]]) -> dict[str, KeyedChunks]:
        request = _request("POST", name, "chunks", content={"epoch": epoch, "keys": keys})
        return chunks_from_arrays(self.send(request).arrays)

    def sampling_weight(self, name: str, options: SampleOptions) -> SamplingWeight:
        body = options.to_json() | {"only": [], "timeout": 0}
        reply = self.send(_request("POST", name, "batches", content=body))
        return SamplingWeight.from_json(reply.header)

    def cursor(self, name: str) -> Cursor:
        reply = self.send(_request("GET", name, "cursor")).header
        return Cursor(reply["serial"], reply["steps"])

    def update(self, name: str, update: Update) -> UpdateReply:
        reply = self.send(_request("POST", name, "update", content=update.to_frame())).header
        return UpdateReply(updated=reply["updated"], skipped=reply["skipped"])

    def statistics(self, name: str) -> dict[str, FieldStatistics]:
        request = _request("GET", name, "statistics")
        return self._ask_all(request, statistics_from_json, merge_statistics)

    def snapshot(self, name: str, id: str, key: str) -> SnapshotInfo:
        request = _request("PUT", name, "snapshots", id, content={"key": key})
        return snapshot_from_json(self.send(request).header)

    def list_snapshots(self, name: str) -> list[SnapshotInfo]:
        return self._ask_all(
            _request("GET", name, "snapshots"),
            lambda reply: list(map(snapshot_from_json, reply["snapshots"])),
            merge_snapshots,
        )

    def delete_snapshot(self, name: str, id: str) -> None:
        self._send_to_all(_request("DELETE", name, "snapshots", id))

    def fork(self, name: str, to: str, key: str) -> None:
        self.send(_request("POST", name, "fork", content={"to": to, "key": key}))

    def put_weights(self, name: str, id: str, arrays: Columns) -> int:
        request = _request("PUT", name, "weights", id, content=Frame({}, arrays))
        return int(self._send_to_first(request).header["version"])

    def get_weights(self, name: str, id: str, newer_than: int) -> tuple[int, Columns] | None:
        request = _request("GET", name, "weights", id, content={"newer_than": newer_than})
        reply = self._send_to_first(request)
        return (reply.header["version"], reply.arrays) if reply.header else None

    def send(self, request: HttpRequest) -> Frame:
        """Send a request that only a single server can answer."""
        return self._transport.send(request, self._retry_seconds)

    def _send_to_first(self, request: HttpRequest) -> Frame:
        """Send a request about something that the first shard keeps for all."""
        return self.send(request)

    def _send_to_all(self, request: HttpRequest) -> None:
        """Send a write that every shard must make, if it has what the write concerns."""
        self.send(request)

    def _send_to_episode(self, id: str, request: HttpRequest) -> Frame:
        """Send a request to the shard that has this episode."""
        return self.send(request)

    def _ask_all(
        self,
        request: HttpRequest,
        parse: Callable[[Json], T],
        merge: Callable[[Mapping[str, T], list[str]], T],
    ) -> T:
        """Ask every shard. `merge` gets the answers by address, and those of lost shards."""
        return parse(self.send(request).header)


def _request(
    method: str, dataset: str, *parts: str, content: Json | Frame | None = None, wait: float = 0
) -> HttpRequest:
    path = "/".join(quote(part, safe="") for part in (dataset, *parts))
    return HttpRequest(method, f"/v1/datasets/{path}", content or {}, dataset, wait)
