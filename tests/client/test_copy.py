import dataclasses

import numpy as np
import pytest

import replaysvc
from replaysvc_client import Conflict, InvalidInput, SchemaError
from support.cells import assert_same


@pytest.fixture
def other(tmp_path):
    with replaysvc.open(tmp_path / "other") as opened:
        yield opened


def rows(number, count=5):
    row = np.arange(count)
    return {"obs": 100.0 * number + row, "reward": 1.0 * (row > 0), "shaped": 1.0 * number * row}


def play(writer, steps):
    for step in steps:
        writer.add({"obs": float(step), "reward": 1.0})
    writer.flush()


def assert_copied(source, copy):
    ours, theirs = (
        [dataclasses.replace(e, started=0, updated=0, step_id=0) for e in data.episodes()]
        for data in (source, copy)
    )
    assert ours == theirs
    for episode in ours:
        assert_same(copy.episode(episode.id), source.episode(episode.id))


@pytest.mark.parametrize("part_bytes", [50, 1 << 20])
def test_a_whole_copy_is_the_same_dataset(client, other, monkeypatch, part_bytes):
    monkeypatch.setattr("replaysvc_client._write.copy._PART_BYTES", part_bytes)
    settings = {"max_steps": 14, "erase": "rows", "idle_timeout": 77, "about": {"fps": 5}}
    latent = {"latent": {"dtype": "float32", "mutable": True}}
    data = client.dataset("train", **settings, limiter={"ratio": 2}, fields=latent)
    for number in range(6):
        previous = str(number - 1) if number % 3 else None
        data.add_episode(rows(number), id=str(number), tags={"n": number}, follows=previous)
    step = list(data.episodes())[-1].step_id
    data.update([step + 1], priority=[7], fields={"latent": [0.5]})
    copy = other.dataset("copy")
    assert [data.copy_to(copy), data.copy_to(copy)] == [4, 0]
    assert next(copy.episodes()).first_row == 2
    assert_copied(data, copy)
    marks = ["sample/priority", "sample/set/latent"]
    assert_same(copy.episode("5", fields=marks), data.episode("5", fields=marks))
    ours, theirs = vars(data.info()), vars(copy.info())
    for key in (*settings, "total_steps", "total_episodes", "fields"):
        assert ours[key] == theirs[key]
    assert (theirs["limiter"]["ratio"], theirs["limiter"]["lead"]) == (2, 0)


def test_a_trimmed_copy_survives_a_restart(other, store):
    data = other.dataset("source", max_steps=5)
    with data.writer() as writer:
        play(writer, range(20))
    data.copy_to(store.client.dataset("copy"))
    assert_copied(data, store.restart().dataset("copy"))


def test_running_again_sends_what_is_new(client, other):
    data, copy = client.dataset("train", max_steps=12), other.dataset("copy")
    with data.writer() as writer:
        for steps in (range(5), range(5, 9), range(9, 18)):
            play(writer, steps)
            assert data.copy_to(copy) == 1
            assert_copied(data, copy)
        id = writer.episode_id()
    data.set_tags(id, ["good"])
    data.copy_to(copy)
    assert_copied(data, copy)


def test_the_rest_of_an_episode_that_the_copy_has_ended_is_a_new_one(client, other):
    data, copy = client.dataset("train"), other.dataset("copy")
    with data.writer() as writer:
        play(writer, range(4))
        id = writer.episode_id()
        data.fork("early").copy_to(copy)
        play(writer, range(4, 7))
    assert [data.copy_to(copy), data.copy_to(copy)] == [1, 0]
    held = {e.id: copy.episode(e.id)["obs"].tolist() for e in copy.episodes()}
    assert held == {id: [0, 1, 2, 3], f"{id}+3": [3, 4, 5, 6]}
    assert sum(episode.score for episode in copy.episodes()) == next(data.episodes()).score


def test_it_filters_drops_and_relabels(data, other):
    for number in range(4):
        data.add_episode(rows(number), id=str(number), tags={"odd": bool(number % 2)})
    copy = other.dataset("copy")
    data.copy_to(copy, rename={"shaped": "reward"}, tags={"odd": True}, sort="score", order="desc")
    assert [(e.id, e.score) for e in copy.episodes()] == [("1", 10), ("3", 30)]
    assert copy.info().fields.keys() == {"is_first", "obs", "reward"}
    assert (copy.info().fields["reward"].role, copy.info().total_episodes) == ("extra", 2)
    data.copy_to(other.dataset("bare"), fields=["obs"], limit=1)
    assert other.dataset("bare").episode("0").keys() == {"is_first", "obs"}


def test_a_merge_names_the_ids_that_mean_other_episodes(data, other):
    copy = other.dataset("copy")
    for target, ids in ((data, {"a": 0, "b": 1, "c": 2}), (copy, {"b": 9, "d": 3})):
        for id, number in ids.items():
            target.add_episode(rows(number), id=id)
    with pytest.raises(Conflict, match="1 of the ids") as refusal:
        data.copy_to(copy)
    assert refusal.value.details["episodes"] == ["b"]
    firsts = {e.id: copy.episode(e.id)["obs"][0] for e in copy.episodes()}
    assert firsts == {"a": 0, "b": 900, "c": 200, "d": 300}


def test_what_cannot_be_done_is_refused_before_any_row(client, data, other):
    data.add_episode(rows(0))
    narrow = other.dataset("narrow", fields={"obs": {"dtype": "float32"}})
    for target, options, error, message in [
        (narrow, {}, SchemaError, "float64 .* here and float32"),
        (other.dataset("new"), {"fields": ["image"]}, SchemaError, "no field 'image'"),
        (other.dataset("new"), {"rename": {"obs": "x", "shaped": "x"}}, InvalidInput, "twice"),
        (other.dataset("new"), {"min_reward": 1}, InvalidInput, "not a filter"),
        (client.dataset("train"), {}, InvalidInput, "itself"),
    ]:
        with pytest.raises(error, match=message):
            data.copy_to(target, **options)
    assert [(info.name, info.rows) for info in other.datasets()] == [("narrow", 0)]


def test_running_again_sends_the_sources_changes_and_keeps_the_targets(client, other):
    data = client.dataset("train", fields={"label": {"dtype": "int32", "mutable": True}})
    copy, names = other.dataset("copy"), ["sample/priority", "label"]

    def change(dataset, row, value):
        step = next(dataset.episodes()).step_id + row
        dataset.update([step], priority=value, fields={"label": [value]})
        dataset.flush()

    data.add_episode({"obs": np.zeros(3)}, id="a", tags={"old": 1, "kept": 1})
    change(data, 0, 2), change(data, 1, 2)
    data.copy_to(copy)
    change(data, 0, 3), change(copy, 1, 4)
    data.set_tags("a", {"kept": 1, "new": 1})
    copy.add_tags("a", {"kept": 2, "reviewed": True})
    data.copy_to(copy)
    assert [copy.episode("a")["label"].tolist(), next(copy.episodes()).tags] == [
        [3, 4, 0],
        {"kept": 2, "reviewed": True, "new": 1},
    ]
    assert copy.episode("a", fields=names)["sample/priority"].tolist() == [3, 4, 1]
