"""The whole agent, as a learner trains it, and the part of it that travels to the actors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from replaysvc_client.torch import to_device
from replaysvc_core.fields.names import SET
from replaysvc_dreamer._config.schema import Config, ModelConfig
from replaysvc_dreamer._model.actor_critic import ActionHead, ActorCritic
from replaysvc_dreamer._model.inputs import Batch, Inputs
from replaysvc_dreamer._model.rssm import RSSM, State
from replaysvc_dreamer._model.world_model import Encoder, WorldModel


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
        self.behavior = ActorCritic(inputs, config) if acts else None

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


class Policy(nn.Module):
    """What an actor needs to act: the encoder, the RSSM and the actor network."""

    def __init__(self, inputs: Inputs, encoder: Encoder, dynamics: RSSM, actor: ActionHead) -> None:
        super().__init__()
        # An environment's rows have every field.
        self._inputs, self._names = inputs, [n for n in inputs.names if not n.startswith(SET)]
        self.encoder, self.dynamics, self.actor = encoder, dynamics, actor

    @classmethod
    def untrained(cls, inputs: Inputs, config: ModelConfig) -> Policy:
        encoder = Encoder(inputs, config)
        dynamics = RSSM(config, encoder.size, inputs.action_size)
        return cls(inputs, encoder, dynamics, ActionHead(inputs, config))

    @torch.inference_mode()
    def act(
        self, rows: Sequence[Mapping[str, Any]], state: State | None, mode: bool = False
    ) -> tuple[NDArray[Any], State]:
        """An action [elements] for each environment's newest row, and the state to pass next."""
        arrays = {name: np.array([[row[name]] for row in rows]) for name in self._names}
        batch = to_device(arrays, self.dynamics.start.device)
        states, _ = self.dynamics.observe(
            self.encoder(batch)[0], self._inputs.encode_actions(batch), batch["is_first"], state
        )
        state = State(*(part[:, 0] for part in states))
        distribution = self.actor(state.features())
        action = distribution.action(distribution.draw(mode))
        if classes := self._inputs.steered_action().classes:
            action = torch.stack([part.argmax(-1) for part in action.split(classes, -1)], -1)
        return action.cpu().numpy(), state
