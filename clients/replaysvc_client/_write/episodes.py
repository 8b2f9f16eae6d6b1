"""A writer's episodes as the store knows them, and the uploads that extend them."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from replaysvc_client._write.environments import IDLE_CHAINS
from replaysvc_client._write.pending import Pending, add_tags
from replaysvc_core.arrays import Array
from replaysvc_core.ranges import groups, heads, spread, tails
from replaysvc_core.schema import Table
from replaysvc_core.tags import Tags
from replaysvc_core.upload import Link, Run, Runs, Upload


class OpenEpisodes:
    """The episodes that a writer has begun to send and has not ended, as columns.

    Only the sending thread uses it.
    """

    def __init__(self, new_id: Callable[[], str]) -> None:
        self._new_id = new_id
        # In the order of the writer's numbers for them: the id, and the rows that are stored.
        self._numbers, self._ids = np.zeros(0, np.int64), np.zeros(0, object)
        self._stored = np.zeros(0, np.int64)
        # The last stored row, as a table and a row of it.
        self._last_table, self._last_row = np.zeros(0, object), np.zeros(0, np.int64)
        # The ended episodes that nothing follows yet, oldest first, and how many of them to keep.
        self._ended: collections.OrderedDict[int, Link] = collections.OrderedDict()
        self._remembered = 0
        # The episode whose next row was refused. It ends next, and nothing may follow it.
        self._cut: list[int] = []
        # All the tags that the writer has given them, and those of them that the store lacks.
        self._tags: dict[int, Tags] = {}
        self._untagged: dict[int, Tags] = {}
        # The ids of those that the store has. Any thread may look here.
        self.stored_ids: dict[int, str] = {}

    @property
    def count(self) -> int:
        return int(np.count_nonzero(self._stored))

    def running(self) -> list[str]:
        """The ids of those that the store has."""
        ids: list[str] = self._ids[self._stored > 0].tolist()
        return ids

    def numbers(self, ids: Iterable[str]) -> Array:
        wanted = set(ids)
        return np.asarray(self._numbers[np.fromiter(map(wanted.__contains__, self._ids), bool)])

    def restart(self, numbers: Array) -> list[tuple[Table, Array]]:
        """Have these episodes go on under new ids. Returns their last rows, with their numbers."""
        places = self._numbers.searchsorted(numbers)
        stored = places[self._stored[places] > 0]
        last = [
            (table.take(self._last_row[stored[members]]), self._numbers[stored[members]])
            for table, members in by_object(self._last_table[stored])
        ]
        self._drop(places)
        self._untagged |= {n: self._tags[n] for n in self._tags.keys() & numbers.tolist()}
        return last

    def take_tags(self, pending: Pending) -> None:
        """Keep its tags, to send each with the next upload that can carry them."""
        add_tags(self._tags, pending.tags)
        add_tags(self._untagged, pending.tags)
        pending.tags = {}

    def lose(self, pending: Pending) -> None:
        """Note that these rows will not be stored, so that no chain passes over them."""
        self._unlink(pending)
        self._cut = pending.episode.tolist()

    def upload(self, pending: Pending) -> tuple[Upload, Callable[[], None]]:
        """The upload that stores these rows and ends, and a function to call once it has."""
        if simple := self._going_on(pending):
            return simple
        order = pending.episode.argsort(kind="stable")
        episode, table = pending.episode[order], pending.table[order]
        (starts,) = heads(episode).nonzero()
        places = self._places(episode[starts])
        counts, stored = _sizes(starts, len(order)), self._stored[places]
        if not stored.all():
            # Rows 0 get tables of their own, since they may lack fields and settle no types.
            table[starts[stored == 0]] += len(pending.tables)
        (firsts,) = (heads(episode) | heads(table)).nonzero()
        owner, rows = starts.searchsorted(firsts, "right") - 1, _sizes(firsts, len(order))
        run_places, number = places[owner], table[firsts]

        tables: list[Table] = []
        row, position = pending.row[order], np.empty(len(order), np.int64)
        for table_rows in groups(number):
            members = spread(firsts[table_rows], rows[table_rows])
            position[members] = np.arange(len(members))
            tables.append(
                pending.tables[number[table_rows[0]] % len(pending.tables)].take(row[members])
            )
            number[table_rows] = len(tables) - 1
        last_runs, (ending, tagged) = tails(owner), self._ending_and_tagged(pending, places)
        # An episode that only ends, or only has new tags, gets a run without rows.
        quiet = (
            np.setdiff1d(np.union1d(ending, tagged), places)
            if len(ending) + len(tagged)
            else ending
        )
        quiet = quiet[self._stored[quiet] > 0]
        all_places, with_rows = np.concatenate([run_places, quiet]), slice(len(firsts))
        runs = Runs.blank(self._ids[all_places].tolist())
        runs.offset[:] = self._stored[all_places]
        runs.offset[with_rows] += firsts - starts[owner]
        runs.table[with_rows], runs.rows[with_rows] = number, rows
        runs.first_tick[with_rows], runs.last_tick[with_rows] = (
            order[firsts],
            order[firsts + rows - 1],
        )
        if len(ending):
            runs.end[:] = np.isin(all_places, ending)
            runs.end[with_rows] &= last_runs
        for run in np.flatnonzero(np.isin(all_places, tagged)).tolist() if len(tagged) else ():
            runs.tags[run] = self._untagged[self._numbers.item(all_places[run])]
        if len(pending.links):
            new = stored == 0
            numbers = zip(
                episode[starts[new]].tolist(),
                firsts.searchsorted(starts[new]).tolist(),
                strict=True,
            )
            totals = self._stored.copy()
            totals[places] += counts
            runs.follows = self._links(dict(numbers), pending.links, totals)

        def note_stored() -> None:
            self._stored[places] += counts
            for sent in self._numbers[tagged].tolist():
                self._untagged.pop(sent, None)
            begun = places[stored == 0]
            self.stored_ids.update(
                zip(self._numbers[begun].tolist(), self._ids[begun], strict=True)
            )
            last = position[starts + counts - 1]
            for members in groups(number[last_runs]):
                # A copy, so that an episode which goes quiet keeps little memory.
                self._last_table[places[members]] = tables[number[last_runs][members[0]]].take(
                    last[members]
                )
                self._last_row[places[members]] = np.arange(len(members))
            if len(ending):
                self._end(ending)
            self._unlink(pending)
            self._cut = []

        return Upload(tables, runs), note_stored

    def _ending_and_tagged(self, pending: Pending, places: Array) -> tuple[Array, Array]:
        """The places of the episodes that end, and of those whose new tags can be sent now."""
        ending = tagged = places[:0]
        if len(pending.ended):
            ending = np.flatnonzero(np.isin(self._numbers, pending.ended))
        if self._untagged:
            begun = self._stored > 0
            begun[places] = True
            tagged = np.flatnonzero(begun & np.isin(self._numbers, list(self._untagged)))
        return ending, tagged

    def _going_on(self, pending: Pending) -> tuple[Upload, Callable[[], None]] | None:
        """`upload` in plain numbers, for when the only episode has gained one table of rows."""
        if len(self._numbers) != 1 or len(pending.tables) != 1 or len(pending.ended):
            return None
        (table,), stored = pending.tables, self._stored.item(0)
        if (
            self._untagged
            or not stored
            or pending.episode.tolist() != self._numbers.tolist() * table.rows
        ):
            return None

        def note_stored() -> None:
            self._stored[0], self._last_table[0], self._last_row[0] = (
                stored + table.rows,
                table,
                table.rows - 1,
            )

        return Upload([table], Runs.of([Run(self._ids[0], stored, 0, table.rows)])), note_stored

    def _links(self, first_runs: dict[int, int], links: Array, totals: Array) -> dict[int, Link]:
        """The predecessors of the runs that start episodes. `totals` are the open ones' rows."""
        found, places = {}, self._numbers.searchsorted(links[:, 1]).tolist()
        for (episode, previous), place in zip(links.tolist(), places, strict=True):
            link = self._ended.get(previous)
            if place < len(totals) and self._numbers[place] == previous:
                link = Link(self._ids[place], totals.item(place))
            if link and episode in first_runs:
                found[first_runs[episode]] = link
        return found

    def _unlink(self, pending: Pending) -> None:
        """Forget the predecessors of the episodes that have rows here."""
        if len(pending.links):
            for previous in pending.links[
                np.isin(pending.links[:, 0], pending.episode), 1
            ].tolist():
                self._ended.pop(previous, None)

    def _end(self, places: Array) -> None:
        self._remembered = max(self._remembered, 2 * (len(self._numbers) + IDLE_CHAINS))
        columns = (column[places].tolist() for column in (self._numbers, self._ids, self._stored))
        for number, id, rows in zip(*columns, strict=True):
            self._tags.pop(number, None)
            self._untagged.pop(number, None)
            if number not in self._cut:
                self._ended[number] = Link(id, rows)
        while len(self._ended) > self._remembered:
            self._ended.popitem(last=False)
        self._drop(places)

    def _places(self, numbers: Array) -> Array:
        """Where these episodes are in the columns, which they join if they are new."""
        places = self._numbers.searchsorted(numbers)
        new = self._numbers.searchsorted(numbers, "right") == places
        if new.any():
            ids = np.array([self._new_id() for _ in range(np.count_nonzero(new))], object)
            added: list[Any] = [numbers[new], ids, 0, None, 0]
            pairs = zip(self._columns(), added, strict=True)
            self._set(np.insert(column, places[new], values) for column, values in pairs)
            places = self._numbers.searchsorted(numbers)
        return places

    def _drop(self, places: Array) -> None:
        for number in self._numbers[places].tolist():
            self.stored_ids.pop(number, None)
        kept = np.ones(len(self._numbers), bool)
        kept[places] = False
        self._set(column[kept] for column in self._columns())

    def _columns(self) -> list[Array]:
        return [self._numbers, self._ids, self._stored, self._last_table, self._last_row]

    def _set(self, columns: Iterable[Array]) -> None:
        self._numbers, self._ids, self._stored, self._last_table, self._last_row = columns


def by_object(objects: Array) -> list[tuple[Any, Array]]:
    """Each object in an array of them, with the indices at which it is."""
    found = groups(np.fromiter(map(id, objects), np.uint64, len(objects)))
    return [
        (objects[members[0]], members)
        for members in sorted(found, key=lambda members: members.item(0))
    ]


def _sizes(starts: Array, total: int) -> Array:
    return np.asarray(np.concatenate([starts[1:], [total]])[: len(starts)] - starts)
