"""Rows on their way to a store, as columns, with the episode that each belongs to."""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from replaysvc_client._write.rows import Row, RowLayout, stack
from replaysvc_core.arrays import Array
from replaysvc_core.ranges import groups
from replaysvc_core.schema import Table
from replaysvc_core.tags import Tags, merged_tags

_NONE, _NO_LINKS = np.zeros(0, np.int64), np.zeros((0, 2), np.int64)
# What is kept for each row, or for an episode's end, apart from its data.
_OVERHEAD = 24


@dataclasses.dataclass(eq=False)
class Pending:
    """Rows in the order in which they were added, and the episodes that end after their last.

    A writer numbers its episodes as they start, and gives them ids only when it sends them.
    """

    tables: list[Table]
    # For each row: its episode, its table, and its number in that. A table's rows are in order.
    episode: Array
    table: Array
    row: Array
    ended: Array
    # A row for each episode that starts here and has a predecessor: the two numbers.
    links: Array = dataclasses.field(default_factory=lambda: _NO_LINKS)
    # The tags to add to episodes.
    tags: dict[int, Tags] = dataclasses.field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.episode) + len(self.ended)

    @property
    def nbytes(self) -> int:
        return sum(table.nbytes for table in self.tables) + _OVERHEAD * len(self)

    @classmethod
    def of(cls, table: Table, episodes: Array) -> Pending:
        """A table with a row for each of these episodes."""
        return cls([table], episodes, np.zeros(table.rows, np.int64), np.arange(table.rows), _NONE)

    @classmethod
    def ending(cls, episodes: Array, links: Array = _NO_LINKS) -> Pending:
        return cls([], _NONE, _NONE, _NONE, episodes, links)

    @classmethod
    def tagging(cls, tags: dict[int, Tags]) -> Pending:
        return cls([], _NONE, _NONE, _NONE, _NONE, tags=tags)

    @classmethod
    def join(cls, items: Sequence[Item]) -> Pending:
        """The items one after another, with one table for each kind of row."""
        parts: list[Pending] = []
        for single, some in itertools.groupby(items, lambda item: isinstance(item, tuple)):
            members: list[Any] = list(some)
            parts += [_stacked(members)] if single else members
        if len(parts) == 1:
            return parts[0]
        kinds: dict[Hashable, list[Table]] = {}
        # For each table of each part: the number of its kind, and where it starts in that.
        numbers: dict[Hashable, int] = {}
        sizes, places = collections.Counter[Hashable](), []
        for table in (table for part in parts for table in part.tables):
            kind = table.layout
            kinds.setdefault(kind, []).append(table)
            places.append((numbers.setdefault(kind, len(numbers)), sizes[kind]))
            sizes[kind] += table.rows
        episode, old, row, ended, links = (
            np.concatenate([getattr(part, name) for part in parts])
            for name in ("episode", "table", "row", "ended", "links")
        )
        counts = np.array([(len(part.tables), len(part.episode)) for part in parts]).T
        old += (counts[0].cumsum() - counts[0]).repeat(counts[1])
        new, shift = np.array(places, np.int64).reshape(-1, 2).T
        tables = list(map(Table.joined, kinds.values()))
        tags: dict[int, Tags] = {}
        for part in parts:
            add_tags(tags, part.tags)
        return cls(tables, episode, new[old], row + shift[old], ended, links, tags)

    def select(self, rows: Array, ended: Array) -> Pending:
        """The rows and ends for which these masks are true, in memory of their own. No tags."""
        number, old = self.table[rows], self.row[rows]
        tables: list[Table] = []
        table, row = np.zeros((2, len(old)), np.int64)
        for members in groups(number):
            table[members], row[members] = len(tables), np.arange(len(members))
            tables.append(self.tables[number[members[0]]].take(old[members]))
        return Pending(tables, self.episode[rows], table, row, self.ended[ended], self.links)

    def halves(self) -> tuple[Pending, Pending]:
        """Neither is empty, if there are at least two rows or ends."""
        rows, ends = len(self.episode), len(self.ended)
        early = np.arange(rows) < max(1, rows // 2)
        if rows > 1:
            ending = ~np.isin(self.ended, self.episode[~early])
        else:
            ending = np.arange(ends) < (0 if rows else ends // 2)
        return self.select(early, ending), self.select(~early, ~ending)


# What a writer queues: one row of an episode, or many rows and ends.
Item = tuple[int, Row] | Pending


def add_tags(known: dict[int, Tags], more: dict[int, Tags]) -> None:
    known |= more | {n: merged_tags(known[n], more[n]) for n in known.keys() & more.keys()}


def _stacked(items: Iterable[tuple[int, Row]]) -> Pending:
    kinds: dict[RowLayout, tuple[int, list[Row]]] = {}
    places: list[int] = []
    for episode, row in items:
        number, rows = kinds.get(row.layout) or kinds.setdefault(row.layout, (len(kinds), []))
        places += episode, number, len(rows)
        rows.append(row)
    episodes, table, row_numbers = np.array(places, np.int64).reshape(-1, 3).T
    return Pending([stack(rows) for _, rows in kinds.values()], episodes, table, row_numbers, _NONE)
