"""D4RL, V-D4RL, OGBench and robomimic."""

import numpy as np
import pytest

import replaysvc
from formats.truth import (
    assert_episodes,
    cut_off,
    end_to_end,
    episode,
    only,
    part,
    three,
    transitions,
    with_text,
    without_final,
    write_hdf5,
)


def d4rl(path, episodes, without=(), **more):
    return write_hdf5(path, end_to_end([transitions(rows) for rows in episodes], without) | more)


def vectors(episodes):
    return [only(rows, "action", "reward", obs="state") for rows in episodes]


@pytest.mark.parametrize("without", [(), ("timeouts",)])
def test_d4rl_with_final_observations(cli, source, without):
    side = {"metadata/policy/weight": np.ones((16, 2)), "metadata/algorithm": "SAC"}
    cli.bring(d4rl(source / "hopper.hdf5", three(), without, **side))
    assert_episodes(cli.episodes(), vectors(three()))
    assert cli.summaries()[0].tags == {"source": "hopper.hdf5"}


def test_d4rl_without_final_observations_keeps_every_step_and_draws_the_terminal_ones(cli, source):
    path = d4rl(source / "x.hdf5", three(), ["next_observations"])
    assert "the last row has only its step (3 episodes)" in cli.bring(path).out
    assert_episodes(cli.episodes(), vectors(map(without_final, three())))
    with replaysvc.open(cli.store) as client:
        data = client.dataset("d")
        for summary in data.episodes():
            flags = data.episode(summary.id, fields=["sample/set/obs"])["sample/set/obs"]
            assert flags.tolist() == [True] * summary.steps + [False]
        drawn = data.sample(500, 2, mode="within", seed=0)["action"][:, 1, 0]
    assert set(-drawn) == {*range(1001, 1006), *range(2001, 2008), *range(3001, 3004)}


def test_d4rl_infos_stay_with_their_observation_or_their_action(cli, source):
    infos = {"infos/qpos": np.float32([1, 2, 3]), "infos/action_log_probs": np.float32([4, 5, 6])}
    cli.bring(d4rl(source / "x.hdf5", [episode(0, 4)], **infos), "--fields", "obs,infos/*")
    (rows,) = cli.episodes()
    assert [rows[name].tolist() for name in infos] == [[1, 2, 3, 0], [0, 4, 5, 6]]


def test_d4rl_with_no_sign_of_its_time_limit_asks_for_it(cli, source):
    episodes = [episode(0, 601, side=1), episode(1, 30, True, 1), episode(2, 601, side=1)]
    episodes.append(episode(3, 601, side=1))
    path = d4rl(source / "x.hdf5", episodes, ["timeouts", "next_observations"])
    assert "--time-limit N" in cli.bring(path, status=1).err
    cli.bring(path, "--time-limit", "600")
    assert_episodes(cli.episodes(), vectors(map(without_final, episodes)))


def test_d4rl_whose_terminals_mean_a_goal_asks(cli, source):
    rows = episode(0, 20)
    path = d4rl(source / "antmaze.hdf5", [rows], terminals=np.arange(19) > 10)
    assert "--done ignore" in cli.bring(path, status=1).err
    cli.bring(path, "--done", "ignore")
    assert_episodes(cli.episodes(), vectors([rows]))


def write_shards(folder, episodes, cuts):
    stream = end_to_end(episodes)
    arrays = {
        "observation": stream["image"].transpose(0, 3, 1, 2),
        "action": stream["action"],
        "reward": stream["reward"],
        "discount": 1 - stream["is_terminal"].astype(np.float32),
        "step_type": 1.0 - stream["is_first"] + stream["is_last"],
    }
    shards = zip(*(np.split(array, cuts) for array in arrays.values()), strict=True)
    return [
        write_hdf5(folder / f"{n}.hdf5", dict(zip(arrays, shard, strict=True)), compression="gzip")
        for n, shard in enumerate(shards, 8)
    ]


def pixels(episodes):
    return [
        only(rows, "image", "action", "reward")
        | {"discount": 1 - rows["is_terminal"].astype(np.float32)}
        for rows in episodes
    ]


def test_vd4rl_joins_an_episode_that_is_cut_between_files(cli, source):
    write_shards(source, three(), [8, 11])
    cli.bring(source)
    assert_episodes(cli.episodes(), pixels(three()))


@pytest.mark.parametrize("lose", [cut_off, lambda path: path.unlink()], ids=["cut off", "missing"])
def test_vd4rl_joins_nothing_across_a_lost_file(cli, source, lose):
    first, second, third = three()
    lost = write_shards(source, three(), [8, 11])[1]
    lose(lost)
    assert ("skipped 9.hdf5" in cli.bring(source, status=int(lost.exists())).err) == lost.exists()
    assert_episodes(cli.episodes(), pixels([first, part(second, 0, 2), part(second, 5, 9), third]))
    write_shards(source, three(), [8, 11])
    cli.bring(source)
    assert_episodes(cli.episodes(), pixels([first, third, second]))


@pytest.mark.parametrize(("field", "name"), [("state", "obs"), ("image", "image")])
def test_ogbench_boundaries_are_no_terminals(cli, source, field, name):
    episodes = [episode(number, rows) for number, rows in enumerate((300, 2, 500))]
    stream = end_to_end(episodes)
    actions = np.roll(stream["action"], -1, 0)
    actions[stream["is_last"]] = 77
    np.savez_compressed(
        source / "cube.npz",
        observations=stream[field],
        actions=actions,
        terminals=stream["is_last"].astype(np.float32),
        qpos=stream["state"],
    )
    cli.bring(source)
    expected = [only(rows, "action", qpos="state", **{name: field}) for rows in episodes]
    assert_episodes(cli.episodes(), expected)


def test_flat_npz_with_rewards_could_be_either(cli, source):
    tables = [transitions(rows) for rows in three()]
    np.savez(source / "x.npz", **end_to_end(tables, ["timeouts", "next_observations"]))
    message = cli.bring(source, status=1).err
    assert "--format d4rl" in message
    assert "--format ogbench" in message
    assert not cli.store.exists()
    assert "imported 2 episodes" in cli.bring(source, "--format", "d4rl").out


def robomimic(path, episodes, groups=("obs", "next_obs")):
    arrays = {"mask/valid": np.array([b"demo_10"])}
    for number, rows in zip((1, 2, 10), episodes, strict=True):
        demo = {"actions": rows["action"][1:], "rewards": rows["reward"][1:]}
        demo |= {"states": rows["state"][:-1] * 2, "actions_abs": rows["action"][1:] * 2}
        # Success, which comes a step before the recording stops.
        demo["dones"] = (np.arange(len(demo["rewards"]))[::-1] < 2).astype(int)
        for group, where in zip(groups, (slice(-1), slice(1, None)), strict=False):
            demo |= {f"{group}/{name}": rows[name][where] for name in ("state", "image")}
        demo |= {f"{group}/task": ["lift"] * len(demo["rewards"]) for group in groups}
        arrays |= {f"data/demo_{number}/{name}": array for name, array in demo.items()}
    return write_hdf5(path, arrays)


def unending():
    return [with_text(episode(number, rows), task="lift") for number, rows in enumerate((6, 9, 4))]


def test_robomimic_takes_dones_for_success_unless_told(cli, source):
    path = robomimic(source / "lift.hdf5", unending())
    assert "--done terminal" in cli.bring(path).out
    assert_episodes(cli.episodes(), unending())
    assert [summary.tags.get("valid") for summary in cli.summaries()] == [None, None, True]
    cli.bring(path, "--done", "terminal", dataset="ending")
    ending = [episode(number, rows, terminal=True) for number, rows in enumerate((5, 8, 3))]
    assert_episodes(cli.episodes("ending"), [with_text(rows, task="lift") for rows in ending])


def test_robomimic_without_next_observations_and_with_another_action(cli, source):
    path = robomimic(source / "lift.hdf5", unending(), ["obs"])
    cli.bring(path, "--rename", "action=delta", "--rename", "actions_abs=action")
    expected = list(map(without_final, unending()))
    expected = [rows | {"delta": rows["action"], "action": rows["action"] * 2} for rows in expected]
    assert_episodes(cli.episodes(), expected)


def test_a_raw_robomimic_file_has_only_states(cli, source):
    cli.bring(robomimic(source / "demo.hdf5", unending(), []))
    assert np.array_equal(cli.episodes()[0]["states"], without_final(unending()[0])["state"] * 2)
    assert cli.info().fields["states"].role == "observation"
