"""Settings by dotted key, checked against `Config` and laid over it. Imports no torch."""

import dataclasses
import difflib
import functools
import math
import re
from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Any, Literal, TypeVar, get_args, get_origin

from replaysvc_client import InvalidInput
from replaysvc_dreamer._config.migration import RETIRED_PRESETS, upgraded
from replaysvc_dreamer._config.presets import PRESETS
from replaysvc_dreamer._config.schema import Config

Settings = dict[str, Any]
_Section = TypeVar("_Section")

_NUMBER = re.compile(r"[+-]?(\d+(_\d+)*\.?\d*|\.\d+)([eE][+-]?\d{1,3})?", re.ASCII)
_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NOTHING = ("", "~", "null")
_LIMITS = ("updates", "steps", "seconds")
# Someone else's dataset may have no chains, and is not written to unless that is asked for.
_WITHOUT_A_TASK = {"replay.mode": "stitch", "replay.latents": False, "replay.online": False}
# What a checkpoint's weights, optimiser state and data depend on.
_FIXED = re.compile(r"task|preset|seed|(model|env)\.(?!record$).*|.*_optimizer\.name")


@functools.cache
def keys() -> dict[str, dataclasses.Field[Any]]:
    """Every setting's field, by dotted key."""
    found: dict[str, dataclasses.Field[Any]] = {}
    for field in dataclasses.fields(Config):
        if dataclasses.is_dataclass(field.type):
            found |= {f"{field.name}.{part.name}": part for part in dataclasses.fields(field.type)}
        else:
            found[field.name] = field
    return found


def is_section(key: str) -> bool:
    return any(known.startswith(f"{key}.") for known in keys())


def require_known(key: str) -> None:
    """Raise `InvalidInput`, with the nearest match, unless `key` is a setting."""
    if key in keys():
        return
    if is_section(key):
        example = next(known for known in keys() if known.startswith(f"{key}."))
        raise InvalidInput(f"{key} is a section: give settings inside it, such as {example}")
    sections = {known.partition(".")[0] for known in keys()}
    nearest = max([*keys(), *sorted(sections)], key=lambda known: _likeness(key, known))
    raise InvalidInput(f"unknown setting {key!r}: the nearest is {nearest!r}")


def parse(key: str, text: str) -> Any:
    """The value that `text` spells. The setting's type decides, so `1e6` can be an integer."""
    require_known(key)
    field, text = keys()[key], text.strip()
    kind: Any = field.type
    if kind is str:
        return "" if text in _NOTHING else text
    if kind is bool:
        if text.lower() in _TRUTH:
            return _TRUTH[text.lower()]
        expected = "true or false"
    elif get_origin(kind) is Literal:
        if text.lower() in (*get_args(kind), *(RETIRED_PRESETS if key == "preset" else ())):
            return text.lower()
        expected = f"one of {', '.join(get_args(kind))}"
    elif get_origin(kind) is dict:
        expected = "a mapping"
    elif type(None) in get_args(kind) and text in _NOTHING:
        return None
    else:
        low, high = field.metadata.get("low", 0), field.metadata.get("high", math.inf)
        if (value := number(text)) is not None and low <= value <= high:
            if value >= 2**63:
                raise InvalidInput(f"{key}: {text!r} is too large")
            if kind is float:
                return float(value)
            if value == int(value):
                return int(value)
        expected = "a number" if kind is float else "an integer"
        expected += f" of at least {low}" if high == math.inf else f" from {low} to {high}"
    raise InvalidInput(f"{key}: expected {expected}, got {text!r}")


def number(text: str) -> Decimal | None:
    return Decimal(text) if _NUMBER.fullmatch(text) else None


def flatten(config: Config) -> Settings:
    return {key: functools.reduce(getattr, key.split("."), config) for key in keys()}


def restore(saved: Mapping[str, Any]) -> Config:
    """The config that `flatten` gave, in this process or another."""
    for key in saved:
        require_known(key)
    return _apply(Config(), upgraded(saved, keys()))


def resolve(base: Config | None, preset: str, layers: Iterable[Settings]) -> Config:
    """Lay `layers` in turn over `base`, or else over the preset that they name, or `preset`."""
    merged = merge(layers)
    if base is None:
        base = PRESETS[merged.get("preset", preset)]
        if not merged.get("task", base.task):
            merged = _WITHOUT_A_TASK | merged
    return _apply(base, merged)


def merge(layers: Iterable[Settings]) -> Settings:
    """A layer that sets any limit on the run's length lifts the limits under it."""
    merged: Settings = {}
    for layer in layers:
        if layer.keys() & _LIMITS:
            merged |= {"updates": 0, "steps": 0, "seconds": 0.0}
        merged |= upgraded(layer, keys())
    return merged


def require_resumable(saved: Config, config: Config) -> None:
    before = flatten(saved)
    for key, value in flatten(config).items():
        if _FIXED.fullmatch(key) and value != before[key]:
            raise InvalidInput(
                f"the log folder holds a run with {key} = {before[key]!r}, which cannot become "
                f"{value!r}: use another --logdir"
            )


def _apply(section: _Section, settings: Mapping[str, Any], prefix: str = "") -> _Section:
    changes = {}
    for name, value in vars(section).items():
        if dataclasses.is_dataclass(value):
            changes[name] = _apply(value, settings, f"{prefix}{name}.")
        else:
            changes[name] = settings.get(prefix + name, value)
    return type(section)(**changes)


def _likeness(key: str, known: str) -> float:
    """The last part counts alone too, which finds a setting that was put in the wrong section."""
    pairs = ((key, known), (key.rpartition(".")[2], known.rpartition(".")[2]))
    return sum(difflib.SequenceMatcher(None, a.lower(), b).ratio() for a, b in pairs)
