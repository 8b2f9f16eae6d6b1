"""Minari, written and read by the minari package itself."""

import minari
import numpy as np
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage

import replaysvc
from formats.truth import assert_episodes, cut_off, episode, only, three, with_text

STORAGES = ["hdf5", "arrow", "parquet"]
STATE = spaces.Box(-np.inf, np.inf, (3,), np.float32)
ACTION = spaces.Box(-np.inf, np.inf, (2,), np.float32)


def write(folder, storage, episodes, observe, space, act=None, action_space=ACTION, infos=None):
    MinariStorage.new(folder / "data", space, action_space, data_format=storage).update_episodes(
        EpisodeBuffer(
            seed=number + 5,
            observations=observe(rows),
            actions=act(rows) if act else rows["action"][1:],
            rewards=rows["reward"][1:],
            terminations=rows["is_terminal"][1:],
            truncations=(rows["is_last"] & ~rows["is_terminal"])[1:],
            infos=infos(rows) if infos else {},
        )
        for number, rows in enumerate(episodes)
    )


@pytest.mark.parametrize("storage", STORAGES)
def test_nested_spaces(cli, source, storage):
    def count(rows):
        return np.arange(len(rows["state"]))

    def observe(rows):
        text = ["go"] * len(rows["state"])
        return {"arm": (rows["state"], count(rows)), "action": rows["image"], "mission": text}

    grid = spaces.Box(0, 255, (16, 16, 3), np.uint8)
    arm = spaces.Tuple((STATE, spaces.Discrete(9)))
    write(
        *(source, storage, three(), observe),
        spaces.Dict(arm=arm, action=grid, mission=spaces.Text(5)),
        lambda rows: {"move": rows["action"][1:], "tool": count(rows)[1:]},
        spaces.Dict(move=ACTION, tool=spaces.Discrete(12)),
        lambda rows: {"speed": rows["state"] * 2},
    )
    cli.bring(source, "--fields", "*,infos/speed")
    renamed = {"arm/0": "state", "obs/action": "image", "action/move": "action"}
    assert_episodes(
        cli.episodes(),
        [
            with_text(only(rows, "reward", **renamed), mission="go")
            | {"arm/1": count(rows), "action/tool": count(rows), "infos/speed": rows["state"] * 2}
            for rows in three()
        ],
    )
    fields = cli.info().fields
    assert (fields["action/tool"].classes, fields["infos/speed"].role) == (12, "extra")
    assert [summary.tags["seed"] for summary in cli.summaries()] == [5, 6, 7]


@pytest.mark.parametrize("storage", STORAGES[:2])
@pytest.mark.parametrize("shape", [(32, 32, 3), (32, 32)])
def test_jpeg_frames_are_those_that_minari_reads(cli, source, storage, shape):
    episodes = [episode(0, 5, side=32), episode(1, 3, side=32)]
    # Files of equal length are stored in another way.
    episodes[1]["image"][:] = 9
    space = spaces.Box(0, 255, shape, np.uint8)
    write(
        source,
        storage,
        episodes,
        lambda r: r["image"][..., 0 if len(shape) == 2 else slice(3)],
        space,
    )
    cli.bring(source / "data")
    read = MinariStorage.read(source / "data").get_episodes([0, 1])
    for rows, theirs in zip(cli.episodes(), read, strict=True):
        assert np.array_equal(rows["image"], theirs["observations"])


def test_a_cut_off_or_missing_episode_is_skipped_by_name(cli, source):
    write(source, "arrow", three(), lambda rows: rows["state"], STATE)
    cut_off(source / "data" / "1" / "part-0.arrow")
    (source / "data" / "2").rename(source / "elsewhere")
    result = cli.bring(source, status=1)
    assert "skipped data/1/part-0.arrow" in result.err
    assert "skipped data/2: its data is missing" in result.err
    assert_episodes(cli.episodes(), [only(three()[0], "action", "reward", obs="state")])


def test_minari_loads_an_export(cli, tmp_path, monkeypatch):
    episodes = [episode(0, 6, terminal=True, side=32), episode(1, 9, side=32)]
    with replaysvc.open(cli.store) as client:
        data = client.dataset("d", fields={"logprob": {"dtype": "float32"}})
        for rows in episodes:
            data.add_episode(
                only(rows, "image", "action", "reward", logprob="reward", **{"arm/state": "state"})
            )
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
    cli.take(tmp_path / "datasets" / "walk-v2", "--format", "minari")
    assert list(minari.list_local_datasets()) == ["walk-v2"]
    dataset = minari.load_dataset("walk-v2")
    assert (dataset.total_episodes, dataset.total_steps, dataset.spec.version) == (2, 13, 2)
    for theirs, rows in zip(dataset, episodes, strict=True):
        seen = {"image": theirs.observations["image"][0], "arm": {"state": rows["state"][0]}}
        assert seen in dataset.observation_space
        assert theirs.actions[0] in dataset.action_space
        for got, wanted in (
            (theirs.observations["image"], rows["image"]),
            (theirs.observations["arm"]["state"], rows["state"]),
            (theirs.infos["logprob"], rows["reward"]),
            (theirs.actions, rows["action"][1:]),
            (theirs.rewards, rows["reward"][1:]),
            (theirs.terminations, rows["is_terminal"][1:]),
            (theirs.truncations, (rows["is_last"] & ~rows["is_terminal"])[1:]),
        ):
            assert np.array_equal(got, wanted)


def test_an_export_has_discrete_spaces_where_classes_are_declared(cli, tmp_path):
    fields = {"action": {"dtype": "int64", "classes": 4}}
    fields["obs"] = {"dtype": "int64", "shape": [2], "classes": [3, 5]}
    with replaysvc.open(cli.store) as client:
        client.dataset("d", fields=fields).add_episode({"obs": [[0, 1], [2, 4]], "action": [0, 3]})
    assert "needs rewards" in cli.take(tmp_path / "out", "--format", "minari").out
    dataset = minari.MinariDataset(tmp_path / "out" / "data")
    assert dataset.action_space == spaces.Discrete(4)
    assert dataset.observation_space == spaces.MultiDiscrete([3, 5])
    assert (dataset[0].actions.tolist(), np.isnan(dataset[0].rewards).tolist()) == ([3], [True])


def test_an_export_makes_up_no_action(cli, tmp_path):
    with replaysvc.open(cli.store) as client:
        client.dataset("d").add_episode({"obs": np.ones((3, 2))})
    cli.take(tmp_path / "out", "--format", "minari")
    dataset = minari.MinariDataset(tmp_path / "out" / "data")
    assert (len(dataset[0]), dataset[0].actions, dataset.action_space) == (2, {}, spaces.Dict())


def test_what_came_from_minari_goes_back_as_it_was(cli, source, tmp_path):
    space = spaces.Dict(
        arm=spaces.Tuple((spaces.Box(-9e3, 9e3, (3,)), spaces.Discrete(9, start=1))),
        action=spaces.Box(0, 255, (16, 16, 3), np.uint8),
    )
    moves = spaces.Box(np.float32([-8e3, 0]), np.float32([0, np.inf]))

    def observe(rows):
        return {"arm": (rows["state"], np.arange(len(rows["state"])) + 1), "action": rows["image"]}

    unfinished = episode(3, 4) | {"is_last": np.zeros(4, bool)}
    write(
        source,
        "hdf5",
        [*three(), unfinished],
        observe,
        space,
        None,
        moves,
        lambda r: {"v": r["state"]},
    )
    MinariStorage.read(source / "data").update_metadata({"ref_min_score": -9.0})
    cli.bring(source, "--fields", "*,infos/*")
    cli.take(tmp_path / "out", "--format", "minari")
    before, after = (MinariStorage.read(folder / "data") for folder in (source, tmp_path / "out"))
    assert (after.observation_space, after.action_space) == (space, moves)
    assert after.metadata["ref_min_score"] == -9
    assert [about["seed"] for about in after.get_episode_metadata(range(4))] == [5, 6, 7, 8]
    for one, other in zip(before.get_episodes(range(4)), after.get_episodes(range(4)), strict=True):
        np.testing.assert_equal(other, one)
