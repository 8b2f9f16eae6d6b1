"""Record Gymnasium environments, single or vector, into a dataset."""

from __future__ import annotations

import contextlib
import copy
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any, overload

import numpy as np

from replaysvc_client import Dataset, InvalidInput
from replaysvc_client.gym._spaces import (
    action_leaves,
    declare,
    observation_leaves,
    read,
    read_batch,
)
from replaysvc_core.arrays import Array, Columns
from replaysvc_core.checks import brief
from replaysvc_core.fields.names import SET
from replaysvc_core.strings import same_values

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
# An environment needs a reset; is in an episode; or will ignore its next action and return row 0.
_IDLE, _RUNNING, _RESETTING = range(3)


@overload
def record(env: gymnasium.Env[Any, Any], data: Dataset, *, pace: bool = False) -> _Recording: ...


@overload
def record(env: VectorEnv, data: Dataset, *, pace: bool = False) -> _VectorRecording: ...


def record(env: Any, data: Dataset, *, pace: bool = False) -> Any:
    """Wrap `env` so that its episodes are written to `data`, whose fields this declares.

    The wrapper returns what `env` returns. Its `writer.flush()` waits until every step so far is
    on disk, and its `close()` ends the running episodes, flushes, and closes `env`. With `pace`,
    `step` waits while actors are ahead of the dataset's limiter.

    `env` may be single, a vector, or a batched simulator such as Isaac Lab's, which is a
    `gymnasium.Env` with `num_envs` and `single_observation_space`, and gives tensors.
    """
    if not isinstance(data, Dataset):
        raise InvalidInput(f"data must come from client.dataset(name), got {brief(data)}")
    if isinstance(env, VectorEnv):
        return _VectorRecording(env, data, pace)
    if isinstance(env, gymnasium.Env) and hasattr(env.unwrapped, "single_observation_space"):
        return _SimulatorRecording(env, data, pace)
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
        self._state = _IDLE
        # Row 0 waits for the first step, so that a reset which nothing follows stores nothing.
        self._unwritten: Columns | None = None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self._stop()
        result = self.env.reset(seed=seed, options=options)
        self._unwritten, self._state = read(self._observation, result[0]), _RUNNING
        return result

    def step(self, action: Any) -> Any:
        if self._state == _IDLE:
            raise _not_reset([0])
        # Copied first, since the environment may change the action in place.
        taken = read(self._action, action) if self._state == _RUNNING else None
        with _unbroken(self._stop):
            result = self.env.step(action)
            observation, reward, terminated, truncated, _ = result
            seen, done = read(self._observation, observation), bool(terminated or truncated)
            if taken is None:
                self._unwritten, self._state = seen, _RUNNING
            else:
                if self._unwritten is not None:
                    flags = {"is_first": True, "is_last": False, "is_terminal": False}
                    self.writer.add({**self._unwritten, "reward": 0.0, **flags})
                    self._unwritten = None
                flags = {"is_last": done, "is_terminal": bool(terminated)}
                self.writer.add({**seen, **taken, "reward": _plain(reward), **flags})
            if done and (self._autoresets or taken is not None):
                self._state = _RESETTING if self._autoresets else _IDLE
        return result

    def close(self) -> None:
        try:
            self.writer.close()
        finally:
            self.env.close()

    def _stop(self) -> None:
        self._state = _IDLE
        self.writer.end_episode()


class _BatchRecording:
    """Environments that write their episodes as they are stepped, in any autoreset mode."""

    env: Any

    def _start(self, data: Dataset, pace: bool) -> None:
        env = self.env
        self._mode, count = _autoreset_mode(env), _attribute(env, "num_envs")
        self._observation = observation_leaves(_attribute(env, "single_observation_space"))
        self._action = action_leaves(_attribute(env, "single_action_space"))
        self._all = np.ones(count, bool)
        declare(data, self._observation + self._action)
        self.writer = data.writer(pace=pace)
        self._state = np.full(count, _IDLE)
        # Row 0 waits for the first step, so that a reset which nothing follows stores nothing.
        self._unwritten = np.zeros(count, bool)
        # The latest observations.
        self._current: Columns = {}
        # The frame at which each of ALE's games began, as of the last step.
        self._began: Array | None = None
        base = env.unwrapped
        self._is_native = not isinstance(base, (SyncVectorEnv, AsyncVectorEnv))
        # Arrays that the environment may be reusing, with the endings at which it looked so.
        self._suspects = {
            leaf.name: 0
            for leaf in self._observation
            if leaf.field.shape and not leaf.field.is_ragged
        }
        if self._mode is AutoresetMode.SAME_STEP and isinstance(base, SyncVectorEnv):
            base.envs[:] = map(_KeepFinalObservation, base.envs)
            self._suspects.clear()

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        base, state = self.env.unwrapped, self._state
        # Read first, since the environment takes the mask out of the options.
        mask = (options or {}).get("reset_mask")
        with _unbroken(self._stop):
            result = self.env.reset(seed=seed, options=options)
            seen = read_batch(self._observation, result[0], self._all)
            asked = self._all if mask is None else np.asarray(_plain(mask), bool)
            starts = asked.copy()
            # Without shared memory, the workers keep an autoreset that was due before this reset.
            if isinstance(base, AsyncVectorEnv) and not base.shared_memory:
                starts &= state != _RESETTING
            if self._is_native:
                # Some, such as Gymnasium's own vector CartPole, reset all whatever the mask.
                for name, before in self._current.items():
                    if before.dtype.hasobject:
                        continue
                    old, new = (c.reshape(len(c), -1).view(np.uint8) for c in (before, seen[name]))
                    starts |= (state == _RUNNING) & (old != new).any(axis=1)
            self._end(starts)
            for name, before in self._current.items():
                seen[name][~starts] = before[~starts]
            self._current, state[starts], self._unwritten[starts] = seen, _RUNNING, True
        return result

    def step(self, actions: Any) -> Any:
        state = self._state
        if (state == _IDLE).any():
            raise _not_reset(np.flatnonzero(state == _IDLE).tolist())
        stepping = state == _RUNNING
        # Copied first, since the environment may change the actions in place.
        taken = read_batch(self._action, actions, stepping if self._began is None else self._all)
        with _unbroken(self._stop):
            result = self.env.step(actions)
            observations, rewards, terminations, truncations, infos = result
            began, self._began = self._began, _game_starts(infos) if self._is_native else None
            if began is not None:
                # After a lost life, ALE may report an ending and play on. The next episode then
                # starts at the observation that ended the last.
                played = ~stepping & (began == self._began)
                stepping, self._unwritten = stepping | played, self._unwritten | played
                state[played] = _RUNNING
            last = seen = read_batch(self._observation, observations, self._all)
            terminated, truncated = (
                np.array(_plain(f), bool).reshape(-1) for f in (terminations, truncations)
            )
            done = terminated | truncated
            ended, starts = stepping & done, ~stepping & ~done
            if self._mode is AutoresetMode.SAME_STEP and ended.any():
                last, starts = self._before_resets(seen, infos, ended), starts | ended
            if len(new := np.flatnonzero(self._unwritten & stepping)):
                first = {name: column[new] for name, column in self._current.items()}
                no = np.zeros(len(new), bool)
                flags = {"is_first": ~no, "is_last": no, "is_terminal": no}
                self.writer.add_batch({**first, "reward": [0.0] * len(new), **flags}, new.tolist())
            flags = {"is_last": done, "is_terminal": terminated}
            self.writer.add_batch(
                {**last, **taken, "reward": _plain(rewards), **flags}, mask=stepping
            )
            state[ended] = _RESETTING if self._mode is AutoresetMode.NEXT_STEP else _IDLE
            self._current, self._unwritten, state[starts] = seen, starts, _RUNNING
        return result

    def close(self, **kwargs: Any) -> None:
        try:
            self.writer.close()
        finally:
            self.env.close(**kwargs)

    def _stop(self) -> None:
        self._end(self._all)
        self._state[:] = _IDLE

    def _end(self, envs: Array) -> None:
        for env in np.flatnonzero(envs & (self._state == _RUNNING)).tolist():
            self.writer.end_episode(env)

    def _before_resets(self, seen: Columns, infos: Any, ended: Array) -> Columns:
        """The observations that the step led to, of which same-step resets have replaced some."""
        last, envs = {name: c.copy() for name, c in seen.items()}, np.flatnonzero(ended).tolist()
        given = infos if isinstance(infos, Mapping) else {}
        final = given.get("final_obs", given.get("final_observation"))
        if final is None and not isinstance(self.env, VectorEnv):
            # The step is kept, in a last row whose observations are absent.
            for name in seen:
                last[name][ended], last[SET + name] = self._current[name][ended], ~ended
        elif _is_batched(final):
            finals = read_batch(self._observation, final, ended)
            for name, column in finals.items():
                last[name][ended] = column[ended]
            for env in envs if self._suspects else ():
                self._warn_if_overwritten(*(_row(c, env) for c in (self._current, finals, seen)))
        else:
            for env in envs:
                for name, value in self._final(infos, env, _row(seen, env)).items():
                    last[name][env] = value
        return last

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
        self._warn_if_overwritten(_row(self._current, env), final, after_reset)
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


class _VectorRecording(_BatchRecording, VectorWrapper):
    """For a `VectorEnv`."""

    def __init__(self, env: VectorEnv, data: Dataset, pace: bool) -> None:
        VectorWrapper.__init__(self, env)
        self._start(data, pace)


class _SimulatorRecording(_BatchRecording, gymnasium.Wrapper[Any, Any, Any, Any]):
    """For a `gymnasium.Env` that steps a batch of environments."""

    def __init__(self, env: gymnasium.Env[Any, Any], data: Dataset, pace: bool) -> None:
        gymnasium.Wrapper.__init__(self, env)
        self._start(data, pace)

    def __getattr__(self, name: str) -> Any:
        """Trainers read `num_envs`, `device` and the like from the simulator."""
        if name == "env" or name.startswith("_"):
            raise AttributeError(name)
        return self.env.get_wrapper_attr(name)


class _KeepFinalObservation(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Copies an episode's last observation.

    Same-step mode resets at once, which overwrites `final_obs` if its arrays are reused.
    """

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            observation = copy.deepcopy(observation)
        return observation, reward, terminated, truncated, info


def _attribute(env: Any, name: str) -> Any:
    return getattr(env, name) if isinstance(env, VectorEnv) else env.get_wrapper_attr(name)


def _is_batched(final: Any) -> bool:
    """Whether final observations are shaped as a step's, and are not one for each environment."""
    if isinstance(final, Mapping):
        return all(isinstance(key, str) for key in final)
    return hasattr(final, "dtype") and str(final.dtype) != "object"


def _autoreset_mode(env: Any) -> AutoresetMode:
    # The attribute comes first: some versions share one metadata dict between environments.
    mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
    if mode is None and not isinstance(env, VectorEnv):
        # Isaac Lab's mark, whose environments all reset within the step.
        mode = AutoresetMode.SAME_STEP if getattr(env.unwrapped, "is_vector_env", False) else None
    try:
        return AutoresetMode(mode)
    except ValueError:
        raise InvalidInput(
            f"cannot tell how {env} resets: set its metadata['autoreset_mode'] to a "
            f"gymnasium.vector.AutoresetMode, not {brief(mode)}"
        ) from None


def _game_starts(infos: Any) -> Array | None:
    """From the counts of frames that ALE's vector environment gives. None for any other."""
    keys = "frame_number", "episode_frame_number"
    if isinstance(infos, list) and all(key in info for info in infos for key in keys):
        infos = {key: [info[key] for info in infos] for key in keys}
    if not (isinstance(infos, Mapping) and all(key in infos for key in keys)):
        return None
    return np.asarray(np.subtract(*(infos[key] for key in keys)))


def _has_autoreset(env: gymnasium.Env[Any, Any]) -> bool:
    while isinstance(env, gymnasium.Wrapper):
        if isinstance(env, gymnasium.wrappers.Autoreset):
            return True
        env = env.env
    return False


def _same(name: str, one: Columns, other: Columns) -> bool:
    return same_values(one[name], other[name])


def _row(columns: Columns, env: int) -> Columns:
    return {name: column[env, ...] for name, column in columns.items()}


def _plain(values: Any) -> Any:
    """Python numbers, which are stored as float32 unless the dataset says otherwise."""
    return values.tolist() if hasattr(values, "tolist") else values


def _not_reset(envs: list[int]) -> InvalidInput:
    return InvalidInput(
        f"reset environments {envs} before stepping them: they have not been reset since "
        "they were wrapped, since their episode ended, or since a call failed"
    )


@contextlib.contextmanager
def _unbroken(stop: Callable[[], None]) -> Iterator[None]:
    """End every episode if the block fails: a step may be missing, and none may follow it."""
    try:
        yield
    except BaseException:
        stop()
        raise
