"""The FastAPI application."""

import asyncio
import logging
import re
from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from replaysvc.api import models, routes
from replaysvc.api.access import Access, Guard
from replaysvc.api.bodies import invalid, json_response
from replaysvc.api.flow import Paced
from replaysvc.api.metrics import Measure, Metrics
from replaysvc.api.viewer.files import add_viewer_files
from replaysvc.api.viewer.routes import add_viewer_routes
from replaysvc.api.workers import Call, ThreadPools
from replaysvc_core import VERSION
from replaysvc_core.checks import brief
from replaysvc_core.errors import InvalidInput, NotFound, ReplayError, StorageError, error_to_json

log = logging.getLogger("replaysvc")
_BUSY = re.compile(r"/v1/datasets/([^/]+)/(append|batches|chunks|update)")


class _App(FastAPI):
    """FastAPI, with our changes to the OpenAPI description."""

    def openapi(self) -> dict[str, Any]:
        """Made when it is first asked for, so that no start or restart waits for it."""
        spec = super().openapi()
        spec["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        # The models inside the bodies that routes read themselves, which FastAPI has not seen.
        for model in (models.Settings, models.Batches):
            nested = model.model_json_schema(ref_template=routes.REFERENCE)["$defs"]
            spec["components"]["schemas"] |= nested
        spec["security"] = [{"token": []}, {}]
        return spec


def create_app(workers: ThreadPools, access: Access) -> FastAPI:
    app = _App(
        title="replaysvc",
        summary="An episodic replay dataset service for world-model reinforcement learning",
        version=VERSION,
        redoc_url=None,
        redirect_slashes=False,
        swagger_ui_oauth2_redirect_url=None,
        responses={"default": {"model": models.Error, "description": "an error"}},
    )
    routes.add_sampling_routes(app, workers)
    routes.add_writing_routes(app, workers)
    routes.add_dataset_routes(app, workers)
    routes.add_episode_routes(app, workers)
    routes.add_weights_routes(app, workers)
    routes.add_replay_routes(app, workers)
    routes.add_parts_routes(app, workers)
    for kind in (ReplayError, RequestValidationError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _error_response)
    metrics = Metrics(workers)
    routes.add_metrics_route(app, workers, metrics)
    add_viewer_routes(app, workers)
    pages = add_viewer_files(app)
    app.add_middleware(Shortcut, api=app, on_error=_error_response)
    app.add_middleware(Guard, access=access, pages=pages)
    app.add_middleware(Measure, metrics=metrics)
    app.add_middleware(Paced, flow=workers.flow)
    return app


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        kind = NotFound if error.status_code == 404 else InvalidInput
        problem = kind(
            f"there is no route {request.method} {brief(request.scope['path'])}; see /docs"
        )
        return json_response(error_to_json(problem), error.status_code, error.headers)
    if isinstance(error, RequestValidationError):
        error = invalid(error.errors())
    elif isinstance(error, ClientDisconnect):
        error = InvalidInput("the client left before it had sent the whole request")
    elif not isinstance(error, ReplayError):
        error = ReplayError(
            f"the server failed with {type(error).__name__}; its log has the details"
        )
    level = logging.WARNING if isinstance(error, StorageError) else logging.DEBUG
    log.log(level, "%s %s: %s", request.method, brief(request.scope["path"]), error)
    return json_response(error_to_json(error), error.status)


class Shortcut:
    """ASGI middleware that serves the busiest routes itself, without FastAPI's routing."""

    def __init__(
        self,
        app: ASGIApp,
        api: FastAPI,
        on_error: Callable[[Request, Exception], Awaitable[Response]],
    ) -> None:
        self._app = app
        self._describe = api.openapi
        self._routes = {route.name: route for route in api.routes if isinstance(route, APIRoute)}
        self._on_error = on_error

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        match = _BUSY.fullmatch(scope["path"]) if scope.get("method") == "POST" else None
        if match is None:
            if scope["path"] == "/openapi.json":
                # FastAPI would make it on the event loop, and keeps it once made.
                await asyncio.to_thread(self._describe)
            return await self._app(scope, receive, send)
        route = scope["route"] = self._routes[match[2]]
        request = Request(scope, receive)
        try:
            response = await route.endpoint(Call(request, match[1]))
        except (ReplayError, ClientDisconnect) as error:
            response = await self._on_error(request, error)
        await response(scope, receive, send)
