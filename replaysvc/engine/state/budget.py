"""FIFO erasure: which rows must go for a dataset to fit its budget."""

import heapq
import math

from replaysvc.engine.state.episodes import EpisodeTable
from replaysvc.engine.state.mutable import References
from replaysvc.engine.state.placement import Placement


class Budget:
    """Decides which rows to erase, oldest first, when a dataset is over its budget.

    Finds the oldest rows without looking at more episodes than it has to.
    """

    def __init__(self, table: EpisodeTable, placement: Placement, references: References) -> None:
        self._table = table
        self._placement = placement
        self._references = references
        self.reset()

    def reset(self) -> None:
        """Call when the table's slots have changed."""
        # Episodes from `_head` on began no earlier than that one. Live ones before it are `_front`.
        self._head = 0
        self._front: list[int] = []

    def choose(self, steps: int, max_steps: int, max_bytes: int) -> dict[int, int]:
        """New first rows by slot; `stop` erases the episode. Call again after applying them."""
        table = self._table
        excess_steps = steps - max_steps if max_steps else 0
        stored = self._placement.nbytes + self._references.nbytes
        excess_bytes: float = stored - max_bytes if max_bytes else 0
        trims: dict[int, int] = {}
        if excess_steps <= 0 and excess_bytes <= 0:
            return trims
        self._front = [slot for slot in self._front if table.stop[slot] > table.first[slot]]
        heap = [entry for slot in self._front if (entry := self._entry(slot))]
        heapq.heapify(heap)
        while excess_steps > 0 or excess_bytes > 0:
            next_born = self._advance(heap)
            if not heap:
                break
            _, slot, first, stop, born, pace = heapq.heappop(heap)
            running = table.running.item(slot)
            fits = (not max_steps or stop - 1 <= max_steps) and (
                not max_bytes or self._bytes(slot, first, stop) <= max_bytes
            )
            if not running and (first == stop - 1 or (first == 0 and fits)):
                count = stop - first
            else:
                # Take rows until another episode has an older one, or enough are gone.
                rival = min(heap[0][0] if heap else math.inf, next_born)
                older = (rival - born) / pace - first if pace else math.inf
                needed: float = excess_steps
                if excess_bytes > 0:
                    part = self._placement.parts(slot, first, first + 1)[0]
                    # Half, since the rows that follow may be larger than this one.
                    size = part.source.nbytes / part.source.rows
                    size += sum(self._references.record_bytes.values())
                    needed = max(needed, excess_bytes / size / 2)
                count = max(1, math.ceil(min(older, needed, stop - first - 1)))
                # An ended episode's last row is of no use alone. A running one keeps it.
                count += not running and first + count == stop - 1
            trims[slot] = first + count
            excess_steps -= min(count, stop - first - 1)
            if max_bytes:
                excess_bytes -= self._bytes(slot, first, first + count)
            if first + count < stop - 1:
                first += count
                heapq.heappush(heap, (born + pace * first, slot, first, stop, born, pace))
        return trims

    def _advance(self, heap: list[tuple[float, int, int, int, int, float]]) -> float:
        """Add to the heap every episode that may hold the oldest row. Returns the next's birth."""
        table = self._table
        while self._head < table.count:
            born: int = table.born.item(self._head)
            if heap and born > heap[0][0]:
                return born
            if table.stop[self._head] > table.first[self._head]:
                self._front.append(self._head)
                if entry := self._entry(self._head):
                    heapq.heappush(heap, entry)
            self._head += 1
        return math.inf

    def _entry(self, slot: int) -> tuple[float, int, int, int, int, float] | None:
        """An episode by the age of its first held row, which is interpolated."""
        table = self._table
        first, stop, born = table.first.item(slot), table.stop.item(slot), table.born.item(slot)
        if first == stop - 1 and table.running[slot]:
            return None
        pace = (table.last.item(slot) - born) / max(1, stop - 1)
        return born + pace * first, slot, first, stop, born, pace

    def _bytes(self, slot: int, first: int, stop: int) -> float:
        parts, base = self._placement.parts(slot, first, stop), self._table.base.item(slot)
        values = self._references.nbytes_at(slice(base + first, base + stop))
        return values + sum((p.stop - p.first) * p.source.nbytes / p.source.rows for p in parts)
