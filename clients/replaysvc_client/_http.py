"""Requests to one server over HTTP: its address, its token, retries, and large bodies."""

from __future__ import annotations

import contextlib
import functools
import http.client
import json
import logging
import math
import os
import random
import secrets
import ssl
import sys
import time
import urllib.parse
from pathlib import Path
from typing import Any, NamedTuple, cast
from urllib.parse import urlencode

from replaysvc_client._connections import Connections, Reply
from replaysvc_core.errors import (
    AccessDenied,
    Conflict,
    InvalidInput,
    NotFound,
    ReplayError,
    TooLarge,
    Unreachable,
    error_from_json,
)
from replaysvc_core.identity import (
    DATASET_HEADER,
    IDENTITY,
    LABEL_HEADER,
    PARTS_HEADER,
    RELEASE_HEADER,
    REQUEST_HEADER,
    SEAT_HEADER,
    DatasetRef,
    request_ids,
)
from replaysvc_core.messages import Buffer, Message, coalesce, decode_message, encode_message
from replaysvc_core.owner import server_of
from replaysvc_core.requests import (
    PROTOCOL,
    RELEASE,
    UNNUMBERED_RELEASE,
    Append,
    DrawBatches,
    R,
    Request,
    mismatch,
)
from replaysvc_core.small_uploads import pack_small
from replaysvc_core.wire import from_message, to_message

log = logging.getLogger("replaysvc")


# How long a server may stay silent before a request is tried again. It starts well below the
# default `retry_seconds`, so that a host that has vanished does not use up all of that.
_SHORTEST_SILENCE = 2.0
_FIRST_SILENCE = 15.0
_LONGEST_SILENCE = 60.0
_BINARY = "application/octet-stream"
_LOG_AFTER = 2.0
_RESTARTS = 10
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


class _HttpRequest(NamedTuple):
    """A request as it is sent. It is tried for `limit` seconds, and may be held for `wait`."""

    method: str
    path: str
    headers: dict[str, str]
    body: list[Buffer]
    limit: float
    wait: float = 0


class HttpStore:
    """One server as a `Store`. It finds the address, sends the token, and retries."""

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
        self._headers = {RELEASE_HEADER: RELEASE} | (
            {"Authorization": f"Bearer {token}"} if token else {}
        )
        self._connections = Connections(url, *self._reach) if url else None
        # The largest body that is not known to be refused.
        self._whole_bytes = _WHOLE_BYTES

    def __reduce__(self) -> tuple[Any, ...]:
        return HttpStore, self._settings

    def __repr__(self) -> str:
        if self._connections:
            return self._connections.url
        return f"the server named in {self._address_file}"

    def at(self, url: str) -> HttpStore:
        """Another server, with the same settings."""
        return HttpStore(url, None, *self._settings[2:])

    @property
    def may_move(self) -> bool:
        return self._address_file is not None

    def close(self) -> None:
        if self._connections:
            self._connections.close()

    def send(self, ref: DatasetRef, request: Request[R], retry_seconds: float | None = None) -> R:
        label = self._label or _process_label(os.getpid())
        headers = {"Content-Type": _BINARY, LABEL_HEADER: label}
        if ref.identity:
            headers[DATASET_HEADER] = ref.identity
        if ref.seat:
            headers[SEAT_HEADER] = ref.seat
        limit = min(self._retry_seconds, math.inf if retry_seconds is None else retry_seconds)
        wait = request.wait if isinstance(request, DrawBatches) else 0
        # Offsets make an upload with unique ids safe to repeat. It needs a request id only to keep
        # it from a dataset's successor, or to put it after a request that was given up.
        by_offsets = isinstance(request, Append) and request.upload.unique_ids
        by_offsets = by_offsets and bool(ref.identity) and not request_ids().gave_up
        with (
            request_ids().new()
            if request.needs_id and not by_offsets
            else contextlib.nullcontext() as id
        ):
            if id:
                headers[REQUEST_HEADER] = id.to_text()
            path, body = _encode(ref, request, may_merge=not id)
            message, identity = self._deliver(
                _HttpRequest(request.method, path, headers, body, limit, wait)
            )
        if IDENTITY.fullmatch(identity):
            ref.identity = identity
        try:
            return cast(R, from_message(request.reply, message))
        except InvalidInput as error:
            raise ReplayError(
                f"{self} did not answer as a replaysvc server does: {error}"
            ) from None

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
        path, headers = f"/v1/parts/{id}", {"Content-Type": _BINARY}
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
        with contextlib.suppress(ValueError, KeyError, TypeError):
            if reply.status < 300:
                is_binary = reply.content_type == _BINARY
                return (
                    decode_message(reply.body)
                    if is_binary
                    else Message(json.loads(bytes(reply.body)))
                )
        refusal = None
        with contextlib.suppress(ValueError, KeyError, TypeError):
            refusal = error_from_json(json.loads(bytes(reply.body)))
        if refusal and reply.release:
            raise refusal
        if isinstance(refusal, (NotFound, AccessDenied)):
            raise mismatch(RELEASE, UNNUMBERED_RELEASE)
        if not reply.framed and reply.status != 413 and "html" not in reply.content_type:
            raise Unreachable(f"a reply with status {reply.status} was cut off")
        # These are a proxy's words, or those of another program on that port.
        raise _PROXY_ERRORS.get(reply.status, ReplayError)(
            f"{self} answered HTTP {reply.status}, and not as a replaysvc server does: "
            f"{bytes(reply.body[:200])!r}"
        )


@functools.cache
def _process_label(pid: int) -> str:
    """Such as `train.py:4711`, encoded for a header."""
    path = Path(sys.argv[0] if sys.argv and sys.argv[0] not in ("", "-c") else "python")
    script = path.parent.name if path.name == "__main__.py" else path.name
    return urllib.parse.quote(f"{script[:80]}:{pid}", errors="replace")


def _encode(ref: DatasetRef, request: Request[Any], *, may_merge: bool) -> tuple[str, list[Buffer]]:
    """The path and the body. A server of another protocol has no such path, and so does nothing."""
    dataset = f"/datasets/{urllib.parse.quote(ref.name, safe='')}" if ref.name else ""
    path = f"/python/{PROTOCOL}{dataset}/{request.operation}"
    if request.method == "DELETE":
        return f"{path}?{urlencode(vars(request))}", [b""]
    merge = may_merge and isinstance(request, Append) and request.merge
    if merge and (small := pack_small(cast(Append, request).upload)):
        return f"{path}?{merge}", [small]
    return path, coalesce(encode_message(to_message(request)))


def _between(parts: list[Buffer], offset: int, count: int) -> list[Buffer]:
    """`count` bytes of the parts, from `offset` on."""
    found: list[Buffer] = []
    for part in parts:
        if offset < len(part) and offset + count > 0:
            found.append(memoryview(part)[max(0, offset) : offset + count])
        offset -= len(part)
    return found
