"""What batches can be drawn from: a dataset, or several as one."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from replaysvc_client._backend import Link
from replaysvc_client._core.arrays import Columns, flatten, to_array
from replaysvc_client._core.batches import Assembler, pass_batches
from replaysvc_client._core.checks import (
    check_count,
    check_field_list,
    check_field_name,
    check_name,
    check_seconds,
    check_tags,
)
from replaysvc_client._core.frames import Frame
from replaysvc_client._core.info import (
    DatasetInfo,
    EpisodeInfo,
    FieldStatistics,
    SnapshotInfo,
    dataset_info,
    episode_info,
    field_statistics,
    snapshot_info,
)
from replaysvc_client._core.options import (
    PassKeywords,
    SampleKeywords,
    SampleOptions,
    check_index,
    sample_options,
)
from replaysvc_client._core.schema import Table
from replaysvc_client._core.store import Wait, log
from replaysvc_client._core.update import make_update
from replaysvc_client._core.upload import Run, Upload, check_is_first, table_from_columns
from replaysvc_client._read.combine import Combiner
from replaysvc_client._read.fetch import ChunkCache, Fetcher
from replaysvc_client._read.stream import Stream
from replaysvc_client._write.queue import Outbox
from replaysvc_client._write.rows import fetch_schema
from replaysvc_client._write.sender import Sender, random_id
from replaysvc_client._write.writer import Writer
from replaysvc_client.errors import InvalidInput, SchemaError, TooLarge, Unreachable

if TYPE_CHECKING:
    from typing import Unpack

# An online stream plans this far ahead, so that its fresh windows are still fresh when used.
_ONLINE_PREFETCH = 2
# Past this an upload is split without first finding out whether the store would take it whole.
_MAX_UPLOAD_BYTES = 256 << 20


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


class Dataset(Source):
    """A named set of episodes with one schema and one budget. Get one from `Client.dataset`."""

    def __init__(self, link: Link, name: str) -> None:
        self._link = link
        self.name = name

    def __repr__(self) -> str:
        return f"<replaysvc Dataset {self.name!r} of {self._link}>"

    def writer(self, *, action: str = "to", pace: bool = False) -> Writer:
        """A writer that sends rows in the background.

        A row normally holds the action that led *to* its observation. With `action="from"` it
        holds the action taken at its observation, and the writer moves that to the next row.
        With `pace`, `add` waits while actors are ahead of the dataset's limiter.
        """
        return Writer(self._link, self.name, action, lambda: self._outbox(pace))

    def add_episode(
        self,
        arrays: Mapping[str, Any],
        id: str | None = None,
        tags: Iterable[str] | Mapping[str, Any] | None = None,
        *,
        limited: bool = True,
    ) -> str:
        """Store a whole episode, `{field: [rows, ...]}`, and return its id once it is on disk.

        Repeating a call with the same id stores nothing twice. With `limited=False`, as for an
        import, its steps earn learners no credit with the dataset's limiter.
        """
        episode = self._new_id() if id is None else check_name(id, "an episode's id")
        table = table_from_columns(arrays)
        if not table.rows:
            raise SchemaError("an episode needs at least one row")
        run = Run(episode, 0, 0, table.rows, True, tags=None if tags is None else check_tags(tags))
        size = sum(column.nbytes for column in table.columns.values())
        if size <= _MAX_UPLOAD_BYTES:
            try:
                self._append(table, run, limited)
                return episode
            except TooLarge as error:
                if "max_bytes" not in error.details:
                    raise
        self._append_in_parts(table, run, _MAX_UPLOAD_BYTES * table.rows // size // 2, limited)
        return episode

    def info(self) -> DatasetInfo:
        """The dataset's size, settings and fields. Raises NotFound if it does not exist."""
        return dataset_info(self._link.call("info", {"name": self.name}).header)

    def episodes(self) -> Iterator[EpisodeInfo]:
        """Every episode's summary, oldest first."""
        query = {"name": self.name, "limit": 1000, "cursor": None}
        while True:
            page = self._link.call("list_episodes", query).header
            yield from map(episode_info, page["episodes"])
            if page["next"] is None:
                return
            query["cursor"] = page["next"]

    def episode(
        self,
        episode_id: str,
        start: int | None = None,
        stop: int | None = None,
        fields: Iterable[str] | None = None,
    ) -> Columns:
        """An episode's rows from number `start` up to `stop`; by default all that are held."""
        query = self._episode(episode_id) | {"fields": check_field_list(fields)}
        if query["fields"] == []:
            raise SchemaError("fields is empty: name at least one, or pass None for all")
        for key, row in (("start", start), ("stop", stop)):
            query[key] = None if row is None else check_count(row, key, -(2**62), 2**62)
        try:
            return self._link.call("read_rows", query).arrays
        except TooLarge as error:
            if not error.details.get("max_rows"):
                raise
            first, end, step = (error.details[key] for key in ("start", "stop", "max_rows"))
        pages = [
            self._link.call("read_rows", query | {"start": row, "stop": min(row + step, end)})
            for row in range(first, end, step)
        ]
        return {name: np.concatenate([p.arrays[name] for p in pages]) for name in pages[0].arrays}

    def delete_episode(self, episode_id: str) -> None:
        """Erase an episode now."""
        self._link.call("delete_episode", self._episode(episode_id))

    def one_pass(
        self, batch_size: int, length: int, **options: Unpack[PassKeywords]
    ) -> Iterator[Columns]:
        """Every held row once, in order, as padded batches. The last may have fewer sequences.

        Each episode is cut into windows of `length` rows. Episodes that begin later are left out.
        """
        for key in options.keys() - PassKeywords.__annotations__.keys():
            known = ", ".join(PassKeywords.__annotations__)
            raise InvalidInput(f"a pass draws nothing, and takes no {key}: it takes {known}")
        checked = sample_options(batch_size, length, seed=0, mode="pad", **options)
        return self._pass(checked)

    def update(
        self, step_id: Any, *, priority: Any = None, fields: Mapping[str, Any] | None = None
    ) -> None:
        """Set priorities, or values of mutable fields, for ids from `sample/step_id`.

        The arrays are copied and sent in the background; `flush` waits for them. Of repeated ids
        the last wins. Ids of -1 are passed over, and erased steps counted in `skipped_updates`.
        Raises for a bad value, or for an earlier update that could not be stored.
        """
        updater = self._link.updater(self.name)
        updater.put(updater.checked(make_update(step_id, priority, fields)))

    def flush(self) -> None:
        """Block until this client's updates so far are on disk, or raise what prevented it."""
        self._link.updater(self.name).flush()

    def statistics(self) -> dict[str, FieldStatistics]:
        """For each numeric vector field, over all rows ever written, erased or not."""
        fields = self._link.call("statistics", {"name": self.name}).header["fields"]
        return {name: field_statistics(summary) for name, summary in fields.items()}

    def snapshot(self, name: str) -> Dataset:
        """Keep the dataset as it is now, and return that: a read-only dataset called `NAME@name`.

        It has every acknowledged write, and this client's updates. Writers are not stopped.
        """
        query = self._snapshot(name) | {"key": random_id()}
        self.flush()
        self._link.call("snapshot", query)
        return self._other(f"{self.name}@{name}")

    def snapshots(self) -> list[SnapshotInfo]:
        """Oldest first."""
        reply = self._link.call("list_snapshots", {"name": self.name})
        return [snapshot_info(about) for about in reply.header["snapshots"]]

    def delete_snapshot(self, name: str) -> None:
        """Forks of it are not affected."""
        self._link.call("delete_snapshot", self._snapshot(name))

    def fork(self, name: str) -> Dataset:
        """A new dataset that starts as this snapshot or dataset, without copying its rows."""
        query = {"name": self.name, "to": check_name(name, "a dataset's name")}
        self.flush()
        self._link.call("fork", query | {"key": random_id()})
        return self._other(name)

    def put_weights(self, arrays: Mapping[str, Any], name: str = "policy") -> int:
        """Store arrays or tensors as the next version of these weights, and return its number."""
        frame = Frame(
            {},
            {
                key: to_array(check_field_name(key), value)[0]
                for key, value in flatten(arrays).items()
            },
        )
        version: int = self._link.call("put_weights", self._weights(name), frame).header["version"]
        return version

    def get_weights(self, name: str = "policy", newer_than: int = 0) -> tuple[int, Columns] | None:
        """The newest version's number and arrays, or None if there is none past `newer_than`."""
        query = self._weights(name) | {
            "newer_than": check_count(newer_than, "newer_than", 0, 2**62)
        }
        reply = self._link.call("get_weights", query)
        return (reply.header["version"], reply.arrays) if reply.header else None

    def _outbox(self, pace: bool) -> Outbox:
        return Outbox(Sender(self._link, self.name), pace)

    def _new_id(self) -> str:
        return random_id()

    def _fetcher(
        self, options: SampleOptions, cache: ChunkCache | None, cursor: Any
    ) -> Fetcher | Combiner:
        if cursor and not (isinstance(cursor, dict) and cursor.keys() == {"serial", "steps"}):
            raise InvalidInput("this state is not that of an online stream over one dataset")
        return Fetcher(self._link, self.name, options, cache, cursor)

    def _cursor(self) -> Any:
        try:
            return self._link.call("cursor", {"name": self.name}, patience=0).header
        except Unreachable:
            # A learner may start before its server. Then whatever it finds is fresh.
            return {"serial": 0, "steps": []}

    def _settled_fields(self, waiting: dict[str, Any]) -> list[set[str]]:
        self.sample(1, 1, fields=[], limited=False, **waiting)
        return [set(fetch_schema(self._link, self.name).fields)]

    def _links(self) -> list[Link]:
        return [self._link]

    def _pass(self, options: SampleOptions) -> Iterator[Columns]:
        request = {"name": self.name, **options.to_request(), "timeout": 0}
        return pass_batches(lambda place: self._link.call("batches", request | {"ordered": place}))

    def _other(self, name: str) -> Dataset:
        return type(self)(self._link, name)

    def _snapshot(self, name: str) -> dict[str, Any]:
        return {"name": self.name, "id": check_name(name, "a snapshot's name")}

    def _weights(self, name: str) -> dict[str, Any]:
        return {"name": self.name, "id": check_name(name, "the name of weights")}

    def _episode(self, episode_id: str) -> dict[str, Any]:
        return {"name": self.name, "id": check_name(episode_id, "an episode's id")}

    def _append(self, table: Table, run: Run, limited: bool) -> None:
        reply = self._link.append(self.name, Upload([table], [run], limited=bool(limited)))
        if reply["erased"] and run.end:
            log.warning("episode %r was stored and erased before, and stays erased", run.episode)

    def _append_in_parts(self, table: Table, run: Run, step: int, limited: bool) -> None:
        # The whole is checked first, so that a fault in a late row stores no early ones.
        later = table.rows > 1
        schema = fetch_schema(self._link, self.name).absorb([(table, later)])
        columns = schema.conform(table, later)
        if "is_first" in columns:
            check_is_first(columns["is_first"], 0, run.episode)
        offset, step = 0, max(1, min(step, table.rows // 2))
        while offset < table.rows:
            rows = min(step, table.rows - offset)
            part = {name: column[offset : offset + rows] for name, column in table.columns.items()}
            try:
                self._append(
                    Table(rows, part, table.untyped),
                    run._replace(offset=offset, rows=rows, end=offset + rows == table.rows),
                    limited,
                )
                offset += rows
            except TooLarge:
                if rows == 1:
                    raise
                step = rows // 2
