"""n-step transitions with stacked frames and goals, for agents such as DQN, SAC, DrQ and HER."""

from __future__ import annotations

import contextlib
import dataclasses
import operator
from collections.abc import Callable, Generator, Iterable, Mapping
from typing import Any

import numpy as np

from replaysvc_client._dataset import Sampleable
from replaysvc_client._read.stream import Stream
from replaysvc_core.arrays import Array, BufferPool, Columns
from replaysvc_core.checks import (
    brief,
    check_count,
    check_field_list,
    check_field_name,
    check_number,
)
from replaysvc_core.errors import InvalidInput, SchemaError
from replaysvc_core.fields.names import FLAGS, SET
from replaysvc_core.options import GOAL_LAWS, FilterKeywords, Goal
from replaysvc_core.schema import Schema
from replaysvc_core.update import NO_STEP

__all__ = ["stream_transitions"]

_OWN_OPTIONS = ("mode", "context", "fields", "ids", "online", "priority_anchor", "offsets", "fill")
_DEFAULT_GOALS = {"future": 0.8, "random": 0.2}
# For each transition that is wanted.
_MOST_LEFT_OUT = 200
_POOL = BufferPool()
_Names = str | list[str]


def stream_transitions(
    data: Sampleable,
    batch_size: int,
    *,
    obs: str | Iterable[str] = "obs",
    action: str | Iterable[str] = "action",
    n_step: int = 1,
    gamma: float = 0.99,
    stack: int = 1,
    use_discount: bool = True,
    reward: str = "reward",
    map_reward: Callable[[Array], Array] | None = None,
    steps: bool = False,
    goal: str | Iterable[str] | None = None,
    goals: Mapping[str, float] | None = None,
    goal_discount: float | None = None,
    **options: Any,
) -> Generator[dict[str, Any], None, None]:
    """Endless batches of `obs`, `action`, `return`, `discount` and `next_obs`, each `[B, ...]`.

    The target of a value is `return + discount * value(next_obs)`. Near an episode's end a
    transition has fewer than `n_step` steps, and `discount` is 0 only after a terminal row.
    `sample/step_id` is the id of the row that `obs` ends with. A transition that lacks one of its
    values, such as a reward that is not set yet, is left out, and another takes its place.

    Args:
        data: A dataset or a mixture.
        batch_size: The number of transitions in a batch.
        obs: The field of observations. A list of names gives a dict.
        action: Likewise, of actions.
        n_step: The most steps that a transition spans.
        gamma: The discount for each step.
        stack: Above 1, observations are `[B, stack, ...]`, oldest first. An episode's first one
            fills in for those before it.
        use_discount: Whether a `discount` field multiplies `gamma`.
        reward: The field of rewards.
        map_reward: Is applied to the `[B, n_step]` rewards before they are summed, as to clip them.
        steps: Add `steps`, the number of steps that each transition spans.
        goal: A field, or a list of them. It adds `goal`, their value at another row, and that
            row's `sample/goal_id`.
        goals: The weights of the laws by which that row is chosen: "current", "future", "final",
            "episode" and "random". By default 0.8 for "future" and 0.2 for "random".
        goal_discount: Makes "future" geometric, with this chance of going one more row ahead.
        options: Those of `Dataset.stream`. Steps are drawn uniformly unless `select` is given.
    """
    for key in options.keys() & _OWN_OPTIONS:
        raise InvalidInput(f"transitions set their own windows, so they take no {key}")
    layout = _Layout(
        _names(obs),
        _names(action),
        check_field_name(reward),
        [] if goal is None else _names(goal),
        check_count(n_step, "n_step", 1),
        check_count(stack, "stack", 1),
    )
    gamma, law = check_number(gamma, "gamma", 0, 1), _goal_law(layout.goal, goals, goal_discount)
    window: dict[str, Any] = {"mode": "pad", "context": stack - 1, "ids": True, "fill": "edge"}
    window["goal"] = law
    # Checks the options now, rather than at the first batch.
    with data.stream(batch_size, n_step + 1, **(window | options)) as unused:
        window |= options | {"seed": unused.state_dict()["seed"]}
    weighted = options.get("select") is not None
    if not weighted:
        # The law of "pad" favours the steps of short episodes a little. These two do not.
        even = {"select": "priority", "priority_exponent": 0}
        window |= {"mode": "within"} if n_step == 1 else even

    def batches() -> Generator[tuple[dict[str, Any], dict[str, Array]], None, None]:
        schemas = _settled_schemas(data, options)
        flags = _flags(schemas, use_discount)
        offsets = layout.offsets(flags)
        optional = {name for s in schemas for name, field in s.fields.items() if field.optional}
        fields = [*offsets, *(SET + name for name in offsets if name in optional - {*FLAGS})]
        with contextlib.ExitStack() as streams:
            stream = data.stream(batch_size, n_step + 1, fields=fields, offsets=offsets, **window)
            streams.enter_context(stream)
            anywhere, goal_fields = {}, check_field_list(layout.goal) or []
            goal_fields += [SET + name for name in goal_fields if name in optional]
            if law and law.weights[GOAL_LAWS.index("random")]:
                anywhere = _random_rows(data, batch_size, goal_fields, window, streams)
            for batch in stream:
                if not weighted:
                    batch.pop("sample/weight", None)
                cells = _Cells(batch, offsets, flags)
                result = _transitions(cells, layout, gamma, map_reward)
                if not steps:
                    del result["steps"]
                result |= _goals(cells, layout, anywhere, optional) if law else {}
                yield result, cells.lacking(layout.stack - 1)

    return _complete(batches(), batch_size)


def _complete(
    batches: Generator[tuple[dict[str, Any], dict[str, Array]], None, None], size: int
) -> Generator[dict[str, Any], None, None]:
    """Batches of only the transitions that lack no field."""
    kept: list[dict[str, Any]] = []
    count = drawn = 0
    with contextlib.closing(batches):
        for batch, lacking in batches:
            if not (lacking or kept):
                yield batch
                continue
            whole = ~np.any([*lacking.values(), np.zeros(size, bool)], axis=0)
            kept.append(_each_array(operator.itemgetter(whole), batch))
            count, drawn = count + int(whole.sum()), drawn + size
            if count >= size:
                yield _each_array(lambda *arrays: np.concatenate(arrays)[:size], *kept)
                kept, count, drawn = [], 0, 0
            elif drawn > _MOST_LEFT_OUT * max(size, 16):
                raise SchemaError(
                    f"only {count} of {drawn} transitions have all of their values: set "
                    f"{brief(', '.join(lacking))} in more rows, or filter the episodes"
                )


def _each_array(change: Callable[..., Array], *batches: Any) -> Any:
    if not isinstance(batches[0], dict):
        return change(*batches)
    return {key: _each_array(change, *(batch[key] for batch in batches)) for key in batches[0]}


@dataclasses.dataclass(frozen=True)
class _Layout:
    """Which fields make up a transition. Cell 0 of its window has the observation acted on."""

    obs: _Names
    action: _Names
    reward: str
    goal: _Names
    n_step: int
    stack: int

    def offsets(self, flags: set[str]) -> dict[str, list[int]]:
        """The cells that are needed of each field."""
        steps = range(1, self.n_step + 1)
        # A stack of next observations ends wherever the episode does.
        frames = range(1 - self.stack, self.n_step + 1) if self.stack > 1 else (0, self.n_step)
        needed: dict[str, set[int]] = {}
        for names, cells in (
            (self.obs, frames),
            (self.action, [1]),
            ([self.reward, *sorted(flags)], steps),
            (self.goal, [self.n_step + 1]),
        ):
            for name in check_field_list(names) or ():
                needed.setdefault(name, set()).update(cells)
        return {name: sorted(cells) for name, cells in needed.items()}


@dataclasses.dataclass(frozen=True)
class _Cells:
    """A batch of windows, whose fields have different offsets."""

    batch: Columns
    offsets: dict[str, list[int]]
    # Which of `is_terminal` and `discount` count.
    flags: set[str]

    def pick(self, names: _Names, offset: int, count: int | None = None, later: Any = None) -> Any:
        """The cell at an offset, or `count` from there on, moved on by `later` in each sequence."""
        if not isinstance(names, str):
            return {name: self.pick(name, offset, count, later) for name in names}
        array, at = self.batch[names], self.offsets[names].index(offset)
        if later is not None:
            return array[
                np.arange(len(array))[:, None], later[:, None] + at + np.arange(count or 1)
            ]
        picked = array[:, at] if count is None else array[:, at : at + count]
        if picked.size == array.size:
            return picked
        # A copy, so that changing one result changes no other.
        result = _POOL.empty(picked.shape, picked.dtype)
        result[...] = picked
        return result

    def lacking(self, context: int) -> dict[str, Array]:
        """For each field that some transitions need and lack, which those are."""
        found = {}
        for name, cells in self.offsets.items():
            if SET + name in self.batch and name != "discount":
                has_row = self.batch["sample/step_id"][:, np.add(cells, context)] != NO_STEP
                if (absent := (has_row & ~self.batch[SET + name]).any(axis=1)).any():
                    found[name] = absent
        return found

    def numbers(self, name: str, count: int) -> Array:
        """One number for each of the first `count` steps."""
        column = self.pick(name, 1, count)
        if column.size != len(column) * count:
            raise SchemaError(
                f"transitions need one number a row in field {name!r}, "
                f"not {brief(column.shape[2:])}"
            )
        return np.asarray(column.reshape(-1, count).astype(np.float64))


def _transitions(
    cells: _Cells, layout: _Layout, gamma: float, map_reward: Callable[[Array], Array] | None
) -> dict[str, Any]:
    batch, n_step, stack = cells.batch, layout.n_step, layout.stack
    rewards = cells.numbers(layout.reward, n_step)
    rewards = rewards if map_reward is None else np.asarray(map_reward(rewards))
    factors = np.full(rewards.shape, gamma)
    if "discount" in cells.flags:
        # A step that has no discount of its own has only gamma.
        has_own = batch.get(SET + "discount", True)
        factors *= np.where(has_own, cells.numbers("discount", n_step), 1)
    if "is_terminal" in cells.flags:
        factors[cells.numbers("is_terminal", n_step) != 0] = 0
    total, steps = rewards[:, 0], None
    if n_step > 1:
        real = batch["sample/step_id"][:, stack : stack + n_step] != NO_STEP
        factors, steps = np.where(real, factors, 1).cumprod(axis=1), real.sum(axis=1)
        total = total + (np.where(real, rewards, 0)[:, 1:] * factors[:, :-1]).sum(axis=1)
    if stack == 1:
        obs, next_obs = cells.pick(layout.obs, 0), cells.pick(layout.obs, n_step)
    else:
        obs = cells.pick(layout.obs, 1 - stack, stack)
        next_obs = cells.pick(layout.obs, 2 - stack, stack, None if steps is None else steps - 1)
    return {
        "obs": obs,
        "action": cells.pick(layout.action, 1),
        "return": total.astype(np.float32),
        "discount": factors[:, -1].astype(np.float32),
        "next_obs": next_obs,
        "steps": np.ones(len(total), np.int64) if steps is None else steps,
        "sample/step_id": batch["sample/step_id"][:, stack - 1].copy(),
    } | {key: batch[key] for key in ("sample/weight", "sample/source") if key in batch}


def _goals(
    cells: _Cells, layout: _Layout, anywhere: dict[int, Stream], optional: set[str]
) -> dict[str, Any]:
    """The store has drawn each goal in its start's episode, and left the random ones open."""
    names = check_field_list(layout.goal) or []
    goal, ids = cells.pick(names, layout.n_step + 1), cells.batch["sample/step_id"][:, -1].copy()
    for source, stream in anywhere.items():
        rows, missing = (
            next(stream),
            (ids == NO_STEP) & (cells.batch.get("sample/source", 0) == source),
        )
        ids[missing] = rows["sample/step_id"][missing, 0]
        for name in names:
            goal[name][missing] = rows[name][missing, 0]
            if name in optional:
                cells.batch[SET + name][missing, -1] = rows[SET + name][missing, 0]
        cells.batch["sample/step_id"][:, -1] = ids
    return {
        "goal": goal[layout.goal] if isinstance(layout.goal, str) else goal,
        "sample/goal_id": ids,
    }


def _random_rows(
    data: Sampleable,
    size: int,
    names: _Names,
    window: dict[str, Any],
    streams: contextlib.ExitStack,
) -> dict[int, Stream]:
    """For each dataset by its number, a stream of rows drawn evenly from all of its shards."""
    shared = (*FilterKeywords.__annotations__, "index", "timeout", "prefetch")
    options = {key: window[key] for key in shared if key in window}
    options |= {"mode": "within", "fields": names, "ids": True, "limited": False, "cache_bytes": 0}
    return {
        number: streams.enter_context(
            dataset.stream(size, 1, seed=window["seed"] ^ 2**63, **options)
        )
        for number, (dataset, weight) in enumerate(data._members().items())
        if weight
    }


def _names(given: str | Iterable[str]) -> _Names:
    return check_field_name(given) if isinstance(given, str) else check_field_list(given) or []


def _goal_law(
    names: _Names, goals: Mapping[str, float] | None, discount: float | None
) -> Goal | None:
    if not names:
        if goals is not None or discount is not None:
            raise InvalidInput("goals and goal_discount have no effect unless goal names a field")
        return None
    goals = _DEFAULT_GOALS if goals is None else goals
    if not isinstance(goals, Mapping) or not set(goals) <= set(GOAL_LAWS):
        raise InvalidInput(f"goals must be a dict of weights for {GOAL_LAWS}, got {brief(goals)}")
    if discount is not None and "future" not in goals:
        raise InvalidInput("goal_discount has no effect unless goals names 'future'")
    return Goal([goals.get(name, 0) for name in GOAL_LAWS], discount)


def _settled_schemas(data: Sampleable, options: dict[str, Any]) -> list[Schema]:
    """A dataset's fields show only once it has data, so this waits for that."""
    waiting = {key: value for key, value in options.items() if key in ("timeout", "min_steps")}
    datasets = [dataset for dataset, weight in data._members().items() if weight]
    for dataset in datasets:
        dataset.sample(1, 1, fields=[], limited=False, **waiting)
    return [dataset._schema() for dataset in datasets]


def _flags(schemas: list[Schema], use_discount: bool) -> set[str]:
    """Which of `is_terminal` and `discount` the data has."""
    used = {"is_terminal", "discount"} if use_discount else {"is_terminal"}
    first, *others = (used & schema.fields.keys() for schema in schemas)
    for name in {name for other in others for name in first ^ other}:
        advice = "pass use_discount=False" if name == "discount" else "declare it as optional"
        raise SchemaError(f"only some of the datasets have the field {name!r}: {advice}")
    return first
