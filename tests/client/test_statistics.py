import numpy as np
import pytest
import torch

from replaysvc_client import InvalidInput
from replaysvc_client.torch import Normalizer


def assert_describes(statistics, values):
    values = np.asarray(values, np.float64)
    assert statistics.count == len(values)
    for name in ("mean", "std", "min", "max"):
        found, expected = getattr(statistics, name), getattr(np, name)(values, axis=0)
        assert (found.dtype, found.shape) == (np.float64, values.shape[1:])
        np.testing.assert_allclose(found, expected, rtol=1e-7, atol=1e-12, err_msg=name)


def test_lifetime_totals_cover_every_row_written_through_erasure_repeats_and_restarts(store):
    random, episodes = np.random.default_rng(0), []
    for number in range(6):
        episodes.append(
            {
                # A sum of squares would lose this deviation entirely.
                "far": 1e8 + random.normal(size=(30, 3)),
                "wide": random.normal(size=(30, 400)).astype(np.float32),
                "action": random.integers(-5, 5, 30),
                "image": np.zeros((30, 4, 4), np.uint8),
                "is_terminal": np.zeros(30, bool),
            }
        )
        data = store.client.dataset("train", max_steps=60)
        for _ in range(2):
            data.add_episode(episodes[-1], id=str(number))
        if number == 2:
            store.restart()
    statistics = data.statistics(lifetime=True)
    assert (sorted(statistics), data.info().episodes) == (["action", "far", "wide"], 2)
    for name, found in statistics.items():
        first = int(name == "action")
        assert_describes(found, np.concatenate([episode[name][first:] for episode in episodes]))


def test_missing_and_non_finite_values(client):
    data = client.dataset("train", fields={"extra": {"dtype": "float32", "optional": True}})
    with data.writer() as writer:
        writer.add({"obs": [1.0, 2.0], "action": 0})
        writer.flush()
        data.snapshot("while-the-action-is-unknown")
        writer.add({"obs": [np.nan, 9.0], "action": [3.0, 4.0], "extra": 5.0})
        writer.add({"obs": [2.0, 4.0], "action": [6.0, 8.0]})
    statistics = data.statistics()
    assert_describes(statistics["obs"], [[1, 2], [2, 4]])
    assert_describes(statistics["action"], [[3, 4], [6, 8]])
    assert_describes(statistics["extra"], [5])


def test_the_normalizer(data):
    obs = np.random.default_rng(0).normal([5, -3, 7], [2, 0.1, 0], (500, 3)).astype(np.float32)
    data.add_episode({"obs": obs, "reward": obs[:, 0]})
    normalize, obs = Normalizer(data.statistics()["obs"]), torch.as_tensor(obs)
    result = normalize(obs)
    assert result.mean(0).tolist() == pytest.approx([0, 0, 0], abs=1e-4)
    assert result.std(0, correction=0).tolist() == pytest.approx([1, 1, 0], abs=1e-4)
    torch.testing.assert_close(normalize.inverse(result), obs)
    saved = {name: value.clone() for name, value in normalize.state_dict().items()}
    data.add_episode({"obs": obs + 10, "reward": obs[:, 0]})
    normalize.update(data.statistics()["obs"])
    assert normalize.mean.tolist() == pytest.approx((saved["mean"] + 5).tolist())
    normalize.load_state_dict(saved)
    assert torch.equal(normalize(obs), result)
    with pytest.raises(InvalidInput, match="shape"):
        normalize.update(data.statistics()["reward"])


def assert_held(data, **filters):
    values = np.concatenate([data.episode(e.id)["obs"] for e in data.episodes(**filters)])
    found = data.statistics(**filters)["obs"]
    assert_describes(found, values)
    np.testing.assert_allclose([found.q01, found.q99], np.quantile(values, [0.01, 0.99], axis=0))


def test_they_are_of_the_held_rows_that_pass_the_filters(client, monkeypatch):
    monkeypatch.setattr("replaysvc.engine.read.statistics._BYTES_AT_ONCE", 2000)
    data, random = client.dataset("train", max_steps=2000, erase="rows"), np.random.default_rng(0)
    for number in range(9):
        obs = random.normal(number, 1 + number, (300, 2))
        data.add_episode({"obs": obs}, id=str(number), tags={"odd": number % 2})
    data.delete_episode("8")
    assert_held(data)
    assert_held(data, tags={"odd": 1})
    assert data.statistics(tags="none") == {}
    with pytest.raises(InvalidInput, match="take no filter"):
        data.statistics(lifetime=True, tags="odd")
