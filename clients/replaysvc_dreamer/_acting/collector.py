"""The actor's role: run environments under the newest policy, and write what happens."""

import time
from contextlib import ExitStack, closing
from typing import Any

import torch
from numpy.typing import NDArray

from replaysvc_client import Client
from replaysvc_dreamer._acting.policy_channel import Subscription
from replaysvc_dreamer._config.schema import Config
from replaysvc_dreamer._envs.environment import Environment
from replaysvc_dreamer._model import latents
from replaysvc_dreamer._model.agent import Policy
from replaysvc_dreamer._model.rssm import State
from replaysvc_dreamer._supervisor import Interruption

_REFRESH_SECONDS = 0.25
# An `add` that takes longer has waited for the learner.
_HELD_SECONDS = 0.005
_REST_FACTOR = 8


class Collector:
    """Steps an actor's environments under a policy, and writes their rows.

    `config.envs` environments and their writer, which `cleanup` closes.
    """

    def __init__(
        self, client: Client, dataset: str, config: Config, index: int, cleanup: ExitStack
    ) -> None:
        self._envs = [
            cleanup.enter_context(closing(Environment(config.task, config.env)))
            for _ in range(config.envs)
        ]
        data = client.dataset(dataset, fields=self._envs[0].fields)
        self._config = config
        if config.replay.latents:
            latents.declare_state(client, dataset, config)
        # The dataset's age is part of the seed, so a restarted actor does not repeat itself.
        identity = ("actor", index, data.info().total_steps)
        torch.manual_seed(config.seed_for(*identity))
        self.writer = cleanup.enter_context(data.writer(pace=True))
        self._rows = [env.reset(config.seed_for(*identity, n)) for n, env in enumerate(self._envs)]
        self._state: State | None = None
        self._actions: list[NDArray[Any]] | None = None

    def step(self, policy: Policy | None) -> None:
        """One step of each environment. Blocks while the actors are ahead of the learner."""
        actions, earlier = self._actions or self._choose(policy), self._rows
        rows = [env.step(action) for env, action in zip(self._envs, actions, strict=True)]
        self._rows = [
            env.reset() if row["is_last"] else row
            for env, row in zip(self._envs, rows, strict=True)
        ]
        # A row is written with its state, so the policy has to see it now.
        self._actions = self._choose(policy) if policy and self._config.replay.latents else None
        for key, row in enumerate(rows):
            # Row 0 waits for its step, so that stopping leaves no episode without one.
            if earlier[key]["is_first"]:
                self.writer.add(earlier[key], key)
            asked = time.monotonic()
            self.writer.add(row, key)
            if (waited := time.monotonic() - asked) > _HELD_SECONDS:
                # Credit taken a few updates at a time costs far fewer requests.
                time.sleep(min(_REST_FACTOR * waited, _REFRESH_SECONDS))

    def _choose(self, policy: Policy | None) -> list[NDArray[Any]]:
        """The action to take at each newest row, which gains its state if those are stored.

        An episode's last row gets none, and needs none: no sequence starts after it.
        """
        if policy is None:
            return [env.random_action() for env in self._envs]
        chosen, self._state = policy.act(self._rows, self._state)
        if self._config.replay.latents:
            for name, values in latents.pack(self._state, self._config.model).items():
                for row, value in zip(self._rows, values.cpu().numpy(), strict=True):
                    row[name] = value
        return list(chosen)


def collect(
    client: Client,
    config: Config,
    index: int,
    subscription: Subscription,
    interruption: Interruption,
) -> None:
    """Act until the learner finishes. If it moves to a fork, start new episodes there."""
    while not subscription.ended:
        dataset = subscription.dataset
        with ExitStack() as cleanup:
            collector = Collector(client, dataset, config, index, cleanup)
            print(f"Posting {config.task} to dataset {dataset!r}", flush=True)
            refreshed = time.monotonic()
            with interruption.allowed():
                while not subscription.ended and subscription.dataset == dataset:
                    interruption.check()
                    collector.step(subscription.policy)
                    if time.monotonic() - refreshed >= _REFRESH_SECONDS:
                        subscription.refresh()
                        refreshed = time.monotonic()
