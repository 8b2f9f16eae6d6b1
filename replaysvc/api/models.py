"""The queries, bodies and replies that only the public routes have, and examples of them all.

The other types are those of the Python client.
"""

import dataclasses
import functools
import inspect
import operator
import re
import types
from collections.abc import Iterable, Mapping
from typing import (
    Annotated,
    Any,
    Literal,
    Required,
    TypedDict,
    Union,
    cast,
    get_args,
    get_origin,
    get_type_hints,
)

from msgspec import Meta, Struct

from replaysvc_client import Dataset
from replaysvc_core.info import (
    DatasetInfo,
    DatasetSettings,
    EpisodeFilters,
    EpisodeInfo,
    EpisodePage,
    SnapshotInfo,
)
from replaysvc_core.messages import Json
from replaysvc_core.options import SampleKeywords, sample_options
from replaysvc_core.requests import DrawBatches
from replaysvc_core.statistics import FieldStatistics
from replaysvc_core.tags import Tags
from replaysvc_core.update import UpdateReply
from replaysvc_core.wire import Count, Positive, RowNumber, Seconds

Key = Annotated[str, Meta(max_length=64, description="random text; it makes a repeat safe")]


class PostQuery(Struct):
    """The options of a post to an episode."""

    offset: Annotated[Count, Meta(description="makes the request safe to repeat")] | None = None
    tag: list[str] | None = None
    follows: Annotated[str, Meta(description="the episode before it in its chain")] | None = None


class RowsQuery(PostQuery):
    """The options of a post of rows. With `end`, they are the episode's last."""

    end: bool = False


class FormatQuery(Struct):
    """The encoding of a reply's arrays."""

    format: Literal["safetensors", "json", "npz"] = "safetensors"


class ReadQuery(FormatQuery):
    """Which rows and fields of an episode to read."""

    start: RowNumber | None = None
    stop: RowNumber | None = None
    fields: Annotated[list[str], Meta(description="repeated, or joined by commas")] | None = None


@dataclasses.dataclass(frozen=True)
class StatisticsQuery(EpisodeFilters):
    """Which episodes' rows to count; or with `lifetime`, all rows ever written."""

    lifetime: bool = False


class WeightsQuery(Struct):
    """Asks only for weights past a version."""

    newer_than: Count = 0


class PartQuery(Struct):
    """Where a part belongs."""

    offset: Annotated[Count, Meta(description="of the part's first byte in the body")]
    size: Annotated[Positive, Meta(description="of the whole body")]


class Rows(Struct):
    """Rows of one episode, each an object of field values."""

    rows: list[Json]


class Transitions(Struct):
    """Each has obs, action, reward and next_obs, and maybe terminated and truncated."""

    transitions: list[Json]


class NewTags(Struct):
    """Tags for an episode."""

    tags: Tags


class Update(Struct):
    """New priorities or values of mutable fields, one for each step id."""

    step_id: Annotated[Any, Meta(description="from sample/step_id; -1 is passed over")]
    priority: Annotated[Any, Meta(description="one number, or one for each id")] = None
    fields: Json | None = None


class NewSnapshot(Struct):
    """A request for a snapshot."""

    key: Key | None = None


class Fork(Struct):
    """A request for a new dataset, called `to`, that starts as this one."""

    to: str
    key: Key | None = None


class Posted(TypedDict):
    """An episode after a post to it."""

    id: str
    rows: Annotated[int, Meta(description="its row count, which is the next offset of /rows")]
    stored: Annotated[int, Meta(description="rows that were new")]
    running: bool
    erased: Annotated[bool, Meta(description="whether this repeats an erased episode")]
    lead: Annotated[float | None, Meta(description="the limiter's lead, if there is one")]


class Datasets(TypedDict):
    """Every dataset of the store."""

    datasets: list[DatasetInfo]


class Statistics(TypedDict):
    """The statistics of each numeric vector field."""

    fields: dict[str, FieldStatistics]


class Snapshots(TypedDict):
    """A dataset's snapshots, oldest first."""

    snapshots: list[SnapshotInfo]


class Problem(TypedDict):
    """An error's code, and its message for people. Other keys give facts for programs."""

    code: str
    message: str


class Error(TypedDict):
    """The body of every refusal."""

    error: Problem


def _as_json(hint: Any) -> Any:
    """A Python caller's type as the narrower one that JSON has."""
    origin, parts = get_origin(hint), get_args(hint)
    if origin in (Union, types.UnionType):
        return functools.reduce(operator.or_, map(_as_json, parts))
    if container := {Iterable: list, Mapping: dict}.get(origin):
        return types.GenericAlias(container, tuple(map(_as_json, parts)))
    return hint


def _sample_body() -> Any:
    """The arguments of `Dataset.sample`, each with its type and its description there."""
    entries = re.findall(
        r"^ {4}(\w+): (.*(?:\n {8}.*)*)", inspect.getdoc(Dataset.sample) or "", re.M
    )
    texts = {key: " ".join(text.split()) for key, text in entries}
    hints = {key: _as_json(hint) for key, hint in get_type_hints(SampleKeywords).items()}
    hints |= {"batch_size": Positive, "length": Positive, "index": Count, "timeout": Seconds}
    described = {
        key: Annotated[hint, Meta(description=texts.get(key))] for key, hint in hints.items()
    }
    shape = {key: Required[described[key]] for key in ("batch_size", "length")}
    return cast(Any, TypedDict)("Sample", described | shape, total=False)


Sample: type[Json] = _sample_body()


def draw_request(sample: Json) -> DrawBatches:
    """From a `Sample`, whose timeout is left to the caller."""
    options = {key: value for key, value in sample.items() if key not in ("index", "timeout")}
    return DrawBatches(sample_options(**options), sample.get("index", 0))


_IMAGE = {"image": {"dtype": "uint8", "shape": [64, 64, 3], "role": "observation"}}
_INFO = {"name": "train", "steps": 145, "rows": 146, "episodes": 1, "fields": _IMAGE}
_SUMMARY = vars(EpisodeInfo("run-1", 146, 145, 0, 2.1, False, ["demo"], {}, 1.8e9, 1.8e9, 0))
_SNAPSHOT = vars(SnapshotInfo("step-1000", 1.8e9, 1000, 7))
_TRANSITION = {"obs": [0.0, 0.1], "action": 1, "reward": 0.5, "next_obs": [0.2, 0.3]}
EXAMPLES: dict[Any, Json] = {
    DatasetSettings: {"max_steps": 1000, "fields": _IMAGE},
    DatasetInfo: _INFO,
    Datasets: {"datasets": [_INFO]},
    EpisodeInfo: _SUMMARY,
    EpisodePage: {"episodes": [_SUMMARY], "next": "time_asc_0.0_0"},
    Rows: {"rows": [{"obs": [0.0, 0.1]}, {"obs": [0.2, 0.3], "action": 1, "reward": 0.5}]},
    Transitions: {"transitions": [_TRANSITION | {"terminated": True, "truncated": False}]},
    Posted: {"id": "run-1", "rows": 2, "stored": 2, "running": True, "erased": False, "lead": None},
    NewTags: {"tags": {"task": "stack", "success": True}},
    Sample: {"batch_size": 16, "length": 64, "seed": 0, "timeout": 0},
    Update: {"step_id": [0, 1], "priority": [0.5, 2.0]},
    UpdateReply: {"updated": 1000, "skipped": 24},
    Statistics: {"fields": {"reward": {"count": 4, "mean": 0.5, "std": 0.5, "min": 0, "max": 1}}},
    NewSnapshot: {"key": "8c1f0a7d"},
    SnapshotInfo: _SNAPSHOT,
    Snapshots: {"snapshots": [_SNAPSHOT]},
    Fork: {"to": "resumed", "key": "8c1f0a7d"},
    Error: {"error": {"code": "not_found", "message": "there is no dataset 'x'"}},
}
