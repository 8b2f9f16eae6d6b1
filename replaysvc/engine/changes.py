"""The changes that requests make to a dataset. Each returns once it is on disk."""

import dataclasses
import json
from collections.abc import Callable
from typing import TypeVar, cast

from replaysvc.engine.call import Reserve
from replaysvc.engine.limits import Limits
from replaysvc.engine.read.reader import Reader
from replaysvc.engine.state.catalog import Catalog
from replaysvc.engine.upkeep.guard import DamageGuard
from replaysvc.engine.upkeep.housekeeping import Upkeep
from replaysvc.engine.upkeep.revision import Fill
from replaysvc.engine.upkeep.schedule import Schedule
from replaysvc.engine.write.admit import admit_settings
from replaysvc.engine.write.commit import Committer, UndeclaredFeatures
from replaysvc.engine.write.runs import Receipt
from replaysvc.engine.write.updates import Updater
from replaysvc.storage.answers import replay
from replaysvc.storage.records import Answered, Append, Configure, DeleteEpisodes, Record, SetTags
from replaysvc_core.arrays import Array, Columns
from replaysvc_core.errors import Conflict, NotFound, ReplayError, error_to_json
from replaysvc_core.identity import RequestId
from replaysvc_core.info import DatasetSettings
from replaysvc_core.schema import Table
from replaysvc_core.sharing import Shared, proposal
from replaysvc_core.strings import size_of
from replaysvc_core.tags import Tags
from replaysvc_core.update import Update, UpdateReply
from replaysvc_core.upload import Upload, packed

T = TypeVar("T")


@dataclasses.dataclass
class Changes:
    """Admits each change against the catalog, and hands its record to the committer."""

    _catalog: Catalog
    _limits: Limits
    _reader: Reader
    _committer: Committer
    _updater: Updater
    _schedule: Schedule
    _guard: DamageGuard
    _upkeep: Upkeep

    def append(self, upload: Upload, request: RequestId | None = None) -> Receipt:
        episodes = {*upload.runs.ids, *(link.episode for link in upload.runs.follows.values())}
        if upload.touch:
            self._catalog.touch(upload.touch)
        if not upload.runs:
            return Receipt()
        # Rows that are stored keep their episodes alive. So must those that wait, or are refused.
        if self._schedule.is_behind():
            self._catalog.touch(episodes)
        try:
            receipt = self._append(upload, episodes, request)
        except ReplayError:
            self._catalog.touch(episodes)
            raise
        if receipt.stored < sum(table.rows for table in upload.tables):
            self._catalog.touch(episodes)
        return receipt

    def _append(self, upload: Upload, episodes: set[str], request: RequestId | None) -> Receipt:
        self._schedule.wait_for_sealing(self._committer)
        if self._catalog.schema.packed:
            # Here, so that no other write waits for it.
            tables = packed(upload.tables, upload.runs, self._catalog.schema, {})
            upload = dataclasses.replace(upload, tables=tables)
        # Twice, since the rows are written again when they are sealed.
        self._upkeep.require_space(2 * sum(map(_stored_bytes, upload.tables)))
        with self._updater.staged(upload) as staged:

            def admit(group: list[Record]) -> tuple[Record | None, Receipt]:
                if self._catalog.answers.find(request):
                    # This is a copy of a request, which must undo nothing that came after it.
                    staged.upload = dataclasses.replace(
                        staged.upload, unique_ids=True, retags=False
                    )
                admitted = staged.admit(self._catalog, self._limits, self._read_stored, group)
                self._unless_shared(admitted[0])
                return admitted

            return self.commit(admit, episodes, request, repeatable=True)

    def configure(self, settings: DatasetSettings, request: RequestId | None = None) -> None:
        def admit(_: list[Record]) -> tuple[Record | None, None]:
            record = admit_settings(self._catalog, settings, self._limits)
            self._unless_shared(record)
            return record, None

        self.change_settings(admit, request)

    def change_settings(
        self,
        admit: Callable[[list[Record]], tuple[Record | None, None]],
        request: RequestId | None = None,
    ) -> None:
        """If that drops a field, its files have gone by the time that this returns."""
        self.commit(admit, None, request)
        if self._catalog.dropped:
            self._upkeep.seal()

    def fill(self, name: str, steps: Array, column: Array, reserve: Reserve) -> int:
        """Give rows that lack a derived field these values. Says how many of the rows are held."""
        fill = Fill.checked(self._catalog.schema, name, steps, column, reserve)
        self._upkeep.require_space(2 * size_of(column))
        self._upkeep.fill(fill)
        return fill.stored

    def delete_episode(self, episode: str, request: RequestId | None = None) -> None:
        def admit(_: list[Record]) -> tuple[Record, None]:
            self._reader.slot(episode)
            return DeleteEpisodes([episode]), None

        self.commit(admit, {episode}, request)

    def delete_held(self, episodes: list[str]) -> int:
        """Erase those of these episodes that are still held, as one change. Says how many."""

        def admit(_: list[Record]) -> tuple[Record | None, int]:
            held = [episode for episode in episodes if episode in self._catalog.table.slots]
            return DeleteEpisodes(held) if held else None, len(held)

        return self.commit(admit, set(episodes))

    def change_tags(
        self, episode: str, change: Callable[[Tags], Tags], request: RequestId | None = None
    ) -> None:
        """`change` is given the episode's tags, and no other change to them comes between."""

        def admit(_: list[Record]) -> tuple[Record, None]:
            table, slot = self._catalog.table, self._reader.slot(episode)
            return SetTags({table.serial.item(slot): change(table.tags[slot] or [])}), None

        self.commit(admit, {episode}, request)

    def update(self, update: Update, reserve: Reserve, request: RequestId | None) -> UpdateReply:
        fields = self._catalog.schema.mutable
        row_bytes = sum(fields[key].row_bytes for key in update.fields if key in fields)
        size = len(update.step_id) * row_bytes
        self._limits.check("max_decoded_bytes", size, "the size of the values in bytes")
        reserve(size)
        self._upkeep.require_space(size + update.step_id.nbytes)
        return self._updater.update(update, request)

    def commit(
        self,
        admit: Callable[[list[Record]], tuple[Record | None, T]],
        episodes: set[str] | None,
        request: RequestId | None = None,
        *,
        repeatable: bool = False,
    ) -> T:
        """`Committer.commit`, after publishing any features that the record needs."""
        while True:
            try:
                return self._guard.retrying(
                    self._committer.commit, admit, episodes, request, repeatable=repeatable
                )
            except UndeclaredFeatures as undeclared:
                self._upkeep.declare(undeclared.features)

    def once(self, request: RequestId | None, call: Callable[[], T]) -> T:
        """Run `call`, which gives JSON, unless the request has had its answer.

        This is for work outside the journal, so the caller must keep two copies from overlapping.
        """
        if answer := self._catalog.answers.find(request):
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

    def _unless_shared(self, record: Record | None) -> None:
        """A shard changes nothing by itself that all must have alike."""
        if self._catalog.shard and isinstance(record, Append | Configure) and record.schema:
            own = self._catalog.shared
            wanted = dataclasses.replace(own, schema=record.schema)
            if isinstance(record, Configure):
                wanted = Shared(record.settings, record.schema, record.limiter, own.sharing)
            # By their JSON too, since 1 and True are equal in Python.
            if wanted != own or json.dumps(wanted.settings.about) != json.dumps(own.settings.about):
                raise proposal(wanted)

    def _read_stored(self, episode: str, start: int, stop: int, names: list[str]) -> Columns:
        """An episode's rows, with their values packed."""
        fields = self._catalog.schema.packed
        keys = {name: fields[name].packed_name(name) if name in fields else name for name in names}
        rows = self._reader.rows(episode, start, stop, list(keys.values()))
        return {name: rows[key] for name, key in keys.items()}


def _stored_bytes(table: Table) -> int:
    return sum(
        size_of(table.chunks[name].data if name in table.chunks else column)
        for name, column in table.columns.items()
    )
