"""A dataset's episodes as they are when an export starts, while writers and the budget go on."""

import dataclasses
import itertools
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from replaysvc.formats.columns import Column, Table, flag, in_memory, rows_in
from replaysvc.formats.containers.spool import Spool
from replaysvc.formats.episode import PART_BYTES, Episode
from replaysvc.formats.job import Job
from replaysvc_client import Dataset, EpisodeInfo, Field, InvalidInput, NotFound, TooLarge
from replaysvc_client._dataset import channel_of
from replaysvc_core.arrays import Array, Columns
from replaysvc_core.codecs import DEFAULT_CODEC, codec_to_json
from replaysvc_core.fields import field_to_json
from replaysvc_core.fields.field import BFLOAT16
from replaysvc_core.fields.jpeg import JPEG
from replaysvc_core.fields.names import SET, SIZE, STEP_ID, is_outcome
from replaysvc_core.fields.ragged import joined
from replaysvc_core.fields.video import VIDEO, pixels_of, to_rows
from replaysvc_core.pictures import decode_picture
from replaysvc_core.requests import GetSchema, ReadRows
from replaysvc_core.rows import read_rows
from replaysvc_core.schema import FLAG, Schema
from replaysvc_core.strings import is_text, objects
from replaysvc_core.update import ROW_MASK

_SIZES = Field(np.dtype(np.int64), (), "extra")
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
        version: str | None = None,
    ) -> None:
        self.job = job
        self.title = destination.name
        self.summaries = list(data.episodes())
        # Asked for second, so that it has every field of the episodes listed.
        info = data.info()
        self.about, self.fps, self.version = info.about, fps, version
        # The fields that are fetched as they are stored, and decoded here if a writer needs that.
        self.packed = {n: f for n, f in info.fields.items() if f.codec in (JPEG, VIDEO) and f.shape}
        schema = channel_of(data).send(GetSchema())
        lasts = np.array([s.step_id + s.rows - 1 for s in self.summaries], np.int64)
        # For each field that some rows lack: whether any but a last row does, and any but row 0.
        self.absent, self._widths = _survey(data, schema, lasts)
        self.fields = {name: self._as_written(name, field) for name, field in info.fields.items()}
        self.fields |= {SET + name: FLAG for name in self.absent if name in info.fields}
        self.fields |= {SIZE + name: _SIZES for name in self._widths}
        # A spec gives the type of the array that is written, so bfloat16 is only its codec.
        self.specs = {
            name: field_to_json(field) | {"dtype": field.dtype.name} | codec_to_json(field.codec)
            for name, field in self.fields.items()
        }
        for name in self.fields.keys() & schema.implied:
            self.specs[name]["implied"] = True
        # Those fetched, and how many of those a writer had no place for.
        self.episodes = self.steps = self.left_out = 0
        self._data, self._destination, self._tick = data, destination, tick
        sizes = (
            self.packed[n].packed_bytes if n in self.packed else f.row_bytes
            for n, f in self.fields.items()
        )
        self._step = rows_in(PART_BYTES, sum(sizes))

    def __iter__(self) -> Iterator[tuple[EpisodeInfo, Episode]]:
        """Each episode is fetched in full first, so an erasure never leaves half of one written."""
        for summary in self.job.each(self.summaries):
            try:
                columns = self._fetch(summary)
            except NotFound:
                columns = {}
            rows = columns["is_first"].rows if columns else 0
            if not rows:
                self.job.note("some were erased before their turn came", "episode")
                continue
            trimmed = bool(summary.first_row) or rows < summary.rows
            self.job.note("trimmed episodes start at their first held row", "episode", trimmed)
            self.job.note("running episodes end at their newest row", "episode", summary.running)
            columns["is_first"] = flag(rows, 0)
            yield summary, Episode(summary.id, summary.id, columns, tags=summary.tags)
            self.episodes, self.steps = self.episodes + 1, self.steps + rows - 1

    def _as_written(self, name: str, field: Field) -> Field:
        """Ragged rows are padded. Pictures must not be encoded a second time if they come back."""
        shape = tuple(size or self._widths[name] for size in field.shape)
        codec = field.codec if field.codec == BFLOAT16 else DEFAULT_CODEC
        return dataclasses.replace(field, shape=shape, codec=codec, quality=None)

    def _fetch(self, summary: EpisodeInfo) -> Table:
        end = summary.first_row + summary.rows
        if summary.rows <= self._step:
            table = {name: in_memory(rows) for name, rows in self._read(summary, None, end).items()}
        else:
            table = self._fetch_parts(summary, end)
        return table | {name: _pictures(field, table[name]) for name, field in self.packed.items()}

    def _fetch_parts(self, summary: EpisodeInfo, end: int) -> Table:
        spools: dict[str, Spool] = {}
        for start in range(summary.first_row, end, self._step):
            stop = min(start + self._step, end)
            try:
                part = self._read(summary, start, stop)
            except InvalidInput as error:
                if "first_row" not in error.details:
                    raise
                # The budget has overtaken the export, and the rows before the gap are of no use.
                part, spools = self._read(summary, None, stop), {}
            # The destination has room for it, where the system's temporary folder may be memory.
            spools = spools or {name: Spool(self._destination) for name in part}
            for name, rows in part.items():
                spools[name].add(rows)
        return {name: spool.column() for name, spool in spools.items()}

    def _read(self, summary: EpisodeInfo, start: int | None, stop: int) -> Columns:
        self._tick()
        keys = {n: self.packed[n].packed_name(n) if n in self.packed else n for n in self.fields}
        rows = read_rows(
            channel_of(self._data), ReadRows(summary.id, start, stop, [*keys.values()])
        )
        for name in self._widths:
            rows[name] = joined([rows[name], self.fields[name].zeros(0)])
        return {name: self._portable(rows[key]) for name, key in keys.items()}

    def _portable(self, column: Array) -> Array:
        """Text without what HDF5, Parquet or numpy would refuse or drop."""
        if not is_text(column):
            return column
        mended = {text: _NOT_PORTABLE.sub("\ufffd", text) for text in set(column)}
        result = objects([mended[text] for text in column])
        text = "null characters and lone surrogates in text were replaced by U+FFFD"
        self.job.note(text, "row", int(np.count_nonzero(result != column)))
        return result


def _survey(
    data: Dataset, schema: Schema, lasts: Array, side: int = 256
) -> tuple[dict[str, Array], dict[str, int]]:
    """The fields whose flags must go out too, and the longest row of each that is ragged.

    That row 0 has no action or reward needs no flags.
    """
    widths = dict.fromkeys(sorted(schema.ragged), 1)
    flags, found = list(schema.set_flags), dict.fromkeys(schema.mutable, np.ones(2, bool))
    try:
        for batch in data.one_pass(side, 1, fields=[*widths]) if widths else ():
            widths = {name: max(width, batch[name].shape[2]) for name, width in widths.items()}
        for batch in data.one_pass(side, side, fields=flags, ids=True) if flags else ():
            is_row_0 = batch[STEP_ID] & ROW_MASK == 0
            is_last = np.isin(batch[STEP_ID], lasts)
            for name in (key.removeprefix(SET) for key in flags):
                lacks_step = is_row_0 & is_outcome(name, schema.role_of(name))
                if (lacks := batch["sample/mask"] & ~lacks_step & ~batch[SET + name]).any():
                    within = [(lacks & ~edge).any() for edge in (is_last, is_row_0)]
                    found[name] = np.logical_or(found.get(name, False), within)
    except TooLarge:
        if side == 1:
            raise
        return _survey(data, schema, lasts, side // 4)
    return found, widths


def _pictures(field: Field, packed: Column) -> Column:
    """Pixels, from a column of packed values."""
    files = packed
    if field.codec == VIDEO:
        # A part's first row has a clip of its own, so all parts together are whole clips too.
        files = in_memory(objects(to_rows(packed.read())))

    def decode(start: int) -> Iterator[Array]:
        if field.codec == VIDEO:
            return pixels_of(files.read(start))
        return (_decoded_jpeg(file, field) for block in files.cut(start).blocks() for file in block)

    # The row that the pictures have come to, since going on from there is the quickest.
    position, pictures = 0, decode(0)

    def fetch(start: int, stop: int) -> Array:
        nonlocal position, pictures
        position, pictures = stop, pictures if start == position else decode(start)
        return np.stack(list(itertools.islice(pictures, stop - start))).reshape(-1, *field.shape)

    return Column(field.dtype, field.shape, packed.rows, fetch, files, field.codec)


def _decoded_jpeg(file: bytes, field: Field) -> Array:
    decode_picture(file, (pixels := np.empty(field.row_bytes, np.uint8)).data)
    return pixels
