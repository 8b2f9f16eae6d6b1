"""What a sample asks for."""

from __future__ import annotations

import dataclasses
import difflib
import math
import secrets
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypedDict

from replaysvc_client._core.checks import (
    brief,
    check_count,
    check_field_list,
    check_tags,
    is_number,
)
from replaysvc_client.errors import InvalidInput

MODES = ("stitch", "within", "pad")
SELECTORS = ("uniform", "recent", "priority")


class PassKeywords(TypedDict, total=False):
    """The options that say which episodes and fields to read; docs/replay.md describes them."""

    fields: Iterable[str] | None
    ids: bool
    context: int
    tags: str | Iterable[str] | None
    min_score: float | None
    max_score: float | None
    split: str | None
    valid_fraction: float | None


class SampleKeywords(PassKeywords, total=False):
    seed: int | None
    mode: str
    min_steps: int
    limited: bool
    select: str | Mapping[str, float] | None
    recent_half_life: float | None
    priority_exponent: float | None
    priority_anchor: str | None


@dataclasses.dataclass(frozen=True)
class SampleOptions:
    batch_size: int
    length: int
    seed: int
    mode: str = "stitch"
    fields: list[str] | None = None
    min_steps: int = 1
    limited: bool = True
    ids: bool = False
    context: int = 0
    # The weights of the selectors that have any. None stands for uniform alone.
    select: dict[str, float] | None = None
    recent_half_life: float | None = None
    priority_exponent: float = 1.0
    priority_anchor: str = "first"
    tags: tuple[str, ...] = ()
    min_score: float | None = None
    max_score: float | None = None
    split: str | None = None
    valid_fraction: float = 0.1

    def to_request(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if value != _DEFAULTS[key]}


_DEFAULTS = {field.name: field.default for field in dataclasses.fields(SampleOptions)}


def sample_options(batch_size: Any, length: Any, **given: Any) -> SampleOptions:
    """Checked options, with a fresh seed if none is given. None stands for a default."""
    checked: dict[str, Any] = {}
    for key, value in given.items():
        if key not in _CHECKS:
            near = difflib.get_close_matches(key, _CHECKS, 1)
            hint = f"; did you mean {near[0]}?" if near else ""
            hint = "; only a stream takes it" if key in _STREAM_ONLY else hint
            raise InvalidInput(f"{brief(key)} is not an option of a sample{hint}")
        if value is not None:
            checked[key] = _CHECKS[key](value, key)
    if "seed" not in checked:
        checked["seed"] = secrets.randbits(53)
    options = SampleOptions(
        check_count(batch_size, "batch_size", 1), check_count(length, "length", 1), **checked
    )
    # An option that would be ignored is a mistake that nothing else would show.
    for key in checked.keys() & _SELECTOR_OF.keys():
        if _SELECTOR_OF[key] not in _named(given.get("select")):
            raise InvalidInput(f"{key} has no effect unless select names {_SELECTOR_OF[key]!r}")
    if "valid_fraction" in checked and not options.split:
        raise InvalidInput("valid_fraction has no effect without split='train' or 'valid'")
    low, high = options.min_score, options.max_score
    if low is not None and high is not None and low > high:
        raise InvalidInput(f"min_score {low} is above max_score {high}, so no episode can match")
    if not options.select or "priority" not in options.select:
        options = _without(options, checked, "priority_exponent", "priority_anchor")
    if not options.select or "recent" not in options.select:
        options = _without(options, checked, "recent_half_life")
    return options


def check_index(index: Any) -> int:
    return check_count(index, "index", 0, 2**62)


def check_number(value: Any, what: str, low: float, high: float) -> float:
    if not (is_number(value) and low <= value <= high):
        raise InvalidInput(f"{what} must be a number from {low:g} to {high:g}, got {brief(value)}")
    return float(value)


def check_weights(weights: Iterable[Any], what: str) -> list[float]:
    checked = [check_number(weight, f"a weight in {what}", 0, 1e18) for weight in weights]
    if not sum(checked):
        raise InvalidInput(f"{what} needs a weight above zero")
    return checked


def _named(select: Any) -> Iterable[str]:
    return [select] if isinstance(select, str) else select or ()


def _without(options: SampleOptions, given: dict[str, Any], *keys: str) -> SampleOptions:
    """A selector whose weight is zero is left out, and so are its settings."""
    unused: dict[str, Any] = {key: _DEFAULTS[key] for key in keys if key in given}
    return dataclasses.replace(options, **unused) if unused else options


def _select(value: Any, what: str) -> dict[str, float] | None:
    given = {value: 1.0} if isinstance(value, str) else value
    if not isinstance(given, Mapping) or not set(given) <= set(SELECTORS):
        raise InvalidInput(
            f"select must be one of {SELECTORS}, or a dict of their weights, got {brief(value)}"
        )
    weights = check_weights((given.get(name, 0) for name in SELECTORS), what)
    used = {name: weight for name, weight in zip(SELECTORS, weights, strict=True) if weight}
    return None if list(used) == ["uniform"] else used


def _tags(value: Any, what: str) -> tuple[str, ...]:
    if isinstance(value, Mapping):
        raise InvalidInput(f"tags must be strings such as 'demo' or 'task=walk': {brief(value)}")
    return tuple(check_tags(value))


def _one_of(*choices: str) -> Callable[[Any, str], str]:
    def check(value: Any, what: str) -> str:
        if not isinstance(value, str) or value not in choices:
            raise InvalidInput(f"{what} must be one of {choices}, got {brief(value)}")
        return value

    return check


def _between(low: float, high: float) -> Callable[[Any, str], float]:
    return lambda value, what: check_number(value, what, low, high)


def _score(value: Any, what: str) -> float | None:
    if is_number(value) and value == (-math.inf if what == "min_score" else math.inf):
        return None
    return check_number(value, what, -1e300, 1e300)


_CHECKS: dict[str, Callable[[Any, str], Any]] = {
    "seed": lambda value, what: check_count(value, what, 0, 2**64 - 1),
    "mode": _one_of(*MODES),
    "fields": lambda value, _: check_field_list(value),
    "min_steps": check_count,
    "limited": lambda value, _: bool(value),
    "ids": lambda value, _: bool(value),
    "context": check_count,
    "select": _select,
    "recent_half_life": _between(1, 1e15),
    # Past this, a float32 priority's power could overflow a float64 sum.
    "priority_exponent": _between(0, 4),
    "priority_anchor": _one_of("first", "any"),
    "tags": _tags,
    "min_score": _score,
    "max_score": _score,
    "split": _one_of("train", "valid"),
    "valid_fraction": _between(0, 1),
}
_SELECTOR_OF = {
    "recent_half_life": "recent",
    "priority_exponent": "priority",
    "priority_anchor": "priority",
}
_STREAM_ONLY = ("online", "prefetch", "cache_bytes")
