"""Where an upload's runs fall in their episodes: which rows are new, and which are repeats.

It works on all runs at once. Only episodes that are not held, and repeats, are looked at singly.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from replaysvc.engine.limits import Limits
from replaysvc.engine.state.catalog import Catalog
from replaysvc.storage.records import Entries
from replaysvc_core.arrays import Array
from replaysvc_core.checks import brief
from replaysvc_core.errors import Conflict, InvalidInput, NotFound
from replaysvc_core.ranges import groups, heads, tails
from replaysvc_core.tags import Tags, merged_tags
from replaysvc_core.update import MAX_SERIALS, ROW_BITS
from replaysvc_core.upload import Runs, Upload, check_is_first

_MAX_ROWS = 1 << ROW_BITS


@dataclasses.dataclass
class Receipt:
    """What an upload did."""

    # For each of its episodes: the rows that it has had by now, and whether it is running.
    rows: Array = dataclasses.field(default_factory=lambda: np.zeros(0, np.int64))
    running: Array = dataclasses.field(default_factory=lambda: np.zeros(0, bool))
    erased: list[str] = dataclasses.field(default_factory=list)
    # The numbers of rows and of episodes that were new.
    stored: int = 0
    started: int = 0


class Repeat(NamedTuple):
    """Rows that an episode has had before: `rows` of them, from row `start` of a table."""

    episode: str
    offset: int
    table: int
    start: int
    rows: int


class LocatedRuns:
    """An upload's runs in the order of their episodes' serials, with their offsets worked out.

    Raises Conflict, NotFound or InvalidInput if any run cannot be taken.
    """

    def __init__(self, catalog: Catalog, upload: Upload, limits: Limits, next_serial: int) -> None:
        self.receipt, runs = Receipt(), upload.runs
        self._retags, self._trimmed, self._first_new = upload.retags, upload.trimmed, next_serial
        serial, had, running = self._episodes(catalog, upload, limits, next_serial)
        order = self._order = serial.argsort(kind="stable")
        self._table, self._runs, self._serial = catalog.table, runs, serial[order]
        self._tombstones = catalog.tombstones
        had, running = had[order], running[order]
        given, self.table, self.rows, self._end = runs.matrix[:4, order]
        self._start = _starts(runs)[order]

        leading = heads(self._serial)
        (firsts,), episode = leading.nonzero(), leading.cumsum() - 1
        origin = np.where(given < 0, had, given)
        # For each run, the rows and the ends that its episode has earlier in the upload.
        before = np.cumsum((self.rows, self._end), axis=1) - (self.rows, self._end)
        rows_before, ends_before = before - before[:, firsts[episode]]
        self._offset = origin[firsts[episode]] + rows_before
        self.stop = self._offset + self.rows
        self._open = running & (ends_before == 0)
        final = np.maximum.reduceat(np.where(self._open, np.maximum(self.stop, had), had), firsts)
        # The rows that its episode has by the time that each run is stored.
        self._have = np.where(leading, had, np.maximum(had, self._offset))
        self._have = np.where(self._open, self._have, final[episode])
        if not (
            self._open
            & (given == self._have)
            & (given == self._offset)
            & (self.rows > 0)
            & (self.stop <= _MAX_ROWS)
        ).all():
            self._check(given)
        self.receipt.rows, self.receipt.stored = final, int((final - had[firsts]).sum())
        self.receipt.running = (self._open & (self._end == 0))[tails(self._serial)]

    def past_first_row(self, tables: int) -> list[bool]:
        """Whether each table has rows past an episode's row 0."""
        counts = np.bincount(self.table, (self.rows > 0) & (self.stop > 1), tables)
        return [count > 0 for count in counts.tolist()]

    def rows_0(self) -> Array:
        """The table, and the row in that, of each row 0 in the upload."""
        starting = (self._offset == 0) & (self.rows > 0)
        return np.stack([self.table[starting], self._start[starting]], 1)

    def last_rows(self) -> Array:
        """The table, and the row in that, of each episode's last row in the upload."""
        ending = (self._end > 0) & (self.rows > 0)
        return np.stack([self.table[ending], (self._start + self.rows - 1)[ending]], 1)

    def entries(self) -> Entries:
        """What is new. Its sums are still zero."""
        runs, have = self._runs, self._have
        first_tick, last_tick = runs.first_tick[self._order], runs.last_tick[self._order]
        (new,) = (self._open & ((self.stop > have) | (self._end > 0))).nonzero()
        # Erasure relies on episodes being born in the order of their serials.
        (starts,) = (heads(self._serial) & (self._serial >= self._first_new)).nonzero()
        first_tick[starts] = np.maximum.accumulate(first_tick[starts])
        where = self._serial, have, self.table, self._start + have - self._offset, self.stop - have
        matrix = np.array((*where, self._end, first_tick, np.maximum(first_tick, last_tick)))
        ids = list(map(runs.ids.__getitem__, self._order[starts].tolist()))
        self.receipt.started = len(ids)
        entries = Entries(
            matrix[:, new], np.zeros(len(new)), {}, ids, self._tags() if runs.tags else {}
        )
        entries.follows = self._follows(starts) if runs.follows else None
        if self._trimmed and have[starts].any():
            entries.starts = self._serial[starts]
            lacking = [self._trimmed[id].score if id in self._trimmed else 0 for id in ids]
            entries.score[new.searchsorted(starts)] = lacking
        return entries

    def repeats(self) -> Iterator[Repeat]:
        counts = np.minimum(self._have, self.stop) - self._offset
        for at in counts.nonzero()[0].tolist():
            where = (column.item(at) for column in (self._offset, self.table, self._start, counts))
            yield Repeat(self._id(at), *where)

    def check_is_first(self, table: int, flags: Array) -> None:
        """Refuse a table's `is_first` column if it is true past any episode's row 0."""
        in_table = (self.table == table) & (self.rows > 0)
        if np.count_nonzero(flags) > np.count_nonzero(
            flags[self._start[in_table & (self._offset == 0)]]
        ):
            for at in in_table.nonzero()[0].tolist():
                rows = flags[self._start[at] : self._start[at] + self.rows[at]]
                check_is_first(rows, self._offset.item(at), self._id(at))

    def _episodes(
        self, catalog: Catalog, upload: Upload, limits: Limits, next_serial: int
    ) -> tuple[Array, Array, Array]:
        """For each run: its episode's serial, the rows that it has had, and whether it is running.

        An erased episode gets a negative serial, unless the upload starts another under its id.
        """
        table, runs = catalog.table, upload.runs
        slots = table.by_id(runs.ids)
        serial, had, running = table.serial[slots], table.stop[slots], table.running[slots]
        (absent,) = (slots < 0).nonzero()
        if len(absent):
            names = list(map(runs.ids.__getitem__, absent.tolist()))
            states = dict.fromkeys(names, (0, 0, False))
            first_runs = dict(zip(names[::-1], absent[::-1].tolist(), strict=True))
            for episode in states:
                run = first_runs[episode]
                limits.check_name(episode, "an episode's id")
                first = self._trimmed[episode].first_row if episode in self._trimmed else 0
                had_rows, has_rows = catalog.tombstones.get(episode), runs.rows[run] > 0
                is_other = has_rows and not upload.unique_ids
                if had_rows is None or (is_other and runs.offset[run] == first):
                    states[episode], next_serial = (next_serial, first, True), next_serial + 1
                elif is_other:
                    raise Conflict(
                        f"episode {brief(episode)} has been erased, so it takes no more rows: "
                        "start another, with offset 0",
                        episode=episode,
                        rows=had_rows,
                        ended={episode: had_rows},
                    )
                else:
                    self.receipt.erased.append(episode)
                    states[episode] = -len(self.receipt.erased), had_rows, False
            if next_serial > MAX_SERIALS:
                raise InvalidInput(
                    f"a dataset takes {MAX_SERIALS} episodes in its life; use another"
                )
            found = np.array(list(map(states.__getitem__, names)))
            serial[absent], had[absent], running[absent] = found.T
        return serial, had, running

    def _tags(self) -> dict[int, Tags]:
        """By serial, all tags of each episode to whose tags the upload adds."""
        counts, found = (
            (self.stop > self._have) | (self.rows == 0) | self._retags,
            dict[int, Tags](),
        )
        for at, run in zip(counts.nonzero()[0].tolist(), self._order[counts].tolist(), strict=True):
            if not (tags := self._runs.tags.get(run)):
                continue
            slot, serial = self._table.slots.get(self._id(at)), self._serial.item(at)
            old = found.get(serial) or (slot is not None and self._table.tags[slot]) or []
            if serial >= 0 and (new := merged_tags(old, tags)) != old:
                found[serial] = new
        return found

    def _follows(self, starts: Array) -> Array | None:
        """The links of the episodes that these runs start, in the form that `Entries` has."""
        table, named = self._table, self._runs.follows
        serials = self._serial[heads(self._serial)]
        new = {self._id(at): self._serial.item(at) for at in starts.tolist()}
        links, taken = np.zeros(len(starts), np.int64), set()
        for number, at in enumerate(starts.tolist()):
            if (link := named.get(self._order.item(at))) is None:
                continue
            slot = table.slots.get(link.episode, table.count)
            serial = table.serial.item(slot) if slot < table.count else new.get(link.episode, -1)
            rows, running = table.stop.item(slot), table.running.item(slot)
            if (position := serials.searchsorted(serial)) < len(serials) and serials[
                position
            ] == serial:
                rows, running = (
                    self.receipt.rows.item(position),
                    self.receipt.running.item(position),
                )
            follower = table.ids[found] if (found := self._follower(slot)) < table.count else ""
            known = 0 <= serial < self._serial.item(at)
            if link.rows is None:
                self._check_link(link.episode, known, running, follower)
            if known and not follower and serial not in taken and link.rows in (None, rows):
                links[number] = (serial << ROW_BITS) + rows
                taken.add(serial)
        return links if taken else None

    def _follower(self, slot: int) -> int:
        table = self._table
        return int(
            table.by_serial(table.follower[[slot]])[0] if table.follower[slot] else table.count
        )

    def _check_link(self, episode: str, known: bool, running: bool, follower: str) -> None:
        """Refuse a link made by hand that cannot be what was meant. An erased episode is a gap."""
        if not known and self._tombstones.get(episode) is None:
            raise NotFound(
                f"follows names the episode {brief(episode)}, and there is none before it"
            )
        if running:
            raise Conflict(f"episode {brief(episode)} is running: end it before another follows it")
        if follower:
            raise Conflict(f"episode {brief(episode)} is already followed by {brief(follower)}")

    def _check(self, given: Array) -> None:
        have, offset, stop = self._have, self._offset, self.stop
        late = ~self._open & (stop > have)
        if (at := self._first((given >= 0) & (given != offset))) is not None:
            raise InvalidInput(
                f"the runs of episode {brief(self._id(at))} do not follow each other"
            )
        if (
            at := self._first(~late & ((offset > have) | (self._end > 0) & (stop < have)))
        ) is not None:
            doing = (
                f"start at row {offset[at]}" if offset[at] > have[at] else f"end after {stop[at]}"
            )
            raise Conflict(
                f"episode {brief(self._id(at))} has {have[at]} rows, so this write cannot {doing}",
                episode=self._id(at),
                rows=have.item(at),
            )
        starts = heads(self._serial) & (self._serial >= self._first_new)
        if (at := self._first(starts & (have > 0) & (offset < have))) is not None:
            raise InvalidInput(f"episode {brief(self._id(at))} cannot start before its first row")
        if (at := self._first(starts & (stop == have))) is not None:
            raise NotFound(
                f"there is no episode {brief(self._id(at))}, and no rows were given for it"
            )
        if (~late & (stop > _MAX_ROWS)).any():
            raise InvalidInput(f"an episode takes at most {_MAX_ROWS} rows; start another")
        if (at := self._first(late)) is not None:
            raise Conflict(
                f"episode {brief(self._id(at))} has ended with {have[at]} rows and takes no more",
                episode=self._id(at),
                rows=have.item(at),
                ended={self._id(other): have.item(other) for other in late.nonzero()[0].tolist()},
            )

    def _first(self, faulty: Array) -> int | None:
        """The one of these runs that the upload gave first."""
        (found,) = faulty.nonzero()
        return int(found[self._order[found].argmin()]) if len(found) else None

    def _id(self, at: int) -> str:
        return self._runs.ids[self._order.item(at)]


def going_on(catalog: Catalog, upload: Upload) -> tuple[Entries, Receipt] | None:
    """The entries, if the upload is one table of new rows for one episode that goes on.

    An actor with one environment sends little else, and for that plain numbers are several times
    quicker than arrays.
    """
    table, runs = catalog.table, upload.runs
    if (
        len(runs) != 1
        or len(upload.tables) != 1
        or runs.tags
        or "is_first" in upload.tables[0].columns
    ):
        return None
    slot, (offset, _, rows, end, first, last) = (
        table.slots.get(runs.ids[0]),
        runs.matrix[:, 0].tolist(),
    )
    if (
        slot is None
        or end
        or not table.running[slot]
        or not offset == table.stop.item(slot) <= _MAX_ROWS - rows
    ):
        return None
    matrix = np.array([[table.serial.item(slot), offset, 0, 0, rows, 0, first, max(first, last)]]).T
    return Entries(matrix, np.zeros(1), {}, [], {}), Receipt(
        np.array([offset + rows]), np.ones(1, bool), [], rows
    )


def _starts(runs: Runs) -> Array:
    """The row of its table at which each run begins."""
    table, rows = runs.table, runs.rows
    starts = rows.cumsum() - rows
    for members in groups(table) if table.any() else ():
        starts[members] = rows[members].cumsum() - rows[members]
    return np.asarray(starts)
