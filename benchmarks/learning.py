"""Train an agent through a server with several seeds, and compare it with a random policy.

python -m benchmarks.learning [--task T] [--seeds 3] [--picture FILE] [flags of train ...]
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from matplotlib.figure import Figure

from replaysvc_dreamer._config import settings
from replaysvc_dreamer._config.yaml_file import read_file
from replaysvc_dreamer._envs.environment import Environment

Lines = list[dict[str, float]]


def train(task: str, seed: int, logdir: Path, options: list[str]) -> Lines:
    command = [sys.executable, "-m", "replaysvc", "train", f"--task={task}", f"--seed={seed}"]
    command += [f"--store={logdir / 'store'}", f"--logdir={logdir}", "--device=cpu", "--threads=1"]
    subprocess.run(command + options, check=True, stdout=subprocess.DEVNULL)
    return [json.loads(line) for line in (logdir / "metrics.jsonl").read_text().splitlines()]


def random_return(logdir: Path, episodes: int = 100) -> float:
    config = settings.resolve(None, "tiny", [read_file(logdir / "config.yaml")])
    total = 0.0
    with closing(Environment(config.task, config.env)) as env:
        for episode in range(episodes):
            row = env.reset(episode)
            while not row["is_last"]:
                row = env.step(env.random_action())
                total += float(row["reward"])
    return total / episodes


def draw(task: str, runs: list[Lines], baseline: float, path: Path) -> None:
    figure = Figure(figsize=(10, 3.4), layout="constrained")
    figure.suptitle(task)
    panels = {"train/return": "training return", "eval/return": "evaluation return"}
    for axes, (key, label) in zip(figure.subplots(1, 2, sharey=True), panels.items(), strict=True):
        for seed, lines in enumerate(runs):
            points = [(line["steps"], line[key]) for line in lines if key in line]
            axes.plot(*zip(*points, strict=True), marker=".", label=f"seed {seed}")
        axes.axhline(baseline, color="grey", linestyle="--", label="random")
        axes.set(xlabel="environment steps", ylabel=label)
        axes.grid(alpha=0.3)
    figure.axes[0].legend()
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("--task", default="gym:CartPole-v1")
    parser.add_argument("--seeds", type=int, choices=range(1, 101), default=3, metavar="N")
    parser.add_argument("--picture", type=Path, help="write the curves to this PNG file")
    args, options = parser.parse_known_args()

    print("| seed | steps | updates | seconds | final evaluation return |\n" + "| --- " * 5 + "|")
    runs, finals = [], []
    with tempfile.TemporaryDirectory(prefix="replaysvc-learning-") as scratch:
        for seed in range(args.seeds):
            started = time.perf_counter()
            runs.append(train(args.task, seed, Path(scratch, str(seed)), options))
            last = [line for line in runs[-1] if "eval/return" in line][-1]
            finals.append(last["eval/return"])
            print(
                f"| {seed} | {last['steps']:,} | {last['update']:,} "
                f"| {time.perf_counter() - started:.0f} | {finals[-1]:.1f} |",
                flush=True,
            )
        baseline = random_return(Path(scratch, "0"))
    print(f"\nMedian {statistics.median(finals):.1f}; a random policy gets {baseline:.1f}.")
    if args.picture:
        draw(args.task, runs, baseline, args.picture)


if __name__ == "__main__":
    main()
