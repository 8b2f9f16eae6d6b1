"""What an import or an export tells its user while it runs, and after."""

import sys
import time

from .job import Job

_TERMINAL_SECONDS = 0.2
# In a log, each report is a line of its own.
_LOG_SECONDS = 10.0


class Progress:
    def __init__(self) -> None:
        self._terminal = sys.stderr.isatty()
        self._started = time.monotonic()
        self._next = self._started + (0 if self._terminal else _LOG_SECONDS)
        self._width = 0

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *exception: object) -> None:
        self.clear()

    def due(self) -> bool:
        return time.monotonic() >= self._next

    def show(self, fraction: float, episodes: int, steps: int) -> None:
        now = time.monotonic()
        self._next = now + (_TERMINAL_SECONDS if self._terminal else _LOG_SECONDS)
        line = (
            f"{fraction:.0%}: {episodes:,} episodes, {steps:,} steps, {now - self._started:.0f} s"
        )
        if self._terminal:
            print(line.ljust(self._width), end="\r", file=sys.stderr, flush=True)
            self._width = len(line)
        else:
            print(line, file=sys.stderr)

    def say(self, text: str) -> None:
        self.clear()
        print(f"replaysvc: {_printable(text)}", file=sys.stderr)

    def clear(self) -> None:
        if self._width:
            print(" " * self._width, end="\r", file=sys.stderr, flush=True)
            self._width = 0


def print_notes(job: Job) -> None:
    for note in job.notes:
        print(f"note: {_printable(note)}")


def _printable(text: str) -> str:
    """One line, in which a file's name or contents cannot steer the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in " ".join(text.splitlines()))
