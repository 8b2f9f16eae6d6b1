"""The chunk cache changes what is sent, and never what a batch holds."""

import itertools
import tracemalloc

import numpy as np
import pytest
import torch

import replaysvc
from replaysvc_client import connect
from replaysvc_client._read import frames
from replaysvc_client.torch import BatchStream
from replaysvc_core import assemble
from support.cells import assert_batch, assert_same, rows
from support.server import Server

GPU = pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))


@pytest.fixture
def mixed(store):
    """Sealed and unsealed rows, two large fields, and one of them absent from some rows."""
    depth = {"depth": {"dtype": "float32", "shape": [16, 20], "optional": True}}
    store.client.dataset("train", fields=depth).add_episode(rows(0, 700))
    data = store.restart().dataset("train")
    for number in range(1, 4):
        noise = np.random.default_rng(number).random((200, 16, 20), np.float32)
        data.add_episode(rows(number, 200) | {"depth": noise})
    return data


@pytest.fixture
def sent_chunks(monkeypatch):
    """The keys of the image chunks that streams receive from now on, with a plan or after it."""
    keys, unpack = [], assemble.unpack_chunks

    def recording(chunks, name):
        keys.extend(chunks.keys.tolist() if name == "image" else ())
        return unpack(chunks, name)

    for module in (assemble, frames):
        monkeypatch.setattr(module, "unpack_chunks", recording)
    return keys


def test_batches_are_identical_with_any_cache(mixed):
    for mode, cache_bytes in itertools.product(
        ("stitch", "pad"), (0, 1, 500_000, 2_000_000, 2**30)
    ):
        with mixed.stream(4, 50, seed=1, mode=mode, cache_bytes=cache_bytes) as stream:
            for index in range(15):
                assert_same(next(stream), mixed.sample(4, 50, seed=1, index=index, mode=mode))


@pytest.mark.parametrize("cache_device", ["cpu", GPU])
def test_batches_are_identical_with_the_cache_on_a_device(mixed, cache_device):
    for mode, cache_bytes in (("stitch", 2**30), ("pad", 2_000_000), ("stitch", 0)):
        options = {"device": cache_device, "cache_device": cache_device, "cache_bytes": cache_bytes}
        with BatchStream(mixed, 4, 50, seed=1, mode=mode, **options) as stream:
            for index, batch in zip(range(15), stream, strict=False):
                arrays = {name: tensor.cpu().numpy() for name, tensor in batch.items()}
                assert_same(arrays, mixed.sample(4, 50, seed=1, index=index, mode=mode))
                batch["image"].zero_()


@pytest.mark.parametrize(("cache_bytes", "once"), [(2**30, True), (600_000, True), (0, False)])
def test_a_chunk_is_sent_once_while_it_fits(data, sent_chunks, cache_bytes, once):
    data.add_episode(rows(1, 3000))
    with data.stream(8, 64, cache_bytes=cache_bytes, prefetch=0) as stream:
        for _ in range(100):
            assert_batch(next(stream))
    assert len(set(sent_chunks)) >= 24
    assert (len(sent_chunks) == len(set(sent_chunks))) == once


def test_direct_reads_leave_room_for_the_chunks_that_are_in_no_file(tmp_path, sent_chunks):
    with replaysvc.open(tmp_path) as client:
        # Which chunks are kept decoded depends on their keys, which differ between datasets.
        for number in range(12):
            data = client.dataset(str(number))
            data.add_episode(rows(1, 3000))
            with data.stream(8, 64, cache_bytes=600_000) as stream:
                for _ in range(20):
                    next(stream)
    assert len(sent_chunks) == len(set(sent_chunks)) > 200


def test_a_chunk_that_goes_after_planning_causes_a_redraw(data, monkeypatch):
    def late(fetcher, reply, chunks=frames.Frames.gathers):
        replace()
        return chunks(fetcher, reply)

    def replace():
        if data.info().total_episodes == 1:
            data.add_episode(rows(2, 100))
            data.delete_episode("old")

    data.add_episode(rows(1, 100), id="old")
    monkeypatch.setattr(frames.Frames, "gathers", late)
    with data.stream(4, 16, seed=0, prefetch=0) as stream:
        assert_same(next(stream), data.sample(4, 16, seed=0))
    assert data.info().total_episodes == 2


def test_a_restarted_server_cannot_be_answered_from_the_old_ones_chunks(tmp_path):
    with Server(tmp_path) as server, connect(server.url) as client:
        data = client.dataset("train")
        with data.stream(4, 16, prefetch=0) as stream:
            # Each time, the new process gives its first chunk the same key.
            for number in range(2):
                episode = data.add_episode(rows(number, 100))
                assert_batch(next(stream))
                data.delete_episode(episode)
                server.stop()
                server.start()


def test_erased_chunks_do_not_fill_the_cache(server):
    with connect(server.url) as client:
        data = client.dataset("train", max_steps=2000)
        with data.stream(16, 128, prefetch=0) as stream:
            tracemalloc.start()
            try:
                for number in range(40):
                    data.add_episode(rows(number, 2000))
                    next(stream)
                assert 15e6 < tracemalloc.get_traced_memory()[0] < 30e6
            finally:
                tracemalloc.stop()
