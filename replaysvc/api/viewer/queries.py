"""What the viewer's routes take."""

from dataclasses import dataclass
from sys import float_info
from typing import Annotated, Literal

from msgspec import Meta, Struct

from replaysvc_core.info import EpisodeFilters, Order
from replaysvc_core.options import Split
from replaysvc_core.problems import ProblemKind
from replaysvc_core.wire import Count, Positive, RowNumber

Finite = Annotated[float, Meta(ge=-float_info.max, le=float_info.max)]
Place = Annotated[int, Meta(ge=0, le=2**31)]


class StatusQuery(Struct):
    """What a page is showing."""

    # It may be a snapshot. None stands for all datasets.
    dataset: str | None = None
    episode: str | None = None
    # Of the `about` that the page has.
    about_digest: str | None = None


@dataclass(frozen=True)
class Filters(EpisodeFilters):
    """Which episodes to list, and in what order. `text` is a part of the id."""

    order: Order = "desc"
    tag: Annotated[list[str], Meta(max_length=64)] | None = None
    # Further tags as someone has typed them, so each may be several.
    typed: Annotated[list[Annotated[str, Meta(max_length=2048)]], Meta(max_length=16)] | None = None
    text: str = ""
    split: Split | None = None
    valid_fraction: float | None = None
    balance: str | None = None
    problem: ProblemKind | Literal["any"] | None = None


@dataclass(frozen=True)
class PageQuery(Filters):
    """Which page of the episodes."""

    offset: Count = 0
    limit: Annotated[int, Meta(ge=1, le=1000)] = 25


@dataclass(frozen=True)
class NeighbourQuery(Filters):
    """Which way to go through the episodes, and where this one was, in case it has been erased."""

    backward: bool = False
    step: Count | None = None
    rows: Count = 0
    score: float = 0.0
    started: float = 0.0


@dataclass(frozen=True, kw_only=True)
class CountedQuery(Filters):
    """The filters, and what a page said was `counted`."""

    moment: str
    matches: int
    digest: str = ""


class ProblemsQuery(Struct):
    """Whose findings to put into words: those of this episode, or else of the first few."""

    episode: str | None = None


class TagEdit(Struct):
    """Tags, each spelt as a filter is."""

    add: list[str] = []
    remove: list[str] = []


class FindQuery(Struct):
    """What to look for, from which row on."""

    what: Literal["flaw", "reward"]
    row: RowNumber
    backward: bool = False


class ValuesQuery(Struct):
    """Some fields in some rows. `rows` is STEP:COUNT,... where a step id of -1 is no row."""

    field: Annotated[list[str], Meta(max_length=256)]
    rows: str


class FieldQuery(Struct, kw_only=True):
    """One field in some rows. The scale is fitted to `episode`, or else to the dataset."""

    field: str
    rows: str
    episode: str | None = None


class SeriesQuery(FieldQuery):
    """A chart, and the elements to draw as lines."""

    columns: Annotated[int, Meta(ge=1, le=4096)]
    element: Annotated[list[Place], Meta(max_length=8)] = []


class PictureQuery(FieldQuery):
    """Pictures that will be shown `width` pixels wide."""

    width: Positive
    # The bytes that a row may take to be sent losslessly.
    budget: Count
    low: Finite | None = None
    high: Finite | None = None
    # Whether each colour is a grey picture; and whether to give only a stack's last picture.
    apart: bool = False
    last: bool = False


class PixelQuery(FieldQuery):
    """One pixel of one picture."""

    panel: Place
    y: Place
    x: Place
    apart: bool = False


class LearnerQuery(Struct):
    """Whose batch."""

    learner: str
    stream: int | None = None
    kept: str | None = None
