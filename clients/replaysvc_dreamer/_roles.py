"""From the command's arguments to a running learner, actor or evaluator."""

import argparse
import secrets
import time

import torch

from replaysvc_client import Client, InvalidInput
from replaysvc_dreamer._acting.collector import collect
from replaysvc_dreamer._acting.evaluator import evaluate
from replaysvc_dreamer._acting.policy_channel import Subscription
from replaysvc_dreamer._acting.workers import (
    LaunchedWorkers,
    LockstepWorkers,
    ProcessWorkers,
    Workers,
)
from replaysvc_dreamer._config import settings
from replaysvc_dreamer._config.presets import default_preset
from replaysvc_dreamer._config.schema import Config
from replaysvc_dreamer._config.settings import Settings
from replaysvc_dreamer._supervisor import Interruption, Processes
from replaysvc_dreamer._train.checkpoint import read_checkpoint
from replaysvc_dreamer._train.devices import choose_device, configure_torch
from replaysvc_dreamer._train.distributed import join_ranks
from replaysvc_dreamer._train.loop import Training

_POLL_SECONDS = 0.2
_REMINDER_SECONDS = 30.0


class LearnerSetup:
    """What a learner is going to do, worked out before it touches the store."""

    def __init__(self, args: argparse.Namespace, layers: list[Settings]) -> None:
        self._args = args
        self._device = choose_device(args.device or "auto")
        self._saved = read_checkpoint(args.logdir)
        earlier = self._saved.config if self._saved else None
        self._config = config = settings.resolve(earlier, default_preset(self._device.type), layers)
        if earlier:
            settings.require_resumable(earlier, config)
        self._acts = bool(config.task) or args.role == "learner"
        self.collects = bool(config.task) and args.role == "all"
        self.starts_processes = self.collects and not config.deterministic
        _check(config, self._acts, self.collects)

    def learn(
        self,
        client: Client,
        variables: dict[str, str],
        interruption: Interruption,
        keeps_logs: bool,
    ) -> None:
        """`variables` tell a child process the way to the store."""
        args, config = self._args, self._config
        self._configure_torch()
        with join_ranks(self._device) as ranks:
            workers = LaunchedWorkers() if args.await_evaluator else Workers()
            if ranks.leads and self.starts_processes:
                processes = Processes(args.logdir, variables, interruption.abort)
                workers = ProcessWorkers(
                    client, args.dataset, config, processes, args.retry_seconds
                )
            elif ranks.leads and self.collects:
                workers = LockstepWorkers(client, args.dataset, config)
            Training(
                client=client,
                home=args.dataset,
                config=config,
                acts=self._acts,
                ranks=ranks,
                workers=workers,
                logdir=args.logdir,
                saved=self._saved,
                interruption=interruption,
            ).run()
            if ranks.leads and keeps_logs:
                print(f"Finished. The log folder is {args.logdir}", flush=True)

    def _configure_torch(self) -> None:
        config, threads = self._config, self._args.threads
        if not threads and self.starts_processes:
            # Threads that spin on a core that an actor needs slow both down.
            threads = max(1, torch.get_num_threads() - config.actors)
        if threads:
            torch.set_num_threads(threads)
        configure_torch(config)


def _check(config: Config, acts: bool, collects: bool) -> None:
    if config.steps and not acts:
        raise InvalidInput("steps counts environment steps and needs a --task: limit --updates")
    if config.deterministic and collects and not config.replay.ratio:
        raise InvalidInput("a deterministic run with a task needs a replay.ratio above 0")
    if config.replay.recent + config.replay.curious > 1 + 1e-9:
        raise InvalidInput("replay.recent and replay.curious are shares: their sum is at most 1")
    if config.deterministic and collects and config.replay.valid_fraction:
        raise InvalidInput(
            "a deterministic run with a task cannot have a replay.valid_fraction: episodes are "
            "held out by their ids, which are random"
        )
    for name in ("world_optimizer", "actor_optimizer", "critic_optimizer"):
        section = getattr(config, name)
        if section.schedule != "constant" and not (section.decay_updates or config.updates):
            raise InvalidInput(
                f"a {section.schedule} schedule needs updates or {name}.decay_updates"
            )


def follow(
    args: argparse.Namespace, layers: list[Settings], client: Client, interruption: Interruption
) -> None:
    """Be an actor or the evaluator, with the learner's settings under this command's own."""
    torch.set_num_threads(args.threads or 1)
    subscription = Subscription(client, args.dataset, choose_device(args.device or "cpu"))
    next_reminder = 0.0
    with interruption.allowed():
        while True:
            subscription.refresh()
            notice = subscription.notice
            if notice and (args.role == "eval" or not notice.finished):
                break
            if time.monotonic() >= next_reminder:
                print(f"Waiting for a learner on dataset {args.dataset!r}", flush=True)
                next_reminder = time.monotonic() + _REMINDER_SECONDS
            time.sleep(_POLL_SECONDS)
    config = settings.resolve(notice.config, notice.config.preset, layers)
    if not config.task:
        raise InvalidInput("the learner names no task: give --task to it, or to this command")
    if args.role == "eval":
        evaluate(client, args.dataset, config, subscription, interruption)
    else:
        index = secrets.randbits(63) if args.index is None else args.index
        collect(client, config, index, subscription, interruption)
