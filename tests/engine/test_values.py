"""The files behind mutable fields: how much disk they take, and what damage to them does."""

import time

import numpy as np
import pytest

import replaysvc
from replaysvc.cli import main
from replaysvc.engine.call import Call
from replaysvc.engine.service import Service
from replaysvc.engine.upkeep import schedule
from replaysvc.engine.write import updates
from replaysvc.storage import values
from replaysvc_client import InvalidInput, SchemaError
from replaysvc_core.identity import DatasetRef
from replaysvc_core.requests import UpdateSteps
from replaysvc_core.update import make_update
from support.cells import assert_episode, rows
from support.disk import ROOT, Disk, open_on

LATENT = {"latent": {"dtype": "int32", "shape": [250], "mutable": True}}


def latents(numbers):
    return np.repeat(np.asarray(numbers, np.int32)[:, None], 250, axis=1)


def test_replaced_erased_and_refused_values_give_their_disk_back(monkeypatch):
    monkeypatch.setattr(values, "_FILE_BYTES", 20_000)
    monkeypatch.setattr(updates, "_SLACK_BYTES", 0)
    monkeypatch.setattr(schedule, "_REPLACED_BYTES", 0)
    disk, random = Disk(), np.random.default_rng(0)
    store, client = open_on(disk)
    data, expected = client.dataset("train", fields=LATENT), np.arange(500)
    data.add_episode(rows(0, 500, image=None) | {"latent": latents(expected)}, id="0")
    dataset, folder, sizes = store.get("train"), disk._find(ROOT / "datasets/train/values"), []
    for version in range(300):
        steps = random.integers(0, 490) + np.arange(10)
        expected[steps] = version
        overwrite(store, steps, version)
        with pytest.raises(SchemaError):
            data.add_episode({"wrong": np.zeros(2), "latent": latents([0, 0])})
        dataset.upkeep.maintain(time.monotonic())
        sizes.append(disk.used(folder))
    assert max(sizes[100:]) < 2.1 * 500 * 1004
    reopened = open_on(disk.after_power_loss())
    data = reopened[1].dataset("train")
    assert np.array_equal(data.episode("0")["latent"], latents(expected))
    data.delete_episode("0")
    reopened[0].get("train").upkeep.maintain(time.monotonic())
    assert reopened[0].files.names(ROOT / "datasets/train/values") == []


@pytest.fixture
def folder(tmp_path):
    with replaysvc.open(tmp_path) as client:
        data = client.dataset("train", fields=LATENT)
        data.add_episode(rows(0, 10) | {"latent": latents(range(1, 11))}, id="0")
        data.update([0], priority=3)
    return tmp_path / "datasets" / "train"


def swap(data):
    return data[1004:2008] + data[:1004] + data[2008:]


@pytest.mark.parametrize("repair", [False, True])
@pytest.mark.parametrize(
    "file, harm, lost",
    [
        ("values/*", lambda data: data[:3500] + b"\xff" + data[3501:], [3]),
        ("values/*", lambda data: data[:-1500], [8, 9]),
        ("values/*", swap, [0, 1]),
        ("values/*", None, range(10)),
        ("marks-*", lambda data: data[:-1], range(10)),
    ],
)
def test_a_damaged_value_becomes_unset_and_is_reported(folder, file, harm, lost, repair):
    (path,), store = folder.glob(file), str(folder.parents[1])
    path.write_bytes(harm(path.read_bytes())) if harm else path.unlink()
    assert main(["check", "--store", store]) == 1
    if repair:
        assert main(["check", "--store", store, "--repair"]) == 0
    for _ in range(2):
        with replaysvc.open(store) as client:
            data = client.dataset("train")
            batch = data.sample(4, 10, mode="within")
            assert (batch["sample/set/latent"] == np.isin(range(10), lost, invert=True)).all()
            arrays = data.episode("0")
            expected = [0 if row in lost else row + 1 for row in range(10)]
            assert np.array_equal(arrays.pop("latent"), latents(expected))
            assert (arrays.pop("sample/set/latent") == np.array(expected, bool)).all()
            assert_episode(arrays, 0, 10)
            reported = [report["file"] for report in data.info().damage]
            assert reported == ([] if repair else [str(path.relative_to(folder))])


def test_check_reads_snapshots_too(folder, capsys):
    store = str(folder.parents[1])
    with replaysvc.open(store) as client:
        client.dataset("train").snapshot("a")
    assert main(["check", "--store", store]) == 0
    next(folder.glob("snapshots/a/values/*")).unlink()
    assert main(["check", "--store", store, "--repair"]) == 1
    assert "'train@a': a snapshot is never rewritten" in capsys.readouterr().err


CACHE = {"latent": LATENT["latent"] | {"durable": False}}


def cached(disk):
    store, client = open_on(disk)
    data = client.dataset("train", fields=CACHE)
    data.add_episode(rows(0, 20, image=None) | {"latent": latents([1] * 20)}, id="0")
    return store, client, data


def overwrite(store, steps, number, name="train"):
    update = make_update(np.array(steps), None, {"latent": latents([number] * len(steps))})
    Service(store).serve(Call(DatasetRef(name)), UpdateSteps(update))


def versions(data):
    """Each row's number, or 0 where it has no value. No value may be torn."""
    batch = data.read([0], 20)
    numbers = batch["latent"][0, :, 0]
    assert np.array_equal(batch["latent"][0], latents(numbers))
    assert np.array_equal(batch["sample/set/latent"][0], numbers != 0)
    assert not data.info().damage
    return numbers.tolist()


def test_a_cache_is_overwritten_in_place_and_never_synced():
    disk = Disk()
    store, _, data = cached(disk)
    used, disk.calls[:] = disk.used(), []
    for number in range(2, 50):
        overwrite(store, range(5, 15), number)
    assert {call for call, _ in disk.calls} == {"open_to_overwrite", "write_at"}
    assert disk.used() == used
    expected = [1] * 5 + [49] * 10 + [1] * 5
    assert versions(data) == versions(open_on(disk.after_kill())[1].dataset("train")) == expected


def test_after_a_crash_a_cached_value_is_old_new_or_unset():
    disk, copies, seen = Disk(), [], set()
    store, _, _ = cached(disk)
    disk.fault = lambda *_: copies.append(disk.copy())
    overwrite(store, range(3, 9), 2)
    for seed, copy in enumerate(copies):
        for after in (copy.copy().after_kill(), copy.after_power_loss(seed)):
            reopened, client = open_on(after)
            numbers = versions(client.dataset("train"))
            assert set(numbers[:3] + numbers[9:]) <= {0, 1}
            seen |= set(numbers)
            overwrite(reopened, range(20), 3)
            assert versions(client.dataset("train")) == [3] * 20
    assert seen == {0, 1, 2}


def test_a_snapshot_and_a_fork_keep_their_cached_values():
    store, client, data = cached(Disk())
    data.snapshot("then")
    overwrite(store, range(10), 2)
    fork = data.fork("fork")
    overwrite(store, range(5, 15), 3)
    overwrite(store, range(2), 4, "fork")
    assert versions(client.dataset("train@then")) == [1] * 20
    assert versions(fork) == [4] * 2 + [2] * 8 + [1] * 10
    assert versions(data) == [2] * 5 + [3] * 10 + [1] * 5


def test_a_lost_cache_is_no_damage(tmp_path):
    with replaysvc.open(tmp_path) as client:
        data = client.dataset("train", fields=CACHE)
        data.add_episode(rows(0, 20) | {"latent": latents([1] * 20)})
        with pytest.raises(InvalidInput, match="mutable"):
            client.dataset("other", fields={"x": {"dtype": "int32", "shape": [], "durable": False}})
    next(tmp_path.glob("datasets/train/values/*")).write_bytes(b"")
    assert main(["check", "--store", str(tmp_path)]) == 0
    with replaysvc.open(tmp_path) as client:
        assert versions(client.dataset("train")) == [0] * 20
