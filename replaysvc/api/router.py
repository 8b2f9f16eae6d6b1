"""Adds routes to the application, and describes the public ones in OpenAPI."""

import inspect
import re
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import msgspec
import numpy as np
from fastapi import FastAPI
from starlette.requests import Request
from starlette.responses import Response

from replaysvc.api.bodies import parse_query
from replaysvc.api.metrics import ROUTE
from replaysvc.api.models import EXAMPLES, Error
from replaysvc.api.workers import HttpCall
from replaysvc_core.messages import Json

Handler = Callable[..., Awaitable[Response]]
JSON, ZIP = "application/json", "application/zip"
_FILE = {"schema": {"type": "string", "format": "binary"}}
_PATH_EXAMPLES = {"name": "train", "episode": "run-1", "weights": "policy", "snapshot": "step-1000"}


class _Public(NamedTuple):
    """A route for other languages. `takes` and `gives` list the forms of its body and its reply."""

    method: str
    path: str
    handler: Handler
    query: Any
    takes: tuple[Any, ...]
    gives: tuple[Any, ...]


class Router:
    """A handler gets the call, its path's parameters but `name`, and its `query` if it has one."""

    def __init__(self, app: FastAPI) -> None:
        self._app = app
        self._public: list[_Public] = []

    def add(
        self, method: str, path: str, takes: tuple[Any, ...] = (), gives: tuple[Any, ...] = ()
    ) -> Callable[[Handler], Handler]:
        """A route that says what it `gives` is public.

        A form is a JSON value's type, an example of one, or a file's media type.
        """

        def decorate(handler: Handler) -> Handler:
            query = inspect.get_annotations(handler).get("query")

            async def endpoint(http: Request) -> Response:
                http.scope[ROUTE], arguments = handler.__name__, dict(http.path_params)
                call = HttpCall(http, arguments.pop("name", ""))
                if query:
                    arguments["query"] = parse_query(query, http.query_params)
                return await handler(call, **arguments)

            self._app.add_route(path, endpoint, [method])
            if gives:
                self._public.append(_Public(method, path, handler, query, takes, gives))
            return handler

        return decorate

    def openapi(self) -> Json:
        app, schemas = self._app, _Schemas()
        paths: dict[str, Json] = {}
        for route in self._public:
            paths.setdefault(route.path, {})[route.method.lower()] = schemas.operation(route)
        token = {"token": {"type": "http", "scheme": "bearer"}}
        return {
            "openapi": "3.1.0",
            "info": {"title": app.title, "summary": app.summary, "version": app.version},
            "paths": paths,
            "components": {"schemas": schemas.named, "securitySchemes": token},
            "security": [{"token": []}, {}],
        }


class _Schemas:
    """Describes routes, and gathers the named schemas that the descriptions refer to."""

    def __init__(self) -> None:
        self.named: Json = {}

    def operation(self, route: _Public) -> Json:
        parameters = [
            {"name": name, "in": "path", "required": True}
            | {"schema": {"type": "string"}, "example": _PATH_EXAMPLES.get(name, "7f3a")}
            for name in re.findall(r"{(\w+)}", route.path)
        ]
        query = self._schema(route.query) if route.query else {"properties": {}}
        parameters += [
            {"name": name, "in": "query", "required": name in query["required"], "schema": schema}
            for name, schema in query["properties"].items()
        ]
        body = {"requestBody": {"required": True, "content": self._content(route.takes)}}
        return (body if route.takes else {}) | {
            "operationId": route.handler.__name__,
            "description": inspect.getdoc(route.handler),
            "parameters": parameters,
            "responses": {
                "200": {"description": "success", "content": self._content(route.gives)},
                "2XX": {"description": "success, with nothing to give"},
                "default": {"description": "an error", "content": self._content((Error,))},
            },
        }

    def _content(self, forms: tuple[Any, ...]) -> Json:
        content: Json = {}
        for form in forms:
            if isinstance(form, dict):
                content[JSON] = {"example": form}
            elif isinstance(form, str):
                content[form] = _FILE | ({} if form == ZIP else {"example": f"(a file of {form})"})
            else:
                content[JSON] = {"schema": self._schema(form), "example": EXAMPLES[form]}
        return content

    def _schema(self, kind: Any) -> Json:
        def custom(kind: Any) -> Json:
            is_dtype = getattr(kind, "__origin__", kind) is np.dtype
            return {"type": "string"} if is_dtype else {"description": "a number, or nested lists"}

        (reference,), named = msgspec.json.schema_components(
            [kind], schema_hook=custom, ref_template="#/components/schemas/{name}"
        )
        self.named |= named
        return dict(named[reference["$ref"].rpartition("/")[2]])
