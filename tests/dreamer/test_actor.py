"""The random actor, against real environments and stores."""

import subprocess
import sys

import gymnasium
import numpy as np

from replaysvc_client import connect
from replaysvc_dreamer.actor import collect


def test_rows_hold_the_action_that_led_to_them(client):
    collect(client, "cartpole", "gym:CartPole-v1", steps=100, seed=3)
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
    collect(embedded, "pendulum", "gym:Pendulum-v1", steps=201, seed=0)
    data = embedded.dataset("pendulum")
    episodes = list(data.episodes())
    assert [episode.steps for episode in episodes] == [200, 1]
    assert not data.episode(episodes[0].id)["is_terminal"].any()


def test_tuple_observations_become_fields(embedded):
    collect(embedded, "cards", "gym:Blackjack-v1", steps=5, seed=0)
    fields = embedded.dataset("cards").info().fields
    observations = sorted(name for name, field in fields.items() if field.role == "observation")
    assert observations == ["observation/0", "observation/1", "observation/2"]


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
