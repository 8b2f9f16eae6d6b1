"""A dataset's state in memory. The same changes are applied to it live and in recovery."""

import threading
import time
from collections.abc import Iterable

from replaysvc.engine.state.budget import Budget
from replaysvc.engine.state.episodes import EpisodeTable, Tombstones
from replaysvc.engine.state.limiter import Limiter
from replaysvc.engine.state.mutable import Priorities, References
from replaysvc.engine.state.placement import Part, Placement
from replaysvc.engine.state.small_fields import SmallFields
from replaysvc.engine.state.statistics import RunningStatistics
from replaysvc.storage.answers import Answers
from replaysvc.storage.manifest import Counters
from replaysvc.storage.records import (
    Answered,
    Append,
    ClearDamage,
    Configure,
    DamageReport,
    DeleteEpisodes,
    Entry,
    MoveValues,
    Record,
    Sampled,
    SetAside,
    StoredSettings,
    StoredTable,
    UpdateSteps,
)
from replaysvc.storage.row_source import Block
from replaysvc_client._core.arrays import Columns
from replaysvc_client._core.codecs import PackedChunks
from replaysvc_client._core.info import Sharing
from replaysvc_client._core.schema import Schema

# Rows from the journal that follow a lost record: their entry, large fields and small fields.
Orphan = tuple[Entry, Block, Columns]


class Catalog:
    """All that memory holds of one dataset. Journal records change it, under `lock`."""

    def __init__(self, settings: StoredSettings, schema: Schema, counters: Counters) -> None:
        # Protects all of the catalog, and is never held during I/O. To change the catalog one must
        # also have the committer's turn, so whoever has that can read it without this.
        self.lock = threading.RLock()
        self.settings = settings
        self.counters = counters
        self.table = EpisodeTable()
        self.small_fields = SmallFields(self.table)
        self.placement = Placement(self.table)
        self.tombstones = Tombstones()
        self.priorities = Priorities(self.small_fields)
        self.references = References(self.small_fields)
        self.statistics = RunningStatistics()
        self.budget = Budget(self.table, self.placement, self.references)
        self.rows = 0
        self.limiter: Limiter | None = None
        self.sharing: Sharing | None = None
        self.answers = Answers()
        # For each running episode, when it was last heard of, by this process's clock.
        self.touched: dict[str, float] = {}
        self.damage: list[DamageReport] = []
        self.erased_rows = self.erased_episodes = 0
        self.set_schema(schema)

    @property
    def steps(self) -> int:
        return self.rows - len(self.table.slots)

    @property
    def stored_bytes(self) -> int:
        return self.placement.nbytes + self.references.nbytes

    def set_schema(self, schema: Schema) -> None:
        self.schema = schema
        self.row_bytes = sum(field.row_bytes for field in schema.fixed.values())
        had_discount = "discount" in self.small_fields.columns
        self.small_fields.set_fields(schema.fixed)
        self.references.set_fields(schema.mutable)
        if not had_discount and self.fills_discount():
            # A required field can be new only while every episode has nothing but its row 0.
            self.small_fields.columns["discount"][self.table.base[self.table.live()]] = 1

    def fills_discount(self) -> bool:
        """Whether rows that came without a discount are row 0s, where it reads as 1."""
        return (
            "discount" in self.small_fields.columns and not self.schema.fields["discount"].optional
        )

    def apply(self, record: Record) -> list[Orphan]:
        """Apply one record, then the budget. Returns the rows that follow a gap in the journal."""
        orphans = []
        match record:
            case Append():
                orphans = self._append(record)
            case Answered(request, answer):
                self.answers.note(request, answer)
                return []
            case Configure(settings, schema, limiter, sharing):
                self.set_schema(schema)
                self.settings, self.sharing = settings, sharing
                # A change of its settings keeps what has been written and sampled so far.
                kept = vars(self.limiter) if self.limiter else {}
                self.limiter = Limiter(**kept | limiter) if limiter else None
            case UpdateSteps():
                self._update(record)
            case MoveValues():
                self._move_values(record)
            case Sampled(rows):
                if self.limiter:
                    self.limiter.sampled(rows)
            case DeleteEpisodes(ids):
                for episode in filter(self.table.slots.__contains__, ids):
                    self.erase(self.table.slots[episode])
            case SetAside(episodes, damage):
                for episode, serial, first in episodes:
                    slot = self.table.slots.get(episode)
                    if slot is not None and self.table.serial[slot] == serial:
                        self.trim(slot, max(first, self.table.first.item(slot)), remember=False)
                self.report(damage)
            case ClearDamage():
                self.damage = []
            case _:
                raise NotImplementedError(f"the catalog cannot apply {type(record).__name__}")
        self.enforce_budget()
        return orphans

    def touch(self, episodes: Iterable[str]) -> None:
        """Note that these episodes' writers are alive. That is not stored, and needs no record."""
        with self.lock:
            self.touched.update(dict.fromkeys(self.touched.keys() & episodes, time.monotonic()))

    def report(self, damage: DamageReport) -> None:
        # Until a checkpoint has rewritten a damaged file, each start finds it again.
        known = [old for old in self.damage if old["file"] == damage["file"]]
        if not known or (damage["episodes"] and damage not in known):
            self.damage.append(damage)

    def enforce_budget(self) -> None:
        while trims := self.budget.choose(
            self.steps, self.settings.max_steps, self.settings.max_bytes
        ):
            for slot, first in trims.items():
                self.trim(slot, first)
        if self.table.compact():
            self.budget.reset()

    def erase(self, slot: int) -> None:
        self.trim(slot, self.table.stop.item(slot))

    def trim(self, slot: int, first: int, *, remember: bool = True) -> None:
        """Erase the rows before `first`, and the episode if that is all of them."""
        table = self.table
        count = first - table.first.item(slot)
        self.placement.trim(slot, first)
        if self.small_fields.mutable:
            end = table.base.item(slot) + first
            self.priorities.forget(slice(end - count, end))
            self.references.forget(slice(end - count, end))
        self.rows -= count
        self.erased_rows += count
        table.first[slot] = first
        table.changed(slot)
        if first == table.stop[slot]:
            if remember:
                self.tombstones.add(table.ids[slot], first)
            self.touched.pop(table.ids[slot], None)
            self.erased_episodes += 1
            table.remove(slot)

    def _append(self, record: Append) -> list[Orphan]:
        if record.schema:
            self.set_schema(record.schema)
        table, counters, steps_before = self.table, self.counters, self.counters.total_steps
        tables = list(map(_split, record.tables))
        now, orphans = time.monotonic(), []
        for entry in record.entries:
            slot = table.slots.get(entry.episode)
            if entry.offset == 0:
                if slot is not None:
                    # Live, a byte budget erased it; this replay counted bytes a little differently.
                    self.erase(slot)
                slot = table.add(entry.episode, entry.serial)
                table.born[slot] = counters.clock + entry.first_tick
                table.started[slot] = record.time
                counters.total_episodes += 1
                counters.total_steps -= 1
            counters.next_serial = max(counters.next_serial, entry.serial + 1)
            if slot is None or (table.serial[slot], table.stop[slot]) != (
                entry.serial,
                entry.offset,
            ):
                if entry.rows:
                    orphans.append((entry, *tables[entry.table]))
                continue
            if entry.rows:
                self._add_rows(slot, entry, *tables[entry.table])
                if self.small_fields.mutable:
                    self._add_mutable(slot, entry, record.tables[entry.table].references)
                table.updated[slot] = record.time
            table.running[slot] = not entry.end
            if entry.end:
                self.touched.pop(entry.episode, None)
            else:
                self.touched[entry.episode] = now
        counters.clock += sum(block.rows for block, _ in tables)
        if self.limiter and record.limited:
            self.limiter.wrote(counters.total_steps - steps_before, counters.total_steps)
        return orphans

    def _add_rows(self, slot: int, entry: Entry, block: Block, small: Columns) -> None:
        table, stop = self.table, entry.offset + entry.rows
        base = self.small_fields.reserve(slot, stop, entry.end)
        rows = slice(entry.start, entry.start + entry.rows)
        self.small_fields.write(slice(base + entry.offset, base + stop), small, rows)
        if entry.offset == 0:
            self.small_fields.columns["is_first"][base] = True
        self.placement.append(slot, Part(entry.offset, stop, block, entry.start - entry.offset))
        table.stop[slot] = stop
        table.last[slot] = self.counters.clock + entry.last_tick
        table.score[slot] = table.score.item(slot) + entry.score
        for name, total in (entry.logs or {}).items():
            table.add_log(slot, name, total)
        if entry.tags:
            table.tags[slot] = entry.tags
        table.changed(slot)
        self.rows += entry.rows
        self.counters.total_steps += entry.rows
        self.statistics.note(block, small, rows.start, rows.stop)

    def _add_mutable(self, slot: int, entry: Entry, references: Columns) -> None:
        start = self.table.base.item(slot) + entry.offset
        positions = slice(start, start + entry.rows)
        self.priorities.admit(positions)
        for name in self.schema.mutable:
            if (refs := references.get(name)) is not None:
                self.references.put(name, positions, refs[entry.start : entry.start + entry.rows])

    def _update(self, record: UpdateSteps) -> None:
        held, slots, rows = self.table.locate(record.step_id)
        positions = self.table.base[slots] + rows
        self.counters.skipped_updates += record.skipped + len(held) - len(rows)
        if record.priority is not None and len(rows):
            self.priorities.set(slots, rows, positions, record.priority[held])
        for name, refs in record.references.items():
            if name in self.schema.mutable:
                self.references.put(name, positions, refs[held])

    def _move_values(self, record: MoveValues) -> None:
        if record.field in self.schema.mutable:
            held, slots, rows = self.table.locate(record.step_id)
            positions = self.table.base[slots] + rows
            same = self.references.at(record.field, positions) == record.old[held]
            self.references.put(record.field, positions[same], record.new[held][same])
        if record.damage:
            self.report(record.damage)


def _split(table: StoredTable) -> tuple[Block, Columns]:
    """A table's large fields, as a block that batches can be read from, and its small ones."""
    small, chunks, nbytes = {}, {}, table.rows
    for name, column in table.columns.items():
        if isinstance(column, PackedChunks):
            chunks[name] = column.unpack()
            nbytes += column.data.nbytes
        else:
            small[name] = column
            nbytes += column.nbytes
    return Block(table.rows, nbytes, table.chunk_rows, chunks), small


def is_summed(name: str, schema: Schema) -> bool:
    """Whether an episode's summary has the field's total."""
    field = schema.fields[name]
    return field.role == "log" and field.shape in ((), (1,))
