"""Numbers, tables and JSON for the terminal."""

import argparse
import dataclasses
import json
import math
from collections.abc import Sequence
from typing import Any

import numpy as np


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
    print(json.dumps(_plain(value), indent=2))


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.4g}"
    text = f"{value:,}" if type(value) is int else str(value)
    # Users' text must not be able to steer the terminal.
    return text if text.isprintable() else ascii(text)


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {
            field.name: _plain(getattr(value, field.name)) for field in dataclasses.fields(value)
        }
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    return value.name if isinstance(value, np.dtype) else value
