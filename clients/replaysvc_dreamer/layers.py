"""The building blocks of every network, with the configured activation and initialisation."""

import math
from typing import TypeVar

from torch import nn

from replaysvc_dreamer.config import ModelConfig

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


class Layers:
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
