"""Pictures that JPEG suits, in which the row's number can still be read."""

import io

import numpy as np
from PIL import Image


def frames(rows, height=48, width=64, first=0):
    y, x = np.mgrid[:height, :width]
    number = np.arange(first, first + rows)[:, None, None]
    planes = 2 * x + 0 * number, 3 * y + 0 * number, 0 * x + 5 * number
    return (np.stack(planes, -1) % 250).astype(np.uint8)


def encode(picture, **settings):
    """By Pillow, so that the product's own encoder cannot make the same file."""
    file = io.BytesIO()
    Image.fromarray(picture).save(file, "JPEG", **{"quality": 71} | settings)
    return file.getvalue()


def decode(files):
    return np.stack([np.asarray(Image.open(io.BytesIO(file))) for file in files])


def assert_near(actual, expected, error=3):
    assert (actual.dtype, actual.shape) == (np.uint8, expected.shape)
    by_row = np.abs(actual.astype(int) - expected).reshape(len(actual), -1).mean(1)
    assert by_row.max() < error
