"""The actor and the critic, which learn from trajectories that the world model imagines."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from replaysvc_client import InvalidInput
from replaysvc_dreamer._config.schema import Config, ModelConfig
from replaysvc_dreamer._model.distributions import (
    Distribution,
    action_distribution,
    parameter_count,
)
from replaysvc_dreamer._model.inputs import Batch, Inputs
from replaysvc_dreamer._model.networks import Layers, ScalarHead
from replaysvc_dreamer._model.rssm import State
from replaysvc_dreamer._model.world_model import WorldModel
from replaysvc_dreamer.losses import lambda_return, symlog

_PERCENTILES = (0.05, 0.95)


class ActionHead(nn.Module):
    """A state's features -> the distribution of the action to take there."""

    def __init__(self, inputs: Inputs, config: ModelConfig) -> None:
        super().__init__()
        self._action, self._config = inputs.steered_action(), config
        self.network = Layers(config).state_head(parameter_count(self._action))

    def forward(self, features: Tensor) -> Distribution:
        return action_distribution(self.network(features), self._action, self._config)


class ActorCritic(nn.Module):
    """The actor, the critic and its slow copy. `forward` imagines trajectories and gives their
    losses.
    """

    return_range: Tensor
    """Running averages of a low and a high percentile of the returns."""

    def __init__(self, inputs: Inputs, config: Config) -> None:
        super().__init__()
        if not inputs.rewards:
            raise InvalidInput("a policy needs a field named 'reward', and the dataset has none")
        self._config = config.behavior
        self.actor = ActionHead(inputs, config.model)
        self.critic = ScalarHead(config.model.critic_head, config.model)
        self.slow_critic = copy.deepcopy(self.critic).requires_grad_(False)
        self.register_buffer("return_range", torch.zeros(2))

    def forward(
        self, world: WorldModel, states: State, batch: Batch
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The losses of the actor and the critic from every one of `states`, and statistics.

        Changes nothing: `track` does, once the update is known to be good. Each loss has a
        gradient for its own network only.
        """
        config = self._config
        through_dynamics = config.gradient == "dynamics"
        start = State(*(part.detach().flatten(0, 1) for part in states))
        with _frozen(world) if through_dynamics else torch.no_grad():
            features, draws = self._imagine(world, start)
            reward = world.reward(features)
            continuation = world.continuation(features)
            if world.inputs.has_terminal:
                true = 1 - batch["is_terminal"].flatten().float()
                continuation = torch.cat([true.unsqueeze(0), continuation[1:]])
        discount = config.discount * continuation
        fixed = features.detach()
        outputs = self.critic(fixed)
        if through_dynamics:
            with _frozen(self.critic):
                value = self.critic.mean(self.critic(features))
        else:
            value = self.critic.mean(outputs.detach())
        returns = lambda_return(reward, value, discount, config.return_lambda)

        with torch.no_grad():
            weight = torch.cat([torch.ones_like(discount[:1]), discount[:-2]]).cumprod(0)
            slow_value = self.slow_critic.mean(self.slow_critic(fixed[:-1]))
            ordered = returns.flatten().sort().values
            percentiles = torch.stack(
                [ordered[round(p * (len(ordered) - 1))] for p in _PERCENTILES]
            )
            low, high = self.return_range.lerp(percentiles, config.return_range_rate)
        advantage = (returns - value[:-1].detach()) / (high - low).clamp(min=1)
        policy = self.actor(fixed[:-1])
        entropy = policy.entropy()
        objective = advantage if through_dynamics else advantage * policy.log_prob(draws)
        critic_loss = self.critic.loss(outputs[:-1], returns)
        critic_loss = critic_loss + self.critic.loss(outputs[:-1], slow_value)
        losses = {
            "actor": -weight * (objective + config.entropy * entropy),
            "critic": weight * critic_loss,
        }
        statistics = {
            "entropy": entropy,
            "reward": reward[1:],
            "value": value,
            "return_low": percentiles[0],
            "return_high": percentiles[1],
        }
        return losses, statistics

    @torch.no_grad()
    def track(self, low: float, high: float) -> None:
        """After an update, move the range towards its percentiles, and the slow critic."""
        percentiles = self.return_range.new_tensor([low, high])
        self.return_range.lerp_(percentiles, self._config.return_range_rate)
        for slow, fast in zip(self.slow_critic.parameters(), self.critic.parameters(), strict=True):
            slow.lerp_(fast, self._config.slow_critic_rate)

    def _imagine(self, world: WorldModel, state: State) -> tuple[Tensor, Tensor]:
        """The features of `horizon` states, and the draws that led from each to the next."""
        features, draws = [state.features()], []
        for _ in range(self._config.horizon - 1):
            policy = self.actor(features[-1].detach())
            draws.append(policy.draw())
            # symlog, as `Vector.encode` applies it to the stored actions.
            state = world.dynamics.imagine(state, symlog(policy.action(draws[-1])))
            features.append(state.features())
        return torch.stack(features), torch.stack(draws)


@contextmanager
def _frozen(module: nn.Module) -> Iterator[None]:
    """Gradients of what is computed here pass through `module` and leave its parameters alone."""
    module.requires_grad_(False)
    try:
        yield
    finally:
        module.requires_grad_(True)
