"""The bodies, queries and replies of the routes, with their examples."""

import functools
import inspect
import operator
import re
import types
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, create_model

from replaysvc_client import Dataset
from replaysvc_core.codecs import DEFAULT_CODEC
from replaysvc_core.options import DEFAULTS, SampleKeywords


def _no_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number, not a boolean")
    return value


Count = Annotated[int, Field(ge=0, le=2**62), BeforeValidator(_no_boolean)]
Positive = Annotated[int, Field(ge=1, le=2**62), BeforeValidator(_no_boolean)]
Seconds = Annotated[float, Field(ge=0, le=1e9), BeforeValidator(_no_boolean)]
Real = Annotated[float, BeforeValidator(_no_boolean)]
StepId = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(_no_boolean)]

Seed = Annotated[int, Field(ge=0, lt=2**64), BeforeValidator(_no_boolean)]
RowNumber = Annotated[int, Field(ge=-(2**62), le=2**62)]
Number = float | Literal["NaN", "Infinity", "-Infinity"]
Format = Literal["safetensors", "json", "npz"]


def example(example: dict[str, Any]) -> ConfigDict:
    return ConfigDict(extra="forbid", json_schema_extra={"examples": [example]})


class Strict(BaseModel):
    """The base of models that take only the keys that they name.

    A misspelt key is refused, since ignoring it would change the meaning silently.
    """

    model_config = ConfigDict(extra="forbid")


class FieldSpec(Strict):
    """The type of one field in one row."""

    dtype: str | None = Field(None, description='such as "float32" or "str"; JPEG needs none')
    shape: list[Positive] = []
    role: Literal["observation", "action", "extra", "log"] | None = None
    optional: bool = False
    classes: Positive | list[Positive] | None = None
    mutable: bool = False
    codec: str = DEFAULT_CODEC
    durable: bool = True
    quality: Positive | None = None


_IMAGE = {"image": {"dtype": "uint8", "shape": [64, 64, 3]}}


class LimiterSettings(Strict):
    """The replay ratio to keep: how many rows are sampled for each step written."""

    ratio: float | None = Field(None, description="rows sampled for each step written")
    tolerance: Count | None = Field(None, description="rows by which either side may be ahead")
    min_steps: Count | None = Field(None, description="steps before sampling and counting begin")
    shards: Positive | None = Field(None, description="makes it one of so many shards' parts")


class LimiterState(BaseModel):
    """A limiter's settings, and its counts so far."""

    ratio: float
    tolerance: int
    min_steps: int
    lead: float = Field(description="rows that learners are owed; negative when they are ahead")
    sampled_rows: int
    written_steps: int
    shards: int | None = Field(None, description="only in a shard's part, as are the next two")
    started: bool | None = None
    early_steps: int | None = Field(None, description="steps that await the start")


class LimiterCall(BaseModel):
    """What a client asks of one shard's part of a limiter. With nothing, it only reads."""

    model_config = example({"starved": False})
    start: Count | None = Field(None, description="start it; so many early steps earn nothing")
    starved: bool | None = Field(None, description="whether a learner lacks data")
    charge: Positive | None = Field(None, description="rows to pay for, if it has any credit")


class LimiterPart(LimiterState):
    """One shard's part of a limiter."""

    total_steps: int
    starved: bool


class LimiterReply(BaseModel):
    """Null unless the dataset has a shard's part of a limiter."""

    model_config = example({"part": None})
    part: LimiterPart | None


class Sharing(Strict):
    """What a client notes on each shard once all have the dataset, to restore one that loses it."""

    count: Count
    max_steps: Count
    max_bytes: Count


class SharingReply(BaseModel):
    """Null unless the dataset is known to be on all of some shards."""

    model_config = example({"sharing": {"count": 2, "max_steps": 2000, "max_bytes": 0}})
    sharing: Sharing | None


class Lifetime(Strict):
    """The least that a dataset's lifetime counts are to be. A copy takes them from its source."""

    total_steps: Count
    total_episodes: Count


class NewTags(BaseModel):
    """An episode's tags, which replace all that it had."""

    model_config = example({"tags": {"task": "stack", "success": True}})
    tags: list[str] | dict[str, Any]


class PartQuery(Strict):
    """Where a part belongs."""

    offset: int = Field(ge=0, le=2**62, description="of the part's first byte in the body")
    size: int = Field(ge=1, le=2**62, description="of the whole body")


class Received(BaseModel):
    """How many of a body's bytes have come."""

    model_config = example({"received": 524288})
    received: int


class Settings(BaseModel):
    """A dataset's settings. Those left out stay as they are."""

    model_config = example({"max_steps": 1000, "fields": _IMAGE})
    max_steps: Count | None = Field(None, description="0 means no limit; the default is 1,000,000")
    max_bytes: Count | None = Field(None, description="0, the default, means no limit")
    idle_timeout: Seconds | None = Field(None, description="seconds; 0 means never")
    erase: Literal["episodes", "rows"] | None = Field(None, description="what the budget takes")
    precision: Literal[16, 32] | None = None
    fields: dict[str, FieldSpec] | None = None
    limiter: LimiterSettings | Literal[False] | None = Field(None, description="false turns it off")
    shrink: bool = Field(False, description="allow a budget below the current size")
    about: dict[str, Any] | None = Field(None, description="any JSON; it replaces the last")
    lifetime: Lifetime | None = None
    sharing: Sharing | None = None
    lost: bool = Field(False, description="if this creates the dataset, report its rows as lost")


class Rows(BaseModel):
    """Rows of one episode, each an object of field values."""

    model_config = example(
        {"rows": [{"obs": [0.0, 0.1]}, {"obs": [0.2, 0.3], "action": 1, "reward": 0.5}]}
    )
    rows: list[dict[str, Any]]


_TRANSITION = {"obs": [0.0, 0.1], "action": 1, "reward": 0.5, "next_obs": [0.2, 0.3]}


class Transitions(BaseModel):
    """Transitions of one episode, which are stored as rows."""

    model_config = example(
        {"transitions": [_TRANSITION | {"terminated": True, "truncated": False}]}
    )
    transitions: list[dict[str, Any]] = Field(
        description="each with obs, action, reward and next_obs, and maybe terminated and truncated"
    )


class _Sample(BaseModel):
    """A request for one batch. `_with_options` adds the options that Python's `sample` has."""

    model_config = example({"batch_size": 16, "length": 64, "seed": 0, "timeout": 0})
    batch_size: Positive
    length: Positive
    index: Count = 0
    timeout: Seconds | None = Field(None, description="seconds to wait for data; null is for ever")


class Cursor(BaseModel):
    """Where an online stream stands."""

    model_config = example({"serial": 12, "steps": [47244640320]})
    serial: Count = Field(description="episodes from this serial on are fresh")
    steps: list[StepId] = Field(description="the first fresh step of each older episode with any")


class _Batches(_Sample):
    """A request for consecutive batches, with large fields as chunks and plans."""

    only: list[Count] | None = Field(None, description="the sequences to give, as one batch")
    online: Cursor | None = None
    ordered: tuple[StepId, Count] | None = Field(
        None, description="for a pass: the step id to go on from, and the serial to stop before"
    )
    at: list[Annotated[int, Field(ge=-1, lt=2**63), BeforeValidator(_no_boolean)]] | None = Field(
        None, description="for a read: the step id at which each sequence starts"
    )
    goal: tuple[list[Real], Real | None] | None = Field(
        None, description="for transitions: the weights of the goals' laws, and their discount"
    )
    count: Positive = Field(
        1, description="batches wanted, from `index` on; the reply may hold fewer"
    )
    chunks: bool | Literal["unsealed"] = Field(
        True,
        description="whether to send the chunks that the plans name, or only those with no file",
    )


def _as_json(hint: Any) -> Any:
    """A Python caller's type as the stricter one that JSON must have."""
    origin, parts = get_origin(hint), get_args(hint)
    if origin in (Union, types.UnionType):
        return functools.reduce(operator.or_, map(_as_json, parts))
    if container := {Iterable: list, Mapping: dict}.get(origin):
        return types.GenericAlias(container, tuple(map(_as_json, parts)))
    return {int: Count, float: Real}.get(hint, hint)


def _with_options(name: str, base: type[BaseModel]) -> type[BaseModel]:
    """A model with each sample option's type, default and description from the client."""
    described = re.findall(
        r"^ {4}(\w+): (.*(?:\n {8}.*)*)", inspect.getdoc(Dataset.sample) or "", re.M
    )
    texts = {key: " ".join(text.split()) for key, text in described}
    offset = Annotated[RowNumber, BeforeValidator(_no_boolean)]
    special = {"seed": Seed | None, "offsets": dict[str, list[offset]] | None}
    fields: dict[str, Any] = {
        key: (
            special.get(key) or _as_json(hint),
            Field(DEFAULTS[key], description=texts.get(key)),
        )
        for key, hint in get_type_hints(SampleKeywords).items()
    }
    return create_model(name, __base__=base, **fields)


Sample = _with_options("Sample", _Sample)
Batches = _with_options("Batches", _Batches)


class Chunks(BaseModel):
    """A request for chunks by their keys, for each field."""

    model_config = example({"epoch": "5f0c2a9e41d7b368", "keys": {"image": [4194304, 4194305]}})
    epoch: str = Field(description="from the reply whose plans named the keys")
    keys: dict[str, list[Annotated[int, Field(ge=0, lt=2**63)]]]


class FilesWanted(BaseModel):
    """A request for the files of some segments, for each field."""

    model_config = example(
        {"epoch": "5f0c2a9e41d7b368", "machine": "9a41", "segments": {"image": [1]}}
    )
    epoch: str = Field(max_length=64, description="from the reply whose plans named the segments")
    machine: str = Field(description="shows that the reader is on the server's machine")
    segments: dict[str, list[int]]


class FilesFound(BaseModel):
    """By field and segment: the file's `path`, its chunks' `bounds`, and their `checksums`."""

    files: dict[str, dict[str, dict[str, Any]]]


class PostQuery(Strict):
    """The options of a post to an episode."""

    offset: int | None = Field(None, ge=0, le=2**62, description="makes the request safe to repeat")
    tag: list[str] | None = None
    follows: str | None = Field(None, description="the ended episode before it in its chain")


class RowsQuery(PostQuery):
    """The options of a post of rows. With `end`, they are the episode's last."""

    end: bool = False


class FormatQuery(Strict):
    """The encoding of a reply's arrays."""

    format: Format = "safetensors"


class ReadQuery(FormatQuery):
    """Which rows and fields of an episode to read."""

    start: RowNumber | None = None
    stop: RowNumber | None = None
    fields: list[str] | None = Field(None, description="repeated, or separated by commas")


class EpisodesQuery(Strict):
    """Which episodes to list, and in what order."""

    limit: int = Field(100, ge=1, le=10_000)
    cursor: str | None = None
    sort: Literal["time", "score", "length"] = "time"
    order: Literal["asc", "desc"] = "asc"
    min_score: float | None = None
    max_score: float | None = None
    min_length: RowNumber | None = Field(None, description="in rows")
    max_length: RowNumber | None = None
    since: float | None = Field(None, description="the earliest start, in seconds since 1970")
    until: float | None = None
    tag: list[str] | None = Field(None, description="a tag, or key=value; all must match")
    running: bool | None = None


class Health(BaseModel):
    """Says that the server is answering."""

    model_config = example({"status": "ok"})
    status: str


class Damage(BaseModel):
    """A damaged file, and some of the episodes that it cost."""

    file: str
    problem: str
    episodes: list[str]


_INFO: dict[str, Any] = {
    "name": "train",
    "steps": 145,
    "rows": 146,
    "episodes": 1,
    "running_episodes": 0,
    "total_steps": 145,
    "total_episodes": 1,
    "max_steps": 1000,
    "max_bytes": 0,
    "stored_bytes": 297_000,
    "raw_bytes": 1_794_194,
    "idle_timeout": 600.0,
    "erase": "episodes",
    "precision": 32,
    "fields": _IMAGE,
    "damage": [],
    "skipped_updates": 0,
    "about": {"fps": 30},
    "created": 1.8e9,
}


class DatasetInfo(BaseModel):
    """A dataset's size, settings and fields."""

    model_config = example(_INFO)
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
    erase: Literal["episodes", "rows"]
    precision: int | None
    fields: dict[str, FieldSpec]
    limiter: LimiterState | None = None
    damage: list[Damage]
    skipped_updates: int = Field(description="steps that were erased before their update came")
    about: dict[str, Any]
    created: float | None = Field(description="in seconds since 1970; null if that is not known")


class Datasets(BaseModel):
    """Every dataset of the store."""

    model_config = example({"datasets": [_INFO]})
    datasets: list[DatasetInfo]


class SchemaState(BaseModel):
    """A dataset's fields, with what a writer needs to check rows as the store would."""

    model_config = example(
        {"fields": _IMAGE, "precision": 32, "provisional": True, "declared": ["image"], "blank": []}
    )
    fields: dict[str, FieldSpec]
    precision: int | None
    provisional: bool
    declared: list[str]
    blank: list[str]


_SUMMARY: dict[str, Any] = {
    "id": "run-1",
    "rows": 146,
    "steps": 145,
    "first_row": 0,
    "score": 2.1,
    "running": False,
    "tags": ["demo"],
    "logs": {"log_wood": 3.0},
    "started": 1.8e9,
    "updated": 1.8e9,
    "step_id": 4294967296,
    "follows": "run-0",
}


class Summary(BaseModel):
    """An episode's size, score and tags."""

    model_config = example(_SUMMARY)
    id: str
    rows: int
    steps: int
    first_row: int
    score: Number
    running: bool
    tags: list[str] | dict[str, Any]
    logs: dict[str, Number]
    started: float
    updated: float
    step_id: int = Field(description="of its first held row")
    follows: str | None = Field(description="the episode before it in its chain")


class Episodes(BaseModel):
    """A page of episodes, and the cursor of the next page."""

    model_config = example({"episodes": [_SUMMARY], "next": "time_asc_0.0_0"})
    episodes: list[Summary]
    next: str | None


class Posted(BaseModel):
    """An episode after a post to it."""

    model_config = example(
        {"id": "run-1", "rows": 2, "stored": 2, "running": True, "erased": False}
    )
    id: str
    rows: int = Field(description="the episode's row count, which is the next offset of /rows")
    stored: int = Field(description="rows that were new")
    running: bool
    erased: bool = Field(description="whether this repeats an episode that has been erased")
    lead: float | None = Field(None, description="the limiter's lead, if there is one")


class Appended(BaseModel):
    """What an upload did, and what a writer needs to pace itself."""

    model_config = example(
        {"stored": 256, "erased": [], "idle_timeout": 600.0, "running_episodes": 4}
    )
    stored: int
    erased: list[str]
    idle_timeout: float
    running_episodes: int
    lead: float | None = None
    room: int | None = Field(None, description="steps that paced writers may add between them")


class WeightsQuery(Strict):
    """Asks only for weights past a version."""

    newer_than: int = Field(0, ge=0, le=2**62)


class Version(BaseModel):
    """The number of the weights just stored."""

    model_config = example({"version": 12})
    version: int


class Deleted(BaseModel):
    """Names what was deleted."""

    model_config = example({"deleted": "run-1"})
    deleted: str


class Problem(BaseModel):
    """An error's code, and its message for people."""

    model_config = ConfigDict(extra="allow")
    code: str
    message: str


class Error(BaseModel):
    """The body of every refusal."""

    model_config = example({"error": {"code": "not_found", "message": "there is no dataset 'x'"}})
    error: Problem


Key = Annotated[
    str | None,
    Field(max_length=64, description="any random text; it makes the request safe to repeat"),
]


class Update(BaseModel):
    """New priorities or values of mutable fields, one for each step id."""

    model_config = example({"step_id": [0, 1], "priority": [0.5, 2.0]})
    step_id: Any = Field(description="from sample/step_id, in any shape; -1 is passed over")
    priority: Any = Field(None, description="one number, or one for each id")
    fields: dict[str, Any] | None = Field(None, description="mutable fields' values for each id")


class Updated(BaseModel):
    """How many steps were changed, and how many were passed over because they are erased."""

    model_config = example({"updated": 1000, "skipped": 24})
    updated: int
    skipped: int = Field(description="steps that have been erased")


class FieldStatistics(BaseModel):
    """One field's statistics, element by element."""

    count: int
    mean: Any
    std: Any
    min: Any
    max: Any


class Statistics(BaseModel):
    """The statistics of each numeric vector field."""

    model_config = example(
        {"fields": {"reward": {"count": 4, "mean": 0.5, "std": 0.5, "min": 0.0, "max": 1.0}}}
    )
    fields: dict[str, FieldStatistics]


class NewSnapshot(BaseModel):
    """A request for a snapshot."""

    model_config = example({"key": "8c1f0a7d"})
    key: Key = None


class Fork(BaseModel):
    """A request for a new dataset that starts as this one."""

    model_config = example({"to": "resumed", "key": "8c1f0a7d"})
    to: str = Field(description="the new dataset's name")
    key: Key = None


_SNAPSHOT = {"name": "step-1000", "created": 1.8e9, "steps": 1000, "episodes": 7}


class Snapshot(BaseModel):
    """A snapshot's name, time and size."""

    model_config = example(_SNAPSHOT)
    name: str
    created: float
    steps: int
    episodes: int


class Snapshots(BaseModel):
    """A dataset's snapshots, oldest first."""

    model_config = example({"snapshots": [_SNAPSHOT]})
    snapshots: list[Snapshot]
