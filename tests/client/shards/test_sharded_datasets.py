import contextlib
import json
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from replaysvc_client import Conflict, Mixture, NotFound, SampleTimeout, SchemaError, connect
from replaysvc_client.transitions import stream_transitions
from replaysvc_core.info import EpisodeQuery
from replaysvc_core.requests import Append
from replaysvc_core.upload import Run, Runs, Upload, table_from_columns
from support.cells import (
    assert_batch,
    assert_episode,
    assert_offsets,
    assert_same,
    fill_with_latents,
    held,
    one_row,
    rows,
)
from support.server import run_cli, wait_until

# 1 : 3 : 10 in rows.
LAYOUT = [[2, 4], [1, 3, 14], [2, 8, 50]]
LENGTHS = [length for own in LAYOUT for length in own]
SHARD_OF = np.repeat(range(3), [len(own) for own in LAYOUT])


@pytest.fixture
def unequal(data, parts):
    for number, length in enumerate(LENGTHS):
        parts[SHARD_OF[number]].add_episode(rows(number, length), id=str(number))
    return data


def first_cells(batch):
    return list(zip(batch["episode"][:, 0].tolist(), batch["row"][:, 0].tolist(), strict=True))


@pytest.mark.parametrize("select", ["uniform", "recent", "priority"])
def test_a_batch_depends_on_its_seed_and_index_alone(unequal, select):
    """One mirror has followed much growth and erasure, and the other has just been loaded."""
    options = {"seed": 5, "ids": True, "select": select}
    with unequal.writer() as writer:
        for turn in range(3):
            unequal.sample(1, 1, **options)
            for row in range(2):
                for env in range(100):
                    writer.add(one_row(100 * turn + env + 10, row) | {"is_first": not row}, env)
            writer.flush()
    for episode in list(unequal.episodes())[10:200:9]:
        unequal.delete_episode(episode.id)
    copy = pickle.loads(pickle.dumps(unequal))
    with unequal.stream(8, 9, prefetch=2, **options) as stream:
        for index in range(20):
            assert_batch(batch := next(stream))
            assert_same(batch, copy.sample(8, 9, index=index, **options))
    copy._session.close()


def test_a_stream_follows_the_weights_as_they_change(data, parts):
    with pytest.raises(SampleTimeout, match="there is no dataset 'train'"):
        data.sample(1, 2, timeout=0)
    parts[0].add_episode(rows(0, 10), id="0")
    with data.stream(64, 2, min_steps=15, timeout=0.1, prefetch=0) as stream:
        with pytest.raises(SampleTimeout, match="has 9 steps, and min_steps is 15"):
            next(stream)
        parts[2].add_episode(rows(1, 20), id="1")
        assert set(next(stream)["episode"].flat) == {0, 1}
        data.delete_episode("0")
        assert set(next(stream)["episode"].flat) == {1}
    with pytest.raises(SampleTimeout, match="the longest has 20"):
        data.sample(1, 30, mode="within", timeout=0)


def test_queries_are_merged(client, unequal, urls):
    info = unequal.info()
    assert (info.rows, info.episodes, info.steps) == (84, 8, 76)
    assert info.lost_shards == [] and "image" in info.fields
    # Sealing changes the stored bytes between two questions.
    assert wait_until(lambda: client.datasets() == [unequal.info()])
    assert list(held(unequal)) == list("01234567")
    paged = list(unequal._channel.episodes(EpisodeQuery(limit=1)))
    assert [episode.id for episode in paged] == list("01234567")
    assert list(unequal.episodes(since=paged[5].started)) == paged[5:]
    for number, length in enumerate(LENGTHS):
        assert_episode(unequal.episode(str(number)), number, length)
    everything = np.concatenate([rows(n, length)["obs"] for n, length in enumerate(LENGTHS)])
    for name in ("mean", "std", "min", "max"):
        expected = getattr(np, name)(everything.astype(float), axis=0)
        np.testing.assert_allclose(getattr(unequal.statistics()["obs"], name), expected)
    ids = [b["sample/step_id"][b["sample/mask"]] for b in unequal.one_pass(2, 4, ids=True)]
    assert len(set(np.concatenate(ids))) == 84
    assert unequal.get_weights() is None and unequal.put_weights({"w": [1.0]}) == 1
    for call in (lambda: unequal.episode("9"), client.dataset("typo").info):
        with pytest.raises(NotFound):
            call()
    listed = run_cli("ls", "--store", ", ".join(urls), "--json")
    assert '"steps": 76' in json.dumps(json.loads(listed.stdout))


def test_episodes_are_spread_whole_under_one_budget(client, parts):
    data = client.dataset("train", max_steps=301)
    with data.writer() as writer:
        for row in range(10):
            for env in range(30):
                writer.add(one_row(env, row), env=env)
        with pytest.raises(SchemaError, match="'obs'"):
            writer.add(one_row(0, 10) | {"obs": 0.0})
    assert [(p.info().episodes, p.info().max_steps) for p in parts] == [(10, 301)] * 3
    for summary in data.episodes():
        arrays = data.episode(summary.id)
        assert_episode(arrays, arrays["episode"][0], 10)
    for number in np.arange(60).repeat(2):
        data.add_episode(rows(number, 10), id=f"whole-{number}")
    info = data.info()
    assert (info.steps, info.max_steps, info.total_episodes) == (297, 301, 90)
    assert [episode.id for episode in data.episodes()] == [f"whole-{n}" for n in range(27, 60)]


def test_an_upload_of_many_episodes_is_dealt_out(data, parts):
    episodes = [rows(number, 2 + number) for number in range(20)]
    table = table_from_columns({n: np.concatenate([e[n] for e in episodes]) for n in episodes[0]})
    upload = Upload([table], Runs.of([Run(str(n), 0, 0, 2 + n, True) for n in range(20)]))
    assert [data._channel.send(Append(upload)).stored for _ in range(2)] == [table.rows, 0]
    assert all(part.info().episodes for part in parts)
    for number in range(20):
        assert_episode(data.episode(str(number)), number, 2 + number)


def test_updates_find_their_shards(client, unequal):
    client.dataset("train", fields={"copy": {"dtype": "int64", "mutable": True}})
    batch = unequal.sample(500, 3, seed=0, ids=True, context=1)
    priority = (batch["row"] == 1) * 1.0
    fields = {"copy": 100 * batch["episode"] + batch["row"]}
    unequal.update(batch["sample/step_id"], priority=priority, fields=fields)
    unequal.flush()
    batch = unequal.sample(500, 2, seed=1, select="priority", mode="within", ids=True)
    assert set(first_cells(batch)) == {(e, 1) for e, n in enumerate(LENGTHS) if n > 2}
    assert np.array_equal(batch["copy"], 100 * batch["episode"] + batch["row"])
    ids = unequal.episode("7", fields=["sample/step_id"])["sample/step_id"]
    assert set(batch["sample/step_id"][batch["episode"] == 7]) == set(ids[1:3])


def test_online_windows_and_mixtures(client, unequal):
    demos = client.dataset("demos")
    demos.add_episode(rows(50, 9))
    with Mixture({demos: 1, unequal: 3}).stream(8, 4, online=True, prefetch=0) as stream:
        for number in range(10, 16):
            unequal.add_episode(rows(number, 8))
        batches = [next(stream) for _ in range(60)]
    batch = {name: np.concatenate([b[name] for b in batches]) for name in batches[0]}
    assert_batch(batch)
    assert np.array_equal(batch["episode"][:, 0] == 50, batch["sample/source"] == 0)
    fresh = np.array(first_cells(batch))[batch["sample/online"]].tolist()
    assert sorted(fresh) == [[number, row] for number in range(10, 16) for row in (0, 4)]


def test_snapshots_are_made_on_every_shard_or_none(client, data, parts):
    for number in (0, 2):
        parts[number].add_episode(rows(number, 10))
    snapshot, past = data.snapshot("a"), data.sample(8, 4, seed=0, ids=True)
    data.add_episode(rows(5, 10))
    assert_same(snapshot.fork("resumed").sample(8, 4, seed=0, ids=True), past)
    parts[1].snapshot("b")
    with pytest.raises(Conflict, match="has a snapshot 'b' already"):
        data.snapshot("b")
    assert [(about.name, about.steps) for about in data.snapshots()] == [("a", 18)]
    assert [len(part.snapshots()) for part in parts] == [1, 2, 1]
    broken = client.dataset("train@b")
    for call in (broken.info, lambda: broken.fork("other")):
        with pytest.raises(Conflict, match="is not whole"):
            call()
    parts[2].delete_snapshot("a")
    with pytest.raises(Conflict, match="is not whole"):
        client.dataset("train@a").sample(1, 2)
    data.delete_snapshot("a")
    assert data.snapshots() == []


def test_a_refused_change_reaches_no_shard(client, unequal, parts):
    with pytest.raises(Conflict, match="max_steps=75 is below the current size of 76"):
        client.dataset("train", max_steps=75)
    with pytest.raises(Conflict, match="cannot become"):
        client.dataset("train", fields={"obs": {"dtype": "int8"}}, idle_timeout=3)
    assert {(part.info().max_steps, part.info().idle_timeout) for part in parts} == {(0, 600)}


def test_writers_that_race_settle_one_schema(urls):
    def write(number):
        with (
            connect(urls[number % 3 :] + urls[: number % 3]) as own,
            contextlib.suppress(SchemaError),
        ):
            ready.wait()
            return own.dataset("train").add_episode({"obs": np.zeros((3, 1 + number % 2))})

    ready = threading.Barrier(6)
    with ThreadPoolExecutor(6) as pool, connect(urls) as client:
        stored = [bool(id) for id in pool.map(write, range(6))]
        size = client.dataset("train").sample(9, 2)["obs"].shape[2]
        assert stored == [1 + number % 2 == size for number in range(6)]
        assert client.dataset("train").info().episodes == 3


def test_posts_to_one_shard_keep_the_schema_and_the_budget_of_all(client, shards, parts):
    data, path = client.dataset("train", max_steps=100), "/v1/datasets/train"
    for number in range(6):
        body = {"rows": [{"obs": float(number)}] * 31}
        assert (
            shards[number % 3]
            .request("POST", f"{path}/episodes/{number}/rows?end=true", body)
            .status
            == 200
        )
    assert [episode.id for episode in data.episodes()] == list("345")
    assert shards[1].request("PUT", path, {"max_steps": 60, "shrink": True}).status == 200
    assert [episode.id for episode in data.episodes()] == list("45")
    assert {(p.info().max_steps, p.info().fields["obs"].dtype.name) for p in parts} == {
        (60, "float32")
    }


@pytest.mark.parametrize("budget", ["max_steps", "max_bytes"])
def test_running_episodes_are_trimmed_oldest_first(client, budget):
    data, limit = (
        client.dataset("train", erase="rows"),
        {"max_steps": 400, "max_bytes": 9000}[budget],
    )
    client.dataset("train", **{budget: limit})
    sizes = []
    with data.writer() as writer:
        for turn in range(20):
            for env in [0] * 30 + [1] * 10 + [2]:
                writer.add({"turn": turn, "obs": np.zeros(3)}, env)
            writer.flush()
            info = data.info()
            sizes.append(info.steps if budget == "max_steps" else info.stored_bytes)
        # Rows that reach one shard while another's writer balances count at the next write.
        assert 0.8 * limit < max(sizes) <= 1.01 * limit + sizes[0]
        oldest = [data.episode(episode.id)["turn"][0] for episode in data.episodes()]
        assert 0 < min(oldest) >= max(oldest) - 3


def test_a_pass_leaves_out_later_episodes(unequal, parts):
    seen = 0
    for batch in unequal.one_pass(1, 64):
        seen += batch["sample/mask"].sum()
        parts[2].add_episode(rows(20, 2))
    assert seen == 84


def test_a_writer_raises_what_a_shard_refuses(unequal):
    writer = unequal.snapshot("a").writer()
    with pytest.raises(Conflict, match="is a snapshot"):
        wait_until(lambda: writer.add(one_row(0, 0)))
    with pytest.raises(Conflict):
        writer.close()


def test_cells_are_read_as_from_one_store(client):
    data = fill_with_latents(client)
    assert_offsets(data, mode="pad", fill="edge")
    batch = data.sample(100, 6, mode="pad", ids=True)
    assert_same(data.read(batch["sample/step_id"][:, 0], 6, ids=True), batch)
    firsts = data.read([-1, *(episode.step_id for episode in data.episodes())])
    assert sorted(firsts["episode"][firsts["sample/mask"]]) == list(range(7))
    goals = next(
        stream_transitions(data, 300, obs="episode", action="row", goal=["episode", "row"])
    )
    assert np.array_equal(goals["goal"]["row"], data.read(goals["sample/goal_id"])["row"][:, 0])
    assert 0.5 < (goals["goal"]["episode"] == goals["obs"]).mean() < 1
