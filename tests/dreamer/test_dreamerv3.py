"""The parts of today's DreamerV3, against their definitions."""

import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from replaysvc_client import Field
from replaysvc_dreamer._config import settings
from replaysvc_dreamer._config.presets import PRESETS, default_preset
from replaysvc_dreamer._config.schema import OptimizerConfig
from replaysvc_dreamer._model.agent import Agent
from replaysvc_dreamer._model.images import ImageDecoder, ImageEncoder
from replaysvc_dreamer._model.inputs import Image, Inputs
from replaysvc_dreamer._model.rssm import RSSM, State
from replaysvc_dreamer._train.optimizer import Optimizer
from replaysvc_dreamer.losses import twohot_loss, twohot_mean

FLOAT = np.dtype("float32")
FIELDS = {
    "state": Field(FLOAT, (2,), "observation"),
    "action": Field(FLOAT, (1,), "action"),
    "reward": Field(FLOAT, (), "extra"),
    "is_terminal": Field(np.dtype("bool"), (), "extra"),
}
BRIEF = {"behavior.horizon": 3, "model.deterministic": 16, "model.latents": 2}


def configure(changes=None):
    return settings.resolve(None, "size1m", [BRIEF, changes or {}])


def make_agent(changes=None):
    return Agent(Inputs.from_fields(FIELDS), configure(changes), acts=True)


def make_batch(first=(0,), terminal=()):
    rows = torch.arange(6)[None]
    return {
        "state": torch.randn(1, 6, 2),
        "action": torch.rand(1, 6, 1),
        "reward": rows + 1.0,
        "is_first": torch.isin(rows, torch.tensor(first)),
        "is_terminal": torch.isin(rows, torch.tensor(terminal)),
    }


def encoding(target, bins=255):
    """The two-hot weights, which are the loss's slope in the log-probabilities."""
    logits = torch.zeros(bins, dtype=torch.float64, requires_grad=True)
    twohot_loss(logits, torch.tensor(target, dtype=torch.float64), linear=True).backward()
    weights = 1 / bins - logits.grad
    return weights.where(weights > 1e-12, 0)


@pytest.mark.parametrize("bins", [255, 64])
@pytest.mark.parametrize("target", [0.0, 0.3, -7.5, 12345.0, 1e12, -1e12])
def test_a_linear_two_hot_decodes_to_its_target(target, bins):
    weights = encoding(target, bins)
    assert weights.count_nonzero() <= 2 and weights.sum() == pytest.approx(1)
    limit = math.expm1(20)
    decoded = twohot_mean(weights.log(), linear=True)
    assert decoded == pytest.approx(min(max(target, -limit), limit), abs=1e-9)


def test_the_linear_mean_of_a_rare_reward_is_its_expectation():
    logits = (0.1 * encoding(100.0) + 0.9 * encoding(0.0)).log().float()
    assert twohot_mean(logits, linear=True) == pytest.approx(10, rel=1e-4)
    assert twohot_mean(logits) == pytest.approx(0.59, abs=0.01)
    assert twohot_mean(torch.zeros(255), linear=True) == 0


def test_laprop_normalises_before_its_momentum():
    layer = nn.Linear(3, 1)
    config = OptimizerConfig(
        "laprop", rate=0.1, eps=1e-20, weight_decay=0.5, clipping="none", warmup_updates=0
    )
    optimizer = Optimizer(layer, config, 0)
    wanted = nn.utils.parameters_to_vector(layer.parameters()).detach().double()
    square = momentum = 0
    for step, scale in enumerate([1.0, 1e-9, 30.0], 1):
        gradient = torch.randn(4) * scale * torch.tensor([1, 1e-6, 0, 1])
        layer.weight.grad, layer.bias.grad = gradient[None, :3].clone(), gradient[3:].clone()
        optimizer.step(step, torch.tensor(False))
        optimizer.step(step, torch.tensor(True))
        square = 0.999 * square + 0.001 * gradient.double() ** 2
        normalised = gradient / ((square / (1 - 0.999**step)).sqrt() + 1e-20)
        momentum = 0.9 * momentum + 0.1 * normalised
        wanted[:3] *= 1 - 0.1 * 0.5
        wanted -= 0.1 * momentum / (1 - 0.9**step)
        found = nn.utils.parameters_to_vector(layer.parameters())
        torch.testing.assert_close(found, wanted.float(), atol=1e-5, rtol=0)


@torch.no_grad()
def test_the_block_gru_is_a_dense_one_with_block_diagonal_matrices():
    dynamics = RSSM(configure({"model.blocks": 4}).model, 5, 3)
    for parameter in dynamics.parameters():
        parameter.normal_(std=0.5)
    state, action, cell = (
        State(torch.randn(7, 16), torch.rand(7, 8)),
        torch.rand(7, 3),
        dynamics.cell,
    )

    def normed(x, norm):
        return functional.silu(norm.weight * x / (x.square().mean(-1, keepdim=True) + 1e-4).sqrt())

    mlps = zip(
        (cell.from_state, cell.from_latents, cell.from_action), (*state, action), strict=True
    )
    embedded = torch.cat([normed(mlp[0](x), mlp[1]) for mlp, x in mlps], -1)
    own = state.deterministic @ torch.block_diag(*cell.own.weight) + cell.own.bias
    hidden = normed(own + cell.shared(embedded), cell.finish[0])
    gates = hidden @ torch.block_diag(*cell.gates.weight) + cell.gates.bias
    reset, candidate, update = gates.view(7, 4, 3, 4).permute(2, 0, 1, 3).flatten(2)
    update = torch.sigmoid(update - 1)
    wanted = update * torch.tanh(reset.sigmoid() * candidate) + (1 - update) * state.deterministic
    torch.testing.assert_close(dynamics.imagine(state, action).deterministic, wanted)


@pytest.mark.parametrize("changes", [{"model.deterministic": 12}, {"model.deterministic": 7}])
def test_a_width_that_the_blocks_do_not_divide_gets_fewer(changes):
    metrics, _ = make_agent(changes)(make_batch())
    assert all(value.isfinite() for value in metrics.values())


@pytest.mark.parametrize("kind", ["pooled", "patches"])
@pytest.mark.parametrize("shape", [(1, 64, 64, 3), (2, 21, 45, 1), (1, 8, 9, 3)])
def test_pictures_of_any_shape_come_back_in_it(kind, shape):
    image, model = Image("image", *shape), configure({"model.image_networks": kind}).model
    pixels = image.read({"image": torch.randint(256, (2, *shape), dtype=torch.uint8)})
    encoder = ImageEncoder(image, model)
    assert encoder(pixels).shape == (2, encoder.size)
    assert ImageDecoder(image, model)(torch.randn(2, model.state_size)).shape == pixels.shape


def test_a_terminal_state_trains_neither_the_actor_nor_the_critic():
    agent, batch = make_agent(), make_batch(terminal=(2,))
    losses, _ = agent.behavior(agent.world, agent.world(batch).states, batch)
    for name in ("actor", "critic"):
        assert (losses[name] != 0).all(0).tolist() == [True, True, False, True, True, True]
        assert not losses[name][:, 2].any()


def test_the_replayed_critic_learns_real_returns_that_end_with_their_episode():
    halves = {"behavior.discount": 0.5, "behavior.return_lambda": 0.5, "model.critic_head": "mse"}
    agent = make_agent(halves)
    # Rows 0 to 2 are cut off, and rows 3 to 5 end in a terminal state.
    batch = make_batch(first=(0, 3), terminal=(5,))
    alive, imagined = 1 - batch["is_terminal"].float(), torch.full((1, 6), 8.0)
    states = agent.world(batch).states
    loss = agent.behavior._replay_loss(states, batch, alive, imagined, torch.zeros(1, 6))
    cut, ended = 3 + 0.5 * 8, 6
    returns = [2 + 0.25 * (8 + cut), cut, 0, 5 + 0.25 * (8 + ended), ended]
    # A new critic predicts zero.
    assert loss[0].sqrt().tolist() == pytest.approx(returns)


def test_the_replayed_critic_shapes_the_world_model_and_leaves_the_actor():
    agent = make_agent()
    agent(make_batch())[0]["loss/replay_critic"].backward()
    reached = {
        ".".join(k.split(".")[:2]) for k, p in agent.named_parameters() if p.grad is not None
    }
    assert reached == {"world.encoder", "world.dynamics", "behavior.critic"}


def test_imagination_starts_from_the_last_rows_alone():
    agent, batch = make_agent({"behavior.starts": 3}), make_batch(terminal=(4,))
    losses, _ = agent.behavior(agent.world, agent.world(batch).states, batch)
    assert (losses["critic"] != 0).all(0).tolist() == [True, False, True]


@pytest.mark.parametrize(("classes", "factor"), [(None, 1), (3, 10)])
def test_only_a_discrete_policy_has_its_entropy_bonus_scaled(classes, factor):
    action = Field(np.dtype("int64"), (1,), "action", classes=3) if classes else FIELDS["action"]
    config = configure({"behavior.entropy": 0.5, "behavior.discrete_entropy_scale": 10.0})
    agent = Agent(Inputs.from_fields(FIELDS | {"action": action}), config, acts=True)
    batch = make_batch() | {"action": torch.zeros(1, 6, 1, dtype=torch.int64)}
    losses, seen = agent.behavior(agent.world, agent.world(batch).states, batch)
    # A new agent predicts no reward and no value, so the bonus is all of the actor's loss.
    torch.testing.assert_close(losses["actor"][0], -0.5 * factor * seen["entropy"][0])


@pytest.mark.parametrize(("source", "sees_the_row"), [("state", True), ("deterministic", False)])
def test_a_reward_from_the_deterministic_state_is_predicted_before_its_row(source, sees_the_row):
    world, batch = make_agent({"model.reward_input": source}).world, make_batch()
    nn.init.normal_(world.reward_head.network[-1].weight)
    world(batch | {"state": batch["state"].requires_grad_()}).terms["reward"][0, 3].backward()
    assert batch["state"].grad[0].any(-1).tolist() == [True] * 3 + [sees_the_row, False, False]


@pytest.mark.parametrize(
    ("scale", "term"), [("image", "picture"), ("vector", "state"), ("reward", "reward")]
)
def test_a_scale_weighs_its_own_term_alone(scale, term):
    inputs = Inputs.from_fields(
        FIELDS | {"picture": Field(np.dtype("uint8"), (8, 8), "observation")}
    )
    batch = make_batch() | {"picture": torch.randint(256, (1, 6, 8, 8), dtype=torch.uint8)}

    def terms(changes):
        torch.manual_seed(0)
        return Agent(inputs, configure(changes), acts=False).world(batch).terms

    plain = terms({})
    expected = plain | {term: 4 * plain[term]}
    torch.testing.assert_close(terms({f"loss.{scale}_scale": 4.0}), expected)


def test_new_runs_get_dreamerv3s_recipe_and_a_run_without_a_task_only_reads():
    for device in ("cpu", "mps", "cuda"):
        preset = default_preset(device)
        run = settings.resolve(None, preset, [{"task": "crafter"}])
        assert (run.world_optimizer.name, run.behavior.replay_critic) == ("laprop", 0.3)
        assert (run.replay.mode, run.replay.latents, run.replay.online) == ("chain", True, True)
        fixed = settings.resolve(None, preset, []).replay
        assert (fixed.mode, fixed.latents, fixed.online) == ("stitch", False, False)
        assert settings.resolve(None, preset, [{"replay.latents": True}]).replay.latents


@pytest.mark.parametrize("millions", [12, 25, 50, 100, 200, 400])
def test_a_size_has_about_the_parameters_of_its_name(millions):
    picture = {"state": Field(np.dtype("uint8"), (64, 64, 3), "observation")}
    with torch.device("meta"):
        agent = Agent(Inputs.from_fields(FIELDS | picture), PRESETS[f"size{millions}m"], acts=True)
    size = sum(p.numel() for p in agent.parameters() if p.requires_grad)
    assert 0.8 < size / 1e6 / millions < 1
