"""Thousands of environments, and datasets whose small fields are larger than the server."""

from __future__ import annotations

import functools
import signal
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np

from benchmarks.common.bench import SETTLE_SECONDS, Bench, serving
from benchmarks.common.report import OURS
from benchmarks.common.timing import BATCH, LENGTH, drawing, in_turns
from replaysvc_client import Dataset

# Episodes take from half of this to one and a half times it.
_EPISODE_STEPS = 200


def steps(envs: int, episode_steps: int = _EPISODE_STEPS) -> Iterator[dict[str, np.ndarray]]:
    """Batches of 245-byte rows from environments that reset at different times."""
    random = np.random.default_rng(0)
    kinds = random.random((max(8, 65_536 // envs), envs, 61), np.float32)
    columns = [[np.ascontiguousarray(c) for c in (k[:, :48], k[:, 48:60], k[:, 60])] for k in kinds]
    left, first = random.integers(1, episode_steps, envs), np.ones(envs, bool)
    while True:
        for obs, action, reward in columns:
            yield {"obs": obs, "action": action, "reward": reward, "is_first": first}
            left -= 1
            first = left == 0
            left[first] = random.integers(episode_steps // 2, episode_steps * 3 // 2, first.sum())


def write(data: Dataset, envs: int, rows: int, episode_steps: int = _EPISODE_STEPS) -> float:
    """Returns the rows a second, until they are flushed."""
    batches, count = steps(envs, episode_steps), max(1, rows // envs)
    next_batch = next(batches)
    started = time.perf_counter()
    with data.writer() as writer:
        for _ in range(count):
            writer.add_batch(next_batch)
            next_batch = next(batches)
    return count * envs / (time.perf_counter() - started)


def environments(bench: Bench) -> None:
    report, budget = bench.report, 10 * bench.rows
    report.section(f"{3 * budget:,} rows of 245 bytes into a budget of {budget:,} steps")
    costs: dict[str, list[float]] = {}

    def turn(envs: int, seconds: float) -> float:
        with serving(budget) as (server, data):
            before = server.cpu_seconds()
            rate = write(data, envs, 3 * budget)
            spent = 1e6 * (server.cpu_seconds() - before) / (3 * budget)
            costs.setdefault(f"{OURS}, {envs:,} environments", []).append(spent)
        return rate

    counts = (64, 4096, 16_384)
    contenders = {f"{OURS}, {n:,} environments": functools.partial(turn, n) for n in counts}
    report.rates(in_turns(contenders, bench.rounds, 0), "rows/s", ())
    report.section("The server's processor time for one of those rows")
    report.rates(costs, "us", (next(iter(contenders)),))

    report.section("One add_batch of 4,096 environments, every 20 ms")
    with serving(budget) as (_, data), data.writer() as writer:
        spent = []
        for _, batch in zip(range(budget // 2048), steps(4096), strict=False):
            started = time.perf_counter()
            writer.add_batch(batch)
            spent.append(1e3 * (time.perf_counter() - started))
            time.sleep(0.02)
    report.figure("median", statistics.median(spent), "ms")
    report.figure("p99", float(np.percentile(spent, 99)), "ms")


def large(bench: Bench) -> None:
    report, few, many = bench.report, 20 * bench.rows, 200 * bench.rows
    report.section(f"{many:,} vector steps against {few:,}, from 4,096 environments")
    with serving(0) as (_, small), serving(0) as (server, data):
        write(small, 4096, few, 1000)
        with ThreadPoolExecutor(1) as pool:
            writing, most = pool.submit(write, data, 4096, many, 1000), 0
            while not wait([writing], 0.05).done:
                most = max(most, server.memory())
        report.figure("written", writing.result(), "rows/s")
        report.figure("the server's own memory meanwhile, at most", most / 1e6, "MB")
        server.stop(signal.SIGKILL)
        report.figure("ready after kill -9", server.start(), "s")
        report.figure("raw", data.info().raw_bytes / 1e9, "GB")
        time.sleep(SETTLE_SECONDS)
        report.figure("on disk", server.disk()[0] / 1e9, "GB")
        streams = {"few": small.stream(BATCH, LENGTH), f"{OURS}, many": data.stream(BATCH, LENGTH)}
        contenders = {label: drawing(stream.__next__) for label, stream in streams.items()}
        # Until every block has been checked, and is in the page cache.
        for stream in reversed(streams.values()):
            for _ in range(many // 1000):
                next(stream)
        report.rates(in_turns(contenders, bench.rounds, bench.seconds), "batches/s", ("few",))
        report.figure("the server's own memory", server.memory() / 1e6, "MB")
