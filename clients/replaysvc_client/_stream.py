"""A stream of batches whose whole state is a seed and an index."""

from __future__ import annotations

import dataclasses
import os
import weakref
from collections.abc import Mapping
from typing import Any

from ._arrays import Columns
from ._batches import Assembler
from ._cache import ChunkCache
from ._checks import brief, check_count
from ._fetcher import Fetcher
from ._link import Link
from ._options import SampleOptions, check_index
from ._prefetch import Prefetcher
from ._transport import Wait
from .errors import InvalidInput, ReplayError


class Stream:
    """An endless iterator of batches, for one thread. Get one from `Dataset.stream`."""

    def __init__(
        self,
        link: Link,
        dataset: str,
        options: SampleOptions,
        index: int,
        timeout: float | None,
        prefetch: int | None,
        cache_bytes: int,
    ) -> None:
        self._link = link
        self._dataset = dataset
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
        link.users.add(self)

    def __iter__(self) -> Stream:
        return self

    def __next__(self) -> Columns:
        """The next batch. After an error, calling again tries the same index."""
        if self._closed:
            raise ReplayError("this stream is closed")
        if self._pid != os.getpid():
            # The parent's threads did not come through the fork.
            self._pid, self._prefetcher, self._cache = os.getpid(), None, None
        try:
            batch = self._fetch_now() if self._prefetch == 0 else self._ahead().take()
        except BaseException:
            self._stop()
            raise
        self._index += 1
        return batch

    def state_dict(self) -> dict[str, int]:
        """The position after the last batch handed out; prefetched ones do not count."""
        return {"seed": self._options.seed, "index": self._index}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved position."""
        if not isinstance(state, Mapping) or not {"seed", "index"} <= state.keys():
            raise InvalidInput(f"a stream's state has a seed and an index, got {brief(state)}")
        seed, index = check_count(state["seed"], "seed", 0, 2**64 - 1), check_index(state["index"])
        self._stop()
        self._options, self._index = dataclasses.replace(self._options, seed=seed), index

    def close(self) -> None:
        self._closed = True
        self._stop()
        self._cache, self._assembler = None, Assembler()

    def __enter__(self) -> Stream:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<replaysvc Stream of {self._dataset!r} at index {self._index}>"

    def _fetcher(self) -> Fetcher:
        if self._cache is None and self._cache_bytes:
            self._cache = ChunkCache(self._cache_bytes)
        return Fetcher(self._link, self._dataset, self._options, self._cache)

    def _fetch_now(self) -> Columns:
        fetcher, wait = self._fetcher(), Wait(self._timeout)
        while not (recipes := fetcher.fetch(self._index, 1, wait)):
            if self._closed:
                raise ReplayError("this stream is closed")
        return self._assembler.assemble(recipes[0])

    def _ahead(self) -> Prefetcher:
        if self._prefetcher is None:
            self._prefetcher = Prefetcher(
                self._fetcher(), self._assembler, self._index, self._timeout, self._prefetch
            )
            # A stream that is dropped without being closed leaves no thread behind.
            self._finalizer = weakref.finalize(self, self._prefetcher.stop)
        return self._prefetcher

    def _stop(self) -> None:
        if self._prefetcher is not None:
            self._prefetcher = None
            self._finalizer()
