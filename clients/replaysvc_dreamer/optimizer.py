"""One network's optimiser, with its schedule and its clipping."""

import math
from collections.abc import Mapping

import torch

# The optimiser would import this later, at a time when Ctrl-C is free to break the import.
import torch._dynamo
from torch import Tensor, nn

from replaysvc_dreamer.config import OptimizerConfig

# Without a floor, adaptive clipping would hold a tensor that starts at zero there.
_SMALLEST_NORM = 1e-3


class Optimizer:
    def __init__(self, module: nn.Module, config: OptimizerConfig, run_updates: int) -> None:
        self._config = config
        self._decay_updates = config.decay_updates or run_updates
        self._parameters = list(module.parameters())
        # Biases and norms do not decay.
        matrices = [p for p in self._parameters if p.ndim > 1]
        others = [p for p in self._parameters if p.ndim <= 1]
        groups = [
            {"params": matrices, "weight_decay": config.weight_decay},
            {"params": others, "weight_decay": 0.0},
        ]
        self.inner: torch.optim.Optimizer
        if config.name in ("adam", "adamw"):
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
        pairs = [(p, p.grad) for p in self._parameters if p.grad is not None]
        norms = torch.stack([torch.linalg.vector_norm(gradient) for _, gradient in pairs])
        if kind == "value":
            nn.utils.clip_grad_value_(self._parameters, limit)
        elif kind == "adaptive":
            for (parameter, gradient), norm in zip(pairs, norms, strict=True):
                allowed = limit * torch.linalg.vector_norm(parameter).clamp(min=_SMALLEST_NORM)
                gradient.div_((norm / allowed).clamp(min=1))
        return norms.square().sum().sqrt()

    def step(self, update: int) -> None:
        for group in self.inner.param_groups:
            group["lr"] = self.rate(update)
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
