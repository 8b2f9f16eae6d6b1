"""Images as the store's users expect them: uint8, with channels last."""

import io
from typing import Any

import numpy as np

from replaysvc_client._arrays import Array
from replaysvc_client.errors import InvalidInput

from .columns import Column
from .problems import need

_CHANNELS = (1, 3, 4)
# A smaller grid with few planes is more likely a board than a picture.
_MIN_SIDE = 16
_SAMPLED_ROWS = 8


def is_pixels(column: Column) -> bool:
    shape = column.shape
    return column.dtype == np.uint8 and (
        len(shape) in (3, 4) or (len(shape) == 2 and min(shape) >= _MIN_SIDE)
    )


def channels_last(column: Column, *, usually_first: bool = False) -> Column:
    """With `usually_first`, for tools that stack frames there, any count of channels is moved."""
    if column.dtype != np.uint8 or len(column.shape) != 3:
        return column
    planes, height, width = column.shape
    if usually_first:
        first = height == width or planes < min(height, width)
    else:
        first = planes in _CHANNELS and min(height, width) >= _MIN_SIDE
    return column.map(lambda rows: rows.transpose(0, 2, 3, 1)) if first else column


def floats_as_bytes(column: Column) -> Column:
    """uint8 for an image whose floats are whole numbers up to 255. Others stay as they are."""
    shape = column.shape
    if column.dtype.kind != "f" or len(shape) != 3 or not {shape[0], shape[2]} & {*_CHANNELS}:
        return column
    rows = np.unique(np.linspace(0, column.rows - 1, min(column.rows, _SAMPLED_ROWS), dtype=int))
    frames = [column.read(row, row + 1) for row in rows.tolist()]
    if all(map(_fits_bytes, frames)) and any(frame.max() > 1 for frame in frames):
        return column.map(_to_bytes)
    return column


def decoded(files: Column, extra: str, shape: tuple[int, ...] | None = None) -> Column:
    """Images from a column that has a JPEG or PNG file in each row."""

    def decode(file: Any) -> Array:
        reader = need("PIL.Image", extra)
        with reader.open(io.BytesIO(bytes(file)), formats=["JPEG", "PNG"]) as image:
            return np.asarray(image.convert("RGB") if image.mode == "P" else image)

    dtype = np.dtype(np.uint8)
    if shape is None:
        first = decode(files.read(0, 1)[0])
        dtype, shape = first.dtype, first.shape
    # Pillow leaves out an axis of one channel.
    axes = (None,) if shape[2:] == (1,) else ()

    def fetch(start: int, stop: int) -> Array:
        return np.stack([decode(file) for file in files.read(start, stop)])[(..., *axes)]

    return Column(dtype, shape, files.rows, fetch)


def _fits_bytes(values: Array) -> bool:
    return bool(((values >= 0) & (values <= 255) & (values == np.rint(values))).all())


def _to_bytes(values: Array) -> Array:
    if not _fits_bytes(values):
        raise InvalidInput("its image has values that are not whole numbers from 0 to 255")
    return values.astype(np.uint8)
