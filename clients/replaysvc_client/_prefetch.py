"""The threads that keep a stream ahead of its caller."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import os
import threading
import time
from collections.abc import Callable

from ._arrays import Columns
from ._batches import Assembler, Recipe
from ._fetcher import Fetching
from ._transport import Wait
from .errors import ReplayError, SampleTimeout, Unreachable

_MAX_PER_REQUEST = 64
_ASSEMBLERS = min(4, os.cpu_count() or 1)
# A planned batch is small and an assembled one is large, so only the nearest are assembled.
_ASSEMBLED_AHEAD = _ASSEMBLERS + 1


@dataclasses.dataclass
class _Slot:
    # None once an assembler has taken it.
    recipe: Recipe | None = None
    result: Columns | Exception | None = None


class Prefetcher:
    """One thread fetches batches in order, and others assemble their large fields."""

    def __init__(
        self,
        fetcher: Fetching,
        assembler: Assembler,
        index: int,
        timeout: float | None,
        depth: int | None,
    ) -> None:
        self._fetcher = fetcher
        self._assembler = assembler
        self._timeout = timeout
        # Batches planned ahead are stale by the time they are used, so the depth starts small
        # and grows only while the caller is left waiting. It shrinks if the caller slows down.
        self._depth = depth or 2
        self._min_depth, self._max_depth = self._depth, depth or 2 * _MAX_PER_REQUEST
        self._measured = time.monotonic(), 0
        # Protects the slots and the depth. Each kind of thread waits on a condition of its own.
        lock = threading.RLock()
        self._room, self._work, self._done = (threading.Condition(lock) for _ in range(3))
        self._slots: collections.deque[_Slot] = collections.deque()
        self._taken = 0
        self._starved = False
        self._stopped = False
        self._assembling = False
        self._pid = os.getpid()
        _start(self._fetch, index)

    def take(self) -> Columns:
        with self._done:
            if not self._slots:
                self._starved = True
                if self._taken > 1:
                    self._depth = min(2 * self._depth, self._max_depth)
            # Rather than wait for a thread to start on the next batch, the caller does it.
            while not (self._slots and (self._slots[0].recipe or self._slots[0].result)):
                if self._stopped:
                    raise ReplayError("this stream is closed")
                self._done.wait()
            slot = self._slots.popleft()
            self._starved = False
            self._taken += 1
            if self._has_room():
                self._room.notify()
        try:
            if slot.recipe:
                return self._assembler.assemble(slot.recipe)
            if isinstance(slot.result, Exception):
                raise slot.result
            assert slot.result is not None
            return slot.result
        finally:
            if self._assembling:
                with self._work:
                    if self._next_unassembled():
                        self._work.notify()

    def stop(self) -> None:
        if self._pid != os.getpid():
            return
        with self._done:
            self._stopped = True
            for condition in (self._room, self._work, self._done):
                condition.notify_all()

    def _has_room(self) -> bool:
        return len(self._slots) <= self._depth // 2

    def _shrink(self) -> None:
        """Keep no more batches ahead than the caller uses in a second."""
        (then, taken), now = self._measured, time.monotonic()
        if now - then >= 1:
            used = int((self._taken - taken) / (now - then))
            self._depth = max(self._min_depth, min(self._depth, used))
            self._measured = now, self._taken

    def _fetch(self, index: int) -> None:
        wait = None
        while True:
            with self._room:
                self._room.wait_for(lambda: self._stopped or self._has_room())
                if self._stopped:
                    return
                self._shrink()
                if not self._has_room():
                    continue
                count = min(self._depth - len(self._slots), _MAX_PER_REQUEST)
            if wait is None:
                wait, counts = Wait(self._timeout), self._starved or not self._taken
            try:
                recipes = self._fetcher.fetch(index, count, wait)
            except Exception as error:
                wait = None
                # A timeout counts only if the caller was waiting for all of it.
                if isinstance(error, (SampleTimeout, Unreachable)) and not counts:
                    with self._room:
                        self._room.wait_for(lambda: self._stopped or self._starved, 1.0)
                    continue
                self._publish([_Slot(result=error)])
                return
            if recipes:
                index, wait = index + len(recipes), None
                self._publish([_Slot(r) if r.gathers else _Slot(result=r.arrays) for r in recipes])

    def _publish(self, slots: list[_Slot]) -> None:
        with self._done:
            self._slots += slots
            self._done.notify()
            if slots[0].recipe is None:
                return
            if not self._assembling:
                self._assembling = True
                for _ in range(_ASSEMBLERS):
                    _start(self._assemble)
            self._work.notify_all()

    def _assemble(self) -> None:
        while True:
            with self._work:
                while (slot := self._next_unassembled()) is None and not self._stopped:
                    self._work.wait()
                if self._stopped:
                    return
                assert slot is not None and slot.recipe is not None
                recipe, slot.recipe = slot.recipe, None
            try:
                slot.result = self._assembler.assemble(recipe)
            except Exception as error:
                slot.result = error
            with self._done:
                self._done.notify()

    def _next_unassembled(self) -> _Slot | None:
        for place, slot in enumerate(itertools.islice(self._slots, _ASSEMBLED_AHEAD)):
            # Plain copies go fastest into few buffers, which then stay in the processor's cache.
            if slot.recipe and (slot.recipe.decodes or not place):
                return slot
        return None


def _start(target: Callable[..., None], *arguments: int) -> None:
    threading.Thread(target=target, args=arguments, name="replaysvc-stream", daemon=True).start()
