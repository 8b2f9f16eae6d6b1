"""FIFO erasure."""

import numpy as np
import pytest

from replaysvc_client import Conflict, InvalidInput
from support.cells import assert_batch, assert_episode, held, one_row, rows, values
from support.server import wait_until


def add(data, *steps):
    for number, count in enumerate(steps):
        data.add_episode(rows(number, count + 1), id=str(number))


def disk_bytes(directory):
    while True:
        try:
            return sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())
        except FileNotFoundError:
            continue


def test_the_oldest_go_first_with_no_skipping(client):
    data = client.dataset("train", max_steps=100)
    add(data, 10, 100, 50)
    assert held(data) == {"2": (0, 51)}
    assert (data.info().total_steps, data.info().total_episodes) == (160, 3)


def test_one_episode_can_push_out_many(client):
    data = client.dataset("train", max_steps=100)
    add(data, *[10] * 10, 95)
    assert held(data) == {"10": (0, 96)}


def test_a_full_budget_erases_nothing(client):
    data = client.dataset("train", max_steps=100)
    add(data, 0, 40, 60)
    assert list(held(data)) == ["0", "1", "2"]


def test_an_uploaded_episode_over_the_budget_is_trimmed(client):
    data = client.dataset("train", max_steps=100)
    add(data, 250)
    assert held(data) == {"0": (150, 101)}
    assert_episode(data.episode("0"), 0, 251, 150)
    assert next(data.episodes()).score == rows(0, 251)["reward"].sum()
    batch = data.sample(64, 32, seed=0)
    assert_batch(batch)
    assert batch["row"].min() == 150
    with pytest.raises(InvalidInput, match="before 150 have been erased"):
        data.episode("0", start=149)
    data.add_episode(rows(1, 31), id="1")
    assert held(data) == {"0": (180, 71), "1": (0, 31)}
    data.add_episode(rows(2, 71), id="2")
    assert held(data) == {"1": (0, 31), "2": (0, 71)}


def test_a_never_ending_episode_keeps_its_newest_rows(client):
    data = client.dataset("train", max_steps=100)
    with data.writer() as writer:
        for row in range(251):
            writer.add(one_row(0, row))
            if row % 40 == 0:
                writer.flush()
                assert data.info().steps == min(row, 100)
        writer.flush()
        (summary,) = data.episodes()
        assert (summary.running, summary.first_row, summary.steps) == (True, 150, 100)
        assert_batch(data.sample(16, 16))


def test_endings_keep_their_share_when_running_episodes_fill_the_budget(client):
    envs, length, budget = 256, 100, 256 * 40
    data = client.dataset("train", max_steps=budget)
    shares = []
    with data.writer() as writer:
        for step in range(300):
            columns = values(np.arange(envs), step % length, image=None)
            writer.add_batch(columns | {"is_last": np.full(envs, step % length == length - 1)})
            if step % 5 == 2:
                writer.flush()
            if step >= 100 and step % 5 == 2:
                summaries = list(data.episodes())
                assert budget - envs <= sum(summary.steps for summary in summaries) <= budget
                shares.append(sum(not summary.running for summary in summaries) / data.info().rows)
    assert np.mean(shares) == pytest.approx(1 / length, rel=0.1)


def test_lowering_the_budget_needs_shrink(client, data):
    add(data, 50, 50)
    client.dataset("train", max_steps=100)
    for budget in ({"max_steps": 99}, {"max_bytes": 10}):
        with pytest.raises(Conflict, match="shrink=True"):
            client.dataset("train", **budget)
    assert (data.info().steps, data.info().max_steps) == (100, 100)
    client.dataset("train", max_steps=99, shrink=True)
    assert list(held(data)) == ["1"]
    client.dataset("train", max_steps=0)
    data.add_episode(rows(9, 500))
    assert data.info().steps == 549


def test_a_byte_budget_bounds_the_disk(store):
    budget = 3_000_000
    data = store.client.dataset("train", max_bytes=budget)
    random = np.random.default_rng(0)
    for number in range(150):
        data.add_episode({"noise": random.integers(0, 256, (50, 2000), np.uint8)}, id=str(number))
        assert data.info().stored_bytes <= budget
    data = store.restart().dataset("train")
    assert list(held(data)) == [str(number) for number in range(121, 150)]
    assert disk_bytes(store.directory) < 1.25 * budget


def test_deleting_frees_the_disk_while_the_store_runs(store):
    noise = np.random.default_rng(0).integers(0, 256, (500, 2000), np.uint8)
    for episode in "abcd":
        store.client.dataset("train").add_episode({"noise": noise}, id=episode)
    data = store.restart().dataset("train")
    assert disk_bytes(store.directory) > 4_000_000
    for episode in "abd":
        data.delete_episode(episode)
    wait_until(lambda: disk_bytes(store.directory) < 1_250_000)
    assert np.array_equal(data.episode("c")["noise"], noise)


def test_erasing_rows_takes_the_oldest_and_no_more_than_it_must(client):
    data = client.dataset("train", max_steps=10, erase="rows")
    for number, count in enumerate((6, 6, 3)):
        data.add_episode(rows(number, count), id=str(number))
    assert held(data) == {"0": (2, 4), "1": (0, 6), "2": (0, 3)}
    with data.writer() as writer:
        for row in range(30):
            writer.add(one_row(3, row))
            writer.flush()
            assert data.info().steps == 10
    assert list(held(data).values()) == [(19, 11)]
    assert client.dataset("train").info().erase == "rows"
    assert client.dataset("other", max_steps=5).info().erase == "episodes"
    with pytest.raises(InvalidInput, match="erase"):
        client.dataset("train", erase="steps")
