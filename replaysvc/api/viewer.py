"""The viewer's files, and the routes that only the viewer uses, with their models."""

import hashlib
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import FastAPI, Query, Request
from pydantic import BaseModel, Field
from starlette.responses import Response

from replaysvc.api.access import may_write
from replaysvc.api.bodies import json_response
from replaysvc.api.models import _INFO, _SUMMARY, DatasetInfo, RowNumber, Strict, Summary, example
from replaysvc.api.workers import Call, Ref, ThreadPools
from replaysvc.engine.read import listing
from replaysvc_client._core.info import EpisodeQuery, dataset_to_json

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_HEADERS = {
    # Trusted types make the browser refuse to turn any string into markup.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    # Checked at each load, so that an upgrade never leaves a mix of old and new modules.
    "Cache-Control": "no-cache",
}


class StatusQuery(Strict):
    """Which dataset to report on."""

    dataset: str | None = Field(None, description="only this one, which may be a snapshot")


class Activity(BaseModel):
    """A dataset's state now, from which the viewer works out rates."""

    info: DatasetInfo
    rows_sampled: int = Field(description="since the server started")
    room: int | None = Field(description="steps that the limiter lets paced writers add")
    snapshot: bool


class Wait(BaseModel):
    """Requests of one client that are waiting, and why."""

    dataset: str = Field(description="which need not exist")
    kind: Literal["sample", "write"]
    host: str
    reason: str
    requests: int
    seconds: float = Field(description="how long the earliest of them has waited")


class Status(BaseModel):
    """All that the viewer polls for."""

    model_config = example(
        {
            "may_write": True,
            "clock": 5120.5,
            "datasets": [{"info": _INFO, "rows_sampled": 1024, "room": None, "snapshot": False}],
            "waits": [],
            "broken": [],
        }
    )
    may_write: bool = Field(description="whether the request's token may")
    clock: float = Field(description="seconds from an arbitrary start, for working out rates")
    datasets: list[Activity]
    waits: list[Wait]
    broken: list[str] = Field(description="what is wrong with each dataset that cannot be opened")


class ScoreGroup(BaseModel):
    """The scores of some consecutive episodes."""

    episodes: int
    started: float = Field(description="when the first of them began")
    low: float
    mean: float
    high: float


class LengthBin(BaseModel):
    """One bar of the histogram of episode lengths."""

    low: int = Field(description="in steps")
    high: int
    episodes: int


class Profile(BaseModel):
    """A dataset's scores over time, and its episodes' lengths."""

    model_config = example(
        {
            "scores": [{"episodes": 1, "started": 1.8e9, "low": 2.1, "mean": 2.1, "high": 2.1}],
            "not_finite": 0,
            "lengths": [{"low": 145, "high": 145, "episodes": 1}],
        }
    )
    scores: list[ScoreGroup] = Field(description="of consecutive ended episodes, oldest first")
    not_finite: int = Field(description="ended episodes whose score is NaN or infinite")
    lengths: list[LengthBin]


class BrowseQuery(Strict):
    """Which page of episodes to show, with filters and an order."""

    offset: int = Field(0, ge=0, le=2**62)
    limit: int = Field(25, ge=1, le=1000)
    sort: Literal["time", "score", "length"] = "time"
    order: Literal["asc", "desc"] = "desc"
    text: str = Field("", description="a part of the id")
    min_score: float | None = None
    max_score: float | None = None
    min_length: RowNumber | None = Field(None, description="in rows")
    max_length: RowNumber | None = None
    tag: list[str] | None = Field(None, max_length=64, description="a tag, or key=value")
    running: bool | None = None


class Page(BaseModel):
    """A page of episodes, and how many match in all."""

    model_config = example({"episodes": [_SUMMARY], "offset": 0, "matches": 1})
    episodes: list[Summary]
    offset: int = Field(description="the one asked for, or that of the last page")
    matches: int


def add_viewer_files(app: FastAPI) -> frozenset[str]:
    """Returns their paths. Each has its own route, so no request ever names a file on disk."""
    paths, folder = set(), Path(__file__).parents[1] / "viewer"
    for file in folder.rglob("*.*"):
        if media_type := _TYPES.get(file.suffix[1:]):
            name = file.relative_to(folder).as_posix()
            path = "/" if name == "index.html" else f"/viewer/{name}"
            app.add_route(path, _sender(file.read_bytes(), media_type), include_in_schema=False)
            paths.add(path)
    return frozenset(paths)


def _sender(content: bytes, media_type: str) -> Callable[[Request], Awaitable[Response]]:
    headers = _HEADERS | {"ETag": f'"{hashlib.sha256(content).hexdigest()[:24]}"'}

    async def viewer_file(request: Request) -> Response:
        if headers["ETag"] in request.headers.get("if-none-match", ""):
            return Response(None, 304, headers)
        return Response(content, 200, headers, media_type)

    return viewer_file


def add_viewer_routes(app: FastAPI, workers: ThreadPools) -> None:
    store, dataset_path = workers.service.store, "/viewer/api/datasets/{name}"
    internal: dict[str, Any] = {"tags": ["viewer (internal: these may change in any release)"]}

    def activities(name: str | None) -> list[dict[str, Any]]:
        return [
            {
                "info": dataset_to_json(dataset.info()),
                "rows_sampled": dataset.reader.sampled_rows,
                "room": dataset.rate_limit.allowance,
                "snapshot": dataset.is_snapshot,
            }
            for dataset in (store.datasets() if name is None else [store.get(name)])
        ]

    @app.get("/viewer/api/status", response_model=Status, **internal)
    async def viewer_status(request: Request, query: Annotated[StatusQuery, Query()]) -> Response:
        """Each dataset's info and counters, and who is waiting."""
        waits = workers.waits.current()

        def status() -> Response:
            return json_response(
                {
                    "may_write": may_write(request.scope),
                    "datasets": activities(query.dataset),
                    "clock": time.monotonic(),
                    "waits": waits,
                    "broken": list(store.broken.copy().values()),
                }
            )

        return await workers.read(Call(request, query.dataset or ""), status, "viewer")

    @app.get(dataset_path + "/profile", response_model=Profile, **internal)
    async def viewer_profile(ref: Ref) -> Response:
        """The ended episodes' scores over time, and a histogram of their lengths."""
        return await workers.read(
            ref, lambda: json_response(listing.profile(store.require(ref).catalog)), "viewer"
        )

    @app.get(dataset_path + "/episodes", response_model=Page, **internal)
    async def viewer_episodes(ref: Ref, query: Annotated[BrowseQuery, Query()]) -> Response:
        """Any page of the episodes that match, with their number."""
        filters = EpisodeQuery(**query.model_dump(exclude={"offset", "text"}))

        def page() -> Response:
            catalog = store.require(ref).catalog
            return json_response(listing.browse(catalog, filters, query.offset, query.text))

        return await workers.read(ref, page, "viewer")
