"""The world model on real schemas and batches."""

import dataclasses
import math

import numpy as np
import pytest
import torch

from replaysvc_client import InvalidInput
from replaysvc_dreamer._config import settings
from replaysvc_dreamer._config.presets import PRESETS
from replaysvc_dreamer._model.inputs import Inputs
from replaysvc_dreamer._model.world_model import WorldModel
from replaysvc_dreamer._report.media import comparison
from replaysvc_dreamer._train.distributed import Ranks
from replaysvc_dreamer._train.learner import BadUpdate, Learner
from support.configs import TINY_SETTINGS

TINY = settings.resolve(None, "cpu", [TINY_SETTINGS])
ALONE = Ranks(torch.device("cpu"))
ROWS = 12


def column(dtype, *shape, high=100):
    return np.random.default_rng(0).integers(high, size=(ROWS, *shape)).astype(dtype)


def full_episode():
    return {
        "image": column("uint8", 16, 16, 3),
        "state": column("float32", 3),
        "action": column("float32", 2),
        "reward": column("float32"),
        "is_terminal": np.arange(ROWS) == ROWS - 1,
    }


def prepare(embedded, arrays, fields=None):
    """The model's inputs and one batch, by way of a real dataset."""
    data = embedded.dataset("train", fields=fields) if fields else embedded.dataset("train")
    data.add_episode(arrays)
    inputs = Inputs.from_fields(data.info().fields)
    batch = data.sample(2, 6, seed=0, mode="within", fields=inputs.names)
    return inputs, {name: torch.from_numpy(values) for name, values in batch.items()}


@pytest.mark.parametrize(
    ("shape", "decoded"),
    [
        ((64, 64, 3), (3, 64, 64)),
        ((84, 84), (1, 84, 84)),
        ((84, 84, 1), (1, 84, 84)),
        ((21, 50, 3), (3, 21, 50)),
        ((8, 200, 4), (4, 8, 200)),
        ((8, 8, 3), (3, 8, 8)),
        ((9, 20, 24), (9, 20, 24)),
        ((2, 17, 16, 3), (6, 17, 16)),
    ],
)
def test_images_of_any_size_and_layout(embedded, shape, decoded):
    inputs, batch = prepare(embedded, {"pixels": column("uint8", *shape)})
    metrics, (outcome,) = Learner(inputs, TINY, ALONE, acts=False).update([batch])
    assert outcome.frames["pixels"].shape == (12, *decoded)
    assert set(metrics) == {"loss", "loss/pixels", "loss/kl", "grad_norm/world", "rate/world"}
    assert comparison(inputs.images, batch, outcome.frames).mode == "RGB"


def test_the_image_loss_is_the_summed_squared_error_of_unit_pixels(embedded):
    inputs, batch = prepare(embedded, {"image": column("uint8", 3, 16, 20, high=256)})
    output = WorldModel(inputs, TINY)(batch)
    decoded = output.frames["image"].view(2, 6, 3, 16, 20) + 0.5
    expected = (decoded - batch["image"] / 255).square().sum((2, 3, 4))
    torch.testing.assert_close(output.terms["image"], expected)


def test_every_parameter_learns_from_a_mixed_schema(embedded):
    dtypes = ["bool", "int8", "uint16", "uint32", "int64", "uint64", "float16", "float64"]
    observations = {
        "cameras/left.rgb": column("uint8", 16, 16, 3),
        "cameras/wrist": column("uint8", 12, 20),
        "symbols": column("uint8", 7, 7, 3),
        "huge": column("float64") * 1e300,
        "kl": column("float32"),
        **{dtype: column(dtype, 2, 3) for dtype in dtypes},
    }
    ignored = {"log_progress": column("float32"), "discount": column("float32")}
    inputs, batch = prepare(embedded, full_episode() | observations | ignored)
    assert [image.name for image in inputs.images] == ["cameras/left.rgb", "cameras/wrist", "image"]
    assert not set(ignored) & set(inputs.names)

    learner = Learner(inputs, TINY, ALONE, acts=False)
    learner.update([batch])  # the reward head starts at zero, which hides its first layer
    metrics, _ = learner.update([batch])
    terms = {*observations, "image", "state", "reward", "continue", "observation/kl"}
    assert set(metrics) == {
        "loss",
        "grad_norm/world",
        "rate/world",
        *(f"loss/{term}" for term in terms),
    }
    assert [name for name, p in learner.agent.world.named_parameters() if not p.grad.any()] == []


def declared(dtype, shape, classes):
    return {"action": {"dtype": dtype, "shape": shape, "classes": classes}}


@pytest.mark.parametrize(
    ("actions", "fields", "size"),
    [
        ({"action": column("int64", high=3)}, declared("int64", [], 3), 3),
        ({"action": column("uint8", 2, high=2)}, declared("uint8", [2], [2, 5]), 7),
        ({"action": column("int32", 2, high=3)}, declared("int32", [2], 3), 6),
        ({"action": column("int64", high=1000) - 500}, None, 33),
        ({"action": np.eye(4, dtype="float32")[column("int64", high=4)]}, None, 4),
        ({"action": column("bool", 5, high=2)}, None, 5),
        ({"action/arm": column("float64", 2, 3), "action/grip": column("int8")}, None, 39),
    ],
)
def test_any_kind_of_action_steers_the_state_of_its_own_row(embedded, actions, fields, size):
    inputs, batch = prepare(embedded, {"state": column("float32", 3), **actions}, fields)
    assert inputs.action_size == size
    model = WorldModel(inputs, TINY)
    before = seeded(model, batch).states.deterministic
    for name in actions:
        changed = batch[name].clone()
        changed[:, 3] = changed[:, 3] == 0
        after = seeded(model, batch | {name: changed}).states.deterministic
        assert torch.equal(before[:, :3], after[:, :3])
        assert not torch.equal(before[:, 3], after[:, 3])


def test_a_dataset_without_observations_is_refused(embedded):
    with pytest.raises(InvalidInput, match=r"role observation.*'action' is action"):
        prepare(embedded, {"action": column("float32", 2), "reward": column("float32")})


def seeded(model, batch):
    torch.manual_seed(1)
    return model(batch)


def two_episodes(embedded):
    """A model, and a batch in whose first sequence an episode starts at position 3."""
    inputs, batch = prepare(embedded, full_episode())
    batch["is_first"][0, 3] = True
    learner = Learner(inputs, TINY, ALONE, acts=False)
    learner.update([batch])
    return learner.agent.world, batch


@pytest.mark.parametrize("junk", [7.0, math.nan])
def test_nothing_leaks_forwards_across_is_first(embedded, junk):
    model, batch = two_episodes(embedded)
    other = {name: values.clone() for name, values in batch.items()}
    other["image"][0, :3] = 255
    other["state"][0, :3] = other["reward"][0, :3] = junk
    other["action"][0, :4] = junk  # the first row's own action belongs to no step
    before, after = seeded(model, batch), seeded(model, other)

    assert torch.equal(before.states.features()[0, 3:], after.states.features()[0, 3:])
    for name, term in before.terms.items():
        assert torch.equal(term[0, 3:], after.terms[name][0, 3:]), name
        assert torch.equal(term[1], after.terms[name][1]), name
    assert not torch.equal(before.terms["image"][0, :3], after.terms["image"][0, :3])


def test_no_gradient_flows_back_across_is_first(embedded):
    model, batch = two_episodes(embedded)
    state, action = batch["state"].requires_grad_(), batch["action"].requires_grad_()
    sum(term[:, -1].sum() for term in model(batch).terms.values()).backward()
    assert state.grad.any(-1).int().tolist() == [[0, 0, 0, 1, 1, 1], [1, 1, 1, 1, 1, 1]]
    assert action.grad.any(-1).int().tolist() == [[0, 0, 0, 0, 1, 1], [0, 1, 1, 1, 1, 1]]


def test_latents_are_drawn_from_the_posterior_mixed_with_uniform(embedded):
    inputs, _ = prepare(embedded, {"state": column("float32", 3)})
    config = dataclasses.replace(TINY.model, classes=2, unimix=0.2)
    dynamics = WorldModel(inputs, dataclasses.replace(TINY, model=config)).dynamics
    rows = torch.ones(4000, 1, config.vector_width)
    states, logits = dynamics.observe(rows, rows[..., :0], torch.ones(4000, 1, dtype=torch.bool))
    expected = 0.8 * logits[0, 0].softmax(-1).flatten() + 0.1
    assert states.latents.unique().tolist() == [0.0, 1.0]
    torch.testing.assert_close(states.latents.mean((0, 1)), expected, atol=0.03, rtol=0)


def test_a_non_finite_loss_names_its_term_and_spares_the_weights(embedded):
    inputs, batch = prepare(embedded, full_episode())
    learner = Learner(inputs, TINY, ALONE, acts=False)
    weights = torch.nn.utils.parameters_to_vector(learner.agent.world.parameters())
    batch["reward"][1, 2] = math.nan
    with pytest.raises(BadUpdate, match=r"update 1: loss/reward is not finite.*in 'reward'"):
        learner.update([batch])
    assert torch.equal(
        weights, torch.nn.utils.parameters_to_vector(learner.agent.world.parameters())
    )


@pytest.mark.parametrize("preset", ["size1m", "size12m"])
def test_a_preset_starts_with_a_uniform_reward_head(embedded, preset):
    inputs, batch = prepare(embedded, full_episode())
    terms = WorldModel(inputs, PRESETS[preset])(batch).terms
    torch.testing.assert_close(
        terms["reward"], torch.full((2, 6), math.log(PRESETS[preset].model.bins))
    )
    assert all(term.isfinite().all() for term in terms.values())


def test_an_absent_value_is_no_input_and_no_target(embedded):
    episode, names = full_episode(), ("image", "action", "reward")
    fields = {
        name: {"dtype": rows.dtype.name, "shape": rows.shape[1:], "optional": name in names}
        for name, rows in episode.items()
    }
    has = np.arange(ROWS) % 2 == 0
    inputs, batch = prepare(embedded, episode | {f"sample/set/{n}": has for n in names}, fields)
    model, absent = WorldModel(inputs, TINY), ~batch["sample/set/image"]
    spoiled = {name: batch[name].clone() for name in names}
    for values in spoiled.values():
        values[absent] = 77
    results = []
    for each in (batch, batch | spoiled):
        torch.manual_seed(0)
        results.append(model(each).terms)
    torch.testing.assert_close(*results)
    terms, moves = results[0], absent & ~batch["is_first"]
    assert not any(terms[name][moves].any() for name in ("image", "reward", "kl"))
    assert terms["state"][absent].all() and terms["image"][~absent].all()
