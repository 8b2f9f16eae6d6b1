"""LeRobot's layouts, with real Parquet and real video."""

import io
import json

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from formats.truth import assert_episodes, cut_off, end_to_end, episode, only
from replaysvc.formats import importing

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
    actual, expected = cli.episodes(), [episodes()[number] for number in numbers]
    for rows, truth in zip(actual, expected, strict=True):
        assert np.abs(rows.pop("images.top") - truth["video"]).max() < 8
    names = ("state", "action", "reward")
    assert_episodes(actual, [only(rows, *names, wrist="image") for rows in expected])


@pytest.mark.parametrize(
    ("write", "codec"), [(write_v2, "libx264"), (write_v3, "libx264"), (write_v3, "libsvtav1")]
)
def test_every_frame_meets_its_row(cli, source, write, codec):
    write(source, codec)
    result = cli.bring(source)
    assert_imported(cli, [0, 1, 2])
    assert cli.summaries()[0].tags == {"source": "source", "task": "Push it."}
    assert "'language' holds no numbers" in result.out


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


def test_a_long_episode_that_fails_late_says_what_is_stored(cli, source, monkeypatch):
    monkeypatch.setattr(importing, "PART_BYTES", 140_000)
    monkeypatch.setattr(importing, "_DIGEST_BYTES", 1)
    write_v3(source, skip=41)
    assert "its first 30 rows are stored" in cli.bring(source, status=1).err
    assert [summary.rows for summary in cli.summaries()] == [6, 30, 5]


def test_a_camera_that_is_not_picked_need_not_be_there(cli, source):
    write_v3(source)
    next(source.rglob("*.mp4")).unlink()
    cli.bring(source, "--fields", "state")
    assert_episodes(cli.episodes(), [only(r, "state", "action", "reward") for r in episodes()])


def test_no_file_outside_the_dataset_is_read(cli, source):
    write_v2(source)
    write_info(source, codebase_version="v2.1", data_path="../elsewhere.parquet")
    assert "outside the dataset" in cli.bring(source, status=1).err
