"""The random actor, against real environments and stores."""

import subprocess
import sys

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from replaysvc_client import InvalidInput, connect
from replaysvc_dreamer.actor import collect, make_environment


def test_rows_hold_the_action_that_led_to_them(client):
    with make_environment("gym:CartPole-v1") as env:
        collect(client, "cartpole", env, steps=100, seed=3)
    data = client.dataset("cartpole")
    info = data.info()
    assert (info.steps, info.running_episodes, info.fields["action"].classes) == (100, 0, 2)

    rows = data.episode(next(data.episodes()).id)
    with gymnasium.make("CartPole-v1") as env:
        replayed = [env.reset(seed=3)[0], *(env.step(action)[0] for action in rows["action"][1:])]
    assert np.array_equal(rows["observation"], replayed)
    assert rows["reward"].tolist() == [0] + [1] * (len(replayed) - 1)
    assert rows["is_terminal"].nonzero()[0].tolist() == [len(replayed) - 1]


def test_a_time_limit_is_no_terminal(embedded):
    with make_environment("gym:Pendulum-v1") as env:
        collect(embedded, "pendulum", env, steps=201, seed=0)
    data = embedded.dataset("pendulum")
    episodes = list(data.episodes())
    assert [episode.steps for episode in episodes] == [200, 1]
    assert not data.episode(episodes[0].id)["is_terminal"].any()


def test_tuple_observations_become_fields(embedded):
    with make_environment("gym:Blackjack-v1") as env:
        collect(embedded, "cards", env, steps=5, seed=0)
    fields = embedded.dataset("cards").info().fields
    observations = sorted(name for name, field in fields.items() if field.role == "observation")
    assert observations == ["observation/0", "observation/1", "observation/2"]


@pytest.mark.parametrize(
    ("space", "classes", "highest"),
    [
        (spaces.Discrete(3, start=-1), 3, 2),
        (spaces.MultiDiscrete([2, 3], start=[5, 5]), (2, 3), [1, 2]),
        (spaces.MultiBinary(2), 2, [1, 1]),
    ],
)
def test_discrete_actions_count_from_zero(embedded, space, classes, highest):
    cart = gymnasium.make("MountainCar-v0")
    with gymnasium.wrappers.TransformAction(cart, lambda action: 0, space) as env:
        collect(embedded, "car", env, steps=50, seed=0)
    data = embedded.dataset("car")
    assert data.info().fields["action"].classes == classes
    assert data.episode(next(data.episodes()).id)["action"].max(0).tolist() == highest


@pytest.mark.parametrize("task", ["CartPole-v1", "gym:NoSuchThing-v0"])
def test_an_unknown_task_is_named(task):
    with pytest.raises(InvalidInput, match=task):
        make_environment(task)


def test_the_command_ends_its_episode_on_sigterm(server):
    options = ["--store", server.url, "--dataset", "alone", "--rate", "100", "--seed", "0"]
    command = [sys.executable, "-m", "replaysvc_dreamer.actor", *options]
    with connect(server.url) as client:
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            try:
                client.dataset("alone").sample(1, 2, min_steps=5, timeout=60)
                process.terminate()
                _, errors = process.communicate(timeout=30)
            finally:
                process.kill()
        assert (process.returncode, errors) == (0, "")
        assert client.dataset("alone").info().running_episodes == 0
