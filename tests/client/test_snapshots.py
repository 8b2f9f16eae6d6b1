import collections
import errno
import gc
import os
import sys
import threading

import numpy as np
import pytest

import replaysvc
from replaysvc_client import Conflict, InvalidInput, NotFound
from support.cells import assert_batch, assert_episode, assert_same, held, one_row, rows

LATENT = {"latent": {"dtype": "int16", "mutable": True}}


def look(data):
    return data.sample(32, 8, seed=0, ids=True, select={"uniform": 1, "priority": 1})


def test_a_snapshot_and_its_fork_keep_the_past(store):
    data = store.client.dataset("train", max_steps=100, fields=LATENT)
    for number in range(3):
        data.add_episode(rows(number, 30), id=str(number))
    data.update(np.arange(10), priority=50, fields={"latent": np.arange(10)})
    snapshot = data.snapshot("Step 1é")
    past, mean = look(data), data.statistics()["obs"].mean
    assert past["latent"].any()
    data.update(np.arange(30), priority=1, fields={"latent": np.zeros(30)})
    for number in range(3, 9):
        data.add_episode(rows(number, 30), id=str(number))
    assert_same(look(snapshot), past)
    client = store.restart()
    data, snapshot = client.dataset("train"), client.dataset("train@Step 1é")
    assert [(s.name, s.steps, s.episodes) for s in data.snapshots()] == [("Step 1é", 87, 3)]
    assert_same(look(snapshot), past)
    fork = snapshot.fork("resumed")
    data.delete_snapshot("Step 1é")
    with pytest.raises(NotFound, match="has been deleted"):
        snapshot.info()
    with pytest.raises(NotFound, match="the store has: 'resumed', 'train'"):
        client.dataset(snapshot.name).info()
    client.delete_dataset("train")
    assert_same(look(fork), past)
    assert np.array_equal(fork.statistics()["obs"].mean, mean)
    fork.add_episode(rows(3, 20), id="3")
    fork.update([2**32], fields={"latent": [7]})
    fork = store.restart().dataset("resumed")
    assert held(fork) == {"1": (0, 30), "2": (0, 30), "3": (0, 20)}
    assert fork.episode("1")["latent"][0] == 7


def test_writers_go_on_and_each_snapshot_has_what_was_acknowledged(data):
    acknowledged, stop = [0], threading.Event()

    def write():
        with data.writer() as writer:
            while not stop.is_set() or acknowledged[0] < 2:
                writer.add(one_row(0, acknowledged[0]))
                writer.flush()
                acknowledged[0] += 1

    thread = threading.Thread(target=write)
    thread.start()
    try:
        data.sample(1, 2)
        for number in range(4):
            before, snapshot = acknowledged[0], data.snapshot(str(number))
            (summary,) = snapshot.episodes()
            assert summary.rows >= before and summary.running
            assert_episode(snapshot.episode(summary.id), 0, summary.rows)
    finally:
        stop.set()
        thread.join()
    assert data.info().rows == acknowledged[0]


def test_a_snapshot_never_changes_and_ignores_the_limiter(client):
    data = client.dataset("train", limiter={"ratio": 1, "min_steps": 1000})
    data.add_episode(rows(0, 5), id="0")
    snapshot = data.snapshot("a")
    assert_batch(snapshot.sample(4, 4, timeout=0))
    for change in (
        lambda: snapshot.add_episode(rows(1, 5)),
        lambda: snapshot.delete_episode("0"),
        lambda: (snapshot.update([0], priority=1), snapshot.flush()),
        lambda: snapshot.put_weights({"w": [1.0]}),
        lambda: snapshot.snapshot("b"),
        lambda: client.dataset("train@a", max_steps=1, shrink=True),
        lambda: client.delete_dataset("train@a"),
    ):
        with pytest.raises(Conflict, match="is a snapshot"):
            change()
    assert snapshot.fork("fork").info().limiter["min_steps"] == 1000
    assert [info.name for info in client.datasets()] == ["fork", "train"]


def test_names_cannot_clash(client, data):
    for name in ("train", "train@plain"):
        client.dataset(name).add_episode(rows(0, 5))
    snapshot = data.snapshot("a")
    for error, message, call in [
        (Conflict, "has a snapshot 'a' already", lambda: data.snapshot("a")),
        (Conflict, "is a dataset's", lambda: data.snapshot("plain")),
        (InvalidInput, "cannot hold '@'", lambda: data.snapshot("a@b")),
        (Conflict, "needs a new name", lambda: snapshot.fork("train")),
        (Conflict, "needs a new name", lambda: data.fork("train@a")),
        (NotFound, "no snapshot 'plain'", lambda: data.delete_snapshot("plain")),
        (NotFound, "'train@a', 'train'", client.dataset("train@b").info),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.parametrize("links", [True, False])
def test_files_are_linked_or_else_copied(tmp_path, monkeypatch, links):
    def refuse(*paths):
        raise OSError(errno.EPERM, "Operation not permitted")

    if not links:
        monkeypatch.setattr(os, "link", refuse)
    with replaysvc.open(tmp_path) as client:
        client.dataset("train").add_episode(rows(0, 50), id="0")
        assert_episode(client.dataset("train").snapshot("a").episode("0"), 0, 50)
        shards = list(tmp_path.glob("datasets/train/snapshots/a/segments/*/data/image/c*"))
        assert [path.stat().st_nlink for path in shards] == [1 + links]


def test_a_step_id_that_the_source_gave_out_later_names_nothing_in_a_fork(client):
    data = client.dataset("train")
    data.add_episode(rows(0, 4))
    early = data.snapshot("early")
    data.add_episode(rows(1, 4), id="later")
    later = data.episode("later", fields=["sample/step_id"])["sample/step_id"]
    fork = early.fork("fork")
    fork.add_episode(rows(2, 4), id="own")
    fork.update(later, priority=9)
    fork.flush()
    assert fork.episode("own", fields=["sample/priority"])["sample/priority"].tolist() == [1] * 4


def test_a_snapshot_of_many_fields_makes_few_syncs(tmp_path, monkeypatch):
    with replaysvc.open(tmp_path) as client:
        data, syncs = client.dataset("train"), []
        data.add_episode({f"x{number}": np.arange(3) for number in range(200)}, id="e")
        data.snapshot("first")
        monkeypatch.setattr(os, "fsync", syncs.append)
        assert_same(data.snapshot("second").episode("e"), data.episode("e"))
        assert 0 < len(syncs) < (30 if sys.platform == "linux" else 300)


def test_a_client_keeps_nothing_of_the_snapshots_and_forks_that_it_has_read(client, data):
    def objects_after(rounds):
        for number in rounds:
            snapshot = data.snapshot(str(number))
            for source in (snapshot, snapshot.fork(f"fork-{number}")):
                assert sum(batch["sample/mask"].sum() for batch in source.one_pass(4, 8)) == 30
                source.flush()
            data.delete_snapshot(str(number))
            client.delete_dataset(f"fork-{number}")
        gc.collect()
        kinds = collections.Counter(map(type, gc.get_objects()))
        return {kind: n for kind, n in kinds.items() if "replaysvc_client" in str(kind.__module__)}

    # No frames, since a thread lets go of their files in its own time.
    data.add_episode({"x": np.arange(30)})
    before, after = objects_after(range(2)), objects_after(range(2, 10))
    assert [kind for kind, n in after.items() if n - before.get(kind, 0) >= 8] == []
