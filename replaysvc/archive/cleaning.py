"""Deletes from the bucket what the index no longer needs."""

from collections.abc import Iterable

from .bucket import Bucket
from .layout import DATASETS, SEGMENT_TOP, is_segment, parse_key


async def list_uploads(bucket: Bucket) -> dict[str, dict[str, int]]:
    """For the key of each file or segment in the bucket, its objects and their sizes."""
    uploads: dict[str, dict[str, int]] = {}
    for key, size in (await bucket.sizes(DATASETS)).items():
        if (upload := parse_key(key)) and ".." not in key.split("/"):
            uploads.setdefault(upload.key, {})[key] = size
    return uploads


class Cleaner:
    """A successor starts from the last index that this server wrote, and adds only keys of a later
    epoch. So whatever that index lacks, from this epoch or before, is safe to delete for ever.
    """

    def __init__(self, bucket: Bucket, epoch: int, keep_all: bool) -> None:
        self._bucket = bucket
        self._epoch = epoch
        self._keep_all = keep_all
        # The keys that may be in the bucket, and that may be deleted once nothing needs them.
        self._keys: set[str] = set()

    def note(self, keys: Iterable[str]) -> None:
        for upload in filter(None, map(parse_key, keys)):
            if upload.epoch <= self._epoch and not (self._keep_all and is_segment(upload.key)):
                self._keys.add(upload.key)

    async def delete_all_but(self, needed: set[str]) -> None:
        """`needed` must cover an index that is known to be in the bucket, and every later one."""
        unneeded = sorted(self._keys - needed)
        files = [key for key in unneeded if not is_segment(key)]
        segments = [key for key in unneeded if is_segment(key)]
        await self._bucket.delete([*files, *(f"{key}/{SEGMENT_TOP}" for key in segments)])
        self._keys.difference_update(files)
        for key in segments:
            await self._bucket.delete(list(await self._bucket.sizes(key)))
            self._keys.remove(key)
