"""HTTP to one server: kept-alive connections, and retries."""

from __future__ import annotations

import base64
import contextlib
import dataclasses
import functools
import http.client
import json
import logging
import math
import os
import random
import secrets
import select
import socket
import ssl
import sys
import time
import urllib.parse
import urllib.request
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlencode

from replaysvc_core.arrays import BufferPool
from replaysvc_core.errors import (
    Conflict,
    InvalidInput,
    ReplayError,
    TooLarge,
    Unreachable,
    error_from_json,
)
from replaysvc_core.identity import (
    DATASET_HEADER,
    IDENTITY,
    LABEL_HEADER,
    REQUEST_HEADER,
    request_ids,
)
from replaysvc_core.messages import (
    Buffer,
    Message,
    coalesce,
    decode_message,
    encode_message,
    pieces,
)
from replaysvc_core.owner import server_of
from replaysvc_core.store import PARTS_HEADER, HttpRequest
from replaysvc_core.system import limit_unsent

log = logging.getLogger("replaysvc")


# How long a server may stay silent before a request is tried again. It starts well below the
# default `retry_seconds`, so that a host that has vanished does not use up all of that.
_SHORTEST_SILENCE = 2.0
_FIRST_SILENCE = 15.0
_LONGEST_SILENCE = 60.0
_LOG_AFTER = 2.0
_RESTARTS = 10
# A socket's timeout bounds the sending of this much, so it must be little on a slow link.
_PIECE_BYTES = 1 << 16
# A body up to this size goes in one request, unless that is refused or fails.
_WHOLE_BYTES = 64 << 20
# The sizes of parts to try in turn. The second passes nginx's default limit.
_PART_BYTES = (4 << 20, 960 << 10, 60 << 10, 4 << 10)
_LOG_EVERY = 30.0
# A proxy's status says that the same request may succeed later, unless it is one of the other
# 4xx codes, or 501 or 505 for a method or a version that the proxy lacks.
_TRANSIENT = {408, 425, 429, *range(500, 600)} - {501, 505}
_PROXY_ERRORS: dict[int, type[ReplayError]] = {413: TooLarge} | dict.fromkeys(
    _TRANSIENT, Unreachable
)
# Not the module's generator, whose sequence a seeded program relies on.
_JITTER = random.SystemRandom()


@dataclasses.dataclass
class Reply:
    """An HTTP response, read in full."""

    status: int
    content_type: str
    body: Buffer
    identity: str
    # Whether its head gave its length. If not, it may have been cut off anywhere.
    framed: bool


class _HttpRequest(NamedTuple):
    """A request as it is sent. It is tried for `limit` seconds, and may be held for `wait`."""

    method: str
    path: str
    headers: dict[str, str]
    body: list[Buffer]
    limit: float
    wait: float = 0


def parse_url(url: str) -> urllib.parse.SplitResult:
    try:
        parts = urllib.parse.urlsplit(url.strip())
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return parts
    except (ValueError, AttributeError):
        pass
    raise InvalidInput(f"{url!r} is not a server's URL, such as http://127.0.0.1:8765")


class Connections:
    """A pool of kept-alive connections to one URL, safe between threads."""

    def __init__(self, url: str, ca_file: str | None, trust_env: bool) -> None:
        self.url = url
        self._parts = parse_url(url)
        self._tls = None
        if self._parts.scheme == "https":
            try:
                self._tls = ssl.create_default_context(cafile=ca_file)
            except OSError as error:
                raise InvalidInput(f"cannot load ca_file {ca_file!r}: {error}") from None
        self._proxy = None
        if trust_env and not urllib.request.proxy_bypass(self._parts.netloc):
            proxy = urllib.request.getproxies().get(self._parts.scheme)
            self._proxy = (
                parse_url(proxy if "://" in proxy else f"http://{proxy}") if proxy else None
            )
        self._idle: list[http.client.HTTPConnection] = []
        self._pid = os.getpid()
        self._pool = BufferPool()

    def exchange(
        self, method: str, path: str, headers: dict[str, str], body: list[Buffer], timeout: float
    ) -> Reply:
        """One request and its reply. `timeout` bounds each silence, not the whole."""
        path = self._parts.path.rstrip("/") + path
        headers = headers | {"Content-Length": str(sum(map(len, body)))}
        if self._proxy and not self._tls:
            path = f"http://{self._parts.netloc}{path}"
            headers |= self._proxy_headers()
        connection = self._take(timeout)
        try:
            if connection.sock is None:
                connection.connect()
                assert connection.sock
                limit_unsent(connection.sock, 1 << 18)
            # A server that refuses a body may hang up before it is all sent, and still answer.
            with contextlib.suppress(BrokenPipeError, ConnectionResetError):
                connection.request(method, path, pieces(body, _PIECE_BYTES), headers)
            response = connection.getresponse()
            framed = response.length is not None or response.chunked
            kind, identity = (response.getheader(k, "") for k in ("Content-Type", DATASET_HEADER))
            reply = Reply(response.status, kind, self._read(response), identity, framed)
        except BaseException:
            connection.close()
            raise
        self._idle.append(connection)
        return reply

    def close(self) -> None:
        idle, self._idle = self._idle, []
        for connection in idle:
            connection.close()

    def __del__(self) -> None:
        if hasattr(self, "_idle"):
            self.close()

    def _read(self, response: http.client.HTTPResponse) -> Buffer:
        """The body in writable memory that nothing else uses."""
        if not response.length:
            return bytearray(response.read())
        body = self._pool.lease(response.length).data
        filled = 0
        while filled < len(body):
            count = response.readinto(body[filled:])
            if not count:
                raise http.client.IncompleteRead(b"", len(body) - filled)
            filled += count
        return body

    def _take(self, timeout: float) -> http.client.HTTPConnection:
        if self._pid != os.getpid():
            # A forked child must not talk on its parent's sockets.
            self.close()
            self._pid = os.getpid()
        while True:
            try:
                connection = self._idle.pop()
            except IndexError:
                return self._open(timeout)
            if connection.sock is not None and not _closed_by_peer(connection.sock):
                connection.sock.settimeout(timeout)
                return connection
            connection.close()

    def _open(self, timeout: float) -> http.client.HTTPConnection:
        peer = self._proxy or self._parts
        host = peer.hostname or ""
        port = peer.port or (443 if peer.scheme == "https" else 80)
        if not self._tls:
            return http.client.HTTPConnection(host, port, timeout=timeout)
        connection = http.client.HTTPSConnection(host, port, timeout=timeout, context=self._tls)
        if self._proxy:
            server = self._parts
            connection.set_tunnel(server.hostname or "", server.port or 443, self._proxy_headers())
        return connection

    def _proxy_headers(self) -> dict[str, str]:
        if not self._proxy or not self._proxy.username:
            return {}
        login = urllib.parse.unquote(f"{self._proxy.username}:{self._proxy.password or ''}")
        return {"Proxy-Authorization": "Basic " + base64.b64encode(login.encode()).decode()}


def _closed_by_peer(sock: socket.socket) -> bool:
    if not hasattr(select, "poll"):
        return bool(select.select([sock], [], [], 0)[0])
    poller = select.poll()
    poller.register(sock, select.POLLIN)
    return bool(poller.poll(0))


class HttpTransport:
    """The `Transport` to one server. It finds the address, sends the token, and retries."""

    def __init__(
        self,
        url: str | None,
        address_file: str | None,
        token: str | None,
        retry_seconds: float | None,
        ca_file: str | None,
        trust_env: bool,
        label: str | None = None,
    ) -> None:
        if token and not (token.isascii() and token.isprintable()):
            raise InvalidInput("a token must be printable ASCII")
        self._settings = (url, address_file, token, retry_seconds, ca_file, trust_env, label)
        self._label = label and urllib.parse.quote(label, errors="replace")
        self._address_file = address_file
        self._retry_seconds = math.inf if retry_seconds is None else retry_seconds
        self._reach = (ca_file, trust_env)
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._connections = Connections(url, *self._reach) if url else None
        # The largest body that is not known to be refused.
        self._whole_bytes = _WHOLE_BYTES

    def __reduce__(self) -> tuple[Any, ...]:
        return HttpTransport, self._settings

    def __repr__(self) -> str:
        if self._connections:
            return self._connections.url
        return f"the server named in {self._address_file}"

    def close(self) -> None:
        if self._connections:
            self._connections.close()

    def send(self, request: HttpRequest, retry_seconds: float | None) -> Message:
        path, content_type, body = _encode(request)
        label = self._label or _process_label(os.getpid())
        headers = {"Content-Type": content_type, LABEL_HEADER: label, **request.headers}
        if request.dataset and request.dataset.identity:
            headers[DATASET_HEADER] = request.dataset.identity
        limit = min(self._retry_seconds, math.inf if retry_seconds is None else retry_seconds)
        with request_ids().new() if request.identified else contextlib.nullcontext() as id:
            if id:
                headers[REQUEST_HEADER] = id.to_text()
            outgoing = _HttpRequest(request.method, path, headers, body, limit, request.wait)
            message, identity = self._deliver(outgoing)
        if request.dataset and IDENTITY.fullmatch(identity):
            request.dataset.identity = identity
        return message

    def _deliver(self, outgoing: _HttpRequest) -> tuple[Message, str]:
        """In one request if that works, and otherwise in parts."""
        size, restarts = sum(map(len, outgoing.body)), 0
        if size <= self._whole_bytes:
            if reply := self._unless_too_large(outgoing):
                return reply
            part_bytes = _PART_BYTES[1]
        else:
            part_bytes = _PART_BYTES[0]
        while True:
            try:
                return self._in_parts(outgoing, size, part_bytes)
            except Conflict as error:
                # The server has restarted, or has given up on parts that were long in coming.
                if not error.details.get("parts_missing"):
                    raise
                if (restarts := restarts + 1) > _RESTARTS:
                    raise Unreachable(f"cannot send a large request to {self}: {error}") from None

    def _unless_too_large(self, outgoing: _HttpRequest) -> tuple[Message, str] | None:
        """The reply; or None if smaller requests may get the body through, as this did not."""
        size = sum(map(len, outgoing.body))
        # A large body that is sent again from its start may never get further.
        once = size > _PART_BYTES[1]
        try:
            return self._retrying(outgoing, once)
        except TooLarge as error:
            # A proxy names no limit.
            about_body = error.details.get("limit", "max_request_bytes") == "max_request_bytes"
            if not (about_body and size > _PART_BYTES[-1]):
                raise
            self._whole_bytes = next(part for part in _PART_BYTES if part < size)
        except Unreachable as error:
            if not once or error.details.get("waited", math.inf) >= outgoing.limit:
                raise
        return None

    def _in_parts(self, outgoing: _HttpRequest, size: int, part_bytes: int) -> tuple[Message, str]:
        id, offset = secrets.token_hex(16), 0
        path, headers = f"/v1/parts/{id}", {"Content-Type": "application/octet-stream"}
        try:
            while offset < size:
                count = min(self._whole_bytes, part_bytes, size - offset)
                query, part = (
                    f"?offset={offset}&size={size}",
                    _between(outgoing.body, offset, count),
                )
                if self._unless_too_large(
                    _HttpRequest("PUT", path + query, headers, part, outgoing.limit)
                ):
                    offset += count
                else:
                    part_bytes = _PART_BYTES[1]
            whole = outgoing._replace(headers=outgoing.headers | {PARTS_HEADER: id}, body=[])
            return self._retrying(whole)
        finally:
            if offset:
                with contextlib.suppress(ReplayError):
                    self._retrying(_HttpRequest("DELETE", path, {}, [], 0))

    def _retrying(self, outgoing: _HttpRequest, once: bool = False) -> tuple[Message, str]:
        """The reply, and the identity of the dataset that gave it."""
        method, path, headers, body, limit, wait = outgoing
        headers = self._headers | headers
        started, next_log, pause = None, _LOG_AFTER, 0.02
        waited = 0.0
        while True:
            silence = min(
                max(limit - waited, _SHORTEST_SILENCE), _FIRST_SILENCE + waited, _LONGEST_SILENCE
            )
            try:
                connections = self._locate(again=started is not None)
                reply = connections.exchange(method, path, headers, body, silence + wait)
                return self._interpret(reply), reply.identity
            except ssl.SSLCertVerificationError as error:
                raise Unreachable(
                    f"the certificate of {self} is not trusted: {error.verify_message}; "
                    "name its authority with ca_file or REPLAYSVC_CA_FILE"
                ) from None
            except (OSError, http.client.HTTPException, Unreachable) as error:
                cause = str(error) or type(error).__name__
                if started is None:
                    # The time in which bytes were flowing, however long, is no part of the limit.
                    started = time.monotonic() - (silence + wait) * isinstance(error, TimeoutError)
            waited = time.monotonic() - started
            if once or waited >= limit:
                raise Unreachable(
                    f"cannot reach {self} after {waited:.1f} s: {cause}", waited=waited
                )
            if waited >= next_log:
                log.warning("cannot reach %s (%s); still trying", self, cause)
                next_log = waited + _LOG_EVERY
            time.sleep(min(pause * _JITTER.uniform(0.5, 1), limit - waited))
            pause = min(pause * 2, 0.5)
            waited = time.monotonic() - started

    def _locate(self, again: bool) -> Connections:
        """The server's connections. A restarted server may have written a new address."""
        if self._address_file and (again or not self._connections):
            try:
                url = Path(self._address_file).read_text(encoding="utf-8-sig").strip()
            except IsADirectoryError:
                url = server_of(self._address_file) or ""
            except FileNotFoundError:
                url = ""
            if not url:
                raise Unreachable(f"no server has written its address to {self._address_file}")
            if not self._connections or self._connections.url != url:
                self._connections = Connections(url, *self._reach)
        assert self._connections is not None
        return self._connections

    def _interpret(self, reply: Reply) -> Message:
        if reply.status == 204:
            return Message()
        try:
            if reply.status < 300 and reply.content_type == "application/octet-stream":
                return decode_message(reply.body)
            body = json.loads(bytes(reply.body))
            if reply.status < 300:
                return Message(body)
            error = error_from_json(body)
        except (ValueError, KeyError, TypeError):
            if not reply.framed and reply.status != 413 and "html" not in reply.content_type:
                raise Unreachable(f"a reply with status {reply.status} was cut off") from None
            # Not our server's words: a proxy's, or another program's on that port.
            error = _PROXY_ERRORS.get(reply.status, ReplayError)(
                f"{self} answered HTTP {reply.status}, and not as a replaysvc server does: "
                f"{bytes(reply.body[:200])!r}"
            )
        raise error


@functools.cache
def _process_label(pid: int) -> str:
    """Such as `train.py:4711`, encoded for a header."""
    path = Path(sys.argv[0] if sys.argv and sys.argv[0] not in ("", "-c") else "python")
    script = path.parent.name if path.name == "__main__.py" else path.name
    return urllib.parse.quote(f"{script[:80]}:{pid}", errors="replace")


def _encode(request: HttpRequest) -> tuple[str, str, list[Buffer]]:
    """The path with its query, the content type, and the body."""
    path, content = request.path, request.content
    if isinstance(content, Message):
        return path, "application/octet-stream", coalesce(encode_message(content))
    if request.method in ("PUT", "POST"):
        return path, "application/json", [json.dumps(content).encode()]
    given = {key: value for key, value in content.items() if value is not None}
    query = urlencode(given, doseq=True, errors="replace")
    return f"{path}?{query}" if query else path, "application/json", [b""]


def _between(parts: list[Buffer], offset: int, count: int) -> list[Buffer]:
    """`count` bytes of the parts, from `offset` on."""
    found: list[Buffer] = []
    for part in parts:
        if offset < len(part) and offset + count > 0:
            found.append(memoryview(part)[max(0, offset) : offset + count])
        offset -= len(part)
    return found
