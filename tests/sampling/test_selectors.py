"""Each selector's law against one worked out row by row, and what priorities promise."""

import collections

import numpy as np
import pytest
import torch

from replaysvc_client import InvalidInput, SampleTimeout
from support.cells import assert_batch, assert_same, rows
from support.laws import fill, first_picks, follows

pytestmark = pytest.mark.laws

LENGTHS = [5, 1, 70, 2, 9]
LENGTH = 4


@pytest.fixture
def data(client, unused_name):
    return client.dataset(unused_name)


def step(episode, row):
    return episode * 2**32 + row


def priority_of(episode, row):
    return float((episode * 5 + row * 3) % 7)


def starts(mode):
    unusable = LENGTH - 1 if mode == "within" else 1
    return [(e, row) for e, n in enumerate(LENGTHS) for row in range(n - unusable)]


def normalised(weights):
    return {key: w / sum(weights.values()) for key, w in weights.items() if w}


def uniform_law(mode):
    if mode == "within":
        return normalised(dict.fromkeys(starts(mode), 1))
    return {(episode, row): float(p) for episode, row, p in first_picks(LENGTHS)}


def recent_law(mode, half_life):
    age = {(e, row): sum(LENGTHS[e:]) - row for e, row in starts(mode)}
    return normalised({start: 0.5 ** (age[start] / half_life) for start in age})


def priority_law(mode, exponent, anchor="first"):
    if anchor == "first":
        return normalised({start: priority_of(*start) ** exponent for start in starts(mode)})
    weights = collections.Counter()
    for episode, count in enumerate(LENGTHS):
        for row in range(count):
            around = [s for s in starts(mode) if s[0] == episode and 0 <= row - s[1] < LENGTH]
            for start in around:
                weights[start] += priority_of(episode, row) ** exponent / len(around)
    return normalised(weights)


def mixed_law(mode):
    parts = uniform_law(mode), recent_law(mode, 30), priority_law(mode, 1)
    return {s: np.dot([0.5, 0.25, 0.25], [part.get(s, 0) for part in parts]) for s in starts(mode)}


@pytest.fixture
def prioritised(data):
    fill(data, LENGTHS)
    cells = [(episode, row) for episode, n in enumerate(LENGTHS) for row in range(n)]
    firsts = [episode.step_id for episode in data.episodes()]
    data.update([firsts[e] + row for e, row in cells], priority=[priority_of(*c) for c in cells])
    data.flush()
    return data


def first_cells(batch):
    return list(zip(batch["episode"][:, 0].tolist(), batch["row"][:, 0].tolist(), strict=True))


def priorities(data, episode):
    return data.episode(episode, fields=["sample/priority"])["sample/priority"].tolist()


MIX = {"uniform": 2, "recent": 1, "priority": 1}


@pytest.mark.parametrize("mode", ["stitch", "within"])
def test_each_law_and_its_importance_weights(prioritised, mode):
    cases = [
        ({"select": "recent", "recent_half_life": 20}, recent_law(mode, 20)),
        ({"select": "recent"}, recent_law(mode, sum(LENGTHS) / 10)),
        ({"select": "priority"}, priority_law(mode, 1)),
        ({"select": "priority", "priority_exponent": 0.6}, priority_law(mode, 0.6)),
        ({"select": "priority", "priority_exponent": 0}, priority_law(mode, 0)),
        ({"select": "priority", "priority_anchor": "any"}, priority_law(mode, 1, "any")),
        ({"select": MIX, "recent_half_life": 30}, mixed_law(mode)),
    ]
    for number, (options, law) in enumerate(cases):
        batch = prioritised.sample(60_000, LENGTH, seed=number, mode=mode, **options)
        assert_batch(batch)
        cells = first_cells(batch)
        counts = collections.Counter(cells)
        assert [follows(counts, other) for _, other in cases] == [o is law for _, o in cases]
        expected = 1 / (len(starts(mode)) * np.array([law[cell] for cell in cells]))
        np.testing.assert_allclose(batch["sample/weight"], expected, rtol=1e-5)


@pytest.mark.one_store
def test_recent_tells_age_by_arrival_where_episodes_run_side_by_side(data):
    with data.writer() as writer:
        for row in range(60):
            for env in range(3):
                writer.add({"episode": env, "row": row}, env=env)
        writer.flush()
        batch = data.sample(50_000, 2, seed=0, select="recent", recent_half_life=40)
    law = normalised({(e, row): 2 ** ((3 * row + e) / 40) for e in range(3) for row in range(59)})
    assert follows(collections.Counter(first_cells(batch)), law)


@pytest.mark.one_store
def test_the_default_batch_is_untouched(data):
    fill(data, LENGTHS)
    before = data.sample(32, LENGTH, seed=1)
    with_ids = data.sample(32, LENGTH, seed=1, ids=True)
    ids = with_ids.pop("sample/step_id")
    assert ids.dtype == np.int64
    assert np.array_equal(ids, step(before["episode"], before["row"]))
    data.update(ids, priority=9)
    data.flush()
    off = {"select": {"uniform": 3, "priority": 0}, "priority_exponent": 0.5}
    for options in ({}, {"select": "uniform"}, off, {"context": 0}):
        assert_same(data.sample(32, LENGTH, seed=1, **options), before)
    assert_same(with_ids, before)


def test_a_stream_gives_the_batches_of_sample(prioritised):
    with prioritised.stream(8, LENGTH, seed=2, select=MIX, prefetch=16) as stream:
        for index in range(20):
            assert_same(
                next(stream), prioritised.sample(8, LENGTH, seed=2, index=index, select=MIX)
            )


def test_new_rows_get_the_greatest_priority_held(data):
    data.add_episode(rows(0, 3), id="a")
    assert priorities(data, "a") == [1, 1, 1]
    for number, (given, expected) in enumerate([([0.25, 7, 0], 7), ([0.25, 0.5, 0], 0.5), (0, 1)]):
        data.update(next(data.episodes()).step_id + np.arange(3), priority=given)
        data.flush()
        data.add_episode(rows(1, 2), id=f"new-{number}")
        assert priorities(data, f"new-{number}") == [expected] * 2
        data.delete_episode(f"new-{number}")


@pytest.mark.one_store
def test_the_last_wins_and_erased_steps_are_counted(data):
    fill(data, [4, 4])
    data.delete_episode("0")
    ids, values = (
        np.array([[step(1, 0), step(1, 1)], [step(1, 0), -1]]),
        np.array([[2, 3], [4, -1]]),
    )
    data.update(torch.as_tensor(ids), priority=torch.tensor(values * 1.0, requires_grad=True))
    data.update([[step(0, 1), step(0, 2), step(1, 1)]], priority=[[5]])
    values[:] = 0
    data.flush()
    assert priorities(data, "1") == [4, 5, 1, 1]
    assert data.info().skipped_updates == 2


@pytest.mark.parametrize(
    "ids, priority, message",
    [
        ([0, 1], [1, np.nan], "got nan"),
        ([0, 1], [-1e-60, 1], "not negative"),
        ([0, 1], 1e39, "finite float32"),
        ([[0, 1], [2, 3]], [1, 2], r"shape \[2, 2\]"),
        (np.array([0, 1], np.int32), 2, "must be int64"),
        ([0.0, 1.0], 2, "must be int64"),
        ([0, -2], 2, "-2 is not a step id"),
        ([0, 1], None, "needs a priority"),
    ],
)
def test_a_bad_update_raises_at_once(data, ids, priority, message):
    fill(data, [4])
    with pytest.raises(InvalidInput, match=message):
        data.update(ids, priority=priority)
    data.flush()
    assert priorities(data, "0") == [1] * 4


@pytest.mark.parametrize("unknown", [step(0, 4), step(1, 0)])
@pytest.mark.one_store
def test_an_id_that_was_never_given_out_takes_no_other_update_with_it(data, unknown):
    fill(data, [4])
    with pytest.raises(InvalidInput, match="never given out"):
        for ids in ([0], [1, unknown], [2]):
            data.update(ids, priority=3)
        data.flush()
    data.update([2], priority=3)
    data.flush()
    assert priorities(data, "0") == [3, 1, 3, 1]


@pytest.mark.one_store
def test_with_all_priorities_at_zero_a_sample_says_so(data):
    fill(data, [3])
    data.update([0, 1], priority=0)
    data.flush()
    with pytest.raises(SampleTimeout, match="priority is above zero"):
        data.sample(1, 2, select="priority", timeout=0)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"select": "newest"}, "select must be one of"),
        ({"select": {"recent": 0}}, "weight above zero"),
        ({"select": {"recent": -1, "uniform": 2}}, "a weight in select"),
        ({"priority_exponent": 0.6}, "no effect unless select names 'priority'"),
        ({"select": "priority", "recent_half_life": 5}, "no effect unless select names 'recent'"),
        ({"valid_fraction": 0.5}, "no effect without split"),
        ({"min_score": 2, "max_score": 1}, "no episode can match"),
        ({"online": True}, "only a stream takes it"),
        ({"contxt": 1}, "did you mean context"),
    ],
)
def test_options_that_cannot_work_are_refused(data, options, message):
    with pytest.raises(InvalidInput, match=message):
        data.sample(1, 2, timeout=0, **options)


def test_an_annealed_exponent_gives_the_batches_of_a_fixed_one(client):
    data, random = client.dataset("train"), np.random.default_rng(0)
    for number in range(30):
        data.add_episode(rows(number, 150, image=None))
    for step, exponent in enumerate(np.linspace(0.6, 0.7, 12)):
        options = {"select": "priority", "priority_exponent": exponent, "seed": step, "ids": True}
        batch = data.sample(64, 9, **options)
        fresh = data.fork(f"fork-{step}").sample(64, 9, **options)
        assert np.array_equal(batch["sample/step_id"], fresh["sample/step_id"])
        np.testing.assert_allclose(batch["sample/weight"], fresh["sample/weight"], rtol=1e-6)
        priorities = np.exp(random.normal(0, 5, (64, 9))) * (random.random((64, 9)) > 0.1)
        data.update(batch["sample/step_id"], priority=priorities)
        data.flush()
        data.add_episode(rows(30 + step, 70, image=None))


@pytest.mark.parametrize("half_life", [3, 2000])
def test_recent_sums_that_are_kept_up_give_the_batches_of_fresh_ones(client, half_life):
    data = client.dataset("train", max_steps=4000)
    options = {"select": "recent", "recent_half_life": half_life, "seed": 0, "ids": True}
    with data.writer() as writer:
        for step in range(6):
            for row in range(3):
                writer.add_batch({"obs": np.zeros(700), "is_last": np.full(700, row == 2)})
            writer.flush()
            batch, fresh = (
                data.sample(64, 2, **options),
                data.fork(f"fork-{step}").sample(64, 2, **options),
            )
            assert np.array_equal(batch["sample/step_id"], fresh["sample/step_id"])
            np.testing.assert_allclose(batch["sample/weight"], fresh["sample/weight"], rtol=1e-5)
