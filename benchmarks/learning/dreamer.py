"""Train an agent through a server with several seeds, and compare it with a random policy.

python -m benchmarks.learning [--task T] [--seeds 3] [--picture FILE] [flags of train ...]
"""

import argparse
import gzip
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import closing
from pathlib import Path

from matplotlib.figure import Figure

from replaysvc_dreamer._config import settings
from replaysvc_dreamer._config.schema import Config
from replaysvc_dreamer._config.yaml_file import read_file
from replaysvc_dreamer._envs.environment import Environment

Lines = list[dict[str, float]]
Curve = list[tuple[float, float]]


def train(logdir: Path, options: list[str]) -> Lines:
    """Run `replaysvc train`, and return its metrics."""
    command = [sys.executable, "-m", "replaysvc", "train", f"--logdir={logdir}", *options]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return read_metrics(logdir)


def read_metrics(logdir: Path) -> Lines:
    return [json.loads(line) for line in (logdir / "metrics.jsonl").read_text().splitlines()]


def read_config(logdir: Path) -> Config:
    return settings.resolve(None, "cpu", [read_file(logdir / "config.yaml")])


def random_return(logdir: Path, episodes: int = 100) -> float:
    config, total = read_config(logdir), 0.0
    with closing(Environment(config.task, config.env)) as env:
        for episode in range(episodes):
            row = env.reset(episode)
            while not row["is_last"]:
                row = env.step(env.random_action())
                total += float(row["reward"])
    return total / episodes


def published_curve(scores: Path, task: str) -> Curve:
    """The median over seeds, by frames, from a file in the `scores` of DreamerV3's repository."""
    returns = defaultdict(list)
    for run in json.loads(gzip.decompress(scores.read_bytes())):
        if run["task"] == task.replace(":", "_"):
            for frames, value in zip(run["xs"], run["ys"], strict=True):
                returns[frames].append(value)
    if not returns:
        raise SystemExit(f"{scores} has no run of {task}")
    return [(frames, statistics.median(values)) for frames, values in sorted(returns.items())]


def draw(config: Config, runs: list[Lines], baseline: float, published: Curve, path: Path) -> None:
    repeat = config.env.action_repeat or (2 if config.task.startswith("dmc:") else 1)
    end = repeat * max(line["steps"] for lines in runs for line in lines)
    figure = Figure(figsize=(10, 3.4), layout="constrained")
    figure.suptitle(config.task)
    panels = {"train/return": "training return", "eval/return": "evaluation return"}
    for axes, (key, label) in zip(figure.subplots(1, 2, sharey=True), panels.items(), strict=True):
        for seed, lines in enumerate(runs):
            points = [(repeat * line["steps"], line[key]) for line in lines if key in line]
            axes.plot(*zip(*points, strict=True), marker=".", label=f"seed {seed}")
        if shown := [point for point in published if point[0] <= end]:
            axes.plot(*zip(*shown, strict=True), color="black", label="published DreamerV3")
        axes.axhline(baseline, color="grey", linestyle="--", label="random")
        axes.set(xlabel="environment steps" if repeat == 1 else "frames", ylabel=label)
        axes.grid(alpha=0.3)
    figure.axes[0].legend()
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("--task", default="gym:CartPole-v1")
    parser.add_argument("--seeds", type=int, choices=range(1, 101), default=3, metavar="N")
    parser.add_argument("--picture", type=Path, help="write the curves to this PNG file")
    parser.add_argument("--published", type=Path, help="draw DreamerV3's scores from this file too")
    parser.add_argument("--keep", type=Path, help="keep each seed's log folder in this one")
    args, options = parser.parse_known_args()
    published = published_curve(args.published, args.task) if args.published else []

    print("| seed | steps | updates | seconds | final evaluation return |\n" + "| --- " * 5 + "|")
    runs, finals = [], []
    with tempfile.TemporaryDirectory(prefix="replaysvc-learning-") as scratch:
        for seed in range(args.seeds):
            started, logdir = time.perf_counter(), Path(args.keep or scratch, str(seed))
            own = [f"--task={args.task}", f"--seed={seed}", f"--store={logdir / 'store'}"]
            runs.append(train(logdir, [*own, "--device=cpu", *options]))
            last = [line for line in runs[-1] if "eval/return" in line][-1]
            finals.append(last["eval/return"])
            print(
                f"| {seed} | {last['steps']:,} | {last['update']:,} "
                f"| {time.perf_counter() - started:.0f} | {finals[-1]:.1f} |",
                flush=True,
            )
        config, baseline = read_config(logdir), random_return(logdir)
    print(f"\nMedian {statistics.median(finals):.1f}; a random policy gets {baseline:.1f}.")
    if args.picture:
        draw(config, runs, baseline, published, args.picture)


if __name__ == "__main__":
    main()
