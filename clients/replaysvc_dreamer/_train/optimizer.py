"""The optimiser of one network, with its gradient clipping and its learning rate schedule."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from replaysvc_dreamer._config.schema import OptimizerConfig

# Without a floor, adaptive clipping would hold a tensor that starts at zero there.
_SMALLEST_NORM = 1e-3
_MOMENTUM, _SQUARE_DECAY = 0.9, 0.999


class LaProp(torch.optim.Optimizer):
    """LaProp (Ziyin et al.): Adam that normalises the gradient before its momentum, not after.

    A step is then bounded whatever the gradient's scale, so `eps` can be all but zero. A group's
    moments are flat tensors, kept with its first parameter, so a step takes few operations.
    """

    def __init__(self, groups: list[dict[str, Any]], rate: float, eps: float) -> None:
        super().__init__([group for group in groups if group["params"]], {"lr": rate, "eps": eps})

    @torch.no_grad()
    def step_if(self, good: Tensor) -> None:
        """Take a step, or change nothing if `good`, a bool on the device, is false."""
        taken, bad = good.float(), ~good
        for group in self.param_groups:
            parameters = group["params"]
            gradient = torch.cat([p.grad.flatten() for p in parameters]).masked_fill_(bad, 0)
            if not (state := self.state[parameters[0]]):
                state["count"] = torch.zeros_like(taken)
                state["square"], state["momentum"] = (torch.zeros_like(gradient) for _ in "sm")
            count = state["count"].add_(taken).clamp(min=1)
            square = state["square"].lerp_(gradient.square(), taken * (1 - _SQUARE_DECAY))
            gradient /= (square / (1 - _SQUARE_DECAY**count)).sqrt_().add_(group["eps"])
            # With an `eps` of zero, a weight that has had no gradient yet gives 0 / 0.
            momentum = state["momentum"].lerp_(
                gradient.nan_to_num_(0, 0, 0), taken * (1 - _MOMENTUM)
            )
            rate = taken * group["lr"]
            if group["weight_decay"]:
                torch._foreach_mul_(parameters, 1 - rate * group["weight_decay"])
            changes = (momentum * (rate / (1 - _MOMENTUM**count))).split(
                [p.numel() for p in parameters]
            )
            torch._foreach_sub_(
                parameters, [c.view(p.shape) for c, p in zip(changes, parameters, strict=True)]
            )


class Optimizer:
    """A torch optimiser for one network, with its clipping and its schedule."""

    def __init__(self, module: nn.Module, config: OptimizerConfig, run_updates: int) -> None:
        self._config = config
        self._decay_updates = config.decay_updates or run_updates
        self._parameters: list[Tensor] = list(module.parameters())
        # Biases and norms do not decay.
        matrices = [p for p in self._parameters if p.ndim > 1]
        others = [p for p in self._parameters if p.ndim <= 1]
        groups = [
            {"params": matrices, "weight_decay": config.weight_decay},
            {"params": others, "weight_decay": 0.0},
        ]
        self.inner: torch.optim.Optimizer
        if config.name == "laprop":
            self.inner = LaProp(groups, config.rate, config.eps)
        elif config.name in ("adam", "adamw"):
            kind = torch.optim.Adam if config.name == "adam" else torch.optim.AdamW
            self.inner = kind(groups, config.rate, eps=config.eps, fused=True)
        elif config.name == "rmsprop":
            self.inner = torch.optim.RMSprop(groups, config.rate, eps=config.eps)
        else:
            momentum = 0.9 if config.name == "momentum" else 0.0
            self.inner = torch.optim.SGD(groups, config.rate, momentum)

    def rate(self, update: int) -> float:
        """The rate of the update that follows `update` others."""
        config = self._config
        if update < config.warmup_updates:
            return config.rate * (update + 1) / config.warmup_updates
        if config.schedule == "constant":
            return config.rate
        span = max(1, self._decay_updates - config.warmup_updates)
        done = min(1.0, (update - config.warmup_updates) / span)
        left = 1 - done if config.schedule == "linear" else (1 + math.cos(math.pi * done)) / 2
        return config.rate * (config.final_share + (1 - config.final_share) * left)

    @torch.no_grad()
    def clip(self) -> Tensor:
        """Clip the gradients, and return the norm that they had."""
        kind, limit = self._config.clipping, self._config.clip_at
        if kind == "norm":
            return nn.utils.clip_grad_norm_(self._parameters, limit)
        gradients = [p.grad for p in self._parameters if p.grad is not None]
        norms = torch.stack(torch._foreach_norm(gradients))
        if kind == "value":
            nn.utils.clip_grad_value_(self._parameters, limit)
        elif kind == "adaptive":
            sizes = torch.stack(torch._foreach_norm(self._parameters)).clamp(min=_SMALLEST_NORM)
            torch._foreach_div_(gradients, (norms / (limit * sizes)).clamp(min=1).unbind())
        return norms.square().sum().sqrt()

    @property
    def can_skip(self) -> bool:
        """Whether the device can skip a bad step by itself, so that the host need not look."""
        return isinstance(self.inner, LaProp)

    def step(self, update: int, good: Tensor) -> None:
        """Unless this `can_skip`, the caller must know that `good` is true."""
        for group in self.inner.param_groups:
            group["lr"] = self.rate(update)
        if isinstance(self.inner, LaProp):
            self.inner.step_if(good)
        else:
            self.inner.step()

    def tensors(self) -> dict[str, Tensor]:
        return {
            f"{index}/{name}": value
            for index, state in self.inner.state_dict()["state"].items()
            for name, value in state.items()
            if value is not None
        }

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        """Take the state from `tensors`, and keep the settings of this run."""
        state: dict[int, dict[str, Tensor]] = {}
        for key, value in tensors.items():
            index, name = key.split("/")
            state.setdefault(int(index), {})[name] = value
        self.inner.load_state_dict(self.inner.state_dict() | {"state": state})
