"""Threads that fetch and assemble a stream's next batches while the caller trains."""

from __future__ import annotations

import dataclasses
import os
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

from replaysvc_client._read.fetch import Fetcher, Wait
from replaysvc_core.arrays import Columns
from replaysvc_core.assemble import Assembler, Recipe
from replaysvc_core.errors import ReplayError, SampleTimeout, Unreachable
from replaysvc_core.requests import DrawBatches, NoteUse
from replaysvc_core.strings import size_of
from replaysvc_core.threads import OnDemand, Signal, join_named

_MAX_PER_REQUEST = 128
_BUSY_DEPTH = 32
# The small fields of the batches that are planned ahead take about this much at most.
_MOST_BYTES = 64 << 20
# After this many seconds without a request, the store is told how far the caller has come.
_IDLE = 1.0
_ASSEMBLERS = min(4, os.cpu_count() or 1)
# A planned batch is small and an assembled one is large, so only the nearest are assembled.
_ASSEMBLED_AHEAD = _ASSEMBLERS + 1
# Claims a slot for the caller. `self` there would be a cycle, and keep a closed stream's cache.
_CALLER = object()
_THREAD_NAME = "replaysvc-stream"
_PREFETCHERS: weakref.WeakSet[Prefetcher] = weakref.WeakSet()


def end_prefetching(seconds: float) -> None:
    """Stop every stream's threads, and wait for them. A stream that is used again starts others."""
    for prefetcher in list(_PREFETCHERS):
        prefetcher.stop()
    join_named(_THREAD_NAME, seconds)


@dataclasses.dataclass
class _Slot:
    """One batch that has been fetched: first a recipe, and then its arrays or an error."""

    recipe: Recipe | None
    result: Columns | Exception | None
    # An online stream's cursor after it.
    cursor: Any = None
    # Under the key 0, whoever assembles it. `setdefault` settles a race with no lock.
    claim: dict[int, object] = dataclasses.field(default_factory=dict)


class Prefetcher:
    """One thread fetches batches in order, and others assemble their large fields.

    The caller shares no lock with them, and after Ctrl-C can ask for the same batch again.
    """

    def __init__(
        self,
        fetcher: Fetcher,
        prepare: Callable[[Recipe], Recipe],
        assembler: Assembler,
        first: DrawBatches,
        timeout: float | None,
        depth: int | None,
    ) -> None:
        self._fetcher, self._prepare = fetcher, prepare
        self._assembler = assembler
        self._first = first
        self._timeout = timeout
        # Batches planned ahead are stale by the time they are used, so the depth starts small
        # and grows only while the caller is left waiting. It shrinks if the caller slows down.
        self._depth = depth or 2
        self._min_depth, self._max_depth = self._depth, depth or 2 * _MAX_PER_REQUEST
        self._slots: dict[int, _Slot] = {}
        # The index of the first batch that the caller has not had, and of the first not fetched.
        self._next = self._fetched = first.index
        self._taken: int | None = None
        self._measured = time.monotonic(), first.index
        # These wake the fetching thread, the assembling ones, and the caller.
        self._wanted, self._work, self._done = Signal(), Signal(), Signal()
        self._thread = OnDemand(_THREAD_NAME)
        self._starved = self._assembling = self._failed = False
        self.stopped, self._pid = False, os.getpid()
        _PREFETCHERS.add(self)

    def take(self, index: int) -> tuple[Columns, Any]:
        """The batch and the cursor after it. `index` is the last one asked for, or the next."""
        self._slots.pop(index - 1, None)
        if (slot := self._slots.get(index)) is None:
            slot = self._wait_for_fetch(index)
        # Rather than wait for a thread to start on the batch, the caller does it.
        mine = slot.result is None and slot.claim.setdefault(0, _CALLER) is _CALLER
        if slot.result is None and index > self._first.index + 1:
            # The threads are all busy, and larger requests would leave them more time.
            self._depth = max(self._depth, min(self._depth + 1, _BUSY_DEPTH, self._max_depth))
        if not mine:
            self._wait(lambda: slot.result is not None)
        self._next = index + 1
        if self._wants_more():
            self._wanted.notify()
        result = self._assembler.assemble(slot.recipe) if mine and slot.recipe else slot.result
        if self._assembling:
            # From now on the batch's memory is the caller's to free.
            slot.claim[0], slot.result = _CALLER, None if slot.recipe else slot.result
            if self._next_unassembled():
                self._work.notify()
        if isinstance(result, Exception):
            raise result
        assert result is not None
        self._taken = index
        return result, slot.cursor

    def stop(self) -> None:
        self.stopped = True
        for signal in (self._wanted, self._work, self._done):
            signal.notify()
        taken, self._taken = self._taken, None
        if taken is not None and self._pid == os.getpid():
            self._fetcher.report_last(self._first, taken)

    def _wait_for_fetch(self, index: int) -> _Slot:
        self._starved = True
        if index > self._first.index + 1:
            self._depth = min(2 * self._depth, self._max_depth)
        self._wanted.notify()
        self._thread.ensure(self._fetch, lambda: not (self.stopped or self._failed))
        self._wait(lambda: index in self._slots)
        self._starved = False
        return self._slots[index]

    def _wait(self, ready: Callable[[], bool]) -> None:
        self._done.wait_for(lambda: ready() or self.stopped)
        if not ready():
            raise ReplayError("this stream is closed")

    def _wants_more(self) -> bool:
        return self._fetched - self._next <= self._depth // 2

    def _shrink(self) -> None:
        """Keep no more batches ahead than the caller uses in a second, unless that pays."""
        (then, index), now = self._measured, time.monotonic()
        if now - then >= 1:
            used = int((self._next - index) / (now - then))
            # It asks again once half of them are used.
            wanted = min(int(2 * used * self._fetcher.seconds_ahead), self._max_depth)
            self._depth = max(self._min_depth, min(self._depth, used), wanted)
            self._measured = now, self._next

    def _fetch(self) -> None:
        first, wait, reported = self._first, None, None
        while True:
            while not self._wanted.wait_for(lambda: self.stopped or self._wants_more(), _IDLE):
                # The caller may have stopped at a breakpoint, and someone may open the viewer.
                if (taken := self._taken) is not None and taken != reported:
                    self._fetcher.report(NoteUse(first.options, reported := taken, first.stream))
            if self.stopped:
                return
            self._shrink()
            if not self._wants_more():
                continue
            count = min(self._depth - (self._fetched - self._next), _MAX_PER_REQUEST)
            if wait is None:
                wait, counts = Wait(self._timeout), self._starved
            try:
                used, count = max(self._next - 1, first.index), max(1, count)
                request = dataclasses.replace(first, index=self._fetched, count=count, used=used)
                fetched = self._fetcher.fetch(request, wait)
                recipes = self._prepare(fetched).split() if fetched else []
            except Exception as error:
                wait = None
                # A timeout counts only if the caller was waiting for all of it.
                if isinstance(error, (SampleTimeout, Unreachable)) and not counts:
                    self._wanted.wait_for(lambda: self.stopped or self._starved, 1.0)
                    continue
                self._failed = True
                self._publish([_Slot(None, error)])
                return
            if recipes:
                most = max(2, _MOST_BYTES // sum(map(size_of, recipes[0].arrays.values())))
                self._max_depth = min(self._max_depth, most)
                self._min_depth, self._depth = min(self._min_depth, most), min(self._depth, most)
                wait, cursor, is_ready = None, self._fetcher.cursor, recipes[0].is_ready
                self._publish(
                    [
                        _Slot(None, r.arrays, cursor) if is_ready else _Slot(r, None, cursor)
                        for r in recipes
                    ]
                )

    def _publish(self, slots: list[_Slot]) -> None:
        if slots[0].recipe and not self._assembling:
            self._assembling = True
            for _ in range(_ASSEMBLERS):
                threading.Thread(target=self._assemble, name=_THREAD_NAME, daemon=True).start()
        first, self._fetched, self._starved = self._fetched, self._fetched + len(slots), False
        self._slots.update(enumerate(slots, first))
        self._done.notify()
        self._work.notify()

    def _assemble(self) -> None:
        me = object()
        while self._work.wait_for(lambda: self.stopped or self._next_unassembled()):
            if self.stopped:
                return
            if (slot := self._next_unassembled()) and slot.claim.setdefault(0, me) is me:
                assert slot.recipe is not None
                try:
                    slot.result = self._assembler.assemble(slot.recipe)
                except Exception as error:
                    slot.result = error
                self._done.notify()

    def _next_unassembled(self) -> _Slot | None:
        for place in range(_ASSEMBLED_AHEAD):
            slot = self._slots.get(self._next + place)
            if slot and slot.recipe and not slot.claim:
                return slot
        return None
