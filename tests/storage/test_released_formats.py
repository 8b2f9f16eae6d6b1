"""Stores and exports that releases have written."""

import json
import math

import numpy as np
import pytest

import replaysvc
from replaysvc.cli import main
from replaysvc.engine.upkeep import compaction, schedule
from replaysvc.storage.manifest import FORMAT_VERSION
from replaysvc_client import NotFound
from support import kinds
from support.cells import assert_batch, assert_cells, assert_episode, held
from support.disk import ROOT, Disk, open_on
from support.effort import thorough
from support.released import files, unpack
from support.shards import open_shards


def test_version_1(tmp_path):
    """Left by a crash: episodes, pieces, a trim, erased ids, a journal, a provisional schema."""
    store = unpack("version-1.tar.gz", tmp_path) / "store"
    assert main(["check", "--store", str(store)]) == 0
    for _ in range(2):
        with replaysvc.open(store) as client:
            data = client.dataset("train")
            for erased in "034":
                with pytest.raises(NotFound, match="has been erased"):
                    data.episode(erased)
            assert held(data) == {"1": (10, 65), "2": (0, 20), "5": (0, 8)}
            assert [(e.score, e.running, e.tags, e.logs) for e in data.episodes()] == [
                (75, True, [], {"Log/é": 0}),
                (19, False, {"task": "walk"}, {"Log/é": 20}),
                (7, False, ["demo"], {"Log/é": 0}),
            ]
            for episode, (first, count) in held(data).items():
                arrays = data.episode(episode)
                assert arrays.pop("Log/é").tolist() == [episode == "2"] * count
                assert_episode(arrays, int(episode), first + count, first)
            info = data.info()
            assert (info.steps, info.max_steps, info.idle_timeout, info.damage) == (90, 90, 0, [])
            assert (info.total_steps, info.total_episodes) == (147, 6)
            batch = data.sample(3, 4, seed=0)
            assert batch["row"].tolist() == [[5, 6, 7, 10], [0, 1, 2, 3], [52, 53, 54, 55]]
            assert_batch(batch)
            lone = client.dataset("Lone row")
            lone.add_episode({"obs": np.zeros((2, 2)), "action": np.ones((2, 3))}, id="b")
            assert lone.episode("a")["obs"].tolist() == [[1, 2]]
            assert lone.episode("a")["action"].dtype == np.float32


def test_version_1_with_priorities_values_and_a_snapshot(tmp_path):
    """Left by a crash, with some of each in the state file and some only in the journal."""
    store = unpack("version-1-updates.tar.gz", tmp_path) / "store"
    assert main(["check", "--store", str(store)]) == 0

    def mutable(data, episode):
        fields = ["sample/priority", "sample/set/latent", "latent"]
        return [column.tolist() for column in data.episode(episode, fields=fields).values()]

    for _ in range(2):
        with replaysvc.open(store) as client:
            data, snapshot = client.dataset("train"), client.dataset("train@Early")
            assert mutable(snapshot, "0") == [[1, 4, 1], [False, True, False], [0, 11, 0]]
            assert mutable(data, "0") == [[1, 4, 0.5], [False, True, True], [0, 11, 22]]
            assert mutable(data, "1") == [[4, 4], [True, True], [7, 8]]
            assert [d.statistics()["row"].count for d in (snapshot, data)] == [3, 5]
            assert [(s.name, s.steps) for s in data.snapshots()] == [("Early", 2)]
            assert_batch(data.sample(4, 3, select="priority"))


def test_version_2(tmp_path):
    """Left by a crash: a chain, text, JPEG, marks, a cache, a snapshot and trimmed rows."""
    store = unpack("version-2.tar.gz", tmp_path) / "store"
    assert main(["check", "--store", str(store)]) == 0
    for _ in range(2):
        with replaysvc.open(store) as client:
            data = client.dataset("train")
            assert held(client.dataset("train@early")) == {"0": (0, 10), "1": (0, 7)}
            assert held(data) == {"0": (2, 8), "1": (0, 7), "2": (0, 6)}
            assert [summary.tags for summary in data.episodes()] == [[], ["late"], []]
            info = data.info()
            assert (info.erase, info.about, info.damage) == ("rows", {"fps": 5}, [])
            chain = data.sample(1, 21, mode="chain", timeout=0)
            assert_cells(chain)
            episodes = [0] * 8 + [1] * 7 + [2] * 6
            assert chain["episode"].tolist() == [episodes]
            assert chain["task"].tolist() == [[f"tâche {number}" for number in episodes]]
            assert np.abs(chain["top"].T - (40 * chain["episode"].T + 20)).max() <= 1
            for episode, value in (("1", 5), ("2", 3)):
                marks = data.episode(episode, fields=["sample/priority", "latent", "cache"])
                assert marks["sample/priority"][:2].tolist() == [value, value]
                assert marks["latent"][:3].tolist() == [value, value + 1, 0]
                assert marks["cache"][:3].tolist() == [value, value + 1, 0]


def check_version_3(data):
    """Episodes 1 and 2 have a derived field, and only 2 a hint. The last step of 3 is its end."""
    assert [(e.id, e.rows, e.tags) for e in data.episodes()] == [
        (f"e{number}", 5 + (number == 3), {"task": number}) for number in (1, 2, 3)
    ]
    for number in (1, 2, 3):
        rows = data.episode(f"e{number}", fields=[*data.info().fields, "sample/set/n"])
        assert rows["sample/set/n"].tolist() == [True] * 5 + [False] * (number == 3)
        assert rows["sample/set/hint"][:5].tolist() == [False, number == 2, False, False, False]
        assert rows["twice"][:5].tolist() == (2 * rows["n"][:5] * (number < 3)).tolist()
        assert np.abs(rows["top"].astype(int) - 50 * number).max() <= 2
        assert np.abs(rows["clip"].astype(int) - 50 * number).max() <= 3
    for batch in data.one_pass(9, 5, max_length=5):
        kinds.check(batch)
    assert "dropped" not in data.info().fields and not data.info().damage


@pytest.mark.parametrize("name", ["store", "shards"])
def test_version_3(tmp_path, name):
    """Left by a crash: each kind of field, absent and derived values, and a snapshot."""
    folder = unpack("version-3.tar.gz", tmp_path) / name
    for store in folder.iterdir() if name == "shards" else [folder]:
        assert main(["check", "--store", str(store)]) == 0
    for order in ((2, 0, 1), (0, 1, 2)):
        with open_shards(folder, order) if name == "shards" else replaysvc.open(folder) as client:
            check_version_3(data := client.dataset("train"))
            assert data.episode("e1", fields=["sample/priority"])["sample/priority"][0] == 3
            assert client.dataset("train@early").episode("e1")["dropped"].all()


@pytest.mark.parametrize("name", ["npz", "zarr", "minari", "lerobot"])
def test_an_export_of_version_3(tmp_path, name):
    source, store = unpack("exports-3.tar.gz", tmp_path) / name, tmp_path / "store"
    assert main(["import", str(source), "--store", str(store), "--dataset", "train"]) == 0
    with replaysvc.open(store) as client:
        check_version_3(client.dataset("train"))


@pytest.mark.parametrize("name", ["npz", "zarr", "minari"])
def test_an_export_of_version_1(tmp_path, name):
    source, store = unpack("exports-1.tar.gz", tmp_path) / name, tmp_path / "store"
    assert main(["import", str(source), "--store", str(store), "--dataset", "train"]) == 0
    with replaysvc.open(store) as client:
        data = client.dataset("train")
        assert [(e.id, e.tags) for e in data.episodes()] == [("é 0", []), ("1", {"task": "walk"})]
        assert_episode(data.episode("é 0"), 0, 4)
        assert_episode(data.episode("1"), 1, 3)
        assert data.info().fields["episode"].role == "extra"


def contents(client):
    found = {}
    for name in [info.name for info in client.datasets()]:
        data = client.dataset(name)
        assert not data.info().damage
        names = [*data.info().fields, "sample/priority", "sample/step_id"]
        for summary in data.episodes():
            arrays = data.episode(summary.id, fields=names)
            found[name, summary.id] = summary, {key: a.tobytes() for key, a in arrays.items()}
    return found


@pytest.mark.parametrize("name", ["version-1.tar.gz", "version-1-updates.tar.gz"])
def test_a_crash_at_any_call_of_the_move_from_version_1_loses_nothing(monkeypatch, name):
    monkeypatch.setattr(compaction, "_DECODED_BYTES", 0)
    disk, crashes = Disk(), {}
    for path, content in files(name).items():
        disk.ensure_directory((ROOT.parent / path).parent)
        disk.write_file(ROOT.parent / path, [content])
        disk.sync_path((ROOT.parent / path).parent)
    expected = contents(open_on(disk.copy())[1])
    assert b'"format_version": 1' in disk.read(ROOT / "datasets/train/manifest.json")

    def note(number, call):
        for after in (disk.copy().after_kill(), disk.copy().after_power_loss(seed=number)):
            crashes[after.digest()] = after

    disk.fault = note
    dataset = open_on(disk)[0].get("train")
    assert dataset.manifest.format_version == FORMAT_VERSION
    dataset.upkeep.maintain(math.inf)
    assert not any(segment.decoded_bytes for segment in dataset.upkeep.checkpointer.segments)
    for crashed in [*list(crashes.values())[:: 1 if thorough() else 4], disk.copy()]:
        assert contents(open_on(crashed)[1]) == expected


def test_a_fork_of_version_1_is_upgraded_and_its_snapshot_is_not(tmp_path):
    store = unpack("version-1-updates.tar.gz", tmp_path) / "store"
    snapshot = store / "datasets" / "train" / "snapshots"
    with replaysvc.open(store) as client:
        fork = client.dataset("train@Early").fork("fork")
        assert fork.episode("0", fields=["sample/priority"])["sample/priority"].tolist() == [
            1,
            4,
            1,
        ]
        assert (
            json.loads((store / "datasets/fork/manifest.json").read_text())["format_version"]
            == FORMAT_VERSION
        )
    assert json.loads(next(snapshot.glob("*/manifest.json")).read_text())["format_version"] == 1


def test_rewriting_version_1_under_a_byte_budget_erases_nothing(tmp_path, monkeypatch):
    with monkeypatch.context() as patch, replaysvc.open(tmp_path) as client:
        patch.setattr(compaction.Compression, "stays_raw", lambda *_: False)
        for number in range(40):
            client.dataset("train").add_episode({"x": np.zeros((500, 100))}, id=str(number))
    monkeypatch.setattr(compaction, "_DECODED_BYTES", 0)
    monkeypatch.setattr(schedule, "_PROMPT_SECONDS", math.inf)
    with replaysvc.open(tmp_path) as client:
        data = client.dataset("train", max_bytes=2 * client.dataset("train").info().stored_bytes)
        data.delete_episode("0")
    with replaysvc.open(tmp_path) as client:
        assert client.dataset("train").info().episodes == 39
