"""The evaluator's role: score the newest policy, and keep the episodes in their own dataset."""

import statistics
import time
from contextlib import ExitStack, closing
from typing import Any

import numpy as np
import torch

from replaysvc_client import Client
from replaysvc_dreamer._acting.policy_channel import Notice, Subscription
from replaysvc_dreamer._config.schema import Config
from replaysvc_dreamer._envs.environment import FRAME_FIELD, Environment, Row
from replaysvc_dreamer._model.agent import Policy
from replaysvc_dreamer._model.rssm import State
from replaysvc_dreamer._supervisor import Interruption

_POLL_SECONDS = 0.25
_FRAME_SIDE = 128


class Evaluator:
    """Plays evaluation episodes with a published policy, and stores them.

    An environment for each episode of an evaluation, which `cleanup` closes.
    """

    def __init__(self, client: Client, dataset: str, config: Config, cleanup: ExitStack) -> None:
        self._config, settings = config, config.evaluation
        self._envs = [
            cleanup.enter_context(
                closing(Environment(config.task, config.env, render=settings.render and not number))
            )
            for number in range(max(1, settings.episodes))
        ]
        self._data = client.dataset(
            evaluation_name(dataset), fields=self._envs[0].fields, max_steps=settings.max_steps
        )
        self._evaluated: int | None = None

    def is_due(self, notice: Notice) -> bool:
        if self._evaluated is None:
            return True
        if notice.finished:
            return notice.update != self._evaluated
        every = self._config.evaluation.every
        return notice.update // every != self._evaluated // every

    def evaluate(self, notice: Notice, policy: Policy | None) -> float:
        """Store one episode of each environment, and return their mean return."""
        episodes = self._play(policy, notice.update)
        returns = [sum(float(row["reward"]) for row in rows) for rows in episodes]
        tags = {"update": notice.update, "steps": notice.steps}
        summary = {
            "mean_return": statistics.fmean(returns),
            "mean_length": statistics.fmean(len(rows) - 1 for rows in episodes),
        }
        # The one with the video goes last and bears the summary, which marks the whole as stored.
        for rows in episodes[1:]:
            self._data.add_episode(_columns(rows), tags=tags)
        self._data.add_episode(_columns(episodes[0]), tags=tags | summary)
        self._evaluated = notice.update
        return summary["mean_return"]

    def _play(self, policy: Policy | None, update: int) -> list[list[Row]]:
        config, settings = self._config, self._config.evaluation
        torch.manual_seed(config.seed_for("evaluation", update))
        episodes = [
            [env.reset(config.seed_for("evaluation", update, number))]
            for number, env in enumerate(self._envs)
        ]
        state: State | None = None
        while True:
            if settings.render and FRAME_FIELD not in episodes[0][-1]:
                episodes[0][-1][FRAME_FIELD] = self._envs[0].render(_FRAME_SIDE)
            if all(rows[-1]["is_last"] for rows in episodes):
                return episodes
            if policy is None:
                actions = [env.random_action() for env in self._envs]
            else:
                newest = [rows[-1] for rows in episodes]
                chosen, state = policy.act(newest, state, mode=not settings.sample)
                actions = list(chosen)
            for env, rows, action in zip(self._envs, episodes, actions, strict=True):
                if not rows[-1]["is_last"]:
                    rows.append(env.step(action))
                    rows[-1]["is_last"] |= len(rows) > settings.time_limit


def evaluate(
    client: Client,
    dataset: str,
    config: Config,
    subscription: Subscription,
    interruption: Interruption,
) -> None:
    """Evaluate now, then every `evaluation.every` updates, and when the learner finishes."""
    with ExitStack() as cleanup:
        evaluator = Evaluator(client, dataset, config, cleanup)
        with interruption.allowed():
            while True:
                notice = subscription.notice
                if notice and evaluator.is_due(notice):
                    mean = evaluator.evaluate(notice, subscription.policy)
                    print(f"update {notice.update:>6}  evaluation return {mean:.1f}", flush=True)
                if subscription.ended:
                    return
                time.sleep(_POLL_SECONDS)
                interruption.check()
                subscription.refresh()


def _columns(rows: list[Row]) -> dict[str, Any]:
    """A log that only some rows have is zero in the others."""
    examples = {name: value for row in rows for name, value in row.items()}
    zeros = {name: np.zeros_like(value) for name, value in examples.items()}
    return {name: np.array([row.get(name, zero) for row in rows]) for name, zero in zeros.items()}


def evaluation_name(dataset: str) -> str:
    return f"{dataset}-eval"
