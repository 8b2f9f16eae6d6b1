"""Works out a field from others, for the rows that lack it, and stores it a portion at a time."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from replaysvc_core.arrays import DTYPES, Array, Columns
from replaysvc_core.checks import brief, printable
from replaysvc_core.codecs import CODECS
from replaysvc_core.errors import Conflict, ReplayError, SchemaError, TooLarge
from replaysvc_core.fields import Field, field_to_json, parse_field
from replaysvc_core.fields.names import FLAGS, SET, SIZE, is_outcome
from replaysvc_core.fields.ragged import to_column
from replaysvc_core.requests import Channel, Configure, FillField, GetSchema, GetTrueRows
from replaysvc_core.sampling.selection import named_fields
from replaysvc_core.sampling.true_rows import TrueRows
from replaysvc_core.schema import Schema, Table, narrowed
from replaysvc_core.strings import TEXT, is_arrays, is_text, mapped, size_of
from replaysvc_core.update import ROW_MASK
from replaysvc_core.upload import untyped_dtype

# Each portion costs the store a checkpoint.
_PORTION_BYTES, _PORTION_SECONDS = 32 << 20, 10.0
_SHOW_SECONDS = 1.0


class Filler:
    """Collects one derived field's values, and sends them when there are enough."""

    def __init__(self, channel: Channel, name: str) -> None:
        self._channel, self._name = channel, name
        self._parts: list[tuple[Array, Array]] = []
        self._bytes, self._due = 0, time.monotonic() + _PORTION_SECONDS
        # The rows that have been given the field.
        self.stored = 0

    def add(self, steps: Array, values: Array) -> None:
        self._parts.append((steps, values))
        self._bytes += steps.nbytes + size_of(values)
        if self._bytes >= _PORTION_BYTES or time.monotonic() >= self._due:
            self.flush()

    def flush(self) -> None:
        parts, self._parts, self._bytes = self._parts, [], 0
        if parts:
            self._send(*map(np.concatenate, zip(*parts, strict=True)))
        self._due = time.monotonic() + _PORTION_SECONDS

    def _send(self, steps: Array, values: Array) -> None:
        try:
            self.stored += self._channel.send(FillField(self._name, steps, values))
        except TooLarge:
            if not (half := len(steps) // 2):
                raise
            self._send(steps[:half], values[:half])
            self._send(steps[half:], values[half:])


@dataclasses.dataclass
class Derivation:
    """One call of `Dataset.derive`."""

    channel: Channel
    name: str
    fn: Callable[[Columns], Any]
    # Reads these fields of these steps as padded windows of one row.
    read: Callable[[Array, list[str]], Columns]

    def run(self, rows: TrueRows, inputs: list[str] | None, batch_size: int, shows: bool) -> int:
        """`rows` are those to look at."""
        schema, name = self.channel.send(GetSchema()), self.name
        every = [n for n, field in schema.fields.items() if n != name and not field.optional]
        given = schema.expanded(every if inputs is None else inputs)
        named_fields(
            self.channel.name,
            schema,
            [n for n in given if n.removeprefix(SET) not in schema.mutable],
        )
        if field := schema.fields.get(name):
            field = self._declared(field, is_new=False)
            rows.replace(self.channel.send(GetTrueRows((SET + name,))), np.zeros(0, np.int64))
        else:
            parse_field(name, {"dtype": "float32", "derived": True})
        total, filler = int(rows.below(np.array(2**63 - 1))), Filler(self.channel, name)
        with _progress(name, total, shows) as show, _flushing(filler):
            for start in range(0, total, batch_size):
                steps = rows.member(np.arange(start, min(start + batch_size, total)))
                steps, batch = self._inputs(schema, steps, given)
                if len(steps):
                    column, untyped = self._result(batch, len(steps))
                    if not field or field.lacks_shape:
                        field = self._declared(
                            _inferred(name, field, column, untyped, schema), is_new=True
                        )
                    table = Table(len(steps), {name: field.kind.conform(name, field, column)})
                    filler.add(steps, Schema({name: field}).pack(table).columns[name])
                show(min(start + batch_size, total))
        return filler.stored

    def _inputs(self, schema: Schema, steps: Array, names: list[str]) -> tuple[Array, Columns]:
        """Those of these rows that are still held and have the inputs, with those."""
        needed = [n for n in names if not (n in FLAGS or n.startswith(SET) or SET + n in names)]
        batch = self.read(steps, [*names, *(SET + name for name in needed)])
        usable, is_row_0 = batch["sample/mask"][:, 0].copy(), steps & ROW_MASK == 0
        of_step = [name for name in needed if is_outcome(name, schema.role_of(name))]
        for name in needed:
            # Beside an observation, row 0's action and reward are as a model would see them.
            usable &= batch[SET + name][:, 0] | (is_row_0 & (name in of_step != needed))
        usable &= ~(is_row_0 & is_outcome(self.name, schema.role_of(self.name)))
        keys = [key for name in names for key in (name, SIZE + name) if key in batch]
        which = slice(None) if usable.all() else usable
        return steps[which], {key: batch[key][which, 0] for key in keys}

    def _result(self, batch: Columns, rows: int) -> tuple[Array, bool]:
        """In memory of its own, since `fn` may use its buffers again."""
        column, untyped = to_column(self.name, self.fn(batch))
        if column.shape[:1] != (rows,):
            raise SchemaError(
                f"fn was given {rows} rows, but its result for field {brief(self.name)} has the "
                f"shape {list(column.shape)}"
            )
        return mapped(np.array, column) if is_arrays(column) else column.copy(), untyped

    def _declared(self, field: Field, *, is_new: bool) -> Field:
        if not field.optional or field.mutable or CODECS[field.codec].has_clips:
            raise Conflict(
                f"field {brief(self.name)} is required, mutable or video, so it cannot be derived: "
                "use another name, or drop it first"
            )
        if is_new or not field.derived:
            field = parse_field(self.name, dataclasses.replace(field, derived=True))
            self.channel.send(Configure({"fields": {self.name: field_to_json(field)}}))
        return field


def _inferred(
    name: str, known: Field | None, column: Array, untyped: bool, schema: Schema
) -> Field:
    if known:
        return dataclasses.replace(known, shape=known.kind.shape_of(name, column))
    dtype, shape = TEXT if is_text(column) else column.dtype, column.shape[1:]
    if is_arrays(column):
        longest = max(column, key=len)
        dtype, shape = longest.dtype, (None, *longest.shape[1:])
    dtype = DTYPES[untyped_dtype(column)] if untyped else dtype
    spec = {"dtype": narrowed(dtype, schema.precision), "shape": shape, "derived": True}
    return parse_field(name, spec | schema.awaited.get(name, {}))


@contextlib.contextmanager
def _flushing(filler: Filler) -> Iterator[None]:
    """What has been worked out is stored even if the rest fails, or is stopped."""
    try:
        yield
    except BaseException:
        with contextlib.suppress(ReplayError):
            filler.flush()
        raise
    filler.flush()


@contextlib.contextmanager
def _progress(name: str, total: int, shows: bool) -> Iterator[Callable[[int], None]]:
    due, shows = 0.0, shows and total > 0

    def show(done: int) -> None:
        nonlocal due
        if shows and (time.monotonic() >= due or done == total):
            due = time.monotonic() + _SHOW_SECONDS
            line = f"\rderiving {printable(name)}: {done:,} of {total:,} rows"
            print(line, end="", file=sys.stderr, flush=True)

    try:
        yield show
    finally:
        if due:
            print(file=sys.stderr)
