"""Clips: a few packets of video that decode by themselves, through PyAV, without the GIL.

A clip is a `Format` and then its packets in the order of decoding, each after its size and its
place in the order of showing. So a clip that has grown begins with the bytes that it had.
"""

from __future__ import annotations

import fractions
import functools
import importlib
import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from replaysvc_core.arrays import Array
from replaysvc_core.errors import ReplayError
from replaysvc_core.messages import Buffer

# The codecs that a clip may have, by their places here, and FFmpeg's decoder for each.
DECODERS = {"h264": "h264", "hevc": "hevc", "av1": "libdav1d", "vp9": "vp9", "mpeg4": "mpeg4"}
# Longer clips are smaller, and take longer to reach a frame in.
CLIP_FRAMES = 8
# Of an imported video. x264 and x265 put up to 250 frames between key frames.
MAX_PACKETS = 320
_FORMAT, _PACKET = struct.Struct("<BBBBHHH"), struct.Struct("<IH")
_UNSPECIFIED, _NO_COLOURS = 2, 255
_KEY_SLICE = b"\0\0\1\x65"
_MOST_IDLE = 16


@functools.cache
def library() -> Any:
    try:
        return importlib.import_module("av")
    except ImportError:
        raise ReplayError("video fields need a package that is missing: pip install av") from None


class Format(NamedTuple):
    """What a decoder must know before the first packet."""

    codec: str
    height: int
    width: int
    # 3 for RGB, or 1 for grey.
    channels: int = 3
    # As FFmpeg numbers them.
    colour_space: int = _UNSPECIFIED
    colour_range: int = 0
    extradata: bytes = b""

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.height, self.width, self.channels

    def to_bytes(self) -> bytes:
        colours = self.channels, self.colour_space, self.colour_range
        sizes = self.height, self.width, len(self.extradata)
        return _FORMAT.pack(list(DECODERS).index(self.codec), *colours, *sizes) + self.extradata


class Packet(NamedTuple):
    """One frame, encoded."""

    place: int
    data: Buffer


def join(format: Format, packets: Iterable[Packet]) -> bytes:
    parts = ((_PACKET.pack(len(data), place), data) for place, data in packets)
    return b"".join([format.to_bytes(), *(part for pair in parts for part in pair)])


def black(shape: Sequence[int]) -> bytes:
    """A clip without packets, all of whose frames are zeros. No other begins as it does."""
    height, width, channels = (*shape, 1)[:3]
    return join(Format("h264", height, width, channels, _NO_COLOURS), [])


def format_of(clip: Buffer) -> Format:
    """Raises ValueError."""
    try:
        codec, channels, space, span, height, width, size = _FORMAT.unpack_from(clip)
        extradata = bytes(clip[_FORMAT.size : _FORMAT.size + size])
        return Format(list(DECODERS)[codec], height, width, channels, space, span, extradata)
    except (struct.error, IndexError):
        raise ValueError("it is not a clip") from None


def split(clip: Buffer) -> tuple[Format, list[Packet]]:
    """Raises ValueError."""
    format, view = format_of(clip), memoryview(clip)
    packets: list[Packet] = []
    at = _FORMAT.size + len(format.extradata)
    while at + _PACKET.size < len(view) and len(packets) < MAX_PACKETS:
        size, place = _PACKET.unpack_from(view, at)
        at += _PACKET.size + size
        packets.append(Packet(place, view[at - size : at]))
    if at != len(view) or not all(packet.data for packet in packets):
        raise ValueError("its clip is cut off")
    return format, packets


class Encoder:
    """Makes one H.264 clip, which can be decoded after each frame."""

    def __init__(self, shape: Sequence[int], quality: int) -> None:
        av, (height, width, channels) = library(), (*shape, 1)[:3]
        self._context = context = av.CodecContext.create("libx264", "w")
        context.height, context.width, context.thread_count = height, width, 1
        context.pix_fmt = "yuv444p" if height % 2 or width % 2 else "yuv420p"
        context.time_base = fractions.Fraction(1, 30)
        context.flags |= av.codec.context.Flags.global_header
        # One thread and no look-ahead: the same frames always give the same packets, at once.
        context.options = {
            "preset": "veryfast",
            "tune": "fastdecode,zerolatency",
            # 21 at the default quality.
            "crf": f"{51 - quality / 3:.2f}",
            "x264-params": "scenecut=0:ref=1:cabac=1",
        }
        context.open()
        self._format = Format("h264", height, width, channels, extradata=context.extradata)
        self._reformatter = av.video.reformatter.VideoReformatter()
        self._packets: list[Packet] = []

    def __len__(self) -> int:
        return len(self._packets)

    def add(self, pictures: Array) -> bytes:
        """The clip with these frames too."""
        av, grey = library(), self._format.channels == 1
        for picture in pictures:
            pixels = np.ascontiguousarray(picture.reshape(picture.shape[:2]) if grey else picture)
            frame = av.VideoFrame.from_numpy_buffer(pixels, "gray" if grey else "rgb24")
            frame = self._reformatter.reformat(
                frame, format=self._context.pix_fmt, dst_color_range="MPEG", threads=1
            )
            frame.pts = len(self)
            (data,) = map(bytes, self._context.encode(frame))
            # x264 puts 600 bytes of its settings before the first frame.
            self._packets.append(Packet(len(self), data[0 if self else data.index(_KEY_SLICE) :]))
        return join(self._format, self._packets)


# Opening a decoder costs as much as several frames, so those not in use wait here.
_idle: dict[Format, list[tuple[Any, Any]]] = {}


def frames(clip: Buffer, places: Iterable[int]) -> Iterator[tuple[int, Array]]:
    """The frames that have these places, in order, each with its place. Raises ValueError.

    No more is decoded than they need.
    """
    av, (format, packets), wanted = library(), split(clip), set(places)
    if not packets:
        yield from ((place, np.zeros(format.shape, np.uint8)) for place in sorted(wanted))
        return
    while packets and packets[-1].place not in wanted:
        packets.pop()
    try:
        try:
            decoder, reformatter = _idle[format].pop()
        except (KeyError, IndexError):
            decoder, reformatter = _decoder(format), av.video.reformatter.VideoReformatter()
        for packet in (*map(_to_av, packets), None):
            for frame in decoder.decode(packet):
                if frame.pts not in wanted or frame.is_corrupt:
                    continue
                if (frame.height, frame.width) != format.shape[:2]:
                    raise ValueError("a frame has the wrong size")
                wanted.remove(place := frame.pts)
                colours = "gray" if format.channels == 1 else "rgb24"
                pixels = reformatter.reformat(frame, format=colours, threads=1).to_ndarray()
                yield place, pixels.reshape(format.shape)
        decoder.flush_buffers()
    except av.FFmpegError as error:
        raise ValueError(error.strerror) from None
    if wanted:
        raise ValueError(f"frame {min(wanted)} of its clip is missing or damaged")
    if format not in _idle and len(_idle) >= _MOST_IDLE:
        _idle.clear()
    _idle.setdefault(format, []).append((decoder, reformatter))


def _decoder(format: Format) -> Any:
    decoder = library().CodecContext.create(DECODERS[format.codec], "r")
    decoder.height, decoder.width, decoder.thread_count = format.height, format.width, 1
    decoder.colorspace, decoder.color_range = format.colour_space, format.colour_range
    if format.extradata:
        decoder.extradata = format.extradata
    # Otherwise damage is painted over, and a packet may ask for a frame of any size.
    padded = (format.height + 512) * (format.width + 512)
    decoder.options = {"err_detect": "explode", "max_pixels": str(padded)}
    return decoder


def _to_av(packet: Packet) -> Any:
    # Decoders read past a packet's end, so it needs FFmpeg's own padded memory.
    result = library().Packet(len(packet.data))
    result.update(packet.data)
    result.pts = packet.place
    return result
