"""Measurements of a robot's cameras: disk, recording, and batches for imitation learning."""

import contextlib
import functools
import json
import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.common.bench import SETTLE_SECONDS, Bench, serving
from benchmarks.common.report import OURS
from benchmarks.common.scenes import footage
from benchmarks.common.sources import lerobot_v3, stable_worldmodel
from benchmarks.common.timing import Contender, batches_per_second, epochs, fastest, in_turns
from benchmarks.speed.imports import command
from replaysvc_client import Dataset, connect

_FPS, _BATCH = 30, 32
_CAMERAS = ["top", "left", "right"]
_JPEG = {"codec": "jpeg"}


def cameras(bench: Bench) -> None:
    _disk(bench)
    _recording(bench, "jpeg", 1)
    _recording(bench, "video", 2)
    _importing(bench)
    for height, width in ((256, 256), (480, 640)):
        _loading(bench, _CAMERAS[:1], height, width)
    _clips(bench)


def _disk(bench: Bench) -> None:
    bench.report.section("Disk for camera frames of 256 x 256")
    frames = footage(bench.footage, 300, 256, 256)
    lossless = {"dtype": "uint8", "shape": [256, 256, 3]}
    for name, field in (("lossless", lossless), ("JPEG", _JPEG), ("video", {"codec": "video"})):
        with serving(0) as (server, _), connect(server.url) as client:
            data = client.dataset("camera", fields={"image": field})
            ids = [data.add_episode({"image": frames}) for _ in range(10)]
            error = np.abs(data.episode(ids[0])["image"].astype(np.int16) - frames).mean()
            time.sleep(SETTLE_SECONDS)
            bench.report.figure(f"{name}, a frame", server.disk()[0] / 10 / len(frames) / 1e3, "kB")
            bench.report.figure(f"{name}, mean error", float(error), "grey levels")


def _frames(bench: Bench, names: list[str], *shape: int) -> dict[str, np.ndarray]:
    return {name: footage(bench.footage, *shape, seed) for seed, name in enumerate(names)}


def _recording(bench: Bench, codec: str, cores: int) -> None:
    """The actor and the server are held to the same cores."""
    bench.report.section(f"Three cameras of 480 x 640 at {_FPS} Hz, as {codec}, on {cores} cores")
    frames = _frames(bench, _CAMERAS, 2 * _FPS, 480, 640)
    rows, spent = int(20 * _FPS * bench.seconds), []
    with _on_cores(cores), serving(0) as (server, _), connect(server.url) as client:
        data = client.dataset("robot", fields={name: {"codec": codec} for name in _CAMERAS})
        with data.writer() as writer:
            started, own, served = time.perf_counter(), time.process_time(), server.cpu_seconds()
            for step in range(rows):
                row = {name: pictures[step % len(pictures)] for name, pictures in frames.items()}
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
        bench.report.figure("the actor's share of a core", 100 * own / elapsed, "%")
        bench.report.figure("the server's", 100 * served / elapsed, "%")
        # Sealing drops the versions of a clip that were sent while it grew.
        data.snapshot("sealed")
        bench.report.figure("an hour", data.info().stored_bytes / rows * _FPS * 3600 / 1e9, "GB")


@contextlib.contextmanager
def _on_cores(count: int) -> Iterator[None]:
    """For the threads and processes that start within. Only Linux can do this."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(cores)[:count])
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def _bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def _importing(bench: Bench) -> None:
    bench.report.section("Importing LeRobot's AV1: 10 episodes of 200 frames of 480 x 640")
    with tempfile.TemporaryDirectory() as folder:
        (source := Path(folder, "source")).mkdir()
        lerobot_v3(source, _frames(bench, ["top"], 200, 480, 640), 10, "libsvtav1")
        for codec in ("video", "lossless"):
            store, started = Path(folder, codec), time.perf_counter()
            command("import", source, f"--store={store}", "--dataset=robot", f"--codec={codec}")
            bench.report.figure(f"as {codec}", time.perf_counter() - started, "s")
            bench.report.figure(f"as {codec}, disk", _bytes(store) / _bytes(source), "x the source")


def _loading(bench: Bench, names: list[str], height: int, width: int) -> None:
    """LeRobot reads the AV1 files that were imported."""
    title = f"{len(names)} x {height} x {width}"
    bench.report.section(f"Batches of {_BATCH} x (2 frames and 16 actions), cameras {title}")
    with serving(0) as (server, _), connect(server.url) as client, contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        lerobot_v3(Path(folder), _frames(bench, names, 100, height, width), 8, "libsvtav1")
        offsets = dict.fromkeys([*(f"images.{name}" for name in names), "state"], (-1, 0))
        shape = {"length": 17, "context": 1, "offsets": offsets | {"action": range(1, 17)}}
        ways = {}
        for name, codec in ((OURS, "video"), ("as JPEG", "jpeg")):
            command(
                "import", folder, f"--store={server.url}", f"--dataset={codec}", f"--codec={codec}"
            )
            ways[name] = _windows(
                client.dataset(codec), _BATCH, fields=[*shape["offsets"]], fill="edge", **shape
            )
        if python := bench.lerobot_python:
            backends = {"torchcodec": (0, 2), "pyav": (2,)}
            ways["LeRobot"] = stack.enter_context(
                _peer(python, "lerobot", backends, folder, _BATCH, _FPS, names)
            )
        _compare(bench, ways, "LeRobot")


def _clips(bench: Bench) -> None:
    bench.report.section("Batches of 64 x 4 JPEG frames of 224 x 224, 5 apart, with their actions")
    with serving(0) as (server, _), connect(server.url) as client, contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        stable_worldmodel(Path(folder), footage(bench.footage, 200, 224, 224), 10_000)
        command("import", folder, f"--store={server.url}", "--dataset=clips")
        offsets = {"pixels": range(0, 20, 5), "action": range(1, 21)}
        shape = {"length": 21, "mode": "within", "offsets": offsets, "fields": [*offsets]}
        ways = {OURS: _windows(client.dataset("clips"), 64, **shape)}
        if python := bench.swm_python:
            peer = _peer(python, "stable_worldmodel", {"lance": (0, 2)}, folder, 64)
            ways["stable-worldmodel"] = stack.enter_context(peer)
        _compare(bench, ways, "stable-worldmodel")


def _compare(bench: Bench, ways: dict[str, dict[str, Contender]], peer: str) -> None:
    time.sleep(SETTLE_SECONDS)
    contenders = {}
    for name, settings in ways.items():
        bench.report.figure(f"{name} is fastest with", best := fastest(settings))
        contenders[name] = settings[best]
    rates = in_turns(contenders, bench.rounds, 2 * bench.seconds)
    bench.report.rates(rates, "batches/s", (peer,))


def _windows(data: Dataset, batch_size: int, **shape: object) -> dict[str, Contender]:
    from torch.utils.data import DataLoader

    from replaysvc_client.torch import Windows

    def loader(workers: int) -> Contender:
        settings = {"num_workers": workers, "persistent_workers": workers > 0, "drop_last": True}
        batches = epochs(DataLoader(Windows(data, **shape), batch_size, shuffle=True, **settings))
        return functools.partial(
            _turn, functools.partial(batches_per_second, batches.__next__, drain=5)
        )

    return {f"{workers} workers": loader(workers) for workers in (0, 2)}


def _turn(contender: Contender, seconds: float) -> float:
    """A loader's workers go on until they are four batches ahead, which must not slow the next."""
    rate = contender(seconds)
    time.sleep(min(5 / rate, 10))
    return rate


@contextlib.contextmanager
def _peer(
    python: Path, name: str, backends: dict[str, tuple[int, ...]], *arguments: object
) -> Iterator[dict[str, Contender]]:
    """Another tool's loader, with each of its backends and numbers of workers."""
    words = [python, "-m", "benchmarks.peers.loader_worker", name, json.dumps(arguments)]
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(words, env=offline, text=True, **pipes) as worker:

        def ask(backend: str, workers: int, seconds: float) -> float:
            print(json.dumps([backend, workers, seconds]), file=worker.stdin, flush=True)
            return float(worker.stdout.readline())

        yield {
            f"{backend}, {n} workers": functools.partial(_turn, functools.partial(ask, backend, n))
            for backend, counts in backends.items()
            for n in counts
        }
        # Closing its input would not do: our own loader's workers have that open too.
        print(file=worker.stdin, flush=True)
