"""The queries and replies of the viewer's own routes, with their examples."""

from typing import Literal

from pydantic import BaseModel, Field

from .models import _INFO, _SUMMARY, DatasetInfo, RowNumber, Strict, Summary, example


class StatusQuery(Strict):
    dataset: str | None = Field(None, description="only this one, which may be a snapshot")


class Activity(BaseModel):
    info: DatasetInfo
    rows_sampled: int = Field(description="since the server started")
    room: int | None = Field(description="steps that the limiter lets paced writers add")
    snapshot: bool


class Wait(BaseModel):
    dataset: str = Field(description="which need not exist")
    kind: Literal["sample", "write"]
    host: str
    reason: str
    requests: int
    seconds: float = Field(description="how long the earliest of them has waited")


class Status(BaseModel):
    model_config = example(
        {
            "may_write": True,
            "clock": 5120.5,
            "datasets": [{"info": _INFO, "rows_sampled": 1024, "room": None, "snapshot": False}],
            "waits": [],
            "broken": [],
        }
    )
    may_write: bool = Field(description="whether the request's token may")
    clock: float = Field(description="seconds from an arbitrary start, for working out rates")
    datasets: list[Activity]
    waits: list[Wait]
    broken: list[str] = Field(description="what is wrong with each dataset that cannot be opened")


class ScoreGroup(BaseModel):
    episodes: int
    started: float = Field(description="when the first of them began")
    low: float
    mean: float
    high: float


class LengthBin(BaseModel):
    low: int = Field(description="in steps")
    high: int
    episodes: int


class Profile(BaseModel):
    model_config = example(
        {
            "scores": [{"episodes": 1, "started": 1.8e9, "low": 2.1, "mean": 2.1, "high": 2.1}],
            "not_finite": 0,
            "lengths": [{"low": 145, "high": 145, "episodes": 1}],
        }
    )
    scores: list[ScoreGroup] = Field(description="of consecutive ended episodes, oldest first")
    not_finite: int = Field(description="ended episodes whose score is NaN or infinite")
    lengths: list[LengthBin]


class BrowseQuery(Strict):
    offset: int = Field(0, ge=0, le=2**62)
    limit: int = Field(25, ge=1, le=1000)
    sort: Literal["time", "score", "length"] = "time"
    order: Literal["asc", "desc"] = "desc"
    text: str = Field("", description="a part of the id")
    min_score: float | None = None
    max_score: float | None = None
    min_length: RowNumber | None = Field(None, description="in rows")
    max_length: RowNumber | None = None
    tag: list[str] | None = Field(None, max_length=64, description="a tag, or key=value")
    running: bool | None = None


class Page(BaseModel):
    model_config = example({"episodes": [_SUMMARY], "offset": 0, "matches": 1})
    episodes: list[Summary]
    offset: int = Field(description="the one asked for, or that of the last page")
    matches: int
