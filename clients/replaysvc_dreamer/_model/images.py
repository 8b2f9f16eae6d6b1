"""The networks that encode and decode pictures, of each kind in `model.image_networks`.

All take a picture down to about 4 x 4 in stages, and up again:

- `strided` halves it with 4 x 4 convolutions of stride 2.
- `pooled`, DreamerV3's, has 5 x 5 convolutions, with max pooling down and repetition up.
- `patches` is `strided` after a first stage that projects whole patches of 8 x 8 pixels. Large
  maps of few channels are what a CPU is slowest at, and this has none.
"""

import math
from itertools import pairwise
from typing import NamedTuple

from torch import Tensor, nn
from torch.nn import functional

from replaysvc_dreamer._config.schema import ModelConfig
from replaysvc_dreamer._model.inputs import Image
from replaysvc_dreamer._model.networks import BlockLinear, Layers, Norm

_SMALLEST_SIDE = 4
# Doubling without end would give a camera of 480 x 640 layers of 2,048 channels.
_MAX_DEPTH_FACTOR = 16
_MAX_POOLED_DEPTH_FACTOR = 4
_HALVINGS_IN_A_PATCH = 3


class _Map(NamedTuple):
    """The shape of the picture, or of a stage's output."""

    channels: int
    height: int
    width: int
    patch: int = 0
    """The side of the patches that it is made from, if it is not made by a convolution."""


class ImageEncoder(nn.Module):
    """[N, channels, height, width] -> [N, size]."""

    def __init__(self, image: Image, config: ModelConfig) -> None:
        super().__init__()
        layers, maps = Layers(config), _pyramid(image, config)
        self.size = math.prod(maps[-1][:3])
        self.layers = nn.Sequential()
        for large, small in pairwise(maps):
            side, sizes = small.patch or 2, (large.channels, small.channels)
            if large.height % side or large.width % side:
                self.layers.append(nn.ZeroPad2d((0, -large.width % side, 0, -large.height % side)))
            if small.patch:
                linear = layers.linear(side * side * large.channels, small.channels)
                self.layers.append(_FromPatches(linear, side))
            elif config.image_networks == "pooled":
                self.layers.append(layers.hidden(nn.Conv2d(*sizes, 5, 1, 2, bias=layers.bias)))
                self.layers.append(nn.MaxPool2d(2))
            else:
                self.layers.append(layers.hidden(nn.Conv2d(*sizes, 4, 2, 1, bias=layers.bias)))
            self.layers.append(_NormActivation(small.channels, config))

    def forward(self, pixels: Tensor) -> Tensor:
        features: Tensor = self.layers(pixels)
        return features.permute(0, 2, 3, 1).flatten(1)


class ImageDecoder(nn.Module):
    """A state's features [N, size] -> [N, channels, height, width], the encoder's mirror image."""

    def __init__(self, image: Image, config: ModelConfig) -> None:
        super().__init__()
        layers, self._maps = Layers(config), _pyramid(image, config)[::-1]
        self._pooled = config.image_networks == "pooled"
        self.project: nn.Module
        if self._pooled:
            self.project = _BlockProjection(self._maps[0], config)
        else:
            self.project = layers.output(nn.Linear(config.state_size, math.prod(self._maps[0][:3])))
        self.stages = nn.ModuleList()
        *hidden, (small, picture) = pairwise(self._maps)
        for before, after in hidden:
            layer = layers.hidden(self._doubling(before, after, layers.bias))
            self.stages.append(nn.Sequential(layer, _NormActivation(after.channels, config)))
        if small.patch:
            linear = nn.Linear(small.channels, small.patch**2 * picture.channels)
            self.stages.append(_ToPatches(layers.output(linear), small.patch))
        else:
            self.stages.append(layers.output(self._doubling(small, picture, bias=True)))

    def forward(self, features: Tensor) -> Tensor:
        channels, height, width, _ = self._maps[0]
        x: Tensor = self.project(features).view(-1, height, width, channels).permute(0, 3, 1, 2)
        for stage, (_, height, width, _) in zip(self.stages, self._maps[1:], strict=True):
            x = stage(functional.interpolate(x, scale_factor=2.0) if self._pooled else x)
            if x.shape[2:] != (height, width):
                x = x[:, :, :height, :width]
        return x.float().sigmoid() - 0.5 if self._pooled else x

    def _doubling(self, small: _Map, large: _Map, bias: bool) -> nn.Conv2d | nn.ConvTranspose2d:
        if self._pooled:
            return nn.Conv2d(small.channels, large.channels, 5, 1, 2, bias=bias)
        return nn.ConvTranspose2d(small.channels, large.channels, 4, 2, 1, bias=bias)


class _BlockProjection(nn.Module):
    """A state's features -> the smallest map, [N, height, width, channels].

    A dense layer from the GRU's vector would be the largest in the model, so each of its blocks
    fills only its own share of the channels. The latents pass through a narrow layer.
    """

    def __init__(self, shape: _Map, config: ModelConfig) -> None:
        super().__init__()
        layers, size = Layers(config), math.prod(shape[:3])
        self._shape, self._split = shape, config.deterministic
        blocks = math.gcd(config.blocks or 1, config.deterministic, shape.channels)
        self.deterministic = layers.hidden(BlockLinear(config.deterministic, size, blocks))
        self.latents = layers.head(config.latents * config.classes, 2 * config.hidden, 1, size)
        self.finish = nn.Sequential(layers.norm(shape.channels), layers.activation())

    def forward(self, features: Tensor) -> Tensor:
        channels, height, width, _ = self._shape
        blocks = self.deterministic(features[:, : self._split]).unflatten(2, (height, width, -1))
        latents = self.latents(features[:, self._split :]).view(-1, height, width, channels)
        smallest: Tensor = self.finish(latents + blocks.permute(1, 2, 3, 0, 4).flatten(3))
        return smallest


class _FromPatches(nn.Module):
    """Turns each square of `side` pixels into one place of a map, by a linear layer."""

    def __init__(self, linear: nn.Linear, side: int) -> None:
        super().__init__()
        self.linear, self._side = linear, side

    def forward(self, pixels: Tensor) -> Tensor:
        (count, _, height, width), side = pixels.shape, self._side
        lines = pixels.permute(0, 2, 3, 1).reshape(count, height // side, side, width // side, -1)
        places: Tensor = self.linear(lines.transpose(2, 3).flatten(3))
        return places.permute(0, 3, 1, 2)


class _ToPatches(nn.Module):
    """Turns each place of a map into a square of `side` pixels, by a linear layer."""

    def __init__(self, linear: nn.Linear, side: int) -> None:
        super().__init__()
        self.linear, self._side = linear, side

    def forward(self, x: Tensor) -> Tensor:
        (count, _, height, width), side = x.shape, self._side
        lines: Tensor = self.linear(x.permute(0, 2, 3, 1)).view(count, height, width, side, -1)
        pixels = lines.transpose(2, 3).reshape(count, height * side, width * side, -1)
        return pixels.permute(0, 3, 1, 2)


class _NormActivation(Norm):
    """A norm over the channels, then the activation. Channels are adjacent: no copy."""

    def __init__(self, channels: int, config: ModelConfig) -> None:
        super().__init__(channels, config.norm)
        self.activation = Layers(config).activation()

    def forward(self, x: Tensor) -> Tensor:
        active: Tensor = self.activation(super().forward(x.permute(0, 2, 3, 1)))
        return active.permute(0, 3, 1, 2)


def _pyramid(image: Image, config: ModelConfig) -> list[_Map]:
    """The picture, and the output of each stage. Sides are rounded up."""
    halvings = round(math.log2(max(image.height, image.width) / _SMALLEST_SIDE))
    patches = [0] * halvings
    if config.image_networks == "patches":
        joined = min(halvings, _HALVINGS_IN_A_PATCH)
        patches[:joined] = [2**joined]
    maps = [_Map(image.channels, image.height, image.width)]
    for stage, patch in enumerate(patches):
        if config.image_networks == "pooled":
            factor = min(2 + stage, _MAX_POOLED_DEPTH_FACTOR)
        else:
            factor = min(2**stage, _MAX_DEPTH_FACTOR)
        height, width = (math.ceil(side / (patch or 2)) for side in maps[-1][1:3])
        maps.append(_Map(config.image_depth * factor, height, width, patch))
    return maps
