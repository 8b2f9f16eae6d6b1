"""The building blocks of the agent: MLPs, heads that predict numbers, and image networks."""

import math
from itertools import pairwise
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from replaysvc_dreamer._config.schema import ModelConfig, Scalar
from replaysvc_dreamer._model.inputs import Image
from replaysvc_dreamer.losses import symexp, symlog, twohot_loss, twohot_mean

NORM_EPS = 1e-3
# The deviation of a unit normal that is cut off at ±2.
_TRUNCATED_DEVIATION = 0.8796256610342398
_ACTIVATIONS: dict[str, type[nn.Module]] = {
    "silu": nn.SiLU,
    "relu": nn.ReLU,
    "gelu": nn.GELU,
    "elu": nn.ELU,
    "mish": nn.Mish,
    "tanh": nn.Tanh,
}
_Layer = TypeVar("_Layer", nn.Linear, nn.Conv2d, nn.ConvTranspose2d)
_SMALLEST_SIDE = 4
# Doubling without end would give a camera of 480 x 640 layers of 2,048 channels.
_MAX_DEPTH_FACTOR = 16


class Layers:
    """Makes layers with the configured width, activation and initialisation."""

    def __init__(self, config: ModelConfig) -> None:
        self._config = config

    def activation(self) -> nn.Module:
        return _ACTIVATIONS[self._config.activation]()

    def hidden(self, layer: _Layer) -> _Layer:
        """Give `layer` truncated normal weights of variance 1 / fan, or orthogonal ones."""
        if self._config.init == "orthogonal":
            nn.init.orthogonal_(layer.weight)
        else:
            deviation = math.sqrt(1 / self._fan(layer)) / _TRUNCATED_DEVIATION
            nn.init.trunc_normal_(layer.weight, std=deviation, a=-2 * deviation, b=2 * deviation)
        if layer.bias is not None:
            nn.init.zeros_(layer.bias)
        return layer

    def output(self, layer: _Layer, scale: float = 1.0) -> _Layer:
        """Give `layer` uniform weights of variance `scale` / fan."""
        limit = math.sqrt(3 * scale / self._fan(layer))
        nn.init.uniform_(layer.weight, -limit, limit)
        if layer.bias is not None:
            nn.init.zeros_(layer.bias)
        return layer

    def mlp(self, inputs: int, width: int, layers: int) -> nn.Sequential:
        """`layers` times linear, layer norm, activation."""
        modules: list[nn.Module] = []
        for size in [inputs] + [width] * (layers - 1):
            linear = self.hidden(nn.Linear(size, width, bias=False))
            modules += [linear, nn.LayerNorm(width, eps=NORM_EPS), self.activation()]
        return nn.Sequential(*modules)

    def head(
        self, inputs: int, width: int, layers: int, outputs: int, scale: float = 1.0
    ) -> nn.Sequential:
        """An MLP and a linear output, which starts at zero if `scale` is 0."""
        return self.mlp(inputs, width, layers).append(self.output(nn.Linear(width, outputs), scale))

    def state_head(self, outputs: int, scale: float = 1.0) -> nn.Sequential:
        """A head of the configured size that reads a state's features."""
        config = self._config
        return self.head(config.state_size, config.hidden, config.head_layers, outputs, scale)

    def _fan(self, layer: _Layer) -> float:
        outputs, inputs, *kernel = layer.weight.shape
        if isinstance(layer, nn.ConvTranspose2d):
            inputs, outputs = outputs, inputs
        fan = inputs if self._config.init == "fan_in" else (inputs + outputs) / 2
        return fan * math.prod(kernel)


def regression_loss(kind: str, prediction: Tensor, target: Tensor) -> Tensor:
    """The error of each element. A `symlog_` kind predicts symlog(target)."""
    target = (symlog(target) if kind.startswith("symlog_") else target).detach().float()
    prediction = prediction.float()
    if kind == "huber":
        return functional.huber_loss(prediction, target, reduction="none")
    error = prediction - target
    return error.abs() if kind == "symlog_abs" else error.square()


class ScalarHead(nn.Module):
    """Predicts `count` numbers from a state's features, and at first zeros."""

    def __init__(self, kind: Scalar, config: ModelConfig, count: int = 1) -> None:
        super().__init__()
        self._kind, self._count = kind, count
        outputs = count * (config.bins if kind == "twohot" else 1)
        self.network = Layers(config).state_head(outputs, scale=0.0)

    def forward(self, features: Tensor) -> Tensor:
        """The outputs that `mean` and `loss` take: [..., features] -> [..., count, each]."""
        return torch.unflatten(self.network(features), -1, (self._count, -1))

    def mean(self, outputs: Tensor) -> Tensor:
        """The predicted numbers, summed: [...]."""
        if self._kind == "twohot":
            return twohot_mean(outputs).sum(-1)
        values = outputs.squeeze(-1).float()
        return (symexp(values) if self._kind.startswith("symlog_") else values).sum(-1)

    def loss(self, outputs: Tensor, target: Tensor) -> Tensor:
        """The loss against `target`, summed over the numbers: [...]."""
        target = target.reshape(outputs.shape[:-1])
        if self._kind == "twohot":
            return twohot_loss(outputs, target).sum(-1)
        return regression_loss(self._kind, outputs.squeeze(-1), target).sum(-1)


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
