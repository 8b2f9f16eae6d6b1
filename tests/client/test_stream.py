"""Streams: position, ownership of batches, and reading while the dataset changes."""

import gc
import itertools
import threading
import time
import types
import weakref

import numpy as np
import pytest

from replaysvc_client import InvalidInput, ReplayError, SampleTimeout
from replaysvc_client._read import prefetch
from support.cells import assert_batch, assert_episode, assert_same, one_row, rows
from support.server import wait_until


@pytest.fixture
def filled(data):
    for number in range(5):
        data.add_episode(rows(number, 100 + 50 * number), id=str(number))
    return data


def stream_threads():
    return [thread for thread in threading.enumerate() if thread.name == "replaysvc-stream"]


def test_saved_state_counts_consumed_batches(filled):
    with filled.stream(4, 16, prefetch=8) as stream:
        for _ in range(4):
            next(stream)
        state = stream.state_dict()
        fifth = next(stream)
        stream.load_state_dict(state)
        assert_same(next(stream), fifth)
        with pytest.raises(InvalidInput, match="seed and an index"):
            stream.load_state_dict({})
    with filled.stream(4, 16) as stream:
        stream.load_state_dict(state)
        assert_same(next(stream), fifth)
    assert_same(filled.sample(4, 16, seed=state["seed"], index=4), fifth)


def test_nothing_is_fetched_before_the_first_next(data):
    data.add_episode(rows(1, 10), id="old")
    with data.stream(8, 4) as stream:
        time.sleep(0.1)
        data.add_episode(rows(2, 10))
        data.delete_episode("old")
        assert (next(stream)["episode"] == 2).all()


def test_a_batch_is_the_callers(filled):
    with filled.stream(4, 64, seed=0) as stream:
        views = [next(stream)["image"][1, ::2] for _ in range(5)]
        for _ in range(60):
            batch = next(stream)
            assert_batch(batch)
            for array in batch.values():
                array[...] = 1
    for index, view in enumerate(views):
        assert np.array_equal(view, filled.sample(4, 64, seed=0, index=index)["image"][1, ::2])
    for array in filled.episode("0").values():
        array[...] = 1
    assert_episode(filled.episode("0"), 0, 100)


def test_every_cell_is_right_under_constant_erasure_and_sealing(client):
    data = client.dataset("train", max_steps=600)

    def write():
        with data.writer() as writer:
            for episode in range(0, 200, 2):
                for row in range(20 + episode % 90):
                    writer.add(one_row(episode, row), 0)
                    writer.add(one_row(1, next(endless)), 1)
                writer.end_episode(0)
                writer.flush()

    endless = iter(range(10**9))
    thread = threading.Thread(target=write)
    thread.start()
    seen = set()
    with data.stream(8, 32, timeout=30) as stream:
        while thread.is_alive():
            batch = next(stream)
            assert_batch(batch)
            seen.update(batch["episode"].ravel().tolist())
    assert len(seen) > 20
    assert data.info().total_episodes == 101


def test_a_stream_goes_on_after_a_timeout(data):
    with data.stream(2, 4, seed=0, timeout=0.05) as stream:
        with pytest.raises(SampleTimeout):
            next(stream)
        data.add_episode(rows(1, 10))
        assert_same(next(stream), data.sample(2, 4, seed=0))


def test_the_depth_grows_for_a_fast_caller_and_shrinks_for_a_slow_one(filled, monkeypatch):
    with filled.stream(2, 4, fields=["row"]) as stream:
        next(stream)
        wait_until(lambda: [next(stream) for _ in range(200)] and stream._prefetcher._depth > 8)
        # From here on, each batch seems to take the caller a minute.
        clock = itertools.count(time.monotonic(), 60 * 200)
        monkeypatch.setattr(prefetch, "time", types.SimpleNamespace(monotonic=clock.__next__))
        for _ in range(500):
            next(stream)
        assert stream._prefetcher._depth <= 4


def test_closing_or_dropping_a_stream_ends_its_threads(filled):
    closed, dropped = filled.stream(2, 4), filled.stream(2, 4)
    next(closed), next(dropped)
    assert stream_threads()
    closed.close()
    del dropped
    gc.collect()
    wait_until(lambda: not stream_threads())
    with pytest.raises(ReplayError, match="closed"):
        next(closed)


@pytest.mark.parametrize("ahead", [0, 1, None])
def test_closing_frees_the_cache_without_the_garbage_collector(filled, ahead):
    gc.disable()
    try:
        with filled.stream(2, 4, prefetch=ahead) as stream:
            next(stream), next(stream)
            cache = weakref.ref(stream._cache)
        wait_until(lambda: cache() is None)
    finally:
        gc.enable()
