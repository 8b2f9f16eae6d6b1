"""A task as a source of rows. Imports no torch."""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np
import PIL.Image
from gymnasium import spaces
from numpy.typing import NDArray

from replaysvc_client import Field, InvalidInput
from replaysvc_client.gym._spaces import space_leaves
from replaysvc_dreamer._config.schema import EnvConfig
from replaysvc_dreamer._envs.simulators import draw_cartpole, make_simulator

Row = dict[str, Any]

_RENDERED = "image"
# The field in which frames are recorded for people to watch. No model reads it.
FRAME_FIELD = "log_frame"
# Tasks whose frames `draw_cartpole` makes, so that they need no graphics library.
_DRAWN_HERE = ("gym:CartPole-v0", "gym:CartPole-v1")


class Environment:
    """One simulator, whose resets and steps come out as rows.

    It takes actions as they are stored: classes count from zero, and floats lie in [-1, 1].
    """

    def __init__(self, task: str, config: EnvConfig, *, render: bool = False) -> None:
        self._task, self._config = task, config
        self._renders = config.observe != "default"
        records = config.record and task not in _DRAWN_HERE
        self._env = make_simulator(task, config, render or self._renders or records)
        leaves = space_leaves(self._env.observation_space, "observation", "observation", (), False)
        self._leaves = [] if config.observe == "pixels" else list(leaves)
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
            # Class 0 stands for the lowest value.
            native = action + getattr(space, "low", getattr(space, "start", 0))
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
        for leaf in self._leaves:
            value = leaf.find(observation)
            if self._shrinks(leaf.field):
                value = _resize(value, self._config.image_size)
            elif leaf.start is not None:
                value = value - leaf.start
            row[leaf.name] = np.array(value, self.fields[leaf.name]["dtype"])
        if self._renders:
            row[_RENDERED] = self.render(self._config.image_size)
        if self._config.record:
            side, drawn = self._config.image_size, self._task in _DRAWN_HERE
            row[FRAME_FIELD] = draw_cartpole(observation, side) if drawn else self.render(side)
        flags = {"is_first": self._steps == 0, "is_last": last, "is_terminal": terminal}
        return row | {"action": action, "reward": np.float32(reward)} | flags

    def _declare(self) -> dict[str, dict[str, Any]]:
        side = self._config.image_size
        fields: dict[str, dict[str, Any]] = {}
        for leaf in self._leaves:
            fields[leaf.name] = _declaration(leaf.field) | {"role": "observation"}
            if self._shrinks(leaf.field):
                fields[leaf.name]["shape"][:2] = side, side
        if self._renders:
            fields[_RENDERED] = {"dtype": "uint8", "shape": [side, side, 3]}
        actions = self._env.action_space
        action = next(space_leaves(actions, "action", "action", strict=False), None)
        problem = None
        if not fields:
            problem = f"its observation space {self._env.observation_space} holds no array"
        elif action is None or action.path:
            problem = (
                f"its action space {actions} is no Box, Discrete, MultiDiscrete or MultiBinary"
            )
        if problem or action is None:
            with contextlib.closing(self):
                raise InvalidInput(f"cannot use {self._task!r}: {problem}")
        fields["action"] = _declaration(action.field)
        if isinstance(actions, spaces.Box) and actions.dtype.kind != "f":
            classes = actions.high.astype(int) - actions.low + 1
            fields["action"] |= {"dtype": "int64", "classes": classes.ravel().tolist()}
        return fields

    def _shrinks(self, field: Field) -> bool:
        """Whether this is a colour or grey picture that is larger than `image_size`."""
        shape = field.shape
        is_picture = field.dtype == np.uint8 and len(shape) > 1 and shape[2:] in ((), (1,), (3,))
        return is_picture and min(shape[:2]) > self._config.image_size


def _declaration(field: Field) -> dict[str, Any]:
    dtype = "float32" if field.dtype.kind == "f" else field.dtype.name
    classes = list(field.classes) if isinstance(field.classes, tuple) else field.classes
    return {"dtype": dtype, "shape": list(field.shape)} | ({"classes": classes} if classes else {})


def _resize(frame: NDArray[np.uint8], side: int) -> NDArray[np.uint8]:
    picture = PIL.Image.fromarray(frame[..., 0] if frame.shape[2:] == (1,) else frame)
    resized = np.asarray(picture.resize((side, side), PIL.Image.Resampling.BOX))
    return resized.reshape(side, side, *frame.shape[2:])
