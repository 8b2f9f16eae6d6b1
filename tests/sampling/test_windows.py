"""The online queue, context, filters and the ordered pass."""

import collections
import hashlib
import json

import numpy as np
import pytest

from replaysvc_client import InvalidInput, NotFound, SampleTimeout
from replaysvc_client.torch import BatchStream
from support.cells import assert_batch, assert_cells, assert_same, one_row, rows
from support.laws import count_sequences, fill, follows, stitch_law

pytestmark = pytest.mark.laws


@pytest.fixture
def data(client, unused_name):
    return client.dataset(unused_name)


def fresh(batch):
    marked = np.asarray(batch["sample/online"])
    cells = (np.asarray(batch[name])[marked, 0].tolist() for name in ("episode", "row"))
    return list(zip(*cells, strict=True))


def drain(stream, batches=5):
    return [cell for _ in range(batches) for cell in fresh(next(stream))]


@pytest.mark.parametrize("mode, tails", [("stitch", True), ("pad", True), ("within", False)])
def test_each_fresh_window_is_served_once_in_order(data, mode, tails):
    data.add_episode(rows(0, 30))
    with data.writer() as writer:

        def write(episode, start, stop):
            for row in range(start, stop):
                writer.add(one_row(episode, row), env=episode)
            writer.flush()

        write(1, 0, 3)
        with data.stream(2, 4, online=True, mode=mode, prefetch=0) as stream:
            assert drain(stream, 1) == []
            write(1, 3, 13)
            data.add_episode(rows(2, 10))
            data.add_episode(rows(3, 1))
            assert drain(stream) == [(1, 3), (1, 7), (2, 0), (2, 4)] + [(2, 8)] * tails
            write(1, 13, 16)
            assert drain(stream) == [(1, 11)]
            writer.end_episode(env=1)
            writer.flush()
            assert drain(stream) == [(1, 15)] * tails


def test_the_rest_of_an_online_batch_is_the_selectors(data):
    data.add_episode(rows(0, 30))
    with data.stream(8, 4, online=True, seed=3, select="recent") as stream:
        data.add_episode(rows(1, 8))
        batch, plain = next(stream), data.sample(8, 4, seed=3, select="recent")
    assert_batch(batch)
    assert batch.pop("sample/online").tolist() == [True] * 2 + [False] * 6
    assert batch["sample/weight"][:2].tolist() == [1, 1]
    assert_same({k: v[2:] for k, v in batch.items()}, {k: v[2:] for k, v in plain.items()})


def test_the_queue_is_bounded_and_passes_over_what_is_erased_or_filtered(data):
    with data.stream(600, 2, online=True, prefetch=0, tags="keep") as stream:
        data.add_episode(rows(0, 3000, image=None), tags=["keep"])
        assert drain(stream, 3) == [(0, row) for row in range(3000 - 2048, 3000, 2)]
    with data.stream(1, 2, online=True, prefetch=0, tags="keep") as stream:
        for number, tags in ((1, ["keep"]), (2, None), (3, ["keep"])):
            data.add_episode(rows(number, 4, image=None), id=str(number), tags=tags)
        assert drain(stream, 1) == [(1, 0)]
        data.delete_episode("1")
        assert drain(stream) == [(3, 0), (3, 2)]


def test_an_online_state_counts_what_was_consumed_and_outlasts_a_restart(store):
    data = store.client.dataset("train")
    with BatchStream(data, 2, 4, online=True, prefetch=8) as stream:
        data.add_episode(rows(0, 40))
        seen = drain(iter(stream), 2)
        state = json.loads(json.dumps(stream.state_dict()))
    with BatchStream(store.restart().dataset("train"), 2, 4, online=True) as stream:
        stream.load_state_dict(state)
        assert seen + drain(iter(stream)) == [(0, row) for row in range(0, 40, 4)]


@pytest.mark.parametrize("mode", ["stitch", "within", "pad"])
@pytest.mark.one_store
def test_context_adds_the_rows_before_and_changes_no_pick(client, unused_name, mode):
    data = client.dataset(unused_name, max_steps=40)
    data.add_episode(rows(0, 41 + 9))
    for number, length in ((1, 3), (2, 9), (3, 6)):
        data.add_episode(rows(number, length))
    first = np.array([next(data.episodes()).first_row, 0, 0, 0])
    assert first[0] > 0
    plain = data.sample(300, 5, seed=0, mode=mode, ids=True)
    with data.stream(300, 5, seed=0, mode=mode, ids=True, context=3) as stream:
        batch = next(stream)
    ids = batch["sample/step_id"]
    for name in plain.keys() - {"is_first", "sample/lengths"}:
        assert np.array_equal(batch[name][:, 3:], plain[name]), name
    before = plain["row"][:, :1] + np.arange(-3, 0)
    exists = before >= first[plain["episode"][:, :1]]
    assert 0 < exists.mean() < 1
    assert np.array_equal(
        ids[:, :3], np.where(exists, plain["episode"][:, :1] * 2**32 + before, -1)
    )
    assert_cells(batch, ids >= 0)
    assert not any(batch[name][ids < 0].any() for name in rows(0, 1))
    assert np.array_equal(batch["is_first"], (ids >= 0) & (batch["row"] == first[batch["episode"]]))
    if mode == "pad":
        assert np.array_equal(batch["sample/mask"], ids >= 0)
        assert np.array_equal(batch["sample/lengths"], plain["sample/lengths"])


def test_a_filter_leaves_the_law_of_the_episodes_that_pass(data):
    lengths, tags = [4, 5, 3, 6, 9], [["a"], {"task": "walk", "a": 1}, ["a", "b"], None, ["a"]]
    for number, length in enumerate(lengths):
        data.add_episode(rows(number, length, image=None), tags=tags[number])
    assert [episode.score for episode in data.episodes()] == [3, 4, 3, 6, 9]
    for options, kept in [
        ({"tags": "a"}, [0, 1, 2, 4]),
        ({"tags": ["a", "task=walk"]}, [1]),
        ({"min_score": 4, "max_score": 6}, [1, 3]),
        ({"tags": "a", "min_score": 4, "max_score": np.inf}, [1, 4]),
    ]:
        law = stitch_law([n * (number in kept) for number, n in enumerate(lengths)], 4)
        assert follows(count_sequences(data.sample(20_000, 4, seed=0, **options)), law)
        for select in ("recent", "priority"):
            batch = data.sample(20_000, 4, seed=0, select=select, **options)
            assert np.unique(batch["episode"]).tolist() == kept
    with pytest.raises(SampleTimeout, match=r"no episode with tags=\('c',\)"):
        data.sample(1, 2, tags="c", timeout=0)


def test_a_running_episode_enters_and_leaves_a_filter_with_its_score(data):
    data.add_episode({"episode": [0, 0], "reward": [0, 1]})
    with data.writer() as writer:
        for reward, expected in [(0, [0]), (0, [0]), (1, [0, 1]), (-1, [0]), (2, [0, 1])]:
            writer.add({"episode": 1, "reward": reward})
            writer.flush()
            for select in ("uniform", "priority"):
                batch = data.sample(200, 2, min_score=1, select=select)
                assert np.unique(batch["episode"]).tolist() == expected


def test_splits_follow_the_documented_hash(data):
    fill(data, [2] * 60)
    digests = [hashlib.blake2b(str(n).encode(), digest_size=8).digest() for n in range(60)]
    valid = {n for n in range(60) if int.from_bytes(digests[n], "little") < 0.3 * 2**64}
    assert 10 < len(valid) < 30
    for split, expected in (("valid", valid), ("train", set(range(60)) - valid)):
        batch = data.sample(2000, 4, split=split, valid_fraction=0.3)
        assert set(batch["episode"].flat) == expected


@pytest.mark.parametrize("batch_size, length", [(1, 1), (3, 4), (50, 7)])
def test_a_pass_gives_every_row_once_in_order(client, batch_size, length):
    data = client.dataset("train", limiter={"ratio": 1, "min_steps": 10**6})
    lengths, cells, sizes = [9, 1, 4, 20, 3], [], collections.Counter()
    for number, count in enumerate(lengths):
        data.add_episode(rows(number, count), id=str(number), tags=["x"] if number != 2 else None)
    for batch in data.one_pass(batch_size, length, tags="x", ids=True):
        mask = batch["sample/mask"]
        assert_cells(batch, mask)
        assert (batch["row"][:, 0] % length == 0).all()
        cells += zip(batch["episode"][mask].tolist(), batch["row"][mask].tolist(), strict=True)
        sizes[len(mask) == batch_size] += 1
        data.add_episode(rows(9, 2), tags=["x"])
    assert cells == [(e, row) for e, n in enumerate(lengths) for row in range(n) if e != 2]
    assert sizes[False] <= 1
    assert data.info().limiter["sampled_rows"] == 0


def test_a_pass_over_nothing(data):
    with pytest.raises(NotFound):
        next(data.one_pass(2, 2))
    data.add_episode(rows(0, 3))
    assert list(data.one_pass(2, 2, tags="none", context=1)) == []
    with pytest.raises(InvalidInput, match="takes no select"):
        data.one_pass(2, 2, select="recent")


@pytest.mark.parametrize("rounds", [1, 5])
def test_no_environment_is_starved(data, rounds):
    """With five rounds, more windows wait than the queue keeps."""
    envs, seen = np.arange(2048), []
    data.add_episode({"obs": np.full(9, -1)})
    with data.stream(512, 2, online=True, prefetch=0) as stream, data.writer() as writer:
        for _ in range(2 * rounds):
            writer.add_batch({"obs": envs})
        writer.flush()
        for batch in (next(stream) for _ in range(9)):
            seen += batch["obs"][batch["sample/online"], 0].tolist()
    quarters = np.bincount(np.array(seen) // 512)
    assert len(set(seen)) == len(envs) and quarters.min() > 0.9 * quarters.max()
