"""LeRobot's datasets: Parquet and video, in files for each episode (v2) or shared ones (v3)."""

import contextlib
import glob
import json
import math
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from replaysvc.formats.alignment import DONE_NAMES, TransitionTable, scalars
from replaysvc.formats.columns import (
    Column,
    Table,
    as_text,
    cut_table,
    decoded,
    flag,
    in_memory,
    opaque,
)
from replaysvc.formats.containers.arrow import Parquet, reshaped
from replaysvc.formats.containers.video import Video
from replaysvc.formats.episode import MARK, SET_KEY, Episode, Naming, extras, source_tags
from replaysvc.formats.job import Job, Options, Stop, Way, blame, by_number, need
from replaysvc_core.arrays import Array
from replaysvc_core.checks import brief, check_name
from replaysvc_core.errors import InvalidInput
from replaysvc_core.fields.names import FLAGS, SET
from replaysvc_core.messages import Json
from replaysvc_core.strings import TEXT, objects
from replaysvc_core.tags import check_tags

_BOOKKEEPING = frozenset({"timestamp", "frame_index", "episode_index", "index", "task_index"})
_PREFIX = "observation."
_DEPTH_LEVELS = 4096
# An entry of the list of episodes.
Record = dict[str, Any]


def read(folders: list[Path], job: Job) -> Iterator[Episode]:
    (root,) = folders
    need("pyarrow", "lerobot")
    with job.skipping("meta/info.json"), contextlib.closing(_Dataset(root, job)) as dataset:
        job.aligned, job.about = "from", dataset.about()
        total = dataset.info.get("total_episodes", 0)
        steps, listed = job.each(range(total)), 0
        for record in dataset.records():
            next(steps, None)
            listed += 1
            origin = f"episode {record.get('episode_index')}"
            with job.skipping(origin):
                yield dataset.episode(record, origin)
        if listed < total:
            job.skip("meta/episodes", f"it lists {listed} of the dataset's {total} episodes")


class _Dataset:
    """One LeRobot folder: its metadata, and the data and video files that are open."""

    def __init__(self, root: Path, job: Job) -> None:
        self._root, self._job = root, job
        self.info = json.loads((root / "meta" / "info.json").read_bytes())
        version = str(self.info.get("codebase_version"))
        if not version.startswith(("v2.", "v3.")):
            raise InvalidInput(f"LeRobot's versions 2 and 3 can be read, but this is {version}")
        self._shared = version.startswith("v3.")
        needed = {"features", "fps", "data_path"}
        if lacking := needed - self.info.keys():
            raise InvalidInput(f"it lacks {min(lacking)!r}")
        self._features: dict[str, Any] = self.info["features"]
        job.arrays = {
            key: (
                feature["dtype"],
                [self.info.get("total_frames", 0), *(feature.get("shape") or ())],
            )
            for key, feature in self._features.items()
        }
        self._inside(self.info["data_path"])
        self._check_videos()
        self._tasks = self._read_tasks()
        self._labels = self._read_labels()
        # The files in use, which the next episode is likely to share.
        self._videos: dict[str, Video] = {}
        self._data: tuple[Path, Table, Array] | None = None

    def close(self) -> None:
        while self._videos:
            self._videos.popitem()[1].close()

    def about(self) -> Json:
        """The frame rate, the robot, and the names of the vectors' elements."""
        names = {}
        for key, feature in self._features.items():
            listed = feature.get("names")
            listed = next(iter(listed.values()), None) if isinstance(listed, dict) else listed
            if isinstance(listed, list) and [len(listed)] == list(feature.get("shape") or ()):
                name = self._name(key).replace("action.", "action/", 1)
                names[self._job.options.rename.get(name, name)] = listed
        found = {"fps": self.info["fps"], "robot_type": self.info.get("robot_type"), "names": names}
        return {key: value for key, value in found.items() if value}

    def records(self) -> Iterator[Record]:
        if not self._shared:
            with (
                self._job.skipping("meta/episodes.jsonl"),
                (self._root / "meta" / "episodes.jsonl").open(encoding="utf-8-sig") as lines,
            ):
                yield from (dict(json.loads(line)) for line in lines if line.strip())
            return
        paths = (self._root / "meta" / "episodes").rglob("[!.]*.parquet")
        for path in sorted(paths, key=lambda path: by_number(str(path))):
            with self._job.skipping(self._origin(path)):
                file = Parquet(path, self._origin(path), "lerobot")
                yield from file.records([n for n in file.names if not n.startswith("stats/")])

    def episode(self, record: Record, origin: str) -> Episode:
        number = record["episode_index"]
        table, numbers = self._data_file(self._path(record, "data_path", "data"))
        where = np.flatnonzero(numbers == number)
        rows = record.get("length", len(where))
        if not rows or len(where) != rows or where[-1] - where[0] != rows - 1:
            raise InvalidInput(f"it should be {rows} rows together, but its file has {len(where)}")
        table = cut_table(table, int(where[0]), int(where[-1]) + 1)
        times = np.arange(rows) / self.info["fps"]
        if "timestamp" in table:
            times = table["timestamp"].read().astype(np.float64).ravel()
        for key, feature in self._features.items():
            if feature["dtype"] == "video":
                table[key] = self._frames(record, key, times) if self._wants(key) else flag(rows)
        named = {key for key in table if key.startswith(_PREFIX)}
        # An export says under these keys which frames have a value.
        flags = {key: table.pop(SET_KEY + key) for key in list(table) if SET_KEY + key in table}
        table = {self._name(key): column for key, column in table.items()}
        table |= {SET + self._name(key): column for key, column in flags.items()}
        tasks = record.get("tasks")
        tasks = "; ".join(map(str, tasks)) if isinstance(tasks, list) else tasks
        if "task" not in table and self._tasks and "task_index" in table:
            numbers = table["task_index"].read().tolist()
            if unknown := set(numbers) - self._tasks.keys():
                raise InvalidInput(
                    f"its task number {min(unknown)} is not among the dataset's tasks"
                )
            table["task"] = in_memory(objects([self._tasks[task] for task in numbers]))
        elif "task" not in table and tasks:
            table["task"] = in_memory(np.full(rows, tasks, object))
        columns, repeats, former = TransitionTable.by_names(table, self._job).align(self._job)
        # Some datasets do without the prefix, and then nothing tells observations from the rest.
        others = columns.keys() - map(self._name, named) if named else {"done", "success"}
        episode = Episode(
            f"episode_{number}",
            origin,
            columns,
            tags=source_tags(self._root.name, self._job, task=tasks or None),
            specs=extras({*others, *_BOOKKEEPING, "task"}),
            spare=_BOOKKEEPING | {"done"},
            repeats_last=repeats,
            former=former,
        )
        if about := self._labels.get(number):
            episode.name, episode.naming = check_name(about["id"], "an episode's id"), Naming.CHOSEN
            episode.tags = check_tags(about["tags"])
        return episode

    def _check_videos(self) -> None:
        """A dataset is often downloaded without them."""
        videos = [key for key, feature in self._features.items() if feature["dtype"] == "video"]
        absent = [key for key in videos if self._wants(key) and not self._has_videos(key)]
        if absent:
            rest = [
                self._name(key) for key in self._features if key not in (*absent, *_BOOKKEEPING)
            ]
            kept = [
                name for name in rest if self._job.options.picks(name) and not _is_outcome(name)
            ]
            raise Stop(
                f"the videos of {', '.join(absent)} are not in {self._root.name}: download them, "
                "or name the other fields with --fields",
                ways=[
                    Way(
                        {
                            "--fields": ",".join(
                                map(glob.escape, [*kept, *["task"] * bool(self._read_tasks())])
                            )
                            or "action"
                        },
                        "you can do without them",
                    )
                ],
            )

    def _has_videos(self, key: str) -> bool:
        template = (self.info.get("video_path") or "").replace("{video_key}", glob.escape(key))
        pattern = re.sub(r"\{[^}]*\}", "*", template)
        return bool(template and self._inside(pattern) and any(self._root.glob(pattern)))

    def _read_tasks(self) -> dict[int, str]:
        if (path := self._root / "meta" / "tasks.parquet").is_file():
            file = Parquet(path, self._origin(path), "lerobot")
            # The text is the index of a pandas table, which has had several names.
            text = (
                "task" if "task" in file.names else next(n for n in file.names if n != "task_index")
            )
            return {
                task["task_index"]: str(task[text]) for task in file.records(["task_index", text])
            }
        return {task["task_index"]: str(task["task"]) for task in self._lines("tasks.jsonl")}

    def _read_labels(self) -> dict[int, Json]:
        """Ids and tags, in a dataset that we exported."""
        return dict(enumerate(self._lines(f"{MARK}.jsonl")))

    def _lines(self, name: str) -> list[Json]:
        path = self._root / "meta" / name
        with blame(self._origin(path)):
            lines = path.read_bytes().splitlines() if path.is_file() else []
            return [json.loads(line) for line in lines if line.strip()]

    def _name(self, key: str) -> str:
        short = key.removeprefix(_PREFIX)
        return key if short in self._features or short in FLAGS or _is_outcome(short) else short

    def _wants(self, key: str) -> bool:
        """What is not picked gets a stand-in column, so its files need not even be there."""
        return self._job.options.picks(self._name(key))

    def _data_file(self, path: Path) -> tuple[Table, Array]:
        """The file's columns, and the episode of each row."""
        if self._data is None or self._data[0] != path:
            file = Parquet(path, self._origin(path), "lerobot")
            with blame(file.origin):
                table = {key: self._column(file, key) for key in file.names if self._is_data(key)}
                self._data = path, table, file.column("episode_index").read().ravel()
        return self._data[1:]

    def _is_data(self, key: str) -> bool:
        return key in _BOOKKEEPING or self._features.get(key, {}).get("dtype", "video") != "video"

    def _column(self, file: Parquet, key: str) -> Column:
        if key in _BOOKKEEPING:
            return scalars(file.column(key))
        feature = self._features[key]
        if (feature["dtype"] == "image" or key.startswith(_PREFIX)) and not self._wants(key):
            return flag(file.rows)
        if feature["dtype"] == "image":
            return decoded(file.column(key).map(self._image_files), "lerobot")
        if feature["dtype"] == "language":
            return file.column(key, as_json=True)
        column, shape = file.column(key), feature.get("shape") or []
        if column.dtype.hasobject:
            return opaque(column)
        if column.dtype == TEXT and column.shape == (1,):
            return as_text(column.map(lambda rows: rows[:, 0]))
        flat = len(column.shape) == 1 and column.shape[0] == math.prod(shape)
        return reshaped(column, shape) if flat and shape else column

    def _image_files(self, images: Array) -> Array:
        files = (image["bytes"] or self._inside(image["path"]).read_bytes() for image in images)
        return np.fromiter(files, object, len(images))

    def _frames(self, record: Record, key: str, times: Array) -> Column:
        path = self._path(record, "video_path", f"videos/{key}", video_key=key)
        feature = self._features[key]
        about = (feature.get("video_info") or {}) | (feature.get("info") or {})
        is_depth = bool(about.get("is_depth_map") or about.get("video.is_depth_map"))
        if key not in self._videos or self._videos[key].path != path:
            if key in self._videos:
                self._videos.pop(key).close()
            self._videos[key] = Video(
                path,
                self._origin(path),
                self.info["fps"],
                depth=is_depth,
                narrow=bool(self._job.options.codec),
            )
        offset = record[f"videos/{key}/from_timestamp"] if self._shared else 0
        frames = self._videos[key].column(times + offset)
        if not (is_depth and frames.dtype == np.uint16):
            return frames
        if "video.depth_max" not in about:
            self._job.note(f"{self._name(key)!r} has the video's own numbers, as no scale is given")
            return frames
        depths, unit = _depths(about)
        self._job.note(f"{self._name(key)!r} is in {unit}, as {depths.dtype}")
        return frames.map(depths.take)

    def _path(self, record: Record, template: str, kind: str, **values: object) -> Path:
        if self._shared:
            values |= {key: record[f"{kind}/{key}"] for key in ("chunk_index", "file_index")}
        else:
            number = record["episode_index"]
            chunk = number // self.info.get("chunks_size", 1000)
            values |= {"episode_index": number, "episode_chunk": chunk}
        return self._inside(self.info[template].format(**values))

    def _inside(self, name: str) -> Path:
        # Links are allowed: a hub's cache is made of them.
        relative = PurePosixPath(name)
        if relative.is_absolute() or ".." in relative.parts:
            raise InvalidInput(f"it names {brief(name)}, which is outside the dataset")
        return self._root / relative

    def _origin(self, path: Path) -> str:
        return str(path.relative_to(self._root))


def _depths(about: Json) -> tuple[Array, str]:
    """The depth that each of a video's levels stands for, in the unit that it was recorded in."""
    low, high = about.get("video.depth_min", 0.0), about["video.depth_max"]
    metres = np.linspace(low, high, _DEPTH_LEVELS)
    if about.get("video.use_log", True):
        shift = about.get("video.shift", 0.0)
        metres = np.geomspace(low + shift, high + shift, _DEPTH_LEVELS) - shift
    if about.get("depth_unit") != "mm":
        return metres.astype(np.float32), "metres"
    whole = np.rint(1000 * metres)
    # Whole millimetres, as the camera gave them, unless that would make two levels one.
    fits = whole[-1] < 2**16 and np.diff(whole).min() > 0
    return whole.astype(np.uint16) if fits else (1000 * metres).astype(np.float32), "millimetres"


def _is_outcome(name: str) -> bool:
    """Whether a field of this name moves one row later."""
    special = (*DONE_NAMES, "reward", "rewards", "discount")
    return name in special or name.startswith("next.") or Options().is_action(name)
