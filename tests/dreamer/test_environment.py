"""Tasks as sources of rows."""

import os
import subprocess
import sys
from contextlib import closing
from importlib.util import find_spec

import numpy as np
import pytest
from gymnasium import spaces

from replaysvc_client import InvalidInput
from replaysvc_dreamer._config.schema import EnvConfig
from replaysvc_dreamer._envs.environment import Environment


def make(task, **settings):
    return closing(Environment(task, EnvConfig(**settings)))


@pytest.mark.parametrize(
    ("space", "classes", "stored", "executed_sum"),
    [
        (spaces.Discrete(3, start=-1), 3, [0], -1),
        (spaces.MultiDiscrete([2, 3], start=[5, 5]), [2, 3], [1, 2], 13),
        (spaces.MultiBinary(2), 2, [1, 1], 2),
        (spaces.Box(2, 4, (2,), np.int32), [3, 3], [0, 2], 6),
        (spaces.Box(-0.5, 0.5, (2, 1)), None, [1, 0.5], 0.75),
        (spaces.Box(0, 1, (2,)), None, [-1, 0], 0.5),
    ],
)
@pytest.mark.filterwarnings("ignore:.*action space")
def test_stored_actions_are_translated(echo, embedded, space, classes, stored, executed_sum):
    with make(echo, options={"actions": space}) as env:
        assert env.fields["action"].get("classes") == classes
        data = embedded.dataset("echo", fields=env.fields)
        with data.writer() as writer:
            for row in (env.reset(0), env.step(np.array(stored)), env.step(env.random_action())):
                writer.add(row)
    rows = data.episode(next(data.episodes()).id)
    assert (rows["action"][1].ravel().tolist(), rows["reward"][1]) == (stored, executed_sum)


def test_dict_observations_are_flattened_shrunk_and_counted_from_zero(echo):
    with make(echo, image_size=16, observe="both") as env:
        row = env.reset(0)
    names = {"observation/camera", "observation/last", "observation/time", "image", "action"}
    assert set(env.fields) == names
    assert row["observation/camera"].shape == row["image"].shape == (16, 16, 3)
    assert (row["observation/time"], env.fields["observation/time"]["classes"]) == (0, 6)


def test_a_recording_is_what_the_task_renders(echo):
    with make(echo, image_size=16, record=True) as env:
        env.reset(0)
        row = env.step(env.random_action())
        assert row["log_frame"].any()
        assert np.array_equal(row["log_frame"], env.render(16))


def test_cartpole_is_recorded_without_pygame_and_leans_as_it_falls(monkeypatch):
    monkeypatch.setitem(sys.modules, "pygame", None)
    with make("gym:CartPole-v1", record=True) as env:
        row = env.reset(0)
        while not row["is_last"]:
            row = env.step(np.array(0))
    blue = row["log_frame"][..., 2]
    tip, foot = blue[20].argmin(), blue[44].argmin()
    assert row["observation"][2] > 0.2
    assert tip - foot >= 4


@pytest.mark.parametrize(
    ("settings", "rewards", "terminal"),
    [({"action_repeat": 2}, [6, 6, 3], True), ({"time_limit": 2}, [3, 3], False)],
)
def test_repeats_and_time_limits(echo, settings, rewards, terminal):
    with make(echo, **settings) as env:
        rows = [env.reset(0)]
        while not rows[-1]["is_last"]:
            rows.append(env.step(np.array([1, 2])))
    assert [row["reward"] for row in rows[1:]] == rewards
    assert rows[-1]["is_terminal"] == terminal


@pytest.mark.parametrize(
    ("task", "settings", "message"),
    [
        ("CartPole-v1", {}, "unknown task 'CartPole-v1': expected gym:ID"),
        ("gym:CartPol-v1", {}, "cannot make 'gym:CartPol-v1'.*CartPole"),
        ("gym:CartPole-v1", {"options": {"colour": 1}}, "cannot make.*colour"),
        ("gym:Echo-v0", {"options": {"actions": spaces.Text(3)}}, "action space Text"),
    ],
)
def test_a_task_that_cannot_run_is_named(echo, task, settings, message):
    with pytest.raises(InvalidInput, match=message):
        make(task, **settings)


def test_a_missing_simulator_names_its_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "crafter", None)
    with pytest.raises(InvalidInput, match="pip install crafter"):
        make("crafter")


@pytest.mark.parametrize(
    ("task", "module", "field", "shape"),
    [
        ("gym:ALE/Pong-v5", "ale_py", "observation", (64, 64, 3)),
        ("crafter", "crafter", "observation", (64, 64, 3)),
        ("dmc:cartpole_balance", "dm_control", "observation/position", (3,)),
    ],
)
def test_the_optional_simulators(server, task, module, field, shape):
    if find_spec(module) is None:
        pytest.skip(f"{module} is not installed")
    # In a process of its own, since these packages warn when they are imported.
    options = ["--store", server.url, "--task", task, "--steps", "3", "--seed", "0"]
    command = [sys.executable, "-m", "replaysvc_dreamer.actor", *options]
    subprocess.run(command, check=True, timeout=120, env=os.environ | {"MUJOCO_GL": "off"})
    info = server.request("GET", "/v1/datasets/train").json()
    assert (info["steps"], tuple(info["fields"][field]["shape"])) == (3, shape)
