"""Other people's zarr groups, in a folder or a zip file, and the arrays of our zarr export.

zarr-python reads and writes the arrays. By itself it would run any codec that a file names,
`pickle` included, and would read a lost chunk as blank without a word. This module prevents both.
It imports slowly, so only code that has met a zarr group should import it.
"""

import asyncio
import functools
import json
import math
import struct
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numcodecs
import numpy as np
import zarr
from zarr.abc.buffer import Buffer, BufferPrototype
from zarr.abc.store import ByteRequest, Store
from zarr.storage import LocalStore, StorePath, WrapperStore, ZipStore

from replaysvc.formats.columns import (
    BLOCK_BYTES,
    OPAQUE,
    BlockCache,
    Column,
    Table,
    as_text,
    rows_in,
)
from replaysvc.formats.job import need
from replaysvc_core.arrays import Array
from replaysvc_core.checks import brief
from replaysvc_core.errors import InvalidInput
from replaysvc_core.strings import TEXT

# Codecs that only turn bytes into numbers. Version 3 may write `numcodecs.` before a name.
_PLAIN_CODECS = frozenset(
    {"blosc", "bz2", "gzip", "lz4", "lzma", "zlib", "zstd", "bytes", "crc32c", "sharding_indexed"}
    | {"astype", "bitround", "delta", "fixedscaleoffset", "packbits", "quantize", "shuffle"}
    | {"transpose", "vlen-utf8"}
)
_IMAGE_CODECS = {f"imagecodecs_{name}" for name in ("jpeg", "jpeg2k", "jpegxl", "png", "webp")}
_BLOSC_SIZE = struct.Struct("<12xI")
_DESCRIPTIONS = (".zarray", "zarr.json")
_ENDS = "meta/episode_ends"
_TEXTS_PER_CHUNK = 1024


class Group:
    """A zarr group as a `Tree`. In a zip file, the one that has `meta/episode_ends` may be nested.

    `on_absent` is given the key of each chunk that has no file, before it is read as blank.
    """

    def __init__(self, path: Path, on_absent: Callable[[str], None] = lambda key: None) -> None:
        self.on_absent = on_absent
        self._root: Path | zipfile.Path = path
        self._store: Store = LocalStore(path, read_only=True)
        self._prefix = ""
        if path.is_file():
            file = zipfile.ZipFile(path)
            ends = tuple(f"{_ENDS}/{name}" for name in _DESCRIPTIONS)
            found = {n[: n.rindex(_ENDS)] for n in file.namelist() if n.endswith(ends)}
            if len(found) > 1:
                raise InvalidInput(f"it holds {len(found)} zarr groups: unpack it and name one")
            self._prefix = min(found, default="")
            self._root = zipfile.Path(file, self._prefix)
            self._store = asyncio.run(ZipStore.open(path))

    def has(self, array: str) -> bool:
        return bool(self._describe(array))

    def attributes(self, group: str = "") -> dict[str, Any]:
        old, new = (self._json(f"{group}/{name}".lstrip("/")) for name in (".zattrs", "zarr.json"))
        return dict(old or new.get("attributes", {}))

    def children(self, group: str = "") -> list[str]:
        folder = self._root / group if group else self._root
        if not folder.is_dir() or (group and self.has(group)):
            return []
        return sorted(path.name for path in folder.iterdir() if path.is_dir())

    def table(self, group: str = "") -> Table:
        if group and (about := self._describe(group)):
            return {"": self.column(group)} if about["shape"] else {}
        return {
            f"{child}/{name}".rstrip("/"): column
            for child in self.children(group)
            for name, column in self.table(f"{group}/{child}".lstrip("/")).items()
        }

    def value(self, path: str) -> Any:
        return self.attributes().get(path)

    def values(self, group: str = "") -> dict[str, Any]:
        return self.attributes(group)

    def column(self, name: str) -> Column:
        """An array's rows. It is opened when first read, so one that is left out cannot fail."""
        about = self._describe(name)
        if not about or not about["shape"]:
            raise InvalidInput(f"{brief(name)} is not an array of rows")
        rows, *shape = about["shape"]

        @functools.cache
        def opened() -> BlockCache:
            chunks = _Chunks(self._store, self._prefix, self.on_absent)
            array = chunks.open_array(name, about)
            return BlockCache(functools.partial(chunks.read, array), rows, array.chunks[0])

        column = Column(
            _dtype(about), tuple(shape), rows, lambda start, stop: opened()(start, stop)
        )
        return as_text(column) if column.dtype.kind == "U" else column

    def _describe(self, array: str) -> dict[str, Any]:
        about = self._json(f"{array}/.zarray") or self._json(f"{array}/zarr.json")
        return about if "shape" in about else {}

    def _json(self, key: str) -> dict[str, Any]:
        if {"..", ""} & set(key.split("/")):
            raise InvalidInput(f"{brief(key)} is outside the group")
        path = self._root / key
        return dict(json.loads(path.read_bytes())) if path.is_file() else {}


class _Chunks(WrapperStore[Store]):
    """The files of one array as zarr-python asks for them, watched for absent and cut-off ones."""

    def __init__(self, store: Store, prefix: str, on_absent: Callable[[str], None]) -> None:
        super().__init__(store)
        self._prefix, self._on_absent = prefix, on_absent
        self._blosc = False
        self._asked: set[str] = set()
        self._absent: set[str] = set()

    def open_array(self, name: str, about: dict[str, Any]) -> Any:
        """Made from the description that is checked here, so that no other is ever used."""
        if about["zarr_format"] == 2:
            codecs = [
                codec for codec in (*(about.get("filters") or ()), about["compressor"]) if codec
            ]
            names = [codec["id"] for codec in codecs]
            for codec in codecs:
                if (kind := codec["id"]) in _IMAGE_CODECS:
                    need("imagecodecs.numcodecs", "umi").register_codecs([kind], verbose=False)
                    # Decoding needs no settings, and theirs change from release to release.
                    codec.clear()
                    codec["id"] = kind
        else:
            names = list(_codec_names(about["codecs"]))
        for codec in names:
            if codec not in _PLAIN_CODECS | _IMAGE_CODECS:
                raise InvalidInput(f"{name}: its codec {brief(codec)} is not one that is run here")
        self._blosc = names[-1:] == ["blosc"] and "sharding_indexed" not in names
        # Its warnings are about what other readers might make of the file.
        with warnings.catch_warnings(action="ignore"):
            return zarr.Array.from_dict(StorePath(self, name), about)

    def read(self, array: Any, start: int, stop: int) -> Array:
        self._asked.clear()
        try:
            rows: Array = array[start:stop]
        except (RuntimeError, ValueError, struct.error) as error:
            raise InvalidInput(
                f"chunk {' or '.join(sorted(self._asked)[:4])} cannot be read: {error}"
            ) from None
        for key in self._asked & self._absent:
            self._on_absent(key)
        return rows

    async def get(
        self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None
    ) -> Buffer | None:
        data = await super().get(self._prefix + key, prototype, byte_range)
        self._asked.add(key)
        if data is None:
            self._absent.add(key)
        # blosc trusts its header, and would read past the end of a chunk that was cut off.
        elif self._blosc and _BLOSC_SIZE.unpack(data[:16].to_bytes())[0] > len(data):
            raise ValueError("it is cut off")
        return data


def _codec_names(codecs: Iterable[dict[str, Any]]) -> Iterator[str]:
    """Of version 3, where a shard has codecs of its own."""
    for codec in codecs:
        yield codec["name"].removeprefix("numcodecs.")
        inner = codec.get("configuration", {})
        yield from _codec_names([*inner.get("codecs", ()), *inner.get("index_codecs", ())])


def _dtype(about: dict[str, Any]) -> np.dtype[Any]:
    kind = about.get("dtype") or about["data_type"]
    is_text = any(codec["id"] == "vlen-utf8" for codec in about.get("filters") or ())
    if is_text or (kind["name"] if isinstance(kind, dict) else kind) in (
        "string",
        "fixed_length_utf32",
    ):
        return TEXT
    return np.dtype(kind) if isinstance(kind, str) else OPAQUE


def write_group(path: Path, attributes: dict[str, Any] | None = None) -> None:
    zarr.create_group(path, zarr_format=2, attributes=attributes)


class ArrayWriter:
    """An array of at most `rows` rows, written in order, that zarr-python 2 and 3 both read."""

    def __init__(self, path: Path, dtype: np.dtype[Any], shape: tuple[int, ...], rows: int) -> None:
        step = rows_in(BLOCK_BYTES, dtype.itemsize * math.prod(shape))
        self._chunk = np.zeros((min(step, 1 << 16), *shape), dtype)
        if dtype == TEXT:
            self._chunk = np.full(_TEXTS_PER_CHUNK, "", object)
        self._rows = 0
        self._array = zarr.create_array(
            path,
            shape=(rows, *shape),
            chunks=self._chunk.shape,
            dtype=str if dtype == TEXT else dtype,
            compressors=numcodecs.Blosc("zstd", 3, int(dtype.kind != "U")),
            zarr_format=2,
            # So that a chunk which is absent is known to be lost.
            config={"write_empty_chunks": True},
        )

    def append(self, rows: Array) -> None:
        while len(rows):
            used = self._rows % len(self._chunk)
            count = min(len(rows), len(self._chunk) - used)
            self._chunk[used : used + count] = rows[:count]
            rows, self._rows = rows[count:], self._rows + count
            if used + count == len(self._chunk):
                self._array[self._rows - len(self._chunk) : self._rows] = self._chunk

    def finish(self) -> None:
        if used := self._rows % len(self._chunk):
            self._array[self._rows - used : self._rows] = self._chunk[:used]
        self._array.resize((self._rows, *self._chunk.shape[1:]))
