"""Writes what can change after a row is stored: its priority and its mutable fields.

Values reach their file first, outside the committer's turn. The journal then gets only references.
"""

import contextlib
import dataclasses
import threading
import time
from collections.abc import Iterator
from typing import cast

import numpy as np

from replaysvc.engine.limits import Limits
from replaysvc.engine.read.values import held_references, in_file_order, read_values
from replaysvc.engine.state.catalog import Catalog
from replaysvc.engine.write.admit import ReadRows, admit_upload
from replaysvc.engine.write.commit import Committer
from replaysvc.engine.write.runs import Receipt
from replaysvc.storage.answers import replay
from replaysvc.storage.files import storage_error
from replaysvc.storage.records import UNCHANGED, Answered, Append, MoveValues, Record, UpdateSteps
from replaysvc.storage.values import ValueFiles
from replaysvc_core.arrays import Array, Columns
from replaysvc_core.checks import brief
from replaysvc_core.errors import InvalidInput, Unreachable
from replaysvc_core.fields import Field
from replaysvc_core.fields.names import SET
from replaysvc_core.identity import RequestId
from replaysvc_core.schema import FLAG, Table
from replaysvc_core.update import ROW_BITS, ROW_MASK, Update, UpdateReply
from replaysvc_core.upload import Upload

# Replaced values may take this share of the live ones, in files that still hold some of those.
_DEAD_SHARE = 0.5
_SLACK_BYTES = 1 << 20
_CLEANED_AT_ONCE = 512 << 20


@dataclasses.dataclass
class StagedUpload:
    """An upload whose mutable fields' values are on disk already, and left out of its tables."""

    upload: Upload
    # The mutable fields as they were then, and for each table the references to its values.
    mutable: dict[str, Field]
    references: list[Columns]

    def admit(
        self, catalog: Catalog, limits: Limits, read_rows: ReadRows, group: list[Record]
    ) -> tuple[Record | None, Receipt]:
        """The record that stores it after those in `group`. Call it in the committer's turn."""
        serials = [r.entries.serial.item(-1) + 1 for r in group if isinstance(r, Append)]
        next_serial = max([catalog.counters.next_serial, *serials])
        record, receipt = admit_upload(catalog, self.upload, limits, next_serial, read_rows)
        if catalog.schema.mutable != self.mutable:
            raise Unreachable("the dataset's mutable fields changed during this write")
        for table, references in zip(
            record.tables if isinstance(record, Append) else (), self.references, strict=False
        ):
            table.references = references
        return record, receipt


class Updater:
    """Checks updates, stores their values, and commits the records that refer to them."""

    def __init__(self, catalog: Catalog, files: ValueFiles, committer: Committer) -> None:
        self._catalog = catalog
        self._files = files
        self._committer = committer
        self._lock = catalog.lock
        # Held through an update of a cache, so that a late copy of it cannot undo the next one.
        self._caching = threading.Lock()

    def update(self, update: Update, request: RequestId | None = None) -> UpdateReply:
        """Store an update, and return once all that is durable in it is on disk."""
        catalog, schema = self._catalog, self._catalog.schema
        update = update.conformed(schema).last_of_each()
        caches = [name for name in update.fields if not schema.fields[name].durable]
        with self._caching if caches else contextlib.nullcontext():
            if caches and (answer := catalog.answers.find(request)):
                return cast(UpdateReply, replay(answer))
            with self._lock:
                self._check_given_out(update.step_id)
                held, slots, rows = catalog.table.locate(update.step_id)
                positions = catalog.table.base[slots] + rows
                old = {name: catalog.references.at(name, positions) for name in caches}
            skipped = int(np.count_nonzero(~held))
            update = update.take(held) if skipped else update
            with self._files.holding() as files:
                columns = update.fields if len(update.step_id) else {}
                references = self._write(columns, schema.fields, files, old)
                record = UpdateSteps(update.step_id, update.priority, references, skipped)
                reply = UpdateReply(updated=len(update.step_id), skipped=skipped)
                if references or update.priority is not None or not caches:
                    return self._committer.commit(lambda _: (record, reply), set(), request)
            # Every value was overwritten in place, so the journal has nothing to learn.
            with self._committer.exclusive():
                self._committer.apply(
                    [record, *([Answered(request, {"result": reply})] if request else [])]
                )
            return reply

    @contextlib.contextmanager
    def staged(self, upload: Upload) -> Iterator[StagedUpload]:
        """Write an upload's mutable values. Their files are kept until the block ends."""
        schema, tables, references = self._catalog.schema, [], []
        if not schema.mutable:
            yield StagedUpload(upload, {}, [])
            return
        with self._files.holding() as files:
            for table in upload.tables:
                columns = dict(table.columns)
                given = {name: columns.pop(name) for name in schema.mutable if name in columns}
                references.append(self._write(schema.conform_mutable(given), schema.fields, files))
                for name in schema.mutable:
                    if (flags := columns.pop(SET + name, None)) is not None and name in given:
                        references[-1][name] *= FLAG.kind.conform(SET + name, FLAG, flags)
                tables.append(Table(table.rows, columns, table.untyped, table.chunks))
            yield StagedUpload(
                dataclasses.replace(upload, tables=tables), schema.mutable, references
            )

    def wasteful_files(self) -> list[int]:
        """The value files that are worth cleaning now."""
        sizes, busy, _ = self._files.sizes()
        with self._lock:
            live, allowed = dict(self._catalog.references.live), self._catalog.references.nbytes
        files = [number for number in live if number in sizes and number not in busy]
        excess = sum(sizes[n] - live[n] for n in files) - _DEAD_SHARE * allowed - _SLACK_BYTES
        chosen, moved = [], 0
        for number in sorted(files, key=lambda n: live[n] / max(1, sizes[n])):
            if excess <= 0 or moved >= _CLEANED_AT_ONCE:
                break
            chosen.append(number)
            excess, moved = excess - (sizes[number] - live[number]), moved + live[number]
        return chosen

    def clean(self, stop_at: float) -> None:
        """Move values out of the files that are mostly replaced, so that those can go."""
        chosen = self.wasteful_files()
        # A value that was overwritten while it moved would come back as the old one.
        self._files.freeze(chosen)
        with self._lock:
            found = held_references(self._catalog) if chosen else {}
        for name, field, steps, refs in in_file_order(found, chosen):
            values, is_set = read_values(self._files, name, field, steps, refs)
            with self._files.holding() as held:
                new = self._write({name: values}, {name: field}, held)[name] * is_set
                self._committer.commit_record(MoveValues(name, steps, refs, new))
            if time.monotonic() > stop_at:
                return

    def _write(
        self, columns: Columns, fields: dict[str, Field], held: set[int], old: Columns | None = None
    ) -> Columns:
        """Store values, and return their references, for the fields in which any has changed.

        `old` has the present references of those that may be overwritten in place.
        """
        references = {}
        for name, column in columns.items():
            values = fields[name].kind.store(fields[name], column)
            if self._committer.fatal_error:
                raise self._committer.fatal_error
            try:
                if not old or name not in old:
                    durable = fields[name].durable
                    references[name] = self._files.write(name, values, held, durable=durable)
                elif not (done := self._files.overwrite(old[name], values)).all():
                    references[name] = np.full(len(values), UNCHANGED)
                    references[name][~done] = self._files.write(
                        name, values[~done], held, durable=False
                    )
            except OSError as error:
                raise storage_error(error, f"write values of field {name!r}") from error
        return references

    def _check_given_out(self, steps: Array) -> None:
        """An id from another dataset would mostly go unnoticed, so one that shows is refused."""
        table, counters = self._catalog.table, self._catalog.counters
        serials = steps >> ROW_BITS
        unknown = serials >= counters.next_serial
        if table.count:
            slots = np.minimum(table.serial[: table.count].searchsorted(serials), table.count - 1)
            is_uncut = (table.serial[slots] == serials) & (serials >= counters.restored_at)
            unknown |= is_uncut & (steps & ROW_MASK >= table.stop[slots])
        if unknown.any():
            raise InvalidInput(
                f"step id {brief(int(steps[unknown][0]))} was never given out by this dataset: "
                "pass the sample/step_id of one of its own batches"
            )
