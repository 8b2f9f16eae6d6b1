"""Stand-ins for the replay buffers of Stable-Baselines3, to pass as `replay_buffer_class`."""

from __future__ import annotations

import inspect
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3 import her
from stable_baselines3.common import buffers
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples

from replaysvc_client import Dataset, InvalidInput, Stream
from replaysvc_client._adapters import Arrays, Connection, Path, differ, new_name, write_transitions
from replaysvc_client.torch import to_tensor
from replaysvc_client.transitions import stream_transitions

__all__ = ["HerReplayBuffer", "ReplayBuffer"]

# Each request takes the GIL from the training loop for a few milliseconds.
_WRITING = {"max_delay": 0.5}


class ReplayBuffer(buffers.ReplayBuffer):
    """Keeps transitions as episodes, with each observation once. It takes dict observations too.

    The algorithm gives the arguments up to `optimize_memory_usage`. Put the others in its
    `replay_buffer_kwargs`. It connects at the first `add` or `sample`.

    Args:
        buffer_size: The step budget.
        observation_space: The environment's.
        action_space: The environment's.
        device: Where batches arrive.
        n_envs: The number of environments.
        optimize_memory_usage: Must be false.
        handle_timeout_termination: Whether a time limit is told from a true end.
        n_steps: The most steps that a transition spans.
        gamma: The discount for `n_steps` above 1, which should be the algorithm's.
        prefetch: The most batches that are fetched ahead: by default one for every 100 transitions
            held, up to 256. With 0, each is drawn from every transition so far, which is slow.
        store: The server's URL, or a directory. By default `REPLAYSVC_STORE`.
        name: The dataset's name. By default a new one for each run.
        token: As for `connect`. By default `REPLAYSVC_TOKEN`.
        retry_seconds: As for `connect`.
        address_file: As for `connect`.
        ca_file: As for `connect`. By default `REPLAYSVC_CA_FILE`.

    Attributes:
        name: The dataset's name.
    """

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        n_steps: int = 1,
        gamma: float | None = None,
        prefetch: int | None = None,
        store: Path | None = None,
        name: str | None = None,
        token: str | None = None,
        retry_seconds: float | None = 60,
        address_file: Path | None = None,
        ca_file: Path | None = None,
    ) -> None:
        if optimize_memory_usage:
            raise InvalidInput(
                "leave optimize_memory_usage off: observations are stored once anyway"
            )
        if n_steps > 1 and gamma is None:
            raise InvalidInput("n_steps needs the algorithm's gamma in replay_buffer_kwargs too")
        # The stock buffer's own constructor would allocate all of its arrays.
        slots = max(int(buffer_size) // n_envs, 1)
        buffers.BaseBuffer.__init__(self, slots, observation_space, action_space, device, n_envs)
        self.optimize_memory_usage, self.handle_timeout_termination = (
            False,
            handle_timeout_termination,
        )
        self.name, self.n_steps, self._prefetch = name or new_name("sb3"), n_steps, prefetch
        self._gamma = gamma if gamma is not None and n_steps > 1 else 1.0
        parts = observation_space.spaces if isinstance(observation_space, spaces.Dict) else None
        self._keys = {f"obs/{key}": key for key in parts} if parts else {"obs": ""}
        self._fields: dict[str, dict[str, Any]] = {
            field: _declaration(parts[key] if parts else observation_space, "observation")
            for field, key in self._keys.items()
        }
        self._fields["action"] = _declaration(action_space, "action")
        self._fields["action"]["dtype"] = np.dtype(self._maybe_cast_dtype(action_space.dtype))
        self._fields["reward"] = {"dtype": np.float32, "shape": ()}
        address = store, self.name, token, retry_seconds, address_file, ca_file
        self._connection = Connection(
            *address, _WRITING, max_steps=slots * n_envs, erase="rows", fields=self._fields
        )
        # Each environment's last observation and whether its episode ended there.
        self._last: tuple[Arrays, Any] | None = None
        self._normalizer: Any = None
        if token:
            _hide_token()

    def add(
        self,
        obs: Any,
        next_obs: Any,
        action: Any,
        reward: Any,
        done: Any,
        infos: list[dict[str, Any]],
    ) -> None:
        """Add a transition of each environment."""
        before, after, ended = (
            self._observation(obs),
            self._observation(next_obs),
            np.array(done, bool),
        )
        if self._last and self._connection.has_writer:
            # Nothing announces a reset that comes without `done`, as at a second `learn`.
            starts = self._last[1] | differ(self._last[0], before)
        else:
            starts = np.ones(self.n_envs, bool)
        terminal = ended
        if self.handle_timeout_termination and np.count_nonzero(ended):
            terminal = ended & ~np.array([i.get("TimeLimit.truncated", False) for i in infos], bool)
        arrival = after | {"is_terminal": terminal, "is_last": ended}
        arrival |= {
            "action": self._column("action", action),
            "reward": self._column("reward", reward),
        }
        write_transitions(self._connection.writer, range(self.n_envs), starts, before, arrival)
        self._connection.wrote(self.n_envs)
        self._last = after, ended
        self.pos = (self.pos + 1) % self.buffer_size
        self.full |= self.pos == 0

    def sample(self, batch_size: int, env: Any = None) -> Any:
        """Draw transitions uniformly, and normalise them with `env` if that is a VecNormalize."""
        return self._samples(self._draw(batch_size, env), env)

    def size(self) -> int:
        """The transitions held, for each environment."""
        return self._connection.flushed().info().steps // self.n_envs

    def reset(self) -> None:
        """Delete the dataset."""
        super().reset()
        self._connection.clear()

    def close(self) -> None:
        """End the running episodes, and store all that is queued."""
        self._connection.close()

    def _draw(self, batch_size: int, env: Any, **options: Any) -> dict[str, Any]:
        def open_stream(data: Dataset) -> Stream:
            ended = options.get("ended")
            if not any(e.steps and not (ended and e.running) for e in data.episodes()):
                raise InvalidInput(
                    f"dataset {self.name!r} has no {'ended episode' if ended else 'transition'} "
                    "to sample: raise learning_starts"
                )
            return stream_transitions(
                data,
                batch_size,
                obs=list(self._keys),
                n_step=self.n_steps,
                gamma=self._gamma,
                steps=self.n_steps > 1,
                # As the stock buffer does, each reward is normalised and clipped before the sum.
                map_reward=None if env is None else self._normalized,
                prefetch=self._connection.prefetch if self._prefetch is None else self._prefetch,
                **self._connection.unblocked,
                **options,
            )

        if self._prefetch == 0:
            self._connection.flushed()
        self._normalizer = env
        try:
            return self._connection.batch((batch_size, env is None), open_stream)
        finally:
            self._normalizer = None

    def _normalized(self, rewards: Any) -> Any:
        return self._normalize_reward(rewards, self._normalizer)

    def _samples(self, batch: dict[str, Any], env: Any) -> Any:
        size, steps = len(batch["return"]), batch.get("steps")

        def observations(arrays: Arrays) -> Any:
            if not isinstance(self.obs_shape, dict):
                return self._tensor(
                    self._normalize_obs(arrays["obs"].reshape(size, *self.obs_shape), env)
                )
            parts = {
                key: arrays[f].reshape(size, *self.obs_shape[key]) for f, key in self._keys.items()
            }
            return {
                key: self._tensor(part)
                for key, part in dict(self._normalize_obs(parts, env)).items()
            }

        kind = DictReplayBufferSamples if isinstance(self.obs_shape, dict) else ReplayBufferSamples
        return kind(
            observations(batch["obs"]),
            self._tensor(batch["action"].reshape(size, self.action_dim)),
            observations(batch["next_obs"]),
            self._tensor((batch["discount"][:, None] == 0).astype(np.float32)),
            self._tensor(batch["return"][:, None]),
            self._tensor(self._gamma ** steps[:, None].astype(np.float32))
            if steps is not None
            else None,
        )

    def _tensor(self, array: Any) -> torch.Tensor:
        return to_tensor(array, self.device)

    def _observation(self, obs: Any) -> Arrays:
        return {
            field: self._column(field, obs[key] if key else obs)
            for field, key in self._keys.items()
        }

    def _column(self, field: str, values: Any) -> Any:
        """A copy in the field's type, since the caller may reuse its arrays."""
        spec = self._fields[field]
        return np.array(values, spec["dtype"]).reshape(self.n_envs, *spec["shape"])


class HerReplayBuffer(ReplayBuffer, her.HerReplayBuffer):
    """Hindsight experience replay: draws from ended episodes, and relabels most goals.

    Args:
        buffer_size: The step budget.
        observation_space: A dict with `observation`, `achieved_goal` and `desired_goal`.
        action_space: The environment's.
        env: The VecEnv, whose `compute_reward` gives the rewards of relabelled transitions.
        n_sampled_goal: How many relabelled transitions there are for each real one.
        goal_selection_strategy: "future", "final" or "episode".
        copy_info_dict: Must be false, since infos are not stored.
        options: Those of `ReplayBuffer`, but for `n_steps`.
    """

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Dict,
        action_space: spaces.Space[Any],
        env: Any,
        *,
        n_sampled_goal: int = 4,
        goal_selection_strategy: Any = "future",
        copy_info_dict: bool = False,
        **options: Any,
    ) -> None:
        if copy_info_dict or options.get("n_steps", 1) != 1:
            raise InvalidInput("this buffer takes neither copy_info_dict nor n_steps")
        self._law = getattr(goal_selection_strategy, "name", goal_selection_strategy).lower()
        if self._law not in ("future", "final", "episode"):
            raise InvalidInput(
                f"goal_selection_strategy must be 'future', 'final' or 'episode', not {self._law!r}"
            )
        super().__init__(buffer_size, observation_space, action_space, **options)
        self.env, self.n_sampled_goal = env, n_sampled_goal
        self.her_ratio = 1 - 1 / (n_sampled_goal + 1)

    def sample(self, batch_size: int, env: Any = None) -> Any:
        """Draw transitions: the real ones first, and the relabelled ones after them."""
        batch = self._draw(
            batch_size, None, ended=True, goal="obs/achieved_goal", goals={self._law: 1}
        )
        if count := int(self.her_ratio * batch_size):
            assert self.env is not None
            goals, achieved = (
                batch["goal"][-count:],
                batch["next_obs"]["obs/achieved_goal"][-count:],
            )
            for key in ("obs", "next_obs"):
                batch[key]["obs/desired_goal"][-count:] = goals
            infos: list[dict[str, Any]] = [{} for _ in range(count)]
            rewards = self.env.env_method("compute_reward", achieved, goals, infos, indices=[0])[0]
            batch["return"][-count:] = np.reshape(rewards, count)
        batch["return"] = self._normalize_reward(batch["return"], env)
        return self._samples(batch, env)

    def truncate_last_trajectory(self) -> None:
        """End the episodes that this buffer is writing."""
        if self._connection.has_writer:
            for env in range(self.n_envs):
                self._connection.writer.end_episode(env)
        self._last = None


def _declaration(space: spaces.Space[Any], role: str) -> dict[str, Any]:
    declared: dict[str, Any] = {"dtype": space.dtype, "shape": space.shape, "role": role}
    if isinstance(space, spaces.Discrete) and space.start == 0:
        declared["classes"] = int(space.n)
    return declared


def _hide_token() -> None:
    """Take the token out of the `replay_buffer_kwargs` of the algorithm that is making a buffer.

    `model.save` would put it into the file, and the buffer is told nothing else of the algorithm.
    """
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        model = frame.f_locals.get("self")
        if isinstance(model, OffPolicyAlgorithm):
            kwargs = model.replay_buffer_kwargs
            model.replay_buffer_kwargs = {key: kwargs[key] for key in kwargs if key != "token"}
            return
