"""A stream of batches whose whole state is a seed, an index and, if online, a cursor."""

from __future__ import annotations

import copy
import dataclasses
import os
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from ._arrays import Columns
from ._batches import Assembler, Recipe
from ._cache import ChunkCache
from ._checks import brief, check_count
from ._fetcher import Fetching
from ._options import SampleOptions, check_index
from ._prefetch import Prefetcher
from ._transport import Wait
from .errors import InvalidInput, ReplayError


class Stream:
    """An endless iterator of batches, for one thread. Get one from `Dataset.stream`."""

    def __init__(
        self,
        source: str,
        open_fetcher: Callable[[SampleOptions, ChunkCache | None, Any], Fetching],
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
        self._fetcher: _Tracked | None = None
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
        seed, index = check_count(state["seed"], "seed", 0, 2**64 - 1), check_index(state["index"])
        self._stop()
        self._options, self._index = dataclasses.replace(self._options, seed=seed), index
        if self._cursor and state.get("online"):
            self._cursor = copy.deepcopy(state["online"])

    def close(self) -> None:
        self._closed = True
        self._stop()
        self._cache, self._assembler = None, Assembler()

    def __enter__(self) -> Stream:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<replaysvc Stream of {self._source} at index {self._index}>"

    def _fetching(self) -> _Tracked:
        if self._cache is None and self._cache_bytes:
            self._cache = ChunkCache(self._cache_bytes)
        if self._fetcher is None:
            self._fetcher = _Tracked(self._open_fetcher(self._options, self._cache, self._cursor))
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


class _Tracked:
    """Notes the cursor after each batch, so that a stream's state is that of what it handed out."""

    def __init__(self, fetcher: Fetching) -> None:
        self._fetcher = fetcher
        self.cursors: dict[int, Any] = {}

    @property
    def cursor(self) -> Any:
        return self._fetcher.cursor

    def fetch(self, index: int, count: int, wait: Wait) -> list[Recipe]:
        recipes = self._fetcher.fetch(index, count, wait)
        if recipes and self.cursor:
            self.cursors[index] = self.cursor
        return recipes
