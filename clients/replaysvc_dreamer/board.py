"""TensorBoard's event files. torch's own writer would need moviepy for a video."""

import time
from collections.abc import Mapping
from pathlib import Path

from tensorboard.compat.proto import event_pb2, summary_pb2  # type: ignore[import-untyped]
from tensorboard.summary.writer import event_file_writer  # type: ignore[import-untyped]

Event, SessionLog, Summary = event_pb2.Event, event_pb2.SessionLog, summary_pb2.Summary


class Board:
    def __init__(self, folder: Path, next_update: int) -> None:
        self._writer = event_file_writer.EventFileWriter(str(folder), flush_secs=10)
        # Tells TensorBoard to forget what an earlier process logged past its checkpoint.
        self._add(next_update, session_log=SessionLog(status=SessionLog.START))

    def scalars(self, update: int, metrics: Mapping[str, float]) -> None:
        values = [Summary.Value(tag=name, simple_value=value) for name, value in metrics.items()]
        self._add(update, summary=Summary(value=values))

    def video(self, update: int, name: str, gif: bytes) -> None:
        width, height = (int.from_bytes(gif[at : at + 2], "little") for at in (6, 8))
        image = Summary.Image(height=height, width=width, colorspace=3, encoded_image_string=gif)
        self._add(update, summary=Summary(value=[Summary.Value(tag=name, image=image)]))

    def close(self) -> None:
        self._writer.close()

    def _add(self, update: int, **content: object) -> None:
        self._writer.add_event(Event(wall_time=time.time(), step=update, **content))
