"""Measurements of priorities, write-back, snapshots and shards."""

import contextlib
import functools
import time

import numpy as np

from benchmarks.common.actors import Actors
from benchmarks.common.bench import SETTLE_SECONDS, Bench, fill, serving, warmed
from benchmarks.common.episodes import Episode, row_bytes
from benchmarks.common.report import OURS
from benchmarks.common.server import Server
from benchmarks.common.swarm import swarm
from benchmarks.common.timing import BATCH, LENGTH, batches_per_second, drawing, in_turns
from replaysvc_client import connect
from replaysvc_core.options import sample_options
from replaysvc_core.requests import GetWeight

_SHARDS = 4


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


def shards(bench: Bench, name: str, episodes: list[Episode]) -> None:
    bench.report.section(f"{_SHARDS} shards against one server: {name}")
    with contextlib.ExitStack() as stack:
        (_, one), *parts = (stack.enter_context(serving(0)) for _ in range(1 + _SHARDS))
        client = stack.enter_context(connect([server.url for server, _ in parts]))
        datasets = {"one": one, f"{OURS}, {_SHARDS} shards": client.dataset(one.name)}
        for data in datasets.values():
            fill(data, episodes, bench.rows)
        time.sleep(SETTLE_SECONDS)
        contenders = {
            label: drawing(
                warmed(data.stream(BATCH, LENGTH, cache_bytes=2**31), bench.rows).__next__
            )
            for label, data in datasets.items()
        }
        bench.report.rates(in_turns(contenders, bench.rounds, bench.seconds), "batches/s", ("one",))


def costs(bench: Bench, name: str, episodes: list[Episode]) -> None:
    """The server's processor time for each kind of work, from which a cluster can be sized."""
    report, seconds = bench.report, 5 * bench.seconds
    report.section(f"A server's processor time: {name}")
    with serving(bench.rows) as (server, data):
        fill(data, episodes, bench.rows)
        time.sleep(SETTLE_SECONDS)
        # A shard's share of a learner's batch is small, and real learners are slow, so that
        # what counts is the cost of a request with few sequences.
        for label, options in (("warm", {"cache_bytes": 2**31}), ("uncached", {"cache_bytes": 0})):
            for size in (BATCH, 2):
                with data.stream(size, LENGTH, prefetch=0, **options) as stream:
                    warmed(stream, bench.rows * BATCH // size * (label == "warm"))
                    before = server.cpu_seconds()
                    count = seconds / 2 * batches_per_second(stream.__next__, seconds / 2, drain=0)
                    each = 1e3 * (server.cpu_seconds() - before) / count
                report.figure(f"a request for {size} {label} sequences", each, "ms")
        weigh = functools.partial(data._channel.send, GetWeight(sample_options(2, LENGTH)))
        before = server.cpu_seconds()
        count = seconds / 2 * batches_per_second(weigh, seconds / 2, drain=0)
        each = 1e3 * (server.cpu_seconds() - before) / count
        report.figure("a request for a shard's weight", each, "ms")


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


def _share(server: Server, seconds: float) -> float:
    before = server.cpu_seconds()
    time.sleep(seconds)
    return 100 * (server.cpu_seconds() - before) / seconds
