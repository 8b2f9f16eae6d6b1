"""The files that hold priorities and references, of which a checkpoint writes only what changed.

Each file has the marks of some blocks of rows, and overrides the files before it. A new file takes
in the newest ones that are not much larger than itself. So there are few files, and a mark is
written only a few times for each change.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from replaysvc.engine.state.catalog import Catalog
from replaysvc.engine.state.mutable import COLUMN
from replaysvc.storage.records import REFERENCES
from replaysvc_core.arrays import Array
from replaysvc_core.messages import Message
from replaysvc_core.ranges import distinct, spread
from replaysvc_core.sampling.episodes import Ranges
from replaysvc_core.sampling.row_columns import in_portions
from replaysvc_core.sampling.selectors import BLOCK_BITS
from replaysvc_core.update import ROW_BITS, ROW_MASK

_PREFIX = "marks/"
_SERIAL_SHIFT = ROW_BITS - BLOCK_BITS


class _File(NamedTuple):
    """A marks file, and the blocks that it has."""

    name: str
    blocks: Array


class MarksFiles:
    """The marks files of the last manifest, and the changes that they lack."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._files: list[_File] = []
        self._unsaved = np.zeros(0, np.int64)
        # What the files will be, once the checkpoint in progress is published.
        self._next: list[_File] = []

    def load(self, name: str | None, message: Message) -> None:
        """Apply a file's marks, as far as their rows are held.

        Without a name, they are from a file that the next checkpoint drops.
        """
        catalog, arrays = self._catalog, message.arrays
        steps, rows = arrays["steps"], arrays["rows"]
        serials, first = steps >> ROW_BITS, steps & ROW_MASK
        held, ranges = catalog.table.clip(serials, first, first + rows)
        starts = (rows.cumsum() - rows - first)[held] + ranges.first
        if (priorities := arrays.get(_PREFIX + COLUMN)) is not None:
            catalog.priorities.column()
        for some in in_portions(ranges):
            positions, at = (
                catalog.marks.positions(ranges.take(some)),
                spread(starts[some], ranges.rows[some]),
            )
            if priorities is not None:
                catalog.priorities.column()[positions] = priorities[at]
            for field in catalog.schema.mutable:
                if (refs := arrays.get(_PREFIX + REFERENCES + field)) is not None:
                    catalog.references.put(field, positions, refs[at])
        low = steps >> BLOCK_BITS
        blocks = distinct(spread(low, (steps + rows - 1 >> BLOCK_BITS) + 1 - low))
        if name:
            self._files.append(_File(name, blocks))
        else:
            self._unsaved = blocks

    def capture(self, name: str) -> tuple[list[str], Message | None]:
        """A new manifest's files, and the content of the last if it is new. Needs the turn."""
        catalog, files = self._catalog, self._files.copy()
        blocks = self._unsaved = distinct(
            np.concatenate([self._unsaved, catalog.marks.take_changed()])
        )
        most = 2 * len(catalog.table.slots) + (catalog.rows >> BLOCK_BITS)
        mostly_erased = sum(len(file.blocks) for file in files) > 3 * most
        while files and (
            catalog.dropped or mostly_erased or len(files[-1].blocks) <= 2 * len(blocks)
        ):
            blocks = distinct(np.concatenate([blocks, files.pop().blocks]))
        first = blocks << BLOCK_BITS & ROW_MASK
        held, ranges = catalog.table.clip(blocks >> _SERIAL_SHIFT, first, first + (1 << BLOCK_BITS))
        message = None
        if held.any() and catalog.marks.columns:
            files.append(_File(name, blocks[held]))
            message = self._copy(Ranges.union(ranges))
        self._next = files
        return [file.name for file in files], message

    def published(self) -> None:
        """Note that the manifest which `capture` was last called for is on disk."""
        self._files, self._unsaved = self._next, np.zeros(0, np.int64)

    def _copy(self, ranges: Ranges) -> Message:
        marks, serials = self._catalog.marks, self._catalog.table.serial[ranges.slots]
        total, filled = int(ranges.rows.sum()), 0
        copies = {name: np.empty(total, column.dtype) for name, column in marks.columns.items()}
        for some in in_portions(ranges):
            positions = marks.positions(ranges.take(some))
            for name, column in marks.columns.items():
                copies[name][filled : filled + len(positions)] = column[positions]
            filled += len(positions)
        arrays = {_PREFIX + name: copy for name, copy in copies.items()}
        return Message(
            {}, arrays | {"steps": serials << ROW_BITS | ranges.first, "rows": ranges.rows}
        )
