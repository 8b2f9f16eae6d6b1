"""A handle on one dataset."""

from __future__ import annotations

import uuid
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from ._arrays import Columns, flatten, to_array
from ._batches import only_batch
from ._checks import (
    check_count,
    check_field_list,
    check_field_name,
    check_name,
    check_seconds,
    check_tags,
)
from ._frames import Frame
from ._link import Link
from ._options import check_index, sample_options
from ._records import DatasetInfo, EpisodeInfo, dataset_info, episode_info
from ._rows import fetch_schema
from ._stream import Stream
from ._transport import Wait, log
from ._upload import Run, Table, Upload, check_is_first, encode_upload, table_from_columns
from ._writer import Writer
from .errors import SchemaError, TooLarge

# Past this an upload is split without first finding out whether the store would take it whole.
_MAX_UPLOAD_BYTES = 256 << 20


class Dataset:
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
        return Writer(self._link, self.name, action, pace)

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
        episode = uuid.uuid4().hex if id is None else check_name(id, "an episode's id")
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

    def sample(
        self,
        batch_size: int,
        length: int,
        *,
        seed: int | None = None,
        index: int = 0,
        mode: str = "stitch",
        fields: Iterable[str] | None = None,
        min_steps: int = 1,
        timeout: float | None = None,
        limited: bool = True,
    ) -> Columns:
        """One batch: a dict of arrays shaped `[batch_size, length, ...]`.

        Blocks until the dataset has `min_steps`, and raises SampleTimeout after `timeout`
        seconds. With `limited=False` it neither waits for the dataset's limiter nor uses its
        credit. `stream` is much faster for many batches.
        """
        options = sample_options(batch_size, length, seed, mode, fields, min_steps, limited)
        request = {"name": self.name, **vars(options), "index": check_index(index)}
        wait, reply = Wait(check_seconds(timeout, "timeout")), None
        while reply is None:
            reply = wait.attempt(self._link, "batches", request)
        return only_batch(reply)

    def stream(
        self,
        batch_size: int,
        length: int,
        *,
        seed: int | None = None,
        index: int = 0,
        mode: str = "stitch",
        fields: Iterable[str] | None = None,
        min_steps: int = 1,
        timeout: float | None = None,
        limited: bool = True,
        prefetch: int | None = None,
        cache_bytes: int = 1 << 30,
    ) -> Stream:
        """The batches that `sample` gives for `index`, `index + 1`, ..., fetched ahead of use.

        `prefetch` is the most batches to plan ahead; by default it grows with the caller's
        speed, up to 128. With 0, each batch is planned when it is asked for. `cache_bytes` bounds
        the memory that keeps images and other large fields from being sent twice; 0 keeps none.
        """
        return Stream(
            self._link,
            self.name,
            sample_options(batch_size, length, seed, mode, fields, min_steps, limited),
            check_index(index),
            check_seconds(timeout, "timeout"),
            None if prefetch is None else check_count(prefetch, "prefetch", 0, 4096),
            check_count(cache_bytes, "cache_bytes"),
        )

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

    def _weights(self, name: str) -> dict[str, Any]:
        return {"name": self.name, "id": check_name(name, "the name of weights")}

    def _episode(self, episode_id: str) -> dict[str, Any]:
        return {"name": self.name, "id": check_name(episode_id, "an episode's id")}

    def _append(self, table: Table, run: Run, limited: bool) -> None:
        reply = self._link.call(
            "append",
            {"name": self.name},
            encode_upload(Upload([table], [run], limited=bool(limited))),
        )
        if reply.header["erased"] and run.end:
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
