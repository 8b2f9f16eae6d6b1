"""What several shards say of one dataset, as one answer."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._checks import brief
from .._records import field_statistics
from ..errors import SchemaError

Json = dict[str, Any]
_SUMMED = (
    *("steps", "rows", "episodes", "running_episodes", "total_steps", "total_episodes"),
    *("stored_bytes", "raw_bytes", "skipped_updates"),
)
BUDGETS = ("max_steps", "max_bytes")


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
