"""Kept-alive HTTP connections to one URL, with TLS and proxies."""

from __future__ import annotations

import base64
import contextlib
import dataclasses
import http.client
import os
import select
import socket
import ssl
import urllib.parse
import urllib.request

from replaysvc_core.arrays import BufferPool
from replaysvc_core.errors import InvalidInput
from replaysvc_core.identity import DATASET_HEADER, RELEASE_HEADER
from replaysvc_core.messages import Buffer, pieces
from replaysvc_core.system import limit_unsent

# A socket's timeout bounds the sending of this much, so it must be little on a slow link.
_PIECE_BYTES = 1 << 16


@dataclasses.dataclass
class Reply:
    """An HTTP response, read in full."""

    status: int
    content_type: str
    body: Buffer
    identity: str
    # Each refusal by a replaysvc server names the server's release.
    release: str
    # Whether its head gave its length. If not, it may have been cut off anywhere.
    framed: bool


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
            names = "Content-Type", DATASET_HEADER, RELEASE_HEADER
            kind, identity, release = (response.getheader(name, "") for name in names)
            reply = Reply(response.status, kind, self._read(response), identity, release, framed)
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
