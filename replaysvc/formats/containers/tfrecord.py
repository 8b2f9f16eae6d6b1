"""TensorFlow's datasets of episodes (RLDS), through protobuf and without TensorFlow."""

import dataclasses
import functools
import json
import math
import re
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from crc32c import crc32c

from replaysvc.formats.columns import OPAQUE, Column, Table, decoded, in_memory, with_strings
from replaysvc.formats.job import blame, need
from replaysvc_core.arrays import Array
from replaysvc_core.errors import InvalidInput
from replaysvc_core.messages import Json
from replaysvc_core.strings import objects

FEATURES, INFO = "features.json", "dataset_info.json"
SHARD = re.compile(r".*-(?P<split>\w+)\.tfrecord-(?P<number>\d+)-of-(?P<count>\d+)")
_STEPS = "steps/"
_HEADER, _CHECKSUM = struct.Struct("<QI"), struct.Struct("<I")


@dataclasses.dataclass
class Shard:
    """One file of records."""

    path: Path
    split: str
    # The number of its first record in its split, and how many it should have, if that is known.
    first: int
    length: int | None

    def records(self) -> Iterator[bytes]:
        """A record that fails its checksum is given as no bytes."""
        count, size = 0, self.path.stat().st_size
        with self.path.open("rb") as file:
            while header := file.read(_HEADER.size):
                length, checksum = _HEADER.unpack(header)
                if checksum != _masked(header[:8]) or file.tell() + length + _CHECKSUM.size > size:
                    raise InvalidInput(f"it is cut off or unreadable after {count} episodes")
                record, count = file.read(length), count + 1
                is_sound = _CHECKSUM.unpack(file.read(_CHECKSUM.size)) == (_masked(record),)
                yield record if is_sound else b""
        if self.length not in (None, count):
            raise InvalidInput(f"it has {count} episodes, where {INFO} says {self.length}")


class _Leaf(NamedTuple):
    """How one feature's values are stored."""

    # "none", "bytes", "zlib" or "image"; "" if it cannot be read.
    encoding: str
    dtype: str = ""
    shape: tuple[int, ...] = ()


class Dataset:
    """A folder with `features.json`, `dataset_info.json` and shards."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        described = json.loads((folder / FEATURES).read_bytes())
        # Early releases of TensorFlow Datasets wrapped it.
        described = {"featuresDict": described["content"]} if "content" in described else described
        self._leaves = dict(_leaves("", described))
        if not any(name.startswith(_STEPS) for name in self._leaves):
            raise InvalidInput("it describes no `steps`, so this TensorFlow dataset is not RLDS")
        with blame(INFO):
            self._info = json.loads(p.read_bytes()) if (p := folder / INFO).exists() else {}
        keys = self._info.keys() & {"name", "version", "description", "citation"}
        self.about: Json = {key: self._info[key] for key in sorted(keys)}

    def shards(self) -> list[Shard]:
        """Those that are there, and the missing ones of each split that has any."""
        lengths = {s["name"]: s.get("shardLengths", []) for s in self._info.get("splits", ())}
        matches = filter(None, (SHARD.fullmatch(path.name) for path in self._folder.iterdir()))
        shards = []
        for split, match in sorted({match["split"]: match for match in matches}.items()):
            count, digits = int(match["count"]), len(match["number"])
            known = list(map(int, lengths.get(split, ())))
            for number in range(count):
                name = f"{match[0][: match.start('number')]}{number:0{digits}d}-of-{match['count']}"
                length = known[number] if len(known) == count else None
                shards.append(Shard(self._folder / name, split, sum(known[:number]), length))
        if not shards:
            raise InvalidInput("no TFRecord shard lies beside it")
        return shards

    def parse(self, record: bytes) -> tuple[Table, dict[str, Any]]:
        """An episode's steps, and its other values."""
        if not record:
            raise InvalidInput("its record fails its checksum")
        lists = {
            entry.key: values.value
            for entry in _example().FromString(record).features.feature
            for _, values in entry.value.ListFields()
        }
        table, values = {}, {}
        for name, leaf in self._leaves.items():
            column = _column(leaf, name, lists)
            if name.startswith(_STEPS):
                table[name.removeprefix(_STEPS)] = column
            else:
                is_one = column.rows == 1 and column.dtype != OPAQUE
                values[name.removeprefix("episode_metadata/")] = (
                    column.read()[0] if is_one else None
                )
        rows = max(column.rows for column in table.values())
        blank = in_memory(np.zeros(rows, OPAQUE))
        return {name: blank if c.dtype == OPAQUE else c for name, c in table.items()}, values


def _leaves(path: str, feature: Json, outer: tuple[int, ...] = ()) -> Iterator[tuple[str, _Leaf]]:
    if "featuresDict" in feature:
        for name, child in sorted(feature["featuresDict"].get("features", {}).items()):
            yield from _leaves(f"{path}/{name}".lstrip("/"), child, outer)
    elif sequence := feature.get("sequence"):
        length = () if path == "steps" else (int(sequence.get("length", -1)),)
        yield from _leaves(path, sequence["feature"], outer + length)
    elif about := feature.get("tensor") or feature.get("image"):
        shape = tuple(map(int, about.get("shape", {}).get("dimensions", ())))
        encoding = "image" if "image" in feature else about.get("encoding", "none").lower()
        is_fixed = min(outer + shape, default=1) > 0 or (encoding == "image" and not outer)
        readable = is_fixed and (encoding == "none" or not outer)
        yield path, _Leaf(encoding * readable, about.get("dtype", "uint8"), outer + shape)
    elif feature.keys() & {"text", "classLabel"} and min(outer, default=1) > 0:
        yield path, _Leaf("none", "string" if "text" in feature else "int64", outer)
    else:
        yield path, _Leaf("")


def _column(leaf: _Leaf, name: str, lists: dict[str, Any]) -> Column:
    values = lists.get(name, lists.get(f"{name}/ragged_flat_values"))
    if not leaf.encoding:
        return in_memory(np.zeros(0, OPAQUE))
    if not values:
        raise InvalidInput(f"it has no values for {name!r}")
    if leaf.encoding == "image":
        return _pictures(in_memory(objects(list(values))), leaf)
    if leaf.dtype == "string":
        return with_strings(in_memory(objects(list(values)).reshape(-1, *leaf.shape)))
    if leaf.encoding == "none":
        array = np.array(values).astype(leaf.dtype)
    else:
        size = math.prod(leaf.shape) * np.dtype(leaf.dtype).itemsize
        if leaf.encoding == "zlib":
            values = [zlib.decompressobj().decompress(value, size + 1) for value in values]
        if set(map(len, values)) != {size}:
            raise InvalidInput(f"{name!r} does not have the size that {FEATURES} says")
        array = np.frombuffer(b"".join(values), leaf.dtype)
    return in_memory(array.reshape(-1, *leaf.shape))


def _pictures(files: Column, leaf: _Leaf) -> Column:
    column = decoded(files, "rlds")
    if leaf.dtype == "float32":
        # Each number is the four bytes of a pixel.
        return column.map(lambda rows: np.ascontiguousarray(rows).view("<f4"))
    if len(column.shape) < len(leaf.shape):

        def fetch(start: int, stop: int) -> Array:
            return column.fetch(start, stop)[..., None]

        return dataclasses.replace(column, shape=(*column.shape, 1), fetch=fetch)
    return column


def _masked(data: bytes) -> int:
    checksum = crc32c(data)
    return ((checksum >> 15 | checksum << 17) + 0xA282EAD8) & 0xFFFFFFFF


@functools.cache
def _example() -> Any:
    """The class of `tf.train.Example`."""
    descriptors = need("google.protobuf.descriptor_pb2", "rlds")
    field = descriptors.FieldDescriptorProto
    file = descriptors.FileDescriptorProto(name="example.proto")
    # A field's name, and its type, which is in a list if it repeats. They are numbered from 1.
    messages: dict[str, Json] = {
        "Bytes": {"value": [field.TYPE_BYTES]},
        "Floats": {"value": [field.TYPE_FLOAT]},
        "Integers": {"value": [field.TYPE_INT64]},
        "Feature": {"bytes_list": "Bytes", "float_list": "Floats", "int64_list": "Integers"},
        "Entry": {"key": field.TYPE_STRING, "value": "Feature"},
        "Features": {"feature": ["Entry"]},
        "Example": {"features": "Features"},
    }
    for name, fields in messages.items():
        message = file.message_type.add(name=name)
        for number, (key, given) in enumerate(fields.items(), 1):
            repeats = isinstance(given, list)
            kind = given[0] if repeats else given
            typed = {"type_name" if isinstance(kind, str) else "type": kind}
            label = field.LABEL_REPEATED if repeats else field.LABEL_OPTIONAL
            message.field.add(name=key, number=number, label=label, **typed)
    pool = need("google.protobuf.descriptor_pool", "rlds").DescriptorPool()
    pool.Add(file)
    factory = need("google.protobuf.message_factory", "rlds")
    return factory.GetMessageClass(pool.FindMessageTypeByName("Example"))
