"""The buffers for r2dreamer, DreamerV3 and TD-MPC2, called as those trainers call theirs.

Every value is a function of an environment and its tick, the number of rows that it has added.
benchmarks/trainers runs the trainers themselves.
"""

import collections
import concurrent.futures
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from tensordict import TensorDict

from replaysvc_client import (
    Conflict,
    InvalidInput,
    SchemaError,
    Writer,
    dreamerv3,
    r2dreamer,
    tdmpc2,
)
from replaysvc_client._adapters import cache_fields
from replaysvc_client._latents import LocalLatents
from support.cells import assert_same
from support.laws import follows


def step(env, tick):
    """Episodes have `env + 3` rows. The action is the one chosen at the row."""
    env, tick = np.broadcast_arrays(env, tick)
    first, last, code = tick % (env + 3) == 0, (tick + 1) % (env + 3) == 0, 1000 * env + tick
    return {
        "where": np.stack([env, tick], -1).astype(np.float32),
        "image": (code[..., None, None, None] % 251 + np.zeros((20, 20, 3))).astype(np.uint8),
        "action": ((code + 1) * ~last)[..., None].astype(np.float32),
        "reward": (code * ~first).astype(np.float32),
        "is_first": first,
        "is_last": last,
        "is_terminal": last & (env == 0),
    }


def latent(where, version=0):
    return np.asarray(where, np.float32).repeat(3, -1) + np.float32(version)


def places(batch):
    env, tick = np.moveaxis(np.asarray(batch["where"]).astype(int), -1, 0)
    assert (env == env[:, :1]).all()
    assert (np.diff(tick) == 1).all()
    return env, tick


def count_starts(env, tick):
    return collections.Counter(zip(env[:, 0].tolist(), tick[:, 0].tolist(), strict=True))


def as_r2dreamer(rows):
    axes = np.ndim(rows["reward"])
    return {name: array[..., None] if array.ndim == axes else array for name, array in rows.items()}


def r2dreamer_buffer(url, ticks, **options):
    config = SimpleNamespace(batch_size=2000, batch_length=5, max_size=5e5, device="cpu")
    buffer = r2dreamer.Buffer(config, url, "run", **options)
    for tick in ticks:
        rows = as_r2dreamer(step(np.arange(3), tick))
        rows |= {"deter": latent(rows["where"]), "stoch": latent(rows["where"]).reshape(3, 2, 3)}
        rows |= {"episode": np.arange(3, dtype=np.int32), "log_tick": rows["where"][:, 1:]}
        buffer.add_transition(TensorDict(rows, 3))
    return buffer


def test_r2dreamer_gets_windows_of_one_environment_with_the_actions_that_led_there(server, client):
    buffer = r2dreamer_buffer(server.url, range(20))
    data, index, (stoch, deter) = buffer.sample()
    env, tick = places(data)
    law = {(e, t): 1 / 45 for e in range(3) for t in range(1, 16)}
    assert follows(count_starts(env, tick), law)
    before = step(env, tick - 1)
    expected = as_r2dreamer(step(env, tick)) | {"action": before["action"]}
    expected["log_tick"] = expected["where"][..., 1:]
    assert_same({key: value.numpy() for key, value in data.items()}, expected)
    assert (data.batch_size, stoch.shape) == ((2000, 5), (2000, 2, 3))
    assert np.array_equal(deter, latent(before["where"][:, 0]))
    new = torch.as_tensor(latent(data["where"], 0.5)).half()
    buffer.update(index, new.reshape(2000, 5, 2, 3), new)
    assert buffer.count() == 60
    stored = client.dataset(f"run@{buffer.state_dict()['snapshot']}")
    buffer.close()
    for episode in stored.episodes():
        rows = stored.episode(episode.id)
        env, tick = rows["where"].astype(int).T
        assert np.array_equal(rows["action"], step(env, tick - 1)["action"])
        assert np.array_equal(rows["deter"], latent(rows["where"]) + 0.5 * (tick > 0)[:, None])
    assert stored.info().fields["deter"].durable is False


def test_r2dreamer_goes_on_from_an_earlier_run_only_if_told_to(server):
    r2dreamer_buffer(server.url, range(8)).close()
    buffer = r2dreamer_buffer(server.url, [])
    with pytest.raises(Conflict, match="24 rows of an earlier run"):
        buffer.count()
    buffer.close()
    buffer = r2dreamer_buffer(server.url, range(60, 68), resume=True)
    assert buffer.count() == 48
    assert set(places(buffer.sample()[0])[1][:, 0]) == {1, 2, 3, 61, 62, 63}
    buffer.close()


def as_dreamerv3(rows):
    action = rows.pop("action")
    rows |= {"act_cont": action, "act_disc": action[..., 0].astype(np.int32)}
    return rows | {"dyn/deter": latent(rows["where"])}


def add_steps(replay, ticks):
    for tick in ticks:
        for worker in np.arange(2):
            replay.add(as_dreamerv3(step(worker, tick)) | {"log/tick": tick}, worker)


def test_dreamerv3_gets_windows_of_one_worker_as_they_were_added(server, client, tmp_path):
    replay = dreamerv3.Replay(length=6, capacity=5e6, directory=tmp_path, store=server.url)
    add_steps(replay, range(20))
    assert len(replay) == 30
    batch = replay.sample(3000, "train")
    env, tick = places(batch)
    assert follows(count_starts(env, tick), {(e, t): 1 / 28 for e in (0, 1) for t in range(14)})
    stepid, expected = batch.pop("stepid"), as_dreamerv3(step(env, tick))
    expected["is_first"][:, 0] = True
    assert_same(batch, expected)
    assert (stepid.dtype, stepid.shape) == (np.uint8, (3000, 6, 20))
    replay.update({"stepid": stepid[:, 1:], "dyn/deter": latent(batch["where"][:, 1:], 0.5)})
    replay.save()
    batch = replay.sample(50, "report")
    written = 0.5 * (places(batch)[1] > 0)[..., None]
    assert np.array_equal(batch["dyn/deter"], latent(batch["where"]) + written)
    counts = {"items": 30, "streams": 2, "inserts": 30, "samples": 3000, "updates": 15_000}
    assert replay.stats() == counts | {"replay_ratio": 600}
    replay.close()
    stored = client.dataset(replay.name)
    rows = stored.episode(next(iter(stored.episodes())).id)
    assert (rows["act_disc"].tolist(), rows["act_cont"].ravel().tolist()) == ([0, 1, 2],) * 2


def test_dreamerv3_samples_from_threads_that_wait_and_gets_each_fresh_window(server):
    replay = dreamerv3.Replay(4, online=True, store=server.url, replay_context=1)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        report = pool.submit(replay.sample, 2, "report")
        add_steps(replay, range(21))
        assert report.result(60)["dyn/deter"].shape == (2, 4, 6)
    batch = replay.sample(10, "train")
    assert sorted(count_starts(*places(batch))) == [(e, t) for e in (0, 1) for t in range(0, 20, 4)]
    assert np.array_equal(batch["dyn/deter"][:, 0], latent(batch["where"][:, 0]))
    assert not batch["dyn/deter"][:, 1:].any()
    replay.close()


def test_dreamerv3_resumes_with_the_dataset_of_its_folder(server, client, tmp_path):
    def start(folder):
        return dreamerv3.Replay(length=4, directory=tmp_path / folder, store=server.url)

    first, evaluation = start("replay"), start("eval_replay")
    add_steps(first, range(8))
    state = first.save()
    for replay in (first, evaluation):
        replay.close()
    again = start("replay")
    again.load(state)
    assert (again.name, len(again)) == (first.name, 10)
    assert evaluation.name.endswith("-eval_replay")
    add_steps(again, range(60, 68))
    again.save()
    assert set(places(again.sample(500, "eval"))[1][:, 0]) == {0, 1, 2, 3, 60, 61, 62, 63}
    again.close()
    client.delete_dataset(first.name)
    with pytest.raises(Conflict, match="not in this store"):
        start("replay")


def test_dreamerv3_asks_for_what_it_cannot_know(server, monkeypatch):
    monkeypatch.delenv("REPLAYSVC_STORE", raising=False)
    with pytest.raises(InvalidInput, match="REPLAYSVC_STORE"):
        dreamerv3.Replay(4)
    monkeypatch.setenv("REPLAYSVC_STORE", server.url)
    replay = dreamerv3.Replay(4)
    with pytest.raises(SchemaError, match="pass actions="):
        replay.add({"move": 1, "is_first": True})
    replay.close()


def test_dreamerv3_loads_under_threads_that_sample_and_a_copied_folder_forks(server, tmp_path):
    first = dreamerv3.Replay(4, directory=tmp_path / "a/replay", store=server.url)
    add_steps(first, range(8))
    state = first.save()
    add_steps(first, range(8, 40))
    first.save()
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    copy = dreamerv3.Replay(4, directory=tmp_path / "b/replay", store=server.url)
    early, fresh = copy.sample(99), dreamerv3.Replay(4, store=server.url)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(fresh.sample, 99)
        for replay in (copy, fresh):
            replay.load(state)
        assert places(waiting.result(60))[1].max() == 6
    copy.update({"stepid": early["stepid"], "dyn/deter": early["dyn/deter"] + 1})
    copy.save()
    batch = copy.sample(99)
    assert np.array_equal(batch["dyn/deter"], latent(batch["where"]))
    assert (places(batch)[1].max(), places(first.sample(999))[1].max()) == (6, 38)
    for replay in (first, copy, fresh):
        replay.close()


def test_tdmpc2_loads_no_episode_twice_even_after_an_interruption(server, monkeypatch):
    cfg = SimpleNamespace(buffer_size=1e6, steps=500, batch_size=8, horizon=3)
    monkeypatch.setattr(tdmpc2, "_EPISODES_AT_ONCE", 2)
    episodes, add_batch, calls = (
        tdmpc2_episodes(range(5), 6, False),
        Writer.add_batch,
        iter(range(8)),
    )
    with monkeypatch.context() as patch, pytest.raises(StopIteration):
        patch.setattr(Writer, "add_batch", lambda *given: (next(calls), add_batch(*given)))
        (buffer := tdmpc2.Buffer(cfg, server.url, "run")).load(episodes)
    buffer.close()
    for resume in (True, False):
        (buffer := tdmpc2.Buffer(cfg, server.url, "run", resume=resume)).load(episodes)
        assert [e.rows for e in buffer._connection.data.episodes()] == [6] * 5
        buffer.close()


def tdmpc2_episodes(envs, count, nested):
    where = torch.as_tensor(step(np.array(envs)[:, None], np.arange(count))["where"])
    arrival = where.sum(-1).where(where[..., 1] > 0, torch.nan)
    obs = TensorDict({"where": where, "twice": 2 * where}, arrival.shape) if nested else where
    columns = {"obs": obs, "action": arrival[..., None], "reward": -arrival}
    return TensorDict(columns | {"terminated": arrival % 2}, arrival.shape)


@pytest.mark.parametrize("offline", [False, True])
def test_tdmpc2_gets_windows_inside_episodes_with_time_first(tmp_path, offline):
    cfg = SimpleNamespace(buffer_size=1e6, steps=500, batch_size=3000, horizon=3, multitask=offline)
    buffer = tdmpc2.Buffer(cfg, tmp_path, device="cpu")
    if offline:
        episodes = tdmpc2_episodes([0, 1, 2], 6, nested=False).exclude("terminated")
        assert buffer.load(episodes.set("task", episodes["obs"][..., 0].long())) == 3
    else:
        added = [buffer.add(tdmpc2_episodes([e], n, True)[0]) for e, n in enumerate([6, 6, 6, 3])]
        assert added == [1, 2, 3, 4]
    obs, action, reward, terminated, task = buffer.sample()
    where = obs if offline else obs["where"]
    env, tick = places({"where": where.transpose(0, 1)})
    assert follows(count_starts(env, tick), {(e, t): 1 / 9 for e in range(3) for t in range(3)})
    expected = where[1:].sum(-1, keepdim=True)
    torch.testing.assert_close([action, reward], [expected, -expected])
    torch.testing.assert_close(terminated, expected % 2 * (not offline))
    assert (task.tolist() == env[:, 0].tolist()) if offline else task is None
    assert where.is_contiguous()
    assert buffer.capacity == 500
    buffer.close()


def test_local_latents_keep_each_rows_newest_value_in_a_bounded_file(client):
    fields = cache_fields({"deter": [3], "stoch": []})
    data, random = client.dataset("train", fields=fields, max_steps=200), np.random.default_rng(0)
    latents, expected = LocalLatents(data, {n: data.info().fields[n] for n in fields}), {}
    latents._most_pages = 8
    for _ in range(12):
        data.add_episode(
            {"obs": np.zeros(100), "deter": np.full((100, 3), -1), "stoch": np.zeros(100)}
        )
        held = np.concatenate([episode.step_id + np.arange(100) for episode in data.episodes()])
        steps = held[random.integers(len(held) - 70, size=(2, 1)) + np.arange(70)]
        values = random.random(steps.shape, np.float32)
        latents.put(steps, {"deter": values[..., None].repeat(3, -1), "stoch": values})
        expected |= dict(zip(steps.flat, values.flat, strict=True))
        assert latents.get(held)["deter"][:, 2].tolist() == [expected.get(s, -1) for s in held]
    assert len(latents._pages) < len({step >> 6 for step in expected})
    assert not latents.get(np.array([min(expected) - 2**32 * (min(expected) >> 32)]))["deter"].any()
