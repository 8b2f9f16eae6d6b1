"""What a source says twice is compared, and what is not stored is listed."""

import json

import h5py
import numpy as np
import pytest

from formats.truth import (
    assert_episodes,
    cut_off,
    end_to_end,
    episode,
    only,
    three,
    transitions,
    without_final,
    write_hdf5,
)
from formats.writers import picture_file, save, write_lerobot, write_rlds
from support.cameras import decode, encode, frames

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 4096\n"


def vectors(episodes):
    return [only(rows, "action", "reward", obs="state") for rows in episodes]


def demos(path, episodes):
    steps = [transitions(rows) for rows in episodes]
    names = {"observations": "obs/x", "next_observations": "next_obs/x", "actions": "actions"}
    arrays = {
        f"data/demo_{n}/{new}": s[old] for n, s in enumerate(steps) for old, new in names.items()
    }
    return write_hdf5(path, arrays | {"calibration": np.eye(3)})


def test_attributes_become_instructions_tags_and_about_and_the_rest_is_listed(cli, source):
    with h5py.File(path := demos(source / "x.hdf5", three()[:1]), "a") as file:
        file["data"].attrs["env_args"] = "{}"
        about = json.dumps({"lang": "open it", "more": "." * 300})
        file["data/demo_0"].attrs.update(ep_meta=about, num_samples=5, robot=np.bytes_("arm"))
    said = cli.bring(path).out
    assert ("not stored: calibration" in said, "--fields: ep_meta" in said) == (True, True)
    assert (set(cli.episodes()[0]["task"]), cli.summaries()[0].tags["robot"]) == (
        {"open it"},
        "arm",
    )
    assert cli.info().about == {"attributes": {"x.hdf5": {"env_args": "{}"}}}


def test_an_episode_that_contradicts_itself_is_skipped_by_name(cli, source):
    with h5py.File(path := demos(source / "x.hdf5", three()), "a") as file:
        file["data/demo_0"].attrs["num_samples"] = 4
        file["data/demo_1/next_obs/x"][3] += 1
    said = cli.bring(path, status=1).err
    assert "demo_0 of x.hdf5: it has 5 steps, where its num_samples says 4" in said
    assert "demo_1 of x.hdf5: after its step 3, the next values of 'obs/x'" in said
    assert cli.info().episodes == 1


@pytest.mark.parametrize(
    ("name", "row", "cause"),
    [
        ("timeouts", 6, "'timeouts' is set at step 1"),
        ("masks", 6, "'masks' is 0 at step 1"),
        ("t", 12, "'t' does not go on"),
    ],
)
def test_flags_and_numbers_are_held_against_ids(cli, source, name, row, cause):
    arrays = end_to_end([transitions(rows) for rows in three()])
    arrays |= {"episode_id": np.repeat([0, 1, 2], [5, 8, 3]), "masks": ~arrays["terminals"]}
    arrays["t"] = np.concatenate([np.arange(steps) for steps in (5, 8, 3)])
    arrays[name][row] = {"timeouts": 1, "masks": 0, "t": 30}[name]
    said = cli.bring(save(source / "x.npz", arrays), status=1).err
    assert "skipped episode 1 of x.npz" in said
    assert cause in said
    assert_episodes(cli.episodes(), vectors(three()[::2]))


def test_terminals_that_all_fall_at_one_round_length_may_be_a_time_limit(cli, source):
    made = [episode(number, rows, rows < 21, 1) for number, rows in enumerate((21, 9, 21, 21))]
    arrays = end_to_end([transitions(rows) for rows in made])
    arrays["terminals"] |= arrays.pop("timeouts")
    assert "--time-limit 20" in cli.bring(save(source / "x.npz", arrays), status=1).err
    cli.bring(source, "--time-limit", 20)
    assert_episodes(cli.episodes(), vectors(made))


@pytest.mark.parametrize("mode", ["same-step", "next-step"])
def test_a_reset_among_the_transitions_is_asked_about(cli, source, mode):
    tables = [transitions(rows) for rows in three()]
    if mode == "next-step":
        for at in (2, 1):
            reset = {name: np.zeros_like(column[:1]) for name, column in tables[at].items()}
            reset["observations"] = tables[at - 1]["next_observations"][-1:]
            tables.insert(at, reset | {"next_observations": tables[at]["observations"][:1]})
    arrays = end_to_end(tables)
    arrays["next_observations"][:-1] = arrays["observations"][1:]
    assert f"--autoreset {mode}" in cli.bring(save(source / "x.npz", arrays), status=1).err
    cli.bring(source, "--autoreset", mode)
    expected = three() if mode == "next-step" else map(without_final, three())
    assert_episodes(cli.episodes(), vectors(expected))


def test_dreamers_flags_beside_actions_that_were_taken_at_their_rows_are_asked_about(cli, source):
    rows = end_to_end([only(rows, "state", "action") for rows in three()])
    rows["action"][1:] = np.roll(rows["action"], -1, 0)[1:]
    assert "--aligned from" in cli.bring(save(source / "x.npz", rows), status=1).err


def test_what_was_worked_out_from_later_steps_is_no_observation(cli, source):
    steps = transitions(episode(0, 5))
    arrays = {"states": steps["observations"], "actions": steps["actions"]}
    arrays |= dict.fromkeys(("returns", "success", "next_actions", "log_probs"), steps["rewards"])
    assert (
        "'next_actions' was left out"
        in cli.bring(save(source / "x.npz", arrays), "--aligned", "from").out
    )
    assert [n for n, field in cli.info().fields.items() if field.role == "observation"] == [
        "states"
    ]
    assert np.array_equal(cli.episodes()[0]["success"][1:], steps["rewards"])


@pytest.mark.parametrize("pattern", ["data/1.parquet", "*/1.mp4", "meta/info.json", "x.hdf5"])
def test_a_pointer_of_git_lfs_is_named(cli, source, pattern):
    if pattern == "x.hdf5":
        (root := source / pattern).touch()
    else:
        root = write_lerobot(source, "v2.1", [{"action": np.ones(3)}] * 2, [[1, 2, 3]] * 2)
    next(source.glob(pattern)).write_text(POINTER)
    assert "is only a pointer of Git LFS" in cli.bring(root, status=1).err


def test_rlds_keeps_pictures_and_instructions_and_names_what_is_damaged(cli, source):
    pictures, files = frames(3), list(map(encode, frames(3)))
    steps = {"observation/image": np.array(files, object), "action/arm": np.ones((3, 2), "f4")}
    steps["observation/wrist"] = np.array(list(map(picture_file, pictures)), object)
    steps["observation/natural_language_instruction"] = np.array(["lift é"] * 3, object)
    write_rlds(source, [(steps, {"n": np.array(-n)}) for n in range(8)], shards=4)
    _, flipped, cut, lost = sorted(source.glob("*tfrecord*"))
    flipped.write_bytes(flipped.read_bytes().replace(b"lift", b"left", 1))
    cut_off(cut)
    lost.unlink()
    said = cli.bring(source, status=1).err
    assert f"episode 0 of {flipped.name}: its record fails its checksum" in said
    assert f"{lost.name}: it is missing" in said
    assert [summary.tags["n"] for summary in cli.summaries()] == [0, -1, -3, -4]
    assert f"{cut.name}: it has 1 episodes, where dataset_info.json says 2" in said
    rows = cli.episodes()[0]
    assert np.array_equal(rows["image"][:3], decode(files))
    assert np.array_equal(rows["wrist"][:3], pictures)
    assert (rows["task"][0], cli.info().fields["image"].codec) == ("lift é", "jpeg")


@pytest.mark.parametrize("ending", ["terminals", "not_done"])
def test_the_unused_part_of_a_buffer_makes_no_episode(cli, source, ending):
    seen = np.arange(1.0, 7).reshape(3, 2)
    arrays = {"states": seen, "next_states": seen + 2, "actions": [1, 0, 0], "rewards": [0.0] * 3}
    arrays[ending] = np.full(3, ending == "not_done")
    padded = {name: np.concatenate([a, np.zeros_like(a)]) for name, a in arrays.items()}
    np.savez(source / "buffer.npz", **padded)
    assert "a buffer's unused part (3 rows)" in cli.bring(source / "buffer.npz").out
    (stored,) = cli.episodes()
    assert stored["action"].tolist() == [0, 1, 0, 0] and not stored["is_terminal"].any()


def test_steps_in_a_grid_world_may_be_all_zeros(cli, source):
    cells, none = np.array([2, 1, 0, 0, 0]), np.zeros(4)
    arrays = {"states": cells[:-1], "next_states": cells[1:], "actions": none.astype(int)}
    np.savez(source / "grid.npz", **arrays, rewards=none, terminals=none)
    cli.bring(source / "grid.npz")
    assert cli.info().steps == 4
