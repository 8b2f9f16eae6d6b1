"""What sampling needs to know of a dataset's episodes."""

from typing import Protocol

import numpy as np

from replaysvc_core.arrays import Array
from replaysvc_core.ranges import spread
from replaysvc_core.tags import Tags

# Episodes are kept in pages, so that a change makes only one page's sums out of date.
PAGE_BITS = 10
PAGE = 1 << PAGE_BITS


class EpisodeColumns(Protocol):
    """Episodes in the order of their serials. An erased one holds no rows."""

    count: int
    ids: list[str]
    tags: list[Tags | None]
    serial: Array
    score: Array
    running: Array
    # The value of `changes` when it was added, or its tags were last set.
    labelled: Array
    # An episode holds rows `first` to `stop - 1`.
    first: Array
    stop: Array
    # 1 if its last row lacks its observations, and so is never drawn.
    undrawn: Array
    # The dataset's count of arrived rows when its row 0 and its last row came.
    born: Array
    last: Array
    # Row r is at `base + r` in the columns that have an entry for each row.
    base: Array
    # The step id after its predecessor's last row, and its successor's serial. 0 stands for none.
    follows: Array
    follower: Array
    # The number of changes so far, and for each page its value at the page's last change.
    changes: int
    page_changes: Array
    # Rises when episodes move to other slots.
    layout: int

    def by_serial(self, serials: Array) -> Array:
        """The slot of each of these episodes, or one that holds no rows."""


def maybe_changed(page_changes: Array, count: int, seen: int) -> Array:
    """Of `count` slots, those of the pages that have changed since the change numbered `seen`."""
    starts = np.flatnonzero(page_changes > seen) << PAGE_BITS
    return spread(starts, np.clip(count - starts, 0, PAGE))


def drawn_stop(episodes: EpisodeColumns, slots: Array | slice) -> Array:
    """The row after the last that may be drawn, for each of these episodes."""
    return np.asarray(episodes.stop[slots] - episodes.undrawn[slots])


def pace(episodes: EpisodeColumns, slots: Array) -> Array:
    """The rows that arrived in the dataset, on average, from one of these episodes' to the next."""
    rows = np.maximum(1, episodes.stop[slots] - 1)
    return np.asarray((episodes.last[slots] - episodes.born[slots]) / rows)


def arrival(episodes: EpisodeColumns, slots: Array, rows: Array) -> Array:
    """When these rows came, by the dataset's count of rows. It is interpolated."""
    return np.asarray(episodes.born[slots] + pace(episodes, slots) * rows)
