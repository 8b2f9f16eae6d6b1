"""Who may do what: tokens, and keeping other sites' pages away from a server without one."""

import dataclasses
import functools
import hashlib
import hmac
import ipaddress
import re
from urllib.parse import urlsplit

from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from replaysvc.api.bodies import error_response
from replaysvc_core.checks import brief
from replaysvc_core.errors import AccessDenied, InvalidInput, ReplayError
from replaysvc_core.identity import RELEASE_HEADER
from replaysvc_core.requests import PROTOCOL, RELEASE, UNNUMBERED_RELEASE, mismatch

_OPEN_PATHS = frozenset({"/healthz", "/docs", "/openapi.json"})
_READ_ONLY = "replaysvc.read_only"
PYTHON_ROUTES = f"/python/{PROTOCOL}/"
# The Python client's routes refuse a write themselves, since they know what each request does.
_READING_POST = re.compile(rf"/v1/datasets/[^/]+/sample|{PYTHON_ROUTES}.*")
# The routes of a Python client that has another protocol, or is from before there was one.
_OTHER_PROTOCOL = re.compile(
    rf"(?!{PYTHON_ROUTES})/python/.*"
    r"|/v1/datasets/[^/]+/(append|batches|chunks|chunk-files|cursor|schema|sharing|limiter)"
)


@dataclasses.dataclass(frozen=True)
class Access:
    """A server's tokens, and the host names under which it may be addressed."""

    token: str | None = dataclasses.field(default=None, repr=False)
    read_token: str | None = dataclasses.field(default=None, repr=False)
    # Names, besides localhost and plain addresses, by which a server without a token is reached.
    hosts: frozenset[str] = frozenset()


def is_loopback(host: str) -> bool:
    address = _address(host)
    return address.is_loopback if address else host == "localhost"


def may_write(scope: Scope) -> bool:
    """For a request that the guard has let through."""
    return not scope.get(_READ_ONLY, False)


def require_writer(scope: Scope) -> None:
    if not may_write(scope):
        raise AccessDenied("this token is read-only")


class Guard:
    """ASGI middleware that checks each request's token, host, origin and protocol.

    Refuses a request before any of its body is read. `pages` hold no data, and need no token.
    """

    def __init__(self, app: ASGIApp, access: Access, pages: frozenset[str]) -> None:
        self._app = app
        self._open = _OPEN_PATHS | pages
        self._hosts = {"localhost", *(host.lower() for host in access.hosts)}
        self._writer, self._reader = (
            _digest(token) if token else b"" for token in (access.token, access.read_token)
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            denial = self._denial(scope) if scope["type"] == "http" else None
        except ReplayError as error:
            denial = error_response(error)
        await (denial or self._app)(scope, receive, send)

    def lets_write(self, scope: Scope) -> bool:
        try:
            return not (self._denial(scope) or scope.get(_READ_ONLY))
        except ReplayError:
            return False

    def _denial(self, scope: Scope) -> Response | None:
        """A reply that asks for a token, if one is lacking. Raises any other refusal."""
        if b"%2f" in scope["raw_path"].lower():
            # Routing sees the decoded path, where this would pass for a separator.
            raise InvalidInput("a name or id cannot hold '/'")
        headers = {
            name.decode("latin-1"): text.decode("latin-1") for name, text in scope["headers"][::-1]
        }
        method, path = scope["method"], scope["path"]
        if not (self._writer or self._reader):
            self._check_site(headers)
        elif path not in self._open:
            scheme, _, token = headers.get("authorization", "").strip().partition(" ")
            given = _digest(token.strip() if scheme.lower() == "bearer" else "")
            # Digests have one length, so the time taken says nothing of the token's.
            writes = hmac.compare_digest(given, self._writer)
            if not (hmac.compare_digest(given, self._reader) or writes):
                problem = "the token is wrong" if token else "this server needs a bearer token"
                error = AccessDenied(f"{problem}: pass token=, --token or REPLAYSVC_TOKEN")
                return error_response(error, 401, {"WWW-Authenticate": "Bearer"})
            scope[_READ_ONLY] = not writes
        if _OTHER_PROTOCOL.fullmatch(path):
            raise mismatch(headers.get(RELEASE_HEADER, UNNUMBERED_RELEASE)[:40], RELEASE)
        if not (method in ("GET", "HEAD") or (method == "POST" and _READING_POST.fullmatch(path))):
            require_writer(scope)
        return None

    def _check_site(self, headers: dict[str, str]) -> None:
        """A page elsewhere can send a request here, or point its own name at this address."""
        host = headers.get("host", "localhost").lower()
        name, is_address = _host_name(host)
        if name not in self._hosts and not is_address:
            raise AccessDenied(
                f"this server has no token, and does not answer to the name {brief(host)}: "
                "start it with --token, or with --allow-host for that name"
            )
        origin = headers.get("origin")
        foreign = origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}")
        embedded = headers.get("sec-fetch-site") in ("cross-site", "same-site") and (
            headers.get("sec-fetch-dest") != "document"
        )
        if foreign or embedded:
            raise AccessDenied("requests from another site's page are refused")


@functools.lru_cache(64)
def _host_name(host: str) -> tuple[str, bool]:
    """The name in a Host header, and whether that is an IP address."""
    try:
        name = (urlsplit(f"//{host}").hostname or "").removesuffix(".")
    except ValueError:
        name = ""
    return name, bool(_address(name))


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode()).digest()
