"""The distributions of actions. `torch.distributions` costs more than a small network does."""

import math
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

from replaysvc_dreamer._config.schema import ModelConfig
from replaysvc_dreamer._model.inputs import Vector
from replaysvc_dreamer.losses import mixed_probs

_LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2
# Among hundreds of classes, a floor for each would leave the policy no say.
_MAX_FLOOR_SHARE = 0.2


def draw_one_hot(probs: Tensor, mode: bool = False) -> Tensor:
    """A one-hot draw over the last axis, with straight-through gradients."""
    fixed = probs.detach()
    if mode:
        index = fixed.argmax(-1, keepdim=True)
    elif not fixed.is_cpu:
        # The first of exponential clocks to ring. CUDA's `cumsum` is not always deterministic.
        waits = torch.empty_like(fixed).exponential_()
        index = (fixed / waits).argmax(-1, keepdim=True)
    else:
        # By the inverse CDF: one random number for each draw, not one for each class.
        below = fixed.cumsum(-1)[..., :-1]
        index = (below <= torch.rand_like(fixed[..., :1])).sum(-1, keepdim=True)
    choice = torch.zeros_like(fixed).scatter_(-1, index, 1.0)
    return choice + (probs - fixed) if probs.requires_grad else choice


class Distribution(Protocol):
    """A distribution of actions.

    Over [..., size]. A draw is differentiable, and `action` turns it into what is executed.
    """

    def draw(self, mode: bool = False) -> Tensor: ...
    def action(self, draw: Tensor) -> Tensor: ...
    def log_prob(self, draw: Tensor) -> Tensor: ...
    def entropy(self) -> Tensor: ...


class Categoricals:
    """Independent choices, each one-hot, side by side.

    A share of each is uniform: `unimix`, or more if a class's chance could fall below `floor`.
    """

    def __init__(
        self, logits: Tensor, classes: tuple[int, ...], unimix: float, floor: float = 0.0
    ) -> None:
        self._parts = [
            mixed_probs(part, max(unimix, min(floor * count, _MAX_FLOOR_SHARE)))
            for part, count in zip(logits.split_with_sizes(classes, -1), classes, strict=True)
        ]

    def draw(self, mode: bool = False) -> Tensor:
        return torch.cat([draw_one_hot(probs, mode) for probs in self._parts], -1)

    def action(self, draw: Tensor) -> Tensor:
        return draw

    def log_prob(self, draw: Tensor) -> Tensor:
        return (draw * self._log_probs()).sum(-1)

    def entropy(self) -> Tensor:
        return -(torch.cat(self._parts, -1) * self._log_probs()).sum(-1)

    def _log_probs(self) -> Tensor:
        # Without `unimix`, a probability can round to zero.
        return torch.cat(self._parts, -1).clamp(min=1e-30).log()


class Normal:
    """A normal with its mean in [-1, 1], whose draws are clipped to that range."""

    _mean_limit = 1.0

    def __init__(self, outputs: Tensor) -> None:
        mean, deviation = outputs.float().chunk(2, -1)
        self._mean = self._mean_limit * torch.tanh(mean / self._mean_limit)
        self._deviation = 0.9 * torch.sigmoid(deviation + 2) + 0.1

    def draw(self, mode: bool = False) -> Tensor:
        return self._mean if mode else self._mean + self._deviation * self._noise()

    def action(self, draw: Tensor) -> Tensor:
        # Unlike `clamp`, this lets a gradient pull a clipped action back.
        return draw / draw.detach().abs().clamp(min=1)

    def log_prob(self, draw: Tensor) -> Tensor:
        z = (draw - self._mean) / self._deviation
        return (-z.square() / 2 - self._deviation.log() - _LOG_ROOT_TWO_PI).sum(-1)

    def entropy(self) -> Tensor:
        return (self._deviation.log() + _LOG_ROOT_TWO_PI + 0.5).sum(-1)

    def _noise(self) -> Tensor:
        return torch.randn_like(self._mean)


class TanhNormal(Normal):
    """The tanh of a normal. Draws are kept unsquashed, since tanh rounds to ±1."""

    _mean_limit = 5.0

    def action(self, draw: Tensor) -> Tensor:
        return draw.tanh()

    def log_prob(self, draw: Tensor) -> Tensor:
        return super().log_prob(draw) - _log_tanh_slope(draw)

    def entropy(self) -> Tensor:
        """An unbiased estimate from one draw: there is no closed form."""
        return super().entropy() + _log_tanh_slope(self.draw())


class TruncatedNormal(Normal):
    """A normal conditioned on [-1, 1]."""

    def __init__(self, outputs: Tensor) -> None:
        super().__init__(outputs)
        self._low, self._high = ((end - self._mean) / self._deviation for end in (-1, 1))
        self._mass = _normal_cdf(self._high) - _normal_cdf(self._low)

    def log_prob(self, draw: Tensor) -> Tensor:
        return super().log_prob(draw) - self._mass.log().sum(-1)

    def entropy(self) -> Tensor:
        low, high = (
            z * (-z.square() / 2 - _LOG_ROOT_TWO_PI).exp() for z in (self._low, self._high)
        )
        return super().entropy() + (self._mass.log() + (low - high) / (2 * self._mass)).sum(-1)

    def _noise(self) -> Tensor:
        share = _normal_cdf(self._low) + self._mass * torch.rand_like(self._mean)
        return math.sqrt(2) * torch.erfinv((2 * share - 1).clamp(-0.999999, 0.999999))


def parameter_count(action: Vector) -> int:
    return action.size if action.classes else 2 * action.size


def action_distribution(outputs: Tensor, action: Vector, config: ModelConfig) -> Distribution:
    if action.classes:
        return Categoricals(outputs, action.classes, config.unimix, config.action_floor)
    kinds = {"normal": Normal, "tanh_normal": TanhNormal, "truncated_normal": TruncatedNormal}
    return kinds[config.action_head](outputs)


def _log_tanh_slope(x: Tensor) -> Tensor:
    return (2 * (math.log(2) - x - functional.softplus(-2 * x))).sum(-1)


def _normal_cdf(z: Tensor) -> Tensor:
    return (1 + torch.erf(z / math.sqrt(2))) / 2
