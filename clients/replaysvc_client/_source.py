"""What batches can be drawn from: a dataset, or several as one."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ._arrays import Columns
from ._batches import Assembler
from ._cache import ChunkCache
from ._checks import check_count, check_seconds
from ._combiner import Combiner
from ._fetcher import Fetcher
from ._link import Link
from ._options import SampleKeywords, SampleOptions, check_index, sample_options
from ._stream import Stream
from ._transport import Wait

if TYPE_CHECKING:
    from typing import Unpack

# An online stream plans this far ahead, so that its fresh windows are still fresh when used.
_ONLINE_PREFETCH = 2


class Source:
    def sample(
        self,
        batch_size: int,
        length: int,
        *,
        index: int = 0,
        timeout: float | None = None,
        **options: Unpack[SampleKeywords],
    ) -> Columns:
        """One batch: a dict of arrays shaped `[batch_size, length, ...]`.

        Blocks until the dataset has `min_steps`, and raises SampleTimeout after `timeout`
        seconds. With `limited=False` it neither waits for the dataset's limiter nor uses its
        credit. `stream` is much faster for many batches.
        """
        fetcher = self._fetcher(sample_options(batch_size, length, **options), None, None)
        index, wait = check_index(index), Wait(check_seconds(timeout, "timeout"))
        while not (recipes := fetcher.fetch(index, 1, wait)):
            pass
        return Assembler().assemble(recipes[0])

    def stream(
        self,
        batch_size: int,
        length: int,
        *,
        index: int = 0,
        timeout: float | None = None,
        online: bool = False,
        prefetch: int | None = None,
        cache_bytes: int = 1 << 30,
        **options: Unpack[SampleKeywords],
    ) -> Stream:
        """The batches that `sample` gives for `index`, `index + 1`, ..., fetched ahead of use.

        With `online`, each window written from now on takes the place of one drawn sequence.
        `prefetch` is the most batches to plan ahead; by default it grows with the caller's
        speed, up to 128. With 0, each batch is planned when it is asked for. `cache_bytes` bounds
        the memory that keeps images and other large fields from being sent twice; 0 keeps none.
        """
        if prefetch is None and online:
            prefetch = _ONLINE_PREFETCH
        stream = Stream(
            repr(self),
            self._fetcher,
            sample_options(batch_size, length, **options),
            check_index(index),
            check_seconds(timeout, "timeout"),
            None if prefetch is None else check_count(prefetch, "prefetch", 0, 4096),
            check_count(cache_bytes, "cache_bytes"),
            self._cursor() if online else None,
        )
        for link in self._links():
            link.users.add(stream)
        return stream

    def _fetcher(
        self, options: SampleOptions, cache: ChunkCache | None, cursor: Any
    ) -> Fetcher | Combiner:
        raise NotImplementedError

    def _cursor(self) -> Any:
        """Where the data ends now."""
        raise NotImplementedError

    def _settled_fields(self, waiting: dict[str, Any]) -> list[set[str]]:
        """Each dataset's fields, once it has data. `waiting` has options of `sample`."""
        raise NotImplementedError

    def _links(self) -> list[Link]:
        raise NotImplementedError
