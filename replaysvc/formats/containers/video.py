"""Video files, through PyAV."""

import fractions
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from replaysvc.formats.columns import Column
from replaysvc.formats.job import blame, need
from replaysvc_core.arrays import Array
from replaysvc_core.errors import InvalidInput

# A nearer frame is reached sooner by decoding on than by going back to a key frame.
_SEEK_FRAMES = 64
_H264 = {"g": "2", "bf": "0", "crf": "20", "preset": "veryfast"}


class Video:
    """The frames of one video file.

    Frames are found by their times and never by counting, so a lost one shifts nothing.
    """

    def __init__(self, path: Path, origin: str, fps: float, *, depth: bool, narrow: bool) -> None:
        """Frames are RGB, in 16 bits if the file has more than 8 unless it is to be `narrow`.

        Those of `depth`, and grey ones of more than 8 bits, are the numbers that the file has.
        """
        self.path, self._origin, self._period = path, origin, 1 / fps
        av = need("av", "lerobot")
        with blame(origin):
            # Left to guess, FFmpeg would also take a playlist, and open whatever that names.
            self._file = av.open(str(path), options={"format_whitelist": "mov,matroska,avi"})
            self._stream = self._file.streams.video[0]
            channels = self._stream.format.components
            deep = channels[0].bits > 8
            self._is_plane = deep and (depth or len(channels) == 1)
            wide = self._is_plane or (deep and not narrow)
            self._dtype = np.dtype(np.uint16 if wide else np.uint8)
            self._shape = (self._stream.height, self._stream.width, 1 if self._is_plane else 3)
        self._frames: Iterator[Any] = iter(())
        self._frame: Any = None

    def close(self) -> None:
        self._file.close()

    def column(self, times: Array) -> Column:
        """The frames at these seconds."""
        stream = self._stream
        if stream.duration:
            # Known now, this keeps the start of a long episode from being stored without its end.
            end = float(((stream.start_time or 0) + stream.duration) * stream.time_base)
            if times.max() > end + self._period / 4:
                raise self._lacks(times.max())

        def fetch(start: int, stop: int) -> Array:
            frames = np.empty((stop - start, *self._shape), self._dtype)
            for row, time in enumerate(times[start:stop].tolist()):
                frames[row] = self._pixels(self._find(time))
            return frames

        return Column(self._dtype, self._shape, len(times), fetch)

    def _pixels(self, frame: Any) -> Any:
        if not self._is_plane:
            return frame.to_ndarray(format="rgb24" if self._dtype == np.uint8 else "rgb48le")
        # Any conversion would scale the numbers.
        plane = np.frombuffer(frame.planes[0], ">u2" if frame.format.is_big_endian else "<u2")
        return plane.reshape(frame.height, -1, 1)[:, : frame.width]

    def _find(self, time: float) -> Any:
        slack = self._period / 2
        # Forgotten meanwhile, so that after an error the next call seeks.
        frame, self._frame = self._frame, None
        try:
            if frame is None or not -slack < time - frame.time < _SEEK_FRAMES * self._period:
                frame = self._seek(time)
            while frame is not None and frame.time <= time - slack:
                frame = next(self._frames, None)
        except need("av", "lerobot").FFmpegError as error:
            raise InvalidInput(f"{self._origin} cannot be decoded: {error}") from None
        if frame is None or frame.time >= time + slack or frame.is_corrupt:
            raise self._lacks(time)
        self._frame = frame
        return frame

    def _seek(self, time: float) -> Any:
        """A frame that is not after `time`, if there is one."""
        # Where frames are stored out of order, the key frame found may be shown a little later.
        for target in (time, time - _SEEK_FRAMES * self._period, 0):
            self._file.seek(round(max(0, target) / self._stream.time_base), stream=self._stream)
            self._frames = self._file.decode(self._stream)
            frame = next(self._frames, None)
            if frame is not None and frame.time < time + self._period / 2:
                return frame
        return None

    def _lacks(self, time: float) -> InvalidInput:
        return InvalidInput(f"{self._origin} has no frame at {time:.3f} s")


class VideoWriter:
    """An H.264 file of RGB frames, with key frames so near that any frame is quick to read."""

    def __init__(self, path: Path, fps: float, height: int, width: int) -> None:
        self.path, self.frames, self._av = path, 0, need("av", "lerobot")
        self.pixel_format = "yuv444p" if height % 2 or width % 2 else "yuv420p"
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = self._av.open(str(path), "w", options={"movflags": "faststart"})
        rate = fractions.Fraction(fps).limit_denominator(1001)
        self._stream = self._file.add_stream("libx264", rate, _H264)
        self._stream.height, self._stream.width = height, width
        self._stream.pix_fmt = self.pixel_format

    def append(self, pictures: Array) -> None:
        for picture in pictures:
            frame = self._av.VideoFrame.from_ndarray(np.ascontiguousarray(picture), format="rgb24")
            frame.pts, self.frames = self.frames, self.frames + 1
            self._file.mux(self._stream.encode(frame))

    def close(self) -> None:
        self._file.mux(self._stream.encode())
        self._file.close()
