"""The limits that keep one request from exhausting a store."""

import dataclasses
from typing import Any

from replaysvc_core.checks import brief, check_count, check_name
from replaysvc_core.errors import InvalidInput, TooLarge
from replaysvc_core.schema import Schema


def _limit(default: int, meaning: str) -> Any:
    return dataclasses.field(default=default, metadata={"meaning": meaning})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Limits:
    """The most that one request may ask of a store.

    Each is also a flag of `replaysvc serve`, such as `--max-request-bytes`.
    """

    max_request_bytes: int = _limit(256 << 20, "size of a request's body")
    max_json_bytes: int = _limit(64 << 20, "size of a JSON body")
    max_decoded_bytes: int = _limit(
        1 << 30,
        "size of a request's arrays once decompressed, and of all requests and replies in memory",
    )
    max_batch_bytes: int = _limit(2 << 30, "size of the arrays in one reply")
    max_fields: int = _limit(1024, "fields in a dataset")
    max_name_bytes: int = _limit(
        256, "length of a dataset's name, an episode's id or a field's name"
    )
    max_json_depth: int = _limit(48, "nesting of a JSON body")
    max_running_episodes: int = _limit(100_000, "running episodes in a dataset")
    max_waiting_requests: int = _limit(1024, "samples, and writes, waiting at one time")

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            check_count(getattr(self, field.name), field.name, 1)

    def check(self, limit: str, amount: int, what: str, **details: int) -> None:
        allowed = getattr(self, limit)
        if amount > allowed:
            if limit.endswith("_bytes"):
                details["max_bytes"] = allowed
            raise TooLarge(
                f"{what} is {amount:,}, over the limit of {allowed:,} ({limit})",
                limit=limit,
                **details,
            )

    def check_length(self, name: str, what: str) -> None:
        if len(name.encode()) > self.max_name_bytes:
            raise InvalidInput(
                f"{what} {brief(name)} is longer than {self.max_name_bytes} bytes (max_name_bytes)"
            )

    def check_name(self, name: object, what: str) -> str:
        checked = check_name(name, what)
        self.check_length(checked, what)
        return checked

    def check_schema(self, schema: Schema, old: Schema) -> None:
        if schema is not old and (new := {*schema.fields, *schema.awaited} - old.fields.keys()):
            self.check("max_fields", len(new | schema.fields.keys()), "the number of fields")
            for name in new:
                self.check_length(name, "field name")
