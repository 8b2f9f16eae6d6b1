"""From a request for batches to a plan of their rows. Everything here needs the dataset's lock."""

import collections
import dataclasses
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np

from replaysvc_client._arrays import Array, Columns
from replaysvc_client._draws import sequence_keys
from replaysvc_client._fields import field_to_json
from replaysvc_client._options import SampleOptions
from replaysvc_client.errors import SampleTimeout

from ..sampling.filters import filter_of
from ..sampling.plan import (
    Plan,
    Selector,
    make_plan,
    selected_starts,
    uniform_starts,
)
from ..sampling.pool import Pool
from ..sampling.priority import Prioritised
from ..sampling.recent import Recent
from ..sampling.windows import Cursor, fresh_windows, next_windows
from .catalog import Catalog

T = TypeVar("T")
_KEPT = 16


@dataclasses.dataclass(frozen=True)
class Request:
    options: SampleOptions
    index: int = 0
    count: int = 1
    # If given, the reply is one batch of just these sequences, numbered through all the batches.
    only: list[int] | None = None
    online: Cursor | None = None
    # For an ordered pass: the step id to go on from, and the serial to stop before.
    ordered: tuple[int, int] | None = None

    @property
    def sequences(self) -> int:
        """In one batch of the reply."""
        return self.options.batch_size if self.only is None else len(self.only)


@dataclasses.dataclass
class Planned:
    plan: Plan
    shape: tuple[int, int, int]
    # Arrays with an entry for each sequence, and what the reply's header gains.
    arrays: Columns
    header: dict[str, Any]


class Planner:
    def __init__(self, name: str, catalog: Catalog) -> None:
        self._name = name
        self._catalog = catalog
        # The sums for the options that were used last. Each is brought up to date when used.
        self._kept: collections.OrderedDict[Hashable, Any] = collections.OrderedDict()

    def plan(self, request: Request) -> Planned:
        """Raises SampleTimeout at once if the dataset is not ready."""
        options, arrays = request.options, {}
        header: dict[str, Any] = {}
        if request.ordered:
            pool, keys = self.pool(options), np.zeros(0, np.uint64)
            step, end = request.ordered
            end = min(end, self._catalog.counters.next_serial)
            episode, row, after = next_windows(pool, step, end, options.length, options.batch_size)
            header["ordered"] = None if after is None else [after, end]
        else:
            pool, selectors = self.ready(options)
            keys = sequence_keys(options, request.index, request.count)
            if request.only is not None:
                keys, header = keys[request.only], self._standing(pool.total)
            if options.select:
                episode, row, weights = selected_starts(pool, keys, options.select, selectors)
                arrays["sample/weight"] = weights
            else:
                episode, row = uniform_starts(pool, keys)
            if request.online:
                header["online"] = self._put_fresh_first(request, pool, episode, row, arrays)
        count = request.count if request.only is None else 1
        shape = count, len(row) // count, options.context + options.length
        return Planned(make_plan(pool, options, keys, episode, row), shape, arrays, header)

    def standing(self, options: SampleOptions) -> dict[str, Any]:
        """What a client needs to share sequences out among shards."""
        fields = {
            name: field_to_json(field)
            for name, field in self._catalog.schema.fields.items()
            if (field.role != "log" if options.fields is None else name in options.fields)
        }
        try:
            return self._standing(self.ready(options)[0].total) | {"fields": fields}
        except SampleTimeout as error:
            return self._standing(0) | {"fields": fields, "reason": error.details["reason"]}

    def pool(self, options: SampleOptions) -> Pool:
        key = options.length if options.mode == "within" else None, filter_of(options)
        pool = self._keep(key, lambda: Pool(self._catalog.table, *key))
        pool.refresh()
        return pool

    def ready(self, options: SampleOptions) -> tuple[Pool, dict[str, Selector]]:
        catalog, table, pool = self._catalog, self._catalog.table, self.pool(options)
        if catalog.steps < options.min_steps:
            reason = f"has {catalog.steps} steps, and min_steps is {options.min_steps}"
            if 0 < catalog.settings.max_steps < options.min_steps:
                reason += f", more than its max_steps of {catalog.settings.max_steps}"
            elif table.slots and not catalog.steps:
                reason += "; none of its episodes has two rows"
        elif not catalog.steps:
            reason = "has no episode with two rows"
        elif not pool.total:
            longest = pool.rows(slice(table.count)).max()
            reason = "has no episode" + (f" with {pool.filter}" if pool.filter else "")
            if pool.window and longest:
                reason += f" of {pool.window} rows for mode 'within'; the longest has {longest}"
            elif longest:
                reason += " that has two rows"
        else:
            names = [name for name in options.select or () if name != "uniform"]
            selectors = {name: self._selector(name, pool, options) for name in names}
            if all(selector.total for selector in selectors.values()):
                return pool, selectors
            reason = "has no step to draw whose priority is above zero"
        raise not_ready(f"dataset {self._name!r} {reason}")

    def _standing(self, weight: int) -> dict[str, Any]:
        return {"weight": weight, "steps": self._catalog.steps}

    def _selector(self, name: str, pool: Pool, options: SampleOptions) -> Selector:
        selector: Selector
        if name == "recent":
            half_life = options.recent_half_life
            selector = self._keep((pool, half_life), lambda: Recent(pool, half_life))
        else:
            anywhere_in = options.length if options.priority_anchor == "any" else None
            law = options.priority_exponent, anywhere_in
            priorities = self._catalog.priorities
            selector = self._keep((pool, law), lambda: Prioritised(pool, priorities, *law))
        selector.refresh()
        return selector

    def _put_fresh_first(
        self, request: Request, pool: Pool, episode: Array, row: Array, arrays: Columns
    ) -> dict[str, Any]:
        assert request.online
        next_serial, length = self._catalog.counters.next_serial, request.options.length
        slots, rows, cursor = fresh_windows(pool, request.online, next_serial, length, len(row))
        episode[: len(rows)], row[: len(rows)] = slots, rows
        fresh = arrays["sample/online"] = np.arange(len(row)) < len(rows)
        if "sample/weight" in arrays:
            arrays["sample/weight"][fresh] = 1
        return cursor.to_json()

    def _keep(self, key: Hashable, make: Callable[[], T]) -> T:
        kept: T = self._kept.get(key) or self._kept.setdefault(key, make())
        self._kept.move_to_end(key)
        if len(self._kept) > _KEPT:
            self._kept.popitem(last=False)
        return kept


def not_ready(reason: str) -> SampleTimeout:
    return SampleTimeout(f"no batch in time: {reason}", reason=reason)
