"""The error tree. The same class is raised in process and over HTTP.

ReplayError
├── InvalidInput      the request is wrong; nothing was stored
│   ├── SchemaError   a field is missing, unknown, misshapen or does not fit its dtype
│   └── TooLarge      the request is past one of the store's limits
├── NotFound          no such dataset or episode
├── Conflict          the write disagrees with what is stored
├── SampleTimeout     the dataset did not become ready in time
├── AccessDenied      the token is missing, wrong or read-only
├── StorageError      the disk failed, or the store cannot be opened
│   ├── StorageFull   the disk has no room
│   └── StoreLocked   another process owns the directory
└── Unreachable       no answer, or a busy one, for `retry_seconds`
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any


class ReplayError(Exception):
    """Base of every error. `details` holds machine-readable facts, such as a row count."""

    code = "error"
    status = 500

    def __init__(self, message: str, **details: Any) -> None:
        super().__init__(message)
        self.details = details


class InvalidInput(ReplayError, ValueError):
    code = "invalid_input"
    status = 400


class SchemaError(InvalidInput):
    code = "schema_mismatch"


class TooLarge(InvalidInput):
    code = "too_large"
    status = 413


class NotFound(ReplayError, LookupError):
    code = "not_found"
    status = 404


class Conflict(ReplayError):
    code = "conflict"
    status = 409


class SampleTimeout(ReplayError):
    code = "sample_timeout"
    status = 408


class AccessDenied(ReplayError):
    code = "access_denied"
    status = 403


class StorageError(ReplayError):
    code = "storage_error"


class StorageFull(StorageError):
    code = "storage_full"
    status = 507


class StoreLocked(StorageError):
    code = "store_locked"


class Unreachable(ReplayError):
    code = "unavailable"
    status = 503


def error_to_json(error: ReplayError) -> dict[str, Any]:
    return {"error": {"code": error.code, "message": str(error), **error.details}}


def error_from_json(body: dict[str, Any]) -> ReplayError:
    details = dict(body["error"])
    code, message = details.pop("code"), details.pop("message")
    kind = next((kind for kind in _family(ReplayError) if kind.code == code), ReplayError)
    return kind(message, **details)


def _family(root: type[ReplayError]) -> Iterator[type[ReplayError]]:
    yield root
    for child in root.__subclasses__():
        yield from _family(child)
