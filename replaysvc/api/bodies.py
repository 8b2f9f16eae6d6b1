"""Request bodies in, replies out, each within the store's limits."""

import io
import json
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import numpy as np
from pydantic import BaseModel, ValidationError
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from replaysvc.api.json_rows import tables_from_rows
from replaysvc.api.models import Rows
from replaysvc.engine.limits import Limits
from replaysvc_core.arrays import Columns, array_to_json
from replaysvc_core.checks import brief
from replaysvc_core.errors import InvalidInput
from replaysvc_core.messages import Buffer, Message, coalesce, decode_message, encode_message
from replaysvc_core.npz import read_npz, write_npz
from replaysvc_core.schema import Schema, Table
from replaysvc_core.strings import is_bytes
from replaysvc_core.upload import table_from_columns

Model = TypeVar("Model", bound=BaseModel)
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


def arrays_response(
    columns: Columns, format: str, limits: Limits, reserve: Callable[[int], None]
) -> Response:
    if format == "safetensors":
        return MessageResponse(Message({}, columns))
    if any(map(is_bytes, columns.values())):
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


def parse_model(model: type[Model], body: Buffer, limits: Limits) -> Model:
    try:
        return model.model_validate(parse_json(body, limits) if len(body) else {})
    except ValidationError as error:
        raise invalid(error.errors()) from None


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

        return [table_from_columns(read_npz(io.BytesIO(body), check_size))]
    if body[4:8] == bytes(4):
        return [table_from_columns(decode_message(body).arrays)]
    reserve(JSON_GROWTH * len(body))
    return tables_from_rows(parse_model(Rows, body, limits).rows, schema)


def invalid(errors: Iterable[Mapping[str, Any]]) -> InvalidInput:
    """pydantic's first few complaints as one error."""
    lines = []
    for error in list(errors)[:3]:
        place = ".".join(str(part)[:80] for part in error["loc"] if part != "query") or "the body"
        got = (
            ""
            if error["type"] in ("missing", "extra_forbidden")
            else f", got {brief(error['input'])}"
        )
        message = "is not a known key" if error["type"] == "extra_forbidden" else error["msg"]
        lines.append(f"{place}: {message}{got}")
    return InvalidInput("; ".join(lines))


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        seen = set()
        for key, _ in pairs:
            if key in seen:
                raise InvalidInput(f"the key {brief(key)} appears twice in one JSON object")
            seen.add(key)
    return result
