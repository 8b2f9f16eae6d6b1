"""One open dataset: its catalog, and the parts that read, change and look after it."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path

from replaysvc.engine.changes import Changes
from replaysvc.engine.limits import Limits
from replaysvc.engine.rate_limit import RateLimit
from replaysvc.engine.read.reader import Reader
from replaysvc.engine.shard import ShardPart
from replaysvc.engine.upkeep.cleanup import Cleanup
from replaysvc.engine.upkeep.guard import DamageGuard
from replaysvc.engine.upkeep.housekeeping import Upkeep
from replaysvc.engine.upkeep.recovery import recover
from replaysvc.engine.upkeep.schedule import Schedule
from replaysvc.engine.write.commit import Committer
from replaysvc.engine.write.updates import Updater
from replaysvc.storage.files import Files
from replaysvc.storage.manifest import COPIES, Manifest, identity_of, read_manifest
from replaysvc.storage.space import Space
from replaysvc.storage.values import ValueFiles
from replaysvc.storage.weights import WeightFiles
from replaysvc_core.errors import Conflict, ReplayError
from replaysvc_core.info import DatasetInfo
from replaysvc_core.statistics import FieldStatistics


@dataclasses.dataclass
class Hooks:
    """What a dataset tells its store, and what it shares with the others there."""

    # Is given the dataset's name.
    changed: Callable[[str], None]
    needs_sealing: Callable[[], None]
    synced: Callable[[float], None]
    space: Space


class OpenDataset:
    """A dataset in memory. Its parts are safe between threads."""

    def __init__(self, files: Files, directory: Path, limits: Limits, hooks: Hooks) -> None:
        recovered = recover(files, directory)
        self.directory = directory
        self.name = recovered.manifest.name
        self.identity = identity_of(recovered.manifest.uid)
        self.is_snapshot = recovered.manifest.snapshot is not None
        self.is_read_only = self.is_snapshot or files.read_only
        catalog = self.catalog = recovered.catalog
        catalog.erased_rows = catalog.erased_episodes = 0
        # No part refers back to this object or to a later part. So memory is free as soon as the
        # dataset is let go, without waiting for the garbage collector.
        values = ValueFiles(files, directory, catalog.references.next_file)
        schedule = self.schedule = Schedule(recovered, hooks.needs_sealing)
        committer = Committer(
            recovered.journal,
            catalog,
            schedule.note,
            hooks.synced,
            functools.partial(hooks.changed, self.name),
            functools.partial(_make_room, files, directory, hooks.space),
        )
        reader = self.reader = Reader(self.name, catalog, values, limits)
        updater = Updater(catalog, values, committer)
        self.rate_limit = RateLimit(self.name, catalog, reader, committer)
        if self.is_snapshot:
            catalog.limiter = None
        if self.is_read_only:
            self.rate_limit.applies = False
            committer.fatal_error = self.read_only()
        cleanup = self.cleanup = Cleanup(files, directory, recovered, values, reader.in_progress)
        guard = self.guard = DamageGuard(files, directory, recovered, reader, committer, cleanup)
        self.upkeep = Upkeep(
            files,
            directory,
            recovered,
            hooks.space,
            values,
            schedule,
            committer,
            updater,
            cleanup,
            guard,
        )
        self.changes = Changes(
            catalog, limits, reader, committer, updater, schedule, guard, self.upkeep
        )
        self.part = ShardPart(catalog, self.changes, limits)
        self.weights = WeightFiles(files, directory)

    @property
    def manifest(self) -> Manifest:
        """The last one that is known to be on disk."""
        return self.cleanup.manifest

    def read_only(self) -> Conflict:
        if not self.is_snapshot:
            return opened_read_only()
        return Conflict(f"{self.name!r} is a snapshot, which never changes: fork it to write to it")

    def close(self, fatal_error: ReplayError, late: Callable[[], bool] | None) -> None:
        """Refuse further writes, and seal everything unless `late` is None."""
        self.weights.close(fatal_error)
        self.upkeep.close(fatal_error, late)

    def info(self) -> DatasetInfo:
        catalog, sharing = self.catalog, self.catalog.shard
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
                shards=[address for address, _ in sharing.addresses] if sharing else [],
                damage=[copy.deepcopy(dict(report)) for report in catalog.damage],
            )

    def lifetime_statistics(self) -> dict[str, FieldStatistics]:
        with self.catalog.lock:
            statistics, fields = self.catalog.statistics, self.catalog.schema.fixed
            totals, noted = statistics.totals, list(statistics.noted)
        return totals.with_rows(noted, fields).summary()

    def activity(self) -> dict[str, int]:
        """Figures for monitoring. The counts start when the dataset is opened."""
        return {
            "segments": len(self.upkeep.checkpointer.segments),
            "unsealed_rows": self.schedule.unsealed_rows,
            "damage_reports": len(self.catalog.damage),
            "rows_written": self.schedule.written_rows,
            "rows_sampled": self.reader.sampled_rows,
            "rows_erased": self.catalog.erased_rows,
            "episodes_erased": self.catalog.erased_episodes,
        }


def opened_read_only() -> Conflict:
    return Conflict("this store was opened with read_only=True, so nothing in it can be changed")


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
