"""Other tools' datasets, of any size, filled with a workload's frames."""

import json
import zipfile
from pathlib import Path

import numpy as np

from replaysvc.formats.columns import Column, in_memory
from replaysvc.formats.containers.npz import write_member
from replaysvc.formats.containers.zarr import ArrayWriter, write_group

_EPISODE_ROWS = 500
_FPS = 30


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
    """Version 3, with one video whose frames have 40 times the pixels, and so fewer rows."""
    import av
    import pyarrow as pa
    import pyarrow.parquet as pq

    rows, camera = rows // 40, "observation.images.top"
    starts = np.arange(0, rows, _EPISODE_ROWS)
    with av.open(str(folder / "top.mp4"), "w") as file:
        stream = file.add_stream("libx264", _FPS, {"preset": "ultrafast"})
        stream.height, stream.width = 5 * frames.shape[1], 8 * frames.shape[2]
        for row in range(rows):
            pixels = frames[row % len(frames)].repeat(5, 0).repeat(8, 1)
            file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        file.mux(stream.encode())
    data = {"action": list(_vectors(rows, 6)), "episode_index": np.arange(rows) // _EPISODE_ROWS}
    pq.write_table(pa.table(data), folder / "data.parquet")
    episodes = {"episode_index": np.arange(len(starts))}
    episodes[f"videos/{camera}/from_timestamp"] = starts / _FPS
    for kind in ("data", f"videos/{camera}"):
        episodes[f"{kind}/chunk_index"] = episodes[f"{kind}/file_index"] = 0 * starts
    (folder / "meta" / "episodes").mkdir(parents=True)
    pq.write_table(pa.table(episodes), folder / "meta" / "episodes" / "all.parquet")
    about = {
        "codebase_version": "v3.0",
        "fps": _FPS,
        "total_episodes": len(starts),
        "data_path": "data.parquet",
        "video_path": "top.mp4",
        "features": {camera: {"dtype": "video"}, "action": {"dtype": "float32", "shape": [6]}},
    }
    (folder / "meta" / "info.json").write_text(json.dumps(about))


SOURCES = (ogbench, diffusion_policy, vd4rl, d4rl, lerobot)
