"""Derived fields, views and rows of any length."""

import contextlib
import itertools
import math
import time
import uuid
from collections.abc import Callable

import numpy as np
import psutil

from benchmarks.common.actors import Actors
from benchmarks.common.bench import SETTLE_SECONDS, Bench, fill, sent_bytes, serving, warmed
from benchmarks.common.episodes import Episode, length
from benchmarks.common.report import OURS
from benchmarks.common.server import own_memory
from benchmarks.common.timing import BATCH, LENGTH, drawing, in_turns
from benchmarks.peers import systems as peers
from replaysvc_client import Dataset, connect
from replaysvc_core.arrays import Array, Columns
from replaysvc_core.requests import Append
from replaysvc_core.schema import Table
from replaysvc_core.upload import Run, Runs, Upload

_TASKS = 200


def _encoder(width: int) -> Callable[[Columns], Array]:
    return lambda rows: np.sqrt(
        rows["image"].reshape(len(rows["image"]), -1)[:, :width], dtype=np.float32
    )


def derived(bench: Bench, name: str, episodes: list[Episode]) -> None:
    for width in (64, 1024):
        bench.report.section(f"A derived field of {width} floats against a written one: {name}")
        encode, labels = _encoder(width), ("written", f"{OURS}, derived")
        with serving(0, "--no-direct-reads") as (server, late), connect(server.url) as client:
            fill(
                early := client.dataset("written"),
                [e | {"z": encode(e)} for e in episodes],
                bench.rows,
            )
            fill(late, episodes, bench.rows)
            late.derive("z", encode, ["image"], progress=False)
            time.sleep(SETTLE_SECONDS)
            contenders = {}
            for label, data in zip(labels, (early, late), strict=True):
                before, stream = sent_bytes(server), data.stream(BATCH, LENGTH, fields=["z"])
                contenders[label] = drawing(warmed(stream, bench.rows).__next__)
                bench.report.figure(f"{label}: sent", (sent_bytes(server) - before) / 1e6, "MB")
            rates = in_turns(contenders, bench.rounds, bench.seconds)
            bench.report.rates(rates, "batches/s", labels[:1])


def deriving(bench: Bench, name: str, episodes: list[Episode]) -> None:
    for rows, rounds in (bench.rows, bench.rounds), (10 * bench.rows, 1):
        bench.report.section(f"A trivial derive against one_pass: {rows:,} {name} frames")
        _deriving(bench, episodes, rows, rounds)


def _deriving(bench: Bench, episodes: list[Episode], rows: int, rounds: int) -> None:
    memory, calls = [], itertools.count()

    def corner(batch: Columns) -> Array:
        if next(calls) % 100 == 0:
            memory.append((own_memory(psutil.Process()), server.memory()))
        return batch["image"][:, 0, :16, 0].astype(np.float32)

    with serving(0) as (server, data):
        fill(data, episodes, rows)
        time.sleep(SETTLE_SECONDS)
        calls_by_label = {
            "one_pass": lambda: sum(1 for _ in data.one_pass(4, 64, fields=["image"])),
            f"{OURS}, derive": lambda: data.derive(
                uuid.uuid4().hex, corner, ["image"], progress=False
            ),
        }
        contenders = {label: _timed(data, call) for label, call in calls_by_label.items()}
        bench.report.rates(in_turns(contenders, rounds, 0), "frames/s", ("one_pass",))
    for who, used in zip(("client", "server"), np.array(memory).T, strict=True):
        bench.report.figure(f"the {who}'s own memory at most", used.max() / 1e6, "MB")
        bench.report.figure(f"the {who} grew by", (used.max() - used[0]) / 1e6, "MB")


def _timed(data: Dataset, call: Callable[[], object]) -> Callable[[float], float]:
    def rate(_: float) -> float:
        started = time.perf_counter()
        call()
        return data.info().rows / (time.perf_counter() - started)

    return rate


def views(bench: Bench, name: str, episodes: list[Episode]) -> None:
    few, many = bench.rows // 25, 4 * bench.rows
    arrays = peers.columns(episodes, 25 * few + max(map(length, episodes)))
    table = Table(25 * few, {k: a[: 25 * few] for k, a in arrays.items() if k != "is_first"})
    with serving(0) as (server, data):
        for _ in range(many // few):
            runs = [
                Run(uuid.uuid4().hex, 0, 0, 25, True, tags={"task": n % _TASKS}) for n in range(few)
            ]
            data._channel.send(Append(Upload([table], Runs.of(runs))))
        time.sleep(SETTLE_SECONDS)
        parts = {
            "uniform": data,
            f"{OURS}, 1 task": data.view(tags={"task": 7}),
            f"{OURS}, balance": data.view(balance="task"),
            f"{OURS}, where": data.view(where="sample/set/reward"),
        }
        with (
            Actors(server.url, data.name, episodes, 1, 1000) as actors,
            contextlib.ExitStack() as stack,
        ):
            stack.enter_context(actors.writing())
            for how in ("sample", "stream"):
                bench.report.section(
                    f"Views of {many:,} {name} episodes in {_TASKS} tasks, beside a writer: {how}"
                )
                draws = {
                    label: (lambda part=part: part.sample(BATCH, LENGTH))
                    if how == "sample"
                    else stack.enter_context(part.stream(BATCH, LENGTH)).__next__
                    for label, part in parts.items()
                }
                contenders = {label: drawing(draw) for label, draw in draws.items()}
                in_turns(contenders, 1, bench.seconds)
                bench.report.rates(
                    in_turns(contenders, bench.rounds, bench.seconds), "batches/s", ("uniform",)
                )


def clouds(bench: Bench) -> None:
    chance = np.random.default_rng(0)
    for least, most in ((100, 4000), (100, 100)):
        bench.report.section(f"Point clouds of {least:,} to {most:,} points")
        with serving(0) as (server, _), connect(server.url) as client:
            data = client.dataset(
                "clouds", fields={"points": {"dtype": "float32", "shape": [None, 3]}}
            )
            sizes = chance.integers(least, most + 1, math.ceil(200e6 / (6 * (least + most))))
            with data.writer() as writer:
                for number, size in enumerate(sizes):
                    writer.add(
                        {
                            "points": chance.random((size, 3), np.float32),
                            "is_first": number % 200 == 0,
                        }
                    )
            time.sleep(SETTLE_SECONDS)
            bench.report.figure(
                "on disk", server.disk()[0] / (12 * sizes.sum()), "x the points' bytes"
            )
            with data.stream(BATCH, 8) as stream:
                bench.report.figure(
                    "batches of 16 x 8", drawing(stream.__next__)(bench.seconds), "a second"
                )
