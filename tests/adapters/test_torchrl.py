"""The real TorchRL on our buffer, with its own buffer filled beside it as the oracle."""

import collections
import functools
import multiprocessing

import pytest
import torch
from tensordict import NonTensorStack, TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torchrl.collectors import Collector, MultiSyncCollector
from torchrl.data import LazyTensorStorage, SliceSampler, TensorDictReplayBuffer
from torchrl.envs import GymEnv, SerialEnv, StepCounter, TransformedEnv
from torchrl.envs.transforms import MultiStepTransform
from torchrl.modules import MLP, ProbabilisticActor, QValueActor, TanhNormal, ValueOperator
from torchrl.objectives import DQNLoss, HardUpdate, SACLoss, SoftUpdate
from torchrl.trainers.algorithms import DQNTrainer, SACTrainer

from replaysvc_client import InvalidInput
from replaysvc_client.torchrl import ReplayBuffer
from support.laws import follows

pytestmark = pytest.mark.filterwarnings("ignore")


def cartpole():
    return TransformedEnv(GymEnv("CartPole-v1"), StepCounter(14))


def collect(envs=2, frames=120, **options):
    env = SerialEnv(envs, cartpole) if envs > 1 else cartpole()
    env.set_seed(0)
    torch.manual_seed(0)
    collector = Collector(env, frames_per_batch=20, total_frames=frames, **options)
    batches = [batch if batch is None else batch.clone() for batch in collector]
    collector.shutdown()
    return batches


def distinct(sample, length=1):
    """The type and shape of each key, and how often each stretch of `length` transitions came."""
    sample = sample.exclude("index").flatten_keys()
    kinds = {key: (value.dtype, value.shape[1:]) for key, value in sample.items()}
    cells = [sample[key].reshape(len(sample) // length, -1).double() for key in sorted(kinds)]
    return kinds, collections.Counter(map(tuple, torch.cat(cells, 1).tolist()))


@pytest.fixture
def make(server):
    made = []
    yield lambda **options: made.append(ReplayBuffer(server.url, "run", **options)) or made[-1]
    for buffer in made:
        buffer.close()


@pytest.mark.parametrize("envs", [1, 2, 10])
def test_samples_equal_the_stock_buffers(make, client, envs):
    ours, stock = make(batch_size=6000), TensorDictReplayBuffer(storage=LazyTensorStorage(1000))
    for batch in collect(envs):
        ours.extend(batch)
        stock.extend(batch.reshape(-1))
    assert len(ours) == len(stock) == ours.write_count == 120
    (kinds, counts), (their_kinds, theirs) = distinct(sample := ours.sample()), distinct(stock[:])
    assert kinds == their_kinds
    assert follows(counts, {key: count / 120 for key, count in theirs.items()})
    assert distinct(ours[:]) == (kinds, theirs)
    assert (ours[sample["index"][:9]] == sample[:9]).all()
    info = client.dataset("run").info()
    assert info.episodes == len(stock[:]["collector", "traj_ids"].unique())


def test_slices_equal_the_slice_samplers(make):
    sampler = SliceSampler(slice_len=5, traj_key=("collector", "traj_ids"))
    ours = make(slice_len=5)
    stock = TensorDictReplayBuffer(storage=LazyTensorStorage(1000), sampler=sampler)
    for batch in collect(1):
        ours.extend(batch)
        stock.extend(batch)
    sample, theirs = ours.sample(15_000), stock.sample(15_000)
    assert sample["index"].shape == theirs["index"].shape
    (kinds, counts), (their_kinds, theirs) = distinct(sample, 5), distinct(theirs, 5)
    assert (kinds, counts.keys()) == (their_kinds, theirs.keys())
    with pytest.raises(InvalidInput, match="multiple of 5"):
        ours.sample(12)


@pytest.mark.parametrize("whole", [True, False])
def test_a_collector_fills_it(make, client, whole):
    ours = make()
    assert collect(replay_buffer=ours, extend_buffer=whole) == [None] * 6
    expected = torch.cat([batch.reshape(-1) for batch in collect()])
    keys = "observation", "action", ("next", "observation"), ("next", "truncated")
    assert distinct(ours[:].select(*keys)) == distinct(expected.select(*keys))
    assert client.dataset("run").info().episodes == len(expected["collector", "traj_ids"].unique())


@pytest.mark.thorough
def test_collectors_in_other_processes_fill_it_and_empty_nothing(make, request):
    multiprocessing.set_start_method("spawn", force=True)
    request.addfinalizer(lambda: multiprocessing.set_start_method(None, force=True))
    ours = make()
    ours.extend(collect(1, 20)[0])
    makers = [functools.partial(TransformedEnv, GymEnv("CartPole-v1"), StepCounter(14))] * 2
    collector = MultiSyncCollector(makers, frames_per_batch=20, total_frames=40, replay_buffer=ours)
    list(collector)
    collector.shutdown()
    held = ours[:]
    assert len(held) == 60
    assert (held["next", "step_count"] == held["step_count"] + 1).all()


def fill(buffer, orders, answers):
    for batch in iter(orders.get, None):
        answers.put(buffer.extend(batch))


def test_a_child_process_follows_a_load_and_a_reset(make):
    ours, context, batch = make(), multiprocessing.get_context("fork"), steps()
    orders, answers = context.SimpleQueue(), context.Queue()
    context.Process(target=fill, args=(ours, orders, answers), daemon=True).start()
    state = ours.state_dict()
    for change, held in (
        (list, 10),
        (list, 20),
        (lambda: ours.load_state_dict(state), 10),
        (ours.empty, 10),
    ):
        change()
        orders.put(batch)
        answers.get(timeout=60)
        assert len(ours) == held
    orders.put(None)


def steps(**more):
    obs, no = torch.arange(11.0)[:, None], torch.zeros(10, 1, dtype=torch.bool)
    flags = dict.fromkeys(("done", "terminated", "truncated"), no)
    after = {"observation": obs[1:], "reward": obs[1:], **flags}
    return TensorDict(
        {"observation": obs[:-1], "action": -obs[:-1], **flags, **more, "next": after}, 10
    )


def test_it_takes_what_the_stock_buffer_takes_or_names_what_it_refuses(make):
    ours = make(storage=LazyTensorStorage(50), transform=MultiStepTransform(3, 0.9), prefetch=2)
    stock = TensorDictReplayBuffer(
        storage=LazyTensorStorage(50), transform=MultiStepTransform(3, 0.9)
    )
    for buffer in (ours, stock):
        for step in steps(loc=torch.rand(10, 1, generator=torch.manual_seed(0)).bfloat16()).split(
            1
        ):
            buffer.extend(step)
    assert distinct(ours[:]) == distinct(stock[:])
    ours = make()
    ours.empty()
    ours.extend(steps(task=NonTensorStack(*"abcdefghij")))
    sample = ours.sample(30)
    assert list(sample["task"]) == ["abcdefghij"[int(n)] for n in sample["observation"]]
    with pytest.raises(InvalidInput, match="'info' holds neither"):
        ours.extend(steps(info=NonTensorStack(*[{1}] * 10)))
    for keyword in ("sampler", "collate_fn"):
        with pytest.raises(InvalidInput, match=keyword):
            make(**{keyword: list})


def test_extend_takes_first_priorities(make):
    ours, errors = make(prioritized=True, alpha=1, reduction="mean"), torch.rand(10, 2)
    ours.extend(steps(td_error=errors))
    law = dict(enumerate((errors.sum(1) / errors.sum()).double().tolist()))
    law = {key: share / sum(law.values()) for key, share in law.items()}
    assert follows(collections.Counter(ours.sample(9000)["observation"].ravel().tolist()), law)


def dqn():
    env = GymEnv("CartPole-v1")
    policy = QValueActor(torch.nn.Linear(4, 2), spec=env.action_spec)
    return DQNTrainer, env, policy, DQNLoss(policy, action_space=env.action_spec)


def sac():
    env, layers = GymEnv("Pendulum-v1"), [torch.nn.Linear(3, 2), NormalParamExtractor()]
    head = TensorDictModule(torch.nn.Sequential(*layers), ["observation"], ["loc", "scale"])
    policy = ProbabilisticActor(
        head, ["loc", "scale"], spec=env.action_spec, distribution_class=TanhNormal
    )
    critic = ValueOperator(MLP(4, 1, num_cells=[4]), ["observation", "action"])
    return SACTrainer, env, policy, SACLoss(policy, critic)


@pytest.mark.parametrize("parts", [dqn, sac])
def test_torchrls_own_trainers_learn_from_it(make, parts):
    (kind, env, policy, loss), ours = parts(), make(batch_size=8, prioritized=True)
    before = [parameter.detach().clone() for parameter in policy.parameters()]
    kind(
        collector=Collector(env, policy, frames_per_batch=20, total_frames=40),
        total_frames=40,
        frame_skip=1,
        optim_steps_per_batch=2,
        loss_module=loss,
        optimizer=torch.optim.Adam(loss.parameters()),
        replay_buffer=ours,
        target_net_updater=SoftUpdate(loss, eps=0.9),
        progress_bar=False,
        enable_logging=False,
    ).train()
    assert len(ours) == 40
    assert not any(map(torch.equal, before, policy.parameters()))


def test_a_loss_sets_priorities(make):
    ours = make(batch_size=20_000, prioritized=True, alpha=0.5, beta=0.4)
    ours.extend(collect(1, 20)[0])
    actor = QValueActor(torch.nn.Linear(4, 2), in_keys=["observation"], action_space="one-hot")
    HardUpdate(loss := DQNLoss(actor, action_space="one-hot"), value_network_update_interval=1)
    loss(sample := ours.sample())["loss"].backward()
    ours.update_tensordict_priority(sample)
    errors = dict(zip(sample["index"].tolist(), sample["td_error"].ravel().tolist(), strict=True))
    # Batches that were fetched before the update go with their stream.
    ours.close()
    sample, info = ours.sample(return_info=True)
    chances = {index: (error + 1e-8) ** 0.5 for index, error in errors.items()}
    law = {index: chance / sum(chances.values()) for index, chance in chances.items()}
    assert follows(collections.Counter(sample["index"].tolist()), law)
    drawn = torch.tensor([law[index] for index in sample["index"].tolist()])
    torch.testing.assert_close(info["priority_weight"], (drawn / drawn.min()) ** -0.4)


def test_its_state_names_its_dataset(make, server, tmp_path):
    ours, other = make(), ReplayBuffer(server.url)
    ours.extend(collect(1, 20)[0])
    ours.dumps(tmp_path)
    other.loads(tmp_path)
    other.append_transform(lambda sample: sample.set("twice", 2 * sample["observation"]))
    assert torch.equal(other[:]["twice"], 2 * ours[:]["observation"])
    with pytest.raises(IndexError):
        other[torch.tensor([10**6])]
    with pytest.raises(InvalidInput, match="takes transitions"):
        other.extend(TensorDict({"x": torch.zeros(3)}, 3))
    ours.close()
    other.empty()
    assert len(other) == 0
    other.close()


def test_a_text_field_is_passed_over(make, client):
    client.dataset("run").add_episode({"obs": [1.0, 2.0], "task": ["stack", "stack"]})
    sample = make(batch_size=1).sample()
    assert (sample["obs"].item(), sample["next", "obs"].item(), "task" in sample) == (1, 2, False)
