"""The real Stable-Baselines3 on our buffers, with its own buffers filled beside them as oracles."""

import base64
import collections
import json
import zipfile

import gymnasium
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from scipy import stats
from stable_baselines3.common import buffers
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.vec_env import VecNormalize

from replaysvc_client import InvalidInput
from replaysvc_client.sb3 import HerReplayBuffer, ReplayBuffer
from support.laws import SIGNIFICANCE
from support.server import Server

SMALL = {"learning_starts": 30, "batch_size": 8, "train_freq": 8, "seed": 0}


class Mixed(gymnasium.Env):
    """Dict observations with a picture and a discrete part, and episodes that end either way."""

    action_space = spaces.Discrete(3)
    observation_space = spaces.Dict(
        picture=spaces.Box(0, 255, (3, 3), np.uint8),
        place=spaces.Box(0, 1, (2,), np.float64),
        key=spaces.Discrete(5),
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action):
        chance = self.np_random
        picture = chance.integers(0, 256, (3, 3), np.uint8)
        obs = {"picture": picture, "place": chance.random(2), "key": int(chance.integers(5))}
        return obs, chance.normal(), chance.random() < 0.1, chance.random() < 0.1, {}


def short(name):
    return lambda: gymnasium.make(name, max_episode_steps=14)


def make(algorithm, env, url, kind=ReplayBuffer, **options):
    policy = "MultiInputPolicy" if isinstance(env.observation_space, spaces.Dict) else "MlpPolicy"
    return algorithm(
        policy,
        env,
        policy_kwargs={"net_arch": [8]},
        replay_buffer_class=kind,
        replay_buffer_kwargs={"store": url, "name": "run", **options},
        **SMALL,
    )


def beside(model, kind, **options):
    """One of the library's buffers, which gets all that the model's does."""
    stock = kind(1000, model.observation_space, model.action_space, n_envs=model.n_envs, **options)
    add = model.replay_buffer.add
    model.replay_buffer.add = lambda *step: (add(*step), stock.add(*step))
    return stock


def cells(samples):
    """The type and shape of each tensor, and a row of all their numbers for each transition."""
    tensors = {}
    for name, value in samples._asdict().items():
        parts = value if isinstance(value, dict) else {"": value}
        tensors |= {(name, key): parts[key] for key in sorted(parts) if parts[key] is not None}
    kinds = {name: (type(samples), t.dtype, t.shape) for name, t in tensors.items()}
    return kinds, torch.cat([t.reshape(len(t), -1).double() for t in tensors.values()], 1).numpy()


def assert_same_draws(model, stock, count=8000, tolerance=0.0):
    """The same transitions, to the last cell, and each as often."""
    np.random.seed(0)
    env = model.get_vec_normalize_env()
    (kinds, ours), (their_kinds, theirs) = (
        cells(buffer.sample(count, env)) for buffer in (model.replay_buffer, stock)
    )
    assert kinds == their_kinds
    (ours, counts), (theirs, their_counts) = (
        np.unique(rows, axis=0, return_counts=True) for rows in (ours, theirs)
    )
    np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance)
    assert stats.chi2_contingency([counts, their_counts]).pvalue > SIGNIFICANCE**2


@pytest.mark.parametrize(
    ("algorithm", "env", "envs", "stock"),
    [
        (sb3.DQN, short("CartPole-v1"), 1, buffers.ReplayBuffer),
        (sb3.SAC, short("Pendulum-v1"), 3, buffers.ReplayBuffer),
        (sb3.DQN, Mixed, 12, buffers.DictReplayBuffer),
    ],
)
def test_samples_equal_the_stock_buffers(client, server, algorithm, env, envs, stock):
    model = make(algorithm, make_vec_env(env, envs), server.url, prefetch=0)
    stock = beside(model, stock)
    # The second call resets the environments, and tells the buffer nothing of it.
    model.learn(100).learn(60)
    assert model._n_updates > 0
    assert_same_draws(model, stock)
    assert model.replay_buffer.size() == stock.size()
    data = client.dataset("run")
    for episode in data.episodes():
        rows = data.episode(episode.id)
        assert not (rows["action"][0].any() or rows["reward"][0] or rows["is_last"][:-1].any())
    model.replay_buffer.close()


@pytest.mark.parametrize("n_steps", [1, 3])
def test_normalised_and_n_step_samples_equal_the_stock_buffers(server, n_steps):
    env = VecNormalize(make_vec_env(short("CartPole-v1"), 2), clip_reward=0.3)
    options = {"n_steps": n_steps, "gamma": 0.9}
    model = make(sb3.DQN, env, server.url, prefetch=0, **options)
    kind = buffers.NStepReplayBuffer if n_steps > 1 else buffers.ReplayBuffer
    stock = beside(model, kind, **options if n_steps > 1 else {})
    assert_same_draws(model.learn(120), stock, tolerance=1e-6)
    model.replay_buffer.close()


@pytest.mark.parametrize("strategy", ["future", "final", "episode"])
def test_hindsight_equals_the_stock_buffers(server, strategy):
    env = make_vec_env(lambda: BitFlippingEnv(4, max_steps=4), 2)
    options = {"goal_selection_strategy": strategy, "n_sampled_goal": 3}
    model = make(sb3.DQN, env, server.url, HerReplayBuffer, prefetch=0, **options)
    stock = beside(model, sb3.HerReplayBuffer, env=model.env, **options)
    assert_same_draws(model.learn(46), stock, 20_000)
    model.replay_buffer.close()


def test_the_oldest_transitions_go_first(server):
    space = spaces.Box(0, 100, (1,))
    buffer = ReplayBuffer(20, space, space, n_envs=2, store=server.url)
    with pytest.raises(InvalidInput, match="learning_starts"):
        buffer.sample(1)
    obs = np.zeros((2, 1), np.float32)
    for step in range(50):
        buffer.add(obs, obs + 1, obs, np.zeros(2), np.array([step % 7 == 0, False]), [{}, {}])
        obs += 1
    drawn = collections.Counter(buffer.sample(2000).observations.ravel().tolist())
    assert (sorted(drawn), buffer.size(), buffer.full) == (list(range(40, 50)), 10, True)
    buffer.reset()
    assert buffer.size() == 0
    with pytest.raises(InvalidInput, match="stored once"):
        ReplayBuffer(20, space, space, optimize_memory_usage=True)
    buffer.close()


def test_a_saved_model_has_no_token_and_resumes(tmp_path, monkeypatch):
    token, env = "a-secret-token", make_vec_env(lambda: BitFlippingEnv(4))
    with Server(tmp_path, "--token", token) as server:
        model = make(sb3.DQN, env, server.url, HerReplayBuffer, token=token).learn(48)
        model.save(tmp_path / "model.zip")
        model.save_replay_buffer(tmp_path / "buffer.pkl")
        model.replay_buffer.close()
        saved = zipfile.ZipFile(tmp_path / "model.zip").read("data")
        parts = [value for value in json.loads(saved).values() if isinstance(value, dict)]
        saved += b"".join(base64.b64decode(part.get(":serialized:", "")) for part in parts)
        assert token.encode() not in saved + (tmp_path / "buffer.pkl").read_bytes()
        monkeypatch.setenv("REPLAYSVC_TOKEN", token)
        model = sb3.DQN.load(tmp_path / "model.zip", env)
        model.load_replay_buffer(tmp_path / "buffer.pkl")
        assert model.learn(16, reset_num_timesteps=False).replay_buffer.size() == 64
        model.replay_buffer.close()
    # For inference, no store is needed.
    assert sb3.DQN.load(tmp_path / "model.zip", env).predict(env.reset())[0].shape == (1,)
