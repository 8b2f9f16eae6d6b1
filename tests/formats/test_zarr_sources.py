"""Diffusion Policy's and UMI's replay buffers, written by zarr-python."""

import json
import pickle
import shutil

import imagecodecs
import numpy as np
import pytest
import zarr

from formats.truth import assert_episodes, cut_off, end_to_end, only, part, three, with_last_step


def write_buffer(path, version=2, **changes):
    stream = end_to_end(three())
    arrays = {
        "img": stream["image"].astype(np.float32),
        "state": stream["state"],
        "action": np.roll(stream["action"], -1, 0),
    }
    group = zarr.open_group(path, mode="w", zarr_format=version)
    for name, array in (arrays | changes).items():
        if array is not None:
            chunks = (4, *(max(1, size - 1) for size in array.shape[1:]))
            group.create_array(f"data/{name}", data=array, chunks=chunks)
    group.create_array("meta/episode_ends", data=np.array([6, 15, 19]))
    return path


def expected():
    episodes = [only(with_last_step(rows), "state", "action", img="image") for rows in three()]
    return [rows | {"is_terminal": np.zeros_like(rows["is_last"])} for rows in episodes]


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("zipped", [False, True])
def test_actions_move_and_float_pixels_become_bytes(cli, source, version, zipped):
    path = write_buffer(source / "pusht.zarr", version)
    if zipped:
        path = shutil.make_archive(source.parent / "pusht", "zip", source.parent, "source")
    assert "has only its step (3 episodes)" in cli.bring(path if zipped else source).out
    assert_episodes(cli.episodes(), expected())


def test_floats_that_are_no_pixels_stay_floats(cli, source):
    points = end_to_end(three())["image"] / np.float32(7)
    cli.bring(write_buffer(source / "x.zarr", img=points))
    assert np.array_equal(cli.episodes()[0]["img"][:6], points[:6])


def write_sharded(path):
    plain = zarr.open_group(write_buffer(path.parent.parent / "plain.zarr"))
    group = zarr.open_group(path, mode="w", zarr_format=3)
    for name in ("data/img", "data/state", "data/action", "meta/episode_ends"):
        array = plain[name][:]
        sides = array.shape[1:]
        group.create_array(name, data=array, chunks=(2, *sides), shards=(8, *sides))
    return path


@pytest.mark.parametrize("zipped", [False, True])
def test_a_sharded_group_is_read(cli, source, zipped):
    path = write_sharded(source / "x.zarr")
    cli.bring(shutil.make_archive(source.parent / "x", "zip", path) if zipped else path)
    assert_episodes(cli.episodes(), expected())


def test_a_cut_off_shard_costs_only_its_episodes(cli, source):
    path = write_sharded(source / "x.zarr")
    cut_off(path / "data" / "state" / "c" / "2" / "0")
    assert "episode 2 of x.zarr: chunk data/state/c/2/0" in cli.bring(path, status=1).err
    assert_episodes(cli.episodes(), expected()[:2])


def test_a_codec_inside_a_shard_is_checked_too(cli, source):
    description = write_sharded(source / "x.zarr") / "data" / "state" / "zarr.json"
    about = json.loads(description.read_text())
    about["codecs"][0]["configuration"]["codecs"].append({"name": "numcodecs.pickle"})
    description.write_text(json.dumps(about))
    assert "codec 'pickle'" in cli.bring(source / "x.zarr", status=1).err


def test_umi_has_jpeg_xl_frames_and_no_action(cli, source):
    path = write_buffer(source / "umi.zarr", img=None, action=None)
    frames = end_to_end(three())["image"]
    folder = path / "data" / "camera0_rgb"
    folder.mkdir()
    about = {"zarr_format": 2, "shape": frames.shape, "chunks": (1, 16, 16, 3), "dtype": "|u1"}
    about |= {"compressor": {"id": "imagecodecs_jpegxl", "level": 99}, "filters": None}
    (folder / ".zarray").write_text(json.dumps(about | {"order": "C", "fill_value": 0}))
    for row, frame in enumerate(frames):
        (folder / f"{row}.0.0.0").write_bytes(imagecodecs.jpegxl_encode(frame, lossless=True))
    assert "no action" in cli.bring(path).out
    assert_episodes(
        cli.episodes(),
        [
            only(r, "state", camera0_rgb="image") | {"is_terminal": r["is_terminal"] & False}
            for r in three()
        ],
    )


def test_a_cut_off_chunk_costs_only_its_episodes(cli, source):
    path = write_buffer(source / "x.zarr")
    cut_off(path / "data" / "state" / "2.0")
    assert "skipped episode 1 of x.zarr: chunk data/state/2.0" in cli.bring(path, status=1).err
    assert_episodes(cli.episodes(), expected()[::2])


def test_an_absent_chunk_is_mentioned(cli, source):
    path = write_buffer(source / "x.zarr")
    (path / "data" / "state" / "2.0").unlink()
    assert "check that the copy is complete (1 chunk)" in cli.bring(path).out


def test_a_pickle_codec_is_never_run(cli, source):
    path = write_buffer(source / "x.zarr")
    description, witness = path / "data" / "state" / ".zarray", source / "unpickled"
    about = json.loads(description.read_text())
    description.write_text(json.dumps(about | {"compressor": {"id": "pickle"}}))

    class Toucher:
        def __reduce__(self):
            return witness.touch, ()

    for chunk in description.parent.glob("[0-9]*"):
        chunk.write_bytes(pickle.dumps(Toucher()))
    assert "codec 'pickle'" in cli.bring(path, status=1).err
    assert not witness.exists()


def test_a_group_with_dreamers_flags_could_be_either(cli, source):
    stream = end_to_end(three())
    path = write_buffer(source / "x.zarr", img=None, **stream)
    assert "--format diffusion-policy" in cli.bring(path, status=1).err
    cli.bring(path, "--format", "zarr")
    assert_episodes(cli.episodes(), three())


def test_a_done_flag_is_shifted_before_it_ends_anything(cli, source):
    done = np.isin(np.arange(19), [3, 14])
    cli.bring(write_buffer(source / "x.zarr", done=done), "--done", "terminal")
    first, second, third = expected()
    done = [rows | {"is_terminal": rows["is_last"]} for rows in (part(first, 0, 5), second)]
    assert_episodes(cli.episodes(), [*done, third])
