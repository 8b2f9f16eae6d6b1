"""A busy dataset's slowest write and sample: alone, and beside neighbours that could stall it."""

import contextlib
import socket
import statistics
import threading
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import numpy as np
import psutil

from benchmarks.common.bench import Bench, serving
from benchmarks.common.server import Server
from replaysvc_client import Dataset, connect

DATASETS, PEERS = 1000, 16
# Long enough for the others' checkpoints to fall due, and for the busy dataset to have many.
SECONDS = 12
EPISODE = {"obs": np.zeros((1000, 16), np.float32), "reward": np.ones(1000, np.float32)}
_POST = "POST /v1/datasets/images/{} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {}\r\n\r\n{}"


def neighbours(bench: Bench) -> None:
    report, rounds = bench.report, []
    report.section(f"Beside {DATASETS:,} datasets, {PEERS} frozen peers and a viewer")
    for _ in range(bench.rounds):
        with serving(50_000) as (server, data):
            alone = _slowest(data)
            with _other_datasets(server), _frozen_peers(server), _viewer(server):
                rounds.append((*alone, *_slowest(data)))
    for place, what in enumerate(("write", "sample")):
        alone_ms, beside_ms = ([own[at] for own in rounds] for at in (place, place + 2))
        ratios = [b / a for a, b in zip(alone_ms, beside_ms, strict=True)]
        report.figure(f"slowest {what} alone", statistics.median(alone_ms), "ms")
        report.figure(f"slowest {what} beside them", statistics.median(beside_ms), "ms")
        report.figure(f"{what}, ratio", " ".join(f"{ratio:.1f}" for ratio in sorted(ratios)))
    with serving(50_000) as (server, data):
        process, before = psutil.Process(server.process.pid), server.memory()
        with _other_datasets(server):
            while any(server.store.glob("datasets/*/journal/*")):
                time.sleep(1)
            busy = server.cpu_seconds()
            time.sleep(5)
            report.figure(
                "an idle dataset's memory", (server.memory() - before) / DATASETS / 1e3, "kB"
            )
            report.figure("the idle server", 20 * (server.cpu_seconds() - busy), "% of a core")
            report.figure("its descriptors", process.num_fds())


def _slowest(data: Dataset) -> tuple[float, float]:
    """In milliseconds, of writes and samples that take turns as fast as they can."""
    data.add_episode(EPISODE)
    data.sample(16, 64)
    writes, samples, end = [], [], time.monotonic() + SECONDS
    while (began := time.monotonic()) < end:
        data.add_episode(EPISODE)
        written = time.monotonic()
        data.sample(16, 64)
        writes.append(written - began)
        samples.append(time.monotonic() - written)
    return 1e3 * max(writes), 1e3 * max(samples)


@contextlib.contextmanager
def _other_datasets(server: Server) -> Iterator[None]:
    """Each has just been written, and so is about to need a checkpoint."""
    episode = {"obs": np.arange(20), "reward": np.ones(20)}
    with connect(server.url) as client, ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: client.dataset(f"d{n}").add_episode(episode), range(DATASETS)))
    yield


@contextlib.contextmanager
def _frozen_peers(server: Server) -> Iterator[None]:
    """Half have asked for a batch of 50 MB and read none, and half have stopped in mid-upload."""
    images = np.random.default_rng(0).integers(0, 256, (500, 64, 64, 3), np.uint8)
    with connect(server.url) as client:
        client.dataset("images").add_episode({"image": images})
    ask, address = '{"batch_size": 64, "length": 64}', ("127.0.0.1", urlsplit(server.url).port)
    with contextlib.ExitStack() as stack:
        for _ in range(PEERS // 2):
            reader, writer = (stack.enter_context(socket.create_connection(address)) for _ in "rw")
            reader.sendall(_POST.format("sample", len(ask), ask).encode())
            reader.recv(1)
            writer.sendall(_POST.format("append", 200 << 20, " " * (8 << 20)).encode())
        yield


@contextlib.contextmanager
def _viewer(server: Server) -> Iterator[None]:
    """What the page of all datasets asks for each second, and one dataset's charts."""
    stop, opener = threading.Event(), urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def poll() -> None:
        while not stop.wait(1):
            for path in ("status", "datasets/bench/profile"):
                with opener.open(f"{server.url}/viewer/api/{path}") as reply:
                    reply.read()

    with ThreadPoolExecutor(1) as pool:
        polling = pool.submit(poll)
        try:
            yield
        finally:
            stop.set()
        polling.result()
