"""Record Gymnasium environments, single or vector, into a dataset."""

from __future__ import annotations

import contextlib
import copy
import logging
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, overload

import numpy as np

from replaysvc_client._core.arrays import Columns, raw_bytes
from replaysvc_client._core.checks import brief
from replaysvc_client._dataset import Dataset
from replaysvc_client._write.writer import Writer
from replaysvc_client.errors import InvalidInput
from replaysvc_client.gym._spaces import (
    action_leaves,
    declare,
    observation_leaves,
    read,
    read_batch,
)

log = logging.getLogger("replaysvc")


try:
    import gymnasium
    from gymnasium.vector import (
        AsyncVectorEnv,
        AutoresetMode,
        SyncVectorEnv,
        VectorEnv,
        VectorWrapper,
    )
except ImportError as error:
    raise ImportError(
        "replaysvc_client.gym needs Gymnasium: pip install 'gymnasium>=1.1'"
    ) from error

__all__ = ["record"]
_SUSPICIOUS_ENDINGS = 4


@overload
def record(env: gymnasium.Env[Any, Any], data: Dataset, *, pace: bool = False) -> _Recording: ...


@overload
def record(env: VectorEnv, data: Dataset, *, pace: bool = False) -> _VectorRecording: ...


def record(env: Any, data: Dataset, *, pace: bool = False) -> Any:
    """Wrap `env` so that its episodes are written to `data`, whose fields this declares.

    The wrapper returns what `env` returns. Its `writer.flush()` waits until every step so far is
    on disk, and its `close()` ends the running episodes, flushes, and closes `env`. With `pace`,
    `step` waits while actors are ahead of the dataset's limiter.
    """
    if not isinstance(data, Dataset):
        raise InvalidInput(f"data must come from client.dataset(name), got {brief(data)}")
    if isinstance(env, VectorEnv):
        return _VectorRecording(env, data, pace)
    if isinstance(env, gymnasium.Env):
        return _Recording(env, data, pace)
    raise InvalidInput(f"env must be a Gymnasium Env or VectorEnv, got {brief(env)}")


class _Recording(gymnasium.Wrapper[Any, Any, Any, Any]):
    """A single environment that writes its episodes as it is stepped."""

    def __init__(self, env: gymnasium.Env[Any, Any], data: Dataset, pace: bool) -> None:
        super().__init__(env)
        self._observation = observation_leaves(env.observation_space)
        self._action = action_leaves(env.action_space)
        self._autoresets = _has_autoreset(env)
        declare(data, self._observation + self._action)
        self.writer = data.writer(pace=pace)
        self._recorder = Recorder(self.writer)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        with self._recorder.unbroken():
            result = self.env.reset(seed=seed, options=options)
            self._recorder.start(0, read(self._observation, result[0]))
        return result

    def step(self, action: Any) -> Any:
        recorder = self._recorder
        recorder.check_ready([0])
        # Copied first, since the environment may change the action in place.
        taken = None if recorder.resetting else read(self._action, action)
        with recorder.unbroken():
            result = self.env.step(action)
            observation, reward, terminated, truncated, _ = result
            seen = read(self._observation, observation)
            if taken is None:
                recorder.start(0, seen)
            else:
                recorder.step(0, seen, taken, reward, bool(terminated), bool(truncated))
            if self._autoresets and (terminated or truncated):
                recorder.resetting.add(0)
        return result

    def close(self) -> None:
        try:
            self.writer.close()
        finally:
            self.env.close()


class _VectorRecording(VectorWrapper):
    """A vector environment that writes its episodes as it is stepped, in any autoreset mode."""

    def __init__(self, env: VectorEnv, data: Dataset, pace: bool) -> None:
        super().__init__(env)
        self._mode = _autoreset_mode(env)
        self._observation = observation_leaves(env.single_observation_space)
        self._action = action_leaves(env.single_action_space)
        self._all = range(env.num_envs)
        declare(data, self._observation + self._action)
        self.writer = data.writer(pace=pace)
        self._recorder = Recorder(self.writer)
        base = env.unwrapped
        # Arrays that the environment may be reusing, with the endings at which it looked so.
        self._suspects = {leaf.name: 0 for leaf in self._observation if leaf.field.shape}
        if self._mode is AutoresetMode.SAME_STEP and isinstance(base, SyncVectorEnv):
            base.envs[:] = map(_KeepFinalObservation, base.envs)
            self._suspects.clear()

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        recorder, base = self._recorder, self.env.unwrapped
        # Read first, since the environment takes the mask out of the options.
        mask = (options or {}).get("reset_mask")
        # Without shared memory, the workers keep an autoreset that was due before this reset.
        forgets = not isinstance(base, AsyncVectorEnv) or base.shared_memory
        obeys_mask = isinstance(base, (SyncVectorEnv, AsyncVectorEnv))
        with recorder.unbroken():
            result = self.env.reset(seed=seed, options=options)
            for env, seen in self._read(result[0]).items():
                if mask is None or mask[env]:
                    if forgets or env not in recorder.resetting:
                        recorder.start(env, seen)
                elif not obeys_mask and env in recorder.current:
                    # Some, such as Gymnasium's own vector CartPole, reset all whatever the mask.
                    before = recorder.current[env]
                    if not all(_same(name, seen, before) for name in seen):
                        recorder.start(env, seen)
        return result

    def step(self, actions: Any) -> Any:
        recorder = self._recorder
        recorder.check_ready(self._all)
        # Copied first, since the environment may change the actions in place.
        taken = read_batch(self._action, actions, self.num_envs, list(recorder.current))
        with recorder.unbroken():
            result = self.env.step(actions)
            observations, rewards, terminations, truncations, infos = result
            for env, seen in self._read(observations).items():
                flags = bool(terminations[env]), bool(truncations[env])
                if env not in taken:
                    if not any(flags):
                        recorder.start(env, seen)
                elif any(flags) and self._mode is AutoresetMode.SAME_STEP:
                    final = self._final(infos, env, seen)
                    recorder.step(env, final, taken[env], rewards[env], *flags)
                    recorder.start(env, seen)
                else:
                    recorder.step(env, seen, taken[env], rewards[env], *flags)
                    if any(flags) and self._mode is AutoresetMode.NEXT_STEP:
                        recorder.resetting.add(env)
        return result

    def close(self, **kwargs: Any) -> None:
        try:
            self.writer.close()
        finally:
            self.env.close(**kwargs)

    def _read(self, observations: Any) -> dict[int, Columns]:
        return read_batch(self._observation, observations, self.num_envs, self._all)

    def _final(self, infos: Any, env: int, after_reset: Columns) -> Columns:
        try:
            # DictInfoToList turns the infos into one dict for each environment.
            value = (
                infos["final_obs"][env] if isinstance(infos, Mapping) else infos[env]["final_obs"]
            )
        except (LookupError, TypeError):
            value = None
        if value is None:
            raise InvalidInput(
                f"environment {env} ended in same-step mode, but info['final_obs'][{env}] does "
                "not hold its last observation"
            )
        final = read(self._observation, value)
        self._warn_if_overwritten(self._recorder.current[env], final, after_reset)
        return final

    def _warn_if_overwritten(self, before: Columns, final: Columns, after_reset: Columns) -> None:
        """Only a warning, since episodes may really end where the next ones start."""
        for name in list(self._suspects):
            if not _same(name, final, after_reset):
                del self._suspects[name]
            elif not _same(name, final, before):
                self._suspects[name] += 1
        if _SUSPICIOUS_ENDINGS in self._suspects.values():
            log.warning(
                "%s in info['final_obs'] always equal the next episode's first. If the environment "
                "reuses those arrays, its reset overwrites the last observation before it can be "
                "recorded: return a copy, or use next-step autoreset",
                [name for name, count in self._suspects.items() if count],
            )
            self._suspects.clear()


class _KeepFinalObservation(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Copies an episode's last observation.

    Same-step mode resets at once, which overwrites `final_obs` if its arrays are reused.
    """

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            observation = copy.deepcopy(observation)
        return observation, reward, terminated, truncated, info


def _autoreset_mode(env: VectorEnv) -> AutoresetMode:
    # The attribute comes first: some versions share one metadata dict between environments.
    mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
    try:
        return AutoresetMode(mode)
    except ValueError:
        raise InvalidInput(
            f"cannot tell how {env} resets: set its metadata['autoreset_mode'] to a "
            f"gymnasium.vector.AutoresetMode, not {brief(mode)}"
        ) from None


def _has_autoreset(env: gymnasium.Env[Any, Any]) -> bool:
    while isinstance(env, gymnasium.Wrapper):
        if isinstance(env, gymnasium.wrappers.Autoreset):
            return True
        env = env.env
    return False


def _same(name: str, one: Columns, other: Columns) -> bool:
    return bool(np.array_equal(raw_bytes(one[name]), raw_bytes(other[name])))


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
