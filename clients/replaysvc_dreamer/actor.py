"""Post a Gymnasium environment's episodes to a replay server, under a random policy."""

from __future__ import annotations

import argparse
import itertools
import os
import signal
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from replaysvc_client import Client, InvalidInput, ReplayError, connect
from replaysvc_dreamer.arguments import at_least, require_train_extra

if TYPE_CHECKING:
    import gymnasium


def make_environment(task: str) -> gymnasium.Env[Any, Any]:
    """The environment that `gym:ID` names."""
    require_train_extra("gymnasium")
    import gymnasium

    suite, _, name = task.partition(":")
    if suite != "gym" or not name:
        raise InvalidInput(f"unknown task {task!r}: expected gym:ID, such as gym:CartPole-v1")
    try:
        return gymnasium.make(name)
    except (gymnasium.error.Error, ImportError) as error:
        raise InvalidInput(f"cannot make {task!r}: {error}") from None


def collect(
    client: Client,
    dataset: str,
    env: gymnasium.Env[Any, Any],
    *,
    steps: int = 0,
    rate: float = 0.0,
    seed: int | None = None,
) -> None:
    """Write `steps` steps of `env`, at most `rate` a second. 0 switches either limit off."""
    data = client.dataset(dataset, fields={"action": _action_field(env.action_space)})
    with data.writer() as writer:
        taken, due = 0, time.monotonic()
        for row in _rows(env, seed):
            writer.add(row)
            if row["is_first"]:
                continue
            taken += 1
            if taken == steps:
                return
            if rate:
                # Time lost to a stall is not made up for with a burst.
                now = time.monotonic()
                due = max(due + 1 / rate, now)
                time.sleep(due - now)


def _rows(env: gymnasium.Env[Any, Any], seed: int | None) -> Iterator[dict[str, Any]]:
    """Rows without end. Each holds the action that led to its observation."""
    space = env.action_space
    space.seed(seed)
    # Classes count from zero, wherever a discrete space starts.
    start = getattr(space, "start", None)
    for episode in itertools.count():
        observation, _ = env.reset(seed=None if episode else seed)
        yield {
            **_observation_fields("observation", observation),
            "action": np.zeros(space.shape or (), space.dtype),
            "reward": 0.0,
            "is_first": True,
            "is_last": False,
            "is_terminal": False,
        }
        ended = False
        while not ended:
            action = space.sample()
            observation, reward, terminated, truncated, _ = env.step(action)
            ended = bool(terminated or truncated)
            yield {
                **_observation_fields("observation", observation),
                "action": action if start is None else action - start,
                "reward": float(reward),
                "is_first": False,
                "is_last": ended,
                "is_terminal": bool(terminated),
            }


def _observation_fields(name: str, value: Any) -> dict[str, Any]:
    if isinstance(value, tuple):
        value = dict(enumerate(value))
    if not isinstance(value, Mapping):
        return {name: value}
    fields: dict[str, Any] = {}
    for key, part in value.items():
        fields.update(_observation_fields(f"{name}/{key}", part))
    return fields


def _action_field(space: gymnasium.Space[Any]) -> dict[str, Any]:
    from gymnasium import spaces

    field: dict[str, Any] = {"dtype": str(space.dtype), "shape": list(space.shape or ())}
    if isinstance(space, spaces.Discrete):
        field["classes"] = int(space.n)
    elif isinstance(space, spaces.MultiDiscrete):
        field["classes"] = space.nvec.ravel().tolist()
    elif isinstance(space, spaces.MultiBinary):
        field["classes"] = 2
    elif not isinstance(space, spaces.Box):
        raise InvalidInput(
            f"cannot record the action space {space}: "
            "expected Discrete, MultiDiscrete, MultiBinary or Box"
        )
    return field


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
        token = os.environ.get("REPLAYSVC_TOKEN") or None
        with make_environment(args.task) as env, connect(args.store, token=token) as client:
            print(f"Posting {args.task} to dataset {args.dataset!r}", flush=True)
            collect(client, args.dataset, env, steps=args.steps, rate=args.rate, seed=args.seed)
    except KeyboardInterrupt:
        print("Stopped", flush=True)
    except (ReplayError, OSError) as error:
        print(f"actor: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
