"""The viewer's page, scripts and styles."""

import hashlib
from collections.abc import Awaitable, Callable
from pathlib import Path

from fastapi import FastAPI, Request
from starlette.responses import Response

from replaysvc.api.viewer.replies import compressed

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
    folder = Path(__file__).parents[2] / "viewer"
    files = {
        file.relative_to(folder).as_posix(): file.read_bytes()
        for file in sorted(folder.rglob("*.*"))
        if file.suffix[1:] in _TYPES
    }
    # A browser would otherwise find each level of imports a round trip after the last.
    preloads = [f'<link rel="modulepreload" href="viewer/{n}">' for n in files if n.endswith(".js")]
    page = files.pop("index.html").replace(b"</head>", f"{''.join(preloads)}</head>".encode())
    senders = {
        f"/viewer/{n}": _sender(content, n.rpartition(".")[2]) for n, content in files.items()
    }
    senders["/"] = _sender(page, "html")
    for path, sender in senders.items():
        app.add_route(path, sender, include_in_schema=False)
    return frozenset(senders)


def _sender(content: bytes, kind: str) -> Callable[[Request], Awaitable[Response]]:
    headers = _HEADERS | {"ETag": f'W/"{hashlib.sha256(content).hexdigest()[:24]}"'}

    async def viewer_file(request: Request) -> Response:
        if headers["ETag"] in request.headers.get("if-none-match", ""):
            return Response(None, 304, headers)
        return compressed(request, content, _TYPES[kind], headers)

    return viewer_file
