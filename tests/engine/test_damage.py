"""Damaged files: found, reported and set aside, and never served."""

import json
import shutil

import numpy as np
import pytest

import replaysvc
from replaysvc.cli import main
from replaysvc_client import StorageError, connect
from support.cells import assert_batch, assert_cells, assert_episode, held, rows
from support.disk import ROOT, Disk, open_on
from support.effort import thorough
from support.model import Real
from support.server import Server, run_cli

SIZES = (600, 130, 130, 130, 130, 130, 130)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """Episode 0 in one segment and the others in a second."""
    directory = tmp_path_factory.mktemp("original")
    with replaysvc.open(directory) as client:
        data = client.dataset("train", max_steps=5000)
        data.add_episode(rows(99, 2), id="gone")
        data.delete_episode("gone")
        data.add_episode(rows(0, SIZES[0]), id="0")
    with replaysvc.open(directory) as client:
        for number, size in enumerate(SIZES[1:], 1):
            client.dataset("train").add_episode(rows(number, size), id=str(number))
    return directory


@pytest.fixture
def folder(original, tmp_path):
    shutil.copytree(original, tmp_path / "store")
    folder = tmp_path / "store" / "datasets" / "train"
    assert len(list((folder / "segments").iterdir())) == 2
    return folder


def newest(folder):
    return max((folder / "segments").iterdir())


def flip(path, where=0.5):
    content = bytearray(path.read_bytes())
    content[int(len(content) * where)] ^= 0x10
    path.write_bytes(content)


def truncate(path, where=0.5):
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * where)])


def check(folder, *flags):
    return main(["check", "--store", str(folder.parents[1]), *flags])


def served(data, batches=3):
    """The ids that are left after sampling has touched everything, each verified whole."""
    with data.stream(64, 200, prefetch=0, timeout=0) as stream:
        assert_batch(next(stream))
    for seed in range(batches - 1):
        assert_batch(data.sample(64, 200, seed=seed, timeout=0))
    for episode in held(data):
        assert_episode(data.episode(episode), int(episode), SIZES[int(episode)])
    return list(held(data))


def saved_rows(folder):
    found = set()
    for path in (folder / "damaged").glob("*.npz"):
        with np.load(path) as arrays:
            assert_cells(dict(arrays))
            found |= set(zip(arrays["episode"].tolist(), arrays["row"].tolist(), strict=True))
    return found


@pytest.mark.parametrize("harm", [flip, truncate])
def test_a_server_reports_a_bad_shard_and_serves_the_rest(folder, tmp_path, harm):
    segment = newest(folder)
    harm(segment / "data/image/c.0.0.0.0")
    with Server(tmp_path) as server, connect(server.url) as client:
        data = client.dataset("train")
        left = served(data)
        (report,) = data.info().damage
        assert report["file"] == f"segments/{segment.name}"
        assert {"0", "1"} <= set(left) < set("0123456")
        assert sorted(left + report["episodes"]) == list("0123456")
        assert "is damaged" in server.log
        server.kill()
        server.start()
        assert (served(data), data.info().damage) == (left, [report])
        lost = report["episodes"][0]
        data.add_episode(rows(int(lost), 130), id=lost)
        assert served(data) == [*left, lost]


@pytest.mark.parametrize(
    "harm",
    [flip, pytest.param(truncate, marks=pytest.mark.thorough), lambda path: path.unlink()],
    ids=["flip", "cut", "gone"],
)
def test_damage_to_any_file_is_found_by_check_and_never_served(original, folder, harm):
    store = folder.parents[1]
    files = [p for p in folder.rglob("*") if p.is_file() and p.parent == folder]
    files += [p for p in newest(folder).rglob("*") if p.is_file()]
    assert check(folder) == 0
    # In a quick run, each file meets one of the two kinds of harm.
    for path in files if thorough() else sorted(files)[harm is flip :: 2]:
        shutil.rmtree(store)
        shutil.copytree(original, store)
        harm(path)
        assert check(folder) == 1, path
        with replaysvc.open(store) as client:
            left = served(client.dataset("train"))
        assert "0" in left
        assert check(folder, "--repair") == 0, path
        with replaysvc.open(store) as client:
            assert served(client.dataset("train"), batches=1) == left
            assert client.dataset("train").info().damage == []


def test_a_sound_shard_in_the_wrong_place_is_damage(folder):
    shutil.copy(newest(folder) / "data/reward/c.0", newest(folder) / "data/row/c.0")
    with replaysvc.open(folder.parents[1]) as client:
        assert served(client.dataset("train")) == ["0"]


def test_repair_loses_only_the_rows_of_the_bad_chunk(folder):
    flip(newest(folder) / "data/image/c.0.0.0.0")
    before = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    result = run_cli("check", "--store", folder.parents[1])
    assert (result.returncode, "128 of 780 rows" in result.stdout) == (1, True)
    assert before == {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    assert check(folder, "--repair") == 0
    with replaysvc.open(folder.parents[1]) as client:
        kept = sum(SIZES[int(episode)] for episode in served(client.dataset("train")))
    assert kept + len(saved_rows(folder)) == sum(SIZES) - 128
    assert list((folder / "damaged").glob("*/data/image/c.0.0.0.0"))
    again = [
        "import",
        str(folder / "damaged"),
        "--store",
        str(folder.parents[1]),
        "--dataset",
        "saved",
    ]
    assert main(again) == 0


def test_with_both_manifests_lost_the_rest_of_the_store_works_and_repair_rebuilds(folder):
    for path in folder.glob("manifest*"):
        truncate(path)
    with replaysvc.open(folder.parents[1]) as client:
        client.dataset("other").add_episode(rows(1, 5))
        with pytest.raises(StorageError, match="check --repair"):
            client.dataset("train").add_episode(rows(1, 5))
    assert (check(folder), check(folder, "--repair")) == (1, 0)
    with replaysvc.open(folder.parents[1]) as client:
        assert served(client.dataset("train")) == list("0123456")


@pytest.mark.parametrize("change", [{"format_version": 99}, {"features": ["teleport"]}])
def test_an_unknown_format_is_refused_and_left_alone(folder, change):
    path = folder / "manifest.json"
    text = json.dumps(json.loads(path.read_text()) | change)
    path.write_text(text)
    with pytest.raises(StorageError, match="Upgrade replaysvc"):
        replaysvc.open(folder.parents[1])
    assert (check(folder, "--repair"), path.read_text()) == (1, text)


def test_a_bad_journal_record_costs_only_its_own_rows():
    disk = Disk()
    real = Real(*open_on(disk))
    journal = disk._find(ROOT / "datasets").content
    real.post(1, 0, 10, False)
    (log,) = journal["train"].content["journal"].content.values()
    start = len(log.content)
    real.post(1, 10, 20, False)
    real.post(2, 0, 5, True)
    real.post(1, 20, 30, False)
    real.post(1, 30, 35, False)
    log.content[start + 200] ^= 1
    disk = disk.after_kill()
    _, client = open_on(disk)
    data = client.dataset("train")
    assert held(data) == {"1": (0, 10), "2": (0, 5)}
    assert "1 journal records" in data.info().damage[0]["problem"]
    client.close()
    assert disk.names(ROOT / "datasets/train/damaged") == ["00000000-0.log", "episode-0-20.npz"]


def test_a_long_episode_with_a_lost_piece_keeps_what_follows_it(tmp_path):
    with replaysvc.open(tmp_path) as client:
        client.dataset("train", max_steps=6000).add_episode(rows(1, 6000), id="long")
    folder = tmp_path / "datasets" / "train"
    pieces = json.loads((folder / "manifest.json").read_text())["segments"]
    shutil.rmtree(folder / "segments" / pieces[1][0])
    with replaysvc.open(tmp_path) as client:
        data = client.dataset("train")
        first, _ = held(data)["long"]
        assert_episode(data.episode("long"), 1, 6000, first)
        assert data.info().damage
    assert saved_rows(folder) == {(1, row) for row in range(first // 2)} != set()


@pytest.mark.parametrize("way", ["rewrite", "copy"])
def test_damage_that_comes_after_a_first_read_gets_no_fresh_checksum(tmp_path, way):
    obs = np.random.default_rng(0).random((5000, 4), np.float32)
    with replaysvc.open(tmp_path) as client:
        client.dataset("d").add_episode({"obs": obs}, id="a")
    (path,) = tmp_path.glob("datasets/d/segments/*/data/obs/c*")
    with replaysvc.open(tmp_path) as client:
        data = client.dataset("d")
        data.episode("a")
        with path.open("r+b") as file:
            file.write(b"\xff" * 16)
        data.add_episode({"obs": obs[:3000]}, id="b")
        if way == "copy":
            data.copy_to(client.dataset("copy"))
    with replaysvc.open(tmp_path) as client:
        assert client.dataset("d").info().damage
        assert list(held(client.dataset("copy" if way == "copy" else "d"))) == ["b"]
