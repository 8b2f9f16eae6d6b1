"""Measurements of a robot's cameras: disk, recording, and batches for imitation learning."""

import contextlib
import functools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.common.bench import SETTLE_SECONDS, Bench, serving
from benchmarks.common.report import OURS
from benchmarks.common.scenes import camera
from benchmarks.common.timing import Contender, batches_per_second, epochs, fastest, in_turns
from replaysvc_client import Dataset, connect

_FPS, _BATCH = 30, 32
_CAMERAS = ["top", "left", "right"]
_JPEG = {"codec": "jpeg"}


def cameras(bench: Bench) -> None:
    _disk(bench)
    _recording(bench)
    for names, height, width in ((_CAMERAS[:1], 256, 256), (_CAMERAS, 480, 640)):
        _loading(bench, names, height, width, bench.lerobot_python)


def _disk(bench: Bench) -> None:
    bench.report.section("Disk for camera frames of 256 x 256")
    frames = camera(300, 256, 256)
    for name, field in (("lossless", {"dtype": "uint8", "shape": [256, 256, 3]}), ("JPEG", _JPEG)):
        with serving(0) as (server, _), connect(server.url) as client:
            data = client.dataset("camera", fields={"image": field})
            ids = [data.add_episode({"image": frames}) for _ in range(10)]
            error = np.abs(data.episode(ids[0])["image"].astype(np.int16) - frames).mean()
            time.sleep(SETTLE_SECONDS)
            bench.report.figure(f"{name}, a frame", server.disk()[0] / 10 / len(frames) / 1e3, "kB")
            bench.report.figure(f"{name}, mean error", float(error), "grey levels")


def _recording(bench: Bench) -> None:
    """The actor and the server are held to the same single core."""
    bench.report.section(f"Three cameras of 480 x 640 at {_FPS} Hz, on one core")
    frames = {name: camera(_FPS, 480, 640, seed) for seed, name in enumerate(_CAMERAS)}
    rows, spent = int(20 * _FPS * bench.seconds), []
    with _one_core(), serving(0) as (server, _), connect(server.url) as client:
        data = client.dataset("robot", fields=dict.fromkeys(_CAMERAS, _JPEG))
        with data.writer() as writer:
            started, own, served = time.perf_counter(), time.process_time(), server.cpu_seconds()
            for step in range(rows):
                row = {name: pictures[step % _FPS] for name, pictures in frames.items()}
                row |= {"state": np.zeros(14, np.float32), "action": np.zeros(14, np.float32)}
                time.sleep(max(0, started + step / _FPS - time.perf_counter()))
                before = time.perf_counter()
                writer.add(row | {"task": "stack the blocks"})
                spent.append(1e3 * (time.perf_counter() - before))
            writer.flush()
            elapsed = time.perf_counter() - started
            own, served = time.process_time() - own, server.cpu_seconds() - served
        for name, percentile in (("median", 50), ("99th percentile", 99)):
            bench.report.figure(f"add, {name}", float(np.percentile(spent, percentile)), "ms")
        bench.report.figure("the last row was on disk after", elapsed - (rows - 1) / _FPS, "s")
        bench.report.figure("the actor's share of the core", 100 * own / elapsed, "%")
        bench.report.figure("the server's", 100 * served / elapsed, "%")
        bench.report.figure("an hour", data.info().stored_bytes / rows * _FPS * 3600 / 1e9, "GB")


@contextlib.contextmanager
def _one_core() -> Iterator[None]:
    """For the threads and processes that start within. Only Linux can do this."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def _loading(bench: Bench, names: list[str], height: int, width: int, python: Path | None) -> None:
    title = f"{len(names)} x {height} x {width}"
    bench.report.section(f"Batches of {_BATCH} x (2 frames and 16 actions), cameras {title}")
    random, rows = np.random.default_rng(0), 100
    frames = {name: camera(rows, height, width, seed) for seed, name in enumerate(names)}
    with serving(0) as (server, _), connect(server.url) as client, contextlib.ExitStack() as stack:
        data = client.dataset("robot", fields=dict.fromkeys(names, _JPEG), about={"fps": _FPS})
        for _ in range(8):
            vectors = {name: random.random((rows, 14), np.float32) for name in ("state", "action")}
            data.add_episode(frames | vectors)
        time.sleep(SETTLE_SECONDS)
        ways = {OURS: {f"{n} workers": _windows(data, names, n) for n in (0, 2)}}
        if python:
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            export = [sys.executable, "-m", "replaysvc", "export", folder, "--format=lerobot"]
            export += [f"--store={server.url}", "--dataset=robot"]
            subprocess.run(export, check=True, capture_output=True)
            ways["LeRobot"] = stack.enter_context(_lerobot(python, folder, names))
        contenders = {}
        for name, settings in ways.items():
            bench.report.figure(f"{name} is fastest with", best := fastest(settings))
            contenders[name] = settings[best]
        rates = in_turns(contenders, bench.rounds, 2 * bench.seconds)
        bench.report.rates(rates, "batches/s", ("LeRobot",))


def _windows(data: Dataset, names: list[str], workers: int) -> Contender:
    from torch.utils.data import DataLoader

    from replaysvc_client.torch import Windows

    offsets = dict.fromkeys([*names, "state"], (-1, 0)) | {"action": range(1, 17)}
    windows = Windows(data, 17, context=1, offsets=offsets, fill="edge")
    settings = {"num_workers": workers, "persistent_workers": workers > 0, "drop_last": True}
    batches = epochs(DataLoader(windows, _BATCH, shuffle=True, **settings))
    return functools.partial(
        _turn, functools.partial(batches_per_second, batches.__next__, drain=5)
    )


def _turn(contender: Contender, seconds: float) -> float:
    """A loader's workers go on until they are four batches ahead, which must not slow the next."""
    rate = contender(seconds)
    time.sleep(min(5 / rate, 10))
    return rate


@contextlib.contextmanager
def _lerobot(python: Path, folder: str, names: list[str]) -> Iterator[dict[str, Contender]]:
    command = [
        python,
        "-m",
        "benchmarks.peers.lerobot_worker",
        json.dumps([folder, _BATCH, _FPS, names]),
    ]
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=offline, text=True, **pipes) as worker:

        def ask(backend: str, workers: int, seconds: float) -> float:
            print(json.dumps([backend, workers, seconds]), file=worker.stdin, flush=True)
            return float(worker.stdout.readline())

        yield {
            f"{backend}, {n} workers": functools.partial(_turn, functools.partial(ask, backend, n))
            for backend, n in (("torchcodec", 0), ("torchcodec", 2), ("pyav", 2))
        }
        # Closing its input would not do: our own loader's workers have that open too.
        print(file=worker.stdin, flush=True)
