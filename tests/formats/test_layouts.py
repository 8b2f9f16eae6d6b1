"""The general reader: known tools as rows of its table, and other files by its flags."""

import json
import shlex

import h5py
import numpy as np
import pyarrow as pa
import pytest
import zarr

import replaysvc
from formats.truth import (
    assert_episodes,
    end_to_end,
    episode,
    only,
    three,
    transitions,
    with_last_step,
    with_text,
    without_final,
    write_hdf5,
)
from support.cameras import assert_near, decode, encode, frames


def vectors(episodes):
    return [only(rows, "action", "reward", obs="state") for rows in episodes]


def never_terminal(episodes):
    return [rows | {"is_terminal": rows["is_terminal"] & False} for rows in episodes]


def commands(result):
    return [
        shlex.split(line)[1:] for line in result.err.splitlines() if line.startswith("  replaysvc")
    ]


def save(path, arrays):
    if path.suffix == ".npz":
        np.savez(path, **arrays)
    elif path.suffix == ".zarr":
        group = zarr.open_group(path, mode="w")
        for name, array in arrays.items():
            group.create_array(name, data=np.asarray(array))
    else:
        write_hdf5(path, arrays)
    return path


def test_d3rlpy_1_ends_episodes_at_its_episode_terminals(cli, source):
    arrays = end_to_end([transitions(rows) for rows in three()], ["next_observations"])
    arrays["episode_terminals"] = arrays.pop("timeouts") | arrays["terminals"]
    path = write_hdf5(source / "dump.h5", arrays | {"version": "1.0", "discrete_action": False})
    cli.bring(path)
    assert_episodes(cli.episodes(), vectors(map(without_final, three())))


def test_d3rlpy_2(cli, source):
    arrays = {"version": "2.1", "num_episodes": 12}
    episodes = [episode(number, 3, terminal=number % 2 == 1) for number in range(12)]
    for number, rows in enumerate(episodes):
        own = {"observations": rows["state"][:-1], "actions": rows["action"][1:]}
        own |= {"rewards": rows["reward"][1:, None], "terminated": rows["is_terminal"][-1]}
        arrays |= {f"{name}_{number}": array for name, array in own.items()}
    cli.bring(write_hdf5(source / "dump.h5", arrays))
    assert_episodes(cli.episodes(), vectors(map(without_final, episodes)))


def test_libero_is_not_shifted_but_for_its_states(cli, source):
    rows = episode(0, 6)
    demo = {"actions": rows["action"], "rewards": rows["reward"], "obs/state": rows["state"]}
    demo |= {"states": np.roll(rows["state"], 1, 0), "dones": rows["is_last"]}
    path = write_hdf5(source / "task.hdf5", {f"data/demo_0/{k}": v for k, v in demo.items()})
    cli.bring(path, dataset="shifted")
    with h5py.File(path, "a") as file:
        about = json.dumps({"language_instruction": "open it"})
        file["data"].attrs.update(bddl_file_name="task.bddl", problem_info=about)
    cli.bring(path, "--done", "terminal", "--fields", "*,states")
    states = np.concatenate([rows["state"][:-1], np.zeros((1, 3), np.float32)])
    expected = only(episode(0, 6, True), "state", "action", "reward") | {"states": states}
    assert_episodes(cli.episodes(), [with_text(expected, task="open it")])
    with replaysvc.open(cli.store) as client:
        assert client.dataset("d").statistics()["states"].count == 5
    assert "imported before with other values" in cli.bring(path, dataset="shifted", status=1).err
    assert cli.info("shifted").episodes == 1


def test_isaac_lab_saves_its_states_after_the_step(cli, source):
    rows = episode(0, 5)
    demo = {"actions": rows["action"][1:], "obs": rows["state"][:-1]}
    demo |= {"initial_state/robot": rows["state"][:1], "states/robot": rows["state"][1:]}
    path = write_hdf5(source / "x.hdf5", {f"data/demo_0/{k}": v for k, v in demo.items()})
    with h5py.File(path, "a") as file:
        file["data/demo_0"].attrs["success"] = True
    cli.bring(path, "--fields", "*,states/*")
    expected = only(without_final(rows), "action", obs="state") | {"states/robot": rows["state"]}
    assert_episodes(cli.episodes(), [expected])
    assert cli.summaries()[0].tags["success"] is True


@pytest.mark.parametrize("codec", [(), ("--codec", "jpeg")], ids=["pixels", "jpeg"])
def test_aloha_with_padded_jpeg_files(cli, source, codec):
    rows, files = episode(0, 5), [encode(picture) for picture in frames(4)]
    padded = np.array(files, "S2000").view(np.uint8).reshape(4, -1)
    arrays = {"observations/qpos": rows["state"][:-1], "action": rows["action"][1:]}
    depth = np.arange(4 * 20 * 20, dtype=np.uint8).reshape(4, 20, 20)
    arrays |= {"observations/images/top": padded, "observations/depth": depth}
    write_hdf5(source / "episode_0.hdf5", arrays | {"compress_len": np.ones((1, 4))})
    cli.bring(source, *codec)
    assert "1 were imported before" in cli.bring(source).out
    expected = only(without_final(rows), "action", qpos="state")
    files, depth = [*files, files[-1]], depth[[0, 1, 2, 3, 3]]
    assert_episodes(cli.episodes(), [expected | {"images/top": decode(files), "depth": depth}])
    if codec:
        with replaysvc.open(cli.store) as client:
            data, name = client.dataset("d"), "sample/jpeg/images/top"
            assert data.episode(next(data.episodes()).id, fields=[name])[name].tolist() == files


def test_maniskill(cli, source):
    arrays = {}
    for number, rows in enumerate(three()):
        own = {
            "obs/agent": rows["state"],
            "actions": rows["action"][1:],
            "rewards": rows["reward"][1:],
        }
        own |= dict.fromkeys(("terminated", "success"), rows["is_terminal"][1:])
        own |= {"truncated": rows["is_last"][1:], "env_states/cube": rows["state"]}
        arrays |= {f"traj_{number}/{name}": array for name, array in own.items()}
    about = {"episodes": [{"episode_id": 1, "episode_seed": 9, "success": False}]}
    (source / "trajectory.json").write_text(json.dumps(about))
    cli.bring(write_hdf5(source / "trajectory.h5", arrays))
    expected = [only(r, "action", "reward", agent="state", success="is_terminal") for r in three()]
    assert_episodes(cli.episodes(), expected)
    assert cli.summaries()[1].tags == {"source": "trajectory.h5", "seed": 9, "success": False}


def test_stable_baselines(cli, source):
    steps = end_to_end([transitions(rows) | {"starts": rows["is_first"][:-1]} for rows in three()])
    arrays = {
        "obs": steps["observations"],
        "actions": steps["actions"],
        "rewards": steps["rewards"],
    }
    arrays |= {"episode_starts": steps["starts"], "episode_returns": np.ones(3)}
    cli.bring(save(source / "expert.npz", arrays))
    assert_episodes(cli.episodes(), vectors(map(without_final, never_terminal(three()))))


@pytest.mark.parametrize("kind", ["npz", "arrow"])
def test_imitation(cli, source, kind):
    lists = {"obs": [r["state"] for r in three()], "acts": [r["action"][1:] for r in three()]}
    lists["rews"], terminal = [r["reward"][1:] for r in three()], [True, False, True]
    if kind == "npz":
        arrays = {name: np.concatenate(parts) for name, parts in lists.items()}
        np.savez(
            source / "x.npz", **arrays, terminal=terminal, indices=[5, 13], infos=np.full(16, {})
        )
    else:
        table = pa.table(
            {name: [list(own) for own in parts] for name, parts in lists.items()}
            | {"terminal": terminal}
        )
        with pa.ipc.new_stream(source / "data-00000-of-00001.arrow", table.schema) as file:
            file.write_table(table)
    cli.bring(source)
    assert_episodes(cli.episodes(), vectors(three()))


@pytest.mark.parametrize("suffix", [".npz", ".h5", ".zarr"])
@pytest.mark.parametrize("shape", ["files", "groups", "flags", "ends", "next"])
def test_a_final_observation_settles_the_alignment_with_no_flag(cli, source, suffix, shape):
    tables = [
        {"obs": r["state"], "act": r["action"][1:], "rew": r["reward"][1:]}
        | {"terminated": r["is_terminal"][1:], "truncated": r["is_last"][1:]}
        for r in three()
    ]
    flat = end_to_end(tables)
    if shape == "files":
        for number, table in enumerate(tables):
            path = save(source / f"{number}{suffix}", table)
            cli.bring(path)
    else:
        arrays = {
            "groups": {
                f"runs/ep{n}/{k}": v for n, own in enumerate(tables) for k, v in own.items()
            },
            "flags": flat,
            "ends": end_to_end(tables, ["truncated"]) | {"episode_ends": [5, 13, 16]},
            "next": end_to_end(
                [t | {"obs": t["obs"][:-1], "next_obs": t["obs"][1:]} for t in tables],
                ["truncated"],
            ),
        }
        cli.bring(save(source / f"x{suffix}", arrays[shape]))
    assert_episodes(cli.episodes(), vectors(three()))


def test_each_refusal_lists_the_arrays_and_prints_commands_that_work(cli, source):
    steps = end_to_end([transitions(rows) for rows in three()])
    arrays = {"q": steps["observations"], "ctrl": steps["actions"], "r": steps["rewards"]}
    arrays |= {"trial": np.repeat([7, 3, 7], [5, 8, 3]), "fell": steps["terminals"]}
    path = write_hdf5(source / "my lab's.h5", arrays)
    flags = "--episodes", "index:trial", "--reward", "r", "--terminal", "fell", "--rename", "q=obs"
    result = cli.bring(path, *flags, "--token", "secret", status=1)
    assert ("ctrl   float32  [16, 2]" in result.err, "secret" in result.err) == (True, False)
    (named,) = commands(result)
    taken_there, led_there = commands(cli.run(*named))
    assert not cli.store.exists()
    assert cli.run(*taken_there).status == 0
    assert_episodes(cli.episodes(), vectors(map(without_final, three())))
    assert "imported before with other values" in cli.run(*led_there).err
    assert cli.info().episodes == 3


def test_aligned_to_takes_several_episodes_as_they_are(cli, source):
    stream = end_to_end(three(), ["image", "is_first", "is_last"]) | {"episode_lengths": [6, 9, 4]}
    path = save(source / "x.h5", stream)
    assert "state" in cli.run("import", path, "--dry-run").err
    cli.bring(path, "--aligned", "to")
    assert_episodes(cli.episodes(), [only(r, "state", "action", "reward") for r in three()])


def test_a_log_probability_moves_with_its_action(cli, source):
    rows = episode(0, 5)
    arrays = {
        "x": rows["state"],
        "action": np.roll(rows["action"], -1, 0),
        "logprob": np.roll(rows["reward"], -1),
    }
    cli.bring(save(source / "x.h5", arrays), "--aligned", "from")
    assert_episodes(
        cli.episodes(), [only(with_last_step(rows), "action", x="state", logprob="reward")]
    )


@pytest.mark.parametrize(("rewards", "steps"), [([0, 0, 1], 3), ([0, 1, 1], 2), ([0, 0, 0], 2)])
def test_the_last_step_is_drawn_if_it_has_the_only_reward(cli, source, rewards, steps):
    demo = {"obs/x": np.zeros(3), "actions": np.arange(3.0), "rewards": rewards, "dones": [0, 0, 1]}
    cli.bring(write_hdf5(source / "x.hdf5", {f"data/demo_0/{k}": v for k, v in demo.items()}))
    assert [(summary.steps, summary.score) for summary in cli.summaries()] == [(3, sum(rewards))]
    with replaysvc.open(cli.store) as client:
        drawn = client.dataset("d").sample(99, 2, mode="within", seed=0)["action"][:, 1]
    assert set(drawn.flat) == set(range(steps))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--time-limit", "5"), "--time-limit does not apply"),
        (("--codec", "jpeg", "--fields", "state"), "finds no uint8"),
        (("--action", "torque"), "not an array"),
        (("--episodes", "rows"), "expected file"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused(cli, source, flags, message):
    result = cli.run(
        "import",
        save(source / "e.npz", episode(0, 4)),
        "--store",
        cli.store,
        "--dataset",
        "d",
        *flags,
    )
    assert (bool(result.status), message in result.err, cli.store.exists()) == (True, True, False)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("1.0.0/x.tfrecord-00000-of-00001", "without the features.json"),
        ("buffer.pkl", "is pickled"),
        ("run/0.mcap", "ROS bag or MCAP"),
        ("log.xlsx", "save it as CSV"),
    ],
)
def test_a_format_that_is_not_read_is_named(cli, source, name, cause):
    (path := source / name).parent.mkdir(exist_ok=True)
    path.write_bytes(b"data")
    for given in (source, path):
        assert cause in cli.bring(given, status=1).err


def test_keep_axes_and_jpeg(cli, source):
    rows = episode(0, 4) | {"image": frames(4), "stack": np.zeros((4, 4, 20, 20), np.uint8)}
    path = save(source / "e.npz", rows)
    assert "'stack' was moved to the end; --keep-axes" in cli.bring(path, dataset="moved").out
    assert (
        "'image' was encoded as JPEG at quality 90"
        in cli.bring(path, "--keep-axes", "--codec", "jpeg").out
    )
    (stored,) = cli.episodes()
    assert_near(stored.pop("image"), rows.pop("image"))
    assert_episodes([stored], [rows])
    assert "codec 'blosc'" in cli.bring(path, "--codec", "jpeg", dataset="moved", status=1).err


@pytest.mark.parametrize("import_first", [True, False])
@pytest.mark.parametrize("extras", [(), ("reward",), ("reward", "discount", "logprob", "task")])
def test_imports_and_an_ordinary_writer_share_a_dataset(cli, source, import_first, extras):
    rows = episode(0, 4, terminal=True)
    more = {
        "discount": np.float32(~rows["is_terminal"]),
        "logprob": rows["reward"],
        "task": ["go"] * 4,
    }
    path = save(
        source / "e.npz", only(rows, "state", "action") | {n: (rows | more)[n] for n in extras}
    )

    def write():
        with replaysvc.open(cli.store) as client, client.dataset("d").writer() as writer:
            writer.add({"state": np.zeros(3, "f4"), "is_first": True})
            writer.add(
                {
                    "state": np.ones(3, "f4"),
                    "action": [1.0, 2.0],
                    "reward": 5.0,
                    "is_terminal": True,
                }
            )

    for step in (lambda: cli.bring(path), write)[:: 1 if import_first else -1]:
        step()
    assert sorted(s.score for s in cli.summaries()) == sorted(
        [5, rows["reward"].sum() * bool(extras)]
    )
    for stored in cli.episodes():
        assert stored["is_terminal"][-1]
        assert np.array_equal(
            stored.get("discount", ~stored["is_terminal"]), ~stored["is_terminal"]
        )


def test_rounding_to_a_datasets_type_is_told(cli, source):
    cli.bring(save(source / "a.npz", episode(0, 4)))
    wide = episode(1, 4) | {"state": np.full((4, 3), 0.1)}
    assert "'state' was rounded from float64" in cli.bring(save(source / "b.npz", wide)).out


def test_text_that_was_left_out_at_first_is_refused_and_doubles_nothing(cli, source):
    rows = {
        "observations": np.ones((3, 2)),
        "actions": np.ones(3),
        "rewards": np.ones(3),
        "terminals": [0, 0, 1],
    }
    arrays = {
        f"observations/{k}": v
        for k, v in {"x": rows.pop("observations"), "said": [b"a"] * 3}.items()
    }
    path = write_hdf5(source / "x.hdf5", arrays | rows)
    cli.bring(path, "--fields", "x")
    assert "field 'said' of rows 0 to 3 differs" in cli.bring(path, status=1).err
    assert cli.info().episodes == 1
