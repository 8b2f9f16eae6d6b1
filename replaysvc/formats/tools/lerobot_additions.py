"""What LeRobot has no place for, which an export keeps in `meta/` so that an import has it all.

`replaysvc.json` has the dataset's `about`, its schema, and each field's feature. `replaysvc.zip`
has the row of each field that no frame holds: the final observation, and row 0's step.
"""

import dataclasses
import json
import zipfile
from pathlib import Path

import numpy as np

from replaysvc.formats.columns import Column, Table, count_rows, filled, flag, in_memory, join
from replaysvc.formats.episode import MARK, Episode, restore
from replaysvc.formats.exporting import Outgoing
from replaysvc.formats.job import blame
from replaysvc.formats.tools.lerobot_features import Feature
from replaysvc_core import clips
from replaysvc_core.fields.jpeg import JPEG
from replaysvc_core.fields.video import VIDEO, Shown, pixels_of, to_packed, to_rows
from replaysvc_core.messages import Json
from replaysvc_core.pictures import decode_picture
from replaysvc_core.strings import TEXT, objects

# The key of a dataset's `about` under which an import notes what an export will need.
ORIGIN = "lerobot"
# Files in `meta/` that other tools read, and that go out as they came in.
SIDE_FILES = frozenset({"modality.json", "embodiment.json"})
_DESCRIPTION, _ROWS = f"meta/{MARK}.json", f"meta/{MARK}.zip"
_COUNTS = ("total_episodes", "total_frames")
_QUALITY = 93


@dataclasses.dataclass
class Additions:
    """The two files of one export, as it is written or read."""

    root: Path
    about: Json
    # For each field, its spec.
    specs: dict[str, Json]
    # For each field that frames have: its feature's key, and 1 if they take it from the next row.
    places: dict[str, tuple[str, int]]
    rows: zipfile.ZipFile
    # While it is written: the kind of each field's feature.
    kinds: dict[str, str] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, outgoing: Outgoing, features: dict[str, Feature], root: Path) -> "Additions":
        places = {feature.name: (key, feature.shift) for key, feature in features.items()}
        kinds = {feature.name: feature.kind for feature in features.values()}
        rows = zipfile.ZipFile(root / _ROWS, "x", zipfile.ZIP_DEFLATED)
        return cls(root, outgoing.about, outgoing.specs, places, rows, kinds)

    @classmethod
    def read(cls, root: Path, info: Json) -> "Additions | None":
        """None unless an export wrote the dataset, and no other tool has changed it since."""
        if not (root / _DESCRIPTION).is_file():
            return None
        with blame(_DESCRIPTION):
            found = json.loads((root / _DESCRIPTION).read_bytes())
            if found["counts"] != [info.get(key) for key in _COUNTS] or found["keys"] != sorted(
                info["features"]
            ):
                return None
        with blame(_ROWS):
            rows = zipfile.ZipFile(root / _ROWS)
        return cls(root, found["about"], found["fields"], found["places"], rows)

    def close(self) -> None:
        self.rows.close()

    def write_description(self, info: Json) -> None:
        found: Json = {"about": self.about, "fields": self.specs, "places": self.places}
        found |= {"counts": [info[key] for key in _COUNTS], "keys": sorted(info["features"])}
        (self.root / _DESCRIPTION).write_text(json.dumps(found))

    def names_of(self, key: str) -> list[str]:
        return [name for name, (own, _) in self.places.items() if own == key]

    def add(self, number: int, episode: Episode) -> None:
        """Keep what of an episode the frames lack, unless that is the usual."""
        member: dict[str, bytes] = {}
        for name, column in episode.columns.items():
            if name in self.places:
                row = 0 if self.places[name][1] else column.rows - 1
                if name == "is_last" or not self._is_usual(name, column, row):
                    member[name] = self._to_bytes(name, column.cut(row, row + 1))
            elif name != "is_first":
                member[name] = self._to_bytes(name, column)
        sizes = json.dumps({name: len(data) for name, data in member.items()})
        self.rows.writestr(str(number), b"".join([f"{sizes}\n".encode(), *member.values()]))

    def _is_usual(self, name: str, column: Column, row: int) -> bool:
        """Whether a last row repeats the one before it, or row 0 has zeros."""
        if not row:
            first = column.read(0, 1)
            return not any(first.flat if first.dtype.hasobject else first.tobytes())
        before, last = (column.files or column).read(row - 1)
        if isinstance(last, (np.ndarray, np.generic)):
            return bool(before.tobytes() == last.tobytes())
        return bool(before == last)

    def _to_bytes(self, name: str, column: Column) -> bytes:
        if column.dtype == TEXT:
            return json.dumps(column.read().tolist()).encode()
        if self.kinds.get(name) == "image" and column.files and column.codec == JPEG:
            return bytes(column.files.read()[0])
        if self.kinds.get(name) != "video":
            return column.read().tobytes()
        if column.files and column.codec == VIDEO:
            return bytes(to_packed(column.files.read())[0])
        clip = clips.Encoder(column.shape, _QUALITY).add(column.read())
        return bytes(to_packed([Shown(clip, 0)])[0])

    def episode(self, number: int, label: Json, origin: str, table: Table) -> Episode:
        """An episode as it was exported, from its features."""
        sizes, _, data = self.rows.read(str(number)).partition(b"\n")
        member, at = {}, 0
        for name, size in json.loads(sizes).items():
            member[name], at = data[at : at + size], at + size
        columns: Table = {}
        for name, spec in self.specs.items():
            like = Column(np.dtype(spec["dtype"]), tuple(spec["shape"]), 0, np.arange)
            if name not in self.places:
                columns |= {name: _from_bytes(member[name], like)} if name in member else {}
                continue
            key, shift = self.places[name]
            frames = table[key]
            is_stand_in = np.prod(frames.shape) != np.prod(like.shape)
            if frames.dtype != TEXT and (frames.dtype, frames.shape) != (like.dtype, like.shape):
                frames = _as(frames, like)
            if name in member and not is_stand_in:
                edge = _from_bytes(member[name], frames if frames.codec else like)
            else:
                edge = filled(like, 1) if shift else frames.cut(frames.rows - 1)
            if name == "is_last":
                frames = flag(frames.rows)
            columns[name] = join([edge, frames] if shift else [frames, edge])
        count_rows(columns)
        return restore(json.dumps(label), origin, columns, self.specs)


def _as(frames: Column, like: Column) -> Column:
    """In the field's type. A feature that was not asked for has a stand-in of another size."""
    if np.prod(frames.shape) != np.prod(like.shape):
        return filled(like, frames.rows)
    return frames.map(lambda rows: rows.astype(like.dtype).reshape(len(rows), *like.shape))


def _from_bytes(data: bytes, like: Column) -> Column:
    if like.dtype == TEXT:
        return in_memory(objects(json.loads(data)))
    if like.codec == VIDEO:
        files = objects(to_rows(objects([data])))
        return dataclasses.replace(
            like,
            rows=1,
            fetch=lambda a, b: np.stack(list(pixels_of(files))),
            files=in_memory(files),
        )
    if like.codec == JPEG:
        decode_picture(data, (pixels := np.empty(like.row_bytes, np.uint8)).data)
        column = in_memory(pixels.reshape(1, *like.shape))
        return dataclasses.replace(column, files=in_memory(objects([data])), codec=JPEG)
    return in_memory(np.frombuffer(data, like.dtype).reshape(-1, *like.shape))
