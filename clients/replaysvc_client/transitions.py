"""n-step transitions with stacked frames and goals, for agents such as DQN, SAC, DrQ and HER."""

from __future__ import annotations

import contextlib
import operator
import os
from collections.abc import Callable, Generator, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from replaysvc_client._read.cutting import Cutter, Layout, Names
from replaysvc_client._read.stream import Position, Stream
from replaysvc_client._sampleable import Sampleable
from replaysvc_core.arrays import Array, Columns
from replaysvc_core.checks import (
    brief,
    check_count,
    check_field_list,
    check_field_name,
    check_number,
)
from replaysvc_core.errors import InvalidInput, ReplayError, SchemaError
from replaysvc_core.fields.names import FLAGS, SET
from replaysvc_core.fields.ragged import joined
from replaysvc_core.narrowing import reusable
from replaysvc_core.options import GOAL_LAWS, DrawKeywords, FilterKeywords, Goal, listing_options
from replaysvc_core.schema import Schema
from replaysvc_core.update import NO_STEP

if TYPE_CHECKING:
    from typing import Unpack

__all__ = ["stream_transitions"]

_OWN_OPTIONS = ("mode", "context", "ids", "online", "priority_anchor", "offsets", "fill")
_KEYS = {"obs", "action", "return", "discount", "next_obs"}
_DEFAULT_GOALS = {"future": 0.8, "random": 0.2}
# For each transition that is wanted.
_MOST_LEFT_OUT = 200
_Batches = Generator[tuple[dict[str, Any], Position], None, None]


@listing_options(DrawKeywords, Sampleable.stream)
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
    fields: Iterable[str] | None = None,
    goal: str | Iterable[str] | None = None,
    goals: Mapping[str, float] | None = None,
    goal_discount: float | None = None,
    **options: Unpack[DrawKeywords],
) -> Stream:
    """A stream of batches of `obs`, `action`, `return`, `discount` and `next_obs`, each `[B, ...]`.

    The target of a value is `return + discount * value(next_obs)`. Near an episode's end a
    transition has fewer than `n_step` steps, and `discount` is 0 only after a terminal row.
    `sample/step_id` is the id of the row that `obs` ends with. A transition that lacks one of its
    values, such as a reward that is not set yet, is left out, and another takes its place.

    Args:
        data: A dataset or a mixture.
        batch_size: The number of transitions in a batch.
        obs: The field of observations. A list of names gives a dict, as does a name that
            has fields under it.
        action: Likewise, of actions.
        n_step: The most steps that a transition spans.
        gamma: The discount for each step.
        stack: Above 1, observations are `[B, stack, ...]`, oldest first. An episode's first one
            fills in for those before it.
        use_discount: Whether a `discount` field multiplies `gamma`.
        reward: The field of rewards.
        map_reward: Is applied to the `[B, n_step]` rewards before they are summed, as to clip them.
        steps: Add `steps`, the number of steps that each transition spans.
        fields: Other fields to add under their own names, from the row that the action led to.
        goal: A field, or a list of them. It adds `goal`, their value at another row, and that
            row's `sample/goal_id`.
        goals: The weights of the laws by which that row is chosen: "current", "future", "final",
            "episode" and "random". By default 0.8 for "future" and 0.2 for "random".
        goal_discount: Makes "future" geometric, with this chance of going one more row ahead.
        options: Those of `Dataset.stream`. Steps are drawn uniformly unless `select` is given.
    """
    given = reusable(options)
    for key in given.keys() & _OWN_OPTIONS:
        raise InvalidInput(f"transitions set their own windows, so they take no {key}")
    asked = Layout(
        _names(obs),
        _names(action),
        check_field_name(reward),
        [] if goal is None else _names(goal),
        check_count(n_step, "n_step", 1),
        check_count(stack, "stack", 1),
        check_field_list(fields) or [],
    )
    own = _KEYS | {key for key, is_given in (("steps", steps), ("goal", goal)) if is_given}
    for key in own.intersection(asked.fields):
        raise InvalidInput(f"transitions have a key {key!r} of their own, so fields cannot name it")
    gamma, law = check_number(gamma, "gamma", 0, 1), _goal_law(asked.goal, goals, goal_discount)
    window: dict[str, Any] = {"mode": "pad", "context": stack - 1, "ids": True, "fill": "edge"}
    window["goal"] = law
    # Checks the options now, rather than at the first batch.
    start = data.stream(batch_size, n_step + 1, **(window | given))
    window |= given
    has_law = data._narrowed(given).get("select") is not None
    weighted = has_law or any(member._selects() for member in data._members())
    if not has_law:
        # The law of "pad" favours the steps of short episodes a little. These two do not.
        even = {"select": "priority", "priority_exponent": 0}
        window |= {"mode": "within"} if n_step == 1 and not weighted else even

    def batches(at: Position, identity: tuple[int, ...]) -> _Batches:
        drawn = window | at.state()
        schemas = _settled_schemas(data, given)
        layout = asked.within(schemas[0])
        for name in {n for s in schemas for n in s.ragged} & {
            *(check_field_list(layout.goal) or ())
        }:
            raise SchemaError(f"field {brief(name)} cannot be a goal, as its rows differ in length")
        flags = _flags(schemas, use_discount)
        offsets = layout.offsets(flags)
        optional = {name for s in schemas for name, field in s.fields.items() if field.optional}
        names = [*offsets, *(SET + name for name in offsets if name in optional - {*FLAGS})]
        cutter = Cutter(layout, offsets, flags, gamma, weighted, steps, map_reward)
        with contextlib.ExitStack() as streams:
            stream = data.stream(batch_size, n_step + 1, fields=names, offsets=offsets, **drawn)
            streams.enter_context(stream)._prepare = cutter.prepare
            stream._by_cell = check_field_list(layout.obs) if stack == 1 else None
            anywhere, goal_fields = {}, check_field_list(layout.goal) or []
            goal_fields += [SET + name for name in goal_fields if name in optional]
            if law and law.weights[GOAL_LAWS.index("random")]:
                anywhere = _random_rows(data, batch_size, goal_fields, drawn, streams)
            for each in (stream, *anywhere.values()):
                each._identity = identity
            kept = _Kept(batch_size)
            for batch in stream:
                result, lacking = cutter.finish(batch)
                if anywhere:
                    _fill_goals(result, lacking, layout.goal, anywhere)
                if not (lacking or kept.parts):
                    yield result, stream._position
                elif whole := kept.add(result, lacking):
                    yield whole, stream._position

    transitions = _Transitions(start, batches)
    for dataset in data._members():
        dataset._session.handles.add(transitions)
    return transitions


class TransitionKeywords(DrawKeywords, total=False):
    """All that `stream_transitions` takes by name."""

    obs: str | Iterable[str]
    action: str | Iterable[str]
    n_step: int
    gamma: float
    stack: int
    use_discount: bool
    reward: str
    map_reward: Callable[[Array], Array] | None
    steps: bool
    fields: Iterable[str] | None
    goal: str | Iterable[str] | None
    goals: Mapping[str, float] | None
    goal_discount: float | None


class _Transitions(Stream):
    """Its position is that of the windows that it cuts, of which none is kept past a batch."""

    def __init__(self, start: Stream, cut: Callable[[Position, tuple[int, ...]], _Batches]) -> None:
        vars(self).update(vars(start))
        self._cut = cut
        self._batches: _Batches | None = None

    def __next__(self) -> dict[str, Any]:
        if self._closed:
            raise ReplayError("this stream is closed")
        if self._batches is None or self._pid != os.getpid():
            self._batches, self._pid = self._cut(self._position, self._own_identity()), os.getpid()
        try:
            batch, self._position = next(self._batches)
        except BaseException:
            self._stop()
            raise
        return batch

    def _stop(self) -> None:
        batches, self._batches = self._batches, None
        # One that another thread is waiting in ends when its own streams are closed.
        with contextlib.suppress(ValueError):
            if batches:
                batches.close()


class _Kept:
    """Transitions that lack no field, until there are enough for a batch."""

    def __init__(self, size: int) -> None:
        self._size, self._count = size, 0
        self.parts: list[dict[str, Any]] = []

    def add(self, batch: dict[str, Any], lacking: Columns) -> dict[str, Any] | None:
        size, parts = self._size, self.parts
        whole = ~np.any([*lacking.values(), np.zeros(size, bool)], axis=0)
        parts.append(_each_array(operator.itemgetter(whole), batch))
        self._count += int(whole.sum())
        if self._count >= size:
            self.parts, self._count = [], 0
            enough: dict[str, Any] = _each_array(lambda *some: joined(some)[:size], *parts)
            return enough
        if len(parts) * size > _MOST_LEFT_OUT * max(size, 16):
            raise SchemaError(
                f"only {self._count} of {len(parts) * size} transitions have all of their values: "
                f"set {brief(', '.join(lacking))} in more rows, or filter the episodes"
            )
        return None


def _each_array(change: Callable[..., Array], *batches: Any) -> Any:
    if not isinstance(batches[0], dict):
        return change(*batches)
    return {key: _each_array(change, *(batch[key] for batch in batches)) for key in batches[0]}


def _fill_goals(
    batch: dict[str, Any], lacking: Columns, names: Names, anywhere: dict[int, Stream]
) -> None:
    """The store has drawn each goal in its start's episode, and left the random ones open."""
    goal, ids = (
        {names: batch["goal"]} if isinstance(names, str) else batch["goal"],
        batch["sample/goal_id"],
    )
    for source, stream in anywhere.items():
        rows, missing = next(stream), (ids == NO_STEP) & (batch.get("sample/source", 0) == source)
        ids[missing] = rows["sample/step_id"][missing, 0]
        for name, values in goal.items():
            values[missing] = rows[name][missing, 0]
            if SET + name in rows and (absent := missing & ~rows[SET + name][:, 0]).any():
                lacking[name] = absent | lacking.get(name, False)


def _random_rows(
    data: Sampleable,
    size: int,
    names: Names,
    window: dict[str, Any],
    streams: contextlib.ExitStack,
) -> dict[int, Stream]:
    """For each dataset by its number, a stream of rows drawn evenly from all of its shards."""
    shared = (*FilterKeywords.__annotations__, "index", "timeout", "prefetch")
    options = {key: window[key] for key in shared if key in window}
    options |= {"mode": "within", "fields": names, "ids": True, "limited": False, "cache_bytes": 0}
    options["select"] = "uniform"
    return {
        number: streams.enter_context(
            dataset.stream(size, 1, seed=window["seed"] ^ 2**63, **options)
        )
        for number, (dataset, weight) in enumerate(data._members().items())
        if weight
    }


def _names(given: str | Iterable[str]) -> Names:
    return check_field_name(given) if isinstance(given, str) else check_field_list(given) or []


def _goal_law(
    names: Names, goals: Mapping[str, float] | None, discount: float | None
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
