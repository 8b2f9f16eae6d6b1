"""Reduces any number of rows to the columns of a chart, and loses no extreme or NaN on the way."""

import math

import numpy as np

from replaysvc.api.viewer.queries import SeriesQuery
from replaysvc.api.viewer.rows import UNSET, VALUE, Rows
from replaysvc_core.arrays import Array
from replaysvc_core.checks import brief
from replaysvc_core.errors import InvalidInput
from replaysvc_core.fields import Field
from replaysvc_core.messages import Message
from replaysvc_core.ranges import heads

_MAX_LINES = 4
_MAX_CLASSES = 64
# With so few, each is still two pixels high.
_MAX_BANDS = 40
_SAMPLED_ROWS = 2048
# What a column's `marks` may have: a value that is not finite, a spike, and an unset value.
_FLAW, _SPIKE, _UNSET = 1, 2, 4
# In a heat map, the `levels` run from minus this to this, and one below stands for a flaw.
_FULL = 127


def series(rows: Rows, steps: Array, query: SeriesQuery) -> Message:
    """For each column: its `marks`, and each line's `low` and `high` or each band's `levels`.

    A ragged field has one line, of its rows' lengths.
    """
    field = rows.field(query.field)
    width = 1 if field.is_ragged else math.prod(field.shape)
    if not field.kind.is_numeric or not width or any(element >= width for element in query.element):
        raise InvalidInput(f"field {brief(query.field)} has no such numbers to chart")
    rows.check_size(query.field, len(steps))
    elements = query.element or list(range(width))
    columns = min(query.columns, len(steps), max(1, (1 << 21) // len(elements)))
    low, high = np.full((2, columns, len(elements)), np.nan)
    flaws, marks = np.zeros(low.shape, bool), np.zeros(columns, np.uint8)
    classes = np.zeros((columns, _MAX_CLASSES), bool) if _is_discrete(field) else None
    for start, (array, states) in rows.blocks(steps, query.field):
        if field.is_ragged:
            array = np.array([len(row) if np.isfinite(row).all() else np.nan for row in array])
        column = np.arange(start, start + len(array)) * columns // len(steps)
        firsts = np.flatnonzero(heads(column))
        first_columns, values = (
            column[firsts],
            array.reshape(-1, width)[:, elements].astype(np.float64),
        )
        odd = ~np.isfinite(values)
        values[odd | (states != VALUE)[:, None]] = np.nan
        low[first_columns] = np.fmin(low[first_columns], np.fmin.reduceat(values, firsts))
        high[first_columns] = np.fmax(high[first_columns], np.fmax.reduceat(values, firsts))
        flaws[first_columns] |= np.logical_or.reduceat(odd, firsts)
        marks[column[states == UNSET]] |= _UNSET
        if classes is not None:
            known = (values[:, 0] >= 0) & (values[:, 0] < _MAX_CLASSES)
            classes[column[known], values[known, 0].astype(np.int64)] = True
    marks[flaws.any(1)] |= _FLAW
    top = np.fmax.reduce(high, None, initial=0)
    if classes is not None and not (low < 0).any() and top < _MAX_CLASSES:
        count = int(max(top + 1, min(_MAX_CLASSES, np.max(field.classes or 0))))
        levels = _FULL * classes[:, :count].astype(np.int8)
        return Message({"elements": count}, {"marks": marks, "levels": levels})
    if query.element or width <= _MAX_LINES:
        return Message({"lines": elements}, {"marks": marks, "low": low, "high": high})
    sample = rows.sample(query.field, query.episode, _SAMPLED_ROWS).reshape(-1, width)
    levels, spikes = _heat(low, high, sample.astype(np.float64))
    marks[spikes] |= _SPIKE
    bands = np.flatnonzero(heads(np.arange(width) * _MAX_BANDS // width))
    least, most = (ufunc.reduceat(levels, bands, 1) for ufunc in (np.minimum, np.maximum))
    levels = np.where(most >= -least, most, least)
    levels[np.logical_or.reduceat(flaws, bands, 1)] = -_FULL - 1
    return Message({"elements": width}, {"marks": marks, "levels": levels})


def _is_discrete(field: Field) -> bool:
    return (
        not field.is_ragged
        and math.prod(field.shape) == 1
        and bool(field.classes or (field.role == "action" and field.dtype.kind != "f"))
    )


def _heat(low: Array, high: Array, sample: Array) -> tuple[Array, Array]:
    """Each column's most extreme level for each element, and the columns that have a spike.

    An element is on a scale of its own, or the largest would hide the rest. That comes from the
    sample, so it is the same at any zoom. Its centre is zero, unless it keeps away from there.
    """
    sample = np.where(np.isfinite(sample), sample, np.nan) if len(sample) else low
    with np.errstate(all="ignore"):
        # Sorting puts NaN last, and is far quicker than `np.nanquantile`.
        ordered, last = np.sort(sample, 0), np.maximum(np.isfinite(sample).sum(0) - 1, 0)
        places = np.rint(np.array([[0], [0.05], [0.5], [0.95], [1]]) * last).astype(np.int64)
        least, lower, middle, upper, most = np.nan_to_num(np.take_along_axis(ordered, places, 0))
        spread = upper - lower
        # For an element that hardly ever changes, a flag's 1 is no spike.
        margin = np.where(spread > 0, 2 * spread, max(1, 2 * spread.max()))
        spikes = ((low < lower - margin) | (high > upper + margin)).any(1)
        least, most = np.maximum(least, lower - margin), np.minimum(most, upper + margin)
        centre = np.where((least <= 0) & (most >= 0), 0, middle)
        reach = np.maximum(most - centre, centre - least)
        extreme = np.where(high - centre >= centre - low, high, low) - centre
        levels = np.nan_to_num(np.where(reach > 0, extreme / reach, np.sign(extreme))).clip(-1, 1)
    return np.rint(_FULL * levels).astype(np.int8), spikes
