"""How a view's options combine with those of a call, or of a view within it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from replaysvc_core.checks import brief
from replaysvc_core.errors import InvalidInput
from replaysvc_core.messages import Json
from replaysvc_core.options import BOUNDS, FilterKeywords, SelectKeywords, check_filters
from replaysvc_core.tags import TagFilter

FILTERS = FilterKeywords.__annotations__.keys()
LAW = SelectKeywords.__annotations__.keys()


def reusable(options: Mapping[str, Any]) -> Json:
    """Without those that are None, and with filters and iterators as values of their own."""
    given = {k: [*v] if isinstance(v, Iterator) else v for k, v in options.items() if v is not None}
    filters = {key: given.pop(key) for key in FILTERS if key in given}
    return given | check_filters(FilterKeywords, filters).keywords(FilterKeywords)


def narrowed(view: Json, options: Mapping[str, Any], keywords: type[Any]) -> Json:
    """Both filters apply. A later `select` or `fields` replaces the view's `reusable` own."""
    given = reusable(options)
    outer = {key: value for key, value in view.items() if key in keywords.__annotations__}
    if "select" in given:
        outer = {key: value for key, value in outer.items() if key not in LAW}
    both = outer | given
    for key in outer.keys() & given.keys() & FILTERS:
        old, new = outer[key], given[key]
        if key in ("tags", "where"):
            both[key] = TagFilter(dict.fromkeys(old + new))
        elif key == "episodes":
            both[key] = tuple(sorted({*old} & {*new}))
        elif key in dict(BOUNDS):
            both[key] = max(old, new)
        elif key in dict(BOUNDS).values():
            both[key] = min(old, new)
        if both[key] == () or (
            old != new and key in ("split", "valid_fraction", "running", "balance")
        ):
            raise InvalidInput(
                f"{key}={brief(new)} does not fit into a view that has {key}={brief(old)}"
            )
    if "split" in outer and "valid_fraction" in given.keys() - outer.keys():
        raise InvalidInput("valid_fraction cannot change within a view that has a split")
    return both
