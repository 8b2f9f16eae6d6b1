"""A picture of real frames against the model's reconstructions."""

from collections.abc import Mapping, Sequence

import PIL.Image
import PIL.ImageDraw
import torch
from torch import Tensor

from replaysvc_dreamer.inputs import Batch, Image

_SEQUENCES = 3
_COLUMNS = 8
_FRAME_SIDE = 128
_CAPTION_HEIGHT = 18


def comparison(
    images: Sequence[Image], batch: Batch, frames: Mapping[str, Tensor]
) -> PIL.Image.Image:
    """For each image field and a few sequences, a strip of real frames above their decodings."""
    batch_size, length = batch["is_first"].shape
    times = torch.linspace(0, length - 1, min(length, _COLUMNS)).round().long().tolist()
    strips = []
    for image in images:
        real, decoded = image.read(batch), frames[image.name]
        for sequence in range(min(batch_size, _SEQUENCES)):
            rows = [sequence * length + time for time in times]
            strips.append((image.name, _strip(image, real[rows], decoded[rows])))

    width = max(strip.width for _, strip in strips)
    height = sum(_CAPTION_HEIGHT + strip.height for _, strip in strips)
    page = PIL.Image.new("RGB", (width, height), "white")
    top = 0
    for name, strip in strips:
        # The built-in font lacks most scripts, and an escape says more than an empty box.
        caption = f"{name!a}: real above, reconstructed below"
        PIL.ImageDraw.Draw(page).text((2, top + 4), caption, fill="black")
        page.paste(strip, (0, top + _CAPTION_HEIGHT))
        top += _CAPTION_HEIGHT + strip.height
    return page


def _strip(image: Image, real: Tensor, decoded: Tensor) -> PIL.Image.Image:
    pixels = image.show(torch.cat([real, decoded], 2))
    strip = PIL.Image.fromarray(pixels.transpose(0, 1).flatten(1, 2).contiguous().numpy())
    zoom = max(1, _FRAME_SIDE // max(image.height, image.width))
    return strip.resize((strip.width * zoom, strip.height * zoom), PIL.Image.Resampling.NEAREST)
