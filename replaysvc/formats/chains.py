"""Episodes in a stream of rows that was saved as several files."""

import dataclasses
import itertools
from collections.abc import Iterator

import numpy as np

from replaysvc_client._arrays import Array

from .columns import Table, count_rows, cut_table, join
from .job import Job


@dataclasses.dataclass
class Stretch:
    """The rows of one episode, or as many of them as the files have."""

    # The file and the row at which it begins.
    file: str
    row: int
    has_start: bool
    parts: list[Table]
    has_end: bool = False

    def table(self, job: Job) -> Table:
        if not self.has_start:
            job.note("the start is in no file, so the first row at hand became row 0", "episode")
        if not self.has_end:
            job.note("the end is in no file, so the last row at hand ends it", "episode")
        return {name: join([part[name] for part in self.parts]) for name in self.parts[0]}


class Chain:
    """Takes one stream's files in order, and gives each episode once it is complete."""

    def __init__(self) -> None:
        self._open: Stretch | None = None

    def add(self, file: str, table: Table, firsts: Array, lasts: Array) -> Iterator[Stretch]:
        """`firsts` and `lasts` are the numbers of the file's rows that start and end episodes."""
        rows = count_rows(table)
        starting, ending = set(firsts.tolist()), set(lasts.tolist())
        if self._open and self._open.parts[0].keys() != table.keys():
            yield from self.finish()
        bounds = np.unique(np.concatenate([[0, rows], firsts, lasts + 1])).tolist()
        for start, stop in itertools.pairwise(bounds):
            if self._open and start in starting:
                self._open.has_end = True
                yield from self.finish()
            self._open = self._open or Stretch(file, start, start in starting, [])
            self._open.parts.append(cut_table(table, start, stop))
            if stop - 1 in ending:
                self._open.has_end = True
                yield from self.finish()

    def finish(self) -> Iterator[Stretch]:
        """Call where the stream ends or has a gap, so that no rows are joined across that."""
        stretch, self._open = self._open, None
        if stretch:
            yield stretch
