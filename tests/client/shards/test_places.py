"""Each shard knows its place, whatever list a client has."""

import io
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest

import replaysvc
from replaysvc_client import Conflict, InvalidInput, Unreachable, connect
from support.cells import assert_batch, assert_same, one_row, rows
from support.server import Server, run_cli, wait_until
from support.shards import open_shards, part


def fill(data, numbers):
    for number in numbers:
        data.add_episode(rows(number, 5), id=str(number))


def by_id(data):
    return {episode.id: episode.step_id for episode in data.episodes()}


@pytest.mark.parametrize("listed", [(2, 0, 1), (1, 2), (2,)])
def test_any_of_the_addresses_give_the_same_dataset(data, urls, listed):
    fill(data, range(12))
    data.put_weights({"w": [1.0]})
    with connect([urls[n] for n in listed]) as client:
        other = client.dataset("train")
        assert_same(other.sample(32, 4, seed=0, ids=True), data.sample(32, 4, seed=0, ids=True))
        fill(client.dataset("train"), range(12))
        # Sealing changes the stored bytes between two questions.
        assert wait_until(lambda: client.datasets() == [data.info()])
        assert data.info().episodes == 12
        assert other.get_weights()[0] == 1 and data.info().shards == urls
        with client.dataset("new").writer() as writer:
            writer.add_batch({"obs": np.zeros(6)})
    with connect(urls) as client:
        assert [part(client, "new", n).info().episodes for n in range(3)] == [2, 2, 2]


def test_show_and_the_viewer_of_any_shard_have_the_whole_dataset(data, shards):
    fill(data, range(12))
    assert (
        "in 12 episodes" in run_cli("show", "--store", shards[1].url, "--dataset", "train").stdout
    )
    ask, path = shards[2].request, "/viewer/api/datasets/train"
    with data.stream(4, 3, seed=0, ids=True, prefetch=0) as stream:
        next(stream)
    (seen,) = ask("GET", "/viewer/api/status?dataset=train").json()["datasets"]
    assert (seen["info"]["episodes"], len(seen["learners"])) == (12, 1)
    page = ask("GET", f"{path}/episodes?order=asc&limit=5&offset=5").json()
    assert [episode["id"] for episode in page["episodes"]] == list("56789")
    assert ask("GET", f"{path}/episodes/9/next?order=asc").json() == {"id": "10"}
    for id in ("3", "4", "5"):
        assert ask("POST", f"{path}/episodes/{id}/tags", {"add": ["bad"]}).status == 200
        stored = np.load(io.BytesIO(ask("GET", f"{path}/episodes/{id}/npz").body))
        assert np.array_equal(stored["image"], rows(int(id), 5)["image"])
    assert ask("GET", f"{path}/batch?batch_size=4&length=3&mode=pad").status == 200
    counted = ask("GET", f"{path}/episodes?tag=bad").json()["counted"]
    data.add_tags("6", ["bad"])
    erased = ask("DELETE", f"{path}/episodes?tag=bad&matches=3&moment={counted['moment']}")
    assert erased.json() == {"erased": 3} and by_id(data).keys() == set(map(str, range(12))) - set(
        "345"
    )


def test_a_server_that_is_no_shard_is_refused_by_name(data, shards, urls, tmp_path):
    fill(data, range(3))
    with Server(tmp_path) as stranger:
        with connect([*urls[:2], stranger.url]) as client, pytest.raises(Conflict) as refused:
            client.dataset("train").info()
        assert stranger.url in str(refused.value) and urls[2] in str(refused.value)
        with connect(stranger.url) as client:
            fill(client.dataset("train"), [50])
        with (
            connect([*urls, stranger.url]) as client,
            pytest.raises(Conflict, match=f"{stranger.url} is no shard"),
        ):
            client.dataset("train").sample(1, 2)
    with pytest.raises(InvalidInput, match="listed twice"):
        connect([urls[0], urls[0] + "/"])
    shards[2].kill()
    with connect(urls[:2], retry_seconds=0) as client, pytest.raises(Unreachable, match=urls[2]):
        client.dataset("train").sample(1, 2)


def test_one_server_grows_into_shards_under_a_running_writer_and_stream(urls):
    with connect(urls[1]) as first, connect(urls[:2]) as second, connect(urls) as third:
        data = first.dataset("train", max_steps=1000)
        fill(data, range(6))
        ids = by_id(data)
        with data.writer() as writer, data.stream(16, 4, online=True, prefetch=0) as stream:
            for turn, client in enumerate((first, second, third)):
                writer.add(one_row(99, turn))
                writer.flush()
                fill(client.dataset("train"), range(12 + 6 * turn))
                assert ids.items() <= by_id(data).items()
                ids = by_id(data)
                assert_batch(batch := next(stream))
                fresh = set(batch["episode"][batch["sample/online"], 0].tolist())
                assert fresh == set(range(6 + 6 * turn, 12 + 6 * turn))
        assert (data.info().episodes, data.info().max_steps, len(set(ids.values()))) == (
            25,
            1000,
            25,
        )
        assert all(part(third, "train", number).info().episodes for number in range(3))
        assert sorted(data.read(list(ids.values()))["episode"].flat) == [*range(24), 99]


def test_shards_that_hold_different_fields_are_not_joined(tmp_path):
    for number in range(2):
        with replaysvc.open(tmp_path / f"shard-{number}") as client:
            client.dataset("train").add_episode({"obs": np.zeros((3, 1 + number))})
    with open_shards(tmp_path, range(2)) as client:
        with pytest.raises(InvalidInput, match=r"'obs' is float64 \[.\] on shard .* but float64"):
            client.dataset("train").sample(1, 2)
        client.delete_dataset("train")


def test_shards_of_format_version_2_are_taken_up_in_any_order(tmp_path):
    """`listed.npz` has what that release read from them."""
    with tarfile.open(Path(__file__).parents[2] / "storage/formats/shards-2.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    expected = dict(np.load(tmp_path / "listed.npz"))
    with open_shards(tmp_path, (0, 2)) as client, pytest.raises(Conflict, match="is on 3 shards"):
        client.dataset("train").info()
    for order in ((2, 0, 1), (1, 2, 0)):
        with open_shards(tmp_path, order) as client:
            data = client.dataset("train")
            for source in (client.dataset("train@kept"), data):
                found = source.read(expected["step_id"], 5, fields=["obs", "image", "log_won"])
                assert all(
                    np.array_equal(found[n], expected[n]) for n in ("obs", "image", "log_won")
                )
                assert sum(source.episode(id)["log_won"].sum() for id in by_id(source)) == 5
            for id in by_id(data).keys() - {"e0"}:
                data.add_episode(data.episode(id, fields=["obs", "image"]), id=id)
            info = data.info()
            assert (info.episodes, info.max_steps, info.limiter["ratio"]) == (12, 100, 2)
            assert data.get_weights()[0] == 1
    shutil.rmtree(tmp_path / "shard-1")
    with open_shards(tmp_path) as client:
        assert "shard-1" in client.dataset("train").info().damage[0]["file"]
