"""A dataset's episodes as they are when an export starts, while writers and the budget go on."""

import dataclasses
import itertools
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

import numpy as np

from replaysvc.formats.columns import Column, Table, cut_table, flag, in_memory, rows_in
from replaysvc.formats.episode import PART_BYTES, Episode
from replaysvc.formats.job import Job
from replaysvc_client import Dataset, EpisodeInfo, Field, InvalidInput, NotFound, TooLarge
from replaysvc_client._dataset import channel_of
from replaysvc_core.arrays import Array, Columns, raw_bytes
from replaysvc_core.codecs import DEFAULT_CODEC
from replaysvc_core.fields import field_to_json
from replaysvc_core.fields.names import SET, STEP_ID, is_outcome
from replaysvc_core.requests import GetSchema
from replaysvc_core.schema import FLAG, Schema
from replaysvc_core.strings import objects
from replaysvc_core.update import ROW_MASK

_NOT_PORTABLE = re.compile("[\0\ud800-\udfff]")


class Outgoing:
    """The episodes to export, fetched one at a time."""

    def __init__(
        self,
        data: Dataset,
        destination: Path,
        job: Job,
        tick: Callable[[], None],
        fps: float | None = None,
    ) -> None:
        self.job = job
        self.title = destination.name
        self.summaries = list(data.episodes())
        # Asked for second, so that it has every field of the episodes listed.
        info = data.info()
        self.about, self.fps = info.about, fps
        # Values go out unpacked, and pictures must not be encoded a second time if they come back.
        self.fields = {
            name: dataclasses.replace(field, codec=DEFAULT_CODEC, quality=None)
            for name, field in info.fields.items()
        }
        schema = channel_of(data).send(GetSchema())
        self.fields |= {
            SET + name: FLAG for name in _with_absent_values(data, schema) if name in info.fields
        }
        self.specs = {name: field_to_json(field) for name, field in self.fields.items()}
        for name in self.fields.keys() & schema.implied:
            self.specs[name]["implied"] = True
        # Those fetched, and how many of those a writer had no place for.
        self.episodes = self.steps = self.left_out = 0
        self._data, self._destination, self._tick = data, destination, tick
        self._step = rows_in(PART_BYTES, sum(field.row_bytes for field in self.fields.values()))

    def __iter__(self) -> Iterator[tuple[EpisodeInfo, Episode]]:
        """Each episode is fetched in full first, so an erasure never leaves half of one written."""
        for summary in self.job.each(self.summaries):
            # The destination has room for it, where the system's temporary folder may be memory.
            with tempfile.TemporaryFile(dir=self._destination) as file:
                try:
                    columns = self._fetch(summary, _Spool(file, self.fields, summary.rows))
                except NotFound:
                    columns = {}
                rows = columns["is_first"].rows if columns else 0
                if not rows:
                    self.job.note("some were erased before their turn came", "episode")
                    continue
                trimmed = bool(summary.first_row) or rows < summary.rows
                self.job.note("trimmed episodes start at their first held row", "episode", trimmed)
                self.job.note(
                    "running episodes end at their newest row", "episode", summary.running
                )
                columns["is_first"] = flag(rows, 0)
                yield summary, Episode(summary.id, summary.id, columns, tags=summary.tags)
            self.episodes, self.steps = self.episodes + 1, self.steps + rows - 1

    def _fetch(self, summary: EpisodeInfo, spool: "_Spool") -> Table:
        end = summary.first_row + summary.rows
        if summary.rows <= self._step:
            return {name: in_memory(rows) for name, rows in self._read(summary, None, end).items()}
        first = summary.first_row
        for start in range(summary.first_row, end, self._step):
            stop = min(start + self._step, end)
            try:
                part = self._read(summary, start, stop)
            except InvalidInput as error:
                if "first_row" not in error.details:
                    raise
                # The budget has overtaken the export, and the rows before the gap are of no use.
                part = self._read(summary, None, stop)
                first = stop - len(part["is_first"])
            spool.write(part, stop - summary.first_row)
        return cut_table(spool.columns(), first - summary.first_row)

    def _read(self, summary: EpisodeInfo, start: int | None, stop: int) -> Columns:
        self._tick()
        rows = self._data.episode(summary.id, start, stop, self.fields)
        return {name: self._portable(rows[name]) for name in self.fields}

    def _portable(self, column: Array) -> Array:
        """Text without what HDF5, Parquet or numpy would refuse or drop."""
        if not column.dtype.hasobject:
            return column
        mended = {text: _NOT_PORTABLE.sub("\ufffd", text) for text in set(column)}
        result = objects([mended[text] for text in column])
        text = "null characters and lone surrogates in text were replaced by U+FFFD"
        self.job.note(text, "row", int(np.count_nonzero(result != column)))
        return result


def _with_absent_values(data: Dataset, schema: Schema, side: int = 256) -> list[str]:
    """The fields whose flags must go out too. That row 0 has no action or reward needs none."""
    flags, found = list(schema.set_flags), dict.fromkeys(schema.mutable)
    try:
        for batch in data.one_pass(side, side, fields=flags, ids=True) if flags else ():
            is_row_0 = batch[STEP_ID] & ROW_MASK == 0
            for name in (key.removeprefix(SET) for key in flags):
                lacks_step = is_row_0 & is_outcome(name, schema.role_of(name))
                if (batch["sample/mask"] & ~lacks_step & ~batch[SET + name]).any():
                    found[name] = None
    except TooLarge:
        if side == 1:
            raise
        return _with_absent_values(data, schema, side // 4)
    return list(found)


class _Spool:
    """A long episode in a file, one field after another. Its text stays in memory."""

    def __init__(self, file: IO[bytes], fields: dict[str, Field], rows: int) -> None:
        self._file, self._fields, self._rows = file, fields, rows
        self._texts = {n: f.zeros(rows) for n, f in fields.items() if not f.kind.is_numeric}
        sizes = (rows * field.row_bytes for field in fields.values())
        self._bases = dict(zip(fields, itertools.accumulate(sizes, initial=0), strict=False))

    def write(self, part: Columns, stop: int) -> None:
        """Takes the rows that end at number `stop`."""
        for name, field in self._fields.items():
            if name in self._texts:
                self._texts[name][stop - len(part[name]) : stop] = part[name]
                continue
            self._file.seek(self._bases[name] + (stop - len(part[name])) * field.row_bytes)
            self._file.write(raw_bytes(part[name]))

    def columns(self) -> Table:
        columns = {
            name: self._column(self._fields[name], base) for name, base in self._bases.items()
        }
        return columns | {name: in_memory(texts) for name, texts in self._texts.items()}

    def _column(self, field: Field, base: int) -> Column:
        def fetch(start: int, stop: int) -> Array:
            self._file.seek(base + start * field.row_bytes)
            data = self._file.read((stop - start) * field.row_bytes)
            return np.frombuffer(data, field.dtype).reshape(-1, *field.shape)

        return Column(field.dtype, field.shape, self._rows, fetch)
