"""The laws of the three modes, reproducibility, and waiting."""

import collections
import threading

import numpy as np
import pytest
from scipy import stats

from replaysvc_client import InvalidInput, SampleTimeout, SchemaError, TooLarge
from support import laws
from support.cells import assert_batch, assert_cells, assert_same, one_row, rows

pytestmark = pytest.mark.laws


@pytest.mark.parametrize(("lengths", "length"), [((1, 2, 3, 7), 4), ((1, 2, 3, 3), 8), ((5, 9), 1)])
def test_stitch_follows_its_exact_law(data, lengths, length):
    laws.fill(data, lengths)
    batch = data.sample(60_000, length, seed=0)
    assert_batch(batch)
    counts = laws.count_sequences(batch)
    assert laws.follows(counts, laws.stitch_law(lengths, length))


def test_the_law_test_rejects_weighting_by_steps(data):
    laws.fill(data, (5, 9))
    counts = laws.count_sequences(data.sample(60_000, 1, seed=0))
    assert not laws.follows(counts, dict.fromkeys(counts, 1 / 12))


def test_successive_batches_and_seeds_are_independent(data):
    laws.fill(data, (4,))
    with data.stream(1, 1, seed=0) as one, data.stream(1, 1, seed=1) as other:
        draws = [(next(one)["row"].item(), next(other)["row"].item()) for _ in range(3000)]
    counts = collections.Counter(zip(draws[0::2], draws[1::2], strict=True))
    pairs = [(a, b) for a in range(3) for b in range(3)]
    assert laws.follows(counts, {(a, b): 1 / 81 for a in pairs for b in pairs})


# How often `sample_episodes` of NM512/dreamerv3-torch, at commit 6ef8646, gave each sequence of
# four cells (episode:row) in 200,000 draws from episodes of 1, 2, 3 and 7 rows.
THEIR_COUNTS = {
    "1:0 1:1 1:0 1:1": 5589, "1:0 1:1 2:0 2:1": 8469, "1:0 1:1 3:0 3:1": 19398,
    "2:0 2:1 2:2 1:0": 4145, "2:0 2:1 2:2 2:0": 6260, "2:0 2:1 2:2 3:0": 14673,
    "2:1 2:2 1:0 1:1": 4021, "2:1 2:2 2:0 2:1": 6245, "2:1 2:2 3:0 3:1": 14527,
    "3:0 3:1 3:2 3:3": 19431, "3:1 3:2 3:3 3:4": 19500, "3:2 3:3 3:4 3:5": 19354,
    "3:3 3:4 3:5 3:6": 19402, "3:4 3:5 3:6 1:0": 3274, "3:4 3:5 3:6 2:0": 4766,
    "3:4 3:5 3:6 3:0": 11441, "3:5 3:6 1:0 1:1": 3277, "3:5 3:6 2:0 2:1": 4734,
    "3:5 3:6 3:0 3:1": 11494,
}  # fmt: skip


def test_stitch_agrees_with_dreamerv3_torch(data):
    laws.fill(data, (1, 2, 3, 7))
    batch = data.sample(200_000, 4, seed=0, fields=["episode", "row"])
    ours = {
        " ".join(f"{e}:{r}" for e, r in key): n for key, n in laws.count_sequences(batch).items()
    }
    assert ours.keys() == THEIR_COUNTS.keys()
    table = [[ours[key], count] for key, count in THEIR_COUNTS.items()]
    assert stats.chi2_contingency(table).pvalue > laws.SIGNIFICANCE


def test_within_is_uniform_over_windows(data):
    laws.fill(data, (3, 5, 4, 7))
    batch = data.sample(20_000, 4, seed=0, mode="within")
    assert_batch(batch)
    starts = [(1, 0), (1, 1), (2, 0), (3, 0), (3, 1), (3, 2), (3, 3)]
    law = {tuple((e, start + i) for i in range(4)): 1 / 7 for e, start in starts}
    assert laws.follows(laws.count_sequences(batch), law)


def test_pad_is_the_first_pick_of_stitch(data):
    for number, length in enumerate((1, 2, 30, 300)):
        data.add_episode(rows(number + 1, length))
    padded, stitched = (data.sample(200, 40, seed=3, mode=mode) for mode in ("pad", "stitch"))
    mask, lengths = padded.pop("sample/mask"), padded.pop("sample/lengths")
    assert np.array_equal(mask, stitched["is_first"].cumsum(1) == 1)
    assert np.array_equal(lengths, mask.sum(1))
    assert 0 < mask.mean() < 1
    assert_cells(padded, mask)
    for name, array in padded.items():
        assert np.array_equal(array[mask], stitched[name][mask])
        assert not array[~mask].any()


def test_a_batch_depends_on_neither_sealing_nor_restarts_nor_prefetch(store):
    data = store.client.dataset("train", max_steps=900)
    with data.writer() as writer:
        for row in range(400):
            for env in range(3):
                if row and row % (50 + 70 * env) == 0:
                    writer.end_episode(env)
                writer.add(one_row(env, row), env)
            if row % 37 == 0:
                writer.flush()
    expected = [data.sample(8, 32, seed=5, index=index) for index in range(20)]
    assert not np.array_equal(expected[0]["row"], expected[1]["row"])
    data = store.restart().dataset("train")
    for prefetch in (None, 0, 1, 7):
        with data.stream(8, 32, seed=5, prefetch=prefetch) as stream:
            for batch in expected:
                assert_same(next(stream), batch)


@pytest.mark.one_store
def test_a_seed_gives_the_same_draws_in_every_release(data):
    laws.fill(data, (10, 20, 30))
    batch = data.sample(4, 12, seed=1, index=2)
    assert [batch["episode"][:, -1].tolist(), batch["row"][:, 0].tolist()] == [
        [2, 1, 1, 2],
        [14, 1, 0, 16],
    ]


def test_no_seed_means_a_fresh_one(data):
    laws.fill(data, (1000,))
    assert not np.array_equal(data.sample(16, 2)["row"], data.sample(16, 2)["row"])


def test_running_episodes_are_sampled_from_their_second_row(data):
    with data.writer() as writer:
        writer.add(one_row(1, 0))
        writer.flush()
        with pytest.raises(SampleTimeout, match="none of its episodes has two rows"):
            data.sample(1, 2, timeout=0.05)
        writer.add(one_row(1, 1))
        assert data.sample(1, 4, timeout=20)["row"].tolist() == [[0, 1, 0, 1]]


def test_a_sample_waits_for_its_dataset_and_says_so(client, data, caplog):
    client.dataset("other", max_steps=10)
    later = threading.Timer(0.3, laws.fill, (data, (10, 10, 10)))
    later.start()
    batch = data.sample(200, 2, min_steps=27, timeout=30)
    later.join()
    assert set(batch["episode"].ravel()) == {0, 1, 2}
    assert "no dataset 'train'; the store has: 'other'" in caplog.text


def test_a_timeout_says_what_it_waited_for(data):
    laws.fill(data, (3, 6))
    with pytest.raises(SampleTimeout, match="has 7 steps, and min_steps is 8"):
        data.sample(1, 2, min_steps=8, timeout=0.1)
    with pytest.raises(SampleTimeout, match="the longest has 6"):
        data.sample(1, 7, mode="within", timeout=0)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"batch_size": 10**9}, TooLarge, "batch_size 1000000000"),
        ({"length": 10**12}, TooLarge, "max_batch_bytes"),
        ({"batch_size": 0}, InvalidInput, "batch_size"),
        ({"length": 1.5}, InvalidInput, "length"),
        ({"seed": -1}, InvalidInput, "seed"),
        ({"mode": "wrap"}, InvalidInput, "mode"),
        ({"timeout": -1}, InvalidInput, "timeout"),
        ({"fields": ["nope"]}, SchemaError, "'nope'"),
    ],
)
def test_bad_options_are_refused(data, options, error, message):
    laws.fill(data, (5,))
    with pytest.raises(error, match=message):
        data.sample(**{"batch_size": 2, "length": 2} | options)


def test_a_long_sequence_of_tiny_episodes(data):
    laws.fill(data, (2, 2))
    assert_batch(data.sample(1, 200_000, seed=0))
