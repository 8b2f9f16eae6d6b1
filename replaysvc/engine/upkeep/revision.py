"""Segments that a checkpoint replaces for the sake of a few fields: dropped ones, and derived ones.

Derived values never pass through the journal. They are stored once the manifest names the segments.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator

import numpy as np

from replaysvc.engine.call import Reserve
from replaysvc.engine.read.located import LocatedRows
from replaysvc.engine.state.catalog import Catalog
from replaysvc.engine.upkeep.arrays import large_rows, segment_arrays
from replaysvc.engine.upkeep.compaction import Compression
from replaysvc.storage.files import Files
from replaysvc.storage.row_source import Damaged
from replaysvc.storage.segment import Segment
from replaysvc.storage.segment_writing import revise_segment
from replaysvc_core.arrays import Array
from replaysvc_core.checks import brief
from replaysvc_core.codecs import CODECS, BadChunk
from replaysvc_core.errors import Conflict, InvalidInput, SchemaError
from replaysvc_core.fields import Field
from replaysvc_core.fields.names import SET
from replaysvc_core.ranges import distinct, groups
from replaysvc_core.sampling.cells import small_names
from replaysvc_core.sampling.episodes import Ranges
from replaysvc_core.schema import Schema, Table
from replaysvc_core.strings import is_bytes
from replaysvc_core.update import check_step_ids

# A segment in which one derived field would take more than this is cut into smaller ones first.
_FIELD_BYTES = 384 << 20


@dataclasses.dataclass
class Fill:
    """Packed values of a derived field, for the steps that are still to get them."""

    name: str
    field: Field
    steps: Array
    values: Array
    # How many rows have been found, and have the field by now.
    stored: int = 0
    attempts: int = 0

    @classmethod
    def checked(
        cls, schema: Schema, name: str, steps: Array, column: Array, reserve: Reserve
    ) -> Fill:
        field, steps = schema.fields.get(name), check_step_ids(steps)
        if not (field and field.derived) or CODECS[field.codec].has_clips:
            raise SchemaError(f"there is no derived field {brief(name)}, or it is video")
        if steps.shape != column.shape[:1] or len(distinct(steps)) < len(steps):
            raise InvalidInput("a derived field needs one value for each of some different steps")
        if is_bytes(column):
            field.kind.verify(name, field, column, reserve)
        reserve(len(steps) * field.packed_bytes)
        table = Table(len(steps), {name: field.kind.conform(name, field, column)})
        return cls(name, field, steps, schema.pack(table).columns[name])

    def by_segment(self, catalog: Catalog) -> dict[Segment, tuple[Array, Array]]:
        """Which of its steps each segment holds, and in which rows. It forgets erased steps."""
        if catalog.schema.fields.get(self.name) != self.field:
            raise Conflict(f"field {brief(self.name)} has been dropped or changed meanwhile")
        held, slots, rows = catalog.table.locate(self.steps)
        self.keep(held)
        _, source, start, _ = catalog.placement.find(Ranges(slots, rows, rows + 1))
        found = ((catalog.sources.objects[source[some[0]]], some) for some in groups(source))
        return {place: (some, start[some]) for place, some in found if isinstance(place, Segment)}

    def too_large(self, catalog: Catalog) -> set[str]:
        """The names of the segments to rewrite before they take any value."""
        self.attempts += 1
        most = _FIELD_BYTES // self.field.packed_bytes if self.attempts == 1 else np.inf
        return {segment.entry.name for segment in self.by_segment(catalog) if segment.rows > most}

    def keep(self, which: Array) -> None:
        if not which.all():
            self.steps, self.values = self.steps[which], self.values[which]


class Revisions:
    """Made while the dataset stands still, written while it goes on, and then installed."""

    def __init__(self, catalog: Catalog, kept: list[Segment], fill: Fill | None) -> None:
        self._dropped, self._fill = frozenset(catalog.dropped), fill
        self._stale = [segment for segment in kept if self._dropped & segment.fields.keys()]
        self._filled: dict[Segment, tuple[Array, Array, LocatedRows]] = {}
        for segment, places in fill.by_segment(catalog).items() if fill else ():
            if fill and segment in kept:
                index, start, rows = np.array(
                    [[catalog.sources.index(segment)], [0], [segment.rows]]
                )
                names = [*small_names({fill.name: fill.field}), SET + fill.name]
                self._filled[segment] = *places, LocatedRows(catalog, index, start, rows, names)
        # By the old segments, their replacements; and the values that rows have gained.
        self.new: dict[Segment, Segment] = {}
        self.gained: list[tuple[str, Field, Array]] = []

    def write(self, files: Files, compression: Compression) -> None:
        for old in dict.fromkeys([*self._stale, *self._filled]):
            arrays = {}
            if self._fill and (values := self._with_values(self._fill, old)):
                fields, rows = {self._fill.name: self._fill.field}, self._filled[old][2]
                try:
                    arrays = segment_arrays(
                        fields, rows, old.read_meta(), values, compression, bool
                    )
                except BadChunk as error:
                    raise Damaged(old, str(error)) from None
            if arrays or old in self._stale:
                self.new[old] = revise_segment(files, old, self._dropped | arrays.keys(), arrays)

    def install(self, catalog: Catalog) -> None:
        """Needs the committer's turn."""
        with catalog.lock:
            catalog.dropped -= self._dropped
            for old, new in self.new.items():
                catalog.sources.replace(old, new)
            if len(slots := catalog.placement.held_in(self.new.values()).slots):
                catalog.table.changed(slots)
                catalog.table.moved[slots] = catalog.table.changes
            if fill := self._fill:
                done = np.zeros(len(fill.steps), bool)
                for which, _, _ in self._filled.values():
                    done[which] = True
                catalog.table.revise(catalog.table.locate(fill.steps[done])[1])
                fill.stored += int(done.sum())
                fill.keep(~done)

    def _with_values(self, fill: Fill, segment: Segment) -> dict[str, Iterable[Array]]:
        """The field and its flags in all of a segment's rows, unless none gains a value."""
        if segment not in self._filled:
            return {}
        name, field, (which, places, rows) = fill.name, fill.field, self._filled[segment]
        small = rows.verified()
        flags = small.get(SET + name, np.ones(segment.rows, bool))
        (lacking,) = (~flags[places]).nonzero()
        if not len(lacking):
            return {}
        lacking = lacking[places[lacking].argsort()]
        places, values = places[lacking], fill.values[which[lacking]]
        flags[places] = True
        self.gained.append((name, field, values))
        old = [small[name]] if field.storage == "memory" else large_rows(rows, name, field)
        return {name: _overwritten(old, places, values), SET + name: [flags]}


def _overwritten(stretches: Iterable[Array], places: Array, values: Array) -> Iterator[Array]:
    start = 0
    for rows in stretches:
        some = slice(*places.searchsorted([start, start + len(rows)]))
        rows[places[some] - start] = values[some]
        start += len(rows)
        yield rows
