"""Which episodes a sample may use: by tag, score and split."""

import hashlib
import json
from typing import NamedTuple

import numpy as np

from replaysvc_client._arrays import Array
from replaysvc_client._checks import Tags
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


def has_tag(tags: Tags | None, tag: str) -> bool:
    """A dict of tags has each of its keys, and each `key=value`."""
    if isinstance(tags, dict) and tag not in tags:
        return any(
            tag == f"{key}={value if isinstance(value, str) else json.dumps(value)}"
            for key, value in tags.items()
        )
    return tags is not None and tag in tags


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
        for tag in tags:
            kept = [slot for slot in kept if has_tag(episodes.tags[slot], tag)]
        if split:
            kept = [s for s in kept if is_valid(episodes.ids[s], fraction) == (split == "valid")]
        return kept
