"""One gradient update of the agent at a time. No I/O."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch

# The optimiser would import this later, at a time when Ctrl-C is free to break the import.
from torch import Tensor, nn

from replaysvc_client import ReplayError
from replaysvc_dreamer._config.schema import Config
from replaysvc_dreamer._model.agent import Agent, Outcome
from replaysvc_dreamer._model.inputs import Batch, Inputs
from replaysvc_dreamer._train.devices import CudaGraph, HostCopy, casting
from replaysvc_dreamer._train.distributed import Ranks
from replaysvc_dreamer._train.optimizer import Optimizer

_Pass = tuple[Tensor, dict[str, Tensor], Outcome]
"""One batch's gradient of all parameters, end to end; its metrics; and its outcome."""


class BadUpdate(ReplayError):
    """A loss or a gradient is not finite, or an update has left a network as it was."""


@dataclass
class Update:
    """An update that the device has been given, and may still be working on."""

    number: int
    """Counted from 1."""
    batches: Sequence[Batch]
    outcomes: list[Outcome]
    """One for each batch. Only the last has frames."""
    names: list[str]
    values: HostCopy
    """The metrics of those names."""
    known: dict[str, float] = field(default_factory=dict)
    """The metrics that do not come from the device."""


class Learner:
    """An agent with its optimisers. `update` trains it; so do `start` and, later, `finish`."""

    def __init__(self, inputs: Inputs, config: Config, ranks: Ranks, acts: bool) -> None:
        self._config, self._ranks = config, ranks
        torch.manual_seed(config.seed_for("weights"))
        self.agent = Agent(inputs, config, acts).to(ranks.device)
        ranks.copy_from_leader(self.agent.state_dict().values())
        if config.compile:
            self.agent.compile_parts()
        self._parameters = {k: p for k, p in self.agent.named_parameters() if p.requires_grad}
        self._optimizers = {
            name: Optimizer(part, getattr(config, f"{name}_optimizer"), config.updates)
            for name, part in self.agent.parts().items()
        }
        self._scaler = torch.amp.GradScaler(
            ranks.device.type, enabled=config.precision == "float16"
        )
        self._pass: Callable[[Batch], _Pass] = self._differentiate
        if config.cuda_graph and ranks.device.type == "cuda" and not config.deterministic:
            self._pass = CudaGraph(self._differentiate)
        self.runs_ahead = all(item.can_skip for item in self._optimizers.values()) and not (
            self._scaler.is_enabled() or config.check_updates or config.deterministic
        )
        """Whether `start` returns without waiting for the device."""
        self._good = torch.ones((), dtype=torch.bool, device=ranks.device)
        self.updates = 0

    def update(self, batches: Sequence[Batch]) -> tuple[dict[str, float], list[Outcome]]:
        """Train on the mean gradient of `batches`. Returns metrics, and each one's outcome."""
        update = self.start(batches)
        return self.finish(update), update.outcomes

    def start(self, batches: Sequence[Batch]) -> Update:
        """Give the device an update.

        If a loss is not finite, this or `finish` raises `BadUpdate`, on every rank. Neither that
        update nor one that was started after it has then changed anything.
        """
        # So the update's number is the whole random state, whatever else this process draws.
        torch.manual_seed(self._config.seed_for("update", self._ranks.rank, self.updates))
        measured, outcomes = self._backward(batches)
        for name, optimizer in self._optimizers.items():
            self._scaler.unscale_(optimizer.inner)
            measured[f"grad_norm/{name}"] = optimizer.clip()
        values = self._ranks.mean(torch.stack(list(measured.values())))
        copy = HostCopy({"metrics": values})
        update = Update(self.updates + 1, batches, outcomes, list(measured), copy)
        if self.runs_ahead:
            self._good &= values.isfinite().all()
        if self.runs_ahead or len(self._finite_metrics(update)) == len(measured):
            self._step(dict(zip(measured, values, strict=True)), update.known)
        self._scaler.update()
        self.updates += 1
        return update

    def finish(self, update: Update) -> dict[str, float]:
        """Wait for an update, and return its metrics."""
        metrics = self._finite_metrics(update)
        total = sum(value for name, value in metrics.items() if name.startswith("loss/"))
        return {"loss": total} | metrics | update.known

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
        """Set each parameter's gradient to its mean over the batches of all ranks."""
        gradient, metrics, outcome = self._pass(batches[0])
        outcomes = [outcome]
        for batch in batches[1:]:
            outcomes[-1] = outcomes[-1]._replace(frames={})
            more, measured, outcome = self._pass(batch)
            gradient += more
            metrics = {name: value + measured[name] for name, value in metrics.items()}
            outcomes.append(outcome)
        if len(batches) > 1:
            gradient /= len(batches)
            metrics = {name: value / len(batches) for name, value in metrics.items()}
        parameters = self._parameters.values()
        parts = self._ranks.mean(gradient).split_with_sizes([p.numel() for p in parameters])
        for parameter, part in zip(parameters, parts, strict=True):
            parameter.grad = part.view(parameter.shape)
        return metrics, outcomes

    def _differentiate(self, batch: Batch) -> _Pass:
        """The forward and the backward pass. It changes nothing, so a graph can stand in for it."""
        with casting(self._config, self._ranks.device):
            metrics, outcome = self.agent(batch)
        losses = [value for name, value in metrics.items() if name.startswith("loss/")]
        loss = self._scaler.scale(torch.stack(losses).sum())
        gradients = torch.autograd.grad(loss, list(self._parameters.values()), allow_unused=True)
        for name, gradient in zip(self._parameters, gradients, strict=True):
            if gradient is None:
                raise BadUpdate(
                    f"update {self.updates + 1} did not move {name}, which no loss depends on"
                )
        flat = torch.cat([gradient.flatten() for gradient in gradients])
        return flat, {name: value.detach() for name, value in metrics.items()}, outcome

    def _finite_metrics(self, update: Update) -> dict[str, float]:
        """Waits for the device. Raises `BadUpdate` for any that are not finite and should be."""
        values = zip(update.names, update.values.arrays()["metrics"].tolist(), strict=True)
        metrics = {name: value for name, value in values if math.isfinite(value)}
        broken = [name for name in update.names if name not in metrics]
        terms = [name for name in broken if name.startswith("loss/")]
        # In float16, gradients overflow now and then by design: that step is skipped.
        if terms or (broken and not self._scaler.is_enabled()):
            self.updates = update.number - 1
            self._good.fill_(True)
            raise BadUpdate(
                f"update {update.number}: {', '.join(terms or broken)} is not finite; "
                + _likely_cause(update.batches)
            )
        return metrics

    def _step(self, measured: Mapping[str, Tensor], metrics: dict[str, float]) -> None:
        """Change the weights, and add to `metrics` how."""
        checked = self._networks() if self._config.check_updates else {}
        before = {name: _weights(network) for name, network in checked.items()}
        for name, optimizer in self._optimizers.items():
            optimizer.step(self.updates, self._good)
            metrics[f"rate/{name}"] = optimizer.rate(self.updates)
        if self.agent.behavior is not None:
            ends = [measured[f"imagined/return_{end}"] for end in ("low", "high")]
            self.agent.behavior.track(torch.stack(ends), self._good)
        for name, network in checked.items():
            metrics[f"moved/{name}"] = (_weights(network) != before[name]).float().mean().item()
            # A gradient of exactly zero is no fault: a critic has one until the first reward.
            pushed = any(p.grad is not None and p.grad.any() for p in network.parameters())
            if pushed and not metrics[f"moved/{name}"]:
                raise BadUpdate(f"update {self.updates + 1} did not move {name}")

    def _networks(self) -> dict[str, nn.Module]:
        networks = dict(self.agent.world.named_children()) | self.agent.parts()
        del networks["world"]
        return {name: network for name, network in networks.items() if any(network.children())}


def _weights(network: nn.Module) -> Tensor:
    return torch.cat([parameter.detach().flatten() for parameter in network.parameters()])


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
