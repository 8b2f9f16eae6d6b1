import subprocess
import sys
import threading

import numpy as np
import pytest

import replaysvc
from replaysvc_client import Conflict, SchemaError
from support.cells import IMAGE, assert_batch, assert_same, one_row, rows

SIZE = 3 * int(np.prod(IMAGE)) // 4
LATENT = {"latent": {"dtype": "float32", "shape": [SIZE], "mutable": True}}


def latents(ids, version):
    return ((ids % 1000 + ids // 2**32 * 7)[..., None] + np.arange(SIZE) + version).astype("f4")


def stored(data, episode):
    arrays = data.episode(episode, fields=["latent", "sample/set/latent", "sample/step_id"])
    return tuple(arrays.values())


@pytest.fixture
def data(client, unused_name):
    return client.dataset(unused_name, fields=LATENT)


def test_values_come_back_with_a_mask(data):
    for number in range(3):
        data.add_episode(rows(number, 20))
    batch = data.sample(4, 6, seed=0, ids=True, context=2)
    assert not batch["latent"].any() and not batch["sample/set/latent"].any()
    written = batch["sample/step_id"]
    given = latents(written, 1)
    data.update(written, fields={"latent": given})
    given[:] = 0
    data.flush()
    with data.stream(64, 6, seed=1, ids=True) as stream:
        batch = next(stream)
    assert_batch(batch)
    mask = batch["sample/set/latent"]
    assert np.array_equal(mask, np.isin(batch["sample/step_id"], written))
    assert np.array_equal(batch["latent"], latents(batch["sample/step_id"], 1) * mask[..., None])
    assert "latent" not in data.sample(1, 2, fields=["obs"])
    assert data.info().fields["latent"].role == "extra"


def test_actors_give_first_values_and_a_repeat_does_not_bring_them_back(store):
    data = store.client.dataset("train", fields=LATENT)
    episode = rows(0, 5) | {"latent": latents(np.arange(5), 0)}
    data.add_episode(episode, id="whole")
    data.update([1, 3, 1], fields={"latent": latents(np.array([0, 3, 1]), 9)})
    data.flush()
    data.add_episode(episode, id="whole")
    with data.writer() as writer:
        for row in range(4):
            writer.add(one_row(1, row) | ({"latent": np.full(SIZE, row)} if row % 2 else {}))
    data = store.restart().dataset("train")
    values, mask, ids = stored(data, "whole")
    assert np.array_equal(values, latents(ids, np.array([0, 9, 0, 9, 0])[:, None])) and mask.all()
    values, mask, _ = stored(data, list(data.episodes())[1].id)
    assert (values[:, 0].tolist(), mask.tolist()) == ([0, 1, 0, 3], [False, True, False, True])


def test_values_count_toward_max_bytes_and_go_with_their_episode(client, data):
    for number in range(4):
        data.add_episode(rows(number, 10, image=None), id=str(number))
    before, each = data.info().stored_bytes, 10 * (SIZE * 4 + 4)
    client.dataset(data.name, max_bytes=before + 2 * each + each // 2)
    for number, left in ((0, 4), (2, 4), (3, 3)):
        ids = number * 2**32 + np.arange(10)
        data.update(ids, fields={"latent": latents(ids, 0)})
        data.flush()
        assert data.info().episodes == left
    assert [episode.id for episode in data.episodes()] == ["1", "2", "3"]
    assert 0 < data.info().stored_bytes - 2 * each < before


def test_no_reader_sees_a_torn_value(data):
    data.add_episode(rows(0, 50, image=None))
    ids, done = np.arange(50), threading.Event()

    def write():
        for version in range(60):
            data.update(ids, fields={"latent": latents(ids, version)})
            data.flush()
        done.set()

    threading.Thread(target=write).start()
    while not done.is_set():
        batch = data.sample(4, 8, ids=True)
        versions = (batch["latent"] - latents(batch["sample/step_id"], 0))[
            batch["sample/set/latent"]
        ]
        assert len(np.unique(versions)) <= 1
    assert np.array_equal(stored(data, next(data.episodes()).id)[0], latents(ids, 59))


def test_bad_values_are_refused_by_name(client, data):
    data.add_episode(rows(0, 4), id="0")
    before = data.episode("0")
    for fields, message in [
        ({"obs": np.zeros((2, 3))}, "'obs' is not declared with mutable=True; those are: 'latent'"),
        ({"latent": np.zeros((2, 3))}, "'latent' has the wrong shape"),
        ({"latent": np.zeros((3, SIZE))}, "'latent' needs a value for each step id"),
        ({"latent": np.full((2, SIZE), 1e39)}, "'latent' is float32, which cannot hold"),
    ]:
        with pytest.raises(SchemaError, match=message):
            data.update([0, 1], priority=2, fields=fields)
    with pytest.raises(SchemaError, match="'latent' has the wrong shape"):
        data.add_episode(rows(1, 4) | {"latent": np.zeros((4, 2))})
    with pytest.raises(Conflict, match="stored as not mutable"):
        client.dataset(
            data.name, fields={"obs": {"dtype": "float32", "shape": [3], "mutable": True}}
        )
    for name, role in (("reward", None), ("x", "log")):
        with pytest.raises(SchemaError, match="cannot be mutable"):
            spec = {"dtype": "float32", "mutable": True, "role": role}
            client.dataset("other", fields={name: spec})
    data.flush()
    assert_same(data.episode("0"), before)
    assert data.info().episodes == 1


def test_a_large_update_is_split_and_closing_sends_what_waits(tmp_path):
    limits, ids = replaysvc.Limits(max_request_bytes=20_000), np.arange(40)
    with replaysvc.open(tmp_path, limits=limits) as client:
        data = client.dataset("train", fields=LATENT)
        data.add_episode(rows(0, 40, image=None), id="0")
        data.update(ids, fields={"latent": latents(ids, 2)})
    with replaysvc.open(tmp_path) as client:
        assert np.array_equal(stored(client.dataset("train"), "0")[0], latents(ids, 2))


def test_a_dataset_that_is_made_anew_gets_values_in_its_own_type(client):
    for dtype in ("float16", "float32"):
        data = client.dataset("again", fields={"h": {"dtype": dtype, "mutable": True}})
        data.add_episode(rows(0, 2), id="0")
        data.update([0], fields={"h": [1.0001234]})
        data.flush()
        assert data.episode("0")["h"][0] == np.dtype(dtype).type(1.0001234)
        client.delete_dataset("again")


def test_a_child_process_sends_what_waits_when_it_returns(server):
    script = f"""
import multiprocessing
from replaysvc_client import connect

def child():
    data.update([0], priority=7)
    global writer
    writer = data.writer()
    writer.add({{"x": 5}})

data = connect({server.url!r}).dataset("child")
data.add_episode({{"x": [0, 1]}}, id="0")
process = multiprocessing.get_context("fork").Process(target=child)
process.start()
process.join()
print(data.episode("0", fields=["sample/priority"])["sample/priority"][0], data.info().rows)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == [
        "7.0",
        "3",
    ]
