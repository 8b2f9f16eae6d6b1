"""What the viewer's routes take."""

from typing import Annotated, Literal

from pydantic import Field

from replaysvc.api.models import RowNumber, Strict
from replaysvc_core.options import Order, Sort

Finite = Annotated[float, Field(allow_inf_nan=False)]
Place = Annotated[int, Field(ge=0, le=2**31)]


class StatusQuery(Strict):
    """What a page is showing."""

    dataset: str | None = Field(None, description="only this one, which may be a snapshot")
    episode: str | None = None
    about_digest: str | None = Field(None, description="of the `about` that the page has")


class Filters(Strict):
    """Which episodes to list, and in what order."""

    sort: Sort = "time"
    order: Order = "desc"
    text: str = Field("", description="a part of the id")
    min_score: float | None = None
    max_score: float | None = None
    min_length: RowNumber | None = Field(None, description="in rows")
    max_length: RowNumber | None = None
    tag: list[str] | None = Field(None, max_length=64, description="a tag, or key=value")
    running: bool | None = None


class PageQuery(Filters):
    """Which page of them."""

    offset: int = Field(0, ge=0, le=2**62)
    limit: int = Field(25, ge=1, le=1000)


class NeighbourQuery(Filters):
    """Which way to go through them."""

    backward: bool = False


class EraseQuery(Filters):
    """The filters, and what a page said was `counted`."""

    time: float
    changes: int = Field(ge=0, le=2**62)
    matches: int


class TagEdit(Strict):
    """Tags, each spelt as a filter is."""

    add: list[str] = Field([])
    remove: list[str] = Field([])


class FindQuery(Strict):
    """What to look for, past which row."""

    what: Literal["flaw", "reward"]
    row: RowNumber
    backward: bool = False


class ValuesQuery(Strict):
    """Some fields in some rows."""

    field: list[str] = Field(max_length=256)
    rows: str = Field(description="STEP:COUNT,... where a step id of -1 stands for no row")


class FieldQuery(Strict):
    """One field in some rows."""

    field: str
    rows: str
    episode: str | None = Field(None, description="to which to fit the scale; else the dataset")


class SeriesQuery(FieldQuery):
    """A chart."""

    columns: int = Field(ge=1, le=4096)
    element: list[Place] = Field([], max_length=8, description="those to draw as lines")


class PictureQuery(FieldQuery):
    """Pictures."""

    width: int = Field(ge=1, description="in pixels, as they will be shown")
    budget: int = Field(ge=0, description="the bytes that a row may take to be sent losslessly")
    low: Finite | None = None
    high: Finite | None = None
    apart: bool = Field(False, description="whether each colour is a grey picture")
    last: bool = Field(False, description="whether to give only a stack's last picture")


class PixelQuery(FieldQuery):
    """One pixel of one picture."""

    apart: bool = False
    panel: Place
    y: Place
    x: Place


class LearnerQuery(Strict):
    """Whose batch."""

    learner: str
    stream: int | None = None
