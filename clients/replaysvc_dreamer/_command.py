"""The flags of `replaysvc train`, and what they start. Imports torch only when it runs."""

import argparse
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from replaysvc_client import Client, InvalidInput, ReplayError, connect
from replaysvc_dreamer._config import settings
from replaysvc_dreamer._config.settings import Settings
from replaysvc_dreamer._supervisor import Interruption


class Needs(NamedTuple):
    """What a role needs of its store: to write to it, and to share it with other processes."""

    writes: bool = False
    """The run collects data, so a store that is missing may be created."""
    shared: bool = False
    """Child processes must reach the store."""


Opened = tuple[Client, dict[str, str]]
"""A client, and the variables that lead a child process to the same store."""


Opener = Callable[[Needs, Interruption], AbstractContextManager[Opened]]


_FLAGS = {
    "task": "gym:ID, dmc:DOMAIN_TASK or crafter (default: train only a world model)",
    "preset": "cpu, size1m to size400m, dmc_proprio, dmc_vision, atari100k or crafter "
    "(default: suits the device)",
    "seed": "seeds everything",
    "updates": "stop after this many updates; 0 for no limit",
    "steps": "stop once the dataset has had this many environment steps",
    "seconds": "stop after training for this long",
    "batch_size": "sequences in a batch",
    "length": "rows in a sequence",
    "min_steps": "wait until the dataset holds this many steps",
    "actors": "actor processes to start",
    "envs": "environments in each actor",
    "precision": "auto, float32, bfloat16 or float16",
    "log_every": "updates between reports",
    "deterministic": "make the same seed give the same run, at a cost in speed",
    "compile": "use torch.compile",
    "check_updates": "stop if an update leaves a network as it was",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--dataset", default="train", help="the dataset to train on (default: %(default)s)")
    add("--logdir", type=Path, help="the learner's folder; a run that it holds is resumed")
    roles = ["all", "learner", "actor", "eval"]
    add("--role", choices=roles, default="all", help="the part to run (default: %(default)s)")
    add("--device", help="cpu, cuda, cuda:1, mps (default: the best for a learner, else cpu)")
    add("--threads", type=at_least(1), help="torch's CPU threads")
    add("--index", type=at_least(0), help="an actor's number, for its seed (default: random)")
    retry_help = "how long to wait for a silent server (default: 60)"
    add("--retry-seconds", type=at_least(0.0), default=60.0, help=retry_help)
    # For a launcher that starts the evaluator itself, and wants the last evaluation in the logs.
    add("--await-evaluator", action="store_true", help=argparse.SUPPRESS)
    add_settings(parser)


def add_settings(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("settings, in rising precedence").add_argument
    add("--config", type=Path, action="append", default=[], metavar="FILE", help="a YAML file")
    for key, meaning in _FLAGS.items():
        flag = "--" + key.replace("_", "-")
        if settings.keys()[key].type is bool:
            add(flag, action="store_const", const="true", help=meaning)
        else:
            add(flag, help=meaning)
    example = "any setting, such as model.hidden=256"
    add("--set", action="append", default=[], metavar="KEY=VALUE", help=example)


def run(args: argparse.Namespace, open_store: Opener, keeps_logs: bool = True) -> int:
    """`keeps_logs` is false if the caller removes the log folder, which is then not named."""
    require_train_extra("torch", "gymnasium", "PIL", "yaml", "tensorboard", "matplotlib")
    layers = read_layers(args)
    with Interruption() as interruption:
        if args.role in ("actor", "eval"):
            from replaysvc_dreamer._roles import follow

            with open_store(Needs(), interruption) as (client, _):
                follow(args, layers, client, interruption)
            print("Done. The learner has finished.")
            return 0
        if args.logdir is None:
            raise InvalidInput("a learner needs a --logdir")
        from replaysvc_dreamer._roles import LearnerSetup

        plan = LearnerSetup(args, layers)
        needs = Needs(plan.collects, plan.starts_processes)
        with open_store(needs, interruption) as (client, variables):
            plan.learn(client, variables, interruption, keeps_logs)
    return 0


@contextmanager
def open_url(url: str, token: str | None, retry_seconds: float) -> Iterator[Opened]:
    with connect(url, token, retry_seconds=retry_seconds) as client:
        # Children get these as variables, because other users can read a process's arguments.
        yield client, {"REPLAYSVC_STORE": url, "REPLAYSVC_TOKEN": token or ""}


def read_layers(args: argparse.Namespace) -> list[Settings]:
    from replaysvc_dreamer._config.yaml_file import read_assignment, read_file

    given = {key: text for key in _FLAGS if (text := getattr(args, key)) is not None}
    flags = {key: settings.parse(key, text) for key, text in given.items()}
    for text in args.set:
        flags |= read_assignment(text)
    return [*map(read_file, args.config), flags]


def at_least(minimum: float) -> Callable[[str], float]:
    """An argparse type: a finite number of the type of `minimum`, and no smaller."""
    kind = type(minimum)

    def parse(text: str) -> float:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if value >= 2**63:
            raise argparse.ArgumentTypeError(f"{text!r} is too large")
        if not value >= minimum:
            noun = "an integer" if kind is int else "a number"
            raise argparse.ArgumentTypeError(f"expected {noun} of at least {minimum}, got {text!r}")
        return value

    return parse


def require_train_extra(*modules: str) -> None:
    """Raise `ReplayError`, with the command that installs them, if any of `modules` is missing."""
    if missing := [module for module in modules if find_spec(module) is None]:
        raise ReplayError(
            f"this command needs {', '.join(missing)} from the train extra: "
            'run pip install ".[train]" in a clone of replaysvc'
        )
