"""The part of the agent that acts: what travels from a learner to its actors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from replaysvc_dreamer.config import ModelConfig
from replaysvc_dreamer.distributions import Distribution, action_distribution, parameter_count
from replaysvc_dreamer.dynamics import Dynamics, State
from replaysvc_dreamer.inputs import Inputs
from replaysvc_dreamer.layers import Layers
from replaysvc_dreamer.world_model import Encoder


class ActionHead(nn.Module):
    """A state's features -> the distribution of the action to take there."""

    def __init__(self, inputs: Inputs, config: ModelConfig) -> None:
        super().__init__()
        self._action, self._config = inputs.steered_action(), config
        self.network = Layers(config).state_head(parameter_count(self._action))

    def forward(self, features: Tensor) -> Distribution:
        return action_distribution(self.network(features), self._action, self._config)


class Policy(nn.Module):
    def __init__(
        self, inputs: Inputs, encoder: Encoder, dynamics: Dynamics, actor: ActionHead
    ) -> None:
        super().__init__()
        self._inputs, self._names = inputs, inputs.names
        self.encoder, self.dynamics, self.actor = encoder, dynamics, actor

    @classmethod
    def untrained(cls, inputs: Inputs, config: ModelConfig) -> Policy:
        encoder = Encoder(inputs, config)
        dynamics = Dynamics(config, encoder.size, inputs.action_size)
        return cls(inputs, encoder, dynamics, ActionHead(inputs, config))

    @torch.inference_mode()
    def act(
        self, rows: Sequence[Mapping[str, Any]], state: State | None, mode: bool = False
    ) -> tuple[NDArray[Any], State]:
        """An action [elements] for each environment's newest row, and the state to pass next."""
        device = self.dynamics.start.device
        batch = {
            name: torch.from_numpy(np.array([[row[name]] for row in rows])).to(device)
            for name in self._names
        }
        states, _ = self.dynamics.observe(
            self.encoder(batch)[0], self._inputs.encode_actions(batch), batch["is_first"], state
        )
        state = State(*(part[:, 0] for part in states))
        distribution = self.actor(state.features())
        action = distribution.action(distribution.draw(mode))
        if classes := self._inputs.steered_action().classes:
            action = torch.stack([part.argmax(-1) for part in action.split(classes, -1)], -1)
        return action.cpu().numpy(), state
