"""The public losses against values worked out on paper."""

import math
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

from replaysvc_dreamer import losses


def near(actual, expected):
    assert_close(actual, torch.tensor(expected, dtype=actual.dtype), atol=1e-5, rtol=1e-5)


def test_symlog_and_its_inverse():
    x = torch.tensor([0.0, math.e - 1, 1 - math.e**2, 999.0])
    near(losses.symlog(x), [0.0, 1.0, -2.0, 6.907755])
    assert_close(losses.symexp(losses.symlog(x)), x)


@pytest.mark.parametrize("function", [losses.symlog, losses.symexp])
def test_the_slope_at_zero_is_one(function):
    x = torch.tensor([0.0, -0.0], requires_grad=True)
    function(x).sum().backward()
    near(x.grad, [1.0, 1.0])


def test_symlog_of_the_lowest_integer_does_not_overflow():
    near(losses.symlog(torch.tensor([-128], dtype=torch.int8)), [-4.859812])  # -ln 129


# Five bins lie at -20, -10, 0, 10 and 20.
FIVE_BINS = torch.tensor([0.05, 0.1, 0.5, 0.25, 0.1]).log()


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        (0.0, 0.693147),  # -ln 0.5
        (math.expm1(2.5), 0.866434),  # -(0.75 ln 0.5 + 0.25 ln 0.25)
        (-math.expm1(15), 2.649159),  # -(0.5 ln 0.05 + 0.5 ln 0.1)
        (1e30, 2.302585),  # -ln 0.1
        (-math.inf, 2.995732),  # -ln 0.05
    ],
)
def test_twohot_loss(target, expected):
    near(losses.twohot_loss(FIVE_BINS + 7, torch.tensor(target)), expected)


def test_twohot_gradient_is_probabilities_minus_encoding():
    logits = FIVE_BINS.clone().requires_grad_()
    losses.twohot_loss(logits, torch.tensor(math.expm1(2.5))).backward()
    near(logits.grad, [0.05, 0.1, -0.25, 0.0, 0.1])


def test_twohot_loss_of_nan_is_nan():
    assert losses.twohot_loss(FIVE_BINS, torch.tensor(math.nan)).isnan()


def test_twohot_loss_widens_half_precision():
    logits = torch.linspace(-4, 4, 255).bfloat16()
    target = torch.tensor(3.0)
    assert losses.twohot_loss(logits, target) == losses.twohot_loss(logits.float(), target)


def test_twohot_mean():
    near(losses.twohot_mean(FIVE_BINS), 11.182494)  # exp(-1 - 1 + 2.5 + 2) - 1
    assert losses.twohot_mean(torch.zeros(2, 255)).tolist() == [0.0, 0.0]


def test_symlog_loss_sums_all_but_batch_and_time():
    target = torch.tensor([[[[math.e - 1, 0.0], [1 - math.e**2, 0.0]]]])
    near(losses.symlog_loss(torch.ones(1, 1, 2, 2), target), [[11.0]])  # 0 + 1 + 9 + 1
    near(losses.symlog_loss(torch.tensor([[3.0, -1.0]]), torch.zeros(1, 2)), [[9.0, 1.0]])


def test_continue_loss():
    logit = torch.tensor([math.log(3), math.log(3), -200.0])  # 0.75, 0.75, almost 0
    is_terminal = torch.tensor([False, True, False])
    near(losses.continue_loss(logit, is_terminal), [0.287682, 1.386294, 200.0])


def test_kl_loss_sums_latents_before_the_floor():
    # Mixed with 1% uniform, 0.9 becomes 0.896, and each latent gives
    # 0.896 ln(0.896 / 0.5) + 0.104 ln(0.104 / 0.5) = 0.359363: under the floor alone, over it as 4.
    posterior = torch.tensor([0.9, 0.1]).log().expand(4, 2)
    near(losses.kl_loss(posterior, torch.zeros(4, 2)), 0.862472)
    near(losses.kl_loss(posterior[:2], torch.zeros(2, 2)), 0.6)


@pytest.mark.parametrize(
    ("free_nats", "prior_grad", "posterior_grad"),
    [
        # 0.5 (q - p), and 0.1 p (ln(p / q) - KL) with KL = 0.368064
        (0.0, [-0.2, 0.2], [0.019775, -0.019775]),
        (1.0, [0.0, 0.0], [0.0, 0.0]),
    ],
)
def test_kl_gradients_are_balanced(free_nats, prior_grad, posterior_grad):
    posterior = torch.tensor([[0.9, 0.1]]).log().requires_grad_()
    prior = torch.zeros(1, 2, requires_grad=True)
    losses.kl_loss(posterior, prior, free_nats=free_nats, unimix=0.0).backward()
    near(prior.grad, [prior_grad])
    near(posterior.grad, [posterior_grad])


@pytest.mark.parametrize(
    ("lambda_", "expected"),
    [(0.0, [11.0, 2.0, 43.0]), (0.5, [6.5, 2.0, 43.0]), (1.0, [2.0, 2.0, 43.0])],
)
def test_lambda_return_stops_at_a_zero_discount(lambda_, expected):
    reward = torch.tensor([99.0, 1.0, 2.0, 3.0])
    value = torch.tensor([10.0, 20.0, 30.0, 40.0])
    discount = torch.tensor([99.0, 0.5, 0.0, 1.0])
    near(losses.lambda_return(reward, value, discount, lambda_), expected)


def test_lambda_return_of_one_state_is_empty():
    one = torch.ones(1, 3)
    assert losses.lambda_return(one, one, one).shape == (0, 3)


@pytest.mark.parametrize(
    "call",
    [
        lambda good, bad: losses.twohot_loss(torch.zeros(2, 2, 5), bad),
        losses.symlog_loss,
        losses.continue_loss,
        losses.kl_loss,
        lambda good, bad: losses.lambda_return(bad, good, good),
        lambda good, bad: losses.lambda_return(good, good, bad),
    ],
)
def test_shapes_that_would_broadcast_are_refused(call):
    with pytest.raises(ValueError, match=r"has shape \[2, 2, 1\], expected \[2, 2\]"):
        call(torch.zeros(2, 2), torch.zeros(2, 2, 1))


def test_importing_the_losses_needs_only_torch():
    program = (
        "import sys, torch; before = set(sys.modules); import replaysvc_dreamer.losses;"
        "print(*sorted(set(sys.modules) - before))"
    )
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert loaded == ["replaysvc_dreamer", "replaysvc_dreamer.losses"]
