"""A stream of batches whose whole state is a seed, an index and, if online, a cursor."""

from __future__ import annotations

import copy
import dataclasses
import os
import secrets
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from replaysvc_client._read.cache import ChunkCache
from replaysvc_client._read.fetch import Fetcher, Wait
from replaysvc_client._read.prefetch import Prefetcher
from replaysvc_client._read.ranks import derived_seed, own_rank, own_worker
from replaysvc_core.arrays import Columns
from replaysvc_core.assemble import Assembler, Recipe
from replaysvc_core.checks import brief
from replaysvc_core.errors import InvalidInput, ReplayError
from replaysvc_core.options import SampleOptions, check_index, check_seed
from replaysvc_core.requests import DrawBatches, StreamName
from replaysvc_core.threads import in_parallel
from replaysvc_core.wire import to_json


class Position(NamedTuple):
    """Which batch comes next. It is one value, so that Ctrl-C cannot change half of it."""

    options: SampleOptions
    number: int
    cursor: Any

    def state(self) -> dict[str, Any]:
        online = {"online": to_json(self.cursor)} if self.cursor else {}
        return {"seed": self.options.seed, "index": self.number} | online


class Stream:
    """An endless iterator of batches, for one thread. Get one from `Dataset.stream`.

    Each rank of a distributed job gets a sequence of its own, and any rank's state resumes all.
    """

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
        self._position = Position(options, index, cursor)
        self._timeout = timeout
        self._prefetch = prefetch
        self._cache_bytes = cache_bytes
        self._cache: ChunkCache | None = None
        # With prefetch, threads decode a batch each.
        self._assembler = Assembler(in_parallel if prefetch == 0 else None)
        # What becomes of the batches of one request together, before they are assembled.
        self._prepare: Callable[[Recipe], Recipe] = lambda recipe: recipe
        self._by_cell: list[str] | None = None
        # One of these is in use: the first if nothing is fetched ahead.
        self._fetcher: Fetcher | None = None
        self._prefetcher: Prefetcher | None = None
        # What sets its sequence apart: the rank, and a DataLoader's worker. By default the rank.
        self._identity: tuple[int, ...] | None = None
        self._closed = False
        self._pid = os.getpid()
        # For the viewer. If nothing is fetched ahead, also the request of the last batch taken.
        self._id, self._runs = secrets.token_hex(8), 0
        self._taken: DrawBatches | None = None

    def __iter__(self) -> Stream:
        return self

    def __next__(self) -> Columns:
        """The next batch. After an error or Ctrl-C, calling again tries the same index."""
        if self._closed:
            raise ReplayError("this stream is closed")
        if self._pid != os.getpid():
            # The parent's threads did not come through the fork.
            self._prefetcher, self._fetcher, self._cache, self._pid = None, None, None, os.getpid()
        options, index, before = self._position
        try:
            batch, cursor = self._fetch_now() if self._prefetch == 0 else self._ahead().take(index)
            self._position = Position(options, index + 1, cursor or before)
        except Exception:
            self._stop()
            raise
        except BaseException:
            # Work in this thread may have been cut short anywhere. A prefetcher can go on.
            if self._prefetch == 0:
                self._fetcher = self._cache = None
            raise
        return batch

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch handed out; prefetched ones do not count."""
        return self._position.state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved position."""
        if not isinstance(state, Mapping) or not {"seed", "index"} <= state.keys():
            raise InvalidInput(f"a stream's state has a seed and an index, got {brief(state)}")
        seed, index = check_seed(state["seed"]), check_index(state["index"])
        options, _, cursor = self._position
        self._stop()
        cursor = cursor and copy.deepcopy(state.get("online") or cursor)
        self._position = Position(dataclasses.replace(options, seed=seed), index, cursor)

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
        return f"<replaysvc Stream of {self._source} at index {self._position.number}>"

    def _own_cache(self) -> ChunkCache | None:
        if self._cache is None and self._cache_bytes:
            self._cache = ChunkCache(self._cache_bytes)
        return self._cache

    def _new_fetcher(self) -> Fetcher:
        """Fresh windows go to rank 0 alone, so that a job uses each once."""
        self._runs += 1
        cursor = None if self._own_identity()[0] else self._position.cursor
        return self._open_fetcher(self._own_cache(), cursor)

    def _own_identity(self) -> tuple[int, ...]:
        return self._identity or (own_rank(), 0)

    def _request(self) -> DrawBatches:
        options, index, _ = self._position
        if any(identity := self._own_identity()):
            options = dataclasses.replace(options, seed=derived_seed(options.seed, identity))
        name = StreamName(f"{self._id}-{self._pid}", identity[0], own_worker(), self._runs)
        return DrawBatches(options, index, stream=name, by_cell=self._by_cell)

    def _fetch_now(self) -> tuple[Columns, Any]:
        fetcher = self._fetcher = self._fetcher or self._new_fetcher()
        request, wait = self._request(), Wait(self._timeout)
        while not (recipe := fetcher.fetch(request, wait)):
            if self._closed:
                raise ReplayError("this stream is closed")
        batch, self._taken = self._assembler.assemble(self._prepare(recipe)), request
        return batch, fetcher.cursor

    def _ahead(self) -> Prefetcher:
        if self._prefetcher is None or self._prefetcher.stopped:
            prefetcher = Prefetcher(
                self._new_fetcher(),
                self._prepare,
                self._assembler,
                self._request(),
                self._timeout,
                self._prefetch,
            )
            # A stream that is dropped without being closed leaves no thread behind.
            self._finalizer = weakref.finalize(self, prefetcher.stop)
            self._prefetcher = prefetcher
        return self._prefetcher

    def _stop(self) -> None:
        fetcher, taken, self._fetcher, self._taken = self._fetcher, self._taken, None, None
        if fetcher and taken and self._pid == os.getpid():
            fetcher.report_last(taken, taken.index)
        if prefetcher := self._prefetcher:
            prefetcher.stop()
            self._finalizer.detach()
            self._prefetcher = None
