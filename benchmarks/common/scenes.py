"""Frames like a robot's camera's: a rendered table with moving balls, and a sensor's noise."""

import itertools
from pathlib import Path

import numpy as np

# In grey levels. It leaves a lossless codec about as little to gain as real footage does.
_NOISE = 2.0
_LIGHT = np.array([-0.4, -0.7, 0.6], np.float32)


def camera(rows: int, height: int, width: int, seed: int = 0) -> np.ndarray:
    """`[rows, height, width, 3]` of uint8, seen from a camera that pans slowly."""
    random = np.random.default_rng(seed)
    y, x = np.mgrid[:height, :width].astype(np.float32) / height
    balls = random.uniform(0.1, 0.9, (7, 7)).astype(np.float32)
    frames = np.empty((rows, height, width, 3), np.uint8)
    for row in range(rows):
        across = x + np.float32(0.002 * row)
        picture = _room(across, y)
        for place, low, size, speed, *colour in balls[balls[:, 1].argsort()]:
            centre = place * width / height + 0.2 * np.sin(row * speed / 9), 0.35 + 0.6 * low
            _draw_ball(picture, x - centre[0], y - centre[1], 0.04 + size / 9, np.array(colour))
        noise = _NOISE * random.standard_normal(picture.shape, np.float32)
        frames[row] = np.clip(255 * picture + noise, 0, 255)
    return frames


def footage(path: Path | None, rows: int, height: int, width: int, seed: int = 0) -> np.ndarray:
    """As `camera`, but from a video file if one is given. It is scaled, and gets the same noise."""
    if path is None:
        return camera(rows, height, width, seed)
    import av

    random = np.random.default_rng(seed)
    with av.open(str(path)) as file:
        frames = itertools.islice(
            itertools.cycle(file.decode(video=0)), 60 * seed, 60 * seed + rows
        )
        pictures = (
            frame.to_ndarray(format="rgb24", height=height, width=width) for frame in frames
        )
        noisy = (p + _NOISE * random.standard_normal(p.shape, np.float32) for p in pictures)
        return np.stack([np.clip(picture, 0, 255).astype(np.uint8) for picture in noisy])


def _room(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """A tiled wall behind a wooden table."""
    joints = ((x * 9 % 1 < 0.05) | (y * 12 % 1 < 0.07))[..., None]
    wall = np.where(joints, 0.35, 0.8 - 0.4 * y[..., None]) * np.array([0.9, 0.95, 1.0])
    grain = np.sin(70 * (x - 0.5) / (y + 0.2) + 3 * np.sin(11 * y))[..., None]
    table = (0.7 + 0.08 * grain) * np.array([0.85, 0.62, 0.4])
    return np.where(y[..., None] < 0.35, wall, table).astype(np.float32)


def _draw_ball(
    picture: np.ndarray, x: np.ndarray, y: np.ndarray, radius: float, colour: np.ndarray
) -> None:
    picture[(x - radius / 2) ** 2 + 5 * (y - radius * 0.8) ** 2 < radius**2] *= 0.6
    inside = x**2 + y**2 < radius**2
    x, y = x[inside] / radius, y[inside] / radius
    normals = np.stack([x, y, np.sqrt(np.maximum(1 - x**2 - y**2, 0))], 1)
    lit = np.maximum(normals @ _LIGHT, 0)[:, None]
    picture[inside] = colour * (0.25 + 0.75 * lit) + 0.5 * lit**40
