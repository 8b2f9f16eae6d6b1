"""LeRobot's datasets: Parquet and video, in files for each episode (v2) or shared ones (v3)."""

import bisect
import contextlib
import functools
import glob
import json
import math
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from replaysvc.formats.alignment import DONE_NAMES, TransitionTable, scalars
from replaysvc.formats.attributes import keep_in_about, sorted_out
from replaysvc.formats.columns import (
    Column,
    Table,
    as_text,
    cut_table,
    decoded,
    flag,
    in_memory,
    join,
    opaque,
)
from replaysvc.formats.containers.arrow import Parquet, reshaped
from replaysvc.formats.containers.video import Video
from replaysvc.formats.end_to_end import add_finals
from replaysvc.formats.episode import (
    MARK,
    PART_BYTES,
    SET_KEY,
    Episode,
    Naming,
    extras,
    source_tags,
)
from replaysvc.formats.job import Job, Options, Stop, Way, blame, by_number, need
from replaysvc.formats.names import NEXT, twin_of
from replaysvc.formats.tools.lerobot_additions import ORIGIN, SIDE_FILES, Additions
from replaysvc.formats.tools.lerobot_video import frames_of
from replaysvc_core.arrays import Array
from replaysvc_core.checks import brief, check_name
from replaysvc_core.errors import InvalidInput
from replaysvc_core.fields.jpeg import JPEG
from replaysvc_core.fields.names import FLAGS, SET
from replaysvc_core.fields.video import VIDEO
from replaysvc_core.messages import Json
from replaysvc_core.strings import TEXT, objects
from replaysvc_core.tags import check_tags

_BOOKKEEPING = frozenset({"timestamp", "frame_index", "episode_index", "index", "task_index"})
_PREFIX = "observation."
_DEPTH_LEVELS = 4096
_RECORD_KEYS = "episode_index|tasks|length|dataset_(from|to)_index|(data|videos|meta)/.*"
# An entry of the list of episodes.
Record = dict[str, Any]


def read(folders: list[Path], job: Job) -> Iterator[Episode]:
    (root,) = folders
    need("pyarrow", "lerobot")
    with job.skipping("meta/info.json"), contextlib.closing(_Dataset(root, job)) as dataset:
        job.aligned, total = "from", dataset.count("total_episodes")
        dataset.describe()
        steps, listed, frames = job.each(range(total)), 0, 0
        for record in dataset.records():
            next(steps, None)
            listed, frames = listed + 1, frames + record.get("length", 0)
            origin = f"episode {record.get('episode_index')}"
            with job.skipping(origin):
                yield dataset.episode(record, origin)
        if listed < total:
            job.skip("meta/episodes", f"it lists {listed} of the dataset's {total} episodes")
        elif frames and (stated := dataset.count("total_frames")) not in (0, frames):
            job.note(f"meta/info.json has total_frames {stated}, but its episodes have {frames}")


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
        self._export = Additions.read(root, self.info)
        self._check_videos()
        self._tasks = self._read_tasks()
        self._labels = self._lines(f"{MARK}.jsonl")
        if len(self._labels) != self.count("total_episodes"):
            # Episodes have been added or removed since the export.
            self._labels = []
        # The files in use, which the next episode is likely to share.
        self._videos: dict[str, Video] = {}
        self._data: tuple[Path, Table, Array] | None = None

    def close(self) -> None:
        if self._export:
            self._export.close()
        while self._videos:
            self._videos.popitem()[1].close()

    def count(self, key: str) -> int:
        value = _whole(self.info.get(key) or 0)
        if not isinstance(value, int):
            raise InvalidInput(f"its {key} should be a whole number, but is {brief(value)}")
        return value

    def describe(self) -> None:
        """Note the frame rate, the robot and the elements' names, and all that an export needs."""
        job, names = self._job, {}
        if self._export:
            job.about |= self._export.about
            return
        for key, feature in self._features.items():
            listed = feature.get("names")
            listed = next(iter(listed.values()), None) if isinstance(listed, dict) else listed
            if isinstance(listed, list) and [len(listed)] == list(feature.get("shape") or ()):
                name = self._name(key).replace("action.", "action/", 1)
                names[job.options.rename.get(name, name)] = listed
        found = {"fps": self.info["fps"], "robot_type": self.info.get("robot_type"), "names": names}
        job.about |= {key: value for key, value in found.items() if value}
        keep_in_about(job, ORIGIN, "info", self.info)
        keep_in_about(job, ORIGIN, "tasks", sorted(self._tasks.items()))
        for path in sorted((self._root / "meta").glob("[!.]*.*")):
            if path.name in SIDE_FILES:
                with job.skipping(self._origin(path)):
                    keep_in_about(job, ORIGIN, path.name, json.loads(path.read_bytes()))
            elif not re.fullmatch(rf"(info|stats|tasks|episodes(_stats)?|{MARK})\.\w+", path.name):
                job.note(f"meta/{path.name} is no part of LeRobot's layout, so it was left out")

    def records(self) -> Iterator[Record]:
        for record in self._records():
            yield {
                key: _whole(value) if key.endswith(("index", "length")) else value
                for key, value in record.items()
            }

    def _records(self) -> Iterator[Record]:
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
        number, table = record["episode_index"], self._rows(record)
        rows = table["episode_index"].rows
        times = np.arange(rows) / self.info["fps"]
        if "timestamp" in table:
            given = table["timestamp"].read().astype(np.float64).ravel()
            if not np.allclose(given, times, 0, 1e-3) and not self._job.options.picks(
                "timestamp", spare=True
            ):
                text = "timestamps are not the frames' numbers over fps, which is all that is kept"
                self._job.note(text, "episode", way="--fields '*,timestamp' stores them")
            times = given
        for key, feature in self._features.items():
            if feature["dtype"] == "video":
                table[key] = self._frames(record, key, times) if self._wants(key) else flag(rows)
            elif key not in table and key not in _BOOKKEEPING:
                self._job.note(f"meta/info.json lists {key!r}, which the data lacks", "episode")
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
        if self._export and self._labels:
            return self._export.episode(number, self._labels[number], origin, table)
        episode = self._foreign(f"episode_{number}", origin, table)
        own = {k: v for k, v in record.items() if not re.fullmatch(_RECORD_KEYS, k)}
        tags = sorted_out(own, 0, self._job)[0] | {"task": tasks or None}
        episode.tags = source_tags(self._root.name, self._job, **tags)
        if self._labels:
            about = self._labels[number]
            episode.name, episode.naming = check_name(about["id"], "an episode's id"), Naming.CHOSEN
            episode.tags = check_tags(about["tags"])
        return episode

    def _foreign(self, name: str, origin: str, table: Table) -> Episode:
        """An episode in which only the features' names tell what they are."""
        job, named = self._job, {key for key in table if key.startswith(_PREFIX)}
        keys = {self._name(key): key for key in table}
        # An export says under these keys which frames have a value.
        flags = {key: table.pop(SET_KEY + key) for key in list(table) if SET_KEY + key in table}
        table = {self._name(key): column for key, column in table.items()}
        table |= {SET + self._name(key): column for key, column in flags.items()}
        # Its own `next.` features have the last observation, as twins do elsewhere.
        twins = {n: b for n in table if (b := twin_of(keys.get(n, n), self._features))}
        twins = {n: self._name(b) for n, b in twins.items() if not _is_outcome(self._name(b))}
        for twin, base in twins.items():
            if base in table and table[twin].shape == table[base].shape and job.options.picks(base):
                table[NEXT + base] = table.pop(twin)
        add_finals(table, job, check=True)
        steps = TransitionTable.by_names(table, job)
        columns, repeats, former = steps.align(job)
        if "features" not in job.about.get(ORIGIN, {}):
            places = {
                job.options.rename.get(field, field): [keys[source], field in steps.outcomes]
                for field, source in steps.sources.items()
                if keys[source] in self._features and source not in _BOOKKEEPING
            }
            keep_in_about(job, ORIGIN, "features", places)
        # Some datasets do without the prefix, and then nothing tells observations from the rest.
        others = columns.keys() - map(self._name, named) if named else {"done", "success"}
        others |= steps.outcomes.keys()
        return Episode(
            name,
            origin,
            columns,
            specs=extras({*others, *_BOOKKEEPING, "task"}),
            spare=_BOOKKEEPING,
            repeats_last=repeats,
            former=former,
            incidental=frozenset({"done"}),
        )

    def _rows(self, record: Record) -> Table:
        """An episode's columns, from the file that its record names or else from the others."""
        number, listed = record["episode_index"], self._path(record, "data_path", "data")
        parts = self._parts(number, [listed]) if listed.exists() or not self._shared else []
        found = sum(part["episode_index"].rows for part in parts)
        if self._shared and found < record.get("length", 1):
            parts = self._parts(number, self._files_by_episode.get(number, [listed]))
            found = sum(part["episode_index"].rows for part in parts)
            self._job.note("some episodes' rows are not in the file that is listed", "episode")
        if found != (rows := record.get("length", found)) or not rows:
            raise InvalidInput(f"it should be {rows} rows together, but its file has {found}")
        table = {key: join([part[key] for part in parts]) for key in parts[0]}
        if "frame_index" in table and (odd := np.diff(table["frame_index"].read()) != 1).any():
            raise InvalidInput(f"its frame_index does not go on by one after row {odd.argmax()}")
        return table

    def _parts(self, number: int, paths: list[Path]) -> list[Table]:
        parts = []
        for table, numbers in map(self._data_file, paths):
            if len(where := np.flatnonzero(numbers == number)):
                if where[-1] - where[0] != len(where) - 1:
                    raise InvalidInput("other episodes' rows lie between its own")
                part = cut_table(table, int(where[0]), int(where[-1]) + 1)
                # Checks read these before the import does, and the file only runs forwards.
                small = (
                    k for k, c in part.items() if c.rows * c.row_bytes < PART_BYTES and not c.files
                )
                parts.append(part | {key: part[key].cached() for key in small})
        return parts

    @functools.cached_property
    def _files_by_episode(self) -> dict[int, list[Path]]:
        found: dict[int, list[Path]] = {}
        paths = self._root.glob(re.sub(r"\{[^}]*\}", "*", self.info["data_path"]))
        for path in sorted(paths, key=lambda path: by_number(str(path))):
            with self._job.skipping(self._origin(path)):
                numbers = Parquet(path, self._origin(path), "lerobot").column("episode_index")
                for number in np.unique(numbers.read()).tolist():
                    found.setdefault(number, []).append(path)
        return found

    @functools.cached_property
    def _starts(self) -> dict[tuple[str, Path], list[float]]:
        """For each camera and file, the seconds at which episodes start there, in order."""
        found: dict[tuple[str, Path], list[float]] = {}
        videos = [key for key, feature in self._features.items() if feature["dtype"] == "video"]
        for record in self.records():
            for key in videos:
                with contextlib.suppress(KeyError, TypeError, ValueError):
                    path = self._path(record, "video_path", f"videos/{key}", video_key=key)
                    start = float(record[f"videos/{key}/from_timestamp"])
                    bisect.insort(found.setdefault((key, path), []), start)
        return found

    def _span(self, record: Record, key: str, path: Path) -> tuple[float, float]:
        """The episode's seconds of the video, which the next episode's start ends too."""
        if not self._shared:
            return -math.inf, math.inf
        start, starts = record[f"videos/{key}/from_timestamp"], self._starts[key, path]
        if (after := bisect.bisect_right(starts, start)) - bisect.bisect_left(starts, start) > 1:
            raise InvalidInput(f"another episode starts where it does in {self._origin(path)}")
        stop = record.get(f"videos/{key}/to_timestamp")
        return start, min([*starts[after : after + 1], math.inf if stop is None else stop])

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
        names = self._export.names_of(key) if self._export else [self._name(key)]
        return any(map(self._job.options.picks, names))

    def _data_file(self, path: Path) -> tuple[Table, Array]:
        """The file's columns, and the episode of each row."""
        if self._data is None or self._data[0] != path:
            file = Parquet(path, self._origin(path), "lerobot")
            with blame(file.origin):
                table = {key: self._column(file, key) for key in file.names if self._is_data(key)}
                self._data = path, table, file.column("episode_index").read().ravel()
            if unlisted := [
                key for key in file.names if not (key in table or key in self._features)
            ]:
                self._job.note(f"not among the features, and so left out: {', '.join(unlisted)}")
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
        column, shape = file.column(key), list(map(_whole, feature.get("shape") or []))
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
            narrow = self._job.options.codec in (JPEG, VIDEO)
            self._videos[key] = Video(path, self._origin(path), depth=is_depth, narrow=narrow)
        video, span = self._videos[key], self._span(record, key, path)
        frames = video.column(frames_of(video, span, times, self.info["fps"], self._job))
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
            chunk = number // (self.count("chunks_size") or 1000)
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


def _whole(value: Any) -> Any:
    """Some converters write a count as 1.0, or as "1"."""
    is_whole = isinstance(value, float) and value.is_integer()
    return int(value) if is_whole or (isinstance(value, str) and value.isdecimal()) else value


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
