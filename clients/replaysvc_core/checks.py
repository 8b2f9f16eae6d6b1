"""Checks of names and numbers that the client and the store share."""

from __future__ import annotations

import json
import math
import numbers
import os
import re
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any

from replaysvc_core.errors import InvalidInput, SchemaError

UNPRINTABLE = re.compile("[\x00-\x1f\x7f\ud800-\udfff]")
_MAX_ABOUT_BYTES = 1 << 20
_MAX_ABOUT_DEPTH = 32


def brief(value: object) -> str:
    """A repr that stays short however large the value is."""
    return repr(value) if isinstance(value, str) and len(value) <= 300 else reprlib.repr(value)


def check_name(name: object, what: str) -> str:
    """A dataset name or episode id: any text that can be one part of a URL's path."""
    if not isinstance(name, str):
        raise InvalidInput(f"{what} must be a string, got {brief(name)}")
    if name in ("", ".", "..") or "/" in name or UNPRINTABLE.search(name):
        raise InvalidInput(
            f"{what} {brief(name)} is not allowed: it cannot be empty, '.' or '..', "
            "or hold '/' or control characters"
        )
    return name


def check_id(episode: Any) -> str:
    """From an episode's id, or its summary."""
    return check_name(getattr(episode, "id", episode), "an episode's id")


def printable(text: str) -> str:
    """Text on one line, with escapes for whatever could steer a terminal."""
    line = " ".join(text.splitlines())
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in line)


def check_field_name(name: object) -> str:
    if not isinstance(name, str) or not name or UNPRINTABLE.search(name):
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


def check_about(about: Any) -> dict[str, Any]:
    """A private copy of a dataset's description, as JSON would give it back."""

    def plain(value: Any) -> Any:
        if isinstance(value, Mapping):
            return dict(value)
        return value.tolist() if hasattr(value, "tolist") else os.fspath(value)

    if not isinstance(about, Mapping):
        raise InvalidInput(f"about must be a dict, got {brief(about)}")
    try:
        text = json.dumps(about, allow_nan=False, default=plain)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidInput(f"about must hold only what JSON can, and no NaN: {error}") from None
    checked: dict[str, Any] = json.loads(text)
    level: list[Any] = [checked]
    for _ in range(_MAX_ABOUT_DEPTH):
        nested = (
            v.values() if isinstance(v, dict) else v for v in level if type(v) in (dict, list)
        )
        level = [value for values in nested for value in values]
    if level or len(text) > _MAX_ABOUT_BYTES:
        raise InvalidInput(
            f"about takes at most {_MAX_ABOUT_BYTES:,} bytes of JSON, {_MAX_ABOUT_DEPTH} deep"
        )
    return checked


def is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def check_number(value: Any, what: str, low: float, high: float) -> float:
    if not (is_number(value) and low <= value <= high):
        raise InvalidInput(f"{what} must be a number from {low:g} to {high:g}, got {brief(value)}")
    return float(value)


def check_weights(weights: Iterable[Any], what: str) -> list[float]:
    checked = [check_number(weight, f"a weight in {what}", 0, 1e18) for weight in weights]
    if not sum(checked):
        raise InvalidInput(f"{what} needs a weight above zero")
    return checked
