"""Writes LeRobot's version 3: Parquet for numbers and text, and a video for each camera.

A frame there holds the action taken at it, so an episode of N rows becomes N - 1 frames.
"""

import dataclasses
import io
import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from replaysvc.formats.columns import is_measurement, rows_in
from replaysvc.formats.containers.video import VideoWriter
from replaysvc.formats.episode import MARK, PART_BYTES, SET_KEY, Episode, label
from replaysvc.formats.exporting import Outgoing
from replaysvc.formats.job import Job, need
from replaysvc_client import Field
from replaysvc_core.arrays import Array, Columns
from replaysvc_core.checks import check_number
from replaysvc_core.errors import InvalidInput
from replaysvc_core.fields.names import SET, goes_with_action, is_outcome
from replaysvc_core.messages import Json
from replaysvc_core.statistics import Moments
from replaysvc_core.strings import is_text
from replaysvc_core.tags import Tags

_DEFAULT_FPS = 30
_FILES_PER_CHUNK = 1000
_DATA_MB, _VIDEO_MB = 100, 200
# LeRobot compares times as float32, which in a longer video are too coarse for its tolerance.
_VIDEO_SECONDS = 500
_DATA_PATH = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
_VIDEO_PATH = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
_EPISODES_PATH = "meta/episodes/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
_EPISODES_PER_FILE = 1000
_INDICES = ("frame_index", "episode_index", "index", "task_index")
_QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
# The most numbers that a feature keeps for its quantiles.
_SAMPLE_NUMBERS = 1 << 19
# A picture's statistics are of every so many pixels, across and down.
_PIXEL_STEP = 8
_MIN_SIDE = 16
_MAX_AXES = 5


@dataclasses.dataclass
class _Feature:
    """One of LeRobot's columns, and the field that it comes from."""

    name: str
    field: Field
    # "video", "image", "string", or the dtype of its numbers.
    kind: str
    # 1 if a frame takes it from the next row, which has what was done at the frame.
    shift: int

    @property
    def shape(self) -> list[int]:
        return (
            [*self.field.shape, 1][:3] if self.kind == "image" else list(self.field.shape or (1,))
        )


class _Statistics:
    """A feature's moments, which are exact, and its quantiles, from evenly spaced rows."""

    def __init__(self) -> None:
        self._moments = Moments(0, np.zeros(0))
        self._sample: list[Array] = []
        self._frames = self._seen = 0
        self._step = 1

    def add(self, rows: Array, kind: str) -> None:
        self._frames += len(rows)
        if kind in ("video", "image"):
            pixels = rows[:, ::_PIXEL_STEP, ::_PIXEL_STEP]
            rows = (
                pixels.reshape(-1, 3, 1, 1) / 255
                if kind == "video"
                else pixels.reshape(-1, 1, 1, 1)
            )
        rows = rows.astype(np.float64).reshape(len(rows), *rows.shape[1:] or (1,))
        rows = rows[np.isfinite(rows).reshape(len(rows), -1).all(1)]
        if not len(rows):
            return
        values = np.stack([rows.mean(0), rows.var(0) * len(rows), rows.min(0), rows.max(0)])
        self._moments = self._moments.merged(Moments(len(rows), values))
        self._sample.append(rows[-self._seen % self._step :: self._step].copy())
        self._seen += len(rows)
        if self._seen // self._step > max(64, _SAMPLE_NUMBERS // rows[0].size):
            self._sample, self._step = [np.concatenate(self._sample)[::2].copy()], 2 * self._step
        elif len(self._sample) > 64:
            self._sample = [np.concatenate(self._sample)]

    def to_json(self) -> Json:
        if not self._seen:
            return {}
        known = self._moments.statistics()
        found = {key: getattr(known, key) for key in ("min", "max", "mean", "std")}
        quantiles = np.quantile(np.concatenate(self._sample), list(_QUANTILES.values()), axis=0)
        found |= {
            "count": np.array([self._frames]),
            **dict(zip(_QUANTILES, quantiles, strict=True)),
        }
        return {key: value.tolist() for key, value in found.items()}


def write(outgoing: Outgoing, folder: Path) -> None:
    writer = _Writer(outgoing, folder)
    try:
        for _, episode in outgoing:
            writer.add(episode)
    finally:
        writer.close()
    writer.write_metadata()


def _features(fields: dict[str, Field], job: Job) -> dict[str, _Feature]:
    """By their keys in LeRobot."""
    actions = [name for name, field in fields.items() if field.role == "action"]
    features: dict[str, _Feature] = {}
    for name, field in fields.items():
        if (
            name in ("is_first", "is_last")
            or name.startswith(SET)
            or (name == "task" and not field.kind.is_numeric)
        ):
            continue
        if len(field.shape) > _MAX_AXES:
            raise InvalidInput(f"field {name!r} has more axes than LeRobot's {_MAX_AXES}")
        kind, dotted = _kind(name, field), name.replace("/", ".")
        shift = (
            is_outcome(name, field.role)
            or field.role == "log"
            or name in ("is_terminal", "success", "fail", "done")
        )
        if field.role == "action":
            key = "action" if len(actions) == 1 else "action." + re.sub(r"^actions?\.", "", dotted)
        elif kind == "video":
            # It names a folder.
            key = "observation.images." + re.sub(r"^images\.|^observation\.(images\.)?", "", dotted)
            key = re.sub(r"[^\w.-]", "_", key)
        elif field.role == "observation" and not shift:
            key = "observation." + (
                "state"
                if name == "obs" and "state" not in fields
                else dotted.removeprefix("observation.")
            )
        elif shift and not goes_with_action(name, field.role):
            key = "next." + (
                "done"
                if name == "is_terminal" and "done" not in fields
                else dotted.removeprefix("next.")
            )
        else:
            key = f"source.{dotted}" if name in ("timestamp", "task", *_INDICES) else dotted
        if key in features:
            raise InvalidInput(
                f"the fields {features[key].name!r} and {name!r} would both be {key!r} in LeRobot: "
                "give one another name with `replaysvc cp --rename`"
            )
        features[key] = _Feature(name, field, kind, int(shift))
        # A required observation is absent only in the last row, for which there is no frame.
        if SET + name in fields and (field.optional or shift):
            features[SET_KEY + key] = _Feature(SET + name, fields[SET + name], "bool", int(shift))
        if kind == "video":
            job.note(
                "colour pictures became H.264 video, which is lossy; npz and zarr keep every bit"
            )
    return features


def _kind(name: str, field: Field) -> str:
    shape = field.shape
    if not field.kind.is_numeric:
        return "string"
    if len(shape) > 1 and min(shape[:2]) >= _MIN_SIDE and field.role != "action":
        if field.dtype == np.uint8 and shape[2:] == (3,) and not is_measurement(name):
            return "video"
        if (
            field.dtype in (np.uint16, np.float32)
            and shape[2:] in ((), (1,))
            and "depth" in name.lower()
        ):
            return "image"
    return field.dtype.name


class _Writer:
    """The files that are being filled, and what the metadata will need."""

    def __init__(self, outgoing: Outgoing, folder: Path) -> None:
        self._outgoing, self._folder, self._job = outgoing, folder, outgoing.job
        self._arrow, self._parquet = need("pyarrow", "lerobot"), need("pyarrow.parquet", "lerobot")
        self._features = _features(outgoing.fields, outgoing.job)
        if (fps := outgoing.fps or outgoing.about.get("fps")) is None:
            self._job.note(
                f"the dataset's about has no fps, so it is {_DEFAULT_FPS}; --fps sets it"
            )
        self._fps = check_number(_DEFAULT_FPS if fps is None else fps, "fps", 0.01, 10_000)
        self._statistics = {key: _Statistics() for key in (*self._features, "timestamp", *_INDICES)}
        self._tasks: dict[str, int] = {}
        self._records: list[Json] = []
        self._episodes = self._frames = 0
        # For the data and for each camera: the number of the file that is open, and that file.
        self._numbers: dict[str, int] = {}
        self._data: Any = None
        self._videos: dict[str, VideoWriter] = {}
        (folder / "meta").mkdir()

    def add(self, episode: Episode) -> None:
        frames = episode.rows - 1
        if not frames:
            self._job.note("episodes of one row have no action, so they were left out", "episode")
            self._outgoing.left_out += 1
            return
        flags = [episode.columns.get(SET + f.name) for f in self._features.values() if not f.shift]
        repeats = any(not column.read(frames).any() for column in flags if column)
        self._job.note(
            "LeRobot has no frame for the final observation, so it was left out",
            "episode",
            not repeats,
        )
        self._roll_over()
        record: Json = {"episode_index": self._episodes, "tasks": {}, "length": frames}
        record |= self._place("data", self._numbers["data"])
        record |= {"dataset_from_index": self._frames, "dataset_to_index": self._frames + frames}
        for key, video in self._videos.items():
            record |= self._place(f"videos/{key}", self._numbers[key])
            record[f"videos/{key}/from_timestamp"] = video.frames / self._fps
            record[f"videos/{key}/to_timestamp"] = (video.frames + frames) / self._fps
        episode_statistics = {key: _Statistics() for key in self._statistics}
        step = rows_in(PART_BYTES, episode.row_bytes)
        for start in range(0, frames, step):
            rows = episode.read(start, min(start + step, frames) + 1)
            self._add_frames(rows, start, episode.tags, record["tasks"], episode_statistics)
        record["tasks"] = list(record["tasks"])
        for key, statistics in episode_statistics.items():
            record |= {f"stats/{key}/{name}": value for name, value in statistics.to_json().items()}
        self._records.append(
            record | self._place("meta/episodes", self._episodes // _EPISODES_PER_FILE)
        )
        with (self._folder / "meta" / f"{MARK}.jsonl").open("a", encoding="utf-8") as labels:
            print(label(episode), file=labels)
        self._episodes, self._frames = self._episodes + 1, self._frames + frames
        if len(self._records) == _EPISODES_PER_FILE:
            self._write_records()

    def close(self) -> None:
        for file in (self._data, *self._videos.values()):
            if file is not None:
                file.close()

    def write_metadata(self) -> None:
        if not self._episodes:
            raise InvalidInput("no episode has two rows, so LeRobot would get no frames")
        self._write_records()
        about, meta = self._outgoing.about, self._folder / "meta"
        names = about.get("names") if isinstance(about.get("names"), dict) else {}
        features = {
            key: self._describe(key, feature, names) for key, feature in self._features.items()
        }
        for key in ("timestamp", *_INDICES):
            features[key] = {
                "dtype": "int64" if key in _INDICES else "float32",
                "shape": [1],
                "names": None,
            }
        info = {
            "codebase_version": "v3.0",
            "robot_type": about.get("robot_type"),
            "total_episodes": self._episodes,
            "total_frames": self._frames,
            "total_tasks": len(self._tasks),
            "chunks_size": _FILES_PER_CHUNK,
            "data_files_size_in_mb": _DATA_MB,
            "video_files_size_in_mb": _VIDEO_MB,
            "fps": int(self._fps) if self._fps == int(self._fps) else self._fps,
            "splits": {"train": f"0:{self._episodes}"},
            "data_path": _DATA_PATH,
            "video_path": _VIDEO_PATH if self._videos else None,
            "features": features,
        }
        (meta / "info.json").write_text(json.dumps(info, indent=2))
        statistics = {
            key: found
            for key, statistics in self._statistics.items()
            if (found := statistics.to_json())
        }
        (meta / "stats.json").write_text(json.dumps(statistics))
        # LeRobot reads this with pandas, and needs the text to be the table's index.
        columns = [
            {
                "name": name,
                "field_name": name,
                "pandas_type": kind,
                "numpy_type": dtype,
                "metadata": None,
            }
            for name, kind, dtype in (
                ("task_index", "int64", "int64"),
                ("task", "unicode", "object"),
            )
        ]
        pandas = {"index_columns": ["task"], "column_indexes": [], "columns": columns}
        tasks = {"task_index": list(self._tasks.values()), "task": list(self._tasks)}
        table = self._arrow.table(tasks, metadata={"pandas": json.dumps(pandas)})
        self._parquet.write_table(table, meta / "tasks.parquet")

    def _add_frames(
        self,
        rows: Columns,
        start: int,
        tags: Tags | None,
        used: dict[str, None],
        episode_statistics: dict[str, _Statistics],
    ) -> None:
        """`rows` has one more than the frames.

        `used` and `episode_statistics` gather the episode's tasks and statistics.
        """
        count = len(rows["is_first"]) - 1
        task = str(tags.get("task", "") if isinstance(tags, dict) else "") or self._outgoing.title
        tasks = (
            rows["task"][:-1].tolist() if "task" in rows and is_text(rows["task"]) else [""] * count
        )
        tasks = [text or task for text in tasks]
        used |= dict.fromkeys(tasks)
        numbers = np.arange(start, start + count)
        values = {key: rows[f.name][f.shift : count + f.shift] for key, f in self._features.items()}
        values |= {
            "timestamp": (numbers / self._fps).astype(np.float32),
            "frame_index": numbers,
            "episode_index": np.full(count, self._episodes),
            "index": numbers + self._frames,
            "task_index": np.array(
                [self._tasks.setdefault(text, len(self._tasks)) for text in tasks]
            ),
        }
        columns = {}
        for key, column in values.items():
            kind = self._features[key].kind if key in self._features else "number"
            for statistics in (
                (episode_statistics[key], self._statistics[key]) if kind != "string" else ()
            ):
                statistics.add(column, kind)
            if kind == "video":
                self._videos[key].append(column)
            else:
                columns[key] = self._to_arrow(column, kind)
        table = self._arrow.table(columns)
        if self._data is None:
            self._data = self._parquet.ParquetWriter(
                self._path(_DATA_PATH, self._numbers["data"]), table.schema
            )
        self._data.write_table(table)

    def _to_arrow(self, column: Array, kind: str) -> Any:
        arrow = self._arrow
        if kind == "string":
            return arrow.array(column.tolist(), arrow.string())
        if kind == "image":
            files = [{"bytes": _still(picture), "path": None} for picture in column]
            return arrow.array(
                files, arrow.struct({"bytes": arrow.binary(), "path": arrow.string()})
            )
        values = arrow.array(column.ravel())
        if column.ndim == 2 and column.shape[1] > 1:
            return arrow.FixedSizeListArray.from_arrays(values, column.shape[1])
        for size in reversed(column.shape[1:]) if column.ndim > 2 else ():
            values = arrow.ListArray.from_arrays(
                np.arange(0, len(values) + 1, size, dtype=np.int32), values
            )
        return values

    def _roll_over(self) -> None:
        """Between episodes, begin new files in place of those that are full."""
        number = self._numbers.setdefault("data", 0)
        if self._data and self._path(_DATA_PATH, number).stat().st_size > _DATA_MB << 20:
            self._data.close()
            self._data, self._numbers["data"] = None, number + 1
        for key, feature in self._features.items():
            video = self._videos.get(key)
            if feature.kind != "video" or (video and not self._is_full(video)):
                continue
            if video:
                self._videos.pop(key).close()
            self._numbers[key] = self._numbers.get(key, -1) + 1
            path = self._path(_VIDEO_PATH, self._numbers[key], video_key=key)
            self._videos[key] = VideoWriter(path, self._fps, *feature.field.shape[:2])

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

    def _describe(self, key: str, feature: _Feature, names: Any) -> Json:
        listed = names.get(feature.name)
        about: Json = {"dtype": feature.kind, "shape": feature.shape, "names": None}
        if feature.kind in ("video", "image"):
            about["names"] = ["height", "width", "channels"]
        elif isinstance(listed, list) and [len(listed)] == feature.shape:
            about["names"] = listed
        if feature.kind == "image":
            unit = "mm" if feature.field.dtype == np.uint16 else "m"
            about["info"] = {"is_depth_map": True, "depth_unit": unit}
            self._job.note(
                f"LeRobot takes the {feature.field.dtype} of {feature.name!r} for depth in {unit}"
            )
        if feature.kind == "video":
            video = dict(zip(("height", "width", "channels"), feature.shape, strict=True))
            info = video | {
                "codec": "h264",
                "pix_fmt": self._videos[key].pixel_format,
                "fps": self._fps,
            }
            about["info"] = {f"video.{name}": value for name, value in info.items()}
            about["info"] |= {"has_audio": False, "is_depth_map": False}
        return about

    def _path(self, template: str, number: int, **more: str) -> Path:
        chunk, file = divmod(number, _FILES_PER_CHUNK)
        path = self._folder / template.format(chunk_index=chunk, file_index=file, **more)
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    @staticmethod
    def _place(kind: str, number: int) -> Json:
        chunk, file = divmod(number, _FILES_PER_CHUNK)
        return {f"{kind}/chunk_index": chunk, f"{kind}/file_index": file}


def _still(depth: Array) -> bytes:
    """A file that keeps every bit."""
    file, image = (
        io.BytesIO(),
        need("PIL.Image", "lerobot").fromarray(depth.reshape(depth.shape[:2])),
    )
    image.save(
        file,
        **{"format": "PNG", "compress_level": 1}
        if depth.dtype == np.uint16
        else {"format": "TIFF"},
    )
    return file.getvalue()
