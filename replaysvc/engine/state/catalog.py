"""A dataset's state in memory. The same changes are applied to it live and in recovery."""

import dataclasses
import threading
import time
from typing import Any, NamedTuple

from replaysvc.engine.state.budget import Budget
from replaysvc.engine.state.episodes import EpisodeTable, Tombstones
from replaysvc.engine.state.limiter import Limiter
from replaysvc.engine.state.mutable import PREFIX, Priorities, References
from replaysvc.engine.state.placement import Part, Placement
from replaysvc.engine.state.small_fields import Arena
from replaysvc.engine.state.statistics import Statistics
from replaysvc.storage.row_source import Block
from replaysvc_client._core.arrays import Columns
from replaysvc_client._core.checks import Tags
from replaysvc_client._core.codecs import split_chunks
from replaysvc_client._core.frames import Frame
from replaysvc_client._core.schema import Schema


@dataclasses.dataclass(frozen=True)
class Settings:
    max_steps: int = 1_000_000
    max_bytes: int = 0
    idle_timeout: float = 600.0


@dataclasses.dataclass
class Counters:
    next_serial: int = 0
    # Rows that have arrived. Ages are told by this clock, so a replay erases the same rows.
    clock: int = 0
    total_steps: int = 0
    total_episodes: int = 0
    skipped_updates: int = 0


class Entry(NamedTuple):
    """New rows of one episode, as a journal record holds them."""

    episode: str
    serial: int
    offset: int
    table: int
    start: int
    rows: int
    end: bool
    first_tick: int = 0
    last_tick: int = 0
    score: float = 0.0
    logs: dict[str, float] | None = None
    tags: Tags | None = None


class Catalog:
    def __init__(self, settings: Settings, schema: Schema, counters: Counters) -> None:
        self.lock = threading.RLock()
        self.settings = settings
        self.counters = counters
        self.table = EpisodeTable()
        self.arena = Arena(self.table)
        self.placement = Placement(self.table)
        self.tombstones = Tombstones()
        self.priorities = Priorities(self.arena)
        self.references = References(self.arena)
        self.statistics = Statistics()
        self.budget = Budget(self.table, self.placement, self.references)
        self.rows = 0
        self.limiter: Limiter | None = None
        # For each running episode, when it was last heard of, by this process's clock.
        self.touched: dict[str, float] = {}
        self.damage: list[dict[str, Any]] = []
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
        had_discount = "discount" in self.arena.columns
        self.arena.set_fields(schema.fixed)
        self.references.set_fields(schema.mutable)
        if not had_discount and self.fills_discount():
            # A required field can be new only while every episode has nothing but its row 0.
            self.arena.columns["discount"][self.table.base[self.table.live()]] = 1

    def fills_discount(self) -> bool:
        """Whether rows that came without a discount are row 0s, where it reads as 1."""
        return "discount" in self.arena.columns and not self.schema.fields["discount"].optional

    def apply(self, change: Frame) -> list[tuple[Entry, Block, Columns]]:
        """Apply one change, then the budget. Returns the rows that follow a gap in the journal."""
        header, orphans = change.header, []
        if "schema" in header:
            self.set_schema(Schema.from_json(header["schema"]))
        if "settings" in header:
            self.settings = Settings(**header["settings"])
        if "limiter" in header:
            # A change of its settings keeps what has been written and sampled so far.
            kept = vars(self.limiter) if self.limiter else {}
            self.limiter = header["limiter"] and Limiter(**kept | header["limiter"])
        if "entries" in header:
            before = self.counters.total_steps
            orphans = self._append(change)
            if self.limiter and header.get("limited", True):
                self.limiter.wrote(self.counters.total_steps - before, self.counters.total_steps)
        if "update" in header:
            self._update(change)
        if "sampled" in header and self.limiter:
            self.limiter.sampled(header["sampled"])
        for episode in header.get("delete", ()):
            if episode in self.table.slots:
                self.erase(self.table.slots[episode])
        for episode, serial, first in header.get("set_aside", ()):
            slot = self.table.slots.get(episode)
            if slot is not None and self.table.serial[slot] == serial:
                self.trim(slot, max(first, self.table.first.item(slot)), remember=False)
        if "damage" in header:
            self.report(header["damage"])
        if "clear_damage" in header:
            self.damage = []
        self.enforce_budget()
        return orphans

    def report(self, damage: dict[str, Any]) -> None:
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
        if self.arena.marks:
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

    def _append(self, change: Frame) -> list[tuple[Entry, Block, Columns]]:
        header, table, counters = change.header, self.table, self.counters
        tables = [_read_table(change, number) for number in range(len(header["tables"]))]
        now, orphans = time.monotonic(), []
        for entry in map(Entry._make, header["entries"]):
            slot = table.slots.get(entry.episode)
            if entry.offset == 0:
                if slot is not None:
                    # Live, a byte budget erased it; this replay counted bytes a little differently.
                    self.erase(slot)
                slot = table.add(entry.episode, entry.serial)
                table.born[slot] = counters.clock + entry.first_tick
                table.started[slot] = header["time"]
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
                if self.arena.marks:
                    self._add_marks(slot, entry, change.arrays)
                table.updated[slot] = header["time"]
            table.running[slot] = not entry.end
            if entry.end:
                self.touched.pop(entry.episode, None)
            else:
                self.touched[entry.episode] = now
        counters.clock += sum(block.rows for block, _ in tables)
        return orphans

    def _add_rows(self, slot: int, entry: Entry, block: Block, small: Columns) -> None:
        table, stop = self.table, entry.offset + entry.rows
        base = self.arena.reserve(slot, stop, entry.end)
        rows = slice(entry.start, entry.start + entry.rows)
        self.arena.write(slice(base + entry.offset, base + stop), small, rows)
        if entry.offset == 0:
            self.arena.columns["is_first"][base] = True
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

    def _add_marks(self, slot: int, entry: Entry, arrays: Columns) -> None:
        start = self.table.base.item(slot) + entry.offset
        positions = slice(start, start + entry.rows)
        self.priorities.admit(positions)
        for name in self.schema.mutable:
            if (refs := arrays.get(f"{entry.table}/{PREFIX}{name}")) is not None:
                self.references.put(name, positions, refs[entry.start : entry.start + entry.rows])

    def _update(self, change: Frame) -> None:
        arrays = change.arrays
        held, slots, rows = self.table.locate(arrays["step_id"])
        positions = self.table.base[slots] + rows
        if "skipped" in change.header:
            self.counters.skipped_updates += change.header["skipped"] + len(held) - len(rows)
        if "priority" in arrays and len(rows):
            self.priorities.set(slots, rows, positions, arrays["priority"][held])
        for name in self.schema.mutable:
            if (refs := arrays.get(PREFIX + name)) is not None:
                refs, at = refs[held], positions
                if (was := arrays.get(f"was/{name}")) is not None:
                    same = self.references.at(name, at) == was[held]
                    refs, at = refs[same], at[same]
                self.references.put(name, at, refs)


def _read_table(change: Frame, number: int) -> tuple[Block, Columns]:
    about, arrays = change.header["tables"][number], change.arrays
    small = {name: arrays[f"{number}/rows/{name}"] for name in about["small"]}
    chunks = {
        name: split_chunks(arrays[f"{number}/chunks/{name}"], arrays[f"{number}/sizes/{name}"])
        for name in about["chunk_rows"]
    }
    nbytes = sum(column.nbytes for column in small.values())
    nbytes += sum(arrays[f"{number}/chunks/{name}"].nbytes for name in chunks)
    return Block(about["rows"], nbytes + about["rows"], about["chunk_rows"], chunks), small
