"""An archive at work beside a store, on a thread that nothing in the store waits for."""

import asyncio
import contextlib
import logging
import math
import threading
import time
from pathlib import Path

from replaysvc.archive.bucket import Bucket
from replaysvc.archive.ownership import Disk, Ownership, join
from replaysvc.archive.pending import Backlog, Pending
from replaysvc.archive.restore import SKIPPED, Restore
from replaysvc.archive.transfer import race
from replaysvc.archive.uploader import Uploader
from replaysvc.engine.limits import Limits
from replaysvc.engine.store import OpenStore, open_store
from replaysvc.storage.files import storage_error
from replaysvc.storage.manifest import Manifest
from replaysvc_core.errors import ReplayError

log = logging.getLogger("replaysvc")

_TICK_SECONDS = 0.25
_GLANCE_SECONDS = 0.02
_PROBLEM_SECONDS = 2.0
# How long a disk that has used this archive waits to hear that it is not behind, before it serves.
_CHECK_SECONDS = 3.0
# The part of a stop that is kept for the last write of the index.
_RELEASE_SECONDS = 0.5


class Archiver:
    """Restores a store from its bucket if need be, and then keeps the bucket up to date."""

    def __init__(self, bucket: Bucket, keep: str | None = None) -> None:
        """`keep` is "live" or "all"; None leaves the archive as it is set."""
        self._bucket = bucket
        self._keep = keep
        self._thread: threading.Thread | None = None
        self._backlog: Backlog | None = None
        self._pending: Pending | None = None
        self._uploader: Uploader | None = None
        self._started_at = time.monotonic()
        # Set once the store may open, or `_error` says why not.
        self._prepared = threading.Event()
        self._error: BaseException | None = None
        # Once it is set, the store is sealed, and uploads must end by then.
        self._deadline = math.inf

    def open_store(self, directory: Path, limits: Limits) -> OpenStore:
        """Restores it first, if it is empty. Pass `close` to the store's own as `then`."""
        try:
            store = open_store(directory, limits, self._prepare, self._rescue, serving=True)
        except BaseException:
            self._stop(time.monotonic() + _RELEASE_SECONDS)
            raise
        self._pending = Pending(store)
        store.archive_figures = self.figures
        return store

    def close(self, deadline: float) -> None:
        """Upload what can be by this monotonic time."""
        self._stop(deadline)
        figures = self.figures()
        if self._error:
            log.warning("the archive %s lacks the last changes: %s", self._bucket.url, self._error)
        elif figures["pending"] or figures["backlog_bytes"]:
            log.warning(
                "the archive %s lacks the last changes, which stay on this disk: start again to "
                "upload them, and give a stop more time with --archive-stop-seconds",
                self._bucket.url,
            )
        else:
            log.info("the archive %s has everything", self._bucket.url)

    def figures(self) -> dict[str, float]:
        bucket, uploader, backlog = self._bucket, self._uploader, self._backlog
        assert backlog is not None
        try:
            pending = self._count_pending()
        except OSError:
            pending = 1  # The uploader meets the same error, and logs it.
        lag = time.monotonic() - (uploader.complete_at if uploader else self._started_at)
        return {
            "up": bool(uploader and not (uploader.problems or bucket.failing or self._error)),
            "fenced": self._error is not None,
            "pending": pending,
            "lag_seconds": lag if pending else 0,
            "uploaded_bytes_total": bucket.uploaded_bytes,
            "failures_total": bucket.failures + (uploader.failures if uploader else 0),
            "backlog_bytes": backlog.nbytes,
            "skipped_segments_total": backlog.skipped,
        }

    def _count_pending(self) -> int:
        """How many datasets and snapshots have changes that the archive lacks."""
        pending, uploader = self._pending, self._uploader
        assert pending is not None
        # Before the manifests are looked at, so that a checkpoint in between hides nothing.
        behind = {name for name, one in pending.subjects().items() if one.unsealed_since}
        subjects = pending.subjects()
        if uploader is None:
            return max(1, len(subjects))
        behind |= {name for name, one in subjects.items() if not uploader.is_current(name, one)}
        return len(behind | set(filter(pending.is_deleted, uploader.records)))

    def _prepare(self, directory: Path) -> None:
        disk = Disk(directory)
        marker = disk.marker.read()
        self._backlog = Backlog(disk.backlog)
        self._backlog.enabled = (self._keep or (marker and marker.keep)) == "all"
        # An outage must not keep a store from serving. Any other disk has to see the archive
        # first: it may need restoring, or the URL or the credentials may be wrong.
        known = marker is not None and marker.is_at(self._bucket.url) and disk.has_datasets()
        self._bucket.retries_forever = known
        self._thread = threading.Thread(
            target=lambda: asyncio.run(self._run(disk)), name="replaysvc-archive", daemon=True
        )
        self._thread.start()
        give_up_at = time.monotonic() + (_CHECK_SECONDS if known else math.inf)
        # In short waits: a signal that lands on another thread would not end a long one.
        while not self._prepared.wait(_GLANCE_SECONDS):
            if time.monotonic() > give_up_at:
                log.warning("serving before the archive %s has answered", self._bucket.url)
                self._prepared.set()
        if self._error:
            raise self._error

    def _rescue(self, manifest: Manifest, segment: Path) -> bool:
        return bool(self._backlog and not self._error and self._backlog.rescue(manifest, segment))

    def _stop(self, deadline: float) -> None:
        self._deadline = deadline
        if self._thread:
            self._thread.join(max(0.0, deadline - time.monotonic()))

    async def _run(self, disk: Disk) -> None:
        try:
            await self._until(asyncio.create_task(self._work(disk)), _RELEASE_SECONDS)
            if self._uploader:
                await self._until(asyncio.create_task(self._uploader.release()), _GLANCE_SECONDS)
        except Exception as error:
            serving = self._prepared.is_set()
            self._error = storage_error(error, "archive") if isinstance(error, OSError) else error
            if serving:
                expected = isinstance(self._error, ReplayError)
                log.error("this server archives no more: %s", self._error, exc_info=not expected)
        finally:
            self._prepared.set()

    async def _until(self, task: asyncio.Task[None], margin: float) -> None:
        """Wait for a task, and cancel it this long before the deadline."""
        while not task.done() and (left := self._deadline - margin - time.monotonic()) > 0:
            await asyncio.wait([task], timeout=min(left, _TICK_SECONDS))
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task

    async def _work(self, disk: Disk) -> None:
        known = self._bucket.retries_forever
        ownership = await join(self._bucket, disk, self._keep, may_restore=not known)
        self._bucket.retries_forever = True
        await race(self._upload(disk, ownership), ownership.listen(), self._watch_serials())

    async def _upload(self, disk: Disk, ownership: Ownership) -> None:
        assert self._backlog is not None
        if ownership.marker is disk.staged:
            try:
                await Restore(self._bucket, ownership, disk.staged.datasets).run()
                disk.adopt_staged()
            except OSError as error:
                raise storage_error(error, f"restore {self._bucket.url}") from None
            ownership.marker = disk.marker
        self._backlog.enabled = ownership.index.keep == "all"
        log.info("archiving to %s, keeping %s episodes", self._bucket.url, ownership.index.keep)
        self._prepared.set()
        while self._pending is None:
            await asyncio.sleep(_GLANCE_SECONDS)
        uploader = Uploader(self._bucket, ownership, self._pending, self._backlog)
        await uploader.load()
        self._uploader = uploader
        while True:
            last = self._deadline < math.inf
            await uploader.run_round(last=last)
            if last:
                return
            next_at = time.monotonic() + (_PROBLEM_SECONDS if uploader.problems else _TICK_SECONDS)
            while time.monotonic() < next_at and self._deadline == math.inf:
                await asyncio.sleep(_TICK_SECONDS / 2)

    async def _watch_serials(self) -> None:
        """Writers are never held up, so the bound that a restore relies on can only be watched."""
        reported: set[str] = set()
        while True:
            await asyncio.sleep(_PROBLEM_SECONDS)
            records = self._uploader.records if self._uploader else {}
            ahead = self._pending.ahead_by(records, SKIPPED) if self._pending else set()
            for name in ahead - reported:
                log.error(
                    "dataset %r is over %d episodes ahead of the archive: if this disk is lost "
                    "now, restart the learners too, or their step ids will name other rows",
                    name,
                    SKIPPED,
                )
            reported = ahead
