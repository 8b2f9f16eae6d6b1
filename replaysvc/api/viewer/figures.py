"""A dataset's scores, lengths, problems and draws, at a size that does not grow with it."""

from typing import Any

import numpy as np

from replaysvc.api.viewer.episodes import SEARCH_SECONDS
from replaysvc.api.viewer.source import Source
from replaysvc_core.arrays import Array
from replaysvc_core.info import EpisodeFilters
from replaysvc_core.messages import Json
from replaysvc_core.problems import PROBLEM_KINDS
from replaysvc_core.ranges import distinct
from replaysvc_core.requests import FindProblems, GetEpisode, MatchEpisodes
from replaysvc_core.update import ROW_BITS
from replaysvc_core.wire import to_json

_SCORE_GROUPS = 120
_LENGTH_BINS = 30
_DRAW_BINS = 20
_PROBLEMS_LISTED = 12


def profile(source: Source) -> Json:
    """The scores and lengths of the ended episodes."""
    ended = source.send(MatchEpisodes(EpisodeFilters(running=False)))
    scored = ended.take(np.isfinite(ended.score))
    return {
        "scores": _score_groups(scored.score, scored.started),
        "not_finite": len(ended.rows) - len(scored.rows),
        "lengths": _length_bins(ended.rows - 1),
    }


def problems(source: Source, episode: str | None) -> Json:
    """How many episodes have each kind of problem, and the findings of this one or the latest."""
    found = source.send(FindProblems(SEARCH_SECONDS))
    serials = found.steps >> ROW_BITS
    steps = distinct(serials)[-_PROBLEMS_LISTED:] << ROW_BITS
    if episode is not None:
        steps = np.array([source.send(GetEpisode(episode)).step_id])
    return {
        "kinds": {
            kind: len(distinct(serials[found.kinds == at])) for at, kind in enumerate(PROBLEM_KINDS)
        },
        "episodes": len(distinct(serials)),
        "problems": to_json(source.send(FindProblems(0, steps)).described if len(serials) else []),
        "rows": found.rows,
        "unread_rows": found.unread_rows,
    }


def draws(source: Source) -> Json:
    """Histograms of the ages and priorities of the rows held, and of those drawn lately."""
    with source.part.catalog.lock:
        found = source.part.reader.draws.compared()
    if found is None or not len(found["ages"][1]):
        return {}
    histograms = {key: _histograms(*found[key]) for key in ("ages", "priorities")}
    return found | histograms | {"sequences": len(found["ages"][1])}


def _histograms(held: Array, drawn: Array) -> Json:
    """The bins are even in the logarithm if the values span over a hundredfold, with no zero."""
    low, high = float(min(held.min(), drawn.min())), float(max(held.max(), drawn.max()))
    spaced = np.geomspace if 0 < 100 * low < high else np.linspace
    edges = spaced(low, high, _DRAW_BINS + 1) if low < high else np.array([low, high])
    return {"edges": edges.tolist()} | {
        name: {
            "shares": (np.histogram(values.astype(float), edges)[0] / len(values)).tolist(),
            "median": float(np.median(values.astype(float))),
        }
        for name, values in (("held", held), ("drawn", drawn))
    }


def _score_groups(scores: Array, started: Array) -> list[dict[str, Any]]:
    count = min(len(scores), _SCORE_GROUPS)
    if not count:
        return []
    return [
        {
            "episodes": len(group),
            "started": times.item(0),
            "low": float(group.min()),
            # Dividing first keeps a sum of huge scores finite.
            "mean": float(np.clip((group / len(group)).sum(), group.min(), group.max())),
            "high": float(group.max()),
        }
        for group, times in zip(
            np.array_split(scores, count), np.array_split(started, count), strict=True
        )
    ]


def _length_bins(steps: Array) -> list[dict[str, int]]:
    if not len(steps):
        return []
    low, high = int(steps.min()), int(steps.max())
    widths = (factor * 10**power for power in range(19) for factor in (1, 2, 5))
    width = next(width for width in widths if high // width - low // width < _LENGTH_BINS)
    counts = np.bincount(steps // width - low // width).tolist()
    return [
        {"low": place * width, "high": (place + 1) * width - 1, "episodes": count}
        for place, count in enumerate(counts, low // width)
    ]
