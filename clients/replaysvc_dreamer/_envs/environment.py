"""A task as a source of rows. Imports no torch."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import PIL.Image
from gymnasium import spaces
from numpy.typing import NDArray

from replaysvc_client import InvalidInput
from replaysvc_dreamer._config.schema import EnvConfig
from replaysvc_dreamer._envs.simulators import draw_cartpole, make_simulator

Row = dict[str, Any]
_Path = tuple[Any, ...]

_ARRAYS = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
_RENDERED = "image"
# The field in which frames are recorded for people to watch. No model reads it.
FRAME_FIELD = "log_frame"
_SKETCHED = ("gym:CartPole-v0", "gym:CartPole-v1")


class Environment:
    """Takes actions as they are stored: classes count from zero, and floats lie in [-1, 1]."""

    def __init__(self, task: str, config: EnvConfig, *, render: bool = False) -> None:
        self._task, self._config = task, config
        self._renders = config.observe != "default"
        records = config.record and task not in _SKETCHED
        self._env = make_simulator(task, config, render or self._renders or records)
        self._parts = {}
        if config.observe != "pixels":
            for path, space in _array_spaces(self._env.observation_space, ()):
                self._parts["/".join(map(str, ("observation", *path)))] = path, space
        self.fields = self._declare()
        """The declarations of the observations and the action."""
        self._random = np.random.default_rng()
        self._steps = 0

    def reset(self, seed: int | None = None) -> Row:
        """Row 0 of a new episode. A seed also fixes later episodes, and `random_action`."""
        if seed is not None:
            self._random = np.random.default_rng([seed, 1])
        self._steps = 0
        action = np.zeros(self.fields["action"]["shape"], self.fields["action"]["dtype"])
        return self._row(self._env.reset(seed=seed)[0], action, 0.0, False, False)

    def step(self, action: NDArray[Any]) -> Row:
        """The next row, with the numbers in the step's `info` whose names start with `log_`."""
        space, field = self._env.action_space, self.fields["action"]
        action = action.reshape(field["shape"]).astype(field["dtype"])
        if isinstance(space, spaces.Box) and "classes" not in field:
            # Where a bound is infinite there is no range to scale to.
            bounded = np.isfinite(space.low) & np.isfinite(space.high)
            low, high = np.where(bounded, space.low, -1), np.where(bounded, space.high, 1)
            native = np.clip(low + (action + 1) / 2 * (high - low), space.low, space.high)
        else:
            native = action + _start(space)
        observation, reward, terminated, truncated, info = self._env.step(
            np.asarray(native, space.dtype)[()]
        )
        self._steps += 1
        last = terminated or truncated or self._steps == self._config.time_limit
        logs = {key: value for key, value in info.items() if str(key).startswith("log_")}
        return self._row(observation, action, float(reward), bool(last), bool(terminated)) | logs

    def random_action(self) -> NDArray[Any]:
        field = self.fields["action"]
        size = int(np.prod(field["shape"]))
        if "classes" in field:
            return self._random.integers(field["classes"], size=size)
        return self._random.uniform(-1, 1, size)

    def render(self, side: int) -> NDArray[np.uint8]:
        try:
            frame: Any = self._env.render()
        except Exception as error:  # graphics libraries share no class of errors
            raise InvalidInput(f"cannot render {self._task!r}: {error}") from None
        if not isinstance(frame, np.ndarray):
            raise InvalidInput(f"cannot render {self._task!r}: it has no rgb_array mode")
        return _resize(frame, side)

    def close(self) -> None:
        self._env.close()

    def _row(
        self, observation: Any, action: NDArray[Any], reward: float, last: bool, terminal: bool
    ) -> Row:
        row: Row = {}
        for name, (path, space) in self._parts.items():
            value = observation
            for key in path:
                value = value[key]
            if self._shrinks(space):
                value = _resize(value, self._config.image_size)
            elif not isinstance(space, spaces.Box):
                value = value - _start(space)
            row[name] = np.array(value, self.fields[name]["dtype"])
        if self._renders:
            row[_RENDERED] = self.render(self._config.image_size)
        if self._config.record:
            side, sketched = self._config.image_size, self._task in _SKETCHED
            row[FRAME_FIELD] = draw_cartpole(observation, side) if sketched else self.render(side)
        flags = {"is_first": self._steps == 0, "is_last": last, "is_terminal": terminal}
        return row | {"action": action, "reward": np.float32(reward)} | flags

    def _declare(self) -> dict[str, dict[str, Any]]:
        side = self._config.image_size
        fields = {name: _field(space) for name, (_, space) in self._parts.items()}
        for name, (_, space) in self._parts.items():
            fields[name]["role"] = "observation"
            if self._shrinks(space):
                fields[name]["shape"][:2] = side, side
        if self._renders:
            fields[_RENDERED] = {"dtype": "uint8", "shape": [side, side, 3]}
        actions = self._env.action_space
        problem = None
        if not fields:
            problem = f"its observation space {self._env.observation_space} holds no array"
        elif not isinstance(actions, _ARRAYS):
            problem = (
                f"its action space {actions} is no Box, Discrete, MultiDiscrete or MultiBinary"
            )
        if problem:
            with contextlib.closing(self):
                raise InvalidInput(f"cannot use {self._task!r}: {problem}")
        fields["action"] = _field(actions)
        if isinstance(actions, spaces.Box) and actions.dtype.kind != "f":
            classes = actions.high.astype(int) - actions.low + 1
            fields["action"] |= {"dtype": "int64", "classes": classes.ravel().tolist()}
        return fields

    def _shrinks(self, space: spaces.Space[Any]) -> bool:
        """Whether this is a colour or grey picture that is larger than `image_size`."""
        shape = space.shape or ()
        is_picture = space.dtype == np.uint8 and len(shape) > 1 and shape[2:] in ((), (1,), (3,))
        return is_picture and min(shape[:2]) > self._config.image_size


def _array_spaces(space: spaces.Space[Any], path: _Path) -> Iterator[tuple[_Path, Any]]:
    """Text, graphs and sequences have no fixed shape, and are left out."""
    if isinstance(space, (spaces.Dict, spaces.Tuple)):
        parts = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
        for key, part in parts:
            yield from _array_spaces(part, (*path, key))
    elif isinstance(space, _ARRAYS):
        yield path, space


def _field(space: spaces.Space[Any]) -> dict[str, Any]:
    dtype = np.dtype(space.dtype)
    field: dict[str, Any] = {
        "dtype": "float32" if dtype.kind == "f" else dtype.name,
        "shape": list(space.shape or ()),
    }
    if isinstance(space, spaces.Discrete):
        field["classes"] = int(space.n)
    elif isinstance(space, spaces.MultiDiscrete):
        field["classes"] = space.nvec.ravel().tolist()
    elif isinstance(space, spaces.MultiBinary):
        field["classes"] = 2
    return field


def _start(space: spaces.Space[Any]) -> Any:
    """What class 0 stands for."""
    return space.low if isinstance(space, spaces.Box) else getattr(space, "start", 0)


def _resize(frame: NDArray[np.uint8], side: int) -> NDArray[np.uint8]:
    picture = PIL.Image.fromarray(frame[..., 0] if frame.shape[2:] == (1,) else frame)
    resized = np.asarray(picture.resize((side, side), PIL.Image.Resampling.BOX))
    return resized.reshape(side, side, *frame.shape[2:])
