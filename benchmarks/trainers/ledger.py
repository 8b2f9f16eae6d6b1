"""A record of all that a trainer has added and written back, against which windows are checked.

It is a file of JSON lines that hold digests, so it outlasts a kill and owes nothing to replaysvc.
"""

import collections
import hashlib
import json
import os
import threading
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

_ZEROS = "0"


def _digest(value: Any) -> str:
    array = np.asarray(value)
    if not array.any():
        return _ZEROS
    return hashlib.md5(f"{array.dtype}{array.shape}".encode() + array.tobytes()).hexdigest()[:16]


class Ledger:
    """A tape is the rows that one environment added in one process, or those of one episode."""

    def __init__(self, anchor: str) -> None:
        """`anchor` is a field whose values differ enough to find a window by."""
        self._anchor, self._lock = anchor, threading.Lock()
        self._tapes: dict[str, list[dict[str, str]]] = collections.defaultdict(list)
        self._places: dict[str, list[tuple[str, int]]] = collections.defaultdict(list)
        self._written: set[tuple[str, int, str]] = set()
        path = Path(os.environ["LEDGER"])
        for line in path.read_text().splitlines():
            self._take(json.loads(line))
        self._file = path.open("ab", buffering=0)

    def add(self, tape: object, row: Mapping[str, Any]) -> None:
        digests = {name: _digest(value) for name, value in row.items()}
        self._note({"tape": f"{os.getpid()}/{tape}", "row": digests})

    def write_back(self, name: str, steps: Any, values: Any) -> None:
        """Note the values for `[B, T]` step ids."""
        flat = np.asarray(values).reshape(-1, *values.shape[2:])
        pairs = zip(np.ravel(steps).tolist(), map(_digest, flat), strict=True)
        self._note({"written": [[name, step, digest] for step, digest in pairs]})

    def check(
        self,
        window: Mapping[str, Iterable[Any]],
        offsets: Mapping[str, int] | None = None,
        steps: Mapping[int, int] | None = None,
    ) -> None:
        """End the process unless the window is consecutive rows of one tape.

        Args:
            window: Each field's values.
            offsets: Where a field's first value lies, if not beside the anchor's.
            steps: The step id at each offset, by which a value may be one that was written back.
        """
        cells = [
            (name, offset, _digest(value))
            for name, values in window.items()
            for offset, value in enumerate(values, (offsets or {}).get(name, 0))
        ]
        with self._lock:
            fixed = [c for c in cells if (c[0], (steps or {}).get(c[1]), c[2]) not in self._written]
            first = next(digest for name, _, digest in cells if name == self._anchor)
            found = [
                tape
                for tape, start in self._places[first]
                if all(self._held(tape, start + at, name) == digest for name, at, digest in fixed)
            ]
        if not found:
            print("WRONG: a window is not what was added", flush=True)
            os._exit(1)
        earlier = not any(tape.startswith(f"{os.getpid()}/") for tape in found)
        counts = {"windows": 1, "cells": len(cells), "written back": len(cells) - len(fixed)}
        self._note({"checked": counts | {"windows of the killed run": int(earlier)}})

    def _held(self, tape: str, place: int, name: str) -> str | None:
        rows = self._tapes[tape]
        return rows[place].get(name, _ZEROS) if 0 <= place < len(rows) else None

    def _note(self, entry: dict[str, Any]) -> None:
        with self._lock:
            self._file.write(json.dumps(entry).encode() + b"\n")
            self._take(entry)

    def _take(self, entry: dict[str, Any]) -> None:
        self._written.update(map(tuple, entry.get("written", ())))
        if "row" in entry:
            rows = self._tapes[entry["tape"]]
            self._places[entry["row"][self._anchor]].append((entry["tape"], len(rows)))
            rows.append(entry["row"])
