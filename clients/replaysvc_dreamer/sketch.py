"""Draws CartPole, whose own renderer needs pygame and takes longer than the rest of a step."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

_SKY, _TRACK, _CART, _POLE = (238, 242, 247), (150, 160, 175), (40, 62, 104), (226, 128, 44)
# In shares of the picture's side. The pole is longer than life, so that its lean shows.
_TRACK_HEIGHT, _POLE_LENGTH, _METRE = 0.78, 0.52, 0.16


def draw_cartpole(state: Sequence[float], side: int) -> NDArray[np.uint8]:
    """`state` is CartPole's observation: position, speed, angle and angular speed."""
    frame = np.full((side, side, 3), _SKY, np.uint8)
    x = (np.arange(side, dtype=np.float32) + 0.5) / side - (0.5 + float(state[0]) * _METRE)
    y = _TRACK_HEIGHT - (np.arange(side, dtype=np.float32)[:, None] + 0.5) / side
    sine, cosine = float(np.sin(state[2])), float(np.cos(state[2]))
    along, across = x * sine + y * cosine, x * cosine - y * sine

    def paint(colour: tuple[int, int, int], outside: NDArray[Any]) -> None:
        """`outside` is the distance from a shape. Soft edges show moves of less than a pixel."""
        cover = 0.5 - outside * side
        touched = cover > 0
        share = np.minimum(cover[touched], 1)[:, None]
        frame[touched] = frame[touched] * (1 - share) + share * colour + 0.5

    frame[int((_TRACK_HEIGHT + 0.05) * side)] = _TRACK
    paint(_CART, np.maximum(abs(x) - 0.1, abs(y) - 0.05))
    paint(_POLE, np.maximum(abs(across) - 0.02, abs(along - _POLE_LENGTH / 2) - _POLE_LENGTH / 2))
    return frame
