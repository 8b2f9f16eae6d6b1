"""Which episodes a sample may use: by tag, score and split."""

import contextlib
import hashlib
import json
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from replaysvc_client._arrays import Array
from replaysvc_client._checks import MAX_TAG_LENGTH, Tags
from replaysvc_client._options import SampleOptions

from .episodes import Episodes, maybe_changed
from .ranges import grown


class Filter(NamedTuple):
    tags: tuple[str, ...]
    min_score: float | None
    max_score: float | None
    split: str | None
    valid_fraction: float

    def __str__(self) -> str:
        given = {key: value for key, value in self._asdict().items() if value not in (None, ())}
        if not self.split:
            del given["valid_fraction"]
        return ", ".join(f"{key}={value!r}" for key, value in given.items())


def filter_of(options: SampleOptions) -> Filter | None:
    found = Filter(
        options.tags, options.min_score, options.max_score, options.split, options.valid_fraction
    )
    return None if found[:4] == ((), None, None, None) else found


def tag_test(tag: str) -> Callable[[Tags | None], bool]:
    """Takes `key=value` apart once, so that an episode costs a look-up and no formatting."""
    pairs = []
    for at in (at for at, letter in enumerate(tag[: MAX_TAG_LENGTH + 1]) if letter == "="):
        text = tag[at + 1 :]
        pairs.append((tag[:at], text, _spelt_as(text)))

    def test(tags: Tags | None) -> bool:
        if not tags or tag in tags:
            return bool(tags)
        if isinstance(tags, dict):
            for key, text, number in pairs:
                value = tags.get(key)
                if value == text or (value == number and type(value) is type(number)):
                    return True
        return False

    return test


def _spelt_as(text: str) -> object:
    """The number or boolean that JSON writes as `text`, or else `text`."""
    for kind in (int, float, "true".__eq__):
        with contextlib.suppress(ValueError):
            if json.dumps(value := kind(text)) == text:
                return value
    return text


def is_valid(episode: str, fraction: float) -> bool:
    """Users' splits depend on this hash, so it can never change."""
    digest = hashlib.blake2b(episode.encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") < fraction * 2**64


class Matches:
    """For each slot, whether its episode passes. Only those that have grown are looked at again."""

    def __init__(self, wanted: Filter) -> None:
        self._filter = wanted
        self._layout = self._seen = -1
        self._stop = np.zeros(0, np.int64)
        self._mask = np.zeros(0, bool)

    def refresh(self, episodes: Episodes) -> Array:
        if self._layout != episodes.layout:
            self._layout, self._seen = episodes.layout, -1
            self._stop[:] = 0
        if self._seen != episodes.changes:
            self._stop = grown(self._stop, len(episodes.stop))
            self._mask = grown(self._mask, len(episodes.stop))
            slots = maybe_changed(episodes, self._seen)
            slots = slots[self._stop[slots] != episodes.stop[slots]]
            self._mask[slots] = False
            self._mask[self._passing(episodes, slots)] = True
            self._stop[slots], self._seen = episodes.stop[slots], episodes.changes
        return self._mask

    def _passing(self, episodes: Episodes, slots: Array) -> list[int]:
        tags, low, high, split, fraction = self._filter
        if low is not None:
            slots = slots[episodes.score[slots] >= low]
        if high is not None:
            slots = slots[episodes.score[slots] <= high]
        kept: list[int] = slots.tolist()
        for has_tag in map(tag_test, tags):
            kept = [slot for slot in kept if has_tag(episodes.tags[slot])]
        if split:
            kept = [s for s in kept if is_valid(episodes.ids[s], fraction) == (split == "valid")]
        return kept
