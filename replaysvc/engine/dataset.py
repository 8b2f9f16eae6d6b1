"""One open dataset: its writes, reads and upkeep, safe between threads."""

import contextlib
import dataclasses
import functools
import logging
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from replaysvc.engine.limits import Limits
from replaysvc.engine.rate_limit import Pacing
from replaysvc.engine.read.reader import Reader
from replaysvc.engine.state.catalog import Entry
from replaysvc.engine.upkeep.checkpoint import OutOfTime
from replaysvc.engine.upkeep.checkpointer import Keeper
from replaysvc.engine.upkeep.compaction import Effort
from replaysvc.engine.upkeep.damage import save_orphans, set_aside
from replaysvc.engine.upkeep.recovery import recover
from replaysvc.engine.write.admit import Receipt, admit_settings, admit_upload
from replaysvc.engine.write.commit import Committer
from replaysvc.engine.write.updates import BadValues, WriteBack
from replaysvc.storage.files import Files, storage_error
from replaysvc.storage.manifest import Manifest
from replaysvc.storage.row_source import Damaged
from replaysvc.storage.values import ValueFiles
from replaysvc.storage.weights import WeightFiles
from replaysvc_client._core.arrays import Columns
from replaysvc_client._core.frames import Frame
from replaysvc_client._core.schema import field_to_json
from replaysvc_client._core.upload import Upload
from replaysvc_client.errors import Conflict, NotFound, ReplayError, StorageError

log = logging.getLogger("replaysvc")
T = TypeVar("T")
_CLOSING_SECONDS = 1.0
_CLEANING_SECONDS = 1.0


@dataclasses.dataclass
class Hooks:
    """What a dataset tells its store."""

    changed: Callable[[], None]
    needs_sealing: Callable[[], None]
    synced: Callable[[float], None]


class Dataset:
    def __init__(self, files: Files, directory: Path, limits: Limits, hooks: Hooks) -> None:
        recovered = recover(files, directory)
        self._files = files
        self.directory = directory
        self._limits = limits
        self._hooks = hooks
        self._journal = recovered.journal
        self.name: str = recovered.manifest["name"]
        self.catalog = recovered.catalog
        # Protects the catalog. It is never held during I/O. To change the catalog, one must also
        # have the committer's turn, so whoever has that can read it without this.
        self.lock = self.catalog.lock
        # Held for a whole checkpoint or sweep.
        self._upkeep = threading.Lock()
        self._closed = False
        # Weak, so that memory is free as soon as a dataset is let go. With a cycle, that would wait
        # for a full collection, which never looks at what a server loaded at its start.
        apply = functools.partial(Dataset._apply, weakref.proxy(self))
        self._committer = Committer(recovered.journal, apply, hooks.synced)
        self._values = ValueFiles(files, directory, self.catalog.references.next_file)
        self.reader = Reader(self.name, self.catalog, self._values, self.lock, limits)
        self.write_back = WriteBack(self.catalog, self._values, self._committer, self.lock)
        reads = self.reader.in_progress
        self.keeper = Keeper(
            files, directory, recovered, self._values, self._committer, self.lock, reads
        )
        self.is_snapshot = "snapshot" in recovered.manifest
        if self.is_snapshot:
            self.catalog.limiter = None
            self._committer.refusal = self.read_only()
        self.pacing = Pacing(self.name, self.catalog, self.reader, self._committer, apply)
        self.weights = WeightFiles(files, directory)
        self._written_rows = self.catalog.erased_rows = self.catalog.erased_episodes = 0
        save_orphans(files, directory, self.catalog, recovered.orphans)
        for report in self.catalog.damage:
            log.error("dataset %r: %s is damaged: %s", self.name, report["file"], report["problem"])
        for damage in recovered.damaged:
            self.set_aside(damage)

    def read_only(self) -> Conflict:
        return Conflict(f"{self.name!r} is a snapshot, which never changes: fork it to write to it")

    def append(self, upload: Upload) -> Receipt:
        """Store an upload and return once it is on disk."""
        episodes = {run.episode for run in upload.runs}
        with self.lock:
            touched = self.catalog.touched
            touched.update(
                dict.fromkeys(touched.keys() & {*episodes, *upload.touch}, time.monotonic())
            )
        if not upload.runs:
            return Receipt()
        self.keeper.wait_for_room()

        with self.write_back.staged(upload) as (fixed, finish):

            def admit(group: list[Frame]) -> tuple[Frame | None, Receipt]:
                entries = (entry for change in group for entry in change.header.get("entries", ()))
                serial = max([self.catalog.counters.next_serial, *(e.serial + 1 for e in entries)])
                admitted = admit_upload(self.catalog, fixed, self._limits, serial, self._read_rows)
                finish(admitted[0])
                return admitted

            return self.read(lambda: self._committer.commit(admit, episodes))

    def configure(self, settings: Mapping[str, Any]) -> None:
        self._committer.commit(
            lambda _: (admit_settings(self.catalog, settings, self._limits), None), None
        )

    def delete_episode(self, episode: str) -> None:
        def admit(_: list[Frame]) -> tuple[Frame, None]:
            self.reader.slot(episode)
            return Frame({"delete": [episode]}), None

        self._committer.commit(admit, {episode})

    def clear_damage(self) -> None:
        """Forget the reports, once the damaged files have been moved out."""
        self._committer.commit(lambda _: (Frame({"clear_damage": True}), None), None)

    def read(self, attempt: Callable[[], T]) -> T:
        """Run something that reads stored rows, and again without any that prove damaged."""
        seen = set()
        while True:
            if isinstance(self._committer.refusal, (StorageError, NotFound)):
                raise self._committer.refusal
            try:
                return attempt()
            except Damaged as damage:
                if damage.source.number in seen:
                    raise StorageError(f"dataset {self.name!r} cannot be read: {damage}") from None
                seen.add(damage.source.number)
                self.set_aside(damage)
            except BadValues as bad:
                if self._closed:
                    raise StorageError(f"dataset {self.name!r} cannot be read: {bad}") from None
                self.unset(bad)
            except OSError as error:
                raise storage_error(error, f"read dataset {self.name!r}") from error

    def set_aside(self, damage: Damaged) -> None:
        with self._committer.exclusive():
            if self._closed:
                return
            change = set_aside(self._files, self.directory, self.catalog, damage, self._read_rows)
            self._record_damage(change)
        file, count = change.header["damage"]["file"], len(change.header["set_aside"])
        log.error(
            "dataset %r: %s is damaged (%s); %d episodes set aside", self.name, file, damage, count
        )

    def unset(self, bad: BadValues) -> None:
        with self._committer.exclusive():
            if not self._closed:
                self._record_damage(bad.change)
        log.error("dataset %r: %s", self.name, bad)

    def info(self) -> dict[str, Any]:
        catalog = self.catalog
        with self.lock:
            return {
                "name": self.name,
                "steps": catalog.steps,
                "rows": catalog.rows,
                "episodes": len(catalog.table.slots),
                "running_episodes": len(catalog.touched),
                "total_steps": catalog.counters.total_steps,
                "total_episodes": catalog.counters.total_episodes,
                **vars(catalog.settings),
                "skipped_updates": catalog.counters.skipped_updates,
                "stored_bytes": catalog.stored_bytes,
                "raw_bytes": catalog.rows * catalog.row_bytes + catalog.references.nbytes,
                "precision": catalog.schema.precision,
                "fields": {name: field_to_json(f) for name, f in catalog.schema.fields.items()},
                "limiter": catalog.limiter and dataclasses.asdict(catalog.limiter),
                "damage": [dict(report) for report in catalog.damage],
            }

    def statistics(self) -> dict[str, dict[str, Any]]:
        with self.lock:
            statistics, fields = self.catalog.statistics, self.catalog.schema.fixed
            totals, noted = statistics.totals, list(statistics.noted)
        return totals.with_rows(noted, fields).summary(fields)

    def activity(self) -> dict[str, Any]:
        """Figures for monitoring. The counts start when the dataset is opened."""
        return {
            "segments": len(self.keeper.segments),
            "unsealed_rows": self.keeper.unsealed_rows,
            "damage_reports": len(self.catalog.damage),
            "rows_written": self._written_rows,
            "rows_sampled": self.reader.sampled_rows,
            "rows_erased": self.catalog.erased_rows,
            "episodes_erased": self.catalog.erased_episodes,
        }

    def maintain(self, now: float, late: Callable[[], bool] = lambda: False) -> None:
        """End idle episodes, checkpoint if that is due, and delete unneeded files."""
        with self._upkeep:
            if self._closed:
                return
            try:
                if effort := self.keeper.due(now):
                    self._checkpoint(effort, late)
                if self._idle(now):
                    self._committer.commit(lambda _: (self._end_idle(now), None), None)
                if self.catalog.schema.mutable:
                    self.clean()
            finally:
                self._sweep()

    def clean(self) -> None:
        """Move values out of files that are mostly replaced. No sweep may run meanwhile."""
        self.read(lambda: self.write_back.clean(time.monotonic() + _CLEANING_SECONDS))

    def seal(self, effort: Effort = Effort.BUSY) -> None:
        """Checkpoint now."""
        with self.pinned(effort):
            pass

    @contextlib.contextmanager
    def pinned(self, effort: Effort = Effort.BUSY) -> Iterator[Manifest]:
        """A manifest of every write so far, whose files stay until the block ends."""
        with self._upkeep:
            if self.is_snapshot:
                yield self.keeper.manifest
                return
            try:
                self._checkpoint(effort, lambda: False)
                yield self.keeper.manifest
            finally:
                self._sweep()

    def close(self, refusal: ReplayError, late: Callable[[], bool] | None) -> None:
        """Refuse further writes, and seal everything unless `late` is None."""
        with self._committer.exclusive():
            if not isinstance(self._committer.refusal, StorageError):
                self._committer.refusal = refusal
        self._values.rotate(close=True)
        self.keeper.wake_writers()
        self.weights.close()
        with self._upkeep:
            try:
                if late is not None and not self._closed:
                    # Only the first round is needed to empty the journal. Others tidy up.
                    enough, more = (
                        time.monotonic() + _CLOSING_SECONDS,
                        self.keeper.changed_since_opening,
                    )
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

    def _checkpoint(self, effort: Effort, late: Callable[[], bool]) -> bool:
        return self.read(lambda: self.keeper.checkpoint(effort, late))

    def _sweep(self) -> None:
        try:
            self.keeper.sweep()
        except OSError as error:
            log.warning("dataset %r: cannot delete unneeded files yet: %s", self.name, error)

    def _record_damage(self, change: Frame) -> None:
        # On a full disk what is damaged must still go; the next checkpoint records it.
        with contextlib.suppress(OSError):
            self._journal.append([change])
        self._apply([change])

    def _apply(self, changes: list[Frame]) -> None:
        with self.lock:
            for change in changes:
                self.catalog.apply(change)
                self.keeper.note(change)
                self._written_rows += sum(entry.rows for entry in change.header.get("entries", ()))
            if self.keeper.is_full():
                self._hooks.needs_sealing()
        self._hooks.changed()

    def _read_rows(self, episode: str, start: int, stop: int) -> Columns:
        return self.reader.rows(episode, start, stop, list(self.catalog.schema.fixed))

    def _idle(self, now: float) -> list[str]:
        timeout = self.catalog.settings.idle_timeout
        with self.lock:
            return [e for e, at in self.catalog.touched.items() if 0 < timeout <= now - at]

    def _end_idle(self, now: float) -> Frame | None:
        table = self.catalog.table
        slots = {episode: table.slots[episode] for episode in self._idle(now)}
        if not slots:
            return None
        log.info("dataset %r: ending %d idle episodes as truncated", self.name, len(slots))
        entries = [
            Entry(episode, table.serial.item(slot), table.stop.item(slot), 0, 0, 0, True)
            for episode, slot in slots.items()
        ]
        return Frame({"time": time.time(), "tables": [], "entries": entries})
