"""A stream of batches whose whole state is a seed, an index and, if online, a cursor."""

from __future__ import annotations

import collections
import copy
import dataclasses
import itertools
import os
import threading
import time
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from replaysvc_client._core.arrays import Columns
from replaysvc_client._core.assemble import Assembler, Recipe
from replaysvc_client._core.batches import BatchRequest
from replaysvc_client._core.checks import brief
from replaysvc_client._core.options import SampleOptions, check_index, check_seed
from replaysvc_client._read.cache import ChunkCache
from replaysvc_client._read.fetch import Fetcher, Wait
from replaysvc_client.errors import InvalidInput, ReplayError, SampleTimeout, Unreachable

_MAX_PER_REQUEST = 64
_ASSEMBLERS = min(4, os.cpu_count() or 1)
# A planned batch is small and an assembled one is large, so only the nearest are assembled.
_ASSEMBLED_AHEAD = _ASSEMBLERS + 1


class Stream:
    """An endless iterator of batches, for one thread. Get one from `Dataset.stream`."""

    def __init__(
        self,
        source: str,
        open_fetcher: Callable[[ChunkCache | None, Any], Fetcher],
        options: SampleOptions,
        index: int,
        timeout: float | None,
        prefetch: int | None,
        cache_bytes: int,
        cursor: Any,
    ) -> None:
        self._source = source
        self._open_fetcher = open_fetcher
        self._cursor = cursor
        self._fetcher: _Feed | None = None
        self._options = options
        self._index = index
        self._timeout = timeout
        self._prefetch = prefetch
        self._cache_bytes = cache_bytes
        self._cache: ChunkCache | None = None
        self._assembler = Assembler()
        self._prefetcher: Prefetcher | None = None
        self._closed = False
        self._pid = os.getpid()

    def __iter__(self) -> Stream:
        return self

    def __next__(self) -> Columns:
        """The next batch. After an error, calling again tries the same index."""
        if self._closed:
            raise ReplayError("this stream is closed")
        if self._pid != os.getpid():
            # The parent's threads did not come through the fork.
            self._pid, self._prefetcher, self._fetcher, self._cache = os.getpid(), None, None, None
        try:
            batch = self._fetch_now() if self._prefetch == 0 else self._ahead().take()
        except BaseException:
            self._stop()
            raise
        if self._cursor and self._fetcher:
            self._cursor = self._fetcher.cursors.pop(self._index)
        self._index += 1
        return batch

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch handed out; prefetched ones do not count."""
        state = {"seed": self._options.seed, "index": self._index}
        return state | ({"online": copy.deepcopy(self._cursor)} if self._cursor else {})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved position."""
        if not isinstance(state, Mapping) or not {"seed", "index"} <= state.keys():
            raise InvalidInput(f"a stream's state has a seed and an index, got {brief(state)}")
        seed, index = check_seed(state["seed"]), check_index(state["index"])
        self._stop()
        self._options, self._index = dataclasses.replace(self._options, seed=seed), index
        if self._cursor and state.get("online"):
            self._cursor = copy.deepcopy(state["online"])

    def close(self) -> None:
        """Stop fetching, and free the cache. After this, `next` raises."""
        self._closed = True
        self._stop()
        self._cache, self._assembler = None, Assembler()

    def __enter__(self) -> Stream:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<replaysvc Stream of {self._source} at index {self._index}>"

    def _fetching(self) -> _Feed:
        if self._cache is None and self._cache_bytes:
            self._cache = ChunkCache(self._cache_bytes)
        if self._fetcher is None:
            self._fetcher = _Feed(self._open_fetcher(self._cache, self._cursor), self._options)
        return self._fetcher

    def _fetch_now(self) -> Columns:
        fetcher, wait = self._fetching(), Wait(self._timeout)
        while not (recipes := fetcher.fetch(self._index, 1, wait)):
            if self._closed:
                raise ReplayError("this stream is closed")
        return self._assembler.assemble(recipes[0])

    def _ahead(self) -> Prefetcher:
        if self._prefetcher is None:
            self._prefetcher = Prefetcher(
                self._fetching(), self._assembler, self._index, self._timeout, self._prefetch
            )
            # A stream that is dropped without being closed leaves no thread behind.
            self._finalizer = weakref.finalize(self, self._prefetcher.stop)
        return self._prefetcher

    def _stop(self) -> None:
        self._fetcher = None
        if self._prefetcher is not None:
            self._prefetcher = None
            self._finalizer()


class _Feed:
    """A stream's fetcher with its options.

    It notes the cursor after each batch, so that the stream's state is that of what it handed out.
    """

    def __init__(self, fetcher: Fetcher, options: SampleOptions) -> None:
        self._fetcher = fetcher
        self._options = options
        self.cursors: dict[int, Any] = {}

    def fetch(self, index: int, count: int, wait: Wait) -> list[Recipe]:
        recipes = self._fetcher.fetch(BatchRequest(self._options, index, count), wait)
        if recipes and self._fetcher.cursor:
            self.cursors[index] = self._fetcher.cursor
        return recipes


@dataclasses.dataclass
class _Slot:
    """One batch in the prefetch queue: first a recipe, and then its arrays or an error."""

    # None once an assembler has taken it.
    recipe: Recipe | None = None
    result: Columns | Exception | None = None


class Prefetcher:
    """One thread fetches batches in order, and others assemble their large fields."""

    def __init__(
        self,
        fetcher: _Feed,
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
        self._wanted, self._work, self._done = (threading.Condition(lock) for _ in range(3))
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
            if self._wants_more():
                self._wanted.notify()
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
            for condition in (self._wanted, self._work, self._done):
                condition.notify_all()

    def _wants_more(self) -> bool:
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
            with self._wanted:
                self._wanted.wait_for(lambda: self._stopped or self._wants_more())
                if self._stopped:
                    return
                self._shrink()
                if not self._wants_more():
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
                    with self._wanted:
                        self._wanted.wait_for(lambda: self._stopped or self._starved, 1.0)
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
