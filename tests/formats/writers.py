"""Known episodes, saved in the ways that people and tools save them."""

import csv
import io
import json
import struct

import av
import lance
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from crc32c import crc32c
from PIL import Image

from formats.truth import write_hdf5

FPS = 10
CAMERA = "observation.images.top"


def as_arrow(arrays):
    return pa.table({name: list(a) if a.ndim > 1 else a for name, a in arrays.items()}, None)


def save(path, arrays, delimiter=","):
    """In the kind of file that the path names. NaN is an empty cell."""
    if path.suffix == ".npz":
        np.savez(path, **arrays)
    elif path.suffix == ".h5":
        write_hdf5(path, arrays)
    elif path.suffix == ".parquet":
        pq.write_table(as_arrow(arrays), path)
    elif path.suffix == ".lance":
        lance.write_dataset(as_arrow(arrays), path)
    elif path.suffix == ".jsonl":
        path.write_text("\n".join(map(json.dumps, as_arrow(arrays).to_pylist())))
    else:
        columns = {
            f"{name}_{at}" if array.ndim > 1 else name: column
            for name, array in arrays.items()
            for at, column in enumerate(array.reshape(len(array), -1).T.tolist())
        }
        rows = (["" if v != v else v for v in row] for row in zip(*columns.values(), strict=True))
        with path.open("w", newline="") as file:
            csv.writer(file, delimiter=delimiter).writerows([list(columns), *rows])
    return path


def picture_file(pixels, kind="PNG"):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, kind)
    return file.getvalue()


def write_video(path, levels, codec="libx264", settings=None):
    """Frame i is a flat grey of levels[i]."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as file:
        stream = file.add_stream(codec, FPS, {"crf": "8", "g": "5"} | (settings or {}))
        stream.width = stream.height = 64
        for level in levels:
            pixels = np.full((64, 64, 3), level, np.uint8)
            pixels[:8, :8] = 255 - level
            file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        file.mux(stream.encode())


def write_lerobot(root, version, tables, videos, *, info=(), records=(), **video):
    """`tables` are each episode's columns, and `videos` its frames' levels.

    In version 3, `records` replace columns of the list of episodes.
    """
    (root / "meta/episodes").mkdir(parents=True)
    lengths, shared = [len(next(iter(table.values()))) for table in tables], version == "v3.0"
    features = {
        key: {"dtype": array.dtype.name, "shape": list(array.shape[1:] or [1]), "names": None}
        for key, array in tables[0].items()
    }
    features[CAMERA] = {"dtype": "video", "shape": [64, 64, 3], "names": ["h", "w", "c"]}
    file = "{chunk_index}-{file_index}" if shared else "{episode_index}"
    about = {"codebase_version": version, "fps": FPS, "total_episodes": len(tables)}
    about |= {"data_path": f"data/{file}.parquet", "video_path": f"{{video_key}}/{file}.mp4"}
    (root / "meta/info.json").write_text(json.dumps(about | {"features": features} | dict(info)))
    (root / "meta/tasks.jsonl").write_text(
        '{"task_index": 0, "task": "wave"}\n{"task_index": 1, "task": "bow"}'
    )
    (root / "data").mkdir()
    for number, (table, rows) in enumerate(zip(tables, lengths, strict=True)):
        own = {"episode_index": np.full(rows, number), "task_index": np.full(rows, 1 - number % 2)}
        pq.write_table(as_arrow(table | own), root / f"data/{'0-' * shared}{number}.parquet")
    listed = {"episode_index": range(len(tables)), "length": lengths}
    if not shared:
        lines = map(json.dumps, pa.table(listed).to_pylist())
        (root / "meta/episodes.jsonl").write_text("\n".join(lines))
        for number, levels in enumerate(videos):
            write_video(root / CAMERA / f"{number}.mp4", levels, **video)
        return root
    zeros, bounds = [0] * len(tables), np.cumsum([0, *map(len, videos)]) / FPS
    places = {"chunk_index": zeros, "file_index": zeros}
    listed |= {"data/chunk_index": zeros, "data/file_index": range(len(tables))}
    places |= {"from_timestamp": bounds[:-1], "to_timestamp": bounds[1:]}
    listed |= {f"videos/{CAMERA}/{key}": column for key, column in places.items()}
    pq.write_table(pa.table(listed | dict(records)), root / "meta/episodes/0.parquet")
    write_video(root / CAMERA / "0-0.mp4", np.concatenate(videos), **video)
    return root


def _varint(number):
    number &= 2**64 - 1
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _field(number, data):
    return _varint(number << 3 | 2) + _varint(len(data)) + data


def _feature(array):
    """Protobuf, written by hand so that it shares nothing with the reader."""
    if array.dtype.hasobject:
        values = (v.encode() if isinstance(v, str) else v for v in array.ravel())
        return _field(1, b"".join(_field(1, value) for value in values))
    if array.dtype.kind == "f":
        return _field(2, _field(1, array.astype("<f4").tobytes()))
    return _field(3, _field(1, b"".join(_varint(int(v)) for v in array.ravel())))


def _described(arrays, skip):
    features = {}
    for root in dict.fromkeys(name.partition("/")[0] for name in arrays):
        if (array := arrays.get(root)) is None:
            inner = {n.partition("/")[2]: a for n, a in arrays.items() if n.startswith(root + "/")}
            features[root] = _described(inner, skip)
        elif array.dtype.hasobject:
            features[root] = (
                {"text": {}} if isinstance(array.flat[0], str) else {"image": {"dtype": "uint8"}}
            )
        else:
            shape = {"dimensions": list(map(str, array.shape[skip:]))}
            features[root] = {"tensor": {"dtype": array.dtype.name, "shape": shape}}
    return {"featuresDict": {"features": features}}


def write_rlds(folder, episodes, shards=1):
    """Each episode is its steps' arrays and its metadata."""

    def checked(data):
        checksum = crc32c(data)
        return data + struct.pack("<I", ((checksum >> 15 | checksum << 17) + 0xA282EAD8) % 2**32)

    folder.mkdir(parents=True, exist_ok=True)
    steps, about = episodes[0]
    features = {"steps": {"sequence": {"feature": _described(steps, 1), "length": "-1"}}}
    features["episode_metadata"] = _described(about, 0)
    (folder / "features.json").write_text(json.dumps({"featuresDict": {"features": features}}))
    parts = np.array_split(np.arange(len(episodes)), shards)
    split = {"name": "train", "shardLengths": [str(len(part)) for part in parts]}
    (folder / "dataset_info.json").write_text(json.dumps({"name": "toy", "splits": [split]}))
    for shard, part in enumerate(parts):
        with (folder / f"toy-train.tfrecord-{shard:05d}-of-{shards:05d}").open("wb") as file:
            for steps, about in (episodes[number] for number in part):
                arrays = {f"steps/{name}": array for name, array in steps.items()}
                arrays |= {f"episode_metadata/{name}": array for name, array in about.items()}
                entries = (
                    _field(1, n.encode()) + _field(2, _feature(a)) for n, a in arrays.items()
                )
                record = _field(1, b"".join(_field(1, entry) for entry in entries))
                file.write(checked(struct.pack("<Q", len(record))) + checked(record))
    return folder
