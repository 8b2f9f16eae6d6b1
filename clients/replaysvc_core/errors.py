"""The errors, all below `ReplayError`. The same class is raised in process and over HTTP."""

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
    """The request is wrong. Nothing was stored."""

    code = "invalid_input"
    status = 400


class SchemaError(InvalidInput):
    """A field is missing, unknown, misshapen, or does not fit its dtype."""

    code = "schema_mismatch"


class TooLarge(InvalidInput):
    """The request is past one of the store's limits."""

    code = "too_large"
    status = 413


class NotFound(ReplayError, LookupError):
    """There is no such dataset, episode or snapshot."""

    code = "not_found"
    status = 404


class DatasetGone(NotFound):
    """The dataset that a handle stood for is no more, though another may have its name."""

    code = "dataset_gone"


class Conflict(ReplayError):
    """The write disagrees with what is stored."""

    code = "conflict"
    status = 409


class ShardsChanged(ReplayError):
    """The sender must find the dataset's shards, and bring them any change that is `proposed`."""

    code = "shards_changed"
    status = 409


class SampleTimeout(ReplayError):
    """The dataset did not become ready in time."""

    code = "sample_timeout"
    status = 408


class AccessDenied(ReplayError):
    """The token is missing, wrong or read-only."""

    code = "access_denied"
    status = 403


class StorageError(ReplayError):
    """The disk failed, or the store cannot be opened."""

    code = "storage_error"


class StorageFull(StorageError):
    """The disk is full."""

    code = "storage_full"
    status = 507


class StoreLocked(StorageError):
    """Another process owns the store's directory."""

    code = "store_locked"


class Unreachable(ReplayError):
    """The server gave no answer, or only a busy one, for `retry_seconds`."""

    code = "unavailable"
    status = 503


class ProtocolMismatch(ReplayError):
    """The client and the server are releases that cannot talk to each other. Nothing was done."""

    code = "protocol_mismatch"
    status = 400


def cause_of(error: BaseException) -> str:
    """A library's whole message on one line. CUDA and NCCL put the reason on their last."""
    return " ".join(str(error).split()) or type(error).__name__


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
