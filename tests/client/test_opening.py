"""Opening a store read-only, and connecting to a directory."""

import json
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch

import replaysvc
from replaysvc.cli import main
from replaysvc_client import Conflict, InvalidInput, NotFound, StoreLocked, connect
from replaysvc_client.torch import BatchStream
from support.cells import assert_batch, assert_episode, held, rows
from support.released import unpack
from support.server import Server

LATENT = {"latent": {"dtype": "int32", "mutable": True}}


def files(directory):
    return {p: (p.is_file() and p.read_bytes(), p.stat().st_mtime_ns) for p in directory.rglob("*")}


@pytest.fixture(scope="module")
def killed(tmp_path_factory):
    """Episode 0 is sealed, and episode 1 and an update are only in the journal."""
    with Server(tmp_path_factory.mktemp("killed")) as server, connect(server.url) as client:
        data = client.dataset("train", fields=LATENT, limiter={"ratio": 0.001, "tolerance": 1})
        data.add_episode(rows(0, 300), id="0")
        data.snapshot("early")
        data.add_episode(rows(1, 200), id="1")
        data.update([5], fields={"latent": [7]})
        data.put_weights({"w": np.ones(2)})
        data.flush()
        server.kill()
    return server.store


def test_read_only_sees_all_of_a_killed_store_and_changes_nothing(killed, tmp_path):
    before = files(killed)
    with replaysvc.open(killed, read_only=True) as client, replaysvc.open(killed, read_only=True):
        data = client.dataset("train")
        assert (held(data), held(client.dataset("train@early"))) == (
            {"0": (0, 300), "1": (0, 200)},
            {"0": (0, 300)},
        )
        assert data.episode("0")["latent"][5] == 7
        assert data.get_weights()[0] == 1
        for _ in range(3):
            assert_batch(data.sample(16, 64, timeout=0, fields=list(rows(0, 1))))
        for write in (
            lambda: data.add_episode(rows(2, 5)),
            lambda: client.dataset("new").add_episode(rows(2, 5)),
            lambda: client.dataset("train", max_steps=10**7),
            lambda: (data.update([1], priority=2), data.flush()),
            lambda: data.delete_episode("0"),
            lambda: data.snapshot("s"),
            lambda: data.delete_snapshot("early"),
            lambda: data.fork("copy"),
            lambda: data.put_weights({"w": np.ones(2)}),
            lambda: client.delete_dataset("train"),
        ):
            with pytest.raises(Conflict, match="read_only=True"):
                write()
    where = ["--store", str(killed)]
    export = ["export", str(tmp_path / "out"), "--dataset", "train"]
    for command in (["ls"], ["show", "--dataset", "train"], ["check"], export):
        assert main(command + where) == 0
    assert files(killed) == before


def test_read_only_opens_version_1_with_no_lock_file_and_refuses_what_is_no_store(tmp_path):
    store = unpack("version-1.tar.gz", tmp_path) / "store"
    (store / "lock").unlink(missing_ok=True)
    before = files(store)
    with replaysvc.open(store, read_only=True) as client:
        assert held(client.dataset("train")) == {"1": (10, 65), "2": (0, 20), "5": (0, 8)}
    assert (main(["check", "--store", str(store)]), files(store)) == (0, before)
    with pytest.raises(NotFound, match="no store"):
        replaysvc.open(tmp_path / "missing", read_only=True)
    assert not (tmp_path / "missing").exists()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_read_only_works_in_dataloader_workers_and_pickles(killed):
    with replaysvc.open(killed, read_only=True) as client:
        data, names = client.dataset("train"), list(rows(0, 1))
        assert held(pickle.loads(pickle.dumps(data))) == held(data)
        data.sample(4, 8)
        stream = BatchStream(data, 4, 8, fields=names)
        options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 60}
        for _, batch in zip(
            range(6), torch.utils.data.DataLoader(stream, None, **options), strict=False
        ):
            assert_batch({name: tensor.numpy() for name, tensor in batch.items()})


def test_read_only_beside_an_owner_that_deletes_its_files(tmp_path):
    with replaysvc.open(tmp_path) as owner:
        own = owner.dataset("train", max_steps=600, fields=LATENT)
        own.add_episode(rows(0, 500) | {"latent": np.arange(500)}, id="0")
        seal = owner._store.store.get("train").upkeep.seal
        seal()
        with replaysvc.open(tmp_path, read_only=True) as client:
            data = client.dataset("train")
            for number in (1, 2):
                own.add_episode(rows(number, 500) | {"latent": np.arange(500)}, id=str(number))
                seal()
                batch = data.sample(8, 32)
                assert np.array_equal(batch.pop("latent"), batch["row"])
                assert (batch["episode"] == number).all() and not data.info().damage
            owner.delete_dataset("train")
            with pytest.raises(NotFound):
                data.episode("2")


def test_connect_to_a_directory_finds_its_server_and_follows_a_restart(tmp_path):
    with Server(tmp_path, "--token", "t" * 16) as server, connect(server.store, "t" * 16) as client:
        client.dataset("train").add_episode(rows(0, 5), id="0")
        assert server.url in repr(client)
        server.kill()
        server.port = 0
        server.start()
        assert_episode(pickle.loads(pickle.dumps(client)).dataset("train").episode("0"), 0, 5)
        assert_episode(client.dataset("train").episode("0"), 0, 5)
        lock = server.store / "lock"
        lock.write_text(json.dumps(json.loads(lock.read_text()) | {"host": "elsewhere"}))
        with pytest.raises(StoreLocked, match="listens only to itself"):
            connect(server.store)
        server.kill()
        with connect(str(server.store)) as own:
            assert_episode(own.dataset("train").episode("0"), 0, 5)


def test_clients_of_a_directory_share_it_until_the_last_is_closed(tmp_path):
    first, second = connect(tmp_path / "new"), connect(str(tmp_path / "new"))
    first.dataset("train").add_episode(rows(0, 5), id="0")
    first.close()
    second.dataset("train").add_episode(rows(1, 5), id="1")
    with pytest.raises(StoreLocked):
        replaysvc.open(tmp_path / "new")
    second.close()
    with replaysvc.open(tmp_path / "new") as client:
        assert list(held(client.dataset("train"))) == ["0", "1"]


@pytest.mark.parametrize("typed", ["localhost:8765", "127.0.0.1", "http:/host", "gpu-1:80/", " "])
def test_a_mistyped_url_is_not_taken_for_a_directory(tmp_path, monkeypatch, typed):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InvalidInput):
        connect(typed)
    assert not os.listdir(tmp_path)


def test_without_the_server_package_the_error_says_what_to_install(tmp_path):
    code = "import sys, replaysvc_client as c; sys.modules['replaysvc'] = None; c.connect('store')"
    result = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True
    )
    assert "needs the package replaysvc" in result.stderr
