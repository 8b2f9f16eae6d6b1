"""The most recently erased episodes, so that a late retry does not bring one back."""

import collections
import hashlib
import itertools

import numpy as np
from crc32c import crc32c

REMEMBERED = 100_000


class Tombstones:
    """For each erased id, kept as a 64-bit hash, the number of rows that it was given."""

    def __init__(self) -> None:
        self._rows: collections.OrderedDict[int, int] = collections.OrderedDict()

    def add(self, episode: str, rows: int) -> None:
        self._rows[_hash(episode)] = rows
        if len(self._rows) > REMEMBERED:
            self._rows.popitem(last=False)

    def get(self, episode: str) -> int | None:
        return self._rows.get(_hash(episode))

    def to_bytes(self) -> bytes:
        pairs = itertools.chain.from_iterable(self._rows.items())
        data = np.fromiter(pairs, "<u8", 2 * len(self._rows)).tobytes()
        return data + crc32c(data).to_bytes(4, "little")

    def load(self, data: bytes) -> bool:
        """Says whether the bytes were sound."""
        if len(data) % 16 != 4 or crc32c(data[:-4]).to_bytes(4, "little") != data[-4:]:
            return False
        pairs = np.frombuffer(data[:-4], "<u8")
        self._rows.update(zip(pairs[0::2].tolist(), pairs[1::2].tolist(), strict=True))
        return True


def _hash(episode: str) -> int:
    return int.from_bytes(hashlib.blake2b(episode.encode(), digest_size=8).digest(), "little")
