import shutil
import time

import numpy as np
import pytest

import replaysvc
from replaysvc_client import Conflict, InvalidInput, NotFound

ROWS = {"obs": np.arange(4.0)}


def tags_of(data):
    return {episode.id: episode.tags for episode in data.episodes()}


def test_a_writer_tags_all_its_episodes_and_adds_to_one(data):
    with data.writer(tags={"robot": "arm", "try": 0}) as writer:
        assert writer.episode_id() is None
        writer.add_batch({"obs": [0.0, 0.0]})
        writer.tag({"try": 1}, env=1)
        ids = [writer.episode_id(env) for env in (0, 1)]
        writer.tag({"success": np.True_, "gap": np.float32(0.1)}, env=1)
        writer.tag("good")
        writer.flush()
        assert tags_of(data) == {
            ids[0]: {"robot": "arm", "try": 0, "good": True},
            ids[1]: {"robot": "arm", "try": 1, "success": True, "gap": 0.1},
        }
        writer.add({"obs": 1.0})
        writer.tag({"late": 1})
        writer.end_episode()
        with pytest.raises(InvalidInput, match="no running episode"):
            writer.tag("too late")
        writer.add({"obs": 0.0})
        third = writer.episode_id()
    found = tags_of(data)
    assert (found[ids[0]]["late"], found[third]) == (1, {"robot": "arm", "try": 0})


def test_an_episode_that_goes_on_under_a_new_id_keeps_its_tags(data):
    with data.writer(tags=["a"]) as writer:
        writer.add({"obs": 0.0})
        writer.tag(["b"])
        first = writer.episode_id()
        data.delete_episode(first)
        writer.add({"obs": 1.0})
        writer.flush()
        assert tags_of(data) == {writer.episode_id(): ["a", "b"]}
        assert writer.episode_id() != first


def test_set_tags_reaches_samples_and_leaves_snapshots(data):
    for number, id in enumerate("ab"):
        data.add_episode({"obs": np.full(4, number)}, id=id, tags=["old"])
    assert set(data.sample(32, 2, tags="old")["obs"].ravel()) == {0, 1}
    before = data.snapshot("before")
    data.set_tags("a", {"success": True})
    assert set(data.sample(32, 2, tags="old")["obs"].ravel()) == {1}
    assert set(data.sample(32, 2, tags={"success": True})["obs"].ravel()) == {0}
    data.set_tags("b", [])
    assert tags_of(data) == tags_of(data.snapshot("after")) == {"a": {"success": True}, "b": []}
    assert tags_of(before) == {"a": ["old"], "b": ["old"]}
    with pytest.raises(Conflict, match="snapshot"):
        before.set_tags("a", ["x"])
    with pytest.raises(NotFound):
        data.set_tags("c", ["x"])


def test_labels_survive_crashes_checkpoints_and_compaction(tmp_path):
    random, store, expected = np.random.default_rng(0), tmp_path / "0", {}
    for round in range(8):
        with replaysvc.open(store) as client:
            data = client.dataset("train", about={"round": round})
            for step in range(12):
                ids = sorted(expected)
                id = ids[random.integers(len(ids))] if ids else ""
                match random.integers(6) if ids else 0:
                    case 0 | 1:
                        expected[data.add_episode(ROWS, tags=[f"born {round}"])] = [f"born {round}"]
                    case 2 | 3:
                        expected[id] = [[], {"n": 1}, {"n": step}][random.integers(3)]
                        data.set_tags(id, expected[id])
                    case 4:
                        data.delete_episode(id)
                        del expected[id]
                    case 5:
                        client._store.store.get("train").upkeep.seal()
            if round % 2:
                with client._store.store.get("train").upkeep._lock:
                    store = shutil.copytree(store, tmp_path / str(round))
        with replaysvc.open(store, read_only=True) as client:
            data = client.dataset("train")
            assert (tags_of(data), data.info().about) == (expected, {"round": round})


def test_tags_given_with_a_repeat_are_added(data):
    for id in "ab":
        data.add_episode(ROWS, id=id, tags={"x": 1, "y": 2})
    data.add_episode(ROWS, id="a")
    assert tags_of(data)["a"] == {"x": 1, "y": 2}
    data.add_episode(ROWS, id="a", tags={"y": 3, "z": 4})
    data.delete_episode("b")
    data.add_episode(ROWS, id="b", tags=["good"])
    assert tags_of(data) == {"a": {"x": 1, "y": 3, "z": 4}, "b": ["good"]}


def test_tags_over_plain_http(server):
    path = "/v1/datasets/train/episodes/e"
    server.request("POST", f"{path}/rows", {"rows": [{"obs": 1}, {"obs": 2}]})
    server.request("POST", f"{path}/rows?end=true&tag=done", b"")
    assert server.request("GET", path).json()["tags"] == ["done"]
    assert server.request("PUT", f"{path}/tags", {"tags": {"ok": True}}).status == 200
    sample = {"batch_size": 1, "length": 2, "tags": {"ok": True}, "timeout": 0}
    assert server.request("POST", "/v1/datasets/train/sample", sample).status == 200


def test_a_filter_matches_values_by_what_they_mean(data):
    stored = {
        "int": {"x": 1},
        "float": {"x": 1.0},
        "bool": {"x": True},
        "word": {"x": "true"},
        "small": {"x": 1e-5},
        "huge": {"x": 2**62 + 1},
        "version": {"x": "1.10"},
        "listed": ["x=1.0"],
        "bare": ["x"],
    }
    for id, tags in stored.items():
        data.add_episode(ROWS, id=id, tags=tags)
    for filters, expected in [
        ([{"x": 1}, {"x": 1.0}, "x=1", "x=1.0", {"x": np.int64(1)}], {"int", "float", "listed"}),
        ([{"x": True}, "x=true", "x=True"], {"bool", "word", "bare"}),
        ([{"x": 1e-5}, "x=0.00001", "x=1e-5"], {"small"}),
        ([{"x": 2**62 + 1}], {"huge"}),
        ([{"x": 2**62}, {"x": 1.1}, {"x": False}, {"x": 1, "y": 1}], set()),
        ([{"x": "1.10"}], {"version"}),
    ]:
        for tags in filters:
            assert {episode.id for episode in data.episodes(tags=tags)} == expected, tags


def test_a_listing_takes_the_filters_and_orders_of_the_route(data):
    for number, score in enumerate([3, 1, 4, 2]):
        data.add_episode({"reward": [0.0] * (5 - number) + [score]}, id=str(number))
    with data.writer() as writer:
        writer.add({"reward": 0.0})
        running = writer.episode_id()

        def listed(**filters):
            return "".join(e.id.replace(running, "r") for e in data.episodes(**filters))

        assert [listed(running=True), listed(running=False), listed(ended=True)] == [
            "r",
            *["0123"] * 2,
        ]
        assert listed(min_score=2, max_score=3) == "03"
        assert listed(sort="score", order="desc", limit=3) == "203"
        assert listed(sort="length", min_length=3, max_length=5) == "321"
        assert [listed(limit=0), listed(until=1), listed(order="desc")] == ["", "", "r3210"]
    for bad in ({"sort": "size"}, {"tag": "x"}, {"limit": -1}, {"ended": True, "running": True}):
        with pytest.raises(InvalidInput):
            data.episodes(**bad)


def test_about_and_created(store):
    started = time.time()
    about = {"fps": np.int64(30), "names": {"action": ("x", "y")}, "none": None, "low": np.zeros(2)}
    data = store.client.dataset("train", about=about)
    data.add_episode(ROWS)
    data.info().about["names"].clear()
    created = data.info().created
    assert started <= created <= time.time()
    data = store.restart().dataset("train", max_steps=50)
    expected = {"fps": 30, "names": {"action": ["x", "y"]}, "none": None, "low": [0, 0]}
    assert (data.info().about, data.info().created) == (expected, created)
    snapshot, fork = data.snapshot("s"), data.fork("fork")
    assert store.client.dataset("train", about={}).info().about == {}
    assert snapshot.info().about == fork.info().about == expected
    assert snapshot.info().created == created < fork.info().created
    for bad in ([1], {"x": np.nan}, {"x": object()}, {"x": "y" * 2**20}):
        with pytest.raises(InvalidInput, match="about"):
            store.client.dataset("train", about=bad)


def test_a_bare_key_means_the_same_however_the_tags_were_written(data):
    for value, text in ((True, "true"), (False, "False"), (1.0, "1"), (0.0, "0"), ("a", "a")):
        for kind, tags in (("dict", {"won": value}), ("list", [f"won={text}"])):
            data.add_episode({"x": [0, 1]}, id=f"{kind}-{text}", tags=tags)
    for id, tag in (("bare", "won"), ("other", "wonder")):
        data.add_episode({"x": [0, 1]}, id=id, tags=[tag])
    on = [f"{kind}-{text}" for text in ("true", "1", "a") for kind in ("dict", "list")]
    assert [episode.id for episode in data.episodes(tags="won")] == [*on, "bare"]


def test_a_number_gives_way_to_the_boolean_that_python_takes_it_for(data):
    data.add_episode({"x": [0, 1]}, id="e", tags={"success": 0.0})
    data.add_tags("e", {"success": False})
    assert [episode.id for episode in data.episodes(tags="success=false")] == ["e"]
