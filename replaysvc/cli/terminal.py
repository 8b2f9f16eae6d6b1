"""Text for the terminal: numbers, tables, JSON, a plot of scores, and progress."""

import argparse
import json
import math
import sys
import time
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from replaysvc_core.checks import printable
from replaysvc_core.wire import to_json

_WIDTH, _HEIGHT = 60, 6
# A cell from empty to full in eighths, then the axis.
_BLOCKS, _PLAIN = " ▁▂▃▄▅▆▇█│", " ..::::##|"
_TERMINAL_SECONDS = 0.2
# In a log, each report is a line of its own.
_LOG_SECONDS = 10.0


def count(text: str) -> int:
    """An argparse type for whole numbers, which takes `1e6` and `1_000_000` too."""
    try:
        number = int(text) if text.isdigit() else float(text)
        if number >= 0 and number == int(number):
            return int(number)
    except (ValueError, OverflowError):
        pass
    raise argparse.ArgumentTypeError(f"expected a whole number, got {text!r}")


def size(nbytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if nbytes < 999.5:
            return f"{nbytes:.3g} {unit}"
        nbytes /= 1000
    return f"{nbytes:.3g} TB"


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    cells = [header, *([_cell(value) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for line in cells:
        print("  ".join(map(str.ljust, line, widths)).rstrip())


def print_json(value: Any) -> None:
    print(json.dumps(to_json(value), indent=2))


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.4g}"
    text = f"{value:,}" if type(value) is int else str(value)
    # Users' text must not be able to steer the terminal.
    return text if text.isprintable() else ascii(text)


def score_plot(scores: Sequence[float], encoding: str | None) -> list[str]:
    """Oldest on the left. Empty with fewer than two finite scores."""
    finite = np.array(scores, np.float64)[np.isfinite(scores)]
    if len(finite) < 2:
        return []
    groups = np.array_split(finite, min(len(finite), _WIDTH))
    means = np.array([(group / len(group)).sum() for group in groups])
    low, high = means.min(), means.max()
    is_flat = math.isclose(low, high)
    # Halved, because the difference of two huge scores may not be finite.
    shares = np.zeros(len(means)) if is_flat else (means / 2 - low / 2) / (high / 2 - low / 2)
    height = 1 if is_flat else _HEIGHT
    # The lowest keeps one eighth, so that no episode leaves a gap.
    eighths = np.repeat(1 + np.rint(shares * (8 * height - 1)).astype(int), _WIDTH // len(means))
    glyphs = _BLOCKS if (encoding or "utf").lower().startswith("utf") else _PLAIN
    labels = {height - 1: f"{high:.4g}", 0: f"{low:.4g}"}
    margin = max(map(len, labels.values()))
    title = f"score of {len(finite):,} ended episodes, oldest first"
    if len(finite) > _WIDTH:
        title += f" (means of about {len(finite) / _WIDTH:,.0f})"
    if len(finite) < len(scores):
        title += f", without {len(scores) - len(finite):,} not finite"
    lines = [title]
    for level in reversed(range(height)):
        bars = "".join(glyphs[cell] for cell in np.clip(eighths - 8 * level, 0, 8))
        lines.append(f"{labels.get(level, ''):>{margin}} {glyphs[-1]}{bars}".rstrip())
    return lines


class Progress:
    """A status line on stderr that is rewritten as work goes on."""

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
        print(f"replaysvc: {printable(text)}", file=sys.stderr)

    def clear(self) -> None:
        if self._width:
            print(" " * self._width, end="\r", file=sys.stderr, flush=True)
            self._width = 0


def print_notes(notes: Iterable[str]) -> None:
    for note in notes:
        print(f"note: {printable(note)}")


def comma_list(text: str) -> list[str]:
    """An argparse type for `A,B`."""
    return [name.strip() for name in text.split(",") if name.strip()]


def renaming(text: str) -> tuple[str, str]:
    """An argparse type for `OLD=NEW`."""
    old, _, new = text.rpartition("=")
    if not old or not new:
        raise argparse.ArgumentTypeError(f"expected OLD=NEW, got {text!r}")
    return old, new
