"""Checks of names and numbers that the client and the store share."""

from __future__ import annotations

import math
import numbers
import re
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any

from replaysvc_client.errors import InvalidInput, SchemaError

Tags = list[str] | dict[str, Any]

_UNPRINTABLE = re.compile("[\x00-\x1f\x7f\ud800-\udfff]")
_MAX_TAGS = 64
MAX_TAG_LENGTH = 256


def brief(value: object) -> str:
    """A repr that stays short however large the value is."""
    return repr(value) if isinstance(value, str) and len(value) <= 300 else reprlib.repr(value)


def check_name(name: object, what: str) -> str:
    """A dataset name or episode id: any text that can be one part of a URL's path."""
    if not isinstance(name, str):
        raise InvalidInput(f"{what} must be a string, got {brief(name)}")
    if name in ("", ".", "..") or "/" in name or _UNPRINTABLE.search(name):
        raise InvalidInput(
            f"{what} {brief(name)} is not allowed: it cannot be empty, '.' or '..', "
            "or hold '/' or control characters"
        )
    return name


def check_field_name(name: object) -> str:
    if not isinstance(name, str) or not name or _UNPRINTABLE.search(name):
        raise SchemaError(f"field name {brief(name)} must be text without control characters")
    if name.startswith("sample/") or name == "__metadata__":
        raise SchemaError(f"field name {brief(name)} is reserved")
    return name


def check_count(value: Any, what: str, low: int = 0, high: int = 2**63 - 1) -> int:
    """A whole number in a range. `1e6` and numpy integers count as whole."""
    if type(value) is int and low <= value <= high:
        return value
    if not (is_number(value) and low <= value <= high and value == int(value)):
        raise InvalidInput(
            f"{what} must be a whole number from {low} to {high}, got {brief(value)}"
        )
    return int(value)


def check_seconds(value: Any, what: str) -> float | None:
    """A duration. None and infinity both mean no limit."""
    if value is None or value == math.inf:
        return None
    if not (is_number(value) and 0 <= value <= 1e9):
        raise InvalidInput(f"{what} must be from 0 to 1e9 seconds, got {brief(value)}")
    return float(value)


def check_field_list(fields: Any) -> list[str] | None:
    if fields is None:
        return None
    names = [fields] if isinstance(fields, str) or not isinstance(fields, Iterable) else [*fields]
    if not all(isinstance(name, str) for name in names):
        raise InvalidInput(f"fields must be a list of field names, got {brief(fields)}")
    return names


def check_tags(tags: Any) -> Tags:
    """A list of strings, or a mapping from strings to strings, numbers or booleans."""
    checked: Tags
    if isinstance(tags, Mapping):
        checked = dict(tags)
        texts = [*checked, *(value for value in checked.values() if not _is_plain_number(value))]
    elif isinstance(tags, (set, frozenset)):
        checked = texts = sorted(tags, key=str)
    else:
        checked = texts = list(tags) if isinstance(tags, (list, tuple)) else [tags]
    if len(checked) > _MAX_TAGS:
        raise InvalidInput(f"tags: an episode takes at most {_MAX_TAGS}, got {len(checked)}")
    for text in texts:
        if not isinstance(text, str) or len(text) > MAX_TAG_LENGTH or _UNPRINTABLE.search(text):
            raise InvalidInput(
                f"tags must be printable strings of at most {MAX_TAG_LENGTH} characters, "
                f"got {brief(text)}"
            )
    return checked


def is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def _is_plain_number(value: object) -> bool:
    return isinstance(value, (int, float)) and abs(value) < 1e300


def check_number(value: Any, what: str, low: float, high: float) -> float:
    if not (is_number(value) and low <= value <= high):
        raise InvalidInput(f"{what} must be a number from {low:g} to {high:g}, got {brief(value)}")
    return float(value)


def check_weights(weights: Iterable[Any], what: str) -> list[float]:
    checked = [check_number(weight, f"a weight in {what}", 0, 1e18) for weight in weights]
    if not sum(checked):
        raise InvalidInput(f"{what} needs a weight above zero")
    return checked
