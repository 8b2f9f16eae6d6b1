"""The routes. Each hands its request to the service and its result to a reply."""

from typing import Annotated, Any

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
from replaysvc.api.metrics import Metrics
from replaysvc.api.workers import Workers
from replaysvc.engine.json_rows import arrays_from_json
from replaysvc_client._core.frames import Buffer, decode_frame
from replaysvc_client._core.update import make_update

D = "/v1/datasets/{name}"
E = D + "/episodes/{id}"
Name = Annotated[str, Path(description="the dataset", examples=["train"])]
Id = Annotated[str, Path(description="the episode, as its writer named it", examples=["run-1"])]
WeightsName = Annotated[str, Path(description="which weights", examples=["policy"])]
REFERENCE = "#/components/schemas/{model}"
_FILE = {"schema": {"type": "string", "format": "binary"}}
_FRAME: dict[int | str, dict[str, Any]] = {
    200: {
        "description": "a safetensors file, laid out as docs/http.md says",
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


def add_sampling_routes(app: FastAPI, workers: Workers) -> None:
    service, limits = workers.service, workers.limits

    async def options(model: type[BaseModel], request: Request) -> dict[str, Any]:
        async with workers.body(request) as body:
            return parse_model(model, body, limits).model_dump(exclude_unset=True)

    @app.post(D + "/batches", responses=_FRAME, openapi_extra=body_of(models.Batches))
    async def batches(name: Name, request: Request) -> Response:
        """Several batches, with large fields as their stored chunks. The Python client's route."""
        given = await options(models.Batches, request)
        timeout = given.pop("timeout", None)
        return await workers.when_ready(
            request, timeout, lambda: FrameResponse(service.batches(name, **given))
        )

    @app.get(D + "/cursor", response_model=models.Cursor)
    async def cursor(name: Name) -> Response:
        """Where the dataset ends now. Pass it to /batches as `online`, to get what comes after."""
        return json_response(await workers.read(service.cursor, name))

    @app.post(D + "/chunks", responses=_FRAME, openapi_extra=body_of(models.Chunks))
    async def chunks(name: Name, request: Request) -> Response:
        """The chunks that a client's cache lacks. A 404 means that it must plan again."""
        given = await options(models.Chunks, request)
        return await workers.read(lambda: FrameResponse(service.chunks(name, **given)))

    @app.post(D + "/sample", responses=_ARRAYS, openapi_extra=body_of(models.Sample))
    async def sample(
        name: Name, query: Annotated[models.FormatQuery, Query()], request: Request
    ) -> Response:
        """One batch of arrays shaped [batch_size, length, ...], once the dataset is ready."""
        given = await options(models.Sample, request)
        timeout = given.pop("timeout", None)
        return await workers.when_ready(
            request,
            timeout,
            lambda: arrays_response(service.sample(name, **given), query.format, limits),
        )


def add_writing_routes(app: FastAPI, workers: Workers) -> None:
    service, limits = workers.service, workers.limits

    @app.post(D + "/append", response_model=models.Appended, openapi_extra=body_of(None, BINARY))
    async def append(name: Name, request: Request) -> Response:
        """Rows for many episodes in one request. The Python client's route."""
        return json_response(
            await workers.write(request, lambda body: service.append(name, decode_frame(body)))
        )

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


def add_dataset_routes(app: FastAPI, workers: Workers) -> None:
    service = workers.service

    @app.get("/healthz", response_model=models.Health)
    async def health() -> Response:
        """Answers once the store is open. Needs no token."""
        return json_response({"status": "ok"})

    @app.get("/v1/datasets", response_model=models.Datasets)
    async def list_datasets() -> Response:
        """Every dataset's info."""
        return json_response(await workers.read(service.list_datasets))

    @app.put(D, response_model=models.DatasetInfo, openapi_extra=body_of(models.Settings))
    async def configure(name: Name, request: Request) -> Response:
        """Create the dataset, or change the settings given."""

        def apply(body: Buffer) -> Any:
            settings = parse_model(models.Settings, body, workers.limits)
            return service.configure(
                name, **settings.model_dump(exclude_unset=True, exclude_none=True)
            )

        return json_response(await workers.write(request, apply))

    @app.get(D, response_model=models.DatasetInfo)
    async def info(name: Name) -> Response:
        """The dataset's size, settings and fields."""
        return json_response(await workers.read(service.info, name))

    @app.delete(D, response_model=models.Deleted)
    async def drop(name: Name, request: Request) -> Response:
        """Erase the dataset with all that it holds."""
        return json_response(await workers.write(request, lambda _: service.drop(name)))

    @app.get(D + "/schema", response_model=models.SchemaState)
    async def schema(name: Name) -> Response:
        """The schema and how far its inference has come, for a writer that checks its rows."""
        return json_response(await workers.read(service.schema, name))


def add_episode_routes(app: FastAPI, workers: Workers) -> None:
    service = workers.service

    @app.get(D + "/episodes", response_model=models.Episodes)
    async def list_episodes(
        name: Name, query: Annotated[models.EpisodesQuery, Query()]
    ) -> Response:
        """A page of episode summaries. Pass `next` as `cursor` for the one after."""
        given = query.model_dump() | {"cursor": query.cursor or None}
        return json_response(await workers.read(service.list_episodes, name, **given))

    @app.get(E, response_model=models.Summary)
    async def episode(name: Name, id: Id) -> Response:
        """One episode's summary."""
        return json_response(await workers.read(service.episode, name, id))

    @app.delete(E, response_model=models.Deleted)
    async def delete_episode(name: Name, id: Id, request: Request) -> Response:
        """Erase one episode."""
        return json_response(
            await workers.write(request, lambda _: service.delete_episode(name, id))
        )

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
            frame = service.read_rows(name, id, query.start, query.stop, fields)
            return arrays_response(frame.arrays, query.format, workers.limits)

        return await workers.read(read)


def add_weights_routes(app: FastAPI, workers: Workers) -> None:
    service, path = workers.service, D + "/weights/{id}"

    @app.put(path, response_model=models.Version, openapi_extra=body_of(None, BINARY))
    async def put_weights(name: Name, id: WeightsName, request: Request) -> Response:
        """Store a safetensors file as the next version of these weights."""
        return json_response(
            await workers.write(
                request, lambda body: service.put_weights(name, id, decode_frame(body))
            )
        )

    @app.get(path, responses=_FRAME | {204: {"description": "there is no newer version"}})
    async def get_weights(
        name: Name, id: WeightsName, query: Annotated[models.WeightsQuery, Query()]
    ) -> Response:
        """The newest version as a safetensors file, with its number in the ETag."""
        frame = await workers.read(service.get_weights, name, id, query.newer_than)
        if not frame.header:
            return Response(status_code=204)
        response = FrameResponse(frame)
        response.headers["ETag"] = f'"{frame.header["version"]}"'
        return response


def add_metrics_route(app: FastAPI, workers: Workers, metrics: Metrics) -> None:
    example = {"text/plain": {"example": 'replaysvc_steps{dataset="train"} 145.0'}}

    @app.get("/metrics", response_class=Response, responses={200: {"content": example}})
    async def scrape() -> Response:
        """Prometheus metrics."""
        text = await workers.read(generate_latest, metrics.registry)
        return Response(text, media_type=CONTENT_TYPE_LATEST)


def add_replay_routes(app: FastAPI, workers: Workers) -> None:
    service, limits = workers.service, workers.limits

    @app.post(
        D + "/update", response_model=models.Updated, openapi_extra=body_of(models.Update, BINARY)
    )
    async def update(name: Name, request: Request) -> Response:
        """Set priorities or mutable fields, as JSON or safetensors. A 200 means it is on disk."""

        def store(body: Buffer) -> Any:
            if body[4:8] == bytes(4):
                return service.update(name, decode_frame(body))
            with service.decoding() as reserve:
                reserve(JSON_GROWTH * len(body))
                given, schema = (
                    parse_model(models.Update, body, limits),
                    service.current_schema(name),
                )
                fields = arrays_from_json(given.fields or {}, schema)
                numbers = arrays_from_json(given.model_dump(exclude={"fields"}, exclude_none=True))
            checked = make_update(numbers.get("step_id"), numbers.get("priority"), fields)
            return service.store_update(name, checked)

        return json_response(await workers.write(request, store))

    @app.get(D + "/statistics", response_model=models.Statistics)
    async def statistics(name: Name) -> Response:
        """For each numeric vector field, over all rows ever written."""
        return json_response(await workers.read(service.statistics, name))

    @app.get(D + "/snapshots", response_model=models.Snapshots)
    async def list_snapshots(name: Name) -> Response:
        """Oldest first. Snapshot S of dataset D is read as the dataset D@S."""
        return json_response(await workers.read(service.list_snapshots, name))

    @app.put(S, response_model=models.Snapshot, openapi_extra=body_of(models.NewSnapshot))
    async def snapshot(name: Name, id: SnapshotName, request: Request) -> Response:
        """Keep the dataset as it is now, without stopping its writers."""

        def make(body: Buffer) -> Any:
            return service.snapshot(name, id, parse_model(models.NewSnapshot, body, limits).key)

        return json_response(await workers.write(request, make))

    @app.delete(S, response_model=models.Deleted)
    async def delete_snapshot(name: Name, id: SnapshotName, request: Request) -> Response:
        """Delete a snapshot. Its forks stay."""
        return json_response(
            await workers.write(request, lambda _: service.delete_snapshot(name, id))
        )

    @app.post(D + "/fork", response_model=models.DatasetInfo, openapi_extra=body_of(models.Fork))
    async def fork(name: Name, request: Request) -> Response:
        """Make a new dataset that starts as this snapshot or dataset."""

        def make(body: Buffer) -> Any:
            return service.fork(name, **parse_model(models.Fork, body, limits).model_dump())

        return json_response(await workers.write(request, make))
