"""A learner on the store's machine reads sealed frames from the files, and gets the same bytes."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import replaysvc
from replaysvc_client import connect
from replaysvc_client._http import HttpStore
from replaysvc_client._read import direct, frames
from replaysvc_core.batches import ChunkFile, machine_digest
from replaysvc_core.requests import GetChunkFiles
from support.cells import assert_batch, assert_same, rows
from support.server import Server, wait_until


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    directory = tmp_path_factory.mktemp("original")
    with replaysvc.open(directory) as client:
        for number in range(6):
            client.dataset("train", max_steps=5000).add_episode(rows(number, 400), id=str(number))
    return directory


@pytest.fixture
def serve(original, tmp_path):
    shutil.copytree(original, tmp_path / "store")
    return lambda *flags: Server(tmp_path, *flags)


@pytest.fixture
def sent(monkeypatch):
    """The keys of the chunks that come over the socket."""
    keys, unpack = [], frames.unpack_chunks
    monkeypatch.setattr(
        frames,
        "unpack_chunks",
        lambda own, name: keys.extend(own.keys.tolist()) or unpack(own, name),
    )
    return keys


def mapped(directory):
    return [
        line for line in Path("/proc/self/maps").read_text().splitlines() if str(directory) in line
    ]


def draw(data, **options):
    with data.stream(8, 40, seed=3, prefetch=0, **options) as stream:
        return [next(stream) for _ in range(6)]


def test_only_unsealed_frames_cross_the_socket_and_a_read_token_is_enough(serve, sent):
    with serve("--no-direct-reads") as server, connect(server.url) as client:
        expected = draw(client.dataset("train"))
    assert len(sent) > 10
    tokens = "--token", "w" * 16, "--read-token", "r" * 16
    with serve(*tokens) as server, connect(server.url, "r" * 16) as client:
        data = client.dataset("train")
        data.sample(1, 1)
        sent.clear()
        for cache_bytes in (0, 1_000_000, 2**30):
            for batch, same in zip(draw(data, cache_bytes=cache_bytes), expected, strict=True):
                assert_same(batch, same)
        assert not sent
        with connect(server.url, "w" * 16) as owner:
            owner.dataset("train").add_episode(rows(6, 400))
        batch = data.sample(64, 40)
        assert_batch(batch)
        assert {0, 6} <= set(batch["episode"].ravel().tolist())
        assert len(set(sent)) <= 400 // 128 + 1


@pytest.mark.parametrize("fault", ["elsewhere", "forbidden", "another machine", "another file"])
def test_it_falls_back_by_itself(serve, sent, monkeypatch, fault):
    ask, asked, opened = HttpStore.send, [], []

    def misleading(store, ref, request, *more):
        found = ask(store, ref, request, *more)
        if not isinstance(request, GetChunkFiles):
            return found
        asked.append(found)
        prefix = {"elsewhere": "/nowhere"}.get(fault, "")
        paths = {
            n: "/etc/passwd" if fault == "another file" else prefix + f.path
            for n, f in found["image"].items()
        }
        return {"image": {n: ChunkFile(paths[n], *f[1:]) for n, f in found["image"].items()}}

    def forbidding(path, *flags, real=os.open, **more):
        opened.append(str(path))
        if fault == "forbidden" and "/segments/" in str(path):
            raise PermissionError(13, "Permission denied", path)
        return real(path, *flags, **more)

    with serve() as server, connect(server.url) as client, monkeypatch.context() as patch:
        patch.setattr(HttpStore, "send", misleading)
        patch.setattr(os, "open", forbidding)
        if fault == "another machine":
            patch.setattr(direct, "machine_digest", lambda *_: "0" * 32)
        for batch in draw(client.dataset("train")) + draw(client.dataset("train"), cache_bytes=0):
            assert_batch(batch)
    assert sent and len(asked) == (fault != "another machine") and "/etc/passwd" not in opened


def test_paths_are_told_only_to_the_same_machine(serve):
    with serve() as server, connect(server.url) as client:
        data = client.dataset("train")
        draw(data)
        epoch, _, number = next(key for key in reversed(direct.FILES._mapped.copy()))
        for speaker, told in (("reader", True), ("store", False)):
            request = GetChunkFiles(epoch, machine_digest(epoch, speaker), {"image": [number]})
            assert (str(server.store) in repr(data._channel.send(request))) == told


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux")
def test_erasure_spoils_no_waiting_batch_and_a_paused_learner_pins_no_disk(serve, monkeypatch):
    monkeypatch.setattr(direct, "_LOOK_SECONDS", 0.05)
    with serve() as server, connect(server.url) as client:
        data = client.dataset("train")
        data.sample(1, 1)
        with data.stream(8, 40, cache_bytes=0, prefetch=40) as stream:
            next(stream)
            wait_until(lambda: stream._prefetcher._fetched > 20)
            assert mapped(server.store)
            old = set(server.store.glob("datasets/train/segments/*"))
            data.add_episode(rows(9, 5001))
            wait_until(lambda: not any(path.exists() for path in old))
            wait_until(lambda: not [line for line in mapped(server.store) if "(deleted)" in line])
            batches = [next(stream) for _ in range(80)]
    for batch in batches:
        assert_batch(batch)
    assert batches[15]["episode"].max() < 9 == batches[-1]["episode"].min()


def test_a_frame_that_is_damaged_under_a_map_is_never_served(serve):
    with serve() as server, connect(server.url) as client:
        data = client.dataset("train")
        data.sample(1, 1)
        data.sample(64, 200)
        path = min(server.store.glob("datasets/train/segments/*/data/image/c.*"))
        with path.open("r+b") as file:
            file.seek(path.stat().st_size // 2)
            file.write(np.arange(8).tobytes())
        for seed in range(3):
            assert_batch(data.sample(64, 200, seed=seed))
        assert data.info().damage
