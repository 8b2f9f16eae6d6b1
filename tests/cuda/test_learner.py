"""The learner on a device: the same results as on the CPU, and no waiting for it."""

import json
import warnings

import numpy as np
import pytest
import torch
from torch.nn.utils import parameters_to_vector

import replaysvc
from replaysvc.cli import main
from replaysvc_client import Field
from replaysvc_dreamer._config import settings
from replaysvc_dreamer._model import distributions, rssm
from replaysvc_dreamer._model.inputs import Inputs
from replaysvc_dreamer._train.devices import CudaGraph, HostCopy, choose_device
from replaysvc_dreamer._train.distributed import Ranks
from replaysvc_dreamer._train.learner import BadUpdate, Learner

NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
CPU, GPU = torch.device("cpu"), torch.device("cuda")
FIELDS = {
    "image": Field(np.dtype("uint8"), (16, 16, 3), "observation"),
    "state": Field(np.dtype("float32"), (3,), "observation"),
    "action": Field(np.dtype("int64"), (), "action", classes=5),
    "reward": Field(np.dtype("float32"), (), "extra"),
    "is_terminal": Field(np.dtype("bool"), (), "extra"),
}
BRIEF = {"behavior.horizon": 3, "model.deterministic": 64, "model.latents": 4}
for part in ("world", "actor", "critic"):
    BRIEF |= {f"{part}_optimizer.warmup_updates": 0, f"{part}_optimizer.rate": 1e-3}
EXACT = {"precision": "float32", "cuda_graph": False}


@pytest.fixture(autouse=True)
def torch_as_it_was():
    threads, benchmark = torch.get_num_threads(), torch.backends.cudnn.benchmark
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
    torch.use_deterministic_algorithms(False)
    torch.backends.cudnn.benchmark = benchmark


@pytest.fixture
def likeliest(monkeypatch):
    """Draws take their mode, so that devices with different generators can agree."""
    draw = distributions.draw_one_hot
    for module in (rssm, distributions):
        monkeypatch.setattr(module, "draw_one_hot", lambda probs, mode: draw(probs, True))


def make_learner(device, changes=None):
    config = settings.resolve(None, "size1m", [BRIEF, changes or {}])
    return Learner(Inputs.from_fields(FIELDS), config, Ranks(device), acts=True)


def make_arrays(seed, shape=(4, 5)):
    random = np.random.default_rng(seed)
    return {
        "image": random.integers(0, 2, (*shape, 16, 16, 3), np.uint8) * 40,
        "state": random.standard_normal((*shape, 3), np.float32),
        "action": random.integers(5, size=shape),
        "reward": random.random(shape, np.float32),
        "is_terminal": random.random(shape) < 0.1,
    }


def make_batch(seed, device):
    arrays = make_arrays(seed)
    arrays["is_first"] = np.roll(arrays["is_terminal"], 1, 1)
    return {name: torch.from_numpy(array).to(device) for name, array in arrays.items()}


def state(learner):
    return {name: tensor.cpu().numpy().tobytes() for name, tensor in learner.tensors().items()}


@NEEDS_GPU
@pytest.mark.usefixtures("likeliest")
def test_the_losses_and_gradients_are_the_cpus():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        wanted, found = (
            make_learner(device, EXACT).update([make_batch(0, device)])[0] for device in (CPU, GPU)
        )
    assert found == pytest.approx(wanted, rel=1e-2, abs=1e-3)


def test_latents_are_drawn_by_their_probabilities(device):
    probs = torch.tensor([0.1, 0.0, 0.6, 0.3], device=device)
    shares = distributions.draw_one_hot(probs.expand(40_000, 4)).mean(0)
    torch.testing.assert_close(shares, probs, atol=0.02, rtol=0)


@pytest.mark.parametrize("precision", ["auto", "bfloat16"])
def test_it_learns_one_batch(device, precision):
    learner, batch = make_learner(device, {"precision": precision}), make_batch(0, device)
    first, *_, last = [learner.update([batch])[0] for _ in range(6)]
    for term in ("image", "state", "reward"):
        assert last[f"loss/{term}"] < first[f"loss/{term}"]


@NEEDS_GPU
def test_a_graph_trains_as_eager_calls_do():
    eager, graphed = (make_learner(GPU, EXACT | {"cuda_graph": on}) for on in (False, True))
    assert isinstance(graphed._pass, CudaGraph)
    for seed in range(3):
        batches = [make_batch(2 * seed, GPU), make_batch(2 * seed + 1, GPU)]
        # Rounding that differs between two runs would otherwise add up, and change a draw.
        graphed.agent.load_state_dict(eager.agent.state_dict())
        wanted, found = (learner.update(batches)[0] for learner in (eager, graphed))
        assert found == pytest.approx(wanted, rel=1e-2, abs=1e-3)


@NEEDS_GPU
@pytest.mark.parametrize("graph", [False, True])
def test_an_update_does_not_wait_for_the_gpu(graph):
    learner, batch = make_learner(GPU, {"cuda_graph": graph}), make_batch(0, GPU)
    learner.update([batch])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode("error")
        try:
            update = learner.start([batch])
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert learner.finish(update)["loss"] > 0


def test_a_bad_update_and_the_one_behind_it_change_nothing(device):
    learner, good, bad = make_learner(device), make_batch(0, device), make_batch(1, device)
    bad["reward"][1, 2] = torch.nan
    learner.update([good])
    before = state(learner)
    first, _ = learner.start([bad]), learner.start([good])
    with pytest.raises(BadUpdate, match=r"update 2: loss/reward.*NaN or infinity in 'reward'"):
        learner.finish(first)
    assert state(learner) == before
    learner.update([good])
    assert learner.updates == 2 and state(learner) != before


def test_a_copy_to_the_host_waits_for_the_work_before_it(device):
    values = torch.eye(2048 if device.type == "cuda" else 8, device=device)
    for _ in range(20):
        values = values @ values
    assert HostCopy({"trace": values.trace()}).arrays()["trace"] == len(values)


@NEEDS_GPU
@pytest.mark.filterwarnings("ignore")
def test_compiled_steps_train_within_a_graph():
    learner, batch = make_learner(GPU, {"compile": True}), make_batch(0, GPU)
    before = parameters_to_vector(learner.agent.parameters()).detach()
    first, *_, last = [learner.update([batch])[0] for _ in range(6)]
    assert last["loss/state"] < first["loss/state"]
    assert not torch.equal(before, parameters_to_vector(learner.agent.parameters()))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_rank_takes_its_own_gpu(monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "1")
    with torch.cuda.device(0):
        assert choose_device("auto") == torch.device("cuda", 1)
        assert torch.cuda.current_device() == 1


@pytest.fixture
def train(tmp_path, monkeypatch):
    """Runs the command on a stored episode, and gives the checkpoint's weights."""
    monkeypatch.setattr("replaysvc_dreamer._report.reporter.draw_curves", lambda *_: None)

    def train(name, device, *options):
        store, logdir = tmp_path / f"{name}-store", tmp_path / name
        if not store.exists():
            with replaysvc.open(store) as client:
                client.dataset("train", fields=FIELDS).add_episode(make_arrays(0, (40,)))
        own = BRIEF | {"replay.ratio": 0, "replay.prefill": 1, "replay.latents": True}
        command = ["train", f"--store={store}", f"--logdir={logdir}", f"--device={device}"]
        command += ["--role=learner", "--preset=size1m", "--batch-size=4", "--length=5"]
        assert main([*command, *(f"--set={k}={v}" for k, v in own.items()), *options]) == 0
        with np.load(logdir / "checkpoint.npz") as file:
            return {key: file[key].tobytes() for key in file if key != "run/json"}

    return train


def test_a_run_goes_on_from_one_device_to_the_other(device, train, tmp_path):
    for updates, place in ((2, device), (3, CPU), (5, device)):
        train("moved", place, f"--updates={updates}", "--log-every=1")
    lines = (tmp_path / "moved/metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["update"] for line in lines] == [1, 2, 3, 4, 5]


def test_a_deterministic_run_repeats_itself(device, train):
    first, second = (train(name, device, "--updates=3", "--deterministic") for name in "ab")
    assert first == second
