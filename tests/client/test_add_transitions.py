"""`Writer.add_transitions`: what it stores, its priorities, and tensors that arrive late."""

import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from replaysvc_client import InvalidInput, SchemaError
from replaysvc_client._write import transitions
from replaysvc_client.transitions import stream_transitions

NO = np.zeros(2, bool)


def stored(data, *fields):
    episodes = (data.episode(e.id, fields=fields) for e in data.episodes())
    return sorted(tuple(tuple(rows[f].ravel().tolist()) for f in fields) for rows in episodes)


def step(writer, tick, wrap=np.asarray, **changes):
    obs = np.array([tick, 100 + tick], np.float32)
    given = {"obs": obs, "action": obs, "reward": obs, "next_obs": obs + 1}
    given |= {"terminated": NO, "truncated": NO} | changes
    writer.add_transitions(**{name: wrap(value) for name, value in given.items()})


@pytest.mark.parametrize("count", [1, 3, 40])
def test_any_transitions_become_the_episodes_that_they_are_of(data, count):
    random, expected, running = np.random.default_rng(count), [], {}
    fields = "pos", "hand/x", "action/push", "reward", "is_terminal", "is_last", "cost"
    place = np.arange(count) * 1000.0
    with data.writer() as writer:
        for _ in range(40):
            envs = random.permutation(count)[: random.integers(count + 1)]
            envs = np.arange(count) if random.random() < 0.6 else envs
            jumps, terminated, truncated = random.random((3, len(envs))) < 0.1
            obs = place[envs] + 10 * jumps
            place[envs] = after = obs + 1
            for n, env in enumerate(envs):
                if jumps[n] or env not in running:
                    expected.append([(obs[n], -obs[n], 0, 0, False, False, 0)])
                    running[env] = expected[-1]
                end = terminated[n] | truncated[n]
                running[env].append((after[n], -after[n], obs[n], 2, terminated[n], end, obs[n]))
                running = {key: rows for key, rows in running.items() if key != env or not end}
            writer.add_transitions(
                {"pos": obs, "hand": {"x": -obs}},
                {"push": torch.as_tensor(obs)},
                np.full((len(envs), 1), 2.0),
                {"pos": after, "hand": {"x": -after}},
                terminated,
                truncated.astype(np.float32),
                envs=envs,
                extras={"cost": obs},
            )
            after[:] = obs[:] = -1
    assert stored(data, *fields) == sorted(tuple(zip(*rows, strict=True)) for rows in expected)


@pytest.mark.parametrize("count", [1, 3])
def test_the_fast_path_stores_what_the_full_one_does(client, monkeypatch, count):
    found, taken, add = [], [], transitions.Stride.add
    for name, path in ("fast", lambda *a: taken.append(add(*a)) or taken[-1]), ("full", None):
        monkeypatch.setattr(transitions.Stride, "add", path or (lambda *_: False))
        data = client.dataset(name, fields={"action": {"dtype": "int64", "classes": 3}})
        random, obs = np.random.default_rng(0), np.zeros((count, 2), np.float32)
        with data.writer() as writer:
            for tick in range(150):
                jumps, *ends = random.random((3, count)) < 0.03
                obs[jumps] += 0.5
                given = [obs, random.integers(3, size=count), obs[:, 0], after := obs + 1, *ends]
                if tick % 20 == 7:
                    with pytest.raises(SchemaError, match="action"):
                        writer.add_transitions(obs, given[1] + 3, *given[2:])
                writer.add_transitions(*given)
                obs[:], after[:] = after, -1
                if tick % 31 == 9:
                    writer.end_episode(0)
        found.append(stored(data, "obs", "action", "reward", "is_terminal", "is_last"))
    assert found[0] == found[1]
    assert sum(taken) > 60


def test_a_nan_or_a_wider_float_is_the_same_observation_and_a_row_between_is_not(data):
    obs = np.array([np.nan, 0.1])
    with data.writer() as writer:
        step(writer, 0, next_obs=obs.astype(np.float32))
        step(writer, 1, obs=obs)
        for tick in (7.0, 8.0):
            writer.add(
                {"obs": np.float32(tick), "action": 0.0, "reward": 0.0, "is_terminal": False}
            )
        step(writer, 2)
    assert sorted(e.rows for e in data.episodes()) == [2, 4, 5]


def test_a_refused_call_takes_nothing(data):
    with data.writer() as writer:
        step(writer, 0)
        for changes, message in [
            ({"terminated": [0, 2]}, "true or false"),
            ({"truncated": [False]}, "each of the 2"),
            ({"obs": np.zeros(3)}, "obs has 3 entries"),
            ({"obs": {"a": NO}}, "next_obs has"),
            ({"action": np.zeros((2, 5))}, "action"),
            ({"extras": {"reward": NO}}, "set twice"),
            ({"extras": {"is_last": NO}}, "set twice"),
            ({"priority": [1.0, np.nan]}, "finite"),
            ({"envs": [0, 0]}, "different keys"),
        ]:
            with pytest.raises(InvalidInput, match=message):
                step(writer, 1, lambda value: value, **changes)
        step(writer, 1)
    assert stored(data, "obs") == [((0, 1, 2),), ((100, 101, 102),)]
    with data.writer(aligned="from") as writer, pytest.raises(InvalidInput, match="aligned"):
        step(writer, 0)


def test_a_first_priority_is_that_of_the_row_acted_on(data):
    with data.writer() as writer:
        for tick in range(4):
            step(writer, tick, priority=[tick + 0.5, tick + 10.0], truncated=[tick == 1, False])
            if tick == 2:
                writer.flush()
    found = [(obs[:-1], given[:-1]) for obs, given in stored(data, "obs", "sample/priority")]
    assert found == [
        ((0, 1), (0.5, 1.5)),
        ((2, 3), (2.5, 3.5)),
        ((100, 101, 102, 103), (10, 11, 12, 13)),
    ]
    assert "sample/step_priority" not in data.info().fields


def test_only_the_first_step_waits_for_a_device(data, monkeypatch):
    done = threading.Event()
    monkeypatch.setattr(transitions, "_is_remote", torch.is_tensor)
    monkeypatch.setattr(transitions, "_events", lambda _: [SimpleNamespace(synchronize=done.wait)])
    writer, reused = data.writer(), torch.zeros(2)
    with pytest.raises(SchemaError, match="each of the 2"):
        step(writer, 0, torch.as_tensor, truncated=[False])
    for tick in range(4):
        ends = [0, 2 * (tick == 2)]
        step(writer, tick, torch.as_tensor, action=reused.fill_(tick), terminated=ends)
    done.set()
    with pytest.raises(SchemaError, match="earlier transitions were not taken"):
        writer.close()
    assert stored(data, "obs", "action")[:2] == [((0, 1, 2), (0, 0, 1)), ((3, 4), (0, 3))]


def test_dicts_come_back_as_dicts(data):
    def seen(step):
        return {"arm": {"angle": [step + 0.5], "speed": [step * 2.0]}}

    with data.writer() as writer:
        for step in range(3):
            action, extras = {"x": [step], "y": [-step]}, {"goal": [step + 7], "info": {"k": [1]}}
            writer.add_transitions(
                seen(step), action, [1.0], seen(step + 1), [False], [False], extras=extras
            )
    with stream_transitions(data, 32, obs="arm", fields=["goal", "info"]) as stream:
        batch = next(stream)
    steps = batch["action"]["action/x"]
    assert set(steps) == {0, 1, 2} and (batch["action"]["action/y"] == -steps).all()
    assert (batch["obs"]["arm/angle"] == steps + 0.5).all()
    assert (batch["next_obs"]["arm/speed"] == 2 * steps + 2).all()
    assert (batch["goal"] == steps + 7).all() and batch["info/k"].all()
    with pytest.raises(InvalidInput, match="a key 'goal' of their own"):
        stream_transitions(data, 32, obs="arm", goal="arm", fields=["goal"])
