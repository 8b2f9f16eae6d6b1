"""The public losses against recorded outputs of dreamerv3-torch, where those are at hand."""

import json
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from replaysvc_dreamer import losses

GOLDEN = Path(__file__).parents[3] / "shared" / "golden" / "losses.json"

pytestmark = pytest.mark.skipif(not GOLDEN.exists(), reason="the recorded outputs are absent")


def load(name):
    case = json.loads(GOLDEN.read_text())[name]
    return {key: torch.tensor(value) for key, value in case.items() if key != "note"}


def agree(actual, expected):
    assert_close(actual, expected, atol=1e-4, rtol=0)


def test_symlog():
    case = load("symlog")
    agree(losses.symlog(case["x"]), case["y"])
    assert_close(losses.symexp(case["y"]), case["x"], atol=0, rtol=1e-4)


def test_twohot():
    case = load("twohot")
    logits = case["logits"].expand(len(case["target"]), -1)
    agree(losses.twohot_loss(logits, case["target"]), case["nll"])
    agree(losses.twohot_mean(case["logits"]), case["mean"])


def test_symlog_loss():
    case = load("symlog_squared_error")
    agree(losses.symlog_loss(case["prediction"], case["target"]), case["loss"])


def test_continue_loss():
    case = load("continue")
    agree(losses.continue_loss(case["logit"], case["is_terminal"]), case["loss"])


def test_kl_loss_and_gradients():
    case = load("kl")
    posterior, prior = case["posterior"].requires_grad_(), case["prior"].requires_grad_()
    loss = losses.kl_loss(posterior, prior)
    loss.sum().backward()
    agree(loss, case["loss"])
    agree(posterior.grad, case["posterior_grad"])
    agree(prior.grad, case["prior_grad"])
    plain = losses.kl_loss(posterior, prior, dynamics_scale=1, representation_scale=0, free_nats=0)
    agree(plain, case["kl"])


def test_lambda_return():
    case = load("lambda_return")
    agree(losses.lambda_return(case["reward"], case["value"], case["discount"]), case["returns"])
