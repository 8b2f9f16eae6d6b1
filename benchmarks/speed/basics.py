"""Sampling and writing, beside the peers and at several sizes."""

import itertools
import signal
import statistics
import time
import uuid

import numpy as np
import psutil

from benchmarks.common.actors import Actors
from benchmarks.common.bench import (
    SETTLE_SECONDS,
    Bench,
    fill,
    sent_bytes,
    serving,
    table_bytes,
    warmed,
)
from benchmarks.common.episodes import Episode, length, record, row_bytes, single_rows
from benchmarks.common.report import OURS
from benchmarks.common.server import own_memory
from benchmarks.common.timing import BATCH, LENGTH, batches_per_second, drawing, in_turns
from benchmarks.peers import systems as peers
from replaysvc_core.requests import Append
from replaysvc_core.schema import Table
from replaysvc_core.upload import Run, Runs, Upload

PEERS = ("Reverb", "TorchRL", "numpy")


def sampling(bench: Bench, name: str, episodes: list[Episode], reverb: peers.Reverb | None) -> None:
    report, size = bench.report, row_bytes(episodes)
    report.section(f"Sampling: {name}, {size:,} bytes a row")
    caches = {OURS: 2**30, f"{OURS}, cache off": 0}
    with serving(0) as (server, data), serving(0, "--no-direct-reads") as (_, remote):
        for dataset in (data, remote) if size >= 1024 else (data,):
            fill(dataset, episodes, bench.rows)
        filled, contenders = time.monotonic(), {}
        arrays = peers.columns(episodes, bench.rows)
        for peer, make in (("numpy", peers.numpy_gather), ("TorchRL", peers.torchrl)):
            settings, contenders[peer] = make(arrays)
            report.figure(f"{peer}'s best settings", settings)
        if reverb:
            contenders["Reverb"] = reverb.sample
            report.figure("Reverb's best settings", reverb.settings)
        time.sleep(max(0.0, filled + SETTLE_SECONDS - time.monotonic()))
        streams = {
            label: warmed(data.stream(BATCH, LENGTH, cache_bytes=cache), bench.rows if cache else 0)
            for label, cache in (caches if size >= 1024 else {OURS: 2**30}).items()
        }
        if size >= 1024:
            streams[f"{OURS}, socket"] = warmed(remote.stream(BATCH, LENGTH), bench.rows)
            streams[f"{OURS}, cache off, socket"] = remote.stream(BATCH, LENGTH, cache_bytes=0)
        contenders |= {label: drawing(stream.__next__) for label, stream in streams.items()}
        report.rates(in_turns(contenders, bench.rounds, bench.seconds), "batches/s", PEERS)
        before, warm = sent_bytes(server), next(iter(streams.values()))
        for _ in range(1000):
            next(warm)
        share = (sent_bytes(server) - before) / (1000 * BATCH * LENGTH * size)
        report.figure("network bytes per warm batch", 100 * share, "% of the raw batch")


def million(bench: Bench, name: str, episodes: list[Episode], reverb: peers.Reverb | None) -> None:
    report, steps = bench.report, 10 * bench.rows
    report.section(f"{steps:,} steps of {name}")
    with serving(steps) as (server, data):
        fill(data, episodes, steps)
        time.sleep(SETTLE_SECONDS)
        report.figure("raw", data.info().raw_bytes / 1e9, "GB")
        report.figure("on disk", server.disk()[0] / 1e9, "GB")
        spent = []
        for number in range(bench.rounds):
            started = time.perf_counter()
            data.snapshot(str(number))
            spent.append(time.perf_counter() - started)
            data.delete_snapshot(str(number))
        report.figure("a snapshot, median", statistics.median(spent), "s")
        report.figure("a snapshot, slowest", max(spent), "s")
        with Actors(server.url, "bench", episodes, 1, 1000) as actor:
            before, started = own_memory(psutil.Process()), time.perf_counter()
            stream, most = data.stream(BATCH, LENGTH), 0
            for _ in range(100):
                warmed(stream, steps // 250)
                most = max(most, own_memory(psutil.Process()) - before)
            drawn, spent_making = stream.state_dict()["index"], time.perf_counter() - started
            report.figure(f"the first {drawn:,} batches, making tables", spent_making, "s")

            def beside_an_actor(seconds: float) -> float:
                with actor.writing():
                    return batches_per_second(stream.__next__, seconds)

            contenders = {f"{OURS}, an actor at 1,000/s": beside_an_actor}
            contenders |= {"Reverb": reverb.sample} if reverb else {}
            report.rates(in_turns(contenders, bench.rounds, 2 * bench.seconds), "batches/s", PEERS)
            most = max(most, own_memory(psutil.Process()) - before)
            report.figure("the most that the learner's own memory grew", most / 1e6, "MB")
            report.figure("block tables", table_bytes() / 1e6, "MB")
            stream.close()
        report.figure("peak server memory", server.peak_memory() / 1e6, "MB")
        server.stop(signal.SIGKILL)
        report.figure("ready after kill -9", server.start(), "s")
        fill(data, episodes, bench.rows // 4)
        report.figure("stopped by SIGTERM just after a burst of writes", server.stop(), "s")
        report.figure("ready after a clean stop", server.start(), "s")


def writing(bench: Bench, name: str, episodes: list[Episode], reverb: peers.Reverb | None) -> None:
    report, rows = bench.report, single_rows(episodes)
    report.section(f"Writing {name} row by row")
    with serving(bench.rows) as (_, data):

        def write(seconds: float) -> float:
            # Many times the backlog that the server allows, so sealing has to keep up.
            started = time.perf_counter()
            with data.writer() as writer:
                for row in itertools.islice(itertools.cycle(rows), bench.rows):
                    writer.add(row)
            rate = bench.rows / (time.perf_counter() - started)
            time.sleep(1)
            return rate

        contenders = {OURS: write} | (
            {"Reverb": lambda _: reverb.write(bench.rows // 5)} if reverb else {}
        )
        report.rates(in_turns(contenders, 3, 0), "rows/s", PEERS)
        spent = []
        with data.writer() as writer:
            due = time.perf_counter()
            for row in itertools.islice(itertools.cycle(rows), round(5000 * bench.seconds)):
                due += 0.001
                # An actor computes between its steps; it does not sleep.
                while (started := time.perf_counter()) < due:
                    pass
                writer.add(row)
                spent.append(1e6 * (time.perf_counter() - started))
    report.figure("writer.add at 1,000 rows/s, median", statistics.median(spent), "us")
    report.figure("mean", statistics.mean(spent), "us")
    report.figure("p99", float(np.percentile(spent, 99)), "us")


def crowded(bench: Bench, name: str, episodes: list[Episode]) -> None:
    bench.report.section(f"Sampling {name} while 32 actors write 5,000 steps/s, with erasure")
    with serving(bench.rows) as (server, data):
        fill(data, episodes, bench.rows)
        with (
            Actors(server.url, "bench", episodes, 32, 5000) as actors,
            data.stream(BATCH, LENGTH) as stream,
        ):
            with actors.writing():
                while data.info().running_episodes < 32:
                    time.sleep(0.5)
            written = []

            def busy(seconds: float) -> float:
                with actors.writing():
                    before, started = data.info().total_steps, time.perf_counter()
                    rate = batches_per_second(stream.__next__, seconds)
                    written.append(
                        (data.info().total_steps - before) / (time.perf_counter() - started)
                    )
                return rate

            contenders = {"idle": drawing(stream.__next__), f"{OURS}, 32 actors": busy}
            rates = in_turns(contenders, bench.rounds, 3 * bench.seconds)
    bench.report.rates(rates, "batches/s", ("idle",))
    bench.report.figure("written meanwhile", statistics.median(written), "steps/s")


def many_episodes(bench: Bench, name: str, episodes: list[Episode]) -> None:
    few, many = bench.rows // 25, 4 * bench.rows
    bench.report.section(f"{many:,} {name} episodes of 25 rows against {few:,}")
    arrays = peers.columns(episodes, 25 * few + max(map(length, episodes)))
    table = Table(25 * few, {k: a[: 25 * few] for k, a in arrays.items() if k != "is_first"})
    with serving(0) as (_, small), serving(0) as (server, large):
        # Many episodes to a request, as a writer sends them, without a call for each row.
        for data in [small] + [large] * (many // few):
            runs = [Run(uuid.uuid4().hex, 0, 0, 25, True) for _ in range(few)]
            data._channel.send(Append(Upload([table], Runs.of(runs))))
        time.sleep(SETTLE_SECONDS)
        # By default only the small dataset gets a mirror, so give both the same planner.
        for planner, cache in {"server": 0, "learner": 4 * large.info().raw_bytes}.items():
            base = f"few, by the {planner}"
            # Long enough for a mirror to load.
            rows = 25 * many if cache else many
            streams = {
                label: warmed(data.stream(BATCH, LENGTH, cache_bytes=cache), rows)
                for label, data in {base: small, f"{OURS}, many, by the {planner}": large}.items()
            }
            contenders = {label: drawing(stream.__next__) for label, stream in streams.items()}
            rates = in_turns(contenders, bench.rounds, bench.seconds)
            bench.report.rates(rates, "batches/s", (base,))
            for stream in streams.values():
                stream.close()
        bench.report.figure("raw", large.info().raw_bytes / 1e6, "MB")
        bench.report.figure("the server's own memory", server.memory() / 1e6, "MB")
        server.stop()
        bench.report.figure("ready after a clean stop", server.start(), "s")


def short_episodes(bench: Bench) -> None:
    steps = 10 * bench.rows
    bench.report.section(f"{steps:,} CartPole steps")
    rows = single_rows(record("CartPole-v1", bench.rows))
    with serving(steps) as (server, data):
        with data.writer() as writer:
            for row in itertools.islice(itertools.cycle(rows), int(1.05 * steps)):
                writer.add(row)
        info, (size, files) = data.info(), server.disk()
    bench.report.figure("episodes", info.episodes)
    bench.report.figure("on disk, with the journal", size / info.raw_bytes, "x raw")
    bench.report.figure("files and directories", files)
