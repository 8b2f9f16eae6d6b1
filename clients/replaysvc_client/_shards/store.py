"""A store's operations, each carried out on the shards that it concerns."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

from replaysvc_client._shards.parts import record_whole, share_of, whole_on
from replaysvc_client._shards.ring import Ring, no_chains
from replaysvc_client._shards.schemas import (
    all_fields,
    asking_for,
    copy_schema,
    filled,
    first_settled,
)
from replaysvc_core.arrays import Columns
from replaysvc_core.errors import Conflict, InvalidInput, NotFound, ReplayError, Unreachable
from replaysvc_core.fields import Field
from replaysvc_core.identity import DatasetRef
from replaysvc_core.info import (
    BUDGETS,
    LOST_FILE,
    LOST_PROBLEM,
    DatasetInfo,
    DatasetSettings,
    SnapshotInfo,
    merge_dataset,
    merge_snapshot,
)
from replaysvc_core.messages import Json, Message
from replaysvc_core.schema import Schema, Table
from replaysvc_core.store import HttpRequest, RemoteStore
from replaysvc_core.threads import in_parallel
from replaysvc_core.update import Update, UpdateReply
from replaysvc_core.upload import AppendReply, Runs, Upload

log = logging.getLogger("replaysvc")


T = TypeVar("T")

# Reads of many episodes do not ask every shard for its fields each time.
_FIELDS_SECONDS = 1.0
# What a server says if it is from before shards had limiters.
_NO_SHARD_LIMITER = "LimiterSettings.shards: is not a known key"


class ShardedStore(RemoteStore):
    """Several servers as one `Store`.

    Listings, batches and cursors have no single answer: `ShardedBackend` asks each shard for them.
    """

    def __init__(self, ring: Ring) -> None:
        super().__init__(ring.shards[0])
        self.ring = ring
        # Each dataset's fields on all shards, and when they were asked for.
        self._fields: dict[DatasetRef, tuple[dict[str, Field], float]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_fields": {}}

    def __repr__(self) -> str:
        return ",".join(map(repr, self.ring.shards))

    def close(self) -> None:
        for shard in self.ring.shards:
            shard.close()

    def forget_fields(self) -> None:
        """Have the next read of rows ask for the fields anew, since there may be more by now."""
        self._fields.clear()

    def configure(self, ref: DatasetRef, settings: DatasetSettings) -> None:
        """Each shard gets an equal share of the budgets, and a part of the limiter."""
        count = len(self.ring)
        shares = [share_of(settings, number, count) for number in range(count)]
        for key in BUDGETS:
            if 0 < settings.get(key, 0) < count:
                raise InvalidInput(
                    f"{key} is divided among the shards, so it must be {count} or more"
                )
        if any(key in settings for key in BUDGETS) and not settings.get("shrink"):
            self._check_nothing_is_erased(ref, settings, shares)
        self.forget_fields()
        shards = self.ring.writers

        def apply() -> None:
            # A shard that has lost the dataset first gets the settings that this call leaves out.
            in_parallel(lambda shard: shard.prepare(ref, again=True), shards)
            try:
                in_parallel(lambda n: shards[n].configure(ref, shares[n]), range(count))
            except InvalidInput as error:
                if _NO_SHARD_LIMITER not in str(error):
                    raise
                # On only some shards, it would hold learners back for steps that it never counts.
                in_parallel(lambda shard: shard.configure(ref, {"limiter": False}), shards)
                raise InvalidInput(
                    "a shard's server is too old to keep a part of a limiter: upgrade them all"
                ) from None
            record_whole(shards, ref)

        self.ring.runner.run(apply)

    def info(self, ref: DatasetRef) -> DatasetInfo:
        """A shard that has come back without the dataset is reported as damage."""
        ring = self.ring
        self.forget_fields()
        found, lost = ring.read(ref, lambda reader: reader.info(ref))
        info = merge_dataset({repr(ring.shards[n]): own for n, own in found.items()}, lost)
        lacking = [s for n, s in enumerate(ring.shards) if n not in found and repr(s) not in lost]
        if not (lacking and (sharing := whole_on(ring.readers[min(found)], ref, len(ring)))):
            return info
        reports = [
            {"file": f"{LOST_FILE} on {shard}", "problem": LOST_PROBLEM, "episodes": []}
            for shard in lacking
        ]
        return dataclasses.replace(
            info,
            max_steps=sharing["max_steps"],
            max_bytes=sharing["max_bytes"],
            damage=[*info.damage, *reports],
        )

    def put_weights(self, ref: DatasetRef, id: str, arrays: Columns) -> int:
        return self.ring.writers[0].put_weights(ref, id, arrays)

    def schema(self, ref: DatasetRef) -> Schema:
        if self._retry_seconds != 0:
            self.ring.live(0, set())
        return first_settled(self.ring, ref)

    def append(self, ref: DatasetRef, upload: Upload) -> AppendReply:
        """Each episode's rows are stored whole or not at all, but one shard may fail alone."""
        if any(link.rows is None for link in upload.runs.follows.values()):
            raise no_chains("follows", len(self.ring))
        upload = dataclasses.replace(upload, runs=dataclasses.replace(upload.runs, follows={}))
        homes = list(map(self.ring.home, upload.runs.ids))
        self.forget_fields()

        def post(number: int) -> AppendReply:
            copy_schema(self.ring, number, ref)
            own = _with_runs(upload, [home == number for home in homes])
            return self.ring.writers[number].append(ref, own)

        replies = in_parallel(post, sorted(set(homes)))
        erased = [episode for reply in replies for episode in reply.erased]
        return AppendReply(sum(reply.stored for reply in replies), erased)

    def read_rows(
        self,
        ref: DatasetRef,
        id: str,
        start: int | None,
        stop: int | None,
        fields: list[str] | None,
    ) -> Columns:
        """Fields that only other shards have read as zeros."""
        known, when = self._fields.get(ref, ({}, 0.0))
        if not known or time.monotonic() - when > _FIELDS_SECONDS:
            known = all_fields(self.ring, ref)
            self._fields = {ref: (known, time.monotonic())}

        def read(some: list[str]) -> tuple[int, Columns]:
            names = fields and ["is_first", *some]
            return self._at_episode(id, lambda shard: shard.read_rows(ref, id, start, stop, names))

        (number, arrays), lacking = asking_for(
            fields or [], lambda: all_fields(self.ring, ref), read
        )
        wanted = {key: field for key, field in known.items() if not fields or key in fields}
        arrays = filled(arrays, wanted | lacking, arrays["is_first"].shape)
        if "sample/step_id" in arrays:
            arrays["sample/step_id"] = self.ring.global_ids(arrays["sample/step_id"], number)
        return {key: arrays[key] for key in fields or arrays}

    def update(self, ref: DatasetRef, update: Update) -> UpdateReply:
        numbers, steps = self.ring.local_ids(update.step_id)
        update = dataclasses.replace(update, step_id=steps)

        def post(number: int) -> UpdateReply:
            own = update.take(numbers == number)
            try:
                return self.ring.readers[number].update(ref, own)
            except Unreachable as error:
                if not self.ring.allow_lost:
                    raise
                log.warning("an update of %d steps is dropped: %s", len(own.step_id), error)
                return UpdateReply(updated=0, skipped=len(own.step_id))

        replies = in_parallel(post, np.unique(numbers).tolist())
        return UpdateReply(
            updated=sum(reply["updated"] for reply in replies),
            skipped=sum(reply["skipped"] for reply in replies),
        )

    def snapshot(self, ref: DatasetRef, id: str, key: str) -> SnapshotInfo:
        parts = self._on_all_or_none(
            ref,
            lambda shard: shard.snapshot(ref, id, key),
            lambda shard: shard.delete_snapshot(ref, id),
        )
        return merge_snapshot(parts)

    def fork(self, ref: DatasetRef, to: str, key: str) -> None:
        self._on_all_or_none(
            ref, lambda shard: shard.fork(ref, to, key), lambda shard: shard.drop(DatasetRef(to))
        )

    def send(self, request: HttpRequest) -> Message:
        raise ReplayError(f"{request.method} {request.path} can be asked of one shard only")

    def _send_to_first(self, request: HttpRequest) -> Message:
        return self.ring.writers[0].send(request)

    def _send_to_all(self, request: HttpRequest) -> None:
        self.ring.runner.run(lambda: self._wherever_it_is(lambda shard: shard.send(request)))

    def _send_to_episode(self, id: str, request: HttpRequest) -> Message:
        return self._at_episode(id, lambda shard: shard.send(request))[1]

    def _ask_all(
        self,
        request: HttpRequest,
        parse: Callable[[Json], T],
        merge: Callable[[Mapping[str, T], list[str]], T],
    ) -> T:
        self.forget_fields()
        answers, lost = self.ring.read(
            request.dataset or DatasetRef(""), lambda s: parse(s.send(request).header)
        )
        return merge({repr(self.ring.shards[n]): answer for n, answer in answers.items()}, lost)

    def _check_nothing_is_erased(
        self, ref: DatasetRef, settings: DatasetSettings, shares: list[DatasetSettings]
    ) -> None:
        """Each shard would refuse too, but only after the others had taken their new budgets."""
        for shard, share in zip(self.ring.writers, shares, strict=True):
            with contextlib.suppress(NotFound):
                info = shard.info(ref)
                for key in BUDGETS:
                    size = info.steps if key == "max_steps" else info.stored_bytes
                    if 0 < share.get(key, 0) < size and share[key] != getattr(info, key):
                        raise Conflict(
                            f"{key}={settings[key]} leaves {share[key]} for shard {shard}, which "
                            f"holds {size}, so it would erase data: "
                            "pass shrink=True if you mean that"
                        )

    def _on_all_or_none(
        self, ref: DatasetRef, make: Callable[[RemoteStore], T], undo: Callable[[RemoteStore], None]
    ) -> list[T]:
        """Copy a dataset on every shard or, as far as they can be reached, on none."""
        ring = self.ring
        holders = self._wherever_it_is(lambda shard: shard.info(ref))
        lacking = [shard for number, shard in enumerate(ring.shards) if number not in holders]
        ring.check_whole(ref, holders[0], lacking)
        made: list[RemoteStore] = []

        def attempt(number: int) -> T:
            shard = ring.writers[number]
            if number not in holders:
                shard.prepare(ref, again=True)
                shard.configure(ref, {})
            result = make(shard)
            made.append(shard)
            return result

        def everywhere() -> list[T]:
            try:
                return in_parallel(attempt, range(len(ring)))
            except ReplayError:
                for shard in made:
                    with contextlib.suppress(ReplayError):
                        undo(shard)
                raise

        return ring.runner.run(everywhere)

    def _wherever_it_is(self, call: Callable[[RemoteStore], object]) -> list[int]:
        """Call every shard, and return those that did not raise NotFound. At least one must not."""

        def attempt(shard: RemoteStore) -> NotFound | None:
            try:
                call(shard)
            except NotFound as error:
                return error
            return None

        self.forget_fields()
        errors = in_parallel(attempt, self.ring.writers)
        if errors[0] and all(errors):
            raise errors[0]
        return [number for number, error in enumerate(errors) if not error]

    def _at_episode(self, id: str, call: Callable[[RemoteStore], T]) -> tuple[int, T]:
        """The number and the answer of the shard that has an episode.

        That is its home, unless it was written straight to a shard, or the shards have changed.
        """
        home, errors = self.ring.home(id), []
        for number in sorted(range(len(self.ring)), key=lambda number: number != home):
            try:
                return number, call(self.ring.readers[number])
            except (NotFound, Unreachable) as error:
                if isinstance(error, Unreachable) and not self.ring.allow_lost:
                    raise
                errors.append(error)
        raise max(errors, key=lambda error: isinstance(error, Unreachable))


def _with_runs(upload: Upload, wanted: list[bool]) -> Upload:
    """The upload with only some of its runs, and their rows."""
    if all(wanted):
        return upload
    tables: list[Table] = []
    runs, given = [], list(zip(upload.runs.to_list(), wanted, strict=True))
    for number, table in enumerate(upload.tables):
        own = [(run._replace(ticks=None), on) for run, on in given if run.table == number]
        rows = np.repeat([on for _, on in own], [run.rows for run, _ in own])
        runs += [run._replace(table=len(tables) if rows.any() else 0) for run, on in own if on]
        if rows.any():
            columns = {name: column[rows] for name, column in table.columns.items()}
            tables.append(Table(int(rows.sum()), columns, table.untyped))
    return dataclasses.replace(upload, tables=tables, runs=Runs.of(runs))
