"""From a request for batches to their plan: which rows of which episodes they hold.

A store plans under its catalog's lock, and a learner from its mirror. Nothing here reads a row.
"""

import collections
import dataclasses
from collections.abc import Callable, Hashable
from typing import Any, Protocol, TypeVar

import numpy as np

from replaysvc_core.arrays import Array, Columns
from replaysvc_core.batches import BatchReply, Cursor
from replaysvc_core.errors import NotFound, SampleTimeout
from replaysvc_core.options import SampleOptions
from replaysvc_core.requests import DrawBatches, ReadWindows
from replaysvc_core.sampling.chains import ChainPool
from replaysvc_core.sampling.draws import sequence_keys
from replaysvc_core.sampling.episodes import EpisodeColumns, filter_of
from replaysvc_core.sampling.groups import Groups
from replaysvc_core.sampling.plan import (
    Plan,
    balanced_starts,
    make_plan,
    selected_starts,
    uniform_starts,
)
from replaysvc_core.sampling.pool import Pool
from replaysvc_core.sampling.selectors import (
    EXPONENT_STEP,
    Even,
    Prioritised,
    PrioritySource,
    Recent,
    Selector,
)
from replaysvc_core.sampling.windows import fresh_windows
from replaysvc_core.update import NO_STEP, ROW_BITS, ROW_MASK

T = TypeVar("T")
# Pools and selectors are kept up to about this much memory, but never fewer than `_KEPT`.
_KEPT_BYTES = 128 << 20
_KEPT = 16
_UNIFORM = {"uniform": 1.0}


class Drawable(Protocol):
    """What a planner needs of a dataset."""

    @property
    def table(self) -> EpisodeColumns: ...
    @property
    def rows(self) -> int: ...
    @property
    def steps(self) -> int: ...
    @property
    def max_steps(self) -> int: ...

    def unserved(self, cursors: list[Cursor]) -> tuple[Array, Array]:
        """The slots of the episodes that may have fresh rows, and the first such row of each."""

    def cursors_at(self, steps: Array) -> list[Cursor]:
        """Those for which these steps are fresh, and the episodes that are still to come."""


@dataclasses.dataclass
class Planned:
    """The rows of some batches, and the reply as far as planning fills it in."""

    plan: Plan
    # Arrays with an entry for each sequence.
    arrays: Columns
    reply: BatchReply
    # The slot and the row at which each sequence starts.
    starts: tuple[Array, Array]
    is_read: bool


class Planner:
    """Draws the rows of batches from a dataset, and keeps its selectors between requests."""

    def __init__(self, name: str, dataset: Drawable, priorities: PrioritySource | None) -> None:
        """Without `priorities`, no request may have options that `uses_priorities`."""
        self._name = name
        self._dataset = dataset
        self._priorities = priorities
        # The sums for the options that were used last. Each is brought up to date when used.
        self._kept: collections.OrderedDict[Hashable, Any] = collections.OrderedDict()

    def plan(self, request: DrawBatches | ReadWindows) -> Planned:
        """Raises SampleTimeout at once if the dataset is not ready."""
        options, arrays, reply = request.options, {}, BatchReply(request.shape[0])
        if isinstance(request, ReadWindows):
            pool, keys, steps = self.pool(options), None, request.steps
            episode, row = self._dataset.table.by_serial(steps >> ROW_BITS), steps & ROW_MASK
            if request.strict:
                self._check_held(steps, episode, np.maximum(row - options.context, 0))
        else:
            pool, selectors = self.ready(options)
            keys = sequence_keys(options, request.index, request.count)
            if request.only is not None:
                keys = keys[request.only]
            if options.balance:
                numbers = np.arange(len(keys)) if request.only is None else np.array(request.only)
                laws = [(w, selectors[name]) for name, w in (options.select or _UNIFORM).items()]
                starts = Even(self._by_starts(pool, options) if options.select else pool).groups()
                batches = numbers // options.batch_size
                episode, row, weights = balanced_starts(keys, batches, laws, starts)
            elif options.select:
                episode, row, weights = selected_starts(pool, keys, options.select, selectors)
            else:
                episode, row = uniform_starts(pool, keys)
            if options.select:
                arrays["sample/weight"] = weights
            if request.online:
                reply.online = self._put_fresh_first(request, pool, episode, row, arrays)
        plan = make_plan(pool, options, keys, episode, row)
        return Planned(plan, arrays, reply, (episode, row), keys is None)

    def pool(self, options: SampleOptions) -> Pool:
        table, wanted = self._dataset.table, filter_of(options)
        if options.mode == "chain":
            chain_key = options.context, options.length, wanted
            pool: Pool = self._keep(chain_key, lambda: ChainPool(table, *chain_key))
        else:
            key = options.length if options.mode == "within" else None, wanted
            pool = self._keep(key, lambda: Pool(table, *key))
        pool.refresh()
        return pool

    def ready(self, options: SampleOptions) -> tuple[Pool, dict[str, Selector]]:
        dataset, table, pool = self._dataset, self._dataset.table, self.pool(options)
        # A chain of episodes that have one row each holds windows, and no steps.
        steps = dataset.steps or int(options.mode == "chain" and pool.total > 0)
        if steps < options.min_steps:
            reason = f"has {dataset.steps} steps, and min_steps is {options.min_steps}"
            if 0 < dataset.max_steps < options.min_steps:
                reason += f", more than its max_steps of {dataset.max_steps}"
            elif dataset.rows and not dataset.steps:
                reason += "; none of its episodes has two rows"
        elif not steps:
            reason = "has no episode with two rows"
        elif not pool.total:
            longest = pool.rows(slice(table.count)).max()
            reason = "has no episode" + (f" with {pool.filter}" if pool.filter else "")
            if options.mode == "chain" and longest:
                reason += f" in a chain of {options.width} rows"
            elif options.where and pool.span(slice(table.count)).any():
                reason = f"has no row to start at with {pool.filter}"
            elif pool.window and longest:
                reason += f" of {pool.window} rows for mode 'within'; the longest has {longest}"
            elif longest:
                reason += " that has two rows"
        else:
            names = options.select or _UNIFORM
            selectors = {name: self._selector(name, pool, options) for name in names}
            if all(selector.total for selector in selectors.values()):
                return pool, selectors
            reason = "has no step to draw whose priority is above zero"
        raise not_ready(f"dataset {self._name!r} {reason}")

    def _check_held(self, steps: Array, slots: Array, first_rows: Array) -> None:
        """Raise NotFound if a window that begins at one of these rows would lack erased rows."""
        first, stop = self._dataset.table.first[slots], self._dataset.table.stop[slots]
        if (gone := (steps != NO_STEP) & ((first_rows < first) | (first == stop))).any():
            raise NotFound(
                f"dataset {self._name!r} no longer holds all rows of {gone.sum()} of these "
                "windows: read from a snapshot, which nothing erases",
                erased=np.flatnonzero(gone)[:100].tolist(),
            )

    def _selector(self, name: str, pool: Pool, options: SampleOptions) -> Selector:
        selector: Selector
        if name == "uniform":
            selector = Even(pool)
        elif name == "recent":
            half_life, dataset = options.recent_half_life, self._dataset
            selector = self._keep(
                (pool, half_life), lambda: Recent(pool, half_life, lambda: dataset.rows)
            )
        elif not (priorities := self._priorities if uses_priorities(options) else None):
            selector = Even(self._by_starts(pool, options))
        else:
            anywhere_in = options.length if options.priority_anchor == "any" else None
            # 0 stands apart, since to that power even a priority of 0 counts.
            exponent = options.priority_exponent
            key = pool, anywhere_in, exponent // EXPONENT_STEP if exponent else None
            selector = self._keep(key, lambda: Prioritised(pool, priorities, exponent, anywhere_in))
            selector.set_exponent(exponent)
        selector.refresh()
        return selector

    def _by_starts(self, pool: Pool, options: SampleOptions) -> Pool:
        """A pool of the same starts, in which each weighs the same."""
        if pool.window or pool.where:
            return pool
        return self.pool(dataclasses.replace(options, mode="within", length=2))

    def _put_fresh_first(
        self, request: DrawBatches, pool: Pool, episode: Array, row: Array, arrays: Columns
    ) -> list[Cursor]:
        assert request.online
        unserved = self._dataset.unserved(request.online)
        slots, rows, waiting = fresh_windows(pool, *unserved, request.options.length, len(row))
        episode[: len(rows)], row[: len(rows)] = slots, rows
        fresh = arrays["sample/online"] = np.arange(len(row)) < len(rows)
        if "sample/weight" in arrays:
            arrays["sample/weight"][fresh] = 1
        return self._dataset.cursors_at(waiting)

    def _keep(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self._kept:
            size = sum(map(_nbytes, self._kept.values()))
            while len(self._kept) >= _KEPT and size > _KEPT_BYTES:
                size -= _nbytes(self._kept.popitem(last=False)[1])
            self._kept[key] = make()
        self._kept.move_to_end(key)
        kept: T = self._kept[key]
        return kept


def uses_priorities(options: SampleOptions) -> bool:
    """To the power of 0 they are all alike."""
    law = options.priority_exponent, options.priority_anchor
    return "priority" in (options.select or ()) and law != (0, "first")


def _nbytes(kept: object) -> int:
    parts = [*vars(kept).values()]
    parts += [value for part in parts if isinstance(part, Groups) for value in vars(part).values()]
    return 20_000 + sum(part.nbytes for part in parts if isinstance(part, np.ndarray))


def not_ready(reason: str) -> SampleTimeout:
    return SampleTimeout(f"no batch in time: {reason}", reason=reason)
