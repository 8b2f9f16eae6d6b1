"""A few figures for each episode and field, from which its problems follow.

Stored rows never change, so each is read once, whatever segment it moves to later. Each call reads
on from where the last one stopped, so nothing is read while nobody asks.
"""

import math
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from replaysvc.engine.read.layout import picture_layout
from replaysvc.engine.read.located import LocatedRows
from replaysvc.engine.read.statistics import portions
from replaysvc.engine.state.catalog import Catalog
from replaysvc_core.arrays import Array
from replaysvc_core.clips import CLIP_FRAMES
from replaysvc_core.codecs import CODECS
from replaysvc_core.fields import Field
from replaysvc_core.fields.heaped import Heaped
from replaysvc_core.fields.names import FLAGS, SET
from replaysvc_core.ranges import heads, spread
from replaysvc_core.sampling.cells import small_names, without_row_0

_BYTES_AT_ONCE, _ROWS_AT_ONCE, _RAGGED_AT_ONCE = 4 << 20, 1 << 15, 256
# A smaller picture is a grid of symbols.
_CAMERA_SIDE = 16
# Video loses detail, so equal frames decode alike only at the same place in their clips.
_CLIP_NOISE = 2
_ROW = np.uint32
FIGURES = np.dtype(
    [
        # The row up to which the field has been read.
        ("stop", _ROW),
        # How many rows have a NaN or an infinity, and the first of them.
        *[("flawed", _ROW), ("flawed_at", _ROW)],
        # The extremes of its finite values, and of each row's greatest value the least.
        *[("low", "f8"), ("low_at", _ROW), ("high", "f8"), ("high_at", _ROW)],
        *[("dimmest", "f8"), ("dimmest_at", _ROW)],
        # How many rows could be compared with an earlier one; how many in succession were equal
        # to it at the most, and the last of those; and how many have been up to `stop`.
        *[("compared", _ROW), ("still", _ROW), ("still_at", _ROW), ("streak", _ROW)],
    ]
)
_BLANK = np.zeros((), FIGURES)
_BLANK["low"] = _BLANK["dimmest"] = np.inf
_BLANK["high"] = -np.inf


class Episodes(NamedTuple):
    """Those that were held at some moment, by rising serial."""

    serial: Array
    first: Array
    stop: Array
    running: Array


class Survey:
    """Hold `lock` for all that is done with it. It takes the catalog's only to find rows."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog, self.lock = catalog, threading.Lock()
        self.episodes = Episodes(*np.zeros((4, 0), np.int64))
        self.fields: dict[str, Field] = {}
        # By field, with an entry for each of `episodes`.
        self.figures: dict[str, Array] = {}

    def read_on(self, seconds: float) -> int:
        """Read for about this long. Gives the number of rows that are left.

        With 0 it takes no notice of changes either, so that an answer can be asked for again.
        """
        if seconds or not self.fields:
            self._catch_up()
        clock, now = self._catalog.counters.clock, time.monotonic()
        deadline = now + seconds
        for name, portion in self._unread() if seconds else ():
            self._read(name, *portion)
            if clock != (clock := self._catalog.counters.clock):
                # While rows are being written, their threads get half of the time.
                time.sleep(time.monotonic() - now)
            if (now := time.monotonic()) >= deadline:
                break
        left = [(self.episodes.stop - self._starts(name)).sum() for name in self.fields]
        sizes = [field.row_bytes + 64 for field in self.fields.values()]
        return math.ceil(np.average(left, weights=sizes)) if left else 0

    def forget(self, name: str, which: Array) -> None:
        self.figures[name][which] = _BLANK

    def _catch_up(self) -> None:
        catalog, table, before = self._catalog, self._catalog.table, self.episodes.serial
        with catalog.lock:
            slots, fields = table.live(), catalog.schema.fixed
            self.episodes = Episodes(*(getattr(table, key)[slots] for key in Episodes._fields))
        fields = {name: field for name, field in fields.items() if _is_surveyed(name, field)}
        if fields == self.fields and np.array_equal(before, self.episodes.serial):
            return
        is_held = np.isin(before, self.episodes.serial, assume_unique=True)
        places, figures = self.episodes.serial.searchsorted(before[is_held]), {}
        for name, field in fields.items():
            figures[name] = np.full(len(slots), _BLANK)
            if self.fields.get(name) == field:
                figures[name][places] = self.figures[name][is_held]
        self.fields, self.figures = fields, figures

    def _starts(self, name: str) -> Array:
        return np.asarray(np.maximum(self.figures[name]["stop"], self.episodes.first))

    def _unread(self) -> Iterator[tuple[str, tuple[Array, Array, Array]]]:
        """The smallest fields come first, as they take the least time."""
        serial, _, stop, _ = self.episodes
        for name, field in sorted(self.fields.items(), key=lambda pair: pair[1].row_bytes):
            most = _RAGGED_AT_ONCE if field.is_ragged else _ROWS_AT_ONCE
            size = max(2 * lag_of(field), min(most, _BYTES_AT_ONCE // field.row_bytes))
            for portion in portions(serial, self._starts(name), stop, size):
                yield name, portion

    def _read(self, name: str, serials: Array, first: Array, stop: Array) -> None:
        catalog, field, figures = self._catalog, self.fields[name], self.figures[name]
        # An episode's consecutive ranges become one.
        (leading,) = heads(serials).nonzero()
        serials, first, stop = serials[leading], first[leading], np.maximum.reduceat(stop, leading)
        places, lag = self.episodes.serial.searchsorted(serials), lag_of(field)
        with catalog.lock:
            held, ranges = catalog.table.clip(serials, first - lag, stop)
            held &= catalog.schema.fields.get(name) == field
            located = LocatedRows.of(catalog, ranges, [*small_names({name: field}), SET + name])
        if held.any():
            small, rows = located.small(), spread(ranges.first, ranges.rows)
            is_set = small.get(SET + name, rows >= 0)
            if isinstance(field.kind, Heaped):
                values, has_any = _extremes(small[name])
                is_set = is_set & has_any
            else:
                values = located.values(name, field, small, packed=False)
            figures[places[held]] = _with_rows(
                figures[places[held]],
                field,
                values.reshape(len(rows), -1),
                without_row_0(name, field, is_set, rows == 0),
                rows,
                ranges.rows,
            )
        figures["stop"][places] = stop


def is_camera(field: Field) -> bool:
    layout = picture_layout(field)
    return bool(layout and min(layout.height, layout.width) >= _CAMERA_SIDE) and not (
        field.classes or field.dtype == bool
    )


def lag_of(field: Field) -> int:
    """How far back the row is with which each one is compared."""
    return CLIP_FRAMES if CODECS[field.codec].has_clips else 1


def _is_surveyed(name: str, field: Field) -> bool:
    """A derived field's values may come after its rows have been read."""
    return field.kind.is_numeric and field.row_bytes > 0 and name not in FLAGS and not field.derived


def _extremes(arrays: Array) -> tuple[Array, Array]:
    """The least and the greatest value of each, and whether it has any. Rows may share one."""
    found = {id(array): array for array in arrays}
    ends = {key: (a.min(), a.max()) if a.size else (0, 0) for key, a in found.items()}
    return np.array([ends[id(a)] for a in arrays], float), np.array([a.size > 0 for a in arrays])


def _with_rows(
    figures: Array, field: Field, values: Array, is_set: Array, rows: Array, counts: Array
) -> Array:
    """Each episode's figures after its `counts` further rows, of which the first may be known."""
    starts, owner = counts.cumsum() - counts, np.arange(len(counts)).repeat(counts)
    is_new, places, lag = rows >= figures["stop"][owner], np.arange(len(rows)), lag_of(field)

    def total(flags: Array) -> Array:
        return np.add.reduceat(flags & is_new, starts, dtype=_ROW)

    def improve(key: str, found: Array, best: np.ufunc) -> None:
        """Keep each episode's best value, with the first row that has it."""
        ends = best.reduceat(found, starts)
        at = np.minimum.reduceat(np.where(found == ends[owner], places, len(rows)), starts)
        better = best(ends, figures[key]) != figures[key]
        figures[key][better], figures[f"{key}_at"][better] = ends[better], rows[at[better]]

    low, high = values.min(1).astype(float), values.max(1).astype(float)
    # A NaN in row 0 reaches a learner too, though that row has no action.
    flawed = ~(np.isfinite(low) & np.isfinite(high))
    first_flaws = np.minimum.reduceat(np.where(flawed & is_new, rows, np.iinfo(_ROW).max), starts)
    figures["flawed_at"] = np.where(figures["flawed"], figures["flawed_at"], first_flaws)
    figures["flawed"] += total(flawed)
    is_set = is_set & ~flawed
    improve("low", np.where(is_set, low, np.inf), np.minimum)
    improve("high", np.where(is_set, high, -np.inf), np.maximum)
    improve("dimmest", np.where(is_set, high, np.inf), np.minimum)

    compared, later, earlier = np.zeros(len(rows), bool), values[lag:], values[:-lag]
    compared[lag:] = is_set[lag:] & is_set[:-lag] & (owner[lag:] == owner[:-lag])
    same = compared & is_new
    if lag == 1:
        same[lag:] &= (later == earlier).all(1)
    else:
        same[lag:] &= (np.maximum(later, earlier) - np.minimum(later, earlier)).max(
            1
        ) <= _CLIP_NOISE
    figures["compared"] += total(compared)
    # An episode's first row here is never the `same`, so no streak reaches into the one before.
    breaks = np.maximum.accumulate(np.where(same, 0, places))
    streaks = places - breaks + np.where(is_new[breaks], 0, figures["streak"][owner])
    improve("still", streaks * is_new, np.maximum)
    figures["streak"] = streaks[starts + counts - 1]
    return figures
