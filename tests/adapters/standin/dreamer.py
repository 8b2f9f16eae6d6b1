"""A stand-in for dreamer.py, with the two added lines: `dreamer.py URL LOGDIR STEPS`."""

import itertools
import json
import multiprocessing
import pathlib
import sys

import tools

from replaysvc_client.dreamerv3_torch import install


def count_steps(folder):
    rows = [int(path.stem.rpartition("-")[2]) for path in folder.glob("*.npz")]
    return sum(rows) - len(rows)


class Run:
    """What `main` sets up before it collects."""

    def __init__(self, logdir, limit=1000, offline=None, side=4):
        self.traindir, self.evaldir = logdir / "train_eps", logdir / "eval_eps"
        for directory in (self.traindir, self.evaldir):
            directory.mkdir(parents=True, exist_ok=True)
        self.first_step, self.limit = count_steps(self.traindir), limit
        self.train_eps = tools.load_episodes(offline or self.traindir, limit=limit)
        self.eval_eps = tools.load_episodes(self.evaldir, limit=1)
        self.train_batches, self.eval_batches = (
            tools.from_generator(tools.sample_episodes(cache, 6), 16)
            for cache in (self.train_eps, self.eval_eps)
        )
        numbers = itertools.count(self.first_step + 1)
        self._train_envs = [tools.Env(numbers, 10, side) for _ in range(2)]
        numbers = itertools.count(self.first_step + 500_000)
        self._eval_envs = [tools.Env(numbers, steps, side) for steps in (4, 50)]

    def collect(self, steps, **options):
        envs, cache = self._train_envs, self.train_eps
        return tools.simulate(envs, cache, self.traindir, steps=steps, limit=self.limit, **options)

    def evaluate(self):
        """Two episodes of 4 steps end, and a longer one is abandoned after 7."""
        return tools.simulate(self._eval_envs, self.eval_eps, self.evaldir, steps=15, is_eval=True)


def main(url, logdir, steps):
    install(tools, url)
    run = Run(pathlib.Path(logdir), limit=60)
    worker = multiprocessing.get_context("spawn").Process(target=int)
    worker.start()
    run.collect(max(0, 20 - count_steps(run.traindir)))
    run.evaluate()
    shape = next(run.eval_batches)["image"].shape
    run.collect(int(steps), each_step=lambda: next(run.train_batches))
    worker.join()
    steps = [run.first_step, count_steps(run.traindir)]
    print(json.dumps({"steps": steps, "shape": shape, "worker": worker.exitcode}))


if __name__ == "__main__":
    main(*sys.argv[1:])
