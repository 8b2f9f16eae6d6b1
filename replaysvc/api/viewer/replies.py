"""The viewer's replies, compressed for slow links."""

import gzip
import json
from collections.abc import Mapping

from starlette.requests import Request
from starlette.responses import Response

from replaysvc.api.bodies import BINARY
from replaysvc_core.messages import Json, Message, encode_message

# Less gains nothing, and more would keep the page waiting for its first byte.
_COMPRESSED_BYTES = range(512, 32 << 20)


def compressed(
    request: Request,
    body: bytes,
    media_type: str,
    headers: Mapping[str, str] | None = None,
    gzipped: bytes | None = None,
) -> Response:
    """The body, with gzip if the client takes that. Pass `gzipped` if it is at hand already.

    A page counts the bytes after decoding, so `Replaysvc-Size` gives their number.
    """
    all_headers = {**(headers or {}), "Replaysvc-Size": str(len(body))}
    if len(body) in _COMPRESSED_BYTES and "gzip" in request.headers.get("accept-encoding", ""):
        body, all_headers["Content-Encoding"] = gzipped or gzip.compress(body, 3), "gzip"
    return Response(body, 200, all_headers, media_type)


def reply(request: Request, content: Json | Message | bytes) -> Response:
    if isinstance(content, dict):
        text = json.dumps(content, allow_nan=False)
        return compressed(request, text.encode(), "application/json")
    body = b"".join(encode_message(content)) if isinstance(content, Message) else content
    return compressed(request, body, BINARY)
