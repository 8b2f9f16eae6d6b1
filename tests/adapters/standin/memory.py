"""Print the trainer's own memory, on Linux, as its dataset grows: `memory.py URL`."""

import itertools
import pathlib
import re
import sys
import tempfile

import tools

import dreamer
from replaysvc_client.dreamerv3_torch import install

install(tools, sys.argv[1])
with tempfile.TemporaryDirectory() as logdir:
    run = dreamer.Run(pathlib.Path(logdir), limit=0, side=64)
    batches = tools.from_generator(tools.sample_episodes(run.train_eps, 64), 16)
    envs = [tools.Env(itertools.count(), 500, side=64)]
    for thousands in range(5, 81, 5):
        tools.simulate(envs, run.train_eps, run.traindir, steps=5000)
        run.evaluate()
        for _ in range(10):
            next(batches)
        if thousands % 10 == 0:
            resident = re.search(r"RssAnon:\s*(\d+)", pathlib.Path("/proc/self/status").read_text())
            stored = run.train_eps.data.info().raw_bytes
            print(
                f"{thousands},000 steps, {stored >> 20} MiB: {int(resident[1]) >> 10} MiB resident"
            )
