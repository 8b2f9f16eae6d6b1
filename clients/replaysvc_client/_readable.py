"""The reads of a dataset, and the views that narrow them."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from replaysvc_client._episodes import Episodes
from replaysvc_client._read.cache import ChunkCache
from replaysvc_client._read.fetch import Fetcher
from replaysvc_client._read.passes import listed_rows, one_pass, pass_options
from replaysvc_client._sampleable import Sampleable
from replaysvc_client._session import Session
from replaysvc_client._write.copy import copy_episodes
from replaysvc_client._write.deriving import Derivation
from replaysvc_core import requests
from replaysvc_core.arrays import Array, Columns
from replaysvc_core.assemble import Assembler
from replaysvc_core.checks import brief, check_count, check_field_list, check_field_name, check_id
from replaysvc_core.display import Card, Shown
from replaysvc_core.errors import InvalidInput, ReplayError, SchemaError
from replaysvc_core.fields.names import is_named
from replaysvc_core.info import DatasetInfo, EpisodeInfo
from replaysvc_core.messages import Json
from replaysvc_core.narrowing import FILTERS, narrowed, reusable
from replaysvc_core.options import (
    CellKeywords,
    EpisodeKeywords,
    FilterKeywords,
    PassKeywords,
    ViewKeywords,
    check_filters,
    check_listing,
    listing_options,
    options_without_draws,
)
from replaysvc_core.requests import schema_or_empty
from replaysvc_core.rows import read_rows
from replaysvc_core.sampling.episodes import filter_of
from replaysvc_core.schema import Schema
from replaysvc_core.statistics import FieldStatistics
from replaysvc_core.threads import in_parallel
from replaysvc_core.update import NO_STEP, check_step_ids, make_update

if TYPE_CHECKING:
    from typing import Unpack

    from replaysvc_client._dataset import Dataset


class Readable(Sampleable, Shown):
    """What a `Dataset` and a `View` have in common."""

    name: str
    _session: Session

    @property
    @abc.abstractmethod
    def _whole(self) -> Dataset: ...

    @abc.abstractmethod
    def info(self) -> DatasetInfo: ...

    @listing_options(ViewKeywords)
    def view(self, **options: Unpack[ViewKeywords]) -> View:
        """Name a part of the data, to be read wherever a dataset can. It copies nothing.

        The options are the filters of `sample`, its `select` with that law's settings, and
        `fields`. A view has whatever passes at the time of each read. A view of a view narrows it.
        """
        given, outer = reusable(options), self._fields(None)
        names = check_filters(ViewKeywords, own := self._narrowed(given)).fields
        for name in (name for name in names or () if outer and not is_named(name, outer)):
            raise InvalidInput(f"a view cannot add the field {brief(name)} to {brief(outer)}")
        return View(self._whole, own | ({} if names is None else {"fields": names}))

    @listing_options(EpisodeKeywords)
    def episodes(self, **filters: Unpack[EpisodeKeywords]) -> Episodes:
        """The summaries of the episodes that pass every filter given; by default all, oldest first.

        The filters are those of `sample`. `where` takes the episodes that have such a row, and
        `balance` those that have the tag. `sort` is "time", "score" or "length", `order` is "asc"
        or "desc", and `limit` is the most to give.
        """
        listing = check_listing(self._narrowed(filters, FilterKeywords))
        return Episodes(lambda: listing.keep(self._whole._channel.episodes(listing.query)))

    def episode(
        self,
        episode_id: str | EpisodeInfo,
        start: int | None = None,
        stop: int | None = None,
        fields: Iterable[str] | None = None,
    ) -> Columns:
        """An episode's rows as `{field: [rows, ...]}`; by default all that are held.

        A field that is per episode comes as its one value. One whose rows differ in length is
        padded to the longest, and comes with `sample/size/NAME`.

        Args:
            episode_id: An episode's summary, or its id.
            start: The number of the first row to read. A negative one counts from the end.
            stop: The number of the row to stop before.
            fields: The fields to read, by default all. It may also name `sample/step_id`,
                `sample/priority`, `sample/set/NAME`, and `sample/jpeg/NAME` for a JPEG field's
                files as they are stored. A field that is mutable, or declared optional, always
                comes with its `sample/set/NAME`.

        Raises:
            NotFound: There is no such episode, or it has been erased.
            InvalidInput: The rows from `start` on have been erased in part.
        """
        id, names = check_id(episode_id), self._fields(fields)
        if names == []:
            raise SchemaError("fields is empty: name at least one, or pass None for all")
        start, stop = (
            None if row is None else check_count(row, key, -(2**62), 2**62)
            for key, row in (("start", start), ("stop", stop))
        )
        return read_rows(self._whole._channel, requests.ReadRows(id, start, stop, names, once=True))

    @listing_options(CellKeywords)
    def read(
        self,
        step_id: Any,
        length: int = 1,
        context: int = 0,
        fields: Iterable[str] | None = None,
        **options: Any,
    ) -> Columns:
        """Read the windows that start at these steps, in one request.

        They are padded as by `sample` with `mode="pad"`, whose options `ids`, `offsets` and `fill`
        apply. The window of the id -1 has no rows, and `sample/mask` says so.

        Args:
            step_id: N ids, from `sample/step_id` or counted on from `EpisodeInfo.step_id`.
            length: The number of rows from each step on.
            context: The number of rows before it.
            fields: The fields to return, by default all but log fields.

        Returns:
            An array shaped `[N, context + length, ...]` for each field. Ids that have more axes
            than one keep them.

        Raises:
            NotFound: The dataset does not exist, or has erased a row of one of the windows.
            TooLarge: The windows are past one of the store's limits.
        """
        steps = np.atleast_1d(check_step_ids(step_id))
        at = steps.flatten() if steps.size else np.array([NO_STEP])
        given = {"context": context, "fields": self._fields(fields)}
        checked = options_without_draws("a read", CellKeywords, len(at), length, options | given)
        batch = Assembler(in_parallel).assemble(
            self._whole._channel.windows(requests.ReadWindows(checked, at))
        )
        return {n: a[: steps.size].reshape(*steps.shape, *a.shape[1:]) for n, a in batch.items()}

    @listing_options(EpisodeKeywords)
    def copy_to(
        self,
        other: Dataset,
        fields: Iterable[str] | None = None,
        rename: Mapping[str, str] | None = None,
        **filters: Unpack[EpisodeKeywords],
    ) -> int:
        """Copy episodes, with their ids, tags and chains, into a dataset of any store.

        It can be run again, and then sends only the rows, tags, priorities and mutable values that
        have changed here. A copy of everything into a dataset that does not exist yet also takes
        this one's settings and lifetime counts.

        Args:
            other: The dataset to add to.
            fields: The fields to copy, by default all.
            rename: New names for some fields. One that takes another's name replaces it, so
                `{"shaped": "reward"}` gives other rewards and scores.
            filters: Those of `episodes`.

        Returns:
            The number of episodes that gained rows.

        Raises:
            SchemaError: The fields do not fit those of `other`.
            Conflict: `other` has different episodes under some of the ids. The rest are copied.
        """
        if not isinstance(other, Readable) or other is not other._whole:
            raise InvalidInput(f"other must come from client.dataset(name), got {brief(other)}")
        given = reusable(filters)
        episodes, whole = self.episodes(**given), not self._is_filtered(given)
        self.flush()
        other._renew()
        return copy_episodes(self._whole, other, episodes, self._fields(fields), rename, whole)

    @listing_options(PassKeywords)
    def one_pass(
        self, batch_size: int, length: int, **options: Unpack[PassKeywords]
    ) -> Iterator[Columns]:
        """Every held row once, in order, as padded batches. The last may have fewer sequences.

        Each episode is cut into windows of `length` rows. Episodes that begin later are left out.
        With `where`, each window starts at the next row that passes.
        """
        given = self._narrowed(options, PassKeywords)
        return one_pass(self._whole._channel, *pass_options("a pass", batch_size, length, given))

    def derive(
        self,
        name: str,
        fn: Callable[[Columns], Any],
        inputs: Iterable[str] | None = None,
        batch_size: int = 256,
        *,
        progress: bool = True,
    ) -> int:
        """Add a field to the rows that lack it, such as a frozen encoder's latents.

        It can be stopped and run again, also beside writers, whose later rows wait for the next
        call. Learners can ask for the rows that have it with `where="sample/set/NAME"`.

        Args:
            name: The new field. It takes the type of the first result, unless it is declared.
            fn: Is given `{input: [N, ...]}`, and returns one array or tensor of N rows.
            inputs: The fields that `fn` needs, by default all that are not optional. A row that
                lacks one is left out, unless this names its `sample/set/FIELD` too.
            batch_size: The most rows that `fn` is given at once.
            progress: Whether to show how far it has come, on standard error.

        Returns:
            The number of rows that gained the field.
        """
        channel, size = self._whole._channel, check_count(batch_size, "batch_size", 1)
        if not callable(fn):
            raise InvalidInput(f"fn must be a function of a dict of arrays, got {brief(fn)}")
        self.flush()
        listing, assembler = (
            check_listing(self._narrowed({}, FilterKeywords)),
            Assembler(in_parallel),
        )

        def read(steps: Array, fields: list[str]) -> Columns:
            options = options_without_draws("derive", CellKeywords, size, 1, {"fields": fields})
            return assembler.assemble(
                channel.windows(requests.ReadWindows.at(steps, options, False))
            )

        derivation = Derivation(channel, check_field_name(name), fn, read)
        return derivation.run(
            listed_rows(channel, listing), check_field_list(inputs), size, progress
        )

    def update(
        self, step_id: Any, *, priority: Any = None, fields: Mapping[str, Any] | None = None
    ) -> None:
        """Set the priorities, or the values of mutable fields, of rows that were sampled.

        The arrays are copied and sent in the background; `flush` waits for them. Of repeated ids
        the last wins. Ids of -1 are passed over, and erased steps are counted in `skipped_updates`.

        Args:
            step_id: Ids from a batch's `sample/step_id`, in any shape.
            priority: A priority for each id.
            fields: `{field: values}`, with a value for each id. The fields must be declared
                mutable.

        Raises:
            InvalidInput: A value or a shape is wrong.
            ReplayError: An earlier update could not be stored.
        """
        self._session.update_queue(self.name).put(
            self._whole._channel, make_update(step_id, priority, fields)
        )

    def flush(self) -> None:
        """Block until this client's updates so far are on disk, or raise what prevented it."""
        self._session.flush_updates(self.name)

    @listing_options(EpisodeKeywords)
    def statistics(
        self, *, lifetime: bool = False, **filters: Unpack[EpisodeKeywords]
    ) -> dict[str, FieldStatistics]:
        """The mean, deviation, range and outer percentiles of each numeric vector field.

        They are of the rows held now, without absent values, and the store reads those rows to
        work them out. `Normalizer` takes one field's.

        Args:
            lifetime: Give the running totals over all rows ever written, erased or not. These
                come at once, and have no percentiles.
            filters: Those of `episodes`. With `where`, only the rows that pass it count.
        """
        steps, names = None, self._fields(None)
        listing = check_listing(given := self._narrowed(reusable(filters), FilterKeywords))
        if self._is_filtered(given):
            if lifetime:
                raise InvalidInput("lifetime totals are of all rows, so they take no filter")
            steps = np.array(
                [episode.step_id for episode in self._whole.episodes(**given)], np.int64
            )
        request = requests.GetStatistics(steps, bool(lifetime), listing.filters.where)
        found = self._whole._channel.send(request)
        return {name: each for name, each in found.items() if not names or is_named(name, names)}

    def _fetcher(self, cache: ChunkCache | None, cursor: Any) -> Fetcher:
        return self._whole._channel.fetcher(cache, cursor)

    def _cursor(self) -> Any:
        return self._whole._channel.cursor()

    def _members(self) -> dict[Readable, float]:
        return {self: 1.0}

    def _fields(self, given: Iterable[str] | None) -> list[str] | None:
        return check_field_list(self._narrowed({"fields": given}, CellKeywords).get("fields"))

    def _selects(self) -> bool:
        return "select" in self._narrowed({})

    def _is_filtered(self, filters: Mapping[str, Any]) -> bool:
        return any(value is not None for value in self._narrowed(filters, FilterKeywords).values())

    def _card(self) -> Card:
        try:
            self._whole._channel.send(requests.Ping(), 0)
            card = self.info()._card()
        except ReplayError as error:
            card = Card(f"Dataset {self.name!r}", [str(error)])
        return card._replace(facts=[f"in {self._whole._channel.address}", *card.facts])

    def _schema(self, retry_seconds: float | None = None) -> Schema:
        return schema_or_empty(self._whole._channel, retry_seconds)


class View(Readable):
    """A part of a dataset, from `Dataset.view`. Each read's own filters narrow it further."""

    def __init__(self, dataset: Dataset, options: Json) -> None:
        self._dataset, self._options = dataset, options
        self.name, self._session = dataset.name, dataset._session

    def __repr__(self) -> str:
        address = self._dataset._channel.address
        return f"<replaysvc View of {self.name!r} of {address} with {self._in_words()}>"

    @property
    def _whole(self) -> Dataset:
        return self._dataset

    def info(self) -> DatasetInfo:
        """The dataset's settings, with the view's fields and the size of its episodes."""
        info, rows, count, running = self._dataset.info(), 0, 0, 0
        for episode in self.episodes():
            rows, count, running = rows + episode.rows, count + 1, running + episode.running
        names = self._options.get("fields")
        return dataclasses.replace(
            info,
            steps=rows - count,
            rows=rows,
            episodes=count,
            running_episodes=running,
            stored_bytes=info.stored_bytes * rows // max(1, info.rows),
            raw_bytes=info.raw_bytes * rows // max(1, info.rows),
            fields={n: f for n, f in info.fields.items() if names is None or is_named(n, names)},
        )

    def _narrowed(self, given: Mapping[str, Any], keywords: type[Any] = ViewKeywords) -> Json:
        return narrowed(self._options, given, keywords)

    def _card(self) -> Card:
        card = super()._card()
        return card._replace(title=f"View of {self.name!r} with {self._in_words()}")

    def _in_words(self) -> str:
        own = check_filters(ViewKeywords, self._options)
        parts = [f"{k}={brief(v)}" for k, v in self._options.items() if k not in FILTERS]
        return ", ".join([str(filter_of(own) or "no filter"), *parts])
