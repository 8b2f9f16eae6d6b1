"""BatchStream, and clients in other processes."""

import itertools
import multiprocessing
import pickle

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import replaysvc
from replaysvc_client import ReplayError, connect
from replaysvc_client.torch import BatchStream
from support.cells import assert_batch, assert_same, rows

# Forking a process that has threads is the point of these tests.
pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*:DeprecationWarning")


def arrays(batch):
    return {name: tensor.cpu().numpy() for name, tensor in batch.items()}


@pytest.mark.parametrize(
    "device",
    [
        "cpu",
        pytest.param(
            "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
        ),
    ],
)
def test_tensors_equal_the_samples_and_resume(data, device):
    data.add_episode(rows(1, 500))
    with BatchStream(data, 4, 16, device=device, seed=7) as stream:
        batches = list(itertools.islice(stream, 30)) + list(itertools.islice(stream, 2))
        state = stream.state_dict()
    with BatchStream(data, 4, 16, device=device) as stream:
        stream.load_state_dict(state)
        batches.append(next(iter(stream)))
    for index, batch in enumerate(batches):
        assert (batch["image"].dtype, batch["image"].device.type) == (torch.uint8, device)
        assert_same(arrays(batch), data.sample(4, 16, seed=7, index=index))


def test_each_rank_has_its_own_sequence(data, monkeypatch):
    data.add_episode(rows(1, 500))
    starts = []
    for rank in "0121":
        monkeypatch.setenv("RANK", rank)
        with BatchStream(data, 8, 2, seed=0) as stream:
            starts.append(tuple(next(iter(stream))["row"][:, 0].tolist()))
    assert len(set(starts)) == 3
    assert starts[1] == starts[3]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_each_loader_worker_has_its_own_sequence(server, method):
    with connect(server.url) as client:
        data = client.dataset("train")
        data.add_episode(rows(1, 500))
        with BatchStream(data, 8, 4, seed=0) as stream:
            next(iter(stream))
            loader = DataLoader(
                stream, batch_size=None, num_workers=2, multiprocessing_context=method
            )
            batches = [arrays(batch) for batch in itertools.islice(loader, 10)]
        assert data.info().steps == 499
    for batch in batches:
        assert_batch(batch)
    assert len({batch["row"].tobytes() for batch in batches}) == 10


def test_an_embedded_client_in_another_process_says_to_serve(tmp_path):
    def child():
        try:
            data.info()
        except ReplayError as error:
            sender.send(str(error))

    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe()
    with replaysvc.open(tmp_path) as client, receiver, sender:
        data = client.dataset("train", max_steps=10)
        with pytest.raises(ReplayError, match="replaysvc serve"):
            pickle.dumps(data)
        process = context.Process(target=child)
        process.start()
        process.join()
        assert receiver.poll()
        assert "replaysvc serve" in receiver.recv()


@pytest.mark.parametrize("persistent", [False, True])
def test_a_loaders_epochs_differ_and_follow_from_the_seed(server, persistent):
    def epochs(stream, count):
        loader = DataLoader(stream, None, num_workers=1, persistent_workers=persistent)
        return [[b["x"][0, 0].item() for b in itertools.islice(loader, 3)] for _ in range(count)]

    with connect(server.url) as client:
        data = client.dataset("train")
        data.add_episode({"x": np.arange(100_000)})
        first, second, resumed = (BatchStream(data, 1, 2, seed=0) for _ in range(3))
        expected = epochs(first, 3)
        assert len({x for epoch in expected for x in epoch}) == 9
        assert epochs(second, 2) == expected[:2]
        resumed.load_state_dict(second.state_dict())
        assert epochs(resumed, 1) == expected[2:]
