"""One gradient update of the world model at a time. No I/O."""

import math

import torch

# The optimiser would import this later, at a time when Ctrl-C is free to break the import.
import torch._dynamo
from torch import Tensor, nn

from replaysvc_client import ReplayError
from replaysvc_dreamer.config import TrainConfig
from replaysvc_dreamer.inputs import Batch, Inputs
from replaysvc_dreamer.world_model import WorldModel


class NonFiniteLoss(ReplayError):
    """A term of the loss, or the gradient, is NaN or infinite."""


class Learner:
    def __init__(self, inputs: Inputs, config: TrainConfig, device: torch.device) -> None:
        self.model = WorldModel(inputs, config.model).to(device)
        self.optimizer = torch.optim.Adam(
            self.model.parameters(), lr=config.learning_rate, eps=config.adam_eps, fused=True
        )
        self.updates = 0
        self._clip_norm = config.clip_norm

    def update(self, batch: Batch) -> tuple[dict[str, float], dict[str, Tensor]]:
        """Train on one batch, and return its metrics and reconstructed frames.

        Raises `NonFiniteLoss` before the weights change.
        """
        output = self.model(batch)
        terms = torch.stack([term.mean() for term in output.terms.values()])
        self.optimizer.zero_grad()
        torch.autograd.backward(terms.sum())
        norm = nn.utils.clip_grad_norm_(self.model.parameters(), self._clip_norm)

        # One transfer for all the numbers, so an update waits for the device once.
        *values, grad_norm = torch.cat([terms.detach(), norm.view(1)]).tolist()
        losses = {f"loss/{name}": value for name, value in zip(output.terms, values, strict=True)}
        broken = [name for name, value in losses.items() if not math.isfinite(value)]
        if broken or not math.isfinite(grad_norm):
            raise NonFiniteLoss(
                f"update {self.updates + 1}: {', '.join(broken) or 'the gradient'} is not finite; "
                + _likely_cause(batch)
            )
        self.optimizer.step()
        self.updates += 1
        return {"loss": sum(values), **losses, "grad_norm": grad_norm}, output.frames


def choose_device(name: str) -> torch.device:
    """The device of that name, checked, or for "auto" the best that this machine has."""
    if name == "auto":
        if torch.cuda.is_available():
            return torch.device("cuda")
        return torch.device("mps" if torch.backends.mps.is_available() else "cpu")
    try:
        probe = torch.zeros(1, device=name)
        probe.item()
    except (RuntimeError, AssertionError, ImportError) as error:  # what torch raises, by backend
        raise ReplayError(f"cannot use device {name!r}: {str(error).splitlines()[0]}") from None
    return probe.device


def _likely_cause(batch: Batch) -> str:
    fields = [
        repr(name)
        for name, values in batch.items()
        if values.is_floating_point() and not values.isfinite().all()
    ]
    if fields:
        return f"the batch holds NaN or infinity in {', '.join(fields)}"
    return "the batch is finite, so try a lower learning rate"
