"""A dataset's state in memory. The same changes are applied to it live and in recovery."""

import bisect
import threading
import time
from collections.abc import Collection
from typing import NamedTuple, cast

import numpy as np

from replaysvc.engine.state.budget import Budget
from replaysvc.engine.state.episodes import EpisodeTable, Tombstones
from replaysvc.engine.state.limiter import Limiter, make_limiter
from replaysvc.engine.state.marks import Marks
from replaysvc.engine.state.mutable import Priorities, References
from replaysvc.engine.state.placement import Placement
from replaysvc.engine.state.sources import Sources
from replaysvc.engine.state.statistics import RunningStatistics
from replaysvc.storage.answers import Answers
from replaysvc.storage.manifest import Counters
from replaysvc.storage.records import (
    ENDS_UNDRAWN,
    UNCHANGED,
    Answered,
    Append,
    ClearDamage,
    Configure,
    DamageReport,
    DeleteEpisodes,
    Entries,
    MoveValues,
    Record,
    Sampled,
    SetAside,
    SetTags,
    Trim,
    UpdateSteps,
)
from replaysvc.storage.row_source import Block
from replaysvc_core.arrays import Array
from replaysvc_core.batches import Cursor
from replaysvc_core.fields.names import SET
from replaysvc_core.info import StoredSettings
from replaysvc_core.ranges import distinct, heads, spread, tails
from replaysvc_core.sampling.episodes import Ranges
from replaysvc_core.sampling.row_columns import in_portions
from replaysvc_core.sampling.windows import unserved
from replaysvc_core.schema import Schema
from replaysvc_core.sharing import Shared, Sharing
from replaysvc_core.tags import Tags
from replaysvc_core.update import ROW_BITS, ROW_MASK

# By itself a shard erases only past this many budgets. It then keeps over one, so that it never
# takes rows that the whole dataset would have kept.
_SHARD_SCALE = 2


class Orphan(NamedTuple):
    """Rows from the journal that follow a lost record, and so no longer join their episode."""

    serial: int
    offset: int
    block: Block
    start: int
    rows: int


class Catalog:
    """All that memory holds of one dataset. Journal records change it, under `lock`."""

    def __init__(self, settings: StoredSettings, schema: Schema, counters: Counters) -> None:
        # Protects all of the catalog, and is never held during I/O. To change the catalog one must
        # also have the committer's turn, so whoever has that can read it without this.
        self.lock = threading.RLock()
        self.settings = settings
        self.counters = counters
        self.table = EpisodeTable()
        self.sources = Sources()
        self.placement = Placement(self.table, self.sources)
        self.marks = Marks(self.table)
        self.tombstones = Tombstones()
        self.priorities = Priorities(self.marks)
        self.references = References(self.marks)
        self.statistics = RunningStatistics()
        self.budget = Budget(self.table, self.placement, self.sources, self.references)
        # The rows that are held, and the episodes that are running.
        self.rows = self.running = 0
        self.limiter: Limiter | None = None
        self.sharing: Sharing | None = None
        self.created: float | None = None
        self.answers = Answers()
        self.damage: list[DamageReport] = []
        self.erased_rows = self.erased_episodes = 0
        # The names of fields that have been dropped, and that rows may hold until a checkpoint.
        self.dropped: set[str] = set()
        self.schema, self.schema_changes = schema, 0
        self.set_schema(schema)

    @property
    def steps(self) -> int:
        return self.rows - len(self.table.slots)

    @property
    def max_steps(self) -> int:
        return self.settings.max_steps

    @property
    def shard(self) -> Sharing | None:
        """Its place, if it is one of several shards that know each other."""
        return self.sharing if self.sharing and self.sharing.version else None

    @property
    def shared(self) -> Shared:
        limiter = self.limiter.settings() if self.limiter else None
        return Shared(self.settings, self.schema, limiter, self.sharing)

    @property
    def stored_bytes(self) -> int:
        return self.sources.nbytes + self.references.nbytes

    def unserved(self, cursors: list[Cursor]) -> tuple[Array, Array]:
        return unserved(self.table.serial[: self.table.count], cursors)

    def cursors_at(self, steps: Array) -> list[Cursor]:
        return [Cursor(self.counters.next_serial, steps)]

    def set_schema(self, schema: Schema) -> None:
        self.schema_changes += schema is not self.schema
        self.dropped |= self.schema.fields.keys() - schema.fields.keys()
        self.schema = schema
        self.row_bytes = sum(field.row_bytes for field in schema.fixed.values())
        self.packed_row_bytes = sum(field.packed_bytes for field in schema.fixed.values())
        self.is_plain = all(field.kind.is_plain for field in schema.fields.values())
        self.sources.small_fields.set_fields(schema.fixed | schema.set_flags)
        small = (field for field in schema.fixed.values() if field.storage == "memory")
        self.small_row_bytes = sum(field.stored.row_bytes for field in small)
        self.references.set_fields(schema.mutable)

    def loaded(self) -> None:
        """Work out the rest from a table that has just been loaded, whose rows are all sealed."""
        table = self.table
        self.rows, self.running = int((table.stop - table.first).sum()), int(table.running.sum())
        table.sealed[:] = table.stop
        (linked,) = table.follows.nonzero()
        table.link(linked, table.follows[linked])
        self.budget.update(np.arange(table.count))
        if self.marks.columns:
            self.marks.lay_out()

    def apply(self, record: Record) -> list[Orphan]:
        """Apply one record, then the budget. Returns the rows that follow a gap in the journal."""
        orphans = []
        match record:
            case Append():
                steps = self.counters.total_steps
                if record.schema:
                    self.set_schema(record.schema)
                orphans = [] if self._extend_one(record) else self._append(record)
                self.counters.clock += sum(table.rows for table in record.tables)
                if self.limiter and record.limited:
                    self.limiter.wrote(self.counters.total_steps - steps, self.counters.total_steps)
            case Answered(request, answer):
                self.answers.note(request, answer)
                return []
            case Configure(settings, schema, limiter, sharing, lifetime):
                for key, least in cast(dict[str, int], lifetime or {}).items():
                    setattr(self.counters, key, max(least, getattr(self.counters, key)))
                self.set_schema(schema)
                self.settings, self.sharing = settings, sharing
                self.limiter = make_limiter(limiter, self.limiter) if limiter else None
            case UpdateSteps():
                self._update(record)
            case MoveValues():
                self._move_values(record)
            case Sampled(rows):
                if self.limiter:
                    self.limiter.sampled(rows)
            case DeleteEpisodes(ids):
                self._erase_named(ids)
            case Trim(stops, elsewhere):
                self.counters.greatest_elsewhere = elsewhere
                if elsewhere not in (0, 1):
                    self.priorities.column()
                self.erase(self.table.clip(stops >> ROW_BITS, 0 * stops, stops & ROW_MASK)[1])
            case SetTags(tags):
                self.set_tags(tags)
            case SetAside(episodes, damage):
                serials, first = np.array([e[1:] for e in episodes], np.int64).reshape(-1, 2).T
                self.erase(self.table.clip(serials, 0 * first, first)[1], remember=False)
                self.report(damage)
            case ClearDamage():
                self.damage = []
            case _:
                raise NotImplementedError(f"the catalog cannot apply {type(record).__name__}")
        self.enforce_budget()
        return orphans

    def touch(self, episodes: Collection[str]) -> None:
        """Note that these episodes' writers are alive. That is not stored, and needs no record."""
        with self.lock:
            # An id that is not held marks the last slot, which is always spare.
            self.table.heard[self.table.by_id(episodes)] = time.monotonic()

    def set_tags(self, tags: dict[int, Tags]) -> None:
        """Takes them by serial, and passes over episodes that are not held."""
        table = self.table
        slots = table.by_serial(np.array(list(tags), np.int64)).tolist()
        for slot, labels in zip(slots, tags.values(), strict=True):
            if slot < table.count and table.ids[slot]:
                table.set_tags(slot, labels)

    def report(self, damage: DamageReport) -> None:
        # Until a checkpoint has rewritten a damaged file, each start finds it again.
        known = [old for old in self.damage if old["file"] == damage["file"]]
        if not known or (damage["episodes"] and damage not in known):
            self.damage.append(damage)

    def enforce_budget(self) -> None:
        settings, scale = self.settings, _SHARD_SCALE if self.shard else 1
        while ranges := self.budget.choose(
            self.steps, self.rows, self.counters.clock, settings, scale
        ):
            self.erase(ranges)
        if self.table.compact(len(self.table.slots)):
            self.placement.compact()
        if self.marks.columns:
            self.marks.shrink(self.rows, self.running)

    def erase(self, ranges: Ranges, *, remember: bool = True) -> None:
        """Erase some episodes' first rows, and those episodes that have no others."""
        table, (slots, _, stop) = self.table, ranges
        self.placement.release(ranges)
        for some in in_portions(ranges) if self.marks.columns else ():
            positions = self.marks.positions(ranges.take(some))
            self.priorities.forget(positions)
            self.references.forget(positions)
        count = int(ranges.rows.sum())
        self.rows -= count
        self.erased_rows += count
        table.first[slots] = stop
        if len(gone := slots[stop == table.stop[slots]]):
            for slot in gone.tolist() if remember else ():
                self.tombstones.add(table.ids[slot], table.stop.item(slot))
            self.erased_episodes += len(gone)
            self.running -= int(np.count_nonzero(table.running[gone]))
            table.remove(gone)
        table.changed(slots)
        self.budget.update(slots)

    def _erase_named(self, ids: list[str]) -> None:
        if held := self.table.slots.keys() & ids:
            self.erase(self.table.held(np.sort(self.table.by_id(held))))

    def _extend_one(self, record: Append) -> bool:
        """`_append` in plain numbers, if the record is one table for one episode that goes on.

        Says whether it was. See `going_on`.
        """
        table, entries = self.table, record.entries
        if len(entries.score) != 1 or len(record.tables) != 1 or entries.tags:
            return False
        serial, offset, _, _, rows, end, _, last_tick = entries.matrix[:, 0].tolist()
        slot = bisect.bisect_left(table.serial.data, serial, hi=table.count)
        found = table.serial.item(slot), table.stop.item(slot), table.running.item(slot)
        if end or rows != record.tables[0].rows or found != (serial, offset, True):
            return False
        block = Block(record.tables[0])
        self.placement.append_one(slot, offset, block)
        if self.marks.columns:
            ranges = Ranges.one(slot, offset, offset + rows)
            self.marks.reserve(ranges.slots, ranges.stop)
            self._add_marks(ranges, entries, record)
        if entries.logs:
            table.add_logs(np.array([slot]), entries.logs)
        table.stop[slot], table.last[slot] = offset + rows, self.counters.clock + last_tick
        table.score[slot] = table.score.item(slot) + entries.score.item(0)
        table.updated[slot], table.heard[slot] = record.time, time.monotonic()
        table.changed(slot)
        self.budget.update_running(slot)
        self.rows += rows
        self.counters.total_steps += rows
        self.statistics.noted.append((block, 0, rows))
        return True

    def _append(self, record: Append) -> list[Orphan]:
        table, counters = self.table, self.counters
        entries, blocks = record.entries, list(map(Block, record.tables))
        new = self._start_episodes(record) if entries.ids else table.count
        counters.next_serial = max(counters.next_serial, entries.serial.item(-1) + 1)
        slots, leading = table.by_serial(entries.serial), heads(entries.serial)
        stop, exists = table.stop[slots], slots < table.count
        fits = (stop == entries.offset) & exists & ((table.first[slots] < stop) | (slots >= new))
        orphans = []
        if not fits[leading].all():
            fits = fits[leading][leading.cumsum() - 1]
            orphans = [
                Orphan(serial, offset, blocks[number], start, rows)
                for serial, offset, number, start, rows in entries.matrix[:5, ~fits].T.tolist()
                if rows
            ]
            entries, slots = entries.take(fits), slots[fits]

        last = tails(slots)
        last_slots, running = slots[last], entries.end[last] == 0
        self.running += int(np.count_nonzero(running) - np.count_nonzero(table.running[last_slots]))
        table.running[last_slots], table.heard[last_slots] = running, time.monotonic()
        table.undrawn[last_slots] = entries.end[last] == ENDS_UNDRAWN
        if not entries.rows.all():
            slots, entries = slots[entries.rows > 0], entries.take(entries.rows > 0)
        if len(slots):
            self._add_rows(slots, entries, blocks, record)
        if entries.tags:
            self.set_tags(entries.tags)
        table.changed(last_slots)
        self.budget.update(last_slots)
        return orphans

    def _start_episodes(self, record: Append) -> int:
        """Add the record's new episodes, and return the slot of the first."""
        table, counters, entries = self.table, self.counters, record.entries
        (starts,) = (entries.offset == 0).nonzero()
        if entries.starts is not None:
            starts = entries.serial.searchsorted(entries.starts)
        # Only after a manifest has been rebuilt may the journal start an episode a second time.
        known = int(np.count_nonzero(entries.serial[starts] < counters.next_serial))
        ids, starts = entries.ids[known:], starts[known:]
        # Live, a byte budget erased any namesake. A replay may count bytes a little differently.
        self._erase_named(ids)
        slots = table.add(ids, entries.serial[starts])
        table.born[slots] = counters.clock + entries.first_tick[starts]
        table.started[slots] = record.time
        table.first[slots] = table.stop[slots] = entries.offset[starts]
        if entries.follows is not None:
            table.link(np.arange(slots.start, slots.stop), entries.follows[known:])
        counters.total_episodes += len(ids)
        counters.total_steps -= len(ids)
        return int(slots.start)

    def _add_rows(
        self, slots: Array, entries: Entries, blocks: list[Block], record: Append
    ) -> None:
        """`entries` are those of the record that have rows and join their episodes."""
        table, ranges = self.table, Ranges(slots, entries.offset, entries.offset + entries.rows)
        last = tails(slots)
        last_slots, stop = slots[last], ranges.stop[last]
        self.placement.append(ranges, self.sources.add_used(blocks, entries.table), entries.start)
        if self.marks.columns:
            self.marks.reserve(last_slots, stop)
            self._add_marks(ranges, entries, record)
        table.stop[last_slots], table.updated[last_slots] = stop, record.time
        table.last[last_slots] = self.counters.clock + entries.last_tick[last]
        with np.errstate(all="ignore"):
            np.add.at(table.score, slots, entries.score)
        table.add_logs(slots, entries.logs)
        rows = int(entries.rows.sum())
        self.rows += rows
        self.counters.total_steps += rows
        for number in distinct(entries.table[entries.offset == 0]).tolist():
            blocks[number].firsts = entries.start[(entries.offset == 0) & (entries.table == number)]
        if rows == sum(block.rows for block in blocks):
            self.statistics.noted += [(block, 0, block.rows) for block in blocks]
        else:
            where = entries.matrix[2:5].T.tolist()
            self.statistics.noted += [
                (blocks[n], start, start + count) for n, start, count in where
            ]

    def _add_marks(self, ranges: Ranges, entries: Entries, record: Append) -> None:
        positions = self.marks.positions(ranges)
        self.priorities.admit(positions, self.counters.greatest_elsewhere)
        self.marks.note(spread(entries.serial << ROW_BITS | entries.offset, entries.rows))
        for number, table in enumerate(record.tables):
            for name in table.references.keys() & self.schema.mutable:
                in_table = entries.table == number
                refs = table.references[name][
                    spread(entries.start[in_table], entries.rows[in_table])
                ]
                self.references.put(name, positions[in_table.repeat(entries.rows)], refs)

    def _update(self, record: UpdateSteps) -> None:
        held, slots, rows = self.table.locate(record.step_id)
        self.counters.skipped_updates += record.skipped + len(held) - len(rows)
        if not len(rows):
            return
        if record.priority is not None:
            self.priorities.set(slots, rows, record.priority[held])
        for name, refs in record.references.items():
            if name in self.schema.mutable:
                new = refs[held] != UNCHANGED
                self.references.put(name, (self.table.base[slots] + rows)[new], refs[held][new])
        if record.references or record.priority is not None:
            self.marks.note(record.step_id)
        self._revise(slots, record.references)

    def _revise(self, slots: Array, names: Collection[str]) -> None:
        """Mutable fields have changed. A cache's values may have, whatever the record says."""
        watched = {name.removeprefix(SET) for where in self.table.true_rows for name in where}
        fields = self.schema.mutable
        if any(name in names or not fields[name].durable for name in watched & fields.keys()):
            self.table.revise(slots)

    def _move_values(self, record: MoveValues) -> None:
        if record.field in self.schema.mutable:
            held, slots, rows = self.table.locate(record.step_id)
            positions = self.table.base[slots] + rows
            same = self.references.at(record.field, positions) == record.old[held]
            self.references.put(record.field, positions[same], record.new[held][same])
            self.marks.note(record.step_id)
        if record.damage:
            self._revise(self.table.locate(record.step_id)[1], [record.field])
            self.report(record.damage)


def is_summed(name: str, schema: Schema) -> bool:
    """Whether an episode's summary has the field's total."""
    field = schema.fields[name]
    numeric = field.kind.is_plain and field.storage == "memory"
    return field.role == "log" and numeric and field.shape in ((), (1,))
