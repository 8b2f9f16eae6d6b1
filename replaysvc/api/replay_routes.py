"""The routes for updates, statistics and snapshots, with their models."""

from typing import Annotated, Any

from fastapi import FastAPI, Path, Request
from pydantic import BaseModel, Field
from starlette.responses import Response

from replaysvc_client._frames import Buffer, decode_frame
from replaysvc_client._update import make_update

from ..engine.json_rows import arrays_from_json
from . import models
from .bodies import BINARY, JSON_GROWTH, json_response, parse_model
from .routes import D, Name, body_of
from .workers import Workers

S = D + "/snapshots/{id}"
SnapshotName = Annotated[str, Path(description="the snapshot", examples=["step-1000"])]
Key = Annotated[
    str | None,
    Field(max_length=64, description="any random text; it makes the request safe to repeat"),
]


class Update(BaseModel):
    model_config = models.example({"step_id": [0, 1], "priority": [0.5, 2.0]})
    step_id: Any = Field(description="from sample/step_id, in any shape; -1 is passed over")
    priority: Any = Field(None, description="one number, or one for each id")
    fields: dict[str, Any] | None = Field(None, description="mutable fields' values for each id")


class Updated(BaseModel):
    model_config = models.example({"updated": 1000, "skipped": 24})
    updated: int
    skipped: int = Field(description="steps that have been erased")


class FieldStatistics(BaseModel):
    count: int
    mean: Any
    std: Any
    min: Any
    max: Any


class Statistics(BaseModel):
    model_config = models.example(
        {"fields": {"reward": {"count": 4, "mean": 0.5, "std": 0.5, "min": 0.0, "max": 1.0}}}
    )
    fields: dict[str, FieldStatistics]


class NewSnapshot(BaseModel):
    model_config = models.example({"key": "8c1f0a7d"})
    key: Key = None


class Fork(BaseModel):
    model_config = models.example({"to": "resumed", "key": "8c1f0a7d"})
    to: str = Field(description="the new dataset's name")
    key: Key = None


_SNAPSHOT = {"name": "step-1000", "created": 1.8e9, "steps": 1000, "episodes": 7}


class Snapshot(BaseModel):
    model_config = models.example(_SNAPSHOT)
    name: str
    created: float
    steps: int
    episodes: int


class Snapshots(BaseModel):
    model_config = models.example({"snapshots": [_SNAPSHOT]})
    snapshots: list[Snapshot]


def add_replay_routes(app: FastAPI, workers: Workers) -> None:
    service, limits = workers.service, workers.limits

    @app.post(D + "/update", response_model=Updated, openapi_extra=body_of(Update, BINARY))
    async def update(name: Name, request: Request) -> Response:
        """Set priorities or mutable fields, as JSON or safetensors. A 200 means it is on disk."""

        def store(body: Buffer) -> Any:
            if body[4:8] == bytes(4):
                return service.update(name, decode_frame(body))
            with service.decoding() as reserve:
                reserve(JSON_GROWTH * len(body))
                given, schema = parse_model(Update, body, limits), service.current_schema(name)
                fields = arrays_from_json(given.fields or {}, schema)
                numbers = arrays_from_json(given.model_dump(exclude={"fields"}, exclude_none=True))
            checked = make_update(numbers.get("step_id"), numbers.get("priority"), fields)
            return service.store_update(name, checked)

        return json_response(await workers.write(request, store))

    @app.get(D + "/statistics", response_model=Statistics)
    async def statistics(name: Name) -> Response:
        """For each numeric vector field, over all rows ever written."""
        return json_response(await workers.read(service.statistics, name))

    @app.get(D + "/snapshots", response_model=Snapshots)
    async def list_snapshots(name: Name) -> Response:
        """Oldest first. Snapshot S of dataset D is read as the dataset D@S."""
        return json_response(await workers.read(service.list_snapshots, name))

    @app.put(S, response_model=Snapshot, openapi_extra=body_of(NewSnapshot))
    async def snapshot(name: Name, id: SnapshotName, request: Request) -> Response:
        """Keep the dataset as it is now, without stopping its writers."""

        def make(body: Buffer) -> Any:
            return service.snapshot(name, id, parse_model(NewSnapshot, body, limits).key)

        return json_response(await workers.write(request, make))

    @app.delete(S, response_model=models.Deleted)
    async def delete_snapshot(name: Name, id: SnapshotName, request: Request) -> Response:
        """Delete a snapshot. Its forks stay."""
        return json_response(
            await workers.write(request, lambda _: service.delete_snapshot(name, id))
        )

    @app.post(D + "/fork", response_model=models.DatasetInfo, openapi_extra=body_of(Fork))
    async def fork(name: Name, request: Request) -> Response:
        """Make a new dataset that starts as this snapshot or dataset."""

        def make(body: Buffer) -> Any:
            return service.fork(name, **parse_model(Fork, body, limits).model_dump())

        return json_response(await workers.write(request, make))
