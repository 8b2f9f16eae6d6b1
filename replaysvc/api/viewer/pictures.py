"""Turns a field's rows into pictures of the size at which they are shown."""

import functools
import zlib
from collections.abc import Iterator

import numpy as np

from replaysvc.api.viewer.queries import PictureQuery, PixelQuery
from replaysvc.api.viewer.rows import VALUE, Rows
from replaysvc.engine.read.layout import PictureLayout, picture_layout
from replaysvc_core.arrays import Array, Columns
from replaysvc_core.checks import brief
from replaysvc_core.errors import InvalidInput
from replaysvc_core.fields import Field
from replaysvc_core.messages import Message
from replaysvc_core.pictures import HAS_JPEG, encode_pictures

_NOT_FINITE = (255, 0, 255)
_QUALITY = 80
# The frames also stay within a few megabytes.
_SAMPLED_FRAMES, _SAMPLED_NUMBERS = 512, 1 << 16
# Zero is no reading if the least other value is above this share of their range, unless it makes
# up more than that share of the pixels.
_APART, _MOST_HOLES = 0.1, 0.5
# The ranges that pictures are usually normalised to, narrowest first.
_USUAL = ((0.0, 1.0), (-0.5, 0.5), (-1.0, 1.0), (0.0, 255.0))
# Bytes that stay below this are labels, and on the whole range would all be black.
_LABELS = 64


def fitted_range(field: Field, sample: Array) -> tuple[float, float]:
    """The values to show as black and as white, so that a few wild ones do not hide the rest."""
    if isinstance(field.classes, int):
        return 0, max(1, field.classes - 1)
    values = sample[np.isfinite(sample)] if field.dtype.kind == "f" else sample.ravel()
    if field.dtype.kind in "biu" and len(values):
        least, most = float(values.min()), float(values.max())
        if field.dtype == np.uint8:
            return 0, most if 0 < most < _LABELS else 255
        if most - least < 256:
            return least, max(most, least + 1)
        # Depth cameras mark a pixel without a reading so.
        values = values[values != np.iinfo(field.dtype).max]
    if not len(values):
        return 0, 1
    # Or they mark it with zero, which then lies apart from the readings.
    readings = values[values != 0] if values.any() else values
    # An odd stride, which is no multiple of 3 either, meets every channel.
    some = readings[:: len(readings) // _SAMPLED_NUMBERS // 6 * 6 + 1].astype(np.float64)
    low, high = np.quantile(some, [0.05, 0.95])
    if low < high:
        with np.errstate(over="ignore"):
            margin = 2 * (high - low)
            near = readings[(readings >= low - margin) & (readings <= high + margin)]
        zeros = 1 - len(readings) / len(values)
        has_zero = zeros > _MOST_HOLES or (zeros and near.min() < _APART * (high - low))
        values = np.array([near.min(), near.max(), *[0] * bool(has_zero)], np.float64)
    low, high = float(values.min()), float(values.max())
    for a, b in _USUAL if field.dtype.kind == "f" else ():
        if (
            a <= low
            and high <= b
            and (high - low > (b - a) / 2 or 3 in field.shape)
            and (b < 255 or high > _LABELS)
        ):
            return a, b
    return (low, high) if low < high else (min(0, low), max(0, high) or 1)


def pictures(rows: Rows, steps: Array, query: PictureQuery) -> Message:
    """Each row's panels, as `pixels` where those compress well enough, and else as JPEG `files`.

    `states` says which rows have none, and `outside` which share of each lies beyond the `range`.
    """
    field = rows.field(query.field)
    if (layout := picture_layout(field, query.apart)) is None:
        raise InvalidInput(f"field {brief(query.field)} is no picture")
    rows.check_size(query.field, len(steps))
    low, high = query.low, query.high
    if low is None or high is None:
        low, high = _range(rows, query)
    if not low < high:
        raise InvalidInput(f"a range needs its low end below its high one, got {low} and {high}")
    factor = max(1, round(layout.width / query.width))
    rows.reserve(9 * len(steps) * layout.panels * layout.height * layout.width // factor**2)
    # As float64, since the field's own type may not hold them.
    ends = np.array([[low], [high]], np.float64)
    shown, states, outside = [], [], []
    whole = field.dtype == np.uint8 and (low, high) == (0, 255)
    for state, panels, rest in _panels(rows, steps, query, layout, factor):
        states.append(state)
        outside.append(0 if whole else np.mean((panels < ends[0]) | (panels > ends[1])))
        shown.append(_shrunk(panels, rest) if whole else _levels(panels, low, high, rest))
    pixels = np.stack(np.broadcast_arrays(*shown))
    header = {"range": (low, high), "shape": pixels.shape[1:], "scale": factor}
    arrays: Columns = {
        "states": np.array(states, np.uint8),
        "outside": np.array(outside, np.float32),
    }
    example = np.ascontiguousarray(pixels[np.argmax(arrays["states"] == VALUE)])
    if example.nbytes > query.budget and HAS_JPEG:
        files = encode_pictures(pixels.reshape(-1, *pixels.shape[2:]), _QUALITY)
        limit = max(query.budget, sum(map(len, files)) // len(pixels))
        if not field.kind.is_exact or len(zlib.compress(example.data, 1)) > limit:
            return Message(header, arrays | {"files": files})
    return Message(header, arrays | {"pixels": pixels})


def pixel(rows: Rows, steps: Array, query: PixelQuery) -> Message:
    """The stored `values` of one pixel's channels."""
    layout = picture_layout(rows.field(query.field), query.apart)
    place = query.panel, query.y, query.x
    if not layout or any(
        at >= size
        for at, size in zip(place, (layout.panels, layout.height, layout.width), strict=True)
    ):
        raise InvalidInput(f"field {brief(query.field)} has no pixel at y {query.y}, x {query.x}")
    array, states = rows.read(steps, query.field)
    return Message({}, {"values": np.array(layout.arrange(array[0])[place]), "states": states})


def _range(rows: Rows, query: PictureQuery) -> tuple[float, float]:
    """Two frames are enough to know a camera, and its first picture is not kept waiting."""
    field = rows.field(query.field)
    sample = functools.partial(rows.sample, query.field, query.episode)
    if (
        field.dtype == np.uint8
        and not field.classes
        and (not field.kind.is_exact or sample(2).max(initial=0) >= _LABELS)
    ):
        return 0, 255
    return fitted_range(field, sample(_SAMPLED_FRAMES))


def _panels(
    rows: Rows, steps: Array, query: PictureQuery, layout: PictureLayout, factor: int
) -> Iterator[tuple[int, Array, int]]:
    """Each row's state, its panels, and the factor by which those are still too large."""
    field = rows.field(query.field)
    if (decode_smaller := field.kind.decode_smaller) and factor > 1 and layout.total == 1:
        divisor = next(n for n in (8, 4, 2) if n <= factor)
        for file, state in zip(*rows.read(steps, query.field, packed=True), strict=True):
            picture = decode_smaller(
                file or field.kind.packed_zeros(field)[0], field.shape, divisor
            )
            yield state, picture[None], factor // divisor
        return
    for _, values in rows.blocks(steps, query.field):
        for row, state in zip(*values, strict=True):
            yield state, layout.arrange(row)[-1 if query.last else 0 :], factor


def _levels(panels: Array, low: float, high: float, factor: int) -> Array:
    """As bytes. A pixel is magenta if any value that it stands for is not finite."""
    with np.errstate(all="ignore"):
        shares = (panels.astype(np.float64) / 2 - low / 2) / (high / 2 - low / 2)
    levels = _shrunk(np.rint(255 * np.nan_to_num(shares).clip(0, 1)).astype(np.uint8), factor)
    if (flaws := np.asarray(~np.isfinite(panels).all(-1))).any():
        for axis in (1, 2):
            flaws = np.logical_or.reduceat(flaws, np.arange(0, flaws.shape[axis], factor), axis)
        levels = np.where(flaws[..., None], np.array(_NOT_FINITE, np.uint8), levels)
    return levels


def _shrunk(panels: Array, factor: int) -> Array:
    """Each square of `factor` by `factor` pixels becomes its mean."""
    if factor == 1:
        return panels
    sums, counts = panels, np.ones((), np.uint32)
    for axis in (1, 2):
        # Adding slices is several times as fast as `np.add.reduceat`.
        lines = np.moveaxis(sums, axis, 0)
        total = lines[::factor].astype(np.uint32)
        for part in (lines[start::factor] for start in range(1, factor)):
            total[: len(part)] += part
        sums = np.moveaxis(total, 0, axis)
        counts = counts[..., None] * np.minimum(len(lines) - factor * np.arange(len(total)), factor)
    return np.asarray((sums + counts[..., None] // 2) // counts[..., None], np.uint8)
