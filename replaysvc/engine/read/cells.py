"""From a plan to the arrays of its batches: which cells each field has, and what they hold."""

import functools
from collections.abc import Iterator

import numpy as np

from replaysvc.engine.read.batches import Planned
from replaysvc.engine.read.located import LocatedRows, small_names, without_row_0
from replaysvc.engine.read.values import read_values
from replaysvc.engine.state.catalog import Catalog
from replaysvc.engine.state.episodes import EpisodeTable, Ranges
from replaysvc.engine.state.sources import PADDING
from replaysvc.storage.row_source import RowSource
from replaysvc.storage.values import ValueFiles
from replaysvc_core.arrays import Array, Columns
from replaysvc_core.batches import FieldPlan
from replaysvc_core.fields import Field
from replaysvc_core.fields.names import SET, STEP_ID
from replaysvc_core.options import SampleOptions
from replaysvc_core.ranges import distinct, heads, spread
from replaysvc_core.sampling.episodes import drawn_stop
from replaysvc_core.update import NO_STEP, ROW_BITS


class Cells:
    """The cells of some planned batches, numbered through all of their sequences.

    Make it under the catalog's lock, and call `read` outside that.
    """

    def __init__(
        self, catalog: Catalog, planned: Planned, options: SampleOptions, fields: dict[str, Field]
    ) -> None:
        self._options, self._fields = options, fields
        every = range(-options.context, options.width - options.context)
        given = (options.offsets or {}).items()
        self._offsets = {
            n: places for n, places in given if len(places) != len(every) or places != [*every]
        }
        self._offsets |= {SET + name: places for name, places in self._offsets.items()}
        self._schema = catalog.schema
        plan, self._shape = self._plan, _ = planned.plan, planned.shape
        self._sequences = self._shape[0] * self._shape[1]
        self._is_full = plan.rows.sum() == self._sequences * options.width
        self._made = self._flags(catalog.table)
        self.is_first = self._made["is_first"]
        self._lasts = (
            self._cut_ends(catalog.table, planned.is_read) if "is_last" in fields else None
        )
        self._made |= {name: a.reshape(self._shape[:2]) for name, a in planned.arrays.items()}
        mutable = [name for name, field in fields.items() if field.mutable]
        self._references: Columns = {}
        if options.ids or mutable:
            self._steps = self._counted(catalog.table.serial[plan.episode] << ROW_BITS, NO_STEP)
        if mutable:
            positions = self._counted(catalog.table.base[plan.episode], 0)
            for name in mutable:
                self._references[name] = catalog.references.at(name, self._of(name, positions))
        # Fields that have the same cells are located together.
        alike: dict[tuple[int, ...], dict[str, Field]] = {}
        for name, field in fields.items():
            if name != "is_first" and not field.mutable:
                alike.setdefault(tuple(self._offsets.get(name, ())), {})[name] = field
        whole = self._stretches(catalog) if alike else ()
        self._located = [
            (
                group,
                LocatedRows(catalog, *self._picked(next(iter(group)), *whole), small_names(group)),
            )
            for group in alike.values()
        ]

    def read(self, values: ValueFiles) -> Columns:
        """All arrays but those of the large fields. Raises Damaged or BadValues."""
        arrays: Columns = {}
        made, starts = self._made, self._made["is_first"]
        for fields, located in self._located:
            for name, packed in located.small(self._options.cells(next(iter(fields)))).items():
                arrays[name] = fields[name].kind.unpack(fields[name], packed)
        for name, refs in self._references.items():
            steps = self._of(name, self._steps)
            arrays[name], is_set = read_values(values, name, self._fields[name], steps, refs)
            is_set &= self._of(name, self._steps, fill=False) != NO_STEP
            made[SET + name] = is_set
        arrays = {n: arrays[n].reshape(self.shape(n)) for n in self._fields if n in arrays}
        for key in arrays.keys() & self._schema.set_flags.keys():
            name, rows = key.removeprefix(SET), self._of(key, self._row_numbers, fill=False)
            field = self._schema.fields[name]
            arrays[key] = without_row_0(name, field, arrays[key] & (rows >= 0), rows == 0)
        if self._lasts is not None:
            arrays["is_last"][self._of("is_last", self._lasts)] = True
        if self._options.ids:
            made[STEP_ID] = self._steps
        return arrays | made | {"is_first": self._of("is_first", starts, fill=False)}

    def large(self) -> Iterator[tuple[str, FieldPlan, dict[int, RowSource]]]:
        """Each large field's name and plan, and the sources of its chunks by their numbers."""
        for fields, located in self._located:
            for name, field in fields.items():
                if field.storage == "chunks":
                    (copies, sources), (count, *shape) = (
                        located.chunk_copies(name),
                        self.shape(name),
                    )
                    borders = np.arange(1, count + 1) * shape[0] * shape[1]
                    ends = copies[:, 2].cumsum().searchsorted(borders, "right")
                    yield (
                        name,
                        FieldPlan(field.dtype, tuple(shape), field.codec, copies, ends),
                        sources,
                    )

    def shape(self, name: str) -> tuple[int, ...]:
        return *self._shape[:2], self._options.cells(name), *self._fields[name].shape

    def _flags(self, table: EpisodeTable) -> Columns:
        plan, options = self._plan, self._options
        flags = {"is_first": np.zeros(self._shape, bool)}
        # With context, a sequence that starts inside an episode goes on from a restored state.
        origin = 0 if options.mode == "chain" else table.first[plan.episode]
        flags["is_first"].ravel()[plan.cell[plan.row == origin if options.context else ...]] = True
        if options.mode == "pad":
            mask = flags["sample/mask"] = self._held
            drawn = mask[..., options.context : options.context + options.length]
            flags["sample/lengths"] = drawn.sum(axis=-1)
        return flags

    def _cut_ends(self, table: EpisodeTable, is_read: bool) -> Array:
        """The cells in which a learner must see an episode end, though its row lacks `is_last`."""
        plan, lasts = self._plan, np.zeros(self._shape, bool)
        if self._options.mode == "chain":
            lasts[..., :-1] = self.is_first[..., 1:]
        if not is_read and (undrawn := table.undrawn[plan.episode]).any():
            at_end = (undrawn > 0) & (plan.row + plan.rows == drawn_stop(table, plan.episode))
            lasts.ravel()[(plan.cell + plan.rows - 1)[at_end]] = True
        return lasts

    @functools.cached_property
    def _row_numbers(self) -> Array:
        return self._counted(np.zeros_like(self._plan.row), -1)

    @functools.cached_property
    def _with_rows(self) -> Array:
        return spread(self._plan.cell, self._plan.rows)

    @functools.cached_property
    def _held(self) -> Array:
        mask = np.zeros(self._shape, bool)
        mask.ravel()[self._with_rows] = True
        return mask

    def _counted(self, origins: Array, filler: int) -> Array:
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
            held = self._held.reshape(-1, width)[:, :width_without_goal]
            low = held.argmax(axis=1)[:, None]
            high = low + np.maximum(held.sum(axis=1) - 1, 0)[:, None]
            positions = np.where(
                positions < width_without_goal, np.clip(positions, low, high), positions
            )
        cells = positions + np.arange(self._sequences)[:, None] * width
        return cells.reshape(*self._shape[:2], options.cells(name))

    def _of(self, name: str, array: Array, fill: bool = True) -> Array:
        """A field's cells of an array that has every cell."""
        wanted = self._wanted(name, fill)
        return array if wanted is None else array.ravel()[wanted]

    def _stretches(self, catalog: Catalog) -> tuple[Array, Array, Array]:
        """The source, start and rows of stretches that cover all cells, and no two sequences."""
        plan = self._plan
        found = catalog.placement.find(Ranges(plan.episode, plan.row, plan.row + plan.rows))
        owner, index, start, rows = found
        if not self._is_full:
            cells = rows.cumsum() - rows + (plan.cell - (plan.rows.cumsum() - plan.rows))[owner]
            borders = np.arange(self._sequences + 1) * self._options.width
            edges = distinct(np.concatenate([cells, cells + rows, borders]))
            rows, places = np.diff(edges), edges.searchsorted(cells)
            index, start = np.full(len(rows), PADDING), np.zeros(len(rows), np.int64)
            index[places], start[places] = found.source, found.start
        return index, start, rows

    def _picked(
        self, name: str, index: Array, start: Array, rows: Array
    ) -> tuple[Array, Array, Array]:
        """From the stretches of all cells, those of a field's."""
        if (wanted := self._wanted(name)) is None:
            return index, start, rows
        cells, size = wanted.ravel(), wanted.shape[-1]
        index, start = index.repeat(rows)[cells], spread(start, rows)[cells]
        if size == 1:
            return index, start, np.ones_like(start)
        begins = heads(index) | heads(start - np.arange(len(start)))
        begins[::size] = True
        (firsts,) = begins.nonzero()
        return index[firsts], start[firsts], np.diff(firsts, append=len(start))
