"""The routes. Each hands its request to the service and its result to a reply."""

import dataclasses
import math
import re
import secrets
from collections.abc import Callable
from typing import Annotated, Any, cast

from fastapi import FastAPI, Path, Query, Request
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel
from starlette.responses import Response

from replaysvc.api import models
from replaysvc.api.bodies import (
    BINARY,
    JSON_GROWTH,
    MessageResponse,
    arrays_response,
    json_response,
    parse_model,
    parse_rows,
)
from replaysvc.api.episode_posts import post_rows, post_transitions
from replaysvc.api.json_rows import arrays_from_json
from replaysvc.api.metrics import Metrics
from replaysvc.api.workers import Call, Ref, ThreadPools
from replaysvc_core.assemble import only_batch
from replaysvc_core.batches import BatchRequest, chunks_to_arrays
from replaysvc_core.identity import USED_HEADER, DatasetRef
from replaysvc_core.info import (
    DatasetSettings,
    EpisodeQuery,
    LimiterCall,
    dataset_to_json,
    episode_to_json,
    statistics_to_json,
)
from replaysvc_core.messages import Buffer, Message, decode_message
from replaysvc_core.update import Update, make_update, update_from_arrays

D = "/v1/datasets/{name}"
E = D + "/episodes/{id}"
Id = Annotated[str, Path(description="the episode, as its writer named it", examples=["run-1"])]
WeightsName = Annotated[str, Path(description="which weights", examples=["policy"])]
PartsId = Annotated[str, Path(description="any new text", max_length=64, examples=["7f3a"])]
REFERENCE = "#/components/schemas/{model}"
_FILE = {"schema": {"type": "string", "format": "binary"}}
_MESSAGE: dict[int | str, dict[str, Any]] = {
    200: {
        "description": "a safetensors file, laid out as docs/reference/http.md says",
        "content": {BINARY: _FILE | {"example": "(a binary file: save it with curl -o FILE)"}},
    }
}
_ARRAYS: dict[int | str, dict[str, Any]] = {
    200: {
        "description": "one array for each field, in the format asked for",
        "content": {
            BINARY: _FILE,
            "application/zip": _FILE,
            "application/json": {"example": {"reward": [0.0, 0.5], "is_first": [True, False]}},
        },
    }
}
S = D + "/snapshots/{id}"
SnapshotName = Annotated[str, Path(description="the snapshot", examples=["step-1000"])]


def body_of(model: type[BaseModel] | None, *binary: str) -> dict[str, Any]:
    """Describes a body that the route reads itself, to keep it within the limits."""
    content: dict[str, Any] = dict.fromkeys(binary, _FILE)
    if model is not None:
        schema = model.model_json_schema(ref_template=REFERENCE)
        schema.pop("$defs", None)
        content = {
            "application/json": {"schema": schema, "example": schema["examples"][0]}
        } | content
    return {"requestBody": {"required": True, "content": content}}


def add_sampling_routes(app: FastAPI, workers: ThreadPools) -> None:
    service, limits = workers.service, workers.limits

    async def options(model: type[BaseModel], ref: Call) -> dict[str, Any]:
        return await workers.parsed(
            ref, lambda body: parse_model(model, body, limits).model_dump(exclude_unset=True)
        )

    @app.post(D + "/batches", responses=_MESSAGE, openapi_extra=body_of(models.Batches))
    async def batches(ref: Ref) -> Response:
        """Several batches, with large fields as their stored chunks. The Python client's route."""
        given = await options(models.Batches, ref)
        timeout = given.pop("timeout", None)
        wanted = BatchRequest.from_json(given)
        ref.name_learner()
        if used := re.fullmatch(r"[0-9]{1,19}", ref.http.headers.get(USED_HEADER, "")):
            wanted = dataclasses.replace(wanted, used=int(used[0]))

        def weigh() -> Response:
            weight = service.sampling_weight(ref, wanted.options, wanted.used)
            return MessageResponse(Message(weight.to_json()))

        if wanted.only == []:
            # This is how the wire spells the operation `sampling_weight`.
            return await workers.read(ref, weigh, "sample")
        return await workers.when_ready(
            ref, timeout, lambda: MessageResponse(service.batches(ref, wanted).to_message())
        )

    @app.get(D + "/cursor", response_model=models.Cursor)
    async def cursor(ref: Ref) -> Response:
        """Where the dataset ends now. Pass it to /batches as `online`, to get what comes after."""
        return await workers.read(ref, lambda: json_response(service.cursor(ref)._asdict()))

    @app.post(D + "/chunks", responses=_MESSAGE, openapi_extra=body_of(models.Chunks))
    async def chunks(ref: Ref) -> Response:
        """The chunks that a client's cache lacks. A 404 means that it must plan again."""
        given = await options(models.Chunks, ref)

        def read() -> Response:
            found = service.chunks(ref, given["epoch"], given["keys"])
            return MessageResponse(Message({}, chunks_to_arrays(found)))

        return await workers.read(ref, read, "sample")

    @app.post(
        D + "/chunk-files",
        response_model=models.FilesFound,
        openapi_extra=body_of(models.FilesWanted),
    )
    async def chunk_files(ref: Ref) -> Response:
        """The files that hold sealed chunks, for a client on this machine to read them itself."""
        given = await options(models.FilesWanted, ref)

        def read() -> Response:
            found = service.chunk_files(ref, given["epoch"], given["machine"], given["segments"])
            files = {
                name: {n: file._asdict() for n, file in own.items()} for name, own in found.items()
            }
            return json_response({"files": files})

        return await workers.read(ref, read, "sample")

    @app.post(D + "/sample", responses=_ARRAYS, openapi_extra=body_of(models.Sample))
    async def sample(ref: Ref, query: Annotated[models.FormatQuery, Query()]) -> Response:
        """One batch of arrays shaped [batch_size, length, ...], once the dataset is ready."""
        given = await options(models.Sample, ref)
        timeout = given.pop("timeout", None)
        wanted = BatchRequest.from_json(given)
        ref.name_learner()

        def draw() -> Response:
            reply = service.batches(ref, wanted)
            ref.reserve(sum(p.dtype.itemsize * math.prod(p.shape) for p in reply.plans.values()))
            return arrays_response(only_batch(reply), query.format, limits, ref.reserve)

        return await workers.when_ready(ref, timeout, draw)


def add_writing_routes(app: FastAPI, workers: ThreadPools) -> None:
    service, limits = workers.service, workers.limits

    @app.post(D + "/append", response_model=models.Appended, openapi_extra=body_of(None, BINARY))
    async def append(ref: Ref) -> Response:
        """Rows for many episodes in one request. The Python client's route."""
        held = False

        def store(body: Buffer) -> Response:
            nonlocal held
            reply = service.append_message(ref, message := decode_message(body))
            held = message.header.get("held") is True and reply.allowance == 0
            return json_response(reply.to_json())

        response = await workers.write(ref, store)
        if held:
            workers.waits.must_wait(
                ref.http.scope, "paced writer", ref.label, "learners are behind"
            )
        else:
            workers.waits.may_go_on(ref.http.scope)
        return response

    @app.post(
        E + "/rows",
        response_model=models.Posted,
        openapi_extra=body_of(models.Rows, BINARY, "application/zip"),
    )
    async def append_rows(
        ref: Ref, id: Id, query: Annotated[models.RowsQuery, Query()]
    ) -> Response:
        """Append rows as JSON, or columns as safetensors or npz. A 200 means they are on disk."""

        def store(body: Buffer) -> Response:
            tables = parse_rows(body, service.current_schema(ref), limits, ref.reserve)
            posted = post_rows(
                service, ref, id, tables, query.offset, query.end, query.tag, query.follows
            )
            return json_response(posted)

        return await workers.write(ref, store)

    @app.post(
        E + "/transitions", response_model=models.Posted, openapi_extra=body_of(models.Transitions)
    )
    async def append_transitions(
        ref: Ref, id: Id, query: Annotated[models.PostQuery, Query()]
    ) -> Response:
        """Append transitions, aligned into rows. `offset` counts transitions."""

        def store(body: Buffer) -> Response:
            ref.reserve(JSON_GROWTH * len(body))
            given = parse_model(models.Transitions, body, limits).transitions
            posted = post_transitions(
                service, ref, id, given, query.offset, query.tag, query.follows
            )
            return json_response(posted)

        return await workers.write(ref, store)


def add_dataset_routes(app: FastAPI, workers: ThreadPools) -> None:
    service = workers.service

    @app.get("/healthz", response_model=models.Health)
    async def health() -> Response:
        """Answers once the store is open. Needs no token."""
        return json_response({"status": "ok"})

    @app.get("/v1/datasets", response_model=models.Datasets)
    async def list_datasets(request: Request) -> Response:
        """Every dataset's info."""
        return await workers.read(
            Call(request),
            lambda: json_response({"datasets": [*map(dataset_to_json, service.list_datasets())]}),
        )

    @app.put(D, response_model=models.DatasetInfo, openapi_extra=body_of(models.Settings))
    async def configure(ref: Ref) -> Response:
        """Create the dataset, or change the settings given."""

        def apply(body: Buffer) -> Response:
            ref.reserve(JSON_GROWTH * len(body))
            settings = parse_model(models.Settings, body, workers.limits)
            given = settings.model_dump(exclude_unset=True, exclude_none=True)
            service.configure(ref, cast(DatasetSettings, given))
            return json_response(dataset_to_json(service.info(ref)))

        return await workers.write(ref, apply)

    @app.get(D, response_model=models.DatasetInfo)
    async def info(ref: Ref) -> Response:
        """The dataset's size, settings and fields."""
        return await workers.read(ref, lambda: json_response(dataset_to_json(service.info(ref))))

    @app.delete(D, response_model=models.Deleted)
    async def drop(ref: Ref) -> Response:
        """Erase the dataset with all that it holds."""
        return await _deleting(workers, ref, ref.name, lambda: service.drop(ref))

    @app.get(D + "/schema", response_model=models.SchemaState)
    async def schema(ref: Ref) -> Response:
        """The schema and how far its inference has come, for a writer that checks its rows."""
        return await workers.read(ref, lambda: json_response(service.schema(ref).to_json()))

    @app.get(D + "/sharing", response_model=models.SharingReply)
    async def sharing(ref: Ref) -> Response:
        """What this shard knows of the dataset on the others."""
        return await workers.read(ref, lambda: json_response({"sharing": service.sharing(ref)}))

    @app.post(
        D + "/limiter",
        response_model=models.LimiterReply,
        openapi_extra=body_of(models.LimiterCall),
    )
    async def limiter(ref: Ref) -> Response:
        """Read, start or pay this shard's part of a limiter. The Python client's route."""
        call = await workers.parsed(
            ref, lambda body: parse_model(models.LimiterCall, body, workers.limits)
        )
        given = cast(LimiterCall, call.model_dump(exclude_none=True))
        return await workers.read(
            ref, lambda: json_response({"part": service.limiter(ref, given)}), "sample"
        )


def add_episode_routes(app: FastAPI, workers: ThreadPools) -> None:
    service = workers.service

    @app.get(D + "/episodes", response_model=models.Episodes)
    async def list_episodes(ref: Ref, query: Annotated[models.EpisodesQuery, Query()]) -> Response:
        """A page of episode summaries. Pass `next` as `cursor` for the one after."""
        given = EpisodeQuery(cursor=query.cursor or None, **query.model_dump(exclude={"cursor"}))
        return await workers.read(
            ref, lambda: json_response(service.list_episodes(ref, given).to_json())
        )

    @app.get(E, response_model=models.Summary)
    async def episode(ref: Ref, id: Id) -> Response:
        """One episode's summary."""
        return await workers.read(
            ref, lambda: json_response(episode_to_json(service.episode(ref, id)))
        )

    @app.delete(E, response_model=models.Deleted)
    async def delete_episode(ref: Ref, id: Id) -> Response:
        """Erase one episode."""
        return await _deleting(workers, ref, id, lambda: service.delete_episode(ref, id))

    @app.put(E + "/tags", response_model=models.NewTags, openapi_extra=body_of(models.NewTags))
    async def set_tags(ref: Ref, id: Id) -> Response:
        """Replace the episode's tags. A 200 means that they are on disk."""

        def store(body: Buffer) -> Response:
            ref.reserve(JSON_GROWTH * len(body))
            tags = parse_model(models.NewTags, body, workers.limits).tags
            service.set_tags(ref, id, tags)
            return json_response({"tags": tags})

        return await workers.write(ref, store)

    @app.get(E + "/rows", responses=_ARRAYS)
    async def read_rows(ref: Ref, id: Id, query: Annotated[models.ReadQuery, Query()]) -> Response:
        """The episode's rows from number `start` up to `stop`."""

        def read() -> Response:
            known = service.current_schema(ref).fields
            # A comma separates names unless it is part of one.
            lists = ([text] if text in known else text.split(",") for text in query.fields or ())
            fields = [field for names in lists for field in names if field] or None
            arrays = service.read_rows(ref, id, query.start, query.stop, fields)
            return arrays_response(arrays, query.format, workers.limits, ref.reserve)

        return await workers.read(ref, read, "bulk")


def add_weights_routes(app: FastAPI, workers: ThreadPools) -> None:
    service, path = workers.service, D + "/weights/{id}"

    @app.put(path, response_model=models.Version, openapi_extra=body_of(None, BINARY))
    async def put_weights(ref: Ref, id: WeightsName) -> Response:
        """Store a safetensors file as the next version of these weights."""

        def store(body: Buffer) -> Response:
            version = service.put_weights(ref, id, decode_message(body).arrays)
            return json_response({"version": version})

        return await workers.write(ref, store)

    @app.get(path, responses=_MESSAGE | {204: {"description": "there is no newer version"}})
    async def get_weights(
        ref: Ref, id: WeightsName, query: Annotated[models.WeightsQuery, Query()]
    ) -> Response:
        """The newest version as a safetensors file, with its number in the ETag."""

        def read() -> Response:
            found = service.get_weights(ref, id, query.newer_than)
            if found is None:
                return Response(status_code=204)
            version, arrays = found
            response = MessageResponse(Message({"version": version}, arrays))
            response.headers["ETag"] = f'"{version}"'
            return response

        return await workers.read(ref, read, "bulk")


def add_metrics_route(app: FastAPI, workers: ThreadPools, metrics: Metrics) -> None:
    example = {"text/plain": {"example": 'replaysvc_steps{dataset="train"} 145.0'}}

    @app.get("/metrics", response_class=Response, responses={200: {"content": example}})
    async def scrape(request: Request) -> Response:
        """Prometheus metrics."""
        return await workers.read(
            Call(request),
            lambda: Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST),
        )


def add_replay_routes(app: FastAPI, workers: ThreadPools) -> None:
    service, limits = workers.service, workers.limits

    @app.post(
        D + "/update", response_model=models.Updated, openapi_extra=body_of(models.Update, BINARY)
    )
    async def update(ref: Ref) -> Response:
        """Set priorities or mutable fields, as JSON or safetensors. A 200 means it is on disk."""

        def parse(body: Buffer) -> Update:
            if body[4:8] == bytes(4):
                return update_from_arrays(decode_message(body).arrays)
            ref.reserve(JSON_GROWTH * len(body))
            given = parse_model(models.Update, body, limits)
            fields = arrays_from_json(given.fields or {}, service.current_schema(ref))
            numbers = arrays_from_json(given.model_dump(exclude={"fields"}, exclude_none=True))
            return make_update(numbers.get("step_id"), numbers.get("priority"), fields)

        return await workers.write(
            ref, lambda body: json_response(service.update(ref, parse(body)))
        )

    @app.get(D + "/statistics", response_model=models.Statistics)
    async def statistics(ref: Ref) -> Response:
        """For each numeric vector field, over all rows ever written."""
        return await workers.read(
            ref, lambda: json_response(statistics_to_json(service.statistics(ref)))
        )

    @app.get(D + "/snapshots", response_model=models.Snapshots)
    async def list_snapshots(ref: Ref) -> Response:
        """Oldest first. Snapshot S of dataset D is read as the dataset D@S."""
        return await workers.read(
            ref, lambda: json_response({"snapshots": [*map(vars, service.list_snapshots(ref))]})
        )

    @app.put(S, response_model=models.Snapshot, openapi_extra=body_of(models.NewSnapshot))
    async def snapshot(ref: Ref, id: SnapshotName) -> Response:
        """Keep the dataset as it is now, without stopping its writers."""

        def make(body: Buffer) -> Response:
            key = parse_model(models.NewSnapshot, body, limits).key
            return json_response(vars(service.snapshot(ref, id, key or secrets.token_hex(16))))

        return await workers.write(ref, make)

    @app.delete(S, response_model=models.Deleted)
    async def delete_snapshot(ref: Ref, id: SnapshotName) -> Response:
        """Delete a snapshot. Its forks stay."""
        return await _deleting(workers, ref, id, lambda: service.delete_snapshot(ref, id))

    @app.post(D + "/fork", response_model=models.DatasetInfo, openapi_extra=body_of(models.Fork))
    async def fork(ref: Ref) -> Response:
        """Make a new dataset that starts as this snapshot or dataset."""

        def make(body: Buffer) -> Response:
            given = parse_model(models.Fork, body, limits)
            service.fork(ref, given.to, given.key or secrets.token_hex(16))
            return json_response(dataset_to_json(service.info(DatasetRef(given.to))))

        return await workers.write(ref, make)


def add_parts_routes(app: FastAPI, workers: ThreadPools) -> None:
    parts, path = workers.parts, "/v1/parts/{id}"

    @app.put(path, response_model=models.Received, openapi_extra=body_of(None, BINARY))
    async def put_part(
        id: PartsId, query: Annotated[models.PartQuery, Query()], request: Request
    ) -> Response:
        """Part of a large body. A request with the header `Replaysvc-Parts: ID` takes the whole."""
        part = await workers.body(Call(request))
        count = await workers.run(
            "write", "", lambda: parts.add(id, query.offset, query.size, part)
        )
        return json_response({"received": count})

    @app.delete(path, response_model=models.Deleted)
    async def delete_parts(id: PartsId) -> Response:
        """Free a body's parts. Otherwise they go after two minutes without use."""
        await workers.run("write", "", lambda: parts.discard(id))
        return json_response({"deleted": id})


async def _deleting(
    workers: ThreadPools, ref: Call, what: str, delete: Callable[[], None]
) -> Response:
    def run(_: Buffer) -> Response:
        delete()
        return json_response({"deleted": what})

    return await workers.write(ref, run)
