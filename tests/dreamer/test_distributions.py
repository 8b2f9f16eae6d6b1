"""The distributions of actions and the heads' losses, against SciPy and literal values."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy import stats

from replaysvc_dreamer._config.presets import PRESETS
from replaysvc_dreamer._model.distributions import (
    Categoricals,
    Normal,
    TanhNormal,
    TruncatedNormal,
    action_distribution,
)
from replaysvc_dreamer._model.networks import ScalarHead, regression_loss

DRAWS = 20_000
OUTPUTS = torch.tensor([0.8, -2.0]).expand(DRAWS, 2)
DEVIATION = 0.55
MEAN = np.tanh(0.8)


@pytest.mark.parametrize(
    ("kind", "law"),
    [
        (Normal, stats.norm(MEAN, DEVIATION)),
        (
            TruncatedNormal,
            stats.truncnorm((-1 - MEAN) / DEVIATION, (1 - MEAN) / DEVIATION, MEAN, DEVIATION),
        ),
    ],
)
def test_normals(kind, law):
    distribution = kind(OUTPUTS)
    draws = distribution.draw()
    assert stats.kstest(draws[:, 0], law.cdf).pvalue > 0.01
    np.testing.assert_allclose(distribution.log_prob(draws), law.logpdf(draws[:, 0]), atol=1e-4)
    np.testing.assert_allclose(distribution.entropy(), law.entropy(), atol=1e-5)
    torch.testing.assert_close(distribution.action(draws), draws.clamp(-1, 1))


def test_the_tanh_normal_has_the_density_of_its_actions():
    distribution = TanhNormal(OUTPUTS)
    draws = distribution.draw()
    action = distribution.action(draws)[:, 0].double().numpy()
    inner = stats.norm(5 * np.tanh(0.8 / 5), DEVIATION)
    expected = inner.logpdf(np.arctanh(action)) - np.log1p(-(action**2))
    np.testing.assert_allclose(distribution.log_prob(draws), expected, atol=1e-3)
    assert distribution.entropy().mean() == pytest.approx(-expected.mean(), abs=0.03)


def test_each_part_of_a_multi_discrete_action_is_its_own_categorical():
    probs = torch.tensor([0.25, 0.75, 0.0, 0.4, 0.6])
    distribution = Categoricals(probs.log().expand(DRAWS, 5), (2, 3), unimix=0.3)
    mixed = torch.tensor([0.325, 0.675, 0.1, 0.38, 0.52])
    torch.testing.assert_close(distribution.draw().mean(0), mixed, atol=0.015, rtol=0)
    mode = distribution.draw(mode=True)
    assert mode[0].tolist() == [0, 1, 0, 0, 1]
    assert distribution.log_prob(mode)[0] == pytest.approx(np.log(0.675 * 0.52))
    entropy = stats.entropy(mixed[:2]) + stats.entropy(mixed[2:])
    assert distribution.entropy()[0] == pytest.approx(entropy)


@pytest.mark.parametrize(
    ("preset", "least"), [("cpu", [0.005, 0.005, 0.002]), ("size1m", [0.005, 0.0005, 0.0001])]
)
def test_a_certain_policy_still_tries_every_action(preset, least):
    """The floor holds for each class, until a fifth of the choice would be uniform."""
    for count, expected in zip((2, 20, 100), least, strict=True):
        choices = torch.eye(count)
        action = SimpleNamespace(classes=(count,))
        policy = action_distribution(100 * choices[0], action, PRESETS[preset].model)
        assert policy.log_prob(choices[1:]).exp().tolist() == pytest.approx(
            [expected] * (count - 1)
        )


@pytest.mark.parametrize(
    ("kind", "expected"),
    [("mse", 40.8201), ("huber", 5.8891), ("symlog_mse", 4.0), ("symlog_abs", 2.0)],
)
def test_regression_losses(kind, expected):
    loss = regression_loss(kind, torch.tensor(0.0), torch.tensor(2.0).expm1())
    assert loss == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("kind", ["twohot", "mse", "huber", "symlog_mse", "symlog_abs"])
def test_a_head_starts_at_zero_and_predicts_what_it_was_taught(kind):
    model = PRESETS["cpu"].model
    head, features = ScalarHead(kind, model), torch.randn(1, model.state_size)
    assert head.mean(head(features)) == 0
    optimizer = torch.optim.Adam(head.network[-1].parameters())
    for step in range(100):
        optimizer.param_groups[0]["lr"] = 0.05 * 0.95**step
        optimizer.zero_grad()
        head.loss(head(features), torch.tensor([-7.0])).sum().backward()
        optimizer.step()
    assert head.mean(head(features)).item() == pytest.approx(-7, rel=0.1)
