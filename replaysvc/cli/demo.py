"""Train a CartPole agent with a server, an actor, an evaluator and a learner."""

import argparse
import functools
import json
import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from replaysvc.cli import train
from replaysvc_dreamer import _command
from replaysvc_dreamer._command import at_least
from replaysvc_dreamer._config.presets import PRESETS
from replaysvc_dreamer._supervisor import Interruption

# A model this small gains nothing from more threads, and the other processes need cores.
_TRAIN = ["--task=gym:CartPole-v1", "--preset=cpu", "--device=cpu", "--threads=1"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--seconds", type=at_least(0.1), default=180.0, help="train no longer (default: 180)")
    add("--seed", type=at_least(0), default=0, help="seeds everything (default: 0)")
    add("--logdir", type=Path, help="keep the log folder, with the store in it (default: neither)")


def run(args: argparse.Namespace) -> int:
    parser = argparse.ArgumentParser()
    train.add_arguments(parser)
    with tempfile.TemporaryDirectory(prefix="replaysvc-demo-") as scratch:
        # Otherwise torch leaves an empty cache folder among the temporary files.
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", scratch)
        logdir = args.logdir or Path(scratch)
        options = [f"--store={logdir / 'store'}", f"--logdir={logdir}"]
        options += [f"--seconds={args.seconds}", f"--seed={args.seed}"]
        options += [f"--updates={PRESETS['cpu'].updates}", "--set=env.record=true"]
        given = parser.parse_args(_TRAIN + options)
        _command.run(given, functools.partial(_open, given), keeps_logs=args.logdir is not None)
        lines = map(json.loads, (logdir / "metrics.jsonl").read_text().splitlines())
        last = [line for line in lines if "eval/return" in line][-1]
    print(
        f"After {last['steps']:,} steps and {last['update']:,} updates, the agent's evaluation "
        f"return is {last['eval/return']:.0f}. A random policy gets about 21, and the most is 500."
    )
    return 0


@contextmanager
def _open(
    args: argparse.Namespace, needs: _command.Needs, interruption: Interruption
) -> Iterator[_command.Opened]:
    """The store as `train` opens it, with the address of its viewer printed."""
    # The server inherits this. It can only read, and is worthless once the demo has ended.
    token = os.environ["REPLAYSVC_READ_TOKEN"] = secrets.token_hex(12)
    with train.open_store(args, needs, interruption) as (client, variables):
        if url := variables.get("REPLAYSVC_STORE"):
            # A browser keeps what follows the # to itself.
            print(f"Watch the episodes at {url}/#token={token}", flush=True)
        yield client, variables
