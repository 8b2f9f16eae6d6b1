"""The building blocks of the agent: layers, MLPs, and heads that predict numbers."""

import math
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from replaysvc_dreamer._config.schema import ModelConfig, Scalar
from replaysvc_dreamer.losses import symexp, symlog, twohot_losses, twohot_mean

_LAYER_NORM_EPS = 1e-3
_RMS_NORM_EPS = 1e-4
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


class BlockLinear(nn.Module):
    """A linear layer whose matrix is block diagonal: [N, inputs] -> [blocks, N, outputs / blocks].

    It has 1 / `blocks` of a dense layer's weights.
    """

    def __init__(self, inputs: int, outputs: int, blocks: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(blocks, inputs // blocks, outputs // blocks))
        self.bias = nn.Parameter(torch.empty(outputs))

    def forward(self, x: Tensor) -> Tensor:
        blocks, inputs, outputs = self.weight.shape
        parts = x.view(-1, blocks, inputs).transpose(0, 1)
        return torch.baddbmm(self.bias.view(blocks, 1, outputs), parts, self.weight)


class Norm(nn.Module):
    """Layer norm or RMS norm over the last axis. RMS norm neither centres nor shifts."""

    def __init__(self, size: int, kind: str) -> None:
        super().__init__()
        self._shape, self._rms = [size], kind == "rms"
        self.weight = nn.Parameter(torch.ones(size))
        if not self._rms:
            self.bias = nn.Parameter(torch.zeros(size))

    def forward(self, x: Tensor) -> Tensor:
        if not self._rms:
            return torch.layer_norm(x, self._shape, self.weight, self.bias, _LAYER_NORM_EPS)
        # In float32 on every device, as CUDA's autocast runs it.
        return torch.rms_norm(x.float(), self._shape, self.weight, _RMS_NORM_EPS)


_Weighted = nn.Linear | nn.Conv2d | nn.ConvTranspose2d | BlockLinear
_Layer = TypeVar("_Layer", bound=_Weighted)


class Layers:
    """Makes layers with the configured width, norm, activation and initialisation."""

    def __init__(self, config: ModelConfig) -> None:
        self._config = config
        self.bias = config.bias
        """Whether a layer before a norm has a bias."""

    def activation(self) -> nn.Module:
        return _ACTIVATIONS[self._config.activation]()

    def norm(self, size: int) -> Norm:
        return Norm(size, self._config.norm)

    def hidden(self, layer: _Layer, fan: float | None = None) -> _Layer:
        """Give `layer` truncated normal weights of variance 1 / fan, or orthogonal ones."""
        if self._config.init == "orthogonal":
            nn.init.orthogonal_(layer.weight)
        else:
            deviation = math.sqrt(1 / (fan or self._fan(layer))) / _TRUNCATED_DEVIATION
            nn.init.trunc_normal_(layer.weight, std=deviation, a=-2 * deviation, b=2 * deviation)
        if layer.bias is not None:
            nn.init.zeros_(layer.bias)
        return layer

    def output(self, layer: _Layer, scale: float = 1.0) -> _Layer:
        """Give `layer` uniform weights of deviation `scale` / √fan."""
        limit = scale * math.sqrt(3 / self._fan(layer))
        nn.init.uniform_(layer.weight, -limit, limit)
        if layer.bias is not None:
            nn.init.zeros_(layer.bias)
        return layer

    def linear(self, inputs: int, outputs: int) -> nn.Linear:
        """A hidden layer, for a norm to follow."""
        return self.hidden(nn.Linear(inputs, outputs, bias=self.bias))

    def mlp(self, inputs: int, width: int, layers: int) -> nn.Sequential:
        """`layers` times linear, norm, activation."""
        modules: list[nn.Module] = []
        for size in [inputs] + [width] * (layers - 1):
            modules += [self.linear(size, width), self.norm(width), self.activation()]
        return nn.Sequential(*modules)

    def head(
        self, inputs: int, width: int, layers: int, outputs: int, scale: float = 1.0
    ) -> nn.Sequential:
        """An MLP and a linear output, which starts at zero if `scale` is 0."""
        return self.mlp(inputs, width, layers).append(self.output(nn.Linear(width, outputs), scale))

    def state_head(
        self, outputs: int, scale: float = 1.0, layers: int = 0, inputs: int = 0
    ) -> nn.Sequential:
        """A head that by default reads all of a state's features, through `head_layers` layers."""
        config = self._config
        inputs, layers = inputs or config.state_size, layers or config.head_layers
        return self.head(inputs, config.hidden, layers, outputs, scale)

    def _fan(self, layer: _Weighted) -> float:
        outputs, inputs, *kernel = layer.weight.shape
        if isinstance(layer, nn.ConvTranspose2d):
            inputs, outputs = outputs, inputs
        elif isinstance(layer, BlockLinear):
            # As if the zeros outside the blocks were weights too.
            blocks, inputs, outputs = layer.weight.shape
            kernel = [blocks]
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

    def __init__(
        self, kind: Scalar, config: ModelConfig, count: int = 1, layers: int = 0, inputs: int = 0
    ) -> None:
        """`layers` and `inputs` are as for `Layers.state_head`."""
        super().__init__()
        self._kind, self._count = kind, count
        self._twohot, self._linear = kind.endswith("twohot"), kind == "symexp_twohot"
        outputs = count * (config.bins if self._twohot else 1)
        self.network = Layers(config).state_head(outputs, 0.0, layers, inputs)

    def forward(self, features: Tensor) -> Tensor:
        """The outputs that `mean` and `loss` take: [..., features] -> [..., count, each]."""
        return torch.unflatten(self.network(features), -1, (self._count, -1))

    def mean(self, outputs: Tensor) -> Tensor:
        """The predicted numbers, summed: [...]."""
        if self._twohot:
            return twohot_mean(outputs, linear=self._linear).sum(-1)
        values = outputs.squeeze(-1).float()
        return (symexp(values) if self._kind.startswith("symlog_") else values).sum(-1)

    def loss(self, outputs: Tensor, *targets: Tensor) -> Tensor:
        """The losses against `targets`, summed over them and over the numbers: [...]."""
        stacked = torch.stack([target.reshape(outputs.shape[:-1]) for target in targets], -1)
        if self._twohot:
            return twohot_losses(outputs, stacked, self._linear).sum(-1)
        return regression_loss(self._kind, outputs.expand_as(stacked), stacked).sum((-2, -1))
