"""A store's operations, each carried out on the shards that it concerns."""

from __future__ import annotations

import contextlib
import dataclasses
import heapq
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from replaysvc_client._core.checks import brief
from replaysvc_client._core.frames import Frame
from replaysvc_client._core.info import field_statistics
from replaysvc_client._core.schema import Field, Table
from replaysvc_client._core.store import Transport, log
from replaysvc_client._core.update import update_from_arrays
from replaysvc_client._core.upload import Upload, encode_upload
from replaysvc_client._read.combine import in_parallel
from replaysvc_client._shards.ring import Ring, Shard
from replaysvc_client._shards.schemas import all_fields, asking_for, filled, first_settled, teach
from replaysvc_client.errors import (
    Conflict,
    InvalidInput,
    NotFound,
    ReplayError,
    SchemaError,
    Unreachable,
)

# Reads of many episodes do not ask every shard for its fields each time.
_FIELDS_SECONDS = 1.0
Json = dict[str, Any]
_SUMMED = (
    *("steps", "rows", "episodes", "running_episodes", "total_steps", "total_episodes"),
    *("stored_bytes", "raw_bytes", "skipped_updates"),
)
BUDGETS = ("max_steps", "max_bytes")


class ShardedTransport:
    """Batches and a writer's rows do not come through here: they go straight to their shards."""

    def __init__(self, ring: Ring) -> None:
        self.ring = ring
        self._fields: dict[str, tuple[dict[str, Field], float]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return ShardedTransport, (self.ring,)

    def __repr__(self) -> str:
        return ",".join(map(repr, self.ring.shards))

    def close(self) -> None:
        for shard in self.ring.shards:
            shard.close()

    def call(
        self,
        operation: str,
        arguments: dict[str, Any],
        upload: Frame | None = None,
        *,
        patience: float | None = None,
    ) -> Frame:
        if operation in ("put_weights", "get_weights"):
            return self.ring.shards[0].call(operation, arguments, upload, patience=patience)
        if operation == "schema":
            return self._schema(arguments, patience)
        if operation != "read_rows":
            self._fields = {}
        reply = getattr(self, f"_{operation}")(arguments, *([upload] if upload else []))
        return reply if isinstance(reply, Frame) else Frame(reply or {})

    def append(self, name: str, upload: Upload) -> Json:
        """Each episode's rows are stored whole or not at all, but one shard may fail alone."""
        homes = [self.ring.home(run.episode) for run in upload.runs]

        self._fields = {}

        def post(number: int) -> Json:
            teach(self.ring, number, name)
            own = _with_runs(upload, [home == number for home in homes])
            return (
                self.ring.shards[number].call("append", {"name": name}, encode_upload(own)).header
            )

        replies = in_parallel(post, sorted(set(homes)))
        erased = [episode for reply in replies for episode in reply["erased"]]
        return {"stored": sum(reply["stored"] for reply in replies), "erased": erased}

    def _schema(self, query: Json, patience: float | None) -> Frame:
        if patience != 0:
            self.ring.live(0, set())
        return Frame(first_settled(self.ring, query["name"]).to_json())

    def _info(self, query: Json) -> Json:
        return self._merged(*self._read("info", query))

    def _list_datasets(self, query: Json) -> Json:
        replies, lost = self._read("list_datasets", query)
        infos: dict[str, dict[int, Json]] = {}
        for number, reply in replies.items():
            for info in reply["datasets"]:
                infos.setdefault(info["name"], {})[number] = info
        return {"datasets": [self._merged(infos[name], lost) for name in sorted(infos)]}

    def _statistics(self, query: Json) -> Json:
        return merge_statistics(list(self._read("statistics", query)[0].values()))

    def _list_snapshots(self, query: Json) -> Json:
        return merge_snapshots(list(self._read("list_snapshots", query)[0].values()))

    def _list_episodes(self, query: Json) -> Json:
        """Oldest first. The cursor never leaves this process, so it can be the merge itself."""

        def listing(reader: Transport) -> Iterator[Json]:
            first = reader.call("list_episodes", query).header

            def pages(page: Json) -> Iterator[Json]:
                yield from page["episodes"]
                while page["next"] is not None:
                    page = reader.call("list_episodes", query | {"cursor": page["next"]}).header
                    yield from page["episodes"]

            return pages(first)

        merged = query["cursor"] or heapq.merge(
            *self.ring.read(query["name"], listing)[0].values(),
            key=lambda episode: episode["started"],
        )
        episodes = list(itertools.islice(merged, query["limit"]))
        return {"episodes": episodes, "next": merged if len(episodes) == query["limit"] else None}

    def _read_rows(self, query: Json) -> Frame:
        name, names = query["name"], query["fields"]
        fields, when = self._fields.get(name, ({}, 0.0))
        if not fields or time.monotonic() - when > _FIELDS_SECONDS:
            fields = all_fields(self.ring, name)
            self._fields[name] = fields, time.monotonic()

        def read(some: list[str]) -> tuple[int, Frame]:
            return self._at_episode("read_rows", query | {"fields": names and ["is_first", *some]})

        (number, reply), lacking = asking_for(
            names or [], lambda: all_fields(self.ring, name), read
        )
        wanted = {key: field for key, field in fields.items() if not names or key in names}
        arrays = filled(reply.arrays, wanted | lacking, reply.arrays["is_first"].shape)
        reply.arrays = {key: arrays[key] for key in names or arrays}
        if "sample/step_id" in reply.arrays:
            steps = reply.arrays["sample/step_id"]
            reply.arrays["sample/step_id"] = self.ring.global_ids(steps, number)
        return reply

    def _delete_episode(self, query: Json) -> Frame:
        return self._at_episode("delete_episode", query)[1]

    def _update(self, query: Json, upload: Frame) -> None:
        update = update_from_arrays(upload.arrays)
        numbers, steps = self.ring.local_ids(update.step_id)
        update = dataclasses.replace(update, step_id=steps)

        def post(number: int) -> None:
            own = update.take(numbers == number)
            try:
                self.ring.readers[number].call("update", query, own.to_frame())
            except Unreachable as error:
                if not self.ring.allow_lost:
                    raise
                log.warning("an update of %d steps is dropped: %s", len(own.step_id), error)

        in_parallel(post, np.unique(numbers).tolist())

    def _configure(self, settings: Json) -> None:
        if settings.get("limiter"):
            raise InvalidInput(
                "a sharded dataset takes no limiter: learners could wait for one shard "
                "while actors wait for another"
            )
        count = len(self.ring)
        for key in BUDGETS:
            if 0 < settings.get(key, 0) < count:
                raise InvalidInput(
                    f"{key} is divided among the shards, so it must be {count} or more"
                )

        shares = [
            {key: (settings[key] + number) // count for key in BUDGETS if key in settings}
            for number in range(count)
        ]
        if shares[0] and not settings["shrink"]:
            self._check_nothing_is_erased(settings, shares)
        in_parallel(
            lambda n: self.ring.shards[n].call("configure", settings | shares[n]), range(count)
        )

    def _check_nothing_is_erased(self, settings: Json, shares: list[Json]) -> None:
        """Each shard would refuse too, but only after the others had taken their new budgets."""
        for shard, share in zip(self.ring.shards, shares, strict=True):
            with contextlib.suppress(NotFound):
                info = shard.call("info", {"name": settings["name"]}).header
                for key, size in zip(BUDGETS, (info["steps"], info["stored_bytes"]), strict=True):
                    if 0 < share.get(key, 0) < size and share[key] != info[key]:
                        raise Conflict(
                            f"{key}={settings[key]} leaves {share[key]} for shard {shard}, which "
                            f"holds {size}, so it would erase data: "
                            "pass shrink=True if you mean that"
                        )

    def _drop(self, query: Json) -> None:
        self._wherever_it_is("drop", query)

    def _delete_snapshot(self, query: Json) -> None:
        self._wherever_it_is("delete_snapshot", query)

    def _snapshot(self, query: Json) -> None:
        self._copy(
            "snapshot", query, lambda shard: shard.call("delete_snapshot", _without_key(query))
        )

    def _fork(self, query: Json) -> None:
        self._copy("fork", query, lambda shard: shard.call("drop", {"name": query["to"]}))

    def _copy(self, operation: str, query: Json, undo: Callable[[Transport], Frame]) -> None:
        """On every shard or, as far as they can be reached, on none."""
        name = {"name": query["name"]}
        holders = self._wherever_it_is("info", name)
        lacking = [shard for shard in self.ring.shards if shard not in holders]
        self.ring.check_whole(query["name"], holders[0], lacking)
        made: list[Transport] = []

        def make(shard: Transport) -> None:
            if shard in lacking:
                shard.call("configure", name)
            shard.call(operation, query)
            made.append(shard)

        try:
            in_parallel(make, self.ring.shards)
        except ReplayError:
            for shard in made:
                with contextlib.suppress(ReplayError):
                    undo(shard)
            raise

    def _wherever_it_is(self, operation: str, query: Json) -> list[Shard]:
        """The shards that had it. Every shard must answer."""

        def one(shard: Transport) -> NotFound | None:
            try:
                shard.call(operation, query)
            except NotFound as error:
                return error
            return None

        errors = in_parallel(one, self.ring.shards)
        if errors[0] and all(errors):
            raise errors[0]
        return [shard for shard, error in zip(self.ring.shards, errors, strict=True) if not error]

    def _at_episode(self, operation: str, query: Json) -> tuple[int, Frame]:
        """It is at its home, unless it was written straight to a shard, or they have changed."""
        home, errors = self.ring.home(query["id"]), []
        for number in sorted(range(len(self.ring)), key=lambda number: number != home):
            try:
                return number, self.ring.readers[number].call(operation, query)
            except (NotFound, Unreachable) as error:
                if isinstance(error, Unreachable) and not self.ring.allow_lost:
                    raise
                errors.append(error)
        raise max(errors, key=lambda error: isinstance(error, Unreachable))

    def _read(self, operation: str, query: Json) -> tuple[dict[int, Json], list[str]]:
        return self.ring.read(
            query.get("name", ""), lambda reader: reader.call(operation, query).header
        )

    def _merged(self, infos: dict[int, Json], lost: list[str]) -> Json:
        return merge_infos({repr(self.ring.shards[n]): info for n, info in infos.items()}, lost)


def _without_key(query: Json) -> Json:
    return {key: value for key, value in query.items() if key != "key"}


def _with_runs(upload: Upload, wanted: list[bool]) -> Upload:
    """The upload with only some of its runs, and their rows."""
    if all(wanted):
        return upload
    tables: list[Table] = []
    runs = []
    for number, table in enumerate(upload.tables):
        own = [
            (run, on) for run, on in zip(upload.runs, wanted, strict=True) if run.table == number
        ]
        rows = np.repeat([on for _, on in own], [run.rows for run, _ in own])
        runs += [run._replace(table=len(tables) if rows.any() else 0) for run, on in own if on]
        if rows.any():
            columns = {name: column[rows] for name, column in table.columns.items()}
            tables.append(Table(int(rows.sum()), columns, table.untyped))
    return dataclasses.replace(upload, tables=tables, runs=runs)


def merge_infos(infos: dict[str, Json], lost: list[str]) -> Json:
    """`infos` is by each shard's address."""
    parts = list(infos.values())
    # A shard that has had no rows yet knows only the declared fields.
    merged = dict(max(parts, key=lambda info: info["total_steps"] > 0))
    merged |= {key: sum(info[key] for info in parts) for key in _SUMMED}
    for key in BUDGETS:
        merged[key] = sum(info[key] for info in parts) * all(info[key] for info in parts)
    merged["fields"] = {n: f for info in (merged, *parts) for n, f in info["fields"].items()} | (
        merged["fields"]
    )
    merged["damage"] = [
        report | {"file": f"{report['file']} on {shard}"}
        for shard, info in infos.items()
        for report in info["damage"]
    ]
    return merged | {"limiter": None, "lost_shards": lost}


def merge_statistics(replies: list[Json]) -> Json:
    merged = {}
    for name in dict.fromkeys(name for reply in replies for name in reply["fields"]):
        parts = [field_statistics(r["fields"][name]) for r in replies if name in r["fields"]]
        if len({part.mean.shape for part in parts}) > 1:
            raise SchemaError(f"field {brief(name)} has different shapes on different shards")
        counts, means = [part.count for part in parts], [part.mean for part in parts]
        mean = np.average(means, axis=0, weights=counts)
        squares = [part.std**2 + (part.mean - mean) ** 2 for part in parts]
        merged[name] = {
            "count": sum(counts),
            "mean": mean,
            "std": np.sqrt(np.average(squares, axis=0, weights=counts)),
            "min": np.min([part.min for part in parts], axis=0),
            "max": np.max([part.max for part in parts], axis=0),
        }
    return {"fields": merged}


def merge_snapshots(replies: list[Json]) -> Json:
    """One that some shard lacks was not finished, and is left out."""
    by_name: dict[str, list[Json]] = {}
    for about in (about for reply in replies for about in reply["snapshots"]):
        by_name.setdefault(about["name"], []).append(about)
    return {
        "snapshots": [
            parts[0] | {key: sum(part[key] for part in parts) for key in ("steps", "episodes")}
            for parts in by_name.values()
            if len(parts) == len(replies)
        ]
    }
