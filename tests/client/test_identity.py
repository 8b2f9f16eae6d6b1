"""A dataset is not its name: nothing meant for one reaches a successor, and a loss is reported."""

import gc
import shutil

import numpy as np
import pytest

from replaysvc_client import NotFound, Unreachable, connect
from support.cells import rows
from support.proxy import Cut, Proxy
from support.server import Server
from support.shards import part

NOTE = {"note": {"dtype": "int64", "mutable": True}}


def make(client, number):
    data = client.dataset("train", fields=NOTE)
    data.add_episode(rows(number, 10), id="a")
    return data


@pytest.mark.parametrize("store", ["http", "embedded"], indirect=True)
def test_nothing_of_a_deleted_dataset_touches_its_successor(store):
    client = store.client
    old = make(client, 0)
    writer, stream = old.writer(), old.stream(2, 4, ids=True, prefetch=0)
    steps = next(stream)["sample/step_id"]
    client.delete_dataset("train")
    new = make(client, 1)
    for call in (
        old.info,
        stream.__next__,
        lambda: old.add_episode(rows(2, 3)),
        lambda: old.delete_episode("a"),
        lambda: old.put_weights({"w": 0}),
        lambda: old.snapshot("s"),
        lambda: (writer.add(rows(2, 1)), writer.close()),
    ):
        with pytest.raises(NotFound, match="has been deleted, and another has its name"):
            call()
    for handle in (old, new):
        handle.update(steps, priority=5, fields={"note": steps + 1})
        handle.flush()
    store.restart().delete_dataset("train")
    newest = make(store.client, 2)
    newest.update(steps, priority=5)
    newest.flush()
    stored = newest.episode("a", fields=["sample/priority", "sample/set/note"])
    assert (set(stored["sample/priority"]), set(stored["sample/set/note"])) == ({1}, {False})
    assert newest.info().skipped_updates == len(np.unique(steps))


def test_only_the_client_that_deleted_a_dataset_makes_it_again_by_its_handle(server):
    with connect(server.url) as client, connect(server.url) as other:
        own, others = make(client, 0), other.dataset("train")
        others.info()
        client.delete_dataset("train")
        with pytest.raises(NotFound, match="has been deleted"):
            others.add_episode(rows(1, 3))
        own.add_episode(rows(1, 3))
        assert own.info().steps == 2


def test_a_request_that_was_given_up_does_not_undo_a_later_one(server):
    with Proxy(server.address_file) as proxy, connect(proxy.url, retry_seconds=0) as client:
        data, held = make(client, 0), []
        proxy.rule = lambda request: held.append(request) or Cut()
        for call in (lambda: client.delete_dataset("train"), lambda: data.put_weights({"w": 1})):
            with pytest.raises(Unreachable):
                call()
        proxy.rule = proxy.forward
        data.put_weights({"w": 2})
        data.add_episode(rows(1, 3))
        assert [proxy.forward(request)[9:12] for request in held] == [b"409"] * 2
        assert (data.info().episodes, data.get_weights()[1]["w"]) == (2, 2)


def wipe(server):
    server.kill()
    shutil.rmtree(server.store)
    server.start()


def test_a_server_that_comes_back_empty_gets_the_handles_settings(tmp_path):
    with Server(tmp_path) as server, connect(server.url) as client:
        data = client.dataset("train", max_steps=50)
        data.add_episode(rows(0, 10))
        steps = data.sample(4, 4, ids=True)["sample/step_id"]
        wipe(server)
        data.add_episode(rows(1, 10), id="a")
        data.update(steps, priority=5)
        data.flush()
        assert set(data.episode("a", fields=["sample/priority"])["sample/priority"]) == {1}
        assert data.info().max_steps == 50
        assert ["are lost" in report["problem"] for report in data.info().damage] == [True]


def test_a_shard_that_comes_back_empty_gets_the_datasets_settings(tmp_path):
    with Server(tmp_path / "0") as first, Server(tmp_path / "1") as second:
        with connect([first.url, second.url]) as client:
            client.dataset("train", max_steps=101, idle_timeout=7, fields=NOTE)
        wipe(second)
        with connect([first.url, second.url]) as client:
            data = client.dataset("train")
            for written in (False, True):
                info = data.info()
                assert (info.max_steps, len(info.damage)) == (101, 1)
                assert second.url in info.damage[0]["file"]
                assert bool(second.request("GET", "/v1/datasets").json()["datasets"]) == written
                with data.writer() as writer:
                    for _ in range(3):
                        writer.add_batch({"x": np.zeros(4)})
            own = part(client, "train", 1).info()
            assert (own.max_steps, own.idle_timeout, own.fields["note"].mutable) == (101, 7, True)


def test_closing_stores_the_rows_of_a_writer_that_was_dropped(store):
    store.client.dataset("train").writer().add({"x": 1})
    gc.collect()
    assert store.restart().dataset("train").info().rows == 1


def test_closing_reports_the_rows_of_a_dropped_writer_that_cannot_be_stored(server):
    with Proxy(server.address_file) as proxy:
        client = connect(proxy.url, retry_seconds=0)
        proxy.rule = lambda request: Cut()
        client.dataset("train").writer().add({"x": 1})
        with pytest.raises(Unreachable, match="with 1 rows not stored"):
            client.close()


def test_no_call_keeps_a_callers_array(data):
    reused = np.zeros((10, 2), np.float32)
    for value in (1, 2, 3):
        reused[:] = value
        data.add_episode({"obs": reused}, tags=(tags := ["a"]))
    data.put_weights({"w": reused})
    reused[:], tags[:] = 1000, ["b"]
    next(data.episodes()).tags.append("c")
    assert data.statistics()["obs"].mean.tolist() == [2, 2]
    assert (data.get_weights()[1]["w"] == 3).all()
    assert [episode.tags for episode in data.episodes()] == [["a"]] * 3
