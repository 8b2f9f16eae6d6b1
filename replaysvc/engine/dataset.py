"""One open dataset: its writes, reads and upkeep, safe between threads."""

import contextlib
import copy
import dataclasses
import functools
import logging
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import ParamSpec, TypeVar, cast

import numpy as np

from replaysvc.engine.limits import Limits
from replaysvc.engine.rate_limit import RateLimit
from replaysvc.engine.read.reader import Reader
from replaysvc.engine.read.values import BadValues
from replaysvc.engine.upkeep.checkpoint import Checkpointer, OutOfTime
from replaysvc.engine.upkeep.cleanup import Cleanup
from replaysvc.engine.upkeep.compaction import Effort
from replaysvc.engine.upkeep.damage import save_orphans, set_aside
from replaysvc.engine.upkeep.recovery import is_superseded, recover
from replaysvc.engine.upkeep.schedule import Schedule, Urgency
from replaysvc.engine.write.admit import admit_settings
from replaysvc.engine.write.commit import Committer, UndeclaredFeatures
from replaysvc.engine.write.runs import Receipt
from replaysvc.engine.write.updates import Updater
from replaysvc.storage.answers import replay
from replaysvc.storage.files import Files, storage_error
from replaysvc.storage.manifest import COPIES, Manifest, identity_of, read_manifest
from replaysvc.storage.records import (
    Answered,
    Append,
    ClearDamage,
    DeleteEpisodes,
    Entries,
    Record,
    SetTags,
)
from replaysvc.storage.row_source import Damaged
from replaysvc.storage.space import Space
from replaysvc.storage.values import ValueFiles
from replaysvc.storage.weights import WeightFiles
from replaysvc_core.arrays import Array, Columns
from replaysvc_core.errors import (
    Conflict,
    NotFound,
    ReplayError,
    StorageError,
    StorageFull,
    Unreachable,
    error_to_json,
)
from replaysvc_core.identity import RequestId
from replaysvc_core.info import LOST_FILE, DatasetInfo, DatasetSettings, FieldStatistics
from replaysvc_core.schema import Table
from replaysvc_core.strings import size_of
from replaysvc_core.tags import Tags
from replaysvc_core.upload import Upload

log = logging.getLogger("replaysvc")
T = TypeVar("T")
P = ParamSpec("P")
_CLOSING_SECONDS = 1.0
_CLEANING_SECONDS = 1.0
_NEARLY_FULL = 0.75


@dataclasses.dataclass
class Hooks:
    """What a dataset tells its store, and what it shares with the others there."""

    # Is given the dataset's name.
    changed: Callable[[str], None]
    needs_sealing: Callable[[], None]
    synced: Callable[[float], None]
    space: Space


class OpenDataset:
    """A dataset in memory: its catalog, and the parts that write, read and maintain it."""

    def __init__(self, files: Files, directory: Path, limits: Limits, hooks: Hooks) -> None:
        recovered = recover(files, directory)
        self._files = files
        self.directory = directory
        self._limits = limits
        self._journal = recovered.journal
        self.name = recovered.manifest.name
        self.identity = identity_of(recovered.manifest.uid)
        self._space, self._changed = hooks.space, functools.partial(hooks.changed, self.name)
        # How many segments a checkpoint may rewrite, while the disk is nearly full.
        self._rewrites: int | None = None
        # No episode can be idle for this timeout before this time.
        self._none_idle = 0.0, 0.0
        catalog = self.catalog = recovered.catalog
        # Held for a whole checkpoint or sweep.
        self._upkeep = threading.RLock()
        self._closed = False
        # No part refers back to this object or to a later part. So memory is free as soon as the
        # dataset is let go, without waiting for the garbage collector.
        values = self._values = ValueFiles(files, directory, catalog.references.next_file)
        self.schedule = Schedule(recovered, hooks.needs_sealing)
        committer = self._committer = Committer(
            recovered.journal,
            catalog,
            self.schedule.note,
            hooks.synced,
            self._changed,
            functools.partial(_make_room, files, directory, hooks.space),
        )
        self.reader = Reader(self.name, catalog, values, limits)
        self.updater = Updater(catalog, values, committer)
        self.rate_limit = RateLimit(self.name, catalog, self.reader, committer)
        self.cleanup = Cleanup(files, directory, recovered, values, self.reader.in_progress)
        self.checkpointer = Checkpointer(
            files, directory, recovered, values, committer, self.schedule, self.cleanup
        )
        self.weights = WeightFiles(files, directory)
        self.is_snapshot = recovered.manifest.snapshot is not None
        self.is_read_only = self.is_snapshot or files.read_only
        # Whether its owner, which is another process, has deleted files that it needs.
        self.is_superseded = False
        if self.is_snapshot:
            catalog.limiter = None
        if self.is_read_only:
            self.rate_limit.applies = False
            committer.fatal_error = self.read_only()
        catalog.erased_rows = catalog.erased_episodes = 0
        save_orphans(files, directory, catalog, recovered.orphans)
        for report in catalog.damage:
            log.error("dataset %r: %s is damaged: %s", self.name, report["file"], report["problem"])
        for damage in recovered.damaged:
            self.set_aside(damage)

    @property
    def manifest(self) -> Manifest:
        """The last one that is known to be on disk."""
        return self.cleanup.manifest

    def read_only(self) -> Conflict:
        if not self.is_snapshot:
            return opened_read_only()
        return Conflict(f"{self.name!r} is a snapshot, which never changes: fork it to write to it")

    def append(self, upload: Upload, request: RequestId | None = None) -> Receipt:
        """Store an upload and return once it is on disk."""
        if self.is_read_only:
            raise self.read_only()
        episodes = {*upload.runs.ids, *(link.episode for link in upload.runs.follows.values())}
        if upload.touch:
            self.catalog.touch(upload.touch)
        if not upload.runs:
            return Receipt()
        # Rows that are stored keep their episodes alive. So must those that wait, or are refused.
        if self.schedule.is_behind():
            self.catalog.touch(episodes)
        try:
            receipt = self._append(upload, episodes, request)
        except ReplayError:
            self.catalog.touch(episodes)
            raise
        if receipt.stored < sum(table.rows for table in upload.tables):
            self.catalog.touch(episodes)
        return receipt

    def _append(self, upload: Upload, episodes: set[str], request: RequestId | None) -> Receipt:
        self.schedule.wait_for_sealing(self._committer)
        if self.catalog.schema.packed:
            # Here, so that no other write waits for it.
            tables = list(map(self.catalog.schema.pack, upload.tables))
            upload = dataclasses.replace(upload, tables=tables)
        # Twice, since the rows are written again when they are sealed.
        self.require_space(2 * sum(map(_stored_bytes, upload.tables)))
        with self.updater.staged(upload) as staged:
            admit = functools.partial(staged.admit, self.catalog, self._limits, self._read_stored)
            return self.retrying(self._committer.commit, admit, episodes, request, repeatable=True)

    def configure(self, settings: DatasetSettings, request: RequestId | None = None) -> None:
        def admit(_: list[Record]) -> tuple[Record | None, None]:
            return admit_settings(self.catalog, settings, self._limits), None

        self.retrying(self._committer.commit, admit, None, request)

    def delete_episode(self, episode: str, request: RequestId | None = None) -> None:
        def admit(_: list[Record]) -> tuple[Record, None]:
            self.reader.slot(episode)
            return DeleteEpisodes([episode]), None

        self._committer.commit(admit, {episode}, request)

    def delete_held(self, episodes: list[str]) -> int:
        """Erase those of these episodes that are still held, as one change. Says how many."""

        def admit(_: list[Record]) -> tuple[Record | None, int]:
            held = [episode for episode in episodes if episode in self.catalog.table.slots]
            return DeleteEpisodes(held) if held else None, len(held)

        return self._committer.commit(admit, set(episodes))

    def change_tags(
        self, episode: str, change: Callable[[Tags], Tags], request: RequestId | None = None
    ) -> None:
        """`change` is given the episode's tags, and no other change to them comes between."""

        def admit(_: list[Record]) -> tuple[Record, None]:
            table, slot = self.catalog.table, self.reader.slot(episode)
            return SetTags({table.serial.item(slot): change(table.tags[slot] or [])}), None

        self.retrying(self._committer.commit, admit, {episode}, request)

    def once(self, request: RequestId | None, call: Callable[[], T]) -> T:
        """Run `call`, which gives JSON, unless the request has had its answer.

        This is for work outside the journal, so the caller must keep two copies from overlapping.
        """
        if answer := self.catalog.answers.find(request):
            return cast(T, replay(answer))
        if request is None:
            return call()
        try:
            answer = {"result": call()}
        except (Conflict, NotFound) as error:
            answer = error_to_json(error)
        with self._committer.exclusive():
            if not self._committer.fatal_error:
                self._committer.force(Answered(request, answer))
        return cast(T, replay(answer))

    def require_space(self, nbytes: int) -> None:
        """Raise StorageFull if a write this large would leave no room for a checkpoint."""
        try:
            self._space.require(nbytes, self._headroom())
        except StorageFull:
            # A checkpoint frees the journal and the erased rows, and that may be enough.
            with self._upkeep:
                if not self._closed and self.schedule.may_free_space(time.monotonic()):
                    try:
                        self._checkpoint_or_make_room(Effort.IDLE, lambda: False)
                    finally:
                        self._sweep()
            self._space.require(nbytes, self._headroom())

    def _headroom(self) -> int:
        """Enough to seal the journal's rows, write the state file, and rewrite one segment."""
        catalog, settings = self.catalog, self.catalog.settings
        unsealed = min(1, self.schedule.unsealed_rows / max(1, catalog.rows)) * catalog.stored_bytes
        state = 8 * catalog.rows * len(catalog.marks.columns)
        sizes = (catalog.steps, settings.max_steps), (catalog.stored_bytes, settings.max_bytes)
        if any(0 < _NEARLY_FULL * budget <= size for size, budget in sizes):
            # The budget frees whole segments as rows come, so none needs rewriting.
            return int(unsealed) + state
        return int(unsealed) + state + min(self.checkpointer.largest_bytes, catalog.stored_bytes)

    @property
    def was_lost(self) -> bool:
        """Whether it stands in for a dataset that its store came back without."""
        return any(report["file"] == LOST_FILE for report in self.catalog.damage)

    def clear_damage(self) -> None:
        """Forget the reports, once the damaged files have been moved out."""
        self._committer.commit(lambda _: (ClearDamage(), None), None)

    def retrying(self, attempt: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Call `attempt`, and call it again after dealing with whatever stopped it.

        Rows and values that prove damaged are taken out of the dataset. Features that a record
        needs are published in the manifest.
        """
        seen = set()
        while True:
            if isinstance(self._committer.fatal_error, (StorageError, NotFound)):
                raise self._committer.fatal_error
            try:
                return attempt(*args, **kwargs)
            except UndeclaredFeatures as undeclared:
                with self._upkeep:
                    self.checkpointer.features |= undeclared.features
                    self.seal()
            except Damaged as damage:
                self._check_current()
                if damage.source.number in seen:
                    raise StorageError(f"dataset {self.name!r} cannot be read: {damage}") from None
                seen.add(damage.source.number)
                self.set_aside(damage)
            except BadValues as bad:
                self._check_current()
                if self._closed:
                    raise StorageError(f"dataset {self.name!r} cannot be read: {bad}") from None
                self.unset(bad)
            except OSError as error:
                self._check_current()
                raise storage_error(error, f"read dataset {self.name!r}") from error

    def set_aside(self, damage: Damaged) -> None:
        with self._committer.exclusive():
            if self._closed:
                return
            record = set_aside(self._files, self.directory, self.catalog, damage, self._read_rows)
            self._committer.force(record)
        file, count = record.damage["file"], len(record.episodes)
        log.error(
            "dataset %r: %s is damaged (%s); %d episodes set aside", self.name, file, damage, count
        )

    def unset(self, bad: BadValues) -> None:
        with self._committer.exclusive():
            if not self._closed:
                self._committer.force(bad.record)
        log.error("dataset %r: %s", self.name, bad)

    def info(self) -> DatasetInfo:
        catalog = self.catalog
        with catalog.lock:
            return DatasetInfo(
                name=self.name,
                steps=catalog.steps,
                rows=catalog.rows,
                episodes=len(catalog.table.slots),
                running_episodes=catalog.running,
                total_steps=catalog.counters.total_steps,
                total_episodes=catalog.counters.total_episodes,
                **copy.deepcopy(vars(catalog.settings)),
                created=catalog.created,
                skipped_updates=catalog.counters.skipped_updates,
                stored_bytes=catalog.stored_bytes,
                raw_bytes=catalog.rows * catalog.row_bytes + catalog.references.nbytes,
                precision=catalog.schema.precision,
                fields=dict(catalog.schema.fields),
                limiter=dataclasses.asdict(catalog.limiter) if catalog.limiter else None,
                damage=[copy.deepcopy(dict(report)) for report in catalog.damage],
                lost_shards=[],
            )

    def statistics(self) -> dict[str, FieldStatistics]:
        with self.catalog.lock:
            statistics, fields = self.catalog.statistics, self.catalog.schema.fixed
            totals, noted = statistics.totals, list(statistics.noted)
        return totals.with_rows(noted, fields).summary()

    def activity(self) -> dict[str, int]:
        """Figures for monitoring. The counts start when the dataset is opened."""
        return {
            "segments": len(self.checkpointer.segments),
            "unsealed_rows": self.schedule.unsealed_rows,
            "damage_reports": len(self.catalog.damage),
            "rows_written": self.schedule.written_rows,
            "rows_sampled": self.reader.sampled_rows,
            "rows_erased": self.catalog.erased_rows,
            "episodes_erased": self.catalog.erased_episodes,
        }

    def urgency(self, now: float) -> Urgency | None:
        """How soon `maintain` should run; None if it would do nothing. Quick, and does no I/O."""
        mutable = bool(self.catalog.schema.mutable)
        urgency = self.schedule.urgency(now, self.cleanup.replaced_bytes() if mutable else 0)
        if mutable and self.updater.wasteful_files():
            return Urgency.WRITERS
        if len(self._idle(now)):
            return max(Urgency.USERS, urgency or Urgency.NOBODY)
        return Urgency.NOBODY if urgency is None and self.cleanup.untidy else urgency

    @property
    def is_settled(self) -> bool:
        """Whether it will need no upkeep until it changes."""
        unsealed = self.schedule.unsealed_since is not None
        return not (unsealed or self.catalog.running or self.cleanup.untidy)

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
        with self._upkeep:
            if self._closed:
                return
            try:
                if effort := self.schedule.due(now, self.cleanup.replaced_bytes()):
                    self._checkpoint_or_make_room(effort, late)
                if len(self._idle(now)):
                    self.retrying(
                        self._committer.commit, lambda _: (self._end_idle(now), None), None
                    )
                if self.catalog.schema.mutable:
                    self.clean()
            finally:
                self._sweep()

    def clean(self) -> None:
        """Move values out of files that are mostly replaced. No sweep may run meanwhile."""
        self.retrying(self.updater.clean, time.monotonic() + _CLEANING_SECONDS)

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
        with self._upkeep:
            if self.is_snapshot:
                yield self.manifest
                return
            try:
                self._checkpoint(effort, lambda: False)
                yield self.manifest
            finally:
                self._sweep()
                self._changed()

    def close(self, fatal_error: ReplayError, late: Callable[[], bool] | None) -> None:
        """Refuse further writes, and seal everything unless `late` is None."""
        with self._committer.exclusive():
            if not isinstance(self._committer.fatal_error, StorageError):
                self._committer.fatal_error = fatal_error
        self._values.rotate(close=True)
        self.schedule.wake_writers()
        self.weights.close()
        with self._upkeep:
            try:
                if late is not None and not (self._closed or self.is_read_only or late()):
                    # Only the first round is needed to empty the journal. Others tidy up.
                    enough = time.monotonic() + _CLOSING_SECONDS
                    more = self.schedule.changed_since_opening
                    while more:
                        more = self._checkpoint(Effort.CLOSING, late) and time.monotonic() < enough
                    self._sweep()
            except (OutOfTime, StorageError) as error:
                cause = str(error) or "there was no time"
                log.warning("dataset %r stays in its journal, unsealed: %s", self.name, cause)
            finally:
                with self._committer.exclusive():
                    self._closed = True
                    self._journal.rotate()

    def _check_current(self) -> None:
        """Without the store's lock, a missing file may be its owner's doing, and no damage."""
        if is_superseded(self._files, self.directory, self.manifest):
            self.is_superseded = True
            raise Unreachable(
                f"the owner of dataset {self.name!r} replaces its files faster than they can "
                "be read; connect to its server",
                reloaded=True,
            )

    def _checkpoint(
        self, effort: Effort, late: Callable[[], bool], rewrites: int | None = None
    ) -> bool:
        return self.retrying(self.checkpointer.run, effort, late, rewrites)

    def _checkpoint_or_make_room(self, effort: Effort, late: Callable[[], bool]) -> None:
        """On a full disk, free what erased rows hold, and try again with less to write."""
        while True:
            try:
                if not self._checkpoint(effort, late, self._rewrites):
                    self._rewrites = None
                return
            except StorageFull:
                self._sweep()
                freed = self.retrying(self.cleanup.free_erased, self.checkpointer.segments)
                if self._rewrites == 0 and not freed:
                    self._rewrites = 1
                    raise
                self._rewrites = 1 if self._rewrites is None or freed else 0

    def _sweep(self) -> None:
        try:
            self.cleanup.sweep()
        except OSError as error:
            log.warning("dataset %r: cannot delete unneeded files yet: %s", self.name, error)

    def _read_rows(self, episode: str, start: int, stop: int) -> Columns:
        return self.reader.rows(episode, start, stop, list(self.catalog.schema.fixed))

    def _read_stored(self, episode: str, start: int, stop: int) -> Columns:
        """As `_read_rows`, but with the values packed."""
        schema = self.catalog.schema
        names = {field.packed_name(name): name for name, field in schema.fixed.items()}
        rows = self.reader.rows(episode, start, stop, list(names))
        return {names[key]: column for key, column in rows.items()}

    def _idle(self, now: float) -> Array:
        """The slots of the running episodes whose writers have been silent for too long."""
        timeout, table = self.catalog.settings.idle_timeout, self.catalog.table
        if not timeout or (self._none_idle[0] == timeout and now < self._none_idle[1]):
            return np.zeros(0, np.int64)
        with self.catalog.lock:
            slots = np.flatnonzero(table.running)
            heard = table.heard[slots]
        self._none_idle = timeout, heard.min(initial=time.monotonic()) + timeout
        return np.asarray(slots[now - heard >= timeout])

    def _end_idle(self, now: float) -> Append | None:
        table, slots = self.catalog.table, self._idle(now)
        if not len(slots):
            return None
        log.info("dataset %r: ending %d idle episodes as truncated", self.name, len(slots))
        return Append(time.time(), [], Entries.ending(table.serial[slots], table.stop[slots]))


def opened_read_only() -> Conflict:
    return Conflict("this store was opened with read_only=True, so nothing in it can be changed")


def _stored_bytes(table: Table) -> int:
    return sum(
        size_of(table.chunks[name].data if name in table.chunks else column)
        for name, column in table.columns.items()
    )


def _make_room(files: Files, directory: Path, space: Space) -> bool:
    """Free a little of a full disk, for a record that will free more. Says whether it could."""
    if space.free_reserve():
        return True
    # The disk was full at the start already. The next checkpoint writes this copy again.
    with contextlib.suppress(OSError):
        if read_manifest(files, directory)[2]:
            files.remove(directory / COPIES[1])
            return True
    return False
