"""A dataset's settings, and what a store says about datasets, episodes, fields and snapshots.

Each record comes with its JSON form, and with the way to merge the answers of several shards.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypedDict

import numpy as np

from replaysvc_core.arrays import Array, array_to_json, json_number
from replaysvc_core.checks import brief
from replaysvc_core.errors import SchemaError
from replaysvc_core.fields import Field, field_to_json, parse_field
from replaysvc_core.messages import Json
from replaysvc_core.tags import Tags
from replaysvc_core.update import NO_STEP

DEFAULT_MAX_STEPS = 1_000_000
# The file and the problem in the damage report of a store that has lost a whole dataset.
LOST_FILE = "every file"
LOST_PROBLEM = "the store came back without this dataset, so the rows that it had are lost"
BUDGETS: tuple[Literal["max_steps"], Literal["max_bytes"]] = ("max_steps", "max_bytes")
LIMITER_SETTINGS = ("ratio", "tolerance", "min_steps")
_LIMITER_COUNTS = ("lead", "sampled_rows", "written_steps")
_SUMMED = (
    *("steps", "rows", "episodes", "running_episodes", "total_steps", "total_episodes"),
    *("stored_bytes", "raw_bytes", "skipped_updates"),
)


class Sharing(TypedDict):
    """What each shard notes once all have a dataset: how many they are, and the whole budgets."""

    count: int
    max_steps: int
    max_bytes: int


class Lifetime(TypedDict):
    """Counts for a copy to start from, so that it goes on from those of its source."""

    total_steps: int
    total_episodes: int


class LimiterPart(TypedDict):
    """One shard's part of a limiter. The settings are the whole dataset's, the counts its own."""

    ratio: float
    tolerance: int
    min_steps: int
    shards: int
    lead: float
    sampled_rows: int
    written_steps: int
    # Whether the shards are known to have had `min_steps`, and the steps that await that.
    started: bool
    early_steps: int
    total_steps: int
    # Whether a learner has lately lacked data.
    starved: bool


class LimiterCall(TypedDict, total=False):
    """What a client asks of one shard's part of a limiter."""

    # Start it unless it has started. So many of its early steps earn nothing.
    start: int
    starved: bool
    # Take these rows off its lead, if it has any credit.
    charge: int


class DatasetSettings(TypedDict, total=False):
    """The settings to change, as `Client.dataset` describes them. The others stay as they are."""

    max_steps: int
    max_bytes: int
    idle_timeout: float
    erase: str
    precision: int
    fields: dict[str, Json]
    limiter: dict[str, float] | Literal[False]
    shrink: bool
    about: Json
    # The least that its lifetime counts are to be.
    lifetime: Lifetime
    sharing: Sharing
    # If this creates the dataset, it stands in for one that the store has lost.
    lost: bool


@dataclasses.dataclass(frozen=True)
class DatasetInfo:
    """A dataset's size and settings.

    Attributes:
        name: The dataset's name.
        steps: The steps held now. An episode of N rows has N - 1 steps.
        rows: The rows held now.
        episodes: The episodes held now, running ones included.
        running_episodes: Those of them that have not ended.
        total_steps: All steps ever written, erased or not.
        total_episodes: All episodes ever begun.
        max_steps: The step budget. 0 means no limit.
        max_bytes: The budget for `stored_bytes`. 0 means no limit.
        stored_bytes: The size of the held rows, compressed.
        raw_bytes: Their size uncompressed.
        idle_timeout: The seconds of silence after which a running episode is ended.
        precision: 16 or 32 if inferred fields are narrowed to that many bits.
        fields: Each field's type, by name.
        limiter: The limiter's settings and counts, if there is one.
        damage: A report for each damaged file that has been found and not yet repaired.
        skipped_updates: How many steps were erased before their update came.
        lost_shards: The shards that did not answer, whose data the figures lack.
        erase: What the budget takes at a time: "episodes" or "rows".
        about: What its user has said of it, such as the frame rate or the joints' names.
        created: When it was made, in seconds since 1970. None if the first release made it.
    """

    name: str
    steps: int
    rows: int
    episodes: int
    running_episodes: int
    total_steps: int
    total_episodes: int
    max_steps: int
    max_bytes: int
    stored_bytes: int
    raw_bytes: int
    idle_timeout: float
    precision: int | None
    fields: dict[str, Field]
    limiter: dict[str, Any] | None
    damage: list[dict[str, Any]]
    skipped_updates: int
    lost_shards: list[str]
    erase: str = "episodes"
    about: dict[str, Any] = dataclasses.field(default_factory=dict)
    created: float | None = None


def dataset_to_json(info: DatasetInfo) -> Json:
    data = vars(info) | {"fields": {name: field_to_json(f) for name, f in info.fields.items()}}
    # Only a client knows of shards.
    del data["lost_shards"]
    return data


def dataset_from_json(data: Json) -> DatasetInfo:
    fields = {name: parse_field(name, spec) for name, spec in data["fields"].items()}
    return DatasetInfo(**_known(DatasetInfo, data | {"fields": fields, "lost_shards": []}))


def merge_dataset(shards: Mapping[str, DatasetInfo], lost: list[str]) -> DatasetInfo:
    """One dataset's info from that of each shard, which is given by the shard's address."""
    parts = list(shards.values())
    # A shard that has had no rows yet knows only the declared fields.
    base = max(parts, key=lambda info: info.total_steps > 0)
    sums: Json = {key: sum(getattr(info, key) for info in parts) for key in (*_SUMMED, *BUDGETS)}
    for key in BUDGETS:
        sums[key] *= all(getattr(info, key) for info in parts)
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


@dataclasses.dataclass(frozen=True)
class EpisodeInfo:
    """An episode's summary.

    Attributes:
        id: The name that its writer gave it.
        rows: The rows held, which are numbers `first_row` to `first_row + rows - 1`.
        steps: One less than `rows`.
        first_row: Above 0 once the budget has erased the episode's beginning.
        score: The sum of its rewards, those of erased rows included.
        running: Whether it still takes rows.
        tags: A list of strings, or a dict.
        logs: The sum of each scalar log field.
        started: When its first row arrived, in seconds since 1970.
        updated: When its last row arrived.
        step_id: The id of its first held row. Those of the others follow it.
        follows: The id of the episode before it in its chain, if there is no gap between them.
    """

    id: str
    rows: int
    steps: int
    first_row: int
    score: float
    running: bool
    tags: Tags
    logs: dict[str, float]
    started: float
    updated: float
    step_id: int = NO_STEP
    follows: str | None = None


def episode_to_json(episode: EpisodeInfo) -> Json:
    logs = {name: json_number(total) for name, total in episode.logs.items()}
    return vars(episode) | {"score": json_number(episode.score), "logs": logs}


def episode_from_json(data: Json) -> EpisodeInfo:
    # float() also reads the strings that stand for non-finite numbers in JSON.
    logs = {name: float(total) for name, total in data["logs"].items()}
    return EpisodeInfo(**_known(EpisodeInfo, data | {"score": float(data["score"]), "logs": logs}))


@dataclasses.dataclass(frozen=True)
class EpisodeQuery:
    """Which episodes to list, and in what order. A filter that is None lets all pass."""

    limit: int = 100
    cursor: str | None = None
    sort: str = "time"
    order: str = "asc"
    min_score: float | None = None
    max_score: float | None = None
    min_length: int | None = None
    max_length: int | None = None
    since: float | None = None
    until: float | None = None
    tag: list[str] | None = None
    running: bool | None = None


class EpisodePage(NamedTuple):
    """Some episodes, and the query's `cursor` for those after them; None on the last page."""

    episodes: list[EpisodeInfo]
    next: str | None

    def to_json(self) -> Json:
        return {"episodes": list(map(episode_to_json, self.episodes)), "next": self.next}

    @classmethod
    def from_json(cls, data: Json) -> EpisodePage:
        return cls(list(map(episode_from_json, data["episodes"])), data["next"])


@dataclasses.dataclass(frozen=True)
class FieldStatistics:
    """One field's statistics over `count` rows. Each array is float64, in the field's shape."""

    count: int
    mean: Array
    std: Array
    min: Array
    max: Array


class Moments(NamedTuple):
    """A field's statistics in a form that merges exactly, whether across writes or shards."""

    rows: int
    # Stacked: the mean, the sum of squared differences from it, the minimum and the maximum.
    values: Array

    @classmethod
    def of(cls, known: FieldStatistics) -> Moments:
        squares = known.std**2 * known.count
        return cls(known.count, np.stack([known.mean, squares, known.min, known.max]))

    def merged(self, other: Moments) -> Moments:
        if not (self.rows and other.rows):
            return self if self.rows else other
        rows, (a, b) = self.rows + other.rows, (self.values, other.values)
        step = b[0] - a[0]
        mean = a[0] + step * (other.rows / rows)
        squares = a[1] + b[1] + step**2 * (self.rows * other.rows / rows)
        return Moments(
            rows, np.stack([mean, squares, np.minimum(a[2], b[2]), np.maximum(a[3], b[3])])
        )

    def statistics(self) -> FieldStatistics:
        mean, squares, low, high = self.values
        return FieldStatistics(
            self.rows, *map(np.array, (mean, np.sqrt(squares / self.rows), low, high))
        )


def statistics_to_json(fields: Mapping[str, FieldStatistics]) -> Json:
    return {
        "fields": {
            name: {key: array_to_json(np.asarray(value)) for key, value in vars(own).items()}
            for name, own in fields.items()
        }
    }


def statistics_from_json(data: Json) -> dict[str, FieldStatistics]:
    keys = ("mean", "std", "min", "max")
    return {
        name: FieldStatistics(own["count"], *(np.array(own[key], np.float64) for key in keys))
        for name, own in data["fields"].items()
    }


def merge_statistics(
    shards: Mapping[str, dict[str, FieldStatistics]], lost: list[str]
) -> dict[str, FieldStatistics]:
    merged = {}
    for name in dict.fromkeys(name for fields in shards.values() for name in fields):
        parts = [Moments.of(fields[name]) for fields in shards.values() if name in fields]
        if len({part.values.shape for part in parts}) > 1:
            raise SchemaError(f"field {brief(name)} has different shapes on different shards")
        merged[name] = functools.reduce(Moments.merged, parts).statistics()
    return merged


@dataclasses.dataclass(frozen=True)
class SnapshotInfo:
    """A snapshot's name, when it was made in seconds since 1970, and its size."""

    name: str
    created: float
    steps: int
    episodes: int


def snapshot_from_json(data: Json) -> SnapshotInfo:
    return SnapshotInfo(**_known(SnapshotInfo, data))


def merge_snapshot(parts: Sequence[SnapshotInfo]) -> SnapshotInfo:
    steps, episodes = sum(part.steps for part in parts), sum(part.episodes for part in parts)
    return dataclasses.replace(parts[0], steps=steps, episodes=episodes)


def merge_snapshots(
    shards: Mapping[str, list[SnapshotInfo]], lost: list[str]
) -> list[SnapshotInfo]:
    """A snapshot that some shard lacks was never finished, and is left out."""
    by_name: dict[str, list[SnapshotInfo]] = {}
    for snapshot in itertools.chain.from_iterable(shards.values()):
        by_name.setdefault(snapshot.name, []).append(snapshot)
    return [merge_snapshot(parts) for parts in by_name.values() if len(parts) == len(shards)]


def _known(record: type[Any], data: Json) -> Json:
    """The record's own keys. A server of another release may say more, or less."""
    return {f.name: data[f.name] for f in dataclasses.fields(record) if f.name in data}
