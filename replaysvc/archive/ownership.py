"""One server at a time writes an archive: the one whose conditional write of the index came last.

Safety rests on that write alone, and on no clock. The knock only keeps a second server from
taking the archive, by mistake, from a first one that is well.
"""

import asyncio
import contextlib
import dataclasses
import logging
import os
import secrets
import socket
from collections.abc import Callable

from replaysvc_client.errors import StorageError, StoreLocked

from .bucket import Bucket
from .layout import DATASETS, INDEX, KNOCK, Index
from .marker import Marker, MarkerFile, place_of

log = logging.getLogger("replaysvc")

LISTEN_SECONDS = 1.0
ANSWER_SECONDS = 8.0


class Fenced(StorageError):
    """Another server has written the index."""


@dataclasses.dataclass(frozen=True)
class Found:
    index: Index
    # None if the index is not in the bucket yet.
    etag: str | None


async def find_index(bucket: Bucket) -> Found:
    if found := await bucket.read(INDEX):
        return Found(Index.from_bytes(found[0], bucket.url), found[1])
    if await bucket.sizes(DATASETS):
        raise StorageError(
            f"{bucket.url} has objects under {DATASETS}/ but no {INDEX}: choose an empty prefix"
        )
    return Found(Index(secrets.token_hex(16)), None)


async def ask_owner(bucket: Bucket, found: Found) -> None:
    """Raises StoreLocked if the index's owner is alive, and Fenced if it stops meanwhile."""
    owner = found.index.owner
    if not owner:
        return
    log.info("waiting %.0f s to see whether %s still writes %s", ANSWER_SECONDS, owner, bucket.url)
    knock = secrets.token_hex(8).encode()
    await bucket.write(KNOCK, len(knock), lambda: [knock])
    for _ in range(round(2 * ANSWER_SECONDS / LISTEN_SECONDS)):
        await asyncio.sleep(LISTEN_SECONDS / 2)
        now = await find_index(bucket)
        if now.etag == found.etag:
            continue
        if not now.index.owner:
            raise Fenced(f"{owner} has stopped")
        raise StoreLocked(
            f"the archive {bucket.url} is being written by {now.index.owner}: stop that server, "
            "or give this one a prefix of its own"
        )
    log.warning("%s does not answer: taking over the archive", owner)


class Ownership:
    def __init__(self, bucket: Bucket, marker: MarkerFile, found: Found) -> None:
        self._bucket = bucket
        self.marker = marker
        # The last index known to be in the bucket.
        self.index, self._etag = found.index, found.etag
        # Stamps of the writes since then whose fate is unknown, newest first.
        self._unsure: list[str] = []
        self._knock: tuple[bytes, str] | None = None
        # Held from making an index until it is in the bucket.
        self._turn = asyncio.Lock()

    async def claim(self, index: Index) -> None:
        """Take the archive. From here on, the last owner's writes of the index fail."""
        await self._check_conditions()
        self._knock = await self._bucket.read(KNOCK)
        if (marker := self.marker.read()) and marker.archive == index.id:
            # The last process's last write may still be on its way.
            self._unsure = marker.stamps
        owner = f"process {os.getpid()} on host {socket.gethostname()}"
        async with self._turn:
            claimed = dataclasses.replace(index, epoch=index.epoch + 1, owner=owner)
            await self._write(claimed, claiming=True)

    async def commit(self, change: Callable[[Index], Index]) -> None:
        async with self._turn:
            await self._write(change(self.index), claiming=False)

    async def listen(self) -> None:
        """Show each server that knocks that this one is alive. Raises Fenced if that came too late.

        These requests also reveal an outage while there is nothing to upload.
        """
        while True:
            await asyncio.sleep(LISTEN_SECONDS)
            knock = await self._bucket.read(KNOCK)
            if knock != self._knock:
                # A server that cannot write its disk gives no answer, and so can be replaced.
                with contextlib.suppress(OSError):
                    await self.commit(lambda index: index)
                    self._knock = knock

    async def _write(self, index: Index, *, claiming: bool) -> None:
        bucket, last = self._bucket, self.index
        index = dataclasses.replace(index, stamp=secrets.token_hex(8))
        stamps = [index.stamp, last.stamp, *self._unsure]
        marker = Marker(index.id, place_of(bucket.url), index.keep, stamps)
        self.marker.write(marker, create=claiming)
        self._unsure = [index.stamp, *self._unsure]
        # An earlier process's write may have changed what a claim was made from.
        own = {last.stamp, index.stamp} if claiming else set(stamps)
        while (etag := await bucket.swap(INDEX, index.to_bytes(), self._etag)) is None:
            found = await bucket.read(INDEX, required=True)
            assert found is not None
            theirs = Index.from_bytes(found[0], bucket.url)
            if theirs.stamp not in own:
                raise Fenced(f"{theirs.owner or 'another server'} has taken over {bucket.url}")
            # Only the reply to a write of ours was lost, or the bucket was busy.
            self._etag = found[1]
            await asyncio.sleep(0.05)
        self.index, self._etag, self._unsure = index, etag, []

    async def _check_conditions(self) -> None:
        """Some S3 servers accept a conditional write and ignore the condition."""
        key, content = f"probe-{secrets.token_hex(8)}", b"probe"
        await self._bucket.write(key, len(content), lambda: [content])
        ignored = [await self._bucket.swap(key, content, etag) for etag in (None, f'"{0:032}"')]
        await self._bucket.delete([key])
        if any(ignored):
            raise StorageError(
                f"{self._bucket.url} ignores If-Match or If-None-Match on writes, so nothing "
                "would keep two servers from ruining the archive: use a bucket that honours them"
            )
