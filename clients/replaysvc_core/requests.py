"""The protocol between the Python client and a store: one class for each request.

It is private, and both sides must have the same `PROTOCOL`. Raise that number with any change to a
request or a reply. A new request goes into `AnyRequest`, and mypy then names each store that must
handle it.
"""

from __future__ import annotations

import dataclasses
import re
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, ClassVar, Generic, Literal, Protocol, TypeVar, get_args

import numpy as np
from msgspec import Meta

from replaysvc_core import VERSION
from replaysvc_core.arrays import Array, Columns
from replaysvc_core.batches import (
    BatchReply,
    ChunkFiles,
    Cursor,
    Delta,
    KeyedChunks,
    Position,
    SegmentField,
)
from replaysvc_core.checks import check_count
from replaysvc_core.errors import InvalidInput, NotFound, ProtocolMismatch
from replaysvc_core.identity import DatasetRef
from replaysvc_core.info import (
    DatasetInfo,
    DatasetSettings,
    EpisodeFilters,
    EpisodeInfo,
    EpisodePage,
    EpisodeQuery,
    LimiterPart,
    Matches,
    SnapshotInfo,
)
from replaysvc_core.options import SampleOptions, check_online
from replaysvc_core.problems import Problems
from replaysvc_core.schema import Schema
from replaysvc_core.sharing import Load, ShardInfo, Shared
from replaysvc_core.statistics import FieldStatistics, Summary
from replaysvc_core.tags import Tags
from replaysvc_core.update import ROW_MASK, Update, UpdateReply, check_step_ids, make_update
from replaysvc_core.upload import AppendReply, Progress, Upload
from replaysvc_core.wire import Count, Positive, RowNumber, Seconds

PROTOCOL = 1
RELEASE = f"{VERSION} (protocol {PROTOCOL})"
# A peer that gives no number is from before there was one.
UNNUMBERED_RELEASE = "0.1.0 (protocol 0)"
R = TypeVar("R")
Self = TypeVar("Self", bound="Request[Any]")
Batches = TypeVar("Batches", bound="BatchRequest")


def mismatch(client: str, server: str) -> ProtocolMismatch:
    return ProtocolMismatch(
        f"the client is replaysvc {client}, but the server is {server}: upgrade the older one, so "
        "that both run the same release. Stored data needs no change"
    )


class Request(Generic[R]):
    """A request whose reply has the type R. A write returns once it is on disk."""

    # Its name in paths and metrics, and its reply's type.
    operation: ClassVar[str]
    reply: ClassVar[Any]
    # Whether it needs a token that may write; and whether it creates a dataset that is missing.
    writes: ClassVar[bool] = False
    creates: ClassVar[bool] = False
    # Whether a shard serves it whatever its sender knows of the others.
    takes_any_seat: ClassVar[bool] = False
    # A deletion keeps its own method, so that a proxy which forbids deleting still does.
    method: ClassVar[str] = "POST"

    def __init_subclass__(cls) -> None:
        cls.operation = re.sub("(?<=.)(?=[A-Z])", "_", cls.__name__).lower()
        for base in vars(cls).get("__orig_bases__", ()):
            (cls.reply,) = get_args(base)

    @property
    def needs_id(self) -> bool:
        """Whether it may change something, so that the store must recognise its copies."""
        return self.writes

    def checked(self: Self) -> Self:
        """The request after the checks that its types cannot make. Raises InvalidInput."""
        return self


class Store(Protocol):
    """One server, or a store in this process."""

    def send(self, ref: DatasetRef, request: Request[R], retry_seconds: float | None = None) -> R:
        """Raises ReplayError. `retry_seconds` shortens the retrying of a silent or busy store."""

    def close(self) -> None: ...


class Channel(Protocol):
    """Carries the requests about one dataset, wherever that is kept."""

    name: str

    @property
    def address(self) -> str:
        """The store's URL or directory, for messages and as a key."""

    def send(self, request: Request[R], retry_seconds: float | None = None) -> R: ...


def schema_or_empty(channel: Channel, retry_seconds: float | None = None) -> Schema:
    """The dataset's schema, or the one that it would start with if it does not exist."""
    try:
        return channel.send(GetSchema(), retry_seconds)
    except NotFound:
        return Schema()


@dataclass
class Ping(Request[None]):
    """Only shows that the store answers."""


@dataclass
class ListDatasets(Request[list[DatasetInfo]]):
    """Sorted by name."""


@dataclass
class Configure(Request[None]):
    """Create the dataset, or change the settings given."""

    writes = True
    settings: DatasetSettings


@dataclass
class GetInfo(Request[DatasetInfo]):
    """The dataset's size, settings and fields."""


@dataclass
class GetSchema(Request[Schema]):
    """The schema and the state of its inference, so that a writer can check rows itself."""


@dataclass
class GetStatistics(Request[dict[str, FieldStatistics]]):
    """For each numeric vector field: of the rows held, or else of all that were ever written."""

    # A step id in each of the episodes to count. None stands for all.
    episodes: Array | None = None
    lifetime: bool = False
    # Only the rows in which all these fields are true count.
    where: tuple[str, ...] = ()


@dataclass
class GetSummaries(Request[dict[str, Summary]]):
    """One shard's share of `GetStatistics`, with `keep` extremes on either side."""

    episodes: Array | None
    keep: Positive
    where: tuple[str, ...] = ()


@dataclass
class DeleteDataset(Request[None]):
    """Erase the dataset with all that it holds."""

    writes, method = True, "DELETE"


@dataclass
class Append(Request[AppendReply]):
    """Store the rows that are new. Their offsets make it safe to repeat."""

    writes = creates = True
    # A store gets it as `compressed` gives it.
    upload: Upload
    # For a writer's: a server may store it together with the uploads that are waiting "now", or
    # that come "soon". The reply then counts the rows and episodes of them all.
    merge: Literal["now", "soon"] | None = None


@dataclass
class UpdateSteps(Request[UpdateReply]):
    """Set priorities, or the values of mutable fields."""

    writes = True
    update: Update

    def checked(self) -> UpdateSteps:
        return UpdateSteps(make_update(**vars(self.update)))


@dataclass
class FillField(Request[int]):
    """Give those of these rows that lack a derived field its values. Gives how many are held."""

    writes = True
    field: str
    steps: Array
    values: Array


@dataclass
class ListEpisodes(Request[EpisodePage]):
    """One page."""

    query: EpisodeQuery


@dataclass
class GetEpisode(Request[EpisodeInfo]):
    """One episode's summary."""

    id: str


@dataclass
class GetProgress(Request[Progress]):
    """How far the upload of an episode has come."""

    id: str


@dataclass
class HasEpisodes(Request[list[bool]]):
    """Whether each of these is held."""

    ids: list[str]


@dataclass
class MatchEpisodes(Request[Matches]):
    """All that pass the filters, by their `exact` scores or else as the viewer rounds them."""

    filters: EpisodeFilters
    # A part of the id; and an earlier reply's `moment`, since which they must not have changed.
    text: str = ""
    unchanged_since: str | None = None
    exact: bool = False
    # They must also be in its `split`, and have the tag that it is to `balance`.
    view: SampleOptions | None = None

    def checked(self) -> MatchEpisodes:
        return dataclasses.replace(self, view=self.view and self.view.checked())


@dataclass
class GetTrueRows(Request[Array]):
    """The held rows in which all these boolean fields are true, as `TrueRows` takes them."""

    where: tuple[str, ...]


@dataclass
class DescribeEpisodes(Request[list[tuple[EpisodeInfo, str | None]]]):
    """The held episodes that have these steps, each with the id of the next in its chain."""

    steps: Array


@dataclass
class FindProblems(Request[Problems]):
    """Look through further rows for about so many seconds, and give all findings so far."""

    seconds: Annotated[float, Meta(ge=0, le=2)]
    # A step id in each of the episodes whose findings are to be put into words.
    describe: Array = dataclasses.field(default_factory=lambda: np.zeros(0, np.int64))
    # For a shard: `Problems.usual` of all of them together.
    usual: Columns = dataclasses.field(default_factory=dict)

    def checked(self) -> FindProblems:
        return dataclasses.replace(self, describe=check_step_ids(self.describe).ravel())


@dataclass
class EraseEpisodes(Request[int]):
    """Erase the episodes that have these steps. Gives the number that were held."""

    writes = True
    steps: Array


@dataclass
class EditTags(Request[None]):
    """Change an episode's tags, each spelt as a filter is."""

    writes = True
    id: str
    add: list[str]
    remove: list[str]


@dataclass
class ReadRows(Request[Columns]):
    """An episode's rows."""

    id: str
    start: RowNumber | None = None
    stop: RowNumber | None = None
    fields: list[str] | None = None
    # Whether a field that is per episode comes as its one value, and not in every row.
    once: bool = False


@dataclass
class SetTags(Request[None]):
    """Replace an episode's tags or, with `merge`, add to them."""

    writes = True
    id: str
    tags: Tags
    merge: bool = False
    # With `merge`: the keys, or a list's tags, to take off first.
    remove: list[str] = dataclasses.field(default_factory=list)


@dataclass
class DeleteEpisode(Request[None]):
    """Erase one episode."""

    writes, method = True, "DELETE"
    id: str


@dataclass(frozen=True)
class StreamName:
    """By which the viewer tells a client's streams apart."""

    id: Annotated[str, Meta(max_length=32)]
    rank: Count
    # If it runs in a DataLoader's worker, the number of that.
    worker: Count | None
    # How often it has stopped and begun again, as after an error.
    run: Count


@dataclass
class BatchRequest(Request[BatchReply]):
    """What `DrawBatches` and `ReadWindows` have in common."""

    options: SampleOptions
    _: KW_ONLY
    # Which of the chunks that its plans name the reply is to carry.
    chunks: Literal["all", "unsealed", "none"] = "all"

    @property
    def shape(self) -> tuple[int, int]:
        """The number of batches in a full reply, and of sequences in each."""
        return 1, self.options.batch_size

    def at_most(self: Batches, batches: int) -> Batches:
        return self

    def with_options(self: Batches, **changes: Any) -> Batches:
        return dataclasses.replace(self, options=dataclasses.replace(self.options, **changes))

    def with_fields(self: Batches, names: list[str]) -> Batches:
        return dataclasses.replace(self, options=self.options.with_fields(names))


@dataclass
class DrawBatches(BatchRequest):
    """Batches number `index` to `index + count - 1`. The reply may hold fewer.

    Raises SampleTimeout unless the dataset and its limiter are ready within `wait` seconds.
    """

    index: Count = 0
    count: Annotated[int, Meta(ge=1, le=256)] = 1
    # If given, the reply is one batch of just these sequences, numbered through all the batches.
    only: Annotated[list[Count], Meta(min_length=1)] | None = None
    # One for each shard, or else one.
    online: list[Cursor] | None = None
    # From a stream that prefetches, for the viewer: the last batch that its caller has taken.
    used: Count | None = None
    stream: StreamName | None = None
    wait: Seconds = 0.0
    # Fields whose cells will be taken apart. A mirror puts each cell of all sequences together.
    by_cell: list[str] | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return (self.count, self.options.batch_size) if self.only is None else (1, len(self.only))

    @property
    def needs_id(self) -> bool:
        return self.options.limited

    def at_most(self, batches: int) -> DrawBatches:
        return dataclasses.replace(self, count=batches) if batches < self.shape[0] else self

    def checked(self) -> DrawBatches:
        options = self.options.checked()
        if self.online:
            check_online(options)
            for cursor in self.online:
                cursor.check()
            if self.count > 1:
                raise InvalidInput("online batches come one at a time: count must be 1")
        if self.only:
            total = check_count(
                self.count * options.batch_size, "count times batch_size", 1, 1 << 24
            )
            check_count(max(self.only), "a sequence in only", 0, total - 1)
        return dataclasses.replace(self, options=options)


@dataclass
class ReadWindows(BatchRequest):
    """One batch of padded windows, which start at these step ids."""

    steps: Array
    # Whether to raise NotFound if a window would have rows that have been erased.
    strict: bool = True

    @classmethod
    def at(cls, steps: Array, options: SampleOptions, strict: bool = True) -> ReadWindows:
        return cls(dataclasses.replace(options, batch_size=len(steps)), steps, strict)

    def checked(self) -> ReadWindows:
        options, steps = self.options.checked(), check_step_ids(self.steps)
        if (steps.shape, options.mode) != ((options.batch_size,), "pad") or options.goal:
            raise InvalidInput("a read has mode 'pad', no goal, and a step id for each sequence")
        return dataclasses.replace(self, options=options, steps=steps)


@dataclass
class ReadStretches(Request[Columns]):
    """For a plan that a client has made: so many rows from each of these steps on.

    Small fields come packed, and large ones as `FieldPlan.copies`. Those that the store lacks are
    left out. Raises NotFound if any row has gone, or the store has restarted.
    """

    epoch: str
    steps: Array
    rows: Array
    fields: list[str]

    def checked(self) -> ReadStretches:
        steps, rows = check_step_ids(self.steps), check_step_ids(self.rows)
        if steps.shape != (rows.size,) or rows.ndim != 1 or ((rows < 1) | (rows > ROW_MASK)).any():
            raise InvalidInput("each stretch needs a step id and a number of rows")
        return ReadStretches(self.epoch, steps, rows, self.fields)


@dataclass
class GetChunks(Request[dict[str, KeyedChunks]]):
    """Chunks that a plan named, by field. Raises NotFound if any has gone since."""

    epoch: str
    keys: dict[str, list[Count]]


@dataclass
class GetChunkFiles(Request[ChunkFiles]):
    """The files of these segments' fields, for a reader that is on the store's machine."""

    epoch: str
    machine: str
    segments: dict[str, list[int]]


@dataclass
class GetSegmentField(Request[SegmentField]):
    """What a learner needs to make a block table. Raises NotFound if the segment has gone."""

    epoch: str
    field: str
    segment: Count


@dataclass
class Follow(Request[Delta | None]):
    """What a learner's mirror lacks. None says that the store must plan these batches itself."""

    options: SampleOptions
    position: Position | None
    # The most that the mirror may take in all. None asks for no rows, but only for their episodes
    # and priorities.
    max_bytes: Count | None
    # The rows that it has drawn since the last request.
    sampled_rows: Count = 0

    def checked(self) -> Follow:
        if self.position:
            self.position.cursor.check()
        return dataclasses.replace(self, options=self.options.checked())


@dataclass
class GetCursor(Request[list[Cursor]]):
    """Where an online stream that opens now begins."""


@dataclass
class NoteUse(Request[None]):
    """Tells the viewer which batch a stream's caller has taken last."""

    options: SampleOptions
    used: Count
    stream: StreamName | None
    # Whether the stream has stopped there.
    is_last: bool = False
    # If the stream has planned it for itself, as `Drawn.batch` gives it.
    batch: Columns | None = None

    def checked(self) -> NoteUse:
        return dataclasses.replace(self, options=self.options.checked())


@dataclass
class GetShard(Request[ShardInfo]):
    """A server's place among shards."""

    takes_any_seat = True


@dataclass
class Share(Request[None]):
    """Give a shard what all of them share, unless it has that version or a later one."""

    writes = takes_any_seat = True
    shared: Shared
    # If this creates the dataset, it stands in for one that the shard has lost.
    lost: bool = False


@dataclass
class Measure(Request[Load]):
    """A shard's load, with erasures for about so many rows."""

    rows: Count = 0


@dataclass
class Settle(Request[None]):
    """What the whole dataset's budget and priorities mean for one shard."""

    writes = True
    # From `Load.erasures`.
    stops: Array
    elsewhere: Annotated[float, Meta(ge=0, le=3.5e38)]
    # The steps and the bytes past which it is to ask for this again.
    room: tuple[Count, Count]


@dataclass
class Balance(Request[None]):
    """Hold all shards together to the budget, and tell each the others' greatest priority."""

    writes = True


@dataclass
class CallLimiter(Request[LimiterPart | None]):
    """Gives one shard's part of the limiter, after the changes named here."""

    # Start the part, unless it has started. The number is that of its steps, written before the
    # start, that earn no sampling credit.
    start: Count | None = None
    # Whether a learner lacks data.
    starved: bool | None = None


@dataclass
class Pay(Request[int]):
    """Charge the limiter for batches that a learner plans itself. Gives how many were paid for.

    Raises SampleTimeout if there is no credit.
    """

    # In each batch.
    rows: Positive
    batches: Positive
    # More that it would like to pay for ahead of need.
    spare: Count = 0

    @property
    def needs_id(self) -> bool:
        return True


@dataclass
class MakeSnapshot(Request[SnapshotInfo]):
    """Repeating it with the same `key` makes no second snapshot."""

    writes = True
    id: str
    key: str


@dataclass
class ListSnapshots(Request[list[SnapshotInfo]]):
    """Oldest first."""


@dataclass
class DeleteSnapshot(Request[None]):
    """Its forks stay."""

    writes, method = True, "DELETE"
    id: str


@dataclass
class Fork(Request[None]):
    """Make a dataset called `to`. Repeating it with the same `key` makes no second one."""

    writes = True
    to: str
    key: str


@dataclass
class Restore(Request[None]):
    """Roll back to snapshot `id`, and keep what that replaces as the snapshot `kept`.

    Repeating it with the same `key` does nothing more.
    """

    writes = True
    id: str
    kept: str
    key: str


@dataclass
class PutWeights(Request[int]):
    """Gives the new version's number."""

    writes = creates = True
    id: str
    arrays: Columns


@dataclass
class GetWeights(Request[tuple[int, Columns] | None]):
    """The newest version's number and arrays, if it is past `newer_than`."""

    id: str
    newer_than: Count


# One server answers these, and so do shards together.
DatasetRequest = (
    Ping | ListDatasets | Configure | GetInfo | GetSchema | GetStatistics | DeleteDataset
    | FillField | Append | UpdateSteps | GetEpisode | GetProgress | ReadRows | SetTags | EditTags
    | GetTrueRows | DeleteEpisode | MatchEpisodes | DescribeEpisodes | EraseEpisodes | FindProblems
    | DrawBatches | ReadWindows | GetChunks | GetChunkFiles | GetSegmentField
    | GetCursor | NoteUse | Pay | Share | Balance
    | MakeSnapshot | ListSnapshots | DeleteSnapshot | Fork | Restore | PutWeights | GetWeights
)  # fmt: skip
# These have an answer for each shard, and the client puts those together.
ShardRequest = (
    GetShard | ListEpisodes | HasEpisodes | Follow | ReadStretches | GetSummaries
    | CallLimiter | Measure | Settle
)  # fmt: skip
AnyRequest = DatasetRequest | ShardRequest
