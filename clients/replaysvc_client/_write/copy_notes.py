"""What earlier copies have sent to a dataset, by which a copy tells what its source has changed.

Whatever the source has not changed is not sent again, so the target's own changes to it stay.
The notes are kept in the target, as a set of weights.
"""

import contextlib
import hashlib
import json
from collections.abc import Iterable

import numpy as np
from crc32c import crc32c

from replaysvc_core.arrays import Array, raw_bytes
from replaysvc_core.errors import TooLarge
from replaysvc_core.requests import Channel, GetWeights, PutWeights
from replaysvc_core.tags import Tags, without_tags

_NAME = "replaysvc-copies"
# The digest of a value that was never sent, or of a tag that was taken off.
_UNKNOWN = 0


class CopyNotes:
    """For each value that was sent: hashes of its place and of its episode's id, and a digest."""

    def __init__(self, target: Channel) -> None:
        self._target = target
        found = target.send(GetWeights(_NAME, 0))
        # A row for each of the three, sorted by the first.
        self._old = found[1]["notes"] if found else np.zeros((3, 0), np.int64)
        self._new: list[Array] = []

    def changed_rows(self, id: str, field: str, rows: Array, values: Array) -> Array:
        """Note a field's values in these rows, and say which were not the last ones sent."""
        cells = np.ascontiguousarray(values).reshape(len(rows), -1) if len(rows) else ()
        digests = np.fromiter((1 + crc32c(raw_bytes(cell)) for cell in cells), np.int64, len(rows))
        return self._changed(id, _hash(id, field) + rows, digests)

    def was_sent(self, id: str, field: str, rows: Array) -> Array:
        return np.asarray(self._digests(_hash(id, field) + rows) != _UNKNOWN)

    def changed_tags(self, id: str, source: Tags, target: Tags) -> tuple[Tags, list[str]]:
        """Note an episode's tags. Returns those to add to its copy, and the keys to take off."""
        values = source if isinstance(source, dict) else dict.fromkeys(source, True)
        keys = list(dict.fromkeys([*source, *target]))
        places = np.array([_hash(id, "sample/tag", key) for key in keys], np.int64)
        digests = [1 + _hash(values[key]) if key in values else _UNKNOWN for key in keys]
        changed = self._changed(id, places, np.array(digests, np.int64))
        news = [key for key, is_new in zip(keys, changed, strict=True) if is_new]
        return without_tags(source, set(keys) - set(news)), [k for k in news if k not in values]

    def save(self, held: Iterable[str]) -> None:
        """Keep the notes on these episodes, once all that was noted has been stored."""
        if self._new:
            notes = np.concatenate([*self._new[::-1], self._old], axis=1)
            notes = notes[:, np.unique(notes[0], return_index=True)[1]]
            notes = notes[:, np.isin(notes[1], [_hash(id) for id in held])]
            # Without notes, the next copy sends every value that its source has.
            with contextlib.suppress(TooLarge):
                self._target.send(PutWeights(_NAME, {"notes": notes}))

    def _changed(self, id: str, places: Array, digests: Array) -> Array:
        changed: Array = self._digests(places) != digests
        if changed.any():
            self._new.append(np.stack([places, 0 * places + _hash(id), digests])[:, changed])
        return changed

    def _digests(self, places: Array) -> Array:
        if not self._old.size:
            return np.full(len(places), _UNKNOWN)
        at = self._old[0].searchsorted(places).clip(max=self._old.shape[1] - 1)
        return np.where(self._old[0, at] == places, self._old[2, at], _UNKNOWN)


def _hash(*parts: object) -> int:
    """Of 62 bits, which leaves room to add a row's number."""
    digest = hashlib.blake2b(json.dumps(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 2
