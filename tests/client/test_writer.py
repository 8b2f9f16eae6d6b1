"""The background writer."""

import contextlib
import gc
import threading
import time

import gymnasium
import numpy as np
import pytest
import torch

import replaysvc
from replaysvc_client import InvalidInput, ReplayError, SchemaError
from replaysvc_core.errors import NotFound
from support.cells import assert_episode, assert_same, one_row, values
from support.server import wait_until


def column(data, name):
    return [data.episode(summary.id)[name].tolist() for summary in data.episodes()]


def test_flags_and_end_episode_divide_episodes(data):
    with data.writer() as writer:
        for x, flags in enumerate(["", "", "F", "L", "", "FL", "F", ""]):
            writer.add({"x": x, "is_first": "F" in flags, "is_last": "L" in flags})
        writer.end_episode()
        writer.end_episode()
        writer.add({"x": 8, "is_last": False})
        writer.flush()
        assert [summary.running for summary in data.episodes()] == [False] * 5 + [True]
    assert column(data, "x") == [[0, 1], [2, 3], [4], [5], [6, 7], [8]]
    assert data.info().running_episodes == 0


def test_rows_are_sent_without_a_flush(data):
    with data.writer() as writer:
        writer.add(one_row(1, 0))
        writer.add(one_row(1, 1))
        assert data.sample(1, 2, timeout=20)["row"].tolist() == [[0, 1]]


def test_rows_wait_for_their_writers_max_delay(data):
    with data.writer(max_delay=60) as slow, data.writer() as usual:
        slow.add({"obs": 0.0})
        usual.add({"obs": 1.0})
        usual.flush()
        for rows in (2, 3):
            usual.add({"obs": 1.0})
            wait_until(lambda rows=rows: sum(e.rows for e in data.episodes()) >= rows)
        assert [e.rows for e in data.episodes()] == [3]
        slow.flush()
        assert sorted(e.rows for e in data.episodes()) == [1, 3]
    with pytest.raises(InvalidInput, match="max_delay must be a number from 0 to 60"):
        data.writer(max_delay=-1)


def test_a_reused_buffer_is_copied(data):
    image, tensor, plain = np.zeros((40, 40), np.uint8), torch.zeros(2), [0]
    with data.writer() as writer:
        for row in range(3):
            image[...] = tensor[...] = plain[0] = row
            writer.add({"image": image, "nested": {"tensor": tensor}, "plain": plain})
    episode = data.episode(next(data.episodes()).id)
    for name in ("image", "nested/tensor", "plain"):
        assert episode[name].reshape(3, -1).max(1).tolist() == [0, 1, 2]


def test_a_time_limit_keeps_the_final_observation_and_is_not_terminal(data):
    env = gymnasium.make("CartPole-v1", max_episode_steps=5)
    finals = []
    with data.writer() as writer:
        for seed in range(2):
            obs, _ = env.reset(seed=seed)
            writer.add({"obs": obs, "is_first": True})
            for step in range(5):
                obs, reward, terminated, truncated, _ = env.step(step % 2)
                flags = {"is_terminal": terminated, "is_last": terminated or truncated}
                writer.add({"obs": obs, "action": step % 2, "reward": reward, **flags})
            finals.append(obs.tolist())
    assert [observations[-1] for observations in column(data, "obs")] == finals
    assert column(data, "is_terminal") == [[False] * 6] * 2
    assert column(data, "action") == [[0, 0, 1, 0, 1, 0]] * 2


def test_add_batch_with_keys_and_a_mask(data):
    with data.writer() as writer:
        for row in range(4):
            columns = values(np.arange(3), row)
            writer.add_batch(columns, envs=torch.tensor([7, 8, 9]), mask=[True, row < 2, True])
        with pytest.raises(SchemaError, match="'row' needs one entry"):
            writer.add_batch(columns | {"row": [1, 2]})
        with pytest.raises(InvalidInput, match="different keys"):
            writer.add_batch(columns, envs=["a", "a", "b"])
        with pytest.raises(SchemaError, match="'row' is int32"):
            writer.add_batch(columns | {"row": [4, 2, 2**40]}, envs=[7, 8, 9])
    for number, (summary, stop) in enumerate(zip(data.episodes(), (4, 2, 4), strict=True)):
        assert_episode(data.episode(summary.id), number, stop)


def test_action_from_moves_each_action_to_the_next_row(data):
    action = np.zeros(2, np.float32)
    with data.writer(aligned="action") as writer:
        for last in ({"action": action}, {}):
            for row in range(3):
                action[...] = row + 1
                writer.add({"obs": row, "reward": row * 10, "action": action, "is_last": False})
            writer.add({"obs": 3, "reward": 30, "is_last": True} | last)
        with pytest.raises(SchemaError, match="found no action"):
            writer.add({"obs": 0, "reward": 0})
    assert column(data, "action") == [[[0, 0], [1, 1], [2, 2], [3, 3]]] * 2
    assert column(data, "reward") == [[0, 10, 20, 30]] * 2


def test_a_bad_row_raises_from_add_and_costs_no_other(data):
    with data.writer() as writer:
        for row in range(4):
            writer.add(one_row(1, row))
            for change in ({"obs": np.zeros(4)}, {"obs": None}, {"is_last": "no"}):
                with pytest.raises(SchemaError, match=next(iter(change))):
                    writer.add(one_row(1, row + 1) | change)
    assert_episode(data.episode(next(data.episodes()).id), 1, 4)


@pytest.mark.parametrize("row", [{}, [1], {3: 1}, {"sample/x": 1}, {"x": object()}, {"x": 2**70}])
def test_what_is_no_row_is_refused(client, data, row):
    with data.writer() as writer, pytest.raises(SchemaError):
        writer.add(row)
    assert client.datasets() == []


@pytest.mark.parametrize(
    ("change", "stored"),
    [
        ({"obs": np.float32([[1, 2, 3]])}, None),
        ({"obs": np.int32([1, 2, 3])}, [1, 2, 3]),
        ({"obs": np.array([1, 2, 3], ">f4")}, [1, 2, 3]),
        ({"obs": np.float32([3, 0, 2, 0, 1])[::-2]}, [1, 2, 3]),
        ({"count": 2**63}, None),
        ({"count": 0.5}, None),
        ({"reward": 1e39}, None),
    ],
)
def test_a_row_that_differs_from_many_before_it_is_still_checked(data, change, stored):
    row = {"obs": np.zeros(3, np.float32), "count": 1, "reward": 0.5, "is_first": False}
    with data.writer() as writer:
        for _ in range(5):
            writer.add(row)
        with contextlib.nullcontext() if stored else pytest.raises(SchemaError):
            writer.add(row | change)
    assert column(data, "obs") == [[[0, 0, 0]] * 5 + ([stored] if stored else [])]


def test_a_row_that_only_the_store_can_refuse_splits_its_episode(client, data):
    with data.writer() as writer:
        writer.add({"x": 0})
        writer.add({"x": 1})
        writer.add({"x": 2, "log_" + "x" * 300: 1})
        writer.add({"x": 3})
        with pytest.raises(InvalidInput, match="a row was refused"):
            writer.flush()
        writer.add({"x": 4})
    assert column(data, "x") == [[0, 1], [3, 4]]
    assert [episode.follows for episode in data.episodes()] == [None, None]


def test_a_field_declared_while_writing_is_taken(client, data):
    with data.writer() as writer:
        writer.add({"x": 0})
        writer.add({"x": 1})
        writer.flush()
        client.dataset("train", fields={"value": {"dtype": "float32", "optional": True}})
        writer.add({"x": 2, "value": 0.5})
    assert column(data, "value") == [[0, 0, 0.5]]


def test_threads_can_share_a_writer(data):
    def write(env):
        for row in range(300):
            writer.add(one_row(env, row), env)

    with data.writer() as writer:
        threads = [threading.Thread(target=write, args=(env,)) for env in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    for summary in data.episodes():
        arrays = data.episode(summary.id)
        assert_episode(arrays, arrays["episode"][0], 300)
    assert data.info().episodes == 4


def test_a_live_writer_keeps_a_quiet_episode_open(client):
    data = client.dataset("train", idle_timeout=3)
    with data.writer() as writer:
        writer.add({"x": 0})
        time.sleep(4.5)
        writer.add({"x": 1})
    assert column(data, "x") == [[0, 1]]


def test_a_writer_whose_episode_timed_out_goes_on_in_a_new_one(client, data):
    with data.writer() as writer:
        for x in range(2):
            writer.add({"obs": x + 1, "action": x, "reward": x, "is_terminal": False})
        writer.flush()
        # The writer's next heartbeat is seconds away.
        client.dataset("train", idle_timeout=0.01)
        wait_until(lambda: not data.info().running_episodes)
        client.dataset("train", idle_timeout=600)
        writer.add({"obs": 3, "action": 2, "reward": 2, "is_terminal": False})
    assert column(data, "obs") == [[1, 2], [2, 3]]
    assert column(data, "action") == column(data, "reward") == [[0, 1], [0, 2]]
    assert column(data, "is_terminal") == [[False, False]] * 2


def test_a_writer_reports_that_its_dataset_was_deleted(client, data):
    writer = data.writer()
    writer.add({"x": 0})
    writer.flush()
    client.delete_dataset("train")
    writer.add({"x": 1})
    with pytest.raises(NotFound, match=r"has been deleted.*with 1 rows not stored"):
        writer.close()
    assert client.datasets() == []


def test_an_actor_that_starts_anew_never_continues_the_old_episode(data):
    first = data.writer()
    first.add(one_row(1, 0))
    first.add(one_row(1, 1))
    del first
    gc.collect()
    data.sample(1, 1, timeout=20)
    with data.writer() as second:
        second.add(one_row(2, 0))
    assert column(data, "episode") == [[1, 1], [2]]


def test_closing_the_client_flushes_its_writers(store):
    writer = store.client.dataset("train").writer()
    writer.add({"x": 1})
    assert column(store.restart().dataset("train"), "x") == [[1]]
    with pytest.raises(ReplayError, match="closed"):
        writer.add({"x": 2})


@pytest.mark.parametrize("aligned", ["to", "from", "action"])
@pytest.mark.parametrize("seed", range(3))
def test_batches_store_what_their_rows_would(tmp_path, aligned, seed):
    random, stored = np.random.default_rng(seed), []
    calls = []
    for _ in range(60):
        envs = random.choice(6, random.integers(1, 7), replace=False)
        count = len(envs)
        columns = {
            "obs": {"x": random.random((count, 3), np.float32)},
            "action": random.integers(9, size=count),
            "reward": random.integers(9, size=count).astype(float).tolist(),
            "is_first": random.random(count) < 0.1,
            "is_last": random.random(count) < 0.1,
        }
        calls.append(
            (columns, [f"env {env}" for env in envs], random.random(count) < 0.8, random.random())
        )
    with replaysvc.open(tmp_path) as client:
        for share in (0, 0.8):
            data = client.dataset(str(share))
            with data.writer(aligned=aligned) as writer:
                for columns, envs, mask, chance in calls:
                    if chance < share:
                        writer.add_batch(columns, envs, mask)
                    for at in np.flatnonzero(mask) if chance >= share else ():
                        row = {
                            name: column[at] for name, column in columns.items() if name != "obs"
                        }
                        writer.add(row | {"obs/x": columns["obs"]["x"][at]}, envs[at])
                    if round(100 * chance) % 7 == 0:
                        writer.end_episode(envs[0])
                        writer.flush()
            stored.append([(e.score, data.episode(e.id)) for e in data.episodes()])
    assert len(stored[0]) > 20
    for (score, arrays), (same_score, same) in zip(*stored, strict=True):
        assert score == same_score
        assert_same(arrays, same)


def test_a_key_for_each_episode_costs_no_memory(data):
    with data.writer() as writer:
        writer.add({"reward": 1.0, "is_last": False}, "kept")
        for start in range(0, 24_000, 500):
            for last in (False, True):
                columns = {"reward": np.ones(500), "is_last": np.full(500, last)}
                writer.add_batch(columns, range(start, start + 500))
        writer.add({"reward": 5.0, "is_last": False}, "kept")
        assert len(writer._envs.lanes) < 11_000
    assert (data.info().episodes, next(data.episodes()).score) == (24_001, 6)
