"""The FastAPI application."""

import logging

from fastapi import FastAPI, Request
from fastapi.openapi.docs import get_swagger_ui_html
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import ASGIApp

from replaysvc.api import routes
from replaysvc.api.access import Access, Guard
from replaysvc.api.bodies import error_response, json_response
from replaysvc.api.flow import Paced
from replaysvc.api.merging import Merging
from replaysvc.api.metrics import Measure, Metrics
from replaysvc.api.protocol import add_protocol_routes
from replaysvc.api.router import Router
from replaysvc.api.viewer.files import add_viewer_files
from replaysvc.api.viewer.routes import add_viewer_routes
from replaysvc.api.workers import HttpCall, ThreadPools
from replaysvc_core import VERSION
from replaysvc_core.checks import brief
from replaysvc_core.errors import InvalidInput, NotFound, ReplayError, StorageError

log = logging.getLogger("replaysvc")


def create_app(workers: ThreadPools, access: Access) -> ASGIApp:
    summary = "An episodic replay dataset service for world-model reinforcement learning"
    app = FastAPI(
        title="replaysvc",
        summary=summary,
        version=VERSION,
        openapi_url=None,
        redirect_slashes=False,
    )
    router, metrics = Router(app), Metrics(workers)
    # Routes are tried in order, so the busiest come first.
    add_protocol_routes(router, workers)
    routes.add_episode_routes(router, workers)
    routes.add_learner_routes(router, workers)
    routes.add_dataset_routes(router, workers, metrics)
    routes.add_parts_routes(router, workers)
    add_viewer_routes(router, workers)

    @router.add("GET", "/openapi.json")
    async def openapi(call: HttpCall) -> Response:
        return await workers.read(call, lambda: json_response(router.openapi()))

    @router.add("GET", "/docs")
    async def docs(call: HttpCall) -> Response:
        return get_swagger_ui_html(openapi_url="openapi.json", title=app.title)

    for kind in (ReplayError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _refusal)
    pages = add_viewer_files(app)
    app.add_middleware(Guard, access=access, pages=pages)
    app.add_middleware(Measure, metrics=metrics)
    app.add_middleware(Paced, flow=workers.flow)
    return Merging(app, Guard(app, access, pages), workers, metrics)


async def _refusal(request: Request, error: Exception) -> Response:
    route = f"{request.method} {brief(request.scope['path'])}"
    if isinstance(error, HTTPException):
        kind = NotFound if error.status_code == 404 else InvalidInput
        problem = kind(f"there is no route {route}; see /docs")
        return error_response(problem, error.status_code, error.headers)
    if isinstance(error, ClientDisconnect):
        error = InvalidInput("the client left before it had sent the whole request")
    elif not isinstance(error, ReplayError):
        error = ReplayError(
            f"the server failed with {type(error).__name__}; its log has the details"
        )
    level = logging.WARNING if isinstance(error, StorageError) else logging.DEBUG
    log.log(level, "%s: %s", route, error)
    return error_response(error)
