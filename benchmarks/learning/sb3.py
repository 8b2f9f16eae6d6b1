"""Train Stable-Baselines3's agents on their own buffer and on ours: their speed, and their returns.

python -m benchmarks.learning.sb3 speed
python -m benchmarks.learning.sb3 learning [--picture FILE]
"""

import argparse
import functools
import statistics
import time
from pathlib import Path
from typing import Any

import numpy as np
import stable_baselines3 as sb3
import torch
from matplotlib.figure import Figure
from stable_baselines3.common.evaluation import evaluate_policy

from benchmarks.common.bench import serving
from benchmarks.common.report import OURS, Report
from benchmarks.common.timing import in_turns
from replaysvc_client.sb3 import ReplayBuffer

_SEEDS, _LEARNING_STEPS = 3, 8000


def _buffers(url: str) -> dict[str, dict[str, Any]]:
    ours = {"replay_buffer_class": ReplayBuffer, "replay_buffer_kwargs": {"store": url}}
    return {"SB3": {}, OURS: ours}


def speed(url: str) -> None:
    """With the agents' default settings."""

    def turn(model: Any, steps: int, seconds: float) -> float:
        started = time.perf_counter()
        model.learn(steps, reset_num_timesteps=False)
        return steps / (time.perf_counter() - started)

    report = Report()
    for agent, task, steps in ((sb3.SAC, "Pendulum-v1", 100), (sb3.DQN, "CartPole-v1", 2000)):
        report.section(f"{agent.__name__} on {task}, whole loop")
        models = {
            label: agent("MlpPolicy", task, seed=0, **options).learn(5 * steps)
            for label, options in _buffers(url).items()
        }
        turns = {label: functools.partial(turn, model, steps) for label, model in models.items()}
        report.rates(in_turns(turns, 21, 0), "steps/s", ("SB3",))
        models[OURS].replay_buffer.close()


def learning(url: str, picture: Path | None) -> None:
    figure = Figure(figsize=(7, 3.4), layout="constrained")
    axes = figure.add_subplot(title="SAC on Pendulum-v1", xlabel="steps", ylabel="episode return")
    for (label, options), colour in zip(_buffers(url).items(), ("#9a9fa6", "#1f6feb"), strict=True):
        finals = []
        for seed in range(_SEEDS):
            small = {"net_arch": [64, 64]}
            model = sb3.SAC(
                "MlpPolicy", "Pendulum-v1", 2e-3, seed=seed, policy_kwargs=small, **options
            )
            episodes = model.learn(_LEARNING_STEPS).ep_info_buffer
            steps, returns = np.cumsum([e["l"] for e in episodes]), [e["r"] for e in episodes]
            smooth = np.convolve(returns, np.ones(5) / 5, "valid")
            axes.plot(steps[4:], smooth, color=colour, label=None if seed else f"{label}'s buffer")
            model.env.seed(100)
            finals.append(evaluate_policy(model, model.env, 30)[0])
            if options:
                model.replay_buffer.close()
        listed = ", ".join(f"{final:.0f}" for final in finals)
        print(f"{label}: {listed}; mean {statistics.mean(finals):.0f}", flush=True)
    axes.legend()
    axes.grid(alpha=0.3)
    if picture:
        figure.savefig(picture, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=("speed", "learning"))
    parser.add_argument("--picture", type=Path, help="write the curves to this PNG file")
    args = parser.parse_args()
    torch.set_num_threads(1)
    with serving(0) as (server, _):
        speed(server.url) if args.what == "speed" else learning(server.url, args.picture)


if __name__ == "__main__":
    main()
