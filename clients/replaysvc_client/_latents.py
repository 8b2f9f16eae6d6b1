"""Latents that only one learner needs, in a temporary file: off the network, and off its heap."""

from __future__ import annotations

import math
import os
import tempfile
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaysvc_client import Dataset, Field, NotFound
from replaysvc_core.arrays import Columns, convert, raw_bytes, to_array
from replaysvc_core.errors import SchemaError
from replaysvc_core.ranges import heads
from replaysvc_core.update import NO_STEP, check_step_ids

# Consecutive step ids share a page of the file, which has one field's rows after another's.
_PAGE_BITS = 6
_PAGE = 1 << _PAGE_BITS


class LocalLatents:
    """A dataset's mutable fields as one learner has rewritten them. For one thread.

    A row that the learner has not written has the dataset's value, which is its actor's.
    """

    def __init__(self, data: Dataset, fields: Mapping[str, Field]) -> None:
        self._data, self._fields = data, dict(fields)
        self._file, self.pid = tempfile.TemporaryFile(buffering=0), os.getpid()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        sizes = np.cumsum([0, *(_PAGE * field.row_bytes for field in fields.values())]).tolist()
        self._starts, self._page_bytes = dict(zip(fields, sizes, strict=False)), sizes[-1]
        # By the step ids' high bits: the page's number, and a bit for each row that it has.
        self._pages: dict[int, list[int]] = {}
        self._free: list[int] = []
        self._most_pages = 256

    def put(self, step_id: Any, values: Mapping[str, Any]) -> None:
        """Each value is shaped as the ids, and then as its field."""
        steps, columns = check_step_ids(to_array("step_id", step_id)[0]), {}
        for name, field in self._fields.items():
            column = convert(name, to_array(name, values[name])[0], field.dtype)
            if column.shape != (*steps.shape, *field.shape):
                raise SchemaError(
                    f"{name!r} has shape {column.shape}, for ids of shape {steps.shape}"
                )
            columns[name] = raw_bytes(column)
        for at, step, count in _runs(steps.ravel()):
            page = self._pages.get(step >> _PAGE_BITS) or self._new_page(step >> _PAGE_BITS)
            for name, field in self._fields.items():
                rows = columns[name][at * field.row_bytes : (at + count) * field.row_bytes]
                if os.pwrite(self._file.fileno(), rows, self._place(name, step)) < len(rows):
                    raise OSError(f"{tempfile.gettempdir()} has no room for the latents")
            page[1] |= (1 << count) - 1 << step % _PAGE

    def get(self, steps: NDArray[Any]) -> Columns:
        """Each field's `[len(steps), ...]`. A row that has been erased unwritten has zeros."""
        found = {name: field.zeros(len(steps)) for name, field in self._fields.items()}
        is_here = np.array([self._has(step) for step in steps.tolist()])
        for at, step, count in _runs(np.where(is_here, steps, NO_STEP)):
            for name, column in found.items():
                rows = raw_bytes(column[at : at + count])
                rows[:] = os.pread(self._file.fileno(), len(rows), self._place(name, step))
        lacking = np.flatnonzero(~is_here)
        while len(lacking):
            try:
                stored = self._data.read(steps[lacking], 1, fields=self._fields)
            except NotFound as error:
                if "erased" not in error.details:
                    raise
                lacking = np.delete(lacking, error.details["erased"])
                continue
            for name, column in found.items():
                column[lacking] = stored[name][:, 0]
            break
        return found

    def write_back(self) -> None:
        """Give the dataset every value that is here."""
        for number in self._pages:
            steps = np.array(
                [s for s in range(number << _PAGE_BITS, number + 1 << _PAGE_BITS) if self._has(s)]
            )
            if len(steps):
                self._data.update(steps, fields=self.get(steps))

    def _has(self, step: int) -> bool:
        page = self._pages.get(step >> _PAGE_BITS)
        return bool(page and page[1] >> step % _PAGE & 1)

    def _place(self, name: str, step: int) -> int:
        page = self._pages[step >> _PAGE_BITS][0] * self._page_bytes
        return int(page + self._starts[name] + step % _PAGE * self._fields[name].row_bytes)

    def _new_page(self, number: int) -> list[int]:
        if len(self._pages) >= self._most_pages:
            held = {
                page
                for e in self._data.episodes()
                for page in range(e.step_id >> _PAGE_BITS, (e.step_id + e.rows >> _PAGE_BITS) + 1)
            }
            self._free += [self._pages.pop(page)[0] for page in self._pages.keys() - held]
            self._most_pages = 256 + math.ceil(1.25 * len(self._pages))
        page = self._pages[number] = [self._free.pop() if self._free else len(self._pages), 0]
        return page


def _runs(steps: NDArray[Any]) -> Iterator[tuple[int, int, int]]:
    """The place, the first id and the length of each run of consecutive ids within a page."""
    (firsts,) = (heads(steps - np.arange(len(steps))) | heads(steps >> _PAGE_BITS)).nonzero()
    counts = np.diff(firsts, append=len(steps))
    runs = zip(firsts.tolist(), steps[firsts].tolist(), counts.tolist(), strict=True)
    return (run for run in runs if run[1] != NO_STEP)
