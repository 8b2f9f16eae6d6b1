"""Judges episodes by their figures, and by what is usual among the others."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from replaysvc.engine.read.survey import Survey, is_camera, lag_of
from replaysvc.engine.state.catalog import Catalog
from replaysvc_core.arrays import Array, Columns
from replaysvc_core.errors import InvalidInput
from replaysvc_core.fields import Field
from replaysvc_core.fields.names import is_reward
from replaysvc_core.problems import PROBLEM_KINDS, Problem, ProblemKind, Problems
from replaysvc_core.requests import FindProblems
from replaysvc_core.update import ROW_BITS

# What is usual follows from up to so many episodes, and is not known with fewer than so many.
_SAMPLED, _FEWEST = 4096, 4
_LENGTHS = "sample/lengths"
# The columns of a field's array in `Problems.usual`.
_USUAL = ("low", "high", "dimmest", "still", "compared")
# A field never changes if it is the same in all rows, and those are at least so many.
_CONSTANT_ROWS = 16
# A camera has frozen after so many equal frames, if that is so many times the usual pause.
_FROZEN_ROWS, _FROZEN_TIMES = 20, 3
_MASK = re.compile("mask|label|seg(?!e)", re.I)
# A frame is black if nothing in it is above this share of the usual brightest.
_BLACK = 0.03
# A value is far out if it is this many widths beyond the usual range. Rare rewards are no fault.
_FAR, _FAR_REWARD = 10, 1000
_FAR_LENGTH = 5


class _Findings(NamedTuple):
    """Of one kind in one field. The arrays, and `text`, go by the episode's place in the survey."""

    kind: ProblemKind
    field: str | None
    found: Array
    row: Array
    text: Callable[[int], str]


def find_problems(catalog: Catalog, survey: Survey, request: FindProblems) -> Problems:
    with survey.lock, np.errstate(all="ignore"):
        unread, episodes = survey.read_on(request.seconds), survey.episodes
        usual = _usual(survey)
        for name, own in usual.items():
            given = request.usual.get(name, own)
            if (given.dtype, given.shape[1:]) != (own.dtype, own.shape[1:]):
                raise InvalidInput("these are not the figures of a sample of episodes")
        groups = list(_judge(survey, usual | request.usual))
        erased = [group.found & (group.row < episodes.first) for group in groups]
        groups = [g._replace(found=g.found & ~gone) for g, gone in zip(groups, erased, strict=True)]
        places = [group.found.nonzero()[0] for group in groups]
        which, at = np.arange(len(groups)).repeat([*map(len, places)]), np.concatenate(places)
        rows = np.concatenate([group.row[group.found] for group in groups])
        kinds = np.array([PROBLEM_KINDS.index(group.kind) for group in groups])[which]
        steps = episodes.serial[at] << ROW_BITS | rows
        (chosen,) = np.isin(episodes.serial[at], request.describe >> ROW_BITS).nonzero()
        chosen = chosen[np.lexsort((kinds[chosen], at[chosen]))]
        with catalog.lock:
            table = catalog.table
            slots = table.by_serial(episodes.serial[at[chosen]]).tolist()
            ids = [table.ids[slot] if slot < table.count else "" for slot in slots]
        described = [
            Problem(id, int(rows[n]), group.kind, group.field, group.text(at[n]))
            for id, n in zip(ids, chosen, strict=True)
            if id and (group := groups[which[n]])
        ]
        for group, gone in zip(groups, erased, strict=True):
            # The row that was found has been trimmed away, and later ones may be as bad.
            if group.field and gone.any():
                survey.forget(group.field, gone)
                unread += int((episodes.stop - episodes.first)[gone].sum())
        return Problems(
            steps, kinds, described, int((episodes.stop - episodes.first).sum()), unread, usual
        )


def _usual(survey: Survey) -> Columns:
    def some(array: Array) -> Array:
        return array[:: 1 + len(array) // _SAMPLED]

    usual = {_LENGTHS: some(survey.episodes.stop[~survey.episodes.running]) - 1.0}
    for name, figures in survey.figures.items():
        figures = figures[some((figures["low"] <= figures["high"]).nonzero()[0])]
        usual[name] = np.column_stack([figures[key] for key in _USUAL])
    return usual


def _judge(survey: Survey, usual: Columns) -> Iterator[_Findings]:
    for name, field in survey.fields.items():
        figures, others = survey.figures[name], dict(zip(_USUAL, usual[name].T, strict=True))
        yield _flaws(name, figures)
        if field.role == "log" or not len(usual[name]):
            continue
        if is_camera(field) and not _MASK.search(name):
            yield from _camera(name, field, figures, others, survey.episodes.first)
            continue
        if _should_change(field):
            yield _constant(name, survey, others)
        if field.dtype.itemsize > 1 and not field.classes and len(usual[name]) >= _FEWEST:
            yield _outliers(name, figures, others)
    yield _lengths(survey, usual[_LENGTHS])


def _flaws(name: str, figures: Array) -> _Findings:
    def text(at: int) -> str:
        rows = figures["flawed"][at]
        return f"{name} has NaN or infinity" + (f" in {rows:,} rows" if rows > 1 else "")

    return _Findings("nan", name, figures["flawed"] > 0, figures["flawed_at"], text)


def _camera(
    name: str, field: Field, figures: Array, others: Columns, first: Array
) -> Iterator[_Findings]:
    """What most episodes have, such as a fade or a pause, counts only if it lasts throughout."""
    low, high = min(0, np.median(others["low"])), np.quantile(others["high"], 0.75)
    is_known = len(others["low"]) >= _FEWEST
    # Bytes have a scale of their own, but a depth camera's 65,535 says nothing about the rest.
    dark = low + _BLACK * (high - low) if field.dtype == np.uint8 or high <= 255 else low
    fades = is_known and np.median(others["dimmest"]) <= dark
    throughout = (figures["low"] <= figures["high"]) & (figures["high"] <= dark)
    black = throughout if fades else figures["dimmest"] <= dark
    yield _Findings(
        "black",
        name,
        black,
        figures["dimmest_at"],
        lambda at: f"{name} is black" + " throughout" * bool(throughout[at]),
    )

    frames = figures["still"].astype(np.int64) + lag_of(field)
    start, pause = figures["still_at"] + 1 - frames, np.median(others["still"]) * is_known
    constant = _never_changes(figures, lag_of(field))
    may_stand = "goal" in name or field.per == "episode"
    frozen = (constant | (frames >= max(_FROZEN_ROWS, _FROZEN_TIMES * pause))) & (not may_stand)
    is_black = black & (start <= figures["dimmest_at"]) & (figures["dimmest_at"] < start + frames)
    yield _Findings(
        "frozen",
        name,
        frozen & ~is_black,
        np.where(constant, np.maximum(start, first), start),
        lambda at: f"{name} froze for {frames[at]:,} frames",
    )


def _should_change(field: Field) -> bool:
    """An action or a state. A flag or a single count may well stay as it is."""
    if field.per == "episode" or field.is_ragged:
        return False
    is_vector = field.dtype != bool and field.row_bytes > field.dtype.itemsize
    is_state = field.role == "observation" and (field.dtype.kind == "f" or is_vector)
    return field.role == "action" or is_state


def _never_changes(figures: Array | Columns, lag: int = 1) -> Array:
    compared = figures["compared"]
    return np.asarray((figures["still"] == compared) & (compared + lag >= _CONSTANT_ROWS))


def _constant(name: str, survey: Survey, others: Columns) -> _Findings:
    """One that stays in most episodes is a task or an unused part, unless it is all there is."""
    figures, (_, first, stop, running) = survey.figures[name], survey.episodes
    is_sole = [field.role for field in survey.fields.values()].count(survey.fields[name].role) == 1
    is_usual = 2 * _never_changes(others).sum() > (others["compared"] + 1 >= _CONSTANT_ROWS).sum()
    found = _never_changes(figures) & ~running & (figures["stop"] == stop)
    return _Findings(
        "constant",
        name,
        found & (is_sole or not is_usual),
        np.maximum(first, figures["low_at"]),
        lambda at: f"{name} never changes",
    )


def _outliers(name: str, figures: Array, others: Columns) -> _Findings:
    spared = len(others["low"]) // 4
    low, high = np.sort(others["low"])[spared], np.sort(others["high"])[-1 - spared]
    margin = _FAR_REWARD * max(1, high - low) if is_reward(name) else _FAR * (high - low)
    below, above = low - figures["low"], figures["high"] - high
    value = np.where(above > below, figures["high"], figures["low"])
    return _Findings(
        "outlier",
        name,
        (np.maximum(below, above) > margin) & (margin > 0),
        np.where(above > below, figures["high_at"], figures["low_at"]),
        lambda at: f"{name} reaches {value[at]:.6g}, where {low:.6g} to {high:.6g} is usual",
    )


def _lengths(survey: Survey, usual: Array) -> _Findings:
    """Early episodes may well be shorter than late ones, so only the rarest tenth can be odd."""
    steps, low, high = survey.episodes.stop - 1, 0.0, np.inf
    if len(usual) >= _FEWEST:
        spared = max(len(usual) // 10, min(3, len(usual) // 4))
        low, high = np.sort(usual)[[spared, -1 - spared]]
    is_short = (steps < low / _FAR_LENGTH) & ~survey.episodes.running
    found = is_short | (steps > max(1, high) * _FAR_LENGTH)
    span = f"{low:,.0f}" + (f" to {high:,.0f}" if low < high else "")
    return _Findings(
        "length",
        None,
        found,
        steps,
        lambda at: f"it has {steps[at]:,} step{'s' * int(steps[at] != 1)}, where {span} is usual",
    )
