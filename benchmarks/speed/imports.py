"""Measurements of import and export."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.common.bench import Bench, serving
from benchmarks.common.episodes import Episode
from benchmarks.common.sources import SOURCES, csv, diffusion_policy, parquet

# The command reports on itself: what its parent could read would include the parent's own peak.
_MEASURED = """
import os, sys, time
from benchmarks.common.server import peak_memory
from replaysvc.cli import main
status = main(sys.argv[1:])
print(peak_memory(os.getpid()), time.process_time())
sys.exit(status)
"""


def command(*arguments: object) -> tuple[float, float]:
    """Its peak memory in MB, and its processor time."""
    words = [sys.executable, "-c", _MEASURED, *map(str, arguments)]
    memory, seconds = subprocess.check_output(words, text=True).split()[-2:]
    return int(memory) / 1e6, float(seconds)


def imports(bench: Bench, name: str, episodes: list[Episode]) -> None:
    shapes = {key: a.shape for key, a in episodes[0].items() if a.dtype == np.uint8}
    image = next((key for key, shape in shapes.items() if shape[3:] == (3,)), None)
    if image is None:
        print(f"\nNo imports are measured: {name} has no RGB frames with channels last")
        return
    report, frames = bench.report, np.concatenate([episode[image] for episode in episodes])
    for write in SOURCES:
        for rows in (bench.rows // 5, 2 * bench.rows):
            with tempfile.TemporaryDirectory() as folder, serving(0) as (server, data):
                (source := Path(folder, "source")).mkdir()
                write(source, frames, rows)
                target = f"--store={server.url}", f"--dataset={data.name}"
                aligned = ["--aligned=from"] * (write in (csv, parquet))
                memory, seconds = command("import", source, *target, *aligned)
                raw = data.info().raw_bytes / 1e9
                report.section(f"Importing {raw:.2f} GB of {name} from {write.__name__}")
                report.figure("peak memory", memory, "MB")
                report.figure("processor time", seconds, "s")
                if write is diffusion_policy and rows > bench.rows:
                    for kind in ("npz", "zarr", "minari"):
                        place = Path(folder, kind), f"--format={kind}"
                        memory, _ = command("export", *place, *target)
                        report.figure(f"exported as {kind}, peak memory", memory, "MB")
