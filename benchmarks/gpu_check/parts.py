"""The parts of the GPU check, each run as `python -m benchmarks.gpu_check.parts PART DEVICE FILE`.

A part yields its figures as it gets them, so that a later failure loses none.
"""

import json
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import torch

from benchmarks.common import episodes, scenes
from benchmarks.common.server import Server
from benchmarks.common.timing import BATCH, LENGTH, batches_per_second, in_turns
from benchmarks.learning import dreamer as learning
from replaysvc_client import Dataset, connect
from replaysvc_client.torch import BatchStream
from replaysvc_dreamer._train.devices import choose_device

Figures = Iterator[dict[str, Any]]
_WAIT_TARGET = 0.01
_EPISODE_ROWS = 250


def machine(device: torch.device, folder: Path) -> Figures:
    yield {"device": str(device), "torch": torch.__version__, "threads": torch.get_num_threads()}
    if device.type == "cuda":
        yield {"gpu": torch.cuda.get_device_name(device), "gpus": torch.cuda.device_count()}


def tests(device: torch.device, folder: Path) -> Figures:
    # The other tests' fixtures need packages that a machine for training may lack.
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--confcutdir=tests/cuda"]
    ended = subprocess.run([*command, f"--junitxml={folder / 'tests.xml'}", "tests/cuda"])
    (suite,) = ElementTree.parse(folder / "tests.xml").getroot()
    yield {name: int(suite.attrib[name]) for name in ("tests", "failures", "errors", "skipped")}
    ended.check_returncode()


def stream(device: torch.device, folder: Path) -> Figures:
    """Batches of pictures a second onto the device, beside the copy of one pinned batch."""
    on_gpu = device.type == "cuda"

    def arriving(draw: Callable[[], object]) -> Callable[[float], float]:
        def draw_and_wait() -> None:
            draw()
            if on_gpu:
                torch.cuda.synchronize()

        return lambda seconds: batches_per_second(draw_and_wait, seconds)

    with Server(folder) as server, connect(server.url) as client:
        data = _fill(client.dataset("train"), 20_000 if on_gpu else 2_000)
        host = [torch.from_numpy(array) for array in data.sample(BATCH, LENGTH).values()]
        host = [tensor.pin_memory() for tensor in host] if on_gpu else host
        streams = {
            "default": BatchStream(data, BATCH, LENGTH, device=device),
            "cache_device": BatchStream(data, BATCH, LENGTH, device=device, cache_device=device),
        }
        contenders = {name: arriving(iter(item).__next__) for name, item in streams.items()}
        contenders["pinned_copy"] = arriving(
            lambda: [tensor.to(device, non_blocking=True, copy=True) for tensor in host]
        )
        rates = in_turns(contenders, *((3, 1.5) if on_gpu else (1, 0.3)))
        for item in streams.values():
            item.close()
    medians = {name: statistics.median(values) for name, values in rates.items()}
    yield {"batches_per_second": medians}
    yield {"share_of_pinned_copy": {k: medians[k] / medians["pinned_copy"] for k in streams}}


def updates(device: torch.device, folder: Path) -> Figures:
    """A published size on pictures from a server, with stored states, chains and write-back."""
    options = ["--role=learner", f"--device={device}", "--set=replay.ratio=0"]
    options += ["--set=replay.mode=chain", "--set=replay.latents=true"]
    if device.type == "cuda":
        options += ["--seconds=20", "--log-every=25"]
        runs = {
            "size12m": ["--preset=size12m"],
            "size12m_without_graph": ["--preset=size12m", "--set=cuda_graph=false"],
            "size200m": ["--preset=size200m"],
        }
    else:
        options += ["--updates=8", "--log-every=2"]
        runs = {"size1m_on_2_x_8": ["--preset=size1m", "--batch-size=2", "--length=8"]}
    with Server(folder) as server, connect(server.url) as client:
        for name, own in runs.items():
            _fill(client.dataset(name), 20_000 if device.type == "cuda" else 2_000)
            own = [*own, f"--store={server.url}", f"--dataset={name}"]
            reports = [
                line for line in learning.train(folder / name, own + options) if "loss" in line
            ]
            # The first half fills the cache, picks kernels and records the graph.
            later = reports[len(reports) // 2 :]
            rate, waiting = (
                statistics.median(line[f"speed/{key}"] for line in later)
                for key in ("updates_per_second", "data_wait_share")
            )
            figures = {"updates_per_second": rate, "data_wait_share": waiting}
            yield {name: figures | {"meets_wait_target": waiting < _WAIT_TARGET}}


def short_run(device: torch.device, folder: Path) -> Figures:
    """CartPole through a server, with the learner on the device. It must double its return."""
    options = ["--task=gym:CartPole-v1", "--preset=cpu", f"--device={device}"]
    options += [
        f"--store={folder / 'store'}",
        f"--updates={2000 if device.type == 'cuda' else 600}",
    ]
    lines = learning.train(folder, [*options, "--seconds=60"])
    last = [line for line in lines if "eval/return" in line][-1]
    random = learning.random_return(folder)
    yield {"updates": last["update"], "steps": last["steps"]}
    yield {"return": last["eval/return"], "random_return": random}
    if last["eval/return"] < 2 * random:
        raise SystemExit("the agent has not learned")


def _fill(data: Dataset, rows: int) -> Dataset:
    """Episodes of a rendered scene, in 64 x 64 pictures."""
    random = np.random.default_rng(0)
    scene = {
        "image": scenes.camera(_EPISODE_ROWS, 64, 64),
        "action": random.uniform(-1, 1, (_EPISODE_ROWS, 6)).astype(np.float32),
        "reward": random.random(_EPISODE_ROWS, np.float32),
        "is_first": np.arange(_EPISODE_ROWS) == 0,
    }
    for episode in episodes.tiled([scene], rows):
        data.add_episode(episode)
    return data


PARTS = {
    "machine": machine,
    "tests": tests,
    "stream": stream,
    "updates": updates,
    "learning": short_run,
}

if __name__ == "__main__":
    part, device_name, file = sys.argv[1:]
    chosen = choose_device(device_name)
    if device_name == "auto" and chosen.type == "cpu":
        sys.exit("there is no GPU to check; --device cpu rehearses the check without one")
    with open(file, "a") as report:
        for measured in PARTS[part](chosen, Path(file).parent):
            print(json.dumps(measured), file=report, flush=True)
