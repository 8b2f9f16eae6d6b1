"""Updates of the whole agent, and the options that shape them."""

import typing

import numpy as np
import pytest
import torch
from torch.nn.utils import parameters_to_vector

from replaysvc_client import Field, InvalidInput
from replaysvc_dreamer._config import settings
from replaysvc_dreamer._config.schema import OptimizerConfig
from replaysvc_dreamer._model.inputs import Inputs
from replaysvc_dreamer._train.distributed import Ranks
from replaysvc_dreamer._train.learner import BadUpdate, Learner
from replaysvc_dreamer._train.optimizer import Optimizer
from support.configs import TINY_SETTINGS

FLOAT, BOOL = np.dtype("float32"), np.dtype("bool")
CONTINUOUS = Field(FLOAT, (2,), "action")
DISCRETE = Field(np.dtype("int64"), (2,), "action", classes=(2, 3))
FIELDS = {
    "state": Field(FLOAT, (2,), "observation"),
    "reward": Field(FLOAT, (), "extra"),
    "is_terminal": Field(BOOL, (), "extra"),
}


def make_learner(changes=None, action=CONTINUOUS, fields=FIELDS):
    config = settings.resolve(None, "cpu", [TINY_SETTINGS, {"behavior.horizon": 3}, changes or {}])
    inputs = Inputs.from_fields(fields | {"action": action})
    return Learner(inputs, config, Ranks(torch.device("cpu")), acts=True)


def make_batch(action=CONTINUOUS, size=4):
    """A bandit that pays for a high first action and a low second one, and shows the action."""
    if action.classes:
        taken = torch.stack([torch.randint(count, (size, 4)) for count in action.classes], -1)
    else:
        taken = torch.rand(size, 4, 2) * 2 - 1
    return {
        "state": 3.0 * taken,
        "action": taken,
        "reward": (taken[..., 0] - taken[..., 1]).float(),
        "is_first": (torch.arange(4) == 0).expand(size, 4).clone(),
        "is_terminal": torch.zeros(size, 4, dtype=torch.bool),
    }


def weights(module):
    return parameters_to_vector(module.parameters()).detach()


@pytest.mark.parametrize(
    ("action", "changes"),
    [
        (DISCRETE, {}),
        (CONTINUOUS, {}),
        (CONTINUOUS, {"behavior.gradient": "dynamics", "model.action_head": "truncated_normal"}),
    ],
    ids=["multi-discrete", "continuous", "through the dynamics"],
)
def test_the_policy_learns_what_pays(action, changes):
    rates = {"world_optimizer.rate": 1e-2, "actor_optimizer.rate": 3e-3}
    learner = make_learner(changes | rates, action)
    for _ in range(100):
        learner.update([make_batch(action, 16)])
    row = {name: values[0, 0].numpy() for name, values in make_batch(action).items()}
    (chosen,), _ = learner.agent.policy().act([row], None, mode=True)
    np.testing.assert_allclose(chosen, [1, 0] if action.classes else [1, -1], atol=0.3)


def named_choices():
    for key, field in settings.keys().items():
        if key.startswith(("model.", "world_optimizer.", "precision", "behavior.")):
            # On a CPU `auto` is float32, and these batches have no pictures.
            names = typing.get_args(field.type)[1:] if key != "model.image_networks" else ()
            yield from ((key, name) for name in names if name != "auto")


def trained(changes):
    # Small limits and some decay, so that every kind of clipping and optimiser shows.
    base = {"world_optimizer.clip_at": 0.01, "world_optimizer.weight_decay": 0.1, "updates": 3}
    learner = make_learner(base | {"check_updates": True} | changes)
    batch = make_batch()
    # float16 skips its first updates, while its scale comes down.
    for _ in range(10 if changes.get("precision") == "float16" else 3):
        metrics, _ = learner.update([batch])
    assert metrics["moved/actor"] > 0.5
    return weights(learner.agent)


@pytest.mark.parametrize(("key", "name"), list(named_choices()))
def test_every_named_choice_trains_and_makes_a_difference(key, name):
    usual, chosen = trained({}), trained({key: name})
    assert chosen.isfinite().all()
    assert not torch.equal(usual, chosen)


@pytest.mark.parametrize("gradient", ["reinforce", "dynamics"])
@pytest.mark.parametrize("part", ["actor", "critic"])
def test_a_behavior_loss_reaches_only_its_own_network(gradient, part):
    learner = make_learner({"behavior.gradient": gradient})
    learner.update([make_batch()])
    agent = learner.agent
    agent.zero_grad()
    agent(make_batch())[0][f"loss/{part}"].backward()
    reached = {name for name, p in agent.named_parameters() if p.grad is not None}
    assert reached == {name for name, _ in agent.named_parameters() if f"behavior.{part}." in name}


def test_nothing_is_learned_from_beyond_a_terminal_row():
    def critic_loss(horizon):
        batch = make_batch() | {"is_terminal": torch.ones(4, 4, dtype=torch.bool)}
        metrics, _ = make_learner({"behavior.horizon": horizon}).agent(batch)
        return metrics["loss/critic"].item() * (horizon - 1)

    assert critic_loss(9) == pytest.approx(critic_loss(2))


def test_the_policy_forgets_at_is_first():
    policy = make_learner().agent.policy()
    first, later = ({k: v[0, t].numpy() for k, v in make_batch().items()} for t in (0, 1))
    _, state = policy.act([later], None)

    def action(row, state):
        torch.manual_seed(0)
        return policy.act([row], state)[0].tolist()

    assert action(first, state) == action(first, None)
    assert action(later, state) != action(later, None)


def test_accumulation_takes_the_mean_gradient():
    learner = make_learner({"world_optimizer.clipping": "none"})
    batches, world = [make_batch(), make_batch()], learner.agent.world
    torch.manual_seed(settings.resolve(None, "cpu", []).seed_for("update", 0, 0))
    for batch in batches:
        metrics, _ = learner.agent(batch)
        sum(value for name, value in metrics.items() if name.startswith("loss/")).backward()
    expected = parameters_to_vector(p.grad for p in world.parameters()) / 2
    learner.update(batches)
    torch.testing.assert_close(parameters_to_vector(p.grad for p in world.parameters()), expected)


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ("constant", [0.5, 1, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 1, 0.8, 0.2, 0.2]),
        ("cosine", [0.5, 1, 1, 0.882843, 0.2, 0.2]),
    ],
)
def test_schedules(schedule, rates):
    config = OptimizerConfig(rate=1.0, schedule=schedule, warmup_updates=2, final_share=0.2)
    optimizer = Optimizer(torch.nn.Linear(1, 1), config, run_updates=6)
    assert [optimizer.rate(update) for update in (0, 1, 2, 3, 6, 99)] == pytest.approx(rates)


@pytest.mark.parametrize(
    ("clipping", "clipped"),
    [("none", [3, 4]), ("norm", [0.3, 0.4]), ("value", [0.5, 0.5]), ("adaptive", [0.6, 0.8])],
)
def test_clipping(clipping, clipped):
    layer = torch.nn.Linear(2, 1, bias=False)
    layer.weight.data, layer.weight.grad = torch.tensor([[0.0, 2.0]]), torch.tensor([[3.0, 4.0]])
    assert Optimizer(layer, OptimizerConfig(clipping=clipping, clip_at=0.5), 0).clip() == 5
    assert layer.weight.grad[0].tolist() == pytest.approx(clipped)


def test_the_debug_check_names_a_network_that_stands_still():
    learner = make_learner({"check_updates": True, "critic_optimizer.rate": 0.0})
    with pytest.raises(BadUpdate, match="update 1 did not move critic"):
        learner.update([make_batch()])


def test_a_non_finite_behavior_loss_changes_nothing():
    learner = make_learner()
    learner.agent.behavior.actor.network[-1].bias.data[0] = torch.nan
    before = {name: tensor.numpy().tobytes() for name, tensor in learner.tensors().items()}
    with pytest.raises(
        BadUpdate, match=r"update 1: loss/actor.* is not finite; the batch is finite"
    ):
        learner.update([make_batch()])
    assert {name: tensor.numpy().tobytes() for name, tensor in learner.tensors().items()} == before


def test_a_policy_needs_a_reward_and_a_usable_action():
    with pytest.raises(InvalidInput, match="'reward'"):
        make_learner(fields={"state": FIELDS["state"]})
    with pytest.raises(InvalidInput, match="integers with declared classes"):
        make_learner(action=Field(np.dtype("int64"), (), "action"))


@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch", "ignore:The .grad attribute")
def test_compiled_steps_give_the_same_losses():
    batch, graphs = make_batch(), []

    def record(graph, inputs):
        graphs.append(graph)
        return graph.forward

    # Traced as usual, but with no C++ compiler to wait for.
    with torch.compiler.set_stance(force_backend=record):
        compiled, _ = make_learner({"compile": True}).update([batch])
    assert graphs
    assert compiled == pytest.approx(make_learner().update([batch])[0])
