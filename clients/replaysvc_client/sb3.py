"""Stand-ins for the replay buffers of Stable-Baselines3, to pass as `replay_buffer_class`."""

from __future__ import annotations

import os
from typing import Any

import numpy as np
import stable_baselines3
import torch
from gymnasium import spaces
from stable_baselines3 import her
from stable_baselines3.common import buffers
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples

from replaysvc_client import Dataset, InvalidInput, Stream
from replaysvc_client._adapters import Adapter, Connection, require_version
from replaysvc_client._adapters.origin import callers, origin
from replaysvc_client._adapters.spaces import StoredSpaces
from replaysvc_client.torch import to_tensor
from replaysvc_client.transitions import stream_transitions

require_version("stable-baselines3", stable_baselines3.__version__, "2.7")

__all__ = ["HerReplayBuffer", "ReplayBuffer"]

# Each request takes the GIL from the training loop for a few milliseconds.
_WRITING = {"max_delay": 0.5}


class ReplayBuffer(Adapter, buffers.ReplayBuffer):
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
        n_steps: The most steps that a transition spans. By default the algorithm's.
        gamma: The discount for `n_steps` above 1. By default the algorithm's.
        prefetch: The most batches that are fetched ahead: by default one for every 100 transitions
            held, up to 256. With 0, each is drawn from every transition so far, which is slow.
        scaled_actions: Whether the dataset has Box actions scaled to -1..1, as release 0.1.0
            stored them, and not in the environment's units. By default the dataset shows it.
        run: `store`, `name` and the other keywords that all adapters take.
    """

    # For buffers that release 0.1.0 has saved, which lack these.
    _scaled_actions: bool | None = True
    _stored: StoredSpaces | None = None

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
        n_steps: int | None = None,
        gamma: float | None = None,
        prefetch: int | None = None,
        scaled_actions: bool | None = None,
        **run: Any,
    ) -> None:
        if optimize_memory_usage:
            raise InvalidInput(
                "leave optimize_memory_usage off: observations are stored once anyway"
            )
        model = _algorithm("_setup_model")
        if model and "token" in model.replay_buffer_kwargs:
            # Or `model.save` would put it into the file.
            kwargs = model.replay_buffer_kwargs
            model.replay_buffer_kwargs = {key: kwargs[key] for key in kwargs if key != "token"}
        if os.environ.get("REPLAYSVC_STORE") and _has_saved_keywords():
            run |= {"store": None, "address_file": None}
        if model and model.n_steps > 1 and n_steps not in (None, model.n_steps):
            raise InvalidInput(f"n_steps is {model.n_steps}, but {n_steps} in replay_buffer_kwargs")
        n_steps = n_steps or (model.n_steps if model else 1)
        gamma = model.gamma if model and gamma is None else gamma
        if n_steps > 1 and gamma is None:
            raise InvalidInput("n_steps needs gamma too")
        # The stock buffer's own constructor would allocate all of its arrays.
        slots = max(int(buffer_size) // n_envs, 1)
        buffers.BaseBuffer.__init__(self, slots, observation_space, action_space, device, n_envs)
        self.optimize_memory_usage, self.handle_timeout_termination = (
            False,
            handle_timeout_termination,
        )
        self.n_steps, self._prefetch, self._scaled_actions = n_steps, prefetch, scaled_actions
        self._gamma = gamma if gamma is not None and n_steps > 1 else 1.0
        about = origin(model.seed, model.tensorboard_log) if model else origin()
        about |= {"algorithm": type(model).__name__} if model else {}
        self._connection = Connection("sb3", slots * n_envs, _WRITING, about, **run)
        self._normalizer: Any = None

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
        writer, stored = self._connection.writer(self._declare), self._spaces()
        terminal = ended = np.asarray(done, bool).reshape(self.n_envs)
        if self.handle_timeout_termination and np.count_nonzero(ended):
            terminal = ended & ~np.array([i.get("TimeLimit.truncated", False) for i in infos], bool)
        rewards = np.asarray(reward, np.float32).reshape(self.n_envs)
        before, after = stored.fields_of(obs), stored.fields_of(next_obs)
        writer.add_transitions(before, stored.action_of(action), rewards, after, terminal, ended)
        self._connection.wrote(self.n_envs)
        self.pos = (self.pos + 1) % self.buffer_size
        self.full |= self.pos == 0

    def sample(self, batch_size: int, env: Any = None) -> Any:
        """Draw transitions uniformly, and normalise them with `env` if that is a VecNormalize."""
        return self._samples(self._draw(batch_size, env), env)

    def size(self) -> int:
        """The transitions held, for each environment."""
        return self._connection.flushed().info().steps // self.n_envs

    def reset(self) -> None:
        """Go on in a new, empty dataset. The old one stays, with its checkpoints."""
        super().reset()
        self.pos, self.full, self._scaled_actions = 0, False, None

    def _moved(self) -> None:
        self._stored = None

    def _connection_for_loading(self) -> Connection:
        """A model that loads this buffer has one already, with the keywords that hold now."""
        saved, model = super()._connection_for_loading(), _algorithm("load_replay_buffer")
        if not (model and isinstance(current := model.replay_buffer, ReplayBuffer)):
            return saved
        now = current._connection  # noqa: SLF001
        if not (now.address["url"] or now.address["address_file"]):
            now.address |= {key: saved.address[key] for key in ("url", "address_file")}
        now.budget = saved.budget
        return now

    def _declare(self) -> None:
        self._spaces().declare(self._connection)

    def _spaces(self) -> StoredSpaces:
        if self._stored is None:
            given = self.observation_space, self.action_space
            self._stored = StoredSpaces(self._connection.data, *given, self._scaled_actions)
        return self._stored

    def _draw(self, batch_size: int, env: Any, **options: Any) -> dict[str, Any]:
        def open_stream(data: Dataset) -> Stream:
            ended = options.get("ended")
            if not any(e.steps and not (ended and e.running) for e in data.episodes()):
                raise InvalidInput(
                    f"dataset {self.name!r} has no {'ended episode' if ended else 'transition'} "
                    "to sample: raise learning_starts"
                )
            # Another program may have written the first rows since this one last looked.
            self._stored = None
            return stream_transitions(
                data,
                batch_size,
                obs=list(self._spaces().names.values()),
                n_step=self.n_steps,
                gamma=self._gamma,
                steps=self.n_steps > 1,
                # As the stock buffer does, each reward is normalised and clipped before the sum.
                map_reward=None if env is None else self._normalized,
                prefetch=self._connection.prefetch if self._prefetch is None else self._prefetch,
                **self._connection.unblocked,
                goal=self._spaces().names["achieved_goal"] if "goals" in options else None,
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
        size, steps, stored = len(batch["return"]), batch.get("steps"), self._spaces()

        def observations(arrays: dict[str, Any]) -> Any:
            parts = stored.observation_from(arrays)
            if not isinstance(self.obs_shape, dict):
                return self._tensor(self._normalize_obs(parts[""], env))
            return {
                k: self._tensor(part) for k, part in dict(self._normalize_obs(parts, env)).items()
            }

        kind = DictReplayBufferSamples if isinstance(self.obs_shape, dict) else ReplayBufferSamples
        return kind(
            observations(batch["obs"]),
            self._tensor(stored.action_from(batch["action"]).reshape(size, self.action_dim)),
            observations(batch["next_obs"]),
            self._tensor((batch["discount"][:, None] == 0).astype(np.float32)),
            self._tensor(batch["return"][:, None]),
            self._tensor(self._gamma ** steps[:, None].astype(np.float32))
            if steps is not None
            else None,
        )

    def _tensor(self, array: Any) -> torch.Tensor:
        return to_tensor(array, self.device)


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

    env: Any = None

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
        if (
            copy_info_dict
            or (options.get("n_steps") or getattr(_algorithm("_setup_model"), "n_steps", 1)) != 1
        ):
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
        batch = self._draw(batch_size, None, ended=True, goals={self._law: 1})
        names = self._spaces().names
        if count := int(self.her_ratio * batch_size):
            assert self.env is not None
            goals, achieved = (
                batch["goal"][-count:],
                batch["next_obs"][names["achieved_goal"]][-count:],
            )
            for key in ("obs", "next_obs"):
                batch[key][names["desired_goal"]][-count:] = goals
            infos: list[dict[str, Any]] = [{} for _ in range(count)]
            rewards = self.env.env_method("compute_reward", achieved, goals, infos, indices=[0])[0]
            batch["return"][-count:] = np.reshape(rewards, count)
        batch["return"] = self._normalize_reward(batch["return"], env)
        return self._samples(batch, env)

    def truncate_last_trajectory(self) -> None:
        """End the episodes that this buffer is writing."""
        if self._connection.has_writer:
            for env in range(self.n_envs):
                self._connection.writer().end_episode(env)

    def _own_state(self) -> dict[str, Any]:
        """Without the environment, which the model that loads it gives again."""
        return vars(self) | {"env": None}


def _algorithm(method: str) -> Any:
    """The algorithm whose method of this name is running. It tells a buffer little of itself."""
    selves = (frame.f_locals.get("self") for frame in callers() if frame.f_code.co_name == method)
    return next((each for each in selves if isinstance(each, OffPolicyAlgorithm)), None)


def _has_saved_keywords() -> bool:
    """Whether a model is being loaded, with the `replay_buffer_kwargs` of its file."""
    for frame in callers():
        if frame.f_code is OffPolicyAlgorithm.load.__code__:
            given = frame.f_locals["kwargs"] | (frame.f_locals["custom_objects"] or {})
            return "replay_buffer_kwargs" not in given
    return False
