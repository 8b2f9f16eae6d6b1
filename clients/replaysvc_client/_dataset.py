"""A handle to a dataset: the calls that change it. `Readable` has those that read."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from replaysvc_client._channel import DatasetChannel
from replaysvc_client._readable import Readable
from replaysvc_client._session import Session
from replaysvc_client._write.sender import random_id
from replaysvc_client._write.whole import add_episode
from replaysvc_client._write.writer import Writer
from replaysvc_core import requests
from replaysvc_core.alignment import Aligned, check_aligned, episode_table
from replaysvc_core.arrays import Columns, flatten, to_array
from replaysvc_core.checks import (
    brief,
    check_count,
    check_field_name,
    check_id,
    check_name,
    check_number,
)
from replaysvc_core.errors import InvalidInput, NotFound, SchemaError, Unreachable
from replaysvc_core.info import DatasetInfo, EpisodeInfo, SnapshotInfo
from replaysvc_core.problems import Problem
from replaysvc_core.sampling.selection import named_fields
from replaysvc_core.schema import Schema
from replaysvc_core.tags import GivenTags, check_tags
from replaysvc_core.upload import Link


class Dataset(Readable):
    """A named set of episodes with one schema and one budget. Get one from `Client.dataset`.

    A handle stands for the first dataset that it meets under its name. Once that is deleted, calls
    raise NotFound and updates are passed over, even if the name is used again.
    """

    def __init__(self, session: Session, channel: DatasetChannel) -> None:
        self._session = session
        self._channel = channel
        self.name = channel.name
        # Says which arrays of an episode are single values. It is fetched if one is refused.
        self._known = Schema().declare(channel.settings.get("fields", {}), empty=True)

    def __repr__(self) -> str:
        return f"<replaysvc Dataset {self.name!r} of {self._channel.address}>"

    @property
    def _whole(self) -> Dataset:
        return self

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
                that led to it. `sample/set/FIELD` may say which rows have an optional field. A
                field whose rows differ in length is a list of arrays, and one that is per episode
                is its one value.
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
        labels = None if tags is None else check_tags(tags)
        link = None if follows is None else Link(check_name(follows, "follows"))
        episode = checked or random_id()
        while True:
            known = self._known
            try:
                table = episode_table(arrays, aligned, known, self._schema)
                if not table.rows:
                    raise SchemaError("an episode needs at least one row")
                add_episode(
                    self._channel, episode, table, labels, link, bool(limited), can_resume=bool(id)
                )
                return episode
            except SchemaError:
                with contextlib.suppress(Unreachable):
                    self._known = self._schema(0)
                if self._known.episode_declarations == known.episode_declarations:
                    raise

    def info(self) -> DatasetInfo:
        """The dataset's size, settings and fields. Raises NotFound if it does not exist."""
        return self._channel.send(requests.GetInfo())

    def delete_episode(self, episode_id: str | EpisodeInfo) -> None:
        """Erase an episode now, whatever the budget. Raises NotFound if it is not held."""
        self._channel.send(requests.DeleteEpisode(check_id(episode_id)))

    def set_tags(self, episode_id: str | EpisodeInfo, tags: GivenTags) -> None:
        """Replace all of an episode's tags, and return once that is on disk.

        Snapshots and forks keep the tags that they had. Raises NotFound if it is not held.
        """
        id = check_id(episode_id)
        self._channel.send(requests.SetTags(id, check_tags(tags)))

    def add_tags(self, episode_id: str | EpisodeInfo, tags: GivenTags) -> None:
        """Add to an episode's tags, and return once that is on disk.

        A key that the episode has gets the new value. Its other tags stay, whoever set them.
        """
        id = check_id(episode_id)
        self._channel.send(requests.SetTags(id, check_tags(tags), merge=True))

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

    def drop_field(self, name: str) -> None:
        """Remove a field with all its values, and give its disk back. Snapshots and forks keep it.

        Rows that still have the field are refused from then on, so stop their writers first.
        """
        named_fields(self.name, Schema(self.info().fields), [check_field_name(name)])
        self.flush()
        self._channel.send(requests.Configure({"drop": [name]}))
        self._session.forget_schema(self.name)
        self._channel.settings.get("fields", {}).pop(name, None)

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

    def _renew(self) -> None:
        """A client that has deleted a dataset may create it again by a write to the same handle."""
        if not self._session.deleted.isdisjoint(self._channel.identities()):
            channel = self._session.channel(self.name)
            try:
                channel.send(requests.GetSchema())
            except NotFound:
                self._channel = channel


def channel_of(dataset: Readable) -> DatasetChannel:
    """For the recorder and the importer, whose requests have no public call."""
    return dataset._whole._channel
