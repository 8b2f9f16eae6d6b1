"""The building blocks of every network, with DreamerV3's initialisation."""

import math
from typing import TypeVar

from torch import Tensor, nn

NORM_EPS = 1e-3

# The deviation of a unit normal that is cut off at ±2.
_TRUNCATED_DEVIATION = 0.8796256610342398

_Layer = TypeVar("_Layer", nn.Linear, nn.Conv2d, nn.ConvTranspose2d)


def init_hidden(layer: _Layer) -> _Layer:
    """Give `layer` truncated normal weights of variance 1 / (average fan)."""
    deviation = math.sqrt(1 / _average_fan(layer.weight)) / _TRUNCATED_DEVIATION
    nn.init.trunc_normal_(layer.weight, std=deviation, a=-2 * deviation, b=2 * deviation)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer


def init_output(layer: _Layer, scale: float = 1.0) -> _Layer:
    """Give `layer` uniform weights of variance `scale` / (average fan)."""
    limit = math.sqrt(3 * scale / _average_fan(layer.weight))
    nn.init.uniform_(layer.weight, -limit, limit)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer


def mlp(inputs: int, width: int, layers: int) -> nn.Sequential:
    """`layers` times linear, layer norm, SiLU."""
    modules: list[nn.Module] = []
    for size in [inputs] + [width] * (layers - 1):
        linear = init_hidden(nn.Linear(size, width, bias=False))
        modules += [linear, nn.LayerNorm(width, eps=NORM_EPS), nn.SiLU()]
    return nn.Sequential(*modules)


def head(inputs: int, width: int, layers: int, outputs: int, scale: float = 1.0) -> nn.Sequential:
    """An MLP and a linear output, which starts at zero if `scale` is 0."""
    return mlp(inputs, width, layers).append(init_output(nn.Linear(width, outputs), scale))


def _average_fan(weight: Tensor) -> float:
    return (weight.shape[0] + weight.shape[1]) / 2 * math.prod(weight.shape[2:])
