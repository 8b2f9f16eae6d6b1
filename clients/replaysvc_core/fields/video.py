"""Video fields: frames that are encoded once, in short clips, and only copied from then on.

The packed value of a clip's first row is a *file*: the number of rows that the clip serves, the
place of each one's frame, and the clip. Each of the other rows has only `FOLLOWS`. So there is a
chunk for each row, as for JPEG, and any stretch of rows can be cut out without decoding.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from replaysvc_core import clips
from replaysvc_core.arrays import Array
from replaysvc_core.checks import brief
from replaysvc_core.codecs import CODECS, FOLLOWS, BadChunk, Files
from replaysvc_core.errors import SchemaError
from replaysvc_core.fields.field import Field, Pack, register
from replaysvc_core.fields.jpeg import Pictures
from replaysvc_core.messages import Buffer, Json
from replaysvc_core.strings import objects

VIDEO = "video"
_LIKELY_RATIO = 40
_MAX_ROWS = 2 * clips.MAX_PACKETS
_MAX_SIDE = 8192
# The mean difference, in grey levels, that cutting the same frames into other clips stays under.
_ENCODING_NOISE = 6


class Shown(NamedTuple):
    """One row's frame."""

    clip: bytes
    place: int


def to_rows(packed: Array) -> list[Shown]:
    """Raises ValueError unless each file is followed by just the rows that it serves."""
    rows: list[Shown] = []
    for at, file in enumerate(packed.tolist()):
        if (file == FOLLOWS) != (at < len(rows)):
            raise ValueError("its rows are not those of whole clips")
        if file != FOLLOWS:
            places, view = _opened(file)
            clip = bytes(view)
            rows += [Shown(clip, place) for place in places]
    if len(rows) != len(packed):
        raise ValueError("its rows are not those of whole clips")
    return rows


def to_packed(rows: Iterable[Shown]) -> Array:
    """Rows of one clip share a file, also if the clip had not grown to its end for the first."""
    groups: list[tuple[bytes, list[int]]] = []
    for clip, place in rows:
        last, places = groups[-1] if groups else (b"", [])
        # A frame is repeated for a last step, and for absent rows.
        goes_on = places and (place > places[-1] or len(places) < clips.CLIP_FRAMES + place)
        if goes_on and place >= places[-1] and len(places) < _MAX_ROWS and _alike(clip, last):
            places.append(place)
            groups[-1] = max(clip, last, key=len), places
        else:
            groups.append((clip, [place]))
    files = []
    for clip, places in groups:
        files.append(struct.pack(f"<H{len(places)}H", len(places), *places) + clip)
        files += [FOLLOWS] * (len(places) - 1)
    return objects(files)


def pixels_of(rows: Iterable[Shown]) -> Iterator[Array]:
    """Each row's picture. Raises ValueError."""
    for file in to_packed(rows):
        if file != FOLLOWS:
            places, clip = _opened(file)
            for place, pixels in clips.frames(clip, places):
                yield from [pixels] * places.count(place)


def _alike(one: bytes, other: bytes) -> bool:
    return one is other or one.startswith(other) or other.startswith(one)


def _opened(file: Buffer) -> tuple[tuple[int, ...], memoryview]:
    """The places of its rows' frames, and its clip."""
    count = int.from_bytes(file[:2], "little")
    if not 0 < count <= _MAX_ROWS or len(file) < 2 + 2 * count:
        raise ValueError("it is not a clip")
    return struct.unpack_from(f"<{count}H", file, 2), memoryview(file)[2 + 2 * count :]


class Video(Pictures):
    """Fields whose codec is "video". A writer gives pixels, and a copy or an import clips."""

    noun = "video"
    codec = VIDEO

    def packed_bytes(self, field: Field) -> int:
        return field.row_bytes // _LIKELY_RATIO + 1

    def declare(self, name: str, field: Field) -> Field:
        if max(field.shape, default=0) > _MAX_SIDE:
            raise SchemaError(f"field {brief(name)}: video has at most {_MAX_SIDE} pixels a side")
        return super().declare(name, field)

    def shapes(self, packed: Array) -> Iterable[tuple[int, ...]]:
        shapes = set()
        for file in packed.tolist():
            if file != FOLLOWS:
                places, clip = _opened(file)
                format, packets = clips.split(clip)
                if packets and not {packet.place for packet in packets}.issuperset(places):
                    raise ValueError("a row's frame is not in its clip")
                shapes.add(format.shape)
        to_rows(packed)
        return shapes

    def verify(
        self, name: str, field: Field, packed: Array, reserve: Callable[[int], None]
    ) -> None:
        """One frame of each format is decoded: all of them would take longer than the rest."""
        with self.refusing(name):
            examples = {clips.format_of(row.clip): row for row in reversed(to_rows(packed))}
            for format, row in examples.items():
                reserve(math.prod(format.shape))
                list(pixels_of([row]))

    def packer(self, field: Field) -> Pack:
        encoder: clips.Encoder | None = None

        def pack(pictures: Array) -> Array:
            nonlocal encoder
            rows: list[Shown] = []
            while len(rows) < len(pictures):
                encoder = encoder or clips.Encoder(field.shape, self.quality_of(field))
                first = len(encoder)
                clip = encoder.add(pictures[len(rows) :][: clips.CLIP_FRAMES - first])
                rows += [Shown(clip, place) for place in range(first, len(encoder))]
                encoder = encoder if len(encoder) < clips.CLIP_FRAMES else None
            return to_packed(rows)

        return pack

    def packed_zeros(self, field: Field) -> Array:
        return to_packed([Shown(clips.black(field.shape or (1, 1)), 0)])

    def take(self, packed: Array, rows: Array) -> Array:
        return to_packed(map(to_rows(packed).__getitem__, rows.tolist()))

    def same(self, one: Array, other: Array) -> bool:
        """Frames that two attempts cut into other clips can only be as alike as the codec is."""
        pairs = list(zip(to_rows(one), to_rows(other), strict=True))
        recut = [(a, b) for a, b in pairs if a.place != b.place]
        if not all(_alike(a.clip, b.clip) for a, b in pairs if a.place == b.place):
            return False
        decoded = (pixels_of([pair[side] for pair in recut]) for side in (0, 1))
        try:
            errors = (np.abs(a - b.astype(np.int16)).mean() for a, b in zip(*decoded, strict=True))
            return all(error < _ENCODING_NOISE for error in errors)
        except ValueError:
            return False

    def from_files(self, files: Mapping[int, bytes], copies: Array) -> Array:
        rows: list[Shown] = []
        for key, first, count in copies.tolist():
            places, view = _opened(files[key])
            clip = bytes(view)
            # The file for absent rows has one place for any number of them.
            picked = places * count if len(places) == 1 else places[first : first + count]
            rows += [Shown(clip, place) for place in picked]
        return to_packed(rows)


class VideoChunks(Files):
    """Each chunk is one row's packed value."""

    has_clips = True

    def decompress(self, data: memoryview, out: Buffer) -> None:
        self.decompress_rows(data, [(0, out)])

    def decompress_rows(self, data: memoryview, parts: Sequence[tuple[int, Buffer]]) -> None:
        try:
            places, clip = _opened(data)
            shape = clips.format_of(clip).shape
            targets: dict[int, list[Array]] = {}
            for start, out in parts:
                rows = np.frombuffer(out, np.uint8).reshape(-1, *shape)
                first = start // math.prod(shape)
                for place, row in zip(places[first : first + len(rows)], rows, strict=True):
                    targets.setdefault(place, []).append(row)
            for place, pixels in clips.frames(clip, targets):
                for row in targets[place]:
                    row[...] = pixels
        except ValueError as error:
            raise BadChunk(f"a clip cannot be decoded: {error}") from None

    def decoded_size(self, chunk: Buffer) -> int:
        places, clip = _opened(chunk)
        return len(places) * math.prod(clips.format_of(clip).shape)

    def zarr_metadata(self, dtype: np.dtype[Any]) -> Json:
        return {"name": "replaysvc_video", "configuration": {}}


CODECS[VIDEO] = VideoChunks()
register(Video())
