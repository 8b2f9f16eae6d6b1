"""Predictions of numbers, under a loss that is chosen by name."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from replaysvc_dreamer.config import ModelConfig, Scalar
from replaysvc_dreamer.layers import Layers
from replaysvc_dreamer.losses import symexp, symlog, twohot_loss, twohot_mean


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
