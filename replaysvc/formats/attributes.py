"""A source's single values: instructions become text, and others tags or the dataset's `about`."""

import contextlib
import json
from typing import Any

import numpy as np

from replaysvc.formats.columns import Column, Table, filled
from replaysvc.formats.job import Job
from replaysvc_core.strings import TEXT
from replaysvc_core.tags import MAX_TAG_LENGTH, MAX_TAGS

# By preference.
INSTRUCTIONS = (
    *("task", "language_instruction", "natural_language_instruction", "instruction"),
    *("lang", "language", "task_description"),
)
# Of the 1 MiB that `about` takes.
_ABOUT_BYTES = 900_000


def plain_value(value: Any) -> Any:
    """Text as `str`, and a single number as Python's."""
    if isinstance(value, (np.ndarray, np.generic)) and not np.ndim(value):
        value = value.item()
    if isinstance(value, bytes):
        with contextlib.suppress(UnicodeDecodeError):
            return value.decode()
    return value


def instruction_in(values: dict[str, Any]) -> str | None:
    """Under one of its names, directly or in a value that is JSON, such as RoboCasa's `ep_meta`."""
    scopes = [values]
    for text in (v for v in values.values() if isinstance(v, str) and v.startswith("{")):
        with contextlib.suppress(ValueError):
            scopes.append(json.loads(text))
    for value in (scope.get(name) for name in INSTRUCTIONS for scope in scopes):
        if isinstance(value, list) and all(isinstance(part, str) for part in value):
            value = "".join(value)
        if isinstance(value, str) and value:
            return value
    return None


def sorted_out(values: dict[str, Any], rows: int, job: Job) -> tuple[dict[str, Any], Table]:
    """An episode's values as tags, and as columns those that a tag cannot hold."""
    tags: dict[str, Any] = {}
    columns: Table = {}
    for name, value in values.items():
        is_short = isinstance(value, str) and len(value) <= MAX_TAG_LENGTH
        is_number = isinstance(value, (int, float)) and np.isfinite(value)
        # An episode needs room for a few other tags.
        if (is_short or is_number) and len(tags) < MAX_TAGS // 2 and name != "source":
            tags[name] = value
        elif isinstance(value, str) or np.asarray(value).dtype.kind in "biuf":
            columns[name] = repeated(value, rows)
        else:
            job.note(f"the episodes' {name!r} is neither numbers nor text, so it was left out")
    return tags, columns


def repeated(value: Any, rows: int) -> Column:
    array = np.asarray(value, object if isinstance(value, str) else None)
    like = Column(TEXT if isinstance(value, str) else array.dtype, array.shape, 0, np.arange)
    return filled(like, rows, array)


def keep_in_about(job: Job, key: str, name: str, value: Any) -> None:
    """As `about[key][name]`, if JSON can hold it and there is room."""
    try:
        text = json.dumps(value, allow_nan=False, default=lambda array: array.tolist())
    except (TypeError, ValueError, AttributeError):
        text = ""
    if text and job.about_bytes + len(text) <= _ABOUT_BYTES:
        job.about_bytes += len(text) + len(name) + 8
        job.about.setdefault(key, {})[name] = json.loads(text)
    else:
        job.note(f"the dataset's about cannot hold the source's {name!r}, so that was left out")
