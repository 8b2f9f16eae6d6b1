"""The routes. Each hands its request to the service and its result to a reply."""

import secrets
from typing import Annotated, Any, cast

from fastapi import FastAPI, Path, Query, Request
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel
from starlette.responses import Response

from replaysvc.api import models
from replaysvc.api.bodies import (
    BINARY,
    JSON_GROWTH,
    FrameResponse,
    arrays_response,
    json_response,
    parse_model,
    parse_rows,
)
from replaysvc.api.episode_posts import post_rows, post_transitions
from replaysvc.api.json_rows import arrays_from_json
from replaysvc.api.metrics import Metrics
from replaysvc.api.workers import ThreadPools
from replaysvc_client._core.assemble import only_batch
from replaysvc_client._core.batches import BatchRequest, chunks_to_arrays
from replaysvc_client._core.frames import Buffer, Frame, decode_frame
from replaysvc_client._core.info import (
    DatasetSettings,
    EpisodeQuery,
    dataset_to_json,
    episode_to_json,
    statistics_to_json,
)
from replaysvc_client._core.update import make_update, update_from_arrays

D = "/v1/datasets/{name}"
E = D + "/episodes/{id}"
Name = Annotated[str, Path(description="the dataset", examples=["train"])]
Id = Annotated[str, Path(description="the episode, as its writer named it", examples=["run-1"])]
WeightsName = Annotated[str, Path(description="which weights", examples=["policy"])]
REFERENCE = "#/components/schemas/{model}"
_FILE = {"schema": {"type": "string", "format": "binary"}}
_FRAME: dict[int | str, dict[str, Any]] = {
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

    async def options(model: type[BaseModel], request: Request) -> dict[str, Any]:
        async with workers.body(request) as body:
            return parse_model(model, body, limits).model_dump(exclude_unset=True)

    @app.post(D + "/batches", responses=_FRAME, openapi_extra=body_of(models.Batches))
    async def batches(name: Name, request: Request) -> Response:
        """Several batches, with large fields as their stored chunks. The Python client's route."""
        given = await options(models.Batches, request)
        timeout = given.pop("timeout", None)
        wanted = BatchRequest.from_json(given)
        if wanted.only == []:
            # This is how the wire spells the operation `sampling_weight`.
            weight = await workers.read(service.sampling_weight, name, wanted.options)
            return FrameResponse(Frame(weight.to_json()))
        return await workers.when_ready(
            request, timeout, lambda: FrameResponse(service.batches(name, wanted).to_frame())
        )

    @app.get(D + "/cursor", response_model=models.Cursor)
    async def cursor(name: Name) -> Response:
        """Where the dataset ends now. Pass it to /batches as `online`, to get what comes after."""
        return json_response((await workers.read(service.cursor, name))._asdict())

    @app.post(D + "/chunks", responses=_FRAME, openapi_extra=body_of(models.Chunks))
    async def chunks(name: Name, request: Request) -> Response:
        """The chunks that a client's cache lacks. A 404 means that it must plan again."""
        given = await options(models.Chunks, request)
        found = await workers.read(service.chunks, name, given["epoch"], given["keys"])
        return FrameResponse(Frame({}, chunks_to_arrays(found)))

    @app.post(D + "/sample", responses=_ARRAYS, openapi_extra=body_of(models.Sample))
    async def sample(
        name: Name, query: Annotated[models.FormatQuery, Query()], request: Request
    ) -> Response:
        """One batch of arrays shaped [batch_size, length, ...], once the dataset is ready."""
        given = await options(models.Sample, request)
        timeout = given.pop("timeout", None)
        wanted = BatchRequest.from_json(given)
        return await workers.when_ready(
            request,
            timeout,
            lambda: arrays_response(
                only_batch(service.batches(name, wanted)), query.format, limits
            ),
        )


def add_writing_routes(app: FastAPI, workers: ThreadPools) -> None:
    service, limits = workers.service, workers.limits

    @app.post(D + "/append", response_model=models.Appended, openapi_extra=body_of(None, BINARY))
    async def append(name: Name, request: Request) -> Response:
        """Rows for many episodes in one request. The Python client's route."""
        reply = await workers.write(
            request, lambda body: service.append_frame(name, decode_frame(body))
        )
        return json_response(reply.to_json())

    @app.post(
        E + "/rows",
        response_model=models.Posted,
        openapi_extra=body_of(models.Rows, BINARY, "application/zip"),
    )
    async def append_rows(
        name: Name, id: Id, query: Annotated[models.RowsQuery, Query()], request: Request
    ) -> Response:
        """Append rows as JSON, or columns as safetensors or npz. A 200 means they are on disk."""

        def store(body: Buffer) -> Any:
            with service.decoding() as reserve:
                tables = parse_rows(body, service.current_schema(name), limits, reserve)
                return post_rows(service, name, id, tables, query.offset, query.end, query.tag)

        return json_response(await workers.write(request, store))

    @app.post(
        E + "/transitions", response_model=models.Posted, openapi_extra=body_of(models.Transitions)
    )
    async def append_transitions(
        name: Name, id: Id, query: Annotated[models.PostQuery, Query()], request: Request
    ) -> Response:
        """Append transitions, aligned into rows. `offset` counts transitions."""

        def store(body: Buffer) -> Any:
            with service.decoding() as reserve:
                reserve(JSON_GROWTH * len(body))
                transitions = parse_model(models.Transitions, body, limits).transitions
                return post_transitions(service, name, id, transitions, query.offset, query.tag)

        return json_response(await workers.write(request, store))


def add_dataset_routes(app: FastAPI, workers: ThreadPools) -> None:
    service = workers.service

    @app.get("/healthz", response_model=models.Health)
    async def health() -> Response:
        """Answers once the store is open. Needs no token."""
        return json_response({"status": "ok"})

    @app.get("/v1/datasets", response_model=models.Datasets)
    async def list_datasets() -> Response:
        """Every dataset's info."""
        infos = await workers.read(service.list_datasets)
        return json_response({"datasets": list(map(dataset_to_json, infos))})

    @app.put(D, response_model=models.DatasetInfo, openapi_extra=body_of(models.Settings))
    async def configure(name: Name, request: Request) -> Response:
        """Create the dataset, or change the settings given."""

        def apply(body: Buffer) -> Any:
            settings = parse_model(models.Settings, body, workers.limits)
            given = settings.model_dump(exclude_unset=True, exclude_none=True)
            service.configure(name, cast(DatasetSettings, given))
            return dataset_to_json(service.info(name))

        return json_response(await workers.write(request, apply))

    @app.get(D, response_model=models.DatasetInfo)
    async def info(name: Name) -> Response:
        """The dataset's size, settings and fields."""
        return json_response(dataset_to_json(await workers.read(service.info, name)))

    @app.delete(D, response_model=models.Deleted)
    async def drop(name: Name, request: Request) -> Response:
        """Erase the dataset with all that it holds."""
        await workers.write(request, lambda _: service.drop(name))
        return json_response({"deleted": name})

    @app.get(D + "/schema", response_model=models.SchemaState)
    async def schema(name: Name) -> Response:
        """The schema and how far its inference has come, for a writer that checks its rows."""
        return json_response((await workers.read(service.schema, name)).to_json())


def add_episode_routes(app: FastAPI, workers: ThreadPools) -> None:
    service = workers.service

    @app.get(D + "/episodes", response_model=models.Episodes)
    async def list_episodes(
        name: Name, query: Annotated[models.EpisodesQuery, Query()]
    ) -> Response:
        """A page of episode summaries. Pass `next` as `cursor` for the one after."""
        given = EpisodeQuery(cursor=query.cursor or None, **query.model_dump(exclude={"cursor"}))
        return json_response(
            await workers.read(lambda: service.list_episodes(name, given).to_json())
        )

    @app.get(E, response_model=models.Summary)
    async def episode(name: Name, id: Id) -> Response:
        """One episode's summary."""
        return json_response(episode_to_json(await workers.read(service.episode, name, id)))

    @app.delete(E, response_model=models.Deleted)
    async def delete_episode(name: Name, id: Id, request: Request) -> Response:
        """Erase one episode."""
        await workers.write(request, lambda _: service.delete_episode(name, id))
        return json_response({"deleted": id})

    @app.get(E + "/rows", responses=_ARRAYS)
    async def read_rows(
        name: Name, id: Id, query: Annotated[models.ReadQuery, Query()]
    ) -> Response:
        """The episode's rows from number `start` up to `stop`."""

        def read() -> Response:
            known = service.current_schema(name).fields
            # A comma separates names unless it is part of one.
            lists = ([text] if text in known else text.split(",") for text in query.fields or ())
            fields = [field for names in lists for field in names if field] or None
            arrays = service.read_rows(name, id, query.start, query.stop, fields)
            return arrays_response(arrays, query.format, workers.limits)

        return await workers.read(read)


def add_weights_routes(app: FastAPI, workers: ThreadPools) -> None:
    service, path = workers.service, D + "/weights/{id}"

    @app.put(path, response_model=models.Version, openapi_extra=body_of(None, BINARY))
    async def put_weights(name: Name, id: WeightsName, request: Request) -> Response:
        """Store a safetensors file as the next version of these weights."""
        version = await workers.write(
            request, lambda body: service.put_weights(name, id, decode_frame(body).arrays)
        )
        return json_response({"version": version})

    @app.get(path, responses=_FRAME | {204: {"description": "there is no newer version"}})
    async def get_weights(
        name: Name, id: WeightsName, query: Annotated[models.WeightsQuery, Query()]
    ) -> Response:
        """The newest version as a safetensors file, with its number in the ETag."""
        found = await workers.read(service.get_weights, name, id, query.newer_than)
        if found is None:
            return Response(status_code=204)
        version, arrays = found
        response = FrameResponse(Frame({"version": version}, arrays))
        response.headers["ETag"] = f'"{version}"'
        return response


def add_metrics_route(app: FastAPI, workers: ThreadPools, metrics: Metrics) -> None:
    example = {"text/plain": {"example": 'replaysvc_steps{dataset="train"} 145.0'}}

    @app.get("/metrics", response_class=Response, responses={200: {"content": example}})
    async def scrape() -> Response:
        """Prometheus metrics."""
        text = await workers.read(generate_latest, metrics.registry)
        return Response(text, media_type=CONTENT_TYPE_LATEST)


def add_replay_routes(app: FastAPI, workers: ThreadPools) -> None:
    service, limits = workers.service, workers.limits

    @app.post(
        D + "/update", response_model=models.Updated, openapi_extra=body_of(models.Update, BINARY)
    )
    async def update(name: Name, request: Request) -> Response:
        """Set priorities or mutable fields, as JSON or safetensors. A 200 means it is on disk."""

        def store(body: Buffer) -> Any:
            if body[4:8] == bytes(4):
                return service.update(name, update_from_arrays(decode_frame(body).arrays))
            with service.decoding() as reserve:
                reserve(JSON_GROWTH * len(body))
                given = parse_model(models.Update, body, limits)
                fields = arrays_from_json(given.fields or {}, service.current_schema(name))
                numbers = arrays_from_json(given.model_dump(exclude={"fields"}, exclude_none=True))
            checked = make_update(numbers.get("step_id"), numbers.get("priority"), fields)
            return service.update(name, checked)

        return json_response(await workers.write(request, store))

    @app.get(D + "/statistics", response_model=models.Statistics)
    async def statistics(name: Name) -> Response:
        """For each numeric vector field, over all rows ever written."""
        return json_response(
            await workers.read(lambda: statistics_to_json(service.statistics(name)))
        )

    @app.get(D + "/snapshots", response_model=models.Snapshots)
    async def list_snapshots(name: Name) -> Response:
        """Oldest first. Snapshot S of dataset D is read as the dataset D@S."""
        snapshots = await workers.read(service.list_snapshots, name)
        return json_response({"snapshots": list(map(vars, snapshots))})

    @app.put(S, response_model=models.Snapshot, openapi_extra=body_of(models.NewSnapshot))
    async def snapshot(name: Name, id: SnapshotName, request: Request) -> Response:
        """Keep the dataset as it is now, without stopping its writers."""

        def make(body: Buffer) -> Any:
            key = parse_model(models.NewSnapshot, body, limits).key
            return vars(service.snapshot(name, id, key or secrets.token_hex(16)))

        return json_response(await workers.write(request, make))

    @app.delete(S, response_model=models.Deleted)
    async def delete_snapshot(name: Name, id: SnapshotName, request: Request) -> Response:
        """Delete a snapshot. Its forks stay."""
        await workers.write(request, lambda _: service.delete_snapshot(name, id))
        return json_response({"deleted": id})

    @app.post(D + "/fork", response_model=models.DatasetInfo, openapi_extra=body_of(models.Fork))
    async def fork(name: Name, request: Request) -> Response:
        """Make a new dataset that starts as this snapshot or dataset."""

        def make(body: Buffer) -> Any:
            given = parse_model(models.Fork, body, limits)
            service.fork(name, given.to, given.key or secrets.token_hex(16))
            return dataset_to_json(service.info(given.to))

        return json_response(await workers.write(request, make))
