"""Serves the viewer's files, and the figures that only the viewer asks for."""

import hashlib
import importlib.resources
import time
from collections.abc import Awaitable, Callable
from typing import Annotated, Any

from fastapi import FastAPI, Query, Request
from starlette.responses import Response

from ..engine import survey
from ..engine.listing import Query as Filters
from . import viewer_models as models
from .access import may_write
from .bodies import json_response
from .routes import Name
from .workers import Workers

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


def add_viewer_files(app: FastAPI) -> frozenset[str]:
    """Returns their paths. Each has its own route, so no request ever names a file on disk."""
    paths = set()
    for file in (importlib.resources.files("replaysvc") / "viewer").iterdir():
        if media_type := _TYPES.get(file.name.rpartition(".")[2]):
            path = "/" if file.name == "index.html" else f"/viewer/{file.name}"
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


def add_viewer_routes(app: FastAPI, workers: Workers) -> None:
    store, dataset_path = workers.service.store, "/viewer/api/datasets/{name}"
    internal: dict[str, Any] = {"tags": ["viewer (internal: these may change in any release)"]}

    def activities(name: str | None) -> list[dict[str, Any]]:
        return [
            {
                "info": dataset.info(),
                "rows_sampled": dataset.activity()["rows_sampled"],
                "room": None if dataset.is_snapshot else dataset.pacing.standing()["room"],
                "snapshot": dataset.is_snapshot,
            }
            for dataset in (store.datasets() if name is None else [store.get(name)])
        ]

    @app.get("/viewer/api/status", response_model=models.Status, **internal)
    async def viewer_status(
        request: Request, query: Annotated[models.StatusQuery, Query()]
    ) -> Response:
        """Each dataset's info and counters, and who is waiting."""
        return json_response(
            {
                "may_write": may_write(request.scope),
                "datasets": await workers.read(activities, query.dataset),
                "clock": time.monotonic(),
                "waits": workers.waits.current(),
                "broken": list(store.broken.copy().values()),
            }
        )

    @app.get(dataset_path + "/profile", response_model=models.Profile, **internal)
    async def viewer_profile(name: Name) -> Response:
        """The ended episodes' scores over time, and a histogram of their lengths."""
        return json_response(await workers.read(survey.profile, store.get(name)))

    @app.get(dataset_path + "/episodes", response_model=models.Page, **internal)
    async def viewer_episodes(
        name: Name, query: Annotated[models.BrowseQuery, Query()]
    ) -> Response:
        """Any page of the episodes that match, with their number."""
        filters = Filters(**query.model_dump(exclude={"offset", "text"}))
        return json_response(
            await workers.read(survey.browse, store.get(name), filters, query.offset, query.text)
        )
