"""Takes rows and values that prove damaged out of a dataset, so that work on it can go on."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import ParamSpec, TypeVar

from replaysvc.engine.read.reader import Reader
from replaysvc.engine.read.values import BadValues
from replaysvc.engine.upkeep.cleanup import Cleanup
from replaysvc.engine.upkeep.damage import save_orphans, set_aside
from replaysvc.engine.upkeep.recovery import Recovered, is_superseded
from replaysvc.engine.write.commit import Committer
from replaysvc.storage.files import Files, storage_error
from replaysvc.storage.records import ClearDamage
from replaysvc.storage.row_source import Damaged
from replaysvc_core.arrays import Columns
from replaysvc_core.errors import NotFound, StorageError, Unreachable
from replaysvc_core.info import LOST_FILE

log = logging.getLogger("replaysvc")
T = TypeVar("T")
P = ParamSpec("P")


class DamageGuard:
    """Anything that reads a dataset's files runs under `retrying`."""

    def __init__(
        self,
        files: Files,
        directory: Path,
        recovered: Recovered,
        reader: Reader,
        committer: Committer,
        cleanup: Cleanup,
    ) -> None:
        self._files, self._directory = files, directory
        self._name, self._catalog = recovered.manifest.name, recovered.catalog
        self._reader, self._committer, self._cleanup = reader, committer, cleanup
        # Whether the dataset's owner, which is another process, has deleted files that it needs.
        self.is_superseded = False
        save_orphans(files, directory, self._catalog, recovered.orphans)
        for report in self._catalog.damage:
            log.error(
                "dataset %r: %s is damaged: %s", self._name, report["file"], report["problem"]
            )
        for damage in recovered.damaged:
            self.set_aside(damage)

    @property
    def was_lost(self) -> bool:
        """Whether this dataset was made anew after the store lost it."""
        return any(report["file"] == LOST_FILE for report in self._catalog.damage)

    def clear_reports(self) -> None:
        """Forget the reports, once the damaged files have been moved out."""
        self._committer.commit(lambda _: (ClearDamage(), None), None)

    def retrying(self, attempt: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Call `attempt`, and call it again after taking out the damage that stopped it."""
        seen = set()
        while True:
            if isinstance(self._committer.fatal_error, (StorageError, NotFound)):
                raise self._committer.fatal_error
            try:
                return attempt(*args, **kwargs)
            except Damaged as damage:
                self._check_current()
                if damage.source.number in seen:
                    raise StorageError(f"dataset {self._name!r} cannot be read: {damage}") from None
                seen.add(damage.source.number)
                self.set_aside(damage)
            except BadValues as bad:
                self._check_current()
                if self._committer.closed:
                    raise StorageError(f"dataset {self._name!r} cannot be read: {bad}") from None
                self.unset(bad)
            except OSError as error:
                self._check_current()
                raise storage_error(error, f"read dataset {self._name!r}") from error

    def set_aside(self, damage: Damaged) -> None:
        with self._committer.exclusive():
            if self._committer.closed:
                return
            record = set_aside(self._files, self._directory, self._catalog, damage, self._read_rows)
            self._committer.force(record)
        file, count = record.damage["file"], len(record.episodes)
        log.error(
            "dataset %r: %s is damaged (%s); %d episodes set aside", self._name, file, damage, count
        )

    def unset(self, bad: BadValues) -> None:
        with self._committer.exclusive():
            if not self._committer.closed:
                self._committer.force(bad.record)
        log.error("dataset %r: %s", self._name, bad)

    def _check_current(self) -> None:
        """Without the store's lock, a missing file may be its owner's doing, and no damage."""
        if is_superseded(self._files, self._directory, self._cleanup.manifest):
            self.is_superseded = True
            raise Unreachable(
                f"the owner of dataset {self._name!r} replaces its files faster than they can "
                "be read; connect to its server",
                reloaded=True,
            )

    def _read_rows(self, episode: str, start: int, stop: int) -> Columns:
        return self._reader.rows(episode, start, stop, list(self._catalog.schema.fixed))
