"""One gradient update of the agent at a time. No I/O."""

import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch

# The optimiser would import this later, at a time when Ctrl-C is free to break the import.
import torch._dynamo
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from replaysvc_client import ReplayError
from replaysvc_dreamer._config.schema import Config, OptimizerConfig
from replaysvc_dreamer._model.agent import Agent, Outcome
from replaysvc_dreamer._model.inputs import Batch, Inputs
from replaysvc_dreamer._train.distributed import Ranks

# Without a floor, adaptive clipping would hold a tensor that starts at zero there.
_SMALLEST_NORM = 1e-3


class BadUpdate(ReplayError):
    """A loss or a gradient is not finite, or an update has left a network as it was."""


class Learner:
    """An agent with its optimisers. `update` trains it on one batch."""

    def __init__(self, inputs: Inputs, config: Config, ranks: Ranks, acts: bool) -> None:
        self._config, self._team = config, ranks
        torch.manual_seed(config.seed_for("weights"))
        self.agent = Agent(inputs, config, acts).to(ranks.device)
        if config.compile:
            self.agent.compile_parts()
        self._network = DistributedDataParallel(self.agent) if ranks.size > 1 else self.agent
        self._optimizers = {
            name: Optimizer(part, getattr(config, f"{name}_optimizer"), config.updates)
            for name, part in self.agent.parts().items()
        }
        self._scaler = torch.amp.GradScaler(
            ranks.device.type, enabled=config.precision == "float16"
        )
        self.updates = 0

    def update(self, batches: Sequence[Batch]) -> tuple[dict[str, float], list[Outcome]]:
        """Train on the mean gradient of `batches`. Returns metrics, and each one's outcome.

        Only the last outcome has frames. A loss that is not finite raises `BadUpdate` on every
        rank, before anything changes.
        """
        # So the update's number is the whole random state, whatever else this process draws.
        torch.manual_seed(self._config.seed_for("update", self._team.rank, self.updates))
        measured, outcomes = self._backward(batches)
        for name, optimizer in self._optimizers.items():
            self._scaler.unscale_(optimizer.inner)
            measured[f"grad_norm/{name}"] = optimizer.clip()
        # One transfer for all the numbers, so an update waits for the device once.
        values = self._team.mean(torch.stack(list(measured.values()))).tolist()
        metrics = dict(zip(measured, values, strict=True))

        broken = [name for name, value in metrics.items() if not math.isfinite(value)]
        terms = [name for name in broken if name.startswith("loss/")]
        # In float16, gradients overflow now and then by design: that step is skipped.
        if terms or (broken and not self._scaler.is_enabled()):
            raise BadUpdate(
                f"update {self.updates + 1}: {', '.join(terms or broken)} is not finite; "
                + _likely_cause(batches)
            )
        if not broken:
            self._step(metrics)
        self._scaler.update()
        self.updates += 1
        total = sum(value for name, value in metrics.items() if name.startswith("loss/"))
        return {"loss": total} | {k: v for k, v in metrics.items() if k not in broken}, outcomes

    def tensors(self) -> dict[str, Tensor]:
        """All of the learner's state."""
        groups: dict[str, Mapping[str, Tensor]] = {
            "agent": self.agent.state_dict(),
            "updates": {"count": torch.tensor(self.updates)},
        }
        groups["scaler"] = {k: torch.tensor(v) for k, v in self._scaler.state_dict().items()}
        groups |= {f"{name}_optimizer": item.tensors() for name, item in self._optimizers.items()}
        return {f"{group}/{k}": v for group, items in groups.items() for k, v in items.items()}

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        def group(name: str) -> dict[str, Tensor]:
            inside = (key for key in tensors if key.startswith(f"{name}/"))
            return {key.partition("/")[2]: tensors[key] for key in inside}

        try:
            self.agent.load_state_dict(group("agent"))
        except RuntimeError as error:
            raise ReplayError(
                "the checkpoint is of another dataset's fields or another --role: use another "
                f"--logdir ({str(error).splitlines()[1].strip()[:200]})"
            ) from None
        for name, optimizer in self._optimizers.items():
            optimizer.load(group(f"{name}_optimizer"))
        if scaler := group("scaler"):
            self._scaler.load_state_dict({name: value.item() for name, value in scaler.items()})
        self.updates = int(tensors["updates/count"])

    def _backward(self, batches: Sequence[Batch]) -> tuple[dict[str, Tensor], list[Outcome]]:
        self.agent.zero_grad()
        rows, outcomes = [], []
        for left, batch in zip(reversed(range(len(batches))), batches, strict=True):
            sharing: AbstractContextManager[object] = nullcontext()
            if left and isinstance(self._network, DistributedDataParallel):
                sharing = self._network.no_sync()
            with sharing:
                with casting(self._config, self._team.device):
                    metrics, outcome = self._network(batch)
                losses = [value for name, value in metrics.items() if name.startswith("loss/")]
                torch.autograd.backward(
                    self._scaler.scale(torch.stack(losses).sum() / len(batches))
                )
            rows.append(torch.stack(list(metrics.values())).detach())
            outcomes.append(outcome._replace(frames={}) if left else outcome)
        return dict(zip(metrics, torch.stack(rows).mean(0), strict=True)), outcomes

    def _step(self, metrics: dict[str, float]) -> None:
        checked = self._networks() if self._config.check_updates else {}
        before = {name: _weights(network) for name, network in checked.items()}
        for name, optimizer in self._optimizers.items():
            optimizer.step(self.updates)
            metrics[f"rate/{name}"] = optimizer.rate(self.updates)
        if self.agent.behavior is not None:
            self.agent.behavior.track(
                *(metrics[f"imagined/return_{end}"] for end in ("low", "high"))
            )
        for name, network in checked.items():
            metrics[f"moved/{name}"] = (_weights(network) != before[name]).float().mean().item()
            if stuck := _stuck_part(name, network, moved=metrics[f"moved/{name}"] > 0):
                raise BadUpdate(f"update {self.updates + 1} did not move {stuck}")

    def _networks(self) -> dict[str, nn.Module]:
        networks = dict(self.agent.world.named_children()) | self.agent.parts()
        del networks["world"]
        return {name: network for name, network in networks.items() if any(network.children())}


def casting(config: Config, device: torch.device) -> AbstractContextManager[object]:
    """The run's mixed precision, if it has any."""
    if config.precision == "float32":
        return nullcontext()
    # A cast that was cached while imagining would carry no gradient afterwards.
    return torch.autocast(device.type, getattr(torch, config.precision), cache_enabled=False)


def _weights(network: nn.Module) -> Tensor:
    return torch.cat([parameter.detach().flatten() for parameter in network.parameters()])


def _stuck_part(name: str, network: nn.Module, moved: bool) -> str | None:
    """A gradient of exactly zero is no fault: a critic has one until the first reward."""
    pushed = False
    for key, parameter in network.named_parameters():
        if parameter.grad is None:
            return f"{name}.{key}, which no loss depends on"
        pushed = pushed or bool(parameter.grad.any())
    return name if pushed and not moved else None


def _likely_cause(batches: Sequence[Batch]) -> str:
    fields = {
        repr(name)
        for batch in batches
        for name, values in batch.items()
        if values.is_floating_point() and not values.isfinite().all()
    }
    if fields:
        return f"the batch holds NaN or infinity in {', '.join(sorted(fields))}"
    return "the batch is finite, so try a lower learning rate"


class Optimizer:
    """A torch optimiser for one network, with its clipping and its schedule."""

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
