"""Measurements of priorities, write-back, snapshots and shards."""

import time

import numpy as np

from benchmarks.common.actors import Actors
from benchmarks.common.bench import SETTLE_SECONDS, Bench, fill, serving
from benchmarks.common.episodes import Episode, row_bytes
from benchmarks.common.server import Server
from benchmarks.common.swarm import swarm
from benchmarks.common.timing import BATCH, LENGTH
from replaysvc_client import connect


def priorities(bench: Bench, name: str, episodes: list[Episode]) -> None:
    steps, random = 10 * bench.rows, np.random.default_rng(0)
    bench.report.section(f"A priority update and a sample, at {steps:,} steps of {name}")
    options = {"select": "priority", "priority_exponent": 0.8, "ids": True}
    with serving(steps) as (_, data):
        fill(data, episodes, steps)
        time.sleep(SETTLE_SECONDS)

        def in_step() -> None:
            batch = data.sample(BATCH, LENGTH, **options)
            data.update(batch["sample/step_id"], priority=random.random((BATCH, LENGTH)))
            data.flush()

        bench.milliseconds("sample, update and flush in turn", in_step, 2000)
        with data.stream(BATCH, LENGTH, **options) as stream:

            def streamed() -> None:
                ids = next(stream)["sample/step_id"]
                data.update(ids, priority=random.random((BATCH, LENGTH)))

            started = time.perf_counter()
            for _ in range(5000):
                streamed()
            data.flush()
            each = 1e3 * (time.perf_counter() - started) / 5000
        bench.report.figure("from a stream, until all are flushed, mean", each, "ms")


def write_back(bench: Bench, name: str, episodes: list[Episode]) -> None:
    size, steps = 3 * row_bytes(episodes), bench.rows // 5
    bench.report.section(f"Writing back latents of {size:,} bytes, at {steps:,} steps of {name}")
    latents = np.random.default_rng(0).random((BATCH, LENGTH, size // 4), np.float32)
    fields = {"latent": {"dtype": "float32", "shape": [size // 4], "mutable": True}}
    with serving(steps) as (server, data), connect(server.url) as client:
        client.dataset(data.name, fields=fields)
        fill(data, episodes, steps)
        disk, count = [], 10 * steps // (BATCH * LENGTH)
        with data.stream(BATCH, LENGTH, context=1, ids=True) as stream:
            started = time.perf_counter()
            for number in range(count):
                data.update(next(stream)["sample/step_id"][:, 1:], fields={"latent": latents})
                if number % 10 == 0:
                    disk.append(server.disk()[0])
            data.flush()
            rate = count / (time.perf_counter() - started)
        bench.report.figure("sampled with their latents, and written back", rate, "batches/s")
        bench.report.figure("most on disk", max(disk) / data.info().stored_bytes, "x stored_bytes")
        bench.report.figure("peak server memory", server.peak_memory() / 1e6, "MB")


def actors(bench: Bench, name: str, episodes: list[Episode]) -> None:
    """Real writers share the server's two cores, so larger numbers come from a swarm."""
    bench.report.section(f"Actors at 100 steps/s, with sealing and erasure: {name}")
    is_large = row_bytes(episodes) >= 1024
    budget = bench.rows * (1 if is_large else 10)

    def measure(label: str, count: int) -> None:
        time.sleep(3)
        before, started = data.info().total_steps, time.perf_counter()
        share = _share(server, 10 * bench.seconds)
        rate = (data.info().total_steps - before) / (time.perf_counter() - started)
        bench.report.figure(f"{count} {label}: steps/s", rate)
        bench.report.figure(f"{count} {label}: actors for a core of the server", rate / share)

    with serving(budget) as (server, data):
        fill(data, episodes, budget)
        time.sleep(SETTLE_SECONDS)
        for count in (16, 64):
            with (
                Actors(server.url, data.name, episodes, count, 100 * count, 8) as real,
                real.writing(),
            ):
                measure("writers", count)
        for count in (64,) if is_large else (200, 400):
            with swarm(server.url, data, episodes, count):
                measure("in a swarm", count)
        with swarm(server.url, data, episodes, count, max_delay=1):
            measure("in a swarm, with max_delay=1", count)


def _share(server: Server, seconds: float) -> float:
    before = server.cpu_seconds()
    time.sleep(seconds)
    return 100 * (server.cpu_seconds() - before) / seconds
