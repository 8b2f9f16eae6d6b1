"""Environments that are hard to record, and the rows that a recording of any should hold."""

import copy

import gymnasium
import numpy as np
from gymnasium import spaces


class Awkward(gymnasium.Env):
    """Nested spaces, and episodes of 1 to 6 steps. It spoils the action that it is given."""

    observation_space = spaces.Dict(
        camera=spaces.Box(0, 255, (24, 24, 3), np.uint8),
        body=spaces.Dict(joints=spaces.Box(-np.inf, np.inf, (2,), np.float64)),
        pair=spaces.Tuple([spaces.Discrete(5, start=-2), spaces.MultiBinary(3)]),
    )
    action_space = spaces.Dict(
        push=spaces.Box(-1, 1, (2,), np.float32),
        keys=spaces.Tuple([spaces.Discrete(3, start=1), spaces.MultiDiscrete([2, 4])]),
    )

    def __init__(self, reuse=False):
        self._reuse = reuse
        self._camera, self._joints = np.zeros((24, 24, 3), np.uint8), np.zeros(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._joints[:] = self.np_random.normal(size=2)
        self._left = int(self.np_random.integers(1, 7))
        return self._observe(), {}

    def step(self, action):
        choice, switches = action["keys"]
        self._joints += action["push"] * choice + switches
        action["push"][:] = 9
        self._left -= 1
        ending = 0 if self._left else int(self.np_random.integers(1, 4))
        return self._observe(), self._joints.sum(), bool(ending & 1), bool(ending & 2), {}

    def _observe(self):
        self._camera[:] = self.np_random.integers(256, size=self._camera.shape)
        pair = self.np_random.integers(-2, 3), self.np_random.integers(2, size=3, dtype=np.int8)
        seen = {"camera": self._camera, "body": {"joints": self._joints}, "pair": pair}
        return seen if self._reuse else copy.deepcopy(seen)


class Sampled(gymnasium.Env):
    """Observations drawn from any space, in episodes of three steps."""

    def __init__(self, observation_space, action_space=None):
        self.observation_space = observation_space
        self.action_space = action_space or spaces.Discrete(2)
        self.steps = 0

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        self.steps = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.steps += 1
        return self.observation_space.sample(), self.steps, self.steps == 3, False, {}


def awkward_fields(seen, action):
    choice, switches = action["keys"] if action else (1, [0, 0])
    return {
        "camera": seen["camera"],
        "body/joints": seen["body"]["joints"],
        "pair/0": seen["pair"][0] + 2,
        "pair/1": seen["pair"][1],
        "action/push": action["push"] if action else np.zeros(2, np.float32),
        "action/keys/0": choice - 1,
        "action/keys/1": switches,
    }


def plain_fields(seen, action):
    return {"obs": seen, "action": 0 if action is None else action}


class Twin:
    """A single environment, stepped by hand, that lists the episodes it went through."""

    def __init__(self, env, fields):
        self._env, self._fields = env, fields
        self._episodes = []
        self.ended = False

    def reset(self, seed=None):
        self._episodes.append([])
        self._note(self._env.reset(seed=seed)[0], None, 0, False, False)

    def step(self, action):
        seen, reward, terminated, truncated, _ = self._env.step(copy.deepcopy(action))
        self._note(seen, action, reward, terminated, truncated)

    def episodes(self):
        stepped = [rows for rows in self._episodes if len(rows) > 1]
        return [{key: np.array([row[key] for row in rows]) for key in rows[0]} for rows in stepped]

    def _note(self, seen, action, reward, terminated, truncated):
        self.ended = terminated or truncated
        row = self._fields(seen, action) | {
            "reward": np.float32(reward),
            "is_first": action is None,
            "is_last": self.ended,
            "is_terminal": terminated,
        }
        self._episodes[-1].append(copy.deepcopy(row))


def assert_stored(data, expected):
    """The dataset holds these episodes bit for bit, in any order, and nothing else."""

    def exact(episode):
        return sorted((k, v.dtype.name, v.shape, v.tobytes()) for k, v in episode.items())

    assert expected
    assert data.info().running_episodes == 0
    stored = [data.episode(info.id) for info in data.episodes()]
    assert sorted(map(exact, stored)) == sorted(map(exact, expected))
