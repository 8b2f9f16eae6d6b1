"""The viewer's page, scripts and styles."""

import gzip
import hashlib
import posixpath
import re
from collections.abc import Awaitable, Callable
from pathlib import Path

from fastapi import FastAPI, Request
from starlette.responses import Response

from replaysvc.api.viewer.replies import compressed

# In the order in which they override each other.
_STYLES = ("base", "controls", "pages", "player", "plots", "batch")
# The only forms that the modules use. Any other is a syntax error in the browser.
_IMPORT = re.compile(r'^import (?P<names>\{[^}]*\}|\* as \w+) from "(?P<path>[^"]+)";', re.M)
_EXPORT = re.compile(
    r"^export (?P<declaration>(const|class|(async )?function) (?P<name>\w+))", re.M
)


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
    """Returns their paths. Each has its own route, so no request ever names a file on disk.

    Scripts and styles are sent as one file each. A browser fetches six files at a time, so on a
    slow link the round trips for forty would take most of a second.
    """
    folder = Path(__file__).parents[2] / "viewer"
    styles = [(folder / "styles" / f"{name}.css").read_bytes() for name in _STYLES]
    senders = {
        "/": _sender((folder / "index.html").read_bytes(), "text/html"),
        "/viewer/icon.svg": _sender((folder / "icon.svg").read_bytes(), "image/svg+xml"),
        "/viewer/main.css": _sender(b"\n".join(styles), "text/css"),
        "/viewer/main.js": _sender(_joined(folder, "main.js").encode(), "text/javascript"),
    }
    for path, sender in senders.items():
        app.add_route(path, sender, include_in_schema=False)
    return frozenset(senders)


def _joined(folder: Path, entry: str) -> str:
    """A module and all that it imports, each as a function that returns its exports."""
    parts: dict[str, str] = {}

    def add(name: str) -> None:
        def take(match: re.Match[str]) -> str:
            other = posixpath.normpath(posixpath.join(posixpath.dirname(name), match["path"]))
            if other not in parts:
                add(other)
            return f'const {match["names"].removeprefix("* as ")} = modules["{other}"];'

        text = _IMPORT.sub(take, (folder / name).read_text("utf-8"))
        exports = ", ".join(match["name"] for match in _EXPORT.finditer(text))
        text = _EXPORT.sub(r"\g<declaration>", text)
        parts[name] = f'modules["{name}"] = (() => {{\n{text}return {{ {exports} }};\n}})();\n'

    add(entry)
    return "const modules = {};\n" + "".join(parts.values())


def _sender(content: bytes, media_type: str) -> Callable[[Request], Awaitable[Response]]:
    headers = _HEADERS | {"ETag": f'W/"{hashlib.sha256(content).hexdigest()[:24]}"'}
    gzipped = gzip.compress(content, 6)

    async def viewer_file(request: Request) -> Response:
        if headers["ETag"] in request.headers.get("if-none-match", ""):
            return Response(None, 304, headers)
        return compressed(request, content, media_type, headers, gzipped)

    return viewer_file
