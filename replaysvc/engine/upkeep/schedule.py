"""When a checkpoint is due, and when writers must wait for one."""

import copy
import enum
import threading
import time
from collections.abc import Callable

from replaysvc.engine.upkeep.compaction import Effort, segment_rows
from replaysvc.engine.upkeep.recovery import Recovered
from replaysvc.engine.write.commit import Committer
from replaysvc.storage.manifest import Manifest
from replaysvc.storage.records import (
    Answered,
    Append,
    MoveValues,
    Record,
    Sampled,
    SetTags,
    UpdateSteps,
)
from replaysvc_core.errors import StorageError, Unreachable

_QUIET_SECONDS = 5.0
_OLDEST_SECONDS = 60.0
_PROMPT_SECONDS = 0.5
_RETRY_SECONDS = 2.0
# Bounds the time that a restart spends on the journal when requests are tiny.
_MAX_CHANGES = 8192
# In segments' worth of unsealed rows: where writers are made to wait.
_BACKLOG = 3
_BACKLOG_WAIT = 10.0
# Files of replaced values go at a checkpoint, so one is due when they take this much and a
# quarter of the live values.
_REPLACED_BYTES = 16 << 20
_ROUTINE = (Append, SetTags, Sampled, UpdateSteps, MoveValues, Answered)


class Urgency(enum.IntEnum):
    """Who is waiting for a dataset's upkeep."""

    NOBODY = 0
    # For an idle episode's end, or for the space that a deletion frees.
    USERS = 1
    # They will be held up, or fill the disk, unless it is done.
    WRITERS = 2


class Schedule:
    """Decides when a dataset is due for a checkpoint.

    Counts what the manifest lacks. The catalog's lock protects it.
    """

    def __init__(self, recovered: Recovered, wake_checkpointer: Callable[[], None]) -> None:
        self._catalog = recovered.catalog
        self._wake_checkpointer = wake_checkpointer
        self._sealed = threading.Condition(recovered.catalog.lock)
        self._sealed_clock = recovered.manifest.counters.clock
        # The records since the last checkpoint, and when the first and the last of them came.
        self._changes, self._captured = int(recovered.stale), 0
        self._first_change = self._last_change = time.monotonic()
        # Whether one of them is worth a checkpoint soon, even if writes go on.
        self._prompt = recovered.stale
        self._failure: StorageError | None = None
        self._not_before = 0.0
        self.changed_since_opening = recovered.stale
        self.written_rows = 0

    @property
    def unsealed_rows(self) -> int:
        return self._catalog.counters.clock - self._sealed_clock

    @property
    def unsealed_since(self) -> float | None:
        """About when the oldest change came that the manifest lacks, if there is one."""
        with self._sealed:
            return self._first_change if self._changes else None

    def note(self, records: list[Record]) -> None:
        """Count records that have been applied. Call it under the catalog's lock."""
        for record in records:
            if isinstance(record, Answered) and self._changes > self._captured:
                continue
            self._last_change = time.monotonic()
            if not self._changes:
                self._first_change = self._last_change
            self._changes += 1
            self.changed_since_opening = True
            if isinstance(record, Append):
                self.written_rows += sum(record.entries.rows.tolist())
            # After a deletion or a new budget, people look for the disk space that it freed.
            self._prompt |= not isinstance(record, _ROUTINE)
        if self._is_full():
            self._wake_checkpointer()

    def is_behind(self) -> bool:
        """Whether writers must wait for sealing. It may be asked without the lock."""
        return self.unsealed_rows >= _BACKLOG * segment_rows(self._catalog)

    def wait_for_sealing(self, committer: Committer) -> None:
        """Slow writers down to the pace of sealing, which bounds memory and journal."""
        if not self.is_behind():
            return
        with self._sealed:
            self._sealed.wait_for(
                lambda: not self.is_behind() or self._failure or committer.fatal_error,
                _BACKLOG_WAIT,
            )
            if self.is_behind():
                busy = Unreachable("the disk is not keeping up with the writers")
                raise committer.fatal_error or copy.copy(self._failure) or busy

    def wake_writers(self) -> None:
        with self._sealed:
            self._sealed.notify_all()

    def due(self, now: float, replaced_bytes: int) -> Effort | None:
        """How hard to tidy up if a checkpoint is due. It would free `replaced_bytes` of values."""
        if now < self._not_before:
            return None
        if self._wastes(replaced_bytes):
            return Effort.BUSY
        if not self._changes:
            return None
        if self._is_full() or now - self._first_change >= _OLDEST_SECONDS:
            return Effort.IDLE if self._prompt else Effort.BUSY
        if now - self._last_change >= _QUIET_SECONDS or (
            self._prompt and now - self._first_change >= _PROMPT_SECONDS
        ):
            return Effort.IDLE
        return None

    def urgency(self, now: float, replaced_bytes: int) -> Urgency | None:
        """None if no checkpoint is due."""
        if self.due(now, replaced_bytes) is None:
            return None
        if self._is_full() or self._wastes(replaced_bytes):
            return Urgency.WRITERS
        return Urgency.USERS if self._prompt or self._failure else Urgency.NOBODY

    def is_quiet(self, now: float) -> bool:
        return now - self._last_change >= _PROMPT_SECONDS

    def may_free_space(self, now: float) -> bool:
        """Whether anything has changed since the last checkpoint, and none has just failed."""
        return bool(self._changes) and now >= self._not_before

    def began(self) -> int:
        """Note that a checkpoint has captured the catalog. Pass the result to `finished`."""
        with self._sealed:
            self._prompt = False
            # An answer that comes during the checkpoint must count, or it would be left unsealed.
            self._captured = self._changes
            return self._changes

    def failed(self, error: StorageError) -> None:
        with self._sealed:
            self._failure, self._not_before = error, time.monotonic() + _RETRY_SECONDS
            self._sealed.notify_all()

    def finished(self, manifest: Manifest, changes: int, more_to_do: bool) -> None:
        with self._sealed:
            self._sealed_clock, self._failure = manifest.counters.clock, None
            self._changes, self._captured = self._changes + more_to_do - changes, 0
            self._prompt |= more_to_do
            self._first_change = time.monotonic()
            self._sealed.notify_all()

    def _is_full(self) -> bool:
        return self.unsealed_rows >= segment_rows(self._catalog) or self._changes >= _MAX_CHANGES

    def _wastes(self, replaced_bytes: int) -> bool:
        return replaced_bytes > _REPLACED_BYTES + self._catalog.references.nbytes // 4
