"""LeRobot's datasets: Parquet and video, in files for each episode (v2) or shared ones (v3)."""

import contextlib
import json
import math
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from replaysvc.formats.alignment import align_by_names, is_outcome, scalars
from replaysvc.formats.columns import Column, Table, as_text, cut_table, decoded, flag
from replaysvc.formats.containers.arrow import Parquet, reshaped
from replaysvc.formats.containers.video import Video
from replaysvc.formats.episode import Episode, extras, source_tags
from replaysvc.formats.job import Job, blame, by_number, need
from replaysvc_client._core.arrays import Array
from replaysvc_client._core.checks import brief
from replaysvc_client._core.schema import FLAGS
from replaysvc_client.errors import InvalidInput

_BOOKKEEPING = frozenset({"timestamp", "frame_index", "episode_index", "index", "task_index"})
_PREFIX = "observation."
# An entry of the list of episodes.
Record = dict[str, Any]


def read(folders: list[Path], job: Job) -> Iterator[Episode]:
    (root,) = folders
    need("pyarrow", "lerobot")
    with job.skipping("meta/info.json"), contextlib.closing(_Dataset(root, job)) as dataset:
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
        self._features: dict[str, Any] = self.info["features"]
        # The files in use, which the next episode is likely to share.
        self._videos: dict[str, Video] = {}
        self._data: tuple[Path, Table, Array] | None = None

    def close(self) -> None:
        while self._videos:
            self._videos.popitem()[1].close()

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
        columns = align_by_names({self._name(key): c for key, c in table.items()}, self._job)
        # Some datasets do without the prefix, and then nothing tells observations from the rest.
        others = columns.keys() - map(self._name, named) if named else {"done", "success"}
        tasks = record.get("tasks")
        tasks = "; ".join(map(str, tasks)) if isinstance(tasks, list) else tasks
        return Episode(
            f"episode_{number}",
            origin,
            columns,
            tags=source_tags(self._root.name, task=tasks or None),
            specs=extras({*others, *_BOOKKEEPING}),
            spare=_BOOKKEEPING | {"done"},
        )

    def _name(self, key: str) -> str:
        short = key.removeprefix(_PREFIX)
        return key if short in self._features or short in FLAGS or is_outcome(short) else short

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
        column, shape = file.column(key), feature.get("shape") or []
        if column.dtype.hasobject:
            # Records and the like, which are left out as text is.
            return as_text(column)
        flat = len(column.shape) == 1 and column.shape[0] == math.prod(shape)
        return reshaped(column, shape) if flat and shape else column

    def _image_files(self, images: Array) -> Array:
        files = (image["bytes"] or self._inside(image["path"]).read_bytes() for image in images)
        return np.fromiter(files, object, len(images))

    def _frames(self, record: Record, key: str, times: Array) -> Column:
        path = self._path(record, "video_path", f"videos/{key}", video_key=key)
        if key not in self._videos or self._videos[key].path != path:
            if key in self._videos:
                self._videos.pop(key).close()
            self._videos[key] = Video(path, self._origin(path), self.info["fps"])
        offset = record[f"videos/{key}/from_timestamp"] if self._shared else 0
        return self._videos[key].column(times + offset)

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
