"""The roles that follow a learner: an actor, or the evaluator."""

import argparse
import secrets
import time

import torch

from replaysvc_client import Client, InvalidInput
from replaysvc_dreamer import settings
from replaysvc_dreamer.collection import collect
from replaysvc_dreamer.evaluation import evaluate
from replaysvc_dreamer.interruption import Interruption
from replaysvc_dreamer.publication import Subscription
from replaysvc_dreamer.settings import Settings
from replaysvc_dreamer.team import choose_device

_POLL_SECONDS = 0.2
_REMINDER_SECONDS = 30.0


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
