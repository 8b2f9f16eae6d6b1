"""What a GPU asks of the learner, checked on a CPU. `tests/cuda` has the tests for a real one."""

import contextlib
import json
import subprocess
import sys
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from replaysvc_client import Field, ReplayError
from replaysvc_dreamer._config import settings
from replaysvc_dreamer._model import distributions
from replaysvc_dreamer._model.inputs import Inputs
from replaysvc_dreamer._model.networks import Norm
from replaysvc_dreamer._train import devices
from replaysvc_dreamer._train.distributed import Ranks, _interface_towards
from replaysvc_dreamer._train.learner import Learner

FLOAT = np.dtype("float32")
FIELDS = {
    "image": Field(np.dtype("uint8"), (8, 8, 3), "observation"),
    "state": Field(FLOAT, (3,), "observation"),
    "action": Field(FLOAT, (2,), "action"),
    "reward": Field(FLOAT, (), "extra"),
    "is_terminal": Field(np.dtype("bool"), (), "extra"),
}
BRIEF = {"behavior.horizon": 3, "model.deterministic": 16, "model.latents": 2}


def make_learner(device="cpu", preset="size1m", changes=None):
    config = settings.resolve(None, preset, [BRIEF, changes or {}])
    return Learner(Inputs.from_fields(FIELDS), config, Ranks(torch.device(device)), acts=True)


def make_batch(device="cpu", length=3):
    batch = {
        "image": torch.randint(256, (2, length, 8, 8, 3), dtype=torch.uint8),
        "state": torch.randn(2, length, 3),
        "action": torch.rand(2, length, 2),
        "reward": torch.rand(2, length),
        "is_terminal": torch.rand(2, length) < 0.3,
        "is_first": torch.rand(2, length) < 0.3,
    }
    return {name: values.to(device) for name, values in batch.items()}


class Recorder(TorchDispatchMode):
    """Notes each of torch's operations, and can run them again as a CUDA graph does."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        self.calls.append((function, arguments, options or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        """No Python of the recorded function runs, and results land in the recorded tensors."""
        for function, arguments, options, result in self.calls:
            if function.is_view or function is torch.ops.aten._unsafe_view.default:
                continue
            again = function(*arguments, **options)
            for old, new in zip(tree_leaves(result), tree_leaves(again), strict=True):
                if isinstance(old, torch.Tensor) and old is not new:
                    old.copy_(new)


@pytest.mark.parametrize("preset", ["size1m", "cpu"])
def test_an_update_neither_reads_from_its_device_nor_copies_to_it(preset):
    """A tensor on `meta` has no values, so reading one raises."""
    learner, batch = make_learner("meta", preset), make_batch("meta")
    with Recorder() as recorder:
        learner.start([batch])
    assert learner.updates == 1 and len(recorder.calls) > 1000
    for function, *operands in recorder.calls:
        assert "cumsum" not in str(function), "it is refused by --deterministic on CUDA"
        tensors = [item for item in tree_leaves(operands) if isinstance(item, torch.Tensor)]
        assert all(tensor.is_meta for tensor in tensors), function


def test_the_draw_of_other_devices_follows_the_probabilities():
    class Elsewhere(torch.Tensor):
        is_cpu = False

    probs = torch.tensor([0.1, 0.0, 0.6, 0.3])
    with Recorder() as recorder:
        drawn = distributions.draw_one_hot(probs.expand(20_000, 4).as_subclass(Elsewhere))
    assert any("exponential" in str(call[0]) for call in recorder.calls)
    assert drawn.mean(0).tolist() == pytest.approx(probs.tolist(), abs=0.02)


@pytest.fixture
def graphs(monkeypatch):
    """Stands in for CUDA's graphs, and gives those that have been made."""
    made = []
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: made.append(Recorder()) or made[-1])
    monkeypatch.setattr(torch.cuda, "graph", lambda graph, **options: graph)
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    for name in ("Stream", "current_stream", "current_device"):
        monkeypatch.setattr(torch.cuda, name, mock.Mock())
    fork_rng = torch.random.fork_rng
    monkeypatch.setattr(torch.random, "fork_rng", lambda devices: fork_rng([]))
    return made


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_recorded_pass_trains_exactly_as_the_function_does(graphs, precision):
    changes = {"precision": precision, "world_optimizer.warmup_updates": 0}
    eager, graphed = make_learner(changes=changes), make_learner(changes=changes)
    graphed._pass = devices.CudaGraph(graphed._pass)
    for length in (3, 3, 2):
        batches = [make_batch(length=length), make_batch(length=length)]
        (wanted, outcomes), (found, replayed) = (item.update(batches) for item in (eager, graphed))
        assert found == wanted
        torch.testing.assert_close(replayed, outcomes, rtol=0, atol=0)
    torch.testing.assert_close(graphed.tensors(), eager.tensors(), rtol=0, atol=0)
    assert len(graphs) == 2


def test_a_failed_recording_names_the_way_round(graphs, monkeypatch):
    monkeypatch.setattr(torch.cuda, "graph", mock.Mock(side_effect=RuntimeError("not permitted")))
    with pytest.raises(ReplayError, match=r"set cuda_graph=false \(not permitted\)"):
        devices.CudaGraph(dict)(make_batch())


def test_mixed_precision_casts_a_weight_once_and_not_at_each_step():
    def casts(length):
        learner = make_learner(changes={"precision": "bfloat16"})
        matrices = {p.data_ptr() for p in learner.agent.parameters() if p.ndim > 1}
        with Recorder() as recorder:
            learner.start([make_batch(length=length)])
        copies = (call[1][0] for call in recorder.calls if "_to_copy" in str(call[0]))
        return sum(tensor.data_ptr() in matrices for tensor in copies)

    assert 0 < casts(2) == casts(5)


@pytest.mark.parametrize(
    ("name", "chosen"), [("auto", "cuda:3"), ("cuda", "cuda:3"), ("cuda:1", "cuda:1")]
)
def test_a_rank_touches_no_gpu_but_its_own(monkeypatch, name, chosen):
    calls = mock.Mock()
    monkeypatch.setenv("LOCAL_RANK", "3")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "set_device", calls.set_device)
    monkeypatch.setattr(torch, "zeros", calls.zeros)
    device = devices.choose_device(name)
    assert device == torch.device(chosen)
    assert calls.method_calls == [mock.call.set_device(device), mock.call.zeros(1, device=device)]


@pytest.mark.parametrize(
    ("device", "capability", "dtype"),
    [("cuda", (9, 0), "bfloat16"), ("cuda", (7, 5), "float32"), ("cpu", (9, 0), "float32")],
)
def test_auto_is_bfloat16_where_a_gpu_has_it(monkeypatch, device, capability, dtype):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    config = settings.resolve(None, "size12m", [])
    assert devices.compute_dtype(config, torch.device(device)) == getattr(torch, dtype)


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere gloo chooses")
def test_ranks_on_one_machine_meet_on_loopback():
    assert _interface_towards(["127.0.1.1", "127.0.0.1"]) == "lo"
    assert _interface_towards(["127.0.1.1", ""]) is None


def test_the_gpu_check_reports_a_part_that_fails(tmp_path):
    report = tmp_path / "report.json"
    command = [sys.executable, "-m", "benchmarks.gpu_check", f"--output={report}"]
    command += ["--device=abacus", "--only=stream"]
    assert subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True).returncode
    written = json.loads(report.read_text())
    assert not written["ok"] and "cannot use device 'abacus'" in written["stream"]["output"]


@pytest.mark.parametrize("device", ["auto", "cpu"])
def test_a_run_on_the_cpu_is_never_called_a_gpu_check(tmp_path, device):
    if device == "auto" and devices.choose_device("auto").type != "cpu":
        pytest.skip("there is a GPU")
    report = tmp_path / "report.json"
    command = [sys.executable, "-m", "benchmarks.gpu_check", f"--output={report}"]
    command += [f"--device={device}", "--only=machine"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert "no GPU" in done.stdout and "Passed" not in done.stdout
    assert done.returncode == (device == "auto") and not json.loads(report.read_text()).get("ok")


def test_a_gpu_that_torch_cannot_use_is_named_and_not_passed_over(monkeypatch):
    def too_old():
        warnings.warn("CUDA initialization:\nThe NVIDIA driver is too old", stacklevel=1)
        return False

    monkeypatch.setattr(torch.cuda, "is_available", too_old)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with pytest.raises(ReplayError, match=r"driver is too old.*--device cpu"):
        devices.choose_device("auto")
    assert devices.choose_device("cpu").type == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert devices.choose_device("auto").type != "cuda"


def test_a_failed_exchange_gives_the_librarys_whole_reason(monkeypatch):
    failure = RuntimeError("NCCL error in: a file\nLast error:\nDuplicate GPU detected")
    monkeypatch.setattr(torch.distributed, "broadcast", mock.Mock(side_effect=failure))
    ranks = Ranks(torch.device("cpu"))
    ranks._votes = object()
    with pytest.raises(ReplayError, match=r"NCCL error in: a file .* Duplicate GPU"):
        ranks.copy_from_leader([torch.zeros(1)])


def test_rms_norm_does_not_round_its_weight_under_autocast():
    norm = Norm(4, "rms")
    norm.weight.data.fill_(1.001)
    with torch.autocast("cpu", torch.bfloat16):
        assert norm(torch.full((1, 4), 8.0, dtype=torch.bfloat16)).tolist() == [
            pytest.approx([1.001] * 4, abs=1e-4)
        ]
