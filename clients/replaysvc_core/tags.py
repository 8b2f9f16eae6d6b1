"""An episode's tags: what they may hold, how more are added, and what a filter matches."""

from __future__ import annotations

import functools
import hashlib
import json
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import numpy as np

from replaysvc_core.checks import UNPRINTABLE, brief, check_count
from replaysvc_core.errors import InvalidInput

Tags = list[str] | dict[str, Any]
# As callers give them.
GivenTags = str | Iterable[str] | Mapping[str, Any]

MAX_TAGS = 64
MAX_TAG_LENGTH = 256
_NUMBER = re.compile(r"-?(0|[1-9]\d*)(?P<float>(\.\d*)?([eE][-+]?\d+)?)", re.ASCII)
# Joins the alternatives of one condition. No tag can hold it.
_OR = "\n"
_MAX_ALTERNATIVES = 10_000
_OPERATOR = re.compile(r"!|[^=]*([<>]|[!\s=]=)")
_BOOLEANS = {"true": True, "True": True, "false": False, "False": False}


def check_tags(tags: Any, longest: int = MAX_TAG_LENGTH) -> Tags:
    """A list of strings, or a mapping from strings to strings, numbers or booleans."""
    checked: Tags
    if isinstance(tags, Mapping):
        checked = {key: _plain(value) for key, value in tags.items()}
        texts = [*checked, *(value for value in checked.values() if not _is_plain_number(value))]
    elif isinstance(tags, (set, frozenset)):
        checked = texts = sorted(tags, key=str)
    else:
        several = isinstance(tags, Iterable) and not isinstance(tags, (str, bytes))
        checked = texts = list(tags) if several else [tags]
    if len(checked) > MAX_TAGS:
        raise InvalidInput(f"tags: an episode takes at most {MAX_TAGS}, got {len(checked)}")
    for text in texts:
        if not isinstance(text, str) or len(text) > longest or UNPRINTABLE.search(text):
            raise InvalidInput(
                f"tags must be printable strings of at most {longest} characters, got {brief(text)}"
            )
    return checked


def merged_tags(old: Tags, more: Tags) -> Tags:
    """Both, with the later value of a key. Beside a dict, a list's tags are keys that are true."""
    if not (old and more):
        return old or more
    if isinstance(old, list) and isinstance(more, list):
        return check_tags(list(dict.fromkeys(old + more)))
    first, second = (t if isinstance(t, dict) else dict.fromkeys(t, True) for t in (old, more))
    return check_tags(first | second)


def without_tags(tags: Tags, keys: Collection[str]) -> Tags:
    if isinstance(tags, list):
        return [tag for tag in tags if tag not in keys]
    return {key: value for key, value in tags.items() if key not in keys}


class TagFilter(tuple[str, ...]):
    """A filter that has been checked, as the conditions that `tag_test` takes."""


def tag_filter(tags: Any) -> TagFilter:
    """From tags and "key=value" strings, or a dict of keys and a value or several for each."""
    if isinstance(tags, Mapping):
        tags = TagFilter(_any_of(key, value) for key, value in tags.items())
    if isinstance(tags, TagFilter):
        check_count(len(tags), "the number of tags in a filter", 0, MAX_TAGS)
        for condition in tags:
            check_count(condition.count(_OR) + 1, "the number of values", 1, _MAX_ALTERNATIVES)
        return tags
    checked = check_tags(tags, 2 * MAX_TAG_LENGTH + 1)
    for tag in filter(_OPERATOR.match, checked):
        raise InvalidInput(
            f"tags: {brief(tag)} compares or negates, which a filter cannot. Write 'key=value', or "
            "{'key': [values]} for any of several. A tag of just this text is found by "
            f"{{{brief(tag)}: True}}"
        )
    return TagFilter(checked)


def _any_of(key: Any, value: Any) -> str:
    value = value.tolist() if getattr(value, "ndim", 0) else value
    is_one = isinstance(value, (str, bytes, Mapping)) or not isinstance(value, Collection)
    values = [value] if is_one or hasattr(value, "ndim") else value
    check_count(len(values), f"the number of values of tag {brief(key)}", 1, _MAX_ALTERNATIVES)
    return _OR.join(sorted(spelt_tags(check_tags({key: one}))[0] for one in values))


def spelt_tags(tags: Tags) -> list[str]:
    """Each as the filter that finds it."""
    if isinstance(tags, list):
        return tags
    return [f"{k}={v if isinstance(v, str) else json.dumps(v)}" for k, v in tags.items()]


def tag_group(tags: Tags | None, key: str) -> int:
    """A number for the value of a tag, however that is spelt. 0 stands for none."""
    if isinstance(tags, dict):
        return _group_of(tags[key]) if key in tags else 0
    for tag in tags or ():
        if tag == key or tag.startswith(f"{key}="):
            return _group_of(tag == key or tag[len(key) + 1 :])
    return 0


@functools.lru_cache(1 << 14, typed=True)
def _group_of(value: object) -> int:
    if isinstance(value, str) and str(meant := _meaning(value)).lower() == value.lower():
        value = meant
    value = int(value) if isinstance(value, float) and value.is_integer() else value
    return int.from_bytes(hashlib.blake2b(repr(value).encode(), digest_size=7).digest(), "big") + 1


def tag_test(condition: str) -> Callable[[Tags | None], bool]:
    """Whether tags meet any of a condition's alternatives."""
    tests = [*map(_one_test, condition.split(_OR))]
    if len(tests) == 1:
        return tests[0]
    # Episodes mostly share their tags, so few need every alternative tried.
    known: dict[str, bool] = {}

    def test(tags: Tags | None) -> bool:
        if len(known) > _MAX_ALTERNATIVES:
            known.clear()
        if (text := repr(tags)) not in known:
            known[text] = any(one(tags) for one in tests)
        return known[text]

    return test


def _one_test(tag: str) -> Callable[[Tags | None], bool]:
    """Whether tags have this tag, or this `key=value`, however its number or boolean is spelt.

    A bare key stands for any value but false and 0. The filter is taken apart once, so that an
    episode costs a look-up and no formatting.
    """
    pairs = [
        (tag[:at], tag[at + 1 :], _meaning(tag[at + 1 :]))
        for at, letter in enumerate(tag[: MAX_TAG_LENGTH + 1])
        if letter == "="
    ]

    prefix = f"{tag}="

    def test(tags: Tags | None) -> bool:
        if not tags:
            return False
        if isinstance(tags, dict):
            if tag in tags:
                return _is_on(tags[tag])
        elif tag in tags:
            return True
        elif not pairs:
            return any(_is_on(held[len(prefix) :]) for held in tags if held.startswith(prefix))
        for key, text, wanted in pairs:
            if isinstance(tags, list):
                found = [
                    _meaning(held[len(key) + 1 :]) for held in tags if held.startswith(f"{key}=")
                ]
                if any(_same(value, wanted) for value in found) or (wanted is True and key in tags):
                    return True
            # A string is not taken for a number, since "1.10" and "1.1" may be two versions.
            elif key in tags and (
                tags[key] == text or _same(_BOOLEANS.get(tags[key], tags[key]), wanted)
            ):
                return True
        return False

    return test


def _meaning(text: str) -> object:
    """The number or the boolean that a text spells, or else the text."""
    if len(text) <= MAX_TAG_LENGTH and (number := _NUMBER.fullmatch(text)):
        return float(text) if number["float"] else int(text)
    return _BOOLEANS.get(text, text)


def _is_on(value: object) -> bool:
    return (_meaning(value) if isinstance(value, str) else value) != 0


def _same(one: object, other: object) -> bool:
    return one == other and isinstance(one, bool) == isinstance(other, bool)


def _plain(value: Any) -> Any:
    """A numpy or torch scalar as Python's, since that is how an environment reports success."""
    if isinstance(value, np.floating):
        # By its shortest digits, so that a float32 0.1 is found by the filter 0.1.
        return float(str(value))
    return value.item() if getattr(value, "shape", None) == () else value


def _is_plain_number(value: object) -> bool:
    return isinstance(value, (int, float)) and abs(value) < 1e300


def edited_tags(tags: Tags, add: list[str], remove: list[str]) -> Tags:
    """After changes that are spelt as filters are. A new `key=value` replaces that key's value.

    A list stays a list, and what is not named keeps its type and its digits.
    """
    gone = set(remove)
    if isinstance(tags, list) and (tags or not any("=" in tag for tag in add)):
        edited = [tag for tag in tags if tag not in gone]
        for tag in add:
            key, valued, _ = tag.partition("=")
            edited = [t for t in edited if t != tag and not (valued and t.split("=")[0] == key)]
            edited.append(tag)
        return check_tags(edited)
    pairs = zip(tags.items() if isinstance(tags, dict) else (), spelt_tags(tags), strict=True)
    kept = dict(pair for pair, text in pairs if text not in gone)
    for key, valued, text in (tag.partition("=") for tag in add):
        kept[key] = _meaning(text) if valued else True
    return check_tags(kept)
