"""Video files, through PyAV: their frames as pixels, and their packets as clips."""

import dataclasses
import fractions
import io
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from replaysvc.formats.columns import Column
from replaysvc.formats.job import blame, need
from replaysvc_core import clips
from replaysvc_core.arrays import Array
from replaysvc_core.errors import InvalidInput
from replaysvc_core.fields.video import VIDEO, Shown
from replaysvc_core.ranges import groups
from replaysvc_core.strings import objects

# A nearer frame is reached sooner by decoding on than by going back to a key frame.
_SEEK_FRAMES = 64
_PACKET = np.dtype([("pts", "i8"), ("key", "?"), ("hidden", "?"), ("at", "i8"), ("size", "i8")])
# The header of an IVF file, and what it calls each codec but HEVC, which needs no container.
_IVF = struct.Struct("<4sHH4sHHIII4x")
_TAGS = {"h264": b"H264", "av1": b"AV01", "vp9": b"VP90", "mpeg4": b"FMP4"}


class Video:
    """The frames of one video file, which are numbered in the order of their `times`."""

    def __init__(self, path: Path, origin: str, *, depth: bool, narrow: bool) -> None:
        """Frames are RGB, in 16 bits if the file has more than 8 unless it is to be `narrow`.

        Those of `depth`, and grey ones of more than 8 bits, are the numbers that the file has.
        """
        self.path, self.origin = path, origin
        av = need("av", "lerobot")
        with blame(origin):
            # Left to guess, FFmpeg would also take a playlist, and open whatever that names.
            self._file = av.open(str(path), options={"format_whitelist": "mov,matroska,avi"})
            self._stream = stream = self._file.streams.video[0]
            channels = stream.format.components
            deep = channels[0].bits > 8
            self._is_plane = deep and (depth or len(channels) == 1)
            wide = self._is_plane or (deep and not narrow)
            self._dtype = np.dtype(np.uint16 if wide else np.uint8)
            self._shape = (stream.height, stream.width, 1 if self._is_plane else 3)
            # In the order of decoding.
            self._packets = np.fromiter(self._listed(), _PACKET)
        (shown,) = (~self._packets["hidden"]).nonzero()
        # Each frame's packet, and when it is shown, in seconds.
        self._packet_of = shown[self._packets["pts"][shown].argsort(kind="stable")]
        self.times: Array = self._packets["pts"][self._packet_of] * float(stream.time_base)
        context, self._format = stream.codec_context, None
        # Only in MP4 does a packet lie in the file as it is.
        if context.codec.canonical_name in clips.DECODERS and "mov" in self._file.format.name:
            colours = 3, int(context.colorspace), int(context.color_range), context.extradata or b""
            name = context.codec.canonical_name
            self._format = clips.Format(name, stream.height, stream.width, *colours)
        self._frames: Iterator[Any] = iter(())
        self._frame: Any = None
        self._reformatter = av.video.reformatter.VideoReformatter()

    def close(self) -> None:
        self._file.close()

    def _listed(self) -> Iterator[tuple[int, bool, bool, int, int]]:
        for packet in self._file.demux(self._stream):
            if packet.size and not packet.is_corrupt:
                time = packet.dts if packet.pts is None else packet.pts
                yield time, packet.is_keyframe, packet.is_discard, packet.pos or 0, packet.size

    def column(self, frames: Array) -> Column:
        """These frames, which must be in order."""
        packets = self._packet_of[frames]

        def fetch(start: int, stop: int) -> Array:
            pictures = np.empty((stop - start, *self._shape), self._dtype)
            for row, pts in enumerate(self._packets["pts"][packets[start:stop]].tolist()):
                pictures[row] = self._pixels(self._find(pts))
            return pictures

        column = Column(self._dtype, self._shape, len(frames), fetch)
        if self._dtype != np.uint8:
            return column
        return dataclasses.replace(column, files=self._in_clips(packets), codec=VIDEO)

    def _in_clips(self, packets: Array) -> Column | None:
        """Each of these frames in a clip, if they can be cut out of the file as they are."""
        pts, (keys,) = self._packets["pts"], self._packets["key"].nonzero()
        which = keys.searchsorted(packets, "right") - 1
        if not self._format or which.min() < 0:
            return None
        # A frame that is shown before its key frame needs those of the key frame before that.
        which -= pts[packets] < pts[keys[which]]
        if which.min() < 0 or (packets - keys[which]).max() >= clips.MAX_PACKETS:
            return None
        stops = {int(which[rows[0]]): int(packets[rows].max()) + 1 for rows in groups(which)}

        def fetch(start: int, stop: int) -> Array:
            rows = []
            with self.path.open("rb") as file:
                for some in groups(which[start:stop]):
                    number = int(which[start + some[0]])
                    clip, places = self._clip(file, self._packets[keys[number] : stops[number]])
                    picked = places[packets[start + some] - keys[number]].tolist()
                    rows += [Shown(clip, place) for place in picked]
            return objects(rows)

        size = int(self._packets["size"][packets].mean()) + len(self._format.extradata)
        return Column(np.dtype(object), (), len(packets), fetch, object_bytes=size)

    def _clip(self, file: io.BufferedReader, listed: Array) -> tuple[bytes, Array]:
        """The clip of these packets, and their places in it."""
        places, packets = listed["pts"].argsort(kind="stable").argsort(), []
        for place, at, size in zip(places, listed["at"], listed["size"], strict=True):
            file.seek(at)
            # A download that stopped may leave zeros.
            if len(data := file.read(size)) != size or not any(data[:16]):
                raise InvalidInput(f"{self.origin} is cut off or damaged at byte {at}")
            packets.append(clips.Packet(int(place), data))
        assert self._format
        return clips.join(self._format, packets), places

    def _pixels(self, frame: Any) -> Any:
        if not self._is_plane:
            colours = "rgb24" if self._dtype == np.uint8 else "rgb48le"
            return self._reformatter.reformat(frame, format=colours).to_ndarray()
        # Any conversion would scale the numbers.
        plane = np.frombuffer(frame.planes[0], ">u2" if frame.format.is_big_endian else "<u2")
        return plane.reshape(frame.height, -1, 1)[:, : frame.width]

    def _find(self, pts: int) -> Any:
        # Forgotten meanwhile, so that after an error the next call seeks.
        frame, self._frame = self._frame, None
        near = _SEEK_FRAMES * int(np.ptp(self._packets["pts"][[0, -1]])) // len(self._packets)
        try:
            if frame is None or not 0 <= pts - frame.pts <= near:
                frame = self._seek(pts, near)
            while frame is not None and frame.pts < pts:
                frame = next(self._frames, None)
        except need("av", "lerobot").FFmpegError as error:
            raise InvalidInput(f"{self.origin} cannot be decoded: {error}") from None
        if frame is None or frame.pts != pts or frame.is_corrupt:
            seconds = float(pts * self._stream.time_base)
            raise InvalidInput(f"{self.origin} has no sound frame at {seconds:.3f} s")
        self._frame = frame
        return frame

    def _seek(self, pts: int, near: int) -> Any:
        """A frame that is not after `pts`, if there is one."""
        # Where frames are stored out of order, the key frame found may be shown a little later.
        for target in (pts, pts - near, 0):
            self._file.seek(max(0, target), stream=self._stream)
            self._frames = self._file.decode(self._stream)
            frame = next(self._frames, None)
            if frame is not None and frame.pts <= pts:
                return frame
        return None


@dataclasses.dataclass
class Take:
    """Packets that play some frames in order, and perhaps others before and after those."""

    format: clips.Format
    # Their places count on from one clip to the next.
    packets: list[clips.Packet]
    keys: set[int]
    # The place of the first of those frames.
    first: int

    @classmethod
    def of(cls, rows: Sequence[Shown]) -> "Take | None":
        """None unless each row's frame follows that of the row before."""
        take, places = cls(clips.format_of(rows[0].clip), [], set(), 0), []
        starts = [0, *(n for n in range(1, len(rows)) if rows[n].clip is not rows[n - 1].clip)]
        for start, stop in zip(starts, [*starts[1:], len(rows)], strict=True):
            (format, packets), wanted = clips.split(rows[start].clip), rows[start:stop]
            needed = {row.place for row in wanted}
            while packets and packets[-1].place not in needed:
                packets.pop()
            if format != take.format or not packets:
                return None
            ordered = sorted(packet.place for packet in packets)
            ranks = {place: rank for rank, place in enumerate(ordered, len(take.packets))}
            take.keys.add(len(take.packets))
            take.packets += [packet._replace(place=ranks[packet.place]) for packet in packets]
            places += [ranks[row.place] for row in wanted]
        take.first = places[0]
        return take if places == list(range(take.first, take.first + len(rows))) else None

    @property
    def delay(self) -> int:
        """By how many frames decoding must be ahead of showing."""
        return max(number - packet.place for number, packet in enumerate(self.packets))


class VideoWriter:
    """An MP4 file of packets, which are not decoded."""

    def __init__(self, path: Path, fps: float, like: Take) -> None:
        self.path, self.frames, self._av = path, 0, need("av", "lerobot")
        self.format, self._delay = like.format, like.delay
        self._period = 1 / fractions.Fraction(fps).limit_denominator(1001)
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = self._av.open(str(path), "w", options={"movflags": "faststart"})
        # PyAV adds a stream without an encoder only as a copy of another, so here is an empty one.
        format, kind, data = self.format, "hevc", b""
        if format.codec in _TAGS:
            kind, data = "ivf", _IVF.pack(b"DKIF", 0, 32, _TAGS[format.codec], 1, 1, 1, 1, 0)
        with self._av.open(io.BytesIO(data), format=kind) as empty:
            self._stream = self._file.add_stream_from_template(empty.streams[0], opaque=True)
        context, self._stream.time_base = self._stream.codec_context, self._period
        context.height, context.width = format.height, format.width
        context.extradata = format.extradata or None
        context.colorspace, context.color_range = format.colour_space, format.colour_range

    def takes(self, take: Take) -> bool:
        return take.format == self.format and take.delay <= self._delay

    def append(self, take: Take) -> None:
        for number, (place, data) in enumerate(take.packets):
            packet = self._av.Packet(bytes(data))
            packet.stream, packet.time_base, packet.duration = self._stream, self._period, 1
            packet.pts, packet.dts = self.frames + place, self.frames + number - self._delay
            packet.is_keyframe = number in take.keys
            self._file.mux(packet)
        self.frames += len(take.packets)

    def close(self) -> None:
        self._file.close()

    def pixel_format(self) -> str:
        """Once it is closed."""
        with self._av.open(str(self.path)) as file:
            return str(file.streams.video[0].format.name)
