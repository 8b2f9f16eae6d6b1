"""Recording vector environments, against single ones that are stepped by hand."""

import copy
import functools

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.vector.utils import iterate

from adapters.environments import Awkward, Twin, assert_stored, awkward_fields, plain_fields
from replaysvc_client import InvalidInput, SchemaError
from replaysvc_client.gym import record

# Workers are forked beside the threads of earlier tests, which Python 3.12 warns of.
pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")

NEXT, SAME, DISABLED = AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP, AutoresetMode.DISABLED
COUNT = 3
cartpole = functools.partial(gymnasium.make, "CartPole-v1", max_episode_steps=14)


def drive(envs, twins, mode, steps=80):
    """Step both sides alike, with full and masked resets at any point of an episode."""
    random = np.random.default_rng(0)
    envs.action_space.seed(0)
    envs.reset(seed=7)
    for number, twin in enumerate(twins):
        twin.reset(7 + number)
    for step in range(1, steps):
        mask = np.array([mode is DISABLED and twin.ended for twin in twins], bool)
        mask |= random.random(COUNT) < 0.1
        if step % 30 == 0:
            envs.reset()
            mask[:] = True
        elif mask.any():
            envs.reset(options={"reset_mask": mask})
        for number in mask.nonzero()[0]:
            twins[number].reset()
        actions = envs.action_space.sample()
        envs.step(copy.deepcopy(actions))
        for twin, action in zip(twins, iterate(envs.action_space, actions), strict=True):
            twin.reset() if twin.ended else twin.step(action)
            if twin.ended and mode is SAME:
                twin.reset()
    envs.close()
    return [episode for twin in twins for episode in twin.episodes()]


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv])
@pytest.mark.parametrize("task", ["awkward", "cartpole"])
def test_every_row_matches_a_twin(data, task, kind, mode, caplog):
    # A worker overwrites a reused final observation before it is sent; that is tested below.
    awkward = functools.partial(Awkward, reuse=(kind, mode) != (AsyncVectorEnv, SAME))
    make, fields = (awkward, awkward_fields) if task == "awkward" else (cartpole, plain_fields)
    envs = record(kind([make] * COUNT, copy=False, autoreset_mode=mode), data)
    expected = drive(envs, [Twin(make(), fields) for _ in range(COUNT)], mode)
    assert {(e["is_last"][-1], e["is_terminal"][-1]) for e in expected} == {(0, 0), (1, 0), (1, 1)}
    assert_stored(data, expected)
    assert not caplog.records


def test_the_mode_is_read_through_wrappers_and_wrong_metadata(data):
    inner = SyncVectorEnv([cartpole] * COUNT, autoreset_mode=SAME)
    inner.metadata = {"autoreset_mode": NEXT}
    envs = record(gymnasium.wrappers.vector.DictInfoToList(inner), data)
    assert_stored(data, drive(envs, [Twin(cartpole(), plain_fields) for _ in range(COUNT)], SAME))


def test_an_overwritten_final_observation_is_reported_once(data, caplog):
    make = functools.partial(Awkward, reuse=True)
    envs = record(AsyncVectorEnv([make] * COUNT, autoreset_mode=SAME), data)
    drive(envs, [Twin(make(), awkward_fields) for _ in range(COUNT)], SAME, steps=20)
    (message,) = caplog.messages
    assert "overwrites the last observation" in message


def assert_obeys_physics(data):
    """Each stored step is what a single CartPole does from the row before."""
    single = gymnasium.make("CartPole-v1").unwrapped
    for info in data.episodes():
        rows = data.episode(info.id)
        for t in range(1, info.rows):
            single.reset()
            single.state = rows["obs"][t - 1].astype(float)
            seen, reward, terminated, _, _ = single.step(rows["action"][t])
            np.testing.assert_allclose(rows["obs"][t], seen, atol=1e-5)
            assert (rows["reward"][t], rows["is_terminal"][t]) == (reward, terminated)


@pytest.mark.parametrize("flaw", ["ignores the mask", "keeps a due autoreset"])
def test_resets_that_gymnasium_gets_wrong(data, flaw):
    if flaw == "ignores the mask":
        inner = gymnasium.make_vec("CartPole-v1", COUNT, vectorization_mode="vector_entry_point")
    else:
        inner = AsyncVectorEnv([cartpole] * COUNT, shared_memory=False)
    envs = record(inner, data)
    envs.action_space.seed(0)
    envs.reset(seed=0)
    for step in range(120):
        _, _, terminated, truncated, _ = envs.step(envs.action_space.sample())
        if (terminated | truncated).any() and step % 2:
            envs.reset(options={"reset_mask": np.arange(COUNT) == 0})
    envs.close()
    assert data.info().steps > 300
    assert_obeys_physics(data)


def test_an_ignored_action_is_not_looked_at(data):
    envs = record(SyncVectorEnv([functools.partial(cartpole, max_episode_steps=1)]), data)
    envs.reset(seed=0)
    for action in (1, np.nan, 0):
        envs.step([action])
    envs.close()
    assert [data.episode(e.id)["action"].tolist() for e in data.episodes()] == [[0, 1], [0, 0]]


def test_misuse_is_refused_before_the_step(data):
    make = functools.partial(cartpole, max_episode_steps=1)
    envs = record(AsyncVectorEnv([make] * 2, autoreset_mode=DISABLED), data)
    envs.reset(seed=0)
    with pytest.raises(SchemaError, match="one entry for each of the 2 environments"):
        envs.step([0])
    envs.step([0, 1])
    envs.reset(options={"reset_mask": np.array([True, False])})
    with pytest.raises(InvalidInput, match=r"reset environments \[1\]"):
        envs.step([0, 1])
    envs.close()
    assert data.info().steps == 2


def test_an_unknown_mode_is_not_guessed(data):
    inner = gymnasium.make_vec("CartPole-v1", 2, vectorization_mode="vector_entry_point")
    inner.metadata = {}
    with pytest.raises(InvalidInput, match="cannot tell how"):
        record(inner, data)
    inner.metadata = {"autoreset_mode": SAME}
    envs = record(inner, data)
    envs.reset(seed=0)
    with pytest.raises(InvalidInput, match=r"info\['final_obs'\]"):
        for _ in range(50):
            envs.step(np.ones(2, int))
    envs.close()


@pytest.mark.parametrize("option", ["life_loss_info", "episodic_life"])
def test_no_step_is_lost_when_ale_plays_on_after_a_life(data, option):
    ale = pytest.importorskip("ale_py.vector_env")
    env = ale.AtariVectorEnv("breakout", 2, img_height=16, img_width=16, **{option: True})
    env, random, played = record(env, data), np.random.default_rng(0), [[], []]
    frames = env.reset(seed=0)[1]["episode_frame_number"]
    for _ in range(120):
        actions = random.integers(0, 4, 2)
        before, frames = frames, env.step(actions)[4]["episode_frame_number"]
        for number in np.flatnonzero(frames > before):
            played[number].append(actions[number])
    env.close()
    chains = {}
    for episode in data.episodes():
        actions = data.episode(episode.id)["action"][1:].tolist()
        chains[episode.id] = chains.pop(episode.follows, []) + actions
    assert data.info().episodes > 4
    assert sorted(chains.values()) == sorted(played)


def test_a_text_observation_is_recorded(data):
    class Told(gymnasium.Env):
        observation_space = gymnasium.spaces.Dict(mission=gymnasium.spaces.Text(9))
        action_space = gymnasium.spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            return {"mission": "go"}, {}

        def step(self, action):
            return {"mission": f"did{action}"}, 0.0, True, False, {}

    single, vector = record(Told(), data), record(gymnasium.vector.SyncVectorEnv([Told]), data)
    for env, action in ((single, 1), (vector, [1])):
        env.reset()
        env.step(action)
        env.close()
    assert [data.episode(e.id)["mission"].tolist() for e in data.episodes()] == [["go", "did1"]] * 2


class Simulator(gymnasium.Env):
    """As Isaac Lab's: one reused tensor, and same-step resets. Episodes have `env + 2` steps."""

    is_vector_env = True
    single_observation_space = gymnasium.spaces.Dict(policy=gymnasium.spaces.Box(0, 9, (1,)))
    single_action_space = gymnasium.spaces.Box(-9, 9, (1,))

    def __init__(self, count, key):
        self.num_envs, self._key, self._time = count, key, torch.zeros(count, 1)

    def reset(self, *, seed=None, options=None):
        return {"policy": self._time.zero_()}, {}

    def step(self, action):
        self._time += 1
        over = self._time[:, 0] == torch.arange(self.num_envs) + 2
        info = {self._key: {"policy": self._time.clone()}}
        self._time[over] = 0
        return {"policy": self._time}, action[:, 0], torch.zeros_like(over), over, info


@pytest.mark.parametrize(("count", "key"), [(1, "final_obs"), (2, "final_obs"), (2, "other")])
def test_a_batched_simulator_is_recorded_with_or_without_final_observations(data, count, key):
    env = record(gymnasium.wrappers.OrderEnforcing(Simulator(count, key)), data)
    env.reset()
    for _ in range(6):
        env.step(torch.ones(env.num_envs, 1))
    env.close()
    assert [e.score for e in data.episodes(sort="score")] == [2, 2, 2, 3, 3][: 1 + 2 * count]
    for episode in data.episodes():
        rows = data.episode(episode.id, fields=["policy", "sample/set/policy"])
        lost = key == "other"
        assert rows["policy"].ravel().tolist() == [*range(episode.steps), episode.steps - lost]
        assert rows["sample/set/policy"].tolist() == [True] * episode.steps + [not lost]
