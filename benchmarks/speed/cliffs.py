"""Ways of drawing that could cost far more than their plain twins, at sizes where that shows."""

import itertools
import tempfile
import time
from collections.abc import Callable

import numpy as np

import replaysvc
from benchmarks.common.bench import Bench, serving
from replaysvc_client import Dataset


def cliffs(bench: Bench) -> None:
    with serving(0) as (_, data):
        _online(bench, data)
    with tempfile.TemporaryDirectory() as folder, replaysvc.open(folder) as client:
        _annealing(bench, client.dataset("priorities"))
        _many_episodes(bench, client.dataset("episodes"))


def _compare(bench: Bench, title: str, calls: dict[str, Callable[[], object]], times: int) -> None:
    bench.report.section(title)
    for name, call in calls.items():
        for _ in range(times):
            call()
        bench.milliseconds(name, call, times)


def _online(bench: Bench, data: Dataset) -> None:
    step = {"obs": np.zeros(90_000, np.float32)}
    with data.writer() as writer:
        streams = [data.stream(16, 4, online=online, prefetch=0) for online in (False, True)]
        for _ in range(6):
            writer.add_batch(step)
        writer.flush()
        calls = {"plain": streams[0].__next__, "online": streams[1].__next__}
        _compare(bench, "A batch at 90,000 running episodes", calls, 30)


def _annealing(bench: Bench, data: Dataset) -> None:
    with data.writer() as writer:
        for _ in range(1000):
            writer.add_batch({"obs": np.zeros(5000, np.float32)})
    random, exponents = np.random.default_rng(0), (0.6 + 1e-5 * n for n in itertools.count())

    def step(exponent: float) -> None:
        ids = data.sample(16, 64, select="priority", priority_exponent=exponent, ids=True)
        data.update(ids["sample/step_id"], priority=random.random((16, 64)))
        data.flush()

    calls = {"fixed": lambda: step(0.5), "annealed": lambda: step(next(exponents))}
    _compare(bench, "A prioritised batch and its update, at 5,000,000 rows", calls, 50)


def _many_episodes(bench: Bench, data: Dataset) -> None:
    for task in range(200):
        with data.writer(tags={"task": task}) as writer:
            for _ in range(2):
                writer.add_batch({"obs": np.zeros(1000, np.float32)})
    time.sleep(1)
    tasks = itertools.cycle(range(200))
    calls = {
        "one filter": lambda: data.sample(16, 2, tags={"task": 0}),
        "200 in turn": lambda: data.sample(16, 2, tags={"task": next(tasks)}),
    }
    _compare(bench, "A filtered batch, at 200,000 episodes", calls, 200)
    with data.writer() as writer:

        def after_a_write(select: str) -> None:
            writer.add({"obs": np.float32(0)})
            writer.flush()
            data.sample(16, 2, select=select)

        calls = {name: lambda name=name: after_a_write(name) for name in ("priority", "recent")}
        _compare(bench, "A write and a selected batch, at 200,000 episodes", calls, 50)
