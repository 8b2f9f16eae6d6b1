import contextlib
import json
import os
import signal
import subprocess
import sys

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import replaysvc
from support.server import clean_environment


@pytest.fixture(autouse=True)
def seeded_torch():
    """Seeded, and on one thread: more only slow down models this small."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def embedded(tmp_path):
    with replaysvc.open(tmp_path / "store") as client:
        yield client


class Echo(gymnasium.Env):
    """Pays the sum of its action, for five steps, and shows the last one."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(self, actions=None, render_mode=None):
        self.render_mode = render_mode
        self.action_space = spaces.MultiDiscrete([2, 3]) if actions is None else actions
        self.observation_space = spaces.Dict(
            camera=spaces.Box(0, 255, (24, 32, 3), np.uint8),
            last=spaces.Box(-100, 100, (spaces.flatten_space(self.action_space).shape[0],)),
            time=spaces.Discrete(6, start=10),
            words=spaces.Text(5),
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self._observe(np.zeros(self.observation_space["last"].shape)), {}

    def step(self, action):
        assert action in self.action_space
        self.time += 1
        seen = self._observe(spaces.flatten(self.action_space, action))
        return seen, float(np.sum(action)), self.time == 5, False, {"log_steps": 1.0}

    def render(self):
        frame = np.zeros((24, 32, 3), np.uint8)
        frame[:, : 5 * self.time] = (255, 128, 0)
        return frame

    def _observe(self, last):
        last = last.astype(np.float32)
        return {"camera": self.render(), "last": last, "time": 10 + self.time, "words": "hello"}


@pytest.fixture
def echo():
    gymnasium.register("Echo-v0", Echo)
    yield "gym:Echo-v0"
    del gymnasium.registry["Echo-v0"]


@pytest.fixture
def moving_bar():
    """An episode in which a red bar crosses a blue 16 x 16 image."""
    rows = np.arange(16)
    image = np.zeros((16, 16, 16, 3), np.uint8)
    image[..., 2] = 200
    image[rows, :, rows] = (255, 0, 0)
    return {
        "image": image,
        "position": rows.astype(np.float32),
        "action": np.sin(rows, dtype=np.float32),
        "reward": np.ones(16, np.float32),
        "is_terminal": rows == 15,
    }


class Logs:
    def __init__(self, path):
        self.path = path

    def metrics(self, key="loss"):
        """The complete lines that have `key`."""
        file = self.path / "metrics.jsonl"
        lines = file.read_text().split("\n")[:-1] if file.exists() else []
        return [line for line in map(json.loads, lines) if key in line]

    def state(self):
        """Every weight, optimiser moment and counter of the checkpoint."""
        with np.load(self.path / "checkpoint.npz", allow_pickle=False) as file:
            return {name: file[name].tobytes() for name in file if name != "run/json"}


@pytest.fixture
def logs(tmp_path):
    return lambda name="logs": Logs(tmp_path / name)


class Launched(subprocess.Popen):
    def read_until(self, prefix):
        for line in self.stdout:
            if line.startswith(prefix):
                return line
        pytest.fail(f"it ended without printing {prefix!r}: {self.stderr.read()}")

    def kill_group(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)


@pytest.fixture
def launch():
    """Start `python ...` in a process group of its own, which is killed after the test."""
    with contextlib.ExitStack() as stack:

        def start(*arguments, **variables):
            process = Launched(
                [sys.executable, *map(str, arguments)],
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
                env=clean_environment() | {"OMP_NUM_THREADS": "1"} | variables,
                start_new_session=True,
            )
            stack.enter_context(process)
            stack.callback(process.kill_group)
            return process

        yield start
