"""Which fields are pictures, and where their pixels are."""

import math
from typing import NamedTuple

import numpy as np

from replaysvc_core.arrays import Array
from replaysvc_core.fields import Field

_MAX_PANELS = 16


class PictureLayout(NamedTuple):
    """Where a field's pixels are: the axes of a stack, then of height, width and channels."""

    axes: tuple[int, ...]
    height: int
    width: int
    # 3 for colour, and 1 for grey.
    channels: int
    # How many pictures a row holds, and how many of them are shown.
    total: int
    panels: int

    def arrange(self, row: Array) -> Array:
        """One row as `[panels, height, width, channels]`."""
        planes = row.transpose(self.axes).reshape(-1, self.channels, self.height, self.width)
        return planes[: self.panels].transpose(0, 2, 3, 1)


def picture_layout(field: Field, apart: bool = False) -> PictureLayout | None:
    """None if it is no picture. `apart` makes each colour a grey picture of its own.

    Height and width are the neighbouring axes that make the largest square. Channels come after
    them or else just before, and any other axis is a stack.
    """
    shape = field.shape
    if len(shape) < 2 or field.role == "action" or 0 in shape or field.is_ragged:
        return None
    y = max(range(len(shape) - 1), key=lambda axis: min(shape[axis : axis + 2]))
    if min(shape[y : y + 2]) < (5 if field.dtype == np.uint8 or len(shape) > 2 else 16):
        return None
    others = [axis for axis in range(len(shape)) if axis not in (y, y + 1)]
    others.sort(key=lambda axis: axis == max((a for a in others if shape[a] == 3), default=None))
    channels = 3 if others and shape[others[-1]] % 3 == 0 and not apart else 1
    total = math.prod(shape[axis] for axis in others) // channels
    size = shape[y], shape[y + 1]
    return PictureLayout((*others, y, y + 1), *size, channels, total, min(total, _MAX_PANELS))
