"""The actor and the critic, which learn from trajectories that the world model imagines."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn import functional

from replaysvc_client import InvalidInput
from replaysvc_dreamer._config.schema import Config, ModelConfig
from replaysvc_dreamer._model.distributions import (
    Distribution,
    action_distribution,
    parameter_count,
)
from replaysvc_dreamer._model.inputs import Batch, Inputs, masked
from replaysvc_dreamer._model.networks import Layers, ScalarHead
from replaysvc_dreamer._model.rssm import State
from replaysvc_dreamer._model.world_model import WorldModel
from replaysvc_dreamer.losses import lambda_return, symlog

_PERCENTILES = (0.05, 0.95)
_OUTCOMES = ("is_first", "is_terminal", "reward", "sample/set/reward")


class ActionHead(nn.Module):
    """A state's features -> the distribution of the action to take there."""

    def __init__(self, inputs: Inputs, config: ModelConfig) -> None:
        super().__init__()
        self._action, self._config = inputs.steered_action(), config
        self.network = Layers(config).state_head(
            parameter_count(self._action), config.action_init_scale
        )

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
        self._entropy = config.behavior.entropy
        if inputs.steered_action().classes:
            self._entropy *= config.behavior.discrete_entropy_scale
        self.actor = ActionHead(inputs, config.model)
        self.critic = ScalarHead(config.model.critic_head, config.model)
        self.slow_critic = copy.deepcopy(self.critic).requires_grad_(False)
        self.register_buffer("return_range", torch.zeros(2))

    def forward(
        self, world: WorldModel, states: State, batch: Batch
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The losses of the actor and the critic, imagined from `states`, and statistics.

        Changes nothing: `track` does, once the update is known to be good. Only `replay_critic`
        has a gradient for more than its own network: it shapes the world model's states too.
        """
        config = self._config
        through_dynamics = config.gradient == "dynamics"
        rows = (slice(None), slice(-config.starts, None))
        states = State(*(part[rows] for part in states))
        batch = {name: batch[name][rows] for name in _OUTCOMES if name in world.inputs.names}
        alive = torch.ones_like(batch["is_first"], dtype=torch.float32)
        if world.inputs.has_terminal:
            alive = alive - batch["is_terminal"].reshape(alive.shape).float()

        start = State(*(part.detach().flatten(0, 1) for part in states))
        with _frozen(world) if through_dynamics else torch.no_grad():
            features, draws = self._imagine(world, start)
            # The reward for arriving at a start is no part of its return.
            reward = functional.pad(world.reward(features[1:]), (0, 0, 1, 0))
            continuation = torch.cat([alive.reshape(1, -1), world.continuation(features[1:])])
        # Mixed precision keeps its casts of the weights, and those just made carry no gradient.
        torch.clear_autocast_cache()
        discount = config.discount * continuation
        fixed = features.detach()[:-1]
        outputs = self.critic(fixed)
        with _frozen(self.critic):
            if through_dynamics:
                value = self.critic.mean(self.critic(features))
            else:
                value = self.critic.mean(torch.cat([outputs.detach(), self.critic(features[-1:])]))
        returns = lambda_return(reward, value, discount, config.return_lambda)

        with torch.no_grad():
            if config.weighting == "survival":
                weight = torch.cat([continuation[:1], discount[1:-1]]).cumprod(0)
            else:
                weight = torch.cat([torch.ones_like(discount[:1]), discount[:-2]]).cumprod(0)
            slow_value = self.slow_critic.mean(self.slow_critic(fixed))
            ordered = returns.flatten().sort().values
            percentiles = torch.stack(
                [ordered[round(p * (len(ordered) - 1))] for p in _PERCENTILES]
            )
            low, high = self.return_range.lerp(percentiles, config.return_range_rate)
        advantage = (returns - value[:-1].detach()) / (high - low).clamp(min=1)
        policy = self.actor(fixed)
        entropy = policy.entropy()
        objective = advantage if through_dynamics else advantage * policy.log_prob(draws)
        losses = {
            "actor": -weight * (objective + self._entropy * entropy),
            "critic": weight * self.critic.loss(outputs, returns, slow_value),
        }
        if config.replay_critic and alive.shape[1] > 1:
            estimates = (part[0].detach().view_as(alive) for part in (returns, slow_value))
            replayed = self._replay_loss(states, batch, alive, *estimates)
            losses["replay_critic"] = config.replay_critic * replayed
        statistics = {
            "entropy": entropy,
            "reward": reward[1:],
            "value": value,
            "return_low": percentiles[0],
            "return_high": percentiles[1],
        }
        return losses, statistics

    @torch.no_grad()
    def track(self, percentiles: Tensor, good: Tensor) -> None:
        """After an update, move the range towards its percentiles, and the slow critic.

        Nothing changes unless `good`, a bool on the device.
        """
        target = torch.where(good, percentiles, self.return_range)
        self.return_range.lerp_(target, self._config.return_range_rate)
        rate = good * self._config.slow_critic_rate
        for slow, fast in zip(self.slow_critic.parameters(), self.critic.parameters(), strict=True):
            slow.lerp_(fast, rate)

    def _replay_loss(
        self, states: State, batch: Batch, alive: Tensor, imagined: Tensor, slow_value: Tensor
    ) -> Tensor:
        """The critic's loss on real rows [B, T - 1].

        Its target is the λ-return of the real rewards, with each row's `imagined` return as the
        value there.
        """
        config = self._config
        # Not `is_last`, which a dataset may lack, and which says nothing of a stitched sequence.
        arrives = masked(~batch["is_first"].bool(), batch, "reward")
        goes_on = functional.pad(arrives[:, 1:], (0, 1)).float()
        reward = batch["reward"].reshape(*alive.shape, -1).float().sum(-1)
        discount, lambda_ = config.discount * alive, config.return_lambda * goes_on
        returns = lambda_return(reward.T, imagined.T, discount.T, lambda_.T).T
        outputs = self.critic(states.features()[:, :-1])
        return goes_on[:, :-1] * self.critic.loss(outputs, returns, slow_value[:, :-1])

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
