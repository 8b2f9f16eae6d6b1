"""Every network that a learner trains, as one module for DistributedDataParallel to wrap."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from replaysvc_dreamer.behavior import Behavior
from replaysvc_dreamer.config import Config
from replaysvc_dreamer.dynamics import State
from replaysvc_dreamer.inputs import Batch, Inputs
from replaysvc_dreamer.policy import Policy
from replaysvc_dreamer.world_model import WorldModel


class Outcome(NamedTuple):
    """What the world model made of a batch. No gradients."""

    states: State
    """The posterior states, [B, T, ...]."""
    model_loss: Tensor
    """The sum of the world model's terms, [B, T]."""
    frames: dict[str, Tensor]


class Agent(nn.Module):
    """A world model, with an actor and a critic if it `acts`."""

    def __init__(self, inputs: Inputs, config: Config, acts: bool) -> None:
        super().__init__()
        self.world = WorldModel(inputs, config)
        self.behavior = Behavior(inputs, config) if acts else None

    def forward(self, batch: Batch) -> tuple[dict[str, Tensor], Outcome]:
        """Scalar metrics, of which those under `loss/` are to be minimised, and the outcome."""
        terms, states, frames = self.world(batch)
        model_loss = torch.stack([term.detach().float() for term in terms.values()]).sum(0)
        outcome = Outcome(State(*(part.detach() for part in states)), model_loss, frames)
        statistics: dict[str, Tensor] = {}
        if self.behavior is not None:
            losses, statistics = self.behavior(self.world, states, batch)
            terms |= losses
        metrics = {f"loss/{name}": term.mean() for name, term in terms.items()}
        metrics |= {f"imagined/{name}": item.detach().mean() for name, item in statistics.items()}
        return metrics, outcome

    def parts(self) -> dict[str, nn.Module]:
        """The networks that have an optimiser each."""
        if self.behavior is None:
            return {"world": self.world}
        return {"world": self.world, "actor": self.behavior.actor, "critic": self.behavior.critic}

    def policy(self) -> Policy:
        """A policy that shares this agent's parameters."""
        assert self.behavior is not None
        world = self.world
        return Policy(world.inputs, world.encoder, world.dynamics, self.behavior.actor)

    def compile_parts(self) -> None:
        self.world.dynamics.compile_steps()
        for module in (*self.world.encoder.images, *self.world.image_decoders):
            module.compile(dynamic=False)
