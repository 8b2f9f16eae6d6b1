"""Takes the Python client's requests straight to their routes' functions.

FastAPI's routing and parameter handling are a quarter of the cost of a small append, and these
routes have no parameter but the dataset's name.
"""

import re
from collections.abc import Awaitable, Callable

from fastapi import FastAPI, Request
from fastapi.routing import APIRoute
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from replaysvc_client.errors import ReplayError

_BUSY = re.compile(r"/v1/datasets/([^/]+)/(append|batches|chunks|update)")


class Shortcut:
    def __init__(
        self,
        app: ASGIApp,
        api: FastAPI,
        on_error: Callable[[Request, Exception], Awaitable[Response]],
    ) -> None:
        self._app = app
        self._routes = {route.name: route for route in api.routes if isinstance(route, APIRoute)}
        self._on_error = on_error

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        match = _BUSY.fullmatch(scope["path"]) if scope.get("method") == "POST" else None
        if match is None:
            return await self._app(scope, receive, send)
        route = scope["route"] = self._routes[match[2]]
        request = Request(scope, receive)
        try:
            response = await route.endpoint(match[1], request)
        except (ReplayError, ClientDisconnect) as error:
            response = await self._on_error(request, error)
        await response(scope, receive, send)
