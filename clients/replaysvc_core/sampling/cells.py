"""From a plan to the arrays of its batches: which cells each field has, and what they hold."""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple, Protocol

import numpy as np

from replaysvc_core.arrays import Array, Columns
from replaysvc_core.batches import FieldPlan
from replaysvc_core.fields import Field
from replaysvc_core.fields.names import SET, SIZE, STEP_ID, is_outcome
from replaysvc_core.options import SampleOptions
from replaysvc_core.ranges import distinct, heads, spread
from replaysvc_core.sampling.episodes import EpisodeColumns, Ranges, drawn_stop
from replaysvc_core.sampling.planner import Planned
from replaysvc_core.sampling.selection import offsets_of
from replaysvc_core.schema import Schema
from replaysvc_core.update import NO_STEP, ROW_BITS

# The source of a batch's cells that have no row. All its fields read as zeros.
PADDING = 0
# Gives a mutable field's values and flags, from its name and its cells' step ids.
ReadMutable = Callable[[str, Array], tuple[Array, Array]]


class Stretches(NamedTuple):
    """Where some ranges of rows are. A range that crosses sources has several stretches."""

    # The range that it belongs to.
    owner: Array
    # The index of its source, its first row there, and its number of rows.
    source: Array
    start: Array
    rows: Array


class Located(Protocol):
    """Some stretches of rows, from which some fields can be read."""

    def small(self) -> Columns:
        """The packed values of the small fields."""

    def chunk_copies(self, name: str) -> Array:
        """A large field as stretches of single chunks: key, first row there, and length."""


class Rows(Protocol):
    """Where a dataset's rows are: in a store's blocks and segments, or in a learner's mirror."""

    @property
    def table(self) -> EpisodeColumns: ...
    @property
    def schema(self) -> Schema: ...

    def find(self, ranges: Ranges) -> Stretches: ...

    def locate(self, source: Array, start: Array, rows: Array, fields: dict[str, Field]) -> Located:
        """`fields` are those that will be read."""


class Cells:
    """The cells of some planned batches, whose sequences lie end to end.

    A store makes it under its catalog's lock, and calls `read` outside that.
    """

    def __init__(
        self,
        rows: Rows,
        planned: Planned,
        options: SampleOptions,
        fields: Mapping[str, Field],
        by_cell: Collection[str] = (),
    ) -> None:
        self._options, self._fields, self._schema, table = options, fields, rows.schema, rows.table
        every = range(-options.context, options.width - options.context)
        given = offsets_of(rows.schema, options).items()
        self._offsets = {
            n: places for n, places in given if len(places) != len(every) or places != [*every]
        }
        self._offsets |= {SET + name: places for name, places in self._offsets.items()}
        plan = self._plan = planned.plan
        self._sequences = len(planned.starts[0])
        self._shape = self._sequences, options.width
        self._is_full = plan.rows.sum() == self._sequences * options.width
        self._made = self._flags(table) | planned.arrays
        self.is_first = self._made["is_first"]
        self._lasts = self._cut_ends(table, planned.is_read) if "is_last" in fields else None
        # The step id of row 0 of each stretch's episode.
        self.origins = table.serial[plan.episode] << ROW_BITS
        # Fields that have the same cells are located together.
        alike: dict[tuple[int, ...], dict[str, Field]] = {}
        self._by_cell = {n for n in small_names(fields) if n in by_cell and not fields[n].mutable}
        for name, field in fields.items():
            if name != "is_first" and not field.mutable:
                key = name in self._by_cell, *self._offsets.get(name, ())
                alike.setdefault(key, {})[name] = field
        whole = self._stretches(rows) if alike else ()
        self._located = [
            (group, rows.locate(*self._picked(next(iter(group)), *whole), group))
            for group in alike.values()
        ]

    def positions(self, table: EpisodeColumns, name: str) -> Array:
        """Where a field's cells are in the table's `RowColumns`."""
        return self._of(name, self._counted(table.base[self._plan.episode], 0))

    def read(self, read_mutable: ReadMutable | None = None) -> Columns:
        """All arrays but those of the large fields, each `[sequences, ...]`."""
        arrays: Columns = {}
        made, widths = self._made, self._options.pad_to or {}
        for fields, located in self._located:
            for name, packed in located.small().items():
                field = fields[name]
                arrays |= field.kind.present(name, field, packed, widths.get(name))
        for name, field in self._fields.items():
            if field.mutable and read_mutable:
                values, is_set = read_mutable(name, self._of(name, self._steps))
                arrays[name] = values.reshape(-1, *field.shape)
                made[SET + name] = is_set & (self._of(name, self._steps, fill=False) != NO_STEP)
        arrays = {
            key: self._in_sequences(name, arrays[key])
            for name in self._fields
            for key in (name, SIZE + name)
            if key in arrays
        }
        for key in arrays.keys() & self._schema.set_flags.keys():
            name, rows = key.removeprefix(SET), self._of(key, self._row_numbers, fill=False)
            field = self._schema.fields[name]
            arrays[key] = without_row_0(name, field, arrays[key] & (rows >= 0), rows == 0)
        if self._lasts is not None:
            arrays["is_last"][self._of("is_last", self._lasts)] = True
        if self._options.ids:
            made[STEP_ID] = self._steps
        return arrays | made | {"is_first": self._of("is_first", self.is_first, fill=False)}

    def large(self) -> Iterator[tuple[str, FieldPlan, Located]]:
        """Each large field's name and plan, and where its rows are."""
        for fields, located in self._located:
            for name, field in fields.items():
                if field.storage == "chunks":
                    shape, copies = self._shape_of(name), located.chunk_copies(name)
                    yield name, FieldPlan(field.dtype, shape, field.codec, copies), located

    def _shape_of(self, name: str) -> tuple[int, ...]:
        cells = len(self._offsets[name]) if name in self._offsets else self._options.width
        return self._sequences, cells, *self._fields[name].shape

    def _in_sequences(self, name: str, cells: Array) -> Array:
        sequences, width = self._shape_of(name)[:2]
        if name in self._by_cell:
            return cells.reshape(width, sequences, *cells.shape[1:]).swapaxes(0, 1)
        return cells.reshape(sequences, width, *cells.shape[1:])

    def _flags(self, table: EpisodeColumns) -> Columns:
        plan, options = self._plan, self._options
        flags = {"is_first": np.zeros(self._shape, bool)}
        firsts = plan.cell
        if options.context:
            # A sequence that starts inside an episode goes on from a restored state.
            firsts = firsts[
                plan.row == (0 if options.mode == "chain" else table.first[plan.episode])
            ]
        flags["is_first"].ravel()[firsts] = True
        if options.mode == "pad":
            mask = flags["sample/mask"] = self._held
            drawn = mask[:, options.context : options.context + options.length]
            flags["sample/lengths"] = drawn.sum(axis=1)
        return flags

    def _cut_ends(self, table: EpisodeColumns, is_read: bool) -> Array:
        """The cells in which a learner must see an episode end, though its row lacks `is_last`."""
        plan, lasts = self._plan, np.zeros(self._shape, bool)
        if self._options.mode == "chain":
            lasts[:, :-1] = self.is_first[:, 1:]
        if not is_read and (undrawn := table.undrawn[plan.episode]).any():
            at_end = (undrawn > 0) & (plan.row + plan.rows == drawn_stop(table, plan.episode))
            lasts.ravel()[(plan.cell + plan.rows - 1)[at_end]] = True
        return lasts

    @functools.cached_property
    def _steps(self) -> Array:
        return self._counted(self.origins, NO_STEP)

    @functools.cached_property
    def _row_numbers(self) -> Array:
        return self._counted(0, -1)

    @functools.cached_property
    def _with_rows(self) -> Array:
        return spread(self._plan.cell, self._plan.rows)

    @functools.cached_property
    def _held(self) -> Array:
        mask = np.zeros(self._shape, bool)
        mask.ravel()[self._with_rows] = True
        return mask

    def _counted(self, origins: Array | int, filler: int) -> Array:
        """For each cell, its row's number plus its stretch's origin."""
        numbers = spread(origins + self._plan.row, self._plan.rows)
        if self._is_full:
            return numbers.reshape(self._shape)
        result = np.full(self._shape, filler)
        result.ravel()[self._with_rows] = numbers
        return result

    def _wanted(self, name: str, fill: bool = True) -> Array | None:
        """For each of a field's cells, the cell that it shows. None if that is each in turn."""
        options, width = self._options, self._options.width
        edge = fill and options.fill == "edge" and not self._is_full
        positions = np.arange(width)
        if name in self._offsets:
            positions = np.array(self._offsets[name]) + options.context
        elif not edge:
            return None
        if edge:
            # A goal's cell is no part of the sequence.
            width_without_goal = options.context + options.length
            held = self._held[:, :width_without_goal]
            low = held.argmax(axis=1)[:, None]
            high = low + np.maximum(held.sum(axis=1) - 1, 0)[:, None]
            positions = np.where(
                positions < width_without_goal, np.clip(positions, low, high), positions
            )
        return positions + np.arange(self._sequences)[:, None] * width

    def _of(self, name: str, array: Array, fill: bool = True) -> Array:
        """A field's cells of an array that has every cell."""
        wanted = self._wanted(name, fill)
        return array if wanted is None else array.ravel()[wanted]

    def _stretches(self, where: Rows) -> tuple[Array, Array, Array]:
        """The source, start and rows of stretches that cover all cells, and no two sequences."""
        plan = self._plan
        found = where.find(Ranges(plan.episode, plan.row, plan.row + plan.rows))
        owner, source, start, rows = found
        if not self._is_full:
            cells = rows.cumsum() - rows + (plan.cell - (plan.rows.cumsum() - plan.rows))[owner]
            borders = np.arange(self._sequences + 1) * self._options.width
            edges = distinct(np.concatenate([cells, cells + rows, borders]))
            rows, places = np.diff(edges), edges.searchsorted(cells)
            source, start = np.full(len(rows), PADDING), np.zeros(len(rows), np.int64)
            source[places], start[places] = found.source, found.start
        return source, start, rows

    def _picked(
        self, name: str, source: Array, start: Array, rows: Array
    ) -> tuple[Array, Array, Array]:
        """From the stretches of all cells, those of a field's."""
        cells = self._offsets.get(name)
        is_whole = self._is_full and len(rows) == self._sequences
        if name in self._by_cell:
            if is_whole:
                places = np.add(cells, self._options.context) if cells else np.arange(rows[0])
                source, start = np.tile(source, len(places)), (start + places[:, None]).ravel()
            else:
                order = self._of(name, np.arange(rows.sum()).reshape(self._shape)).T.ravel()
                source, start = source.repeat(rows)[order], spread(start, rows)[order]
            return source, start, np.ones_like(start)
        if is_whole and cells and cells == [*range(cells[0], cells[0] + len(cells))]:
            first = cells[0] + self._options.context
            return source, start + first, np.full(len(rows), len(cells))
        if (wanted := self._wanted(name)) is None:
            return source, start, rows
        return picked(source, start, rows, wanted.ravel(), wanted.shape[1])


def picked(
    source: Array, start: Array, rows: Array, cells: Array, length: int
) -> tuple[Array, Array, Array]:
    """Some cells of these stretches, as stretches of which none crosses a multiple of `length`."""
    source, start = source.repeat(rows)[cells], spread(start, rows)[cells]
    begins = heads(source) | heads(start - np.arange(len(start)))
    begins[::length] = True
    (firsts,) = begins.nonzero()
    return source[firsts], start[firsts], np.diff(firsts, append=len(start))


def without_row_0(name: str, field: Field, flags: Array, is_row_0: Array) -> Array:
    """A field's flags as reads give them: no step led to row 0, so it has no action or reward."""
    return flags & ~is_row_0 if is_outcome(name, field.role) else flags


def small_names(fields: Mapping[str, Field]) -> list[str]:
    """Those that are gathered. `is_first` follows from the rows' numbers."""
    return [n for n, field in fields.items() if field.storage == "memory" and n != "is_first"]
