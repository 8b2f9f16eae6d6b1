"""What comes back on an empty disk, and what writers and learners see then."""

import json

import numpy as np
import pytest

from replaysvc_client import Client, Conflict, InvalidInput, NotFound, StorageError
from support import released
from support.cameras import frames
from support.cells import assert_episode, assert_same
from support.server import wait_until

from .nodes import contents, ids, short

MARKS = ["latent", "sample/set/latent", "sample/priority", "sample/step_id"]


def step_ids(data, episode):
    return data.episode(episode, fields=["sample/step_id"])["sample/step_id"]


def test_snapshots_forks_values_and_weights_come_back(site):
    first, name = site.open("first"), "Odd name, 100% é"
    latent = {"dtype": "float32", "shape": [4], "mutable": True}
    data = first.client.dataset(name, max_steps=500, fields={"latent": latent})
    for number in range(4):
        data.add_episode({"A/b": np.full(20, number)}, id=str(number))
    data.update(step_ids(data, "1"), priority=3.0, fields={"latent": np.ones((20, 4))})
    data.snapshot("Early").fork("fork")
    data.delete_episode("0")
    for version in range(3):
        data.put_weights({"w": np.full(3, version)})
        first.seal()
    names = [name, f"{name}@Early", "fork"]
    expected = [contents(first.client.dataset(name)) for name in names]
    marks, info, mean = data.episode("1", fields=MARKS), data.info(), data.statistics()["A/b"].mean
    first.stop()

    second = site.open("second")
    data = second.client.dataset(name)
    assert [contents(second.client.dataset(name)) for name in names] == expected
    assert_same(data.episode("1", fields=MARKS), marks)
    assert (data.info().max_steps, data.info().total_steps) == (500, info.total_steps)
    assert data.statistics()["A/b"].mean == mean
    # An actor that has seen later versions than the archive did still gets what is put next.
    version, weights = data.get_weights(newer_than=1000)
    assert weights["w"].tolist() == [2, 2, 2]
    assert data.put_weights({"w": np.zeros(3)}) == version + 1
    with pytest.raises(NotFound, match="has been erased"):
        data.episode("0")
    # What was shared on the lost disk is in the bucket once, and is shared again.
    uploaded = [key.split("-", 2)[2] for key in (s.rpartition("/")[2] for s in site.segments())]
    assert len(uploaded) == len(set(uploaded))
    (shared,) = second.directory.glob("datasets/fork/segments/*/zarr.json")
    assert shared.stat().st_nlink >= 2


def test_a_released_archive_of_layout_1_comes_back(site):
    for key, content in released.files("archive-layout-1.tar.gz").items():
        site.objects.put(key, content)
    node = site.open("disk")
    data, early = node.data, node.client.dataset("train@Early")
    assert [(e.id, e.tags) for e in data.episodes()] == [("1", {"task": "walk"})]
    assert (ids(early), data.info().max_steps, data.info().damage) == (["0"], 500, [])
    for arrays, number, length in ((early.episode("0"), 0, 4), (data.episode("1"), 1, 3)):
        del arrays["latent"], arrays["sample/set/latent"]
        assert_episode(arrays, number, length)
    marks = [column.tolist() for column in data.episode("1", fields=MARKS[:3]).values()]
    assert marks == [[0, 11, 0], [False, True, False], [1, 4, 1]]
    assert data.get_weights()[1]["w"].tolist() == [0, 1, 2]


def test_a_file_of_many_parts_comes_back(site):
    noise = np.random.default_rng(0).integers(0, 256, (3, 3 << 20), np.uint8)
    first = site.open("first")
    first.data.add_episode({"noise": noise}, id="a")
    first.stop()
    assert max(site.sizes().values()) > noise.nbytes
    assert np.array_equal(site.open("second").data.episode("a")["noise"], noise)


def test_lost_serials_are_not_used_again_though_no_restored_disk_ever_uploads(site):
    node = site.open("first")
    node.data.add_episode(short(0), id="kept")
    given = step_ids(node.data, "kept").tolist()
    node.stop()
    for disk in ("second", "third", "fourth"):
        proxy = site.proxy()
        proxy.cut(lambda request: request.writes("/datasets/"))
        node = site.open(disk, proxy=proxy)
        assert ids(node.data) == ["kept"]
        node.data.add_episode(short(1), id="lost")
        node.data.update(np.array(given), priority=5.0)
        node.data.flush()
        assert node.data.info().skipped_updates == len(given) - 3
        given += step_ids(node.data, "lost").tolist()
        node.stop(0)
    assert len(set(given)) == len(given) == 12


def test_being_further_ahead_than_a_restore_skips_is_reported(site, monkeypatch, caplog):
    monkeypatch.setattr("replaysvc.archive.archiver.SKIPPED", 2)
    proxy = site.proxy()
    node = site.open("first", proxy=proxy)
    node.data.add_episode(short(0))
    node.settle()
    proxy.cut()
    for number in range(3):
        node.data.add_episode(short(number))
    wait_until(lambda: "'train' is over 2 episodes ahead of the archive" in caplog.text)


def test_writers_go_on_in_new_episodes(site):
    proxy = site.proxy()
    first = site.open("first", proxy=proxy)
    address = Address(first)
    with Client(address) as client:
        data = client.dataset("train")
        with data.writer() as known, data.writer() as unknown:
            for obs in (0.0, 1.0):
                known.add({"obs": obs})
            known.flush()
            first.settle()
            proxy.cut()
            for writer, obs in ((known, 2.0), (unknown, 10.0)):
                writer.add({"obs": obs})
                writer.flush()
            held = step_ids(data, ids(data)[0])

            address.node = site.open("second")
            known.add({"obs": 3.0})
            known.flush()
            unknown.add({"obs": 11.0})
            with pytest.raises(Conflict, match="goes on in a new episode"):
                unknown.flush()
        assert [data.episode(id)["obs"].tolist() for id in ids(data)] == [[0, 1], [2, 3], [10, 11]]
        data.update(held, priority=2.0)
        with pytest.raises(InvalidInput, match="never given out"):
            data.flush()


class Address:
    """The store of whichever node has the server's address now."""

    def __init__(self, node):
        self.node = node

    def __getattr__(self, operation):
        return getattr(self.node.client._store, operation)

    def close(self):
        pass


def test_bytes_spoilt_on_the_way_are_fetched_again(site):
    first = site.open("first")
    first.data.add_episode(short(7), id="a")
    expected = contents(first.data)
    first.stop()
    proxy, spoilt = site.proxy(), []

    def rule(request):
        status, headers, body = request.forward()
        if "/data/obs/c" in request.path and not spoilt:
            spoilt.append(request)
            body = bytes(len(body))
        return status, headers, body

    proxy.rule = rule
    data = site.open("second", proxy=proxy).data
    assert spoilt
    assert (contents(data), data.info().damage) == (expected, [])


def test_damage_in_the_bucket_is_reported_and_the_rest_is_served(site, caplog):
    first = site.open("first")
    first.data.add_episode(short(0, 100), id="damaged")
    first.settle()
    (key,) = (key for key in site.sizes() if "/data/obs/c" in key)
    first.data.add_episode(short(1), id="sound")
    first.stop()
    site.objects.put(key, site.read(key)[:-1] + bytes([site.read(key)[-1] ^ 1]))
    data = site.open("second").data
    assert ids(data) == ["sound"]
    assert "the archive's copy is missing or damaged" in str(data.info().damage)
    assert f"{key.partition('/data/')[0]} is missing or damaged" in caplog.text


def test_an_archive_that_cannot_be_understood_is_refused_and_left_alone(site):
    first = site.open("first")
    first.data.add_episode(short(0))
    first.stop()
    index, sizes = site.index(), site.sizes("datasets")
    entry = index["entries"]["train"]
    other_digest = entry | {"record": [*entry["record"][:2], "0"]}
    for change, words in (
        ({"layout": 2}, "Upgrade replaysvc"),
        ({"entries": 7}, "not the index of an archive"),
        ({"entries": {"../train": entry}}, "not the index of an archive"),
        ({"entries": {"train": other_digest}}, "record.json is missing or damaged"),
    ):
        site.objects.put("index.json", json.dumps(index | change).encode())
        with pytest.raises(StorageError, match=words):
            site.open("second")
    site.objects.delete("index.json")
    with pytest.raises(StorageError, match=r"no index\.json"):
        site.open("second")
    assert site.sizes("datasets") == sizes
    assert not (site.directory / "second" / "datasets").exists()


def test_text_pictures_later_tags_and_about_come_back(site):
    first = site.open("first")
    data = first.client.dataset("robot", fields={"top": {"codec": "jpeg"}}, about={"fps": 30})
    data.add_episode({"top": frames(5), "task": ["é"] * 2 + ["two"] * 3}, id="e", tags=["old"])
    first.seal()
    data.set_tags("e", {"success": True})
    pixels = data.episode("e")["top"]
    first.stop()

    data = site.open("second").client.dataset("robot")
    assert data.episode("e")["task"].tolist() == ["é"] * 2 + ["two"] * 3
    assert np.array_equal(data.episode("e")["top"], pixels)
    assert (next(data.episodes()).tags, data.info().about) == ({"success": True}, {"fps": 30})
