"""One answer from those of several shards, which come by the shards' addresses."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from replaysvc_core.checks import brief
from replaysvc_core.errors import SchemaError
from replaysvc_core.info import BUDGETS, LIMITER_SETTINGS, DatasetInfo, SnapshotInfo
from replaysvc_core.messages import Json
from replaysvc_core.statistics import FieldStatistics, Moments, Summary

T = TypeVar("T")
_LIMITER_COUNTS = ("lead", "sampled_rows", "written_steps")
_SUMMED = (
    *("steps", "rows", "episodes", "running_episodes", "total_steps", "total_episodes"),
    *("stored_bytes", "raw_bytes", "skipped_updates"),
)


def merge_dataset(shards: Mapping[str, DatasetInfo], lost: list[str]) -> DatasetInfo:
    parts = list(shards.values())
    # A shard that has had no rows yet knows only the declared fields.
    base = max(parts, key=lambda info: info.total_steps > 0)
    sums: Json = {key: sum(getattr(info, key) for info in parts) for key in _SUMMED}
    for key in () if base.shards else BUDGETS:
        # Until shards know each other, each has a share.
        budgets = [getattr(info, key) for info in parts]
        sums[key] = sum(budgets) * all(budgets)
    fields = {name: field for info in (base, *parts, base) for name, field in info.fields.items()}
    damage = [
        report | {"file": f"{report['file']} on {shard}"}
        for shard, info in shards.items()
        for report in info.damage
    ]
    limiters = [
        info.limiter | {"total_steps": info.total_steps}
        for info in parts
        if info.limiter and "shards" in info.limiter
    ]
    return dataclasses.replace(
        base,
        **sums,
        created=min((i.created for i in parts if i.created), default=None),
        fields=fields,
        damage=damage,
        limiter=merge_limiter(limiters),
        lost_shards=lost,
    )


def merge_limiter(parts: Sequence[Mapping[str, Any]]) -> Json | None:
    """A limiter's settings and counts as one server would give them, from its `LimiterPart`s."""
    if not parts:
        return None
    whole = {key: parts[0][key] for key in LIMITER_SETTINGS}
    whole |= {key: sum(part[key] for part in parts) for key in _LIMITER_COUNTS}
    earning = unstarted_credit(parts)
    whole["written_steps"] += earning
    whole["lead"] += earning * whole["ratio"]
    return whole


def unstarted_credit(parts: Sequence[Mapping[str, Any]]) -> int:
    """How many of the shards' early steps came after `min_steps`, and so are to earn credit."""
    uncounted: int = sum(part["total_steps"] - part["written_steps"] for part in parts)
    early: int = sum(part["early_steps"] for part in parts)
    return max(0, min(early, uncounted - int(parts[0]["min_steps"])))


def merge_datasets(shards: Mapping[str, list[DatasetInfo]], lost: list[str]) -> list[DatasetInfo]:
    by_name: dict[str, dict[str, DatasetInfo]] = {}
    for shard, infos in shards.items():
        for info in infos:
            by_name.setdefault(info.name, {})[shard] = info
    return [merge_dataset(by_name[name], lost) for name in sorted(by_name)]


def merge_totals(shards: Mapping[str, dict[str, FieldStatistics]]) -> dict[str, FieldStatistics]:
    moments = [{n: Moments.of(known) for n, known in fields.items()} for fields in shards.values()]
    return {
        name: functools.reduce(Moments.merged, parts).statistics()
        for name, parts in _by_field(moments, lambda part: part).items()
    }


def merge_summaries(shards: list[dict[str, Summary]], keep: int) -> dict[str, FieldStatistics]:
    return {
        name: functools.reduce(lambda a, b: a.merged(b, keep), parts).statistics()
        for name, parts in _by_field(shards, lambda part: part.moments).items()
    }


def _by_field(shards: list[dict[str, T]], moments: Callable[[T], Moments]) -> dict[str, list[T]]:
    names = dict.fromkeys(name for fields in shards for name in fields)
    found = {name: [fields[name] for fields in shards if name in fields] for name in names}
    for name, parts in found.items():
        if len({moments(part).values.shape for part in parts}) > 1:
            raise SchemaError(f"field {brief(name)} has different shapes on different shards")
    return found


def merge_snapshot(parts: Sequence[SnapshotInfo]) -> SnapshotInfo:
    steps, episodes = sum(part.steps for part in parts), sum(part.episodes for part in parts)
    return dataclasses.replace(parts[0], steps=steps, episodes=episodes)


def merge_snapshots(shards: Mapping[str, list[SnapshotInfo]]) -> list[SnapshotInfo]:
    """A snapshot that some shard lacks was never finished, and is left out."""
    by_name: dict[str, list[SnapshotInfo]] = {}
    for snapshot in itertools.chain.from_iterable(shards.values()):
        by_name.setdefault(snapshot.name, []).append(snapshot)
    return [merge_snapshot(parts) for parts in by_name.values() if len(parts) == len(shards)]
