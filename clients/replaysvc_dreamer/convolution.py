"""The encoder and decoder of one image field, of any height and width."""

import math
from itertools import pairwise

from torch import Tensor, nn

from replaysvc_dreamer.inputs import Image
from replaysvc_dreamer.layers import NORM_EPS, Layers

_SMALLEST_SIDE = 4
# Doubling without end would give a camera of 480 x 640 layers of 2,048 channels.
_MAX_DEPTH_FACTOR = 16


class ImageEncoder(nn.Module):
    """[N, channels, height, width] -> [N, size], by stride-2 convolutions down to about 4 x 4."""

    def __init__(self, image: Image, depth: int, layers: Layers) -> None:
        super().__init__()
        shapes = _pyramid(image, depth)
        self.size = math.prod(shapes[-1])
        self.layers = nn.Sequential()
        for (channels, height, width), (outputs, _, _) in pairwise(shapes):
            if height % 2 or width % 2:
                self.layers.append(nn.ZeroPad2d((0, width % 2, 0, height % 2)))
            self.layers.append(layers.hidden(nn.Conv2d(channels, outputs, 4, 2, 1, bias=False)))
            self.layers.append(_NormActivation(outputs, layers))

    def forward(self, pixels: Tensor) -> Tensor:
        features: Tensor = self.layers(pixels)
        return features.permute(0, 2, 3, 1).flatten(1)


class ImageDecoder(nn.Module):
    """[N, inputs] -> [N, channels, height, width], the encoder's mirror image."""

    def __init__(self, image: Image, depth: int, inputs: int, layers: Layers) -> None:
        super().__init__()
        self._shapes = _pyramid(image, depth)[::-1]
        self.project = layers.output(nn.Linear(inputs, math.prod(self._shapes[0])))
        self.stages = nn.ModuleList()
        *hidden, last = pairwise(shape[0] for shape in self._shapes)
        for channels, outputs in hidden:
            layer = layers.hidden(nn.ConvTranspose2d(channels, outputs, 4, 2, 1, bias=False))
            self.stages.append(nn.Sequential(layer, _NormActivation(outputs, layers)))
        self.stages.append(layers.output(nn.ConvTranspose2d(*last, 4, 2, 1)))

    def forward(self, state: Tensor) -> Tensor:
        channels, height, width = self._shapes[0]
        x: Tensor = self.project(state).view(-1, height, width, channels).permute(0, 3, 1, 2)
        for stage, (_, height, width) in zip(self.stages, self._shapes[1:], strict=True):
            x = stage(x)
            if x.shape[2:] != (height, width):
                x = x[:, :, :height, :width]
        return x


class _NormActivation(nn.LayerNorm):
    """Layer norm over the channels, then the activation. Channels are adjacent: no copy."""

    def __init__(self, channels: int, layers: Layers) -> None:
        super().__init__(channels, eps=NORM_EPS)
        self.activation = layers.activation()

    def forward(self, x: Tensor) -> Tensor:
        active: Tensor = self.activation(super().forward(x.permute(0, 2, 3, 1)))
        return active.permute(0, 3, 1, 2)


def _pyramid(image: Image, depth: int) -> list[tuple[int, int, int]]:
    """(channels, height, width) of the image and after each halving, which rounds up."""
    stages = round(math.log2(max(image.height, image.width) / _SMALLEST_SIDE))
    shapes = [(image.channels, image.height, image.width)]
    for stage in range(stages):
        _, height, width = shapes[-1]
        channels = depth * min(2**stage, _MAX_DEPTH_FACTOR)
        shapes.append((channels, (height + 1) // 2, (width + 1) // 2))
    return shapes
