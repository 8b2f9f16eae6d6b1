"""The real Stable-Baselines3 on our buffers, with its own buffers filled beside them as oracles."""

import base64
import collections
import functools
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

from replaysvc_client import InvalidInput, SchemaError
from replaysvc_client._adapters import require_version
from replaysvc_client.gym import record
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


@pytest.mark.filterwarnings("ignore:`n_steps")
@pytest.mark.parametrize("n_steps", [1, 3])
def test_normalised_and_n_step_samples_equal_the_stock_buffers(server, n_steps):
    env = VecNormalize(make_vec_env(short("CartPole-v1"), 2), clip_reward=0.3)
    options = {"n_steps": n_steps, "gamma": 0.9}
    model = make(functools.partial(sb3.DQN, **options), env, server.url, prefetch=0)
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
    space = spaces.Box(-128, 128, (1,))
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


class Painter(gymnasium.Env):
    """A picture that shows the last action, whose range is far from -1..1."""

    observation_space = spaces.Box(0, 255, (8, 9, 3), np.uint8)
    action_space = spaces.Box(10, 200, (3,))

    def reset(self, *, seed=None, options=None):
        return np.zeros((8, 9, 3), np.uint8), {}

    def step(self, action):
        return np.broadcast_to(np.round(action), (8, 9, 3)).astype(np.uint8), 0.0, False, False, {}


def test_it_learns_from_recorded_demonstrations_and_adds_rows_like_them(client, server):
    env = record(Painter(), data := client.dataset("run"))
    env.reset()
    for _ in range(20):
        env.step(env.action_space.sample())
    env.close()
    model = make(sb3.SAC, Painter(), server.url, resume=True).learn(40)
    batch = model.replay_buffer.sample(200)
    taken = model.policy.unscale_action(batch.actions.numpy())
    np.testing.assert_allclose(batch.next_observations[..., 2, 7], taken, atol=0.501)
    model.replay_buffer.close()
    rows = data.sample(200, 2, mode="within")
    np.testing.assert_allclose(rows["image"][:, 1, 2, 7], rows["action"][:, 1], atol=0.501)
    assert data.info().steps == 60


def test_the_scaled_actions_of_the_first_release_are_not_misread(client, server):
    rows = {
        "obs": np.zeros((3, 1), "f4"),
        "action": np.full((3, 1), 0.5, "f4"),
        "reward": [0.0] * 3,
    }
    rows |= {"is_terminal": [False] * 3}
    space = spaces.Box(-2, 2, (1,))
    for name, told, expected in [
        ("sb3-20260101-000000-abcdef", None, 0.5),
        ("a", True, 0.5),
        ("b", False, 0.25),
    ]:
        client.dataset(name, max_steps=100, erase="rows").add_episode(rows)
        options = {"store": server.url, "name": name, "resume": True}
        if told is not None:
            with pytest.raises(SchemaError, match="scaled_actions=True"):
                ReplayBuffer(100, space, space, **options).sample(1)
        buffer = ReplayBuffer(100, space, space, scaled_actions=told, **options)
        buffer.add(*np.full((3, 1, 1), expected), np.zeros(1), np.zeros(1), [{}])
        buffer.close()
        buffer = ReplayBuffer(100, space, space, **options)
        assert set(buffer.sample(50).actions.ravel().tolist()) == {expected}
        buffer.close()


def test_a_store_that_is_named_now_wins_over_the_saved_one(tmp_path, monkeypatch):
    model = make(sb3.DQN, short("CartPole-v1")(), tmp_path / "old").learn(8)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    model.replay_buffer.close()
    (tmp_path / "old").rename(tmp_path / "new")
    for variable, given in (
        ("new", {}),
        ("other", {"replay_buffer_kwargs": {"store": tmp_path / "new"}}),
    ):
        monkeypatch.setenv("REPLAYSVC_STORE", str(tmp_path / variable))
        model = sb3.DQN.load(tmp_path / "model", **given)
        model.load_replay_buffer(tmp_path / "buffer")
        assert model.replay_buffer.size() == 8
        model.replay_buffer.close()
    assert not ((tmp_path / "old").exists() or (tmp_path / "other").exists())


def test_a_library_that_is_too_old_is_named():
    require_version("stable-baselines3", "2.10.0a1", "2.7")
    with pytest.raises(ImportError, match=r"stable-baselines3 2\.7 or later, and found 2\.6"):
        require_version("stable-baselines3", "2.6.0", "2.7")
