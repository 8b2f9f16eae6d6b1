"""A dataset as one of several shards: what it shares with them, and its part of the budget."""

import dataclasses
import time

import numpy as np

from replaysvc.engine.changes import Changes
from replaysvc.engine.limits import Limits
from replaysvc.engine.state.catalog import Catalog
from replaysvc.engine.state.limiter import check_limiter
from replaysvc.engine.state.mutable import COLUMN
from replaysvc.storage.records import Configure, Record, Trim
from replaysvc_core.checks import check_about
from replaysvc_core.errors import InvalidInput
from replaysvc_core.requests import Settle
from replaysvc_core.schema import Schema
from replaysvc_core.sharing import Load, Shared, union
from replaysvc_core.update import ROW_BITS, ROW_MASK, check_step_ids

# How long a writer that was asked to balance the shards has before another is asked.
_ASK_AGAIN_SECONDS = 1.0
# Writers that are in no hurry balance this seldom, times the number of shards, since each
# balance costs every shard the same.
_REST_SECONDS = 1 / 16


class ShardPart:
    """Serves the requests by which a client makes a dataset's shards behave as one."""

    def __init__(self, catalog: Catalog, changes: Changes, limits: Limits) -> None:
        self._catalog, self._changes, self._limits = catalog, changes, limits
        # The steps and bytes that it may grow to. After a start it has none.
        self._room, self._asked, self._settled = (0, 0), -np.inf, -np.inf
        # Whether an upload has brought any since the last balance.
        self.has_new_priorities = False

    def share(self, shared: Shared) -> None:
        self._changes.change_settings(
            lambda _: (admit_shared(self._catalog, shared, self._limits), None)
        )

    def asks_balance(self, is_patient: bool) -> bool:
        """Whether the writer that has just appended is to balance the shards."""
        sharing, now = self._catalog.shard, time.monotonic()
        if not (sharing and self._is_due()) or now < self._asked + _ASK_AGAIN_SECONDS:
            return False
        if is_patient and now < self._settled + _REST_SECONDS * sharing.count:
            return False
        self._asked = now
        return True

    def measure(self, rows: int) -> Load:
        catalog, table, budget = self._catalog, self._catalog.table, self._catalog.budget
        with catalog.lock:
            settings, erasures, times = catalog.settings, np.zeros((3, 0), np.int64), np.zeros(0)
            erased = budget.erasures(rows, catalog.counters.clock, settings) if rows else None
            if erased:
                slots, first, stop = erased
                sizes = budget.bytes_in(erased).astype(np.int64)
                stops = table.serial[slots] << ROW_BITS | stop
                erasures = np.stack([stops, budget.steps_in(erased), sizes])
                spans = (table.updated - table.started)[slots] / np.maximum(
                    table.stop[slots] - 1, 1
                )
                times = np.maximum.accumulate(table.started[slots] + spans * first)
            is_set = COLUMN in catalog.marks.columns
            return Load(
                catalog.steps,
                catalog.stored_bytes,
                catalog.rows,
                settings.max_steps,
                settings.max_bytes,
                catalog.priorities.greatest() if is_set else float(catalog.rows > 0),
                catalog.counters.greatest_elsewhere,
                self._is_due(),
                erasures,
                times,
            )

    def settle(self, request: Settle) -> None:
        catalog, table, stops = self._catalog, self._catalog.table, check_step_ids(request.stops)

        def admit(group: list[Record]) -> tuple[Record | None, None]:
            slots = table.by_serial(stops.ravel() >> ROW_BITS)
            # A running episode keeps its last row.
            rows = np.minimum(stops.ravel() & ROW_MASK, table.stop[slots] - table.running[slots])
            held = table.clip(stops.ravel() >> ROW_BITS, 0 * rows, rows)[1]
            slots, _, rows = catalog.budget.up_to(held, catalog.settings)
            if not len(slots) and request.elsewhere == catalog.counters.greatest_elsewhere:
                return None, None
            return Trim(table.serial[slots] << ROW_BITS | rows, request.elsewhere), None

        self._changes.commit(admit, None)
        self._room, self._asked, self._settled = request.room, -np.inf, time.monotonic()
        self.has_new_priorities = False

    def _is_due(self) -> bool:
        catalog, settings, (steps, nbytes) = self._catalog, self._catalog.settings, self._room
        return bool(
            self.has_new_priorities
            or (settings.max_steps and catalog.steps > steps)
            or (settings.max_bytes and catalog.stored_bytes > nbytes)
        )


def admit_shared(catalog: Catalog, shared: Shared, limits: Limits) -> Configure | None:
    """The record that puts it in force; None if the catalog has as new a version, or another's."""
    if not (sharing := shared.sharing):
        raise InvalidInput("a shard must be told its place")
    sharing.check()
    if (own := catalog.shard) and (own.version >= sharing.version or own.family != sharing.family):
        return None
    # A message has had only its types checked.
    schema = Schema.from_json(shared.schema.to_json())
    settings = dataclasses.replace(shared.settings, about=check_about(shared.settings.about))
    if catalog.rows and not own:
        schema = union({"the other shards": schema, "this one": catalog.schema})
    elif catalog.rows:
        lacking = catalog.schema.fields.keys() - schema.fields.keys() - schema.dropped
        kept = {name: field for name, field in catalog.schema.fields.items() if name in lacking}
        awaited = {name: spec for name, spec in schema.awaited.items() if name not in kept}
        schema = dataclasses.replace(schema, fields=schema.fields | kept, awaited=awaited)
    limits.check_schema(schema, catalog.schema)
    limiter = shared.limiter and check_limiter(shared.limiter | {"shards": sharing.count}, None)
    schema = catalog.schema if schema == catalog.schema else schema
    return Configure(settings, schema, limiter, sharing)
