"""Writes LeRobot's versions 2.1 and 3: Parquet for numbers and text, and video for cameras.

A frame there holds the action taken at it, so an episode of N rows becomes N - 1 frames.
"""

import io
import json
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from replaysvc.formats.columns import Column, rows_in
from replaysvc.formats.containers.video import Take, VideoWriter
from replaysvc.formats.episode import MARK, PART_BYTES, Episode, label
from replaysvc.formats.exporting import Outgoing
from replaysvc.formats.job import need
from replaysvc.formats.tools.lerobot_additions import ORIGIN, SIDE_FILES, Additions
from replaysvc.formats.tools.lerobot_features import INDICES, Feature, Statistics, features_of
from replaysvc_core import clips
from replaysvc_core.arrays import Array
from replaysvc_core.checks import check_number
from replaysvc_core.errors import InvalidInput
from replaysvc_core.fields.jpeg import JPEG
from replaysvc_core.fields.video import VIDEO, Shown, pixels_of
from replaysvc_core.messages import Json
from replaysvc_core.strings import TEXT

_DEFAULT_FPS = 30
_FILES_PER_CHUNK = 1000
_DATA_MB, _VIDEO_MB = 100, 200
# LeRobot compares times as float32, which in a longer video are too coarse for its tolerance.
_VIDEO_SECONDS = 500
_FILE = "chunk-{chunk_index:03d}/file-{file_index:03d}"
_EPISODE_FILE = "episode_{episode_index:06d}"
# For each version: the paths of its data, and of its videos.
VERSIONS = {
    "3.0": (f"data/{_FILE}.parquet", f"videos/{{video_key}}/{_FILE}.mp4"),
    "2.1": (
        f"data/chunk-{{episode_chunk:03d}}/{_EPISODE_FILE}.parquet",
        f"videos/chunk-{{episode_chunk:03d}}/{{video_key}}/{_EPISODE_FILE}.mp4",
    ),
}
_EPISODES_PATH = f"meta/episodes/{_FILE}.parquet"
_EPISODES_PER_FILE = 1000
# Pictures that are encoded here get a key frame in two, as LeRobot's own do.
_CLIP_FRAMES, _QUALITY = 2, 93
# A camera's statistics are of this many frames of each episode.
_SAMPLED_FRAMES = 24
# The keys of `info.json` that tell how the files are laid out.
_LAYOUT = ("total_videos", "total_chunks", "data_files_size_in_mb", "video_files_size_in_mb")


def write(outgoing: Outgoing, folder: Path) -> None:
    writer = _Writer(outgoing, folder)
    try:
        for _, episode in outgoing:
            writer.add(episode)
    finally:
        writer.close()
    writer.write_metadata()


class _Writer:
    """The files that are being filled, and what the metadata will need."""

    def __init__(self, outgoing: Outgoing, folder: Path) -> None:
        self._outgoing, self._folder, self._job = outgoing, folder, outgoing.job
        self._arrow, self._parquet = need("pyarrow", "lerobot"), need("pyarrow.parquet", "lerobot")
        self._version = outgoing.version or "3.0"
        # In version 3, episodes share their files.
        self._shared = self._version == "3.0"
        self._data_path, self._video_path = VERSIONS[self._version]
        self._origin = origin if isinstance(origin := outgoing.about.get(ORIGIN), dict) else {}
        self._features = features_of(outgoing, self._origin)
        if (fps := outgoing.fps or outgoing.about.get("fps")) is None:
            self._job.note(
                f"the dataset's about has no fps, so it is {_DEFAULT_FPS}; --fps sets it"
            )
        fps = check_number(_DEFAULT_FPS if fps is None else fps, "fps", 0.01, 10_000)
        self._fps = int(fps) if fps == int(fps) else fps
        self._statistics = {key: Statistics() for key in (*self._features, "timestamp", *INDICES)}
        # Other features may hold a task's number, so the source's numbers stay.
        self._tasks: dict[int, str] = dict(self._origin.get("tasks", ()))
        self._task_numbers = {text: number for number, text in reversed(self._tasks.items())}
        self._records: list[Json] = []
        self._episodes = self._frames = 0
        # For the data and for each camera: the number of the file that is open, and that file.
        self._numbers: dict[str, int] = {}
        self._data: Any = None
        self._videos: dict[str, VideoWriter] = {}
        (folder / "meta").mkdir()
        self._additions = Additions.of(outgoing, self._features, folder)

    def add(self, episode: Episode) -> None:
        frames = episode.rows - 1
        if not frames:
            self._job.note("episodes of one row have no action, so they were left out", "episode")
            self._outgoing.left_out += 1
            return
        number = self._numbers.get("data", -1)
        path = self._path(self._data_path, max(0, number))
        if not (self._shared and self._data and path.stat().st_size < _DATA_MB << 20):
            self._close_data()
            self._numbers["data"] = number + 1
        record: Json = {"episode_index": self._episodes, "tasks": {}, "length": frames}
        places = self._place("data", self._numbers["data"])
        places |= {"dataset_from_index": self._frames, "dataset_to_index": self._frames + frames}
        statistics = {key: Statistics() for key in self._statistics}
        for key, feature in self._features.items():
            if feature.kind in ("video", "image"):
                column = episode.columns[feature.name].cut(feature.shift, feature.shift + frames)
                for picture in _sample(column):
                    for own in (statistics, self._statistics):
                        own[key].add(picture, feature.kind)
                places |= self._add_video(key, column) if feature.kind == "video" else {}
        names = [f.name for f in self._features.values() if f.kind != "video"]
        step = rows_in(PART_BYTES, sum(episode.columns[name].row_bytes for name in names))
        for start in range(0, frames, step):
            self._add_frames(episode, start, min(start + step, frames), record["tasks"], statistics)
        record["tasks"] = list(record["tasks"])
        found = {key: values for key, own in statistics.items() if (values := own.to_json())}
        if self._shared:
            record |= places | self._place("meta/episodes", self._episodes // _EPISODES_PER_FILE)
            record |= {
                f"stats/{k}/{n}": v for k, values in found.items() for n, v in values.items()
            }
            self._records.append(record)
        else:
            self._add_line("episodes", json.dumps(record))
            self._add_line(
                "episodes_stats", json.dumps({"episode_index": self._episodes, "stats": found})
            )
        self._add_line(MARK, label(episode))
        self._additions.add(self._episodes, episode)
        self._episodes, self._frames = self._episodes + 1, self._frames + frames
        if len(self._records) == _EPISODES_PER_FILE:
            self._write_records()

    def close(self) -> None:
        self._close_data()
        self._additions.close()
        for video in self._videos.values():
            video.close()

    def _close_data(self) -> None:
        data, self._data = self._data, None
        if data:
            data.close()

    def write_metadata(self) -> None:
        if not self._episodes:
            raise InvalidInput("no episode has two rows, so LeRobot would get no frames")
        self._write_records()
        about, meta = self._outgoing.about, self._folder / "meta"
        names = about.get("names") if isinstance(about.get("names"), dict) else {}
        features = {
            key: self._describe(key, feature, names) for key, feature in self._features.items()
        }
        for key in ("timestamp", *INDICES):
            dtype = "int64" if key in INDICES else "float32"
            features[key] = {"dtype": dtype, "shape": [1], "names": None}
        info = {k: v for k, v in self._origin.get("info", {}).items() if k not in _LAYOUT}
        is_same = (info.get("total_episodes"), info.get("total_frames")) == (
            self._episodes,
            self._frames,
        )
        info |= {
            "codebase_version": f"v{self._version}",
            "robot_type": about.get("robot_type"),
            "total_episodes": self._episodes,
            "total_frames": self._frames,
            "total_tasks": len(self._tasks),
            "chunks_size": _FILES_PER_CHUNK,
            "fps": self._fps,
            "splits": (is_same and info.get("splits")) or {"train": f"0:{self._episodes}"},
            "data_path": self._data_path,
            "video_path": self._video_path if self._videos else None,
            "features": features,
        }
        if self._shared:
            info |= {"data_files_size_in_mb": _DATA_MB, "video_files_size_in_mb": _VIDEO_MB}
        else:
            info["total_videos"] = self._episodes * len(self._videos)
            info["total_chunks"] = -(-self._episodes // _FILES_PER_CHUNK)
        (meta / "info.json").write_text(json.dumps(info, indent=2))
        statistics = {
            key: found for key, own in self._statistics.items() if (found := own.to_json())
        }
        (meta / "stats.json").write_text(json.dumps(statistics))
        for name in self._origin.keys() & SIDE_FILES:
            (meta / name).write_text(json.dumps(self._origin[name], indent=2))
        self._additions.write_description(info)
        self._write_tasks()

    def _write_tasks(self) -> None:
        tasks = dict(sorted(self._tasks.items()))
        if not self._shared:
            for number, text in tasks.items():
                self._add_line("tasks", json.dumps({"task_index": number, "task": text}))
            return
        # LeRobot reads this with pandas, and needs the text to be the table's index.
        types = {"task_index": ("int64", "int64"), "task": ("unicode", "object")}
        columns = [
            {
                "name": name,
                "field_name": name,
                "pandas_type": kind,
                "numpy_type": dtype,
                "metadata": None,
            }
            for name, (kind, dtype) in types.items()
        ]
        pandas = {"index_columns": ["task"], "column_indexes": [], "columns": columns}
        listed = {"task_index": list(tasks), "task": list(tasks.values())}
        table = self._arrow.table(listed, metadata={"pandas": json.dumps(pandas)})
        self._parquet.write_table(table, self._folder / "meta" / "tasks.parquet")

    def _add_line(self, name: str, line: str) -> None:
        with (self._folder / "meta" / f"{name}.jsonl").open("a", encoding="utf-8") as file:
            print(line, file=file)

    def _add_video(self, key: str, frames: Column) -> Json:
        """Returns where the frames are, for the episode's record."""
        take = (
            Take.of(list(frames.files.read())) if frames.files and frames.codec == VIDEO else None
        )
        if not take or (take.first and not self._shared):
            text = "pictures were encoded as H.264, which is lossy; npz and zarr keep every bit"
            self._job.note(text, "video")
            take = _encoded(frames)
        video = self._videos.get(key)
        if not (self._shared and video and video.takes(take) and not self._is_full(video)):
            if video:
                self._videos.pop(key).close()
            self._numbers[key] = self._numbers.get(key, -1) + 1
            path = self._path(self._video_path, self._numbers[key], video_key=key)
            video = self._videos[key] = VideoWriter(path, self._fps, take)
        first = video.frames + take.first
        video.append(take)
        return self._place(f"videos/{key}", self._numbers[key]) | {
            f"videos/{key}/from_timestamp": first / self._fps,
            f"videos/{key}/to_timestamp": (first + frames.rows) / self._fps,
        }

    def _task_number(self, text: str) -> int:
        if text not in self._task_numbers:
            number = self._task_numbers[text] = max(self._tasks, default=-1) + 1
            self._tasks[number] = text
        return self._task_numbers[text]

    def _add_frames(
        self, episode: Episode, start: int, stop: int, used: Json, statistics: dict[str, Statistics]
    ) -> None:
        """`used` and `statistics` gather the episode's tasks and statistics."""
        count, tags, texts = stop - start, episode.tags, episode.columns.get("task")
        task = str(tags.get("task", "") if isinstance(tags, dict) else "") or self._outgoing.title
        tasks = texts.read(start, stop).tolist() if texts and texts.dtype == TEXT else [""] * count
        tasks = [text or task for text in tasks]
        used |= dict.fromkeys(tasks)
        numbers, columns, values = np.arange(start, stop), {}, {}
        for key, feature in self._features.items():
            column = episode.columns[feature.name].cut(start + feature.shift, stop + feature.shift)
            if feature.kind == "image":
                kept = column.files if column.codec == JPEG else None
                stills = kept.read() if kept else map(_still, column.read())
                columns[key] = self._arrow.array(
                    [{"bytes": file, "path": None} for file in stills],
                    self._arrow.struct(
                        {"bytes": self._arrow.binary(), "path": self._arrow.string()}
                    ),
                )
            elif feature.kind == "string":
                columns[key] = self._arrow.array(column.read().tolist(), self._arrow.string())
            elif feature.kind != "video":
                # The row after the last frame has none of its own.
                rows = numbers == episode.rows - 2 if feature.name == "is_last" else column.read()
                values[key] = rows.astype(feature.kind, copy=False)
        values |= {
            "timestamp": (numbers / self._fps).astype(np.float32),
            "frame_index": numbers,
            "episode_index": np.full(count, self._episodes),
            "index": numbers + self._frames,
            "task_index": np.array(list(map(self._task_number, tasks))),
        }
        for key, rows in values.items():
            for own in (statistics, self._statistics):
                own[key].add(rows, "number")
            columns[key] = self._to_arrow(rows)
        # Version 2 knows its pictures only by this.
        pictures = {k: {"_type": "Image"} for k, f in self._features.items() if f.kind == "image"}
        metadata = {"huggingface": json.dumps({"info": {"features": pictures}})}
        table = self._arrow.table(columns, metadata=metadata if pictures else None)
        if self._data is None:
            path = self._path(self._data_path, self._numbers["data"])
            self._data = self._parquet.ParquetWriter(path, table.schema)
        self._data.write_table(table)

    def _to_arrow(self, column: Array) -> Any:
        arrow = self._arrow
        values = arrow.array(column.ravel())
        if column.ndim == 2 and column.shape[1] > 1:
            return arrow.FixedSizeListArray.from_arrays(values, column.shape[1])
        for size in reversed(column.shape[1:]) if column.ndim > 2 else ():
            values = arrow.ListArray.from_arrays(
                np.arange(0, len(values) + 1, size, dtype=np.int32), values
            )
        return values

    def _is_full(self, video: VideoWriter) -> bool:
        size = video.path.stat().st_size if video.path.exists() else 0
        return bool(size > _VIDEO_MB << 20 or video.frames > _VIDEO_SECONDS * self._fps)

    def _write_records(self) -> None:
        if self._records:
            path = self._path(_EPISODES_PATH, (self._episodes - 1) // _EPISODES_PER_FILE)
            keys = dict.fromkeys(key for record in self._records for key in record)
            table = {key: [record.get(key) for record in self._records] for key in keys}
            self._parquet.write_table(self._arrow.table(table), path)
            self._records = []

    def _describe(self, key: str, feature: Feature, names: Any) -> Json:
        listed = names.get(feature.name)
        about: Json = {"dtype": feature.kind, "shape": feature.shape, "names": None}
        if feature.kind in ("video", "image"):
            about["names"] = ["height", "width", "channels"]
        elif isinstance(listed, list) and [len(listed)] == feature.shape:
            about["names"] = listed
        if feature.kind == "image" and not feature.source:
            unit = "mm" if feature.field.dtype == np.uint16 else "m"
            about["info"] = {"is_depth_map": True, "depth_unit": unit}
            self._job.note(
                f"LeRobot takes the {feature.field.dtype} of {feature.name!r} for depth in {unit}"
            )
        about |= feature.source
        if feature.kind == "video":
            video = self._videos[key]
            info: Json = dict(zip(("height", "width", "channels"), feature.shape, strict=True))
            info |= {"codec": video.format.codec, "pix_fmt": video.pixel_format(), "fps": self._fps}
            place = "video_info" if "video_info" in about and "info" not in about else "info"
            usual = {
                "has_audio": False,
                "is_depth_map" if self._shared else "video.is_depth_map": False,
            }
            given = about.get(place) or usual | {f"video.{name}": None for name in info}
            about[place] = {k: info.get(k.removeprefix("video."), v) for k, v in given.items()}
        return about

    def _path(self, template: str, number: int, **more: str) -> Path:
        chunk, file = divmod(number, _FILES_PER_CHUNK)
        numbers = {"chunk_index": chunk, "file_index": file, "episode_chunk": chunk}
        name = PurePosixPath(template.format(**numbers, episode_index=number, **more))
        if ".." in name.parts:
            raise InvalidInput(f"the dataset's about would put {name} outside the export")
        (path := self._folder / name).parent.mkdir(parents=True, exist_ok=True)
        return path

    @staticmethod
    def _place(kind: str, number: int) -> Json:
        chunk, file = divmod(number, _FILES_PER_CHUNK)
        return {f"{kind}/chunk_index": chunk, f"{kind}/file_index": file}


def _sample(pictures: Column) -> Iterator[Array]:
    """Evenly spaced ones, each as an array of one row."""
    rows = np.unique(np.linspace(0, pictures.rows - 1, _SAMPLED_FRAMES, dtype=int))
    if pictures.files and pictures.codec == VIDEO:
        return (picture[None] for picture in pixels_of(pictures.files.read()[rows]))
    return (pictures.read(row, row + 1) for row in rows.tolist())


def _encoded(frames: Column) -> Take:
    rows = []
    for start in range(0, frames.rows, _CLIP_FRAMES):
        pictures = frames.read(start, start + _CLIP_FRAMES)
        clip = clips.Encoder(frames.shape, _QUALITY).add(pictures)
        rows += [Shown(clip, place) for place in range(len(pictures))]
    take = Take.of(rows)
    assert take
    return take


def _still(picture: Array) -> bytes:
    """A file that keeps every bit."""
    file, plain = io.BytesIO(), picture[..., 0] if picture.shape[2:] == (1,) else picture
    settings = (
        {"format": "TIFF"} if plain.dtype.kind == "f" else {"format": "PNG", "compress_level": 1}
    )
    need("PIL.Image", "lerobot").fromarray(plain).save(file, **settings)
    return file.getvalue()
