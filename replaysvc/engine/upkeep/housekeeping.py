"""A dataset's upkeep: when to seal its rows, end idle episodes and delete files, and disk space."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from replaysvc.engine.upkeep.arrays import OutOfTime
from replaysvc.engine.upkeep.checkpoint import Checkpointer
from replaysvc.engine.upkeep.cleanup import Cleanup
from replaysvc.engine.upkeep.compaction import Effort
from replaysvc.engine.upkeep.guard import DamageGuard
from replaysvc.engine.upkeep.idle import IdleEpisodes
from replaysvc.engine.upkeep.recovery import Recovered
from replaysvc.engine.upkeep.revision import Fill
from replaysvc.engine.upkeep.schedule import Schedule, Urgency
from replaysvc.engine.write.commit import Committer
from replaysvc.engine.write.updates import Updater
from replaysvc.storage.files import Files
from replaysvc.storage.manifest import Manifest
from replaysvc.storage.space import Space
from replaysvc.storage.values import ValueFiles
from replaysvc_core.errors import ReplayError, StorageError, StorageFull

log = logging.getLogger("replaysvc")
_CLOSING_SECONDS = 1.0
_CLEANING_SECONDS = 1.0
_NEARLY_FULL = 0.75


class Upkeep:
    """Runs one dataset's checkpoints and sweeps, one at a time."""

    def __init__(
        self,
        files: Files,
        directory: Path,
        recovered: Recovered,
        space: Space,
        values: ValueFiles,
        schedule: Schedule,
        committer: Committer,
        updater: Updater,
        cleanup: Cleanup,
        guard: DamageGuard,
    ) -> None:
        self._name, self._catalog = recovered.manifest.name, recovered.catalog
        self._journal, self._space, self._values = recovered.journal, space, values
        self._schedule, self._committer, self._updater = schedule, committer, updater
        self._cleanup, self._guard = cleanup, guard
        self._is_read_only = files.read_only or recovered.manifest.snapshot is not None
        self._idle = IdleEpisodes(self._name, self._catalog)
        self.checkpointer = Checkpointer(
            files, directory, recovered, values, committer, schedule, cleanup
        )
        # Held for a whole checkpoint or sweep.
        self._lock = threading.RLock()
        # How many segments a checkpoint may rewrite, while the disk is nearly full.
        self._rewrites: int | None = None

    def require_space(self, nbytes: int) -> None:
        """Raise StorageFull if a write this large would leave no room for a checkpoint."""
        try:
            self._space.require(nbytes, self._headroom())
        except StorageFull:
            # A checkpoint frees the journal and the erased rows, and that may be enough.
            with self._lock:
                if not self._committer.closed and self._schedule.may_free_space(time.monotonic()):
                    try:
                        self._checkpoint_or_make_room(Effort.IDLE, lambda: False)
                    finally:
                        self._sweep()
            self._space.require(nbytes, self._headroom())

    def _headroom(self) -> int:
        """Enough to seal the journal's rows, write the state file, and rewrite one segment."""
        catalog, settings = self._catalog, self._catalog.settings
        unsealed = (
            min(1, self._schedule.unsealed_rows / max(1, catalog.rows)) * catalog.stored_bytes
        )
        state = 8 * catalog.rows * len(catalog.marks.columns)
        sizes = (catalog.steps, settings.max_steps), (catalog.stored_bytes, settings.max_bytes)
        if any(0 < _NEARLY_FULL * budget <= size for size, budget in sizes):
            # The budget frees whole segments as rows come, so none needs rewriting.
            return int(unsealed) + state
        return int(unsealed) + state + min(self.checkpointer.largest_bytes, catalog.stored_bytes)

    def urgency(self, now: float) -> Urgency | None:
        """How soon `maintain` should run; None if it would do nothing. Quick, and does no I/O."""
        mutable = bool(self._catalog.schema.mutable)
        urgency = self._schedule.urgency(now, self._cleanup.replaced_bytes() if mutable else 0)
        if mutable and self._updater.wasteful_files():
            return Urgency.WRITERS
        if len(self._idle.slots(now)):
            return max(Urgency.USERS, urgency or Urgency.NOBODY)
        return Urgency.NOBODY if urgency is None and self._cleanup.untidy else urgency

    @property
    def is_settled(self) -> bool:
        """Whether the dataset will need no upkeep until it changes."""
        unsealed = self._schedule.unsealed_since is not None
        return not (unsealed or self._catalog.running or self._cleanup.untidy)

    @property
    def has_open_files(self) -> bool:
        return self._journal.is_open

    def close_files(self) -> None:
        """Give back the descriptors. The next write begins new files."""
        self._values.rotate()
        with self._committer.exclusive():
            self._journal.rotate()

    def maintain(self, now: float, late: Callable[[], bool] = lambda: False) -> None:
        """End idle episodes, checkpoint if that is due, and delete unneeded files."""
        with self._lock:
            if self._committer.closed:
                return
            try:
                if effort := self._schedule.due(now, self._cleanup.replaced_bytes()):
                    self._checkpoint_or_make_room(effort, late)
                if len(self._idle.slots(now)):
                    self._guard.retrying(
                        self._committer.commit, lambda _: (self._idle.ending(now), None), None
                    )
                if self._catalog.schema.mutable:
                    self.clean()
            finally:
                self._sweep()

    def clean(self) -> None:
        """Move values out of files that are mostly replaced. No sweep may run meanwhile."""
        self._guard.retrying(self._updater.clean, time.monotonic() + _CLEANING_SECONDS)

    def declare(self, features: frozenset[str]) -> None:
        """Publish a manifest that lists these features, so that records may use them."""
        with self._lock:
            self.checkpointer.features |= features
            self.seal()

    def fill(self, fill: Fill) -> None:
        """Rows that were not sealed, or had to move, take their values in a second checkpoint."""
        with self._lock:
            try:
                while len(fill.steps):
                    if self._committer.fatal_error:
                        raise self._committer.fatal_error
                    self._guard.retrying(self.checkpointer.run, Effort.BUSY, bool, 0, fill)
            finally:
                self._sweep()
                self._committer.on_change()

    def seal(self, effort: Effort = Effort.BUSY) -> None:
        """Checkpoint now."""
        with self._sealed(effort):
            pass

    @contextlib.contextmanager
    def pinned(self) -> Iterator[Manifest]:
        """A manifest of every write so far, whose files stay as they are until the block ends."""
        with self._sealed(Effort.BUSY) as manifest:
            self._values.freeze(manifest.values.held if manifest.values else ())
            yield manifest

    @contextlib.contextmanager
    def _sealed(self, effort: Effort) -> Iterator[Manifest]:
        with self._lock:
            if self._cleanup.manifest.snapshot:
                yield self._cleanup.manifest
                return
            try:
                self._checkpoint(effort, lambda: False)
                yield self._cleanup.manifest
            finally:
                self._sweep()
                self._committer.on_change()

    def refuse_writes(self, fatal_error: ReplayError) -> None:
        with self._committer.exclusive():
            if not isinstance(self._committer.fatal_error, StorageError):
                self._committer.fatal_error = fatal_error
        self._values.rotate(close=True)
        self._schedule.wake_writers()

    def close(self, fatal_error: ReplayError, late: Callable[[], bool] | None) -> None:
        """Refuse further writes, and seal everything unless `late` is None."""
        self.refuse_writes(fatal_error)
        with self._lock:
            try:
                if late is not None and not (
                    self._committer.closed or self._is_read_only or late()
                ):
                    # Only the first round is needed to empty the journal. Others tidy up.
                    enough = time.monotonic() + _CLOSING_SECONDS
                    more = self._schedule.changed_since_opening
                    while more:
                        more = self._checkpoint(Effort.CLOSING, late) and time.monotonic() < enough
                    self._sweep()
            except (OutOfTime, StorageError) as error:
                cause = str(error) or "there was no time"
                log.warning("dataset %r stays in its journal, unsealed: %s", self._name, cause)
            finally:
                with self._committer.exclusive():
                    self._committer.closed = True
                    self._journal.rotate()

    def _checkpoint(
        self, effort: Effort, late: Callable[[], bool], rewrites: int | None = None
    ) -> bool:
        return self._guard.retrying(self.checkpointer.run, effort, late, rewrites)

    def _checkpoint_or_make_room(self, effort: Effort, late: Callable[[], bool]) -> None:
        """On a full disk, free what erased rows hold, and try again with less to write."""
        while True:
            try:
                if not self._checkpoint(effort, late, self._rewrites):
                    self._rewrites = None
                return
            except StorageFull:
                self._sweep()
                freed = self._guard.retrying(self._cleanup.free_erased, self.checkpointer.segments)
                if self._rewrites == 0 and not freed:
                    self._rewrites = 1
                    raise
                self._rewrites = 1 if self._rewrites is None or freed else 0

    def _sweep(self) -> None:
        try:
            self._cleanup.sweep()
        except OSError as error:
            log.warning("dataset %r: cannot delete unneeded files yet: %s", self._name, error)
