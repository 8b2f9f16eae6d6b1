"""The formats made of .npz files: Dreamer's two, DrQ-v2's and Crafter's."""

import numpy as np
import pytest

from formats.truth import assert_episodes, cut_off, end_to_end, episode, only, part, three


def test_dreamer_variants(cli, source):
    first, second, third = three()
    np.savez(source / "t-a-6.npz", **first | {"log_partial": np.ones(2), "note": np.array("hi")})
    turned = {"image": second["image"].transpose(0, 3, 1, 2), "reward": second["reward"][:, None]}
    np.savez(source / "t-b-8.npz", **second | turned | {"is_first": np.zeros(9, bool)})
    np.savez(source / "t-c-99.npz", **third | {"state": np.asfortranarray(third["state"], ">f4")})
    assert "'log_partial' was left out" in cli.bring(source).out
    assert_episodes(cli.episodes(), three())
    assert [summary.id for summary in cli.summaries()] == ["t-a-6", "t-b-8", "t-c-99"]


def test_a_zero_discount_is_a_terminal_except_in_row_0(cli, source):
    rows = episode(0, 5, terminal=True) | {"discount": np.float32([0, 1, 1, 1, 0])}
    np.savez(source / "x.npz", **{k: v for k, v in rows.items() if not k.startswith("is_")})
    cli.bring(source)
    assert_episodes(cli.episodes(), [rows])


def test_drqv2_moves_stacked_frames_last_and_orders_by_number(cli, source):
    expected = []
    for number, rows in zip((2, 10), three(), strict=False):
        stack = np.concatenate([rows["image"] + n for n in range(3)], -1)
        discount = 1 - rows["is_terminal"].astype(np.float32)
        np.savez(
            source / f"20260101T000000_{number}_5.npz",
            observation=stack.transpose(0, 3, 1, 2),
            action=rows["action"],
            reward=rows["reward"][:, None],
            discount=discount[:, None],
        )
        expected.append(only(rows, "action", "reward") | {"image": stack, "discount": discount})
    cli.bring(source)
    assert_episodes(cli.episodes(), expected)


def test_exorl_keeps_its_physics_out_of_the_observations(cli, source):
    rows = episode(0, 5)
    arrays = {"physics": rows["state"] * 2, "discount": np.ones(5, np.float32)}
    np.savez(
        source / "episode_000000_4.npz",
        observation=rows["state"],
        **{name: rows[name] for name in ("action", "reward")} | arrays,
    )
    cli.bring(source)
    assert_episodes(cli.episodes(), [only(rows, "action", "reward", obs="state") | arrays])
    assert cli.info().fields["physics"].role == "extra"


def test_crafter_tells_death_from_the_time_limit(cli, source):
    expected = []
    for number, rows in enumerate(three()):
        discount = 1.0 - rows["is_terminal"]
        arrays = only(rows, "image", "reward") | {"action": np.arange(len(discount))}
        arrays["achievement_wake_up"] = np.arange(len(discount)) // 2
        recorded = {name: array for name, array in arrays.items() if not name.startswith("is_")}
        path = source / f"2026010{number}T000000-ach1-len5.npz"
        np.savez(path, **recorded, done=rows["is_last"], discount=discount * ~rows["is_first"])
        expected.append(arrays | {"discount": discount})
    (source / "stats.jsonl").write_text("{}\n")
    cli.bring(source)
    assert_episodes(cli.episodes(), expected)
    roles = {name: field.role for name, field in cli.info().fields.items()}
    assert [name for name in roles if roles[name] == "observation"] == ["image"]


def write_chain(folder, worker, episodes, size=4, action="action"):
    """A worker's rows as DreamerV3 saves them. The last successor is never written."""
    stream = end_to_end(episodes)
    stream[action] = np.roll(stream.pop("action"), -1, 0)
    rows = len(stream["reward"])
    stream |= {"stepid": np.ones((rows, 20), np.uint8), "dyn/deter": stream["state"] * 3}
    paths = []
    for number, start in enumerate(range(0, rows, size)):
        uuid, successor = (f"{worker}{n:021d}" for n in (number, number + 1))
        length = min(size, rows - start)
        paths.append(folder / f"20260101T0000{number:02d}F000000-{uuid}-{successor}-{length}.npz")
        np.savez(paths[-1], **{name: array[start : start + size] for name, array in stream.items()})
    return paths


def test_dreamerv3_follows_each_worker_and_shifts_only_actions(cli, source):
    first, second, third = three()
    write_chain(source, "a", [first, third])
    write_chain(source, "b", [second])
    assert "stepid, dyn/deter" in cli.bring(source).out
    assert_episodes(cli.episodes(), [first, third, second])
    assert cli.follows() == [None, 0, None]
    cli.bring(source, "--fields", "*,dyn/*", dataset="latents")
    assert np.array_equal(cli.episodes("latents")[0]["dyn/deter"], first["state"] * 3)
    assert "stepid" not in cli.info("latents").fields


@pytest.mark.parametrize("lose", [cut_off, lambda path: path.unlink()], ids=["cut off", "missing"])
def test_dreamerv3_joins_nothing_across_a_lost_chunk(cli, source, lose):
    rows = episode(0, 14, terminal=True)
    lost = write_chain(source, "a", [rows])[1]
    lose(lost)
    result = cli.bring(source, status=int(lost.exists()))
    assert (lost.name in result.err) == lost.exists()
    assert_episodes(cli.episodes(), [part(rows, 0, 4), part(rows, 8, 14)])
    assert cli.follows() == [None, None]


@pytest.mark.parametrize("number", [0, 1])
def test_dreamerv3_doubles_no_step_when_a_lost_chunk_is_restored(cli, source, number):
    rows = episode(0, 14, terminal=True)
    lost = write_chain(source, "a", [rows])[number]
    lost.rename(source / "away")
    cli.bring(source)
    (source / "away").rename(lost)
    cli.bring(source)
    assert_episodes(cli.episodes(), [part(rows, 0, 4), part(rows, 3, None)] if number else [rows])


@pytest.mark.parametrize("saved", [1, 6])
def test_dreamerv3_of_a_run_that_goes_on_doubles_no_step(cli, source, saved):
    before, rows = episode(1, 8 - saved), episode(0, saved + 3, terminal=True)
    last = write_chain(source, "a", [before, rows])[-1]
    last.rename(source / "later")
    cli.bring(source)
    (source / "later").rename(last)
    for _ in range(2):
        cli.bring(source)
        assert_episodes(cli.episodes(), [before, part(rows, 0, saved), part(rows, saved - 1, None)])


def test_early_dreamerv3_saves_a_chunk_twice_and_with_unwritten_rows(cli, source):
    rows = episode(0, 6)
    (path,) = write_chain(source, "a", [rows, episode(9, 2)], size=8)
    for length in (3, 6):
        path.with_name(path.name.replace("-8.npz", f"-{length}.npz")).write_bytes(path.read_bytes())
    path.unlink()
    cli.bring(source)
    assert_episodes(cli.episodes(), [rows])


def test_dreamerv3_asks_which_field_is_the_action(cli, source):
    write_chain(source, "a", three(), action="move")
    assert "--rename NAME=action" in cli.bring(source, status=1).err
    cli.bring(source, "--rename", "move=action")
    assert_episodes(cli.episodes(), three())
