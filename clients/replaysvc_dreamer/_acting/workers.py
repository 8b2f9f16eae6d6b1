"""The actors and the evaluator that a learner brings along: none, processes, or in step with it."""

from contextlib import ExitStack, closing

import torch

from replaysvc_client import Client, Dataset
from replaysvc_dreamer._acting.collector import Collector
from replaysvc_dreamer._acting.evaluator import Evaluator
from replaysvc_dreamer._acting.policy_channel import Subscription
from replaysvc_dreamer._config.schema import Config
from replaysvc_dreamer._envs.environment import Environment
from replaysvc_dreamer._supervisor import Processes


class Workers:
    """The actors and the evaluator that a learner runs.

    Nobody: whoever collects or evaluates is started separately.
    """

    evaluates = False

    def start(self, cleanup: ExitStack) -> None:
        """Called once the learner has published its settings."""

    def keep_up(self, steps: int) -> None:
        """Called before the learner needs the dataset to have had `steps` steps."""

    def published(self) -> None:
        """Called each time that the learner has published its policy."""


class LaunchedWorkers(Workers):
    """Workers that something else, such as Ray, has started.

    A launcher runs an evaluator, which may have begun before the learner did.
    """

    evaluates = True


class ProcessWorkers(Workers):
    """Actors and an evaluator in child processes of the learner."""

    def __init__(
        self,
        client: Client,
        dataset: str,
        config: Config,
        processes: Processes,
        retry_seconds: float,
    ) -> None:
        # A task that cannot run, or does not fit the dataset, fails here and in plain words.
        render = config.evaluation.render
        with closing(Environment(config.task, config.env, render=render)) as env:
            env.reset(0)
            if render:
                env.render(config.env.image_size)
            client.dataset(dataset, fields=env.fields)
        self._processes, self._actors = processes, config.actors
        self._options = [f"--dataset={dataset}", f"--retry-seconds={retry_seconds}"]
        self.evaluates = config.evaluation.episodes > 0

    def start(self, cleanup: ExitStack) -> None:
        cleanup.enter_context(self._processes)
        for index in range(self._actors):
            self._start(f"actor-{index}", "--role", "actor", "--index", index)
        if self.evaluates:
            self._start("evaluator", "--role", "eval")

    def _start(self, name: str, *options: object) -> None:
        command = ["replaysvc_dreamer", *self._options, *options]
        print(f"Started {name} (pid {self._processes.start(name, lambda: command)})", flush=True)


class LockstepWorkers(Workers):
    """An actor and an evaluator for deterministic runs.

    Takes turns with the learner in its process, so that timing decides nothing.
    """

    def __init__(self, client: Client, dataset: str, config: Config) -> None:
        self._client, self._dataset, self._config = client, dataset, config
        self._subscription = Subscription(client, dataset, torch.device("cpu"))
        self.evaluates = config.evaluation.episodes > 0

    def start(self, cleanup: ExitStack) -> None:
        self._subscription.refresh()
        trained = self._subscription.dataset
        self._collector = Collector(self._client, trained, self._config, 0, cleanup)
        data = self._client.dataset(trained)
        self._steps = data.info().total_steps
        if self._steps and self._lacks_a_window(data):
            self.keep_up(self._steps + self._config.envs * (self._config.length + 1))
        if self.evaluates:
            self._evaluator = Evaluator(self._client, self._dataset, self._config, cleanup)
        self.published()

    def keep_up(self, steps: int) -> None:
        while self._steps < steps:
            self._collector.step(self._subscription.policy)
            self._steps += self._config.envs
        self._collector.writer.flush()

    def published(self) -> None:
        self._subscription.refresh()
        notice = self._subscription.notice
        if self.evaluates and notice and self._evaluator.is_due(notice):
            self._evaluator.evaluate(notice, self._subscription.policy)

    def _lacks_a_window(self, data: Dataset) -> bool:
        """Whether the learner would wait for ever: earlier steps may be many, in short episodes."""
        window = self._config.length + 1
        chained = self._config.replay.mode == "chain"
        return chained and all(episode.rows < window for episode in data.episodes())
