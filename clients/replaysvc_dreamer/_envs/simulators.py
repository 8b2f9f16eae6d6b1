"""The simulator that a task names, behind Gymnasium's interface. Imports no torch."""

from __future__ import annotations

import difflib
import importlib
import os
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any, SupportsFloat

import gymnasium
import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from replaysvc_client import InvalidInput
from replaysvc_dreamer._config.schema import EnvConfig

Simulator = gymnasium.Env[Any, Any]
_Step = tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]
_MAX_NOOPS = 30
_SKY, _TRACK, _CART, _POLE = (238, 242, 247), (150, 160, 175), (40, 62, 104), (226, 128, 44)
# In shares of the picture's side. The pole is longer than life, so that its lean shows.
_TRACK_HEIGHT, _POLE_LENGTH, _METRE = 0.78, 0.52, 0.16


def make_simulator(task: str, config: EnvConfig, render: bool) -> Simulator:
    """Raises `InvalidInput` for a task that is unknown or whose package is missing."""
    suite, _, name = task.partition(":")
    if not ((suite in ("gym", "dmc") and name) or task == "crafter"):
        raise InvalidInput(
            f"unknown task {task!r}: expected gym:ID, dmc:DOMAIN_TASK or crafter, "
            "such as gym:CartPole-v1"
        )
    try:
        if suite == "gym":
            return _make_gym(name, config, render)
        if suite == "dmc":
            return _Repeat(_Control(name, config), config.action_repeat or 2)
        return _Repeat(_Crafter(config), config.action_repeat or 1)
    except (gymnasium.error.Error, ImportError, TypeError, ValueError) as error:
        raise InvalidInput(f"cannot make {task!r}: {error}") from None


def _require(module: str, package: str) -> Any:
    if find_spec(module.partition(".")[0]) is None:
        raise ImportError(f"it needs the package {package}: run pip install {package}")
    return importlib.import_module(module)


def _make_gym(name: str, config: EnvConfig, render: bool) -> Simulator:
    options = {"render_mode": "rgb_array"} | config.options if render else config.options
    if name.startswith("ALE/") or (name not in gymnasium.registry and find_spec("ale_py")):
        # Importing it registers the games.
        ale = _require("ale_py", "ale-py")
        ale.ALEInterface.setLoggerMode(ale.LoggerMode.Error)
    if name in gymnasium.registry and "ale_py" in str(gymnasium.registry[name].entry_point):
        game = gymnasium.make(name, **{"frameskip": 1} | options)
        return _Atari(game, config.action_repeat or 4)
    if render:
        _render_without_a_screen()
    return _Repeat(gymnasium.make(name, **options), config.action_repeat or 1)


def _render_without_a_screen() -> None:
    if sys.platform == "linux" and not os.environ.get("DISPLAY"):
        os.environ.setdefault("MUJOCO_GL", "egl")


class _Repeat(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Holds each action for `count` frames, and sums their rewards."""

    def __init__(self, env: Simulator, count: int) -> None:
        super().__init__(env)
        self._count = count

    def step(self, action: Any) -> _Step:
        total, frames = 0.0, []
        for _ in range(self._count):
            observation, reward, terminated, truncated, info = self.env.step(action)
            total += float(reward)
            frames.append(observation)
            if terminated or truncated:
                break
        return self._combine(frames), total, terminated, truncated, info

    def _combine(self, frames: list[Any]) -> Any:
        return frames[-1]


class _Atari(_Repeat):
    """Starts after a random number of no-ops. Sprites flicker, so two frames are pooled."""

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed)
        if isinstance(self.action_space, spaces.Discrete):
            for _ in range(self.np_random.integers(_MAX_NOOPS + 1)):
                observation, _, terminated, truncated, info = self.env.step(0)
                if terminated or truncated:
                    return self.env.reset()
        return observation, info

    def _combine(self, frames: list[Any]) -> Any:
        return np.maximum.reduce(frames[-2:]) if frames[-1].ndim > 1 else frames[-1]


class _Control(Simulator):
    """A task of the DeepMind Control Suite."""

    def __init__(self, name: str, config: EnvConfig) -> None:
        _render_without_a_screen()
        suite = _require("dm_control.suite", "dm_control")
        tasks = {f"{domain}_{task}": (domain, task) for domain, task in suite.ALL_TASKS}
        if name not in tasks:
            nearest = difflib.get_close_matches(name, tasks, 1, 0)[0]
            raise ValueError(f"the nearest task is dmc:{nearest}")
        self._env = suite.load(*tasks[name], task_kwargs=config.options)
        self._size = config.image_size
        # The quadruped's first camera looks down from too far away.
        self._camera = 2 if name.startswith("quadruped") else 0
        self.observation_space = spaces.Dict(
            {
                key: spaces.Box(-np.inf, np.inf, spec.shape, np.float64)
                for key, spec in self._env.observation_spec().items()
            }
        )
        spec = self._env.action_spec()
        low, high = (np.broadcast_to(end, spec.shape) for end in (spec.minimum, spec.maximum))
        self.action_space = spaces.Box(low, high, dtype=np.float64)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self._env.task.random.seed(seed)
        return self._env.reset().observation, {}

    def step(self, action: Any) -> _Step:
        result = self._env.step(action)
        terminated = result.last() and result.discount == 0
        return result.observation, result.reward, terminated, result.last() and not terminated, {}

    def render(self) -> Any:
        return self._env.physics.render(self._size, self._size, camera_id=self._camera)

    def close(self) -> None:
        self._env.physics.free()


class _Crafter(Simulator):
    """Crafter. An episode's last step logs which achievements it has unlocked."""

    def __init__(self, config: EnvConfig) -> None:
        self._make = _require("crafter", "crafter").Env
        self._options = {"size": config.image_size} | config.options
        self._env = self._make(**self._options)
        self.observation_space = spaces.Box(0, 255, self._env.observation_space.shape, np.uint8)
        self.action_space = spaces.Discrete(self._env.action_space.n)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self._env = self._make(**self._options | {"seed": seed})
        return self._env.reset(), {}

    def step(self, action: Any) -> _Step:
        image, reward, done, info = self._env.step(int(action))
        terminated = info["discount"] == 0
        # Logs are summed over an episode, so they are given once, at its end.
        logs = {f"log_{name}": float(count > 0) for name, count in info["achievements"].items()}
        return image, reward, terminated, done and not terminated, logs if done else {}

    def render(self) -> Any:
        return self._env.render()


def draw_cartpole(state: Sequence[float], side: int) -> NDArray[np.uint8]:
    """`state` is CartPole's observation: position, speed, angle and angular speed."""
    frame = np.full((side, side, 3), _SKY, np.uint8)
    x = (np.arange(side, dtype=np.float32) + 0.5) / side - (0.5 + float(state[0]) * _METRE)
    y = _TRACK_HEIGHT - (np.arange(side, dtype=np.float32)[:, None] + 0.5) / side
    sine, cosine = float(np.sin(state[2])), float(np.cos(state[2]))
    along, across = x * sine + y * cosine, x * cosine - y * sine

    def paint(colour: tuple[int, int, int], outside: NDArray[Any]) -> None:
        """`outside` is the distance from a shape. Soft edges show moves of less than a pixel."""
        cover = 0.5 - outside * side
        touched = cover > 0
        share = np.minimum(cover[touched], 1)[:, None]
        frame[touched] = frame[touched] * (1 - share) + share * colour + 0.5

    frame[int((_TRACK_HEIGHT + 0.05) * side)] = _TRACK
    paint(_CART, np.maximum(abs(x) - 0.1, abs(y) - 0.05))
    paint(_POLE, np.maximum(abs(across) - 0.02, abs(along - _POLE_LENGTH / 2) - _POLE_LENGTH / 2))
    return frame
