"""A kind of field that one file adds works everywhere, with no other change."""

import shutil

import numpy as np
import pytest

import replaysvc
from replaysvc.cli import main
from replaysvc_client import SchemaError, StorageError, connect
from replaysvc_core.fields import KINDS
from support import sparse_kind
from support.pages import ROOT
from support.server import Server

FIELDS = {"bag": {"codec": "sparse", "shape": [5000]}}
BAGS = np.zeros((30, 5000), np.float32)
BAGS[np.arange(1, 30), np.arange(1, 30) * 150] = np.arange(1, 30) / 7


@pytest.fixture
def installed():
    sparse_kind.install()
    yield
    KINDS[:] = [kind for kind in KINDS if kind.codec != "sparse"]


def write(client):
    data = client.dataset("train", fields=FIELDS)
    with data.writer() as writer:
        for row, bag in enumerate(BAGS):
            writer.add({"bag": bag, "row": row, "action": 0, "reward": 1.0})
    return data


def assert_holds_the_bags(data):
    (episode,) = data.episodes()
    assert np.array_equal(data.episode(episode.id)["bag"], BAGS)
    with data.stream(4, 40, mode="pad", seed=0) as stream:
        batch = next(stream)
    assert batch["bag"].any()
    assert np.array_equal(batch["bag"], BAGS[batch["row"]] * batch["sample/mask"][..., None])


@pytest.mark.usefixtures("installed")
def test_it_passes_through_a_writer_a_restart_a_stream_a_copy_and_an_export(tmp_path):
    store = tmp_path / "store"
    with replaysvc.open(store) as client:
        assert_holds_the_bags(write(client))
        crashed = shutil.copytree(store, tmp_path / "crashed")
    for directory in (store, crashed):
        with replaysvc.open(directory) as client:
            data, copy = client.dataset("train"), client.dataset("copy")
            assert data.info().stored_bytes < BAGS.nbytes / 100
            assert [data.copy_to(copy) for _ in range(2)] == [1, 0]
            assert copy.info().fields["bag"].codec == "sparse"
            assert_holds_the_bags(data)
            assert_holds_the_bags(copy)
        assert main(["check", f"--store={directory}"]) == 0
    for format in ("npz", "zarr", "minari"):
        out, place = str(tmp_path / f"{format}-v0"), f"--store={store}"
        assert main(["export", out, place, "--dataset=copy", f"--format={format}"]) == 0
        assert main(["import", out, place, f"--dataset={format}"]) == 0
        with replaysvc.open(store) as client:
            assert_holds_the_bags(client.dataset(format))
    del KINDS[-1]
    with pytest.raises(StorageError, match="codec:sparse"):
        replaysvc.open(store)


@pytest.mark.usefixtures("installed")
def test_it_works_over_http_and_checks_what_comes_packed(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("from support import sparse_kind as s; s.install()")
    paths = f"export PYTHONPATH='{tmp_path}:{ROOT}/tests'"
    with Server(tmp_path, before=paths) as server, connect(server.url) as client:
        data = write(client)
        assert_holds_the_bags(data)
        with pytest.raises(SchemaError, match="no sparse vector"):
            data.add_episode({"bag": [b"junk"], "row": [0]})
