"""Recording single environments, and the fields that spaces become."""

import concurrent.futures
import copy
import subprocess
import sys

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from adapters.environments import (
    Awkward,
    Sampled,
    Twin,
    assert_stored,
    awkward_fields,
    plain_fields,
)
from replaysvc_client import Conflict, InvalidInput, SchemaError
from replaysvc_client.gym import record
from support.server import wait_until

TASKS = {
    "awkward": (lambda: Awkward(reuse=True), awkward_fields),
    "cartpole": (lambda: gymnasium.make("CartPole-v1", max_episode_steps=14), plain_fields),
    "lake": (lambda: gymnasium.make("FrozenLake-v1"), plain_fields),
    "pendulum": (
        lambda: gymnasium.make("Pendulum-v1", max_episode_steps=9),
        lambda seen, action: plain_fields(seen, np.zeros(1, "f4") if action is None else action),
    ),
    "blackjack": (
        lambda: gymnasium.make("Blackjack-v1"),
        lambda seen, action: {f"obs/{i}": n for i, n in enumerate(seen)} | {"action": action or 0},
    ),
}


def box(shape, dtype="float32"):
    return spaces.Box(0, 100, shape, dtype)


def play(env):
    env.reset(seed=0)
    for _ in range(3):
        env.step(np.zeros(env.action_space.shape, env.action_space.dtype))
    env.close()


@pytest.mark.parametrize("autoreset", [False, True])
@pytest.mark.parametrize("task", TASKS)
def test_every_row_matches_a_twin(data, task, autoreset):
    make, fields = TASKS[task]
    twin = Twin(make(), fields)
    with record(gymnasium.wrappers.Autoreset(make()) if autoreset else make(), data) as env:
        env.action_space.seed(0)
        env.reset(seed=5)
        twin.reset(5)
        for step in range(90):
            action = env.action_space.sample()
            if step % 23 in (20, 21) or (twin.ended and not autoreset):
                env.reset()
                twin.reset()
                continue
            twin.reset() if twin.ended else twin.step(action)
            env.step(copy.deepcopy(action))
    assert_stored(data, twin.episodes())


def test_classes_and_roles_are_declared(data):
    record(Awkward(), data).close()
    assert {name: (f.role, f.classes) for name, f in data.info().fields.items()} == {
        "camera": ("observation", None),
        "body/joints": ("observation", None),
        "pair/0": ("observation", 5),
        "pair/1": ("observation", 2),
        "action/push": ("action", None),
        "action/keys/0": ("action", 3),
        "action/keys/1": ("action", (2, 4)),
        "is_first": ("extra", None),
    }


def test_a_lone_observation_is_named_by_what_it_is(client):
    cases = [
        ("image", box((64, 64, 3), "uint8")),
        ("image", box((84, 84), "uint8")),
        ("image", box((4, 84, 84), "uint8")),
        ("obs", box((128,), "uint8")),
        ("obs", box((4, 128), "uint8")),
        ("obs", box((16, 16))),
        ("obs", box(())),
        ("obs", spaces.MultiDiscrete([[2, 3], [4, 5]])),
    ]
    for number, (name, space) in enumerate(cases):
        data = client.dataset(str(number))
        play(record(Sampled(space), data))
        assert data.sample(1, 2)[name].shape == (1, 2, *space.shape)


def test_the_datasets_own_settings_hold(client):
    fields = {"action": {"dtype": "uint8", "classes": 18}, "reward": {"dtype": "float64"}}
    data = client.dataset("train", precision=32, fields=fields)
    for _ in range(2):
        play(record(Sampled(box((2,), "float64")), data))
    stored = data.info().fields
    assert [stored[name].dtype for name in ("obs", *fields)] == ["float32", "uint8", "float64"]
    assert (stored["action"].classes, data.info().steps) == (18, 6)
    with pytest.raises(Conflict, match="has 18 classes, and this environment needs 19"):
        record(Sampled(box((2,)), spaces.Discrete(19)), data)
    with pytest.raises(Conflict, match="'obs' is stored as"):
        record(Sampled(box((3,))), data)


@pytest.mark.parametrize(
    ("space", "message"),
    [
        (spaces.Dict(net=spaces.Graph(box(()), None)), "cannot record 'net', whose space is Graph"),
        (spaces.Sequence(spaces.Sequence(box(()))), "a Sequence of sequences"),
        (spaces.Dict(reward=box(()), action=box(())), r"keys \['reward', 'action'\]"),
    ],
)
def test_a_space_that_cannot_be_stored_is_refused(client, data, space, message):
    with pytest.raises(InvalidInput, match=message):
        record(Sampled(space), data)
    assert client.datasets() == []


def test_a_step_outside_an_episode_is_refused(data):
    with record(Sampled(box((2,))), data) as env:
        with pytest.raises(InvalidInput, match="reset environments"):
            env.step(0)
        env.reset()
        for _ in range(3):
            env.step(0)
        with pytest.raises(InvalidInput, match="reset environments"):
            env.step(0)
    assert [episode.rows for episode in data.episodes()] == [4]


def test_no_row_follows_one_that_was_lost(data):
    with record(Sampled(box((2,))), data) as env:
        env.reset()
        with pytest.raises(SchemaError, match="'action' does not fit its space"):
            env.step([0, 1])
        env.step(np.array([1]))
        with pytest.raises(SchemaError, match="has 2 classes"):
            env.step(2)
        with pytest.raises(InvalidInput, match="since a call failed"):
            env.step(0)
        env.writer.flush()
        (episode,) = data.episodes()
        assert not episode.running
        assert data.episode(episode.id)["reward"].tolist() == [0, 1]


def test_a_paced_recording_waits_for_learners(client):
    data = client.dataset("train", limiter={"ratio": 10, "tolerance": 10})
    with concurrent.futures.ThreadPoolExecutor() as pool:
        playing = pool.submit(play, record(Sampled(box((2,))), data, pace=True))
        try:
            wait_until(lambda: data.info().steps)
            assert concurrent.futures.wait([playing], 0.2).not_done
        finally:
            client.dataset("train", limiter=False)
        playing.result()
    assert data.info().steps == 3


def test_only_the_wrapper_loads_gymnasium():
    code = "import sys, replaysvc_client.dreamerv3_torch; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True, timeout=120).split()
    assert not {"gymnasium", "torch", "replaysvc"} & set(loaded)
