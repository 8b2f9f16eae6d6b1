"""Other tools' datasets, of any size, filled with a workload's frames."""

import io
import itertools
import json
import zipfile
from pathlib import Path

import numpy as np

from replaysvc.formats.columns import Column, in_memory
from replaysvc.formats.containers import tfrecord
from replaysvc.formats.containers.npz import write_member
from replaysvc.formats.containers.zarr import ArrayWriter, write_group
from replaysvc_core.pictures import encode_pictures

_EPISODE_ROWS = 500
_FPS = 30
_PRESETS = {"libx264": {"preset": "ultrafast"}, "libsvtav1": {"preset": "12"}}


def _repeated(frames: np.ndarray, rows: int) -> Column:
    return Column(
        frames.dtype, frames.shape[1:], rows, lambda a, b: frames[np.arange(a, b) % len(frames)]
    )


def _vectors(rows: int, size: int) -> np.ndarray:
    return np.random.default_rng(size).random((rows, size), np.float32)


def _ends(rows: int, every: int = _EPISODE_ROWS) -> np.ndarray:
    return np.arange(1, rows + 1) % every == 0


def ogbench(folder: Path, frames: np.ndarray, rows: int) -> None:
    columns = {
        "observations": _repeated(frames, rows),
        "actions": in_memory(_vectors(rows, 5)),
        "terminals": in_memory(_ends(rows)),
    }
    with zipfile.ZipFile(folder / "play.npz", "x") as file:
        for name, column in columns.items():
            write_member(file, name, column, b"")


def diffusion_policy(folder: Path, frames: np.ndarray, rows: int) -> None:
    columns = {
        "data/img": _repeated(frames, rows),
        "data/action": in_memory(_vectors(rows, 2)),
        "meta/episode_ends": in_memory(np.flatnonzero(_ends(rows)) + 1),
    }
    for group in (folder, folder / "data", folder / "meta"):
        write_group(group)
    for name, column in columns.items():
        array = ArrayWriter(folder / name, column.dtype, column.shape, column.rows)
        for block in column.blocks():
            array.append(block)
        array.finish()


def vd4rl(folder: Path, frames: np.ndarray, rows: int) -> None:
    import h5py

    pixels, ends = _repeated(frames.transpose(0, 3, 1, 2), rows), _ends(rows)
    with h5py.File(folder / "shard_1.hdf5", "x") as file:
        file["step_type"] = 1 + ends - np.roll(ends, 1).astype(int)
        file["action"], file["reward"] = _vectors(rows, 6), _vectors(rows, 1)[:, 0]
        file["discount"] = np.ones(rows, np.float32)
        shape = rows, *pixels.shape
        array = file.create_dataset("observation", shape, np.uint8, compression=1)
        # Whole chunks at a time: a part of one would be compressed again and again.
        for start in range(0, rows, step := array.chunks[0]):
            array[start : start + step] = pixels.read(start, start + step)


def d4rl(folder: Path, frames: np.ndarray, rows: int) -> None:
    """Vectors only, and so five times the rows, in short episodes."""
    import h5py

    rows *= 5
    with h5py.File(folder / "expert.hdf5", "x") as file:
        file["observations"], file["actions"] = _vectors(rows, 17), _vectors(rows, 6)
        file["rewards"] = _vectors(rows, 1)[:, 0]
        file["terminals"], file["timeouts"] = np.zeros(rows, bool), _ends(rows, 50)


def lerobot(folder: Path, frames: np.ndarray, rows: int) -> None:
    """With one camera whose frames have 40 times the pixels, and so fewer rows."""
    pictures = frames[:100].repeat(5, 1).repeat(8, 2)
    lerobot_v3(folder, {"top": pictures}, max(1, rows // 1000), "libx264")


def lerobot_v3(folder: Path, cameras: dict[str, np.ndarray], episodes: int, codec: str) -> None:
    """Each episode has the same frames, encoded with LeRobot's own settings."""
    import av
    import pyarrow as pa
    import pyarrow.parquet as pq

    length = len(next(iter(cameras.values())))
    rows, numbers = episodes * length, np.arange(episodes)
    records = {
        "episode_index": numbers,
        "length": 0 * numbers + length,
        "tasks": [["go"]] * episodes,
    }
    records |= {"dataset_from_index": numbers * length, "dataset_to_index": (numbers + 1) * length}
    features, places = {}, ["data", "meta/episodes"]
    for name, pictures in cameras.items():
        key = f"observation.images.{name}"
        features[key] = {"dtype": "video", "shape": pictures.shape[1:], "names": ["h", "w", "c"]}
        with av.open(once := io.BytesIO(), "w", "mp4") as file:
            stream = file.add_stream(codec, _FPS, {"g": "2", "crf": "30"} | _PRESETS[codec])
            stream.height, stream.width = pictures.shape[1:3]
            for picture in (*(av.VideoFrame.from_ndarray(p, "rgb24") for p in pictures), None):
                file.mux(stream.encode(picture))
        with av.open(str(folder / f"{key}.mp4"), "w") as file:
            for number in numbers.tolist():
                with av.open(io.BytesIO(once.getvalue())) as part:
                    if not number:
                        stream = file.add_stream_from_template(part.streams[0], opaque=True)
                    for packet in filter(lambda packet: packet.size, part.demux()):
                        shift = round(number * length / _FPS / packet.time_base)
                        packet.pts, packet.dts = packet.pts + shift, packet.dts + shift
                        packet.stream = stream
                        file.mux(packet)
        places.append(f"videos/{key}")
        records[f"videos/{key}/from_timestamp"] = numbers * length / _FPS
        records[f"videos/{key}/to_timestamp"] = (numbers + 1) * length / _FPS
    records |= {f"{at}/{kind}_index": 0 * numbers for at in places for kind in ("chunk", "file")}
    index = np.arange(rows)
    data = {"observation.state": _vectors(rows, 14), "action": _vectors(rows, 14)}
    data |= {"timestamp": np.float32(index % length / _FPS), "frame_index": index % length}
    data |= {"episode_index": index // length, "index": index, "task_index": 0 * index}
    for key, array in data.items():
        features[key] = {"dtype": array.dtype.name, "shape": array.shape[1:] or [1], "names": None}
    tables = {
        "data/chunk-000/file-000": _arrow(data),
        "meta/episodes/chunk-000/file-000": pa.table(records),
    }
    tables["meta/tasks"] = pa.table({"task_index": [0], "task": ["go"]})
    for name, table in tables.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(table, folder / f"{name}.parquet")
    about = {"codebase_version": "v3.0", "fps": _FPS, "features": features, "total_tasks": 1}
    about |= {"total_episodes": episodes, "total_frames": rows, "video_path": "{video_key}.mp4"}
    about["data_path"] = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
    (folder / "meta" / "info.json").write_text(json.dumps(about))


def _arrow(arrays: dict[str, np.ndarray]):
    import pyarrow as pa

    lists = pa.FixedSizeListArray.from_arrays
    return pa.table(
        {n: lists(a.ravel(), a.shape[1]) if a.ndim > 1 else a for n, a in arrays.items()}
    )


def rlds(folder: Path, frames: np.ndarray, rows: int) -> None:
    """Every episode is the same record, of JPEG files."""
    image, action = {"image": {"dtype": "uint8"}}, {"tensor": {"dtype": "float32"}}
    step = {"featuresDict": {"features": {"observation": image, "action": action}}}
    features = {"featuresDict": {"features": {"steps": {"sequence": {"feature": step}}}}}
    (folder / tfrecord.FEATURES).write_text(json.dumps(features))
    example = tfrecord._example()()
    files = encode_pictures(_repeated(frames, _EPISODE_ROWS).read(), 90)
    example.features.feature.add(key="steps/observation").value.bytes_list.value.extend(files)
    example.features.feature.add(key="steps/action").value.float_list.value.extend([1] * len(files))
    record = example.SerializeToString()
    parts = len(record).to_bytes(8, "little"), record
    with (folder / "play-train.tfrecord-00000-of-00001").open("wb") as file:
        for part in parts * (rows // _EPISODE_ROWS):
            file.write(part + tfrecord._masked(part).to_bytes(4, "little"))


def stable_worldmodel(folder: Path, frames: np.ndarray, rows: int) -> None:
    """In Lance, with JPEG files."""
    import lance

    files = encode_pictures(_repeated(frames, min(len(frames), _EPISODE_ROWS)).read(), 95)
    steps = np.arange(len(files), dtype=np.int32)
    arrays = {"step_idx": steps, "pixels": files, "action": _vectors(len(files), 2)}
    episodes = (_arrow({"episode_idx": 0 * steps + n} | arrays) for n in range(rows // len(files)))
    first = next(episodes)
    batches = (
        batch for table in itertools.chain([first], episodes) for batch in table.to_batches()
    )
    lance.write_dataset(batches, folder / "play.lance", first.schema)


def _steps(rows: int):
    """Vectors only, and so five times the rows."""
    rows, arrays = 5 * rows, {}
    for name, size in (("obs", 8), ("action", 2)):
        arrays |= {f"{name}_{at}": column for at, column in enumerate(_vectors(rows, size).T)}
    return _arrow(arrays | {"episode_id": np.arange(rows) // _EPISODE_ROWS})


def csv(folder: Path, frames: np.ndarray, rows: int) -> None:
    import pyarrow.csv

    pyarrow.csv.write_csv(_steps(rows), folder / "log.csv")


def parquet(folder: Path, frames: np.ndarray, rows: int) -> None:
    import pyarrow.parquet

    pyarrow.parquet.write_table(_steps(rows), folder / "log.parquet")


SOURCES = (ogbench, diffusion_policy, vd4rl, d4rl, lerobot, rlds, stable_worldmodel, csv, parquet)
