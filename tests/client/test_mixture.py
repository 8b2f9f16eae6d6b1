import numpy as np
import pytest
import torch

import replaysvc
from replaysvc_client import InvalidInput, Mixture, SampleTimeout, SchemaError
from replaysvc_client.torch import BatchStream
from support.cells import assert_batch, assert_same, rows


@pytest.fixture
def parts(client, tmp_path):
    """Two datasets, in different stores."""
    with replaysvc.open(tmp_path / "other") as other:
        demos, online = other.dataset("demos"), client.dataset("train")
        for number, length in enumerate([5, 30, 7, 200, 3]):
            (demos if number < 2 else online).add_episode(rows(number, length))
        yield demos, online


@pytest.mark.parametrize(
    "options", [{}, {"mode": "pad", "context": 2, "ids": True}, {"select": "priority"}]
)
def test_each_sequence_is_the_one_that_its_dataset_would_give(parts, options):
    mixture = Mixture(dict(zip(parts, [0.25, 0.75], strict=True)))
    with mixture.stream(8, 9, seed=4, prefetch=16, **options) as stream:
        for index in range(12):
            batch = next(stream)
            assert_same(mixture.sample(8, 9, seed=4, index=index, **options), batch)
            source = batch.pop("sample/source")
            assert np.bincount(source).tolist() == [2, 6]
            for number, part in enumerate(parts):
                own, here = part.sample(8, 9, seed=4, index=index, **options), source == number
                assert_same(
                    {k: v[here] for k, v in batch.items()}, {k: v[here] for k, v in own.items()}
                )


def test_shares_are_right_on_average_at_every_place(parts, client):
    mixture = Mixture({parts[0]: 3, client.dataset("absent"): 0, parts[1]: 7})
    with mixture.stream(4, 2, seed=0, fields=["row"]) as stream:
        demos = np.array([next(stream)["sample/source"] == 0 for _ in range(3000)])
    assert set(demos.sum(axis=1)) == {1, 2}
    assert abs(demos.mean(axis=0) - 0.3).max() < 4 * np.sqrt(0.3 * 0.7 / 3000)


def test_each_limiter_is_charged_for_its_own_sequences(parts, client):
    online = client.dataset("train", limiter={"ratio": 1, "tolerance": 50})
    with Mixture({parts[0]: 1, online: 3}).stream(4, 5, timeout=0.05) as stream:
        batches = 0
        with pytest.raises(SampleTimeout, match="'train'"):
            for batches, _ in enumerate(stream, 1):  # noqa: B007
                pass
    assert (batches, online.info().limiter["sampled_rows"]) == (4, 4 * 3 * 5)


def test_in_torch_with_an_online_queue(parts):
    mixture = Mixture(dict.fromkeys(parts, 1))
    with BatchStream(mixture, 4, 4, online=True, cache_device="cpu") as stream:
        parts[1].add_episode(rows(9, 12))
        batches = [batch for batch, _ in zip(stream, range(4), strict=False)]
    batch = {name: torch.cat([b[name] for b in batches]).numpy() for name in batches[0]}
    assert_batch(batch)
    assert batch["row"][batch["sample/online"], 0].tolist() == [0, 4, 8]


def test_datasets_must_agree_on_the_fields_sampled(parts, client):
    other = client.dataset("other")
    other.add_episode(rows(0, 4) | {"obs": np.zeros((4, 5), np.float32)})
    mixture = Mixture({parts[0]: 1, other: 1})
    with pytest.raises(SchemaError, match=r"'obs' is float32 \[3\] in dataset 'demos' but float32"):
        mixture.sample(4, 2)
    assert mixture.sample(4, 2, fields=["image"])["image"].shape[:2] == (4, 2)
    for weights in ({}, {"demos": 1}, {other: -1}, {other: 0}):
        with pytest.raises(InvalidInput):
            Mixture(weights)


def test_a_limiter_holds_a_dataset_that_few_batches_use(parts, client):
    rare = client.dataset("train", limiter={"ratio": 1, "tolerance": 8})
    mixture = Mixture({parts[0]: 0.97, rare: 0.03})
    stream = mixture.stream(4, 8, seed=1, timeout=0.05, prefetch=128)
    with stream, pytest.raises(SampleTimeout):
        list(stream)
    assert rare.info().limiter["sampled_rows"] == 8
