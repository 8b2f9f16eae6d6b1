"""Resets and steps in, aligned rows out."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from ._arrays import Columns
from ._writer import Writer
from .errors import InvalidInput


class Recorder:
    """Follows the episodes of numbered environments. It keeps the arrays that it is given."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        # The latest observation of each environment whose episode can take another step.
        self.current: dict[int, Columns] = {}
        # Environments whose next step ignores its action and returns row 0.
        self.resetting: set[int] = set()
        # Row 0 waits for the first step, so that a reset which nothing follows stores nothing.
        self._unwritten: set[int] = set()

    def check_ready(self, envs: Iterable[int]) -> None:
        if idle := [env for env in envs if env not in self.current and env not in self.resetting]:
            raise InvalidInput(
                f"reset environments {idle} before stepping them: they have not been reset since "
                "they were wrapped, since their episode ended, or since a call failed"
            )

    @contextlib.contextmanager
    def unbroken(self) -> Iterator[None]:
        """End every episode if the block fails: a step may be missing, and none may follow it."""
        try:
            yield
        except BaseException:
            for env in list(self.current):
                self.end(env)
            self.resetting.clear()
            raise

    def start(self, env: int, observation: Columns) -> None:
        self.end(env)
        self.resetting.discard(env)
        self.current[env] = observation
        self._unwritten.add(env)

    def step(
        self,
        env: int,
        observation: Columns,
        action: Columns,
        reward: Any,
        terminated: bool,
        truncated: bool,
    ) -> None:
        if env in self._unwritten:
            flags = {"is_first": True, "is_last": False, "is_terminal": False}
            self._writer.add({**self.current[env], "reward": 0.0, **flags}, env)
            self._unwritten.remove(env)
        flags = {"is_last": terminated or truncated, "is_terminal": terminated}
        self._writer.add({**observation, **action, "reward": _as_float(reward), **flags}, env)
        self.current[env] = observation
        if flags["is_last"]:
            self.end(env)

    def end(self, env: int) -> None:
        self.current.pop(env, None)
        self._writer.end_episode(env)


def _as_float(reward: Any) -> Any:
    """A Python number, stored as float32 by default. A reward that is a vector stays one."""
    return reward.tolist() if hasattr(reward, "tolist") else reward
