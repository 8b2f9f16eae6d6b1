import collections
import json
import pickle

import numpy as np
import pytest

from replaysvc_client import (
    Conflict,
    InvalidInput,
    Mixture,
    NotFound,
    SampleTimeout,
    SchemaError,
    connect,
)
from replaysvc_client._dataset import Dataset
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
from support.laws import first_picks, follows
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


def test_first_picks_follow_the_law_of_one_server(unequal):
    fields = ["episode", "row"]
    law = {(episode, row): chance for episode, row, chance in first_picks(LENGTHS)}
    with unequal.stream(16, 5, seed=0, fields=fields) as stream:
        batches = [next(stream) for _ in range(2500)]
    counts = collections.Counter(cell for batch in batches for cell in first_cells(batch))
    assert follows(counts, law)
    sizes = np.array([sum(n for n in own if n > 1) for own in LAYOUT])
    assert not follows(
        counts, {c: p * sum(sizes) / 3 / sizes[SHARD_OF[c[0]]] for c, p in law.items()}
    )
    shards = SHARD_OF[np.concatenate([batch["episode"] for batch in batches])]
    assert (shards == shards[:, :1]).all()
    # Sequences choose by themselves, so the number from one shard in a batch is binomial.
    share = 60 / 83
    variance = (shards[:, 0] == 2).reshape(-1, 16).sum(axis=1).var()
    assert variance == pytest.approx(16 * share * (1 - share), rel=0.15)
    windows = [(e, row) for e, n in enumerate(LENGTHS) for row in range(n - 3)]
    batch = unequal.sample(30_000, 4, seed=1, mode="within", fields=fields)
    assert follows(
        collections.Counter(first_cells(batch)), dict.fromkeys(windows, 1 / len(windows))
    )


def test_a_batch_depends_on_its_seed_and_index_alone(unequal):
    copy = pickle.loads(pickle.dumps(unequal))
    with unequal.stream(8, 9, seed=5, ids=True, prefetch=16) as stream:
        for index in range(20):
            assert_batch(batch := next(stream))
            assert_same(batch, copy.sample(8, 9, seed=5, index=index, ids=True))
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
    assert client.datasets() == [info] and info.lost_shards == [] and "image" in info.fields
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


def test_episodes_are_spread_whole_under_a_divided_budget(client, parts):
    data = client.dataset("train", max_steps=301)
    with data.writer() as writer:
        for row in range(10):
            for env in range(30):
                writer.add(one_row(env, row), env=env)
        with pytest.raises(SchemaError, match="'obs'"):
            writer.add(one_row(0, 10) | {"obs": 0.0})
    assert [(p.info().episodes, p.info().max_steps) for p in parts] == [(10, 100)] * 2 + [(10, 101)]
    for summary in data.episodes():
        arrays = data.episode(summary.id)
        assert_episode(arrays, arrays["episode"][0], 10)
    for number in np.arange(60).repeat(2):
        data.add_episode(rows(number, 10), id=f"whole-{number}")
    info = data.info()
    assert (info.steps, info.max_steps, info.total_episodes) == (297, 301, 90)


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
        snapshot.sample(1, 2)
    data.delete_snapshot("a")
    assert data.snapshots() == []


def test_what_shards_cannot_do_is_refused(client, urls):
    with pytest.raises(InvalidInput, match="keep no chains") as refused:
        client.dataset("train").sample(1, 2, mode="chain", timeout=0)
    assert refused.value.details["shards"] == 3
    with pytest.raises(InvalidInput, match="must be 3 or more"):
        client.dataset("train", max_steps=2)
    with pytest.raises(InvalidInput, match="listed twice"):
        connect([urls[0], urls[0] + "/"])
    assert client.datasets() == []


def test_fields_that_only_some_shards_have_seen_read_as_zeros(data, parts, urls, tmp_path):
    logs = {"log_won": np.ones(4, np.float32), "log_view": np.ones((4, 300), np.float32)}
    parts[0].add_episode(rows(0, 4) | logs, id="0")
    parts[1].add_episode(rows(1, 4), id="1")
    parts[2].add_episode({"episode": [2], "row": np.zeros(1, np.int32), "obs": [0]}, id="2")
    batch = data.sample(64, 4, fields=["episode", *logs])
    assert np.array_equal(batch["log_won"], batch["episode"] == 0)
    assert np.array_equal(batch["log_view"][..., 7], batch["episode"] == 0)
    assert data.episode("1", fields=["log_won"])["log_won"].tolist() == [0] * 4
    assert (
        len({str({k: v.shape[1:] for k, v in sorted(data.episode(e).items())}) for e in "01"}) == 1
    )
    assert [batch["image"].shape[:2] for batch in data.one_pass(1, 4)] == [(1, 4)] * 3
    with pytest.raises(SchemaError, match="no field 'log_lost'"):
        data.sample(4, 4, fields=["log_lost"])
    exported = run_cli("export", tmp_path / "out", "--store", ",".join(urls), "--dataset", "train")
    assert exported.returncode == 0, exported.stderr


def test_empty_shards_take_the_settled_schema_and_disagreement_is_refused(client, data, parts):
    def delete():
        client.delete_dataset("train")
        return [Dataset(part._session, part._session.channel("train")) for part in parts]

    parts[0].add_episode({"obs": np.zeros((3, 2), np.float32)})
    for number in range(20):
        with pytest.raises(SchemaError, match="wrong shape"):
            data.add_episode({"obs": np.zeros((3, 5))}, id=str(number))
    parts = delete()
    parts[0].add_episode({"obs": np.zeros((3, 2), np.float32)})
    with client.dataset("train").writer() as writer:
        for env in list(range(3)) * 2:
            writer.add({"obs": np.zeros(2, np.float64)}, env=env)
    assert [part.info().fields["obs"].dtype for part in parts] == [np.float32] * 3
    parts, data = delete(), client.dataset("train")
    for size, part in enumerate(parts, 1):
        part.add_episode({"obs": np.zeros((3, size))})
    for read in (lambda: data.sample(1, 2), lambda: next(data.one_pass(1, 2))):
        with pytest.raises(SchemaError, match=r"'obs' is float64 \[1\] on shard .* but float64"):
            read()


def test_a_refused_budget_changes_no_shard(client, unequal, parts):
    with pytest.raises(Conflict, match=r"max_steps=90 leaves 30 for shard .* which holds 57"):
        client.dataset("train", max_steps=90)
    assert [part.info().max_steps for part in parts] == [0] * 3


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


def test_cells_are_read_as_from_one_store_and_chains_are_refused(client):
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
    with pytest.raises(InvalidInput, match="shards"):
        data.sample(1, 2, mode="chain")
    with pytest.raises(InvalidInput, match="shards"):
        data.add_episode(rows(9, 2), follows=next(iter(data.episodes())).id)
