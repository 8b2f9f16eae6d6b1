"""A dataset's settings, and what a store says about datasets, episodes, fields and snapshots."""

from __future__ import annotations

import dataclasses
from typing import Annotated, Any, Literal, TypedDict

import numpy as np
from msgspec import Meta

from replaysvc_core.arrays import Array
from replaysvc_core.checks import check_count
from replaysvc_core.display import Card, Shown, counted, field_table
from replaysvc_core.errors import Conflict
from replaysvc_core.fields import Field
from replaysvc_core.messages import Json
from replaysvc_core.tags import Tags
from replaysvc_core.update import NO_STEP
from replaysvc_core.wire import Count, Number, RowNumber, Seconds

# The file and the problem in the damage report of a store that has lost a whole dataset.
LOST_FILE = "every file"
LOST_PROBLEM = "the store came back without this dataset, so the rows that it had are lost"
Budget = Literal["max_steps", "max_bytes"]
BUDGETS: tuple[Budget, Budget] = ("max_steps", "max_bytes")
LIMITER_SETTINGS = ("ratio", "tolerance", "min_steps")
# Sums of float32 rewards are right to about this many digits.
_SCORE_DIGITS = 6
Erase = Literal["episodes", "rows"]
Sort = Literal["time", "score", "length"]
Order = Literal["asc", "desc"]


@dataclasses.dataclass(frozen=True)
class StoredSettings:
    """A dataset's budgets and idle timeout, for which 0 means no limit, its way to erase, and
    what its user has said of it.
    """

    max_steps: int = 0
    max_bytes: int = 0
    idle_timeout: float = 600.0
    erase: Erase = "episodes"
    about: Json = dataclasses.field(default_factory=dict)


class Lifetime(TypedDict):
    """Counts for a copy to start from, so that it goes on from those of its source."""

    total_steps: Count
    total_episodes: Count


class LimiterPart(TypedDict):
    """One shard's part of a limiter: the whole dataset's settings, and this shard's counts."""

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


class DatasetSettings(TypedDict, total=False):
    """The settings to change, as `Client.dataset` describes them. The others stay as they are."""

    max_steps: Count
    max_bytes: Count
    idle_timeout: Seconds
    erase: Erase
    precision: int
    fields: dict[str, Json]
    # Those of `fields` that a tool declares by itself, and that so count as inferred.
    implied: list[str]
    # False turns it off.
    limiter: Json | bool
    shrink: bool
    # Fields to remove, with all their values.
    drop: list[str]
    about: Json
    # The least that its lifetime counts are to be.
    lifetime: Lifetime
    # If this creates the dataset, it stands in for one that the store has lost.
    lost: bool


@dataclasses.dataclass(frozen=True, repr=False)
class DatasetInfo(Shown):
    """A dataset's size and settings.

    Attributes:
        name: The dataset's name.
        steps: The steps held now. An episode of N rows has N - 1 steps.
        rows: The rows held now.
        episodes: The episodes held now, running ones included.
        running_episodes: The held episodes that have not ended.
        total_steps: All steps ever written, erased or not.
        total_episodes: All episodes ever begun.
        max_steps: The step budget. 0 means no limit.
        max_bytes: The budget for `stored_bytes`. 0 means no limit.
        stored_bytes: The size of the held rows, compressed.
        raw_bytes: The size of the held rows, uncompressed.
        idle_timeout: The seconds of silence after which a running episode is ended.
        precision: 16 or 32 if inferred fields are narrowed to that many bits.
        fields: Each field's type, by name.
        limiter: The limiter's settings and counts, if there is one.
        damage: A report for each damaged file that has been found and not yet repaired.
        skipped_updates: How many steps were erased before their update came.
        lost_shards: The shards that did not answer, whose data the figures lack.
        erase: What the budget takes at a time: "episodes" or "rows".
        about: The user's description of the dataset, such as the frame rate or the joints' names.
        shards: The addresses of its shards, in order, if it has any.
        created: When the dataset was made, in seconds since 1970, if the store recorded that.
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
    lost_shards: list[str] = dataclasses.field(default_factory=list)
    erase: Erase = "episodes"
    about: dict[str, Any] = dataclasses.field(default_factory=dict)
    created: float | None = None
    shards: list[str] = dataclasses.field(default_factory=list)

    __repr__ = Shown.__str__

    def _card(self) -> Card:
        size = f"{counted(self.steps, 'step')} in {counted(self.episodes, 'episode')}"
        facts = {
            f"{size}, {self.running_episodes:,} running, {self.stored_bytes / 1e6:,.1f} MB": True,
            f"at most {counted(self.max_steps, 'step')}": self.max_steps,
            f"at most {self.max_bytes / 1e6:,.1f} MB": self.max_bytes,
            f"replay ratio {(self.limiter or {}).get('ratio')}": self.limiter,
            f"on {counted(len(self.shards), 'shard')}": self.shards,
            f"no answer from {', '.join(self.lost_shards)}": self.lost_shards,
            f"damage in {counted(len(self.damage), 'file')}": self.damage,
        }
        shown = [fact for fact, applies in facts.items() if applies]
        return Card(f"Dataset {self.name!r}", shown, field_table(self.fields))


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
        step_id: The id of its first held row. Each later row's id is one more.
        follows: The id of the episode before it in its chain, if there is no gap between them.
    """

    id: str
    rows: int
    steps: int
    first_row: int
    score: Number
    running: bool
    tags: Tags
    logs: dict[str, Number]
    started: float
    updated: float
    step_id: int = NO_STEP
    follows: str | None = None


@dataclasses.dataclass(frozen=True)
class EpisodeFilters:
    """Which episodes to list, and in what order. A filter that is None lets all pass.

    Lengths count rows. Each `tag` is a tag or "key=value", and an episode must have all. It must
    have one of the ids in `id`, and a row in which all boolean fields in `where` are true.
    """

    sort: Sort = "time"
    order: Order = "asc"
    min_score: float | None = None
    max_score: float | None = None
    min_length: RowNumber | None = None
    max_length: RowNumber | None = None
    since: float | None = None
    until: float | None = None
    tag: list[str] | None = None
    running: bool | None = None
    id: list[str] | None = None
    where: list[str] | None = None


@dataclasses.dataclass(frozen=True)
class EpisodeQuery(EpisodeFilters):
    """One page of the episodes that pass the filters."""

    limit: Annotated[int, Meta(ge=1, le=10_000)] = 100
    cursor: str | None = None


@dataclasses.dataclass(frozen=True)
class EpisodePage:
    """Some episodes, and the query's `cursor` for those after them; None on the last page."""

    episodes: list[EpisodeInfo]
    next: str | None


@dataclasses.dataclass(frozen=True)
class Matches:
    """The episodes that pass some filters, oldest first, as columns."""

    # The id of each one's first held row.
    step_id: Array
    rows: Array
    score: Array
    started: Array
    # By which a later request can leave out the episodes that have changed since.
    moment: str

    def take(self, which: Array) -> Matches:
        columns = (self.step_id, self.rows, self.score, self.started)
        step_id, rows, score, started = (column[which] for column in columns)
        return Matches(step_id, rows, score, started, self.moment)


@dataclasses.dataclass(frozen=True)
class SnapshotInfo:
    """A snapshot's name, when it was made in seconds since 1970, and its size."""

    name: str
    created: float
    steps: int
    episodes: int


def shown_scores(scores: Array) -> Array:
    """To the digits that the viewer shows, but never coarser than to a whole number."""
    with np.errstate(all="ignore"):
        places = _SCORE_DIGITS - 1 - np.floor(np.log10(np.abs(scores)))
        scale = 10.0 ** np.nan_to_num(places).clip(0, 300)
        return np.asarray(np.rint(scores * scale) / scale)


def check_budget(given: DatasetSettings, key: Budget, size: int, budget: int) -> int:
    """The budget after a change. Raises Conflict if that would erase data unasked."""
    new = check_count(given.get(key, budget), key)
    if 0 < new < size and new != budget and not given.get("shrink"):
        raise Conflict(
            f"{key}={new} is below the current size of {size}, so it would erase data: "
            "pass shrink=True if you mean that"
        )
    return new
