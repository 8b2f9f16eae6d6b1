"""LeRobot's layouts, with real Parquet and real video."""

import io
import json
import shlex
import shutil

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import replaysvc
from formats.truth import (
    assert_episodes,
    cut_off,
    end_to_end,
    episode,
    only,
    with_last_step,
    with_text,
)
from replaysvc.formats import importing
from replaysvc.formats.tools import lerobot_export

FPS = 30
CAMERA = "observation.images.top"


def episodes():
    made = [episode(number, rows) for number, rows in enumerate((6, 80, 5))]
    for number, rows in enumerate(made):
        # Flat frames survive compression, and neighbours differ by far more than it changes.
        shades = (40 * number + 23 * np.arange(len(rows["state"]))) % 180 + 30
        colours = shades[:, None] + np.array([0, 20, 40])
        rows["video"] = np.broadcast_to(colours[:, None, None], (len(shades), 64, 64, 3))
    return made


def write_video(path, frames, codec, skip=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as file:
        stream = file.add_stream(codec, FPS, {"g": "12", "crf": "10"})
        stream.width, stream.height, stream.pix_fmt = 64, 64, "yuv420p"
        for number, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels.astype(np.uint8), "rgb24")
            frame.pts = number
            if number != skip:
                file.mux(stream.encode(frame))
        file.mux(stream.encode())


def png(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return {"bytes": file.getvalue(), "path": "frame.png"}


def table(number, rows):
    count = len(rows["state"])
    return pa.table(
        {
            "observation.state": pa.array(list(rows["state"]), pa.list_(pa.float32(), 3)),
            "observation.wrist": [png(frame) for frame in rows["image"]],
            "action": pa.array(list(np.roll(rows["action"], -1, 0)), pa.list_(pa.float32())),
            "next.reward": np.roll(rows["reward"], -1),
            "next.done": rows["is_last"],
            "language": ["go"] * count,
            "timestamp": np.arange(count, dtype=np.float32) / FPS,
            "episode_index": np.full(count, number),
        }
    )


def write_table(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(data, path, row_group_size=50)


def write_info(root, **entries):
    features = {
        "observation.state": {"dtype": "float32", "shape": [3]},
        "observation.wrist": {"dtype": "image", "shape": [3, 16, 16]},
        CAMERA: {"dtype": "video", "shape": [64, 64, 3]},
        "action": {"dtype": "float32", "shape": [2]},
        "next.reward": {"dtype": "float32", "shape": [1]},
        "next.done": {"dtype": "bool", "shape": [1]},
        "language": {"dtype": "string", "shape": [1]},
    }
    (root / "meta").mkdir(exist_ok=True)
    about = {"fps": FPS, "total_episodes": 3, "chunks_size": 2, "features": features}
    (root / "meta" / "info.json").write_text(json.dumps(about | entries))


def write_v2(root, codec="libx264"):
    data = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
    video = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
    write_info(root, codebase_version="v2.1", data_path=data, video_path=video)
    with (root / "meta" / "episodes.jsonl").open("w") as lines:
        for number, rows in enumerate(episodes()):
            names = {"episode_chunk": number // 2, "episode_index": number, "video_key": CAMERA}
            write_table(root / data.format(**names), table(number, rows))
            write_video(root / video.format(**names), rows["video"], codec)
            record = {"episode_index": number, "tasks": ["Push it."], "length": len(rows["state"])}
            print(json.dumps(record), file=lines)


def write_v3(root, codec="libx264", skip=None, listed=(0, 1, 2)):
    file = "chunk-{chunk_index:03d}/file-{file_index:03d}"
    paths = {"data_path": f"data/{file}.parquet", "video_path": f"videos/{{video_key}}/{file}.mp4"}
    write_info(root, codebase_version="v3.0", total_episodes=len(listed), **paths)
    tables = [table(number, rows) for number, rows in enumerate(episodes())]
    write_table(root / "data/chunk-000/file-000.parquet", tables[0])
    write_table(root / "data/chunk-000/file-001.parquet", pa.concat_tables(tables[1:]))
    frames = end_to_end(episodes())["video"]
    write_video(root / "videos" / CAMERA / "chunk-000/file-000.mp4", frames, codec, skip)
    records = {
        "episode_index": [0, 1, 2],
        "tasks": [["Push it."]] * 3,
        "length": [6, 80, 5],
        "data/chunk_index": [0, 0, 0],
        "data/file_index": [0, 1, 1],
        f"videos/{CAMERA}/chunk_index": [0, 0, 0],
        f"videos/{CAMERA}/file_index": [0, 0, 0],
        f"videos/{CAMERA}/from_timestamp": np.array([0, 6, 86]) / FPS,
    }
    write_table(
        root / "meta/episodes/chunk-000/file-000.parquet", pa.table(records).take([*listed])
    )


def assert_imported(cli, numbers):
    actual, expected = cli.episodes(), [with_last_step(episodes()[number]) for number in numbers]
    for rows, truth in zip(actual, expected, strict=True):
        assert np.abs(rows.pop("images.top") - truth["video"]).max() < 8
        assert np.array_equal(rows.pop("done"), truth["is_last"])
    names = ("state", "action", "reward")
    assert_episodes(
        actual,
        [
            with_text(only(rows, *names, wrist="image"), language="go", task="Push it.")
            for rows in expected
        ],
    )


@pytest.mark.parametrize(
    ("write", "codec"), [(write_v2, "libx264"), (write_v3, "libx264"), (write_v3, "libsvtav1")]
)
def test_every_frame_meets_its_row(cli, source, write, codec):
    write(source, codec)
    cli.bring(source)
    assert_imported(cli, [0, 1, 2])
    assert cli.summaries()[0].tags == {"source": "source", "task": "Push it."}
    assert (cli.info().about["fps"], cli.info().fields["images.top"].codec) == (FPS, "video")


def test_a_shared_video_is_entered_anywhere(cli, source):
    write_v3(source, listed=[2, 0, 1])
    cli.bring(source)
    assert_imported(cli, [2, 0, 1])


def test_a_lost_frame_costs_its_episode_and_shifts_no_other(cli, source):
    write_v3(source, skip=20)
    message = cli.bring(source, status=1).err
    assert "skipped episode 1: videos/" in message
    assert "no frame at 0.667 s" in message
    assert_imported(cli, [0, 2])


@pytest.mark.parametrize("pattern", ["*1.mp4", "*1.parquet"])
def test_a_cut_off_file_is_skipped_by_name(cli, source, pattern):
    write_v2(source)
    (path,) = source.rglob(pattern)
    cut_off(path)
    assert f"skipped {path.relative_to(source)}:" in cli.bring(source, status=1).err
    assert_imported(cli, [0, 2])


def test_a_long_episode_that_fails_late_leaves_nothing(cli, source, monkeypatch):
    monkeypatch.setattr(importing, "PART_BYTES", 8000)
    write_v2(source)
    path = next(source.rglob("*1.mp4"))
    with av.open(str(path)) as file:
        late = list(file.demux())[70]
    with path.open("r+b") as file:
        file.seek(late.pos)
        file.write(bytes(late.size + 16))
    result = cli.bring(source, status=1)
    assert ("is cut off or damaged" in result.err, "(11 steps)" in result.out) == (True, True)
    assert_imported(cli, [0, 2])


def test_a_camera_that_is_not_picked_need_not_be_there(cli, source):
    write_v3(source)
    next(source.rglob("*.mp4")).unlink()
    cli.bring(source, "--fields", "state")
    assert_episodes(
        cli.episodes(), [only(with_last_step(r), "state", "action", "reward") for r in episodes()]
    )


def test_no_file_outside_the_dataset_is_read(cli, source):
    write_v2(source)
    write_info(source, codebase_version="v2.1", data_path="../elsewhere.parquet")
    assert "outside the dataset" in cli.bring(source, status=1).err


def test_without_its_videos_it_prints_a_command_that_works(cli, source):
    write_v2(source)
    shutil.rmtree(source / "videos")
    said = cli.bring(source, status=1).err
    assert (said.count("are not in"), "observation.state" in said, "cut off" in said) == (
        1,
        True,
        False,
    )
    assert cli.run(*shlex.split(said.splitlines()[-1])[1:]).status == 0
    assert {"state", "wrist", "language"} <= cli.episodes()[0].keys()


def one_episode(root, columns, features):
    write_table(
        root / "0.parquet", pa.table({"episode_index": [0] * 3, "action": [1.0] * 3} | columns)
    )
    features = features | {"action": {"dtype": "float64", "shape": [1]}}
    paths = {"data_path": "{episode_index}.parquet", "video_path": "{episode_index}.mp4"}
    write_info(root, codebase_version="v2.1", total_episodes=1, features=features, **paths)
    (root / "meta/episodes.jsonl").write_text('{"episode_index": 0}')


@pytest.mark.parametrize(
    ("about", "ends", "dtype"),
    [
        ({}, [0, 4095], "uint16"),
        (
            {
                "video.depth_min": 0.01,
                "video.depth_max": 10,
                "video.shift": 3.5,
                "depth_unit": "mm",
            },
            [10, 10_000],
            "uint16",
        ),
        (
            {
                "video.depth_min": 0.5,
                "video.depth_max": 1,
                "video.use_log": False,
                "depth_unit": "mm",
            },
            [500, 1000],
            "float32",
        ),
        ({"video.depth_min": 0.25, "video.depth_max": 4, "video.shift": 0}, [0.25, 4], "float32"),
    ],
)
def test_a_depth_video_keeps_every_level(cli, source, about, ends, dtype):
    feature = {"dtype": "video", "shape": [64, 64, 1], "info": about | {"is_depth_map": True}}
    one_episode(source, {}, {"observation.depth": feature})
    levels = np.arange(4096, dtype=np.uint16).reshape(64, 64)
    with av.open(str(source / "0.mp4"), "w") as file:
        stream = file.add_stream("libx265", FPS, {"x265-params": "lossless=1:log-level=none"})
        stream.width, stream.height, stream.pix_fmt = 64, 64, "gray12le"
        for frame in (*(av.VideoFrame.from_ndarray(levels, "gray12le") for _ in range(3)), None):
            file.mux(stream.encode(frame))
    cli.bring(source)
    depth = cli.episodes()[0]["depth"][2].ravel()
    assert (depth.dtype, depth[[0, -1]].tolist(), (depth[1:] > depth[:-1]).all()) == (
        dtype,
        ends,
        True,
    )
    if about.get("video.shift") == 0:
        assert depth[2048] == pytest.approx(1, 1e-3)


def test_each_frame_has_its_whole_task_and_text_may_begin_with_a_null(cli, source):
    tasks = ["reach " * 200, "grasp"]
    columns = {
        "task_index": [0, 1, 1],
        "note": [None, "a", None],
        "said": [[], [{"to": "é"}], None],
    }
    one_episode(source, columns, {"note": {"dtype": "string"}, "said": {"dtype": "language"}})
    lines = [json.dumps({"task_index": number, "task": task}) for number, task in enumerate(tasks)]
    (source / "meta/tasks.jsonl").write_text("\n".join(lines))
    cli.bring(source)
    (rows,) = cli.episodes()
    assert [rows[name].tolist() for name in ("task", "note", "said")] == [
        [tasks[0], "grasp", "grasp", ""],
        ["", "a", "", ""],
        ["", '[{"to": "é"}]', "", ""],
    ]


def test_an_export_has_each_action_at_the_frame_where_it_was_taken(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(lerobot_export, "_VIDEO_SECONDS", 0.4)
    monkeypatch.setattr(lerobot_export, "_EPISODES_PER_FILE", 2)
    monkeypatch.setattr(lerobot_export, "PART_BYTES", 200_000)
    made = episodes()
    with replaysvc.open(cli.store) as client:
        about = {"fps": 20, "names": {"action": ["x", "y"]}}
        data = client.dataset("d", about=about, fields={"video": {"codec": "jpeg"}})
        for number, rows in enumerate(made):
            rows["video"], rows["task"] = (
                rows["video"][:, :63].astype(np.uint8),
                np.where(rows["reward"] > 0, "b", "a").astype(object),
            )
            rows["depth"] = rows.pop("image")[..., 0].astype(np.uint16) * 257
            rows["grid"] = rows["state"][:, None] * np.float32([[1], [2]])
            data.add_episode(rows, id=f"e{number}", tags={"n": number})
        data.add_episode({name: column[:1] for name, column in rows.items()})
    out = tmp_path / "out"
    assert "exported 3 episodes" in cli.take(out, "--format", "lerobot").out
    table = pq.read_table(out / "data/chunk-000/file-000.parquet")
    actions = np.concatenate([rows["action"][1:] for rows in made])
    assert table["action"].to_pylist() == actions.tolist()
    assert table["observation.state"].to_pylist() == [
        s for rows in made for s in rows["state"][:-1].tolist()
    ]
    statistics = json.loads((out / "meta/stats.json").read_text())["action"]
    for name, expected in (
        ("mean", actions.mean(0)),
        ("std", actions.std(0)),
        ("q50", np.median(actions, 0)),
    ):
        assert statistics[name] == pytest.approx(expected, 1e-5)
    assert len(list(out.rglob("*.mp4"))) == 2

    cli.bring(out, dataset="back")
    assert [(s.id, s.tags) for s in cli.summaries("back")] == [
        (f"e{n}", {"n": n}) for n in range(3)
    ]
    assert cli.info("back").about == about
    back, expected = cli.episodes("back"), made
    for rows, truth in zip(back, expected, strict=True):
        assert np.abs(rows.pop("video").astype(int) - truth.pop("video")).max() < 8
    assert_episodes(back, expected)
