"""Writes and reads what can change after a row is stored: its priority and its mutable fields.

Values reach their file first, outside the committer's turn. The journal then gets only references.
"""

import contextlib
import dataclasses
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from replaysvc.engine.state.catalog import Catalog
from replaysvc.engine.state.mutable import PREFIX
from replaysvc.engine.upkeep.damage import damage_report
from replaysvc.engine.write.commit import Committer
from replaysvc.storage.files import storage_error
from replaysvc.storage.values import RECORD_BITS, ValueFiles, value_file
from replaysvc_client._core.arrays import Array, BufferPool, Columns
from replaysvc_client._core.checks import brief
from replaysvc_client._core.frames import Frame
from replaysvc_client._core.schema import Field, Table
from replaysvc_client._core.update import ROW_BITS, ROW_MASK, Update
from replaysvc_client._core.upload import Upload
from replaysvc_client.errors import InvalidInput, Unreachable

# Replaced values may take this share of the live ones, in files that still hold some of those.
_DEAD_SHARE = 0.5
_SLACK_BYTES = 1 << 20
_MOVED_AT_ONCE = 16 << 20
_CLEANED_AT_ONCE = 512 << 20
_POOL = BufferPool(largest=128 << 20)


class BadValues(Exception):
    """Records that fail their checksum. `change` takes them away from their rows."""

    def __init__(self, name: str, steps: Array, refs: Array) -> None:
        file = value_file(int(refs[0]) >> RECORD_BITS)
        report = damage_report(file, f"values of field {name!r} cannot be read, and are now unset")
        super().__init__(report["problem"])
        self.change = _replacement(name, steps, refs, np.zeros_like(refs))
        self.change.header["damage"] = report


def read_values(files: ValueFiles, name: str, field: Field, steps: Array, refs: Array) -> Array:
    """The value that each reference names, or zeros. Raises BadValues."""
    flat = refs.ravel()
    out = _POOL.lease(len(flat) * field.row_bytes).reshape(len(flat), field.row_bytes)
    out[flat == 0] = 0
    if len(cells := np.flatnonzero(flat)):
        wanted, which = np.unique(flat[cells], return_inverse=True)
        values, sound = files.read(wanted, field.row_bytes)
        if not sound.all():
            bad = cells[~sound[which]]
            bad_steps, once = np.unique(steps.ravel()[bad], return_index=True)
            raise BadValues(name, bad_steps, flat[bad[once]])
        if len(wanted) == len(cells):
            out[cells[which.argsort()]] = values
        else:
            out[cells] = values[which]
    return out.view(field.dtype).reshape(*refs.shape, *field.shape)


class WriteBack:
    def __init__(
        self, catalog: Catalog, files: ValueFiles, committer: Committer, lock: threading.RLock
    ) -> None:
        self._catalog = catalog
        self._files = files
        self._committer = committer
        self._lock = lock

    def update(self, update: Update) -> dict[str, Any]:
        """Store an update, and return once it is on disk."""
        catalog, schema = self._catalog, self._catalog.schema
        update = update.conformed(schema).last_of_each()
        with self._lock:
            self._check_given_out(update.step_id)
            held = catalog.table.locate(update.step_id)[0]
        skipped = int(np.count_nonzero(~held))
        update = update.take(held) if skipped else update
        change = Frame({"update": True, "skipped": skipped}, {"step_id": update.step_id})
        if update.priority is not None:
            change.arrays["priority"] = update.priority
        with self._files.holding() as files:
            for name, values in update.fields.items() if len(update.step_id) else ():
                change.arrays[PREFIX + name] = self._write(name, values, files)
            self._committer.commit(lambda _: (change, None), set())
        return {"updated": len(update.step_id), "skipped": skipped}

    @contextlib.contextmanager
    def staged(self, upload: Upload) -> Iterator[tuple[Upload, Callable[[Frame | None], None]]]:
        """The upload without its mutable fields, and a function that adds them to its change."""
        schema, tables = self._catalog.schema, []
        refs: Columns = {}

        def finish(change: Frame | None) -> None:
            if self._catalog.schema.mutable != schema.mutable:
                raise Unreachable("the dataset's mutable fields changed during this write")
            if change:
                change.arrays |= refs

        if not schema.mutable:
            yield upload, finish
            return
        with self._files.holding() as files:
            for number, table in enumerate(upload.tables):
                columns = dict(table.columns)
                given = {name: columns.pop(name) for name in schema.mutable if name in columns}
                for name, values in schema.conform_mutable(given).items():
                    refs[f"{number}/{PREFIX}{name}"] = self._write(name, values, files)
                tables.append(Table(table.rows, columns, table.untyped, table.chunks))
            yield dataclasses.replace(upload, tables=tables), finish

    def clean(self, stop_at: float) -> None:
        """Move values out of the files that are mostly replaced, so that those can go."""
        sizes, busy, _ = self._files.survey()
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
        with self._lock:
            found = held_references(self._catalog) if chosen else {}
        for name, field, steps, refs in in_file_order(found, chosen):
            values = read_values(self._files, name, field, steps, refs)
            with self._files.holding() as held:
                change = _replacement(name, steps, refs, self._write(name, values, held))
                self._committer.commit(lambda _: (change, None), set())  # noqa: B023
            if time.monotonic() > stop_at:
                return

    def _write(self, name: str, values: Array, held: set[int]) -> Array:
        if self._committer.refusal:
            raise self._committer.refusal
        try:
            return self._files.write(name, values, held)
        except OSError as error:
            raise storage_error(error, f"write values of field {name!r}") from error

    def _check_given_out(self, steps: Array) -> None:
        """An id from another dataset would mostly go unnoticed, so one that shows is refused."""
        table = self._catalog.table
        serials = steps >> ROW_BITS
        unknown = serials >= self._catalog.counters.next_serial
        if table.count:
            slots = np.minimum(table.serial[: table.count].searchsorted(serials), table.count - 1)
            unknown |= (table.serial[slots] == serials) & (steps & ROW_MASK >= table.stop[slots])
        if unknown.any():
            raise InvalidInput(
                f"step id {brief(int(steps[unknown][0]))} was never given out by this dataset: "
                "pass the sample/step_id of one of its own batches"
            )


def held_references(catalog: Catalog) -> dict[str, tuple[Field, Array, Array]]:
    """For each mutable field, every held row's step id and reference."""
    if not catalog.schema.mutable:
        return {}
    steps, positions = catalog.arena.held()
    fields = catalog.schema.mutable.items()
    return {name: (field, steps, catalog.references.at(name, positions)) for name, field in fields}


def in_file_order(
    found: dict[str, tuple[Field, Array, Array]], files: list[int]
) -> Iterator[tuple[str, Field, Array, Array]]:
    """Those in these files, as many at a time as are comfortable to read."""
    for name, (field, steps, refs) in found.items():
        wanted = np.flatnonzero(np.isin(refs >> RECORD_BITS, files))
        wanted = wanted[refs[wanted].argsort()]
        step = max(1, _MOVED_AT_ONCE // field.row_bytes)
        for start in range(0, len(wanted), step):
            some = wanted[start : start + step]
            yield name, field, steps[some], refs[some]


def _replacement(name: str, steps: Array, old: Array, new: Array) -> Frame:
    """Applies only to rows that still have the old reference, so a newer value always wins."""
    arrays: Columns = {"step_id": steps, PREFIX + name: new, f"was/{name}": old}
    return Frame({"update": True}, arrays)
