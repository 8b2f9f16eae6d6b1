"""Video files, through PyAV."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from replaysvc.formats.columns import Column
from replaysvc.formats.job import blame, need
from replaysvc_client._core.arrays import Array
from replaysvc_client.errors import InvalidInput

# A nearer frame is reached sooner by decoding on than by going back to a key frame.
_SEEK_FRAMES = 64


class Video:
    """The frames of one video file.

    Frames are found by their times and never by counting, so a lost one shifts nothing.
    """

    def __init__(self, path: Path, origin: str, fps: float) -> None:
        self.path, self._origin, self._period = path, origin, 1 / fps
        av = need("av", "lerobot")
        with blame(origin):
            # Left to guess, FFmpeg would also take a playlist, and open whatever that names.
            self._file = av.open(str(path), options={"format_whitelist": "mov,matroska,avi"})
            self._stream = self._file.streams.video[0]
            self._shape = (self._stream.height, self._stream.width, 3)
        self._frames: Iterator[Any] = iter(())
        self._frame: Any = None

    def close(self) -> None:
        self._file.close()

    def column(self, times: Array) -> Column:
        """The RGB frames at these seconds."""
        stream = self._stream
        if stream.duration:
            # Known now, this keeps the start of a long episode from being stored without its end.
            end = float(((stream.start_time or 0) + stream.duration) * stream.time_base)
            if times.max() > end + self._period / 4:
                raise self._lacks(times.max())

        def fetch(start: int, stop: int) -> Array:
            frames = np.empty((stop - start, *self._shape), np.uint8)
            for row, time in enumerate(times[start:stop].tolist()):
                frames[row] = self._find(time).to_ndarray(format="rgb24")
            return frames

        return Column(np.dtype(np.uint8), self._shape, len(times), fetch)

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
