"""A process does not exit while a daemon thread may be inside torch, which would abort it."""

import subprocess
import sys

import pytest

from replaysvc_client import connect
from support.cells import rows

LOADER = """
import multiprocessing, sys, threading
import torch
from torch.utils.data import DataLoader
from replaysvc_client import connect
from replaysvc_client.torch import BatchStream

class Late:
    '''A batch that the worker's queue is still sending when the worker has ended.'''

    def __reduce__(self):
        threading.main_thread().join()
        for _ in range(2000):
            torch.zeros(4)
        print("sent", flush=True)
        return int, ()

class SecondIsLate:
    def __init__(self, made):
        self.made, self.count = made, 0

    def __call__(self, batch):
        self.count += 1
        if self.count == 1:
            return batch
        self.made.set()
        return Late()

if __name__ == "__main__":
    stream = BatchStream(connect(sys.argv[1]).dataset("train"), 2, 4)
    context = multiprocessing.get_context("spawn")
    made = context.Event()
    options = {"num_workers": 1, "prefetch_factor": 1, "multiprocessing_context": context}
    batches = iter(DataLoader(stream, None, collate_fn=SecondIsLate(made), **options))
    next(batches)
    made.wait()
    del batches
"""

CACHE = """
import atexit, sys, threading, weakref

def report():
    print(any(thread.name == "replaysvc-stream" for thread in threading.enumerate()))

# The first finalizer registers the hook that runs them all, which so comes after the report.
weakref.finalize(report, int)
atexit.register(report)

from replaysvc_client import connect
from replaysvc_client.torch import BatchStream

stream = BatchStream(connect(sys.argv[1]).dataset("train"), 2, 4, cache_device="cpu")
next(iter(stream))
report()
"""


@pytest.fixture
def output_of(server, tmp_path):
    def run(source):
        (script := tmp_path / "train.py").write_text(source)
        done = subprocess.run([sys.executable, script, server.url], capture_output=True, text=True)
        assert done.returncode == 0 and "Aborted" not in done.stderr, done.stderr
        return done.stdout.split()

    with connect(server.url) as client:
        client.dataset("train").add_episode(rows(1, 500))
    return run


def test_a_spawned_loader_worker_waits_for_the_batch_that_it_is_sending(output_of):
    assert output_of(LOADER) == ["sent"]


def test_threads_that_hold_a_cache_of_tensors_end_before_the_process(output_of):
    assert output_of(CACHE) == ["True", "False"]
