"""zarr groups in a folder or a zip file.

They are read without zarr-python, which would run any codec that a file names, `pickle` included.
"""

import functools
import itertools
import json
import math
import struct
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numcodecs
import numpy as np

from replaysvc.formats.columns import BLOCK_BYTES, TEXT, BlockCache, Column, rows_in
from replaysvc.formats.job import need
from replaysvc_client._core.arrays import Array
from replaysvc_client._core.checks import brief
from replaysvc_client._core.codecs import check_chunk
from replaysvc_client.errors import InvalidInput

_PLAIN_CODECS = frozenset(
    {"blosc", "bz2", "gzip", "lz4", "lzma", "zlib", "zstd"}
    | {"astype", "bitround", "delta", "fixedscaleoffset", "packbits", "quantize", "shuffle"}
)
_IMAGE_CODECS = {
    f"imagecodecs_{name}": name for name in ("jpeg", "jpeg2k", "jpegxl", "png", "webp")
}
_BLOSC_SIZE = struct.Struct("<12xI")
_DESCRIPTIONS = (".zarray", "zarr.json")
_ENDS = "meta/episode_ends"


class Group:
    """The group that has `meta/episode_ends`. In a zip file it may be inside folders."""

    def __init__(self, path: Path, on_absent: Callable[[str], None] = lambda key: None) -> None:
        self._path, self._on_absent = path, on_absent
        self._zip = zipfile.ZipFile(path) if path.is_file() else None
        self._prefix = ""
        if self._zip:
            ends = tuple(f"{_ENDS}/{name}" for name in _DESCRIPTIONS)
            found = {n[: n.rindex(_ENDS)] for n in self._zip.namelist() if n.endswith(ends)}
            if len(found) > 1:
                raise InvalidInput(f"it holds {len(found)} zarr groups: unpack it and name one")
            self._prefix = min(found, default="")

    def has(self, array: str) -> bool:
        return any(self._get(f"{array}/{name}") for name in _DESCRIPTIONS)

    def attributes(self) -> dict[str, Any]:
        found: dict[str, Any] = self._json(".zattrs") or self._json("zarr.json").get(
            "attributes", {}
        )
        return found

    def arrays(self, group: str) -> list[str]:
        """The paths of the arrays under a group, without that group's."""
        if self._zip:
            root = f"{self._prefix}{group}/"
            keys = (key[len(root) :] for key in self._zip.namelist() if key.startswith(root))
            parts = (key.rpartition("/") for key in keys)
            nodes = {node for node, _, name in parts if node and name in _DESCRIPTIONS}
            return sorted(node for node in nodes if self._describe(f"{group}/{node}"))
        found = []
        for child in sorted(path.name for path in (self._path / group).iterdir() if path.is_dir()):
            if self._describe(f"{group}/{child}"):
                found.append(child)
            else:
                found += [f"{child}/{name}" for name in self.arrays(f"{group}/{child}")]
        return found

    def column(self, array: str) -> Column:
        about = self._describe(array)
        if not about or not about["shape"]:
            raise InvalidInput(f"{brief(array)} is not an array of rows")
        layout = _Layout(about)
        rows, *shape = about["shape"]
        fetch = functools.partial(self._block, array, layout)
        return Column(layout.dtype, tuple(shape), rows, BlockCache(fetch, rows, layout.chunks[0]))

    def _block(self, array: str, layout: "_Layout", start: int, stop: int) -> Array:
        block = np.empty((stop - start, *layout.shape[1:]), layout.dtype)
        sides = list(zip(layout.shape[1:], layout.chunks[1:], strict=True))
        for place in itertools.product(*(range(math.ceil(size / step)) for size, step in sides)):
            where = (
                slice(n * step, (n + 1) * step) for n, (_, step) in zip(place, sides, strict=True)
            )
            target = block[(slice(None), *where)]
            key = f"{array}/{layout.key((start // layout.chunks[0], *place))}"
            data = self._get(key)
            if data is None:
                self._on_absent(key)
                target[...] = layout.fill
                continue
            try:
                target[...] = layout.decode(data)[tuple(map(slice, target.shape))]
            except (RuntimeError, ValueError, struct.error) as error:
                raise InvalidInput(f"chunk {key} cannot be read: {error}") from None
        return block

    def _describe(self, array: str) -> dict[str, Any]:
        about = self._json(f"{array}/.zarray") or self._json(f"{array}/zarr.json")
        return about if "shape" in about else {}

    def _json(self, key: str) -> dict[str, Any]:
        data = self._get(key)
        return {} if data is None else dict(json.loads(data))

    def _get(self, key: str) -> bytes | None:
        if ".." in key.split("/"):
            raise InvalidInput(f"{brief(key)} is outside the group")
        try:
            if self._zip:
                return self._zip.read(self._prefix + key)
            return (self._path / key).read_bytes()
        except (KeyError, FileNotFoundError):
            return None


class _Layout:
    """How one array's chunks are named and encoded, in version 2 or 3."""

    def __init__(self, about: dict[str, Any]) -> None:
        self.shape, self.fill = about["shape"], about.get("fill_value") or 0
        self._order: Any = about.get("order", "C")
        self._lead: tuple[str, ...] = ()
        if about["zarr_format"] == 2:
            self.chunks, self._separator = about["chunks"], about.get("dimension_separator") or "."
            self.dtype = np.dtype(about["dtype"] if isinstance(about["dtype"], str) else TEXT)
            self._codecs = [c for c in (*(about.get("filters") or ()), about["compressor"]) if c]
            if any(codec["id"] == "vlen-utf8" for codec in self._codecs):
                self.dtype = TEXT
            return
        self.chunks = about["chunk_grid"]["configuration"]["chunk_shape"]
        keys = about["chunk_key_encoding"]
        self._lead = ("c",) if keys["name"] == "default" else ()
        self._separator = keys.get("configuration", {}).get("separator", "/" if self._lead else ".")
        kind = about["data_type"]
        self.dtype = np.dtype(kind if isinstance(kind, str) and kind != "string" else TEXT)
        self._codecs = []
        for codec in about["codecs"]:
            if codec["name"] != "bytes":
                # None of the compressors of version 3 needs its settings to decode.
                self._codecs.append({"id": codec["name"]})
            elif codec.get("configuration", {}).get("endian") == "big":
                self.dtype = self.dtype.newbyteorder(">")

    def key(self, place: tuple[int, ...]) -> str:
        return str(self._separator).join((*self._lead, *map(str, place)))

    def decode(self, data: Any) -> Array:
        for codec in reversed(self._codecs):
            name = codec["id"]
            if name in _IMAGE_CODECS:
                data = getattr(need("imagecodecs", "umi"), f"{_IMAGE_CODECS[name]}_decode")(data)
                data = np.ascontiguousarray(data)
            elif name == "crc32c":
                check_chunk(data)
                data = data[:-4]
            elif name not in _PLAIN_CODECS:
                raise ValueError(f"its codec {brief(name)} is not one that is run here")
            # blosc trusts its header, and would read past the end of a chunk that was cut off.
            elif name == "blosc" and _BLOSC_SIZE.unpack_from(data)[0] > len(data):
                raise ValueError("it is cut off")
            else:
                data = numcodecs.get_codec(codec).decode(data)
        return np.frombuffer(data, self.dtype).reshape(self.chunks, order=self._order)


def write_group(path: Path, attributes: dict[str, Any] | None = None) -> None:
    path.mkdir(exist_ok=True)
    (path / ".zgroup").write_text(json.dumps({"zarr_format": 2}))
    if attributes:
        (path / ".zattrs").write_text(json.dumps(attributes, indent=2))


class ArrayWriter:
    """An array of version 2, which zarr-python 2 and 3 both read, written row by row."""

    def __init__(self, path: Path, dtype: np.dtype[Any], shape: tuple[int, ...]) -> None:
        path.mkdir()
        self._path, self._rows = path, 0
        self._codec = numcodecs.Blosc("zstd", 3, int(dtype.kind != "U"))
        step = rows_in(BLOCK_BYTES, dtype.itemsize * math.prod(shape))
        self._chunk = np.zeros((min(step, 1 << 16), *shape), dtype)

    def append(self, rows: Array) -> None:
        while len(rows):
            used = self._rows % len(self._chunk)
            count = min(len(rows), len(self._chunk) - used)
            self._chunk[used : used + count] = rows[:count]
            rows, self._rows = rows[count:], self._rows + count
            if used + count == len(self._chunk):
                self._write_chunk()

    def finish(self) -> None:
        chunk = self._chunk
        if used := self._rows % len(chunk):
            chunk[used:] = np.zeros((), chunk.dtype)
            self._write_chunk()
        about = {
            "zarr_format": 2,
            "shape": [self._rows, *chunk.shape[1:]],
            "chunks": chunk.shape,
            "dtype": chunk.dtype.str,
            "order": "C",
            "compressor": self._codec.get_config(),
            "filters": None,
            "fill_value": np.zeros((), chunk.dtype).item(),
        }
        (self._path / ".zarray").write_text(json.dumps(about, indent=2))

    def _write_chunk(self) -> None:
        name = str((self._rows - 1) // len(self._chunk)) + ".0" * (self._chunk.ndim - 1)
        (self._path / name).write_bytes(self._codec.encode(self._chunk))
