"""What each case is given, and a served dataset for it to measure."""

import contextlib
import dataclasses
import math
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from benchmarks.common.episodes import Episode, tiled
from benchmarks.common.report import Report
from benchmarks.common.server import Server
from benchmarks.common.timing import BATCH, LENGTH
from replaysvc_client import Dataset, Stream, connect
from replaysvc_client._read import table_files, tables

# Past the server's quiet time, after which it seals what is left.
SETTLE_SECONDS = 6.5


@dataclasses.dataclass
class Bench:
    """The report, the command's settings, and the Pythons that have the peers, if any do."""

    report: Report
    rows: int
    rounds: int
    seconds: float
    reverb_python: Path | None
    lerobot_python: Path | None
    swm_python: Path | None = None
    # A video file, for frames of a real camera.
    footage: Path | None = None

    def milliseconds(self, name: str, call: Callable[[], object], times: int) -> None:
        spent = []
        for _ in range(times + 1):
            started = time.perf_counter()
            call()
            spent.append(1e3 * (time.perf_counter() - started))
        self.report.figure(f"{name}, median", statistics.median(spent[1:]), "ms")
        self.report.figure(f"{name}, slowest tenth from", float(np.percentile(spent[1:], 90)), "ms")


@contextlib.contextmanager
def serving(max_steps: int | None, *flags: str) -> Iterator[tuple[Server, Dataset]]:
    with (
        tempfile.TemporaryDirectory() as directory,
        Server(Path(directory), None, *flags) as server,
        connect(address_file=server.address_file) as client,
    ):
        yield server, client.dataset("bench", max_steps=max_steps)
    # Or they would take the next case's room for a while.
    tables._drop_unused(-math.inf)


def fill(data: Dataset, episodes: list[Episode], rows: int) -> None:
    for episode in tiled(episodes, rows):
        data.add_episode(episode)


def sent_bytes(server: Server) -> float:
    lines = server.get("/metrics").splitlines()
    return next(
        float(line.split()[1]) for line in lines if line.startswith("replaysvc_sent_bytes_t")
    )


def table_bytes() -> int:
    return sum(file.stat().st_size for file in table_files.folder().glob("*.table"))


def warmed(stream: Stream, rows: int) -> Stream:
    """After this many batches, even the chunks at episodes' starts have been drawn."""
    for _ in range(20 * rows // (BATCH * LENGTH)):
        next(stream)
    return stream
