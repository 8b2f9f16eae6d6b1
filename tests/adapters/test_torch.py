"""BatchStream, Windows, and clients in other processes."""

import itertools
import multiprocessing
import pickle
import threading

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

import replaysvc
from replaysvc_client import Mixture, NotFound, ReplayError, connect
from replaysvc_client.torch import BatchStream, Windows, _delivery, _devices
from replaysvc_core.requests import ReadWindows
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


@pytest.fixture
def wide(tmp_path):
    """A dataset with a small and a large float64 field, and a dozen chunks of images."""
    with replaysvc.open(tmp_path) as client:
        fields = {"small": {"dtype": "float64", "shape": [], "optional": True}}
        fields["large"] = {"dtype": "float64", "shape": [128], "optional": True}
        data, noise = client.dataset("train", fields=fields), np.random.default_rng(0)
        floats = {"small": noise.random(1500), "large": noise.random((1500, 128))}
        data.add_episode(rows(1, 1500) | floats)
        yield data


@pytest.mark.parametrize("cache_device", [None, "cpu", "meta"])
def test_every_field_lands_on_the_device(wide, cache_device):
    with BatchStream(wide, 4, 16, device="meta", cache_device=cache_device) as stream:
        for batch in itertools.islice(stream, 3):
            assert {tensor.device.type for tensor in batch.values()} == {"meta"}
            assert batch["image"].shape == (4, 16, 20, 20, 3)


@pytest.mark.parametrize("cache_device", [None, "cpu"])
def test_float64_is_narrowed_for_a_device_without_it(wide, monkeypatch, cache_device):
    monkeypatch.setattr(_devices, "_WITHOUT_FLOAT64", {"cpu"})
    with BatchStream(wide, 4, 16, seed=0, cache_device=cache_device) as stream:
        for index, batch in zip(range(3), stream, strict=False):
            expected = wide.sample(4, 16, seed=0, index=index)
            expected |= {name: expected[name].astype(np.float32) for name in ("small", "large")}
            assert_same(arrays(batch), expected)


@pytest.mark.parametrize("cache_bytes", [2**30, 1_000_000, 0])
def test_a_field_is_at_most_one_copy_made_by_the_caller(wide, monkeypatch, cache_bytes):
    copies, copy = [], _devices.to_tensor

    def recording(array, device):
        copies.append((threading.current_thread(), array.nbytes))
        return copy(array, device)

    for module in (_devices, _delivery):
        monkeypatch.setattr(module, "to_tensor", recording)
    options = {"fields": ["image"], "cache_bytes": cache_bytes, "seed": 0}
    with BatchStream(wide, 16, 16, device="meta", cache_device="meta", **options) as stream:
        for batch in itertools.islice(stream, 12):
            assert {thread for thread, _ in copies} <= {threading.current_thread()}
            largest = max((size for _, size in copies), default=0)
            assert len(copies) <= len(batch)
            copies.clear()
    # By now a cache with room has every frame.
    assert (largest < 1200) == (cache_bytes == 2**30)


@pytest.mark.parametrize(("started", "expected"), [(True, "cuda:3"), (False, "cuda")])
def test_cuda_means_the_current_gpu_once_one_is_chosen(wide, monkeypatch, started, expected):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: started)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    stream = BatchStream(wide, 4, 16, device="cuda", cache_device="cuda")
    assert stream._device == stream._cache_device == torch.device(expected)
    assert BatchStream(wide, 4, 16, device="cuda:1")._device == torch.device("cuda:1")


@pytest.mark.parametrize("prefetch", [0, None])
def test_a_device_cache_serves_a_field_that_another_source_has_as_rows(tmp_path, prefetch):
    with replaysvc.open(tmp_path) as client:
        # Rows this small are kept in chunks only as JPEG.
        parts = [client.dataset("a", fields={"image": {"codec": "jpeg"}}), client.dataset("b")]
        for number, part in enumerate(parts):
            part.add_episode(rows(number, 40, image=(8, 8, 3)))
        mixture = Mixture({parts[0]: 3, parts[1]: 1})
        with BatchStream(mixture, 2, 4, seed=0, cache_device="cpu", prefetch=prefetch) as stream:
            for index, batch in zip(range(20), stream, strict=False):
                assert_same(arrays(batch), mixture.sample(2, 4, seed=0, index=index))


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


def starts(batches):
    return [
        pair
        for batch in batches
        for pair in zip(batch["episode"][:, 1].tolist(), batch["row"][:, 1].tolist(), strict=True)
    ]


def test_an_epoch_of_windows_has_each_start_once(data):
    lengths = (3, 1, 30, 9)
    for number, count in enumerate(lengths):
        data.add_episode(rows(number, count), tags={"odd": number % 2})
    windows = Windows(data, 4, context=1, offsets={"image": [-1, 0]}, fill="edge")
    data.add_episode(rows(9, 5))
    every = [(e, row) for e, count in enumerate(lengths) for row in range(count - 1)]
    assert starts(DataLoader(windows, 7)) == every
    shuffled = starts(DataLoader(windows, 7, shuffle=True, num_workers=2))
    assert sorted(shuffled) == every != shuffled
    ranks = [DataLoader(windows, 5, sampler=DistributedSampler(windows, 3, n)) for n in range(3)]
    assert sorted(pair for rank in ranks for pair in starts(rank)) == every
    last = windows[-1]
    assert last["row"].tolist() == [6, 7, 8, 8, 8]
    assert last["sample/mask"].tolist() == [True, True, True, False, False]
    assert np.array_equal(last["image"], rows(3, 8, 6)["image"])
    with pytest.raises(IndexError, match="39"):
        windows[39]
    whole = Windows(data, 4, context=1, mode="within", tags="odd=1")
    assert starts(DataLoader(whole, 9)) == [(3, row) for row in range(6)]


def test_a_batch_of_windows_is_one_request_and_an_erased_one_raises(data, monkeypatch):
    for number in range(2):
        data.add_episode(rows(number, 3), id=str(number))
    windows, read, calls = Windows(data, 2), data._channel.send, []
    monkeypatch.setattr(data._channel, "send", lambda *a, **k: calls.append(a) or read(*a, **k))
    (batch,) = DataLoader(windows, 4)
    reads = [request for request, *_ in calls if isinstance(request, ReadWindows)]
    assert (len(reads), batch["sample/mask"].all().item()) == (1, True)
    data.delete_episode("0")
    with pytest.raises(NotFound, match="no longer holds all rows of 2"):
        list(DataLoader(windows, 4))


def test_windows_that_a_caller_changes_are_collated_as_changed(data):
    data.add_episode({"obs": np.arange(24.0).reshape(6, 2, 2)})
    windows, collate = Windows(data, 2, mode="within"), torch.utils.data.default_collate

    def replace(items):
        items[1]["obs"] = items[1]["obs"] + 100

    for change in (
        len,
        replace,
        list.reverse,
        list.pop,
        lambda items: items[2]["obs"].zero_(),
        lambda items: items[0]["obs"].transpose_(1, 2),
    ):
        change(items := windows.__getitems__([3, 0, 1]))
        assert torch.equal(collate(items)["obs"], torch.stack([item["obs"] for item in items]))
