"""The options of a sample: their types as callers give them, their defaults and their checks.

`Dataset.sample` says what each one means.
"""

from __future__ import annotations

import dataclasses
import difflib
import hashlib
import inspect
import itertools
import math
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple, TypedDict, TypeVar, get_args, get_type_hints

from replaysvc_core.checks import (
    brief,
    check_count,
    check_field_list,
    check_field_name,
    check_id,
    check_number,
    check_weights,
    is_number,
)
from replaysvc_core.errors import InvalidInput
from replaysvc_core.fields.names import SET, is_named
from replaysvc_core.info import EpisodeInfo, EpisodeQuery, Order, Sort
from replaysvc_core.messages import Json
from replaysvc_core.tags import MAX_TAGS, TagFilter, check_tags, tag_filter, tag_group

F = TypeVar("F", bound=Callable[..., Any])

Mode = Literal["stitch", "within", "pad", "chain"]
Fill = Literal["zeros", "edge"]
SelectorName = Literal["uniform", "recent", "priority"]
Anchor = Literal["first", "any"]
Split = Literal["train", "valid"]
SELECTORS = get_args(SelectorName)
GOAL_LAWS = ("current", "future", "final", "episode", "random")
BOUNDS = ("min_score", "max_score"), ("min_length", "max_length"), ("since", "until")
_MAX_OFFSETS = 1 << 16
_MAX_IDS = 100_000
_PAGE = 2000


class Goal(NamedTuple):
    """Adds a cell to the end of each sequence, with the row that is its goal.

    The cell of a goal whose law is "random" is left without a row, for the client to fill.
    """

    # One for each of GOAL_LAWS.
    weights: list[float]
    discount: float | None


class CellKeywords(TypedDict, total=False):
    """The options that say what to read of a sequence."""

    fields: Iterable[str] | None
    ids: bool
    context: int
    offsets: Mapping[str, Iterable[int]] | None
    fill: Fill
    pad_to: Mapping[str, int] | None


class FilterKeywords(TypedDict, total=False):
    """The options that say which episodes and rows to read."""

    tags: str | Iterable[str] | Mapping[str, Any] | None
    episodes: Iterable[str] | None
    where: str | Iterable[str] | None
    balance: str | None
    min_score: float | None
    max_score: float | None
    split: Split | None
    valid_fraction: float | None
    ended: bool
    running: bool | None
    min_length: int | None
    max_length: int | None
    since: float | None
    until: float | None


class EpisodeKeywords(FilterKeywords, total=False):
    """The options of a listing of episodes, which also say what to copy."""

    sort: Sort
    order: Order
    limit: int | None


class PassKeywords(CellKeywords, FilterKeywords, total=False):
    """The options of a pass over a dataset."""


class SelectKeywords(TypedDict, total=False):
    """The options that give the law of a sequence's start."""

    select: SelectorName | Mapping[SelectorName, float] | None
    recent_half_life: float | None
    priority_exponent: float | None
    priority_anchor: Anchor | None


class ViewKeywords(FilterKeywords, SelectKeywords, total=False):
    """The options that a view can carry."""

    fields: Iterable[str] | None


class SampleKeywords(PassKeywords, SelectKeywords, total=False):
    """All options. Editors, `help` and the HTTP API's model take the types from here."""

    seed: int | None
    mode: Mode
    min_steps: int
    limited: bool


class StreamKeywords(SampleKeywords, total=False):
    """All that `Dataset.stream` takes by name, for the streams that are built on it."""

    index: int
    timeout: float | None
    online: bool
    prefetch: int | None
    cache_bytes: int


class DrawKeywords(FilterKeywords, total=False):
    """Those of them that leave a sequence's cells to the stream, as one of transitions does."""

    select: SelectorName | Mapping[SelectorName, float] | None
    recent_half_life: float | None
    priority_exponent: float | None
    pad_to: Mapping[str, int] | None
    seed: int | None
    min_steps: int
    limited: bool
    index: int
    timeout: float | None
    prefetch: int | None
    cache_bytes: int


def _option(default: Any, check: Callable[[Any, str], Any], selector: str | None = None) -> Any:
    """`check` gets a value and the option's name. With `selector`, only that one uses it."""
    return dataclasses.field(default=default, metadata={"check": check, "selector": selector})


def check_seed(value: Any, what: str = "seed") -> int:
    return check_count(value, what, 0, 2**64 - 1)


def _select(value: Any, what: str) -> dict[str, float] | None:
    given = {value: 1.0} if isinstance(value, str) else value
    if not isinstance(given, Mapping) or not set(given) <= set(SELECTORS):
        raise InvalidInput(
            f"select must be one of {SELECTORS}, or a dict of their weights, got {brief(value)}"
        )
    weights = check_weights((given.get(name, 0) for name in SELECTORS), what)
    used = {name: weight for name, weight in zip(SELECTORS, weights, strict=True) if weight}
    return None if list(used) == ["uniform"] else used


def _offsets(value: Any, what: str) -> dict[str, list[int]] | None:
    example = "such as {'image': [-1, 0], 'action': range(1, 17)}"
    if not isinstance(value, Mapping):
        raise InvalidInput(f"offsets must be a dict {example}, got {brief(value)}")
    checked = {}
    for name, given in value.items():
        label = f"an offset of field {brief(check_field_name(name))}"
        given = given.tolist() if hasattr(given, "tolist") else given
        some = (
            list(itertools.islice(given, _MAX_OFFSETS + 1)) if isinstance(given, Iterable) else []
        )
        if not 0 < len(some) <= _MAX_OFFSETS:
            raise InvalidInput(
                f"field {brief(name)} needs from 1 to {_MAX_OFFSETS} offsets, {example}; "
                f"got {brief(given)}"
            )
        checked[name] = [check_count(offset, label, -(2**62), 2**62) for offset in some]
    return checked or None


def _pad_to(value: Any, what: str) -> dict[str, int] | None:
    if not isinstance(value, Mapping):
        raise InvalidInput(f"pad_to must be a dict such as {{'points': 512}}, got {brief(value)}")
    return {
        check_field_name(name): check_count(width, f"pad_to of field {brief(name)}", 1, 2**31)
        for name, width in value.items()
    } or None


def _ids(value: Any, what: str) -> tuple[str, ...]:
    given = [value] if isinstance(value, str) or not isinstance(value, Iterable) else value
    ids = {check_id(one): None for one in given}
    check_count(len(ids), "the number of ids in episodes", 1, _MAX_IDS)
    return tuple(map(str, ids))


def _where(value: Any, what: str) -> tuple[str, ...]:
    names = [value] if isinstance(value, str) or not isinstance(value, Iterable) else [*value]
    if not (0 < len(names) <= MAX_TAGS and all(isinstance(name, str) for name in names)):
        raise InvalidInput(f"where must name a boolean field, or several, got {brief(value)}")
    return tuple(sorted(set(names)))


def _balance(value: Any, what: str) -> str:
    if not isinstance(value, str) or not value:
        raise InvalidInput(f"balance must be the key of one tag, got {brief(value)}")
    check_tags(value)
    return value


def _goal(value: Any, what: str) -> Goal:
    if not isinstance(value, Goal):
        raise InvalidInput("'goal' is not an option of a sample; stream_transitions takes it")
    if len(value.weights) != len(GOAL_LAWS):
        raise InvalidInput(f"a goal needs a weight for each of {GOAL_LAWS}")
    discount = value.discount
    return Goal(
        check_weights(value.weights, "goals"),
        None if discount is None else check_number(discount, "goal_discount", 0, 1),
    )


def _one_of(literal: Any) -> Callable[[Any, str], str]:
    choices = get_args(literal)

    def check(value: Any, what: str) -> str:
        if not isinstance(value, str) or value not in choices:
            raise InvalidInput(f"{what} must be one of {choices}, got {brief(value)}")
        return value

    return check


def _between(low: float, high: float) -> Callable[[Any, str], float]:
    return lambda value, what: check_number(value, what, low, high)


def _row_count(value: Any, what: str) -> int:
    return check_count(value, what, 0, 2**62)


def _score(value: Any, what: str) -> float | None:
    if is_number(value) and value == (-math.inf if what == "min_score" else math.inf):
        return None
    return check_number(value, what, -1e300, 1e300)


@dataclasses.dataclass(frozen=True)
class SampleOptions:
    """Options that have been checked, each in one normal form. `sample_options` makes them."""

    batch_size: int
    length: int
    seed: int = _option(None, check_seed)
    mode: str = _option("stitch", _one_of(Mode))
    fields: list[str] | None = _option(None, lambda value, _: check_field_list(value))
    min_steps: int = _option(1, check_count)
    limited: bool = _option(True, lambda value, _: bool(value))
    ids: bool = _option(False, lambda value, _: bool(value))
    context: int = _option(0, check_count)
    # The weights of the selectors that have any. None stands for uniform alone.
    select: dict[str, float] | None = _option(None, _select)
    recent_half_life: float | None = _option(None, _between(1, 1e15), "recent")
    # Past 4, a float32 priority's power could overflow a float64 sum.
    priority_exponent: float = _option(1.0, _between(0, 4), "priority")
    priority_anchor: str = _option("first", _one_of(Anchor), "priority")
    tags: tuple[str, ...] = _option((), lambda value, _: tag_filter(value))
    min_score: float | None = _option(None, _score)
    max_score: float | None = _option(None, _score)
    split: str | None = _option(None, _one_of(Split))
    valid_fraction: float = _option(0.1, _between(0, 1))
    # `sample_options` turns it into `running`.
    ended: bool = _option(False, lambda value, _: bool(value))
    running: bool | None = _option(None, lambda value, _: bool(value))
    episodes: tuple[str, ...] = _option((), _ids)
    where: tuple[str, ...] = _option((), _where)
    balance: str | None = _option(None, _balance)
    min_length: int | None = _option(None, _row_count)
    max_length: int | None = _option(None, _row_count)
    since: float | None = _option(None, _between(0, 1e18))
    until: float | None = _option(None, _between(0, 1e18))
    pad_to: dict[str, int] | None = _option(None, _pad_to)
    offsets: dict[str, list[int]] | None = _option(None, _offsets)
    fill: str = _option("zeros", _one_of(Fill))
    goal: Goal | None = _option(None, _goal)

    @property
    def width(self) -> int:
        """The number of cells in a whole sequence."""
        return self.context + self.length + (self.goal is not None)

    def cells(self, field: str) -> int:
        """The number of cells that a field has in each sequence."""
        name, offsets = field.removeprefix(SET), self.offsets or {}
        while name and name not in offsets:
            name = name.rpartition("/")[0]
        return len(offsets[name]) if name else self.width

    def with_fields(self, names: list[str]) -> SampleOptions:
        """The same for fewer fields, and so without the offsets of the others."""
        offsets = {
            n: cells
            for n, cells in (self.offsets or {}).items()
            if is_named(n, [*names, "is_first"]) or any(is_named(name, [n]) for name in names)
        }
        return dataclasses.replace(self, fields=names, offsets=offsets or None)

    def checked(self) -> SampleOptions:
        """The same options, after the checks that a caller's get. Raises InvalidInput."""
        return sample_options(**self.to_json())

    def keywords(self, kind: type[Any]) -> Json:
        """Those of `to_json` that a class of keywords lists."""
        return {k: v for k, v in self.to_json().items() if k in kind.__annotations__}

    def to_json(self) -> Json:
        """The options that are not at their defaults."""
        given = vars(self) | {"tags": TagFilter(self.tags)}
        return {key: value for key, value in given.items() if value != DEFAULTS[key]}


DEFAULTS = {field.name: field.default for field in dataclasses.fields(SampleOptions)}
_RULES = {
    field.name: field.metadata for field in dataclasses.fields(SampleOptions) if field.metadata
}
_STREAM_ONLY = ("online", "prefetch", "cache_bytes")


def sample_options(batch_size: Any, length: Any, **given: Any) -> SampleOptions:
    """Check a caller's options, and pick a seed if there is none. None stands for a default."""
    checked: dict[str, Any] = {}
    for key, value in given.items():
        if key not in _RULES:
            near = difflib.get_close_matches(key, _RULES, 1)
            hint = f"; did you mean {near[0]}?" if near else ""
            hint = "; only a stream takes it" if key in _STREAM_ONLY else hint
            raise InvalidInput(f"{brief(key)} is not an option of a sample{hint}")
        if value is not None:
            checked[key] = _RULES[key]["check"](value, key)
    shape = check_count(batch_size, "batch_size", 1), check_count(length, "length", 1)
    select = given.get("select")
    named = [select] if isinstance(select, str) else select or ()
    for key in list(checked):
        selector = _RULES[key]["selector"]
        # An option that would be ignored is a mistake that nothing else would show.
        if selector and selector not in named:
            raise InvalidInput(f"{key} has no effect unless select names {selector!r}")
        # A selector whose weight is zero is left out, and so are its settings.
        if selector and selector not in (checked["select"] or ()):
            del checked[key]
    if "valid_fraction" in checked and "split" not in checked:
        raise InvalidInput("valid_fraction has no effect without split='train' or 'valid'")
    for least, most in BOUNDS:
        low, high = checked.get(least), checked.get(most)
        if low is not None and high is not None and low > high:
            raise InvalidInput(f"{least} {low} is above {most} {high}, so no episode can match")
    if checked.pop("ended", False) and checked.setdefault("running", False):
        raise InvalidInput("no episode is both ended and running")
    if "seed" not in checked:
        checked["seed"] = secrets.randbits(53)
    options = SampleOptions(*shape, **checked)
    if options.mode == "chain" and options.priority_anchor == "any":
        raise InvalidInput("mode 'chain' draws a window by its start: priority_anchor is 'first'")
    if options.where and options.priority_anchor == "any":
        raise InvalidInput("where picks a sequence's start, so priority_anchor must be 'first'")
    if options.goal and options.mode not in ("within", "pad"):
        raise InvalidInput("a goal needs mode 'within' or 'pad'")
    for name, offsets in (options.offsets or {}).items():
        _check_offsets(options, name, offsets)
    return options


def _check_offsets(options: SampleOptions, name: str, offsets: list[int]) -> None:
    low, high = -options.context, options.width - options.context - 1
    for offset in offsets:
        if not low <= offset <= high:
            needed = f"context={-offset}" if offset < 0 else f"length={offset + 1}"
            raise InvalidInput(
                f"offset {offset} of field {brief(name)} is outside the sequence, whose cells are "
                f"{low} to {high}; it needs {needed}"
            )
    if options.fields is not None and not is_named(name, [*options.fields, "is_first"]):
        raise InvalidInput(f"offsets names the field {brief(name)}, which fields leaves out")


def options_without_draws(
    what: str, keywords: type[Any], batch_size: Any, length: Any, given: Mapping[str, Any]
) -> SampleOptions:
    """The options of padded windows that are named or taken in turn. `keywords` lists them."""
    for key in given.keys() - keywords.__annotations__.keys():
        known = ", ".join(keywords.__annotations__)
        raise InvalidInput(f"{what} draws nothing, and takes no {key}: it takes {known}")
    return sample_options(batch_size, length, seed=0, mode="pad", **given)


class Listing(NamedTuple):
    """A checked choice of episodes: what to ask a store, and what to keep of its answer."""

    query: EpisodeQuery
    filters: SampleOptions
    limit: int | None

    def keep(self, episodes: Iterable[EpisodeInfo]) -> Iterator[EpisodeInfo]:
        filters = self.filters
        if filters.split:
            valid = filters.split == "valid"
            episodes = (e for e in episodes if is_valid(e.id, filters.valid_fraction) == valid)
        if key := filters.balance:
            episodes = (e for e in episodes if tag_group(e.tags, key))
        return itertools.islice(episodes, self.limit)


def check_filters(keywords: type[Any], given: Mapping[str, Any]) -> SampleOptions:
    """Those of the options in `keywords` that a sample has too. None stands for a default."""
    known = keywords.__annotations__
    for key in given.keys() - known.keys():
        raise InvalidInput(
            f"{brief(key)} is not a filter of episodes: those are {', '.join(known)}"
        )
    return sample_options(1, 1, seed=0, **{k: v for k, v in given.items() if k in _RULES})


def check_listing(given: Mapping[str, Any]) -> Listing:
    """From the options in `EpisodeKeywords`."""
    filters = check_filters(EpisodeKeywords, given)
    checks: Json = {"limit": _row_count, "sort": _one_of(Sort), "order": _one_of(Order)}
    own: Json = {k: check(given[k], k) for k, check in checks.items() if given.get(k) is not None}
    limit = own.pop("limit", None)
    query = EpisodeQuery(
        limit=_PAGE if filters.split or filters.balance or not limit else min(limit, _PAGE),
        tag=list(filters.tags) or None,
        id=list(filters.episodes) or None,
        where=list(filters.where) or None,
        running=filters.running,
        **{key: getattr(filters, key) for pair in BOUNDS for key in pair},
    )
    return Listing(dataclasses.replace(query, **own), filters, limit)


def is_valid(episode: str, fraction: float) -> bool:
    """Whether an episode is in the split "valid". Users' splits depend on this, so it is fixed."""
    digest = hashlib.blake2b(episode.encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") < fraction * 2**64


def check_online(options: SampleOptions) -> None:
    if options.where:
        raise InvalidInput("an online stream serves every fresh window, so it takes no where")


def check_index(index: Any) -> int:
    return check_count(index, "index", 0, 2**62)


def listing_options(keywords: type[Any], *receivers: Callable[..., Any]) -> Callable[[F], F]:
    """Have `help` and notebooks show each of a method's `**options`, with its type and default.

    `receivers` are the functions that it hands them to.
    """
    defaults = vars(EpisodeQuery()) | {"limit": None} | DEFAULTS
    for receiver in receivers:
        defaults |= {n: p.default for n, p in inspect.signature(receiver).parameters.items()}

    def decorate(method: F) -> F:
        signature = inspect.signature(method)
        *named, _ = signature.parameters.values()
        keyword = inspect.Parameter.KEYWORD_ONLY
        for name, hint in get_type_hints(keywords).items():
            if name not in signature.parameters:
                default = defaults[name]
                named.append(inspect.Parameter(name, keyword, default=default, annotation=hint))
        vars(method)["__signature__"] = signature.replace(parameters=named)
        return method

    return decorate
