"""The operations of a store, and the HTTP request that each one is."""

from __future__ import annotations

import copy
import logging
import weakref
from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol, TypeVar
from urllib.parse import quote

from replaysvc_core.arrays import Columns
from replaysvc_core.batches import (
    BatchReply,
    BatchRequest,
    ChunkFile,
    ChunkFiles,
    Cursor,
    KeyedChunks,
    SamplingWeight,
    chunks_from_arrays,
)
from replaysvc_core.errors import DatasetGone, InvalidInput, NotFound
from replaysvc_core.identity import USED_HEADER, DatasetRef, request_ids
from replaysvc_core.info import (
    DatasetInfo,
    DatasetSettings,
    EpisodePage,
    EpisodeQuery,
    FieldStatistics,
    LimiterCall,
    LimiterPart,
    Sharing,
    SnapshotInfo,
    dataset_from_json,
    merge_dataset,
    merge_datasets,
    merge_snapshots,
    merge_statistics,
    snapshot_from_json,
    statistics_from_json,
)
from replaysvc_core.messages import Json, Message
from replaysvc_core.options import SampleOptions
from replaysvc_core.schema import Schema
from replaysvc_core.tags import Tags
from replaysvc_core.update import Update, UpdateReply
from replaysvc_core.upload import AppendReply, Upload, encode_upload

log = logging.getLogger("replaysvc")
T = TypeVar("T")
# Names a body that has been sent in parts, in place of the request's own.
PARTS_HEADER = "replaysvc-parts"
# What a server of the first release says to runs that come as arrays, and those that have said it.
_NO_JSON_RUNS = "not a valid upload: KeyError: 'runs'"
_FIRST_RELEASE: weakref.WeakSet[Transport] = weakref.WeakSet()


class Store(Protocol):
    """All that a client can ask of a store, be it a server, several shards or a local directory.

    A write returns once it is on disk, and takes effect once. Errors are ReplayErrors.
    """

    def close(self) -> None: ...

    def retrying_for(self, seconds: float | None) -> Store:
        """The same store, but giving up this soon if it is silent or busy. None changes nothing."""

    def list_datasets(self) -> list[DatasetInfo]: ...

    def configure(self, ref: DatasetRef, settings: DatasetSettings) -> None:
        """Create the dataset, or change the settings given."""

    def info(self, ref: DatasetRef) -> DatasetInfo: ...

    def drop(self, ref: DatasetRef) -> None: ...

    def schema(self, ref: DatasetRef) -> Schema: ...

    def sharing(self, ref: DatasetRef) -> Sharing | None:
        """What one shard knows of the dataset on the others."""

    def append(self, ref: DatasetRef, upload: Upload) -> AppendReply:
        """Store the rows that are new, and create the dataset if need be. Safe to repeat."""

    def list_episodes(self, ref: DatasetRef, query: EpisodeQuery) -> EpisodePage: ...

    def delete_episode(self, ref: DatasetRef, id: str) -> None: ...

    def set_tags(self, ref: DatasetRef, id: str, tags: Tags) -> None: ...

    def read_rows(
        self,
        ref: DatasetRef,
        id: str,
        start: int | None,
        stop: int | None,
        fields: list[str] | None,
    ) -> Columns: ...

    def batches(self, ref: DatasetRef, request: BatchRequest, timeout: float = 0) -> BatchReply:
        """Plan batches. Raises SampleTimeout if the dataset is not ready within `timeout`."""

    def chunks(
        self, ref: DatasetRef, epoch: str, keys: dict[str, list[int]]
    ) -> dict[str, KeyedChunks]:
        """Chunks that a plan named, by field. Raises NotFound if any has gone since."""

    def chunk_files(
        self, ref: DatasetRef, epoch: str, machine: str, numbers: dict[str, list[int]]
    ) -> ChunkFiles:
        """The files of these segments' fields, for a reader that is on the same machine."""

    def sampling_weight(
        self, ref: DatasetRef, options: SampleOptions, used: int | None = None
    ) -> SamplingWeight:
        """It draws nothing, so a stream also calls it just to say which batch it has `used`."""

    def cursor(self, ref: DatasetRef) -> Cursor:
        """Where an online stream that opens now begins."""

    def update(self, ref: DatasetRef, update: Update) -> UpdateReply: ...

    def statistics(self, ref: DatasetRef) -> dict[str, FieldStatistics]: ...

    def snapshot(self, ref: DatasetRef, id: str, key: str) -> SnapshotInfo:
        """Make a snapshot called `id`. Repeating the call with the same `key` makes no other."""

    def list_snapshots(self, ref: DatasetRef) -> list[SnapshotInfo]: ...

    def delete_snapshot(self, ref: DatasetRef, id: str) -> None: ...

    def fork(self, ref: DatasetRef, to: str, key: str) -> None:
        """Make a dataset called `to`. Repeating the call with the same `key` makes no other."""

    def put_weights(self, ref: DatasetRef, id: str, arrays: Columns) -> int: ...

    def get_weights(
        self, ref: DatasetRef, id: str, newer_than: int
    ) -> tuple[int, Columns] | None: ...


def schema_or_empty(store: Store, ref: DatasetRef) -> Schema:
    """The dataset's schema, or the one that it would start with if it does not exist."""
    try:
        return store.schema(ref)
    except NotFound:
        return Schema()


class HttpRequest(NamedTuple):
    """One request. JSON content is the body of a PUT or a POST, and otherwise the query."""

    method: str
    path: str
    content: Json | Message
    # The dataset that it concerns, if any.
    dataset: DatasetRef | None = None
    # For how many seconds the server may rightly hold it before answering.
    wait: float = 0
    # Whether it may change something, and so needs an id by which the server knows its copies.
    identified: bool = False
    headers: Mapping[str, str] = {}


class Transport(Protocol):
    """Carries requests to one server."""

    def send(self, request: HttpRequest, retry_seconds: float | None) -> Message:
        """The reply, a JSON one as a message's header. `retry_seconds` shortens the retrying."""

    def close(self) -> None: ...


class RemoteStore:
    """A `Store` over HTTP.

    Each operation sends its request through the one of the last methods that says which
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

    def configure(self, ref: DatasetRef, settings: DatasetSettings) -> None:
        self.send(_request("PUT", ref, content=dict(settings)))

    def info(self, ref: DatasetRef) -> DatasetInfo:
        return self._ask_all(_request("GET", ref), dataset_from_json, merge_dataset)

    def drop(self, ref: DatasetRef) -> None:
        self._send_to_all(_request("DELETE", ref))

    def schema(self, ref: DatasetRef) -> Schema:
        return Schema.from_json(self.send(_request("GET", ref, "schema")).header)

    def sharing(self, ref: DatasetRef) -> Sharing | None:
        found: Sharing | None = self.send(_request("GET", ref, "sharing")).header["sharing"]
        return found

    def limiter(self, ref: DatasetRef, call: LimiterCall) -> LimiterPart | None:
        """A shard's part of the limiter after the call. Raises SampleTimeout if it cannot pay."""
        request = _request("POST", ref, "limiter", content=dict(call), identified="charge" in call)
        part: LimiterPart | None = self.send(request).header["part"]
        return part

    def append(self, ref: DatasetRef, upload: Upload) -> AppendReply:
        # Offsets make it safe to repeat. An id is needed only to keep it from a dataset's
        # successor, or to put it after a request that was given up.
        identified = not self._own(ref).identity or request_ids().gave_up

        def post(runs_as_json: bool) -> AppendReply:
            message = encode_upload(upload, runs_as_json=runs_as_json)
            request = _request("POST", ref, "append", content=message, identified=identified)
            return AppendReply.from_json(self._creating(ref, lambda: self.send(request)).header)

        if self._transport not in _FIRST_RELEASE:
            try:
                return post(runs_as_json=False)
            except InvalidInput as error:
                if str(error) != _NO_JSON_RUNS:
                    raise
                _FIRST_RELEASE.add(self._transport)
        return post(runs_as_json=True)

    def list_episodes(self, ref: DatasetRef, query: EpisodeQuery) -> EpisodePage:
        request = _request("GET", ref, "episodes", content=vars(query))
        return EpisodePage.from_json(self.send(request).header)

    def delete_episode(self, ref: DatasetRef, id: str) -> None:
        self._send_to_episode(id, _request("DELETE", ref, "episodes", id))

    def set_tags(self, ref: DatasetRef, id: str, tags: Tags) -> None:
        request = _request("PUT", ref, "episodes", id, "tags", content={"tags": tags})
        self._send_to_episode(id, request)

    def read_rows(
        self,
        ref: DatasetRef,
        id: str,
        start: int | None,
        stop: int | None,
        fields: list[str] | None,
    ) -> Columns:
        query = {"start": start, "stop": stop, "fields": fields}
        return self.send(_request("GET", ref, "episodes", id, "rows", content=query)).arrays

    def batches(self, ref: DatasetRef, request: BatchRequest, timeout: float = 0) -> BatchReply:
        body = request.to_json() | {"timeout": timeout}
        reply = self.send(
            _request(
                "POST",
                ref,
                "batches",
                content=body,
                wait=timeout,
                identified=request.options.limited,
                used=request.used,
            )
        )
        return BatchReply.from_message(reply)

    def chunks(
        self, ref: DatasetRef, epoch: str, keys: dict[str, list[int]]
    ) -> dict[str, KeyedChunks]:
        request = _request(
            "POST", ref, "chunks", content={"epoch": epoch, "keys": keys}, identified=False
        )
        return chunks_from_arrays(self.send(request).arrays)

    def chunk_files(
        self, ref: DatasetRef, epoch: str, machine: str, numbers: dict[str, list[int]]
    ) -> ChunkFiles:
        body = {"epoch": epoch, "machine": machine, "segments": numbers}
        reply = self.send(_request("POST", ref, "chunk-files", content=body, identified=False))
        return {
            name: {int(number): ChunkFile(**file) for number, file in files.items()}
            for name, files in reply.header["files"].items()
        }

    def sampling_weight(
        self, ref: DatasetRef, options: SampleOptions, used: int | None = None
    ) -> SamplingWeight:
        body = options.to_json() | {"only": [], "timeout": 0}
        reply = self.send(
            _request("POST", ref, "batches", content=body, identified=False, used=used)
        )
        return SamplingWeight.from_json(reply.header)

    def cursor(self, ref: DatasetRef) -> Cursor:
        reply = self.send(_request("GET", ref, "cursor")).header
        return Cursor(reply["serial"], reply["steps"])

    def update(self, ref: DatasetRef, update: Update) -> UpdateReply:
        reply = self.send(_request("POST", ref, "update", content=update.to_message())).header
        return UpdateReply(updated=reply["updated"], skipped=reply["skipped"])

    def statistics(self, ref: DatasetRef) -> dict[str, FieldStatistics]:
        request = _request("GET", ref, "statistics")
        return self._ask_all(request, statistics_from_json, merge_statistics)

    def snapshot(self, ref: DatasetRef, id: str, key: str) -> SnapshotInfo:
        request = _request("PUT", ref, "snapshots", id, content={"key": key})
        return snapshot_from_json(self.send(request).header)

    def list_snapshots(self, ref: DatasetRef) -> list[SnapshotInfo]:
        return self._ask_all(
            _request("GET", ref, "snapshots"),
            lambda reply: list(map(snapshot_from_json, reply["snapshots"])),
            merge_snapshots,
        )

    def delete_snapshot(self, ref: DatasetRef, id: str) -> None:
        self._send_to_all(_request("DELETE", ref, "snapshots", id))

    def fork(self, ref: DatasetRef, to: str, key: str) -> None:
        self.send(_request("POST", ref, "fork", content={"to": to, "key": key}))

    def put_weights(self, ref: DatasetRef, id: str, arrays: Columns) -> int:
        request = _request("PUT", ref, "weights", id, content=Message({}, arrays))
        return int(self._creating(ref, lambda: self._send_to_first(request)).header["version"])

    def get_weights(self, ref: DatasetRef, id: str, newer_than: int) -> tuple[int, Columns] | None:
        request = _request("GET", ref, "weights", id, content={"newer_than": newer_than})
        reply = self._send_to_first(request)
        return (reply.header["version"], reply.arrays) if reply.header else None

    def send(self, request: HttpRequest) -> Message:
        """Send a request that only a single server can answer."""
        own = request._replace(dataset=request.dataset and self._own(request.dataset))
        return self._transport.send(own, self._retry_seconds)

    def _own(self, ref: DatasetRef) -> DatasetRef:
        """What this server has of a dataset."""
        return ref

    def _creating(self, ref: DatasetRef, write: Callable[[], T]) -> T:
        """Make a write that may create the dataset, first restoring one that has been lost."""
        try:
            return write()
        except DatasetGone as error:
            if not error.details.get("lost"):
                raise
            log.warning("%s: %s; it is made anew, and its earlier rows are lost", self, error)
        self._restore(ref)
        return write()

    def _restore(self, ref: DatasetRef) -> None:
        self.configure(ref, ref.settings | {"lost": True})

    def _send_to_first(self, request: HttpRequest) -> Message:
        """Send a request about something that the first shard keeps for all."""
        return self.send(request)

    def _send_to_all(self, request: HttpRequest) -> None:
        """Send a write that every shard must make, if it has what the write concerns."""
        self.send(request)

    def _send_to_episode(self, id: str, request: HttpRequest) -> Message:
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
    method: str,
    ref: DatasetRef,
    *parts: str,
    content: Json | Message | None = None,
    wait: float = 0,
    identified: bool | None = None,
    used: int | None = None,
) -> HttpRequest:
    path = "/".join(quote(part, safe="") for part in (ref.name, *parts))
    identified = method != "GET" if identified is None else identified
    headers = {} if used is None else {USED_HEADER: str(used)}
    return HttpRequest(
        method, f"/v1/datasets/{path}", content or {}, ref, wait, identified, headers
    )
