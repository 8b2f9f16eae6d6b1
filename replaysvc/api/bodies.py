"""Request bodies in, replies out, each within the store's limits."""

import functools
import io
import json
import re
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeVar, cast, get_args, get_origin, get_type_hints

import msgspec
import numpy as np
from starlette.datastructures import QueryParams
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from replaysvc.api.json_rows import tables_from_rows
from replaysvc.api.models import Rows
from replaysvc.engine.limits import Limits
from replaysvc_core.arrays import Columns, array_to_json
from replaysvc_core.checks import brief
from replaysvc_core.errors import InvalidInput, ReplayError, error_to_json
from replaysvc_core.identity import RELEASE_HEADER
from replaysvc_core.messages import Buffer, Message, coalesce, decode_message, encode_message
from replaysvc_core.npz import read_npz, write_npz
from replaysvc_core.requests import RELEASE
from replaysvc_core.schema import Schema, Table
from replaysvc_core.strings import is_arrays, is_bytes
from replaysvc_core.upload import table_from_columns

T = TypeVar("T")
BINARY = "application/octet-stream"
_STRINGS = re.compile(r'"[^"\\]*+(?:\\.[^"\\]*+)*+"?', re.DOTALL)
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
# What a number costs in memory on its way out as JSON.
_JSON_NUMBER_BYTES = 64
# How many times its size a JSON body takes while it is parsed.
JSON_GROWTH = 16


class MessageResponse(Response):
    """Sends a message's buffers as they are: joining them would copy the whole reply."""

    media_type = BINARY

    def __init__(self, message: Message) -> None:
        parts = encode_message(message)
        size = sum(map(len, parts))
        self._parts = coalesce(parts)
        super().__init__(headers={"Content-Length": str(size)})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        for number, part in enumerate(self._parts, 1):
            more = number < len(self._parts)
            await send({"type": "http.response.body", "body": part, "more_body": more})


def json_response(
    content: Any, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(json.dumps(content, allow_nan=False), status, headers, "application/json")


def error_response(
    error: ReplayError, status: int | None = None, headers: Mapping[str, str] | None = None
) -> Response:
    """The release header tells a client that the refusal is a server's, and not a proxy's."""
    headers = {**(headers or {}), RELEASE_HEADER: RELEASE}
    return json_response(error_to_json(error), status or error.status, headers)


def arrays_response(
    columns: Columns, format: str, limits: Limits, reserve: Callable[[int], None]
) -> Response:
    if format == "safetensors":
        return MessageResponse(Message({}, columns))
    if any(is_bytes(column) or is_arrays(column) for column in columns.values()):
        raise InvalidInput(
            f"JPEG files and other bytes cannot be sent as {format}: ask for format=safetensors"
        )
    # Here each cell has a copy of its text, and in an .npz file that of the longest.
    texts = [array for array in columns.values() if array.dtype.hasobject]
    size = 4 * sum(array.size * max(map(len, array.flat), default=0) for array in texts)
    if format == "json":
        size += _JSON_NUMBER_BYTES * sum(array.size for array in columns.values())
        limits.check("max_batch_bytes", size, "the memory in bytes that this needs as JSON")
        reserve(size)
        return json_response({name: array_to_json(array) for name, array in columns.items()})
    size += sum(array.nbytes for array in columns.values())
    limits.check("max_batch_bytes", size, "the size in bytes of this as .npz")
    reserve(2 * size)
    return Response(write_npz(columns), media_type="application/zip")


def parse_json(body: Buffer, limits: Limits) -> Any:
    """JSON in any Unicode encoding, with or without a byte-order mark."""
    limits.check("max_json_bytes", len(body), "the size of the JSON body in bytes")
    data = bytes(body)
    try:
        text = data.decode(json.detect_encoding(data))
        if text.count("[") + text.count("{") > limits.max_json_depth:
            bare = _STRINGS.sub("", text).encode().translate(None, _NOT_BRACKETS)
            # In ASCII, bit 1 is set in the opening brackets and clear in the closing ones.
            steps = (np.frombuffer(bare, np.int8) & 2) - 1
            depth = int(steps.cumsum(dtype=np.int32).max(initial=0))
            limits.check("max_json_depth", depth, "the nesting of the JSON body")
        return json.loads(text, object_pairs_hook=_without_repeats)
    except InvalidInput:
        raise
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"the body is not valid JSON: {error}") from None


def parse_body(kind: type[T], body: Buffer, limits: Limits) -> T:
    return parse_object(kind, parse_json(body, limits) if len(body) else {})


def parse_query(kind: type[T], query: QueryParams) -> T:
    hints = _hints(cast(Any, kind))
    lists = {key for key in query if _parts(hints.get(key), list)}
    return parse_object(kind, {k: query.getlist(k) if k in lists else query[k] for k in query})


def parse_object(kind: type[T], given: Any) -> T:
    """A null stands for a key's default. A misspelt key is refused, and never passed over."""
    if not isinstance(given, dict):
        raise InvalidInput(f"the body must be a JSON object, got {brief(given)}")
    hints = _hints(cast(Any, kind))
    for key in given.keys() - hints.keys():
        raise InvalidInput(f"{key:.80}: is not a known key; those are {', '.join(hints)}")
    try:
        named = {key: value for key, value in given.items() if value is not None}
        return msgspec.convert(named, kind, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        problem, _, place = str(error).rpartition(" - at `$.")
        key = place.rstrip("`")
        if "enum" in problem and (choices := _parts(hints.get(key), Literal)):
            problem = f"must be one of {choices}, got {brief(given[key])}"
        raise InvalidInput(
            f"{key:.100}: {problem:.200}" if problem else f"{error!s:.300}"
        ) from None


_hints = functools.cache(get_type_hints)


def _parts(hint: Any, origin: Any) -> tuple[Any, ...]:
    """The arguments of a type that has this origin, or of such a member of a union."""
    return next((get_args(h) for h in (hint, *get_args(hint)) if get_origin(h) is origin), ())


def parse_rows(
    body: Buffer, schema: Schema, limits: Limits, reserve: Callable[[int], None]
) -> list[Table]:
    """Rows in any of the three formats. The bytes say which: curl's Content-Type often does not."""
    if not len(body):
        return []
    if body[:4] in (b"PK\x03\x04", b"PK\x05\x06"):

        def check_size(fields: int, size: int) -> None:
            limits.check("max_fields", fields, "the number of fields")
            limits.check("max_decoded_bytes", size, "the decoded size of the .npz in bytes")
            reserve(size)

        return [table_from_columns(read_npz(io.BytesIO(body), check_size), schema)]
    if body[4:8] == bytes(4):
        return [table_from_columns(decode_message(body).arrays, schema)]
    reserve(JSON_GROWTH * len(body))
    return tables_from_rows(parse_body(Rows, body, limits).rows, schema)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        seen = set()
        for key, _ in pairs:
            if key in seen:
                raise InvalidInput(f"the key {brief(key)} appears twice in one JSON object")
            seen.add(key)
    return result
