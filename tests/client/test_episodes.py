"""Storing, listing, reading and deleting whole episodes."""

import numpy as np
import pytest

from replaysvc_client import Conflict, InvalidInput, NotFound, SchemaError
from support.cells import assert_episode, assert_same, rows


def test_an_episode_comes_back_with_its_summary(data):
    episode = data.add_episode(rows(1, 40), tags=["demo", "día 1"])
    assert_episode(data.episode(episode), 1, 40)
    (summary,) = data.episodes()
    assert (summary.id, summary.rows, summary.steps, summary.first_row) == (episode, 40, 39, 0)
    assert (summary.score, summary.running, summary.tags) == (39.0, False, ["demo", "día 1"])
    info = data.info()
    assert (info.steps, info.rows, info.episodes, info.running_episodes) == (39, 40, 1, 0)
    assert (info.total_steps, info.total_episodes, info.max_steps) == (39, 1, 0)
    assert info.raw_bytes == 40 * (1200 + 8 + 4 + 12 + 4 + 1)
    assert 0 < info.stored_bytes < info.raw_bytes
    assert (info.fields["image"].dtype, info.fields["image"].shape) == (np.uint8, (20, 20, 3))


def test_part_of_an_episode(data):
    data.add_episode(rows(1, 300), id="e")
    assert_episode(data.episode("e", 100, 260), 1, 260, 100)
    assert_episode(data.episode("e", -5), 1, 300, 295)
    assert_episode(data.episode("e", 290, 1000), 1, 300, 290)
    assert data.episode("e", 7, 7)["image"].shape == (0, 20, 20, 3)
    assert_same(data.episode("e", fields=["obs"]), {"obs": rows(1, 300)["obs"]})
    with pytest.raises(SchemaError, match=r"no field 'nope'.*obs"):
        data.episode("e", fields=["nope"])


def test_episodes_are_listed_oldest_first_across_pages(data):
    with data.writer() as writer:
        for number in range(2100):
            writer.add({"reward": float(number), "is_last": True})
    assert [summary.score for summary in data.episodes()] == list(range(2100))


def test_a_repeat_stores_nothing_twice(data):
    for _ in range(2):
        data.add_episode(rows(1, 10), id="e")
    assert (data.info().total_episodes, data.info().total_steps) == (1, 9)


@pytest.mark.parametrize(
    "other",
    [rows(2, 10), rows(1, 11), rows(1, 9), rows(1, 10) | {"image": rows(2, 10)["image"]}],
    ids=["different", "longer", "shorter", "other pixels"],
)
def test_other_rows_under_a_stored_id_conflict(data, other):
    data.add_episode(rows(1, 10), id="e")
    with pytest.raises(Conflict, match="10 rows") as caught:
        data.add_episode(other, id="e")
    assert caught.value.details["rows"] == 10
    assert_episode(data.episode("e"), 1, 10)


def test_a_deleted_episode_frees_its_id_and_totals_do_not_fall(store):
    data = store.client.dataset("train")
    for number in range(3):
        data.add_episode(rows(number, 10), id=f"e{number}")
    data.delete_episode("e1")
    data = store.restart().dataset("train")
    assert (data.info().steps, data.info().total_steps, data.info().total_episodes) == (18, 27, 3)
    for call in (data.episode, data.delete_episode):
        with pytest.raises(NotFound, match="has been erased"):
            call("e1")
    data.add_episode(rows(7, 4), id="e1")
    assert_episode(data.episode("e1"), 7, 4)


@pytest.mark.parametrize("episode", ["", ".", "..", "a/b", "x" * 10_000, "a\0b", "\ud800", 7])
def test_ids_that_cannot_be_stored_are_refused(client, data, episode):
    with pytest.raises(InvalidInput, match="id"):
        data.add_episode(rows(1, 3), id=episode)
    assert client.datasets() == []


def test_any_other_text_is_a_name(store):
    texts = ["a b", "A b", "a%2Fb", "...", ".hidden", "a\\b", "?x=1#y", "<b>", "日本語", "ü" * 128]
    for number, text in enumerate(texts):
        store.client.dataset(text).add_episode(rows(number, 3), id=text, tags={text: text})
    client = store.restart()
    assert sorted(info.name for info in client.datasets()) == sorted(texts)
    for number, text in enumerate(texts):
        assert_episode(client.dataset(text).episode(text), number, 3)
        assert [summary.tags for summary in client.dataset(text).episodes()] == [{text: text}]
    assert sorted(path.name for path in store.directory.iterdir()) == ["datasets", "lock"]


def test_a_mistyped_dataset_is_not_created_and_the_error_lists_the_others(client):
    client.dataset("train", max_steps=10)
    with pytest.raises(NotFound, match=r"'trian'.*'train'"):
        client.dataset("trian").info()
    assert [info.name for info in client.datasets()] == ["train"]


def test_a_deleted_dataset_starts_anew(client, data):
    data.add_episode(rows(1, 5), id="e")
    client.delete_dataset("train")
    assert client.datasets() == []
    data.add_episode({"other": np.zeros(3)}, id="e")
    assert (data.info().total_steps, list(data.info().fields)) == (2, ["is_first", "other"])


def test_is_first_is_the_stores(data):
    data.add_episode(rows(1, 4) | {"is_first": np.zeros(4, bool)}, id="e")
    assert data.episode("e")["is_first"].tolist() == [True, False, False, False]
    with pytest.raises(SchemaError, match="row 2"):
        data.add_episode(rows(2, 4) | {"is_first": [True, False, True, False]})
    assert data.info().episodes == 1


def test_a_non_finite_score_survives_json(data):
    data.add_episode({"reward": [0.0, np.inf], "log_x": [0.0, np.nan]})
    (summary,) = data.episodes()
    assert summary.score == np.inf
    assert np.isnan(summary.logs["log_x"])


def test_settings_and_summaries_survive_a_restart(store):
    data = store.client.dataset(
        "train", max_steps=500, max_bytes=10**9, idle_timeout=77, precision=32
    )
    data.add_episode({"reward": [0, 1, 2], "log_wood": [0, 1, 1]}, tags={"task": "walk", "seed": 3})
    before = list(data.episodes()), data.info()
    data = store.restart().dataset("train")
    assert list(data.episodes()) == before[0]
    assert vars(data.info()) | {"stored_bytes": 0} == vars(before[1]) | {"stored_bytes": 0}
