"""What `replaysvc import` does for every format: flags, reruns, bad files and memory."""

import io
import shutil
import sys
import tracemalloc

import numpy as np
import pytest
import zarr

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
    write_hdf5,
)
from replaysvc.formats import importing
from replaysvc_core.uploader import Uploader
from support.server import Server, wait_until


def write_files(folder, episodes):
    folder.mkdir(exist_ok=True)
    for number, rows in enumerate(episodes):
        np.savez(folder / f"episode_{number}.npz", **rows)
    return folder


def write_flat(folder, episodes):
    folder.mkdir(exist_ok=True)
    write_hdf5(folder / "data.hdf5", end_to_end([transitions(rows, "image") for rows in episodes]))
    return folder


def pixels(episodes):
    return [only(rows, "image", "action", "reward") for rows in episodes]


def test_a_dry_run_shows_what_it_found_and_stores_nothing(cli, source):
    write_flat(source, three())
    result = cli.run("import", source, "--dry-run", "--rename", "image=camera", "--max-steps", 10)
    for words in ("format: d4rl", "alignment: from", "3 episodes (16 steps", "2 end in a terminal"):
        assert words in result.out
    assert "camera uint8 [16, 16, 3] observation" in " ".join(result.out.split())
    assert "a budget of 10 steps" in result.out
    cli.bring(source, "--dry-run")
    assert not cli.store.exists()


def test_fields_are_picked_and_renamed(cli, source):
    cli.bring(write_files(source, three()), "--fields", "sta*", "--rename", "state=obs")
    assert_episodes(cli.episodes(), [only(r, "action", "reward", obs="state") for r in three()])


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--fields imge", "'imge', which is not among the fields of episode_0.npz: state, image"),
        ("--rename stat=obs", "--rename names 'stat'"),
        ("--rename state=image", "two fields the name 'image'"),
        ("--rename state", "expected OLD=NEW"),
        ("--rename state=is_last", "set by the import"),
        ("--done terminal", "--done does not apply"),
        ("--format lerobot", "dreamerv3-torch or DreamerV2 (--format npz), not lerobot"),
    ],
)
def test_a_wrong_flag_is_one_line_and_leaves_no_store(cli, source, flags, words):
    write_files(source, three())
    result = cli.run("import", source, "--store", cli.store, "--dataset", "d", *flags.split())
    assert (result.status > 0, result.err.count("\n"), words in result.err) == (True, 1, True)
    assert not cli.store.exists()


def test_a_real_run_needs_a_store_and_a_dataset(cli, source):
    result = cli.run("import", write_files(source, three()))
    assert (result.status, "required: --store, --dataset" in result.err) == (2, True)


def test_a_parent_folder_names_the_sources_in_it(cli, source):
    write_files(source / "train_eps", three())
    assert f"these do: {source / 'train_eps'}" in cli.bring(source, status=1).err


def test_side_files_are_ignored_and_bad_ones_counted(cli, source):
    write_files(source, three())
    for name in ("train.log", "._episode_0.npz", "videos.zip"):
        (source / name).write_text("not data")
    np.savez(source / "a_statistics.npz", mean=np.ones(3))
    write_hdf5(source / "weights.h5", {"layer": np.ones(3)})
    assert cli.bring(source, dataset="clean").err == ""
    cut_off(source / "episode_1.npz")
    (source / "empty\x1b.npz").touch()
    np.savez(source / "uneven.npz", **episode(5, 4) | {"state": np.ones((3, 3))})
    result = cli.bring(source, status=1)
    names = [line.split()[2] for line in result.err.splitlines()]
    assert names == ["empty\\x1b.npz:", "episode_1.npz:", "uneven.npz:"]
    assert "3 skipped" in result.out
    assert_episodes(cli.episodes(), three()[::2])


def test_a_lone_cut_off_file_is_counted_too(cli, source):
    cut_off(write_flat(source, three()) / "data.hdf5")
    result = cli.bring(source, status=1)
    assert ("skipped data.hdf5" in result.err, "1 skipped" in result.out) == (True, True)


def test_a_flipped_bit_in_a_large_file_stores_none_of_it(cli, source):
    stream = end_to_end([episode(number, 200) for number in range(4)])
    path = source / "x.npz"
    np.savez(
        path, observations=stream["image"], actions=stream["action"], terminals=stream["is_last"]
    )
    data = bytearray(path.read_bytes())
    data[1000] ^= 1
    path.write_bytes(data)
    result = cli.bring(path, status=1)
    assert (result.err.count("\n"), "skipped x.npz" in result.err) == (1, True)
    assert "imported 0 episodes" in result.out


def test_nothing_is_unpickled(cli, source):
    witness, rows = source / "unpickled", episode(0, 3)

    class Toucher:
        def __reduce__(self):
            return witness.touch, ()

    np.savez(source / "x.npz", **rows, info=np.array([Toucher()] * 3))
    assert "'info' holds pickled" in cli.bring(source, status=1).err
    cli.bring(source, "--fields", "state,image")
    assert_episodes(cli.episodes(), [rows])
    assert not witness.exists()


def test_files_that_do_not_show_their_alignment_need_the_format(cli, source):
    np.savez(source / "a.npz", obs=np.ones((3, 2)), action=[0, 1, 1])
    assert "imported 1 episodes" in cli.bring(source, dataset="alone").out
    np.savez(source / "b.npz", obs=np.ones((3, 2)), action=[1, 0, 1])
    assert "a.npz is ambiguous" in cli.bring(source, status=1).err
    assert "imported 2 episodes" in cli.bring(source, "--format", "npz").out


def test_two_formats_in_one_folder_need_the_format(cli, source):
    write_flat(write_files(source, [episode(7, 3)]), three())
    assert "--format d4rl or --format npz" in cli.bring(source, status=1).err
    assert "passed over (1 file)" in cli.bring(source, "--format", "d4rl").out
    assert_episodes(cli.episodes(), pixels(three()))


def test_a_missing_extra_names_its_install_command(cli, source, monkeypatch):
    write_flat(source, three())
    monkeypatch.setitem(sys.modules, "h5py", None)
    result = cli.bring(source, status=1)
    assert (result.err.count("\n"), 'pip install ".[hdf5]"' in result.err) == (1, True)


def test_a_source_that_does_not_fit_the_dataset_is_named_once(cli, source, tmp_path):
    cli.bring(write_files(tmp_path / "other", three()))
    result = cli.bring(write_flat(source, three()), status=1)
    assert result.err.count("\n") == 1
    assert "skipped data.hdf5: field 'state' is missing" in result.err


@pytest.mark.parametrize("write", [write_files, write_flat])
def test_sources_with_the_same_names_neither_collide_nor_double(cli, tmp_path, write):
    others = [episode(number + 5, len(rows["state"])) for number, rows in enumerate(three())]
    cli.bring(write(tmp_path / "a", pixels(three())))
    assert "imported 3 episodes (16 steps)" in cli.bring(write(tmp_path / "b", pixels(others))).out
    shutil.move(tmp_path / "b", tmp_path / "moved")
    for name in ("moved", "a"):
        assert "(0 steps) into 'd'; 3 were imported before" in cli.bring(tmp_path / name).out
    assert_episodes(cli.episodes(), pixels(three() + others))


def test_ids_stay_the_same_between_releases(cli, source):
    cli.bring(write_flat(source, three()[:1]))
    assert [summary.id for summary in cli.summaries()] == ["episode_0-6ba665bd261d"]


def test_a_source_that_has_grown_adds_what_is_new(cli, source):
    cli.bring(write_flat(source, three()[:2]))
    result = cli.bring(write_flat(source, three()))
    assert "imported 1 episodes (3 steps) into 'd'; 2 were imported before" in result.out


def test_another_reading_of_the_same_source_is_refused(cli, source):
    cli.bring(write_flat(source, three()))
    assert (
        "imported before with other values" in cli.bring(source, "--done", "ignore", status=1).err
    )
    assert_episodes(cli.episodes(), pixels(three()))


def test_what_the_budget_erased_is_told_and_comes_back_with_a_larger_one(cli, source):
    result = cli.bring(write_flat(source, three()), "--max-steps", 11)
    assert "oldest 5 steps were erased" in result.out
    assert_episodes(cli.episodes(), pixels(three()[1:]))
    assert "imported 1 episodes" in cli.bring(source, "--max-steps", 0).out
    assert_episodes(cli.episodes(), pixels([*three()[1:], three()[0]]))


@pytest.fixture
def interrupt(cli, monkeypatch):
    """Runs an import in small parts, and presses Ctrl-C once it has stored some."""
    monkeypatch.setattr(importing, "PART_BYTES", 8000)
    append = Uploader._append

    def run(source, writes):
        def counted(*arguments):
            nonlocal writes
            reply = append(*arguments)
            writes -= 1
            if not writes:
                raise KeyboardInterrupt
            return reply

        with monkeypatch.context() as patch:
            patch.setattr(Uploader, "_append", counted)
            assert "the same command goes on" in cli.bring(source, status=130).err

    return run


@pytest.mark.parametrize("writes", range(1, 6))
def test_an_interrupted_import_goes_on(cli, source, interrupt, writes):
    episodes = [episode(0, 4), episode(1, 25, terminal=True), episode(2, 4)]
    interrupt(write_flat(source, episodes), writes)
    cli.bring(source)
    assert_episodes(cli.episodes(), pixels(episodes))
    assert (cli.info().total_steps, cli.info().running_episodes) == (30, 0)


def test_a_part_that_was_ended_as_idle_goes_on_in_a_new_episode(cli, source, interrupt):
    rows = pixels([episode(0, 25, terminal=True)])[0]
    interrupt(write_flat(source, [rows]), 1)
    with replaysvc.open(cli.store) as client:
        data = client.dataset("d", idle_timeout=0.01)
        wait_until(lambda: not data.info().running_episodes)
        client.dataset("d", idle_timeout=0)
    for _ in range(2):
        cli.bring(source)
        head = {name: column[:10] for name, column in rows.items()}
        assert_episodes(cli.episodes(), [head, part(rows, 9, 25)])


def test_a_server_with_small_limits_gets_small_parts(cli, source, tmp_path):
    episodes = [episode(number, 60) for number in range(3)]
    write_flat(source, episodes)
    with Server(tmp_path, "--max-request-bytes", 20_000, "--max-batch-bytes", 20_000) as server:
        arguments = ("--store", server.url, "--dataset", "d")
        assert "3 episodes (177 steps)" in cli.run("import", source, *arguments).out
        assert "3 were imported before" in cli.run("import", source, *arguments).out
        assert cli.run("export", tmp_path / "out", *arguments).status == 0
    cli.bring(tmp_path / "out", dataset="again")
    assert_episodes(cli.episodes("again"), pixels(episodes))


@pytest.mark.parametrize(("terminal", "end"), [(True, "\r"), (False, "\n")])
def test_progress_is_shown(cli, source, monkeypatch, terminal, end):
    stderr = io.StringIO()
    monkeypatch.setattr(stderr, "isatty", lambda: terminal)
    monkeypatch.setattr(sys, "stderr", stderr)
    for name in ("_TERMINAL_SECONDS", "_LOG_SECONDS"):
        monkeypatch.setattr(f"replaysvc.cli.terminal.{name}", 0)
    cli.bring(write_flat(source, three()))
    assert [line[:4] for line in stderr.getvalue().split(end)[:3]] == ["0%: ", "33%:", "67%:"]


def write_large(path, rows, lengths):
    image = np.broadcast_to(np.uint8(3), (rows, 128, 128, 3))
    action, ends = np.arange(rows, dtype=np.float32), np.arange(rows) % lengths == lengths - 1
    if path.suffix == ".npz":
        np.savez_compressed(path, observations=image, actions=action, terminals=ends)
    elif path.suffix == ".hdf5":
        arrays = {"observations": image, "actions": action, "rewards": action}
        write_hdf5(path, arrays | {"terminals": ends, "timeouts": ends})
    else:
        group = zarr.open_group(path, mode="w", zarr_format=2)
        group.create_array("data/img", data=image, chunks=(20, 128, 128, 3))
        group.create_array("data/action", data=action)
        group.create_array("meta/episode_ends", data=np.flatnonzero(ends) + 1)


@pytest.mark.parametrize(("name", "lengths"), [("x.npz", 2000), ("x.hdf5", 20), ("x.zarr", 40)])
def test_memory_is_a_small_part_of_the_source(cli, source, server, monkeypatch, name, lengths):
    monkeypatch.setattr(importing, "PART_BYTES", 2 << 20)
    write_large(source / name, 2000, lengths)
    tracemalloc.start()
    try:
        result = cli.run("import", source, "--store", server.url, "--dataset", "d")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    # Only the rows of the .npz file are aligned as they are stored.
    assert f"({2000 - (name == 'x.npz'):,} steps)" in result.out
    assert peak < 2000 * 128 * 128 * 3 / 4
