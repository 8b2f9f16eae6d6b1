"""What a store says about datasets, episodes, fields and snapshots."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from replaysvc_client._core.arrays import Array
from replaysvc_client._core.checks import Tags
from replaysvc_client._core.schema import Field, parse_field


@dataclasses.dataclass(frozen=True)
class DatasetInfo:
    """A dataset's size and settings. Sizes count what is held now; totals count its lifetime."""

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


@dataclasses.dataclass(frozen=True)
class EpisodeInfo:
    """An episode's summary. It holds rows `first_row` to `first_row + rows - 1`."""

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


@dataclasses.dataclass(frozen=True)
class FieldStatistics:
    """Over `count` rows. Each array is float64, in the field's shape."""

    count: int
    mean: Array
    std: Array
    min: Array
    max: Array


@dataclasses.dataclass(frozen=True)
class SnapshotInfo:
    name: str
    created: float
    steps: int
    episodes: int


def field_statistics(data: dict[str, Any]) -> FieldStatistics:
    arrays = {key: np.array(data[key], np.float64) for key in ("mean", "std", "min", "max")}
    return FieldStatistics(data["count"], **arrays)


def snapshot_info(data: dict[str, Any]) -> SnapshotInfo:
    return SnapshotInfo(**_known(SnapshotInfo, data))


def dataset_info(data: dict[str, Any]) -> DatasetInfo:
    fields = {name: parse_field(name, spec) for name, spec in data["fields"].items()}
    return DatasetInfo(**_known(DatasetInfo, {"lost_shards": []} | data, fields=fields))


def episode_info(data: dict[str, Any]) -> EpisodeInfo:
    # float() also reads the strings that stand for non-finite numbers in JSON.
    logs = {name: float(total) for name, total in data["logs"].items()}
    return EpisodeInfo(**_known(EpisodeInfo, data, score=float(data["score"]), logs=logs))


def _known(record: type[Any], data: dict[str, Any], **parsed: Any) -> dict[str, Any]:
    """A newer server may say more than this client knows."""
    return {field.name: data[field.name] for field in dataclasses.fields(record)} | parsed
