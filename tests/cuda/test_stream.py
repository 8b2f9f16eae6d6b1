"""Batches on a device equal the host's in every cell, however far the GPU lags behind."""

import contextlib
import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import replaysvc
from replaysvc_client._read import tables
from replaysvc_client.torch import BatchStream, _device_tables, to_device
from support.cells import assert_same, rows

SHAPE, BATCHES = (4, 24), 12
# The large fields take 11 MB, in chunks of about 150 kB. The image compresses, and depth does not.
CACHES = {"roomy": 2**30, "full": 6_000_000, "none": 0}
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
needs_two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="no second GPU")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Sealed and unsealed rows, with text, float64, and a large field that some rows lack."""
    folder = tmp_path_factory.mktemp("store")
    fields = {"depth": {"dtype": "float64", "shape": [16, 20], "optional": True}}
    for numbers in ([0, 1], [2, 3]):
        with replaysvc.open(folder) as client:
            data = client.dataset("train", fields=fields)
            for number in numbers:
                episode = rows(number, 300, image=(48, 48, 3)) | {"note": [f"n{number}"] * 300}
                depth = np.random.default_rng(number).random((300, 16, 20))
                data.add_episode(episode | ({"depth": depth} if number else {}))
            if 3 in numbers:
                yield data


def keep_busy(device):
    """Queue some 20 ms of work, so that what follows it runs long after the host has gone on."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda._sleep(40_000_000)


def read(batch):
    return {name: v.clone() if torch.is_tensor(v) else v for name, v in batch.items()}


def on_host(batch):
    return {name: v.cpu().numpy() if torch.is_tensor(v) else v for name, v in batch.items()}


def consume(stream, count=BATCHES, before=keep_busy):
    """Copies of the next batches. Each batch is overwritten and freed while its copy is queued."""
    copies = []
    for batch in itertools.islice(stream, count):
        before(batch["image"].device)
        copies.append(read(batch))
        for name in ("image", "depth", "obs"):
            batch[name].fill_(7)
    return copies


def assert_right(batches, data, device, mode="stitch"):
    assert batches
    for index, batch in enumerate(batches):
        assert {v.device for v in batch.values() if torch.is_tensor(v)} == {
            torch.empty(0, device=device).device
        }
        assert_same(on_host(batch), data.sample(*SHAPE, seed=1, index=index, mode=mode))


def open_stream(data, device, cache_device, **options):
    return BatchStream(data, *SHAPE, seed=1, device=device, cache_device=cache_device, **options)


@pytest.mark.parametrize("cache", CACHES)
@pytest.mark.parametrize("on_device", [False, True], ids=["host cache", "device cache"])
def test_every_cell_is_right_behind_a_busy_device(data, device, on_device, cache):
    options = {"mode": "pad", "cache_bytes": CACHES[cache]}
    with open_stream(data, device, device if on_device else None, **options) as stream:
        batches = consume(stream)
    assert_right(batches, data, device, "pad")


@needs_gpu
@pytest.mark.parametrize("cache_device", [None, "cuda"])
def test_a_batch_is_not_read_before_its_late_copy(data, cache_device):
    with open_stream(data, "cuda", cache_device, cache_bytes=CACHES["full"]) as stream:

        def delay_the_next_copy(device):
            with stream._delivery._side.current():
                keep_busy(device)

        batches = consume(stream, before=delay_the_next_copy)
    assert_right(batches, data, "cuda")


@needs_gpu
@pytest.mark.parametrize("cache_device", [None, "cuda"])
def test_each_batch_may_be_taken_on_another_cuda_stream(data, cache_device):
    batches = []
    with open_stream(data, "cuda", cache_device, cache_bytes=CACHES["full"]) as stream:
        for own in [torch.cuda.Stream() for _ in range(3)] * 4:
            with torch.cuda.stream(own):
                batches += consume(stream, 1)
    torch.cuda.synchronize()
    assert_right(batches, data, "cuda")


@needs_gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("cache", CACHES)
@pytest.mark.parametrize("cache_device", [None, "cpu", "cuda"])
def test_taking_a_batch_does_not_wait_for_the_gpu(data, cache_device, cache):
    with open_stream(data, "cuda", cache_device, cache_bytes=CACHES[cache]) as stream:
        torch.cuda.set_sync_debug_mode("error")
        try:
            batches = consume(stream)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert_right(batches, data, "cuda")


@needs_gpu
@pytest.mark.parametrize("cache_device", [None, "cuda"])
def test_a_graph_can_be_captured_while_the_stream_works(data, cache_device):
    with open_stream(data, "cuda", cache_device, cache_bytes=CACHES["full"]) as stream:
        batches, graph = consume(stream, 1), torch.cuda.CUDAGraph()
        given = torch.zeros_like(batches[0]["image"])
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            # The capture lasts until the stream's threads have decoded the next batch.
            prefetcher = stream._stream._prefetcher
            prefetcher._done.wait_for(lambda: getattr(prefetcher._slots.get(1), "result", None))
            result = given.clone()
        for batch in itertools.islice(stream, BATCHES):
            keep_busy(given.device)
            given.copy_(batch["image"])
            graph.replay()
            batches.append(read(batch | {"image": result}))
    assert_right(batches, data, "cuda")


@pytest.mark.parametrize(
    ("target", "cache_device"),
    [
        pytest.param("cuda", "cpu", marks=needs_gpu),
        pytest.param("cpu", "cuda", marks=needs_gpu),
        pytest.param("cuda:1", "cuda:0", marks=needs_two_gpus),
        pytest.param("cuda:1", "cuda:1", marks=needs_two_gpus),
    ],
)
def test_the_cache_and_the_batches_may_be_on_any_devices(data, target, cache_device):
    with open_stream(data, target, cache_device, cache_bytes=CACHES["full"]) as stream:
        batches = consume(stream)
    assert_right(batches, data, target)


@pytest.mark.parametrize("on_device", [False, True], ids=["host cache", "device cache"])
def test_any_thread_gets_batches_on_the_gpu_that_the_stream_was_made_on(data, device, on_device):
    """A new thread's current GPU is the first, so this shows most where there is a second."""
    last = contextlib.nullcontext()
    if device.type == "cuda":
        last = torch.cuda.device(torch.cuda.device_count() - 1)
    with last:
        expected = torch.empty(0, device=device).device
        stream = open_stream(data, device, device if on_device else None)
    with stream, ThreadPoolExecutor(1) as thread:
        batches = thread.submit(consume, stream).result()
    assert_right(batches, data, expected)


def test_arrays_of_every_type_and_layout_arrive(device):
    kinds = "bool float16 float32 float64 int8 int16 int32 int64 uint8 uint16 uint32 uint64"
    cells = np.arange(24).reshape(2, 3, 4)
    arrays = {kind: cells.astype(kind) for kind in kinds.split()} | {
        "backwards": cells[::-1, :, ::2],
        "read-only": np.broadcast_to(cells, (2, 2, 3, 4)),
        "scalar": np.array(2.5),
        "empty": cells[:0],
        "text": np.array(["a", "b"], object),
    }
    assert_same(on_host(to_device(arrays, device)), arrays)


@needs_gpu
def test_an_array_may_change_while_its_copy_is_queued():
    device, array, arrived = torch.device("cuda"), np.empty(1 << 20, np.int32), []
    for number in range(8):
        keep_busy(device)
        array[:] = number
        arrived.append(to_device({"x": array}, device)["x"])
    assert [tensor.unique().tolist() for tensor in arrived] == [[number] for number in range(8)]


@pytest.mark.parametrize("cache_bytes", [2**28, 100_000])
def test_block_tables_are_gathered_on_the_device(tmp_path, device, monkeypatch, cache_bytes):
    monkeypatch.setattr(tables, "_FIRST_BYTES", 0)
    sent, send = [], _device_tables.to_tensor
    monkeypatch.setattr(
        _device_tables, "to_tensor", lambda a, to: sent.append(a.nbytes) or send(a, to)
    )
    with replaysvc.open(tmp_path) as client:
        data = client.dataset("train")
        for number in range(3):
            episode = rows(number, 300, image=(47, 47, 3))
            data.add_episode(
                episode | {"image": episode["image"] // 64, "depth": np.ones((300, 200))}
            )
            if number < 2:
                data.snapshot(str(number))
        with open_stream(data, device, device, mode="pad", cache_bytes=cache_bytes) as stream:
            batches = consume(stream, 40)
        assert_right(batches, data, device, "pad")
    # Each table crosses once, in two arrays. After that only plans do.
    assert sent and sum(size > 16 * SHAPE[0] * SHAPE[1] for size in sent) <= 2 * 2 * 2
