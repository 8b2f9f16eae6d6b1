"""What batches can be drawn from: a dataset, a view of one, or several as one."""

from __future__ import annotations

import abc
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from replaysvc_client._read.cache import ChunkCache
from replaysvc_client._read.fetch import Fetcher, Wait
from replaysvc_client._read.ranks import shared_seed
from replaysvc_client._read.stream import Stream
from replaysvc_core import requests
from replaysvc_core.arrays import Columns
from replaysvc_core.assemble import Assembler
from replaysvc_core.checks import check_count, check_seconds
from replaysvc_core.messages import Json
from replaysvc_core.options import (
    SampleKeywords,
    ViewKeywords,
    check_index,
    check_online,
    listing_options,
    sample_options,
)
from replaysvc_core.threads import in_parallel

if TYPE_CHECKING:
    from typing import Unpack

    from replaysvc_client._readable import Readable


# An online stream plans this far ahead, so that its fresh windows are still fresh when used.
_ONLINE_PREFETCH = 2


class Sampleable(abc.ABC):
    """What a `Dataset`, a `View` and a `Mixture` have in common: `sample` and `stream`."""

    @listing_options(SampleKeywords)
    def sample(
        self,
        batch_size: int,
        length: int,
        *,
        index: int = 0,
        timeout: float | None = None,
        **options: Unpack[SampleKeywords],
    ) -> Columns:
        """Draw one batch of sequences. For many batches, `stream` is much faster.

        Blocks until the dataset holds `min_steps` steps, and for as long as its limiter holds
        samples back.

        Args:
            batch_size: The number of sequences.
            length: The number of rows in each.
            index: Which of the seed's batches to draw.
            timeout: The most seconds to wait for data. By default there is no limit.
            seed: With `index`, fixes the batch while the dataset does not change. By default a
                fresh one.
            mode: What a sequence does at its episode's end: "stitch" goes on with another episode,
                "within" never reaches it, "pad" fills up and adds `sample/mask`, and "chain" goes
                on with the episode that the same environment played next.
            fields: The fields to return, by default all but log fields. `is_first` always comes.
                A name also stands for the fields under it, as "obs" does for `obs/pixels`.
                `sample/set/NAME` says which cells have a value for a field, and comes unasked
                with one that is mutable or declared optional.
            min_steps: Wait until the dataset holds this many steps.
            limited: Whether the dataset's limiter counts this batch, and may hold it back.
            ids: Add `sample/step_id`, by which `update` finds each row.
            context: How many rows from before its start to put in front of each sequence.
            offsets: For some fields, the cells to return, such as `{"image": [-1, 0]}`. The cells
                of a sequence are numbered from `-context` to `length - 1`. Other fields have all.
            fill: What a cell without a row holds: "zeros", or the nearest row for "edge".
            pad_to: For fields whose rows differ in length, the width to pad them to, such as
                `{"points": 512}`. A longer row raises. By default the longest in the batch.
            select: The law of each sequence's start: "uniform" (the default), "recent", "priority",
                or a dict of their weights. The last two add `sample/weight`.
            recent_half_life: For "recent", the age in rows at which a start is half as likely. By
                default a tenth of the rows held.
            priority_exponent: For "priority", the power to which priorities are raised, from 0 to
                4.
            priority_anchor: For "priority", whether the drawn row is the sequence's "first", or
                "any" of its rows.
            tags: Use only episodes that have all of these, each a tag or "key=value"; or a dict
                of keys and values, in which a list stands for any of its values.
            episodes: Use only the episodes with these ids.
            where: Start sequences only at rows in which this boolean field is true, or all of
                several. "sample/set/NAME" asks for the rows that have a field.
            balance: Give each value of this tag the same share of a batch. Episodes that lack the
                tag are left out.
            min_score: Use only episodes with at least this sum of rewards.
            max_score: Use only episodes with at most this sum of rewards.
            split: Use only the "train" or the "valid" episodes, which a hash of the id tells apart.
            valid_fraction: With `split`, the share of the episodes that are "valid".
            ended: Use only episodes that have ended.
            running: Use only running episodes if true, and only ended ones if false.
            min_length: Use only episodes that hold at least this many rows.
            max_length: Use only episodes that hold at most this many rows.
            since: Use only episodes that began at this time or later, in seconds since 1970.
            until: Use only episodes that began at this time or earlier.

        Returns:
            An array shaped `[batch_size, length, ...]` for each field. With `context`, they are
                that many rows longer, and with `offsets` as long as those.

        Raises:
            SampleTimeout: The dataset was not ready within `timeout`.
            InvalidInput: An option is unknown or out of range, or would have no effect.
            TooLarge: The batch is past one of the store's limits.
        """
        checked = sample_options(batch_size, length, **self._narrowed(options))
        request = requests.DrawBatches(checked, check_index(index))
        fetcher, wait = self._fetcher(None, None), Wait(check_seconds(timeout, "timeout"))
        while not (recipe := fetcher.fetch(request, wait)):
            pass
        return Assembler(in_parallel).assemble(recipe)

    @listing_options(SampleKeywords)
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
        """Iterate over the batches that `sample` gives for `index`, `index + 1`, and so on.

        Background threads fetch them ahead of use. This call does not wait for data; `next` does,
        and raises what `sample` would. Every option of `sample` applies. In a distributed job that
        is so on rank 0, and each other rank has a sequence of its own.

        Args:
            batch_size: The number of sequences in a batch.
            length: The number of rows in each.
            index: The number of the first batch.
            timeout: The most seconds that `next` waits for data. By default there is no limit.
            online: Put each window that is written from now on into a batch once, in place of a
                drawn sequence.
            prefetch: The most batches to plan ahead. By default it grows with the caller's speed,
                up to 256. With 0, each batch is planned when it is asked for.
            cache_bytes: The memory for the stream's copy of the small fields, from which it plans
                batches itself, and for frames that have no block table. With 0 it keeps nothing.
        """
        if prefetch is None and online:
            prefetch = _ONLINE_PREFETCH
        if options.get("seed") is None:
            names = [dataset.name for dataset in self._members()]
            options["seed"] = shared_seed(repr((names, batch_size, length, sorted(options))))
        checked = sample_options(batch_size, length, **self._narrowed(options))
        if online:
            check_online(checked)
        stream = Stream(
            repr(self),
            self._fetcher,
            checked,
            check_index(index),
            check_seconds(timeout, "timeout"),
            None if prefetch is None else check_count(prefetch, "prefetch", 0, 4096),
            check_count(cache_bytes, "cache_bytes"),
            self._cursor() if online else None,
        )
        for dataset in self._members():
            dataset._session.handles.add(stream)
        return stream

    def _narrowed(self, given: Mapping[str, Any], keywords: type[Any] = ViewKeywords) -> Json:
        """A call's options, together with those of a view's own that `keywords` lists."""
        return dict(given)

    @abc.abstractmethod
    def _fetcher(self, cache: ChunkCache | None, cursor: Any) -> Fetcher: ...

    @abc.abstractmethod
    def _cursor(self) -> Any:
        """Where the data ends now, in the form that a stream's state keeps."""

    @abc.abstractmethod
    def _members(self) -> dict[Readable, float]:
        """Its datasets with their weights, in the order in which `sample/source` numbers them."""
