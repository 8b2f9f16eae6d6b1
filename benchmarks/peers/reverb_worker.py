"""Reverb's side of the benchmark. It runs in an environment of its own, with numpy 1.

It reads one JSON command a line, and answers each with one line. The server is a second process,
reached by gRPC on loopback.
"""

import itertools
import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import reverb
import tensorflow as tf

from benchmarks.common.episodes import single_rows
from benchmarks.common.timing import BATCH, LENGTH, batches_per_second


def serve() -> None:
    table = reverb.Table(
        "replay",
        sampler=reverb.selectors.Uniform(),
        remover=reverb.selectors.Fifo(),
        max_size=10**6,
        rate_limiter=reverb.rate_limiters.MinSize(1),
    )
    server = reverb.Server([table])
    print(server.port, flush=True)
    sys.stdin.read()


class Worker:
    def __init__(self) -> None:
        command = [sys.executable, "-m", __spec__.name, "serve"]
        self._server = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._address = f"localhost:{int(self._server.stdout.readline())}"
        self._client = reverb.Client(self._address)
        self._pipelines: dict[tuple[int, int], Any] = {}

    def fill(self, file: str, rows: int, chunk_length: int) -> float:
        """An item for each step, so that a sequence may start anywhere. Returns rows a second."""
        self._pipelines.clear()
        self._client.reset("replay")
        with np.load(Path(file)) as columns:
            self._columns = dict(columns)
        steps = single_rows([self._columns])
        keep = LENGTH + chunk_length
        started = time.perf_counter()
        with self._client.trajectory_writer(keep) as writer:
            for name in self._columns:
                writer.configure((name,), num_keep_alive_refs=keep, max_chunk_length=chunk_length)
            for number, step in enumerate(itertools.islice(itertools.cycle(steps), rows)):
                writer.append(step)
                if number >= LENGTH - 1:
                    item = {name: column[-LENGTH:] for name, column in writer.history.items()}
                    writer.create_item("replay", 1.0, item)
            writer.flush()
        return rows / (time.perf_counter() - started)

    def sample(self, streams: int, in_flight: int, seconds: float) -> float:
        if (streams, in_flight) not in self._pipelines:
            self._pipelines = {(streams, in_flight): iter(self._pipeline(streams, in_flight))}
        return batches_per_second(self._pipelines[streams, in_flight].__next__, seconds)

    def _pipeline(self, streams: int, in_flight: int) -> Any:
        def batches(_: Any) -> Any:
            return reverb.TrajectoryDataset(
                self._address,
                "replay",
                shapes={
                    k: tf.TensorShape([LENGTH, *v.shape[1:]]) for k, v in self._columns.items()
                },
                dtypes={k: tf.as_dtype(v.dtype) for k, v in self._columns.items()},
                max_in_flight_samples_per_worker=in_flight,
                num_workers_per_iterator=1,
            ).batch(BATCH, drop_remainder=True)

        parallel = tf.data.Dataset.range(streams).interleave(
            batches, cycle_length=streams, num_parallel_calls=streams, deterministic=False
        )
        return parallel.prefetch(2)


if __name__ == "__main__":
    if sys.argv[1:] == ["serve"]:
        serve()
    else:
        worker = Worker()
        for line in sys.stdin:
            method, *arguments = json.loads(line)
            print(json.dumps(getattr(worker, method)(*arguments)), flush=True)
