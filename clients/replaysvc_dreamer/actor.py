"""Post a task's episodes to a replay server under a random policy, with no learner or torch."""

from __future__ import annotations

import argparse
import os
import signal
import sys
import time
from collections.abc import Sequence
from contextlib import closing

from replaysvc_client import Client, ReplayError, connect
from replaysvc_core.checks import printable
from replaysvc_dreamer._command import at_least, require_train_extra
from replaysvc_dreamer._config.schema import EnvConfig


def collect(
    client: Client,
    dataset: str,
    task: str,
    *,
    steps: int = 0,
    rate: float = 0.0,
    seed: int | None = None,
) -> None:
    """Write `steps` steps of `task`, at most `rate` a second. 0 switches either limit off."""
    require_train_extra("gymnasium", "PIL")
    from replaysvc_dreamer._envs.environment import Environment

    with (
        closing(Environment(task, EnvConfig())) as env,
        client.dataset(dataset, fields=env.fields).writer(pace=True) as writer,
    ):
        writer.add(env.reset(seed))
        taken, due = 0, time.monotonic()
        while True:
            row = env.step(env.random_action())
            writer.add(row)
            taken += 1
            if taken == steps:
                return
            if row["is_last"]:
                writer.add(env.reset())
            if rate:
                # Time lost to a stall is not made up for with a burst.
                now = time.monotonic()
                due = max(due + 1 / rate, now)
                time.sleep(due - now)


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m replaysvc_dreamer.actor",
        description=__doc__,
        epilog="The bearer token, if the server needs one, is read from REPLAYSVC_TOKEN.",
    )
    store = os.environ.get("REPLAYSVC_STORE")
    add = parser.add_argument
    add("--store", default=store, required=not store, help="the server's URL (REPLAYSVC_STORE)")
    add("--dataset", default="train", help="the dataset to write (default: %(default)s)")
    add("--task", default="gym:CartPole-v1", help="the environment (default: %(default)s)")
    add("--steps", type=at_least(0), default=0, help="stop after this many (default: never)")
    add("--rate", type=at_least(0.0), default=0.0, help="steps a second (default: no limit)")
    add("--seed", type=at_least(0), help="seeds environment and policy (default: random)")
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> int:
    """Run until `--steps`, Ctrl-C or SIGTERM, each of which ends the episode and flushes it."""
    args = _parse(argv)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with connect(args.store) as client:
            print(f"Posting {args.task} to dataset {args.dataset!r}", flush=True)
            collect(
                client, args.dataset, args.task, steps=args.steps, rate=args.rate, seed=args.seed
            )
    except KeyboardInterrupt:
        print("Stopped", flush=True)
    except (ReplayError, OSError) as error:
        print(f"actor: {printable(str(error))}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
