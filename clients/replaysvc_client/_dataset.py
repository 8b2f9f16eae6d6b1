"""What batches can be drawn from: a dataset, or several as one."""

from __future__ import annotations

import abc
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from replaysvc_client._channel import DatasetChannel
from replaysvc_client._read.cache import ChunkCache
from replaysvc_client._read.fetch import Fetcher, Wait
from replaysvc_client._read.passes import one_pass
from replaysvc_client._read.ranks import shared_seed
from replaysvc_client._read.stream import Stream
from replaysvc_client._session import Session
from replaysvc_client._write.copy import copy_episodes
from replaysvc_client._write.sender import random_id
from replaysvc_client._write.whole import add_episode
from replaysvc_client._write.writer import Writer
from replaysvc_core import requests
from replaysvc_core.alignment import Aligned, check_aligned, episode_table
from replaysvc_core.arrays import Columns, flatten, to_array
from replaysvc_core.assemble import Assembler
from replaysvc_core.checks import (
    brief,
    check_count,
    check_field_list,
    check_field_name,
    check_name,
    check_number,
    check_seconds,
)
from replaysvc_core.errors import InvalidInput, NotFound, SchemaError, TooLarge
from replaysvc_core.info import DatasetInfo, EpisodeInfo, SnapshotInfo
from replaysvc_core.options import (
    CellKeywords,
    EpisodeKeywords,
    FilterKeywords,
    PassKeywords,
    SampleKeywords,
    check_index,
    check_listing,
    listing_options,
    options_without_draws,
    sample_options,
)
from replaysvc_core.problems import Problem
from replaysvc_core.requests import schema_or_empty
from replaysvc_core.schema import Schema
from replaysvc_core.statistics import FieldStatistics
from replaysvc_core.tags import GivenTags, check_tags
from replaysvc_core.threads import in_parallel
from replaysvc_core.update import NO_STEP, check_step_ids, make_update
from replaysvc_core.upload import Link

if TYPE_CHECKING:
    from typing import Unpack


# An online stream plans this far ahead, so that its fresh windows are still fresh when used.
_ONLINE_PREFETCH = 2


class Sampleable(abc.ABC):
    """What a `Dataset` and a `Mixture` have in common: `sample` and `stream`."""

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
                `sample/set/NAME` says which cells have a value for a field, and comes unasked
                with one that is mutable or declared optional.
            min_steps: Wait until the dataset holds this many steps.
            limited: Whether the dataset's limiter counts this batch, and may hold it back.
            ids: Add `sample/step_id`, by which `update` finds each row.
            context: How many rows from before its start to put in front of each sequence.
            offsets: For some fields, the cells to return, such as `{"image": [-1, 0]}`. The cells
                of a sequence are numbered from `-context` to `length - 1`. Other fields have all.
            fill: What a cell without a row holds: "zeros", or the nearest row for "edge".
            select: The law of each sequence's start: "uniform" (the default), "recent", "priority",
                or a dict of their weights. The last two add `sample/weight`.
            recent_half_life: For "recent", the age in rows at which a start is half as likely. By
                default a tenth of the rows held.
            priority_exponent: For "priority", the power to which priorities are raised, from 0 to
                4.
            priority_anchor: For "priority", whether the drawn row is the sequence's "first", or
                "any" of its rows.
            tags: Use only episodes that have all of these, each a tag or "key=value"; or a dict
                of keys and values.
            min_score: Use only episodes with at least this sum of rewards.
            max_score: Use only episodes with at most this sum of rewards.
            split: Use only the "train" or the "valid" episodes, which a hash of the id tells apart.
            valid_fraction: With `split`, the share of the episodes that are "valid".
            ended: Use only episodes that have ended.

        Returns:
            An array shaped `[batch_size, length, ...]` for each field. With `context`, they are
                that many rows longer, and with `offsets` as long as those.

        Raises:
            SampleTimeout: The dataset was not ready within `timeout`.
            InvalidInput: An option is unknown or out of range, or would have no effect.
            TooLarge: The batch is past one of the store's limits.
        """
        checked = sample_options(batch_size, length, **options)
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
        for dataset in self._members():
            dataset._session.handles.add(stream)
        return stream

    @abc.abstractmethod
    def _fetcher(self, cache: ChunkCache | None, cursor: Any) -> Fetcher: ...

    @abc.abstractmethod
    def _cursor(self) -> Any:
        """Where the data ends now, in the form that a stream's state keeps."""

    @abc.abstractmethod
    def _members(self) -> dict[Dataset, float]:
        """Its datasets with their weights, in the order in which `sample/source` numbers them."""


class Dataset(Sampleable):
    """A named set of episodes with one schema and one budget. Get one from `Client.dataset`.

    A handle stands for the first dataset that it meets under its name. Once that is deleted, calls
    raise NotFound and updates are passed over, even if the name is used again.
    """

    def __init__(self, session: Session, channel: DatasetChannel) -> None:
        self._session = session
        self._channel = channel
        self.name = channel.name

    def __repr__(self) -> str:
        return f"<replaysvc Dataset {self.name!r} of {self._channel.address}>"

    def writer(
        self,
        *,
        aligned: Aligned = "to",
        pace: bool = False,
        max_delay: float = 0.1,
        tags: GivenTags | None = None,
    ) -> Writer:
        """Make a writer, which takes rows one at a time and sends them in the background.

        Args:
            aligned: "to" if a row's action and reward led to its observation, as in stored rows.
                "from" if its action was taken at its observation, and its reward and ending flags
                came of that. "action" if its action was taken there, and its reward led there.
            pace: Make `add` wait while actors are ahead of the dataset's limiter.
            max_delay: The seconds, up to 60, for which a row may wait for others to be sent with.
                More makes fewer requests, and loses more rows if the actor is killed. Keep it below
                the dataset's `idle_timeout`.
            tags: Strings, or a dict, for each of its episodes. `Writer.tag` adds more to one.
        """
        max_delay = check_number(max_delay, "max_delay", 0, 60)
        check_aligned(aligned)
        checked = None if tags is None else check_tags(tags)
        self._renew()
        queue = self._session.keep(self._channel.row_queue(pace, max_delay))
        writer = Writer(self._channel, queue, aligned=aligned, tags=checked)
        self._session.handles.add(writer)
        return writer

    def add_episode(
        self,
        arrays: Mapping[str, Any],
        id: str | None = None,
        tags: Iterable[str] | Mapping[str, Any] | None = None,
        *,
        aligned: Aligned = "to",
        limited: bool = True,
        follows: str | None = None,
    ) -> str:
        """Store a whole episode, and return its id once it is on disk.

        Args:
            arrays: `{field: [rows, ...]}`. Each row holds an observation, and the action and reward
                that led to it. `sample/set/FIELD` may say which rows have an optional field.
            id: The episode's name, by default a random one. While an episode is held, repeating
                its call stores nothing twice. Once it is erased, its id is free again.
            tags: Strings, or a dict, by which samples and listings can pick episodes. They are
                added to those of an episode that is stored already.
            aligned: As for `writer`. With "from", the observations may have one row more than the
                actions.
            limited: Whether its steps earn learners credit with the dataset's limiter. An import's
                should not.
            follows: The id of the ended episode that the same environment played just before,
                which makes the two a chain.

        Raises:
            SchemaError: A field does not fit the dataset's. Nothing was stored.
            Conflict: The call disagrees with what is stored under this id, or the episode that
                it follows is running or already has a successor.
            NotFound: There is no episode with the id in `follows`.
        """
        checked = None if id is None else check_name(id, "an episode's id")
        check_aligned(aligned)
        self._renew()
        table = episode_table(arrays, aligned, self._schema)
        if not table.rows:
            raise SchemaError("an episode needs at least one row")
        labels = None if tags is None else check_tags(tags)
        link = None if follows is None else Link(check_name(follows, "follows"))
        episode = checked or random_id()
        add_episode(self._channel, episode, table, labels, link, bool(limited), can_resume=bool(id))
        return episode

    def info(self) -> DatasetInfo:
        """The dataset's size, settings and fields. Raises NotFound if it does not exist."""
        return self._channel.send(requests.GetInfo())

    @listing_options(EpisodeKeywords)
    def episodes(self, **filters: Unpack[EpisodeKeywords]) -> Iterator[EpisodeInfo]:
        """The summaries of the episodes that pass every filter given; by default all, oldest first.

        `tags`, `min_score`, `max_score`, `split`, `valid_fraction` and `ended` are as for `sample`.
        `running` takes only running episodes if true, and only ended ones if false. `min_length`
        and `max_length` count rows. `since` and `until` bound the start, in seconds since 1970.
        `sort` is "time", "score" or "length", `order` is "asc" or "desc", and `limit` is the most
        to give.
        """
        listing = check_listing(filters)
        return listing.keep(self._channel.episodes(listing.query))

    def episode(
        self,
        episode_id: str,
        start: int | None = None,
        stop: int | None = None,
        fields: Iterable[str] | None = None,
    ) -> Columns:
        """An episode's rows as `{field: [rows, ...]}`; by default all that are held.

        Args:
            episode_id: As in `EpisodeInfo.id`.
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
        id, names = check_name(episode_id, "an episode's id"), check_field_list(fields)
        if names == []:
            raise SchemaError("fields is empty: name at least one, or pass None for all")
        start, stop = (
            None if row is None else check_count(row, key, -(2**62), 2**62)
            for key, row in (("start", start), ("stop", stop))
        )
        try:
            return self._channel.send(requests.ReadRows(id, start, stop, names))
        except TooLarge as error:
            if not error.details.get("max_rows"):
                raise
            first, end, step = (error.details[key] for key in ("start", "stop", "max_rows"))
        pages = [
            self._channel.send(requests.ReadRows(id, row, min(row + step, end), names))
            for row in range(first, end, step)
        ]
        return {name: np.concatenate([page[name] for page in pages]) for name in pages[0]}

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
        given = {"context": context, "fields": fields}
        checked = options_without_draws("a read", CellKeywords, len(at), length, options | given)
        batch = Assembler(in_parallel).assemble(
            self._channel.windows(requests.ReadWindows(checked, at))
        )
        return {n: a[: steps.size].reshape(*steps.shape, *a.shape[1:]) for n, a in batch.items()}

    def delete_episode(self, episode_id: str) -> None:
        """Erase an episode now, whatever the budget. Raises NotFound if it is not held."""
        self._channel.send(requests.DeleteEpisode(check_name(episode_id, "an episode's id")))

    def set_tags(self, episode_id: str, tags: GivenTags) -> None:
        """Replace all of an episode's tags, and return once that is on disk.

        Snapshots and forks keep the tags that they had. Raises NotFound if it is not held.
        """
        id = check_name(episode_id, "an episode's id")
        self._channel.send(requests.SetTags(id, check_tags(tags)))

    def add_tags(self, episode_id: str, tags: GivenTags) -> None:
        """Add to an episode's tags, and return once that is on disk.

        A key that the episode has gets the new value. Its other tags stay, whoever set them.
        """
        id = check_name(episode_id, "an episode's id")
        self._channel.send(requests.SetTags(id, check_tags(tags), merge=True))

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
        if not isinstance(other, Dataset):
            raise InvalidInput(f"other must come from client.dataset(name), got {brief(other)}")
        episodes = self.episodes(**filters)
        whole = all(value is None for value in filters.values())
        self.flush()
        other._renew()
        return copy_episodes(self, other, episodes, check_field_list(fields), rename, whole)

    @listing_options(PassKeywords)
    def one_pass(
        self, batch_size: int, length: int, **options: Unpack[PassKeywords]
    ) -> Iterator[Columns]:
        """Every held row once, in order, as padded batches. The last may have fewer sequences.

        Each episode is cut into windows of `length` rows. Episodes that begin later are left out.
        """
        checked = options_without_draws("a pass", PassKeywords, batch_size, length, options)
        filters = {key: options.get(key) for key in FilterKeywords.__annotations__}
        listing = check_listing(filters | {"tags": checked.tags})
        return one_pass(self._channel, listing, checked)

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
            self._channel, make_update(step_id, priority, fields)
        )

    def flush(self) -> None:
        """Block until this client's updates so far are on disk, or raise what prevented it."""
        self._session.update_queue(self.name).flush()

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
            filters: Those of `episodes`.
        """
        steps = None
        if any(value is not None for value in filters.values()):
            if lifetime:
                raise InvalidInput("lifetime totals are of all rows, so they take no filter")
            steps = np.array([episode.step_id for episode in self.episodes(**filters)], np.int64)
        return self._channel.send(requests.GetStatistics(steps, bool(lifetime)))

    def problems(self, progress: Callable[[float], object] | None = None) -> list[Problem]:
        """What looks wrong in the episodes: NaN, a dead camera, a stuck action, or an outlier.

        The store reads each row once for this, and remembers what it found until it closes.

        Args:
            progress: Is given the share of the rows that has been read, about once a second.
        """
        while (found := self._channel.send(requests.FindProblems(1))).unread_rows:
            if progress:
                progress(max(0, 1 - found.unread_rows / found.rows))
        return self._channel.send(requests.FindProblems(0, found.steps)).described

    def snapshot(self, name: str) -> Dataset:
        """Keep the dataset as it is now, and return that: a read-only dataset called `NAME@name`.

        It has every acknowledged write, and this client's updates. Writers are not stopped.
        """
        check_name(name, "a snapshot's name")
        self.flush()
        self._channel.send(requests.MakeSnapshot(name, random_id()))
        return Dataset(self._session, self._session.channel(f"{self.name}@{name}"))

    def snapshots(self) -> list[SnapshotInfo]:
        """List the dataset's snapshots, oldest first. Each opens as the dataset `NAME@snapshot`."""
        return self._channel.send(requests.ListSnapshots())

    def delete_snapshot(self, name: str) -> None:
        """Delete a snapshot, and free the files that nothing else uses.

        Datasets that were forked from it keep their rows. Raises NotFound if there is no such
        snapshot.
        """
        self._channel.send(requests.DeleteSnapshot(check_name(name, "a snapshot's name")))

    def fork(self, name: str) -> Dataset:
        """A new dataset that starts as this snapshot or dataset, without copying its rows."""
        check_name(name, "a dataset's name")
        self.flush()
        self._channel.send(requests.Fork(name, random_id()))
        return Dataset(self._session, self._session.channel(name))

    def restore(self, snapshot: str | Dataset) -> Dataset:
        """Roll the dataset back to one of its snapshots, under its own name.

        Writers and streams go on, here and elsewhere. Episodes that were running end, and their
        next rows start new ones. No step id is given out again, and weights stay as they are.

        Args:
            snapshot: Its name, or the handle that `snapshot` gave.

        Returns:
            A new snapshot of all that was replaced.
        """
        name = (
            snapshot.name
            if isinstance(snapshot, Dataset)
            else check_name(snapshot, "a snapshot's name")
        )
        is_foreign = isinstance(snapshot, Dataset) and not name.startswith(f"{self.name}@")
        if "@" in (name := name.removeprefix(f"{self.name}@")) or is_foreign:
            raise InvalidInput(f"{brief(snapshot)} is no snapshot of dataset {self.name!r}")
        self.flush()
        key = random_id()
        kept = f"replaced-{time.strftime('%Y%m%d-%H%M%S')}-{key[:6]}"
        self._channel.send(requests.Restore(name, kept, key))
        self._session.forget_schema(self.name)
        return Dataset(self._session, self._session.channel(f"{self.name}@{kept}"))

    def put_weights(self, arrays: Mapping[str, Any], name: str = "policy") -> int:
        """Store arrays or tensors as the next version of these weights, and return its number."""
        flat = {
            key: to_array(check_field_name(key), value)[0] for key, value in flatten(arrays).items()
        }
        self._renew()
        return self._channel.send(
            requests.PutWeights(check_name(name, "the name of weights"), flat)
        )

    def get_weights(self, name: str = "policy", newer_than: int = 0) -> tuple[int, Columns] | None:
        """The newest version's number and arrays, or None if there is none past `newer_than`."""
        version = check_count(newer_than, "newer_than", 0, 2**62)
        return self._channel.send(
            requests.GetWeights(check_name(name, "the name of weights"), version)
        )

    def _fetcher(self, cache: ChunkCache | None, cursor: Any) -> Fetcher:
        return self._channel.fetcher(cache, cursor)

    def _cursor(self) -> Any:
        return self._channel.cursor()

    def _members(self) -> dict[Dataset, float]:
        return {self: 1.0}

    def _schema(self, retry_seconds: float | None = None) -> Schema:
        return schema_or_empty(self._channel, retry_seconds)

    def _renew(self) -> None:
        """A client that has deleted a dataset may create it again by a write to the same handle."""
        if not self._session.deleted.isdisjoint(self._channel.identities()):
            channel = self._session.channel(self.name)
            try:
                channel.send(requests.GetSchema())
            except NotFound:
                self._channel = channel


def channel_of(dataset: Dataset) -> DatasetChannel:
    """For the recorder and the importer, whose requests have no public call."""
    return dataset._channel
