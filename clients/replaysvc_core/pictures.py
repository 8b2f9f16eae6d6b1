"""JPEG files, through libjpeg-turbo, which works without the GIL."""

from __future__ import annotations

import functools
import importlib.util
from typing import Any

import numpy as np

from replaysvc_core.arrays import Array
from replaysvc_core.errors import ReplayError
from replaysvc_core.messages import Buffer
from replaysvc_core.strings import objects

_MAX_SIDE = 65_500
_CHANNELS = {"Gray": 1, "YCbCr": 3, "RGB": 3}
_START_OF_SCAN, _END_OF_IMAGE = b"\xff\xda", b"\xff\xd9"
HAS_JPEG = importlib.util.find_spec("simplejpeg") is not None


@functools.cache
def _library() -> Any:
    """simplejpeg is installed with replaysvc only on the Pythons that it has wheels for."""
    if not HAS_JPEG:
        raise ReplayError("JPEG fields need a package that is missing: pip install simplejpeg")
    return importlib.import_module("simplejpeg")


def is_picture(dtype: np.dtype[np.generic], shape: tuple[int, ...]) -> bool:
    """Whether a JPEG file can hold a value of this type: grey or RGB, with channels last."""
    sized = len(shape) > 1 and min(shape) > 0 and max(shape) <= _MAX_SIDE
    return dtype == np.uint8 and sized and shape[2:] in ((), (1,), (3,))


def encode_pictures(rows: Array, quality: int) -> Array:
    """A JPEG file for each picture."""
    pixels = np.ascontiguousarray(rows).reshape(*rows.shape[:3], -1)
    colours = ("GRAY", "Gray") if pixels.shape[3] == 1 else ("RGB", "420")
    return objects([_library().encode_jpeg(p, quality, *colours, fastdct=False) for p in pixels])


@functools.lru_cache(16)
def black(shape: tuple[int, ...]) -> bytes:
    """A file that decodes to zeros, for a row that has no picture."""
    return bytes(encode_pictures(np.zeros((1, *shape), np.uint8), 100)[0])


def header_shape(file: Buffer) -> tuple[int, int, int]:
    """A file's height, width and channels. Raises ValueError unless it is grey or RGB JPEG."""
    try:
        height, width, colours, _ = _library().decode_jpeg_header(file, strict=False)
    except (ValueError, KeyError, IndexError):
        raise ValueError("it is not a JPEG file, or its header is cut off") from None
    if colours not in _CHANNELS or not height * width:
        raise ValueError(f"it is a {colours} JPEG file of {width} x {height}, not grey or RGB")
    return height, width, _CHANNELS[colours]


def whole_shape(file: bytes) -> tuple[int, int, int]:
    """As `header_shape`, but a file that is cut off is refused too."""
    shape = header_shape(file)
    # A thumbnail has these markers as well, so it is the last ones that count.
    if file.rfind(_END_OF_IMAGE) < file.rfind(_START_OF_SCAN):
        raise ValueError("its JPEG file is cut off")
    return shape


def verify(file: bytes) -> None:
    """Raise ValueError unless the whole file can be decoded."""
    try:
        # The smallest grey picture still needs every byte.
        _library().decode_jpeg(file, "GRAY", min_height=1, min_width=1)
    except ValueError as error:
        # Many webcams leave a few bytes between the parts of a sound file.
        if "extraneous bytes" not in str(error):
            raise ValueError(f"its JPEG file is damaged ({error})") from None
        _library().decode_jpeg(file, "GRAY", min_height=1, min_width=1, strict=False)


def decode_picture(file: Buffer, out: Buffer) -> None:
    """Fill all of `out` with the pixels of a file that has been verified, or raise ValueError."""
    height, width, channels = header_shape(file)
    if height * width * channels != len(out):
        raise ValueError("it has the wrong size")
    _library().decode_jpeg(file, "GRAY" if channels == 1 else "RGB", buffer=out, strict=False)


def decode_strictly(file: bytes) -> Array:
    """An RGB or grey picture, the latter with two axes. Raises ValueError at any flaw."""
    if header_shape(file)[2] == 1:
        return np.asarray(_library().decode_jpeg(file, "GRAY"))[..., 0]
    return np.asarray(_library().decode_jpeg(file, "RGB"))


def decode_smaller(file: bytes, shape: tuple[int, ...], divisor: int) -> Array:
    """The picture at a half, a quarter or an eighth of its size, which is far less work."""
    height, width = (-(-side // divisor) for side in shape[:2])
    colours = "RGB" if shape[2:] == (3,) else "GRAY"
    size = {"min_height": height, "min_width": width}
    return np.asarray(_library().decode_jpeg(file, colours, strict=False, **size))
